//! The first process of a pod's shared pid namespace, which keeps it alive and reaps its orphans.

use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::mount::MountFlags;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::{blank, program, report};
use crate::runtime::Stage;
use crate::runtime::protocol::Identity;
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Error, Result, mount, process};

const NOBODY: u32 = 65535;

/// The pod's containers can look into this process, so it starts afresh, with none of the keeper's memory.
pub fn exec(dirs: &Dirs, socket: BorrowedFd, blank: BorrowedFd) -> Result<()> {
    dup2_stdin(socket)?;
    dup2_stdout(blank)?;
    let mut command = std::process::Command::new("/proc/self/exe");
    Err(Error::from(command.arg0("coracle").args(["keeper", "--pause", "--state-dir"]).arg(&dirs.state).exec()))
        .context(|| "cannot run the pause process")
}

/// Standard input is the socket to the keeper, and standard output the blank mount namespace.
pub fn run_pause() -> Result<()> {
    let socket = rustix::stdio::stdin();
    if let Err(error) = give_up_everything(socket) {
        report::failed(socket, Stage::Start, &error);
        return Err(error);
    }
    loop {
        rustix::event::pause();
    }
}

fn give_up_everything(socket: BorrowedFd) -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_name(c"pause")?;
    process::reset_signals();
    // The kernel then reaps children by itself.
    process::ignore_signal(libc::SIGCHLD);
    rustix::process::setsid()?;
    let stage = Path::new(blank::STAGE);
    blank::enter(rustix::stdio::stdout())?;
    mount::new("tmpfs", stage, MountFlags::RDONLY, "mode=555").cannot("mount a tmpfs on", stage)?;
    blank::switch_to(stage)?;
    program::leave_keyring()?;
    let identity = Identity { uid: NOBODY, gid: NOBODY, groups: Vec::new() };
    program::become_user(&identity, 0, 0)?;
    rustix::thread::set_no_new_privs(true)?;
    report::ready(socket, &identity, None)?;
    let (ended, _) = rustix::pipe::pipe()?;
    Ok(dup2_stdout(&ended).and_then(|()| dup2_stderr(&ended)).and_then(|()| dup2_stdin(&ended))?)
}
