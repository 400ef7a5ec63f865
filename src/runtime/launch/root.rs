//! The switch to a new root.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{chdir, chroot, fchdir, pivot_root};
use rustix::thread::UnshareFlags;

use crate::sys::{Context, Result, mount, process};

/// From here on, nothing that this process mounts reaches the machine.
pub fn leave_the_machines_mounts() -> Result<()> {
    process::unshare(UnshareFlags::NEWNS)
        .and_then(|()| mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC))
        .context(|| "cannot create a mount namespace")
}

/// Makes the mount on `stage` the root, and drops every other from this namespace.
pub fn switch_to(stage: &Path) -> Result<()> {
    // Pivoting onto the same place stacks the old root on the new one, so no directory is needed to hold it.
    let pivot = || chdir(stage).and_then(|()| pivot_root(".", "."));
    let switch = || {
        match pivot() {
            Err(Errno::INVAL) => leave_initramfs().and_then(|()| pivot()),
            pivoted => pivoted,
        }?;
        unmount(".", UnmountFlags::DETACH)?;
        chdir("/")
    };
    switch().context(|| "cannot switch to the container's root")
}

/// An initramfs cannot be pivoted away, having no parent mount. A copy of it, mounted on top, can.
fn leave_initramfs() -> rustix::io::Result<()> {
    let old = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let copy = mount::clone_tree(old.as_fd())?;
    mount::attach(copy.as_fd(), old.as_fd())?;
    fchdir(&copy)?;
    chroot(".")
}
