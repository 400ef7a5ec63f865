//! Keeps one pod of each DaemonSet on every node that it selects. Pods name their node, so no scheduler is needed.

mod fit;
mod history;
mod plan;
mod sites;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;

use fit::Daemon;
use history::{History, hash_of};
use plan::{Set, Spec};
use sites::Sites;

use super::workload::editor::Preparation;
use super::workload::template::{put, set_label};
use super::workload::{Driver, Family, Member, Turn, length, portion};
use super::{Context, key};
use crate::api::{DAEMON_SETS, NODES, PODS, REVISIONS, Reply};
use crate::model::{FromJson, Object, Phase, ToJson};

const HASH_LABEL: &str = "controller-revision-hash";
const GENERATION_LABEL: &str = "pod-template-generation";
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
/// A sync names this many of the nodes that have no room.
const MAX_REPORTED: usize = 5;

static FAMILY: Family = Family { owner: &DAEMON_SETS, child: &PODS, noun: "pod:", finalizer: "" };

pub async fn run(context: Context) {
    let (driver, sites) = (Driver::new(context.clone(), &FAMILY), Rc::new(RefCell::new(Sites::default())));
    driver.needed().await;
    let (nodes, pods) = (context.caches.of(&NODES), context.caches.of(&PODS));
    let (queue, sets) = (driver.queue.clone(), driver.owners.clone());
    let wake_all = move || sets.all().iter().for_each(|set| queue.add(key(&set.metadata)));
    let (index, wake) = (sites.clone(), wake_all.clone());
    nodes.on_change(Box::new(move |old, new| {
        if new.or(old).is_some_and(|node| index.borrow_mut().set_node(&node.metadata.name, new)) {
            wake();
        }
    }));
    let (index, cache) = (sites.clone(), pods.clone());
    pods.on_change(Box::new(move |old, new| {
        if index.borrow_mut().set_pod(old, new.and_then(|pod| cache.by_key(&key(&pod.metadata)))) {
            wake_all();
        }
    }));
    driver.follow(&REVISIONS).await;
    nodes.synced().await;
    driver.run(&|turn| Box::pin(sync(turn, sites.clone()))).await;
}

async fn sync(turn: &mut Turn, sites: Rc<RefCell<Sites>>) -> Reply<()> {
    if !turn.claim(&PODS).await? {
        return Ok(());
    }
    turn.claim(&REVISIONS).await?;
    let (mut spec, before) = (Spec::read(&turn.value["spec"])?, turn.value["status"].clone());
    let collisions = before["collisionCount"].as_i64();
    let Some(history) = history::record(turn, collisions).await? else {
        let mut status = before;
        put(&mut status, &["collisionCount"], collisions.unwrap_or(0).saturating_add(1).into());
        return turn.write_status(status, None).await;
    };
    let me = &turn.owner.metadata;
    let mut daemon = Daemon::new(&turn.value["spec"]["template"], &me.name, &me.uid)?;
    set_label(&mut daemon.manifest, HASH_LABEL, &history.hash);
    if let Some(generation) = me.annotations.get(TEMPLATE_GENERATION) {
        set_label(&mut daemon.manifest, GENERATION_LABEL, generation);
    }
    hold_edit(turn, &mut spec, &daemon, &history.hash);
    let may_act = turn.is_settled() && !turn.is_terminating();
    let (nodes, doomed, mut status) = {
        let sites = sites.borrow();
        let set = Set { spec: &spec, daemon: &daemon, hash: &history.hash, may_act, timers: &turn.timers };
        let plan = plan::plan(&set, &sites);
        report(turn, &plan);
        let nodes = Vec::from_iter(plan.create.into_iter().map(String::from));
        (nodes, Vec::from_iter(plan.delete.iter().map(|pod| pod.object.clone())), plan.counts.to_value())
    };
    let pod_for = |index: usize| {
        let mut pod = daemon.manifest.clone();
        put(&mut pod, &["spec", "nodeName"], nodes[index].as_str().into());
        pod
    };
    let mut outcome = turn.create(nodes.len(), &pod_for).await;
    outcome = outcome.and(turn.delete(&Vec::from_iter(doomed.iter().map(|pod| &**pod))).await);
    if may_act {
        outcome = outcome.and(forget(turn, &spec, history).await);
    }
    for field in ["collisionCount", "conditions", "observedGeneration"] {
        if let Some(kept) = before.get(field) {
            put(&mut status, &[field], kept.clone());
        }
    }
    if may_act {
        put(&mut status, &["observedGeneration"], me.generation.into());
    }
    outcome.and(turn.write_status(status, None).await)
}

/// Replaces no pod until its successor has been prepared. A surge needs no help, as it keeps the old pod for longer.
fn hold_edit(turn: &Turn, spec: &mut Spec, daemon: &Daemon, hash: &str) {
    let strategy = &mut spec.update_strategy;
    let is_old = |pod: Rc<Object>| hash_of(&pod) != hash && Member::new(pod).is_active();
    let endangers = turn.editor().is_some()
        && strategy.kind != "OnDelete"
        && portion(&strategy.rolling_update.max_surge, 1, true) == 0
        && turn.children(&PODS).into_iter().any(is_old);
    if turn.prepare(endangers.then(|| daemon.manifest.clone())) != Preparation::Done {
        strategy.kind = "OnDelete".into();
    }
}

fn report(turn: &Turn, plan: &plan::Plan) {
    for (node, why) in plan.unplaced.iter().take(MAX_REPORTED) {
        turn.normal("FailedPlacement", format!("failed to place pod on {node:?}: {why}"));
    }
    for pod in plan.delete.iter().filter(|pod| pod.phase.is_terminal()) {
        let Member { object, phase, .. } = pod;
        let message = format!("Replacing daemon pod {}, which ended{}", object.metadata.name, pod.epitaph());
        match phase {
            Phase::Failed => turn.warning("FailedDaemonPod", message),
            _ => turn.normal("SucceededDaemonPod", message),
        }
    }
}

/// Deletes the oldest revisions beyond the limit, but none that a pod still has.
async fn forget(turn: &Turn, spec: &Spec, History { old, .. }: History) -> Reply<()> {
    let excess = old.len().saturating_sub(spec.revision_history_limit.map_or(usize::MAX, length));
    let pods = if excess > 0 { turn.children(&PODS) } else { Vec::new() };
    for revision in old.iter().filter(|old| !pods.iter().any(|pod| hash_of(pod) == hash_of(old))).take(excess) {
        turn.remove(&REVISIONS, revision).await?;
    }
    Ok(())
}
