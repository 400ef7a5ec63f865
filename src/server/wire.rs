//! One connection, plain or TLS, that can be read while several tasks write whole frames to it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{ErrorKind, Result};
use std::pin::Pin;
use std::rc::Rc;

use smol::future::yield_now;
use smol::io::{AsyncRead, AsyncWrite};
use smol::lock::Mutex;

/// The most that is read, or sent in a frame, at a time: one TLS record.
pub const PIECE_BYTES: usize = 16 << 10;
const MAX_DISCARDED: usize = 32 << 20;

pub trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

type Shared = RefCell<Box<dyn Io>>;

pub struct Wire {
    /// Received and not yet consumed.
    pub input: Vec<u8>,
    pub output: Output,
}

#[derive(Clone)]
pub struct Output(Rc<(Shared, Mutex<Vec<u8>>)>);

impl Wire {
    pub fn new(io: Box<dyn Io>) -> Self {
        Self { input: Vec::new(), output: Output(Rc::new((RefCell::new(io), Mutex::default()))) }
    }

    /// Adds to `input`. False once the peer has hung up, cleanly or not. Safe to cancel.
    pub async fn fill(&mut self) -> bool {
        // A peer that always has more must not keep the executor to itself.
        yield_now().await;
        poll_fn(|cx| {
            // On the stack, so that a connection that waits holds no buffer.
            let mut piece = [0; PIECE_BYTES];
            Pin::new(&mut **self.output.0.0.borrow_mut()).poll_read(cx, &mut piece).map(|read| {
                let received = piece.get(..read.unwrap_or(0)).unwrap_or_default();
                self.input.extend_from_slice(received);
                !received.is_empty()
            })
        })
        .await
    }

    /// Removes up to `count` bytes from the front of `input`.
    pub fn take(&mut self, count: usize) -> Vec<u8> {
        take(&mut self.input, count)
    }

    /// Discards input until the peer hangs up, or has sent more than any honest client would.
    pub async fn drain(&mut self) {
        let mut discarded = 0;
        while discarded < MAX_DISCARDED && self.fill().await {
            discarded += self.input.len();
            self.input.clear();
        }
    }
}

/// Removes up to `count` bytes from the front of `buffer`.
pub fn take(buffer: &mut Vec<u8>, count: usize) -> Vec<u8> {
    let rest = buffer.split_off(count.min(buffer.len()));
    std::mem::replace(buffer, rest)
}

impl Output {
    /// Returns once the socket has taken `frame`, which is how a slow peer slows its source.
    /// If this is cancelled, the frame is either dropped whole or finished by the next call.
    pub async fn send(&self, frame: Vec<u8>) -> Result<()> {
        yield_now().await;
        let mut unsent = self.0.1.lock().await;
        self.write_out(&mut unsent).await?;
        *unsent = frame;
        self.write_out(&mut unsent).await
    }

    async fn write_out(&self, unsent: &mut Vec<u8>) -> Result<()> {
        let io = &self.0.0;
        while !unsent.is_empty() {
            match poll_fn(|cx| Pin::new(&mut **io.borrow_mut()).poll_write(cx, unsent)).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => drop(unsent.drain(..written)),
            }
        }
        *unsent = Vec::new();
        poll_fn(|cx| Pin::new(&mut **io.borrow_mut()).poll_flush(cx)).await
    }

    /// Ends this direction.
    pub async fn close(&self) {
        let _ = poll_fn(|cx| Pin::new(&mut **self.0.0.borrow_mut()).poll_close(cx)).await;
    }
}

/// The next bytes of `source`; none at its end or after an error.
pub async fn read_piece(source: &mut (dyn AsyncRead + Unpin)) -> Vec<u8> {
    poll_fn(|cx| {
        // Leaves room for a frame's header in the same TLS record.
        let mut piece = [0; PIECE_BYTES - 16];
        let read = Pin::new(&mut *source).poll_read(cx, &mut piece);
        read.map(|read| piece.get(..read.unwrap_or(0)).unwrap_or_default().to_vec())
    })
    .await
}

#[cfg(test)]
pub fn pair() -> (Wire, Wire) {
    let (one, other) = smol::Async::<std::os::unix::net::UnixStream>::pair().unwrap();
    (Wire::new(Box::new(one)), Wire::new(Box::new(other)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::task;

    #[test]
    fn a_cancelled_send_leaves_no_half_frame() {
        task::block_on(async {
            let (near, mut far) = pair();
            let partly_sent = async { assert!(far.fill().await) };
            smol::future::or(partly_sent, async { near.output.send(vec![1; 4 << 20]).await.unwrap() }).await;
            let _rest = task::spawn(async move { near.output.send(vec![2]).await.unwrap() });
            while far.fill().await {}
            assert_eq!(far.input.pop(), Some(2));
            assert!(far.input == vec![1; 4 << 20]);
        });
    }
}
