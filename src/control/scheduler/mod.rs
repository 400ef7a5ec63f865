//! Places a standalone node's unbound pods on it, through a Binding, or says why it cannot.

mod fit;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fit::Site;
use serde_json::json;

use super::workload::ranked;
use super::{Context, Queue};
use crate::api::events::Subject;
use crate::api::{CLAIMS, Failure, NAMESPACES, NODES, PODS, Reply, Selector, VOLUMES, list_all};
use crate::model::{Object, Pod, text};
use crate::sys::clock::{Timestamp, Uptime};

const NAME: &str = "default-scheduler";
/// The parsed pods are kept this long after a pass, since a Deployment's arrive one by one.
const LINGER: Duration = Duration::from_secs(2);

/// Every pod, parsed once for each of its versions.
#[derive(Default)]
struct Roster {
    /// By uid.
    pods: BTreeMap<String, Entry>,
    last_used: Uptime,
}

struct Entry {
    pod: Rc<Pod>,
    /// The cache may not show the binding yet.
    is_bound: bool,
}

impl Roster {
    fn update(&mut self, objects: &[Rc<Object>]) {
        let mut before = std::mem::take(&mut self.pods);
        for object in objects {
            let (uid, known) = before.remove_entry(&object.metadata.uid).unzip();
            let was_bound = known.as_ref().is_some_and(|known| known.is_bound);
            let same = known.filter(|known| known.pod.metadata.resource_version == object.metadata.resource_version);
            let read = || Pod::from_value(&object.to_value()).ok().map(Rc::new);
            if let Some(pod) = same.map(|known| known.pod).or_else(read) {
                let is_bound = was_bound || !pod.spec.node_name.is_empty();
                self.pods.insert(uid.unwrap_or_else(|| pod.metadata.uid.clone()), Entry { pod, is_bound });
            }
        }
    }

    fn unfinished(&self, chosen: &dyn Fn(&Entry) -> bool) -> Vec<Rc<Pod>> {
        let entries = self.pods.values().filter(|entry| !entry.pod.status.phase.is_terminal() && chosen(entry));
        entries.map(|entry| entry.pod.clone()).collect()
    }
}

pub async fn run(context: Context, node_name: String) {
    // While no pod waits, only the arrival of one is worth a look.
    let (queue, some_wait) = (Queue::default(), Rc::new(Cell::new(false)));
    for resource in [&PODS, &NODES, &CLAIMS, &VOLUMES] {
        let (queue, some_wait) = (queue.clone(), some_wait.clone());
        context.caches.of(resource).on_change(Box::new(move |old, new| {
            let is_unbound = |pod: &Object| text(&pod.to_value()["spec"]["nodeName"]).is_empty();
            if some_wait.get() || (*resource == PODS && old.is_none() && new.is_some_and(is_unbound)) {
                queue.add(String::new());
            }
        }));
    }
    context.caches.of(&PODS).synced().await;
    let kept = Cell::new(Roster::default());
    let sync = async |key: String| {
        let mut roster = kept.take();
        let is_lagging = |entry: &Entry| entry.is_bound && entry.pod.spec.node_name.is_empty();
        let outcome = if key.is_empty() {
            roster.last_used = Uptime::now();
            place_all(&context, &node_name, &mut roster, &some_wait).await
        } else {
            roster.update(&context.caches.of(&PODS).all());
            Ok(())
        };
        if Uptime::now() < roster.last_used + LINGER || roster.pods.values().any(is_lagging) {
            kept.set(roster);
            queue.add_at("to forget".into(), Uptime::now() + LINGER);
        }
        outcome
    };
    queue.run("the unbound pods", &|key| Box::pin(sync(key))).await;
}

async fn place_all(context: &Context, node_name: &str, roster: &mut Roster, some_wait: &Cell<bool>) -> Reply<()> {
    let (api, all) = (&*context.api, Selector::default());
    roster.update(&context.caches.of(&PODS).all());
    let mut waiting = roster.unfinished(&|entry| !entry.is_bound);
    waiting.retain(|pod| pod.spec.scheduler_name == NAME && pod.metadata.deletion_timestamp.is_none());
    some_wait.set(!waiting.is_empty());
    waiting.retain(|pod| pod.spec.scheduling_gates.is_empty());
    if waiting.is_empty() {
        return Ok(());
    }
    let mut site = Site::new(&api.get(&NODES.named("", node_name)).await?);
    if !site.has_reported() {
        return Ok(());
    }
    site.pods = roster.unfinished(&|entry| entry.is_bound && ["", node_name].contains(&&*entry.pod.spec.node_name));
    site.claims = list_all(api, &CLAIMS.all(), &all).await?;
    site.volumes = list_all(api, &VOLUMES.all(), &all).await?;
    site.namespaces = list_all(api, &NAMESPACES.all(), &all).await?;

    let mut outcome = Ok(());
    for pod in ranked(&waiting, &|pod| rank(pod)) {
        let placed = match site.judge(&pod) {
            Ok(()) => bind(context, &pod, node_name).await.map(|()| {
                roster.pods.get_mut(&pod.metadata.uid).into_iter().for_each(|entry| entry.is_bound = true);
                site.pods.push(pod);
            }),
            Err(why) => explain(context, &pod, why).await,
        };
        // One pod's failure holds up no other.
        outcome = outcome.and(placed.or_else(Failure::unless_missing));
    }
    outcome
}

/// By priority, then by age. Times are in whole seconds, so the versions tell the order within one.
fn rank(pod: &Pod) -> [i64; 7] {
    let (created, version) = (pod.metadata.creation_timestamp.unwrap_or_default(), &pod.metadata.resource_version);
    [-i64::from(pod.spec.priority.unwrap_or(0)), created.seconds, version.parse().unwrap_or(0), 0, 0, 0, 0]
}

async fn bind(context: &Context, pod: &Pod, node_name: &str) -> Reply<()> {
    let (namespace, name) = (&pod.metadata.namespace, pod.metadata.name.as_str());
    let mut binding = json!({"apiVersion": "v1", "kind": "Binding", "target": {"kind": "Node", "name": node_name}});
    binding["metadata"] = json!({"name": name, "uid": pod.metadata.uid.as_str()});
    context.api.create(&PODS.named(namespace, name).sub("binding"), &binding).await?;
    let message = format!("Successfully assigned {namespace}/{name} to {node_name}");
    context.events.normal(&Subject::pod(pod), "Scheduled", message);
    Ok(())
}

async fn explain(context: &Context, pod: &Pod, why: String) -> Reply<()> {
    let known = pod.status.conditions.iter().find(|condition| condition.kind == "PodScheduled");
    if known.is_some_and(|known| known.message == why) {
        return Ok(());
    }
    let since = known.and_then(|known| known.last_transition_time).unwrap_or_else(Timestamp::now).to_string();
    let mut condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    (condition["message"], condition["lastTransitionTime"]) = (why.as_str().into(), since.into());
    // The version keeps this from undoing a client's binding.
    let mut patch = json!({"metadata": {"resourceVersion": pod.metadata.resource_version.as_str()}});
    patch["status"]["conditions"] = vec![condition].into();
    context.api.patch(&PODS.named(&pod.metadata.namespace, &pod.metadata.name).sub("status"), &patch).await?;
    context.events.warning(&Subject::pod(pod), "FailedScheduling", why);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::DEPLOYMENTS;
    use crate::control::testing::workload;
    use crate::control::{deployment, replicaset};
    use crate::store::tests::{Bench, at, named};
    use crate::sys::heap::testing::allocations_of;
    use crate::sys::task::{block_on, spawn};

    /// The allocations for placing this many of a Deployment's pods, on a node that has room for no more.
    fn place(room: usize, replicas: usize) -> usize {
        let bench = Bench::new();
        bench.create(&NODES, &named("n"));
        bench.report(&at(&NODES, "n"), json!({"allocatable": {"pods": room.to_string()}}));
        bench.create(&DEPLOYMENTS, &workload("one", json!({"replicas": replicas})));
        let context = Context::new(Rc::new(bench.store.clone()), bench.events.clone());
        let (bound, judged, (done, wait)) = (Rc::new(Cell::new(0)), Cell::new(0), async_channel::bounded(1));
        let count = bound.clone();
        context.caches.of(&PODS).on_change(Box::new(move |old, new| {
            let has = |side: Option<&Object>, text| side.is_some_and(|pod| pod.json().contains(text));
            let gains = |text| usize::from(has(new, text) && !has(old, text));
            count.set(count.get() + gains("\"nodeName\":"));
            judged.set(judged.get() + gains("\"PodScheduled\""));
            if judged.get() == replicas {
                let _ = done.try_send(());
            }
        }));
        let _controllers = [spawn(replicaset::run(context.clone())), spawn(deployment::run(context.clone()))];
        let _scheduler = spawn(run(context, "n".into()));
        let allocations = allocations_of(&mut || block_on(wait.recv()).unwrap());
        assert_eq!(bound.get(), room.min(replicas));
        allocations
    }

    #[test]
    fn the_work_for_each_pod_does_not_grow_with_their_number() {
        let (few, many) = (place(110, 11), place(110, 110));
        eprintln!("allocations: {few} for 11 pods, {many} for 110");
        assert!(many < 15 * few, "{few} allocations for 11 pods, and {many} for 110");
    }

    #[test]
    fn room_is_not_given_twice() {
        place(5, 20);
    }
}
