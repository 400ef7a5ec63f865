//! Port-forward: joins pairs of streams, data and error, to TCP connections on a pod's loopback.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use async_channel::Receiver;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use smol::Async;
use smol::future::or;
use smol::io::AsyncWriteExt;

use super::{Event, Link, Sender, header};
use crate::server::http::{Refusal, Request, Response};
use crate::server::wire::read_piece;
use crate::sys::clock::Uptime;
use crate::sys::pool::Pool;
use crate::sys::task::{self, Boxed, Task};
use crate::sys::{Context, Error, Result};

const OVER_SPDY: &[&str] = &["portforward.k8s.io"];
/// kubectl's first choice, in which each stream names its port.
const TUNNEL: &str = "SPDY/3.1+portforward.k8s.io";
const OVER_WEBSOCKET: &[&str] = &[TUNNEL, "v4.channel.k8s.io", "v4.base64.channel.k8s.io"];

/// A WebSocket has no channel numbers for more.
const MAX_PORTS: usize = 127;
/// At a time, for one SPDY client.
const MAX_CONNECTIONS: usize = 256;
const OPEN_STREAMS: Duration = Duration::from_secs(30);
/// kubectl cannot tell a client that has gone from one that has only finished writing. Once the input has
/// ended, a pod that stays silent this long loses the connection.
const LAST_WORD: Duration = Duration::from_secs(10);
const CONNECT: Duration = Duration::from_secs(5);

/// Its threads are left in pods' network namespaces, so every job starts by entering one.
static DIALERS: Pool = Pool::new("forward", 4);

/// Finds the pod's network namespace as it is now; `None` is the machine's.
pub type Network = Rc<dyn Fn() -> Result<Option<PathBuf>>>;

/// `parameter` lists the ports for a plain WebSocket.
pub fn upgrade(request: &Request, parameter: &str, network: Network) -> Result<Response, Refusal> {
    let mut ports = Vec::new();
    if request.header_has("upgrade", "websocket") && !request.header_has("sec-websocket-protocol", TUNNEL) {
        for text in request.parameters(parameter).iter().flat_map(|list| list.split(',')) {
            ports.push(parse_port(text).map_err(|error| Refusal::new(400, error.to_string()))?);
        }
        if ports.is_empty() || ports.len() > MAX_PORTS {
            return Err(Refusal::new(400, format!("the parameter {parameter:?} must list 1 to {MAX_PORTS} ports")));
        }
    }
    let run = move |link| -> Boxed<'static, ()> {
        Box::pin(async move {
            let mut forwarder = Forwarder { link, network, halves: Vec::new(), connections: Vec::new() };
            forwarder.serve(&ports).await;
            forwarder.connections.clear();
            forwarder.link.say_goodbye().await;
        })
    };
    Link::upgrade(request, OVER_SPDY, OVER_WEBSOCKET, Box::new(run))
}

fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| Error::new(format!("the port {text:?} is not a number from 1 to 65535")))
}

struct Forwarder {
    link: Link,
    network: Network,
    halves: Vec<Half>,
    connections: Vec<Connection>,
}

/// A SPDY stream that waits for its partner.
struct Half {
    request: String,
    stream: u32,
    is_data: bool,
    opened: Uptime,
}

struct Connection {
    data: u32,
    /// Holds one piece. Closing it ends the pod's input.
    to_pod: async_channel::Sender<Vec<u8>>,
    /// Dropped when the client resets the stream.
    reading: Option<async_channel::Sender<()>>,
    task: Task,
}

impl Forwarder {
    async fn serve(&mut self, ports: &[u16]) -> Option<()> {
        // Over a WebSocket each port has one connection, and the link ends with the last of them.
        let (open, all_closed) = async_channel::bounded::<()>(1);
        for (data, port) in (0..).step_by(2).zip(ports) {
            for channel in [data, data + 1] {
                self.link.sender.data(channel, &port.to_le_bytes()).await?;
            }
            self.connect(data, data + 1, Ok(*port), Some(open.clone()));
        }
        let _kept_open = self.link.is_spdy().then_some(open);
        loop {
            let ended = async { all_closed.recv().await.ok().and(None) };
            match or(ended, self.link.next()).await? {
                Event::Open(stream, headers) => self.pair(stream, &headers).await?,
                Event::Data(stream, bytes) => {
                    if let Some(connection) = self.connections.iter().find(|connection| connection.data == stream) {
                        let deliver = async { _ = connection.to_pod.send(bytes).await };
                        self.link.sender.while_stalled(Box::pin(deliver)).await?;
                    }
                }
                Event::End(stream) => self.end(stream, false),
                Event::Reset(stream) => self.end(stream, true),
            }
        }
    }

    fn end(&mut self, stream: u32, reset: bool) {
        if let Some(connection) = self.connections.iter_mut().find(|connection| connection.data == stream) {
            connection.to_pod.close();
            if reset {
                connection.reading = None;
            }
        }
    }

    async fn pair(&mut self, stream: u32, headers: &[(String, String)]) -> Option<()> {
        let now = Uptime::now();
        self.halves.retain(|half| now.since(half.opened) < OPEN_STREAMS);
        self.connections.retain(|connection| !connection.task.is_finished());
        let (kind, request) = (header(headers, "streamtype"), header(headers, "requestid"));
        let is_data = kind == "data";
        let partner = self.halves.iter().position(|half| half.request == request && half.is_data != is_data);
        let has_room = partner.is_some() || self.halves.len() + self.connections.len() < MAX_CONNECTIONS;
        let accept = has_room && (is_data || kind == "error") && request.len() <= 64;
        self.link.answer(stream, accept).await?;
        match partner.filter(|_| accept).map(|index| self.halves.remove(index).stream) {
            Some(other) => {
                let (data, error) = if is_data { (stream, other) } else { (other, stream) };
                self.connect(data, error, parse_port(header(headers, "port")), None);
            }
            None if accept => self.halves.push(Half { request: request.to_owned(), stream, is_data, opened: now }),
            None => {}
        }
        Some(())
    }

    fn connect(&mut self, data: u32, error: u32, port: Result<u16>, open: Option<async_channel::Sender<()>>) {
        let (to_pod, from_client) = async_channel::bounded(1);
        let (reading, reset) = async_channel::bounded(1);
        let (sender, network) = (self.link.sender.clone(), (self.network)());
        let task = task::spawn(async move {
            match dial(network, port).await {
                Ok(socket) => _ = relay(&socket, &sender, data, from_client, reset).await,
                Err(cause) => {
                    drop(from_client);
                    sender.data(error, cause.to_string().as_bytes()).await;
                }
            }
            sender.end(data).await;
            sender.end(error).await;
            drop(open);
        });
        self.connections.push(Connection { data, to_pod, reading: Some(reading), task });
    }
}

async fn dial(network: Result<Option<PathBuf>>, port: Result<u16>) -> Result<Async<TcpStream>> {
    let port = port?;
    let dialled = async {
        // `/proc/self` is the main thread, which never leaves the node's namespace.
        let netns = network?.unwrap_or_else(|| "/proc/self/ns/net".into());
        let socket = DIALERS.run(move || connect_inside(&netns, port)).await?;
        Result::<_>::Ok(Async::new(socket)?)
    };
    dialled.await.context(|| format!("error forwarding port {port}"))
}

fn connect_inside(netns: &Path, port: u16) -> Result<TcpStream> {
    let namespace = File::open(netns).cannot("open", netns)?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).cannot("enter", netns)?;
    let connect = |address: IpAddr| TcpStream::connect_timeout(&(address, port).into(), CONNECT);
    let socket = connect(Ipv4Addr::LOCALHOST.into())
        .or_else(|first| connect(Ipv6Addr::LOCALHOST.into()).map_err(|_| first))
        .context(|| format!("cannot connect to localhost:{port} in the pod"))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Copies both ways until the pod closes, or the client resets the stream and its input is delivered.
/// A broken connection is no error: kubectl would drop all its others.
async fn relay(
    socket: &Async<TcpStream>,
    sender: &Sender,
    data: u32,
    from_client: Receiver<Vec<u8>>,
    reset: Receiver<()>,
) -> Option<()> {
    let (input_open, input_ended) = async_channel::bounded::<()>(1);
    let inward = async {
        let mut pod = socket;
        while let Ok(bytes) = from_client.recv().await
            && pod.write_all(&bytes).await.is_ok()
        {}
        drop((from_client, input_open));
        let _ = socket.get_ref().shutdown(Shutdown::Write);
        reset.recv().await.ok()
    };
    let outward = async {
        loop {
            let silence = async {
                let _ = input_ended.recv().await;
                smol::Timer::after(LAST_WORD).await;
                Vec::new()
            };
            let bytes = or(read_piece(&mut &*socket), silence).await;
            if bytes.is_empty() {
                return Some(());
            }
            sender.data(data, &bytes).await?;
        }
    };
    or(inward, outward).await
}
