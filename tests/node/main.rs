//! Black-box tests that run the real binary, and real containers, on a throwaway node. They need root.

// clippy.toml allows this in `#[test]` functions only, and their helpers should fail in the same way.
#![allow(clippy::unwrap_used)]

mod harness;

mod bombs;
mod commands;
mod damage;
mod devices;
mod doctor;
mod edits;
mod environment;
mod frame;
mod images;
mod kills;
mod lifecycle;
mod network;
mod once;
mod oversized;
mod pressure;
mod runtime;
mod runtime_cgroups;
mod runtime_keeper;
mod runtime_mounts;
mod seccomp;
mod sources;
mod upgrades;
mod volumes;
