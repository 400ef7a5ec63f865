//! Who has which address and host ports, in RAM and in one file per pod on the node's tmpfs.
//!
//! A pod's file is `ADDRESS PREFIX`, then a line `PROTOCOL HOST-IP HOST-PORT POD-PORT` for each host port.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use super::{HostPort, Protocol};
use crate::net::Cidr;
use crate::sys::{Context, Error, Result, files};

const MAX_RECORD_BYTES: u64 = 8 << 20;
/// Holds the address given last. No pod key starts with a dot.
const LAST: &str = ".last";

/// An IPv4 range with room for a gateway and a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subnet {
    pub network: Ipv4Addr,
    pub prefix: u8,
}

impl Subnet {
    pub fn new(cidr: Cidr) -> Result<Self> {
        match (cidr.network(), cidr.prefix()) {
            (IpAddr::V4(network), prefix @ 8..=30) if matches!(network.octets()[0], 1..=126 | 128..=223) => {
                Ok(Self { network, prefix })
            }
            _ => Err(Error::new(format!("the built-in bridge cannot use the pod subnet {cidr}"))
                .remedy("Give this node an IPv4 unicast range between /8 and /30.")),
        }
    }

    pub fn cidr(self) -> Cidr {
        Cidr::around(self.network.into(), self.prefix).unwrap_or_default()
    }

    pub fn gateway(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.network.to_bits() + 1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub key: String,
    pub ip: Ipv4Addr,
    pub subnet: Subnet,
    pub ports: Vec<HostPort>,
}

impl Lease {
    fn parse(key: &str, text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let (ip, prefix) = lines.next()?.split_once(' ')?;
        let ip: Ipv4Addr = ip.parse().ok()?;
        let subnet = Subnet::new(Cidr::around(ip.into(), prefix.parse().ok()?)?).ok()?;
        let port = |line: &str| {
            let mut words = line.split(' ');
            let number: u8 = words.next()?.parse().ok()?;
            let protocol = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().find(|&it| it as u8 == number)?;
            let host_ip = words.next()?.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified());
            Some(HostPort {
                protocol,
                host_ip,
                host_port: words.next()?.parse().ok()?,
                container_port: words.next()?.parse().ok()?,
            })
        };
        Some(Self { key: key.into(), ip, subnet, ports: lines.map(port).collect::<Option<_>>()? })
    }

    fn text(&self) -> String {
        let mut text = format!("{} {}\n", self.ip, self.subnet.prefix);
        for port in &self.ports {
            let host_ip = port.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
            let _ = writeln!(text, "{} {host_ip} {} {}", port.protocol as u8, port.host_port, port.container_port);
        }
        text
    }
}

/// The part of an address that tells a pod's link from the others.
pub fn link_number(ip: Ipv4Addr) -> u32 {
    ip.to_bits() & 0xffff
}

pub struct Leases {
    dir: PathBuf,
    pub all: Vec<Lease>,
    /// Subnets that the node no longer serves.
    pub barred: Vec<Cidr>,
    last: Ipv4Addr,
}

impl Leases {
    pub fn load(dir: &Path) -> Result<Self> {
        let mut leases = Self { dir: dir.into(), all: Vec::new(), barred: Vec::new(), last: Ipv4Addr::UNSPECIFIED };
        for name in files::list(dir)? {
            let text = files::read(&dir.join(&name), MAX_RECORD_BYTES)?.unwrap_or_default();
            let (name, text) = (name.to_string_lossy(), String::from_utf8_lossy(&text));
            if name == LAST {
                leases.last = text.parse().unwrap_or(leases.last);
            } else if is_key(&name) {
                leases.all.extend(Lease::parse(&name, &text));
            }
        }
        Ok(leases)
    }

    pub fn get(&self, key: &str) -> Option<&Lease> {
        self.all.iter().find(|lease| lease.key == key)
    }

    /// Those that pods are in and that are not barred, once each.
    pub fn subnets(&self) -> Vec<Subnet> {
        let mut subnets = Vec::new();
        for lease in &self.all {
            if !subnets.contains(&lease.subnet) && !self.barred.contains(&lease.subnet.cidr()) {
                subnets.push(lease.subnet);
            }
        }
        subnets
    }

    /// The pod's lease, which is made in `subnet` if it has none.
    pub fn take(&mut self, key: &str, subnet: Option<Cidr>) -> Result<Lease> {
        if let Some(lease) = self.get(key) {
            return Ok(lease.clone());
        }
        if !is_key(key) {
            return Err(Error::new(format!("{key:?} is not a pod key")));
        }
        let subnet = subnet.ok_or_else(|| Error::new("the node has no pod subnet"))?;
        let lease = self.next_free(key, Subnet::new(subnet)?).ok_or_else(|| {
            Error::new(format!("the pod subnet {subnet} has no free address"))
                .remedy("Remove some pods, or give this node a larger subnet.")
        })?;
        files::create_dir(&self.dir)?;
        files::write_atomic(&self.dir.join(LAST), lease.ip.to_string().as_bytes())?;
        self.last = lease.ip;
        self.put(lease.clone()).map(|()| lease)
    }

    /// Goes round the subnet, so that what was meant for a dead pod does not reach the next one.
    fn next_free(&self, key: &str, subnet: Subnet) -> Option<Lease> {
        let (first, count) = (subnet.gateway().to_bits() + 1, (u32::MAX >> subnet.prefix) - 2);
        let start = self.last.to_bits().checked_sub(first).filter(|at| *at < count).map_or(0, |at| at + 1);
        let mut addresses = (start..count).chain(0..start).map(|at| Ipv4Addr::from_bits(first + at));
        // Pods of an earlier subnet may be in the way, even of the gateway.
        let is_free = |ip: &Ipv4Addr| {
            self.all.iter().all(|other| link_number(other.ip) != link_number(*ip) && other.subnet.gateway() != *ip)
        };
        let gateway_is_free = self.all.iter().all(|other| other.ip != subnet.gateway());
        let ip = addresses.find(is_free).filter(|_| gateway_is_free)?;
        Some(Lease { key: key.into(), ip, subnet, ports: Vec::new() })
    }

    pub fn put(&mut self, lease: Lease) -> Result<()> {
        files::write_atomic(&self.dir.join(&lease.key), lease.text().as_bytes())?;
        match self.all.iter_mut().find(|known| known.key == lease.key) {
            Some(known) => *known = lease,
            None => self.all.push(lease),
        }
        Ok(())
    }

    pub fn release(&mut self, key: &str) -> Result<()> {
        let path = self.dir.join(key);
        self.all.retain(|lease| lease.key != key);
        std::fs::remove_file(&path)
            .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
            .cannot("remove", &path)
    }
}

fn is_key(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(leases: &mut Leases, key: &str, subnet: &str) -> String {
        leases.take(key, subnet.parse().ok()).map_or_else(|error| error.to_string(), |lease| lease.ip.to_string())
    }

    #[test]
    fn addresses_go_round_and_outlast_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let mut leases = Leases::load(dir.path()).unwrap();
        assert_eq!(
            ["a", "b", "a"].map(|key| take(&mut leases, key, "10.0.0.8/29")),
            ["10.0.0.10", "10.0.0.11", "10.0.0.10"]
        );
        let host_ip = Some(Ipv4Addr::LOCALHOST.into());
        let ports = vec![
            HostPort { protocol: Protocol::Sctp, host_ip, host_port: 1, container_port: 2 },
            HostPort { protocol: Protocol::Udp, host_ip: None, host_port: 3, container_port: 4 },
        ];
        leases.put(Lease { ports, ..leases.all[0].clone() }).unwrap();
        leases.release("b").unwrap();

        let mut restarted = Leases::load(dir.path()).unwrap();
        assert_eq!(restarted.all, leases.all);
        let next = ["c", "d", "e", "f"].map(|key| take(&mut restarted, key, "10.0.0.8/29"));
        assert_eq!(next, ["10.0.0.12", "10.0.0.13", "10.0.0.14", "10.0.0.11"]);
        assert!(take(&mut restarted, "g", "10.0.0.8/29").starts_with("the pod subnet 10.0.0.8/29 has no free address"));
    }

    #[test]
    fn a_new_subnet_avoids_the_pods_of_the_old() {
        let dir = tempfile::tempdir().unwrap();
        let mut leases = Leases::load(dir.path()).unwrap();
        for (key, subnet, want) in [
            ("a", "10.0.0.4/30", "10.0.0.6"),
            ("b", "10.1.0.4/30", "the pod subnet 10.1.0.4/30 has no free"),
            ("c", "10.0.0.0/29", "10.0.0.2"),
            ("d", "10.0.0.0/29", "10.0.0.3"),
            ("e", "10.0.0.0/29", "10.0.0.4"),
            ("f", "10.0.0.0/29", "the pod subnet 10.0.0.0/29 has no free"),
            ("g", "10.0.0.0/31", "the built-in bridge cannot use"),
            ("h", "fd00::/64", "the built-in bridge cannot use"),
            ("i", "255.255.255.0/24", "the built-in bridge cannot use"),
            ("../j", "10.9.0.0/24", "\"../j\" is not a pod key"),
        ] {
            let found = take(&mut leases, key, subnet);
            assert!(found.starts_with(want), "{key}: {found}");
        }
    }
}
