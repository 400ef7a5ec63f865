//! Writes a container's log.

use std::path::Path;

use crate::sys::{Context, Result, files};

/// Removes a log and its rotations.
pub fn remove(path: &Path) -> Result<()> {
    let (Some(dir), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    for entry in files::list(dir)? {
        let ours = match entry.as_encoded_bytes().strip_prefix(name.as_encoded_bytes()) {
            Some([]) => true,
            Some([b'.', number @ ..]) => number.iter().all(u8::is_ascii_digit),
            _ => false,
        };
        let file = dir.join(entry);
        if ours
            && let Err(error) = std::fs::remove_file(&file)
            && error.kind() != std::io::ErrorKind::NotFound
        {
            return Err(error).cannot("remove", &file);
        }
    }
    Ok(())
}
