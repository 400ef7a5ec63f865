//! The defaults of pods and their templates.

use serde_json::{Value, json};

use super::{Fields, child, set_default, set_defaults, visit};
use crate::model::{FromJson, PodSpec, ToJson};

pub const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

/// A default a line: a path as `visit` takes it, whose last step is the field, and JSON.
const POD_SPEC: &str = r#"dnsPolicy "ClusterFirst"
restartPolicy "Always"
schedulerName "default-scheduler"
securityContext {}
terminationGracePeriodSeconds 30
volumes.*.configMap|secret|downwardAPI|projected.defaultMode 420
volumes.*.downwardAPI.items.*.fieldRef.apiVersion "v1"
volumes.*.downwardAPI.items.*.resourceFieldRef.divisor "0"
volumes.*.projected.sources.*.downwardAPI.items.*.fieldRef.apiVersion "v1"
volumes.*.projected.sources.*.downwardAPI.items.*.resourceFieldRef.divisor "0"
volumes.*.projected.sources.*.serviceAccountToken.expirationSeconds 3600
volumes.*.ephemeral.volumeClaimTemplate.spec.volumeMode "Filesystem""#;

const CONTAINER: &str = r#"terminationMessagePath "/dev/termination-log"
terminationMessagePolicy "File"
ports.*.protocol "TCP"
env.*.valueFrom.fieldRef.apiVersion "v1"
env.*.valueFrom.resourceFieldRef.divisor "0"
livenessProbe|readinessProbe|startupProbe.timeoutSeconds 1
livenessProbe|readinessProbe|startupProbe.periodSeconds 10
livenessProbe|readinessProbe|startupProbe.successThreshold 1
livenessProbe|readinessProbe|startupProbe.failureThreshold 3
livenessProbe|readinessProbe|startupProbe.grpc.service ""
livenessProbe|readinessProbe|startupProbe.httpGet.path "/"
livenessProbe|readinessProbe|startupProbe.httpGet.scheme "HTTP"
lifecycle.postStart|preStop.httpGet.path "/"
lifecycle.postStart|preStop.httpGet.scheme "HTTP""#;

/// The defaults that a pod shares with a template.
pub fn pod_spec(spec: &mut Value) {
    set_defaults(spec, "", POD_SPEC);
    set_defaults(spec, "volumes.*", super::VOLUME_SOURCE);
    for list in ["initContainers", "containers", "ephemeralContainers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            set_defaults(container, "", CONTAINER);
            let policy = if is_latest(container["image"].as_str().unwrap_or("")) { "Always" } else { "IfNotPresent" };
            visit(container, "", &mut |container| set_default(container, "imagePullPolicy", policy.into()));
        }
    }
    visit(spec, "volumes.*", &mut |volume| {
        if volume.keys().all(|key| key == "name") {
            set_default(volume, "emptyDir", json!({}));
        }
    });
    visit(spec, "", &mut |spec| {
        if let Some(account) = spec.get("serviceAccountName").or(spec.get("serviceAccount")).cloned() {
            spec.insert("serviceAccount".into(), account.clone());
            spec.insert("serviceAccountName".into(), account);
        }
    });
}

/// Whether the image is a well-formed reference that is tagged `latest`, or has neither tag nor digest.
fn is_latest(image: &str) -> bool {
    let (named, digest) = image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
    let Some(name) = named.strip_suffix(":latest").or(digest.is_none().then_some(named)) else { return false };
    let is_host = |first: &str| first.contains(['.', ':']) || first.contains(char::is_uppercase);
    let (host, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or(("a", name));
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_plain) && part.ends_with(is_plain) && part.chars().all(|c| is_plain(c) || "._-".contains(c))
    };
    path.len() <= 255
        && path.split('/').all(is_part)
        && (host.starts_with('[') || host.to_ascii_lowercase().split(':').all(is_part))
}

/// What only a pod gets, once it has what a template gets.
pub fn pod(pod: &mut Value) {
    let Some(spec) = pod.get_mut("spec").filter(|spec| spec.is_object()) else { return };
    if spec["terminationGracePeriodSeconds"].as_i64().is_some_and(i64::is_negative) {
        spec["terminationGracePeriodSeconds"] = 1.into();
    }
    set_defaults(spec, "", "enableServiceLinks true");
    visit(spec, "containers|initContainers.*.resources", &mut request_the_limits);
    pod_resources(spec);
    if spec["hostNetwork"] == true {
        visit(spec, "containers|initContainers.*.ports.*", &mut |port| {
            if let Some(number) = port.get("containerPort").cloned() {
                set_default(port, "hostPort", number);
            }
        });
    }
}

/// What a pod's labels and annotations add to its spec, on create only.
pub fn new_pod(pod: &mut Value) {
    let metadata = pod["metadata"].clone();
    let Some(spec) = pod.get_mut("spec") else { return };
    for terms in [
        "affinity.podAffinity|podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution.*",
        "affinity.podAffinity|podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution.*.podAffinityTerm",
        "topologySpreadConstraints.*",
    ] {
        visit(spec, terms, &mut |term| select_by_label_keys(term, &metadata["labels"]));
    }
    apparmor_from_annotations(spec, &metadata["annotations"]);
}

fn set_amount(resources: &mut Fields, list: &str, name: &str, amount: Value) {
    child(resources, list).into_iter().for_each(|list| set_default(list, name, amount.clone()));
}

fn request_the_limits(resources: &mut Fields) {
    for (name, limit) in resources.get("limits").and_then(Value::as_object).cloned().unwrap_or_default() {
        set_amount(resources, "requests", &name, limit);
    }
}

/// Once a pod has limits of its own, its requests default to its containers' total, or else to those limits.
fn pod_resources(spec: &mut Value) {
    if spec["resources"].is_null() {
        return;
    }
    let Ok(view) = PodSpec::read(spec) else { return };
    visit(spec, "resources", &mut |resources| {
        for (name, total) in view.container_totals(|resources| &resources.limits) {
            let is_set = !view.resources.limits.is_empty() || !view.resources.requests.is_empty();
            if is_set && name.starts_with("hugepages-") && !view.resources.requests.contains_key(&name) {
                set_amount(resources, "limits", &name, total.to_value());
            }
        }
        let Some(limits) = resources.get("limits").and_then(Value::as_object).cloned() else { return };
        for (name, total) in view.container_totals(|resources| &resources.requests) {
            if name == "cpu" || name == "memory" {
                set_amount(resources, "requests", &name, total.to_value());
            }
        }
        for (name, limit) in limits {
            if name == "cpu" || name == "memory" || name.starts_with("hugepages-") {
                set_amount(resources, "requests", &name, limit);
            }
        }
    });
}

fn select_by_label_keys(term: &mut Fields, labels: &Value) {
    for (list, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
        for key in term.get(list).and_then(Value::as_array).cloned().unwrap_or_default() {
            if let Some(value) = key.as_str().and_then(|key| labels.get(key))
                && let Some(Value::Object(selector)) = term.get_mut("labelSelector")
                && let Value::Array(rules) = selector.entry("matchExpressions").or_insert(json!([]))
            {
                rules.push(json!({"key": key, "operator": operator, "values": [value]}));
            }
        }
    }
}

fn apparmor_from_annotations(spec: &mut Value, annotations: &Value) {
    if spec["os"]["name"] == "windows" {
        return;
    }
    let shared = spec["securityContext"]["appArmorProfile"].clone();
    visit(spec, "containers|initContainers|ephemeralContainers.*", &mut |container| {
        let name = container.get("name").and_then(Value::as_str).unwrap_or("");
        let profile = annotations[&format!("{APPARMOR_ANNOTATION}{name}")].as_str().and_then(annotated_profile);
        if let Some(profile) = profile.filter(|profile| *profile != shared)
            && let Some(context) = child(container, "securityContext")
        {
            set_default(context, "appArmorProfile", profile);
        }
    });
}

/// The seccomp or AppArmor profile that an annotation of the old style names.
pub fn annotated_profile(text: &str) -> Option<Value> {
    match text {
        "unconfined" => Some(json!({"type": "Unconfined"})),
        "runtime/default" => Some(json!({"type": "RuntimeDefault"})),
        _ => {
            let name = text.strip_prefix("localhost/").filter(|name| !name.is_empty() && name.trim() == *name)?;
            Some(json!({"type": "Localhost", "localhostProfile": name}))
        }
    }
}
