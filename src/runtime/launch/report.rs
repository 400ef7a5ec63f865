//! The socket between a launcher and the keeper.
//!
//! The launcher says that it is ready and waits for leave to go on, so no program runs that is not on record. The
//! socket closes when the program replaces the launcher. A failure may be reported at any point.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use miniserde::{Deserialize, Serialize};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socketpair};

use crate::runtime::protocol::{Identity, decode, encode};
use crate::runtime::{Stage, StartFailure};
use crate::sys::{Context, Error, Result, passing};

const MAX_BYTES: usize = 16 << 10;
/// Escaped, even this many control characters fit.
const MAX_ERROR_CHARS: usize = 2000;

#[derive(Serialize, Deserialize)]
struct Message {
    error: Option<String>,
    stage: Stage,
    identity: Identity,
}

/// The keeper's end, which does not block, and the launcher's.
pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let ends = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    rustix::io::ioctl_fionbio(&ends.0, true)?;
    Ok(ends)
}

/// Hands over the master side of the terminal, if there is one, and waits for `proceed`.
pub fn ready(socket: BorrowedFd, identity: &Identity, terminal: Option<OwnedFd>) -> Result<()> {
    let message = encode(&Message { error: None, stage: Stage::Start, identity: identity.clone() });
    passing::send(socket, &message, terminal.as_ref().map(AsFd::as_fd).as_slice()).context(|| "cannot report")?;
    match rustix::io::read(socket, &mut [0u8; 1])? {
        0 => Err(Error::new("the keeper has gone")),
        _ => Ok(()),
    }
}

/// Fails if the keeper has gone.
pub fn check_awaited(socket: BorrowedFd) -> Result<()> {
    match rustix::net::recv(socket, &mut [0u8; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Err(rustix::io::Errno::AGAIN) => Ok(()),
        _ => Err(Error::new("the keeper has gone")),
    }
}

pub fn failed(socket: BorrowedFd, stage: Stage, error: &Error) {
    let error = Some(error.to_string().chars().take(MAX_ERROR_CHARS).collect());
    let _ = passing::send(socket, &encode(&Message { error, stage, identity: Default::default() }), &[]);
}

pub enum Progress {
    Ready(Identity, Option<OwnedFd>),
    Failed(StartFailure),
    /// The launcher has become the program, or has died.
    Closed,
}

/// What the launcher has said, if anything.
pub fn progress(socket: BorrowedFd) -> Option<Progress> {
    let (mut buffer, mut fds) = ([0; MAX_BYTES], Vec::new());
    let length = match passing::receive(socket, &mut buffer, &mut fds) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
        Ok(0) | Err(_) => return Some(Progress::Closed),
        Ok(length) => length,
    };
    Some(match decode(buffer.get(..length)?) {
        Ok(Message { error: None, identity, .. }) => Progress::Ready(identity, fds.pop()),
        Ok(Message { error: Some(cause), stage, .. }) => {
            Progress::Failed(StartFailure { stage, error: Error::new(cause) })
        }
        Err(error) => Progress::Failed(error.into()),
    })
}

pub fn proceed(socket: BorrowedFd) {
    let _ = passing::send(socket, b"!", &[]);
}

pub fn died() -> Error {
    Error::new("the launcher was killed before the program could start").remedy("If there is a memory limit, raise it.")
}
