//! Receives a request's body, whole or in chunks, up to a limit.

use super::{PATIENCE, Refusal, Request};
use crate::server::wire::Wire;
use crate::sys::clock::timeout;

/// Of a chunk's size with its extensions, and of all the trailers together.
const MAX_LINE_BYTES: usize = 4096;
/// The time allowed grows with the limit, so that a slow link can deliver a body of that size.
const BYTES_PER_PATIENCE: usize = 256 << 10;

/// `None` if the client hangs up or is too slow.
pub async fn receive(wire: &mut Wire, request: &Request, limit: usize) -> Result<Option<Vec<u8>>, Refusal> {
    match request.body_bytes {
        Some(0) => return Ok(Some(Vec::new())),
        Some(length) if length > limit => return Err(too_large(limit)),
        _ => {}
    }
    let read = async {
        if request.is_http_1_1 && request.header_has("expect", "100-continue") {
            // A client that has gone is found out by the read.
            let _ = wire.output.send(b"HTTP/1.1 100 Continue\r\n\r\n".into()).await;
        }
        let mut chunks = Dechunker::default();
        loop {
            match request.body_bytes {
                Some(length) if wire.input.len() >= length => return Ok(Some(wire.take(length))),
                None if chunks.read(&mut wire.input, limit)? => return Ok(Some(chunks.body)),
                _ if wire.fill().await => {}
                _ => return Ok(None),
            }
        }
    };
    let allowed = PATIENCE.saturating_mul(u32::try_from(1 + limit / BYTES_PER_PATIENCE).unwrap_or(u32::MAX));
    timeout(allowed, read).await.unwrap_or(Ok(None))
}

fn too_large(limit: usize) -> Refusal {
    Refusal::new(413, format!("the body is over the limit of {limit} bytes"))
}

#[derive(Default)]
struct Dechunker {
    body: Vec<u8>,
}

impl Dechunker {
    /// Consumes the whole chunks at the front of `input`. True after the last.
    fn read(&mut self, input: &mut Vec<u8>, limit: usize) -> Result<bool, Refusal> {
        let malformed = || Refusal::new(400, "the body's chunks are malformed");
        let mut rest = &input[..];
        let is_done = loop {
            let (start, size) = match httparse::parse_chunk_size(rest) {
                Ok(httparse::Status::Complete(found)) if rest.first().is_some_and(u8::is_ascii_hexdigit) => found,
                Ok(httparse::Status::Partial) if rest.len() < MAX_LINE_BYTES => break false,
                _ => return Err(malformed()),
            };
            let room = limit.saturating_sub(self.body.len());
            let size = usize::try_from(size).ok().filter(|size| *size <= room).ok_or_else(|| too_large(limit))?;
            let after = rest.get(start..).unwrap_or_default();
            if size == 0 {
                match httparse::parse_headers(after, &mut [httparse::EMPTY_HEADER; 16]) {
                    Ok(httparse::Status::Complete((length, _))) => rest = after.get(length..).unwrap_or_default(),
                    Ok(httparse::Status::Partial) if after.len() < MAX_LINE_BYTES => break false,
                    _ => return Err(malformed()),
                }
                break true;
            }
            let Some((data, end)) = after.split_at_checked(size).filter(|(_, end)| end.len() >= 2) else { break false };
            rest = end.strip_prefix(b"\r\n").ok_or_else(malformed)?;
            self.body.extend_from_slice(data);
        };
        input.drain(..input.len() - rest.len());
        Ok(is_done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_are_joined_however_they_arrive() {
        let bytes = b"3\r\none\r\nA;x=y\r\n and\r\ntwo!\r\n0\r\nTrailer: t\r\n\r\n";
        for cut in 0..bytes.len() {
            let (mut chunks, mut input) = (Dechunker::default(), bytes[..cut].to_vec());
            assert_eq!(chunks.read(&mut input, 13), Ok(false));
            input.extend([&bytes[cut..], b"GET"].concat());
            assert_eq!(chunks.read(&mut input, 13), Ok(true));
            assert_eq!((&chunks.body[..], &input[..]), (&b"one and\r\ntwo!"[..], &b"GET"[..]));
        }
    }

    #[test]
    fn bad_chunks_are_refused_before_their_data_comes() {
        for (text, code) in [
            ("5\r\n".to_owned(), 413),
            ("3\r\none\r\n2\r\n".into(), 413),
            ("ffffffffffffffff\r\n".into(), 413),
            ("x\r\n".into(), 400),
            ("\r\n\r\n".into(), 400),
            ("1\r\nabcd".into(), 400),
            (format!("1;{}", "a".repeat(MAX_LINE_BYTES)), 400),
            (format!("0\r\na: {}", "a".repeat(MAX_LINE_BYTES)), 400),
        ] {
            assert_eq!(Dechunker::default().read(&mut text.clone().into(), 4).unwrap_err().code, code, "{text:.20}");
        }
    }
}
