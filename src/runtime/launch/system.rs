//! The kernel's file systems in a container: `/proc`, `/dev` and `/sys`, and what is hidden in them.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, chownat, makedev, mkdirat, mknodat, openat, symlinkat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change};

use super::site::{Luggage, Tree};
use crate::runtime::Cgroups;
use crate::runtime::cgroups::{MOUNT, STANDARD_DEVICES};
use crate::sys::root::{Root, fd_path, kind_of};
use crate::sys::{Context, Error, Result, files, mount};

/// The kubelet's lists.
const MASKED: &str = "/proc/asound /proc/acpi /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/timer_list /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

const LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Gives the null device that it made, for masking. Nothing else can reach these mounts yet, so none can be swapped.
pub fn mount_all(root: &Root, privileged: bool) -> Result<OwnedFd> {
    let top = root.as_fd();
    mount_in(top, "/proc", "proc", INERT, "")?;
    mount_in(top, "/sys", "sysfs", if privileged { INERT } else { INERT | MountFlags::RDONLY }, "")?;
    let dev = mount_in(top, "/dev", "tmpfs", MountFlags::NOSUID | MountFlags::STRICTATIME, "mode=755,size=65536k")?;
    let terminals = "newinstance,ptmxmode=0666,mode=0620,gid=5";
    mount_in(dev.as_fd(), "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    match mount_in(dev.as_fd(), "/dev/mqueue", "mqueue", INERT, "") {
        Err(error) if error.errno() != Some(Errno::NODEV) => return Err(error),
        _ => {}
    }
    fill_dev(&dev).context(|| "cannot fill /dev")
}

/// Mounts on the entry of `parent` that `path` ends in, and gives the new mount.
fn mount_in(parent: BorrowedFd, path: &str, kind: &str, flags: MountFlags, options: &str) -> Result<OwnedFd> {
    let name = path.rsplit('/').next().unwrap_or(path);
    let open = || openat(parent, name, HANDLE | OFlags::DIRECTORY, Mode::empty());
    let target = match open() {
        Err(Errno::NOENT) => mkdirat(parent, name, Mode::from_raw_mode(0o755)).and_then(|()| open()),
        Err(Errno::NOTDIR) => {
            return Err(Error::new(format!("the image's {path} is not a real directory")).remedy("Rebuild the image."));
        }
        target => target,
    };
    let mounted = target.and_then(|target| mount::new(kind, &fd_path(&target), flags, options));
    mounted.and_then(|()| open()).cannot("mount", path.as_ref())
}

fn fill_dev(dev: &OwnedFd) -> Result<OwnedFd> {
    for (name, major, minor) in STANDARD_DEVICES {
        mknodat(dev, name, FileType::CharacterDevice, Mode::from_raw_mode(0o666), makedev(major.into(), minor.into()))?;
    }
    for (name, target) in LINKS {
        symlinkat(target, dev, name)?;
    }
    Ok(openat(dev, "null", HANDLE, Mode::empty())?)
}

/// Makes a node for each device of the machine. Devices may come and go meanwhile.
pub fn copy_devices(dev: &Root, below: &Path) -> Result<()> {
    for entry in fs::read_dir(Path::new("/dev").join(below)).into_iter().flatten().flatten() {
        let (name, Ok(found)) = (entry.file_name(), entry.metadata()) else { continue };
        let kind = found.file_type();
        if ["pts", "shm", "mqueue", "console"].iter().any(|own| name == *own) {
            continue;
        } else if kind.is_dir() {
            copy_devices(dev, &below.join(name))?;
        } else if kind.is_char_device() || kind.is_block_device() {
            let dir = dev.ensure(below, FileType::Directory)?;
            let (uid, gid) = (Some(Uid::from_raw(found.uid())), Some(Gid::from_raw(found.gid())));
            match mknodat(
                &dir,
                &name,
                FileType::from_raw_mode(found.mode()),
                Mode::from_raw_mode(found.mode()),
                found.rdev(),
            ) {
                Err(Errno::EXIST) => Ok(()),
                made => made.and_then(|()| chownat(&dir, &name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)),
            }
            .cannot("copy", &entry.path())?;
        }
    }
    Ok(())
}

/// The container's own cgroup in each tree, with where that tree is mounted. As under containerd, a privileged
/// container sees the whole tree on v2.
pub fn pack_cgroups<'a>(
    cgroups: &'a Cgroups,
    name: &str,
    privileged: bool,
    luggage: &mut Luggage,
) -> Result<Vec<(&'a Path, Tree)>> {
    let pack = |(mount, own): (&'a Path, PathBuf)| {
        let source = Root::open(if privileged && mount == MOUNT { mount } else { &own })?;
        Ok((mount, luggage.add(mount::clone_tree(source.as_fd())?)))
    };
    cgroups.places(name).into_iter().map(pack).collect()
}

/// Shows the container its cgroups where programs look for their limits. A privileged one may write there.
pub fn mount_cgroups(root: &Root, trees: &[(&Path, Tree)], privileged: bool) -> Result<()> {
    let bind = |source: &Tree, target: &Path| -> Result<()> {
        let tree = mount::clone_tree(source.as_fd())?;
        mount::attach(tree.as_fd(), root.ensure(target, FileType::Directory)?.as_fd())?;
        if !privileged {
            mount::make_read_only(tree.as_fd())?;
        }
        Ok(())
    };
    let top = Path::new(MOUNT);
    if let [(mount, only)] = trees
        && *mount == top
    {
        return bind(only, top);
    }
    mount::new("tmpfs", &fd_path(&root.open_path(top, OFlags::PATH)?), INERT, "mode=755")?;
    let dir = root.open_path(top, OFlags::PATH)?;
    for (mount, own) in trees {
        bind(own, mount)?;
        let joint = mount.file_name().unwrap_or_default().to_string_lossy();
        for controller in joint.split(',').filter(|controller| *controller != joint) {
            symlinkat(&*joint, &dir, controller)?;
        }
    }
    if !privileged {
        mount::make_read_only(dir.as_fd())?;
    }
    Ok(())
}

/// The folders that the kubelet also masks, where the machine has them.
pub fn throttle_counters() -> Result<Vec<PathBuf>> {
    let cpus = Path::new("/sys/devices/system/cpu");
    if !cpus.join("cpu0/thermal_throttle").exists() {
        return Ok(Vec::new());
    }
    Ok(files::list(cpus)?.iter().map(|cpu| cpus.join(cpu).join("thermal_throttle")).collect())
}

/// Hides or protects the parts of `/proc` and `/sys` that tell of the machine or act on it.
pub fn restrict(root: &Root, null: &OwnedFd, throttle_counters: &[PathBuf]) -> Result<()> {
    for path in READ_ONLY.split(' ') {
        cover(root, path.as_ref(), &|target| {
            let copy = mount::clone_tree(target.as_fd())?;
            mount::attach(copy.as_fd(), target.as_fd())?;
            mount::make_read_only(copy.as_fd())
        })?;
    }
    let mask = |target: &OwnedFd| {
        if kind_of(target)?.is_dir() {
            return mount::new("tmpfs", &fd_path(target), INERT | MountFlags::RDONLY, "");
        }
        mount::attach(mount::clone_tree(null.as_fd())?.as_fd(), target.as_fd())
    };
    MASKED.split(' ').try_for_each(|path| cover(root, path.as_ref(), &mask))?;
    throttle_counters.iter().try_for_each(|path| cover(root, path, &mask))
}

fn cover(root: &Root, path: &Path, with: &dyn Fn(&OwnedFd) -> rustix::io::Result<()>) -> Result<()> {
    match root.open_path(path, OFlags::PATH) {
        Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::NOTDIR)) => Ok(()),
        target => with(&target?).cannot("protect", path),
    }
}

/// Shows the container's terminal as its console.
pub fn mount_console(root: &Root, terminal: BorrowedFd) -> Result<()> {
    let console = mount::clone_tree(terminal)?;
    mount::attach(console.as_fd(), root.ensure("/dev/console".as_ref(), FileType::RegularFile)?.as_fd())?;
    Ok(mount_change(fd_path(&console), MountPropagationFlags::PRIVATE)?)
}
