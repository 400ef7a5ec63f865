//! Decides where each Service leads, and what about it cannot be honoured. No I/O.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::objects::{Endpoint, Known, Port, Service};
use crate::control::ranked;
use crate::model::Protocol;
use crate::net::{self, Door, services};

const DEFAULT_AFFINITY_SECONDS: u32 = 3 * 3600;

/// What the decision needs to know of the node.
#[derive(Clone, Default, PartialEq)]
pub struct Here {
    pub name: String,
    pub ip: Option<Ipv4Addr>,
    /// The node is its own load balancer.
    pub standalone: bool,
    /// The addresses of its terminating pods, of which their slices may not tell yet.
    pub leaving: Vec<Ipv4Addr>,
}

#[derive(Default)]
pub struct Routing<'a> {
    pub services: Vec<services::Service>,
    /// Services whose status must change, and the load balancer's address that it should give.
    pub statuses: Vec<(&'a Service, Option<Ipv4Addr>)>,
    /// The node's own ports that Services want.
    pub doors: Vec<(&'a Service, Door)>,
    /// Each with the reason and message of an event.
    pub warnings: Vec<(&'a Service, &'static str, String)>,
}

pub fn decide<'a>(known: &'a Known, here: &Here) -> Routing<'a> {
    let mut routing = Routing::default();
    let balancers = if here.standalone { admitted(known) } else { Vec::new() };
    for (key, service) in &known.services {
        let (spec, mut balancer_ips) = (&service.spec, Vec::new());
        let mut warn = |reason, message| routing.warnings.push((service, reason, message));
        if !service.has_other_proxy {
            unsupported(known, service, here).into_iter().for_each(|message| warn("UnsupportedField", message.into()));
        }
        if !here.standalone {
            let direct = service.ingress.iter().filter(|ingress| service.is_balancer() && ingress.ip_mode != "Proxy");
            balancer_ips.extend(direct.filter_map(|ingress| ingress.ip.parse::<Ipv4Addr>().ok()));
        } else if spec.load_balancer_class.is_empty() {
            let rival = balancers.iter().find(|other| !std::ptr::eq(**other, service) && clash(other, service));
            if let Some(Service { namespace, name, .. }) = rival {
                let message = format!(
                    "Service {namespace}/{name} has one of these ports on the node's address. \
                     Change the port, or use the node port."
                );
                warn("SyncLoadBalancerFailed", message);
            }
            let ip = here.ip.filter(|_| service.is_balancer() && rival.is_none());
            if !service.ingress.iter().map(|ingress| ingress.ip.parse().ok()).eq(ip.map(Some)) {
                routing.statuses.push((service, ip));
            }
            balancer_ips.extend(ip);
        }
        let Some(cluster_ip) = service.cluster_ip().filter(|_| !service.has_other_proxy) else { continue };
        let ranges = &spec.load_balancer_source_ranges;
        let seconds = spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let routed = services::Service {
            name: key.clone(),
            cluster_ip,
            external_ips: spec.external_ips.iter().filter_map(|ip| ip.parse().ok()).collect(),
            balancer_ips,
            balancer_clients: (!ranges.is_empty())
                .then(|| ranges.iter().filter_map(|it| it.trim().parse().ok()).collect()),
            internal_local: spec.internal_traffic_policy == "Local",
            external_local: spec.external_traffic_policy == "Local",
            affinity_seconds: (spec.session_affinity == "ClientIP").then_some(seconds),
            ports: spec.ports.iter().map(|port| route(known, service, port, here)).collect(),
        };
        routing.doors.extend(doors(known, service, &routed, here).into_iter().map(|door| (service, door)));
        routing.services.push(routed);
    }
    routing
}

/// Leaves out those at which the Service's own endpoint listens, as a `hostNetwork` pod may.
fn doors(known: &Known, service: &Service, routed: &services::Service, here: &Here) -> Vec<Door> {
    let own = here.ip.filter(|ip| routed.balancer_ips.contains(ip) || routed.external_ips.contains(ip));
    let mut doors = Vec::new();
    for &services::Port { protocol, number, node_port, .. } in &routed.ports {
        doors.extend(own.map(|ip| Door { protocol, ip, port: number }));
        doors.extend((node_port != 0).then_some(Door { protocol, ip: Ipv4Addr::UNSPECIFIED, port: node_port }));
    }
    let is_on_node = |endpoint: &Endpoint| endpoint.addresses.first().and_then(|ip| ip.parse().ok()) == here.ip;
    for slice in known.slices_of(service).filter(|slice| slice.endpoints.iter().any(is_on_node)) {
        doors.retain(|door| slice.ports.iter().all(|port| port.port != door.port));
    }
    doors
}

fn route(known: &Known, service: &Service, port: &Port, here: &Here) -> services::Port {
    let mut endpoints: Vec<services::Endpoint> = Vec::new();
    for slice in known.slices_of(service) {
        let same = |own: &&Port| (&own.name, own.protocol) == (&port.name, port.protocol) && own.port != 0;
        let Some(target) = slice.ports.iter().find(same) else { continue };
        for (ip, endpoint) in slice.ready() {
            let address = SocketAddrV4::new(ip, target.port);
            // In order, so that a slice that is only shuffled changes no rule. One on the move is in two slices.
            if let Err(at) = endpoints.binary_search_by_key(&address, |other| other.address)
                && (service.spec.publish_not_ready_addresses || !here.leaving.contains(&ip))
            {
                endpoints.insert(at, services::Endpoint { address, local: endpoint.node_name == here.name });
            }
        }
    }
    let protocol = match port.protocol {
        Protocol::Tcp => net::Protocol::Tcp,
        Protocol::Udp => net::Protocol::Udp,
        Protocol::Sctp => net::Protocol::Sctp,
    };
    services::Port { protocol, number: port.port, node_port: port.node_port, endpoints }
}

/// The balancers that get the node's address. Of two with one port, it is the one that has it already or asked first.
fn admitted(known: &Known) -> Vec<&Service> {
    let asking = known.services.values().filter(|it| it.is_balancer() && it.spec.load_balancer_class.is_empty());
    let rank = |it: &&Service| [it.ingress.is_empty().into(), it.created.unwrap_or_default().seconds, 0, 0, 0, 0, 0];
    let mut admitted: Vec<&Service> = Vec::new();
    for service in ranked(&Vec::from_iter(asking), &rank) {
        admitted.extend((!admitted.iter().any(|other| clash(other, service))).then_some(service));
    }
    admitted
}

/// Whether `other` is a balancer too, and wants a port of `one`.
fn clash(one: &Service, other: &Service) -> bool {
    let is_wanted =
        |port: &Port| other.spec.ports.iter().any(|own| (own.port, own.protocol) == (port.port, port.protocol));
    other.is_balancer() && one.spec.ports.iter().any(is_wanted)
}

fn unsupported(known: &Known, service: &Service, here: &Here) -> Vec<&'static str> {
    let (spec, mut found) = (&service.spec, Vec::new());
    let mut check = |holds: bool, message| found.extend(holds.then_some(message));
    check(
        spec.cluster_ips.iter().chain(&spec.external_ips).any(|ip| ip.contains(':')),
        "coracle routes IPv4 only, and leaves out this Service's IPv6 addresses.",
    );
    check(
        known.slices_of(service).any(|slice| slice.address_type == "FQDN"),
        "An EndpointSlice of type FQDN is left out. Use a Service of type ExternalName.",
    );
    if here.standalone {
        check(
            !spec.load_balancer_class.is_empty(),
            "spec.loadBalancerClass names another load balancer. Remove it to listen on the node's address.",
        );
        check(
            !spec.load_balancer_ip.is_empty() && spec.load_balancer_ip.parse().ok() != here.ip,
            "spec.loadBalancerIP is ignored: the Service listens on the node's address. Use spec.externalIPs.",
        );
    } else {
        check(
            spec.health_check_node_port != 0,
            "coracle does not answer on spec.healthCheckNodePort, so a load balancer will take its nodes for down.",
        );
        check(!spec.traffic_distribution.is_empty(), "coracle ignores topology hints, and uses all ready endpoints.");
    }
    found
}
