//! Whether a pod may run on a node. Pure, so that admission, schedulers and controllers give one answer.

use std::collections::BTreeMap;
use std::fmt;

use crate::model::{Pod, ResourceList, ResourceRequirements, StringMap, Taint, TaintEffect, has_labels};

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";

/// Each of a node's pressures: its condition, and the taint that stands for it.
pub const PRESSURES: [(&str, &str); 3] = [
    ("MemoryPressure", "node.kubernetes.io/memory-pressure"),
    ("DiskPressure", "node.kubernetes.io/disk-pressure"),
    ("PIDPressure", "node.kubernetes.io/pid-pressure"),
];

/// By resource name. CPU is in thousandths of a core, and the rest in whole units.
pub type Amounts = BTreeMap<String, i64>;

/// Why a pod does not fit. It prints as the kubelet words it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Misfit {
    OutOf { resource: String, requested: i64, used: i64, capacity: i64 },
    NodeAffinity,
    NodeName,
    NodePorts,
    Taint,
}

impl Misfit {
    pub fn reason(&self) -> String {
        match self {
            Self::OutOf { resource, .. } => format!("OutOf{resource}"),
            Self::NodeAffinity => "NodeAffinity".into(),
            Self::NodeName => "NodeName".into(),
            Self::NodePorts => "NodePorts".into(),
            Self::Taint => "TaintToleration".into(),
        }
    }

    /// As kube-scheduler words it, after the number of nodes.
    pub fn to_scheduler(&self) -> String {
        match self {
            Self::OutOf { resource, .. } if resource == PODS => "Too many pods".into(),
            Self::OutOf { resource, .. } => format!("Insufficient {resource}"),
            Self::NodeAffinity => "node(s) didn't match Pod's node affinity/selector".into(),
            Self::NodeName => "node(s) didn't match the requested node name".into(),
            Self::NodePorts => "node(s) didn't have free ports for the requested pod ports".into(),
            Self::Taint => "node(s) had taints that the pod didn't tolerate".into(),
        }
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::OutOf { resource, requested, used, capacity } = self else {
            return write!(out, "Predicate {} failed: {}", self.reason(), self.to_scheduler());
        };
        let figures = format!("requested: {requested}, used: {used}, capacity: {capacity}");
        write!(out, "Node didn't have enough resource: {resource}, {figures}")
    }
}

pub fn amount(list: &ResourceList, resource: &str) -> Option<i64> {
    list.get(resource).map(|quantity| if resource == CPU { quantity.milli() } else { quantity.value() }.max(0))
}

/// What the pod asks of a node: the most that its containers need at one time, and its overhead.
pub fn request(pod: &Pod, resource: &str) -> i64 {
    total(pod, resource, |resources| &resources.requests)
}

/// Like `request`. Containers that have no limit add nothing.
pub fn limit(pod: &Pod, resource: &str) -> i64 {
    Some(total(pod, resource, |resources| &resources.limits)).filter(|sum| *sum > overhead(pod, resource)).unwrap_or(0)
}

fn overhead(pod: &Pod, resource: &str) -> i64 {
    amount(&pod.spec.overhead, resource).unwrap_or(0)
}

fn total(pod: &Pod, resource: &str, side: fn(&ResourceRequirements) -> &ResourceList) -> i64 {
    let own = amount(side(&pod.spec.resources), resource);
    let needed = own.or_else(|| amount(&pod.spec.container_totals(side), resource));
    needed.unwrap_or(0).saturating_add(overhead(pod, resource))
}

/// Checks each resource that `allocatable` names, the usual four first. `others` are the node's unfinished pods.
pub fn fits_resources(pod: &Pod, others: &[&Pod], allocatable: &Amounts) -> Result<(), Misfit> {
    for resource in [PODS, CPU, MEMORY, STORAGE].into_iter().chain(allocatable.keys().map(String::as_str)) {
        let asks = |pod: &Pod| if resource == PODS { 1 } else { request(pod, resource) };
        let (requested @ 1.., Some(&capacity)) = (asks(pod), allocatable.get(resource)) else { continue };
        let used = others.iter().fold(0i64, |sum, other| sum.saturating_add(asks(other)));
        if requested > capacity.saturating_sub(used) {
            return Err(Misfit::OutOf { resource: resource.into(), requested, used, capacity });
        }
    }
    Ok(())
}

/// The node selector, required node affinity and `nodeName`.
pub fn matches_node(pod: &Pod, node_name: &str, labels: &StringMap) -> Result<(), Misfit> {
    let required = pod.spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.required.as_ref());
    if !has_labels(labels, &pod.spec.node_selector) || required.is_some_and(|terms| !terms.matches(node_name, labels)) {
        return Err(Misfit::NodeAffinity);
    }
    if pod.spec.node_name.is_empty() || pod.spec.node_name == node_name { Ok(()) } else { Err(Misfit::NodeName) }
}

pub fn fits_ports(pod: &Pod, others: &[&Pod]) -> Result<(), Misfit> {
    let taken = |port| others.iter().any(|other| other.spec.host_ports().any(|held| held.clashes(port)));
    if pod.spec.host_ports().any(taken) { Err(Misfit::NodePorts) } else { Ok(()) }
}

/// Only taints with one of `effects` count.
pub fn tolerates(pod: &Pod, taints: &[Taint], effects: &[TaintEffect]) -> Result<(), Misfit> {
    let tolerated = |taint| pod.spec.tolerations.iter().any(|toleration| toleration.tolerates(taint));
    let all = taints.iter().all(|taint| !effects.contains(&taint.effect) || tolerated(taint));
    if all { Ok(()) } else { Err(Misfit::Taint) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn pod(spec: Value) -> Pod {
        Pod::from_value(&json!({ "spec": spec })).unwrap()
    }

    fn asking(cpu: &str) -> Value {
        json!({"resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn a_request_is_the_peak_of_a_pods_life() {
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": "2"}}});
        let (one, five) = (asking("1"), asking("5"));
        for (why, spec, want) in [
            ("containers add up", json!({"containers": [one, asking("250m"), {}]}), 1250),
            ("init containers do not", json!({"initContainers": [five, five], "containers": [one]}), 5000),
            ("a sidecar stays", json!({"initContainers": [sidecar], "containers": [one]}), 3000),
            ("beside later init containers", json!({"initContainers": [sidecar, five], "containers": [one]}), 7000),
            ("but not earlier ones", json!({"initContainers": [five, sidecar], "containers": [one]}), 5000),
            ("overhead is added", json!({"containers": [one], "overhead": {"cpu": "10m"}}), 1010),
            ("the pod's own wins", json!({"containers": [one], "resources": {"requests": {"cpu": "4"}}}), 4000),
            ("no overflow", json!({"containers": [asking("9E"), asking("9E")]}), i64::MAX),
        ] {
            assert_eq!(request(&pod(spec), CPU), want, "{why}");
        }
        assert_eq!(limit(&pod(json!({"containers": [one], "overhead": {"cpu": "10m"}})), CPU), 0);
    }

    #[test]
    fn resources_fit_up_to_the_last_unit() {
        let room = Amounts::from([(CPU.into(), 2000), (PODS.into(), 2), ("a.test/x".into(), 0)]);
        let [idle, one, three] = ["0", "1", "3"].map(|cpu| pod(json!({"containers": [asking(cpu)]})));
        let device = pod(json!({"containers": [{"resources": {"requests": {"a.test/x": "1"}}}]}));
        let reason = |pod, others: &[&Pod]| fits_resources(pod, others, &room).err().map(|misfit| misfit.reason());
        assert_eq!(reason(&one, &[&one]), None);
        assert_eq!(reason(&idle, &[&three]), None);
        assert_eq!(reason(&three, &[&idle, &idle]).unwrap(), "OutOfpods");
        assert_eq!(reason(&device, &[]).unwrap(), "OutOfa.test/x");
        assert_eq!(
            fits_resources(&three, &[&one], &room).unwrap_err().to_string(),
            "Node didn't have enough resource: cpu, requested: 3000, used: 1000, capacity: 2000"
        );
    }

    #[test]
    fn ports_clash_on_protocol_number_and_address() {
        let on = |port: Value| pod(json!({"containers": [{"ports": [port]}]}));
        let held = on(json!({"hostPort": 80, "hostIP": "10.0.0.1"}));
        for (port, free) in [
            (json!({"hostPort": 80}), false),
            (json!({"hostPort": 80, "hostIP": "0.0.0.0"}), false),
            (json!({"hostPort": 80, "hostIP": "10.0.0.1"}), false),
            (json!({"hostPort": 80, "hostIP": "10.0.0.2"}), true),
            (json!({"hostPort": 80, "protocol": "UDP"}), true),
            (json!({"hostPort": 81}), true),
            (json!({"containerPort": 80}), true),
        ] {
            assert_eq!(fits_ports(&on(port.clone()), &[&held]).is_ok(), free, "{port}");
        }
    }
}
