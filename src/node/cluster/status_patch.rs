//! Works out the patch that puts the node's status for a pod in place of the server's.

use serde_json::{Map, Value};

use super::replacing;
use crate::model::{FromJson, PodStatus, ToJson};

/// A served status without the fields that hold a value unknown to this version.
pub fn readable(served: &Value) -> Value {
    let mut kept = Map::new();
    for (field, value) in served.as_object().into_iter().flatten() {
        kept.insert(field.clone(), value.clone());
        if PodStatus::read(&kept.clone().into()).is_err() {
            kept.remove(field);
        }
    }
    kept.into()
}

/// `None` if the server has it all. Fields and conditions that belong to others are never named.
pub fn between(served: &PodStatus, own: &PodStatus) -> Option<Value> {
    let (mut has, mut wanted) = (served.to_value(), own.to_value());
    let mut patch = difference(&has, &wanted);
    patch.remove("conditions");
    if served.qos_class.is_some() {
        // The server sets it at creation, and refuses to change it.
        patch.remove("qosClass");
    }
    for list in ["podIPs", "hostIPs"] {
        if let Some(addresses) = patch.get_mut(list) {
            *addresses = replacing(addresses.take());
        }
    }
    if own.conditions.iter().any(|condition| served.condition(&condition.kind) != Some(condition)) {
        let (has, mut conditions) = (has["conditions"].take(), wanted["conditions"].take());
        for condition in conditions.as_array_mut().into_iter().flatten() {
            let old = has.as_array().into_iter().flatten().find(|old| old["type"] == condition["type"]);
            // Conditions are merged field by field, so a reason that has gone must be named.
            for (field, value) in difference(old.unwrap_or(&Value::Null), condition) {
                condition[field] = value;
            }
        }
        patch.insert("conditions".into(), conditions);
    }
    (!patch.is_empty()).then_some(patch.into())
}

/// The fields of `wanted` that differ, and `null` for those that it lacks.
fn difference(has: &Value, wanted: &Value) -> Map<String, Value> {
    let mut changed = Map::new();
    for field in [has, wanted].into_iter().filter_map(Value::as_object).flat_map(Map::keys) {
        if has[field] != wanted[field] {
            changed.insert(field.clone(), wanted[field].clone());
        }
    }
    changed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_what_changed_and_nothing_of_others() {
        let gate = json!({"type": "example.com/gate", "status": "True"});
        let ready = json!({"type": "Ready", "status": "True"});
        let unready = json!({"type": "Ready", "status": "False", "reason": "ContainersNotReady"});
        let ready_patch = json!({"type": "Ready", "status": "True", "reason": null, "lastProbeTime": null, "lastTransitionTime": null});
        for (served, own, want) in [
            (json!({"conditions": [gate, ready], "nominatedNodeName": "n"}), json!({"conditions": [ready]}), None),
            (json!({"qosClass": "Burstable"}), json!({"qosClass": "BestEffort"}), None),
            (
                json!({"conditions": [gate, unready]}),
                json!({"conditions": [ready]}),
                Some(json!({"conditions": [ready_patch]})),
            ),
            (
                json!({"reason": "NodeLost"}),
                json!({"phase": "Running"}),
                Some(json!({"phase": "Running", "reason": null})),
            ),
            (
                json!({"podIPs": [{"ip": "10.0.0.1"}], "hostIPs": [{"ip": "10.0.0.3"}]}),
                json!({"podIPs": [{"ip": "10.0.0.2"}]}),
                Some(json!({"podIPs": [{"ip": "10.0.0.2"}, {"$patch": "replace"}], "hostIPs": null})),
            ),
        ] {
            assert_eq!(between(&PodStatus::read(&served).unwrap(), &PodStatus::read(&own).unwrap()), want, "{own}");
        }
    }
}
