//! Decides the Services' nftables table. No I/O.
//!
//! Only a connection's first packet meets these rules. One whose answers might not come back through the node is
//! marked, and then masqueraded on its way out.

use std::net::{IpAddr, Ipv4Addr};

use super::{Endpoint, Plan, Port, Service};
use crate::net::nftables::Action::{Drop, Jump, Mark, Masquerade, Redirect, Reject, Reset};
use crate::net::nftables::Match::{
    self, Destination, FromLink, FromNode, Marked, Not, OneIn, Redirected, Remember, Remembered, Source, ToLink, ToNode,
};
use crate::net::nftables::{Action, Chain, Hook, Rule};
use crate::net::{Cidr, Door, Protocol, dns};

const LOOPBACK: Match = Destination(Ipv4Addr::new(127, 0, 0, 0), 8);
const REFUSE: &str = "refuse";

#[derive(Default)]
struct Table {
    chains: Vec<Chain>,
    /// Holds for what this node's pods send.
    from_pod: Option<Match>,
    addresses: Vec<Rule>,
    /// After `addresses`, so that no external IP can take a cluster IP's traffic.
    external: Vec<Rule>,
    node_ports: Vec<Rule>,
    hairpin: Vec<Rule>,
}

/// `virtual_ips` are the cluster IPs that belong to nothing else.
pub fn table(bridge: &str, plan: &Plan, virtual_ips: &[Ipv4Addr]) -> Vec<Chain> {
    let spared = Vec::from_iter(plan.spared.iter().map(Door::spared));
    let from_pod = plan.pods.and_then(source);
    let mut table = Table { from_pod, external: spared.clone(), node_ports: spared, ..Table::default() };
    for service in &plan.services {
        table.add_service(service, virtual_ips.contains(&service.cluster_ip));
    }
    let (mut arriving, mut own) = (Vec::new(), Vec::new());
    for protocol in [Protocol::Udp, Protocol::Tcp] {
        let Some(server) = plan.dns else { break };
        let mut matches = to(Some(*server.ip()), protocol, dns::PORT);
        own.push(Rule(matches.clone(), Redirect(*server.ip(), server.port())));
        matches.push(FromLink(bridge.into()));
        arriving.push(Rule(matches, Redirect(*server.ip(), server.port())));
    }
    if !plan.services.is_empty() {
        let [mut addresses, external, node_ports, hairpin] =
            [&mut table.addresses, &mut table.external, &mut table.node_ports, &mut table.hairpin].map(std::mem::take);
        addresses.extend(external);
        let (addresses, node_ports) = (table.chain("services", addresses), table.chain("node-ports", node_ports));
        let outward = Rule(vec![Not(LOOPBACK.into()), ToNode], node_ports.clone());
        arriving.extend([always(addresses.clone()), outward.clone()]);
        own.extend([always(addresses), if plan.loopback { Rule(vec![ToNode], node_ports) } else { outward }]);
        table.chain(REFUSE, vec![Rule(vec![Match::Protocol(Protocol::Tcp as u8)], Reset), always(Reject)]);
        let leaving = vec![
            Rule(vec![Marked], table.chain("marked", vec![always(Mark(false)), always(Masquerade)])),
            // The answer would go straight across the bridge. Only br_netfilter would translate it there, and with
            // br_netfilter this packet is bridged too, and has no input link: so the pod keeps its address if it can.
            Rule(vec![Redirected, FromLink(bridge.into()), ToLink(bridge.into())], Masquerade),
            Rule(vec![Redirected], table.chain("hairpin", hairpin)),
        ];
        table.hook("postrouting", Hook::EarlyPostrouting, leaving);
    }
    table.hook("prerouting", Hook::EarlyPrerouting, arriving);
    table.hook("output", Hook::EarlyOutput, own);
    table.chains
}

impl Table {
    /// Returns the jump to it.
    fn chain(&mut self, name: &str, rules: Vec<Rule>) -> Action {
        self.chains.push(Chain { name: name.into(), hook: None, rules });
        Jump(name.into())
    }

    fn hook(&mut self, name: &str, hook: Hook, rules: Vec<Rule>) {
        self.chains.push(Chain { name: name.into(), hook: Some(hook), rules });
    }

    fn add_service(&mut self, service: &Service, is_virtual: bool) {
        let mut rules = Vec::new();
        let not_from_pod = self.from_pod.iter().map(|test| Not(test.clone().into())).collect::<Vec<_>>();
        for port in &service.ports {
            let name = format!("{}/{}/{}", service.name, port.protocol as u8, port.number);
            let any = self.spread(&name, service, port, false);
            let has_local = service.internal_local || service.external_local;
            let local = if has_local { self.spread(&name, service, port, true) } else { any.clone() };
            let matches = to(None, port.protocol, port.number);
            rules.push(Rule([matches.as_slice(), &not_from_pod].concat(), Mark(true)));
            rules.push(Rule(matches, if service.internal_local { local.clone() } else { any.clone() }));
            self.add_external(&name, service, port, any, local);
        }
        rules.extend(is_virtual.then(|| always(Jump(REFUSE.into()))));
        let jump = self.chain(&format!("service-{}", service.name), rules);
        self.addresses.push(Rule(vec![Destination(service.cluster_ip, 32)], jump));
    }

    fn add_external(&mut self, name: &str, service: &Service, port: &Port, any: Action, local: Action) {
        if port.node_port == 0 && service.external_ips.is_empty() && service.balancer_ips.is_empty() {
            return;
        }
        let rules = if service.external_local {
            // The policy is for other machines: pods and the node get what a load balancer would have given them.
            let mut rules: Vec<_> = self.from_pod.iter().map(|test| Rule(vec![test.clone()], any.clone())).collect();
            rules.extend([Rule(vec![FromNode], Mark(true)), Rule(vec![FromNode], any), always(local)]);
            rules
        } else {
            vec![always(Mark(true)), always(any)]
        };
        let external = self.chain(&format!("external-{name}"), rules);
        if port.node_port != 0 {
            self.node_ports.push(Rule(to(None, port.protocol, port.node_port), external.clone()));
        }
        let mut balancer = external.clone();
        if let Some(ranges) = &service.balancer_clients {
            let allowed = ranges.iter().filter_map(|range| Some(Rule(vec![source(*range)?], external.clone())));
            balancer = self.chain(&format!("clients-{name}"), allowed.chain([always(Drop)]).collect());
        }
        for (ips, action) in [(&service.balancer_ips, balancer), (&service.external_ips, external)] {
            self.external.extend(ips.iter().map(|ip| Rule(to(Some(*ip), port.protocol, port.number), action.clone())));
        }
    }

    /// What to do with a connection for the port's endpoints, or for this node's alone.
    fn spread(&mut self, name: &str, service: &Service, port: &Port, only_local: bool) -> Action {
        let endpoints: Vec<_> = port.endpoints.iter().filter(|endpoint| endpoint.local || !only_local).collect();
        if endpoints.is_empty() {
            // Another node can serve it, so the client should try again and not give up.
            return if port.endpoints.is_empty() { Jump(REFUSE.into()) } else { Drop };
        }
        let (mut known, mut new) = (Vec::new(), Vec::new());
        for (at, Endpoint { address, local }) in endpoints.iter().enumerate() {
            let (ip, left) = (*address.ip(), u32::try_from(endpoints.len() - at).unwrap_or(u32::MAX));
            let (mut matches, redirect) = (vec![Match::Protocol(port.protocol as u8)], Redirect(ip, address.port()));
            matches.extend((left > 1).then_some(OneIn(left)));
            if let Some(seconds) = service.affinity_seconds {
                let set = format!("affinity-{name}/{ip}/{}", address.port());
                let remember = Remember(set.clone(), seconds);
                let again = vec![Match::Protocol(port.protocol as u8), Remembered(set), remember.clone()];
                known.push(Rule(again, redirect.clone()));
                matches.push(remember);
            }
            new.push(Rule(matches, redirect));
            let to_itself = Rule(vec![Source(ip, 32), Destination(ip, 32)], Masquerade);
            if *local && !self.hairpin.contains(&to_itself) {
                self.hairpin.push(to_itself);
            }
        }
        known.extend(new);
        // Only a full set gets this far.
        known.extend(service.affinity_seconds.map(|_| always(Jump(REFUSE.into()))));
        self.chain(&format!("{}-{name}", if only_local { "local" } else { "endpoints" }), known)
    }
}

fn always(action: Action) -> Rule {
    Rule(Vec::new(), action)
}

fn to(ip: Option<Ipv4Addr>, protocol: Protocol, port: u16) -> Vec<Match> {
    ip.map(|ip| Destination(ip, 32)).into_iter().chain([Match::Protocol(protocol as u8), Match::Port(port)]).collect()
}

fn source(range: Cidr) -> Option<Match> {
    let IpAddr::V4(network) = range.network() else { return None };
    Some(Source(network, range.prefix()))
}
