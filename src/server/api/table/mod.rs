//! The columns that `kubectl get` shows for each kind, as Kubernetes 1.34 has them. No I/O.

mod cells;

use serde_json::Value;

use crate::model::{FromJson, LabelSelector, Pod, items, text};
use crate::server::summary::{age, progress};
use crate::sys::clock::Timestamp;
use Cell::{Age, Count, Each, Labels, Number, Progress, Selector, Text, With};

/// A heading, which starts with `+` if only `-o wide` shows it, a JSON pointer, and what to make of the value there.
pub struct Column(&'static str, &'static str, Cell);

enum Cell {
    /// With what stands for none.
    Text(&'static str),
    Number,
    /// Of a map's or a list's entries.
    Count,
    Age(&'static str),
    Labels,
    Selector,
    /// This field of each item of a list.
    Each(&'static str),
    /// One of a pod's three summaries.
    Progress(usize),
    With(fn(&Value, Timestamp) -> Value),
}

const NONE: Cell = Text("<none>");
const UNSET: Cell = Text("<unset>");
const UNKNOWN: Cell = Text("<unknown>");
const PLAIN: Cell = Text("");

const NAME: Column = Column("Name", "/metadata/name", PLAIN);
const AGE: Column = Column("Age", "/metadata/creationTimestamp", Age("<unknown>"));
const CONTAINERS: Column = Column("+Containers", "/spec/template/spec/containers", Each("name"));
const IMAGES: Column = Column("+Images", "/spec/template/spec/containers", Each("image"));
const SELECTOR: Column = Column("+Selector", "/spec/selector", Selector);
const STORAGE_STATUS: Column = Column("Status", "", With(cells::storage_status));
const STORAGE_CLASS: Column = Column("StorageClass", "", With(cells::storage_class));
const ATTRIBUTES_CLASS: Column = Column("VolumeAttributesClass", "/spec/volumeAttributesClassName", UNSET);
const VOLUME_MODE: Column = Column("+VolumeMode", "/spec/volumeMode", UNSET);

static TABLES: [(&str, &[Column]); 18] = [
    ("ConfigMap", &[NAME, Column("Data", "", With(cells::config_map_data)), AGE]),
    (
        "ControllerRevision",
        &[
            NAME,
            Column("Controller", "/metadata/ownerReferences", With(cells::controller)),
            Column("Revision", "/revision", Number),
            AGE,
        ],
    ),
    (
        "CronJob",
        &[
            NAME,
            Column("Schedule", "/spec/schedule", PLAIN),
            Column("Timezone", "/spec/timeZone", NONE),
            Column("Suspend", "/spec/suspend", With(cells::switch)),
            Column("Active", "/status/active", Count),
            Column("Last Schedule", "/status/lastScheduleTime", Age("<none>")),
            AGE,
            Column("+Containers", "/spec/jobTemplate/spec/template/spec/containers", Each("name")),
            Column("+Images", "/spec/jobTemplate/spec/template/spec/containers", Each("image")),
            Column("+Selector", "/spec/jobTemplate/spec/selector", Selector),
        ],
    ),
    (
        "DaemonSet",
        &[
            NAME,
            Column("Desired", "/status/desiredNumberScheduled", Number),
            Column("Current", "/status/currentNumberScheduled", Number),
            Column("Ready", "/status/numberReady", Number),
            Column("Up-to-date", "/status/updatedNumberScheduled", Number),
            Column("Available", "/status/numberAvailable", Number),
            Column("Node Selector", "/spec/template/spec/nodeSelector", Labels),
            AGE,
            CONTAINERS,
            IMAGES,
            SELECTOR,
        ],
    ),
    (
        "Deployment",
        &[
            NAME,
            Column("Ready", "", With(cells::replicas_ready)),
            Column("Up-to-date", "/status/updatedReplicas", Number),
            Column("Available", "/status/availableReplicas", Number),
            AGE,
            CONTAINERS,
            IMAGES,
            SELECTOR,
        ],
    ),
    (
        "EndpointSlice",
        &[
            NAME,
            Column("AddressType", "/addressType", PLAIN),
            Column("Ports", "/ports", With(cells::slice_ports)),
            Column("Endpoints", "/endpoints", With(cells::slice_addresses)),
            AGE,
        ],
    ),
    (
        "Event",
        &[
            Column("Last Seen", "", With(cells::last_seen)),
            Column("Type", "/type", PLAIN),
            Column("Reason", "/reason", PLAIN),
            Column("Object", "/involvedObject", With(cells::event_object)),
            Column("+Subobject", "/involvedObject/fieldPath", PLAIN),
            Column("+Source", "", With(cells::event_source)),
            Column("Message", "/message", With(|message, _| text(message).trim().into())),
            Column("+First Seen", "", With(cells::first_seen)),
            Column("+Count", "", With(cells::event_count)),
            Column("+Name", "/metadata/name", PLAIN),
        ],
    ),
    (
        "Job",
        &[
            NAME,
            Column("Status", "", With(cells::job_status)),
            Column("Completions", "", With(cells::completions)),
            Column("Duration", "/status", With(cells::job_duration)),
            AGE,
            CONTAINERS,
            IMAGES,
            SELECTOR,
        ],
    ),
    ("Namespace", &[NAME, Column("Status", "/status/phase", PLAIN), AGE]),
    (
        "Node",
        &[
            NAME,
            Column("Status", "", With(cells::node_status)),
            Column("Roles", "/metadata/labels", With(cells::node_roles)),
            AGE,
            Column("Version", "/status/nodeInfo/kubeletVersion", PLAIN),
            Column("+Internal-IP", "/status/addresses", With(|all, _| cells::node_address(all, "InternalIP"))),
            Column("+External-IP", "/status/addresses", With(|all, _| cells::node_address(all, "ExternalIP"))),
            Column("+OS-Image", "/status/nodeInfo/osImage", UNKNOWN),
            Column("+Kernel-Version", "/status/nodeInfo/kernelVersion", UNKNOWN),
            Column("+Container-Runtime", "/status/nodeInfo/containerRuntimeVersion", UNKNOWN),
        ],
    ),
    (
        "PersistentVolume",
        &[
            NAME,
            Column("Capacity", "/spec/capacity/storage", Text("0")),
            Column("Access Modes", "/spec/accessModes", With(cells::access_modes)),
            Column("Reclaim Policy", "/spec/persistentVolumeReclaimPolicy", PLAIN),
            STORAGE_STATUS,
            Column("Claim", "/spec/claimRef", With(cells::volume_claim)),
            STORAGE_CLASS,
            ATTRIBUTES_CLASS,
            Column("Reason", "/status/reason", PLAIN),
            AGE,
            VOLUME_MODE,
        ],
    ),
    (
        "PersistentVolumeClaim",
        &[
            NAME,
            STORAGE_STATUS,
            Column("Volume", "/spec/volumeName", PLAIN),
            Column("Capacity", "", With(cells::claim_capacity)),
            Column("Access Modes", "/status/accessModes", With(cells::access_modes)),
            STORAGE_CLASS,
            ATTRIBUTES_CLASS,
            AGE,
            VOLUME_MODE,
        ],
    ),
    (
        "Pod",
        &[
            NAME,
            Column("Ready", "", Progress(0)),
            Column("Status", "", Progress(1)),
            Column("Restarts", "", Progress(2)),
            AGE,
            Column("+IP", "/status/podIP", NONE),
            Column("+Node", "/spec/nodeName", NONE),
            Column("+Nominated Node", "/status/nominatedNodeName", NONE),
            Column("+Readiness Gates", "", With(cells::readiness_gates)),
        ],
    ),
    (
        "ReplicaSet",
        &[
            NAME,
            Column("Desired", "/spec/replicas", Number),
            Column("Current", "/status/replicas", Number),
            Column("Ready", "/status/readyReplicas", Number),
            AGE,
            CONTAINERS,
            IMAGES,
            SELECTOR,
        ],
    ),
    (
        "Scale",
        &[NAME, Column("Desired", "/spec/replicas", Number), Column("Available", "/status/replicas", Number), AGE],
    ),
    ("Secret", &[NAME, Column("Type", "/type", PLAIN), Column("Data", "/data", Count), AGE]),
    (
        "Service",
        &[
            NAME,
            Column("Type", "/spec/type", PLAIN),
            Column("Cluster-IP", "/spec/clusterIP", NONE),
            Column("External-IP", "", With(cells::external_addresses)),
            Column("Port(s)", "/spec/ports", With(cells::service_ports)),
            AGE,
            Column("+Selector", "/spec/selector", Labels),
        ],
    ),
    ("ServiceAccount", &[NAME, Column("Secrets", "/secrets", Count), AGE]),
];

pub fn columns(kind: &str) -> &'static [Column] {
    TABLES.iter().find(|(name, _)| *name == kind).map_or(&[NAME, AGE], |(_, columns)| columns)
}

/// As JSON.
pub fn definitions(columns: &[Column]) -> String {
    let definitions = columns.iter().map(|Column(heading, _, cell)| {
        let (name, priority) = heading.strip_prefix('+').map_or((*heading, 0), |name| (name, 1));
        let kind = if matches!(cell, Number | Count) { "integer" } else { "string" };
        let format = if name == "Name" { "name" } else { "" };
        format!(r#"{{"name":"{name}","type":"{kind}","format":"{format}","description":"","priority":{priority}}}"#)
    });
    format!("[{}]", definitions.collect::<Vec<_>>().join(","))
}

pub fn cells(columns: &[Column], object: &Value, now: Timestamp) -> Value {
    let pod = (object["kind"] == "Pod").then(|| Pod::from_value(object).ok()).flatten();
    let summaries = pod.map(|pod| progress(&pod, now)).unwrap_or_default();
    let cell = |Column(_, pointer, cell): &Column| {
        let value = object.pointer(pointer).unwrap_or(&Value::Null);
        match cell {
            Text(absent) => or(text(value), absent),
            Number => value.as_i64().unwrap_or(0).into(),
            Count => cells::count(value).into(),
            Age(absent) => cells::time(value).map_or((*absent).into(), |time| age(Some(time), now).into()),
            Labels => listed(&mut cells::entries(value).map(|(key, value)| format!("{key}={value}")), "<none>"),
            Selector => or(&LabelSelector::read(value).unwrap_or_default().to_string(), "<none>"),
            Each(field) => listed(&mut items(value).iter().map(|item| text(&item[field]).to_owned()), ""),
            Progress(index) => summaries.get(*index).map_or("", String::as_str).into(),
            With(make) => make(value, now),
        }
    };
    Value::Array(columns.iter().map(cell).collect())
}

fn or(text: &str, absent: &str) -> Value {
    if text.is_empty() { absent } else { text }.into()
}

fn listed(parts: &mut dyn Iterator<Item = String>, absent: &str) -> Value {
    or(&parts.collect::<Vec<_>>().join(","), absent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_served_kind_has_a_table_that_an_empty_object_can_fill() {
        for kind in &crate::store::KINDS {
            let (_, columns) = TABLES.iter().find(|(name, _)| *name == kind.resource.kind).unwrap();
            let row = cells(columns, &Value::Null, Timestamp::default());
            assert_eq!(items(&super::super::tree(&definitions(columns))).len(), items(&row).len());
            assert!(!items(&row).contains(&Value::Null), "{}", kind.resource.kind);
        }
    }
}
