//! Starts a keeper, from a view of this binary that nothing can write to.
//!
//! A launcher is a fork of the keeper, so a container whose program is `/proc/self/exe` gets a handle on that file.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::runtime::protocol::{Home, keeper_command};
use crate::sys::dirs::Dirs;
use crate::sys::root::fd_path;
use crate::sys::{Context, Error, Result, files, mount};

const RUNNING: &str = "/proc/self/exe";

/// Blocks until the new keeper serves, or has found another.
pub fn keeper(dirs: &Dirs, cgroup_parent: &str) -> Result<()> {
    let binary = protected_binary(dirs)?;
    let mut command = keeper_command(&binary, dirs, cgroup_parent);
    let ended = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).output()?;
    match String::from_utf8_lossy(&ended.stderr).trim() {
        "" if ended.status.success() => Ok(()),
        "" => Err(Error::new(ended.status.to_string())),
        complaint => Err(Error::new(complaint.trim_start_matches("coracle: "))),
    }
}

pub fn protected_binary(dirs: &Dirs) -> Result<OwnedFd> {
    let home = Home::of(dirs);
    files::create_dir(&home.containers())?;
    read_only_view(&home.binary()).or_else(|_| sealed_copy()).context(|| "cannot protect the binary")
}

/// The file through a read-only mount that is no longer attached, and so can never be made writable or be copied.
/// It shares the agent's pages. Unlike an overlay, it also keeps the kernel refusing to overwrite the running file.
fn read_only_view(place: &Path) -> Result<OwnedFd> {
    mount::remove_tree(place)?;
    File::create(place)?;
    mount_bind(fs::read_link(RUNNING)?, place)?;
    let view = File::open(place).map_err(Error::from);
    let view = view.and_then(|view| Ok(mount::make_read_only(view.as_fd()).map(|()| view)?));
    unmount(place, UnmountFlags::DETACH)?;
    let identity = |found: fs::Metadata| (found.dev(), found.ino());
    let view = view?;
    if identity(view.metadata()?) != identity(fs::metadata(RUNNING)?) {
        return Err(Error::new("the binary has been replaced"));
    }
    Ok(view.into())
}

/// For when the running binary is no longer on the disk. It costs the binary's size in memory.
fn sealed_copy() -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 do not know the flag, and later ones may need it.
    let copy = memfd_create("coracle", flags | MemfdFlags::EXEC).or_else(|_| memfd_create("coracle", flags))?;
    let mut copy = File::from(copy);
    let (source, sink): (&mut dyn std::io::Read, &mut dyn std::io::Write) = (&mut File::open(RUNNING)?, &mut copy);
    std::io::copy(source, sink)?;
    fcntl_add_seals(&copy, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(File::open(fd_path(&copy))?.into())
}
