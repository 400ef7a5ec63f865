//! The node: each pod's lifecycle, volumes, probes and status, and the link to a cluster.

pub mod cluster;
mod context;
mod facts;
mod handle;
pub mod machine;
pub mod objects;
mod prepare;
mod probe;
pub mod stats;
pub mod support;
mod view;
mod volumes;

pub use context::PodContext;
pub use facts::{Amounts, Facts, PodSettings};
pub use handle::{Node, Parts};
pub use view::{ContainerView, PodRuntime, PodView};
