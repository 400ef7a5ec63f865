//! Finds what overlayfs would show at a path, given a stack of unpacked layers.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::sys::{Context, Result};

pub const OPAQUE: &str = "trusted.overlay.opaque";

enum Seen {
    /// Lower layers decide.
    Nothing,
    Hidden,
    Found(Metadata),
}

/// `layers` is lowest first. No link is followed: one in the path hides what lies under it.
pub fn visible(layers: &[PathBuf], path: &Path) -> Result<Option<Metadata>> {
    for layer in layers.iter().rev() {
        match look(layer, path)? {
            Seen::Nothing => {}
            Seen::Hidden => break,
            Seen::Found(found) => return Ok(Some(found)),
        }
    }
    Ok(None)
}

/// What `layer` itself holds at `path`.
pub fn own(layer: &Path, path: &Path) -> Result<Option<Metadata>> {
    visible(&[layer.to_owned()], path)
}

fn look(layer: &Path, path: &Path) -> Result<Seen> {
    let (mut at, mut missing) = (layer.to_owned(), Seen::Nothing);
    let mut names = path.iter().peekable();
    while let Some(name) = names.next() {
        at.push(name);
        let found = match fs::symlink_metadata(&at) {
            Err(error) if error.kind() == ErrorKind::NotFound => break,
            found => found.cannot("inspect", path)?,
        };
        let is_whiteout = found.file_type().is_char_device() && found.rdev() == 0;
        if names.peek().is_none() && !is_whiteout {
            return Ok(Seen::Found(found));
        }
        if !found.is_dir() {
            return Ok(Seen::Hidden);
        }
        if rustix::fs::lgetxattr(&at, OPAQUE, &mut [0u8; 1]).is_ok() {
            missing = Seen::Hidden;
        }
    }
    Ok(missing)
}
