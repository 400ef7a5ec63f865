//! The task registry: which pod each task stands for, and so which of the pods bound to this node may run.
//!
//! No I/O and no clock. It asks for its calls to the API, and is told their answers.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::request::{Request, Verb, address_of};
use super::{Agenda, BINDING_HOST, TASK_ID};
use crate::api::{Failure, Reply};
use crate::config::Op;
use crate::model::{Container, Object, Pod, ToJson};
use crate::sys::clock::Uptime;

const BINDING_FAILURE: &str = "create-binding-failure";
const ANNOTATION_FAILURE: &str = "annotation-update-failure";
const WRONG_AGENT: &str = "pod-for-wrong-slave-failure";

/// How long the watch has to show a pod before the server is asked whether it still exists.
const WATCH_LAG: Duration = Duration::from_secs(5);
/// For a bind that got no answer.
const MAX_REREADS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Bound,
    Updated,
    Deleted,
    IncompatibleUpdate,
}

pub struct Event {
    pub change: Change,
    pub task: String,
    pub pod: Arc<Pod>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    UnknownTask,
    UnsupportedUpdate,
}

pub struct Registry {
    node: String,
    entries: Vec<Entry>,
    /// Its reader empties it after every input, so it needs no bound and nobody waits on it.
    events: VecDeque<Event>,
}

struct Entry {
    task: String,
    pod: Arc<Pod>,
    stage: Stage,
    /// The watch has shown the pod as this task's.
    seen: bool,
    /// When to ask the server for the pod.
    read_at: Option<Uptime>,
    /// The pod is to stop, whatever the server says of it, with this grace period or else its own.
    stop: Option<Option<i64>>,
}

enum Stage {
    /// What the watch says meanwhile is held until `Bound` has been sent.
    Binding {
        held: Option<Arc<Pod>>,
        removed: bool,
        rereads: u32,
    },
    Bound,
    /// The task is over. Its pod stays on the node, for its status and logs, until it leaves the server.
    Retired,
}

impl Registry {
    pub fn new(node: &str) -> Self {
        Self { node: node.into(), entries: Vec::new(), events: VecDeque::new() }
    }

    /// Records the task, and gives the write whose answer `answered` must get.
    pub fn bind(&mut self, task: &str, pod: Arc<Pod>) -> Result<Request, &'static str> {
        let (meta, preset) = (&pod.metadata, pod.spec.node_name.as_str());
        let is_repeat = self.entries.iter().any(|entry| entry.task == task || entry.pod.metadata.uid == meta.uid);
        if meta.annotation(TASK_ID) != task || is_repeat {
            return Err(BINDING_FAILURE);
        }
        if self.node != if preset.is_empty() { meta.annotation(BINDING_HOST) } else { preset } {
            return Err(WRONG_AGENT);
        }
        let metadata =
            object! {"name": meta.name.as_str(), "uid": meta.uid.as_str(), "annotations": meta.annotations.to_value()};
        let request = if preset.is_empty() {
            let target = object! {"kind": "Node", "name": self.node.as_str()};
            let body = object! {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target};
            Request { verb: Verb::Create, at: address_of(&pod).sub("binding"), body }
        } else {
            Request { verb: Verb::Patch, at: address_of(&pod), body: object! {"metadata": metadata} }
        };
        let stage = Stage::Binding { held: None, removed: false, rereads: 0 };
        self.entries.push(Entry { task: task.into(), pod, stage, seen: false, read_at: None, stop: None });
        Ok(request)
    }

    /// Takes the answer to a request from `bind` or `poll`. An error means that the bind has failed.
    pub fn answered(
        &mut self,
        task: &str,
        verb: Verb,
        reply: &Reply<Option<Object>>,
        now: Uptime,
    ) -> Result<(), &'static str> {
        let Some(entry) = self.entries.iter_mut().find(|entry| entry.task == task) else { return Ok(()) };
        // `None` if the answer does not tell.
        let is_ours = match reply {
            Ok(Some(found)) if verb == Verb::Get => Some(
                found.metadata.uid == entry.pod.metadata.uid
                    && found.metadata.annotation(TASK_ID) == task
                    && found.to_value()["spec"]["nodeName"] == self.node.as_str(),
            ),
            Ok(_) => Some(true),
            Err(failure) if verb == Verb::Get => (failure.code == Failure::NOT_FOUND).then_some(false),
            Err(failure) => failure.is_refusal().then_some(false),
        };
        let Stage::Binding { held, removed, rereads } = &mut entry.stage else {
            match is_ours {
                Some(false) => drop(self.remove(task)),
                Some(true) if entry.seen => {}
                _ => entry.read_at = Some(now + WATCH_LAG),
            }
            return Ok(());
        };
        if is_ours == Some(true) || held.is_some() {
            let (held, removed) = (held.take(), *removed);
            (entry.stage, entry.read_at) = (Stage::Bound, Some(now + WATCH_LAG));
            self.events.push_back(entry.event(Change::Bound));
            if let Some(pod) = held {
                let _ = self.update(&pod);
            }
            if removed {
                let _ = self.remove(task);
            }
        } else if is_ours.is_none() && *rereads < MAX_REREADS {
            entry.read_at = Some(now + Duration::from_secs((*rereads).into()));
            *rereads += 1;
        } else {
            let failure = if entry.pod.spec.node_name.is_empty() { BINDING_FAILURE } else { ANNOTATION_FAILURE };
            self.entries.retain(|entry| entry.task != task);
            return Err(failure);
        }
        Ok(())
    }

    pub fn update(&mut self, pod: &Arc<Pod>) -> Result<(), Refusal> {
        let entry = self.entries.iter_mut().find(|entry| entry.owns(pod)).ok_or(Refusal::UnknownTask)?;
        if let Stage::Binding { held, .. } = &mut entry.stage {
            *held = Some(pod.clone());
            return Ok(());
        }
        let is_first = !std::mem::replace(&mut entry.seen, true);
        entry.read_at = None;
        let Some(pod) = with_grants(pod, &entry.pod) else {
            self.events.push_back(Event { pod: pod.clone(), ..entry.event(Change::IncompatibleUpdate) });
            return Err(Refusal::UnsupportedUpdate);
        };
        if is_first || pod.json() != entry.pod.json() {
            entry.pod = Arc::new(pod);
            self.events.push_back(entry.event(Change::Updated));
        }
        Ok(())
    }

    pub fn remove(&mut self, task: &str) -> Result<(), Refusal> {
        let at = self.entries.iter().position(|entry| entry.task == task).ok_or(Refusal::UnknownTask)?;
        match &mut self.entries[at].stage {
            Stage::Binding { removed, .. } => *removed = true,
            _ => self.events.push_back(self.entries.remove(at).event(Change::Deleted)),
        }
        Ok(())
    }

    /// Takes what the `api` source would have sent to the merge.
    pub fn watched(&mut self, op: Op, pods: &[Arc<Pod>], now: Uptime) {
        if op == Op::Set {
            // A list may be older than a bind, so absence from it is only a reason to ask.
            for entry in self.entries.iter_mut().filter(|entry| !matches!(entry.stage, Stage::Binding { .. })) {
                entry.read_at = Some(now);
            }
        }
        for pod in pods {
            if op == Op::Remove || self.update(pod) == Err(Refusal::UnknownTask) {
                // A pod that named its node is shown here before it has its task's annotation.
                let has_left =
                    |entry: &&Entry| entry.pod.metadata.uid == pod.metadata.uid && (op == Op::Remove || entry.seen);
                if let Some(task) = self.entries.iter().find(has_left).map(|entry| entry.task.clone()) {
                    let _ = self.remove(&task);
                }
            }
        }
    }

    /// The reads that are due, each with its task.
    pub fn poll(&mut self, agenda: &mut Agenda) -> Vec<(String, Request)> {
        let mut reads = Vec::new();
        for entry in self.entries.iter_mut().filter(|entry| agenda.is_due(entry.read_at)) {
            entry.read_at = None;
            reads.push((entry.task.clone(), Request::get(address_of(&entry.pod))));
        }
        reads
    }

    pub fn stop(&mut self, task: &str, grace_seconds: Option<i64>) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.task == task) {
            entry.stop = Some(grace_seconds);
        }
    }

    pub fn retire(&mut self, task: &str) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.task == task) {
            entry.stage = Stage::Retired;
        }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn pod(&self, task: &str) -> Option<&Arc<Pod>> {
        self.entries.iter().find(|entry| entry.task == task).map(|entry| &entry.pod)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.iter().all(|entry| matches!(entry.stage, Stage::Retired))
    }

    /// The whole list for the merge.
    pub fn pods(&self) -> Vec<Arc<Pod>> {
        let seen = self.entries.iter().filter(|entry| entry.seen);
        seen.map(|entry| entry.stop.and_then(|grace| stopping(&entry.pod, grace)).unwrap_or(entry.pod.clone()))
            .collect()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.events.clear();
    }
}

impl Entry {
    fn owns(&self, pod: &Pod) -> bool {
        pod.metadata.annotation(TASK_ID) == self.task && pod.metadata.uid == self.pod.metadata.uid
    }

    fn event(&self, change: Change) -> Event {
        Event { change, task: self.task.clone(), pod: self.pod.clone() }
    }
}

/// The server's pod with the host ports and limits that exist only in the task's copy. `None` if their containers differ.
fn with_grants(pod: &Pod, stored: &Pod) -> Option<Pod> {
    let (mut value, mut grants) = (pod.to_value(), stored.to_value());
    let lists: [(&str, &[Container], &[Container]); 2] = [
        ("initContainers", &pod.spec.init_containers, &stored.spec.init_containers),
        ("containers", &pod.spec.containers, &stored.spec.containers),
    ];
    for (list, new, old) in lists {
        if new.len() != old.len() {
            return None;
        }
        for (index, container) in new.iter().enumerate() {
            let granted = &mut grants["spec"][list][old.iter().position(|old| old.name == container.name)?];
            let container = value["spec"][list][index].as_object_mut()?;
            for field in ["ports", "resources"] {
                match granted.get_mut(field).map(Value::take) {
                    Some(grant) => container.insert(field.into(), grant),
                    None => container.remove(field),
                };
            }
        }
    }
    Pod::from_value(&value).ok()
}

/// The pod as it would be once the server had heard of its deletion.
fn stopping(pod: &Pod, grace_seconds: Option<i64>) -> Option<Arc<Pod>> {
    let (mut value, meta) = (pod.to_value(), &pod.metadata);
    // The node counts the grace period from when it hears of it, so any time will do.
    let since = meta.deletion_timestamp.or(meta.creation_timestamp).unwrap_or_default();
    value["metadata"]["deletionTimestamp"] = since.to_string().into();
    value["metadata"]["deletionGracePeriodSeconds"] = grace_seconds.or(meta.deletion_grace_period_seconds).into();
    Pod::from_value(&value).ok().map(Arc::new)
}
