//! The roles in which the agent runs this binary. They are not in the help, since nobody else has a use for them.

use std::process::ExitCode;
use std::time::Duration;

use super::flags::Flags;
use crate::node::Home;
use crate::runtime::Origin;
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::{Error, Result};
use crate::{net, runtime};

/// A process that is dying may close its sockets well before it lets go of its lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut state, mut cgroup_parent, mut pause) = (None, String::new(), false);
    let mut origin = Origin::Agent;
    while let Some(arg) = flags.next()? {
        match arg.text() {
            "--state-dir" => state = Some(flags.path()?),
            "--cgroup-parent" => cgroup_parent = flags.text()?,
            "--resume" => origin = Origin::Upgrade(descriptor(&flags.text()?)?),
            "--rehearse" => origin = Origin::Rehearsal(descriptor(&flags.text()?)?),
            "--pause" => pause = true,
            _ => return Err(flags.unexpected()),
        }
    }
    require_root("run containers")?;
    let dirs = Dirs::locate(state)?;
    // The pods' host ports may now be given to others. A new agent that has the folder already does this itself.
    let clear_up = || {
        if let Ok(Some(_home)) = Home::lock_within(&dirs, LOCK_PATIENCE) {
            let _ = net::reset(&dirs);
        }
    };
    if pause { runtime::run_pause() } else { runtime::run_keeper(dirs.clone(), &cgroup_parent, origin, &clear_up) }?;
    Ok(ExitCode::SUCCESS)
}

fn descriptor(text: &str) -> Result<i32> {
    text.parse().map_err(|_| Error::new(format!("{text:?} is not the number of a descriptor")))
}
