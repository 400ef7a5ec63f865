//! The cells that take more than one field to fill.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{listed, or};
use crate::model::{items, text};
use crate::server::summary::age;
use crate::sys::clock::Timestamp;

/// An EndpointSlice's row shows this many ports and addresses.
const SHOWN: usize = 3;

pub fn count(value: &Value) -> usize {
    value.as_object().map_or(items(value).len(), serde_json::Map::len)
}

pub fn entries(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), text(value)))
}

pub fn time(value: &Value) -> Option<Timestamp> {
    Timestamp::parse(text(value))
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}

fn either<'a>(first: &'a Value, second: &'a Value) -> &'a str {
    text(if text(first).is_empty() { second } else { first })
}

/// `True`, `False` or `Unknown`, or empty if there is no such condition.
fn condition<'a>(object: &'a Value, kind: &str) -> &'a str {
    let found = items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind);
    found.map_or("", |condition| text(&condition["status"]))
}

fn is_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub fn switch(value: &Value, _: Timestamp) -> Value {
    value.as_bool().map_or("<unset>", |on| if on { "True" } else { "False" }).into()
}

pub fn config_map_data(map: &Value, _: Timestamp) -> Value {
    (count(&map["data"]) + count(&map["binaryData"])).into()
}

pub fn controller(owners: &Value, _: Timestamp) -> Value {
    let Some(owner) = items(owners).iter().find(|owner| owner["controller"] == true) else { return "<none>".into() };
    let group = text(&owner["apiVersion"]).split_once('/').map(|(group, _)| format!(".{group}")).unwrap_or_default();
    format!("{}{group}/{}", text(&owner["kind"]).to_ascii_lowercase(), text(&owner["name"])).into()
}

pub fn replicas_ready(deployment: &Value, _: Timestamp) -> Value {
    format!("{}/{}", number(&deployment["status"]["readyReplicas"]), number(&deployment["spec"]["replicas"])).into()
}

pub fn readiness_gates(pod: &Value, _: Timestamp) -> Value {
    let gates = items(&pod["spec"]["readinessGates"]);
    let open = gates.iter().filter(|gate| condition(pod, text(&gate["conditionType"])) == "True").count();
    if gates.is_empty() { "<none>".into() } else { format!("{open}/{}", gates.len()).into() }
}

pub fn job_status(job: &Value, _: Timestamp) -> Value {
    let holds = |kind: &&str| if *kind == "Terminating" { is_deleted(job) } else { condition(job, kind) == "True" };
    let states = ["Complete", "Failed", "Terminating", "Suspended", "FailureTarget", "SuccessCriteriaMet"];
    states.into_iter().find(holds).unwrap_or("Running").into()
}

pub fn completions(job: &Value, _: Timestamp) -> Value {
    let done = number(&job["status"]["succeeded"]);
    match (job["spec"]["completions"].as_i64(), number(&job["spec"]["parallelism"])) {
        (None, parallelism @ 2..) => format!("{done}/1 of {parallelism}"),
        (wanted, _) => format!("{done}/{}", wanted.unwrap_or(1)),
    }
    .into()
}

pub fn job_duration(status: &Value, now: Timestamp) -> Value {
    let end = time(&status["completionTime"]).unwrap_or(now);
    time(&status["startTime"]).map(|start| age(Some(start), end)).unwrap_or_default().into()
}

pub fn first_seen(event: &Value, now: Timestamp) -> Value {
    age(time(&event["firstTimestamp"]).or(time(&event["eventTime"])), now).into()
}

pub fn last_seen(event: &Value, now: Timestamp) -> Value {
    let last = time(&event["series"]["lastObservedTime"]).or(time(&event["lastTimestamp"]));
    if last.is_some() { age(last, now).into() } else { first_seen(event, now) }
}

pub fn event_count(event: &Value, _: Timestamp) -> Value {
    event["series"]["count"].as_i64().unwrap_or(number(&event["count"]).max(1)).into()
}

pub fn event_object(object: &Value, _: Timestamp) -> Value {
    let (kind, name) = (text(&object["kind"]).to_ascii_lowercase(), text(&object["name"]));
    if name.is_empty() { kind } else { format!("{kind}/{name}") }.into()
}

pub fn event_source(event: &Value, _: Timestamp) -> Value {
    let component = either(&event["source"]["component"], &event["reportingComponent"]);
    match either(&event["source"]["host"], &event["reportingInstance"]) {
        "" => component.into(),
        instance => format!("{component}, {instance}").into(),
    }
}

pub fn node_status(node: &Value, _: Timestamp) -> Value {
    let state = match condition(node, "Ready") {
        "" => "Unknown",
        "True" => "Ready",
        _ => "NotReady",
    };
    [state, if node["spec"]["unschedulable"] == true { ",SchedulingDisabled" } else { "" }].concat().into()
}

pub fn node_roles(labels: &Value, _: Timestamp) -> Value {
    let mut roles = BTreeSet::new();
    for (key, value) in entries(labels) {
        let role = if key == "kubernetes.io/role" { Some(value) } else { key.strip_prefix("node-role.kubernetes.io/") };
        roles.extend(role.filter(|role| !role.is_empty()).map(str::to_owned));
    }
    listed(&mut roles.into_iter(), "<none>")
}

pub fn node_address(addresses: &Value, kind: &str) -> Value {
    items(addresses)
        .iter()
        .find(|address| address["type"] == kind)
        .map_or("<none>", |found| text(&found["address"]))
        .into()
}

pub fn storage_status(object: &Value, _: Timestamp) -> Value {
    if is_deleted(object) { "Terminating" } else { text(&object["status"]["phase"]) }.into()
}

pub fn storage_class(object: &Value, _: Timestamp) -> Value {
    let annotated = &object["metadata"]["annotations"]["volume.beta.kubernetes.io/storage-class"];
    either(annotated, &object["spec"]["storageClassName"]).into()
}

pub fn access_modes(modes: &Value, _: Timestamp) -> Value {
    let known =
        [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];
    let held = known.iter().filter(|(long, _)| items(modes).iter().any(|mode| mode == long));
    listed(&mut held.map(|(_, short)| (*short).to_owned()), "")
}

pub fn volume_claim(claim: &Value, _: Timestamp) -> Value {
    if claim.is_null() { "".into() } else { format!("{}/{}", text(&claim["namespace"]), text(&claim["name"])).into() }
}

pub fn claim_capacity(claim: &Value, _: Timestamp) -> Value {
    if text(&claim["spec"]["volumeName"]).is_empty() {
        "".into()
    } else {
        or(text(&claim["status"]["capacity"]["storage"]), "0")
    }
}

pub fn external_addresses(service: &Value, _: Timestamp) -> Value {
    let (spec, mut balanced) = (&service["spec"], BTreeSet::new());
    let mut given = items(&spec["externalIPs"]).iter().map(|address| text(address).to_owned());
    match text(&spec["type"]) {
        "ExternalName" => text(&spec["externalName"]).into(),
        "LoadBalancer" => {
            for ingress in items(&service["status"]["loadBalancer"]["ingress"]) {
                balanced.insert(either(&ingress["ip"], &ingress["hostname"]).to_owned());
            }
            listed(&mut balanced.into_iter().chain(given), "<pending>")
        }
        _ => listed(&mut given, "<none>"),
    }
}

pub fn service_ports(ports: &Value, _: Timestamp) -> Value {
    let show = |port: &Value| match number(&port["nodePort"]) {
        0 => format!("{}/{}", port["port"], text(&port["protocol"])),
        outer => format!("{}:{outer}/{}", port["port"], text(&port["protocol"])),
    };
    listed(&mut items(ports).iter().map(show), "<none>")
}

pub fn slice_ports(ports: &Value, _: Timestamp) -> Value {
    let show = |port: &Value| match &port["port"] {
        Value::Null => port["name"].as_str().unwrap_or("*").to_owned(),
        number => number.to_string(),
    };
    first_few(&mut items(ports).iter().map(show))
}

pub fn slice_addresses(endpoints: &Value, _: Timestamp) -> Value {
    let addresses = items(endpoints).iter().flat_map(|endpoint| items(&endpoint["addresses"]));
    first_few(&mut addresses.map(|address| text(address).to_owned()))
}

fn first_few(all: &mut dyn Iterator<Item = String>) -> Value {
    let shown = listed(&mut all.take(SHOWN), "<unset>");
    match all.count() {
        0 => shown,
        more => format!("{} + {more} more...", text(&shown)).into(),
    }
}
