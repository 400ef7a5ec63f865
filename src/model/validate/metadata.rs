//! Names, labels, annotations, owners, finalizers and label selectors.

use super::At;
use super::cursor::Seen;
use super::names::*;
use crate::model::rollback;

const MAX_ANNOTATION_BYTES: usize = 256 << 10;

pub fn object_meta(meta: &At, format: Format) {
    meta.given("generateName", &mut |prefix| _ = prefix.text_must_be(&as_whole_name(prefix.str()), format));
    if meta.has("name") {
        meta.get("name").must_be(format);
    } else {
        meta.get("name").missing("give name or generateName");
    }
    meta.get("namespace").optional_as(dns_label);
    labels(&meta.get("labels"));
    annotations(&meta.get("annotations"));
    owners(&meta.get("ownerReferences"));

    let finalizers = meta.get("finalizers");
    meta.each("finalizers", &mut |finalizer| _ = finalizers.text_must_be(finalizer.str(), qualified_name));
    if ["orphan", "foregroundDeletion"].iter().all(|name| finalizers.list().iter().any(|given| given == name)) {
        finalizers.invalid("cannot hold both orphan and foregroundDeletion");
    }
}

pub fn object_meta_update(meta: &At, old: &At) {
    meta.immutable(old, "name namespace uid creationTimestamp deletionTimestamp deletionGracePeriodSeconds");
    let (finalizers, mut known) = (meta.get("finalizers"), Seen::new());
    old.each("finalizers", &mut |name| _ = known.insert(name.str().into()));
    if old.has("deletionTimestamp") && finalizers.list().iter().any(|name| !known.contains(name.as_str().unwrap_or("")))
    {
        finalizers.forbidden("no new finalizers can be added if the object is being deleted");
    }
}

fn owners(owners: &At) {
    for owner in owners.list() {
        let owner = owners.holding(owner);
        let version = owner.text("apiVersion");
        if version.is_empty() || version.ends_with('/') || version.split('/').count() > 2 {
            owner.get("apiVersion").invalid("must be a version, such as apps/v1");
        }
        owner.require("kind name uid");
        if (version, owner.text("kind")) == ("v1", "Event") {
            owner.invalid("an Event cannot be an owner");
        }
    }
    if owners.list().iter().filter(|owner| owner["controller"] == true).count() > 1 {
        owners.invalid("only one owner can be the controller");
    }
}

pub fn labels(labels: &At) {
    labels.entries(&mut |key, value| {
        labels.text_must_be(key, qualified_name);
        labels.text_must_be(value.str(), label_value);
    });
}

pub fn annotations(annotations: &At) {
    let mut bytes = 0;
    annotations.entries(&mut |key, value| {
        annotations.text_must_be(key, annotation_key);
        bytes += key.len() + value.str().len();
    });
    if bytes > MAX_ANNOTATION_BYTES {
        annotations.too_long(MAX_ANNOTATION_BYTES);
    }
}

/// The one rule that is coracle's own. To run an edit unguarded because of a slip here would be worse than to refuse it.
pub fn rollback_after(annotations: &At) {
    let limit = annotations.key(rollback::AFTER);
    if limit.value.is_string() && rollback::parse(limit.str()).is_none() {
        limit.invalid("must be from 1s to 24h. Give whole hours, minutes and seconds, such as 90s or 1h30m");
    }
}

pub fn label_selector(selector: &At) {
    labels(&selector.get("matchLabels"));
    selector.each("matchExpressions", &mut |rule| requirement(rule, "In NotIn Exists DoesNotExist", true));
}

pub fn requirement(rule: &At, operators: &str, values_are_labels: bool) {
    let (operator, values) = (rule.get("operator"), rule.get("values"));
    if operator.required_one_of(operators) {
        match (operator.str(), values.list().len()) {
            ("In" | "NotIn", 0) => values.missing("In and NotIn need at least one value"),
            ("Exists" | "DoesNotExist", 1..) => values.forbidden("Exists and DoesNotExist take no values"),
            ("Gt" | "Lt", 0 | 2..) => values.missing("Gt and Lt need exactly one value"),
            _ => {}
        }
    }
    rule.get("key").must_be(qualified_name);
    if values_are_labels {
        rule.each("values", &mut |value| value.optional_as(label_value));
    }
}
