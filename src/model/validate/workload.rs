//! Deployments, ReplicaSets, DaemonSets and their revisions.

use serde_json::Value;

use super::{At, metadata, pod};
use crate::model::{FromJson, LabelSelector, StringMap};

pub fn deployment(object: &At, old: Option<&At>) {
    let (spec, strategy) = (object.get("spec"), object.get("spec.strategy"));
    replica_set(object, old);
    spec.not_negative("revisionHistoryLimit progressDeadlineSeconds");
    if spec.get("progressDeadlineSeconds").int() <= spec.get("minReadySeconds").int() {
        spec.get("progressDeadlineSeconds").invalid("must be greater than minReadySeconds");
    }
    match strategy.text("type") {
        "Recreate" => strategy.forbid("rollingUpdate", "cannot be given when the type is Recreate"),
        "RollingUpdate" => _ = rolling_update(&strategy.get("rollingUpdate"), false),
        _ => _ = strategy.renamed("type", "").one_of("Recreate RollingUpdate"),
    }
}

pub fn replica_set(object: &At, old: Option<&At>) {
    let spec = object.get("spec");
    spec.not_negative("replicas minReadySeconds");
    spec.require("selector");
    old.inspect(|old| object.immutable(old, "spec.selector"));
    if selects_template(&spec) {
        lasting_template(&spec);
    } else {
        spec.get("selector").invalid("is not a valid label selector");
    }
}

pub fn daemon_set(object: &At, old: Option<&At>) {
    let (spec, strategy) = (object.get("spec"), object.get("spec.updateStrategy"));
    spec.not_negative("minReadySeconds revisionHistoryLimit");
    old.inspect(|old| object.immutable(old, "spec.selector"));
    selects_template(&spec);
    lasting_template(&spec);
    match strategy.text("type") {
        "OnDelete" => {}
        "RollingUpdate" => {
            let limits = strategy.get("rollingUpdate");
            if rolling_update(&limits, true) {
                limits.get("maxSurge").invalid("must be 0 unless maxUnavailable is");
            }
        }
        _ => _ = strategy.renamed("type", "").one_of("OnDelete RollingUpdate"),
    }
}

pub fn revision(object: &At, old: Option<&At>) {
    if object.get("data").required() && !object.value["data"].is_object() {
        object.get("data").invalid("must be a map");
    }
    object.not_negative("revision");
    old.inspect(|old| object.immutable(old, "data"));
}

/// The selector must choose the template's pods. Returns whether it is well formed.
pub fn selects_template(spec: &At) -> bool {
    let (selector, labels) = (spec.get("selector"), spec.get("template.metadata.labels"));
    let errors = spec.errors();
    metadata::label_selector(&selector);
    if spec.errors() > errors {
        return false;
    }
    let view = LabelSelector::read(selector.value).unwrap_or_default();
    if selector.is_set() && view.is_empty() && !spec.has("completionMode") {
        selector.invalid("must not be empty, which would choose every pod");
    }
    if !selector.is_set() || !view.matches(&StringMap::read(labels.value).unwrap_or_default()) {
        labels.invalid("`selector` does not match template `labels`");
    }
    true
}

/// A template of pods that never finish.
fn lasting_template(spec: &At) {
    pod::template(&spec.get("template"));
    spec.get("template.spec.restartPolicy").one_of("Always");
    spec.forbid("template.spec.activeDeadlineSeconds", "only the pods of a Job can have a deadline");
}

/// Returns whether both limits are other than zero.
fn rolling_update(limits: &At, caps_surge: bool) -> bool {
    let unavailable = limits.get("maxUnavailable");
    let given = [number_or_percent(&unavailable, true), number_or_percent(&limits.get("maxSurge"), caps_surge)];
    if given == [0, 0] {
        unavailable.invalid("cannot be 0 when maxSurge is 0");
    }
    !given.contains(&0)
}

/// Returns the number written, or zero if there is none.
fn number_or_percent(at: &At, is_capped: bool) -> i64 {
    let Value::String(text) = at.value else {
        at.between(0, i64::MAX);
        return at.int();
    };
    let digits =
        text.strip_suffix('%').filter(|digits| !digits.is_empty() && digits.bytes().all(|c| c.is_ascii_digit()));
    let Some(digits) = digits else {
        at.invalid("must be a number, or a percentage such as 25%");
        return 0;
    };
    let percent = digits.parse().unwrap_or(i64::MAX);
    if is_capped && percent > 100 {
        at.invalid("must not be more than 100%");
    }
    percent
}

/// Every number in a workload's status is a count.
pub fn status(status: &At) {
    status.entries(&mut |name, _| status.not_negative(name));
    for (part, whole) in [
        ("updatedReplicas", "replicas"),
        ("fullyLabeledReplicas", "replicas"),
        ("readyReplicas", "replicas"),
        ("availableReplicas", "replicas"),
        ("availableReplicas", "readyReplicas"),
    ] {
        if status.get(part).int() > status.get(whole).int() {
            status.get(part).invalid(&format!("cannot be greater than status.{whole}"));
        }
    }
}
