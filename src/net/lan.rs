//! The networks around the node, and whether an address range would get in their way.

use std::net::{IpAddr, Ipv4Addr};

use rustix::net::netlink::SocketAddrNetlink;
use smol::Async;

use super::Cidr;
use super::host::{IPV4_CHANGES, choose, is_inward};
use super::links::{DEFAULT_MTU, LOOPBACK, link};
use super::netlink::Socket;
use crate::sys::{Context, Result};

/// `RTMGRP_LINK`.
const LINK_CHANGES: u32 = 1;
/// A shorter prefix is a default route, or a VPN's half of one.
const SHORTEST_NETWORK: u8 = 8;
/// The least that IPv4 hosts must take.
pub const MIN_MTU: u32 = 576;

/// How badly a range is in the way, from the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    /// It overlaps a link to containers, or a part of a wider route.
    Crowds,
    /// It hides some of the node's neighbours, or a whole route.
    Hides,
    /// It takes over a whole network of the node, its address or its router.
    CutsOff,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clash {
    pub harm: Harm,
    /// Such as `192.168.1.0/24 on wlan0`.
    pub with: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// On a link of the node.
    Neighbours,
    /// The node's own address, or a router.
    Vital,
    Routed,
    Containers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lan {
    /// IPv4 only, each with the name of its link.
    pub ranges: Vec<(Cidr, Role, String)>,
    /// Of the link that has the node's address, if that is below Ethernet's.
    pub mtu: u32,
}

impl Lan {
    /// Leaves out the bridge of this name, and the routes with this metric.
    pub(super) fn survey(bridge: &str, own_metric: u32) -> Result<Self> {
        let socket = Socket::route()?;
        let (links, addresses, routes) = (socket.links()?, socket.addresses()?, socket.routes()?);
        let mut ranges = Vec::new();
        let mut note = |range: Option<Cidr>, role, index| {
            let link = links.iter().find(|link| link.index == index && index != LOOPBACK && link.name != bridge);
            let Some((range, link)) = range.filter(|range| range.network().is_ipv4()).zip(link) else { return };
            let leads_out = routes.iter().any(|route| route.link == index && route.to.prefix() == 0);
            let role = if is_inward(&link.name) && !leads_out { Role::Containers } else { role };
            if range.prefix() >= SHORTEST_NETWORK {
                ranges.push((range, role, link.name.clone()));
            }
        };
        for address in &addresses {
            note(Cidr::around(address.ip, address.prefix), Role::Neighbours, address.link);
            note(Cidr::around(address.ip, 32), Role::Vital, address.link);
        }
        for route in routes.iter().filter(|route| route.metric != own_metric) {
            note(Some(route.to), Role::Routed, route.link);
            note(route.gateway.and_then(|router| Cidr::around(router, 32)), Role::Vital, route.link);
        }
        let own = choose(&links, &addresses, &routes);
        let uplink = addresses.iter().find(|address| Some(address.ip) == own).map(|address| address.link);
        let mtu = links.iter().find(|link| Some(link.index) == uplink).map_or(DEFAULT_MTU, |link| link.mtu);
        Ok(Self { ranges, mtu: mtu.clamp(MIN_MTU, DEFAULT_MTU) })
    }

    /// The worst one.
    pub fn clash(&self, range: Cidr) -> Option<Clash> {
        let overlapping = self.ranges.iter().rev().filter(|(other, ..)| other.overlaps(range));
        let judged = overlapping.map(|(other, role, link)| {
            let harm = match (role, range.prefix() <= other.prefix()) {
                (Role::Vital, _) | (Role::Neighbours, true) => Harm::CutsOff,
                (Role::Neighbours, false) | (Role::Routed, true) => Harm::Hides,
                (Role::Routed, false) | (Role::Containers, _) => Harm::Crowds,
            };
            Clash { harm, with: format!("{other} on {link}") }
        });
        judged.max_by_key(|clash| clash.harm)
    }

    pub(super) fn is_neighbour(&self, ip: Ipv4Addr) -> bool {
        self.ranges.iter().any(|(range, role, _)| *role == Role::Neighbours && range.contains(IpAddr::V4(ip)))
    }
}

pub struct LanChanges(Async<Socket>);

impl LanChanges {
    /// Subscribe first, then survey, so that no change is missed.
    pub fn subscribe() -> Result<Self> {
        let subscribe = || -> Result<_> {
            let socket = Socket::route()?;
            rustix::net::bind(&socket, &SocketAddrNetlink::new(0, LINK_CHANGES | IPV4_CHANGES))?;
            Ok(Self(Async::new_nonblocking(socket)?))
        };
        subscribe().context(|| "cannot follow the machine's networks")
    }

    /// Completes when a survey may come out otherwise.
    pub async fn next(&self) {
        loop {
            let mut changed = false;
            let drained = self.0.get_ref().drain(&mut |kind, _, body| {
                // Pods' links are no news, and neither are Wi-Fi's scans, which come with no MTU.
                let link = matches!(kind, libc::RTM_NEWLINK | libc::RTM_DELLINK).then(|| link(body));
                changed |= link.is_none_or(|link| link.mtu != 0 && !is_inward(&link.name));
            });
            if changed || drained == Err(rustix::io::Errno::NOBUFS) {
                return;
            }
            if self.0.readable().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::http::testing::isolate_network;
    use crate::net::netlink::Request;
    use crate::net::testing::{Namespace, add_address, add_route, add_veth, change};

    #[test]
    fn a_survey_tells_how_badly_a_range_is_in_the_way() {
        isolate_network();
        let far = Namespace::new();
        for (link, ip) in [("wlan0", "10.1.7.5"), ("docker0", "172.17.0.1"), ("own", "10.9.0.1")] {
            add_veth(link, link, &far);
            add_address(link, ip, 16);
        }
        add_route(None, "10.1.0.1", None, 0);
        add_route(Some("10.2.0.9"), "10.1.0.1", None, 0);
        add_route(Some("10.3.0.9"), "10.1.0.1", None, 77);
        change(Request::default().set_mtu("wlan0", 1380));
        let lan = Lan::survey("own", 77).unwrap();
        assert_eq!(lan.mtu, 1380);
        for (range, want) in [
            ("10.0.0.0/8", Some((Harm::CutsOff, "10.1.0.0/16 on wlan0"))),
            ("10.1.7.0/24", Some((Harm::CutsOff, "10.1.7.5/32 on wlan0"))),
            ("10.1.0.0/24", Some((Harm::CutsOff, "10.1.0.1/32 on wlan0"))),
            ("10.1.9.0/24", Some((Harm::Hides, "10.1.0.0/16 on wlan0"))),
            ("10.2.0.0/24", Some((Harm::Hides, "10.2.0.9/32 on wlan0"))),
            ("172.17.0.0/24", Some((Harm::Crowds, "172.17.0.0/16 on docker0"))),
            ("10.3.0.0/24", None),
            ("10.9.0.0/24", None),
        ] {
            assert_eq!(lan.clash(range.parse().unwrap()), want.map(|(harm, with)| Clash { harm, with: with.into() }));
        }
    }
}
