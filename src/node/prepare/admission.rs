//! Decides whether this node takes a pod.

use std::sync::Arc;

use super::{Refusal, sysctls};
use crate::control::placement::{self, Amounts, CPU, MEMORY, Misfit, PODS, STORAGE};
use crate::image::Reference;
use crate::model::{Pod, TaintEffect};
use crate::node::{Facts, support};

/// `others` are the admitted pods that have not finished. The answer's texts are for Warning events.
pub fn admit(pod: &Pod, others: &[Arc<Pod>], facts: &Facts) -> Result<Vec<String>, Refusal> {
    sysctls::check(pod, &facts.settings.allowed_unsafe_sysctls)
        .map_err(|error| Refusal::new("SysctlForbidden", &error))?;
    if pod.metadata.labels.get("kubernetes.io/os").is_some_and(|os| os != "linux") {
        let message = "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label";
        return Err(Refusal::new("PodOSSelectorNodeLabelDoesNotMatch", &message));
    }
    if pod.spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        return Err(Refusal::new("PodOSNotSupported", &"Failed to admit pod as the OS field doesn't match node OS"));
    }
    let allocatable = allocatable(facts);
    fits(pod, others, facts, &allocatable).map_err(|misfit| Refusal::new(&misfit.reason(), &misfit))?;

    // A pod is admitted again after a reboot, and must not be refused for a debugger that someone once added.
    // An ephemeral container is judged alone, as it starts.
    let mut findings = support::review(pod);
    findings.retain(|finding| !finding.field.starts_with("spec.ephemeralContainers["));
    let refused: Vec<String> = findings.iter().filter(|finding| finding.refused).map(ToString::to_string).collect();
    if !refused.is_empty() {
        return Err(Refusal::new("UnsupportedField", &refused.join(" ")));
    }
    let mut warnings: Vec<String> = findings.iter().map(ToString::to_string).collect();
    for container in pod.spec.init_containers.iter().chain(&pod.spec.containers) {
        check_host_image(pod, facts, &container.image).map_err(|error| Refusal::new("HostImageForbidden", &error))?;
        // The kubelet admits these too, since a resource may belong to the cluster and not to any node.
        let requests = container.resources.requests.iter();
        let is_offered = |name: &str| allocatable.contains_key(name) || facts.devices.covers(name);
        for (name, _) in requests.filter(|(name, amount)| !amount.is_zero() && !is_offered(name)) {
            warnings.push(format!("container {} runs without {name}, which this node does not offer", container.name));
        }
    }
    Ok(warnings)
}

/// Asked again for each container, because an admitted pod's images can change.
pub fn check_host_image(pod: &Pod, facts: &Facts, image: &str) -> crate::sys::Result<()> {
    let is_local = pod.source() == "file" || (facts.is_standalone && !pod.is_static());
    if is_local || !Reference::parse(image).is_ok_and(|image| image.is_host()) {
        return Ok(());
    }
    Err(crate::sys::Error::new("`image: host` is only for pods in the node's manifest folder or its own API")
        .remedy("Name an image from a registry."))
}

fn allocatable(facts: &Facts) -> Amounts {
    let has = &facts.allocatable;
    let mut amounts = has.other.clone();
    // A pod waits for a device that is missing or in use.
    amounts.retain(|name, _| !facts.devices.covers(name));
    for (name, amount) in [(CPU, has.milli_cpu), (MEMORY, has.memory_bytes), (STORAGE, has.storage_bytes)] {
        amounts.insert(name.into(), amount);
    }
    amounts.insert(PODS.into(), has.pods);
    amounts
}

fn fits(pod: &Pod, others: &[Arc<Pod>], facts: &Facts, allocatable: &Amounts) -> Result<(), Misfit> {
    let others: Vec<&Pod> = others.iter().map(Arc::as_ref).collect();
    placement::fits_resources(pod, &others, allocatable)?;
    placement::matches_node(pod, &facts.name, &facts.labels)?;
    placement::fits_ports(pod, &others)?;
    if pod.is_static() { Ok(()) } else { placement::tolerates(pod, &facts.taints, &[TaintEffect::NoExecute]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CONFIG_SOURCE, Taint};
    use crate::node::prepare::fixtures::{facts, pod};
    use serde_json::json;

    fn reason(pod: &Pod, facts: &Facts) -> String {
        let other = self::pod(json!({"containers": [{"ports": [{"hostPort": 80}]}]}));
        admit(pod, &[Arc::new(other)], facts).err().map(|refusal| refusal.reason).unwrap_or_default()
    }

    #[test]
    fn each_refusal_has_its_reason() {
        let asking = |name: &str, amount: &str| json!({"containers": [{"resources": {"requests": {name: amount}}}]});
        let named = |node: &str| {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            json!({"affinity": {"nodeAffinity": required}})
        };
        for (spec, want) in [
            (asking("cpu", "2"), ""),
            (asking("cpu", "2001m"), "OutOfcpu"),
            (asking("memory", "2Gi"), "OutOfmemory"),
            (asking("ephemeral-storage", "1"), "OutOfephemeral-storage"),
            (json!({"nodeSelector": {"kubernetes.io/os": "linux"}}), ""),
            (json!({"nodeSelector": {"disk": "ssd"}}), "NodeAffinity"),
            (named("board"), ""),
            (named("other"), "NodeAffinity"),
            (json!({"nodeName": "other"}), "NodeName"),
            (json!({"containers": [{"ports": [{"hostPort": 80}]}]}), "NodePorts"),
            (json!({"os": {"name": "windows"}}), "PodOSNotSupported"),
            (json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax"}]}}), "SysctlForbidden"),
            (json!({"hostUsers": false}), "UnsupportedField"),
            (json!({"initContainers": [{"image": "host"}]}), "HostImageForbidden"),
            (json!({"ephemeralContainers": [{"image": "host", "volumeDevices": [{}]}]}), ""),
            (asking("hugepages-2Mi", "2Mi"), "UnsupportedField"),
        ] {
            assert_eq!(reason(&pod(spec.clone()), &facts()), want, "{spec}");
        }
        let warnings = admit(&pod(asking("a.test/radio", "1")), &[], &facts()).unwrap();
        assert!(matches!(&warnings[..], [only] if only.contains("a.test/radio")), "{warnings:?}");
        for none_of in ["a.test/radio", "hugepages-2Mi"] {
            assert_eq!(admit(&pod(asking(none_of, "0")), &[], &facts()), Ok(Vec::new()));
        }
    }

    #[test]
    fn the_source_decides_on_taints_and_the_host_image() {
        let mut tainted = facts();
        tainted.taints = [("a", TaintEffect::NoExecute), ("b", TaintEffect::NoSchedule)]
            .map(|(key, effect)| Taint { key: key.into(), effect, ..Taint::default() })
            .into();
        for (source, spec, want) in [
            ("api", json!({}), "TaintToleration"),
            ("api", json!({"tolerations": [{"key": "a", "operator": "Exists"}]}), ""),
            ("http", json!({}), ""),
            ("http", json!({"containers": [{"image": "host"}]}), "HostImageForbidden"),
            ("file", json!({"containers": [{"image": "host"}]}), ""),
        ] {
            let mut pod = pod(spec);
            pod.metadata.annotations.insert(CONFIG_SOURCE.into(), source.into());
            assert_eq!(reason(&pod, &tainted), want, "{source}");
        }
    }
}
