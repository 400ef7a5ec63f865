//! The standalone node's Kubernetes API, over HTTPS. Only the administrator's certificate is let in.

mod authority;
mod listen;

pub use authority::Authority;
pub use listen::{Settings, Whereabouts};
