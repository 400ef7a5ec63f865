//! The container's root: overlays of the image, and the switch into it.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, XattrFlags, symlinkat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{chdir, chroot, fchdir, pivot_root};
use rustix::thread::UnshareFlags;

use super::plan::Plan;
use crate::sys::root::{Root, fd_path};
use crate::sys::{Context, Error, Result, files, mount, process, random_u64};

/// From here on, nothing that this process mounts reaches the machine.
pub fn leave_the_machines_mounts() -> Result<()> {
    process::unshare(UnshareFlags::NEWNS)
        .and_then(|()| mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC))
        .context(|| "cannot create a mount namespace")
}

/// Mounts the image on `stage`. Gives the root, and the other writable mounts that are part of it.
pub fn mount_image(plan: &Plan, stage: &Path) -> Result<(Root, Vec<OwnedFd>)> {
    let scratch = Path::new(&plan.scratch);
    // A volatile overlay cannot be mounted twice, and one may be left from before a power cut.
    mount::remove_tree(scratch)?;
    files::create_dir(scratch)?;
    overlay(&plan.layers, &scratch.join("root"), 0o755, stage).context(|| "cannot mount the image")?;
    let root = Root::open(stage)?;
    let mut parts = Vec::new();
    for (number, dir) in plan.host_dirs.iter().enumerate() {
        let part = mount_host_path(&root, dir, &scratch.join(number.to_string()));
        parts.extend(part.cannot("give the container the machine's", dir.as_ref())?);
    }
    Ok((root, parts))
}

/// Tries, in a folder below `place`, what layers and containers need of a file system. Moves the calling thread into
/// a new mount namespace, for good.
pub fn probe_overlay(place: &Path) -> Result<()> {
    leave_the_machines_mounts()?;
    let scratch = place.join(format!(".coracle-doctor-{:016x}", random_u64()));
    let (lower, stage) = (scratch.join("lower"), scratch.join("stage"));
    let tried = files::create_dir(&lower).and_then(|()| files::create_dir(&stage)).and_then(|()| {
        overlay(&[lower.to_string_lossy().into()], &scratch.join("upper"), 0o755, &stage)?;
        rustix::fs::setxattr(&lower, "trusted.overlay.opaque", b"y", XattrFlags::empty()).map_err(|errno| {
            Error::from(errno).remedy("Layers need extended attributes: put --state-dir on a file system such as ext4.")
        })
    });
    tried.and(mount::remove_tree(&scratch))
}

/// `lower` is topmost first. The writable layer is made at `upper`, with this mode.
fn overlay(lower: &[String], upper: &Path, mode: u32, target: &Path) -> Result<()> {
    let work = upper.with_extension("work");
    for dir in [upper, &work] {
        fs::create_dir(dir).cannot("create", dir)?;
    }
    fs::set_permissions(upper, fs::Permissions::from_mode(mode)).cannot("set the mode of", upper)?;
    // Each directory is named by its descriptor's number. So 500 layers fit in the one page that options may fill,
    // no character needs escaping, and the container's mount table shows none of the machine's paths.
    let mut held = Vec::new();
    let mut number = |dir: &Path| {
        held.push(Root::open(dir)?);
        Ok(held.last().map_or(-1, |dir| dir.as_fd().as_raw_fd()).to_string())
    };
    let lower = lower.iter().map(|dir| number(dir.as_ref())).collect::<Result<Vec<_>>>()?.join(":");
    // Unless it is volatile, unmounting an overlay syncs the whole file system under it.
    let options = format!("lowerdir={lower},upperdir={},workdir={},index=off,volatile", number(upper)?, number(&work)?);
    chdir("/proc/self/fd")?;
    let mounted = mount::new("overlay", target, MountFlags::empty(), &options);
    chdir("/")?;
    mounted.map_err(|errno| match errno {
        Errno::NODEV => Error::new("the kernel has no overlayfs").remedy("Run `modprobe overlay`."),
        Errno::INVAL => Error::from(errno)
            .remedy("Overlayfs needs --state-dir on a local file system such as ext4, not on FAT, NFS or an overlay."),
        _ => errno.into(),
    })
}

/// A directory gets a writable layer, a link is copied, and a file is mounted read-only.
fn mount_host_path(root: &Root, path: &str, upper: &Path) -> Result<Option<OwnedFd>> {
    let place = Path::new(path);
    let found = match place.symlink_metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    if found.is_dir() {
        let target = root.ensure(place, FileType::Directory)?;
        overlay(&[path.into()], upper, found.mode(), &fd_path(&target))?;
        return root.open_path(place, OFlags::PATH).map(Some);
    }
    if found.is_symlink() {
        let parent = root.ensure(place.parent().unwrap_or(place), FileType::Directory)?;
        match symlinkat(fs::read_link(place)?, parent, place.file_name().unwrap_or_default()) {
            Ok(()) | Err(Errno::EXIST) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        }
    }
    let file = mount::clone_tree(rustix::fs::open(place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.as_fd())?;
    mount::attach(file.as_fd(), root.ensure(place, FileType::RegularFile)?.as_fd())?;
    mount::make_read_only(file.as_fd())?;
    Ok(None)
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
