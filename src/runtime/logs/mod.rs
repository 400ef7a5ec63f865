//! Container logs in the CRI format.

mod write;

pub use write::remove;
