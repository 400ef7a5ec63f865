//! What a pod needs of Mesos, whether an offer has it, and the pod as its task then carries it.

use serde_json::Value;

use crate::control::placement::{self, Amounts, CPU, MEMORY, Misfit};
use crate::mesos::resources::{ANY_ROLE, Resources, Size};
use crate::mesos::{EXECUTOR_ID, EXECUTOR_RESOURCES, PREFIX};
use crate::model::{
    Container, FromJson, Object, Pod, Quantity, ResourceList, StringMap, Taint, TaintEffect, items, parse_json, text,
};
use crate::sys::Result;

const ROLES: &str = "k8s.mesosphere.io/roles";
const PORT_MAPPING: &str = "k8s.mesosphere.io/portMapping";
const MIN_MILLI_CPU: i64 = 10;
const MIN_MEMORY_BYTES: i64 = 32 << 20;

/// For a container that names neither a request nor a limit.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    pub cpu: Quantity,
    pub memory: Quantity,
}

impl Default for Defaults {
    fn default() -> Self {
        Self { cpu: Quantity::from_milli(250), memory: Quantity::from_bytes(64 << 20) }
    }
}

/// What the predicates need of a Node.
#[derive(Debug, PartialEq, Eq)]
pub struct NodeView {
    pub labels: StringMap,
    taints: Vec<Taint>,
    /// What Mesos does not account for.
    allocatable: Amounts,
    /// The id and resources of the executor that last ran there.
    pub executor: (String, Resources),
}

impl NodeView {
    pub fn read(node: &Object) -> Self {
        let (value, meta) = (node.to_value(), &node.metadata);
        let mut taints = Vec::<Taint>::read(&value["spec"]["taints"]).unwrap_or_default();
        if value["spec"]["unschedulable"] == true {
            let key = "node.kubernetes.io/unschedulable".into();
            taints.push(Taint { key, effect: TaintEffect::NoSchedule, ..Taint::default() });
        }
        let mut allocatable = Amounts::new();
        for (name, amount) in ResourceList::read(&value["status"]["allocatable"]).unwrap_or_default() {
            if name != CPU && name != MEMORY {
                allocatable.insert(name, amount.value());
            }
        }
        let resources = parse_json(meta.annotation(EXECUTOR_RESOURCES).as_bytes()).unwrap_or_default();
        let executor = (meta.annotation(EXECUTOR_ID).into(), Resources::read(&resources));
        Self { labels: meta.labels.clone(), taints, allocatable, executor }
    }
}

pub struct Demand {
    /// With every limit filled in.
    pod: Pod,
    size: Size,
    roles: Vec<String>,
    /// A rule of the pod's that this scheduler cannot keep.
    pub unsupported: Option<&'static str>,
}

/// The part of an offer that a launch takes.
pub struct Share {
    pub task: Resources,
    /// `None` if one runs there already.
    pub executor: Option<Resources>,
    /// For each port of the pod, in order. Zero for none.
    host_ports: Vec<u16>,
}

fn lists(pod: &Pod) -> [(&'static str, &[Container]); 2] {
    [("initContainers", &pod.spec.init_containers), ("containers", &pod.spec.containers)]
}

/// Each container that holds ports for the pod's whole life, with its list and its place there.
fn lasting(pod: &Pod) -> impl Iterator<Item = (&'static str, usize, &Container)> {
    let all = lists(pod).into_iter().flat_map(|(list, all)| all.iter().enumerate().map(move |(at, it)| (list, at, it)));
    all.filter(|(list, _, container)| *list == "containers" || container.is_sidecar())
}

/// Gives every container a request and a limit, since Mesos must be told what it may use.
pub fn with_limits(pod: &Pod, defaults: Defaults) -> Result<Pod> {
    let mut value = pod.to_value();
    for (name, default, least) in [
        (CPU, defaults.cpu, Quantity::from_milli(MIN_MILLI_CPU)),
        (MEMORY, defaults.memory, Quantity::from_bytes(MIN_MEMORY_BYTES)),
    ] {
        // The pod's own limit bounds all of its containers.
        for (list, containers) in lists(pod).into_iter().filter(|_| !pod.spec.resources.limits.contains_key(name)) {
            for (index, container) in containers.iter().enumerate() {
                let (request, limit) = (container.resources.requests.get(name), container.resources.limits.get(name));
                for (side, amount) in [("requests", request.or(limit)), ("limits", limit.or(request))] {
                    let amount = amount.copied().unwrap_or(default).max(least);
                    value["spec"][list][index]["resources"][side][name] = amount.to_string().into();
                }
            }
        }
    }
    Pod::from_value(&value)
}

impl Demand {
    /// `role` is the framework's, beside `*`.
    pub fn of(pod: &Pod, defaults: Defaults, role: &str) -> Result<Self> {
        let asked = Some(pod.metadata.annotation(ROLES)).filter(|roles| !roles.trim().is_empty()).unwrap_or(ANY_ROLE);
        let roles = asked.split(',').map(str::trim).filter(|asked| [ANY_ROLE, role].contains(asked));
        let (roles, spec) = (Vec::from_iter(roles.map(str::to_owned)), &pod.to_value()["spec"]);
        let requires =
            |kind: &str| !items(&spec["affinity"][kind]["requiredDuringSchedulingIgnoredDuringExecution"]).is_empty();
        let spreads = items(&spec["topologySpreadConstraints"])
            .iter()
            .any(|rule| text(&rule["whenUnsatisfiable"]) == "DoNotSchedule");
        let is_free = pod.spec.node_name.is_empty();
        let unsupported = [
            (roles.is_empty(), "its annotation k8s.mesosphere.io/roles names neither * nor this framework's role"),
            (is_free && requires("podAffinity"), "required spec.affinity.podAffinity is not implemented"),
            (is_free && requires("podAntiAffinity"), "required spec.affinity.podAntiAffinity is not implemented"),
            (is_free && spreads, "spec.topologySpreadConstraints with DoNotSchedule is not implemented"),
        ];
        let unsupported = unsupported.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why);
        let pod = with_limits(pod, defaults)?;
        Ok(Self { size: Size::limits_of(&pod), pod, roles, unsupported })
    }

    /// `executor` is what one needs, unless one runs there. The error completes the words "an offer".
    pub fn fit(
        &self,
        host: &str,
        node: &NodeView,
        offered: &Resources,
        executor: Option<Size>,
    ) -> Result<Share, String> {
        let (pod, roles) = (&self.pod, &self.roles);
        // As in Kubernetes, a pod that names its node is past the scheduler's taints.
        let effects = [TaintEffect::NoExecute, TaintEffect::NoSchedule];
        let effects = if pod.spec.node_name.is_empty() { &effects[..] } else { &effects[..1] };
        match placement::matches_node(pod, host, &node.labels).and(placement::tolerates(pod, &node.taints, effects)) {
            Ok(()) => {}
            Err(Misfit::Taint) => return Err("came from a node with a taint that the pod does not tolerate".into()),
            Err(_) => return Err("did not match the pod's node affinity/selector".into()),
        }
        let mut left = offered.clone();
        let mut task = left.take(self.size, roles).map_err(|short| format!("had insufficient {short}"))?;

        let ports = || lasting(pod).flat_map(|(.., container)| &container.ports).map(|port| port.host_port);
        let mut host_ports = Vec::from_iter(ports());
        for (index, port) in ports().enumerate().filter(|(_, port)| *port != 0) {
            // Mesos knows no protocols, so a number is claimed once.
            if !ports().take(index).any(|earlier| earlier == port) {
                left.take_port(port, roles, &mut task).ok_or_else(|| format!("lacked host port {port}"))?;
            }
        }
        if pod.metadata.labels.get(PORT_MAPPING).is_none_or(|mapping| mapping != "fixed") {
            for port in host_ports.iter_mut().filter(|port| **port == 0) {
                *port = left.take_port(0, roles, &mut task).ok_or("had too few free ports")?;
            }
        }
        let executor = executor.map(|size| left.take(size, roles)).transpose();
        let executor = executor.map_err(|short| format!("had insufficient {short} for the pod and an executor"))?;
        Ok(Share { task, executor, host_ports })
    }

    /// The node would refuse a pod beyond its number of pods, its storage or its extended resources.
    pub fn fit_beside(&self, node: &NodeView, others: &[&Pod]) -> Result<(), String> {
        let mut room = node.allocatable.clone();
        let asked = self.pod.all_containers().flat_map(|container| container.resources.requests.keys());
        for extended in asked.filter(|name| name.contains('/')) {
            room.entry(extended.clone()).or_insert(0);
        }
        match placement::fits_resources(&self.pod, others, &room) {
            Err(Misfit::OutOf { resource, .. }) => Err(format!("came from a node with insufficient {resource}")),
            _ => Ok(()),
        }
    }

    /// The task's data.
    pub fn launched(&self, share: &Share, annotations: &[(&str, &str)]) -> Value {
        let (mut value, mut host_ports) = (self.pod.to_value(), share.host_ports.iter());
        (value["apiVersion"], value["kind"]) = ("v1".into(), "Pod".into());
        for (key, text) in annotations {
            value["metadata"]["annotations"][*key] = (*text).into();
        }
        for (list, index, container) in lasting(&self.pod) {
            for ((at, port), &host_port) in
                container.ports.iter().enumerate().zip(&mut host_ports).filter(|(_, port)| **port != 0)
            {
                value["spec"][list][index]["ports"][at]["hostPort"] = host_port.into();
                let by_number = format!("{PREFIX}port_{}_{}", port.protocol, port.container_port);
                let by_name =
                    (!port.name.is_empty()).then(|| format!("{PREFIX}portName_{}_{}", port.protocol, port.name));
                for key in by_name.into_iter().chain([by_number]) {
                    value["metadata"]["annotations"][key.as_str()] = host_port.to_string().into();
                }
            }
        }
        value
    }
}
