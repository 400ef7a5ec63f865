//! Patches.

use serde_json::Value;

use crate::api::{Failure, Reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
}

impl PatchType {
    /// Refuses any other type, server-side apply included, with the remedy.
    pub fn from_content_type(_content_type: &str) -> Reply<Self> {
        Err(Failure::new(415, "not yet"))
    }
}

/// The object's `apiVersion` and `kind` tell how its lists merge.
pub fn strategic(_object: &mut Value, _patch: &Value) -> Reply<()> {
    Err(Failure::new(500, "not yet"))
}
