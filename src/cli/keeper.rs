//! The roles in which the agent runs this binary. They are not in the help, since nobody else has a use for them.

use std::process::ExitCode;

use super::flags::Flags;
use crate::runtime;
use crate::sys::Result;
use crate::sys::dirs::{Dirs, require_root};

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut state, mut cgroup_parent, mut pause) = (None, String::new(), false);
    while let Some(arg) = flags.next()? {
        match arg.text() {
            "--state-dir" => state = Some(flags.path()?),
            "--cgroup-parent" => cgroup_parent = flags.text()?,
            "--pause" => pause = true,
            _ => return Err(flags.unexpected()),
        }
    }
    require_root("run containers")?;
    let dirs = Dirs::locate(state)?;
    if pause { runtime::run_pause(&dirs) } else { runtime::run_keeper(dirs, &cgroup_parent) }?;
    Ok(ExitCode::SUCCESS)
}
