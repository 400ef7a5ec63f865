//! Finds the node's ports on which a program listens. Rules leave those alone, or a Service on port 22 could lock the
//! owner out of a board.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};

use rustix::net::SocketType;

use super::nftables::{Action, Match, Rule};
use super::{HostPort, Protocol, dns};

/// A port of the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Door {
    pub protocol: Protocol,
    /// Unspecified for every address.
    pub ip: Ipv4Addr,
    pub port: u16,
}

impl Door {
    /// `None` for an IPv6 address.
    pub fn of(port: &HostPort) -> Option<Self> {
        let ip = port.host_ip.map_or(Some(Ipv4Addr::UNSPECIFIED), ipv4)?;
        Some(Self { protocol: port.protocol, ip, port: port.host_port })
    }

    /// What the two have in common.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let narrower = if self.ip.is_unspecified() { other } else { self };
        let covers = |wide: Self| wide == narrower || wide == Self { ip: Ipv4Addr::UNSPECIFIED, ..narrower };
        (covers(self) && covers(other)).then_some(narrower)
    }

    /// Leaves the chain.
    pub(super) fn spared(&self) -> Rule {
        let address = if self.ip.is_unspecified() { Match::ToNode } else { Match::Destination(self.ip, 32) };
        Rule(vec![address, Match::Protocol(self.protocol as u8), Match::Port(self.port)], Action::Return)
    }
}

impl fmt::Display for Door {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {}", format!("{:?}", self.protocol).to_ascii_uppercase(), self.port)?;
        if self.ip.is_unspecified() { Ok(()) } else { write!(out, " of {}", self.ip) }
    }
}

/// The parts of these doors at which a program listens, by TCP or UDP.
pub fn taken(doors: &[Door]) -> Vec<Door> {
    // Listing TCP's sockets walks a table that takes milliseconds, so a bind asks first. It never listens, and so does
    // not hinder a server that starts just then with `SO_REUSEADDR`.
    let may_be_taken = |door: &Door| {
        door.protocol != Protocol::Tcp || dns::bind(SocketType::STREAM, SocketAddrV4::new(door.ip, door.port)).is_err()
    };
    let mut found = Vec::new();
    for (protocol, name, listening) in [(Protocol::Tcp, "tcp", "0A"), (Protocol::Udp, "udp", "07")] {
        let doors = Vec::from_iter(doors.iter().filter(|door| door.protocol == protocol && may_be_taken(door)));
        for family in ["", "6"].into_iter().filter(|_| !doors.is_empty()) {
            let Ok(file) = File::open(format!("/proc/thread-self/net/{name}{family}")) else { continue };
            for line in BufReader::new(file).lines().map_while(Result::ok) {
                let Some(socket) = socket(&line, protocol, listening) else { continue };
                for part in doors.iter().filter_map(|door| door.overlap(socket)) {
                    found.extend((!found.contains(&part)).then_some(part));
                }
            }
        }
    }
    found
}

/// From `0: 0100007F:0016 00000000:0000 0A …`, where an address is in words of the machine's byte order.
fn socket(line: &str, protocol: Protocol, state: &str) -> Option<Door> {
    let mut fields = line.split_ascii_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    fields.nth(1).filter(|found| *found == state)?;
    let word = |at: usize| Some(u32::from_str_radix(address.get(at * 8..at * 8 + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match address.len() {
        8 => word(0)?.into(),
        _ => {
            ipv4(Ipv6Addr::from(*[word(0)?, word(1)?, word(2)?, word(3)?].as_flattened().first_chunk::<16>()?).into())?
        }
    };
    Some(Door { protocol, ip, port: u16::from_str_radix(port, 16).ok()? })
}

/// `::` is taken to include IPv4, as it does unless its program asks otherwise.
fn ipv4(ip: IpAddr) -> Option<Ipv4Addr> {
    match ip.to_canonical() {
        IpAddr::V4(ip) => Some(ip),
        other => other.is_unspecified().then_some(Ipv4Addr::UNSPECIFIED),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;
    use crate::net::http::testing::isolate_network;

    #[test]
    fn only_a_listener_takes_a_door_and_only_at_its_address() {
        isolate_network();
        let _tcp = ["0.0.0.0:22", "127.0.0.53:53"].map(|address| TcpListener::bind(address).unwrap());
        let (_udp, client) = (UdpSocket::bind("0.0.0.0:123").unwrap(), TcpStream::connect("127.0.0.1:22").unwrap());
        for (protocol, ip, port, want) in [
            (Protocol::Tcp, "0.0.0.0", 22, "TCP port 22"),
            (Protocol::Tcp, "192.0.2.1", 22, "TCP port 22 of 192.0.2.1"),
            (Protocol::Tcp, "0.0.0.0", 53, "TCP port 53 of 127.0.0.53"),
            (Protocol::Tcp, "192.0.2.1", 53, ""),
            (Protocol::Tcp, "0.0.0.0", 123, ""),
            (Protocol::Tcp, "0.0.0.0", client.local_addr().unwrap().port(), ""),
            (Protocol::Udp, "0.0.0.0", 22, ""),
            (Protocol::Udp, "0.0.0.0", 123, "UDP port 123"),
        ] {
            let found = taken(&[Door { protocol, ip: ip.parse().unwrap(), port }; 2]);
            assert_eq!(String::from_iter(found.iter().map(Door::to_string)), want, "{protocol:?} {ip}:{port}");
        }
    }

    #[test]
    fn an_ipv6_socket_counts_if_it_may_serve_ipv4() {
        for (address, want) in [("::", Some("0.0.0.0")), ("::ffff:10.0.0.1", Some("10.0.0.1")), ("::1", None)] {
            let octets = address.parse::<Ipv6Addr>().unwrap().octets();
            let words = octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
            let found = socket(&format!("0: {}:0016 0:0 0A", String::from_iter(words)), Protocol::Tcp, "0A");
            assert_eq!(found.map(|door| door.ip.to_string()).as_deref(), want);
        }
    }
}
