//! A small HTTP/1.1 server. It knows nothing of pods, of TLS or of who may ask what.

mod request;
mod seats;

use std::time::Duration;

use smol::future::or;

use super::wire::{Output, PIECE_BYTES, Wire};
use crate::sys::clock::timeout;
use crate::sys::task::Boxed;
use crate::sys::{Error, Result};
pub use request::{Request, escape};
pub use seats::{Seat, Seats};

/// For a request to arrive, and for each piece of a whole answer to be taken.
pub const PATIENCE: Duration = Duration::from_secs(15);
/// Longer than the 90 s after which Go's clients drop an idle connection, so that they close first.
const IDLE: Duration = Duration::from_secs(120);

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";

pub trait Service {
    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>>;
}

pub enum Response {
    /// A content type and a body.
    Whole(&'static str, Vec<u8>),
    /// Text of unknown length. It is dropped as soon as the client hangs up.
    Stream(Box<dyn Chunks>),
    /// The header lines of a 101 answer, and what then takes over the connection.
    Upgrade(String, Box<dyn FnOnce(Wire) -> Boxed<'static, ()>>),
}

pub trait Chunks {
    fn next_chunk(&mut self) -> Boxed<'_, Result<Option<Vec<u8>>>>;
}

/// An HTTP status and its explanation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Refusal {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(500, error.to_string())
    }
}

/// Answers requests until the connection ends. A refusal ends it, so nobody holds one without a right to.
pub async fn serve(mut wire: Wire, service: &dyn Service) {
    let mut patience = PATIENCE;
    loop {
        let request = match timeout(patience, receive(&mut wire)).await {
            None | Some(Ok(None)) => break,
            Some(Ok(Some(request))) => request,
            Some(Err(refusal)) => return refuse(wire, refusal).await,
        };
        let keep = request.is_http_1_1 && !request.header_has("connection", "close");
        let sent = match service.answer(&request).await {
            Err(refusal) => return refuse(wire, refusal).await,
            Ok(Response::Whole(content_type, body)) => send_whole(&wire.output, 200, content_type, &body, keep).await,
            Ok(Response::Stream(mut chunks)) => {
                let (output, chunked) = (wire.output.clone(), request.is_http_1_1);
                let hang_up = async {
                    wire.drain().await;
                    None
                };
                if or(send_stream(&output, &mut *chunks, chunked), hang_up).await.is_none() {
                    return;
                }
                break;
            }
            Ok(Response::Upgrade(headers, take_over)) => {
                drop(request);
                let head = format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{headers}\r\n");
                let output = wire.output.clone();
                if output.send(head.into_bytes()).await.is_ok() {
                    take_over(wire).await;
                    timeout(PATIENCE, output.close()).await;
                }
                return;
            }
        };
        if sent.is_none() || !keep {
            break;
        }
        patience = IDLE;
    }
    timeout(PATIENCE, wire.output.close()).await;
}

async fn receive(wire: &mut Wire) -> Result<Option<Request>, Refusal> {
    loop {
        if let Some((request, head_bytes)) = Request::parse(&wire.input)? {
            // No route reads a body, but the next request lies behind it.
            let length = head_bytes + request.body_bytes;
            while wire.input.len() < length {
                if !wire.fill().await {
                    return Ok(None);
                }
            }
            wire.take(length);
            return Ok(Some(request));
        }
        if !wire.fill().await {
            return Ok(None);
        }
    }
}

async fn refuse(mut wire: Wire, refusal: Refusal) {
    if send_whole(&wire.output, refusal.code, TEXT, refusal.message.as_bytes(), false).await.is_some() {
        // Closing with input unread would reset the connection, and the answer could be lost with it.
        let part = async {
            wire.output.close().await;
            wire.drain().await;
        };
        timeout(Duration::from_secs(1), part).await;
    }
}

fn head(code: u16, content_type: &str, framing: &str, keep: bool) -> Vec<u8> {
    let reason = match code {
        200 => "OK",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        411 => "Length Required",
        413 => "Content Too Large",
        414 => "URI Too Long",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        _ => "Internal Server Error",
    };
    let close = if keep { "" } else { "Connection: close\r\n" };
    format!(
        "HTTP/1.1 {code} {reason}\r\nContent-Type: {content_type}\r\n\
         X-Content-Type-Options: nosniff\r\n{framing}{close}\r\n"
    )
    .into_bytes()
}

async fn send_whole(output: &Output, code: u16, content_type: &str, body: &[u8], keep: bool) -> Option<()> {
    let mut piece = head(code, content_type, &format!("Content-Length: {}\r\n", body.len()), keep);
    let mut pieces = body.chunks(PIECE_BYTES);
    piece.extend_from_slice(pieces.next().unwrap_or_default());
    while !piece.is_empty() {
        timeout(PATIENCE, output.send(piece)).await?.ok()?;
        piece = pieces.next().unwrap_or_default().to_vec();
    }
    Some(())
}

/// There is no deadline here: `logs | less` may stop reading for as long as it likes.
async fn send_stream(output: &Output, chunks: &mut dyn Chunks, chunked: bool) -> Option<()> {
    let framing = if chunked { "Transfer-Encoding: chunked\r\n" } else { "" };
    output.send(head(200, TEXT, framing, false)).await.ok()?;
    loop {
        // After an error the last chunk is left out, which tells the client that the text is incomplete.
        let chunk = chunks.next_chunk().await.inspect_err(|error| log::warn!("{error}")).ok()?;
        let frame = match chunk {
            None if chunked => return output.send(b"0\r\n\r\n".to_vec()).await.ok(),
            None => return Some(()),
            Some(bytes) if bytes.is_empty() || !chunked => bytes,
            Some(bytes) => [format!("{:x}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat(),
        };
        output.send(frame).await.ok()?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::wire::pair;
    use crate::sys::task;

    struct Echo;
    struct Silence;

    impl Service for Echo {
        fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>> {
            Box::pin(std::future::ready(match request.path()[..] {
                ["follow"] => Ok(Response::Stream(Box::new(Silence))),
                [word] => Ok(Response::Whole(TEXT, word.into())),
                _ => Err(Refusal::new(404, "no")),
            }))
        }
    }

    impl Chunks for Silence {
        fn next_chunk(&mut self) -> Boxed<'_, Result<Option<Vec<u8>>>> {
            Box::pin(std::future::pending())
        }
    }

    #[test]
    fn requests_share_a_connection_until_one_is_refused() {
        task::block_on(async {
            let (mut client, server) = pair();
            let _server = task::spawn(serve(server, &Echo));
            let requests = "POST /one HTTP/1.1\r\nContent-Length: 3\r\n\r\nGETGET /two HTTP/1.1\r\n\r\n\
                            GET / HTTP/1.1\r\n\r\nGET /three HTTP/1.1\r\n\r\n";
            client.output.send(requests.into()).await.unwrap();
            while client.fill().await {}
            let text = String::from_utf8(client.input).unwrap();
            let bodies = text.split("HTTP/1.1 ").filter_map(|answer| Some(answer.split_once("\r\n\r\n")?.1));
            assert_eq!(bodies.collect::<Vec<_>>(), ["one", "two", "no"]);
        });
    }

    #[test]
    fn a_silent_stream_ends_when_its_client_hangs_up() {
        task::block_on(async {
            let (mut client, server) = pair();
            let server = task::spawn(serve(server, &Echo));
            client.output.send(b"GET /follow HTTP/1.1\r\n\r\n".into()).await.unwrap();
            assert!(client.fill().await);
            drop(client);
            assert!(timeout(Duration::from_secs(60), server).await.is_some());
        });
    }
}
