//! How the keeper becomes another binary without ceasing to be the containers' parent.
//!
//! It writes down all that it knows, with the numbers of descriptors that outlast `execve`. The other binary first
//! takes that up in a child, as a rehearsal, and only if it succeeds does the keeper execute it. Nothing is read or
//! reaped meanwhile, so output, exits, launchers' reports and new clients wait in the kernel.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use miniserde::{Deserialize, Serialize};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Keeper;
use super::container::Container;
use super::host::Host;
use crate::runtime::protocol::{self, MAX_MESSAGE_BYTES, State};
use crate::sys::root::fd_path;
use crate::sys::{Context, Error, Result, files, process};

/// No container's output is read for as long as a rehearsal takes.
const REHEARSAL_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
const MAX_COMPLAINT_BYTES: u64 = 4096;

/// Other versions read this, older ones too, so the rule for messages holds: a new field is `None` while unused.
#[derive(Serialize, Deserialize)]
struct Handover {
    lock: RawFd,
    listener: RawFd,
    containers: Vec<Handed>,
}

#[derive(Serialize, Deserialize)]
pub struct Handed {
    pub state: State,
    pub forgotten: bool,
    pub pid: i32,
    pub process: Option<RawFd>,
    pub report: Option<RawFd>,
    pub stdin: Option<RawFd>,
    pub stdout: Option<RawFd>,
    pub stderr: Option<RawFd>,
}

/// Copies of descriptors, which stay open in the next program. If there is none, dropping them undoes everything.
#[derive(Default)]
pub struct Bequest(Vec<OwnedFd>);

impl Bequest {
    fn add(&mut self, fd: BorrowedFd) -> Result<RawFd> {
        let copy = rustix::io::dup(fd)?;
        let number = copy.as_raw_fd();
        self.0.push(copy);
        Ok(number)
    }

    pub fn add_any(&mut self, fd: Option<BorrowedFd>) -> Result<Option<RawFd>> {
        fd.map(|fd| self.add(fd)).transpose()
    }
}

pub fn is_running(binary: &OwnedFd) -> Result<bool> {
    let (own, other) = (fs::metadata("/proc/self/exe")?, fs::metadata(fd_path(binary))?);
    Ok((own.dev(), own.ino()) == (other.dev(), other.ino()))
}

impl Keeper {
    /// Returns only if the keeper must go on as it is.
    pub(super) fn hand_over(&mut self, binary: &OwnedFd) -> Result<()> {
        let mut bequest = Bequest::default();
        let (lock, listener) = (bequest.add(self.lock.as_fd())?, bequest.add(self.listener.as_fd())?);
        let mut handover = Handover { lock, listener, containers: Vec::new() };
        for container in &self.containers {
            handover.containers.push(container.hand_over(&mut bequest)?);
        }
        let mut file = memory_file()?;
        file.write_all(&protocol::encode(&handover))?;
        let number = bequest.add(file.as_fd())?.to_string();
        let command = |flag: &str| {
            let mut command = protocol::keeper_command(binary, &self.host.dirs, self.host.cgroups.parent());
            command.args([flag, &number]);
            command
        };
        rehearse(command("--rehearse")).context(|| "the new binary cannot take over")?;
        self.containers.iter_mut().for_each(|container| container.output.write_unfinished_lines());
        // Each client repeats its request when it is hung up on, but for exec sessions, whose processes are killed.
        self.clients.clear();
        let error = command("--resume").exec();
        // The attempt has reset it.
        process::ignore_signal(libc::SIGPIPE);
        Err(error).context(|| "cannot execute the new binary")
    }
}

fn memory_file() -> Result<File> {
    Ok(memfd_create("handover", MemfdFlags::CLOEXEC).context(|| "cannot create a memory file")?.into())
}

fn rehearse(mut command: Command) -> Result<()> {
    let mut complaint = memory_file()?;
    let mut child = command.stderr(complaint.try_clone()?).spawn()?;
    let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
        .and_then(|pidfd| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&REHEARSAL_LIMIT)));
    let Some(status) = child.try_wait()? else {
        // It is reaped like any other child.
        child.kill()?;
        return Err(ended.map_or_else(Error::from, |_| Error::new("it took too long")));
    };
    if status.success() {
        return Ok(());
    }
    complaint.rewind()?;
    let said = files::read_limited(&mut complaint, MAX_COMPLAINT_BYTES).unwrap_or_default();
    Err(Error::new(format!("{status}: {}", String::from_utf8_lossy(&said).trim().trim_start_matches("coracle: "))))
}

/// The lock, the listener and the containers. It changes nothing outside this process, so it can be rehearsed.
pub fn take_over(host: &Host, file: RawFd) -> Result<(OwnedFd, OwnedFd, Vec<Container>)> {
    let mut file = File::from(process::inherit(file)?);
    file.rewind()?;
    let handover: Handover = protocol::decode_strictly(&files::read_limited(&mut file, 8 * MAX_MESSAGE_BYTES as u64)?)?;
    let mut containers = Vec::new();
    for handed in handover.containers {
        super::clients::insert(&mut containers, Container::take_over(host, handed)?);
    }
    Ok((process::inherit(handover.lock)?, process::inherit(handover.listener)?, containers))
}
