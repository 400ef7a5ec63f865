//! Exec and attach: joins a process's streams to a client's, and reports how it ended.

use std::fs::File;
use std::time::Duration;

use serde_json::Value;
use smol::Async;
use smol::future::{or, zip};
use smol::io::AsyncWriteExt;

use super::{Event, Link, Sender};
use crate::runtime::Session;
use crate::server::http::{Refusal, Request, Response};
use crate::server::wire::read_piece;
use crate::sys::Result;
use crate::sys::clock::timeout;
use crate::sys::task::Boxed;

/// The channels of a WebSocket.
pub const STDIN: u32 = 0;
pub const STDOUT: u32 = 1;
pub const STDERR: u32 = 2;
pub const STATUS: u32 = 3;
pub const RESIZE: u32 = 4;

pub const V5: &str = "v5.channel.k8s.io";
const V4: &str = "v4.channel.k8s.io";
const V2: &str = "v2.channel.k8s.io";
const OVER_SPDY: &[&str] = &[V4, "v3.channel.k8s.io", V2];
const OVER_WEBSOCKET: &[&str] = &[V5, V4, "v4.base64.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io"];

const OPEN_STREAMS: Duration = Duration::from_secs(30);
/// A background job can hold a terminal open. Once the command has ended, this much silence ends the session.
const TERMINAL_SILENCE: Duration = Duration::from_millis(250);
/// For a terminal's size, which a program may read only as it starts. Not every client sends one.
const FIRST_SIZE: Duration = Duration::from_millis(500);
const MAX_EARLY_EVENTS: usize = 8;
const MAX_RESIZE_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub struct Wanted {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub tty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Exec,
    /// The end of the client's input detaches it.
    Attach,
    /// The end of the client's input is the container's too, and its last output is awaited.
    AttachOnce,
}

/// Takes the terminal's columns and rows, which are zero if the client has not said.
pub type Start = Box<dyn FnOnce((u16, u16)) -> Boxed<'static, Result<Session>>>;

/// `start` is not run until the client's streams are open.
pub fn upgrade(request: &Request, wanted: Wanted, kind: Kind, start: Start) -> Result<Response, Refusal> {
    if !(wanted.stdin || wanted.stdout || wanted.stderr) {
        return Err(Refusal::new(400, "you must specify at least 1 of stdin, stdout, stderr"));
    }
    let wanted = Wanted { stderr: wanted.stderr && !wanted.tty, ..wanted };
    let run = move |link| -> Boxed<'static, ()> { Box::pin(async move { _ = serve(link, wanted, kind, start).await }) };
    Link::upgrade(request, OVER_SPDY, OVER_WEBSOCKET, Box::new(run))
}

/// The stream that serves each channel, if the client wants it.
type Streams = [Option<u32>; 5];

async fn serve(mut link: Link, wanted: Wanted, kind: Kind, start: Start) -> Option<()> {
    let mut early = Vec::new();
    let streams = timeout(OPEN_STREAMS, open_streams(&mut link, wanted, &mut early)).await??;
    let [_, stdout, stderr, status, resize] = streams;
    let size = match resize.filter(|_| kind == Kind::Exec) {
        Some(resize) => timeout(FIRST_SIZE, first_size(&mut link, resize, &mut early)).await.unwrap_or(Some((0, 0)))?,
        None => (0, 0),
    };
    let sender = link.sender.clone();
    let outcome = match start(size).await {
        Err(error) => Err(error),
        Ok(mut session) => {
            let (stdin, outputs) = (session.stdin.take(), [session.stdout.take(), session.stderr.take()]);
            let input = pass_input(&mut link, early, streams, stdin, &session, kind);
            let output = pass_output(&sender, [stdout, stderr], outputs, &session, kind, wanted.tty);
            let Some(outcome) = or(output, input).await else {
                drop(session);
                link.say_goodbye().await;
                return None;
            };
            outcome
        }
    };
    let report = report(&outcome, link.protocol.starts_with("v4") || link.protocol == V5);
    if !report.is_empty() {
        sender.data(status?, report.as_bytes()).await?;
    }
    for stream in streams.into_iter().flatten() {
        sender.end(stream).await?;
    }
    link.finish().await;
    Some(())
}

/// A client may write to one stream before it opens the next. That goes to `early`.
async fn open_streams(link: &mut Link, wanted: Wanted, early: &mut Vec<Event>) -> Option<Streams> {
    let expected = [wanted.stdin, wanted.stdout, wanted.stderr, true, wanted.tty && link.protocol != V2];
    let mut streams = [None; 5];
    if !link.is_spdy() {
        streams = [STDIN, STDOUT, STDERR, STATUS, RESIZE].map(|channel| expected[channel as usize].then_some(channel));
        // Clients take an empty message on the first channel that they read as the sign to begin.
        link.sender.data(streams[1].or(streams[2]).unwrap_or(STATUS), &[]).await?;
    }
    while streams.map(|stream| stream.is_some()) != expected {
        match link.next().await? {
            Event::Open(stream, headers) => {
                let name = super::header(&headers, "streamtype");
                let channel = ["stdin", "stdout", "stderr", "error", "resize"].iter().position(|known| *known == name);
                if let Some(channel) = channel.filter(|channel| expected[*channel]) {
                    streams[channel] = Some(stream);
                }
                link.answer(stream, channel.is_some()).await?;
            }
            _ if early.len() == MAX_EARLY_EVENTS => return None,
            event => early.push(event),
        }
    }
    Some(streams)
}

/// All that it reads is kept in `early`. `None` if the client has gone.
async fn first_size(link: &mut Link, resize: u32, early: &mut Vec<Event>) -> Option<(u16, u16)> {
    let mut pending = Vec::new();
    for index in 0..MAX_EARLY_EVENTS {
        if index == early.len() {
            early.push(link.next().await?);
        }
        if let Some(Event::Data(stream, bytes)) = early.get(index)
            && *stream == resize
            && let Some(size) = latest_size(&mut pending, bytes)
        {
            return Some(size);
        }
    }
    Some((0, 0))
}

/// Ends with `None` when the client goes, and with success when it detaches.
async fn pass_input(
    link: &mut Link,
    early: Vec<Event>,
    [input, .., resize]: Streams,
    mut stdin: Option<Async<File>>,
    session: &Session,
    kind: Kind,
) -> Option<Result<i32>> {
    let (mut early, mut sizes) = (early.into_iter(), Vec::new());
    loop {
        let event = match early.next() {
            Some(event) => event,
            None => link.next().await?,
        };
        match event {
            Event::Data(stream, bytes) if Some(stream) == input => {
                let write = async {
                    if let Some(pipe) = &mut stdin
                        && pipe.write_all(&bytes).await.is_err()
                    {
                        stdin = None;
                    }
                };
                link.sender.while_stalled(Box::pin(write)).await?;
            }
            Event::Data(stream, bytes) if Some(stream) == resize => {
                if let Some((columns, rows)) = latest_size(&mut sizes, &bytes) {
                    session.resize(columns, rows);
                }
            }
            Event::End(stream) | Event::Reset(stream) if Some(stream) == input => {
                if kind == Kind::Attach {
                    return Some(Ok(0));
                }
                stdin = None;
            }
            Event::Open(stream, _) => link.answer(stream, false).await?,
            _ => {}
        }
    }
}

/// Ends with the exit code once all output is sent, or with `None` if the client has gone.
async fn pass_output(
    sender: &Sender,
    [stdout_stream, stderr_stream]: [Option<u32>; 2],
    [stdout, stderr]: [Option<Async<File>>; 2],
    session: &Session,
    kind: Kind,
    tty: bool,
) -> Option<Result<i32>> {
    let (running, ended) = async_channel::bounded::<()>(1);
    let silence = || async {
        if !tty || kind != Kind::Exec {
            std::future::pending::<()>().await;
        }
        let _ = ended.recv().await;
        smol::Timer::after(TERMINAL_SILENCE).await;
        Vec::new()
    };
    let copy = async |source: Option<Async<File>>, stream: Option<u32>| {
        let Some(mut source) = source else { return Some(()) };
        loop {
            match (or(read_piece(&mut source), silence()).await, stream) {
                (bytes, _) if bytes.is_empty() => return Some(()),
                (bytes, Some(stream)) => sender.data(stream, &bytes).await?,
                (_, None) => smol::future::yield_now().await,
            }
        }
    };
    let exit = async move {
        // As on the kubelet, attaching succeeds whatever becomes of the container.
        let code = if kind == Kind::Exec { session.wait().await } else { Ok(0) };
        drop(running);
        code
    };
    // A failed send needs no haste here: reading the link fails too, and ends the session.
    let ((out, err), code) = zip(zip(copy(stdout, stdout_stream), copy(stderr, stderr_stream)), exit).await;
    out.and(err).map(|()| code)
}

/// Sizes are a series of JSON objects, cut anywhere. `pending` keeps the start of the next.
fn latest_size(pending: &mut Vec<u8>, bytes: &[u8]) -> Option<(u16, u16)> {
    let mut latest = None;
    for piece in bytes.split_inclusive(|byte| *byte == b'}') {
        pending.extend_from_slice(piece);
        pending.truncate(MAX_RESIZE_BYTES);
        if piece.ends_with(b"}") {
            let size: Value = serde_json::from_slice(&pending.to_ascii_lowercase()).unwrap_or_default();
            let side = |name: &str| u16::try_from(size[name].as_u64()?).ok();
            latest = side("width").zip(side("height")).or(latest);
            pending.clear();
        }
    }
    latest
}

/// A v1 Status, or for the oldest protocols a message only on failure.
fn report(outcome: &Result<i32>, as_status: bool) -> String {
    let message = match outcome {
        Ok(0) => String::new(),
        Ok(code) => format!("command terminated with non-zero exit code: {code}"),
        Err(error) => format!("error executing command in container: {error}"),
    };
    if !as_status {
        return message;
    }
    let failure = format!(r#"{{"metadata":{{}},"status":"Failure","message":{}"#, Value::from(message));
    match outcome {
        Ok(0) => r#"{"metadata":{},"status":"Success"}"#.to_owned(),
        Ok(code) => format!(
            r#"{failure},"reason":"NonZeroExitCode","details":{{"causes":[{{"reason":"ExitCode","message":"{code}"}}]}}}}"#
        ),
        Err(_) => format!(r#"{failure},"reason":"InternalError","code":500}}"#),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::wire::pair;
    use crate::sys::task::block_on;

    #[test]
    fn input_that_comes_before_the_first_size_is_kept() {
        block_on(async {
            let (near, far) = pair();
            let (client, mut link, mut early) = (Link::client(near, V5), Link::client(far, V5), Vec::new());
            for (channel, bytes) in [(STDIN, "ls"), (RESIZE, "{\"Width\":97,"), (RESIZE, "\"Height\":31}")] {
                client.sender.data(channel, bytes.as_bytes()).await.unwrap();
            }
            assert_eq!(first_size(&mut link, RESIZE, &mut early).await, Some((97, 31)));
            assert_eq!(early[0], Event::Data(STDIN, b"ls".into()));
        });
    }

    #[test]
    fn sizes_are_read_across_pieces_and_nonsense_is_skipped() {
        let mut pending = Vec::new();
        for (bytes, want) in [
            ("{\"Width\":1,\"Height\":2}\n{\"Width\":80,\"Height\":24}\n{\"wid", Some((80, 24))),
            ("th\":3,\"height\":4}", Some((3, 4))),
            ("{\"Width\":70000,\"Height\":1}[]}", None),
            (&"x".repeat(9999), None),
            ("}{\"Width\":5,\"Height\":6}", Some((5, 6))),
        ] {
            assert_eq!(latest_size(&mut pending, bytes.as_bytes()), want);
            assert!(pending.len() <= MAX_RESIZE_BYTES);
        }
    }
}
