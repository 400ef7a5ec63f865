//! The store's refusals, with the reasons, details and leading words that clients of Kubernetes look for.

use serde_json::Value;

use super::tree;
use crate::api::{Failure, Resource};
use crate::model::FieldError;

const MAX_CAUSES: usize = 100;

pub fn bad_request(message: String) -> Failure {
    Failure::new(Failure::BAD_REQUEST, message)
}

fn with_group(noun: &str, resource: &Resource) -> String {
    if resource.group().is_empty() { noun.into() } else { format!("{noun}.{}", resource.group()) }
}

/// A v1 `StatusDetails`.
pub fn details(resource: &Resource, name: &str) -> Value {
    tree::texts(&[("group", resource.group()), ("kind", resource.plural), ("name", name)])
}

fn about(code: u16, resource: &Resource, name: &str, lead: &str, rest: &str) -> Failure {
    let message = format!("{lead}{} {name:?}{rest}", with_group(resource.plural, resource));
    Failure { details: Some(details(resource, name).into()), ..Failure::new(code, message) }
}

pub fn not_found(resource: &Resource, name: &str) -> Failure {
    about(Failure::NOT_FOUND, resource, name, "", " not found")
}

pub fn exists(resource: &Resource, name: &str, is_terminating: bool) -> Failure {
    let lead = if is_terminating { "object is being deleted: " } else { "" };
    Failure { reason: "AlreadyExists".into(), ..about(Failure::CONFLICT, resource, name, lead, " already exists") }
}

pub fn conflict(resource: &Resource, name: &str, why: &str) -> Failure {
    about(Failure::CONFLICT, resource, name, "Operation cannot be fulfilled on ", &format!(": {why}"))
}

pub fn forbidden(resource: &Resource, name: &str, why: &str) -> Failure {
    about(Failure::FORBIDDEN, resource, name, "", &format!(" is forbidden: {why}"))
}

pub fn with_cause(mut failure: Failure, reason: &str, field: &str, message: &str) -> Failure {
    let cause = tree::texts(&[("reason", reason), ("field", field), ("message", message)]);
    tree::push(failure.details.get_or_insert_default(), "causes", cause);
    failure
}

pub fn invalid(resource: &Resource, name: &str, errors: &[FieldError]) -> Failure {
    let (mut failure, mut listed) = (Failure::new(Failure::INVALID, ""), String::new());
    failure.details = Some(details(&Resource { plural: resource.kind, ..*resource }, name).into());
    for error in errors.iter().take(MAX_CAUSES) {
        failure = with_cause(failure, error.reason(), &error.field, &error.message);
        listed.extend([if listed.is_empty() { "" } else { ", " }, &error.field, ": ", &error.message]);
    }
    let (open, close) = if errors.len() > 1 { ("[", "]") } else { ("", "") };
    failure.message = format!("{} {name:?} is invalid: {open}{listed}{close}", with_group(resource.kind, resource));
    failure
}

pub fn invalid_field(resource: &Resource, name: &str, path: &str, message: &str) -> Failure {
    invalid(resource, name, &[FieldError { field: path.into(), message: message.into() }])
}

pub fn too_heavy(resource: &Resource, name: &str) -> Failure {
    let (kind, limit) = (resource.kind, tree::MAX_WEIGHT >> 20);
    let why = format!("it would take over {limit} MiB of memory to read, or about 15,000 maps. Split it.");
    Failure::new(413, format!("{kind} \"{name:.300}\" has too many parts: {why}"))
}

pub fn expired(version: u64) -> Failure {
    Failure::new(Failure::GONE, format!("too old resource version: {version}. List again, and go on from there."))
}
