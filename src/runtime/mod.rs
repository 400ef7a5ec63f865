//! Runs containers: the keeper, the launcher, cgroups, seccomp and logs. It knows nothing of Kubernetes objects.

mod cgroups;
mod client;
mod devices;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod keeper;
mod launch;
pub mod logs;
mod protocol;
pub mod sandbox;
mod seccomp;
mod signals;
mod spec;

pub use cgroups::{Cgroups, Usage};
pub use client::{Keeper, Session};
pub use devices::regrant;
pub use keeper::{Origin, run_keeper};
pub use launch::{probe_overlay, run_pause};
pub use signals::signal_number;
pub use spec::*;

use crate::sys::dirs::Dirs;
use crate::sys::{Result, mount};

/// Mounts the node's tmpfs, unless it is there.
pub fn mount_run_dir(dirs: &Dirs) -> Result<()> {
    mount::tmpfs(&dirs.run, 0o700, None)
}

/// Ends the keeper and every container, and removes the node's cgroups and its tmpfs.
pub fn reset(dirs: &Dirs, cgroups: &Cgroups) -> Result<()> {
    cgroups.remove("")?;
    mount::remove_tree(&dirs.run)
}
