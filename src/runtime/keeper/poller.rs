//! The keeper's epoll set. An event names only a descriptor, and every handler tolerates a stale one.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::sys::clock::Uptime;
use crate::sys::{Context, Result};

const BATCH: usize = 64;

#[derive(Clone)]
pub struct Poller(Rc<OwnedFd>);

/// A descriptor that is in the set until it is dropped.
pub struct Watched {
    fd: OwnedFd,
    poller: Poller,
    interest: EventFlags,
}

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self(Rc::new(epoll::create(epoll::CreateFlags::CLOEXEC).context(|| "cannot create an epoll set")?)))
    }

    pub fn watch(&self, fd: OwnedFd, interest: EventFlags) -> Result<Watched> {
        let mut watched = Watched { fd, poller: self.clone(), interest: EventFlags::empty() };
        watched.want(interest).context(|| "cannot watch a descriptor")?;
        Ok(watched)
    }

    pub fn reading(&self, fd: OwnedFd) -> Result<Watched> {
        self.watch(fd, EventFlags::IN)
    }

    /// The kernel hands out ready descriptors in rotation, so a busy one cannot starve the rest.
    pub fn wait(&self, deadline: Option<Uptime>) -> Result<heapless::Vec<RawFd, BATCH>> {
        let limit = deadline.and_then(|at| Timespec::try_from(at.since(Uptime::now())).ok());
        let mut events = [std::mem::MaybeUninit::uninit(); BATCH];
        match epoll::wait(&self.0, &mut events, limit.as_ref()) {
            Ok((ready, _)) => Ok(ready.iter().filter_map(|event| event.data.u64().try_into().ok()).collect()),
            Err(Errno::INTR) => Ok(heapless::Vec::new()),
            Err(errno) => Err(errno).context(|| "cannot wait for events"),
        }
    }
}

impl Watched {
    pub fn is(&self, fd: RawFd) -> bool {
        self.fd.as_raw_fd() == fd
    }

    /// With no interest it leaves the set, which would otherwise go on reporting a hang-up.
    pub fn want(&mut self, interest: EventFlags) -> rustix::io::Result<()> {
        let (set, data) = (&self.poller.0, EventData::new_u64(self.fd.as_raw_fd().unsigned_abs().into()));
        match (self.interest.is_empty(), interest.is_empty()) {
            _ if interest == self.interest => Ok(()),
            (true, _) => epoll::add(set, &self.fd, data, interest),
            (_, true) => epoll::delete(set, &self.fd),
            _ => epoll::modify(set, &self.fd, data, interest),
        }?;
        self.interest = interest;
        Ok(())
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watched {
    /// Closing is not enough while a launcher or a client has a copy.
    fn drop(&mut self) {
        let _ = self.want(EventFlags::empty());
    }
}

/// Whether an optional descriptor is the one that an event names.
pub fn names(watched: &Option<Watched>, fd: RawFd) -> bool {
    watched.as_ref().is_some_and(|watched| watched.is(fd))
}
