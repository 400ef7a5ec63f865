//! The node's recent events: merged, bounded and kept in RAM, where a sender may pick them up.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use async_channel::{Receiver, Sender};
use serde_json::{Value, json};

use crate::model::{Object, Pod};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{printable, random_u64};

const MAX_EVENTS: usize = 512;
const MAX_MESSAGE_BYTES: usize = 2048;
/// After this many different messages for one subject and reason within the window, the rest share one event.
const MAX_SIMILAR: usize = 9;
const SIMILAR_WINDOW: Duration = Duration::from_secs(600);
const COMBINED: &str = "(combined from similar events): ";

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    kind: String,
    namespace: String,
    name: String,
    uid: String,
    field_path: String,
}

impl Subject {
    pub fn named(kind: &str, namespace: &str, name: &str) -> Self {
        let (uid, field_path) = Default::default();
        Self { kind: kind.into(), namespace: namespace.into(), name: name.into(), uid, field_path }
    }

    pub fn object(Object { kind, metadata, .. }: &Object) -> Self {
        Self { uid: metadata.uid.clone(), ..Self::named(kind, &metadata.namespace, &metadata.name) }
    }

    /// `kubectl describe` looks for a node's events under its name in place of a uid.
    pub fn node(name: &str) -> Self {
        Self { uid: name.into(), ..Self::named("Node", "", name) }
    }

    /// `kubectl describe` looks for a static pod's events under the hash that its mirror carries.
    pub fn pod(pod: &Pod) -> Self {
        let uid = if pod.is_static() { pod.key() } else { pod.metadata.uid.clone() };
        Self { uid, ..Self::named("Pod", &pod.metadata.namespace, &pod.metadata.name) }
    }

    pub fn container(pod: &Pod, name: &str) -> Self {
        let list = if pod.spec.init_containers.iter().any(|container| container.name == name) {
            "initContainers"
        } else if pod.spec.ephemeral_containers.iter().any(|container| container.name == name) {
            "ephemeralContainers"
        } else {
            "containers"
        };
        Self { field_path: format!("spec.{list}{{{name}}}"), ..Self::pod(pod) }
    }

    fn describe(&self) -> String {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        format!("{} {}{slash}{}", self.kind.to_lowercase(), self.namespace, self.name)
    }
}

struct Entry {
    id: u64,
    subject: Subject,
    warning: bool,
    reason: Box<str>,
    message: String,
    count: u32,
    /// The count when a sender last dealt with it.
    handled: u32,
    /// The API holds it, so a repeat is a patch.
    stored: bool,
    first: Timestamp,
    last: Timestamp,
    last_uptime: Uptime,
    /// Its place in the sender's queue, which a repeat must not lose, or a backlog would keep it out for ever.
    queued: Uptime,
}

/// An event that has occurred since a sender last dealt with it.
pub struct Unsent {
    pub event: Value,
    pub stored: bool,
    pub recorded: Uptime,
    id: u64,
    count: u32,
}

#[derive(Clone)]
pub struct Recorder(Rc<Shared>);

struct Shared {
    node_name: String,
    /// The least recent first.
    ring: RefCell<VecDeque<Entry>>,
    recorded: (Sender<()>, Receiver<()>),
}

impl Recorder {
    pub fn new(node_name: &str) -> Self {
        Self(Rc::new(Shared {
            node_name: node_name.into(),
            ring: RefCell::default(),
            recorded: async_channel::bounded(1),
        }))
    }

    pub fn normal(&self, subject: &Subject, reason: &str, message: String) {
        self.record(subject, false, reason, message, Uptime::now());
    }

    pub fn warning(&self, subject: &Subject, reason: &str, message: String) {
        self.record(subject, true, reason, message, Uptime::now());
    }

    fn record(&self, subject: &Subject, warning: bool, reason: &str, mut message: String, now: Uptime) {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.shrink_to_fit();
        let mut ring = self.0.ring.borrow_mut();
        let alike = |entry: &Entry| *entry.reason == *reason && entry.warning == warning && entry.subject == *subject;
        let mut known = ring.iter().position(|entry| alike(entry) && entry.message == message);
        let recent = |entry: &&Entry| alike(entry) && now.since(entry.last_uptime) < SIMILAR_WINDOW;
        if known.is_none() && ring.iter().filter(recent).count() >= MAX_SIMILAR {
            message.insert_str(0, COMBINED);
            known = ring.iter().position(|entry| alike(entry) && entry.message.starts_with(COMBINED));
        }
        let last = Timestamp::now();
        let entry = match known.and_then(|at| ring.remove(at)) {
            Some(entry) => {
                let queued = if entry.handled == entry.count { now } else { entry.queued };
                Entry { message, count: entry.count.saturating_add(1), last, last_uptime: now, queued, ..entry }
            }
            None => {
                let level = if warning { log::Level::Warn } else { log::Level::Info };
                log::log!(level, "{}", printable(&format!("{}: {reason}: {message}", subject.describe())));
                Entry {
                    id: event_id(last),
                    subject: subject.clone(),
                    warning,
                    reason: reason.into(),
                    message,
                    count: 1,
                    handled: 0,
                    stored: false,
                    first: last,
                    last,
                    last_uptime: now,
                    queued: now,
                }
            }
        };
        if ring.len() == MAX_EVENTS {
            ring.pop_front();
        }
        ring.push_back(entry);
        let _ = self.0.recorded.0.try_send(());
    }

    /// v1 Events, the least recent first.
    pub fn list(&self) -> Vec<Value> {
        self.0.ring.borrow().iter().map(|entry| self.event(entry)).collect()
    }

    /// Waits for an event to send, and offers the same one until it is `handled`. There is one sender.
    pub async fn unsent(&self) -> Unsent {
        loop {
            if let Some(entry) = self
                .0
                .ring
                .borrow()
                .iter()
                .filter(|entry| entry.handled != entry.count)
                .min_by_key(|entry| entry.queued)
            {
                let &Entry { stored, last_uptime: recorded, id, count, .. } = entry;
                return Unsent { event: self.event(entry), stored, recorded, id, count };
            }
            let _ = self.0.recorded.1.recv().await;
        }
    }

    pub fn handled(&self, unsent: &Unsent, stored: bool) {
        if let Some(entry) = self.0.ring.borrow_mut().iter_mut().find(|entry| entry.id == unsent.id) {
            (entry.handled, entry.stored, entry.queued) = (unsent.count, stored, entry.last_uptime);
        }
    }

    fn event(&self, entry: &Entry) -> Value {
        let Subject { kind, namespace, name, uid, field_path } = &entry.subject;
        let (api_version, component) = match kind.as_str() {
            "DaemonSet" => ("apps/v1", "daemonset-controller"),
            "Deployment" => ("apps/v1", "deployment-controller"),
            "ReplicaSet" => ("apps/v1", "replicaset-controller"),
            "CronJob" => ("batch/v1", "cronjob-controller"),
            "Job" => ("batch/v1", "job-controller"),
            _ if matches!(&*entry.reason, "Scheduled" | "FailedScheduling") => ("v1", "scheduler"),
            _ => ("v1", "kubelet"),
        };
        let mut involved = json!({"apiVersion": api_version, "kind": kind.as_str(), "name": name.as_str()});
        for (key, value) in [("namespace", namespace), ("uid", uid), ("fieldPath", field_path)] {
            if !value.is_empty() {
                involved[key] = value.as_str().into();
            }
        }
        // The subject may be a pod that was refused for its name.
        let stem = name.chars().take(200).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
        let stem = String::from_iter(stem);
        let stem = Some(stem.trim_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("event");
        let node = self.0.node_name.as_str();
        let mut event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "name": format!("{stem}.{:016x}", entry.id),
                "namespace": if namespace.is_empty() { "default" } else { namespace },
            },
            "type": if entry.warning { "Warning" } else { "Normal" },
            "reason": entry.reason,
            "message": entry.message.as_str(),
            "count": entry.count,
            "firstTimestamp": entry.first.to_string(),
            "lastTimestamp": entry.last.to_string(),
            "source": {"component": component, "host": node},
            "reportingComponent": component,
            "reportingInstance": node,
        });
        event["involvedObject"] = involved;
        event
    }
}

/// Names sort by time, as listings expect. The random part keeps boards that all boot in 1970 apart.
fn event_id(time: Timestamp) -> u64 {
    let nanos = time.seconds.unsigned_abs().wrapping_mul(1_000_000_000).wrapping_add(time.nanos.into());
    nanos.wrapping_add(random_u64() % 256)
}

#[cfg(test)]
mod tests {
    use smol::future::{block_on, poll_once};

    use super::*;

    fn summary(recorder: &Recorder) -> Vec<String> {
        recorder
            .list()
            .iter()
            .map(|event| format!("{} x{}", event["message"].as_str().unwrap(), event["count"]))
            .collect()
    }

    #[test]
    fn a_repeat_is_counted_and_offered_again() {
        let (recorder, node) = (Recorder::new("n"), Subject::node("n"));
        recorder.normal(&node, "Starting", "a".into());
        let first = block_on(recorder.unsent());
        recorder.normal(&node, "Starting", "a".into());
        recorder.handled(&first, true);
        let second = block_on(recorder.unsent());
        assert_eq!((first.stored, second.stored), (false, true));
        assert_eq!(first.event["metadata"], second.event["metadata"]);
        recorder.handled(&second, true);
        assert!(block_on(poll_once(recorder.unsent())).is_none());
        assert_eq!(summary(&recorder), ["a x2"]);
    }

    #[test]
    fn a_repeat_keeps_its_place_in_the_queue() {
        let (recorder, node) = (Recorder::new("n"), Subject::node("n"));
        for (time, message) in [(1, "a"), (2, "b"), (3, "a")] {
            recorder.record(&node, true, "Failed", message.into(), Uptime(time));
        }
        assert_eq!(block_on(recorder.unsent()).event["message"], "a");
    }

    #[test]
    fn similar_messages_are_combined_until_they_pause() {
        let (recorder, node) = (Recorder::new("n"), Subject::node("n"));
        for n in 0..30 {
            recorder.record(&node, true, "Unhealthy", format!("try {n}"), Uptime(0));
        }
        recorder.record(&node, true, "Unhealthy", "later".into(), Uptime(0) + SIMILAR_WINDOW);
        assert_eq!(summary(&recorder)[8..], ["try 8 x1", "(combined from similar events): try 29 x21", "later x1"]);
    }

    #[test]
    fn the_ring_and_each_message_are_bounded() {
        let recorder = Recorder::new("n");
        for n in 0..MAX_EVENTS + 5 {
            recorder.normal(&Subject::named("Pod", "x", &format!("Bad name {n}!")), "Big", "\u{20ac}".repeat(1000));
        }
        let events = recorder.list();
        assert_eq!(events.len(), MAX_EVENTS);
        assert!(events[0]["metadata"]["name"].as_str().unwrap().starts_with("bad-name-5."));
        assert_eq!(events[0]["message"].as_str().unwrap().len(), 2046);
    }
}
