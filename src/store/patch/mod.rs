//! The three kinds of patch. One that fails may leave the object half changed, so each is given a copy.

mod operations;
mod strategic;
#[cfg(test)]
mod tests;

use serde_json::Value;
pub use strategic::strategic;

use super::refuse::bad_request;
use super::tree::{self, MAX_DEPTH};
use crate::api::{Failure, Reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
}

impl PatchType {
    /// Refuses any other type, server-side apply included, with the remedy.
    pub fn from_content_type(content_type: &str) -> Reply<Self> {
        let why = match content_type.split(';').next().unwrap_or("").trim() {
            "application/json-patch+json" => return Ok(Self::Json),
            "application/merge-patch+json" => return Ok(Self::Merge),
            "application/strategic-merge-patch+json" => return Ok(Self::Strategic),
            "application/apply-patch+yaml" | "application/apply-patch+cbor" => {
                "coracle does not support server-side apply. Use `kubectl apply` without --server-side, or \
                 --server-side=false with Helm."
            }
            _ => {
                "the patch is of an unknown type. Send application/json-patch+json, application/merge-patch+json or \
                 application/strategic-merge-patch+json."
            }
        };
        Err(Failure::new(415, why))
    }

    pub(super) fn apply(self, object: &mut Value, patch: &Value) -> Reply<()> {
        match self {
            Self::Json => operations::apply(object, patch),
            Self::Merge => as_map(patch).map(|_| merge(object, patch)),
            Self::Strategic => strategic(object, patch),
        }
    }
}

fn as_map(patch: &Value) -> Reply<&serde_json::Map<String, Value>> {
    let map = patch.as_object().filter(|_| tree::weigh(patch, MAX_DEPTH).is_some());
    map.ok_or_else(|| bad_request(format!("a merge patch must be a map of fields, at most {MAX_DEPTH} levels deep")))
}

/// RFC 7386.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = serde_json::Map::new().into();
    }
    for (name, change) in changes {
        match (change, target.as_object_mut()) {
            (Value::Null, Some(fields)) => drop(fields.remove(name)),
            _ => merge(tree::child(target, name), change),
        }
    }
}
