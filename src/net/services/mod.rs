//! Spreads connections to a virtual address over its endpoints, with rules that work while the agent is down.

mod routes;
mod rules;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use super::conntrack::{self, Flow};
use super::links::{Address, LOOPBACK};
use super::netlink::Socket;
use super::pods::{Names, set_sysctl};
use super::{Cidr, Door, Protocol, dns, nftables};
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Error, Result, files};

const MODULES: &str = "Load the kernel modules nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_fib_ipv4 and \
    nft_reject_ipv4.";

/// All that the rules are made from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub services: Vec<Service>,
    /// This node's pods.
    pub pods: Option<Cidr>,
    /// Node ports answer at 127.0.0.1 too.
    pub loopback: bool,
    /// Port 53 of this address leads to this port, so the real port 53 stays free for others.
    pub dns: Option<SocketAddrV4>,
    /// The node's own processes need the DNS address, whether or not there is a bridge to hold it.
    pub dns_for_node: bool,
    /// Left to the programs that listen there.
    pub spared: Vec<Door>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Unique, and part of chains' names.
    pub name: String,
    pub cluster_ip: Ipv4Addr,
    pub external_ips: Vec<Ipv4Addr>,
    pub balancer_ips: Vec<Ipv4Addr>,
    /// Who may use `balancer_ips`. `None` for anyone.
    pub balancer_clients: Option<Vec<Cidr>>,
    /// Only this node's endpoints serve the cluster IP.
    pub internal_local: bool,
    /// Only this node's endpoints serve other machines, and see their addresses.
    pub external_local: bool,
    pub affinity_seconds: Option<u32>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub protocol: Protocol,
    pub number: u16,
    /// Zero for none.
    pub node_port: u16,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Endpoint {
    pub address: SocketAddrV4,
    pub local: bool,
}

/// Where UDP is sent, with `None` for any address of the node, and where it may be delivered.
type UdpRoute = (Option<Ipv4Addr>, u16, Vec<SocketAddrV4>);

impl Plan {
    fn udp_doors(&self) -> Vec<UdpRoute> {
        let mut doors: Vec<UdpRoute> = self.dns.iter().map(|own| (Some(*own.ip()), dns::PORT, vec![*own])).collect();
        for service in &self.services {
            for port in service.ports.iter().filter(|port| port.protocol == Protocol::Udp) {
                let targets = || port.endpoints.iter().map(|endpoint| endpoint.address).collect();
                for ip in [&service.cluster_ip].into_iter().chain(&service.external_ips).chain(&service.balancer_ips) {
                    doors.push((Some(*ip), port.number, targets()));
                }
                doors.extend((port.node_port != 0).then(|| (None, port.node_port, targets())));
            }
        }
        doors
    }
}

/// The node's Services as the kernel has them. Its calls block.
pub struct ServiceRules {
    names: Names,
    /// Exists while the kernel may hold rules, so that a node that never had any need not ask it.
    mark: PathBuf,
    /// Kept open, because closing it after a change waits for the kernel to free the old rules.
    netfilter: Option<Socket>,
    /// The table's handle, if its rules are this process's.
    handle: Option<u64>,
    plan: Plan,
    virtual_ips: Vec<Ipv4Addr>,
    udp_doors: Vec<UdpRoute>,
}

impl ServiceRules {
    /// Touches nothing.
    pub fn new(dirs: &Dirs) -> Self {
        let mut names = Names::new(dirs);
        names.table.push_str("-services");
        let (mark, plan) = (dirs.run.join("services"), Plan::default());
        Self { names, mark, netfilter: None, handle: None, plan, virtual_ips: Vec::new(), udp_doors: Vec::new() }
    }

    /// Whether this agent or an earlier one has left rules since the last boot.
    pub fn exist(&self) -> bool {
        self.mark.exists()
    }

    /// Packets meet either the old rules or the new. Does nothing if the kernel has these already.
    pub fn apply(&mut self, plan: Plan) -> Result<()> {
        if plan.services.is_empty() && plan.dns.is_none() {
            return self.remove();
        }
        let lacking = |error: Error| error.remedy(MODULES);
        let netfilter = match &mut self.netfilter {
            Some(socket) => socket,
            none => none.insert(Socket::netfilter().map_err(lacking)?),
        };
        let table = &self.names.table;
        let intact = self.handle.is_some() && nftables::handle(netfilter, table).map_err(lacking)? == self.handle;
        let host = Socket::route()?;
        let own = host.addresses()?;
        // A cluster IP that is also a neighbour's address, perhaps the router's, loses only the Service's ports.
        let cluster_ips = plan.services.iter().map(|service| service.cluster_ip);
        let virtual_ips: Vec<_> = cluster_ips.filter(|ip| !is_on_link(&own, *ip)).collect();
        if intact && plan == self.plan && virtual_ips == self.virtual_ips {
            return Ok(());
        }
        if !self.mark.exists() {
            files::write_atomic(&self.mark, b"")?;
        }
        self.handle = None;
        nftables::rewrite(netfilter, table, &rules::table(&self.names.bridge, &plan, &virtual_ips)).map_err(lacking)?;
        let handle = nftables::handle(netfilter, table)?;
        self.forget_flows(plan.udp_doors(), intact, &own);
        let local = plan.dns.filter(|_| plan.dns_for_node).map(|dns| *dns.ip());
        routes::set(&host, self.names.group(), &virtual_ips, local)?;
        let mut endpoints = plan.services.iter().flat_map(|service| &service.ports).flat_map(|port| &port.endpoints);
        if endpoints.any(|endpoint| !endpoint.local) {
            set_sysctl("ipv4/ip_forward", true)?;
        }
        (self.handle, self.plan, self.virtual_ips) = (handle, plan, virtual_ips);
        Ok(())
    }

    fn remove(&mut self) -> Result<()> {
        if self.exist() {
            self.clear()?;
            std::fs::remove_file(&self.mark).cannot("remove", &self.mark)?;
        }
        Ok(())
    }

    /// Removes the table and the routes, whoever made them.
    pub(super) fn clear(&mut self) -> Result<()> {
        self.handle = None;
        let host = Socket::route()?;
        routes::set(&host, self.names.group(), &[], None)?;
        // A kernel that cannot answer has no table of ours.
        self.netfilter = self.netfilter.take().or_else(|| Socket::netfilter().ok());
        if let Some(socket) = &self.netfilter
            && nftables::exists(socket, &self.names.table).unwrap_or(false)
        {
            nftables::replace(socket, &self.names.table, &[])?;
            self.forget_flows(Vec::new(), true, &host.addresses()?);
        }
        Ok(())
    }

    /// Unless the rules were `intact`, flows may have begun that they never saw.
    fn forget_flows(&mut self, doors: Vec<UdpRoute>, intact: bool, own: &[Address]) {
        let old = std::mem::replace(&mut self.udp_doors, doors);
        let doors = &self.udp_doors;
        let Some(socket) = self.netfilter.as_ref().filter(|_| old != *doors || !(intact || doors.is_empty())) else {
            return;
        };
        let is_stale = |flow: &Flow| {
            let (ip, delivered) = (*flow.sent_to.ip(), SocketAddrV4::new(flow.delivered_to, flow.delivered_port));
            let is_own = || ip.is_loopback() || own.iter().any(|address| address.ip == ip);
            let entered = |door: &&UdpRoute| door.1 == flow.sent_to.port() && door.0.map_or_else(is_own, |at| at == ip);
            match doors.iter().find(entered) {
                Some((_, _, targets)) => !targets.contains(&delivered),
                None => old.iter().any(|door| entered(&door)),
            }
        };
        if let Err(error) = conntrack::forget_udp(socket, &is_stale) {
            let error = error.remedy("Load the kernel module nf_conntrack_netlink.");
            log::warn!("a steady sender to a UDP Service may not reach its new endpoints: {error}");
        }
    }
}

fn is_on_link(own: &[Address], ip: Ipv4Addr) -> bool {
    let holds = |own: &Address| Cidr::around(own.ip, own.prefix) == Cidr::around(IpAddr::V4(ip), own.prefix);
    own.iter().any(|address| address.link != LOOPBACK && holds(address))
}
