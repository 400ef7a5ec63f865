//! Container logs in the CRI format.

mod read;
mod write;

pub use read::{LogOptions, Reader};
pub use write::remove;
pub(super) use write::{Writer, create};
