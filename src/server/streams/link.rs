//! Puts either framing on a connection, and answers its pings.
//!
//! Nothing is queued: the link is read only while someone waits for an event, and a send waits for the socket.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use smol::future::or;

use super::websocket::{self, Piece};
use super::{Broken, Event, spdy};
use crate::server::http::{Refusal, Request, Response};
use crate::server::wire::{Output, Wire};
use crate::sys::clock::{Uptime, timeout};
use crate::sys::task::Boxed;

/// With nothing sent either way, as on the kubelet.
const IDLE: Duration = Duration::from_secs(4 * 3600);
const HEARTBEAT: Duration = Duration::from_secs(5);
/// For a silent client to hang up after the last frame.
const LINGER: Duration = Duration::from_secs(30);
/// A message on this channel names another, which it ends.
const END_CHANNEL: u8 = 255;
/// Starts the name of a WebSocket subprotocol whose messages are the bytes of a SPDY connection.
const TUNNEL: &str = "SPDY/3.1+";

pub struct Link {
    wire: Wire,
    framing: Framing,
    pub sender: Sender,
    pub protocol: &'static str,
}

enum Framing {
    Spdy(spdy::Codec),
    WebSocket(websocket::Decoder, Channels),
    /// With the bytes that have been unwrapped and not yet decoded.
    Tunnel(websocket::Decoder, Vec<u8>, spdy::Codec),
}

#[derive(Clone)]
pub struct Sender {
    output: Output,
    style: Style,
    active: Rc<Cell<Uptime>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    Spdy,
    Tunnel,
    Binary,
    Base64,
    /// Binary, as a client writes it.
    Masked,
}

impl Link {
    /// The answer that upgrades `request` to one of these protocols, and then calls `run`.
    pub fn upgrade(
        request: &Request,
        over_spdy: &[&'static str],
        over_websocket: &[&'static str],
        run: Box<dyn FnOnce(Link) -> Boxed<'static, ()>>,
    ) -> Result<Response, Refusal> {
        let wants = |protocol| request.header_has("connection", "upgrade") && request.header_has("upgrade", protocol);
        let (headers, protocol, style) = if wants("websocket") {
            let (headers, protocol) = websocket::accept(request, over_websocket)?;
            let plain = if protocol.contains("base64") { Style::Base64 } else { Style::Binary };
            (headers, protocol, if protocol.starts_with(TUNNEL) { Style::Tunnel } else { plain })
        } else if wants("SPDY/3.1") {
            let protocol = super::choose(&request.header_list("x-stream-protocol-version"), over_spdy)?;
            (format!("Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {protocol}\r\n"), protocol, Style::Spdy)
        } else {
            return Err(Refusal::new(400, "unable to upgrade: this route needs an upgrade to SPDY/3.1 or a WebSocket"));
        };
        Ok(Response::Upgrade(headers, Box::new(move |wire| run(Self::new(wire, style, protocol)))))
    }

    /// The client's end of an upgraded WebSocket.
    pub fn client(wire: Wire, protocol: &'static str) -> Self {
        Self::new(wire, Style::Masked, protocol)
    }

    fn new(wire: Wire, style: Style, protocol: &'static str) -> Self {
        let framing = match style {
            Style::Spdy => Framing::Spdy(spdy::Codec::default()),
            Style::Tunnel => Framing::Tunnel(websocket::Decoder::default(), Vec::new(), spdy::Codec::default()),
            _ => Framing::WebSocket(websocket::Decoder::default(), Channels::default()),
        };
        let sender = Sender { output: wire.output.clone(), style, active: Rc::new(Cell::new(Uptime::now())) };
        Self { wire, framing, sender, protocol }
    }

    pub fn is_spdy(&self) -> bool {
        matches!(self.sender.style, Style::Spdy | Style::Tunnel)
    }

    /// `None` once the peer has gone, has broken the protocol or has been idle too long.
    pub fn next(&mut self) -> Boxed<'_, Option<Event>> {
        self.next_within(IDLE)
    }

    fn next_within(&mut self, idle: Duration) -> Boxed<'_, Option<Event>> {
        Box::pin(async move {
            loop {
                match self.step().inspect_err(|Broken(how)| log::warn!("closing a stream: {how}")).ok()? {
                    Step::Event(event) => return Some(event),
                    Step::Answer(frame) => self.sender.send(frame).await?,
                    Step::Again => {}
                    Step::Closed => return None,
                    Step::NeedInput => self.receive(idle).await?,
                }
            }
        })
    }

    async fn receive(&mut self, idle: Duration) -> Option<()> {
        let active = &self.sender.active;
        loop {
            let left = idle.checked_sub(Uptime::now().since(active.get()))?;
            if let Some(open) = timeout(left, self.wire.fill()).await {
                return open.then(|| active.set(Uptime::now()));
            }
        }
    }

    fn step(&mut self) -> Result<Step, Broken> {
        let (input, sender) = (&mut self.wire.input, &self.sender);
        Ok(match &mut self.framing {
            Framing::Spdy(codec) => sender.after_frame(codec.decode(input)?),
            Framing::WebSocket(decoder, channels) => match decoder.decode(input)? {
                Some(Piece::Message(bytes, last)) => {
                    channels.read(bytes, last, sender.style == Style::Base64)?.map_or(Step::Again, Step::Event)
                }
                other => sender.after_control(other),
            },
            Framing::Tunnel(decoder, inner, codec) => match codec.decode(inner)? {
                None => match decoder.decode(input)? {
                    Some(Piece::Message(mut bytes, _)) => {
                        inner.append(&mut bytes);
                        Step::Again
                    }
                    other => sender.after_control(other),
                },
                frame => sender.after_frame(frame),
            },
        })
    }

    /// Accepts or refuses a stream that the peer has opened.
    pub async fn answer(&mut self, stream: u32, accept: bool) -> Option<()> {
        let (Framing::Spdy(codec) | Framing::Tunnel(_, _, codec)) = &mut self.framing else { return Some(()) };
        self.sender.send(self.sender.spdy(if accept { codec.reply(stream) } else { spdy::refuse(stream) })).await
    }

    /// Waits for the client to hang up. Were we first, its next ping would reset the connection and
    /// destroy the output that it had not yet read.
    pub async fn finish(mut self) {
        self.say_goodbye().await;
        timeout(IDLE, async { while self.next_within(LINGER).await.is_some() {} }).await;
    }

    pub async fn say_goodbye(&self) {
        if self.sender.style != Style::Spdy {
            let normal_closure = self.sender.websocket(websocket::CLOSE, &[&1000u16.to_be_bytes()]);
            timeout(LINGER, self.sender.send(normal_closure)).await;
        }
    }
}

enum Step {
    Event(Event),
    Answer(Vec<u8>),
    Again,
    NeedInput,
    Closed,
}

/// Every method gives `None` once the peer has gone.
impl Sender {
    pub async fn data(&self, stream: u32, bytes: &[u8]) -> Option<()> {
        let [channel, ..] = stream.to_le_bytes();
        self.send(match self.style {
            Style::Spdy | Style::Tunnel => self.spdy(spdy::data(stream, bytes)),
            Style::Binary | Style::Masked => self.websocket(websocket::BINARY, &[&[channel], bytes]),
            Style::Base64 => {
                self.websocket(websocket::TEXT, &[&[channel.wrapping_add(b'0')], STANDARD.encode(bytes).as_bytes()])
            }
        })
        .await
    }

    /// Over a WebSocket, only a client can end a single channel.
    pub async fn end(&self, stream: u32) -> Option<()> {
        match self.style {
            Style::Spdy | Style::Tunnel => self.send(self.spdy(spdy::end(stream))).await,
            Style::Masked => self.data(END_CHANNEL.into(), &stream.to_le_bytes()[..1]).await,
            Style::Binary | Style::Base64 => Some(()),
        }
    }

    /// Runs `work`, during which the link goes unread. Writing is then the only way to learn that the
    /// peer has gone, and to show a peer whose pings go unanswered that we have not.
    pub async fn while_stalled(&self, work: Boxed<'_, ()>) -> Option<()> {
        let beat = async {
            loop {
                smol::Timer::after(HEARTBEAT).await;
                let is_spdy = self.style == Style::Spdy;
                self.send(if is_spdy { spdy::ping(2) } else { self.websocket(websocket::PONG, &[]) }).await?;
            }
        };
        let done = async {
            work.await;
            Some(())
        };
        or(done, beat).await
    }

    fn after_frame(&self, frame: Option<spdy::Frame>) -> Step {
        match frame {
            None => Step::NeedInput,
            Some(spdy::Frame::Event(event)) => Step::Event(event),
            Some(spdy::Frame::Ping(number)) => Step::Answer(self.spdy(spdy::ping(number))),
            Some(spdy::Frame::GoAway) => Step::Closed,
            Some(spdy::Frame::Ignored) => Step::Again,
        }
    }

    fn after_control(&self, piece: Option<Piece>) -> Step {
        match piece {
            None => Step::NeedInput,
            Some(Piece::Control(websocket::PING, payload)) => {
                Step::Answer(self.websocket(websocket::PONG, &[&payload]))
            }
            Some(Piece::Control(websocket::CLOSE, _)) => Step::Closed,
            Some(_) => Step::Again,
        }
    }

    fn spdy(&self, frame: Vec<u8>) -> Vec<u8> {
        if self.style == Style::Tunnel { self.websocket(websocket::BINARY, &[&frame]) } else { frame }
    }

    fn websocket(&self, opcode: u8, parts: &[&[u8]]) -> Vec<u8> {
        websocket::frame(opcode, self.style == Style::Masked, parts)
    }

    fn send(&self, frame: Vec<u8>) -> Boxed<'_, Option<()>> {
        Box::pin(async move {
            timeout(IDLE, self.output.send(frame)).await?.ok()?;
            self.active.set(Uptime::now());
            Some(())
        })
    }
}

/// Kubernetes' convention that a message's first byte names its channel.
#[derive(Default)]
struct Channels {
    current: Option<u8>,
    /// Base64 that does not yet make a whole group.
    digits: Vec<u8>,
}

impl Channels {
    fn read(&mut self, mut bytes: Vec<u8>, last: bool, base64: bool) -> Result<Option<Event>, Broken> {
        if self.current.is_none() && !bytes.is_empty() {
            self.current = Some(bytes.remove(0).wrapping_sub(if base64 { b'0' } else { 0 }));
        }
        let Some(channel) = self.current else { return Ok(None) };
        if last {
            self.current = None;
        }
        if base64 {
            self.digits.append(&mut bytes);
            let whole = self.digits.len() - if last { 0 } else { self.digits.len() % 4 };
            let decoded = STANDARD.decode(self.digits.drain(..whole).as_slice());
            bytes = decoded.map_err(|_| Broken("a WebSocket message is not base64"))?;
        }
        Ok(match bytes.first() {
            None => None,
            Some(&ended) if channel == END_CHANNEL => Some(Event::End(ended.into())),
            Some(_) => Some(Event::Data(channel.into(), bytes)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_channel_however_it_is_cut() {
        for (message, base64) in [(&b"\x04hello"[..], false), (b"4aGVsbG8=", true)] {
            for cut in 0..=message.len() {
                let (mut channels, mut text) = (Channels::default(), Vec::new());
                for (part, last) in [(&message[..cut], false), (&message[cut..], true)] {
                    if let Some(event) = channels.read(part.into(), last, base64).unwrap() {
                        let Event::Data(4, bytes) = event else { panic!("{event:?}") };
                        text.extend(bytes);
                    }
                }
                assert_eq!(text, b"hello");
                assert_eq!(channels.read(vec![255, 0], true, false), Ok(Some(Event::End(0))));
            }
        }
    }
}
