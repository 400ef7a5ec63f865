//! Keeps each ReplicaSet at its number of pods.
//!
//! A pod that has finished, as one that the node refuses does at once, holds its place until a back-off has passed.
//! So such pods neither pile up nor make the controller spin, and `kubectl get pods` shows what went wrong.

use super::Context;
use super::workload::template::instance;
use super::workload::{Condition, Conditions, Driver, Family, Member, Timers, Turn, count, length, ranked};
use crate::api::{PODS, REPLICA_SETS, Reply};
use crate::model::{FromJson, StringMap, ToJson, has_labels};

pub const REPLICA_FAILURE: &str = "ReplicaFailure";

static FAMILY: Family = Family { owner: &REPLICA_SETS, child: &PODS, noun: "pod:", finalizer: "" };

views! {
    pub struct Spec {
        replicas as "replicas!": i64,
        min_ready_seconds: i64,
    }

    pub struct Status {
        replicas as "replicas!": i64,
        fully_labeled_replicas: i64,
        ready_replicas: i64,
        available_replicas: i64,
        observed_generation: i64,
        conditions: Vec<Condition>,
    }
}

pub async fn run(context: Context) {
    Driver::new(context, &FAMILY).run(&|turn| Box::pin(sync(turn))).await;
}

#[derive(Default)]
struct Plan<'a> {
    create: usize,
    delete: Vec<&'a Member>,
}

fn plan<'a>(replicas: usize, pods: &[&'a Member], timers: &Timers) -> Plan<'a> {
    let (active, mut finished): (Vec<_>, Vec<_>) = pods.iter().copied().partition(|pod| pod.is_active());
    finished.retain(|pod| !pod.is_terminating());
    let missing = replicas.saturating_sub(active.len());
    let must_wait = missing > 0 && !finished.is_empty() && !timers.may_retry(String::new());
    let held = if must_wait { finished.len().min(missing) } else { 0 };
    let mut delete = ranked(&active, &|pod| pod.worth());
    delete.truncate(active.len().saturating_sub(replicas));
    delete.extend(finished.into_iter().skip(held));
    Plan { create: (missing - held).min(Member::room_beside(pods)), delete }
}

async fn sync(turn: &mut Turn) -> Reply<()> {
    if !turn.claim(&PODS).await? {
        return Ok(());
    }
    let (spec, mut status) = (Spec::read(&turn.value["spec"])?, Status::read(&turn.value["status"])?);
    let (template, me) = (&turn.value["spec"]["template"], &turn.owner.metadata);
    let members = turn.members();
    let mut pods: Vec<_> = members.iter().collect();
    let mut outcome = Ok(());
    if turn.is_settled() {
        let Plan { create, delete } =
            if turn.is_terminating() { Plan::default() } else { plan(length(spec.replicas), &pods, &turn.timers) };
        for pod in delete.iter().filter(|pod| pod.phase.is_terminal()) {
            turn.warning(
                "FailedPod",
                format!("Removing pod {}, which ended{}", pod.object.metadata.name, pod.epitaph()),
            );
        }
        let created = turn.create(create, &|_| instance(template, &me.name)).await;
        let reason = if created.is_err() { "FailedCreate" } else { "FailedDelete" };
        outcome = created.and(turn.delete(&Vec::from_iter(delete.iter().map(|pod| &*pod.object))).await);
        if let Err(failure) = &outcome {
            let message = failure.message.clone();
            status.conditions.set(Condition::new(REPLICA_FAILURE, "True", reason, message, turn.timers.now));
        } else {
            status.conditions.unset(REPLICA_FAILURE);
        }
        status.observed_generation = me.generation;
    }
    let labels = StringMap::read(&template["metadata"]["labels"])?;
    pods.retain(|pod| pod.is_active());
    status.replicas = count(&pods, &|_| true);
    status.fully_labeled_replicas = count(&pods, &|pod| has_labels(&pod.object.metadata.labels, &labels));
    status.ready_replicas = count(&pods, &|pod| pod.is_ready());
    status.available_replicas = count(&pods, &|pod| pod.is_available(spec.min_ready_seconds, &turn.timers));
    outcome.and(turn.write_status(status.to_value(), None).await)
}
