//! Gives pods their addresses on the node's bridge, and a way out.

mod leases;
mod ports;
mod rules;
mod surroundings;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use self::leases::{Leases, Subnet, link_number};
pub use self::ports::{HostPort, Protocol};
pub use self::surroundings::{OtherNode, Shape, survey};
use super::links::{DEFAULT_MTU, LOOPBACK, Peer};
use super::netlink::{Request, Socket};
use super::{Cidr, Door, nftables, taken};
use crate::sys::dirs::Dirs;
use crate::sys::pool::spawn_thread;
use crate::sys::{Context, Error, Result, files, lock};

pub(super) const POD_LINK: &str = "eth0";

/// What marks the links and rules of one node, among several on a machine.
pub(super) struct Names {
    id: u32,
    pub bridge: String,
    pub table: String,
    records: PathBuf,
}

impl Names {
    pub fn new(dirs: &Dirs) -> Self {
        let id = u32::from_str_radix(&dirs.id, 16).unwrap_or_default();
        Self {
            id,
            bridge: format!("coracle{id:08x}"),
            table: format!("coracle-{id:08x}"),
            records: dirs.run.join("net"),
        }
    }

    /// Network managers know to leave `veth*` alone. A name has 15 characters at most.
    fn veth(&self, ip: Ipv4Addr) -> String {
        format!("veth{:07x}{:04x}", self.id >> 4, link_number(ip))
    }

    /// The link group of the bridge and its ports: positive, and far from the numbers that people choose.
    pub fn group(&self) -> u32 {
        self.id >> 2 | 1 << 30
    }
}

/// Locally administered, and the same each time, so that no neighbour's ARP cache goes stale.
fn mac(kind: u8, number: u32) -> [u8; 6] {
    let [a, b, c, d] = number.to_be_bytes();
    [0x0a, kind, a, b, c, d]
}

pub struct PodNetwork {
    names: Names,
    subnet: Mutex<Option<Cidr>>,
    /// Held for what pods share, but not while one pod's link is made or deleted.
    shared: Mutex<Option<Shared>>,
}

struct Shared {
    leases: Leases,
    /// Kept open, because closing it after a change waits for the kernel to free the old rules.
    netfilter: Option<Socket>,
    /// The bridge's index and subnets, as they were last set up.
    bridge: Option<(u32, Vec<Subnet>)>,
    table: Vec<nftables::Chain>,
    /// The table's, when it was written.
    handle: Option<u64>,
    /// Services have ports at 127.0.0.1.
    node_ports: bool,
    warned: bool,
    mtu: u32,
    /// Those of the pods that this agent has attached, by key.
    namespaces: BTreeMap<String, PathBuf>,
    /// The subnets of other nodes' pods.
    peers: Vec<Subnet>,
}

impl PodNetwork {
    /// Touches nothing until a pod needs it. `Cidr::default()` is the usual subnet.
    pub fn new(dirs: &Dirs, subnet: Cidr) -> Self {
        Self { names: Names::new(dirs), subnet: Mutex::new(Some(subnet)), shared: Mutex::new(None) }
    }

    /// Sets up `lo`, `eth0` and the default route in `netns`, or mends them. After an error, try again or `detach`.
    pub fn attach(&self, pod_key: &str, netns: &Path, host_ports: &[HostPort]) -> Result<IpAddr> {
        let ports = ports::normalise(host_ports)?;
        let namespace = File::open(netns).cannot("open", netns)?;
        let (host, pod) = (Socket::route()?, socket_in(&namespace).cannot("enter", netns)?);
        let (lease, bridge) = self.with_shared(|shared| {
            let lease = shared.leases.take(pod_key, *lock(&self.subnet))?;
            Ok((lease, shared.set_up_bridge(&self.names, &host)?))
        })?;

        let veth = self.names.veth(lease.ip);
        let mut link = pod.link_index(POD_LINK)?;
        if link.is_none() {
            let peer = Peer { name: POD_LINK, mac: mac(0x58, lease.ip.to_bits()), namespace: namespace.as_fd() };
            // One of this name may linger, with its far end in a namespace that is on its way out.
            let made = host.execute(Request::default().delete_link(&veth).add_veth(&veth, self.names.group(), &peer));
            made.map_err(|error| needs_module(error, "veth"))?;
            disable_ipv6(&veth);
            // The kernel may have no IPv6.
            let _ = run_in(&namespace, hush_ipv6);
            link = pod.link_index(POD_LINK)?;
        }
        let link = link.ok_or_else(|| Error::new("the pod's link vanished as soon as it was made"))?;
        host.execute(Request::default().join_bridge(&veth, bridge))?;
        let mut request = Request::default();
        request.set_up(LOOPBACK).set_up(link).add_address(link, lease.ip, lease.subnet.prefix);
        pod.execute(request.add_default_route(link, lease.subnet.gateway()))?;

        self.with_shared(|shared| {
            shared.namespaces.insert(pod_key.into(), netns.into());
            pod.execute(Request::default().set_mtu(POD_LINK, shared.mtu))?;
            host.execute(Request::default().set_mtu(&veth, shared.mtu))?;
            shared.open_ports(&self.names, &host, &lease, ports)
        })?;
        Ok(lease.ip.into())
    }

    /// Closes the pod's host ports, deletes its link and frees its address.
    pub fn detach(&self, pod_key: &str) -> Result<()> {
        let Some(ip) = self.with_shared(|shared| shared.close_ports(&self.names, pod_key))? else { return Ok(()) };
        let host = Socket::route()?;
        host.execute(Request::default().delete_link(&self.names.veth(ip)))?;
        self.with_shared(|shared| {
            let subnets = shared.leases.subnets();
            shared.namespaces.remove(pod_key);
            shared.leases.release(pod_key)?;
            // The last pod of an old subnet takes the subnet along. An idle bridge stays as it is for the next pod.
            if !shared.leases.all.is_empty() && shared.leases.subnets().len() != subnets.len() {
                shared.set_up_bridge(&self.names, &host)?;
                shared.try_rules(&self.names);
            }
            Ok(())
        })
    }

    /// Puts the table back if it has gone, and fits it to the ports that programs have. With `node_ports`, pods can
    /// be reached from 127.0.0.1.
    pub fn mend(&self, node_ports: bool) -> Result<()> {
        self.with_shared(|shared| {
            shared.node_ports = node_ports;
            if shared.bridge.is_some() && !shared.leases.all.is_empty() {
                shared.try_rules(&self.names);
            }
            Ok(())
        })
    }

    fn with_shared<T>(&self, work: impl FnOnce(&mut Shared) -> Result<T>) -> Result<T> {
        let mut guard = lock(&self.shared);
        work(match &mut *guard {
            Some(shared) => shared,
            none => {
                let leases = Leases::load(&self.names.records)?;
                let routes = surroundings::own_routes(&Socket::route()?, self.names.group())?;
                none.insert(Shared {
                    leases,
                    netfilter: None,
                    bridge: None,
                    table: Vec::new(),
                    handle: None,
                    node_ports: false,
                    warned: false,
                    mtu: DEFAULT_MTU,
                    namespaces: BTreeMap::new(),
                    peers: routes.into_iter().filter_map(|(to, _)| Subnet::new(to).ok()).collect(),
                })
            }
        })
    }
}

impl Shared {
    /// Makes or mends the bridge, with a gateway in each subnet that has pods. Returns its index.
    fn set_up_bridge(&mut self, names: &Names, host: &Socket) -> Result<u32> {
        let mut index = host.link_index(&names.bridge)?;
        if index.is_none() {
            let made = host.execute(Request::default().add_bridge(&names.bridge, mac(0x59, names.id), names.group()));
            made.map_err(|error| needs_module(error, "bridge"))?;
            index = host.link_index(&names.bridge)?;
        }
        let index = index.ok_or_else(|| Error::new("the bridge vanished as soon as it was made"))?;
        let (mut request, subnets) = (Request::default(), self.leases.subnets());
        if self.bridge.as_ref().is_none_or(|(known, with)| *known != index || *with != subnets) {
            // Otherwise a pod could pose as the node's IPv6 router.
            disable_ipv6(&names.bridge);
            if let Err(error) = set_sysctl("ipv4/ip_forward", true) {
                log::warn!("pods cannot reach beyond this machine: {error}");
            }
            // A new bridge has lost the sysctl that goes with the table.
            self.table.clear();
            for address in host.addresses()?.iter().filter(|address| address.link == index) {
                let IpAddr::V4(ip) = address.ip else { continue };
                if !subnets.iter().any(|subnet| (subnet.gateway(), subnet.prefix) == (ip, address.prefix)) {
                    request.delete_address(index, ip, address.prefix);
                }
            }
            // The ports of a bridge that someone deleted are still there. A lease may have no link yet.
            for lease in self.leases.all.iter().filter(|_| self.bridge.as_ref().is_some_and(|known| known.0 != index)) {
                let _ = host.execute(Request::default().join_bridge(&names.veth(lease.ip), index));
            }
        }
        for subnet in &subnets {
            request.add_address(index, subnet.gateway(), subnet.prefix);
        }
        host.execute(request.set_up(index))?;
        self.bridge = Some((index, subnets));
        Ok(index)
    }

    /// For pods with no host ports, which can run without the rules.
    fn try_rules(&mut self, names: &Names) {
        let failure = self.apply_rules(names).err();
        if let Some(error) = failure.as_ref().filter(|_| !self.warned) {
            log::warn!("pods cannot reach beyond this machine: {error}");
        }
        self.warned = failure.is_some();
    }

    fn apply_rules(&mut self, names: &Names) -> Result<()> {
        let has_ports = self.node_ports || self.leases.all.iter().any(|lease| !lease.ports.is_empty());
        let spared = taken(&Vec::from_iter(self.leases.all.iter().flat_map(|lease| &lease.ports).filter_map(Door::of)));
        let table =
            rules::table(&names.bridge, &self.leases.subnets(), &self.peers, &self.leases.all, &spared, has_ports);
        let lacking = |error: Error| {
            error
                .remedy("Load the kernel modules nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct and nft_fib_ipv4.")
        };
        let socket = match &mut self.netfilter {
            Some(socket) => socket,
            none => none.insert(Socket::netfilter().map_err(lacking)?),
        };
        // A firewall's reload may have flushed it.
        if table == self.table && nftables::handle(socket, &names.table)? == self.handle {
            return Ok(());
        }
        // The sysctl is never on without the table's guard.
        let localnet = format!("ipv4/conf/{}/route_localnet", names.bridge);
        if !has_ports {
            let _ = set_sysctl(&localnet, false);
        }
        nftables::replace(socket, &names.table, &table).map_err(lacking)?;
        self.handle = nftables::handle(socket, &names.table)?;
        if has_ports && let Err(error) = set_sysctl(&localnet, true) {
            log::warn!("host ports do not answer at 127.0.0.1: {error}");
        }
        self.table = table;
        Ok(())
    }
}

/// Removes this node's links, routes, rules, CNI attachments and records.
pub fn reset(dirs: &Dirs) -> Result<()> {
    let names = Names::new(dirs);
    super::services::ServiceRules::new(dirs).clear()?;
    // What the plugins cannot undo now is tried again when the node next runs.
    let attachments = super::cni::Attachments::new(dirs);
    if let Err(error) = attachments.keep_only(&[]).and_then(|()| attachments.retry()) {
        log::warn!("{error}");
    }
    surroundings::remove(&names, None)?;
    if names.records.exists() {
        std::fs::remove_dir_all(&names.records).cannot("remove", &names.records)
    } else {
        Ok(())
    }
}

pub(super) fn socket_in(namespace: &File) -> Result<Socket> {
    run_in(namespace, Socket::route)
}

/// On a thread that then ends, so that no thread can be left behind in the namespace.
fn run_in<T: Send + 'static>(namespace: &File, work: fn() -> Result<T>) -> Result<T> {
    let (namespace, (done, result)) = (namespace.try_clone()?, async_channel::bounded(1));
    let visit = move || {
        let entered = move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
        drop(done.try_send(entered.map_err(Error::from).and_then(|()| work())));
    };
    let _ = spawn_thread("netns", Box::new(visit))?.join();
    result.try_recv().unwrap_or_else(|_| Err(Error::new("a worker thread ended without an answer")))
}

fn needs_module(error: Error, module: &str) -> Error {
    if error.errno() == Some(Errno::OPNOTSUPP) {
        return error.remedy(format!("Load the kernel module {module}, or give the pod hostNetwork: true."));
    }
    error
}

/// The kernel may have no IPv6 to disable.
fn disable_ipv6(link: &str) {
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"), "1");
}

/// In a pod's namespace. The bridge has no IPv6 router and no two equal addresses, and it would copy each question
/// about those to every other pod. It copies MLD reports too, but ignores them and drops none, so their repeats can
/// wait.
fn hush_ipv6() -> Result<()> {
    let turn_off = |setting| set_sysctl(&format!("ipv6/conf/{POD_LINK}/{setting}"), false);
    turn_off("accept_dad").and_then(|()| turn_off("router_solicitations"))?;
    Ok(std::fs::write(format!("/proc/sys/net/ipv6/conf/{POD_LINK}/mldv2_unsolicited_report_interval"), "3600000")?)
}

/// Writes only on change: `/proc/sys` may be read-only, and writing `ip_forward` resets other settings.
pub(super) fn set_sysctl(name: &str, on: bool) -> Result<()> {
    let (path, value) = (Path::new("/proc/sys/net").join(name), if on { b"1\n" } else { b"0\n" });
    if files::read(&path, 16)?.is_some_and(|found| found == value) {
        return Ok(());
    }
    std::fs::write(&path, value).cannot("write", &path)
}
