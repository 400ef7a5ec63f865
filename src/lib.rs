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

pub use cli::main;
