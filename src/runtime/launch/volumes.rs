//! Binds the machine's files into a container. Both ends are held by descriptor, so neither can be swapped for a link
//! between being checked and being mounted.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, fchmod, fstat, mkdirat, openat, openat2, statx,
};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};

use super::plan::Bind;
use super::site::{Luggage, Tree};
use crate::runtime::Propagation;
use crate::sys::root::{Root, fd_path, kind_of};
use crate::sys::{Context, Error, Result, mount};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const PROC_MAGIC: u32 = 0x9fa0;
/// Files that tools such as lxcfs replace, and that no runtime trusts.
const REPLACEABLE_IN_PROC: &str = "cpuinfo diskstats meminfo stat swaps uptime loadavg slabinfo";

pub fn open_source(bind: &Bind) -> Result<OwnedFd> {
    let source = Path::new(&bind.source);
    match bind.sub_path.as_str() {
        "" => rustix::fs::open(source, HANDLE, Mode::empty()).cannot("open", source),
        below => open_sub_path(source, below.as_ref()).context(|| format!("failed to prepare subPath {below:?}")),
    }
}

/// Links may be followed as long as they stay in the volume. Missing directories get the volume's own mode.
fn open_sub_path(volume: &Path, below: &Path) -> Result<OwnedFd> {
    let volume = volume.canonicalize().cannot("open", volume)?;
    let top = Root::open(&volume)?;
    let mode = Mode::from_raw_mode(fstat(&top)?.st_mode);
    let (mut path, mut reached) = (volume.clone(), top.as_fd().try_clone_to_owned()?);
    for part in below.components().filter(|part| *part != Component::CurDir) {
        path.push(part);
        if matches!(part, Component::Normal(_)) && path.symlink_metadata().is_err() {
            match mkdirat(&reached, part.as_os_str(), mode) {
                Err(Errno::EXIST) => {}
                made => {
                    made?;
                    // `mkdir` drops the setgid bit.
                    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    fchmod(openat(&reached, part.as_os_str(), flags, Mode::empty())?, mode)?;
                }
            }
        }
        path = path.canonicalize()?;
        let inside = path.strip_prefix(&volume).map_err(|_| Error::new("it leads out of the volume"))?;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        reached = openat2(&top, Path::new(".").join(inside), HANDLE, Mode::empty(), resolve)?;
    }
    Ok(reached)
}

pub fn check_propagation(source: &OwnedFd, bind: &Bind) -> Result<()> {
    if bind.propagation == Propagation::None {
        return Ok(());
    }
    let id = statx(source, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
    match mount::table()?.into_iter().find(|entry| entry.id == id) {
        Some(on) if !(on.shared || (on.slave && bind.propagation == Propagation::HostToContainer)) => {
            let point = on.point.display();
            Err(Error::new(format!("{} is mounted on {point}, which is not a shared mount", bind.source))
                .remedy(format!("Run `mount --make-rshared {point}`, or remove mountPropagation.")))
        }
        _ => Ok(()),
    }
}

/// A copy that is taken among the machine's mounts is a peer of the original. So it can go on passing mounts, if the
/// volume asks for that, however private the rest of the container is.
pub fn pack(source: &OwnedFd, bind: &Bind, luggage: &mut Luggage) -> Result<Tree> {
    // A file has no mounts below it, and the search for them would go through all that are on its file system.
    let copy = if kind_of(source)?.is_dir() { mount::clone_tree } else { mount::clone_one }(source.as_fd())?;
    Ok(luggage.add_with(copy, propagation(bind)))
}

fn propagation(bind: &Bind) -> MountPropagationFlags {
    match bind.propagation {
        Propagation::None => MountPropagationFlags::PRIVATE,
        Propagation::HostToContainer => MountPropagationFlags::DOWNSTREAM,
        Propagation::Bidirectional => MountPropagationFlags::SHARED,
    }
}

/// A copy to take the place of what `pack` gave. Being newer than the root, it follows it in the container's mount
/// table, where programs take the last match for a path.
pub fn unpack(packed: &Tree) -> Result<OwnedFd> {
    let copy = mount::clone_tree(packed.as_fd())?;
    mount_change(fd_path(packed), MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(copy)
}

/// Mounts what `unpack` gave.
pub fn place(root: &Root, bind: &Bind, tree: &OwnedFd) -> Result<()> {
    let is_dir = kind_of(tree)?.is_dir();
    let target = root.ensure(bind.target.as_ref(), if is_dir { FileType::Directory } else { FileType::RegularFile })?;
    if kind_of(&target)?.is_dir() != is_dir {
        let (source, target) = if is_dir { ("directory", "file") } else { ("file", "directory") };
        return Err(Error::new(format!("the source is a {source}, and the container has a {target} there")));
    }
    check_target(root, bind, &target, tree)?;
    mount::attach(tree.as_fd(), target.as_fd())?;
    mount_change(fd_path(tree), propagation(bind) | MountPropagationFlags::REC)?;
    if bind.recursive_read_only {
        mount::make_tree_read_only(tree.as_fd())?;
    } else if bind.read_only {
        mount::make_read_only(tree.as_fd())?;
    }
    Ok(())
}

/// A link in the image may have led the mount path somewhere that it must not go.
fn check_target(root: &Root, bind: &Bind, target: &OwnedFd, tree: &OwnedFd) -> Result<()> {
    let (top, found) = (fstat(root)?, fstat(target)?);
    if (top.st_dev, top.st_ino) == (found.st_dev, found.st_ino) {
        return Err(Error::new("in the image, that path leads to /"));
    }
    let is_proc = |fd: &OwnedFd| mount::magic(&fd_path(fd)) == Some(PROC_MAGIC);
    let replaceable = |name| REPLACEABLE_IN_PROC.split(' ').any(|known| known == name);
    if is_proc(target) && !is_proc(tree) && !bind.target.strip_prefix("/proc/").is_some_and(replaceable) {
        return Err(Error::new("a volume cannot be mounted inside /proc"));
    }
    Ok(())
}
