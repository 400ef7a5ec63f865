//! Mounts.

use std::path::Path;

use super::{Error, Result};

/// Creates `dir` and mounts a tmpfs on it, unless one is there. `size` is in bytes.
pub fn tmpfs(_dir: &Path, _mode: u32, _size: Option<u64>) -> Result<()> {
    Err(Error::new("mounts are not built yet"))
}

/// Unmounts everything at or below `path`, then deletes it. A missing path is no error.
pub fn remove_tree(_path: &Path) -> Result<()> {
    Err(Error::new("mounts are not built yet"))
}
