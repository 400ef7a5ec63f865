//! The machine: syscalls, paths confined to a root, durable writes, clocks and threads.
//!
//! The only module that may use `unsafe`. It knows nothing of pods.

pub mod arena;
pub mod bell;
pub mod bpf;
pub mod clock;
pub mod cpu;
pub mod damage;
pub mod dirs;
mod error;
pub mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hash;
pub mod heap;
pub mod inotify;
pub mod lease;
pub mod mount;
pub mod notify;
pub mod passing;
pub mod pool;
pub mod process;
pub mod room;
pub mod root;
pub mod socket;
pub mod task;
pub mod terminal;
mod text;
pub mod tick;
pub mod tree;
pub mod watches;

pub use error::{Context, Error, Result};
pub use hash::{hex, random_u64, sha256_hex};
pub use pool::lock;
pub use text::printable;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The Kubernetes release whose behaviour coracle follows.
pub const KUBERNETES_VERSION: &str = "v1.34.3";
