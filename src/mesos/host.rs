//! The Node that stands for a Mesos agent: its name, its labels, and what it says while no executor runs. No I/O.

use serde_json::Value;

use super::request::{Request, Verb};
use super::resources::Size;
use crate::api::NODES;
use crate::model::validate::names;
use crate::model::{Object, Quantity, StringMap, ToJson, items, text};
use crate::sys::clock::Timestamp;

const ATTRIBUTE: &str = "k8s.mesosphere.io/attribute-";
/// Until an executor says otherwise.
const DEFAULT_MAX_PODS: &str = "110";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    /// One for each attribute that makes a valid label.
    pub labels: StringMap,
}

impl Host {
    /// From an offer or an `AgentInfo`.
    pub fn read(agent: &Value) -> Self {
        let mut labels = StringMap::new();
        for attribute in items(&agent["attributes"]) {
            let key = format!("{ATTRIBUTE}{}", text(&attribute["name"]));
            let value = match &attribute["scalar"]["value"] {
                number @ Value::Number(_) => number.to_string().trim_end_matches(".0").to_owned(),
                _ => text(&attribute["text"]["value"]).to_owned(),
            };
            if names::qualified_name(&key).and(names::label_value(&value)).is_ok() {
                labels.insert(key, value);
            }
        }
        Self { name: text(&agent["hostname"]).to_ascii_lowercase(), labels }
    }

    /// Whether a Node with these labels has exactly this host's attributes.
    pub fn is_shown_by(&self, labels: &StringMap) -> bool {
        labels.iter().filter(|(key, _)| key.starts_with(ATTRIBUTE)).eq(&self.labels)
    }

    /// The write that makes the Node, or gives it these labels and annotations. `None` if it has them.
    pub fn register(&self, node: Option<&Object>, annotations: &StringMap, now: Timestamp) -> Option<Request> {
        let mut metadata = object! {"labels": self.labels.to_value(), "annotations": annotations.to_value()};
        let Some(node) = node.map(|node| &node.metadata) else {
            metadata["name"] = self.name.as_str().into();
            // A pod that asks for Linux must be able to bring the first executor here.
            for (key, value) in [("kubernetes.io/hostname", self.name.as_str()), ("kubernetes.io/os", "linux")] {
                if names::label_value(value).is_ok() {
                    metadata["labels"][key] = value.into();
                }
            }
            let status = object! {"conditions": vec![ready(now)]};
            let body = object! {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status};
            return Some(Request { verb: Verb::Create, at: NODES.all(), body });
        };
        if self.is_shown_by(&node.labels) && annotations.iter().all(|(key, value)| node.annotation(key) == value) {
            return None;
        }
        for key in node.labels.keys().filter(|key| key.starts_with(ATTRIBUTE) && !self.labels.contains_key(*key)) {
            metadata["labels"][key.as_str()] = Value::Null;
        }
        Some(Request { verb: Verb::Patch, at: NODES.named("", &self.name), body: object! {"metadata": metadata} })
    }

    /// The write that shows the Node as ready for pods of this much `room`. `None` if it says so.
    pub fn stand_in(&self, node: &Object, room: Size, now: Timestamp) -> Option<Request> {
        let (status, mut conditions) = (&node.to_value()["status"], Vec::new());
        let holds = |kind| items(&status["conditions"]).iter().any(|it| it["type"] == kind && it["status"] == "True");
        if !holds("Ready") {
            conditions.push(ready(now));
        }
        // Only an executor could withdraw these, and their taints would keep one from ever being launched.
        for kind in ["MemoryPressure", "DiskPressure", "PIDPressure"].into_iter().filter(|kind| holds(kind)) {
            conditions.push(object! {"type": kind, "$patch": "delete"});
        }
        let (cpu, memory) = (Quantity::from_milli(room.cpus), Quantity::from_bytes(room.memory_bytes()));
        let says = |name, amount: Quantity| {
            Quantity::from_value(&status["allocatable"][name]).is_some_and(|said| said.milli() == amount.milli())
        };
        if conditions.is_empty() && says("cpu", cpu) && says("memory", memory) {
            return None;
        }
        let pods = status["allocatable"]["pods"].as_str().unwrap_or(DEFAULT_MAX_PODS);
        let room = object! {"cpu": cpu.to_string(), "memory": memory.to_string(), "pods": pods};
        let conditions = Some(conditions).filter(|conditions| !conditions.is_empty());
        let status = object! {"conditions": conditions, "capacity": room.clone(), "allocatable": room};
        Some(Request {
            verb: Verb::Patch,
            at: NODES.named("", &self.name).sub("status"),
            body: object! {"status": status},
        })
    }
}

fn ready(now: Timestamp) -> Value {
    object! {
        "type": "Ready",
        "status": "True",
        "reason": "SlaveReady",
        "message": "the Mesos agent is ready",
        "lastHeartbeatTime": now.to_string(),
        "lastTransitionTime": now.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW: Timestamp = Timestamp::from_seconds(0);

    fn host() -> Host {
        Host::read(&json!({"hostname": "Edge1", "attributes": [
            {"name": "rack", "type": "TEXT", "text": {"value": "a"}},
            {"name": "gen", "type": "SCALAR", "scalar": {"value": 2014.0}},
            {"name": "volts", "type": "SCALAR", "scalar": {"value": 3.30}},
            {"name": "os", "type": "TEXT", "text": {"value": "a b"}},
            {"name": "a/b", "type": "TEXT", "text": {"value": "c"}},
            {"name": "span", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 5}]}},
        ]}))
    }

    fn created() -> Value {
        host().register(None, &StringMap::new(), NOW).unwrap().body
    }

    #[test]
    fn a_new_node_is_ready_and_has_the_attributes_that_make_valid_labels() {
        let labels = json!({
            "k8s.mesosphere.io/attribute-rack": "a",
            "k8s.mesosphere.io/attribute-gen": "2014",
            "k8s.mesosphere.io/attribute-volts": "3.3",
            "k8s.mesosphere.io/attribute-span": "",
            "kubernetes.io/hostname": "edge1",
            "kubernetes.io/os": "linux",
        });
        assert_eq!(created()["metadata"]["labels"], labels);
        let ready = &created()["status"]["conditions"][0];
        assert_eq!([&ready["type"], &ready["status"], &ready["reason"]], ["Ready", "True", "SlaveReady"]);
    }

    #[test]
    fn a_node_that_exists_is_written_only_where_it_differs() {
        let write = |node: &Value, annotations: &StringMap| {
            host().register(Some(&Object::from_value(node).unwrap()), annotations, NOW).map(|write| write.body)
        };
        let mut node = created();
        node["metadata"]["labels"]["site"] = "dock".into();
        assert_eq!(write(&node, &StringMap::new()), None);
        let annotated = write(&node, &[("a".into(), "b".into())].into()).unwrap();
        assert_eq!(annotated["metadata"]["annotations"], json!({"a": "b"}));

        node["metadata"]["labels"]["k8s.mesosphere.io/attribute-old"] = "x".into();
        let labels = &write(&node, &StringMap::new()).unwrap()["metadata"]["labels"];
        assert_eq!(labels.get("k8s.mesosphere.io/attribute-old"), Some(&Value::Null));
        assert_eq!(labels.get("site"), None);
    }

    #[test]
    fn an_idle_node_is_made_ready_and_relieved_of_an_old_executors_pressure() {
        let room = Size { cpus: 1750, mem: 896_000 };
        let write = |node: &Value| host().stand_in(&Object::from_value(node).unwrap(), room, NOW);
        let mut node = created();
        let sized = write(&node).unwrap().body["status"].take();
        assert_eq!(sized["allocatable"], json!({"cpu": "1750m", "memory": "896Mi", "pods": "110"}));
        node["status"]["allocatable"] = sized["allocatable"].clone();
        assert_eq!(write(&node), None);

        node["status"]["conditions"] =
            json!([{"type": "Ready", "status": "Unknown"}, {"type": "DiskPressure", "status": "True"}]);
        let conditions = write(&node).unwrap().body["status"]["conditions"].take();
        assert_eq!(conditions, json!([ready(NOW), {"type": "DiskPressure", "$patch": "delete"}]));
    }
}
