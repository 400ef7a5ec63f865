//! Each node with the pods on it, read once as they change, so that a sync parses next to nothing.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use crate::control::placement::{Amounts, amount};
use crate::control::workload::{Condition, Conditions, Member};
use crate::model::{FromJson, Object, Pod, ResourceList, StringMap, Taint};
use crate::sys::Result;

/// While one of these holds, a node gets no new pod.
const PRESSURES: [&str; 3] = ["OutOfDisk", "MemoryPressure", "DiskPressure"];

/// All that a decision may depend on. A heartbeat changes none of it.
#[derive(Debug, PartialEq, Eq)]
pub struct Node {
    pub labels: StringMap,
    pub taints: Vec<Taint>,
    pub allocatable: Amounts,
    pub pressure: Option<&'static str>,
}

impl Node {
    fn read(object: &Object) -> Result<Self> {
        let value = object.to_value();
        let (listed, mut allocatable) = (ResourceList::read(&value["status"]["allocatable"])?, Amounts::new());
        for name in listed.keys() {
            allocatable.insert(name.clone(), amount(&listed, name).unwrap_or(0));
        }
        let conditions = Vec::<Condition>::read(&value["status"]["conditions"])?;
        Ok(Self {
            labels: object.metadata.labels.clone(),
            taints: FromJson::read(&value["spec"]["taints"])?,
            allocatable,
            pressure: PRESSURES.into_iter().rfind(|kind| conditions.holds(kind)),
        })
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Gone,
    Unreadable,
    Known(Node),
}

pub struct Tenant {
    pub member: Member,
    /// The whole pod, if it holds host ports, which count on every sync and not only before a create.
    pub holder: Option<Box<Pod>>,
}

#[derive(Default)]
pub struct Site {
    pub node: Presence,
    pub tenants: Vec<Tenant>,
    /// A set is waiting for a pod here to make way.
    pub is_crowded: Cell<bool>,
}

#[derive(Default)]
pub struct Sites(pub BTreeMap<String, Site>);

impl Sites {
    /// Tells whether any set's decision may have changed.
    pub fn set_node(&mut self, name: &str, node: Option<&Object>) -> bool {
        let node = node.map_or(Presence::Gone, |node| Node::read(node).map_or(Presence::Unreadable, Presence::Known));
        let site = self.0.entry(name.into()).or_default();
        let has_changed = site.node != node;
        site.node = node;
        self.tidy(name);
        has_changed
    }

    /// Tells whether the decision of a set that does not own the pod may have changed.
    pub fn set_pod(&mut self, old: Option<&Object>, new: Option<Rc<Object>>) -> bool {
        // What others notice of a pod: where it is, whether it still counts there, and its spec.
        let mark =
            |node: &str, pod: &Member| (node.to_owned(), pod.phase.is_terminal(), pod.object.metadata.generation);
        let (mut before, mut after, mut holds_ports) = (None, None, false);
        if let Some(old) = old {
            let value = old.to_value();
            let node = node_of(&value);
            if let Some(Site { tenants, .. }) = self.0.get_mut(node)
                && let Some(at) = tenants.iter().position(|it| it.member.object.metadata.uid == old.metadata.uid)
            {
                let tenant = tenants.swap_remove(at);
                (before, holds_ports) = (Some(mark(node, &tenant.member)), tenant.holder.is_some());
            }
        }
        if let Some(new) = new {
            let value = new.to_value();
            let may_hold = new.json().contains("\"hostPort\"");
            let (node, member) = (node_of(&value), Member::with_value(new, &value));
            let holder = (may_hold && member.is_bound && !member.phase.is_terminal()).then(|| Pod::from_value(&value));
            let holder = holder.and_then(Result::ok).filter(|pod| pod.spec.host_ports().next().is_some()).map(Box::new);
            if !node.is_empty() {
                (after, holds_ports) = (Some(mark(node, &member)), holds_ports || holder.is_some());
                self.0.entry(node.into()).or_default().tenants.push(Tenant { member, holder });
            }
        }
        let Some((node, ..)) = before.as_ref().filter(|_| before != after) else {
            return holds_ports && before != after;
        };
        let was_crowded = self.0.get(node).is_some_and(|site| site.is_crowded.take());
        self.tidy(node);
        holds_ports || was_crowded
    }

    fn tidy(&mut self, name: &str) {
        if self.0.get(name).is_some_and(|site| site.node == Presence::Gone && site.tenants.is_empty()) {
            self.0.remove(name);
        }
    }
}

/// Where the pod is bound, or else the one node that its affinity allows, which is how Kubernetes aims a daemon pod.
fn node_of(pod: &Value) -> &str {
    let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = required["nodeSelectorTerms"].as_array().into_iter().flatten();
    let mut rules = terms.filter_map(|term| term["matchFields"].as_array()).flatten();
    let aim = rules.find(|rule| rule["key"] == "metadata.name" && rule["operator"] == "In");
    let aim = aim.filter(|rule| rule["values"][1].is_null()).and_then(|rule| rule["values"][0].as_str());
    pod["spec"]["nodeName"].as_str().filter(|name| !name.is_empty()).or(aim).unwrap_or_default()
}
