//! Templates: their hash, when two are the same, and the objects made from them.

use serde_json::{Map, Value};

use crate::api::Resource;
use crate::model::{ObjectMeta, defaults};
use crate::sys::sha256_hex;

/// Sets a field at any depth, making maps of whatever is in the way.
pub fn put(mut value: &mut Value, path: &[&str], new: Value) {
    for field in path {
        if !value.is_object() {
            *value = Map::new().into();
        }
        value = &mut value[*field];
    }
    *value = new;
}

pub fn nested(path: &[&str], innermost: Value) -> Value {
    let mut value = Value::Null;
    put(&mut value, path, innermost);
    value
}

pub fn set_label(object: &mut Value, name: &str, text: &str) {
    put(object, &["metadata", "labels", name], text.into());
}

pub fn annotate(object: &mut Value, name: &str, text: &str) {
    put(object, &["metadata", "annotations", name], text.into());
}

pub fn owner_reference(resource: &Resource, owner: &ObjectMeta) -> Value {
    let texts = [resource.api_version, resource.kind, &owner.name, &owner.uid];
    let mut reference = Value::Null;
    for (field, text) in ["apiVersion", "kind", "name", "uid"].into_iter().zip(texts) {
        put(&mut reference, &[field], text.into());
    }
    ["controller", "blockOwnerDeletion"].into_iter().for_each(|field| put(&mut reference, &[field], true.into()));
    reference
}

/// An object with the template's spec, labels, annotations and finalizers, and a name that begins with `prefix`.
pub fn instance(template: &Value, prefix: &str) -> Value {
    let mut object = nested(&["spec"], template["spec"].clone());
    for field in ["labels", "annotations", "finalizers"] {
        if let Some(given) = template["metadata"].get(field) {
            put(&mut object, &["metadata", field], given.clone());
        }
    }
    if !prefix.is_empty() {
        put(&mut object, &["metadata", "generateName"], format!("{prefix}-").into());
    }
    object
}

/// Ten characters that spell no word. Names and labels hold it, so it must never change.
pub fn hash(template: &Value, collisions: Option<i64>) -> String {
    let text = format!("{}{}", without_nulls(template), collisions.unwrap_or(0));
    let digits = sha256_hex(text.as_bytes());
    let letter = |digit: char| "456789bcdfghjkmn".chars().nth(usize::try_from(digit.to_digit(16)?).ok()?);
    digits.chars().take(10).filter_map(letter).collect()
}

/// `owner-hash`, cut to the length of a name.
pub fn revision_name(owner: &str, hash: &str) -> String {
    let stem = String::from_iter(owner.chars().take(242));
    format!("{}-{hash}", stem.trim_end_matches('.'))
}

/// What is compared to tell whether two templates are the same. Revisions are found by this and not by their hash, so
/// neither a new default nor a revision that Kubernetes made causes a rollout.
pub fn essence(template: &Value, hash_label: &str) -> Value {
    let mut pod = instance(&without_nulls(template), "");
    set_label(&mut pod, hash_label, "");
    let mut set = nested(&["spec", "template"], pod);
    put(&mut set, &["apiVersion"], "apps/v1".into());
    put(&mut set, &["kind"], "ReplicaSet".into());
    defaults::apply(&mut set);
    let mut essence = set["spec"]["template"].clone();
    // Nothing else makes these two part of a pod, but a change to either is a new revision.
    ["name", "namespace"]
        .into_iter()
        .for_each(|field| put(&mut essence, &[field], template["metadata"][field].clone()));
    essence
}

/// Go writes some fields that are not set as `null`, and which ones changes between releases.
fn without_nulls(value: &Value) -> Value {
    let mut value = value.clone();
    let mut pending = vec![&mut value];
    while let Some(next) = pending.pop() {
        match next {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                pending.extend(fields.values_mut());
            }
            _ => {}
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn template(metadata: Value, image: &str) -> Value {
        json!({"metadata": metadata, "spec": {"containers": [{"name": "a", "image": image}]}})
    }

    #[test]
    fn the_hash_is_what_every_release_has_given() {
        let plain = template(json!({}), "a:1");
        assert_eq!(hash(&plain, None), "mjj4d7g48n");
        assert_eq!(hash(&template(json!({"creationTimestamp": null}), "a:1"), Some(0)), hash(&plain, None));
        assert_ne!(hash(&plain, Some(1)), hash(&plain, None));
    }

    #[test]
    fn defaults_and_the_hash_label_make_no_difference() {
        let plain = template(json!({"labels": {"app": "a"}}), "a:1");
        let mut stored = template(json!({"labels": {"app": "a", "hash": "x"}, "creationTimestamp": null}), "a:1");
        stored["spec"]["dnsPolicy"] = "ClusterFirst".into();
        assert_eq!(essence(&stored, "hash"), essence(&plain, "hash"));
        annotate(&mut stored, "kubectl.kubernetes.io/restartedAt", "now");
        assert_ne!(essence(&stored, "hash"), essence(&plain, "hash"));
    }
}
