//! The keeper's ends of what leads to clients: sockets, and the pipes of attached sessions. None ever blocks.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::poller::{Poller, Watched};
use crate::runtime::protocol::{self, MAX_MESSAGE_BYTES, Passed, Reply};
use crate::sys::clock::Uptime;
use crate::sys::{Result, passing};

/// How long an attached client that takes nothing may hold up its container.
const STALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Link {
    socket: Watched,
    received: Vec<u8>,
    passed: Vec<OwnedFd>,
    unsent: Vec<u8>,
    pub closed: bool,
}

impl Link {
    pub fn new(socket: Watched) -> Self {
        Self { socket, received: Vec::new(), passed: Vec::new(), unsent: Vec::new(), closed: false }
    }

    pub fn is(&self, fd: RawFd) -> bool {
        self.socket.is(fd)
    }

    /// Sends and receives what it can. Gives a request once it is whole, with the file that came with it.
    pub fn exchange(&mut self) -> Option<(Vec<u8>, Option<OwnedFd>)> {
        self.flush(&[]);
        let mut buffer = [0; 4096];
        match passing::receive(self.socket.as_fd(), &mut buffer, &mut self.passed) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => self.closed = true,
            Ok(length) => self.received.extend(buffer.iter().take(length)),
        }
        self.passed.truncate(1);
        self.closed |= self.received.len() > MAX_MESSAGE_BYTES;
        self.received.ends_with(b"\n").then(|| (std::mem::take(&mut self.received), self.passed.pop()))
    }

    pub fn send(&mut self, reply: &Reply) {
        self.unsent.extend(protocol::encode(reply));
        self.flush(&[]);
    }

    /// Only as the first reply, when the socket is sure to have room.
    pub fn send_streams(&mut self, streams: &[(Passed, OwnedFd)]) {
        let passed = streams.iter().map(|(name, _)| *name).collect();
        self.unsent = protocol::encode(&Reply { passed, ..Reply::default() });
        self.flush(&streams.iter().map(|(_, fd)| fd.as_fd()).collect::<Vec<_>>());
    }

    fn flush(&mut self, fds: &[BorrowedFd]) {
        if self.unsent.is_empty() {
            return;
        }
        match passing::send(self.socket.as_fd(), &self.unsent, fds) {
            Ok(length) => self.unsent = self.unsent.split_off(length),
            Err(error) => self.closed |= error.kind() != ErrorKind::WouldBlock || !fds.is_empty(),
        }
        let interest = if self.unsent.is_empty() { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
        self.closed |= self.socket.want(interest).is_err();
    }
}

/// A copy of one of a container's streams, for an attached client.
pub struct Tap {
    /// `None` once the client has stopped reading.
    pipe: Option<Watched>,
    backlog: Vec<u8>,
    progressed: Uptime,
}

impl Tap {
    /// Also gives the client's end.
    pub fn new(poller: &Poller) -> Result<(Self, OwnedFd)> {
        let (theirs, ours) = pipe()?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let pipe = Some(poller.watch(ours, EventFlags::empty())?);
        Ok((Self { pipe, backlog: Vec::new(), progressed: Uptime::default() }, theirs))
    }

    pub fn is(&self, fd: RawFd) -> bool {
        super::poller::names(&self.pipe, fd)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.backlog.is_empty() {
            self.progressed = Uptime::now();
        }
        self.backlog.extend_from_slice(bytes);
        self.flush();
    }

    pub fn flush(&mut self) {
        match self.pipe.as_ref().map(|pipe| rustix::io::write(pipe, &self.backlog)) {
            Some(Ok(length)) => (self.backlog, self.progressed) = (self.backlog.split_off(length), Uptime::now()),
            Some(Err(Errno::AGAIN)) => {}
            _ => (self.pipe, self.backlog) = (None, Vec::new()),
        }
        if let Some(pipe) = &mut self.pipe {
            let _ = pipe.want(if self.backlog.is_empty() { EventFlags::empty() } else { EventFlags::OUT });
        }
    }

    /// When to give up on the client, if it is behind.
    pub fn deadline(&self) -> Option<Uptime> {
        (!self.backlog.is_empty()).then(|| self.progressed + STALL_LIMIT)
    }
}

/// The reading end, then the writing end.
pub fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?)
}
