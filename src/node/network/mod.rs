//! Decides where pods get their addresses, and keeps that fit for the machine's networks and its CNI configuration.

pub(super) mod attach;
mod choice;
mod follow;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use follow::start;

use crate::net::cni::Network;
use crate::net::{self, Cidr, OtherNode};
use crate::sys::dirs::Dirs;
use crate::sys::{Error, damage, files};

/// Where a Service range that nobody chose is looked for, after the usual one.
const SERVICE_PLACES: [[u8; 2]; 3] = [[172, 28], [100, 96], [198, 19]];

#[derive(Clone, Debug)]
pub struct Settings {
    pub in_cluster: bool,
    /// `--pod-cidr`.
    pub subnet: Option<Cidr>,
    /// Tried first, and never remembered, by a node that is only passing.
    pub passing_subnet: Option<Cidr>,
    /// The range of a standalone node's Services.
    pub services: Option<Cidr>,
    pub mtu: Option<u32>,
    pub cni: CniUse,
    pub cni_conf_dir: PathBuf,
    /// Separated by colons.
    pub cni_path: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            in_cluster: false,
            subnet: None,
            passing_subnet: None,
            services: None,
            mtu: None,
            cni: CniUse::Auto,
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_path: "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CniUse {
    /// Once there is a configuration, and the bridge until then.
    Auto,
    Wait,
    Never,
}

/// What the node's facts say of the pods' network.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// From the cluster link.
    pub allocation: Allocation,
    /// From the cluster link too. `None` until they have been listed, and what routes there are stay until then.
    pub other_nodes: Option<Arc<[OtherNode]>>,
    pub wiring: Wiring,
    /// The networks that the node is on.
    pub lans: Vec<Cidr>,
    /// Subnets that pods must leave.
    barred: Vec<Cidr>,
}

/// The Node's pod CIDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocation {
    #[default]
    Awaited,
    Given(Cidr),
    /// The node uses a subnet of its own.
    Lacking,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Wiring {
    #[default]
    AwaitingSubnet,
    /// With the reason.
    AwaitingCni(String),
    Blocked(String),
    /// In `Facts::pod_cidr`.
    Bridge,
    Cni(Arc<Network>),
}

impl Plan {
    /// Why a pod that has this address on the bridge must start again with another, if it must.
    pub(super) fn displaces(&self, ip: IpAddr, runs_once: bool) -> Option<String> {
        match (&self.wiring, self.allocation) {
            _ if self.barred.iter().any(|range| range.contains(ip)) => Some("its subnet clashes with the LAN".into()),
            (Wiring::Cni(network), _) => Some(format!("CNI network {} has replaced the bridge", network.name)),
            // It would not start again, or there is no node that could miss it.
            _ if runs_once || self.other_nodes.as_ref().is_none_or(|others| others.is_empty()) => None,
            (Wiring::Bridge, Allocation::Given(range)) if !range.contains(ip) => {
                Some(format!("the cluster has given the node the subnet {range}"))
            }
            _ => None,
        }
    }
}

/// The range for a standalone node's Services where none was chosen: `usual`, unless that clashed with the LAN when
/// the node first asked. Services keep their addresses, so the answer stays.
pub fn service_range(dirs: &Dirs, usual: Cidr) -> Cidr {
    let file = dirs.state.join("service-cidr");
    if let Some(range) = read_range(dirs, &file) {
        return range;
    }
    let others = SERVICE_PLACES.into_iter().filter_map(|[a, b]| Cidr::around(Ipv4Addr::new(a, b, 0, 0).into(), 16));
    let free =
        net::survey(dirs).ok().and_then(|lan| choice::least_harmful(&mut [usual].into_iter().chain(others), &lan));
    let range = free.unwrap_or(usual);
    // A disk that refuses this refuses Services too.
    write_range(&file, range).unwrap_or_else(|error| log::warn!("{error}"));
    range
}

/// A damaged record is as good as none.
pub(super) fn read_range(dirs: &Dirs, file: &Path) -> Option<Cidr> {
    let parse = |bytes: &[u8]| damage::line(bytes)?.parse().map_err(|_| Error::new("it is not a range of addresses"));
    damage::load(&dirs.state, file, 64, "The range is chosen or asked for again.", &parse).ok()?
}

pub(super) fn write_range(file: &Path, range: Cidr) -> crate::sys::Result<()> {
    files::write_durable(file, format!("{range}\n").as_bytes())
}
