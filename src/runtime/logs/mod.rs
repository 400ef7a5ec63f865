//! Container logs in the CRI format.

mod read;
mod write;

#[cfg(any(test, fuzzing))]
pub(super) use read::Decoder;
pub use read::{LogOptions, Reader};
pub use write::remove;
pub(super) use write::{Writer, create};
