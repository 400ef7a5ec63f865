//! Decides what one source's input means for the consumer.
//!
//! No I/O and no clock: the shell supplies `now`, records the skips and delivers the messages.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{CONFIG_HASH, CONFIG_MIRROR, CONFIG_SOURCE, ObjectMeta, Pod, defaults, validate};
use crate::sys::clock::Timestamp;

const CONFIG_SEEN: &str = "kubernetes.io/config.seen";
/// The node's own annotations. They are never compared, and their stored values survive updates.
pub const LOCAL_ANNOTATIONS: [&str; 3] = [CONFIG_SOURCE, CONFIG_SEEN, CONFIG_MIRROR];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `Remove`, `Add`, `Update`, `Delete`, `Reconcile`, in that order.
    Incremental,
    /// `Update`, then a `Set` if a pod came or went.
    #[cfg_attr(not(test), expect(dead_code, reason = "the node consumes only incremental messages"))]
    SnapshotAndUpdates,
    /// A `Set` for any change.
    #[cfg_attr(not(test), expect(dead_code, reason = "the node consumes only incremental messages"))]
    Snapshot,
}

/// From a source, every op but `Remove` and `Set` means "insert or compare".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Add,
    Update,
    /// The pod is gone from its source.
    Remove,
    /// An update of a pod that has a deletion timestamp.
    Delete,
    /// Only the status differs.
    Reconcile,
    /// From a source, its whole list. To the consumer, the pods of all sources.
    Set,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub op: Op,
    /// The source whose input caused it.
    #[cfg_attr(not(test), expect(dead_code, reason = "the node reads the source from each pod"))]
    pub source: &'static str,
    /// By source, then by full name.
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Default)]
pub struct Outcome {
    pub messages: Vec<Message>,
    /// Pods that were left out, each with the text of its event.
    pub skipped: Vec<(Arc<Pod>, String)>,
}

/// By full name.
type Pods = BTreeMap<String, Arc<Pod>>;

struct SourceState {
    name: &'static str,
    seen: bool,
    pods: Pods,
}

pub struct Merge {
    mode: Mode,
    /// By name.
    sources: Vec<SourceState>,
}

#[derive(Default)]
struct Changes {
    removed: Pods,
    added: Pods,
    updated: Pods,
    deleted: Pods,
    reconciled: Pods,
}

#[derive(Clone, Copy, PartialEq)]
enum Difference {
    None,
    Status,
    Update,
    /// Another pod altogether, even if it has a stored pod's name.
    New,
}

impl Merge {
    pub fn new(mode: Mode) -> Self {
        Self { mode, sources: Vec::new() }
    }

    pub fn register(&mut self, name: &'static str) -> usize {
        self.sources.binary_search_by_key(&name, |source| source.name).unwrap_or_else(|at| {
            self.sources.insert(at, SourceState { name, seen: false, pods: Pods::new() });
            at
        })
    }

    pub fn seen_all(&self) -> bool {
        self.sources.iter().all(|source| source.seen)
    }

    pub fn snapshot(&self, source: &'static str) -> Message {
        let pods = self.sources.iter().flat_map(|source| source.pods.values().cloned()).collect();
        Message { op: Op::Set, source, pods }
    }

    pub fn stored_copy(&self, source: &str, pod: &Pod) -> Option<&Arc<Pod>> {
        let pods = &self.sources.iter().find(|state| state.name == source)?.pods;
        pods.get(&pod.full_name()).filter(|stored| is_same_pod(stored, pod))
    }

    pub fn apply(&mut self, source: &'static str, op: Op, pods: Vec<Arc<Pod>>, now: Timestamp) -> Outcome {
        let at = self.register(source);
        let state = &mut self.sources[at];
        let (mut changes, mut skipped) = (Changes::default(), Vec::new());
        // What this input names, as it will be stored.
        let mut named = Pods::new();
        for pod in pods {
            let name = pod.full_name();
            if op == Op::Remove {
                changes.removed.extend(state.pods.remove_entry(&name));
            } else if let Err(cause) = state.take_in(&pod, name, &mut named, &mut changes, now) {
                let message = format!("pod {} from source {source} is ignored: {cause}", describe(&pod.metadata));
                skipped.push((pod, message));
            }
        }
        let first_set = op == Op::Set && !std::mem::replace(&mut state.seen, true);
        if op == Op::Set {
            // `take_in` has moved every pod that is still wanted.
            changes.removed.extend(std::mem::replace(&mut state.pods, named));
        } else {
            state.pods.extend(named);
        }
        Outcome { messages: self.messages(source, changes, first_set), skipped }
    }

    fn messages(&self, source: &'static str, changes: Changes, first_set: bool) -> Vec<Message> {
        let Changes { removed, added, mut updated, deleted, reconciled } = changes;
        let came_or_went = !removed.is_empty() || !added.is_empty();
        let (lists, snapshot) = match self.mode {
            Mode::Incremental => {
                let ops = [Op::Remove, Op::Add, Op::Update, Op::Delete, Op::Reconcile];
                (ops.into_iter().zip([removed, added, updated, deleted, reconciled]).collect(), false)
            }
            Mode::SnapshotAndUpdates => {
                updated.extend(deleted);
                (vec![(Op::Update, updated)], came_or_went)
            }
            Mode::Snapshot => (Vec::new(), came_or_went || !updated.is_empty() || !deleted.is_empty()),
        };
        let mut messages = Vec::new();
        for (op, pods) in lists.into_iter().filter(|(_, pods)| !pods.is_empty()) {
            messages.push(Message { op, source, pods: pods.into_values().collect() });
        }
        // The consumer must wake to learn that a source has been seen.
        let wake = first_set && messages.is_empty();
        if wake && self.mode == Mode::Incremental {
            messages.push(Message { op: Op::Add, source, pods: Vec::new() });
        } else if wake || snapshot {
            messages.push(self.snapshot(source));
        }
        messages
    }
}

impl SourceState {
    /// Moves the pod's place from `self.pods` to `named`, or says why the pod is skipped.
    fn take_in(
        &mut self,
        pod: &Arc<Pod>,
        name: String,
        named: &mut Pods,
        changes: &mut Changes,
        now: Timestamp,
    ) -> Result<(), String> {
        let stored = self.pods.get(&name);
        let difference = stored.map_or(Difference::New, |stored| compare(stored, pod));
        if matches!(difference, Difference::New | Difference::Update) {
            check(pod, self.name)?;
        }
        if named.contains_key(&name) {
            return Err("an earlier pod has the same name".into());
        }
        let current = match (difference, stored) {
            (Difference::None, Some(stored)) => stored.clone(),
            (Difference::Status | Difference::Update, Some(stored)) => {
                annotate(pod, &LOCAL_ANNOTATIONS.map(|key| (key, stored.metadata.annotations.get(key).cloned())))?
            }
            _ => annotate(pod, &[(CONFIG_SOURCE, Some(self.name.into())), (CONFIG_SEEN, Some(format!("{now:#}")))])?,
        };
        let previous = self.pods.remove_entry(&name);
        named.insert(name.clone(), current.clone());
        let list = match difference {
            Difference::None => return Ok(()),
            Difference::Status => &mut changes.reconciled,
            Difference::Update if pod.metadata.deletion_timestamp.is_some() => &mut changes.deleted,
            Difference::Update => &mut changes.updated,
            Difference::New => {
                changes.removed.extend(previous);
                &mut changes.added
            }
        };
        list.insert(name, current);
        Ok(())
    }
}

/// A static pod's hash counts too, since a manifest may fix its uid.
fn is_same_pod(stored: &Pod, pod: &Pod) -> bool {
    stored.metadata.uid == pod.metadata.uid
        && (!stored.is_static() || stored.metadata.annotation(CONFIG_HASH) == pod.metadata.annotation(CONFIG_HASH))
}

fn compare(stored: &Arc<Pod>, pod: &Arc<Pod>) -> Difference {
    fn shared(metadata: &ObjectMeta) -> impl Iterator<Item = (&String, &String)> {
        metadata.annotations.iter().filter(|(key, _)| !LOCAL_ANNOTATIONS.contains(&key.as_str()))
    }
    if Arc::ptr_eq(stored, pod) {
        return Difference::None;
    }
    if !is_same_pod(stored, pod) {
        return Difference::New;
    }
    let (old, new) = (&stored.metadata, &pod.metadata);
    // The JSON also has the fields that the typed view leaves out.
    let (old_json, new_json) = (stored.to_value(), pod.to_value());
    if old_json["spec"] != new_json["spec"]
        || old.labels != new.labels
        || !shared(old).eq(shared(new))
        || old.deletion_timestamp != new.deletion_timestamp
        || old.deletion_grace_period_seconds != new.deletion_grace_period_seconds
    {
        Difference::Update
    } else if old_json["status"] != new_json["status"] {
        Difference::Status
    } else {
        Difference::None
    }
}

fn check(pod: &Pod, source: &str) -> Result<(), String> {
    if pod.metadata.name.is_empty() || pod.metadata.namespace.is_empty() {
        return Err("it needs a name and a namespace".into());
    }
    // An API server's own rules stand: it may be newer, or have other gates. Names and paths that become
    // files are confined where they are used.
    if source == "api" && !pod.spec.containers.is_empty() {
        return Ok(());
    }
    let mut value = pod.to_value();
    // The items of a list name no kind.
    value["apiVersion"] = "v1".into();
    value["kind"] = "Pod".into();
    defaults::apply(&mut value);
    let errors: Vec<String> = validate::object(&value).iter().map(ToString::to_string).collect();
    if errors.is_empty() { Ok(()) } else { Err(errors.join("; ")) }
}

/// A copy of the pod with these annotations set, or removed for `None`.
fn annotate(pod: &Pod, annotations: &[(&str, Option<String>)]) -> Result<Arc<Pod>, String> {
    let mut value = pod.to_value();
    // `Pod` has checked that both are maps or absent, so indexing cannot panic.
    let map = &mut value["metadata"]["annotations"];
    for (key, text) in annotations {
        match (text, map.as_object_mut()) {
            (Some(text), _) => map[*key] = text.as_str().into(),
            (None, Some(map)) => drop(map.remove(*key)),
            (None, None) => {}
        }
    }
    Pod::from_value(&value).map(Arc::new).map_err(|error| error.to_string())
}

fn describe(metadata: &ObjectMeta) -> String {
    let name = if metadata.name.trim().is_empty() { "<empty-name>" } else { &metadata.name };
    let namespace = if metadata.namespace.trim().is_empty() { "<empty-namespace>" } else { &metadata.namespace };
    format!("{name}.{namespace}")
}
