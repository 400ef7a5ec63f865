//! What fuzz targets share.

use std::cell::RefCell;
use std::io::{Read, Result};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use smol::io::{AsyncRead, AsyncWrite};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs, from which a fuzzer sets out.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub fn seeds<T: AsRef<[u8]>>(inputs: &[T]) -> Vec<Vec<u8>> {
    inputs.iter().map(|input| input.as_ref().to_vec()).collect()
}

/// The input as text, cut at its first `N - 1` line feeds. Parts that it lacks are empty.
pub fn lines<const N: usize>(input: &[u8]) -> [String; N] {
    let mut parts = input.splitn(N, |byte| *byte == b'\n');
    std::array::from_fn(|_| String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned())
}

/// Short and long pieces by turns. Their lengths follow from the bytes, so each mutation also moves the cuts.
pub fn pieces(mut input: &[u8]) -> Vec<&[u8]> {
    let sum: usize = input.iter().map(|byte| usize::from(*byte)).sum();
    let lengths = [1 + sum % 7, 1 + sum / 7 % (1 + input.len() / 2)];
    let cut = |length: usize| input.split_off(..length.min(input.len())).filter(|piece| !piece.is_empty());
    lengths.into_iter().cycle().map_while(cut).collect()
}

/// A peer that says one piece at each read and then hangs up, and keeps what it is told.
pub struct Peer {
    /// The last to be said comes first.
    pieces: Vec<Vec<u8>>,
    pub heard: Rc<RefCell<Vec<u8>>>,
}

impl Peer {
    pub fn new(pieces: &[&[u8]]) -> Self {
        Self { pieces: pieces.iter().rev().map(|piece| piece.to_vec()).collect(), heard: Rc::default() }
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let piece = self.pieces.pop().unwrap_or_default();
        let mut rest = &piece[..];
        let count = Read::read(&mut rest, buffer)?;
        self.pieces.extend((!rest.is_empty()).then(|| rest.to_vec()));
        Ok(count)
    }
}

impl AsyncRead for Peer {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context, buffer: &mut [u8]) -> Poll<Result<usize>> {
        Poll::Ready(self.get_mut().read(buffer))
    }
}

impl AsyncWrite for Peer {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        self.heard.borrow_mut().extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }
}
