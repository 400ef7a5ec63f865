//! The scheduler's writes to the API: the node registrator, and what it says of pods and does to them.

use crate::api::{Failure, NODES, PODS, Reply};
use crate::control::Context;
use crate::mesos::host::Host;
use crate::mesos::request::{Request, address_of};
use crate::mesos::resources::Size;
use crate::model::{CONFIG_MIRROR, Pod, StringMap};
use crate::node::cluster::renew_lease;
use crate::sys::clock::Timestamp;

/// Creates or relabels the Node. With `room`, no executor runs there, and the scheduler stands in for one: otherwise
/// Kubernetes would taint the Node as unreachable, and no pod could ever bring an executor back.
pub async fn tend(context: &Context, host: &Host, room: Option<Size>) -> Reply<()> {
    let api = &*context.api;
    let mut node = context.caches.of(&NODES).get("", &host.name).map(|node| (*node).clone());
    if let Some(write) = host.register(node.as_ref(), &StringMap::new(), Timestamp::now()) {
        node = write.send(api).await?;
    }
    let (Some(node), Some(room)) = (node, room) else { return Ok(()) };
    let uid = node.metadata.uid.as_str();
    let owner = object! {"apiVersion": "v1", "kind": "Node", "name": host.name.as_str(), "uid": uid};
    renew_lease(api, &host.name, Some(owner), Timestamp::now()).await?;
    if let Some(write) = host.stand_in(&node, room, Timestamp::now()) {
        write.send(api).await?;
    }
    // The static pods have ended with the executor.
    for pod in context.caches.of(&PODS).all() {
        let meta = &pod.metadata;
        let is_mirror = meta.annotations.contains_key(CONFIG_MIRROR) && meta.deletion_timestamp.is_none();
        if is_mirror && meta.owner_references.iter().any(|owner| owner.uid == uid) {
            let deletion = Request::delete(PODS.named(&meta.namespace, &meta.name), &meta.uid, Some(0));
            unless_stale(deletion.send(api).await.map(drop))?;
        }
    }
    Ok(())
}

/// As Kubernetes does for the pods of a node that is gone. The phase comes first, since a Job may wait for it.
pub async fn purge(context: &Context, pod: &Pod, why: &str) -> Reply<()> {
    let purge = async {
        if !pod.status.phase.is_terminal() {
            let lost =
                object! {"type": "DisruptionTarget", "status": "True", "reason": "MesosTaskEnded", "message": why};
            let status =
                object! {"phase": "Failed", "reason": "MesosTaskEnded", "message": why, "conditions": vec![lost]};
            set_status(context, pod, status).await?;
        }
        Request::delete(address_of(pod), &pod.metadata.uid, Some(0)).send(&*context.api).await.map(drop)
    };
    unless_stale(purge.await)
}

pub async fn mark_unschedulable(context: &Context, pod: &Pod, why: &str) -> Reply<()> {
    let earlier = pod.status.conditions.iter().find(|condition| condition.kind == "PodScheduled");
    if !pod.spec.node_name.is_empty() || earlier.is_some_and(|condition| condition.message == why) {
        return Ok(());
    }
    let since = earlier.and_then(|condition| condition.last_transition_time).unwrap_or_else(Timestamp::now);
    let condition = object! {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": why,
        "lastTransitionTime": since.to_string(),
    };
    unless_stale(set_status(context, pod, object! {"conditions": vec![condition]}).await)
}

/// Only on the version that was judged.
async fn set_status(context: &Context, pod: &Pod, status: serde_json::Value) -> Reply<()> {
    let metadata = object! {"resourceVersion": pod.metadata.resource_version.as_str()};
    context.api.patch(&address_of(pod).sub("status"), &object! {"metadata": metadata, "status": status}).await.map(drop)
}

/// The scheduler judges a pod that has changed anew.
fn unless_stale(reply: Reply<()>) -> Reply<()> {
    reply.or_else(
        |failure| if matches!(failure.code, Failure::NOT_FOUND | Failure::CONFLICT) { Ok(()) } else { Err(failure) },
    )
}
