//! Puts one pod on the network that the plan names, and takes it off again.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Map, Value};

use super::Wiring;
use crate::api::events::Subject;
use crate::model::{Pod, Quantity, ToJson};
use crate::net::cni::{Applicant, Attachments, Network};
use crate::node::{Node, PodContext, prepare};
use crate::runtime::sandbox;
use crate::sys::clock::timeout;
use crate::sys::pool::{DISK, Pool};
use crate::sys::{Error, Result, files};

/// Plugins may wait on the network.
pub(super) static PLUGINS: Pool = Pool::new("cni", 4);
/// How long a pod waits for the network before it says so.
const PATIENCE: Duration = Duration::from_secs(10);
/// The kubelet's bounds, in bits per second.
const BANDWIDTHS: std::ops::RangeInclusive<i64> = 1000..=1_000_000_000_000_000;

/// Before a pod's first sandbox: clears what is left of an earlier one, and waits until there is a network to join.
pub async fn prepare(node: &Node, key: &str, sandbox_dir: &Path) -> Result<()> {
    let (attachments, key, dir) = (Attachments::new(node.dirs()), key.to_owned(), sandbox_dir.to_owned());
    if attachments.knows(&key) {
        let clear = move || attachments.clear(&key, &dir.join(sandbox::NET)).and(sandbox::destroy(&dir));
        PLUGINS.run(clear).await.unwrap_or_else(|_| node.parts.cni_abandoned.ring());
    }
    let (changes, is_ready) = (node.changes(), || obstacle(&node.facts().network.wiring).is_ok());
    let ready = async { while !is_ready() && changes.recv().await.is_ok() {} };
    if node.facts().network.wiring == Wiring::AwaitingSubnet {
        timeout(PATIENCE, ready).await;
    }
    obstacle(&node.facts().network.wiring)
}

fn obstacle(wiring: &Wiring) -> Result<()> {
    match wiring {
        Wiring::AwaitingSubnet => Err(Error::new("the node has no pod CIDR yet")),
        Wiring::AwaitingCni(why) | Wiring::Blocked(why) => Err(Error::new(why).during("the network is not ready")),
        Wiring::Bridge | Wiring::Cni(_) => Ok(()),
    }
}

/// The pod's addresses, the one in the node's own family first. Unless it is `fresh`, it stays on the network that it has.
pub async fn attach(node: &Node, ctx: &PodContext, netns: PathBuf, fresh: bool) -> Result<Vec<IpAddr>> {
    let (attachments, bridge, key) = (Attachments::new(node.dirs()), node.parts.network.clone(), ctx.pod.key());
    let (facts, ports) = (&ctx.facts, prepare::host_ports(&ctx.pod));
    let mut addresses = match (attachments.addresses(&key), &facts.network.wiring) {
        (Some(known), _) if !fresh => known,
        (_, Wiring::Cni(network)) if fresh => {
            prepare::write_network_files(ctx).await?;
            let (network, pod) = (network.clone(), applicant(node, ctx, network)?);
            let add = move || {
                bridge.detach(&key)?;
                if !bridge.withdraw()? {
                    return Err(Error::new("the network is not ready: pods are still leaving the built-in bridge"));
                }
                attachments.add(&key, &network, &netns, &pod)
            };
            let added = PLUGINS.run(add).await;
            if Attachments::new(node.dirs()).has_abandoned() {
                node.parts.cni_abandoned.ring();
            }
            added?
        }
        _ => {
            let subnet = facts.pod_cidr.filter(|_| fresh);
            let attach = move || {
                let ip = bridge.attach(&key, &netns, &ports)?;
                // An earlier try may have taken the address.
                if subnet.is_some_and(|subnet| !subnet.contains(ip)) {
                    return bridge.detach(&key).and(Err(Error::new("the pod subnet has just changed")));
                }
                Ok(vec![ip])
            };
            DISK.run(attach).await?
        }
    };
    if facts.ip.is_some_and(|ip| ip.is_ipv6()) {
        addresses.reverse();
    }
    Ok(addresses)
}

/// A failure is reported once, and then tried again in the background.
pub async fn detach_from_cni(node: &Node, key: String, sandbox_dir: PathBuf) -> Result<()> {
    let attachments = Attachments::new(node.dirs());
    if !attachments.knows(&key) {
        return Ok(());
    }
    let removed = PLUGINS.run(move || attachments.remove(&key, &sandbox_dir.join(sandbox::NET))).await;
    removed.inspect_err(|_| node.parts.cni_abandoned.ring())
}

/// Why a pod that has this address must start again with another, if it must.
pub fn displaced(node: &Node, pod: &Pod, ip: IpAddr) -> Option<String> {
    let runs_once = pod.spec.restart_policy == crate::model::RestartPolicy::Never;
    let why = node.facts().network.displaces(ip, runs_once);
    why.filter(|_| Attachments::new(node.dirs()).addresses(&pod.key()).is_none())
}

/// With the capabilities that containerd offers, and `ipRanges`.
fn applicant(node: &Node, ctx: &PodContext, network: &Network) -> Result<Applicant> {
    let (pod, meta, mut offered) = (&ctx.pod, &ctx.pod.metadata, Map::new());
    let object = |fields: &[(&str, Value)]| -> Value { fields.iter().cloned().collect() };
    let ports = prepare::host_ports(pod).into_iter().map(|port| {
        object(&[
            ("hostPort", port.host_port.into()),
            ("containerPort", port.container_port.into()),
            ("protocol", format!("{:?}", port.protocol).to_ascii_lowercase().into()),
            ("hostIP", port.host_ip.map(|ip| ip.to_string()).unwrap_or_default().into()),
        ])
    });
    let ports: Vec<Value> = ports.collect();
    if !ports.is_empty() && !network.has_capability("portMappings") {
        let message = format!("hostPort may have no effect: no plugin of CNI network {} maps ports", network.name);
        ctx.events.warning(&Subject::pod(pod), "UnsupportedField", message);
    }
    offered.extend((!ports.is_empty()).then(|| ("portMappings".into(), ports.into())));

    let mut bandwidth = Map::new();
    for way in ["ingress", "egress"] {
        let Some(text) = meta.annotations.get(&format!("kubernetes.io/{way}-bandwidth")) else { continue };
        let rate = Quantity::parse(text).map(Quantity::value).filter(|rate| BANDWIDTHS.contains(rate));
        let rate = rate.ok_or_else(|| Error::new(format!("the {way}-bandwidth annotation is not from 1k to 1P")))?;
        bandwidth.insert(format!("{way}Rate"), rate.into());
        bandwidth.insert(format!("{way}Burst"), i32::MAX.into());
    }
    offered.extend((!bandwidth.is_empty()).then(|| ("bandwidth".into(), bandwidth.into())));

    let resolver = files::read(&prepare::network_files(ctx).join("resolv.conf"), 1 << 20)?.unwrap_or_default();
    let resolver = String::from_utf8_lossy(&resolver);
    let words = |key| -> Value {
        resolver.lines().filter_map(|line| line.strip_prefix(key)).flat_map(str::split_whitespace).collect()
    };
    let dns = [("servers", words("nameserver ")), ("searches", words("search ")), ("options", words("options "))];
    offered.insert("dns".into(), object(&dns));
    offered.insert("cgroupPath".into(), node.cgroups().path(&prepare::pod_cgroup(pod)).to_string_lossy().into());
    offered.insert("io.kubernetes.cri.pod-annotations".into(), meta.annotations.to_value());
    if let Some(subnet) = node.facts().pod_cidr {
        offered.insert("ipRanges".into(), vec![vec![object(&[("subnet", subnet.to_string().into())])]].into());
    }
    let (namespace, name, uid) = (meta.namespace.clone(), meta.name.clone(), meta.uid.clone());
    Ok(Applicant { namespace, name, uid, capabilities: offered.into() })
}
