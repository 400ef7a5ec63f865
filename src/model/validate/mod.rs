//! Judges an object as the API server does when it is written, with the same field paths.
//!
//! The rules read JSON rather than views, because they cover fields that coracle does not act on.

mod cluster;
mod container;
mod cursor;
mod data;
mod job;
mod metadata;
pub mod names;
mod persistent;
mod placement;
mod pod;
mod resources;
mod security;
mod service;
mod storage;
#[cfg(test)]
mod tests;
mod volume;
mod workload;

use std::cell::RefCell;
use std::fmt;
use std::ops::RangeInclusive;

use serde_json::Value;

use cursor::At;
pub use names::dns_subdomain;
use names::{Format, dns_1035_label, dns_label, path_segment};

use super::{defaults, gates};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    /// As the API server writes it: `spec.containers[0].image`.
    pub field: String,
    pub message: String,
}

impl FieldError {
    /// The `reason` of a cause in a `Status`. The message starts with the words for it.
    pub fn reason(&self) -> &'static str {
        match self.message.split(':').next().unwrap_or("") {
            "Required value" => "FieldValueRequired",
            "Forbidden" => "FieldValueForbidden",
            "Duplicate value" => "FieldValueDuplicate",
            "Not found" => "FieldValueNotFound",
            "Unsupported value" => "FieldValueNotSupported",
            "Too long" => "FieldValueTooLong",
            "Too many" => "FieldValueTooMany",
            _ => "FieldValueInvalid",
        }
    }
}

impl fmt::Display for FieldError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.field, self.message)
    }
}

/// Takes the object and, on an update, the one that it replaces.
type Rules = fn(&At, Option<&At>);

/// The format of the kind's names, unless its metadata is not judged, and its rules.
fn rules_of(object: &Value) -> Option<(Option<Format>, Rules)> {
    let named = |format: Format, rules: Rules| Some((Some(format), rules));
    // A custom resource may have the name of a built-in kind.
    super::fields::Struct::of(object)?;
    match object["kind"].as_str()? {
        "Pod" => named(dns_subdomain, pod::pod),
        "ConfigMap" => named(dns_subdomain, data::config_map),
        "Secret" => named(dns_subdomain, data::secret),
        "Node" => named(dns_subdomain, cluster::node),
        "Namespace" => named(dns_label, cluster::namespace),
        "Event" => named(path_segment, cluster::event),
        "ServiceAccount" => named(dns_subdomain, |_, _| {}),
        "Service" => named(dns_1035_label, service::service),
        "EndpointSlice" => named(dns_subdomain, service::endpoint_slice),
        "PersistentVolume" => named(dns_subdomain, persistent::volume),
        "PersistentVolumeClaim" => named(dns_subdomain, persistent::claim),
        "DaemonSet" => named(dns_subdomain, workload::daemon_set),
        "ControllerRevision" => named(dns_subdomain, workload::revision),
        "Deployment" => named(dns_subdomain, workload::deployment),
        "ReplicaSet" => named(dns_subdomain, workload::replica_set),
        "Job" => named(dns_subdomain, job::job),
        "CronJob" => named(dns_subdomain, job::cron_job),
        "Scale" => named(dns_subdomain, |scale, _| scale.not_negative("spec.replicas")),
        "Binding" => Some((None, cluster::binding)),
        "TokenRequest" => Some((None, cluster::token_request)),
        _ => None,
    }
}

fn judge(new: &Value, old: Option<&Value>, rules: &dyn Fn(&At, Option<&At>)) -> Vec<FieldError> {
    let errors = RefCell::default();
    rules(&At::root(new, &errors), old.map(|old| At::root(old, &errors)).as_ref());
    errors.take()
}

fn whole(new: &Value, old: Option<&Value>) -> Vec<FieldError> {
    let Some((format, rules)) = rules_of(new) else { return Vec::new() };
    judge(new, old, &|new, old| {
        let meta = new.get("metadata");
        if let Some(format) = format {
            metadata::object_meta(&meta, format);
            if new.text("kind") != "Event" {
                meta.each("finalizers", &mut |finalizer| finalizer.optional_as(names::finalizer_domain));
            }
        }
        old.inspect(|old| metadata::object_meta_update(&meta, &old.get("metadata")));
        if matches!(new.text("kind"), "Pod" | "Deployment") {
            metadata::rollback_after(&meta.get("annotations"));
        }
        rules(new, old);
    })
}

/// Judges a new object. It must have its defaults, but may lack a namespace, a generated name, a uid and
/// whatever is allocated. Nothing is checked of a kind without rules, nor of the fields that `gates` would drop.
pub fn object(object: &Value) -> Vec<FieldError> {
    let mut stored = object.clone();
    gates::drop_disabled(&mut stored);
    defaults::visit(&mut stored, "metadata", &mut |meta| {
        if let Some(name) = meta.get("generateName").and_then(Value::as_str).map(|start| format!("{start:.58}xxxxx")) {
            meta.entry("name").or_insert(name.into());
        }
        meta.entry("uid").or_insert("generated".into());
    });
    defaults::identify(&mut stored);
    let is_generated = |key: &String| defaults::JOB_LABELS.iter().any(|(label, _)| label == key);
    let labels = stored["metadata"]["labels"].as_object();
    if stored["kind"] == "Job" && labels.is_some_and(|all| all.keys().all(is_generated)) {
        // The API server copies these from the template only after it has judged them there.
        defaults::visit(&mut stored, "metadata", &mut |meta| _ = meta.remove("labels"));
    }
    whole(&stored, None)
}

/// Judges the ports that a Service asks for as an allocator would, for where there is none.
pub fn node_ports(object: &Value, range: &RangeInclusive<u16>) -> Vec<FieldError> {
    let within = |port: &At| port.between((*range.start()).into(), (*range.end()).into());
    judge(object, None, &|service, _| {
        if (service.text("apiVersion"), service.text("kind")) == ("v1", "Service") {
            service.each("spec.ports", &mut |port| within(&port.get("nodePort")));
            within(&service.get("spec.healthCheckNodePort"));
        }
    })
}

/// Judges the new version of an object, with its defaults: its values, and what it changes.
pub fn update(new: &Value, old: &Value) -> Vec<FieldError> {
    whole(new, Some(old))
}

/// Judges a write to a pod's `ephemeralcontainers`.
pub fn ephemeral_containers(new: &Value, old: &Value) -> Vec<FieldError> {
    judge(new, Some(old), &|new, old| old.into_iter().for_each(|old| pod::ephemeral_containers(new, old)))
}

/// Judges a write to an object's `status`.
pub fn status(new: &Value, old: &Value) -> Vec<FieldError> {
    judge(new, Some(old), &|new, old| {
        let meta = new.get("metadata");
        metadata::object_meta(&meta, path_segment);
        old.inspect(|old| metadata::object_meta_update(&meta, &old.get("metadata")));
        let status = new.get("status");
        match new.text("kind") {
            "DaemonSet" | "Deployment" | "ReplicaSet" | "Job" => workload::status(&status),
            "Node" => cluster::node_status(&status),
            "Namespace" => cluster::namespace_status(new),
            _ => {}
        }
    })
}
