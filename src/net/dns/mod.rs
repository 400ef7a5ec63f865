//! A small DNS server for a node's pods: it knows the cluster's names, and passes the rest on.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod tests;
mod upstream;
mod wire;
mod zone;

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use smol::future::yield_now;
use smol::{Async, Timer};
use upstream::{Upstream, receive_framed, send_framed};
use wire::{Code, Query};
pub use wire::{Data, Record};
use zone::Answer;
pub use zone::{Zone, reverse_name};

use super::Cidr;
use crate::sys::clock::timeout;
use crate::sys::task::{Task, spawn};
use crate::sys::{Context, Result};

pub const PORT: u16 = 53;
/// TCP connections and forwarded datagrams, at once. One pod cannot take them all.
const MAX_SEATS: usize = 128;
const MAX_SEATS_EACH: usize = 48;
/// For a TCP client to send a query, and to take its answer.
const TCP_PATIENCE: Duration = Duration::from_secs(10);
/// After an error, such as a lack of descriptors, that would otherwise repeat at once.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    /// The only clients that are answered.
    pods: Cidr,
    zone: RefCell<Zone>,
    upstream: Upstream,
    seats: RefCell<Vec<IpAddr>>,
}

/// Dropping it closes the sockets.
pub struct Listener {
    pub address: SocketAddrV4,
    _tasks: [Task; 2],
}

struct Seat(Rc<Server>, IpAddr);

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.0.seats.borrow_mut();
        seats.iter().position(|client| *client == self.1).map(|at| seats.swap_remove(at));
    }
}

impl Server {
    /// `upstream` lists the servers that know all other names.
    pub fn new(pods: Cidr, upstream: Box<dyn Fn() -> Vec<SocketAddr>>) -> Rc<Self> {
        Rc::new(Self { pods, zone: RefCell::default(), upstream: Upstream::new(upstream), seats: RefCell::default() })
    }

    pub fn set_zone(&self, zone: Zone) {
        self.zone.replace(zone);
    }

    /// On UDP and TCP, even before the machine has the address. Port zero picks one that is free for both.
    pub fn listen(self: &Rc<Self>, ip: Ipv4Addr, port: u16) -> Result<Listener> {
        let open = || -> std::io::Result<_> {
            let tcp = bind(SocketType::STREAM, SocketAddrV4::new(ip, port))?;
            rustix::net::listen(&tcp, 64)?;
            let tcp = TcpListener::from(tcp);
            let address = SocketAddrV4::new(ip, tcp.local_addr()?.port());
            Ok((address, Async::new(UdpSocket::from(bind(SocketType::DGRAM, address)?))?, Async::new(tcp)?))
        };
        let opened = (0..8).fold(open(), |opened, _| opened.or_else(|_| open()));
        let (address, udp, tcp) = opened.context(|| format!("cannot serve DNS on {ip}"))?;
        Ok(Listener {
            address,
            _tasks: [spawn(self.clone().serve_udp(udp.into())), spawn(self.clone().serve_tcp(tcp))],
        })
    }

    fn is_pod(&self, client: IpAddr) -> bool {
        Cidr::around(client, self.pods.prefix()) == Some(self.pods)
    }

    fn seat(self: &Rc<Self>, client: IpAddr) -> Option<Seat> {
        let mut seats = self.seats.borrow_mut();
        (seats.len() < MAX_SEATS && seats.iter().filter(|other| **other == client).count() < MAX_SEATS_EACH).then(
            || {
                seats.push(client);
                Seat(self.clone(), client)
            },
        )
    }

    async fn serve_udp(self: Rc<Self>, socket: Rc<Async<UdpSocket>>) {
        let mut buffer = vec![0; wire::MAX_UDP_BYTES.into()];
        loop {
            // A flood must leave the agent's other tasks their turns.
            yield_now().await;
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
                Timer::after(PAUSE).await;
                continue;
            };
            let message = buffer.get(..length).filter(|_| self.is_pod(client.ip())).unwrap_or_default();
            let Some(query) = wire::parse(message) else { continue };
            // A datagram that finds no room is lost, like any other.
            if let Some(response) = self.answer_here(&query, query.udp_limit()) {
                let _ = socket.get_ref().send_to(&response, client);
            } else if let Some(seat) = self.seat(client.ip()) {
                let (message, socket) = (message.to_vec(), socket.clone());
                let forward = async move {
                    let response = seat.0.answer(&message, false).await;
                    let _ = response.map(|response| socket.get_ref().send_to(&response, client));
                    drop(seat);
                };
                spawn(forward).detach();
            } else {
                let _ = socket.get_ref().send_to(&query.respond(Code::Failure, &[], None, query.udp_limit()), client);
            }
        }
    }

    async fn serve_tcp(self: Rc<Self>, listener: Async<TcpListener>) {
        loop {
            yield_now().await;
            let Ok((stream, client)) = listener.accept().await else {
                Timer::after(PAUSE).await;
                continue;
            };
            if let Some(seat) = self.seat(client.ip()).filter(|_| self.is_pod(client.ip())) {
                let converse = async move {
                    while let Some(Some(())) = timeout(TCP_PATIENCE, seat.0.exchange(&stream)).await {
                        yield_now().await;
                    }
                    drop(seat);
                };
                spawn(converse).detach();
            }
        }
    }

    async fn exchange(&self, stream: &Async<TcpStream>) -> Option<()> {
        let message = receive_framed(stream, wire::MAX_UDP_BYTES).await.ok()?;
        send_framed(stream, &self.answer(&message, true).await?).await.ok()
    }

    /// `None` if another server must be asked.
    fn answer_here(&self, query: &Query, limit: u16) -> Option<Vec<u8>> {
        if let Some(fault) = query.fault {
            return Some(query.respond(fault, &[], None, limit));
        }
        match self.zone.borrow().answer(&query.name, query.kind) {
            Answer::Elsewhere => None,
            _ if query.class != wire::INTERNET => Some(query.respond(Code::Refused, &[], None, limit)),
            Answer::Here(code, records, zone) => Some(query.respond(code, &records, Some(zone), limit)),
            Answer::Leads(..) if matches!(query.kind, wire::A | wire::AAAA) => None,
            Answer::Leads(aliases, _) => Some(query.respond(Code::Success, &aliases, None, limit)),
        }
    }

    async fn answer(&self, message: &[u8], tcp: bool) -> Option<Vec<u8>> {
        let query = wire::parse(message)?;
        let limit = if tcp { u16::MAX } else { query.udp_limit() };
        if let Some(response) = self.answer_here(&query, limit) {
            return Some(response);
        }
        let alias = match self.zone.borrow().answer(&query.name, query.kind) {
            Answer::Leads(aliases, target) => Some((aliases, target)),
            _ => None,
        };
        // A C library follows no alias itself, so the target's addresses go with it.
        let asked = match &alias {
            Some((_, target)) => wire::question(target, query.kind),
            None => Some(query.for_upstream(message)),
        };
        let response = match asked {
            Some(asked) => self.upstream.ask(asked, tcp).await,
            None => None,
        };
        Some(match (response, alias) {
            (None, _) => query.respond(Code::Failure, &[], None, limit),
            (Some(response), None) if response.len() <= limit.into() => response,
            (Some(response), Some((mut records, target))) if !wire::is_truncated(&response) => {
                let addresses = wire::answers_of(&response, query.kind).into_iter();
                records.extend(addresses.map(|data| Record { name: target.clone(), data }));
                query.respond(wire::code(&response), &records, None, limit)
            }
            _ => query.too_long(),
        })
    }
}

pub(super) fn bind(kind: SocketType, address: SocketAddrV4) -> Result<OwnedFd, Errno> {
    let socket = rustix::net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ip_freebind(&socket, true)?;
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    rustix::net::bind(&socket, &address).map(|()| socket)
}
