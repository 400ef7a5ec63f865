//! Builds the Node's status, and the patch that brings the server's copy in line with it.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::conditions::Condition;
use super::replacing;
use crate::model::Quantity;
use crate::node::{Amounts, Facts, devices};
use crate::sys::clock::Timestamp;

/// Everything that the node reports, but for its conditions.
pub fn describe(facts: &Facts, port: u16, system_info: &Value) -> Value {
    let address = facts.ip.map(|ip| json!({"type": "InternalIP", "address": ip.to_string()}));
    let host_name = json!({"type": "Hostname", "address": facts.name.as_str()});
    let mut status = json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    status["addresses"] = address.into_iter().chain([host_name]).collect();
    status["capacity"] = resources(&facts.capacity);
    status["allocatable"] = resources(&facts.allocatable);
    for (name, amount) in &facts.devices.amounts {
        for list in ["capacity", "allocatable"] {
            status[list][name] = amount.to_string().into();
        }
    }
    status["nodeInfo"] = system_info.clone();
    status
}

fn resources(amounts: &Amounts) -> Value {
    json!({
        "cpu": Quantity::from_milli(amounts.milli_cpu).to_string(),
        "memory": Quantity::from_bytes(amounts.memory_bytes).to_string(),
        "ephemeral-storage": Quantity::from_bytes(amounts.storage_bytes).to_string(),
        "pods": amounts.pods.to_string(),
    })
}

fn is_extended(resource: &str) -> bool {
    resource.contains('/') && !resource.contains("kubernetes.io/")
}

/// The extended resources that someone has added to the Node's capacity.
pub fn extended_resources(served: &Value) -> BTreeMap<String, i64> {
    let mut found = BTreeMap::new();
    for (name, amount) in fields(&served["capacity"]).filter(|(name, _)| is_extended(name)) {
        found.insert(name.clone(), Quantity::from_value(amount).map_or(0, Quantity::value));
    }
    found
}

fn fields(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn served_condition<'a>(served: &'a Value, kind: &str) -> &'a Value {
    served["conditions"].as_array().into_iter().flatten().find(|found| found["type"] == kind).unwrap_or(&Value::Null)
}

fn status_of(condition: &Condition) -> &'static str {
    if condition.holds { "True" } else { "False" }
}

pub fn is_news(condition: &Condition, served: &Value) -> bool {
    served_condition(served, condition.kind)["status"] != status_of(condition)
}

/// The conditions as a heartbeat at `now` reports them.
pub fn heartbeat(conditions: &[Condition], served: &Value, now: Timestamp) -> Value {
    let now = now.to_string();
    let report = |condition: &Condition| {
        let earlier = served_condition(served, condition.kind)["lastTransitionTime"].as_str();
        json!({
            "type": condition.kind,
            "status": status_of(condition),
            "reason": condition.reason,
            "message": condition.message,
            "lastHeartbeatTime": now.as_str(),
            "lastTransitionTime": earlier.filter(|_| !is_news(condition, served)).unwrap_or(&now),
        })
    };
    conditions.iter().map(report).collect()
}

/// The fields of `wanted` that the server has otherwise. Empty if it has them all.
pub fn changes(wanted: &Value, served: &Value) -> Map<String, Value> {
    let mut patch = Map::new();
    for (field, wanted) in fields(wanted) {
        let has = &served[field];
        let change = match field.as_str() {
            "addresses" => (has != wanted).then(|| replacing(wanted.clone())),
            "capacity" | "allocatable" => resource_changes(wanted, has, &served["capacity"]),
            _ => fields(wanted).any(|(key, value)| has[key] != *value).then(|| wanted.clone()),
        };
        if let Some(change) = change {
            patch.insert(field.clone(), change);
        }
    }
    patch
}

/// Other extended resources than the node's devices belong to whoever put them in the capacity, and all of each is allocatable.
fn resource_changes(own: &Value, has: &Value, capacity: &Value) -> Option<Value> {
    let mut patch = Map::new();
    for (name, _) in fields(own).chain(fields(has)).chain(fields(capacity)) {
        let is_foreign = is_extended(name) && own[name].is_null() && !name.starts_with(devices::PREFIX);
        let wanted = if is_foreign { &capacity[name] } else { &own[name] };
        if Quantity::from_value(wanted) != Quantity::from_value(&has[name]) {
            patch.insert(name.clone(), wanted.clone());
        }
    }
    (!patch.is_empty()).then_some(patch.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_sent() {
        let amounts = Amounts { milli_cpu: 2000, memory_bytes: 1 << 30, pods: 110, ..Amounts::default() };
        let facts = Facts { name: "n".into(), capacity: amounts.clone(), allocatable: amounts, ..Facts::default() };
        let wanted = describe(&facts, 10250, &json!({"bootID": "b"}));
        let mut served = wanted.clone();
        served["capacity"]["memory"] = "1048576Ki".into();
        served["nodeInfo"]["newerField"] = "x".into();
        assert_eq!(changes(&wanted, &served), Map::new());

        served["capacity"]["example.com/dongle"] = "4".into();
        served["capacity"]["hugepages-2Mi"] = "2Mi".into();
        served["allocatable"]["example.com/removed"] = "1".into();
        served["addresses"] = json!([{"type": "InternalIP", "address": "10.0.0.9"}]);
        let want = json!({
            "addresses": [{"type": "Hostname", "address": "n"}, {"$patch": "replace"}],
            "capacity": {"hugepages-2Mi": null},
            "allocatable": {"example.com/dongle": "4", "example.com/removed": null},
        });
        assert_eq!(Value::from(changes(&wanted, &served)), want);
        assert_eq!(extended_resources(&served), [("example.com/dongle".into(), 4)].into());
    }

    #[test]
    fn a_heartbeat_moves_only_the_transitions_that_happened() {
        let conditions = super::super::conditions::under([false; 3]);
        let mut served = json!({"conditions": heartbeat(&conditions, &Value::Null, Timestamp::from_seconds(0))});
        served["conditions"][3]["status"] = "Unknown".into();
        let later = heartbeat(&conditions, &served, Timestamp::from_seconds(60));
        assert_eq!(later[0]["lastTransitionTime"], "1970-01-01T00:00:00Z");
        assert_eq!(later[3]["lastTransitionTime"], "1970-01-01T00:01:00Z");
    }
}
