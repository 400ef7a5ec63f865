//! Places a standalone node's unbound pods on it, through a Binding, or says why it cannot.

mod fit;

use std::cell::Cell;
use std::cmp::Reverse;
use std::rc::Rc;

use fit::Site;
use serde_json::json;

use super::{Context, Queue};
use crate::api::events::Subject;
use crate::api::{CLAIMS, Failure, NAMESPACES, NODES, PODS, Reply, Selector, VOLUMES, list_all};
use crate::model::{Object, Pod};
use crate::sys::clock::Timestamp;

const NAME: &str = "default-scheduler";

pub async fn run(context: Context, node_name: String) {
    // While no pod waits, only the arrival of one is worth a look.
    let (queue, some_wait) = (Queue::default(), Rc::new(Cell::new(false)));
    for resource in [&PODS, &NODES, &CLAIMS, &VOLUMES] {
        let (queue, some_wait) = (queue.clone(), some_wait.clone());
        context.caches.of(resource).on_change(Box::new(move |old, new| {
            let generation = |side: Option<&Object>| side.map(|object| object.metadata.generation);
            if some_wait.get() || (*resource == PODS && generation(old) != generation(new)) {
                queue.add(String::new());
            }
        }));
    }
    queue.run("the unbound pods", &|_| Box::pin(place_all(&context, &node_name, &some_wait))).await;
}

/// Reads the store itself, since a cache may not show the last binding yet.
async fn place_all(context: &Context, node_name: &str, some_wait: &Cell<bool>) -> Reply<()> {
    let (api, all) = (&*context.api, Selector::default());
    some_wait.set(true);
    let mut waiting = read_pods(list_all(api, &PODS.all(), &Selector::field("spec.nodeName", "")).await?);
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
    site.pods = read_pods(list_all(api, &PODS.all(), &Selector::field("spec.nodeName", node_name)).await?);
    site.claims = list_all(api, &CLAIMS.all(), &all).await?;
    site.volumes = list_all(api, &VOLUMES.all(), &all).await?;
    site.namespaces = list_all(api, &NAMESPACES.all(), &all).await?;

    let mut outcome = Ok(());
    while let Some(first) = (0..waiting.len()).min_by_key(|at| rank(&waiting[*at])) {
        let pod = waiting.remove(first);
        let placed = match site.judge(&pod) {
            Ok(()) => bind(context, &pod, node_name).await.map(|()| site.pods.push(pod)),
            Err(why) => explain(context, &pod, why).await,
        };
        // One pod's failure holds up no other.
        outcome = outcome.and(placed.or_else(Failure::unless_missing));
    }
    outcome
}

fn rank(pod: &Pod) -> impl Ord {
    (Reverse(pod.spec.priority), pod.metadata.creation_timestamp)
}

/// The unfinished ones.
fn read_pods(objects: Vec<Object>) -> Vec<Pod> {
    let pods = objects.iter().filter_map(|object| Pod::from_value(&object.to_value()).ok());
    pods.filter(|pod| !pod.status.phase.is_terminal()).collect()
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
