//! Makes of an object what the API server stores, short of what its admission plugins and allocators add.

mod pod;
mod service;

use base64::Engine;
use serde_json::{Map, Value, json};

use super::fields::Struct;
use super::{normalise, pod_spec_path};
pub(super) use pod::{APPARMOR_ANNOTATION, annotated_profile};
pub(super) use service::is_external;

/// The labels that tie a Job's pods to it, each with the field of the Job's metadata that it repeats.
pub const JOB_LABELS: [(&str, &str); 4] = [
    ("controller-uid", "uid"),
    ("job-name", "name"),
    ("batch.kubernetes.io/controller-uid", "uid"),
    ("batch.kubernetes.io/job-name", "name"),
];

/// A default a line: the kinds, a path as `visit` takes it whose last step is the field, and JSON.
const BY_KIND: &str = r#"Secret type "Opaque"
Deployment|ReplicaSet spec.replicas 1
Deployment|DaemonSet spec.revisionHistoryLimit 10
Deployment spec.progressDeadlineSeconds 600
Deployment spec.strategy.type "RollingUpdate"
DaemonSet spec.updateStrategy.type "RollingUpdate"
Job spec.completionMode "NonIndexed"
Job spec.manualSelector false
Job|CronJob spec.suspend false
CronJob spec.concurrencyPolicy "Allow"
CronJob spec.successfulJobsHistoryLimit 3
CronJob spec.failedJobsHistoryLimit 1
Service spec.type "ClusterIP"
Service spec.sessionAffinity "None"
Service spec.ports.*.protocol "TCP"
EndpointSlice ports.*.name ""
EndpointSlice ports.*.protocol "TCP"
PersistentVolume spec.persistentVolumeReclaimPolicy "Retain"
PersistentVolume|PersistentVolumeClaim spec.volumeMode "Filesystem"
TokenRequest spec.expirationSeconds 3600"#;

/// Of a pod's volume, and of a PersistentVolume's spec.
const VOLUME_SOURCE: &str = r#"hostPath.type ""
iscsi.iscsiInterface "default"
rbd.pool "rbd"
rbd.user "admin"
rbd.keyring "/etc/ceph/keyring"
azureDisk.cachingMode "ReadWrite"
azureDisk.fsType "ext4"
azureDisk.kind "Shared"
azureDisk.readOnly false
scaleIO.storageMode "ThinProvisioned"
scaleIO.fsType "xfs""#;

/// For a new object. The namespace, the status, `identify` and `gates::drop_disabled` are left to the caller.
pub fn apply(object: &mut Value) {
    match on_every_write(object).as_str() {
        "Pod" => pod::new_pod(object),
        "Service" => service::addresses(object),
        "PersistentVolumeClaim" => visit(object, "spec", &mut data_source),
        _ => {}
    }
}

/// For the new version of a stored object, which keeps what was given to the old one and it leaves out.
pub fn apply_to_update(new: &mut Value, old: &Value) {
    match on_every_write(new).as_str() {
        "Service" => {
            service::inherit(new, old);
            service::addresses(new);
        }
        "PersistentVolumeClaim" => visit(new, "spec", &mut data_source),
        "Job" => job_labels(new),
        "Namespace" => namespace_label(new),
        _ => {}
    }
}

/// What a new object gets once it has its name and uid.
pub fn identify(object: &mut Value) {
    let metadata = object["metadata"].clone();
    match object["kind"].as_str() {
        Some("Job") => {
            if object["spec"]["manualSelector"] != true && metadata["uid"].is_string() {
                for (label, field) in JOB_LABELS.into_iter().filter(|(_, field)| metadata[field].is_string()) {
                    default_at(object, "spec.template.metadata.labels", label, metadata[field].clone());
                }
                default_at(object, "spec.selector.matchLabels", JOB_LABELS[2].0, metadata["uid"].clone());
            }
            job_labels(object);
        }
        Some("Namespace") => {
            namespace_label(object);
            default_at(object, "spec", "finalizers", json!([]));
            if let Some(Value::Array(finalizers)) = object.pointer_mut("/spec/finalizers")
                && !finalizers.iter().any(|name| name == "kubernetes")
            {
                finalizers.push("kubernetes".into());
            }
        }
        _ => {}
    }
}

/// Returns the kind.
fn on_every_write(object: &mut Value) -> String {
    let Some(fields) = Struct::of(object) else { return String::new() };
    let kind = object["kind"].as_str().unwrap_or("").to_owned();
    normalise(fields, object);
    if let Some(Value::Array(owners)) = object.pointer_mut("/metadata/ownerReferences") {
        let mut seen = std::collections::BTreeSet::new();
        owners.retain(|owner| seen.insert(owner.to_string()));
    }
    for (kinds, default) in BY_KIND.lines().filter_map(|line| line.split_once(' ')) {
        if kinds.split('|').any(|listed| listed == kind) {
            set_defaults(object, "", default);
        }
    }
    pod_spec_path(&kind).and_then(|path| reach(object, path)).map(pod::pod_spec);
    match kind.as_str() {
        "Pod" => pod::pod(object),
        "Secret" => visit(object, "", &mut string_data),
        "Service" => service::service(object),
        "Deployment" => rolling_update(object, "spec.strategy", "25%".into(), "25%".into()),
        "DaemonSet" => {
            rolling_update(object, "spec.updateStrategy", 1.into(), 0.into());
            set_defaults(object, "spec.updateStrategy.rollingUpdate", "maxUnavailable 0\nmaxSurge 0");
        }
        "Job" => {
            visit(object, "spec", &mut job);
            failure_conditions(object, "spec");
        }
        "CronJob" => failure_conditions(object, "spec.jobTemplate.spec"),
        "EndpointSlice" => visit(object, "endpoints.*", &mut |endpoint| _ = endpoint.remove("deprecatedTopology")),
        "ServiceAccount" => visit(object, "secrets.*", &mut |secret| secret.retain(|field, _| field == "name")),
        "PersistentVolume" => set_defaults(object, "spec", VOLUME_SOURCE),
        "Node" => node(object),
        _ => {}
    }
    kind
}

type Fields = Map<String, Value>;

/// Calls `action` on each map at a dotted path, in which `*` is every item of a list and `a|b` is both.
pub(super) fn visit(value: &mut Value, path: &str, action: &mut dyn FnMut(&mut Fields)) {
    let (step, rest) = path.split_once('.').unwrap_or((path, ""));
    match (step, value) {
        ("", Value::Object(map)) => action(map),
        ("*", Value::Array(items)) => items.iter_mut().for_each(|item| visit(item, rest, action)),
        (_, Value::Object(map)) => {
            for name in step.split('|') {
                map.get_mut(name).into_iter().for_each(|child| visit(child, rest, action));
            }
        }
        _ => {}
    }
}

/// The value at a dotted path of fields.
pub(super) fn reach<'a>(value: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').try_fold(value, |value, name| value.get_mut(name))
}

/// The map under `name`, made if need be. `None` if something else is there.
fn child<'a>(map: &'a mut Fields, name: &str) -> Option<&'a mut Fields> {
    map.entry(name).or_insert(json!({})).as_object_mut()
}

fn set_default(map: &mut Fields, name: &str, value: Value) {
    map.entry(name).or_insert(value);
}

/// Makes the maps along the dotted path if need be.
fn default_at(object: &mut Value, path: &str, name: &str, value: Value) {
    if let Some(map) = object.as_object_mut().and_then(|map| path.split('.').try_fold(map, child)) {
        set_default(map, name, value);
    }
}

/// The table's lines are a path, which starts at `below`, and JSON.
fn set_defaults(value: &mut Value, below: &str, table: &str) {
    for (path, json) in table.lines().filter_map(|line| line.split_once(' ')) {
        let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
        let parent = if below.is_empty() { parent.into() } else { format!("{below}.{parent}") };
        visit(value, &parent, &mut |map| set_default(map, name, serde_json::from_str(json).unwrap_or_default()));
    }
}

fn string_data(secret: &mut Fields) {
    if let Some(Value::Object(texts)) = secret.remove("stringData")
        && let Some(data) = child(secret, "data")
    {
        for (key, text) in texts {
            data.insert(key, base64::engine::general_purpose::STANDARD.encode(text.as_str().unwrap_or("")).into());
        }
    }
}

fn rolling_update(object: &mut Value, strategy: &str, unavailable: Value, surge: Value) {
    if let Some(strategy) = reach(object, strategy).filter(|strategy| strategy["type"] == "RollingUpdate") {
        default_at(strategy, "rollingUpdate", "maxUnavailable", unavailable);
        default_at(strategy, "rollingUpdate", "maxSurge", surge);
    }
}

/// A CronJob's template gets none of these.
fn job(spec: &mut Fields) {
    if !spec.contains_key("parallelism") {
        set_default(spec, "completions", 1.into());
        set_default(spec, "parallelism", 1.into());
    }
    let retries = if spec.contains_key("backoffLimitPerIndex") { i32::MAX } else { 6 };
    set_default(spec, "backoffLimit", retries.into());
    let replace_when = if spec.contains_key("podFailurePolicy") { "Failed" } else { "TerminatingOrFailed" };
    set_default(spec, "podReplacementPolicy", replace_when.into());
}

fn failure_conditions(object: &mut Value, job_spec: &str) {
    visit(object, &format!("{job_spec}.podFailurePolicy.rules.*.onPodConditions.*"), &mut |condition| {
        if condition.get("status").is_none_or(|status| status == "") {
            condition.insert("status".into(), "True".into());
        }
    });
}

fn job_labels(job: &mut Value) {
    if let Some(labels) = job.pointer("/spec/template/metadata/labels").cloned() {
        default_at(job, "metadata", "labels", labels);
    }
}

fn namespace_label(namespace: &mut Value) {
    visit(namespace, "metadata", &mut |metadata| {
        if let Some(name) = metadata.get("name").cloned()
            && let Some(labels) = child(metadata, "labels")
        {
            labels.insert("kubernetes.io/metadata.name".into(), name);
        }
    });
}

/// Each of a claim's two fields for its source fills in the other. The older one may name only two kinds.
fn data_source(spec: &mut Fields) {
    if let Some(Value::Object(source)) = spec.get("dataSourceRef")
        && source.get("namespace").is_some_and(|namespace| namespace != "")
    {
        // Sources in other namespaces are behind a feature gate.
        spec.remove("dataSourceRef");
    }
    let is_known = |source: &Value| match source["apiGroup"].as_str().unwrap_or("") {
        "" => source["kind"] == "PersistentVolumeClaim",
        group => group == "snapshot.storage.k8s.io" && source["kind"] == "VolumeSnapshot",
    };
    match (spec.get("dataSource").cloned(), spec.get("dataSourceRef").cloned()) {
        (Some(source), None) if is_known(&source) => set_default(spec, "dataSourceRef", source),
        (Some(_), None) => _ = spec.remove("dataSource"),
        (None, Some(mut source)) => {
            source.as_object_mut().map(|source| source.remove("namespace"));
            set_default(spec, "dataSource", source);
        }
        _ => {}
    }
}

fn node(node: &mut Value) {
    visit(node, "spec", &mut |spec| one_and_all(spec, "podCIDR", "podCIDRs"));
    visit(node, "status", &mut |status| {
        status.get("capacity").cloned().into_iter().for_each(|capacity| set_default(status, "allocatable", capacity));
    });
}

/// Brings a field and the list that came to replace it into step. Where they differ, the field counts.
fn one_and_all(map: &mut Fields, one: &str, all: &str) {
    match (map.get(one).cloned(), map.get(all).and_then(|all| all.get(0)).cloned()) {
        (Some(given), first) if first.as_ref() != Some(&given) => _ = map.insert(all.into(), Value::Array(vec![given])),
        (None, Some(first)) => set_default(map, one, first),
        _ => {}
    }
}
