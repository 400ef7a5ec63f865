//! Fills in what the API server fills in when an object is created.

use serde_json::Value;

pub fn apply(_object: &mut Value) {}
