//! What all parts of the keeper share, and the one way to fork a launcher.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::poller::{Poller, Watched};
use crate::runtime::Cgroups;
use crate::runtime::launch::{Launch, Stdio, make_blank, report};
use crate::runtime::protocol::{Home, State};
use crate::sys::dirs::Dirs;
use crate::sys::process::{self, Fork, SingleThread};
use crate::sys::{Context, Result, clock};

pub struct Host {
    pub dirs: Dirs,
    pub cgroups: Cgroups,
    pub poller: Poller,
    pub boot_id: String,
    thread: SingleThread,
    own_pidfd: OwnedFd,
    blank: OnceCell<OwnedFd>,
}

pub enum PidNamespace<'a> {
    New,
    Keepers,
    /// That of the process behind this pidfd.
    Of(BorrowedFd<'a>),
}

/// Which container a launcher is for, and what it is given.
pub struct Order<'a> {
    pub state: &'a State,
    pub namespace: PidNamespace<'a>,
    pub stdio: Stdio<'a>,
    /// Passed on to `steps`.
    pub input: BorrowedFd<'a>,
    pub steps: &'a dyn Fn(&Launch, BorrowedFd) -> Result<()>,
}

pub struct Launcher {
    pub pid: i32,
    pub pidfd: OwnedFd,
    pub report: Watched,
}

impl Host {
    pub fn new(dirs: Dirs, cgroups: Cgroups, thread: SingleThread) -> Result<Self> {
        let boot_id = clock::boot_id()?;
        let own_pidfd = pidfd_open(getpid(), PidfdFlags::empty()).context(|| "cannot open a pidfd")?;
        let host = Self { dirs, cgroups, poller: Poller::new()?, boot_id, thread, own_pidfd, blank: OnceCell::new() };
        // A keeper that cannot make it still looks after what runs, and each launch tries again.
        let _ = host.blank();
        Ok(host)
    }

    pub fn dir(&self, id: &str) -> PathBuf {
        Home::of(&self.dirs).containers().join(id)
    }

    fn blank(&self) -> Result<BorrowedFd<'_>> {
        if let Some(blank) = self.blank.get() {
            return Ok(blank.as_fd());
        }
        let blank = make_blank(&Home::of(&self.dirs).stage()).context(|| "cannot make a blank mount namespace")?;
        Ok(self.blank.get_or_init(|| blank).as_fd())
    }

    pub fn launch(&self, order: &Order) -> Result<Launcher> {
        let (ours, theirs) = report::pair()?;
        let report = self.poller.reading(ours)?;
        let (dir, start) = (&self.dir(&order.state.id), &order.state.start);
        let cgroup = self.cgroups.birthplace(&start.cgroup)?;
        let launch = Launch {
            dirs: &self.dirs,
            cgroups: &self.cgroups,
            blank: self.blank()?,
            dir,
            start,
            stdio: order.stdio,
            report: theirs.as_fd(),
            stage: Default::default(),
        };
        let keep: Vec<_> =
            order.stdio.into_iter().flatten().chain([order.input, launch.report, launch.blank]).collect();
        let new_pid_namespace = matches!(order.namespace, PidNamespace::New);
        let how = Fork { new_pid_namespace, cgroup: cgroup.as_ref().map(AsFd::as_fd), keep: &keep };
        // Joining a pid namespace moves only the children that come after.
        let for_children = |pidfd| move_into_thread_name_spaces(pidfd, ThreadNameSpaceType::PROCESS_ID);
        if let PidNamespace::Of(pidfd) = order.namespace {
            for_children(pidfd).context(|| "cannot join the container's pid namespace")?;
        }
        let forked = self.thread.fork(&how, &mut || {
            if let Err(error) = (order.steps)(&launch, order.input) {
                report::failed(launch.report, launch.stage.get(), &error);
            }
        });
        if matches!(order.namespace, PidNamespace::Of(_)) && for_children(self.own_pidfd.as_fd()).is_err() {
            // Every later container would be born in this one. The next keeper adopts what runs.
            process::exit(1);
        }
        let (pid, pidfd) = forked.context(|| "cannot fork a launcher")?;
        Ok(Launcher { pid, pidfd, report })
    }
}
