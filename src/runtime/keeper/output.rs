//! A container's standard streams: FIFOs or a terminal, read into its log.
//!
//! A container holds its FIFOs open for reading as well as writing. So if the keeper dies, it gets neither SIGPIPE
//! nor an end of input, and what it writes waits in the FIFO for the next keeper.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::event::epoll::EventFlags;
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};
use rustix::io::Errno;

use super::host::Host;
use super::poller::{Watched, names};
use crate::runtime::LogSpec;
use crate::runtime::logs::Writer;
use crate::runtime::protocol::Start;
use crate::sys::clock::Timestamp;
use crate::sys::{Context, Result};

const OUTPUTS: [&str; 2] = ["stdout", "stderr"];
const STDIN: &str = "stdin";
/// What one stream may pass on before the others have their turn.
const TURN_BYTES: usize = 16 << 10;
/// Enough for the largest pipe that a container can ask for. A stream with more has a writer elsewhere.
const LAST_TURNS: usize = (1 << 20) / TURN_BYTES + 1;

/// Takes a copy of a stream's output, by the stream's number.
pub type Copy<'a> = &'a mut dyn FnMut(usize, &[u8]);

pub struct Output {
    /// Standard output, or the terminal, and standard error.
    streams: [Option<Watched>; 2],
    /// Does not block.
    stdin: Option<OwnedFd>,
    log: Writer,
}

fn open(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).cannot("open", path)
}

impl Output {
    pub fn new(start: &Start) -> Self {
        let log =
            LogSpec { path: start.log.clone().into(), max_bytes: start.log_max_bytes, max_files: start.log_max_files };
        Self { streams: [None, None], stdin: None, log: Writer::new(log) }
    }

    /// Gives the container's ends.
    pub fn create_fifos(&mut self, host: &Host, dir: &Path, start: &Start) -> Result<[Option<OwnedFd>; 3]> {
        let create = |name: &str, flags: OFlags| {
            let path = dir.join(name);
            mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).cannot("create", &path)?;
            let end = open(&path, flags | OFlags::NONBLOCK)?;
            rustix::io::ioctl_fionbio(&end, false)?;
            Ok::<_, crate::sys::Error>(end)
        };
        let create = |wanted: bool, name, flags| (wanted && !start.tty).then(|| create(name, flags)).transpose();
        let ends: Result<_> = Ok([
            // Input that is to end when the first client leaves must have no other writer.
            create(start.stdin, STDIN, if start.stdin_once { OFlags::RDONLY } else { OFlags::RDWR })?,
            create(true, OUTPUTS[0], OFlags::RDWR)?,
            create(true, OUTPUTS[1], OFlags::RDWR)?,
        ]);
        self.reopen_fifos(host, dir, start)?;
        ends
    }

    pub fn reopen_fifos(&mut self, host: &Host, dir: &Path, start: &Start) -> Result<()> {
        let existing = |name: &str, flags: OFlags| match open(&dir.join(name), flags | OFlags::NONBLOCK) {
            Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::NXIO)) => Ok(None),
            opened => opened.map(Some),
        };
        for (stream, name) in self.streams.iter_mut().zip(OUTPUTS) {
            *stream = existing(name, OFlags::RDONLY)?.map(|end| host.poller.reading(end)).transpose()?;
        }
        if start.stdin {
            self.stdin = existing(STDIN, OFlags::WRONLY)?;
        }
        Ok(())
    }

    pub fn use_terminal(&mut self, host: &Host, master: OwnedFd) -> Result<()> {
        self.stdin = Some(master.try_clone()?);
        self.streams[0] = Some(host.poller.reading(master)?);
        Ok(())
    }

    /// The writing end of standard input, or the terminal. With `last`, the keeper keeps no copy.
    pub fn input(&mut self, last: bool) -> Result<Option<OwnedFd>> {
        if last { Ok(self.stdin.take()) } else { Ok(self.stdin.as_ref().map(OwnedFd::try_clone).transpose()?) }
    }

    /// Standard input, output and error.
    pub fn descriptors(&self) -> [Option<BorrowedFd<'_>>; 3] {
        let [stdout, stderr] = self.streams.each_ref().map(|stream| stream.as_ref().map(AsFd::as_fd));
        [self.stdin.as_ref().map(AsFd::as_fd), stdout, stderr]
    }

    pub fn take_over(&mut self, stdin: Option<OwnedFd>, streams: [Option<Watched>; 2]) {
        (self.stdin, self.streams) = (stdin, streams);
    }

    /// As parts, which readers join to what follows.
    pub fn write_unfinished_lines(&mut self) {
        (0..OUTPUTS.len()).for_each(|stream| self.log.finish(stream, Timestamp::now()));
    }

    pub fn stream_of(&self, fd: RawFd) -> Option<usize> {
        self.streams.iter().position(|stream| names(stream, fd))
    }

    /// One turn. False if there was nothing to read.
    pub fn pump(&mut self, stream: usize, copy: Copy) -> bool {
        let Some(source) = &self.streams[stream] else { return false };
        let mut buffer = [std::mem::MaybeUninit::uninit(); TURN_BYTES];
        match rustix::io::read(source.as_fd(), &mut buffer) {
            Ok((bytes, _)) if !bytes.is_empty() => {
                self.log.write(stream, bytes, Timestamp::now());
                copy(stream, bytes);
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            // A terminal ends with EIO.
            _ => {
                self.streams[stream] = None;
                self.log.finish(stream, Timestamp::now());
            }
        }
        false
    }

    /// While it is held, the container's writes wait, as they would for any slow reader.
    pub fn hold(&mut self, held: bool) {
        for stream in self.streams.iter_mut().flatten() {
            let _ = stream.want(if held { EventFlags::empty() } else { EventFlags::IN });
        }
    }

    /// Reads what is left, and closes everything.
    pub fn finish(&mut self, copy: Copy) {
        for stream in 0..OUTPUTS.len() {
            // A terminal gives a quarter of a turn at a time, but holds far less than a pipe can.
            let _ = (0..LAST_TURNS).find(|_| !self.pump(stream, copy));
            self.log.finish(stream, Timestamp::now());
        }
        *self = Self::new(&Start::default());
    }
}
