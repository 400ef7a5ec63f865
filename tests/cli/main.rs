//! Commands that need no node.

// clippy.toml allows this in `#[test]` functions only, and their helpers should fail in the same way.
#![allow(clippy::unwrap_used)]

mod architecture;
mod check;
mod mesos;
