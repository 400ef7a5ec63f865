//! A connection to the keeper, and the exec or attach session that it may turn into.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use smol::Async;
use smol::lock::Mutex;

use crate::runtime::protocol::{self, MAX_MESSAGE_BYTES, Passed, Reply, Request};
use crate::sys::{Error, Result, passing};

pub struct Connection {
    socket: Async<UnixStream>,
    received: Vec<u8>,
    passed: Vec<OwnedFd>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Result<Self> {
        Ok(Self { socket: Async::new(socket)?, received: Vec::new(), passed: Vec::new() })
    }

    /// `None` if the keeper has gone.
    pub async fn ask(&mut self, request: &Request, mut file: Option<BorrowedFd<'_>>) -> Option<Result<Reply>> {
        let mut unsent = protocol::encode(request);
        if unsent.len() > MAX_MESSAGE_BYTES {
            return Some(Err(Error::new(format!("the command is longer than the limit of {MAX_MESSAGE_BYTES} bytes"))));
        }
        while !unsent.is_empty() {
            let sent = self.socket.write_with(|socket| passing::send(socket.as_fd(), &unsent, file.as_slice())).await;
            (unsent, file) = (unsent.split_off(sent.ok()?), None);
        }
        self.next_reply().await
    }

    /// It may be cancelled without loss.
    async fn next_reply(&mut self) -> Option<Result<Reply>> {
        loop {
            if let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                let rest = self.received.split_off(end + 1);
                return Some(protocol::decode(&std::mem::replace(&mut self.received, rest)));
            }
            // The buffer is on the stack, not in the future, of which there is one for each container.
            let receive = |socket: &UnixStream| {
                let mut buffer = [0; 4096];
                let length = passing::receive(socket.as_fd(), &mut buffer, &mut self.passed)?;
                self.received.extend(buffer.iter().take(length));
                Ok(length)
            };
            self.socket.read_with(receive).await.ok().filter(|length| *length != 0)?;
        }
    }
}

pub fn lost() -> Error {
    Error::new("the keeper ended before it answered")
}

/// A process's streams, to be taken with `Option::take`. Dropping `stdin` closes it. With a terminal there is no
/// `stderr`, and `stdout` may end with the error EIO. Dropping the session kills an exec's process group.
pub struct Session {
    pub stdin: Option<Async<File>>,
    pub stdout: Option<Async<File>>,
    pub stderr: Option<Async<File>>,
    terminal: Option<OwnedFd>,
    /// And its last reply, once that has come.
    connection: Mutex<(Connection, Option<Result<i32>>)>,
}

impl Session {
    pub(super) fn new(mut connection: Connection, names: &[Passed]) -> Result<Self> {
        let passed = std::mem::take(&mut connection.passed);
        if passed.len() != names.len() {
            return Err(rustix::io::Errno::MFILE.into());
        }
        let connection = Mutex::new((connection, None));
        let mut session = Self { stdin: None, stdout: None, stderr: None, terminal: None, connection };
        for (name, fd) in names.iter().zip(passed) {
            match name {
                Passed::Stdin => session.stdin = Some(Async::new(fd.into())?),
                Passed::Stdout => session.stdout = Some(Async::new(fd.into())?),
                Passed::Stderr => session.stderr = Some(Async::new(fd.into())?),
                Passed::Terminal => session.terminal = Some(fd),
            }
        }
        Ok(session)
    }

    /// It does nothing without a terminal.
    pub fn resize(&self, columns: u16, rows: u16) {
        if let Some(terminal) = &self.terminal {
            crate::sys::terminal::resize(terminal.as_fd(), columns, rows);
        }
    }

    /// The exit code of the exec's process, or of the attached container. Output may still be waiting to be read.
    pub async fn wait(&self) -> Result<i32> {
        let (connection, outcome) = &mut *self.connection.lock().await;
        if let Some(known) = outcome {
            return known.clone();
        }
        let reply = connection.next_reply().await.unwrap_or_else(|| Err(lost())).and_then(Reply::checked);
        let code = reply.and_then(|reply| reply.code.ok_or_else(|| Error::new("the exit code was lost with a keeper")));
        outcome.insert(code).clone()
    }
}
