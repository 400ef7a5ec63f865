//! Asks the machine's resolvers.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use smol::Async;
use smol::io::{AsyncReadExt, AsyncWriteExt};

use super::wire::{self, Code};
use crate::sys::clock::timeout;
use crate::sys::random_u64;

/// For all the servers together: less than the 5 s after which a client gives up.
const PATIENCE: Duration = Duration::from_secs(4);
const MAX_SERVERS: u32 = 3;

pub struct Upstream {
    /// Called for each query, since the machine's resolvers come and go with its network.
    servers: Box<dyn Fn() -> Vec<SocketAddr>>,
    /// Asked first, so that a dead server delays one query and not all.
    last_good: Cell<Option<SocketAddr>>,
}

impl Upstream {
    pub fn new(servers: Box<dyn Fn() -> Vec<SocketAddr>>) -> Self {
        Self { servers, last_good: Cell::new(None) }
    }

    /// The first answer that is no error, or else the last error. `None` if no server gave either.
    pub async fn ask(&self, mut query: Vec<u8>, tcp: bool) -> Option<Vec<u8>> {
        let mut servers = (self.servers)();
        servers.truncate(MAX_SERVERS as usize);
        let first = servers.iter().position(|server| Some(*server) == self.last_good.get());
        servers.rotate_left(first.unwrap_or(0));
        let share = PATIENCE / u32::try_from(servers.len().max(1)).unwrap_or(MAX_SERVERS);
        let (id, mut last) = (wire::word(&query, 0)?, None);
        for server in servers {
            // With a new source port as well, this keeps others from guessing an answer.
            wire::set_word(&mut query, 0, u16::try_from(random_u64() >> 48).unwrap_or(0));
            let Some(Ok(mut response)) = timeout(share, exchange(server, &query, tcp)).await else { continue };
            wire::set_word(&mut response, 0, id);
            if wire::code(last.insert(response)) != Code::Failure {
                self.last_good.set(Some(server));
                break;
            }
        }
        last
    }
}

/// Fails at once if there is no route, or nothing listens.
async fn exchange(server: SocketAddr, query: &[u8], tcp: bool) -> io::Result<Vec<u8>> {
    if tcp {
        let stream = Async::<TcpStream>::connect(server).await?;
        send_framed(&stream, query).await?;
        let response = receive_framed(&stream, u16::MAX).await?;
        return if wire::answers(&response, query) { Ok(response) } else { Err(io::ErrorKind::InvalidData.into()) };
    }
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = Async::<UdpSocket>::bind((any, 0))?;
    socket.get_ref().connect(server)?;
    socket.send(query).await?;
    let mut response = vec![0; usize::from(wire::MAX_UDP_BYTES) + 1];
    loop {
        let length = socket.recv(&mut response).await?;
        if length == response.len() && wire::answers(&response, query) {
            // More than was asked for. The client will try again over TCP.
            return wire::parse(query).map(|query| query.too_long()).ok_or(io::ErrorKind::InvalidData.into());
        } else if response.get(..length).is_some_and(|response| wire::answers(response, query)) {
            response.truncate(length);
            return Ok(response);
        }
    }
}

pub async fn send_framed(mut stream: &Async<TcpStream>, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

pub async fn receive_framed(mut stream: &Async<TcpStream>, limit: u16) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length).await?;
    let length = Some(u16::from_be_bytes(length)).filter(|length| *length <= limit);
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)?.into()];
    stream.read_exact(&mut message).await.map(|()| message)
}
