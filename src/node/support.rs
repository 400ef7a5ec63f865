//! Classes every field of a Pod as supported, warned or refused, so that none is ignored in silence.
//!
//! `docs/pod-fields.md` is printed from the same table.

use std::fmt;

use serde_json::Value;

use crate::model::{Pod, Quantity, validate};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// As the API server writes it, such as `spec.containers[0].resizePolicy`.
    pub field: String,
    /// Otherwise the pod runs, with a Warning.
    pub refused: bool,
    /// Whole sentences.
    pub message: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.field, self.message)
    }
}

/// A place, and the fields there that work. `container`, `probe` and `resources` stand for every place of
/// their kind (see `place`). A trailing `*` takes in all that is below a field.
const SUPPORTED: &[(&str, &str)] = &[
    ("", "apiVersion kind metadata* spec status*"),
    (
        "spec",
        "activeDeadlineSeconds affinity* automountServiceAccountToken containers dnsConfig* dnsPolicy \
         enableServiceLinks ephemeralContainers hostAliases* hostIPC hostNetwork hostPID hostUsers hostname \
         hostnameOverride imagePullSecrets* initContainers nodeName nodeSelector os* overhead preemptionPolicy priority \
         priorityClassName readinessGates* resources restartPolicy schedulerName schedulingGates* securityContext \
         serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain \
         terminationGracePeriodSeconds tolerations* topologySpreadConstraints* volumes",
    ),
    (
        "spec.securityContext",
        "appArmorProfile* fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy \
         seLinuxOptions* seccompProfile* supplementalGroups supplementalGroupsPolicy sysctls* windowsOptions*",
    ),
    ("spec.volumes", "configMap* downwardAPI* emptyDir hostPath* name persistentVolumeClaim* projected secret*"),
    ("spec.volumes.emptyDir", "medium sizeLimit"),
    ("spec.volumes.projected", "defaultMode sources"),
    ("spec.volumes.projected.sources", "configMap* downwardAPI* secret* serviceAccountToken*"),
    (
        "container",
        "args command env envFrom* image imagePullPolicy lifecycle livenessProbe name ports* readinessProbe resources \
         restartPolicy securityContext startupProbe stdin stdinOnce targetContainerName terminationMessagePath \
         terminationMessagePolicy tty volumeMounts workingDir",
    ),
    ("container.env", "name value valueFrom"),
    ("container.env.valueFrom", "configMapKeyRef* fieldRef* resourceFieldRef* secretKeyRef*"),
    ("container.lifecycle", "postStart* preStop* stopSignal"),
    (
        "container.securityContext",
        "allowPrivilegeEscalation appArmorProfile* capabilities* privileged procMount readOnlyRootFilesystem runAsGroup \
         runAsNonRoot runAsUser seLinuxOptions* seccompProfile* windowsOptions*",
    ),
    ("container.volumeMounts", "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr"),
    (
        "probe",
        "exec* failureThreshold grpc* httpGet* initialDelaySeconds periodSeconds successThreshold tcpSocket* \
         terminationGracePeriodSeconds timeoutSeconds",
    ),
    ("resources", "limits requests"),
];

/// Fields, or values of them, that coracle does not honour. The first row that applies counts.
struct Gap {
    at: &'static [&'static str],
    fields: &'static str,
    applies: fn(&Value) -> bool,
    refused: bool,
    message: &'static str,
}

const fn refused(at: &'static [&str], fields: &'static str, applies: fn(&Value) -> bool, why: &'static str) -> Gap {
    Gap { at, fields, applies, refused: true, message: why }
}

const fn warned(at: &'static [&str], fields: &'static str, applies: fn(&Value) -> bool, why: &'static str) -> Gap {
    Gap { at, fields, applies, refused: false, message: why }
}

const SECURITY: &[&str] = &["spec.securityContext", "container.securityContext"];

const NO_CLAIMS: &str = "Dynamic resource claims are not implemented.";

const GAPS: &[Gap] = &[
    refused(
        &["spec"],
        "hostUsers",
        |value| value == false,
        "User namespaces are not implemented, so it cannot be false.",
    ),
    refused(
        &["spec"],
        "hostnameOverride",
        is_bad_hostname,
        "It must be a lower-case DNS name of at most 64 characters.",
    ),
    refused(&["spec"], "runtimeClassName", is_set, "There is only the built-in runtime. Remove the field to use that."),
    refused(&["spec"], "resourceClaims", is_set, NO_CLAIMS),
    refused(&["resources"], "claims", is_set, NO_CLAIMS),
    refused(
        &["resources"],
        "limits requests",
        |list| has_amount(list, "hugepages-"),
        "Huge pages are not implemented.",
    ),
    refused(
        SECURITY,
        "appArmorProfile",
        |profile| profile["type"] != "Unconfined",
        "AppArmor is not implemented, so the only profile is Unconfined.",
    ),
    refused(
        &["metadata"],
        "annotations",
        names_apparmor_profile,
        "AppArmor is not implemented, so its annotations can only say unconfined.",
    ),
    warned(
        &["metadata"],
        "annotations",
        |all| has_key(all, "kubernetes.io/ingress-bandwidth") || has_key(all, "kubernetes.io/egress-bandwidth"),
        "The ingress-bandwidth and egress-bandwidth annotations are enforced only by a CNI plugin.",
    ),
    warned(
        SECURITY,
        "seLinuxOptions",
        |options| options["type"] == "spc_t",
        "SELinux is not implemented. The type spc_t asks for no confinement, so the pod runs without a label.",
    ),
    refused(SECURITY, "seLinuxOptions", is_set, "SELinux is not implemented, so a confining label cannot be applied."),
    refused(
        &["container.securityContext"],
        "procMount",
        |value| value == "Unmasked",
        "Unmasked needs a user namespace, and those are not implemented.",
    ),
    refused(
        &["container"],
        "restartPolicy",
        |value| value != "Always",
        "A container's own policy can only be Always, which makes an init container a sidecar.",
    ),
    refused(
        &["container.lifecycle"],
        "stopSignal",
        |name| name.as_str().and_then(crate::runtime::signal_number).is_none(),
        "It must name a signal, such as SIGINT.",
    ),
    refused(&["container"], "restartPolicyRules", is_set, "Restart rules are not implemented."),
    warned(&["container"], "resizePolicy", is_set, "A running container is not resized."),
    refused(
        &["container"],
        "volumeDevices",
        is_set,
        "Block volumes are not implemented. Mount the device as a hostPath.",
    ),
    refused(&["container.env.valueFrom"], "fileKeyRef", is_set, "Variables from files are not implemented."),
    refused(
        &["spec.volumes.emptyDir"],
        "medium",
        |value| value != "" && value != "Memory",
        "Huge pages are not implemented, so the only medium is Memory.",
    ),
    refused(
        &["spec.volumes.projected.sources"],
        "clusterTrustBundle podCertificate",
        |_| true,
        "This source is not implemented. Use a ConfigMap or a Secret.",
    ),
    refused(
        &["spec.volumes"],
        "awsElasticBlockStore azureDisk azureFile cephfs cinder csi ephemeral fc flexVolume flocker gcePersistentDisk \
         gitRepo glusterfs image iscsi nfs photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume",
        |_| true,
        "This kind of volume is not implemented. Mount the storage on the machine, and use a hostPath.",
    ),
];

/// A newer API server can send these.
const UNKNOWN: &str = "This field is not in the version of Kubernetes that coracle follows, and has no effect.";

fn is_set(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
        other => !other.is_null(),
    }
}

/// Validation passes over this field, as an API server does while its feature gate is off.
fn is_bad_hostname(value: &Value) -> bool {
    value.as_str().is_none_or(|name| name.len() > 64 || validate::dns_subdomain(name).is_err())
}

fn has_key(map: &Value, prefix: &str) -> bool {
    map.as_object().is_some_and(|map| map.keys().any(|key| key.starts_with(prefix)))
}

/// Charts often list a resource with an amount of zero.
fn has_amount(list: &Value, prefix: &str) -> bool {
    let mut all = list.as_object().into_iter().flatten();
    all.any(|(name, amount)| name.starts_with(prefix) && !Quantity::from_value(amount).is_some_and(Quantity::is_zero))
}

fn names_apparmor_profile(annotations: &Value) -> bool {
    let mut all = annotations.as_object().into_iter().flatten();
    all.any(|(key, profile)| {
        key.starts_with("container.apparmor.security.beta.kubernetes.io/") && profile != "unconfined"
    })
}

/// The table's name for the place below a field.
fn place(at: &str, field: &str) -> String {
    match (at, field) {
        ("spec", "containers" | "initContainers" | "ephemeralContainers") => "container".into(),
        ("container", "livenessProbe" | "readinessProbe" | "startupProbe") => "probe".into(),
        ("spec" | "container", "resources") => "resources".into(),
        ("", _) => field.into(),
        _ => format!("{at}.{field}"),
    }
}

fn supported(at: &str) -> Option<&'static str> {
    SUPPORTED.iter().find(|(place, _)| *place == at).map(|(_, fields)| *fields)
}

fn lists(fields: &str, field: &str) -> bool {
    fields.split(' ').any(|listed| listed.trim_end_matches('*') == field)
}

fn gaps(at: &str, field: &str) -> impl Iterator<Item = &'static Gap> {
    GAPS.iter().filter(move |gap| gap.at.contains(&at) && lists(gap.fields, field))
}

/// Whether any container uses the volume. The others are never set up.
pub fn is_mounted(pod: &Pod, volume: &str) -> bool {
    pod.all_containers().any(|container| container.volume_mounts.iter().any(|mount| mount.name == volume))
}

pub fn review(pod: &Pod) -> Vec<Finding> {
    let mut findings = Vec::new();
    inspect(&pod.to_value(), "", "", &mut findings);
    for (index, _) in pod.spec.volumes.iter().enumerate().filter(|(_, volume)| !is_mounted(pod, &volume.name)) {
        let unused = format!("spec.volumes[{index}].");
        findings.iter_mut().for_each(|finding| finding.refused &= !finding.field.starts_with(&unused));
    }
    for (index, _) in pod.spec.containers.iter().enumerate().filter(|(_, container)| container.is_sidecar()) {
        let message = "It has an effect only on an init container. The pod's restartPolicy applies.";
        findings.push(Finding { field: format!("spec.containers[{index}].restartPolicy"), refused: false, message });
    }
    findings
}

/// Goes no deeper than the table does.
fn inspect(object: &Value, at: &str, path: &str, findings: &mut Vec<Finding>) {
    for (name, value) in object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let (field, below) = (if path.is_empty() { name.clone() } else { format!("{path}.{name}") }, place(at, name));
        if let Some(gap) = gaps(at, name).find(|gap| (gap.applies)(value)) {
            findings.push(Finding { field, refused: gap.refused, message: gap.message });
        } else if supported(at).is_some_and(|fields| !lists(fields, name)) && gaps(at, name).next().is_none() {
            findings.push(Finding { field, refused: false, message: UNKNOWN });
        } else if supported(&below).is_some() || below == "metadata" {
            inspect(value, &below, &field, findings);
            for (index, item) in value.as_array().into_iter().flatten().enumerate() {
                inspect(item, &below, &format!("{field}[{index}]"), findings);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fields::{Struct, Type};
    use crate::node::prepare::fixtures::pod;
    use serde_json::json;

    /// Checks the fields of `fields` against the table, and notes each as `place field`.
    fn class(fields: Struct, at: &str, seen: &mut Vec<String>) {
        let works = supported(at).unwrap_or_else(|| panic!("the fields of {at} are not classed"));
        for field in fields.fields() {
            let name = field.name();
            assert!(lists(works, name) || gaps(at, name).next().is_some(), "{at}: {name} is not classed");
            seen.push(format!("{at} {name}"));
            if let (Type::Struct(below), true) = (field.element, works.split(' ').any(|listed| listed == name)) {
                class(below, &place(at, name), seen);
            }
        }
    }

    #[test]
    fn the_table_has_every_field_of_a_pod_and_no_other() {
        let mut seen = vec!["metadata annotations".to_owned()];
        class(Struct::of(&json!({"apiVersion": "v1", "kind": "Pod"})).unwrap(), "", &mut seen);
        let gaps = GAPS.iter().flat_map(|gap| gap.at.iter().map(|at| (*at, gap.fields)));
        for (at, fields) in SUPPORTED.iter().copied().chain(gaps) {
            for name in fields.split(' ') {
                assert!(seen.contains(&format!("{at} {}", name.trim_end_matches('*'))), "{at} has no field {name}");
            }
        }
    }

    #[test]
    fn the_manual_prints_the_table() {
        let code = |words: &str| words.split(' ').map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ");
        let mut table = String::from("| Place | Fields | Class | Why |\n| --- | --- | --- | --- |\n");
        for (at, fields) in SUPPORTED {
            table +=
                &format!("| {} | {} | supported | |\n", code(if at.is_empty() { "Pod" } else { at }), code(fields));
        }
        for (class, refused) in [("warned", false), ("refused", true)] {
            for gap in GAPS.iter().filter(|gap| gap.refused == refused) {
                table +=
                    &format!("| {} | {} | {class} | {} |\n", code(&gap.at.join(" ")), code(gap.fields), gap.message);
            }
        }
        let manual = include_str!("../../docs/pod-fields.md");
        assert!(manual.contains(&format!("\n\n{table}\n")), "docs/pod-fields.md should hold:\n{table}");
    }

    #[test]
    fn findings_name_the_field_and_spare_harmless_values() {
        let in_container = |fields: Value| json!({"containers": [{}, fields]});
        let secured = |fields: Value| json!({"securityContext": fields});
        let volumes = json!([{"name": "used", "nfs": {}}, {"name": "unused", "csi": {}}]);
        for (spec, want) in [
            (json!({"hostUsers": true, "runtimeClassName": null, "resourceClaims": []}), ""),
            (json!({"hostUsers": false}), "refused spec.hostUsers"),
            (json!({"fromTheFuture": 1}), "warned spec.fromTheFuture"),
            (secured(json!({"appArmorProfile": {"type": "Unconfined"}, "seLinuxOptions": {}})), ""),
            (secured(json!({"seLinuxOptions": {"type": "spc_t"}})), "warned spec.securityContext.seLinuxOptions"),
            (secured(json!({"seLinuxOptions": {"level": "s0"}})), "refused spec.securityContext.seLinuxOptions"),
            (
                in_container(secured(json!({"appArmorProfile": {"type": "RuntimeDefault"}}))),
                "refused spec.containers[1].securityContext.appArmorProfile",
            ),
            (
                in_container(json!({"resources": {"limits": {"hugepages-2Mi": "2Mi", "ephemeral-storage": "1"}}})),
                "refused spec.containers[1].resources.limits",
            ),
            (
                json!({"volumes": volumes, "initContainers": [{"volumeMounts": [{"name": "used"}]}]}),
                "refused spec.volumes[0].nfs, warned spec.volumes[1].csi",
            ),
        ] {
            let word =
                |finding: Finding| format!("{} {}", if finding.refused { "refused" } else { "warned" }, finding.field);
            assert_eq!(review(&pod(spec)).into_iter().map(word).collect::<Vec<_>>().join(", "), want);
        }
        for (profile, findings) in [("unconfined", 0), ("runtime/default", 1)] {
            let annotations = json!({"container.apparmor.security.beta.kubernetes.io/main": profile});
            let pod = Pod::from_value(&json!({"metadata": {"annotations": annotations}})).unwrap();
            assert_eq!(review(&pod).len(), findings);
        }
    }
}
