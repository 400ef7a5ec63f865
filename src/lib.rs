//! coracle runs Kubernetes pods from one static binary. `docs/architecture.md` maps the modules.
//!
//! The command line is the product; this library offers only its entry point.

mod api;
mod cli;
mod config;
mod control;
mod image;
mod manifest;
mod model;
mod net;
mod node;
mod runtime;
mod server;
#[allow(unsafe_code)]
mod sys;

pub use cli::main;
