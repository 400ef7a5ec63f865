//! What ureq reads and writes: a TCP socket, perhaps a proxy's tunnel over it, and perhaps TLS over that.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use rustls::{ClientConnection, StreamOwned};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, ShutdownHandle, Transport};

use super::proxy::{Server, bare};
use super::{Options, buffers};
use crate::net::tls::{self, Identity, Trust};
use crate::sys::clock::Uptime;
use crate::sys::lock;

const MAX_TUNNEL_REPLY: usize = 16 << 10;
/// What fits in one packet.
const MAX_UNSENT: usize = 1400;
/// A peer that has vanished is noticed after this much silence and three probes. The kernel sends them.
/// An API server speaks on a watch about once a minute, so this costs one probe in between, and not two.
const KEEP_ALIVE_IDLE: Duration = Duration::from_secs(40);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Leaves names to the `Dialer`, since behind a proxy they may not resolve here.
#[derive(Debug)]
pub struct NoLookup;

impl Resolver for NoLookup {
    fn resolve(
        &self,
        _: &ureq::http::Uri,
        _: &ureq::config::Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

pub struct Dialer(pub Options);

impl Connector for Dialer {
    type Out = Connection;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Connection>, ureq::Error> {
        let (options, tls) = (&self.0, details.needs_tls());
        let written_host = details.uri.host().unwrap_or_default();
        let (host, port) = (bare(written_host), details.uri.port_u16().unwrap_or(if tls { 443 } else { 80 }));
        let proxy = options.proxy.choose(tls, host, port).map_err(|error| proxy_failure(error.to_string()))?;
        let limit = Limit::starting_now(details.timeout);
        let shown = options.identity.current();
        let (socket, mut stream, relay) = match proxy {
            None => {
                let socket = dial(host, port, limit, details)?;
                (socket.clone(), Box::new(Shared(socket)) as Box<dyn Stream>, None)
            }
            Some(server) => {
                let authority = format!("{written_host}:{port}");
                let (socket, stream) =
                    self.reach_proxy(&server, tls.then_some(&authority), limit, details).map_err(|error| {
                        proxy_failure(super::explain(error).during(format!("proxy {server:?}")).to_string())
                    })?;
                (socket, stream, (!tls).then_some(Relay { authority, server, begun: false }))
            }
        };
        if tls {
            stream = secure(stream, options.server_name.as_deref().unwrap_or(host), &options.trust, &options.identity)?;
        }
        let buffers = buffers::Buffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        let identity = options.identity.clone();
        Ok(Some(Connection { socket, stream, buffers, unsent: Vec::new(), tls, relay, identity, shown }))
    }
}

impl Dialer {
    fn reach_proxy(
        &self,
        server: &Server,
        tunnel_to: Option<&String>,
        limit: Limit,
        details: &ConnectionDetails,
    ) -> Result<(Arc<Socket>, Box<dyn Stream>), ureq::Error> {
        let socket = dial(&server.host, server.port, limit, details)?;
        let mut stream: Box<dyn Stream> = Box::new(Shared(socket.clone()));
        if server.tls {
            let trust = match &self.0.trust {
                Trust::Only(given) | Trust::PublicAnd(given) => Trust::PublicAnd(given.clone()),
                Trust::Public | Trust::Insecure => Trust::Public,
            };
            stream = secure(stream, &server.host, &trust, &Identity::default())?;
        }
        if let Some(target) = tunnel_to {
            let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", server.authorization);
            stream.write_all(request.as_bytes())?;
            stream.flush()?;
            read_tunnel_reply(&mut stream)?;
        }
        Ok((socket, stream))
    }
}

fn proxy_failure(why: String) -> ureq::Error {
    ureq::Error::ConnectProxyFailed(why)
}

/// Byte by byte, since whatever follows the reply belongs to the tunnel.
fn read_tunnel_reply(stream: &mut dyn Read) -> Result<(), ureq::Error> {
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") {
        if reply.len() == MAX_TUNNEL_REPLY {
            return Err(proxy_failure("its reply is longer than 16 KiB".into()));
        }
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        reply.extend(byte);
    }
    match String::from_utf8_lossy(&reply).split_whitespace().nth(1).and_then(|code| code.parse::<u16>().ok()) {
        Some(200..300) => Ok(()),
        Some(code) => Err(proxy_failure(format!("it refused the tunnel with status {code}"))),
        None => Err(proxy_failure("its reply is not HTTP".into())),
    }
}

fn secure(mut inner: Box<dyn Stream>, name: &str, trust: &Trust, identity: &Identity) -> io::Result<Box<dyn Stream>> {
    let name = ServerName::try_from(name.to_owned()).map_err(|_| io::Error::other("the TLS server name is invalid"))?;
    let session = tls::client_config(trust, identity).and_then(|config| ClientConnection::new(config, name));
    let mut session = session.map_err(io::Error::other)?;
    while session.is_handshaking() {
        session.complete_io(&mut inner)?;
    }
    Ok(Box::new(StreamOwned::new(session, inner)))
}

fn dial(host: &str, port: u16, limit: Limit, details: &ConnectionDetails) -> Result<Arc<Socket>, ureq::Error> {
    let lookup = (host, port).to_socket_addrs();
    let addresses = lookup.map_err(|error| io::Error::other(format!("cannot resolve {host}: {error}")))?;
    let mut addresses = addresses.as_slice().to_vec();
    // Try the other family second, so that a broken IPv6 route costs one wait and not all of them.
    let first_is_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    if let Some(other) = addresses.iter().position(|address| address.is_ipv4() != first_is_v4) {
        addresses.swap(1, other);
    }
    let mut failure = None;
    for (tried, address) in addresses.iter().enumerate() {
        let share = if tried + 1 == addresses.len() { 1 } else { 3 };
        let attempt = Socket::new(address, limit).map_err(ureq::Error::from).and_then(|socket| {
            (details.register_shutdown)(Arc::<Socket>::downgrade(&socket))?;
            socket.connect(address, share)?;
            Ok(socket)
        });
        match attempt {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or(ureq::Error::HostNotFound))
}

/// When the current operation must end, and what to call it if it does not.
#[derive(Clone, Copy)]
struct Limit {
    at: Option<Uptime>,
    reason: ureq::Timeout,
}

impl Limit {
    fn starting_now(timeout: NextTimeout) -> Self {
        Self { at: (!timeout.after.is_not_happening()).then(|| Uptime::now() + *timeout.after), reason: timeout.reason }
    }
}

struct Socket {
    tcp: TcpStream,
    limit: Mutex<Limit>,
    aborted: AtomicBool,
}

impl Socket {
    fn new(address: &SocketAddr, limit: Limit) -> io::Result<Arc<Self>> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let fd = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_tcp_nodelay(&fd, true)?;
        sockopt::set_socket_keepalive(&fd, true)?;
        sockopt::set_tcp_keepidle(&fd, KEEP_ALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&fd, KEEP_ALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&fd, 3)?;
        Ok(Arc::new(Self { tcp: fd.into(), limit: Mutex::new(limit), aborted: AtomicBool::new(false) }))
    }

    /// Waits for at most one `share`th of the time left.
    fn connect(&self, address: &SocketAddr, share: u32) -> io::Result<()> {
        let connected = self.within_limit(&mut |left| {
            self.tcp.set_write_timeout(left.map(|left| (left / share).max(Duration::from_millis(1))))?;
            match rustix::net::connect(&self.tcp, address) {
                Ok(()) | Err(Errno::ISCONN) => Ok(0),
                Err(Errno::INPROGRESS | Errno::ALREADY) => Err(ErrorKind::WouldBlock.into()),
                Err(errno) => Err(errno.into()),
            }
        });
        connected.map(drop)
    }

    fn set_limit(&self, timeout: NextTimeout) {
        *lock(&self.limit) = Limit::starting_now(timeout);
    }

    /// Runs a blocking call, telling it the time left.
    fn within_limit(&self, call: &mut dyn FnMut(Option<Duration>) -> io::Result<usize>) -> io::Result<usize> {
        let limit = *lock(&self.limit);
        let timed_out = || Err(ureq::Error::Timeout(limit.reason).into_io());
        loop {
            let left = limit.at.map(|at| at.since(Uptime::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return timed_out();
            }
            let result = if self.aborted.load(Ordering::SeqCst) { Ok(0) } else { call(left) };
            // Otherwise an abort would read as the clean end of a body, which is how ureq takes `ConnectionAborted` too.
            if self.aborted.load(Ordering::SeqCst) {
                return Err(io::Error::other("the request was cancelled"));
            }
            match result {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return timed_out(),
                result => return result,
            }
        }
    }
}

impl ShutdownHandle for Socket {
    fn shutdown(&self) {
        self.aborted.store(true, Ordering::SeqCst);
        // It fails only if nothing is connected, and then nothing waits.
        let _ = self.tcp.shutdown(Shutdown::Both);
    }
}

trait Stream: Read + Write + Send + Sync {}

impl<T: Read + Write + Send + Sync> Stream for T {}

struct Shared(Arc<Socket>);

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut tcp = &self.0.tcp;
        self.0.within_limit(&mut |left| tcp.set_read_timeout(left).and_then(|()| tcp.read(buffer)))
    }
}

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut tcp = &self.0.tcp;
        self.0.within_limit(&mut |left| tcp.set_write_timeout(left).and_then(|()| tcp.write(bytes)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Proxies tunnel only to TLS ports as a rule, so plain HTTP is relayed: the request line gets the whole URL.
/// Such a connection carries one request.
struct Relay {
    authority: String,
    server: Server,
    begun: bool,
}

impl Relay {
    fn address(&self, head: &[u8]) -> Option<Vec<u8>> {
        let (line, headers) = head.split_at_checked(head.iter().position(|byte| *byte == b'\n')? + 1)?;
        let (method, path) = line.split_at_checked(line.iter().position(|byte| *byte == b' ')? + 1)?;
        Some(
            [method, b"http://", self.authority.as_bytes(), path, self.server.authorization.as_bytes(), headers]
                .concat(),
        )
    }
}

pub struct Connection {
    socket: Arc<Socket>,
    stream: Box<dyn Stream>,
    buffers: buffers::Buffers,
    /// ureq gives a request's head and body apart. Small ones wait here, to share a packet and its acknowledgement.
    unsent: Vec<u8>,
    tls: bool,
    relay: Option<Relay>,
    identity: Identity,
    /// What `identity` held when this connection was made.
    shown: Option<Arc<CertifiedKey>>,
}

fn send(stream: &mut dyn Stream, bytes: &[u8]) -> io::Result<()> {
    if bytes.is_empty() { Ok(()) } else { stream.write_all(bytes).and_then(|()| stream.flush()) }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.socket.set_limit(timeout.for_write());
        let output = self.buffers.output().get(..amount).unwrap_or_default();
        let addressed = self.relay.as_mut().filter(|relay| !relay.begun).and_then(|relay| {
            relay.begun = true;
            relay.address(output)
        });
        let output = addressed.as_deref().unwrap_or(output);
        if self.unsent.len() + output.len() <= MAX_UNSENT {
            self.unsent.extend_from_slice(output);
        } else {
            send(&mut *self.stream, self.unsent.drain(..).as_slice())?;
            send(&mut *self.stream, output)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.socket.set_limit(timeout.for_read());
        send(&mut *self.stream, self.unsent.drain(..).as_slice())?;
        let amount = self.stream.read(self.buffers.input_append_buf()).map_err(|error| match error.kind() {
            // ureq takes these for the clean end of a body that has no stated length.
            ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted => io::Error::new(ErrorKind::BrokenPipe, error),
            _ => error,
        })?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// Whether another request may use it.
    fn is_open(&mut self) -> bool {
        let same_identity = self.identity.current().as_ref().map(Arc::as_ptr) == self.shown.as_ref().map(Arc::as_ptr);
        let pending = rustix::net::recv(&self.socket.tcp, &mut [0u8; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        same_identity && self.relay.is_none() && matches!(pending, Err(Errno::AGAIN))
    }

    fn is_tls(&self) -> bool {
        self.tls
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Dialer")
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Connection")
    }
}
