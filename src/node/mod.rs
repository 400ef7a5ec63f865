//! The node: each pod's lifecycle, volumes, probes and status, and the link to a cluster.

pub mod cluster;
mod context;
pub mod devices;
pub mod edits;
mod facts;
mod handle;
mod home;
pub mod kept;
mod layout;
mod ledger;
mod lifecycle;
pub mod machine;
pub mod network;
pub mod objects;
mod prepare;
pub mod pressure;
pub mod probe;
mod pull;
mod seats;
pub mod services;
pub mod standalone;
pub mod stats;
mod supervisor;
pub mod support;
mod task;
mod view;
mod volumes;

pub use context::PodContext;
pub use facts::{Amounts, Facts, PodSettings};
pub use handle::{Node, Parts};
pub use home::{Home, Services};
#[cfg(any(test, fuzzing))]
pub use prepare::fuzz;
pub use supervisor::Supervisor;
pub use view::{ContainerView, PodRuntime, PodView};
