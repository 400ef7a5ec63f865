//! A container's share of the machine's devices: its nodes in `/dev`, at the start and while it runs.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Uid, chmodat, chownat, fstat, major, makedev, minor, mkdirat,
    mknodat, openat, stat, statat, unlinkat,
};
use rustix::io::Errno;

use super::cgroups::is_standard_device;
use super::protocol::Identity;
use super::{Cgroups, Device, Record};
use crate::sys::root::{Root, fd_path};
use crate::sys::{Context, Error, Result};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// Bounds on the search for stale nodes in a `/dev` that the container can write to.
const MAX_DEPTH: u32 = 8;
const MAX_ENTRIES: usize = 4096;

/// Gives a running container exactly these devices. It blocks. A container that has ended is no error.
pub fn regrant(cgroups: &Cgroups, cgroup: &str, record: &Record, privileged: bool, devices: &[Device]) -> Result<()> {
    let root = Root::open(format!("/proc/{}/root", record.pid).as_ref());
    // A pid that is in the cgroup after its root was opened has not passed to a stranger.
    if !cgroups.contains(cgroup, record.pid) {
        return Ok(());
    }
    if !privileged {
        cgroups.allow_devices(cgroup, devices)?;
    }
    let dev = openat(root?, "dev", HANDLE | OFlags::DIRECTORY, Mode::empty()).context(|| "cannot open its /dev")?;
    // A pod that mounts the machine's `/dev` sees the nodes come and go by itself.
    if fstat(&dev)?.st_dev == stat("/dev")?.st_dev {
        return Ok(());
    }
    let user = Identity { uid: record.uid, gid: record.gid, groups: record.groups.clone() };
    let placed = place(&dev, devices, &user);
    if !privileged {
        prune(&dev, "/dev".as_ref(), devices, MAX_DEPTH);
    }
    placed
}

/// Makes or mends each node below `dev`.
pub(super) fn place(dev: &OwnedFd, devices: &[Device], user: &Identity) -> Result<()> {
    let placed = devices.iter().map(|device| place_one(dev, device, user).cannot("make", device.path.as_ref()));
    placed.fold(Ok(()), Result::and)
}

fn place_one(dev: &OwnedFd, device: &Device, user: &Identity) -> Result<()> {
    let mut parts: Vec<&str> = device.path.strip_prefix("/dev/").unwrap_or_default().split('/').collect();
    let is_plain = parts.iter().all(|part| !matches!(*part, "" | "." | ".."));
    let name = parts.pop().filter(|_| is_plain).ok_or_else(|| Error::new("it is not a plain path in /dev"))?;
    let mut dir = dev.try_clone()?;
    for part in parts {
        let _ = mkdirat(&dir, part, Mode::from_raw_mode(0o755));
        // What is mounted on the way is a volume, and the pod's own affair.
        let Some(inner) = own_directory(&dir, part.as_ref())? else { return Ok(()) };
        dir = inner;
    }
    let own = fstat(&dir)?.st_dev;
    match statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) if found.st_dev != own => return Ok(()),
        Ok(found) if is_node_of(&found, device) => {}
        _ => {
            let _ = unlinkat(&dir, name, AtFlags::empty());
            mknodat(&dir, name, kind(device), Mode::empty(), makedev(device.major, device.minor))?;
        }
    }
    // The container could swap the name for a link, so owner and mode go to what has been checked.
    let node = openat(&dir, name, HANDLE, Mode::empty())?;
    let found = fstat(&node)?;
    if found.st_dev != own || !is_node_of(&found, device) {
        return Err(Error::new("the container has put something else there"));
    }
    let (uid, mode) = access(device, user);
    chownat(&node, c"", Some(Uid::from_raw(uid)), Some(Gid::from_raw(device.gid)), AtFlags::EMPTY_PATH)?;
    Ok(chmodat(rustix::fs::CWD, fd_path(&node), Mode::from_raw_mode(mode), AtFlags::empty())?)
}

/// The owner and mode that the machine has, unless they would shut the container's user out. Groups cannot be added
/// to a running process, and udev sets a device's group only after it has appeared.
fn access(device: &Device, user: &Identity) -> (u32, u32) {
    let shift = match () {
        () if user.uid == device.uid => 6,
        () if user.gid == device.gid || user.groups.contains(&device.gid) => 3,
        () => 0,
    };
    if device.mode >> shift & 6 == 6 { (device.uid, device.mode) } else { (user.uid, device.mode | 0o600) }
}

/// Removes the nodes that are neither standard nor among `devices`.
fn prune(dir: &OwnedFd, path: &Path, devices: &[Device], depth: u32) {
    let listing = openat(dir, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
    for entry in listing.into_iter().flatten().map_while(Result::ok).take(MAX_ENTRIES) {
        let Some(name) = entry.file_name().to_str().ok().filter(|name| !matches!(*name, "." | "..")) else { continue };
        let (Ok(found), path) = (statat(dir, name, AtFlags::SYMLINK_NOFOLLOW), path.join(name)) else { continue };
        match FileType::from_raw_mode(found.st_mode) {
            FileType::CharacterDevice if is_standard_device(major(found.st_rdev), minor(found.st_rdev)) => {}
            _ if devices.iter().any(|device| Path::new(&device.path) == path) => {}
            // A volume's mount point refuses to go.
            FileType::CharacterDevice | FileType::BlockDevice => _ = unlinkat(dir, name, AtFlags::empty()),
            FileType::Directory if depth > 0 => {
                if let Ok(Some(inner)) = own_directory(dir, name.as_ref()) {
                    prune(&inner, &path, devices, depth - 1);
                }
            }
            _ => {}
        }
    }
}

/// `None` if another file system is mounted there. A link is an error.
fn own_directory(parent: &OwnedFd, name: &Path) -> Result<Option<OwnedFd>, Errno> {
    let dir = openat(parent.as_fd(), name, HANDLE | OFlags::DIRECTORY, Mode::empty())?;
    Ok((fstat(&dir)?.st_dev == fstat(parent)?.st_dev).then_some(dir))
}

fn kind(device: &Device) -> FileType {
    if device.block { FileType::BlockDevice } else { FileType::CharacterDevice }
}

fn is_node_of(found: &Stat, device: &Device) -> bool {
    FileType::from_raw_mode(found.st_mode) == kind(device) && found.st_rdev == makedev(device.major, device.minor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_changes_hands_only_if_the_user_could_not_open_it() {
        let user = Identity { uid: 1000, gid: 1000, groups: vec![20] };
        for (gid, mode, want) in
            [(20, 0o660, (0, 0o660)), (0, 0o666, (0, 0o666)), (44, 0o660, (1000, 0o660)), (20, 0o440, (1000, 0o640))]
        {
            assert_eq!(access(&Device { gid, mode, ..Device::default() }, &user), want, "{gid} {mode:o}");
        }
    }

    #[test]
    fn nodes_stay_inside_the_containers_dev() {
        let outer = tempfile::tempdir().unwrap();
        let (inner, canary) = (outer.path().join("dev"), outer.path().join("canary"));
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(&canary, "kept").unwrap();
        std::os::unix::fs::symlink(outer.path(), inner.join("bus")).unwrap();
        std::os::unix::fs::symlink(&canary, inner.join("radio")).unwrap();
        let dev = rustix::fs::open(&inner, HANDLE, Mode::empty()).unwrap();
        for (path, is_made) in [("/dev/bus/x", false), ("/dev/../x", false), ("/x", false), ("/dev/radio", true)] {
            let device = Device { path: path.into(), major: 1, minor: 3, ..Device::default() };
            assert_eq!(place(&dev, &[device], &Identity::default()).is_ok(), is_made, "{path}");
        }
        assert_eq!(crate::sys::files::list(outer.path()).unwrap(), ["canary", "dev"]);
        assert_eq!(std::fs::read(canary).unwrap(), b"kept");
    }
}
