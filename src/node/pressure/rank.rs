//! Which pod a shortage evicts, which pods a pressure keeps out, and the kubelet's words for both. No I/O.

use std::cmp::Reverse;
use std::sync::Arc;

use super::thresholds::{Resource, Shortage};
use crate::control::placement::{self, PRESSURES};
use crate::model::{Pod, QosClass, Taint, TaintEffect};
use crate::node::lifecycle::NODE_WAS_LOW;

/// What one pod uses of one resource.
pub struct Use {
    pub pod: Arc<Pod>,
    pub total: u64,
    /// Of its running containers, by name.
    pub containers: Vec<(String, u64)>,
}

/// A pod with less than this, in bytes or inodes, has written next to nothing.
fn worth_evicting(resource: Resource) -> u64 {
    match resource {
        Resource::Disk => 1 << 20,
        Resource::Inodes => 100,
        Resource::Memory | Resource::Pids => 1,
    }
}

/// Pods beyond their request go first, then those of lower priority, then those furthest beyond it.
///
/// The kubelet would empty a node whose disk something else has filled. Here pods stay if their going would not help.
pub fn victim<'a>(shortage: &Shortage, uses: &'a [Use]) -> Option<&'a Use> {
    let resource = shortage.resource;
    let candidates = uses.iter().filter(|it| !it.pod.is_critical() && it.total >= worth_evicting(resource));
    let attainable = candidates.clone().fold(shortage.available, |sum, it| sum.saturating_add(it.total));
    if resource.is_on_disk() && attainable < shortage.threshold {
        return None;
    }
    candidates.min_by_key(|it| {
        let excess = i128::from(it.total) - i128::from(placement::request(&it.pod, resource.name()));
        (excess <= 0, it.pod.spec.priority.unwrap_or(0), Reverse(excess))
    })
}

pub fn message(shortage: &Shortage, victim: &Use) -> String {
    let (resource, name) = (shortage.resource, shortage.resource.name());
    let (threshold, available) = (resource.show(shortage.threshold), resource.show(shortage.available));
    let mut message = format!("{NODE_WAS_LOW}{name}. Threshold quantity: {threshold}, available: {available}. ");
    for (container, used) in victim.containers.iter().filter(|_| matches!(resource, Resource::Memory | Resource::Disk))
    {
        let request = victim.pod.container(container).and_then(|found| found.resources.requests.get(name));
        let request = request.copied().unwrap_or_default();
        if *used > request.value().unsigned_abs() {
            let used = resource.show(*used);
            message += &format!(
                "Container {container} was using {used}, request is {request}, has larger consumption of {name}. "
            );
        }
    }
    message
}

/// Why a node under these pressures refuses a new pod, if it does.
pub fn refusal(pod: &Pod, pressure: [bool; 3]) -> Option<String> {
    let taint = Taint { key: PRESSURES[0].1.into(), effect: TaintEffect::NoSchedule, ..Taint::default() };
    let bears_low_memory =
        || pod.spec.qos() != QosClass::BestEffort || pod.spec.tolerations.iter().any(|it| it.tolerates(&taint));
    if pressure == [false; 3] || pod.is_critical() || (pressure == [true, false, false] && bears_low_memory()) {
        return None;
    }
    let held = PRESSURES.iter().zip(pressure).filter(|(_, holds)| *holds).map(|((condition, _), _)| *condition);
    Some(format!("The node had condition: [{}]. ", Vec::from_iter(held).join(" ")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::node::prepare::fixtures::pod;

    fn spec(priority: i32, request_mib: u64) -> Value {
        let amount = format!("{request_mib}Mi");
        let requests = json!({"memory": amount, "ephemeral-storage": amount});
        json!({"priority": priority, "containers": [{"name": "main", "resources": {"requests": requests}}]})
    }

    fn using((priority, request_mib, used_mib): (i32, u64, u64)) -> Use {
        let total = used_mib << 20;
        Use { pod: Arc::new(pod(spec(priority, request_mib))), total, containers: vec![("main".into(), total)] }
    }

    fn short(resource: Resource) -> Shortage {
        Shortage { resource, is_hard: true, threshold: 100 << 20, available: 60 << 20, goal: 100 << 20 }
    }

    #[test]
    fn pods_are_ranked_as_the_kubelet_ranks_them() {
        use Resource::*;
        for (why, resource, pods, want) in [
            ("beyond its request, whatever its priority", Memory, vec![(0, 90, 80), (9, 1, 2)], Some(1)),
            ("then the lower priority", Memory, vec![(1, 0, 80), (0, 0, 2)], Some(1)),
            ("then the larger excess", Memory, vec![(0, 70, 80), (0, 0, 20)], Some(1)),
            ("within their requests, the nearest", Memory, vec![(0, 90, 80), (0, 9, 8)], Some(1)),
            ("never a critical pod", Memory, vec![(2_000_000_000, 0, 80), (5, 9, 1)], Some(1)),
            ("nor one that was not measured", Memory, vec![(0, 0, 0)], None),
            ("process ids have no request", Pids, vec![(0, 90, 80), (0, 0, 20)], Some(0)),
            ("the same order for the disk", Disk, vec![(0, 50, 45), (0, 0, 2), (-1, 0, 0)], Some(1)),
            ("but only if pods can cure it", Disk, vec![(0, 0, 19), (0, 0, 20), (2_000_000_000, 0, 80)], None),
        ] {
            let uses = Vec::from_iter(pods.into_iter().map(using));
            let chosen = victim(&short(resource), &uses);
            assert_eq!(chosen.and_then(|it| uses.iter().position(|one| std::ptr::eq(one, it))), want, "{why}");
        }
    }

    #[test]
    fn the_message_names_the_containers_beyond_their_requests() {
        let head = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 60Mi. ";
        let tail = "Container main was using 9Mi, request is 8Mi, has larger consumption of memory. ";
        assert_eq!(message(&short(Resource::Memory), &using((0, 8, 8))), head);
        assert_eq!(message(&short(Resource::Memory), &using((0, 8, 9))), [head, tail].concat());
    }

    #[test]
    fn low_memory_keeps_out_only_best_effort_pods() {
        let tolerant = json!({"tolerations": [{"key": "node.kubernetes.io/memory-pressure", "operator": "Exists"}]});
        for (spec, pressure, want) in [
            (spec(0, 0), [false; 3], None),
            (spec(0, 0), [true, false, false], Some("MemoryPressure")),
            (spec(0, 1), [true, false, false], None),
            (tolerant.clone(), [true, false, false], None),
            (tolerant, [true, true, false], Some("MemoryPressure DiskPressure")),
            (spec(0, 1), [false, false, true], Some("PIDPressure")),
            (spec(2_000_000_000, 0), [true; 3], None),
        ] {
            let want = want.map(|names| format!("The node had condition: [{names}]. "));
            assert_eq!(refusal(&pod(spec.clone()), pressure), want, "{spec}");
        }
    }
}
