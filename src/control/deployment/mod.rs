//! Rolls each Deployment's pods from one ReplicaSet to the next, and keeps the old sets as its history.

mod edit;
mod plan;
mod status;

use std::rc::Rc;

use edit::Course;
use plan::{Set, Spec};
use serde_json::Value;
use status::Status;

use super::workload::template::{annotate, essence, hash, nested, put, revision_name, set_label};
use super::workload::{Driver, Family, Member, Turn, controller_of, is_owned_by, length, ranked};
use super::{Context, replicaset};
use crate::api::{DEPLOYMENTS, Failure, PODS, REPLICA_SETS, Reply};
use crate::model::{FromJson, Object, ToJson};

const HASH_LABEL: &str = "pod-template-hash";
const REVISION: &str = "deployment.kubernetes.io/revision";
const EARLIER_REVISIONS: &str = "deployment.kubernetes.io/revision-history";
const SIZED_FOR: &str = "deployment.kubernetes.io/desired-replicas";
const SIZED_WITHIN: &str = "deployment.kubernetes.io/max-replicas";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const MAX_EARLIER_REVISIONS: usize = 200;

static FAMILY: Family = Family { owner: &DEPLOYMENTS, child: &REPLICA_SETS, noun: "", finalizer: "" };

#[derive(Clone)]
struct Revision {
    object: Rc<Object>,
    number: i64,
    spec: replicaset::Spec,
    status: replicaset::Status,
    is_new: bool,
}

impl Revision {
    fn read(object: Rc<Object>, wanted: &Value) -> Reply<Self> {
        let value = object.to_value();
        Ok(Self {
            number: noted(&object, REVISION).unwrap_or(0),
            spec: FromJson::read(&value["spec"])?,
            status: FromJson::read(&value["status"])?,
            is_new: essence(&value["spec"]["template"], HASH_LABEL) == *wanted,
            object,
        })
    }

    /// Whether its status can be acted on. After a restart it is empty, which would read as no pod being available.
    fn is_observed(&self) -> bool {
        self.status.observed_generation >= self.object.metadata.generation
    }

    fn sizing(&self) -> Set {
        let (size, available) = (self.spec.replicas, self.status.available_replicas);
        let sized_within = noted(&self.object, SIZED_WITHIN).unwrap_or(0);
        Set { size, available, sized_for: noted(&self.object, SIZED_FOR), sized_within }
    }
}

fn noted(set: &Object, annotation: &str) -> Option<i64> {
    set.metadata.annotation(annotation).parse::<u32>().ok().map(i64::from)
}

pub async fn run(context: Context) {
    let driver = Driver::new(context.clone(), &FAMILY);
    driver.needed().await;
    // `Recreate` waits for pods that their ReplicaSet no longer counts.
    let (pods, sets, queue) = (context.caches.of(&PODS), context.caches.of(&REPLICA_SETS), driver.queue.clone());
    pods.on_change(Box::new(move |old, new| {
        if let Some(pod) = old.map(|pod| &pod.metadata)
            && new.is_none_or(|new| {
                new.metadata.deletion_timestamp.is_some() || new.metadata.owner_references != pod.owner_references
            })
            && let Some(set) = controller_of(pod).and_then(|set| sets.get(&pod.namespace, &set.name))
            && let Some(deployment) = controller_of(&set.metadata)
        {
            queue.add(format!("{}/{}", pod.namespace, deployment.name));
        }
    }));
    pods.synced().await;
    driver.run(&|turn| Box::pin(sync(turn))).await;
}

async fn sync(turn: &mut Turn) -> Reply<()> {
    if !turn.claim(&REPLICA_SETS).await? || !turn.is_settled() {
        return Ok(());
    }
    let (spec, before) = (Spec::read(&turn.value["spec"])?, Status::read(&turn.value["status"])?);
    let template = turn.value["spec"]["template"].clone();
    let sets = revisions(turn, &template)?;
    if !sets.iter().all(Revision::is_observed) {
        return Ok(());
    }
    let new = sets.last().filter(|set| set.is_new);
    let fresh_name = || revision_name(&turn.owner.metadata.name, &hash(&template, before.collision_count));
    let name = new.map_or_else(fresh_name, |set| set.object.metadata.name.clone());
    let course = edit::course(turn, &spec, &sets, &name).await;
    let mut status = before.next(&spec, &sets, new, (&name, &course.rollback), &turn.timers);
    let highest_old = sets.iter().filter(|set| !set.is_new).map(|set| set.number).max().unwrap_or(0);
    let number = new.map_or(0, |set| set.number).max(highest_old + 1).to_string();
    let mut outcome = Ok(());
    if !turn.is_terminating() {
        // On a detour the status and the history still follow the Deployment's template, so that `undo` works.
        let template = course.detour.as_ref().unwrap_or(&template);
        let sets = if course.detour.is_some() { revisions(turn, template)? } else { sets.clone() };
        let (sizes, hash) = (sizes(turn, &spec, &sets, &course), hash(template, before.collision_count));
        let name = revision_name(&turn.owner.metadata.name, &hash);
        for (set, &size) in sets.iter().zip(&sizes) {
            let number = (set.is_new && course.detour.is_none()).then_some(number.as_str());
            outcome = outcome.and(resize(turn, &spec, set, size, number).await);
        }
        // `Recreate` makes no set until it may have pods.
        if let Some(&size) = sizes.get(sets.len()).filter(|size| spec.is_rolling() || **size == spec.replicas) {
            match turn.create_one(new_set(turn, &spec, template, &hash, size, &number)).await {
                Ok(_) => announce(turn, &name, 0, size),
                Err(Failure { code: Failure::CONFLICT, .. }) if is_foreign(turn, &name, template) => {
                    status.collision_count = Some(before.collision_count.unwrap_or(0).saturating_add(1));
                }
                Err(failure) => outcome = Err(failure),
            }
        }
        if (spec.paused || status.is_complete(&spec)) && !course.has_fallback {
            outcome = outcome.and(turn.delete(&forgettable(&spec, &sets)).await);
        }
    }
    status.observed_generation = turn.owner.metadata.generation;
    outcome.and(turn.write_status(status.to_value(), new.map(|_| (REVISION, number.as_str()))).await)
}

/// Oldest first, and last the one that has the template, if any has.
fn revisions(turn: &Turn, template: &Value) -> Reply<Vec<Revision>> {
    let (wanted, mut sets) = (essence(template, HASH_LABEL), Vec::<Revision>::new());
    for set in turn.children(&REPLICA_SETS) {
        sets.push(Revision::read(set, &wanted)?);
    }
    let mut sets = ranked(&sets, &|set| [set.is_new.into(), set.number, 0, 0, 0, 0, 0]);
    sets.iter_mut().rev().skip(1).for_each(|set| set.is_new = false);
    Ok(sets)
}

/// One for each set, and one more if a set is to be made.
fn sizes(turn: &Turn, spec: &Spec, sets: &[Revision], course: &Course) -> Vec<i64> {
    let mut sizings: Vec<_> = sets.iter().map(Revision::sizing).collect();
    if plan::is_scaling(spec, &sizings) {
        return plan::scale(spec, &sizings);
    }
    if !sets.last().is_some_and(|set| set.is_new) {
        sizings.push(Set::default());
    }
    let is_old =
        |pod: &Object| sets.iter().any(|set| !set.is_new && is_owned_by(&pod.metadata, &set.object.metadata.uid));
    let runs = |pod: Rc<Object>| is_old(&pod) && !Member::new(pod).phase.is_terminal();
    let old_pods_remain =
        !spec.is_rolling() && turn.cache(&PODS).within(&turn.owner.metadata.namespace).into_iter().any(runs);
    let mut sizes = plan::roll(spec, &sizings, old_pods_remain);
    let held = if course.withholds_new_pods { sizes.len() } else { sizes.len() - 1 };
    if course.spares_old_pods {
        sizes.iter_mut().zip(&sizings).take(held).for_each(|(size, set)| *size = set.size);
    }
    sizes
}

/// The annotations that a set of this size should have.
fn notes(turn: &Turn, spec: &Spec, is_sized: bool, number: Option<&str>) -> Vec<(String, String)> {
    let mut notes = Vec::new();
    if let Some(number) = number {
        // `kubectl rollout undo` puts these back on the Deployment, and `history` shows the cause of the change.
        let own = [LAST_APPLIED, REVISION, EARLIER_REVISIONS, SIZED_FOR, SIZED_WITHIN];
        notes.extend(turn.owner.metadata.annotations.clone().into_iter().filter(|(name, _)| !own.contains(&&**name)));
        notes.push((REVISION.into(), number.into()));
    }
    if is_sized {
        notes.push((SIZED_FOR.into(), spec.replicas.to_string()));
        notes.push((SIZED_WITHIN.into(), spec.max_replicas().to_string()));
    }
    notes
}

async fn resize(turn: &Turn, spec: &Spec, set: &Revision, size: i64, number: Option<&str>) -> Reply<()> {
    let (metadata, mut change) = (&set.object.metadata, Value::Null);
    for (name, text) in notes(turn, spec, size > 0, number) {
        if metadata.annotations.get(&name) != Some(&text) {
            annotate(&mut change, &name, &text);
        }
    }
    if set.number > 0 && number.is_some_and(|number| set.number.to_string() != number) {
        let earlier = metadata.annotation(EARLIER_REVISIONS).split_terminator(',').rev().take(MAX_EARLIER_REVISIONS);
        let history = earlier.fold(set.number.to_string(), |later, number| format!("{number},{later}"));
        annotate(&mut change, EARLIER_REVISIONS, &history);
    }
    if set.is_new && set.spec.min_ready_seconds != spec.min_ready_seconds {
        put(&mut change, &["spec", "minReadySeconds"], spec.min_ready_seconds.into());
    }
    if size != set.spec.replicas {
        put(&mut change, &["spec", "replicas"], size.into());
    }
    if !change.is_null() {
        turn.patch(&REPLICA_SETS, &set.object, change).await?;
        announce(turn, &metadata.name, set.spec.replicas, size);
    }
    Ok(())
}

fn announce(turn: &Turn, name: &str, from: i64, to: i64) {
    if from != to {
        let direction = if to > from { "up" } else { "down" };
        turn.normal("ScalingReplicaSet", format!("Scaled {direction} replica set {name} from {from} to {to}"));
    }
}

fn new_set(turn: &Turn, spec: &Spec, template: &Value, hash: &str, size: i64, number: &str) -> Value {
    let mut template = template.clone();
    set_label(&mut template, HASH_LABEL, hash);
    let mut set = nested(&["metadata", "labels"], template["metadata"]["labels"].clone());
    put(&mut set, &["metadata", "name"], revision_name(&turn.owner.metadata.name, hash).into());
    notes(turn, spec, true, Some(number)).iter().for_each(|(name, text)| annotate(&mut set, name, text));
    put(&mut set, &["spec"], replicaset::Spec { replicas: size, min_ready_seconds: spec.min_ready_seconds }.to_value());
    put(&mut set, &["spec", "template"], template);
    put(&mut set, &["spec", "selector"], turn.value["spec"]["selector"].clone());
    put(&mut set, &["spec", "selector", "matchLabels", HASH_LABEL], hash.into());
    set
}

/// Whether the name is held by another owner or another template, and not by a set whose creation only seemed to fail.
fn is_foreign(turn: &Turn, name: &str, template: &Value) -> bool {
    let (me, wanted) = (&turn.owner.metadata, essence(template, HASH_LABEL));
    turn.cache(&REPLICA_SETS).get(&me.namespace, name).is_some_and(|set| {
        !is_owned_by(&set.metadata, &me.uid) || !Revision::read(set, &wanted).is_ok_and(|set| set.is_new)
    })
}

/// The old sets beyond the history limit that have no pods.
fn forgettable<'a>(spec: &Spec, sets: &'a [Revision]) -> Vec<&'a Object> {
    let old = || sets.iter().filter(|set| !set.is_new && set.object.metadata.deletion_timestamp.is_none());
    let excess = old().count().saturating_sub(spec.revision_history_limit.map_or(usize::MAX, length));
    old()
        .take(excess)
        .filter(|set| set.spec.replicas == 0 && set.status.replicas == 0)
        .map(|set| &*set.object)
        .collect()
}
