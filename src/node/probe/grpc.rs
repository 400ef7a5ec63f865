//! One call of `grpc.health.v1.Health/Check`, over HTTP/2 without TLS.

use smol::io::{AsyncReadExt, AsyncWriteExt};

use super::dial::Stream;
use super::hpack;
use crate::sys::{Error, Result};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;

const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 32;

/// The largest frame that either side may send unasked, and our limit for the whole answer's parts.
const MAX_BYTES: usize = 16 << 10;
const MAX_FRAMES: u32 = 256;

const CODES: &str = "OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied \
    ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable DataLoss Unauthenticated";

/// `None` if the service is serving, otherwise what the server said instead.
pub async fn check(stream: &mut dyn Stream, authority: &str, service: &str) -> Result<Option<String>> {
    stream.write_all(&request(authority, service)).await?;
    let (mut message, mut block, mut ended) = (Vec::new(), Vec::new(), false);
    for _ in 0..MAX_FRAMES {
        let mut head = [0; 9];
        stream.read_exact(&mut head).await?;
        let [high, middle, low, kind, flags, ..] = head;
        let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
        if length.max(message.len()).max(block.len()) > MAX_BYTES {
            break;
        }
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload).await?;
        match kind {
            SETTINGS if flags & ACK == 0 => stream.write_all(&frame(SETTINGS, ACK, 0, &[])).await?,
            PING if flags & ACK == 0 => stream.write_all(&frame(PING, ACK, 0, &payload)).await?,
            DATA => message.extend_from_slice(content(&payload, flags & PADDED).ok_or_else(malformed)?),
            HEADERS => block = content(&payload, flags).ok_or_else(malformed)?.to_vec(),
            CONTINUATION => block.extend_from_slice(&payload),
            RST_STREAM => return Err(Error::new("the server reset the stream")),
            // A server that is shutting down still answers the streams that it names.
            GOAWAY if payload.starts_with(&[0; 4]) => return Err(Error::new("the server refused the call")),
            _ => {}
        }
        ended |= matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0;
        if ended && (kind == DATA || flags & END_HEADERS != 0) {
            return verdict(&hpack::decode(&block).ok_or_else(malformed)?, &message);
        }
    }
    Err(malformed())
}

fn malformed() -> Error {
    Error::new("the answer is not gRPC over plain HTTP/2, or is larger than 16 KiB")
}

fn request(authority: &str, service: &str) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, value) in [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/grpc.health.v1.Health/Check"),
        (":authority", authority),
        ("content-type", "application/grpc"),
        ("user-agent", &super::user_agent("probe")),
        ("te", "trailers"),
    ] {
        hpack::encode(&mut block, name, value);
    }
    let mut message = Vec::new();
    if !service.is_empty() {
        message.push(0x0a);
        hpack::varint(&mut message, service.len());
        message.extend_from_slice(service.as_bytes());
    }
    let body = [&[0][..], &length_bytes(&message), &message].concat();
    let frames =
        [frame(SETTINGS, 0, 0, &[]), frame(HEADERS, END_HEADERS, 1, &block), frame(DATA, END_STREAM, 1, &body)];
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frames[0], &frames[1], &frames[2]].concat()
}

fn length_bytes(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes()
}

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&length_bytes(payload)[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

/// A payload without its padding and priority.
fn content(mut payload: &[u8], flags: u8) -> Option<&[u8]> {
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*payload.split_off_first()?) };
    payload.get(if flags & PRIORITY == 0 { 0 } else { 5 }..payload.len().checked_sub(padding)?)
}

fn verdict(trailers: &[(String, String)], message: &[u8]) -> Result<Option<String>> {
    let trailer = |name| trailers.iter().find(|(found, _)| found == name).map_or("", |(_, value)| value);
    let detail = trailer("grpc-message");
    match trailer("grpc-status").parse::<usize>().map_err(|_| malformed())? {
        0 => {}
        12 => {
            let fault = "error: this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            return Ok(Some(format!("{fault}: {detail}")));
        }
        code => {
            let name = CODES.split(' ').nth(code).unwrap_or("Unknown");
            return Err(Error::new(format!("rpc error: code = {name} desc = {detail}")));
        }
    }
    // Not compressed, four bytes of length, then field 1, which is left out when it is zero.
    let state = match message {
        [0, _, _, _, _, 0x08, 1, ..] => return Ok(None),
        [0, _, _, _, _, 0x08, 2, ..] => "NOT_SERVING",
        [0, _, _, _, _, 0x08, 3, ..] => "SERVICE_UNKNOWN",
        [0, _, _, _, _, ..] => "UNKNOWN",
        _ => return Err(malformed()),
    };
    Ok(Some(format!("service unhealthy (responded with {state:?})")))
}
