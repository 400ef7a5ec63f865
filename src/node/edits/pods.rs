//! Static pods: which version a seat starts, and the watch on those that are on trial.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;
use smol::future::FutureExt;

use super::{judge, read_pod, store, workloads};
use crate::api::events::Subject;
use crate::config::replaced;
use crate::control::editor::{Ruling, Sight, Stage};
use crate::image::Reference;
use crate::model::{Phase, Pod, PullPolicy, rollback};
use crate::node::ledger::Ledger;
use crate::node::seats::{Seat, Seats};
use crate::node::{Node, PodView, task};
use crate::sys::clock::sleep_until;
use crate::sys::pool::DISK;

/// The source is part of it, so that a pod from the URL never goes back to one from a file.
fn name_of(pod: &Pod) -> String {
    format!("{} {}", pod.source(), pod.full_name())
}

/// Follows every static pod's trial, for ever.
pub async fn watch(seats: Rc<Seats>) {
    let (node, changes) = (&seats.node, seats.node.changes());
    loop {
        let mut again = None;
        for name in node.edits.names().into_iter().filter(|name| !name.starts_with(workloads::PREFIX)) {
            let seat = name.split_once(' ').and_then(|(_, seat)| seats.get(seat));
            match seat.filter(|seat| seat.claimed().is_some_and(|pod| name_of(&pod) == name)) {
                Some(seat) => again = again.into_iter().chain(review(&seats, &seat, false).again).min(),
                None if node.seen_all() => node.edits.forget(&name),
                None => {}
            }
        }
        if node.seen_all() {
            node.edits.replaced.take();
        }
        store(node).await;
        node.edits.bell.rung().or(async { _ = changes.recv().await }).or(sleep_until(again)).await;
    }
}

/// To be called as soon as a seat's claims have changed, while the version that they replace is still there to see.
pub fn follow_claims(seats: &Seats, seat: &Seat) {
    review(seats, seat, false);
    seats.node.edits.bell.ring();
}

fn review(seats: &Seats, seat: &Seat, is_starting: bool) -> Ruling {
    // Pods that are being halted are not Ready, through no fault of theirs.
    let claimed = seat.claimed().filter(|pod| pod.is_static() && !seats.once && !seats.node.is_halting());
    let Some(pod) = claimed else { return Ruling::default() };
    let (node, name, key) = (&seats.node, name_of(&pod), pod.key());
    let view = node.view(&key);
    // A pod that has done its work has passed, and to go back to it would be to run it again.
    let is_done =
        view.as_ref().is_some_and(|view| view.status.phase == Phase::Succeeded && view.runtime.removed_by.is_none());
    let is_failed = seat.fallback.borrow().as_ref().is_some_and(|(failed, _)| *failed == key);
    let Some(limit) = rollback::limit(&pod.metadata).filter(|_| !is_done || is_failed) else {
        node.edits.forget(&name);
        seat.fallback.take();
        return Ruling::default();
    };
    let incumbent = || {
        let is_earlier =
            |other: &Pod| other.metadata.name == pod.metadata.name && name_of(other) == name && other.key() != key;
        let view = node.pods().into_iter().find(|view| is_earlier(&view.pod) && readiness(view).is_some())?;
        Some((view.pod.key(), view.pod.json().to_owned()))
    };
    let sight = Sight {
        version: &key,
        edition: &key,
        set: "",
        spec: &|| pod.json().to_owned(),
        incumbent: &incumbent,
        limit,
        stage: if is_starting || view.is_some() { Stage::Running } else { Stage::Preparing },
        ready: view.as_ref().and_then(readiness),
    };
    let ruling = judge(node, &name, &Subject::pod(&pod), &sight);
    if ruling.failure.is_empty() {
        seat.fallback.take();
    } else if !is_failed {
        seat.fallback.replace(marked(&ruling).map(|good| (key, Arc::new(good))));
        seat.bell.ring();
    }
    ruling
}

fn readiness(view: &PodView) -> Option<i64> {
    let restarts = view.status.all_containers().map(|container| i64::from(container.restart_count));
    view.status.condition("Ready").is_some_and(|ready| ready.is_true()).then(|| restarts.sum())
}

fn marked(ruling: &Ruling) -> Option<Pod> {
    let mut value: Value = serde_json::from_str(ruling.fallback.as_ref()?).ok()?;
    let annotations = value.get_mut("metadata")?.get_mut("annotations")?.as_object_mut()?;
    annotations.insert(rollback::IN_FORCE.into(), ruling.explain().into());
    Pod::from_value(&value).ok()
}

/// Whether a third version has passed its trial, and so could stand in between these two.
pub fn is_unproven(node: &Node, running: &Pod, next: &Pod) -> bool {
    let trials = node.edits.trials.borrow();
    let good = trials.get(&name_of(next)).map_or("", |trial| &trial.record.good);
    !good.is_empty() && good != running.key() && good != next.key()
}

/// To be called with each source's first pods, since it has only then found what was edited while the node was off.
pub fn recall_replaced(node: &Node) {
    node.edits.replaced.replace(replaced::all(&node.dirs().state));
}

/// Has a pod that was stopped while its edit was being prepared stand in again.
pub fn put_back(node: &Node, seat: &Seat, pod: Arc<Pod>) {
    seat.staged_for.take();
    node.edits.replaced.borrow_mut().push(pod);
}

/// Gives the pod to start in an empty seat: the one that is wanted, or an earlier version that stands in until the
/// wanted one has been prepared.
pub async fn before_start(seats: &Seats, seat: &Seat, wanted: Arc<Pod>) -> Arc<Pod> {
    let (node, key) = (&seats.node, wanted.key());
    let ruling = review(seats, seat, false);
    let is_earlier = |pod: &mut Arc<Pod>| name_of(pod) == name_of(&wanted);
    let replaced = Vec::from_iter(node.edits.replaced.borrow_mut().extract_if(.., is_earlier));
    let earlier = match &ruling.fallback {
        Some(good) => read_pod(good).filter(|_| ruling.is_untried).map(Arc::new),
        // A pod that has run has had its turn to be prepared, and any other folder is a leftover.
        None => replaced.iter().find(|pod| Ledger::of(node.dirs(), pod).lasting(node.dirs()).is_some()).cloned(),
    };
    let is_new = seat.staged_for.replace(key.clone()) != key;
    if let Some(earlier) = earlier.filter(|earlier| is_new && earlier.key() != key)
        && Ledger::of(node.dirs(), &wanted).lasting(node.dirs()).is_none()
        && seats.admit(&earlier, &node.facts()).is_ok()
        && !can_start_now(seats, &wanted).await
    {
        seat.is_standing_in.set(true);
        return earlier;
    }
    seat.is_standing_in.set(false);
    // As the node starts, its sweep does this.
    for old in replaced.iter().filter(|old| node.seen_all() && old.key() != key) {
        task::erase(node, old).await;
    }
    if ruling.fallback.is_some() {
        review(seats, seat, seat.claimed().is_some_and(|claimed| claimed.key() == key));
        store(node).await;
    }
    wanted
}

/// Asks no registry.
async fn can_start_now(seats: &Seats, pod: &Arc<Pod>) -> bool {
    let (images, wanted) = (seats.node.images().clone(), pod.clone());
    let has_images = move || {
        Ok(wanted.all_containers().all(|container| {
            let Ok(name) = Reference::parse(&container.image) else { return false };
            name.is_host()
                || (container.image_pull_policy != PullPolicy::Always && matches!(images.find(&name), Ok(Some(_))))
        }))
    };
    seats.admit(pod, &seats.node.facts()).is_ok() && matches!(DISK.run(has_images).await, Ok(true))
}
