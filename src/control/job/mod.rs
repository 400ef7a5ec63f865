//! Runs each Job's pods until enough have succeeded or too many have failed, and deletes it when its time is up.

mod indexes;
mod model;
mod plan;
#[cfg(test)]
mod tests;

pub use model::Status;
use model::{Attempt, Spec};
use plan::{Plan, SUSPENDED, Start};
use serde_json::Value;
use smol::future::FutureExt;

use super::workload::template::{annotate, instance, nested, put, set_label};
use super::workload::{Conditions, Driver, Family, Turn, controller_of, is_owned_by};
use super::{Context, Queue, key};
use crate::api::{Failure, JOBS, PODS, Reply};
use crate::model::{FromJson, Object, ToJson};

const FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const FAILURE_COUNT: &str = "batch.kubernetes.io/job-index-failure-count";
const IGNORED_COUNT: &str = "batch.kubernetes.io/job-index-ignored-failure-count";
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
/// The API cuts a longer `generateName`, which would lose the index.
const MAX_PREFIX: usize = 58;

static FAMILY: Family = Family { owner: &JOBS, child: &PODS, noun: "pod:", finalizer: FINALIZER };

pub async fn run(context: Context) {
    let driver = Driver::new(context.clone(), &FAMILY);
    driver.run_by_the_clock(&|turn| Box::pin(sync(turn))).or(release_strays(&context)).await;
}

async fn sync(turn: &mut Turn) -> Reply<()> {
    let (spec, before) = (Spec::read(&turn.value["spec"])?, Status::read(&turn.value["status"])?);
    if !matches!(spec.managed_by.as_str(), "" | "kubernetes.io/job-controller") {
        turn.warning("Unmanaged", format!("This Job is left to {}. Without managedBy, it would run.", spec.managed_by));
        return Ok(());
    }
    if before.ending().is_some() || turn.is_terminating() {
        return retire(turn, &spec, &before).await;
    }
    if !turn.claim(&PODS).await? || !turn.is_settled() {
        return Ok(());
    }
    let pods = Vec::from_iter(turn.children(&PODS).into_iter().map(|pod| Attempt::new(pod, &spec)));
    let Plan { status, release, delete, create } = plan::plan(&spec, before.clone(), &pods, &turn.timers);
    turn.write_status(status.to_value(), None).await?;
    announce(turn, &before, &status);
    for pod in release {
        let (pod, mut change) = (&pod.member.object, untracking());
        // A pod that is being dismissed may have just succeeded.
        put(&mut change, &["metadata", "resourceVersion"], pod.metadata.resource_version.as_str().into());
        turn.patch(&PODS, pod, change).await?;
    }
    turn.delete(&Vec::from_iter(delete.iter().map(|pod| &*pod.member.object))).await?;
    turn.create(create.len(), &|number| new_pod(turn, &spec, &create[number])).await
}

async fn retire(turn: &Turn, spec: &Spec, status: &Status) -> Reply<()> {
    for pod in turn.children(&PODS).iter().filter(|pod| is_tracked(pod)) {
        turn.patch(&PODS, pod, untracking()).await?;
    }
    let ended = status.ending().and_then(|ending| ending.last_transition_time).filter(|_| !turn.is_terminating());
    if ended.zip(spec.ttl_seconds_after_finished).is_some_and(|(ended, ttl)| turn.timers.has_expired(ended, ttl)) {
        turn.remove(&JOBS, &turn.owner).await?;
    }
    Ok(())
}

fn announce(turn: &Turn, before: &Status, status: &Status) {
    match (before.conditions.holds(SUSPENDED), status.conditions.holds(SUSPENDED)) {
        (false, true) => turn.normal(SUSPENDED, "Job suspended".into()),
        (true, false) => turn.normal("Resumed", "Job resumed".into()),
        _ => {}
    }
    match status.ending() {
        Some(ending) if ending.kind == "Complete" => turn.normal("Completed", "Job completed".into()),
        Some(ending) => turn.warning(&ending.reason, ending.message.clone()),
        None => {}
    }
}

fn new_pod(turn: &Turn, spec: &Spec, Start { index, earlier: (counted, ignored) }: &Start) -> Value {
    let name = &turn.owner.metadata.name;
    let mut pod = instance(&turn.value["spec"]["template"], name);
    let mut finalizers = Vec::<String>::read(&pod["metadata"]["finalizers"]).unwrap_or_default();
    finalizers.retain(|other| other != FINALIZER);
    finalizers.push(FINALIZER.into());
    put(&mut pod, &["metadata", "finalizers"], finalizers.to_value());
    let Some(index) = index.map(|index| index.to_string()) else { return pod };
    annotate(&mut pod, INDEX, &index);
    set_label(&mut pod, INDEX, &index);
    if spec.backoff_limit_per_index.is_some() {
        annotate(&mut pod, FAILURE_COUNT, &counted.to_string());
    }
    if *ignored > 0 {
        annotate(&mut pod, IGNORED_COUNT, &ignored.to_string());
    }
    let stem = String::from_iter(name.chars().take(MAX_PREFIX - 2 - index.len()));
    put(&mut pod, &["metadata", "generateName"], format!("{stem}-{index}-").into());
    put(&mut pod, &["spec", "hostname"], format!("{name}-{index}").into());
    let mut variable = nested(&["valueFrom", "fieldRef", "fieldPath"], format!("metadata.labels['{INDEX}']").into());
    put(&mut variable, &["name"], INDEX_VARIABLE.into());
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let mut env = container["env"].as_array().cloned().unwrap_or_default();
            if !env.iter().any(|own| own["name"] == INDEX_VARIABLE) {
                env.push(variable.clone());
            }
            put(container, &["env"], env.into());
        }
    }
    pod
}

fn is_tracked(pod: &Object) -> bool {
    pod.metadata.finalizers.iter().any(|name| name == FINALIZER)
}

fn untracking() -> Value {
    nested(&["metadata", "$deleteFromPrimitiveList/finalizers"], vec![FINALIZER].into())
}

/// Takes the finalizer from pods whose Job has gone or let them go, which could otherwise never be deleted.
async fn release_strays(context: &Context) {
    let (jobs, pods, queue) = (context.caches.of(&JOBS), context.caches.of(&PODS), Queue::default());
    jobs.synced().await;
    let (known, strays) = (jobs.clone(), queue.clone());
    let inspect = move |pod: &Object| {
        let job = || known.get(&pod.metadata.namespace, &controller_of(&pod.metadata)?.name);
        if is_tracked(pod) && !job().is_some_and(|job| is_owned_by(&pod.metadata, &job.metadata.uid)) {
            strays.add(key(&pod.metadata));
        }
    };
    let (inspect_too, all) = (inspect.clone(), pods.clone());
    pods.on_change(Box::new(move |_, new| new.into_iter().for_each(&inspect)));
    jobs.on_change(Box::new(move |old, new| {
        if let (Some(job), None) = (old, new) {
            all.within(&job.metadata.namespace).iter().for_each(|pod| inspect_too(pod));
        }
    }));
    let release = async |key: String| {
        let Some(pod) = pods.by_key(&key).filter(|pod| is_tracked(pod)) else { return Ok(()) };
        let (metadata, mut change) = (&pod.metadata, untracking());
        if let Some(owner) = controller_of(metadata).filter(|owner| owner.kind == JOBS.kind) {
            match context.api.get(&JOBS.named(&metadata.namespace, &owner.name)).await {
                Ok(job) if job.metadata.uid == owner.uid => return Ok(()),
                Ok(_) | Err(Failure { code: Failure::NOT_FOUND, .. }) => {}
                Err(failure) => return Err(failure),
            }
        }
        put(&mut change, &["metadata", "resourceVersion"], metadata.resource_version.as_str().into());
        context.api.patch(&PODS.named(&metadata.namespace, &metadata.name), &change).await.map(drop)
    };
    queue.run("the finalizer of pod", &|key| Box::pin(release(key))).await;
}
