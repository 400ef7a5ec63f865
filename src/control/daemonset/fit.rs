//! Whether a DaemonSet wants a pod on a node, may start one there, and keeps one that is there. No I/O and no clock.

use serde_json::Value;

use super::sites::{Node, Site, Tenant};
use crate::api::DAEMON_SETS;
use crate::control::placement::{fits_ports, fits_resources, matches_node, tolerates};
use crate::control::workload::template::{instance, nested, put};
use crate::control::workload::{Member, controller_of, is_owned_by};
use crate::model::{FromJson, Pod, TaintEffect, ToJson, Toleration, defaults};
use crate::sys::Result;

/// Under `node.kubernetes.io/`. The last is for pods on the host's network only.
const TOLERATED: [(&str, TaintEffect); 7] = [
    ("not-ready", TaintEffect::NoExecute),
    ("unreachable", TaintEffect::NoExecute),
    ("disk-pressure", TaintEffect::NoSchedule),
    ("memory-pressure", TaintEffect::NoSchedule),
    ("pid-pressure", TaintEffect::NoSchedule),
    ("unschedulable", TaintEffect::NoSchedule),
    ("network-unavailable", TaintEffect::NoSchedule),
];
/// Kinds of volume that two pods of one node cannot both write, and the field that names the disk.
const EXCLUSIVE_DISKS: [(&str, &str); 4] =
    [("gcePersistentDisk", "pdName"), ("awsElasticBlockStore", "volumeID"), ("iscsi", "iqn"), ("rbd", "image")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Wanted,
    /// Not wanted, but a pod that is there stays.
    Tolerated,
    Barred,
}

/// Why a node that wants a pod cannot start one now.
#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    Reported(String),
    Silent,
}

/// The pod that a set puts on each node.
pub struct Daemon {
    pub manifest: Value,
    /// With the defaults that the API will give it, such as requests from limits.
    pod: Pod,
    set_uid: String,
}

impl Daemon {
    pub fn new(template: &Value, set_name: &str, set_uid: &str) -> Result<Self> {
        let mut manifest = instance(template, set_name);
        let mut tolerations = Vec::<Toleration>::read(&manifest["spec"]["tolerations"])?;
        let count = TOLERATED.len() - usize::from(manifest["spec"]["hostNetwork"] != true);
        for (name, effect) in TOLERATED.into_iter().take(count) {
            let (key, operator) = (format!("node.kubernetes.io/{name}"), "Exists".into());
            tolerations.retain(|own| own.key != key || own.effect != effect);
            tolerations.push(Toleration { key, operator, effect, ..Toleration::default() });
        }
        put(&mut manifest, &["spec", "tolerations"], tolerations.to_value());
        let mut pod = nested(&["spec"], manifest["spec"].clone());
        put(&mut pod, &["apiVersion"], "v1".into());
        put(&mut pod, &["kind"], "Pod".into());
        defaults::apply(&mut pod);
        Ok(Self { manifest, pod: Pod::from_value(&pod)?, set_uid: set_uid.into() })
    }

    pub fn owns(&self, pod: &Member) -> bool {
        is_owned_by(&pod.object.metadata, &self.set_uid)
    }

    /// `own` is the set's oldest pod there.
    pub fn standing(&self, name: &str, node: &Node, site: &Site, own: Option<&Member>) -> Standing {
        // Two sets that take one port at the same moment would both give it up, and both take it again.
        let will_yield = |other: &Member| {
            controller_of(&other.object.metadata).is_some_and(|owner| owner.kind == DAEMON_SETS.kind)
                && own.is_some_and(|own| own.seniority() < other.seniority())
        };
        let takes_port = |Tenant { member, holder }: &Tenant| {
            holder.as_ref().is_some_and(|other| fits_ports(&self.pod, &[other]).is_err())
                && !self.owns(member)
                && !will_yield(member)
        };
        if matches_node(&self.pod, name, &node.labels).is_err()
            || tolerates(&self.pod, &node.taints, &[TaintEffect::NoExecute]).is_err()
            || site.tenants.iter().any(takes_port)
        {
            Standing::Barred
        } else if tolerates(&self.pod, &node.taints, &[TaintEffect::NoSchedule]).is_err() {
            Standing::Tolerated
        } else {
            Standing::Wanted
        }
    }

    /// This reads every other pod on the node, so it is asked only when a pod is about to be made.
    pub fn obstacle(&self, node: &Node, site: &Site) -> Result<Option<Obstacle>> {
        match node.pressure {
            Some("OutOfDisk") => return Ok(Some(Obstacle::Silent)),
            Some(pressure) => return Ok(Some(Obstacle::Reported(format!("the node has {pressure}")))),
            None => {}
        }
        let mut others = Vec::new();
        for Tenant { member, .. } in &site.tenants {
            if member.is_bound && !member.phase.is_terminal() && !self.owns(member) {
                let other = member.object.to_value();
                if share_a_disk(&self.manifest, &other) {
                    let name = &member.object.metadata.name;
                    return Ok(Some(Obstacle::Reported(format!("pod {name} is using one of its disks"))));
                }
                others.push(Pod::from_value(&other)?);
            }
        }
        let mut allocatable = node.allocatable.clone();
        for device in self.pod.spec.container_totals(|all| &all.requests).keys().filter(|name| name.contains('/')) {
            allocatable.entry(device.clone()).or_insert(0);
        }
        let fit = fits_resources(&self.pod, &Vec::from_iter(&others), &allocatable);
        Ok(fit.err().map(|misfit| Obstacle::Reported(misfit.to_string())))
    }
}

fn share_a_disk(one: &Value, other: &Value) -> bool {
    let clash = |a: &Value, b: &Value| {
        EXCLUSIVE_DISKS.into_iter().any(|(kind, id)| {
            let (a, b) = (&a[kind], &b[kind]);
            let is_only_read = a["readOnly"] == true && b["readOnly"] == true && kind != "awsElasticBlockStore";
            a[id].is_string() && a[id] == b[id] && !is_only_read
        })
    };
    let [ones, others] = [one, other].map(|pod| pod["spec"]["volumes"].as_array().map_or(&[][..], Vec::as_slice));
    ones.iter().any(|a| others.iter().any(|b| clash(a, b)))
}
