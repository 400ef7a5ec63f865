//! Builds, sends and reads netlink messages.
//!
//! The kernel handles a request inside `send`, so its answers are queued by the time that returns. No request asks
//! for an acknowledgement, and no read waits: many messages cost one round trip, and silence means success.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::sys::{Context, Error, Result};

pub const DUMP: u16 = 0x300;
pub const EXCLUSIVE: u16 = 0x200;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const ATTRIBUTE_KIND: u16 = 0x3fff;
const HEADER_BYTES: usize = 16;
/// The kernel fills no datagram of a dump beyond this.
const RECEIVE_BYTES: usize = 32 << 10;
/// A request longer than this may not fit the default send buffer.
const LARGE_REQUEST: usize = 64 << 10;

/// Messages to send at once.
#[derive(Default)]
pub struct Request {
    bytes: Vec<u8>,
    /// Where the last message starts.
    start: usize,
    /// By sequence number: what the message does, and the error that means it had been done already.
    steps: Vec<(&'static str, Option<Errno>)>,
}

impl Request {
    /// Starts a message. `step` completes "cannot …", and `header` is its family's fixed part.
    pub fn message(&mut self, step: &'static str, kind: u16, flags: u16, header: &[u8]) -> &mut Self {
        self.start = self.bytes.len();
        let sequence = u32::try_from(self.steps.len()).unwrap_or(u32::MAX).to_ne_bytes();
        self.steps.push((step, None));
        self.append(&[&[0; 4], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &sequence, &[0; 4], header])
    }

    /// This error from the last message is no failure.
    pub fn unless(&mut self, errno: Errno) -> &mut Self {
        if let Some(step) = self.steps.last_mut() {
            step.1 = Some(errno);
        }
        self
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.append(&[&attribute_length(4 + value.len()), &kind.to_ne_bytes(), value])
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.append(&[&attribute_length(5 + value.len()), &kind.to_ne_bytes(), value.as_bytes(), &[0]])
    }

    pub fn u32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    /// Netfilter's numbers are big-endian.
    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nest(&mut self, kind: u16, fill: &dyn Fn(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.bytes.len();
        fill(self.bytes(kind | NESTED, &[]));
        let length = attribute_length(self.bytes.len() - start);
        self.bytes[start..start + 2].copy_from_slice(&length);
        self
    }

    /// Adds bytes to the last message, with padding.
    pub fn append(&mut self, parts: &[&[u8]]) -> &mut Self {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        let length = u32::try_from(self.bytes.len() - self.start).unwrap_or(u32::MAX);
        self.bytes[self.start..self.start + 4].copy_from_slice(&length.to_ne_bytes());
        self
    }
}

/// The kernel rejects the 0 that an oversized attribute gets.
fn attribute_length(length: usize) -> [u8; 2] {
    u16::try_from(length).unwrap_or(0).to_ne_bytes()
}

/// It belongs to the network namespace of the thread that opened it.
pub struct Socket(pub OwnedFd);

impl Socket {
    pub fn route() -> Result<Self> {
        Self::open(None).context(|| "cannot open a routing socket")
    }

    pub fn netfilter() -> Result<Self> {
        Self::open(Some(rustix::net::netlink::NETFILTER)).context(|| "cannot open a netfilter socket")
    }

    fn open(protocol: Option<Protocol>) -> Result<Self, Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol).map(Self)
    }

    /// Fails with the first message that failed. Routing messages after it have still been carried out.
    pub fn execute(&self, request: &Request) -> Result<()> {
        self.query(request, &mut |_| {})
    }

    /// Like `execute`, and hands over the body of each answer.
    pub fn query(&self, request: &Request, answer: &mut dyn FnMut(&[u8])) -> Result<()> {
        if request.bytes.is_empty() {
            return Ok(());
        }
        if request.bytes.len() > LARGE_REQUEST {
            let _ = sockopt::set_socket_send_buffer_size_force(&self.0, request.bytes.len());
        }
        retry_on_intr(|| rustix::net::send(&self.0, &request.bytes, SendFlags::empty()))
            .context(|| "cannot send a netlink request")?;
        let mut outcome = Ok(());
        let drained = self.drain(&mut |kind, sequence, body| {
            if kind != ERROR && kind != DONE {
                return answer(body);
            }
            let code = array(body, 0).map_or(0, i32::from_ne_bytes).saturating_neg();
            if (1..4096).contains(&code) && outcome.is_ok() {
                let errno = Errno::from_raw_os_error(code);
                let (step, harmless) = request.steps.get(sequence as usize).copied().unwrap_or(("use netlink", None));
                if harmless != Some(errno) {
                    outcome = Err(Error::from(errno).during(format!("cannot {step}")));
                }
            }
        });
        outcome.and(drained.context(|| "cannot read a netlink answer"))
    }

    /// Hands over the kind, sequence number and body of each queued message. `NOBUFS` means that some were lost.
    pub fn drain(&self, message: &mut dyn FnMut(u16, u32, &[u8])) -> Result<(), Errno> {
        let (mut buffer, mut outcome) = (Vec::with_capacity(RECEIVE_BYTES), Ok(()));
        loop {
            buffer.clear();
            match rustix::net::recv(&self.0, rustix::buffer::spare_capacity(&mut buffer), RecvFlags::empty()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => outcome = Err(Errno::NOBUFS),
                Err(errno) => return Err(errno),
            }
            let mut rest = buffer.as_slice();
            while let Some((header, _)) = rest.split_first_chunk::<HEADER_BYTES>() {
                // An error quotes its request, and may have been cut short.
                let length = (number(header, 0) as usize).clamp(HEADER_BYTES, rest.len());
                message(u16::from_ne_bytes([header[4], header[5]]), number(header, 8), &rest[HEADER_BYTES..length]);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// In the machine's byte order, and zero if the bytes are too short.
pub fn number(bytes: &[u8], at: usize) -> u32 {
    array(bytes, at).map_or(0, u32::from_ne_bytes)
}

/// The value of an attribute among those that follow `skip` bytes of header. Empty if there is none.
pub fn attribute(bytes: &[u8], skip: usize, kind: u16) -> &[u8] {
    let mut rest = bytes.get(skip..).unwrap_or_default();
    while let Some([length_0, length_1, kind_0, kind_1]) = array(rest, 0) {
        let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
        let Some(value) = rest.get(4..length) else { break };
        if u16::from_ne_bytes([kind_0, kind_1]) & ATTRIBUTE_KIND == kind {
            return value;
        }
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_read_back_and_damage_ends_the_search() {
        let mut request = Request::default();
        request.message("test", 99, 0, &[7; 4]).text(1, "abcd").nest(2, &|inner| inner.bytes(1, &[9]).u32(3, 42));
        let bytes = &request.bytes;
        assert_eq!(number(bytes, 0) as usize, bytes.len());
        assert_eq!(attribute(bytes, 20, 1), b"abcd\0");
        assert_eq!(number(attribute(attribute(bytes, 20, 2), 0, 3), 0), 42);
        for cut in 0..bytes.len() {
            assert!(attribute(&bytes[..cut], 20, 2).is_empty());
        }
        assert!(attribute(&[0; 8], 0, 1).is_empty());
    }
}
