//! Quality of service, and what it means for cgroups and the OOM killer.

use std::sync::Arc;

use crate::control::placement::{self, CPU, MEMORY, amount};
use crate::model::{Container, Pod, QosClass, ResourceList, ResourceRequirements};
use crate::node::Facts;
use crate::runtime::Resources;

const BURSTABLE: &str = "burstable";
const BEST_EFFORT: &str = "besteffort";
const PROTECTED_OOM_SCORE: i32 = -997;

/// Ephemeral containers have no resources of their own.
fn sized_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.init_containers.iter().chain(&pod.spec.containers)
}

/// Zero means the same as absent.
fn positive(list: &ResourceList, resource: &str) -> Option<i64> {
    amount(list, resource).filter(|amount| *amount > 0)
}

pub fn pod_cgroup(pod: &Pod) -> String {
    match pod.spec.qos() {
        QosClass::Guaranteed => format!("pod{}", pod.key()),
        QosClass::Burstable => format!("{BURSTABLE}/pod{}", pod.key()),
        QosClass::BestEffort => format!("{BEST_EFFORT}/pod{}", pod.key()),
    }
}

pub fn container_cgroup(pod: &Pod, id: &str) -> String {
    format!("{}/{id}", pod_cgroup(pod))
}

/// The cgroups that hold the two lower classes. Each competes with Guaranteed pods by what its pods request.
pub fn qos_cgroups(active: &[Arc<Pod>]) -> [(&'static str, Resources); 2] {
    let burstable = active.iter().filter(|pod| pod.spec.qos() == QosClass::Burstable);
    let requested = burstable.fold(0i64, |sum, pod| sum.saturating_add(placement::request(pod, CPU)));
    [(BURSTABLE, cgroup_values(requested, None, None)), (BEST_EFFORT, cgroup_values(0, None, None))]
}

pub fn pod_resources(pod: &Pod, facts: &Facts) -> Resources {
    let request = if pod.spec.qos() == QosClass::BestEffort { 0 } else { placement::request(pod, CPU) };
    Resources {
        pids: facts.settings.pod_pids_limit,
        ..cgroup_values(request, pod_limit(pod, CPU), pod_limit(pod, MEMORY))
    }
}

/// A pod has a limit if it sets one, or if every one of its containers does.
pub fn pod_limit(pod: &Pod, resource: &str) -> Option<i64> {
    let limited = |resources: &ResourceRequirements| positive(&resources.limits, resource).is_some();
    let bounded = limited(&pod.spec.resources) || sized_containers(pod).all(|container| limited(&container.resources));
    Some(placement::limit(pod, resource)).filter(|limit| bounded && *limit > 0)
}

/// The container's own limit, or else the one that the pod sets for itself.
pub fn container_limit(pod: &Pod, container: &Container, resource: &str) -> Option<i64> {
    positive(&container.resources.limits, resource).or_else(|| positive(&pod.spec.resources.limits, resource))
}

pub fn container_resources(pod: &Pod, container: &Container) -> Resources {
    let cpu_limit = container_limit(pod, container, CPU);
    let request = amount(&container.resources.requests, CPU).or(cpu_limit).unwrap_or(0);
    cgroup_values(request, cpu_limit, container_limit(pod, container, MEMORY))
}

fn cgroup_values(milli_request: i64, milli_limit: Option<i64>, memory: Option<i64>) -> Resources {
    Resources {
        cpu_shares: (milli_request.unsigned_abs().saturating_mul(1024) / 1000).clamp(2, 262_144),
        // The kernel takes no quota under a millisecond.
        cpu_quota: milli_limit.map(|milli| milli.unsigned_abs().saturating_mul(100).max(1000)),
        memory_bytes: memory.map(i64::unsigned_abs),
        ..Resources::default()
    }
}

/// The less of the machine's memory a container asked for, the sooner it is killed.
pub fn oom_score(pod: &Pod, container: &Container, machine_bytes: i64) -> i32 {
    match pod.spec.qos() {
        _ if pod.is_critical() && pod.spec.priority_class_name == "system-node-critical" => return PROTECTED_OOM_SCORE,
        QosClass::Guaranteed => return PROTECTED_OOM_SCORE,
        QosClass::BestEffort => return 1000,
        QosClass::Burstable => {}
    }
    let request = |container: &Container| amount(&container.resources.requests, MEMORY).unwrap_or(0);
    let mut bytes = request(container);
    if container.is_sidecar() {
        // A sidecar must not go before the containers that it serves.
        bytes = bytes.max(pod.spec.containers.iter().map(request).min().unwrap_or(0));
    }
    // What the pod requests beyond its containers is shared out evenly.
    let claimed = amount(&pod.spec.container_totals(|resources| &resources.requests), MEMORY).unwrap_or(0);
    let spare = amount(&pod.spec.resources.requests, MEMORY).map_or(0, |own| (own - claimed).max(0));
    bytes = bytes.saturating_add(spare / i64::try_from(sized_containers(pod).count()).unwrap_or(1).max(1));
    let share = i32::try_from(bytes.saturating_mul(1000) / machine_bytes.max(1)).unwrap_or(1000);
    (1000 - share).clamp(1000 + PROTECTED_OOM_SCORE, 999)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::{facts, pod};
    use serde_json::{Value, json};

    fn fixed(cpu: &str, memory: &str) -> Value {
        let both = json!({"cpu": cpu, "memory": memory});
        json!({"resources": {"requests": both, "limits": both}})
    }

    #[test]
    fn classes_decide_the_cgroup_and_its_values() {
        let (small, big, whole) = (fixed("100m", "1Mi"), fixed("2", "4Mi"), &fixed("1", "8Mi")["resources"]);
        let overhead = json!({"cpu": "900m", "memory": "1Mi"});
        for (spec, parent, shares, quota, mebibytes) in [
            (json!({"containers": [{}], "overhead": overhead}), "besteffort/", 2, None, None),
            (json!({"containers": [fixed("0", "0")]}), "besteffort/", 2, None, None),
            (json!({"containers": [small, small]}), "", 204, Some(20_000), Some(2)),
            (json!({"containers": [small], "overhead": overhead}), "", 1024, Some(100_000), Some(2)),
            (json!({"containers": [small], "initContainers": [big]}), "", 2048, Some(200_000), Some(4)),
            (json!({"containers": [small], "initContainers": [{}]}), "burstable/", 102, None, None),
            (json!({"containers": [fixed("1m", "0")]}), "burstable/", 2, Some(1000), None),
            (json!({"containers": [small, {}], "resources": whole}), "", 1024, Some(100_000), Some(8)),
        ] {
            let pod = pod(spec.clone());
            let got = pod_resources(&pod, &facts());
            assert_eq!(pod_cgroup(&pod), format!("{parent}podu-1"), "{spec}");
            let got = (got.cpu_shares, got.cpu_quota, got.memory_bytes.map(|bytes| bytes >> 20));
            assert_eq!(got, (shares, quota, mebibytes), "{spec}");
        }
    }

    #[test]
    fn burstable_pods_pool_their_shares() {
        let pods = [fixed("1", "0"), fixed("500m", "0"), fixed("4", "1Mi"), json!({})];
        let pods = pods.map(|container| Arc::new(pod(json!({"containers": [container]}))));
        assert_eq!(qos_cgroups(&pods).map(|(_, resources)| resources.cpu_shares), [1536, 2]);
    }

    #[test]
    fn oom_scores_follow_memory_requests() {
        let asking = |memory: &str| json!({"resources": {"requests": {"memory": memory}}});
        let critical = "system-node-critical";
        for (spec, want) in [
            (json!({"containers": [{}]}), 1000),
            (json!({"containers": [fixed("1", "1Mi")]}), -997),
            (json!({"containers": [{}], "priorityClassName": critical, "priority": 2_000_001_000}), -997),
            (json!({"containers": [asking("256Mi")]}), 750),
            (json!({"containers": [asking("1")]}), 999),
            (json!({"containers": [asking("8Ei")]}), 3),
            (json!({"initContainers": [{"restartPolicy": "Always"}], "containers": [asking("512Mi")]}), 500),
            (json!({"containers": [{}, {}], "resources": asking("512Mi")["resources"]}), 750),
        ] {
            let pod = pod(spec.clone());
            assert_eq!(oom_score(&pod, pod.all_containers().next().unwrap(), 1 << 30), want, "{spec}");
        }
    }
}
