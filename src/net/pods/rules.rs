//! Decides the node's whole nftables table from its pods. No I/O.

use std::net::{IpAddr, Ipv4Addr};

use super::leases::{Lease, Subnet};
use crate::net::Door;
use crate::net::nftables::Match::{
    Destination, FromLink, Not, OriginalPort, Port, Protocol, Redirected, Source, ToLink, ToNode,
};
use crate::net::nftables::{Action, Chain, Hook, Rule};

const LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 0);
const MULTICAST: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 0);
const HOST_PORTS: &str = "host-ports";
const OUTWARD: &str = "outward";
const HAIRPIN: &str = "hairpin";

/// With no host ports it uses as little of nftables as it can, so that a sparse kernel still masquerades.
pub fn table(
    bridge: &str,
    subnets: &[Subnet],
    peers: &[Subnet],
    leases: &[Lease],
    spared: &[Door],
    open_loopback: bool,
) -> Vec<Chain> {
    let (from_bridge, to_bridge) = (|| FromLink(bridge.into()), || ToLink(bridge.into()));
    let sources = subnets.iter().map(|subnet| Source(subnet.network, subnet.prefix));
    let outward = || if peers.is_empty() { Action::Masquerade } else { Action::Jump(OUTWARD.into()) };
    // What the node sends to the bridge's own address goes through the loopback.
    let away = [to_bridge(), ToLink("lo".into()), Destination(MULTICAST, 4)].map(|near| Not(near.into()));
    let outbound = |source| Rule([&[source], away.as_slice()].concat(), outward());
    let mut postrouting: Vec<Rule> = sources.clone().map(outbound).collect();

    let (mut host_ports, mut hairpin) = (Vec::from_iter(spared.iter().map(Door::spared)), Vec::new());
    for lease in leases {
        for port in &lease.ports {
            let protocol = Protocol(port.protocol as u8);
            let mut matches = vec![protocol.clone(), Port(port.host_port)];
            if let Some(IpAddr::V4(ip)) = port.host_ip {
                matches.insert(0, Destination(ip, 32));
            }
            host_ports.push(Rule(matches, Action::Redirect(lease.ip, port.container_port)));
            hairpin.push(Rule(
                vec![Destination(lease.ip, 32), protocol, OriginalPort(port.host_port)],
                Action::Masquerade,
            ));
        }
    }

    let mut chains = Vec::new();
    let mut chain = |name: &str, hook, rules| chains.push(Chain { name: name.into(), hook, rules });
    if open_loopback {
        // Reaching a port at 127.0.0.1 needs `route_localnet`, which would open the node's loopback to pods.
        let guard = |loopback| Rule(vec![from_bridge(), loopback], Action::Drop);
        chain("guard", Some(Hook::Raw), vec![guard(Destination(LOOPBACK, 8)), guard(Source(LOOPBACK, 8))]);
    }
    if !host_ports.is_empty() {
        // A port on 127.0.0.1 is not for a neighbour who sends us packets with that address.
        let arriving = vec![Not(Destination(LOOPBACK, 8).into()), ToNode];
        chain("prerouting", Some(Hook::Prerouting), vec![Rule(arriving, Action::Jump(HOST_PORTS.into()))]);
        chain("output", Some(Hook::Output), vec![Rule(vec![ToNode], Action::Jump(HOST_PORTS.into()))]);
        chain(HOST_PORTS, None, host_ports);
        // The answer to a pod or to the loopback would not come back through the node, so the node poses as the sender.
        let near = |source| Rule(vec![source, Redirected], Action::Jump(HAIRPIN.into()));
        postrouting.extend(sources.chain([Source(LOOPBACK, 8)]).map(near));
        chain(HAIRPIN, None, hairpin);
    }
    if !peers.is_empty() {
        let spared = peers.iter().map(|peer| Rule(vec![Destination(peer.network, peer.prefix)], Action::Return));
        chain(OUTWARD, None, spared.chain([Rule(Vec::new(), Action::Masquerade)]).collect());
    }
    chain("postrouting", Some(Hook::Postrouting), postrouting);
    chains
}
