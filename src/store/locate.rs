//! Finds the address at which a pod is reached.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::refuse::bad_request;
use super::{Store, tree};
use crate::api::{PODS, Reply};

/// It prints as `10.0.0.5:8080`, or as the bare address.
#[derive(Debug, PartialEq, Eq)]
pub struct Location {
    pub https: bool,
    pub ip: IpAddr,
    pub port: Option<u16>,
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.ip, self.port) {
            (ip, Some(port)) => SocketAddr::new(ip, port).fmt(out),
            (IpAddr::V4(ip), None) => ip.fmt(out),
            (IpAddr::V6(ip), None) => write!(out, "[{ip}]"),
        }
    }
}

impl Store {
    /// `id` is `name`, `name:port` or `scheme:name:port`.
    pub fn locate(&self, namespace: &str, id: &str) -> Reply<Location> {
        let malformed =
            || bad_request(format!("invalid pod request {id:?}. Write NAME, NAME:PORT or https:NAME:PORT."));
        let (https, name, port) = match id.splitn(4, ':').collect::<Vec<_>>()[..] {
            [name] => (false, name, ""),
            [name, port] | ["" | "http", name, port] => (false, name, port),
            ["https", name, port] => (true, name, port),
            _ => return Err(malformed()),
        };
        let given = port.parse().ok().filter(|port| *port != 0);
        if name.is_empty() || (given.is_none() && !port.is_empty()) {
            return Err(malformed());
        }
        let pod = tree::parse(&self.read(&PODS.named(namespace, name))?);
        let first =
            tree::items(&pod, "spec.containers").iter().find_map(|container| tree::items(container, "ports").first());
        let port = given.or_else(|| first?["containerPort"].as_u64()?.try_into().ok());
        let ip = tree::text(&pod, "status.podIP").parse().ok().map(|ip: IpAddr| ip.to_canonical());
        let unreachable = || bad_request(format!("address not allowed: pod {name:?} has no global unicast IP address"));
        Ok(Location { https, ip: ip.filter(is_global_unicast).ok_or_else(unreachable)?, port })
    }
}

fn is_global_unicast(ip: &IpAddr) -> bool {
    let is_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_local || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}
