//! Turns a seccomp profile into a classic BPF program.

use super::Seccomp;
use crate::sys::{Error, Result};

/// `capabilities` is the container's bounding set, with bit `n` for capability `n`. `None` means no filter.
pub fn compile(profile: &Seccomp, _capabilities: u64) -> Result<Option<Vec<libc::sock_filter>>> {
    match profile {
        Seccomp::Unconfined => Ok(None),
        _ => Err(Error::new("seccomp is not built yet")),
    }
}
