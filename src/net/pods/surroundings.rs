//! Fits the pods' network to the machine's: its subnet and MTU, and routes to the pods of other nodes.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use super::leases::Subnet;
use super::{Names, POD_LINK, PodNetwork, lock, socket_in};
use crate::net::lan::{Harm, Lan, Role};
use crate::net::links::Route;
use crate::net::netlink::{Request, Socket};
use crate::net::{Cidr, nftables};
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Result};

/// Another node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OtherNode {
    pub subnet: Cidr,
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// For pods attached from now on. With `None`, none can be.
    pub subnet: Option<Cidr>,
    /// The node stops serving these at once, though pods may still be in them.
    pub barred: Vec<Cidr>,
    pub mtu: u32,
}

/// The machine's networks, without those that this node has made.
pub fn survey(dirs: &Dirs) -> Result<Lan> {
    let names = Names::new(dirs);
    Lan::survey(&names.bridge, names.group())
}

impl PodNetwork {
    /// Those that pods are in.
    pub fn subnets_in_use(&self) -> Result<Vec<Cidr>> {
        self.with_shared(|shared| Ok(shared.leases.all.iter().map(|lease| lease.subnet.cidr()).collect()))
    }

    /// Changes what exists, and makes nothing.
    pub fn reshape(&self, shape: &Shape) -> Result<()> {
        self.with_shared(|shared| {
            *lock(&self.subnet) = shape.subnet;
            shared.leases.barred.clone_from(&shape.barred);
            let host = Socket::route()?;
            if std::mem::replace(&mut shared.mtu, shape.mtu) != shape.mtu {
                for (key, netns) in &shared.namespaces {
                    // The pod may be on its way out.
                    let _ = shared.leases.get(key).map(|lease| self.resize(&host, lease.ip, netns, shape.mtu));
                }
            }
            let Some(bridge) = host.link_index(&self.names.bridge)? else { return Ok(()) };
            // An idle bridge keeps the address that the next pod will need.
            let wanted =
                |range| Some(range) == shape.subnet || shared.leases.subnets().iter().any(|it| it.cidr() == range);
            let mut own = host.addresses()?.into_iter().filter(|address| address.link == bridge);
            let is_stale = own
                .any(|address| address.ip.is_ipv4() && !Cidr::around(address.ip, address.prefix).is_some_and(wanted));
            let is_lifted = |served: &[Subnet]| shared.leases.subnets().iter().any(|subnet| !served.contains(subnet));
            if is_stale || shared.bridge.as_ref().is_some_and(|(_, served)| is_lifted(served)) {
                shared.set_up_bridge(&self.names, &host)?;
                shared.try_rules(&self.names);
            }
            Ok(())
        })
    }

    fn resize(&self, host: &Socket, ip: Ipv4Addr, netns: &Path, mtu: u32) -> Result<()> {
        socket_in(&File::open(netns).cannot("open", netns)?)?.execute(Request::default().set_mtu(POD_LINK, mtu))?;
        host.execute(Request::default().set_mtu(&self.names.veth(ip), mtu))
    }

    /// Routes the subnets of those nodes that are neighbours, and masquerades to none of them. Returns what is amiss.
    pub fn reach(&self, nodes: &[OtherNode], lan: &Lan) -> Result<Vec<String>> {
        self.with_shared(|shared| {
            let own = shared
                .leases
                .subnets()
                .iter()
                .map(|subnet| subnet.cidr())
                .chain(*lock(&self.subnet))
                .collect::<Vec<_>>();
            let (host, metric) = (Socket::route()?, self.names.group());
            let (peers, wanted, notes) = plan(nodes, lan, &own);
            let (mut request, found) = (Request::default(), own_routes(&host, metric)?);
            for (to, via) in found.iter().filter(|route| !wanted.contains(route)) {
                request.delete_route(*to, *via, metric);
            }
            for (to, via) in wanted.iter().filter(|route| !found.contains(route)) {
                request.add_route(*to, *via, metric);
            }
            if std::mem::replace(&mut shared.peers, peers) != shared.peers && !shared.leases.all.is_empty() {
                shared.try_rules(&self.names);
            }
            host.execute(&request).map(|()| notes)
        })
    }

    /// Makes way for another network, which may want the same subnet. False while pods are on the bridge.
    pub fn withdraw(&self) -> Result<bool> {
        self.with_shared(|shared| {
            if !shared.leases.all.is_empty() {
                return Ok(false);
            }
            remove(&self.names, shared.netfilter.as_ref())?;
            (shared.bridge, shared.table, shared.peers) = (None, Vec::new(), Vec::new());
            Ok(true)
        })
    }
}

/// Removes the node's links, routes and rules.
pub(super) fn remove(names: &Names, netfilter: Option<&Socket>) -> Result<()> {
    let (host, mut request) = (Socket::route()?, Request::default());
    for (to, via) in own_routes(&host, names.group())? {
        request.delete_route(to, via, names.group());
    }
    host.execute(request.delete_group(names.group()))?;
    // A kernel that cannot answer has no table of ours.
    let opened = netfilter.is_none().then(Socket::netfilter).and_then(Result::ok);
    match netfilter.or(opened.as_ref()) {
        Some(socket) if nftables::exists(socket, &names.table).unwrap_or(false) => {
            nftables::replace(socket, &names.table, &[])
        }
        _ => Ok(()),
    }
}

type Routes = Vec<(Cidr, Ipv4Addr)>;

/// The metric marks them, and is so high that any route of the administrator's wins.
pub(super) fn own_routes(host: &Socket, metric: u32) -> Result<Routes> {
    let own = |route: &Route| match route.gateway {
        Some(IpAddr::V4(via)) if route.metric == metric => Some((route.to, via)),
        _ => None,
    };
    Ok(host.routes()?.iter().filter_map(own).collect())
}

/// The subnets of other nodes' pods, the routes to them, and notes on those that get none.
fn plan(nodes: &[OtherNode], lan: &Lan, own: &[Cidr]) -> (Vec<Subnet>, Routes, Vec<String>) {
    let (mut peers, mut routes, mut notes, mut distant) = (Vec::new(), Routes::new(), Vec::new(), 0);
    for OtherNode { subnet: range, addresses } in nodes {
        let Ok(subnet) = Subnet::new(*range) else { continue };
        if own.iter().any(|own| own.overlaps(*range)) || routes.iter().any(|(to, _)| to == range) {
            continue;
        }
        if let Some(clash) = lan.clash(*range).filter(|clash| clash.harm == Harm::CutsOff) {
            notes.push(format!("another node's pod subnet {range} gets no route, since it overlaps {}", clash.with));
            continue;
        }
        peers.push(subnet);
        match addresses.iter().find(|address| lan.is_neighbour(**address)) {
            Some(via) => routes.push((*range, *via)),
            None => distant += 1,
        }
    }
    if distant > 0 && lan.ranges.iter().any(|(_, role, _)| *role == Role::Neighbours) {
        notes.push("some nodes are on no link of this one, so their pods are left to the router or to CNI".into());
    }
    (peers, routes, notes)
}
