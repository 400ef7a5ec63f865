//! The node's servers: a root-only socket for its own commands, and HTTPS for a cluster or, standalone, for kubectl.
//!
//! All three share the kubelet's routes, which see pods only through `Node` and change none.

pub mod api;
pub mod http;
mod https;
pub mod local;
pub mod node;
mod routes;
pub mod streams;
pub mod summary;
pub mod wire;
