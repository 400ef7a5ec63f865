//! One container, from its launch until it is forgotten.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::handover::{Bequest, Handed};
use super::host::{Host, Order, PidNamespace};
use super::output::Output;
use super::poller::{Watched, names};
use crate::runtime::StartFailure;
use crate::runtime::cgroups::{REMOVAL_LIMIT, retry_delay};
use crate::runtime::launch::{self, report, report::Progress};
use crate::runtime::protocol::{self, End, Identity, Moment, Run, Start, State};
use crate::sys::clock::Uptime;
use crate::sys::{Error, Result, files, mount, process};

const STATE: &str = "state";
const MAX_STATE_BYTES: u64 = 1 << 20;

pub struct Container {
    pub state: State,
    pub phase: Phase,
    pub output: Output,
    /// Why the launch failed.
    pub failure: Option<StartFailure>,
    /// It goes as soon as it is over.
    pub forgotten: bool,
    pid: i32,
    /// `None` once the first process has ended.
    process: Option<Watched>,
    report: Option<Watched>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Launching,
    Running,
    /// The first process has ended, and the rest are being killed.
    Emptying {
        since: Uptime,
        retry: Uptime,
    },
    /// The cgroup is gone and the log is complete.
    Over,
}

impl Container {
    fn new(state: State, phase: Phase) -> Self {
        let output = Output::new(&state.start);
        Self { state, phase, output, failure: None, forgotten: false, pid: 0, process: None, report: None }
    }

    /// A failure is found in `failure` once the container is over, as a later one would be.
    pub fn launch(host: &Host, id: &str, start: Start, namespace: PidNamespace, plan: BorrowedFd) -> Self {
        let state = State { id: id.into(), boot_id: host.boot_id.clone(), start, run: None, end: None };
        let mut container = Self::new(state, Phase::Launching);
        if let Err(error) = container.fork(host, namespace, plan) {
            container.failure = Some(error.into());
            container.begin_emptying();
        }
        container
    }

    fn fork(&mut self, host: &Host, namespace: PidNamespace, plan: BorrowedFd) -> Result<()> {
        let dir = host.dir(&self.state.id);
        files::create_dir(&dir)?;
        self.store(host)?;
        let is_pause = protocol::is_pause(&self.state.id);
        let ends =
            if is_pause { Default::default() } else { self.output.create_fifos(host, &dir, &self.state.start)? };
        let stdio = ends.each_ref().map(|end| end.as_ref().map(AsFd::as_fd));
        let steps = if is_pause { launch::pause } else { launch::container };
        let launcher = host.launch(&Order { state: &self.state, namespace, stdio, input: plan, steps: &steps })?;
        self.process = Some(host.poller.reading(launcher.pidfd)?);
        (self.pid, self.report) = (launcher.pid, Some(launcher.report));
        Ok(())
    }

    /// Picks up what a keeper that died has left.
    pub fn adopt(host: &Host, id: &str) -> Result<Option<Self>> {
        let dir = host.dir(id);
        let Some(stored) = files::read(&dir.join(STATE), MAX_STATE_BYTES)? else { return Ok(None) };
        let Ok(state) = protocol::decode::<State>(&stored) else { return Ok(None) };
        let mut container = Self::new(State { id: id.into(), ..state }, Phase::Running);
        container.output.reopen_fifos(host, &dir, &container.state.start)?;
        match container.find_process(host) {
            Some((pid, pidfd)) => (container.pid, container.process) = (pid, Some(host.poller.reading(pidfd)?)),
            // Its launcher was never told to go on, so it may be started again.
            None if container.state.run.is_none() => {
                container.forgotten = true;
                container.begin_emptying();
            }
            None => container.ended(host, None),
        }
        Ok(Some(container))
    }

    pub fn hand_over(&self, bequest: &mut Bequest) -> Result<Handed> {
        let [stdin, stdout, stderr] = self.output.descriptors();
        Ok(Handed {
            state: self.state.clone(),
            forgotten: self.forgotten || self.failure.is_some(),
            pid: self.pid,
            process: bequest.add_any(self.process.as_ref().map(AsFd::as_fd))?,
            report: bequest.add_any(self.report.as_ref().map(AsFd::as_fd))?,
            stdin: bequest.add_any(stdin)?,
            stdout: bequest.add_any(stdout)?,
            stderr: bequest.add_any(stderr)?,
        })
    }

    pub fn take_over(host: &Host, handed: Handed) -> Result<Self> {
        let watch = |fd: Option<RawFd>| fd.map(|fd| host.poller.reading(process::inherit(fd)?)).transpose();
        let phase = if handed.report.is_some() { Phase::Launching } else { Phase::Running };
        let mut container = Self::new(handed.state, phase);
        (container.forgotten, container.pid) = (handed.forgotten, handed.pid);
        (container.process, container.report) = (watch(handed.process)?, watch(handed.report)?);
        let stdin = handed.stdin.map(process::inherit).transpose()?;
        container.output.take_over(stdin, [watch(handed.stdout)?, watch(handed.stderr)?]);
        if container.process.is_none() {
            container.begin_emptying();
        }
        Ok(container)
    }

    fn find_process(&self, host: &Host) -> Option<(i32, OwnedFd)> {
        let run = self.state.run.as_ref().filter(|run| run.pid > 0 && self.state.end.is_none())?;
        // Checked after opening: the pidfd then names the process that was checked, or one that is dead.
        let pidfd = pidfd_open(Pid::from_raw(run.pid)?, PidfdFlags::empty()).ok()?;
        let same = self.state.boot_id == host.boot_id && process::start_ticks(run.pid) == Some(run.start_ticks);
        same.then_some((run.pid, pidfd))
    }

    fn store(&self, host: &Host) -> Result<()> {
        files::write_atomic(&host.dir(&self.state.id).join(STATE), &protocol::encode(&self.state))
    }

    /// The record as clients see it: with no exit until it is over.
    pub fn published(&self) -> State {
        State { end: self.state.end.clone().filter(|_| self.phase == Phase::Over), ..self.state.clone() }
    }

    pub fn pidfd(&self) -> Result<BorrowedFd<'_>> {
        let running = self.process.as_ref().filter(|_| self.phase == Phase::Running);
        running.map(AsFd::as_fd).ok_or_else(|| Error::new(format!("container {} is not running", self.state.id)))
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        match self.process.as_ref().map(|pidfd| process::send_signal(pidfd.as_fd(), signal)) {
            Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn forget(&mut self) {
        self.forgotten = true;
        let _ = self.signal(libc::SIGKILL);
    }

    pub fn has_pid(&self, pid: i32) -> bool {
        self.process.is_some() && self.pid == pid
    }

    /// Whether the event is this container's pidfd telling of its end.
    pub fn is_ended_by(&self, fd: RawFd) -> bool {
        self.process.as_ref().is_some_and(|pidfd| {
            pidfd.is(fd) && poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        })
    }

    pub fn reports_on(&self, fd: RawFd) -> bool {
        names(&self.report, fd)
    }

    pub fn read_report(&mut self, host: &Host) {
        while let Some(progress) = self.report.as_ref().and_then(|socket| report::progress(socket.as_fd())) {
            let failure = match progress {
                Progress::Ready(identity, terminal) => match self.let_run(host, identity, terminal) {
                    Ok(()) => continue,
                    Err(error) => Some(error.into()),
                },
                Progress::Failed(failure) => Some(failure),
                Progress::Closed if self.state.run.is_none() => Some(report::died().into()),
                Progress::Closed => None,
            };
            self.report = None;
            match failure {
                Some(_) => drop(self.signal(libc::SIGKILL)),
                None => self.phase = Phase::Running,
            }
            self.failure = failure;
        }
    }

    fn let_run(&mut self, host: &Host, identity: Identity, terminal: Option<OwnedFd>) -> Result<()> {
        let start_ticks = process::start_ticks(self.pid).ok_or_else(report::died)?;
        self.state.run = Some(Run { pid: self.pid, start_ticks, at: Moment::now(), identity });
        self.store(host)?;
        if let Some(master) = terminal {
            self.output.use_terminal(host, master)?;
        }
        self.report.iter().for_each(|socket| report::proceed(socket.as_fd()));
        Ok(())
    }

    /// The first process has ended. The code is `None` if it was not this keeper's child.
    pub fn ended(&mut self, host: &Host, code: Option<i32>) {
        self.read_report(host);
        (self.process, self.report) = (None, None);
        if self.phase == Phase::Launching {
            self.failure.get_or_insert_with(|| report::died().into());
        } else if self.state.end.is_none() {
            let oom_killed = host.cgroups.saw_oom_kill(&self.state.start.cgroup);
            self.state.end = Some(End { code, oom_killed, at: Moment::now() });
            // If this fails, only a later keeper will not know.
            let _ = self.store(host);
        }
        self.begin_emptying();
    }

    fn begin_emptying(&mut self) {
        self.phase = Phase::Emptying { since: Uptime::now(), retry: Uptime::default() };
    }

    pub fn deadline(&self) -> Option<Uptime> {
        if let Phase::Emptying { retry, .. } = self.phase { Some(retry) } else { None }
    }

    /// Tries once to remove the cgroup, if that is due. True when there is no more to wait for.
    pub fn empty(&mut self, host: &Host, now: Uptime) -> bool {
        let Phase::Emptying { since, retry } = self.phase else { return false };
        if now < retry {
            return false;
        }
        let waited = now.since(since);
        self.phase = Phase::Emptying { since, retry: now + retry_delay(waited) };
        // What cannot be removed here goes with the pod's cgroup, where the failure is reported.
        host.cgroups.try_remove(&self.state.start.cgroup) != Ok(false) || waited > REMOVAL_LIMIT
    }

    pub fn is_due_to_go(&self) -> bool {
        self.phase == Phase::Over && (self.forgotten || self.failure.is_some() || protocol::is_pause(&self.state.id))
    }

    pub fn erase(&self, host: &Host) {
        let _ = mount::remove_tree(&host.dir(&self.state.id));
    }
}
