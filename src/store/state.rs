//! The objects in RAM, the index over them, and the one step that changes both and tells watchers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde_json::Value;

use super::history::{History, Record};
use super::{Json, KINDS, Kind, tree};
use crate::api::{self, Resource};
use crate::model::{FromJson, PodSpec};

const MAX_EVENTS: usize = 512;
const MAX_EVENT_BYTES: usize = 384 << 10;

pub struct Entry {
    /// As readers see it, live status included.
    pub json: Json,
    /// The status that the file holds, if it is not the live one.
    pub stored_status: Option<Box<str>>,
    pub on_disk: bool,
    pub version: u64,
}

#[derive(Default)]
pub struct Table {
    /// By `namespace/name`.
    pub entries: BTreeMap<String, Entry>,
    pub bytes: usize,
}

/// One object's step from one version to the next.
pub struct Transition {
    pub kind: &'static Kind,
    pub key: String,
    /// For a removal, the last state.
    pub entry: Entry,
    pub removes: bool,
    /// See `holdings`.
    pub released: Vec<String>,
    pub held: Vec<String>,
}

pub struct State {
    tables: Vec<Table>,
    /// `HOLDING\nKEY`, for each of each object's `holdings`.
    index: BTreeSet<String>,
    pub history: History,
    /// Of the last change.
    pub version: u64,
}

pub fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

pub fn key_of(object: &Value) -> String {
    key(tree::text(object, "metadata.namespace"), tree::text(object, "metadata.name"))
}

pub fn is_finished(pod: &Value) -> bool {
    matches!(tree::text(pod, "status.phase"), "Succeeded" | "Failed")
}

pub fn stamp(object: &mut Value, version: u64) -> Json {
    tree::set(object, "metadata.resourceVersion", version.to_string().into());
    object.to_string().into()
}

/// What the object is indexed under: a pod's `node NAME` and `host-port NUMBER NODE`, a Service's `ip ADDRESS` and
/// `node-port NUMBER`.
pub fn holdings(kind: &Kind, object: &Value) -> Vec<String> {
    let (mut held, spec) = (Vec::new(), &object["spec"]);
    if kind.is(&api::PODS) && tree::has(spec, "nodeName") {
        let node = tree::text(spec, "nodeName");
        held.push(format!("node {node}"));
        if !is_finished(object) {
            let spec = PodSpec::read(spec).unwrap_or_default();
            held.extend(spec.host_ports().map(|port| format!("host-port {} {node}", port.host_port)));
        }
    } else if kind.is(&api::SERVICES) {
        held.extend(tree::text(spec, "clusterIP").parse().map(|ip: std::net::IpAddr| format!("ip {ip}")));
        let ports = tree::items(spec, "ports").iter().map(|port| &port["nodePort"]);
        let ports = ports.chain([&spec["healthCheckNodePort"]]).filter_map(Value::as_u64);
        held.extend(ports.map(|port| format!("node-port {port}")));
    }
    held
}

impl State {
    /// No change up to `version` can be replayed.
    pub fn new(version: u64) -> Self {
        let tables = KINDS.iter().map(|_| Table::default()).collect();
        Self { tables, index: BTreeSet::new(), history: History::new(version), version }
    }

    pub fn table(&self, kind: &Kind) -> &Table {
        &self.tables[kind.index()]
    }

    pub fn entry(&self, kind: &Kind, key: &str) -> Option<&Entry> {
        self.table(kind).entries.get(key)
    }

    pub fn find(&self, resource: &Resource, key: &str) -> Option<Value> {
        self.entry(Kind::of(resource)?, key).map(|entry| tree::parse(&entry.json))
    }

    /// The keys of the objects that have this holding, in order.
    pub fn holders(&self, holding: &str) -> Vec<&str> {
        let prefix = format!("{holding}\n");
        let from = self.index.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from.map_while(|line| line.strip_prefix(&prefix)).collect()
    }

    /// How many objects there are, and their bytes. Events have limits of their own.
    pub fn usage(&self) -> (usize, usize) {
        let counted = KINDS.iter().filter(|kind| !kind.is(&api::EVENTS)).map(|kind| self.table(kind));
        counted.fold((0, 0), |(count, bytes), table| (count + table.entries.len(), bytes + table.bytes))
    }

    /// Changes the object and the index, and tells nobody. Returns what the object was.
    pub fn put(&mut self, Transition { kind, key, entry, removes, released, held }: Transition) -> Option<Json> {
        released.iter().for_each(|holding| _ = self.index.remove(&format!("{holding}\n{key}")));
        held.iter().for_each(|holding| _ = self.index.insert(format!("{holding}\n{key}")));
        let table = &mut self.tables[kind.index()];
        table.bytes += if removes { 0 } else { entry.json.len() };
        let old = if removes { table.entries.remove(&key) } else { table.entries.insert(key, entry) }?.json;
        table.bytes -= old.len();
        Some(old)
    }

    /// Takes one version, and up to `MAX_EVENTS` more for the Events that a new one pushes out.
    pub fn commit(&mut self, transition: Transition) {
        let kind = transition.kind;
        self.publish(transition);
        while kind.is(&api::EVENTS) {
            let Table { entries, bytes } = self.table(kind);
            let is_over = entries.len() > MAX_EVENTS || *bytes > MAX_EVENT_BYTES;
            let oldest = is_over.then(|| entries.iter().min_by_key(|(_, entry)| entry.version));
            let Some((key, oldest)) = oldest.flatten() else { return };
            let version = self.version + 1;
            let json = stamp(&mut tree::parse(&oldest.json), version);
            let entry = Entry { json, stored_status: None, on_disk: false, version };
            let (released, held) = Default::default();
            self.publish(Transition { kind, key: key.clone(), entry, removes: true, released, held });
        }
    }

    fn publish(&mut self, transition: Transition) {
        let Transition { kind, ref key, entry: Entry { ref json, version, .. }, removes, .. } = transition;
        let (key, new) = (key.as_str().into(), json.clone());
        let old = self.put(transition);
        self.version = version;
        self.history.record(Record { version, kind, key, old, new, removes });
    }
}
