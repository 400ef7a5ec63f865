//! Root-only Unix sockets at paths of any length.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use super::root::fd_path;
use super::{Context, Result};

/// Listens at `path`, replacing a stale socket. Its directory must already be root-only.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = by_short_name(path, |short| UnixListener::bind(short)).cannot("listen on", path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600)).cannot("protect", path)?;
    Ok(listener)
}

pub fn connect(path: &Path) -> Result<UnixStream> {
    by_short_name(path, |short| UnixStream::connect(short)).cannot("connect to", path)
}

/// A socket address holds 107 bytes, so the directory is named by descriptor.
fn by_short_name<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let dir = File::open(parent)?;
    act(&fd_path(&dir).join(name))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_path_works() {
        let dir = tempfile::tempdir().unwrap();
        let deep = dir.path().join("d".repeat(200));
        std::fs::create_dir(&deep).unwrap();
        let listener = super::listen(&deep.join("s")).unwrap();
        let _client = super::connect(&deep.join("s")).unwrap();
        assert!(listener.accept().is_ok());
    }
}
