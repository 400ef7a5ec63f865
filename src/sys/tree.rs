//! Walks a tree that a container may be changing, without following a link or entering another mount.

use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, mkdirat, openat, openat2, readlinkat, symlinkat,
};
use rustix::io::Errno;

use super::root::fd_path;
use super::{Context, Error, Result};

/// Each level holds two descriptors open.
const MAX_DEPTH: u32 = 200;

pub struct Entry<'a> {
    /// From the top of the walk, and empty for the top itself.
    pub path: &'a Path,
    pub metadata: Metadata,
    /// `O_PATH`, so it names this very file, even a link, whatever is renamed meanwhile.
    handle: File,
}

impl<'a> Entry<'a> {
    pub fn top(dir: &dyn AsFd) -> Result<Self> {
        Self::open(dir, ".".as_ref(), "".as_ref())
    }

    fn open(parent: &dyn AsFd, name: &Path, path: &'a Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        let handle = File::from(openat2(parent.as_fd(), name, flags, Mode::empty(), resolve).cannot("open", path)?);
        Ok(Self { path, metadata: handle.metadata().cannot("inspect", path)?, handle })
    }

    /// Sets the owner first, because that clears the set-id bits. A link has no mode of its own.
    pub fn set_access(&self, uid: Option<u32>, gid: Option<u32>, mode: u32) -> Result<()> {
        chownat(&self.handle, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        if !self.metadata.is_symlink() {
            fs::set_permissions(fd_path(&self.handle), Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    pub fn mode(&self) -> u32 {
        self.metadata.mode() & 0o7777
    }
}

/// Visits `top` and everything below it, parents first. What vanishes meanwhile is passed over.
pub fn walk(top: &dyn AsFd, visit: &mut dyn FnMut(&Entry) -> Result<()>) -> Result<()> {
    descend(top, ".".as_ref(), "".as_ref(), 0, visit)
}

fn descend(
    parent: &dyn AsFd,
    name: &Path,
    path: &Path,
    depth: u32,
    visit: &mut dyn FnMut(&Entry) -> Result<()>,
) -> Result<()> {
    let entry = match Entry::open(parent, name, path) {
        Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::XDEV)) => return Ok(()),
        entry => entry?,
    };
    visit(&entry).context(|| Path::new(".").join(path).display().to_string())?;
    if !entry.metadata.is_dir() {
        return Ok(());
    }
    if depth == MAX_DEPTH {
        return Err(Error::new(format!("directories are nested more than {MAX_DEPTH} deep")));
    }
    for child in fs::read_dir(fd_path(&entry.handle)).cannot("list", path)? {
        let name = child.cannot("list", path)?.file_name();
        descend(&entry.handle, name.as_ref(), &path.join(&name), depth + 1, visit)?;
    }
    Ok(())
}

/// Fills the empty directory `to`, which nobody else can reach yet, with the directories, files and links of
/// `from`, and gives it the same owner and mode.
pub fn copy(from: &dyn AsFd, to: &dyn AsFd) -> Result<()> {
    walk(from, &mut |entry| {
        let (name, kind) = (Path::new(".").join(entry.path), entry.metadata.file_type());
        if kind.is_file() {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut copy = File::from(openat(to.as_fd(), &name, flags, Mode::empty())?);
            std::io::copy(&mut File::open(fd_path(&entry.handle))?, &mut copy)?;
            copy.set_modified(entry.metadata.modified()?)?;
        } else if kind.is_symlink() {
            symlinkat(readlinkat(&entry.handle, "", Vec::new())?, to.as_fd(), &name)?;
        } else if !kind.is_dir() {
            return Ok(());
        } else if entry.path != Path::new("") {
            mkdirat(to.as_fd(), &name, Mode::RWXU)?;
        }
        let (uid, gid) = (entry.metadata.uid(), entry.metadata.gid());
        Entry::open(to, &name, entry.path)?.set_access(Some(uid), Some(gid), entry.mode())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::root::Root;

    #[test]
    fn a_link_is_visited_but_never_followed() {
        let dir = tempfile::tempdir().unwrap();
        let (top, outside) = (dir.path().join("top"), dir.path().join("outside"));
        fs::create_dir_all(top.join("sub")).unwrap();
        fs::create_dir_all(outside.join("canary")).unwrap();
        std::os::unix::fs::symlink(&outside, top.join("sub/link")).unwrap();
        let before = outside.metadata().unwrap().mode();
        let mut seen = Vec::new();
        walk(&Root::open(&top).unwrap(), &mut |entry| {
            seen.push(entry.path.display().to_string());
            entry.set_access(None, None, 0o701)
        })
        .unwrap();
        assert_eq!(seen, ["", "sub", "sub/link"]);
        assert_eq!(top.join("sub").metadata().unwrap().mode() & 0o777, 0o701);
        assert_eq!(outside.metadata().unwrap().mode(), before);
    }

    #[test]
    fn nesting_is_limited() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("d/".repeat(201))).unwrap();
        let error = walk(&Root::open(dir.path()).unwrap(), &mut |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("more than 200 deep"), "{error}");
    }
}
