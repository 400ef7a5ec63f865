//! coracle runs Kubernetes pods from one static binary. `docs/architecture.md` maps the modules.
//!
//! The command line is the product; this library offers only its entry point.

// First, for its macros.
#[macro_use]
mod model;

mod api;
mod cli;
mod config;
mod control;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod image;
mod manifest;
mod mesos;
mod net;
mod node;
mod runtime;
mod server;
mod store;
#[allow(unsafe_code)]
mod sys;

// A fuzzer needs only the parsers, and builds in a fraction of the time without the rest.
#[cfg(not(fuzzing))]
pub use cli::main;
