//! `coracle exec`

use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal, Read, stderr, stdin, stdout};
use std::process::ExitCode;

use serde_json::Value;
use smol::future::or;

use super::client::{Agent, hung_up, note, pass_on};
use super::flags::Flags;
use super::print;
use crate::server::http::escape;
use crate::server::streams::command::{RESIZE, STATUS, STDERR, STDIN, STDOUT, V5};
use crate::server::streams::{Event, Link, Sender};
use crate::server::wire::PIECE_BYTES;
use crate::sys::pool::spawn_thread;
use crate::sys::terminal::{Change, RawTerminal};
use crate::sys::{Error, Result, task};

const HELP: &str = "\
Runs a command in a container, and exits with its code.

Usage: coracle exec POD [FLAGS] -- COMMAND [ARGUMENT...]

A static pod may be named as in its manifest, without the node's name.

Flags:
  -c, --container NAME   The container (default: the pod's first)
  -n, --namespace NAME   The pod's namespace, if several have a pod of this name
  -i, --stdin            Pass standard input to the command
  -t, --tty              With -i, give the command a terminal
      --state-dir DIR    The node's state folder (default: $CORACLE_STATE_DIR, or /var/lib/coracle)

Example: coracle exec web -it -- sh
";

/// As if SIGPIPE had ended this process.
const READER_GONE: u8 = 128 + 13;

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut agent, mut pod, mut container) = (Agent::default(), None, None);
    let (mut input, mut tty, mut command) = (false, false, Vec::<OsString>::new());
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "-h" | "--help" => return print(HELP),
            "-c" | "--container" => container = Some(flags.text()?),
            "-i" | "--stdin" => input = flags.switch()?,
            "-t" | "--tty" => tty = flags.switch()?,
            "" if pod.is_none() => pod = Some(arg.text().to_owned()),
            "" => command = [arg.into_path().into()].into_iter().chain(flags.rest()?).collect(),
            other => agent.flag(other, &mut flags)?,
        }
    }
    let pod = pod.filter(|_| !command.is_empty()).ok_or_else(|| flags.misuse("name a pod and a command"))?;
    if tty && !(input && stdin().is_terminal()) {
        note("Running without a terminal: -t needs -i, and a terminal on standard input.");
        tty = false;
    }
    let path = agent.find_container(&pod, container.as_deref())?;
    let mut line = format!("GET /exec/{path}?input={}&output=1&error=1&tty={}", u8::from(input), u8::from(tty));
    for word in command {
        line += &format!("&command={}", escape(word.as_encoded_bytes()));
    }
    // The key guards against caching proxies, and a Unix socket has none.
    let headers = format!(
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Protocol: {V5}\r\n"
    );
    task::block_on(async {
        let mut link = Link::client(agent.request(&line, &headers).await?.wire, V5);
        let terminal = tty.then(RawTerminal::enter).transpose()?;
        let sender = link.sender.clone();
        let sending = or(follow_terminal(terminal.as_ref(), &sender), send_input(input, &sender));
        or(receive(&mut link), sending).await.map(ExitCode::from)
    })
}

async fn receive(link: &mut Link) -> Result<u8> {
    let mut status = Vec::new();
    while let Some(event) = link.next().await {
        let is_read = match event {
            Event::Data(STDOUT, bytes) => pass_on(&mut stdout(), &bytes)?,
            Event::Data(STDERR, bytes) => pass_on(&mut stderr(), &bytes)?,
            Event::Data(STATUS, bytes) => {
                status.extend(bytes);
                true
            }
            _ => true,
        };
        if !is_read {
            return Ok(READER_GONE);
        }
    }
    let status: Value = serde_json::from_slice(&status).map_err(|_| hung_up())?;
    match status["details"]["causes"][0]["message"].as_str() {
        _ if status["status"] == "Success" => Ok(0),
        Some(code) => Ok(code.parse().unwrap_or(u8::MAX)),
        None => Err(Error::new(status["message"].as_str().unwrap_or_default())),
    }
}

/// Ends only on an error. If the agent goes, `receive` says so.
async fn send_input(wanted: bool, sender: &Sender) -> Result<u8> {
    if wanted {
        // A thread, because standard input may be a file, and making it non-blocking would affect our parent.
        let (pieces, input) = async_channel::bounded(1);
        let read = move || {
            let mut piece = vec![0; PIECE_BYTES];
            loop {
                match stdin().read(&mut piece).map(|length| piece[..length].to_vec()) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Ok(bytes) if bytes.is_empty() => return,
                    read => {
                        if pieces.send_blocking(read).is_err() {
                            return;
                        }
                    }
                }
            }
        };
        spawn_thread("stdin", Box::new(read))?;
        while let Ok(read) = input.recv().await {
            sender.data(STDIN, &read.map_err(|error| Error::from(error).during("cannot read the input"))?).await;
        }
        sender.end(STDIN).await;
    }
    std::future::pending().await
}

/// Sends the terminal's size now and whenever it changes. Ends when a signal tells this process to.
async fn follow_terminal(terminal: Option<&RawTerminal>, sender: &Sender) -> Result<u8> {
    let Some(terminal) = terminal else { return std::future::pending().await };
    loop {
        let send_size = async {
            if let Some((columns, rows)) = terminal.size() {
                sender.data(RESIZE, format!(r#"{{"Width":{columns},"Height":{rows}}}"#).as_bytes()).await;
            }
            std::future::pending().await
        };
        if let Change::Interrupted(signal) = or(terminal.next_change(), send_size).await? {
            return Ok(signal.saturating_add(128));
        }
    }
}
