//! The blank mount namespace, from which those of containers are copied.
//!
//! A copy of the machine's would take longer with every pod, each of which has mounts there.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{chdir, chroot, fchdir, pivot_root};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use crate::sys::root::Root;
use crate::sys::{Context, Result, files, mount, process};

/// Where a container's root is put together.
pub const STAGE: &str = "/stage";

/// Makes the blank namespace, which has a tmpfs for a root, `/proc`, and nothing of the machine's. `scratch` is any
/// directory.
pub fn make_blank(scratch: &Path) -> Result<OwnedFd> {
    let machine = current_namespace()?;
    let blank = leave_the_machines_mounts().and_then(|()| clear(scratch)).and_then(|()| current_namespace());
    if move_into_link_name_space(machine.as_fd(), None).is_err() {
        // No path leads anywhere now. The next keeper adopts what runs.
        process::exit(1);
    }
    blank
}

/// From here on, no mount passes between this thread and the machine.
pub fn leave_the_machines_mounts() -> Result<()> {
    process::unshare(UnshareFlags::NEWNS)
        .and_then(|()| mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC))
        .context(|| "cannot create a mount namespace")
}

fn clear(scratch: &Path) -> Result<()> {
    mount::tmpfs(scratch, 0o700, None)?;
    let proc = scratch.join("proc");
    files::create_dir(&proc)?;
    mount::new("proc", &proc, MountFlags::empty(), "").cannot("mount", &proc)?;
    match switch_to(scratch) {
        Err(error) if error.errno() == Some(Errno::INVAL) => cover_root(scratch),
        switched => switched,
    }?;
    files::create_dir(STAGE.as_ref())
}

/// Makes the mount on `stage` the root, and drops every other from this namespace.
pub fn switch_to(stage: &Path) -> Result<()> {
    // Pivoting onto the same place stacks the old root on the new one, so no directory is needed to hold it.
    let pivoted = chdir(stage).and_then(|()| pivot_root(".", "."));
    let switched = pivoted.and_then(|()| unmount(".", UnmountFlags::DETACH)).and_then(|()| chdir("/"));
    switched.context(|| "cannot switch to a new root")
}

/// An initramfs cannot be pivoted away, having no parent mount. So it is stripped of its mounts, which would keep
/// disks busy, and covered with `stage`. That can be pivoted away.
fn cover_root(stage: &Path) -> Result<()> {
    let (old, new) = (Root::open("/".as_ref())?, mount::clone_tree(Root::open(stage)?.as_fd())?);
    for entry in mount::table()?.iter().rev().filter(|entry| entry.point != Path::new("/")) {
        // It may have gone with the one that it was on.
        let _ = unmount(&entry.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    mount::attach(new.as_fd(), old.as_fd())?;
    change_root(new.as_fd())
}

pub fn change_root(root: BorrowedFd) -> Result<()> {
    fchdir(root).and_then(|()| chroot(".")).context(|| "cannot change the root")
}

/// Moves to a copy of the blank namespace.
pub fn enter(blank: BorrowedFd) -> Result<()> {
    enter_copy_of(blank).context(|| "cannot create a mount namespace")
}

pub fn enter_copy_of(namespace: BorrowedFd) -> rustix::io::Result<()> {
    move_into_link_name_space(namespace, None).and_then(|()| process::unshare(UnshareFlags::NEWNS))
}

pub fn current_namespace() -> Result<OwnedFd> {
    let own = Path::new("/proc/thread-self/ns/mnt");
    Ok(File::open(own).cannot("open", own)?.into())
}

#[cfg(test)]
mod tests {
    use rustix::fs::inotify;

    use super::*;

    /// Like an initramfs, a root that is mounted on a shared mount cannot be pivoted away.
    fn refuse_pivots() {
        let old = Root::open("/".as_ref()).unwrap();
        let copy = mount::clone_tree(old.as_fd()).unwrap();
        mount_change("/", MountPropagationFlags::SHARED).unwrap();
        mount::attach(copy.as_fd(), old.as_fd()).unwrap();
        change_root(copy.as_fd()).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    }

    #[test]
    fn it_keeps_no_disk_busy_and_can_be_left_whatever_the_machines_root() {
        let dir = tempfile::tempdir().unwrap();
        let (disk, scratch) = (dir.path().join("disk"), dir.path().join("scratch"));
        let check = |prepare: fn()| {
            leave_the_machines_mounts().unwrap();
            prepare();
            mount::tmpfs(&disk, 0o700, None).unwrap();
            let watch = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC).unwrap();
            inotify::add_watch(&watch, &disk, inotify::WatchFlags::DELETE_SELF).unwrap();
            let blank = make_blank(&scratch).unwrap();
            unmount(&disk, UnmountFlags::empty()).unwrap();
            // The event comes only once no namespace has the file system.
            rustix::io::read(&watch, &mut [0; 256]).unwrap();
            enter(blank.as_fd()).unwrap();
            assert_eq!(files::list("/".as_ref()).unwrap(), ["proc", "stage"]);
            mount::tmpfs(STAGE.as_ref(), 0o700, None).unwrap();
            switch_to(STAGE.as_ref()).unwrap();
        };
        for prepare in [|| {}, refuse_pivots] {
            std::thread::scope(|scope| scope.spawn(|| check(prepare)).join()).unwrap();
        }
    }
}
