//! The node: each pod's lifecycle, volumes, probes and status, and the link to a cluster.

mod context;
mod facts;
mod handle;
pub mod machine;
pub mod objects;
pub mod stats;
mod view;

pub use context::PodContext;
pub use facts::{Amounts, Facts, PodSettings};
pub use handle::{Node, Parts};
pub use view::{ContainerView, PodRuntime, PodView};
