//! The node's two servers: a root-only socket for its own commands, and HTTPS for a cluster.
//!
//! Both speak the kubelet's routes. They see pods only through `Node`, and change none.

pub mod http;
pub mod local;
pub mod node;
mod routes;
pub mod streams;
pub mod wire;
