//! The machine's own address.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::netlink::SocketAddrNetlink;
use smol::Async;

use super::links::{Address, LOOPBACK, Link, Route, route};
use super::netlink::Socket;
use crate::sys::{Context, Result};

/// Links that lead to containers and virtual machines, not to the outside.
const INWARD: [&str; 9] = ["coracle", "veth", "docker", "br-", "cni", "flannel", "podman", "virbr", "lxcbr"];
// `RTMGRP_*`: changes of addresses and of routes.
pub(super) const IPV4_CHANGES: u32 = 0x10 | 0x40;
const IPV6_CHANGES: u32 = 0x100 | 0x400;

/// That of the default route, or else of the first outward link. IPv4 is preferred.
pub fn node_address() -> Option<IpAddr> {
    let ask = |socket: Socket| Ok(choose(&socket.links()?, &socket.addresses()?, &socket.routes()?));
    Socket::route().and_then(ask).inspect_err(|error| log::warn!("cannot find the node's address: {error}")).ok()?
}

pub(super) fn is_inward(link: &str) -> bool {
    INWARD.iter().any(|prefix| link.starts_with(prefix))
}

pub(super) fn choose(links: &[Link], addresses: &[Address], routes: &[Route]) -> Option<IpAddr> {
    let rank = |address: &Address| {
        let link = links.iter().find(|link| link.index == address.link && link.up)?;
        let link_local = matches!(address.ip, IpAddr::V4(ip) if ip.is_link_local());
        let own = routes.iter().filter(|route| route.link == link.index && route.to.prefix() == 0);
        let own = own.filter(|route| route.to.contains(address.ip));
        let route = own.map(|route| (route.unplugged, route.metric, route.source != Some(address.ip))).min();
        let inward = link.index == LOOPBACK || is_inward(&link.name);
        (address.public && !link_local && (route.is_some() || !inward)).then_some((
            address.ip.is_ipv6(),
            route.is_none(),
            route,
        ))
    };
    let ranked = addresses.iter().filter_map(|address| Some((rank(address)?, address.ip)));
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, ip)| ip)
}

pub struct AddressChanges(Async<Socket>);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Subscribe first, then read `node_address`, so that no change is missed.
pub fn address_changes() -> Result<AddressChanges> {
    let subscribe = || {
        let changes = AddressChanges(Async::new_nonblocking(Socket::route()?)?);
        changes.tune().map(|()| changes)
    };
    subscribe().context(|| "cannot follow the node's address")
}

impl AddressChanges {
    /// Completes when `node_address` may have changed.
    pub async fn next(&self) {
        loop {
            let mut changed = false;
            let drained = self.0.get_ref().drain(&mut |kind, _, body| {
                changed |= matches!(kind, libc::RTM_NEWADDR | libc::RTM_DELADDR)
                    || route(body).is_some_and(|route| route.to.prefix() == 0);
            });
            if changed || drained == Err(rustix::io::Errno::NOBUFS) {
                let _ = self.tune();
                return;
            }
            if self.0.readable().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Routers renew IPv6 addresses every few seconds, so hear of them only while there is no IPv4 one.
    fn tune(&self) -> Result<()> {
        let listen = |groups| {
            let port = SocketAddrNetlink::try_from(rustix::net::getsockname(&self.0)?)?.pid();
            rustix::net::bind(&self.0, &SocketAddrNetlink::new(port, groups))
        };
        listen(IPV4_CHANGES | IPV6_CHANGES)?;
        if node_address().is_some_and(|ip| ip.is_ipv4()) {
            listen(IPV4_CHANGES)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::net::http::testing::isolate_network;
    use crate::net::netlink::Request;
    use crate::net::testing::{Namespace, add_address, add_route, add_veth, change, flush_addresses};
    use crate::sys::clock::timeout;

    #[test]
    fn follows_the_best_address_as_the_network_comes_up() {
        isolate_network();
        let far = Namespace::new();
        ["docker0", "wlan0", "eth0"].into_iter().for_each(|link| add_veth(link, link, &far));
        let changes = address_changes().unwrap();
        let steps: [(fn(), _); _] = [
            (|| add_address("docker0", "172.17.0.1", 16), None),
            (|| add_address("eth0", "169.254.3.4", 16), None),
            (|| add_address("docker0", "fd00:1::1", 64), None),
            (|| add_address("eth0", "fd00::5", 64), Some("fd00::5")),
            (|| add_address("wlan0", "192.168.1.5", 24), Some("192.168.1.5")),
            (|| add_address("eth0", "192.168.2.5", 24), Some("192.168.1.5")),
            (|| add_route(None, "192.168.2.1", None, 600), Some("192.168.2.5")),
            (|| add_route(None, "192.168.1.1", None, 100), Some("192.168.1.5")),
            (|| add_address("eth0", "192.168.3.5", 24), Some("192.168.1.5")),
            (|| add_route(None, "192.168.2.1", Some("192.168.3.5"), 50), Some("192.168.3.5")),
            (|| flush_addresses("eth0"), Some("192.168.1.5")),
            (|| flush_addresses("wlan0"), Some("fd00::5")),
            (|| change(Request::default().delete_link("eth0")), None),
        ];
        for (step, (act, want)) in steps.into_iter().enumerate() {
            act();
            let woken = smol::future::block_on(timeout(Duration::from_secs(30), changes.next()));
            assert!(woken.is_some(), "step {step}");
            assert_eq!(node_address().map(|ip| ip.to_string()).as_deref(), want, "step {step}");
        }
    }
}
