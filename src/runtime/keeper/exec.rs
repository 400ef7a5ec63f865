//! A process that a client runs in a container. Its streams go straight to the client, not through the keeper.

use std::os::fd::{AsFd, OwnedFd, RawFd};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::container::Container;
use super::host::{Host, Order, PidNamespace};
use super::link::{Link, pipe};
use super::poller::{Watched, names};
use crate::runtime::launch::{self, report, report::Progress};
use crate::runtime::protocol::{Passed, Streams};
use crate::sys::Result;

pub struct Exec {
    /// `None` once it has been reaped.
    pid: Option<Pid>,
    report: Option<Watched>,
    ready: bool,
    wants_stdin: bool,
    /// The client's ends, until the program runs.
    streams: Vec<(Passed, OwnedFd)>,
}

impl Exec {
    pub fn launch(host: &Host, container: &Container, command: &Streams) -> Result<Self> {
        let pidfd = container.pidfd()?;
        let (mut streams, mut ends) = (Vec::new(), [None, None, None]);
        for (name, end) in [Passed::Stdin, Passed::Stdout, Passed::Stderr].into_iter().zip(&mut ends) {
            if !command.tty && (command.stdin || name != Passed::Stdin) {
                let (reading, writing) = pipe()?;
                let (clients, programs) = if name == Passed::Stdin { (writing, reading) } else { (reading, writing) };
                streams.push((name, clients));
                *end = Some(programs);
            }
        }
        let launcher = host.launch(&Order {
            state: &container.state,
            namespace: PidNamespace::Of(pidfd),
            stdio: ends.each_ref().map(|end| end.as_ref().map(AsFd::as_fd)),
            input: pidfd,
            steps: &|launch, pidfd| launch::exec(launch, pidfd, command),
        })?;
        let (pid, report) = (Pid::from_raw(launcher.pid), Some(launcher.report));
        Ok(Self { pid, report, ready: false, wants_stdin: command.stdin, streams })
    }

    pub fn reports_on(&self, fd: RawFd) -> bool {
        names(&self.report, fd)
    }

    /// Sends the client its streams once the program runs.
    pub fn read_report(&mut self, link: &mut Link) -> Result<()> {
        while let Some(socket) = &self.report
            && let Some(progress) = report::progress(socket.as_fd())
        {
            match progress {
                Progress::Ready(_, terminal) => {
                    if let Some(master) = terminal {
                        if self.wants_stdin {
                            self.streams.push((Passed::Stdin, master.try_clone()?));
                        }
                        self.streams.extend([(Passed::Stdout, master.try_clone()?), (Passed::Terminal, master)]);
                    }
                    self.ready = true;
                    report::proceed(socket.as_fd());
                }
                Progress::Failed(failure) => return Err(failure.error),
                Progress::Closed if !self.ready => return Err(report::died()),
                Progress::Closed => {
                    link.send_streams(&std::mem::take(&mut self.streams));
                    self.report = None;
                }
            }
        }
        Ok(())
    }

    /// True if `pid`, which has just been reaped, was this process.
    pub fn reaped(&mut self, pid: Pid) -> bool {
        self.pid.take_if(|own| *own == pid).is_some()
    }
}

impl Drop for Exec {
    /// An unreaped child keeps its pid, so these reach no stranger.
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            let _ = kill_process(pid, Signal::KILL);
            let _ = kill_process_group(pid, Signal::KILL);
        }
    }
}
