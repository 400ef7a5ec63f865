//! Mounts: the table, binds by descriptor, and deleting a tree that may have mounts in it.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags, fstat, fstatvfs, openat, openat2, statfs, unlinkat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_change, mount_remount,
    move_mount, open_tree, unmount,
};

use super::root::fd_path;
use super::{Context, Error, Result, files};

pub const TMPFS_MAGIC: u32 = 0x0102_1994;
const MAX_TABLE_BYTES: u64 = 64 << 20;
const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const CLONE: OpenTreeFlags =
    OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC).union(OpenTreeFlags::AT_EMPTY_PATH);

/// A line of `mountinfo`.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: u64,
    pub point: PathBuf,
    pub shared: bool,
    pub slave: bool,
    pub kind: String,
    /// The file system's, not the mount's.
    pub options: String,
}

/// The calling thread's mounts, oldest first.
pub fn table() -> Result<Vec<Entry>> {
    let path = Path::new("/proc/thread-self/mountinfo");
    let text = files::read(path, MAX_TABLE_BYTES)?;
    let text = text.ok_or_else(|| Error::new("/proc is not mounted").remedy("Run `mount -t proc proc /proc`."))?;
    Ok(text.split(|byte| *byte == b'\n').filter_map(parse_entry).collect())
}

fn parse_entry(line: &[u8]) -> Option<Entry> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mut fields = line.split(|byte| *byte == b' ');
    let id = text(fields.next()?).parse().ok()?;
    let point = unescape(fields.nth(3)?);
    let (mut shared, mut slave) = (false, false);
    for tag in fields.by_ref().take_while(|field| *field != b"-") {
        shared |= tag.starts_with(b"shared:");
        slave |= tag.starts_with(b"master:");
    }
    Some(Entry { id, point, shared, slave, kind: text(fields.next()?), options: text(fields.nth(1)?) })
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                bytes.push((high & 7) << 6 | (middle & 7) << 3 | (low & 7));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

/// The number that tells which kind of file system holds `path`.
pub fn magic(path: &Path) -> Option<u32> {
    u32::try_from(statfs(path).ok()?.f_type).ok()
}

/// Creates `dir` and mounts a tmpfs on it, unless one is there. `size` is in bytes.
pub fn tmpfs(dir: &Path, mode: u32, size: Option<u64>) -> Result<()> {
    files::create_dir(dir)?;
    let device = |path: &Path| path.metadata().map(|found| found.dev()).cannot("inspect", path);
    if magic(dir) == Some(TMPFS_MAGIC) && device(dir)? != device(&dir.join(".."))? {
        return Ok(());
    }
    // To the kernel a size of zero means no limit.
    let size = size.map(|bytes| format!(",size={}", bytes.max(1))).unwrap_or_default();
    let with = |more| new("tmpfs", dir, MountFlags::NOSUID | MountFlags::NODEV, &format!("mode={mode:o}{size}{more}"));
    // Secrets live here, and must not reach a swap file. Kernels before 6.4 cannot promise that.
    with(",noswap").or_else(|_| with("")).cannot("mount a tmpfs on", dir)
}

/// Mounts a file system that needs no device.
pub fn new(kind: &str, target: &Path, flags: MountFlags, options: &str) -> rustix::io::Result<()> {
    let options = CString::new(options).map_err(|_| Errno::INVAL)?;
    mount(kind, target, kind, flags, options.as_c_str())
}

/// A copy of the mounts at and below `source`, not yet attached anywhere.
pub fn clone_tree(source: BorrowedFd) -> rustix::io::Result<OwnedFd> {
    open_tree(source, c"", CLONE | OpenTreeFlags::AT_RECURSIVE)
}

/// The same without the mounts below `source`.
pub fn clone_one(source: BorrowedFd) -> rustix::io::Result<OwnedFd> {
    open_tree(source, c"", CLONE)
}

/// Mounts what `clone_tree` gave on exactly the file behind `target`. `tree` then names the new mount.
pub fn attach(tree: BorrowedFd, target: BorrowedFd) -> rustix::io::Result<()> {
    move_mount(
        tree,
        c"",
        target,
        c"",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )
}

/// Makes one mount read-only, and keeps its other restrictions, which a bare remount would lift.
pub fn make_read_only(mount: BorrowedFd) -> rustix::io::Result<()> {
    // `statvfs` and `mount` number these three alike. Left unsaid, the atime flags stay as they are.
    let restrictions = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let current = fstatvfs(mount)?.f_flag.bits();
    let mut kept = MountFlags::from_bits_truncate(u32::try_from(current).unwrap_or(u32::MAX)) & restrictions;
    const ST_NOSYMFOLLOW: u64 = 0x2000;
    kept.set(MountFlags::NOSYMFOLLOW, current & ST_NOSYMFOLLOW != 0);
    mount_remount(fd_path(&mount), MountFlags::BIND | MountFlags::RDONLY | kept, c"")
}

/// Makes an attached mount and all below it read-only.
pub fn make_tree_read_only(tree: BorrowedFd) -> Result<()> {
    // Flags to set (read-only), flags to clear, propagation, and a user namespace.
    let change: [u64; 4] = [1, 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the kernel only reads the empty C string and the 32 bytes of `change`, during the call.
    let set = unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree.as_raw_fd(), c"".as_ptr(), flags, &raw const change, 32usize)
    };
    match (set, std::io::Error::last_os_error()) {
        (0, _) => Ok(()),
        (_, error) if error.raw_os_error() == Some(libc::ENOSYS) => make_each_read_only(tree),
        (_, error) => Err(error.into()),
    }
}

/// For kernels before 5.12.
fn make_each_read_only(tree: BorrowedFd) -> Result<()> {
    let top = std::fs::read_link(fd_path(&tree))?;
    make_read_only(tree)?;
    for entry in table()? {
        let Some(below) = entry.point.strip_prefix(&top).ok().filter(|below| *below != Path::new("")) else { continue };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match openat2(tree, below, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
            .and_then(|mount| make_read_only(mount.as_fd()))
        {
            // Another mount hides it.
            Ok(()) | Err(Errno::NOENT | Errno::INVAL) => {}
            Err(error) => return Err(error).cannot("protect", below),
        }
    }
    Ok(())
}

/// Unmounts all that is mounted below `dir`, and deletes nothing.
pub fn unmount_below(dir: &Path) -> Result<()> {
    let mut limit = usize::MAX;
    loop {
        let mut below: Vec<_> = table()?.into_iter().map(|entry| entry.point).collect();
        below.retain(|point| point != dir && point.starts_with(dir));
        // The outermost takes the others with it, and no mount hides it.
        let Some(point) = below.iter().min_by_key(|point| point.as_os_str().len()) else { return Ok(()) };
        if below.len() >= limit {
            return Err(Errno::BUSY).cannot("unmount", point);
        }
        limit = below.len();
        detach(CWD, point.as_os_str()).cannot("unmount", point)?;
    }
}

fn detach(dir: BorrowedFd, name: &OsStr) -> rustix::io::Result<()> {
    let top = openat2(dir, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    // Were this a shared copy of another tree, unmounting its children would unmount the originals.
    mount_change(fd_path(&top), MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    unmount(fd_path(&top), UnmountFlags::DETACH)
}

/// Deletes `path` and all below it, to any depth. Whatever is mounted there is unmounted, never entered, and links
/// are not followed. A missing path is no error.
pub fn remove_tree(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Errno::INVAL).cannot("remove", path);
    };
    match openat(CWD, Path::new(".").join(parent), DIRECTORY, Mode::empty()) {
        Err(Errno::NOENT) => Ok(()),
        parent => parent.and_then(|parent| remove_below(parent, name)),
    }
    .cannot("remove", path)
}

/// A directory that is being emptied.
struct Level {
    identity: (u64, u64),
    /// Subdirectories with something in them. The last is the one being emptied.
    full: Vec<OsString>,
}

/// Holds one descriptor and no stack however deep a container has nested its directories.
fn remove_below(mut dir: OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    let identity = |dir: &OwnedFd| fstat(dir).map(|stat| (stat.st_dev, stat.st_ino));
    if remove_entry(&dir, name)? {
        return Ok(());
    }
    let mut levels = vec![Level { identity: identity(&dir)?, full: vec![name.to_owned()] }];
    while let Some(level) = levels.last() {
        if let Some(name) = level.full.last() {
            dir = openat2(&dir, name, DIRECTORY, Mode::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV)?;
            let mut full = Vec::new();
            for entry in Dir::read_from(&dir)? {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name != "." && name != ".." && !remove_entry(&dir, name)? {
                    full.push(name.to_owned());
                }
            }
            levels.push(Level { identity: identity(&dir)?, full });
            continue;
        }
        levels.pop();
        let Some(parent) = levels.last_mut() else { break };
        dir = openat(&dir, c"..", DIRECTORY, Mode::empty())?;
        if identity(&dir)? != parent.identity {
            return Err(Errno::STALE);
        }
        if let Some(emptied) = parent.full.pop()
            && !remove_entry(&dir, &emptied)?
        {
            return Err(Errno::NOTEMPTY);
        }
    }
    Ok(())
}

/// False for a directory that must be emptied first.
fn remove_entry(dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<bool> {
    loop {
        let removed = match unlinkat(dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(dir, name, AtFlags::REMOVEDIR),
            removed => removed,
        };
        match removed {
            Ok(()) | Err(Errno::NOENT) => return Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            Err(Errno::BUSY) => detach(dir.as_fd(), name)?,
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::mount::{mount_bind, mount_bind_recursive};
    use std::fs;

    /// The test's thread gets a mount namespace of its own, which ends with it.
    fn scratch() -> tempfile::TempDir {
        crate::sys::process::unshare(rustix::thread::UnshareFlags::NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        tempfile::tempdir().unwrap()
    }

    #[test]
    fn reads_a_line_of_the_table() {
        let entry = parse_entry(br"36 27 0:32 / /a\040b\134 rw shared:1 master:2 - cgroup none rw,cpu").unwrap();
        let (point, kind, options) = (r"/a b\".into(), "cgroup".into(), "rw,cpu".into());
        assert_eq!(entry, Entry { id: 36, point, shared: true, slave: true, kind, options });
    }

    #[test]
    fn removal_spares_what_is_mounted_or_linked() {
        let dir = scratch();
        let (kept, doomed) = (dir.path().join("kept"), dir.path().join("doomed"));
        tmpfs(&kept, 0o700, None).unwrap();
        mount_change(&kept, MountPropagationFlags::SHARED).unwrap();
        tmpfs(&kept.join("inner"), 0o700, None).unwrap();
        fs::write(kept.join("inner/canary"), "safe").unwrap();
        fs::create_dir_all(doomed.join("a/bound")).unwrap();
        fs::write(doomed.join("a/file"), "").unwrap();
        std::os::unix::fs::symlink(&kept, doomed.join("link")).unwrap();
        mount_bind_recursive(&kept, doomed.join("a/bound")).unwrap();
        mount_bind(kept.join("inner/canary"), doomed.join("a/file")).unwrap();
        remove_tree(&doomed).unwrap();
        remove_tree(&doomed.join("missing")).unwrap();
        assert!(!doomed.exists());
        assert_eq!(fs::read(kept.join("inner/canary")).unwrap(), b"safe");
        remove_tree(&kept).unwrap();
    }

    #[test]
    fn unmounting_takes_stacked_and_nested_mounts_and_no_file() {
        let dir = scratch();
        fs::create_dir(dir.path().join("a")).unwrap();
        fs::write(dir.path().join("a/kept"), "").unwrap();
        for _ in 0..2 {
            new("tmpfs", &dir.path().join("a"), MountFlags::empty(), "").unwrap();
            tmpfs(&dir.path().join("a/b"), 0o700, None).unwrap();
        }
        unmount_below(dir.path()).unwrap();
        assert_eq!(files::list(&dir.path().join("a")).unwrap(), ["kept"]);
    }

    #[test]
    fn removal_goes_deeper_than_any_path() {
        let dir = scratch();
        tmpfs(&dir.path().join("fast"), 0o700, None).unwrap();
        let mut level = openat(CWD, dir.path().join("fast"), DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..30_000 {
            rustix::fs::mkdirat(&level, "d", Mode::RWXU).unwrap();
            level = openat(&level, "d", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(level);
        remove_tree(&dir.path().join("fast/d")).unwrap();
        assert!(files::list(&dir.path().join("fast")).unwrap().is_empty());
        remove_tree(&dir.path().join("fast")).unwrap();
    }

    #[test]
    fn both_ways_make_a_whole_tree_read_only() {
        let dir = scratch();
        let top = dir.path().join("top");
        for protect in [make_tree_read_only, make_each_read_only] {
            tmpfs(&top, 0o700, None).unwrap();
            tmpfs(&top.join("in ner"), 0o700, None).unwrap();
            protect(fs::File::open(&top).unwrap().as_fd()).unwrap();
            for place in [&top, &top.join("in ner")] {
                assert_eq!(fs::write(place.join("x"), "").unwrap_err().raw_os_error(), Some(libc::EROFS));
                let flags = rustix::fs::statvfs(place).unwrap().f_flag;
                assert!(flags.contains(rustix::fs::StatVfsMountFlags::NOSUID | rustix::fs::StatVfsMountFlags::NODEV));
            }
            remove_tree(&top).unwrap();
        }
    }
}
