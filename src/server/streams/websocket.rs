//! WebSocket framing (RFC 6455). No I/O. Messages are handed on in pieces, so their size needs no limit.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::Broken;
use crate::server::http::{Refusal, Request};
use crate::server::wire::take;

pub const TEXT: u8 = 1;
pub const BINARY: u8 = 2;
pub const CLOSE: u8 = 8;
pub const PING: u8 = 9;
pub const PONG: u8 = 10;
const CONTINUATION: u8 = 0;

/// The header lines that accept `request`, and the first of its subprotocols that is in `known`.
pub fn accept(request: &Request, known: &[&'static str]) -> Result<(String, &'static str), Refusal> {
    let key = request.header("sec-websocket-key").filter(|_| request.header("sec-websocket-version") == Some("13"));
    let key = key.ok_or_else(|| Refusal::new(400, "a WebSocket needs Sec-WebSocket-Key and version 13"))?;
    let keyed = format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
    let proof = STANDARD.encode(ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, keyed.as_bytes()));
    let headers = format!("Upgrade: websocket\r\nSec-WebSocket-Accept: {proof}\r\n");
    let offered = request.header_list("sec-websocket-protocol");
    if offered.is_empty() {
        return Ok((headers, ""));
    }
    let protocol = super::choose(&offered, known)?;
    Ok((format!("{headers}Sec-WebSocket-Protocol: {protocol}\r\n"), protocol))
}

/// One whole frame. A client must mask; ours talks only over a Unix socket, so its mask is zero.
pub fn frame(opcode: u8, masked: bool, parts: &[&[u8]]) -> Vec<u8> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let mask_bit = u8::from(masked) << 7;
    let mut frame = Vec::with_capacity(length + 14);
    frame.push(0x80 | opcode);
    match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..126), _) => frame.push(mask_bit | short),
        (_, Ok(medium)) => {
            frame.push(mask_bit | 126);
            frame.extend_from_slice(&medium.to_be_bytes());
        }
        _ => {
            frame.push(mask_bit | 127);
            frame.extend_from_slice(&(length as u64).to_be_bytes());
        }
    }
    if masked {
        frame.extend_from_slice(&[0; 4]);
    }
    parts.iter().for_each(|part| frame.extend_from_slice(part));
    frame
}

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    /// Part of a text or binary message, and whether it is the last.
    Message(Vec<u8>, bool),
    Control(u8, Vec<u8>),
}

#[derive(Default)]
pub struct Decoder {
    /// Of the current frame's payload.
    left: u64,
    /// Rotated as it is used.
    mask: [u8; 4],
    /// The current message has more frames to come.
    continued: bool,
}

impl Decoder {
    /// Consumes the next piece from `input`, if it is there.
    pub fn decode(&mut self, input: &mut Vec<u8>) -> Result<Option<Piece>, Broken> {
        if self.left == 0 {
            let Some(header) = Header::parse(input) else { return Ok(None) };
            let (last, opcode) = (header.first & 0x80 != 0, header.first & 0x7f);
            self.mask = header.mask;
            match opcode {
                CLOSE | PING | PONG if last && header.length <= 125 => {
                    if ((input.len() - header.bytes) as u64) < header.length {
                        return Ok(None);
                    }
                    input.drain(..header.bytes);
                    self.left = header.length;
                    return Ok(Some(Piece::Control(opcode, self.payload(input))));
                }
                TEXT | BINARY if !self.continued => {}
                CONTINUATION if self.continued => {}
                _ => return Err(Broken("a WebSocket frame is out of place or of an unknown kind")),
            }
            input.drain(..header.bytes);
            (self.left, self.continued) = (header.length, !last);
        }
        if self.left > 0 && input.is_empty() {
            return Ok(None);
        }
        let payload = self.payload(input);
        Ok(Some(Piece::Message(payload, self.left == 0 && !self.continued)))
    }

    fn payload(&mut self, input: &mut Vec<u8>) -> Vec<u8> {
        let mut payload = take(input, usize::try_from(self.left).unwrap_or(usize::MAX));
        payload.iter_mut().enumerate().for_each(|(at, byte)| *byte ^= self.mask[at % 4]);
        self.mask.rotate_left(payload.len() % 4);
        self.left -= payload.len() as u64;
        payload
    }
}

struct Header {
    first: u8,
    length: u64,
    mask: [u8; 4],
    bytes: usize,
}

impl Header {
    fn parse(input: &[u8]) -> Option<Self> {
        let (&[first, second], rest) = input.split_first_chunk()?;
        let (length, rest) = match second & 0x7f {
            126 => rest.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))?,
            127 => rest.split_first_chunk().map(|(length, rest)| (u64::from_be_bytes(*length), rest))?,
            short => (short.into(), rest),
        };
        let (&mask, rest) = if second & 0x80 == 0 { (&[0; 4], rest) } else { rest.split_first_chunk()? };
        Some(Self { first, length, mask, bytes: input.len() - rest.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whole messages and control frames, from `bytes` fed in random pieces.
    fn decode_all(mut bytes: &[u8], random: &mut fastrand::Rng) -> Result<Vec<(u8, Vec<u8>)>, Broken> {
        let (mut decoder, mut input, mut message, mut all) = (Decoder::default(), Vec::new(), Vec::new(), Vec::new());
        while !bytes.is_empty() {
            input.extend_from_slice(bytes.split_off(..random.usize(1..=bytes.len().min(9))).unwrap());
            while let Some(piece) = decoder.decode(&mut input)? {
                match piece {
                    Piece::Control(opcode, payload) => all.push((opcode, payload)),
                    Piece::Message(part, last) => {
                        message.extend(part);
                        all.extend(last.then(|| (BINARY, std::mem::take(&mut message))));
                    }
                }
            }
        }
        Ok(all)
    }

    #[test]
    fn accepts_the_key_from_the_rfc() {
        let head = "GET / HTTP/1.1\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\
                    Sec-WebSocket-Protocol: c, b, a\r\n\r\n";
        let (request, _) = Request::parse(head.as_bytes()).unwrap().unwrap();
        let (headers, protocol) = accept(&request, &["a", "b"]).unwrap();
        assert!(protocol == "b" && headers.contains("Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n"), "{headers}");
        assert_eq!(accept(&request, &["d"]).unwrap_err().code, 403);
    }

    #[test]
    fn reads_masks_and_a_ping_between_fragments() {
        let bytes = b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58\x01\x03Hel\x89\x01!\x80\x02lo";
        for seed in 0..50 {
            let all = decode_all(bytes, &mut fastrand::Rng::with_seed(seed)).unwrap();
            assert_eq!(all, [(BINARY, b"Hello".into()), (PING, b"!".into()), (BINARY, b"Hello".into())]);
        }
    }

    #[test]
    fn frames_of_every_length_form_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in [0, 1, 125, 126, 65_535, 65_536] {
            let payload: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(length).collect();
            let bytes = frame(BINARY, random.bool(), &[&payload]);
            assert_eq!(decode_all(&bytes, &mut random).unwrap(), [(BINARY, payload)]);
        }
    }

    #[test]
    fn misplaced_frames_are_refused() {
        for bytes in [&b"\x80\x00"[..], b"\x02\x00\x82\x00", b"\xc2\x00", b"\x09\x00", b"\x89\x7e\x00\x7e"] {
            assert!(decode_all(bytes, &mut fastrand::Rng::with_seed(1)).is_err(), "{bytes:?}");
        }
    }
}
