//! Hands a volume to the pod's `fsGroup`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::sys::root::Root;
use crate::sys::tree::{self, Entry};
use crate::sys::{Context, Result};

/// The bits that the owner and the group gain.
pub const READ: u32 = 0o440;
pub const READ_WRITE: u32 = 0o660;
/// Directories can also be entered, and pass the group on to new files.
const DIRECTORY: u32 = 0o2110;

/// The top directory changes last, so that `top_matches` is never true of work that was cut short.
/// A file that cannot be changed does not stop the rest, and the first such fault is returned.
pub fn give(dir: &Path, group: u32, access: u32) -> Result<()> {
    let change = |entry: &Entry| {
        let mode = entry.mode() | access | if entry.metadata.is_dir() { DIRECTORY } else { 0 };
        let done = entry.metadata.gid() == group && (entry.mode() == mode || entry.metadata.is_symlink());
        if done { Ok(()) } else { entry.set_access(None, Some(group), mode) }
    };
    let root = Root::open(dir)?;
    let mut below = Ok(());
    let walked = tree::walk(&root, &mut |entry| {
        let changed = if entry.path == Path::new("") { Ok(()) } else { change(entry) };
        if below.is_ok() {
            below = changed.context(|| entry.path.display().to_string());
        }
        Ok(())
    });
    change(&Entry::top(&root)?).and(below).and(walked).cannot("apply fsGroup to", dir)
}

/// Whether the top directory looks as `give` leaves it, which is all that `OnRootMismatch` asks.
pub fn top_matches(dir: &Path, group: u32) -> bool {
    let bits = READ_WRITE | DIRECTORY;
    dir.metadata().is_ok_and(|top| top.gid() == group && top.mode() & bits == bits)
}
