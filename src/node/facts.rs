//! What pods need to know of the node that they run on.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use super::devices::Offer;
use super::network::Plan;
use crate::model::Taint;
use crate::net::Cidr;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub name: String,
    /// `None` while the machine has no usable address.
    pub ip: Option<IpAddr>,
    /// In a cluster, the Node object's labels and taints.
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub capacity: Amounts,
    pub allocatable: Amounts,
    /// They are among the extended resources too.
    pub devices: Offer,
    /// Where new pods get their addresses: the bridge's subnet, or under CNI the Node's. `None` while there is none.
    pub pod_cidr: Option<Cidr>,
    pub network: Plan,
    /// Its API is its own, so whoever writes there is the machine's administrator.
    pub is_standalone: bool,
    /// In the order of `placement::PRESSURES`.
    pub pressure: [bool; 3],
    pub settings: PodSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub milli_cpu: i64,
    pub memory_bytes: i64,
    pub storage_bytes: i64,
    pub pods: i64,
    /// Extended resources, by name.
    pub other: BTreeMap<String, i64>,
}

/// The operator's choices that shape every pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodSettings {
    pub cluster_dns: Vec<IpAddr>,
    /// The node's own server, on the bridge's address, takes the place of `cluster_dns`.
    pub own_dns: bool,
    pub cluster_domain: String,
    /// Empty for none.
    pub resolv_conf: PathBuf,
    pub allowed_unsafe_sysctls: Vec<String>,
    /// Gives `RuntimeDefault` to containers that name no seccomp profile.
    pub seccomp_default: bool,
    pub pod_pids_limit: Option<u64>,
    pub log_max_bytes: u64,
    pub log_max_files: u32,
    /// Lets `imagePullPolicy: Always` use the stored image while the registry is out of reach.
    pub cached_image_fallback: bool,
}

impl Default for PodSettings {
    fn default() -> Self {
        Self {
            cluster_dns: Vec::new(),
            own_dns: false,
            cluster_domain: "cluster.local".into(),
            resolv_conf: "/etc/resolv.conf".into(),
            allowed_unsafe_sysctls: Vec::new(),
            seccomp_default: false,
            pod_pids_limit: None,
            log_max_bytes: 10 << 20,
            log_max_files: 5,
            cached_image_fallback: true,
        }
    }
}
