//! Hands a volume to the pod's `fsGroup`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::sys::root::Root;
use crate::sys::{Context, Result, tree};

/// The bits that the owner and the group gain.
pub const READ: u32 = 0o440;
pub const READ_WRITE: u32 = 0o660;
/// Directories can also be entered, and pass the group on to new files.
pub const DIRECTORY: u32 = 0o2110;

pub fn give(dir: &Path, group: u32, access: u32) -> Result<()> {
    let given = tree::walk(&Root::open(dir)?, &mut |entry| {
        let mode = entry.mode() | access | if entry.metadata.is_dir() { DIRECTORY } else { 0 };
        let done = entry.metadata.gid() == group && (entry.mode() == mode || entry.metadata.is_symlink());
        if done { Ok(()) } else { entry.set_access(None, Some(group), mode) }
    });
    given.cannot("apply fsGroup to", dir)
}

/// Whether the top directory looks as `give` leaves it, which is all that `OnRootMismatch` asks.
pub fn top_matches(dir: &Path, group: u32) -> bool {
    let bits = READ_WRITE | DIRECTORY;
    dir.metadata().is_ok_and(|top| top.gid() == group && top.mode() & bits == bits)
}
