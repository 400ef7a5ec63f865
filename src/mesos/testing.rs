//! Pods, offers and events for the tests of the state machines.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::executor::Environment;
use super::scheduler::{Defaults, Settings, Template};
use super::{BINDING_HOST, TASK_ID, wire};
use crate::api::{Failure, Reply};
use crate::model::{Object, Pod};
use crate::sys::clock::Uptime;

/// Tests begin some time after the machine has booted.
pub fn at(seconds: u64) -> Uptime {
    Uptime((1000 + seconds) * 1_000_000)
}

/// Lays maps over maps, and replaces anything else.
pub fn merged(mut base: Value, over: Value) -> Value {
    let (Some(map), Value::Object(fields)) = (base.as_object_mut(), &over) else { return over };
    for (key, value) in fields {
        let old = map.remove(key).unwrap_or_default();
        map.insert(key.clone(), merged(old, value.clone()));
    }
    base
}

/// As a user has made it.
pub fn new_pod(name: &str, changes: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default", "uid": format!("uid-{name}")});
    let spec = json!({"schedulerName": "default-scheduler", "containers": [{"name": "main", "image": "one"}]});
    merged(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}), changes)
}

/// Pod `web` as task `t1` carries it to node `n`.
pub fn task_pod(changes: Value) -> Value {
    merged(new_pod("web", json!({"metadata": {"annotations": {TASK_ID: "t1", BINDING_HOST: "n"}}})), changes)
}

/// The same once the server has bound it.
pub fn bound_pod(changes: Value) -> Value {
    merged(task_pod(json!({"spec": {"nodeName": "n"}})), changes)
}

pub fn parsed(pod: &Value) -> Arc<Pod> {
    Arc::new(Pod::from_value(pod).unwrap())
}

pub fn found(object: &Value) -> Reply<Option<Object>> {
    Ok(Some(Object::from_value(object).unwrap()))
}

/// Zero is no answer at all.
pub fn failed(code: u16) -> Reply<Option<Object>> {
    Err(Failure::new(code, "no"))
}

pub fn event(kind: &str, details: Value) -> Value {
    json!({"type": kind, kind.to_lowercase(): details})
}

pub fn scalar(name: &str, value: f64, role: &str) -> Value {
    json!({"name": name, "type": "SCALAR", "scalar": {"value": value}, "role": role})
}

pub fn resources(cpus: f64, mem: f64) -> Value {
    let ports = json!({"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 31000, "end": "31099"}]}});
    json!([scalar("cpus", cpus, "*"), scalar("mem", mem, "*"), ports])
}

pub fn data(value: &Value) -> Value {
    serde_json::from_slice(&wire::read_bytes(value)).unwrap()
}

pub fn environment() -> Environment {
    let [shutdown_grace, recovery, max_back_off] = [5, 900, 2].map(Duration::from_secs);
    Environment { framework: "f".into(), executor: "e".into(), shutdown_grace, recovery, max_back_off }
}

pub fn settings() -> Settings {
    let executor = Template::new("/coracle", &[], &[]).unwrap();
    Settings {
        name: "default-scheduler".into(),
        role: "prod".into(),
        principal: None,
        defaults: Defaults::default(),
        executor,
    }
}
