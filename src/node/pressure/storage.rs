//! What pods hold on disk, and the limits that they set on it.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::rank::Use;
use super::thresholds::Resource;
use crate::api::events::Subject;
use crate::control::placement::{self, STORAGE};
use crate::model::{Pod, Quantity};
use crate::node::ledger::Ledger;
use crate::node::seats::Seats;
use crate::node::volumes::{WALKS, disk_usage, size_limits};
use crate::node::{Node, PodView};
use crate::sys::tick::next_tick;

/// Bytes or inodes. It is measured off the executor, since a large tree takes minutes.
async fn measure(path: PathBuf, resource: Resource) -> u64 {
    let (bytes, inodes) = WALKS.run(move || Ok(disk_usage(&path))).await.unwrap_or_default();
    if resource == Resource::Inodes { inodes } else { bytes }
}

/// Writable layers and `emptyDir`s, and logs if asked.
pub async fn used_by(node: &Node, view: &PodView, resource: Resource, with_logs: bool) -> Use {
    let ledger = Ledger::of(node.dirs(), &view.pod);
    let mut used = Use { pod: view.pod.clone(), total: 0, containers: Vec::new() };
    for run in view.runtime.containers.iter().filter(|run| run.running) {
        let mut own = measure(ledger.state_dir.join("containers").join(&run.id), resource).await;
        if let Some(logs) = run.log.parent().filter(|_| with_logs) {
            own = own.saturating_add(measure(Path::to_owned(logs), resource).await);
        }
        used.total = used.total.saturating_add(own);
        used.containers.push((run.name.clone(), own));
    }
    used.total = used.total.saturating_add(measure(ledger.state_dir.join("volumes"), resource).await);
    used
}

/// Evicts each pod that outgrows a `sizeLimit` or a limit on ephemeral storage. Never ends.
pub async fn enforce_limits(seats: Rc<Seats>) {
    let node = &seats.node;
    loop {
        next_tick().await;
        for view in node.pods().iter().filter(|view| !view.status.phase.is_terminal()) {
            let Some(message) = Box::pin(over_limit(node, view)).await else { continue };
            if view.pod.is_critical() {
                let message = message + "A static or critical pod is not evicted.";
                node.events().warning(&Subject::pod(&view.pod), "LimitNotEnforced", message);
            } else {
                seats.evict(&view.pod, message, Some(0));
            }
        }
    }
}

async fn over_limit(node: &Node, view: &PodView) -> Option<String> {
    for (name, limit) in size_limits(&view.pod) {
        let path = Ledger::of(node.dirs(), &view.pod).state_dir.join("volumes").join(name);
        if measure(path, Resource::Disk).await > limit.value().unsigned_abs() {
            return Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "));
        }
    }
    view.pod.all_containers().find(|container| container.resources.limits.contains_key(STORAGE))?;
    excess(&view.pod, &used_by(node, view, Resource::Disk, true).await)
}

fn excess(pod: &Pod, used: &Use) -> Option<String> {
    let exceeds = |bytes: u64, limit: i64| limit > 0 && bytes > limit.unsigned_abs();
    let limit = placement::limit(pod, STORAGE);
    if exceeds(used.total, limit) {
        let written = pod.spec.container_totals(|resources| &resources.limits).remove(STORAGE);
        let limit = written.filter(|sum| sum.value() == limit).unwrap_or(Quantity::from_bytes(limit));
        return Some(format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "));
    }
    used.containers.iter().find_map(|(name, bytes)| {
        let limit = pod.container(name)?.resources.limits.get(STORAGE).filter(|it| exceeds(*bytes, it.value()))?;
        Some(format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". "))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::prepare::fixtures::pod;

    #[test]
    fn the_pods_limit_is_the_sum_and_each_container_keeps_its_own() {
        let limited = |name: &str| json!({"name": name, "resources": {"limits": {"ephemeral-storage": "1k"}}});
        let pod = std::sync::Arc::new(pod(json!({"containers": [limited("a"), limited("b")]})));
        for (total, of_b, want) in [
            (2000, 1000, None),
            (2001, 0, Some("Pod ephemeral local storage usage exceeds the total limit of containers 2k. ")),
            (1001, 1001, Some("Container b exceeded its local ephemeral storage limit \"1k\". ")),
        ] {
            let used = Use { pod: pod.clone(), total, containers: vec![("a".into(), 0), ("b".into(), of_b)] };
            assert_eq!(excess(&pod, &used).as_deref(), want);
        }
    }
}
