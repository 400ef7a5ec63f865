//! The user's terminal in raw mode, and the signals that matter while it is.

use std::io::stdin;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::termios::{OptionalActions, Termios, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use smol::Async;
use smol::io::AsyncReadExt;

use super::{Context, Result};

/// Where the handler writes signal numbers. Never closed.
static SIGNAL_SINK: AtomicI32 = AtomicI32::new(-1);

/// Standard input, which must be a terminal. Dropping this restores its settings.
pub struct RawTerminal {
    original: Termios,
    signals: Async<UnixStream>,
}

pub enum Change {
    Resized,
    /// The signal would have ended the process, and left the terminal raw.
    Interrupted(u8),
}

impl RawTerminal {
    /// Takes over SIGWINCH, SIGHUP, SIGINT, SIGQUIT and SIGTERM for the rest of the process's life.
    pub fn enter() -> Result<Self> {
        let (sink, signals) = UnixStream::pair()?;
        sink.set_nonblocking(true)?;
        SIGNAL_SINK.store(sink.into_raw_fd(), Ordering::SeqCst);
        for signal in [libc::SIGWINCH, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            // SAFETY: `note` has the type of a handler, and calls only `write`, which is safe in one.
            unsafe { libc::signal(signal, note as extern "C" fn(libc::c_int) as libc::sighandler_t) };
        }
        let original = tcgetattr(stdin()).context(|| "cannot read the terminal's settings")?;
        let mut raw = original.clone();
        raw.make_raw();
        let terminal = Self { original, signals: Async::new(signals)? };
        tcsetattr(stdin(), OptionalActions::Now, &raw).context(|| "cannot put the terminal in raw mode")?;
        Ok(terminal)
    }

    /// Columns and rows.
    pub fn size(&self) -> Option<(u16, u16)> {
        tcgetwinsize(stdin()).ok().map(|size| (size.ws_col, size.ws_row))
    }

    pub async fn next_change(&self) -> Result<Change> {
        let mut signal = [0];
        (&self.signals).read_exact(&mut signal).await?;
        Ok(if i32::from(signal[0]) == libc::SIGWINCH { Change::Resized } else { Change::Interrupted(signal[0]) })
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // This fails only if the terminal has gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.original);
    }
}

extern "C" fn note(signal: libc::c_int) {
    let [number, ..] = signal.to_le_bytes();
    // SAFETY: the errno pointer is this thread's own and always valid; `write` reads one byte, which `number` holds.
    unsafe {
        let errno = *libc::__errno_location();
        libc::write(SIGNAL_SINK.load(Ordering::SeqCst), (&raw const number).cast(), 1);
        *libc::__errno_location() = errno;
    }
}

/// It fails only once the terminal has gone, and then its size is of no interest.
pub fn resize(terminal: std::os::fd::BorrowedFd, columns: u16, rows: u16) {
    let _ = tcsetwinsize(terminal, Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 });
}
