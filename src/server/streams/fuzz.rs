//! Fuzz targets for SPDY and WebSocket: each codec alone, and then a whole link.

use std::io::Write;

use super::spdy::{self, Codec, Frame};
use super::websocket::{self, BINARY, Decoder, Piece};
use super::{Broken, Event, Link};
use crate::server::http::{Request, Response};
use crate::server::wire::Wire;
use crate::sys::fuzz::{Peer, Target, pieces};
use crate::sys::task::block_on;

pub const SPDY: Target = Target { name: "spdy", run: run_spdy, seeds: || vec![spdy_session(0), spdy_session(6)] };

pub const WEBSOCKET: Target = Target {
    name: "websocket",
    run: run_websocket,
    seeds: || {
        let frame = |opcode, payload: &[u8]| websocket::frame(opcode, true, &[payload]);
        vec![
            [
                frame(BINARY, b"\0hi"),
                frame(websocket::PING, b"p"),
                frame(BINARY, b"\xff\0"),
                frame(websocket::CLOSE, b""),
            ]
            .concat(),
            b"\x01\x83\x01\x02\x03\x04\x31\x63\x44\x8a\x00\x80\x7f\0\0\0\0\0\0\0\x02k=".to_vec(),
            frame(BINARY, &[spdy_session(0), vec![0; 64]].concat()),
        ]
    },
};

/// Opens a stream, sends on it, pings, and ends it.
fn spdy_session(compression: u32) -> Vec<u8> {
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::new(compression));
    zlib.write_all(b"\0\0\0\x01\0\0\0\x0astreamtype\0\0\0\x05stdin").and_then(|()| zlib.flush()).expect("memory");
    let length = u8::try_from(10 + zlib.get_ref().len()).expect("a short block");
    let open = [&[0x80, 3, 0, 1, 0, 0, 0, length, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0], &zlib.get_ref()[..]].concat();
    [open, spdy::data(1, b"hi"), spdy::ping(1), spdy::end(1), spdy::refuse(1)].concat()
}

fn run_spdy(input: &[u8]) {
    assert_eq!(frames(&pieces(input)), frames(&[input]), "the frames do not depend on how the bytes arrive");
    if !input.is_empty() {
        let want = vec![Frame::Ignored, Frame::Event(Event::Data(3, input.to_vec()))];
        assert_eq!(frames(&[&spdy::data(3, input)]), (want, None), "what is sent can be read");
    }
    converse("SPDY/3.1", "v4.channel.k8s.io", input);
}

/// With the parts of data joined.
fn frames(pieces: &[&[u8]]) -> (Vec<Frame>, Option<Broken>) {
    let (mut codec, mut buffer, mut frames) = (Codec::default(), Vec::new(), Vec::new());
    for piece in pieces {
        buffer.extend_from_slice(piece);
        while let Some(frame) = codec.decode(&mut buffer).transpose() {
            match (frame, frames.last_mut()) {
                (Err(broken), _) => return (frames, Some(broken)),
                (Ok(Frame::Event(Event::Data(_, more))), Some(Frame::Event(Event::Data(_, bytes)))) => {
                    bytes.extend(more)
                }
                (Ok(frame), _) => frames.push(frame),
            }
        }
    }
    (frames, None)
}

fn run_websocket(input: &[u8]) {
    assert_eq!(messages(&pieces(input)), messages(&[input]), "the messages do not depend on how the bytes arrive");
    let sent = websocket::frame(BINARY, input.len() % 2 == 1, &[input]);
    assert_eq!(messages(&[&sent]), (vec![Piece::Message(input.to_vec(), true)], None), "what is sent can be read");
    let protocols = ["v5.channel.k8s.io", "v4.base64.channel.k8s.io", "SPDY/3.1+portforward.k8s.io"];
    converse("websocket", protocols[input.len() % 3], input);
}

/// With the parts of a message joined.
fn messages(pieces: &[&[u8]]) -> (Vec<Piece>, Option<Broken>) {
    let (mut decoder, mut buffer, mut messages) = (Decoder::default(), Vec::new(), Vec::new());
    for piece in pieces {
        buffer.extend_from_slice(piece);
        while let Some(piece) = decoder.decode(&mut buffer).transpose() {
            match (piece, messages.last_mut()) {
                (Err(broken), _) => return (messages, Some(broken)),
                (Ok(Piece::Message(more, last)), Some(Piece::Message(bytes, ended @ false))) => {
                    bytes.extend(more);
                    *ended = last;
                }
                (Ok(piece), _) => messages.push(piece),
            }
        }
    }
    (messages, None)
}

/// Accepts each stream, and echoes its data.
fn converse(upgrade: &str, protocol: &'static str, input: &[u8]) {
    let head = format!(
        "GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: {upgrade}\r\nX-Stream-Protocol-Version: {protocol}\r\n\
         Sec-WebSocket-Key: k\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: {protocol}\r\n\r\n"
    );
    let (request, _) = Request::parse(head.as_bytes()).ok().flatten().expect("a request");
    let echo = async |mut link: Link| {
        while let Some(event) = link.next().await {
            match event {
                Event::Open(stream, _) => link.answer(stream, stream % 4 == 1).await,
                Event::Data(stream, bytes) => link.sender.data(stream, &bytes).await,
                Event::End(stream) | Event::Reset(stream) => link.sender.end(stream).await,
            };
        }
    };
    let response = Link::upgrade(
        &request,
        &[protocol],
        &[protocol],
        Box::new(move |link| Box::pin(async move { echo(link).await })),
    );
    let Ok(Response::Upgrade(_, take_over)) = response else { panic!("the upgrade is refused") };
    block_on(take_over(Wire::new(Box::new(Peer::new(&pieces(input))))));
}
