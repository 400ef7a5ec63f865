//! Fields that API server 1.34 accepts and then drops, because their feature gates are off by default.
//!
//! A static pod keeps them, so that the node can honour, warn of or refuse each one.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::defaults::{reach, visit};
use super::pod_spec_path;

/// Returns the paths of the fields that it removed from the object, once for each kind of field.
pub fn drop_disabled(object: &mut Value) -> Vec<String> {
    let kind = object["kind"].as_str().unwrap_or("");
    let Some(path) = pod_spec_path(kind) else { return Vec::new() };
    reach(object, path).map_or_else(Vec::new, |spec| of_pod_spec(spec, path))
}

fn of_pod_spec(spec: &mut Value, path: &str) -> Vec<String> {
    let mut dropped = Vec::new();
    let mut remove = |spec: &mut Value, parent: &str, name: &str, spared: Option<&str>| {
        let mut found = false;
        visit(spec, parent, &mut |map| {
            if map.get(name).is_some_and(|value| spared.is_none() || value.as_str() != spared) {
                found = map.remove(name).is_some();
            }
        });
        if found {
            dropped.push(format!("{path}.{parent}.{name}").replace(".*", "[]").replace("..", "."));
        }
        found
    };
    remove(spec, "", "hostnameOverride", None);
    remove(spec, "volumes.*.projected.sources.*", "clusterTrustBundle", None);
    remove(spec, "volumes.*.projected.sources.*", "podCertificate", None);

    let mut images = BTreeSet::new();
    if let Some(Value::Array(volumes)) = spec.get("volumes") {
        for volume in volumes.iter().filter(|volume| !volume["image"].is_null()) {
            images.insert(volume["name"].to_string());
        }
    }
    remove(spec, "volumes.*", "image", None);
    let keep_others = |map: &mut serde_json::Map<String, Value>, list: &str| {
        if let Some(Value::Array(items)) = map.get_mut(list) {
            items.retain(|item| !images.contains(&item["name"].to_string()));
            if items.is_empty() {
                map.remove(list);
            }
        }
    };
    visit(spec, "", &mut |spec| keep_others(spec, "volumes"));

    for containers in ["initContainers.*", "containers.*", "ephemeralContainers.*"] {
        visit(spec, containers, &mut |container| keep_others(container, "volumeMounts"));
        remove(spec, containers, "restartPolicy", containers.starts_with("init").then_some("Always"));
        remove(spec, containers, "restartPolicyRules", None);
        remove(spec, &format!("{containers}.env.*.valueFrom"), "fileKeyRef", None);
        if remove(spec, &format!("{containers}.lifecycle"), "stopSignal", None) {
            visit(spec, containers, &mut |container| {
                container.retain(|name, value| name != "lifecycle" || *value != json!({}));
            });
        }
    }
    dropped
}
