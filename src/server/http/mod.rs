//! A small HTTP/1.1 server. It knows nothing of pods, of TLS or of who may ask what.

mod body;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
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
/// For a service that reads no body: the next request lies behind it.
const UNUSED_BODY_BYTES: usize = 16 << 10;

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";
const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";
const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

pub trait Service {
    /// Judges a request by its head, and gives the most bytes that its body may have.
    fn admit(&self, request: &Request) -> Result<usize, Refusal> {
        let limit = request.body_bytes.map(|_| UNUSED_BODY_BYTES);
        limit.ok_or_else(|| Refusal::new(411, "a request body needs a Content-Length"))
    }

    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>>;

    /// The content type and body of a refusal.
    fn explain(&self, refusal: Refusal) -> (&'static str, Vec<u8>) {
        (TEXT, refusal.message.into())
    }
}

pub enum Response {
    /// A content type and a body.
    Whole(&'static str, Vec<u8>),
    /// A status, header lines, and a body of JSON.
    Json(u16, String, Vec<u8>),
    /// JSON that is made as fast as the client takes it.
    Pieces(Box<dyn Iterator<Item = String>>),
    /// A body of unknown length. It is dropped as soon as the client hangs up.
    Stream(Box<dyn Chunks>),
    /// The header lines of a 101 answer, and what then takes over the connection.
    Upgrade(String, TakeOver),
    /// Writes the whole answer itself.
    Raw(TakeOver),
}

pub type TakeOver = Box<dyn FnOnce(Wire) -> Boxed<'static, ()>>;

pub trait Chunks {
    fn next_chunk(&mut self) -> Boxed<'_, Result<Option<Vec<u8>>>>;

    fn content_type(&self) -> &'static str {
        TEXT
    }

    /// Ends the wait for a client to take a chunk. `logs | less` may stop reading for as long as it likes.
    fn give_up(&self) -> Boxed<'_, ()> {
        Box::pin(std::future::pending())
    }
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
        let request = match receive(&mut wire, service, patience).await {
            Ok(None) => break,
            Ok(Some(request)) => request,
            Err(refusal) => return refuse(wire, service, refusal).await,
        };
        let keep = request.is_http_1_1 && !request.header_has("connection", "close") && request.method != "HEAD";
        let sent = match service.answer(&request).await {
            Err(refusal) => return refuse(wire, service, refusal).await,
            Ok(Response::Whole(content_type, body)) => {
                send_whole(&wire.output, 200, content_type, "", &body, keep).await
            }
            Ok(Response::Json(code, headers, body)) => {
                send_whole(&wire.output, code, JSON, &headers, &body, keep).await
            }
            Ok(Response::Pieces(mut pieces)) => send_pieces(&wire.output, &mut *pieces, keep).await,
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
            Ok(Response::Raw(take_over)) => {
                drop(request);
                let output = wire.output.clone();
                take_over(wire).await;
                timeout(PATIENCE, output.close()).await;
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

async fn receive(wire: &mut Wire, service: &dyn Service, patience: Duration) -> Result<Option<Request>, Refusal> {
    let Some(mut request) = timeout(patience, receive_head(wire)).await.transpose()?.flatten() else { return Ok(None) };
    let limit = service.admit(&request)?;
    Ok(body::receive(wire, &request, limit).await?.map(|body| {
        request.body = body;
        request
    }))
}

async fn receive_head(wire: &mut Wire) -> Result<Option<Request>, Refusal> {
    loop {
        if let Some((request, length)) = Request::parse(&wire.input)? {
            wire.take(length);
            return Ok(Some(request));
        }
        if !wire.fill().await {
            return Ok(None);
        }
    }
}

async fn refuse(mut wire: Wire, service: &dyn Service, refusal: Refusal) {
    let code = refusal.code;
    let (content_type, body) = service.explain(refusal);
    if send_whole(&wire.output, code, content_type, "", &body, false).await.is_some() {
        // Closing with input unread would reset the connection, and the answer could be lost with it.
        let part = async {
            wire.output.close().await;
            wire.drain().await;
        };
        timeout(if code == 413 { PATIENCE } else { Duration::from_secs(1) }, part).await;
    }
}

fn head(code: u16, content_type: &str, framing: &str, keep: bool) -> Vec<u8> {
    let reason = match code {
        200 => "OK",
        201 => "Created",
        202 => "Accepted",
        301 => "Moved Permanently",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        406 => "Not Acceptable",
        409 => "Conflict",
        410 => "Gone",
        411 => "Length Required",
        413 => "Content Too Large",
        414 => "URI Too Long",
        415 => "Unsupported Media Type",
        422 => "Unprocessable Content",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        _ => "",
    };
    let close = if keep { "" } else { "Connection: close\r\n" };
    format!(
        "HTTP/1.1 {code} {reason}\r\nContent-Type: {content_type}\r\n\
         X-Content-Type-Options: nosniff\r\n{framing}{close}\r\n"
    )
    .into_bytes()
}

async fn send_whole(
    output: &Output,
    code: u16,
    content_type: &str,
    headers: &str,
    body: &[u8],
    keep: bool,
) -> Option<()> {
    let mut piece = head(code, content_type, &format!("{headers}Content-Length: {}\r\n", body.len()), keep);
    let mut pieces = body.chunks(PIECE_BYTES);
    piece.extend_from_slice(pieces.next().unwrap_or_default());
    while !piece.is_empty() {
        timeout(PATIENCE, output.send(piece)).await?.ok()?;
        piece = pieces.next().unwrap_or_default().to_vec();
    }
    Some(())
}

/// On a connection that is not kept, its end marks the end of the body.
async fn send_pieces(output: &Output, pieces: &mut dyn Iterator<Item = String>, keep: bool) -> Option<()> {
    let mut frame = head(200, JSON, if keep { CHUNKED } else { "" }, keep);
    loop {
        let mut text = String::new();
        while text.len() < PIECE_BYTES
            && let Some(piece) = pieces.next()
        {
            text.push_str(&piece);
        }
        let is_last = text.len() < PIECE_BYTES;
        frame.append(&mut chunk(text.into(), keep));
        frame.extend_from_slice(if is_last && keep { LAST_CHUNK } else { b"" });
        for part in std::mem::take(&mut frame).chunks(2 * PIECE_BYTES) {
            timeout(PATIENCE, output.send(part.to_vec())).await?.ok()?;
        }
        if is_last {
            return Some(());
        }
    }
}

async fn send_stream(output: &Output, chunks: &mut dyn Chunks, chunked: bool) -> Option<()> {
    let mut frame = head(200, chunks.content_type(), if chunked { CHUNKED } else { "" }, false);
    let mut is_last = false;
    loop {
        let given_up = async {
            chunks.give_up().await;
            None
        };
        or(async { output.send(frame).await.ok() }, given_up).await?;
        if is_last {
            return Some(());
        }
        // After an error the last chunk is left out, which tells the client that the text is incomplete.
        let next = chunks.next_chunk().await.inspect_err(|error| log::warn!("{error}")).ok()?;
        is_last = next.is_none();
        frame =
            next.map_or_else(|| if chunked { LAST_CHUNK.into() } else { Vec::new() }, |bytes| chunk(bytes, chunked));
    }
}

fn chunk(bytes: Vec<u8>, chunked: bool) -> Vec<u8> {
    if bytes.is_empty() || !chunked {
        return bytes;
    }
    [format!("{:x}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat()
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
    fn a_service_that_reads_no_body_takes_only_a_small_one() {
        for (header, code) in
            [("Transfer-Encoding: chunked", "411"), ("Content-Length: 99999999999999999999999", "413")]
        {
            task::block_on(async {
                let (mut client, server) = pair();
                let _server = task::spawn(serve(server, &Echo));
                client.output.send(format!("POST /one HTTP/1.1\r\n{header}\r\n\r\n").into()).await.unwrap();
                assert!(client.fill().await && client.input.starts_with(format!("HTTP/1.1 {code} ").as_bytes()));
            });
        }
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
