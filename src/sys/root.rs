//! The only way to open a path that an image or a pod supplies.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, mknodat, openat, openat2, readlinkat};
use rustix::io::Errno;

use super::files::read_limited;
use super::{Context, Error, Result};

/// As many links as the kernel follows in one lookup.
const MAX_LINKS: u32 = 40;
/// A rename or mount anywhere on the machine makes the kernel abandon a lookup that passes `..`.
const MAX_RETRIES: u32 = 128;

/// A directory that lookups treat as `/`: neither `..` nor a link leads out of it.
#[derive(Debug)]
pub struct Root(OwnedFd);

impl Root {
    pub fn open(dir: &Path) -> Result<Self> {
        openat(CWD, dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map(Self)
            .cannot("open", dir)
    }

    /// Opens what is at `path`, close-on-exec.
    pub fn open_path(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        self.lookup(path, flags).cannot("open", path)
    }

    fn lookup(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        (0..MAX_RETRIES)
            .map(|_| openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve))
            .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
    }

    /// A regular file's bytes, or `None` if nothing is there. A device or FIFO is never opened.
    pub fn read(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
        let handle = match self.lookup(path, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            handle => handle.cannot("open", path)?,
        };
        if !kind_of(&handle).cannot("inspect", path)?.is_file() {
            return Err(Error::new("it is not a regular file")).cannot("read", path);
        }
        let mut file = File::open(fd_path(&handle)).cannot("open", path)?;
        read_limited(&mut file, limit).map(Some).cannot("read", path)
    }

    /// An `O_PATH` handle on `path`. If it is missing it is made, as an empty `kind` (a directory or a regular
    /// file), and so are its parents. A dangling link gets its target made, inside the root.
    pub fn ensure(&self, path: &Path, kind: FileType) -> Result<OwnedFd> {
        self.make(path, kind).cannot("create", path)
    }

    fn make(&self, path: &Path, kind: FileType) -> rustix::io::Result<OwnedFd> {
        let (mut wanted, mut links) = (vec![(path.to_owned(), kind)], 0);
        while let Some((next, kind)) = wanted.last().cloned() {
            match self.lookup(&next, OFlags::PATH) {
                Err(Errno::NOENT) => {}
                found => {
                    found?;
                    wanted.pop();
                    continue;
                }
            }
            let parent = next.parent().ok_or(Errno::NOENT)?;
            let dir = match self.lookup(parent, OFlags::PATH | OFlags::DIRECTORY) {
                Err(Errno::NOENT) => {
                    wanted.push((parent.to_owned(), FileType::Directory));
                    continue;
                }
                dir => dir?,
            };
            let name = next.file_name().ok_or(Errno::NOENT)?;
            let made = match kind {
                FileType::Directory => mkdirat(&dir, name, Mode::from_raw_mode(0o755)),
                _ => mknodat(&dir, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
            };
            wanted.pop();
            if made == Err(Errno::EXIST) {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP);
                }
                if let Ok(target) = readlinkat(&dir, name, Vec::new()) {
                    let target: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(target.as_bytes());
                    wanted.push((parent.join(target), kind));
                }
            } else {
                made?;
            }
        }
        self.lookup(path, OFlags::PATH)
    }
}

impl From<OwnedFd> for Root {
    fn from(dir: OwnedFd) -> Self {
        Self(dir)
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn kind_of(file: &dyn AsFd) -> rustix::io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(file.as_fd())?.st_mode))
}

/// A path that names exactly the file behind a descriptor, for calls that take no descriptor.
pub fn fd_path(fd: &dyn AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_and_dots_stay_inside() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(outer.path().join("canary"), "secret").unwrap();
        symlink("../../up", inner.join("relative")).unwrap();
        symlink("/far/away", inner.join("absolute")).unwrap();
        symlink("loop", inner.join("loop")).unwrap();
        let root = Root::open(&inner).unwrap();
        assert_eq!(root.read("../canary".as_ref(), 99).unwrap(), None);
        root.ensure("/relative/a/b".as_ref(), FileType::Directory).unwrap();
        root.ensure("absolute".as_ref(), FileType::RegularFile).unwrap();
        assert!(inner.join("up/a/b").is_dir() && inner.join("far/away").is_file());
        assert_eq!(root.ensure("loop/x".as_ref(), FileType::Directory).unwrap_err().errno(), Some(Errno::LOOP));
        assert!(root.read("up".as_ref(), 99).unwrap_err().to_string().contains("not a regular file"));
        assert_eq!(crate::sys::files::list(outer.path()).unwrap(), ["canary", "root"]);
    }
}
