//! Makes the mirror of a static pod.

use serde_json::{Value, json};

use crate::model::{CONFIG_HASH, CONFIG_MIRROR, Pod, ToJson, rollback};

/// What ties a mirror to one version of its static pod.
pub fn hash(pod: &Pod) -> String {
    // So that the mirror loses the mark of a rollback when the pod does.
    let suffix = if pod.metadata.annotations.contains_key(rollback::IN_FORCE) { "-rolled-back" } else { "" };
    [pod.metadata.annotation(CONFIG_HASH), suffix].concat()
}

pub fn of(pod: &Pod, mut node: Value) -> Value {
    node["controller"] = true.into();
    let mut mirror = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod.metadata.name.as_str()}});
    let metadata = &mut mirror["metadata"];
    metadata["labels"] = pod.metadata.labels.to_value();
    metadata["annotations"] = pod.metadata.annotations.to_value();
    metadata["annotations"][CONFIG_MIRROR] = hash(pod).into();
    metadata["ownerReferences"] = vec![node].into();
    mirror["spec"] = pod.to_value()["spec"].take();
    drop_references(&mut mirror["spec"]);
    mirror
}

/// The server refuses a mirror that names other objects, since that would entitle the node to read them.
fn drop_references(spec: &mut Value) {
    let has = |value: &Value, fields: &[&str]| fields.iter().any(|field| !value[field].is_null());

    remove(
        spec,
        &["serviceAccount", "serviceAccountName", "imagePullSecrets", "resourceClaims", "ephemeralContainers"],
    );
    let mut dropped = Vec::new();
    retain(spec.get_mut("volumes"), &mut |volume| {
        let sources = volume.get_mut("projected").and_then(|projected| projected.get_mut("sources"));
        retain(sources, &mut |source| has(source, &["downwardAPI"]));
        let refers = has(volume, &["configMap", "secret", "persistentVolumeClaim", "ephemeral"]);
        if refers {
            dropped.push(volume["name"].clone());
        }
        !refers
    });
    for list in ["initContainers", "containers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            remove(container, &["envFrom"]);
            retain(container.get_mut("env"), &mut |env| !has(&env["valueFrom"], &["configMapKeyRef", "secretKeyRef"]));
            for uses in ["volumeMounts", "volumeDevices"] {
                retain(container.get_mut(uses), &mut |used| !dropped.contains(&used["name"]));
            }
        }
    }
}

fn remove(map: &mut Value, fields: &[&str]) {
    if let Some(map) = map.as_object_mut() {
        map.retain(|field, _| !fields.contains(&field.as_str()));
    }
}

fn retain(list: Option<&mut Value>, keep: &mut dyn FnMut(&mut Value) -> bool) {
    if let Some(Value::Array(items)) = list {
        items.retain_mut(keep);
    }
}
