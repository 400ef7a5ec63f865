//! Judges an object as the API server does when it is created, with the same field paths.
//!
//! The rules read JSON rather than views, because they cover fields that coracle does not act on.

mod container;
mod cursor;
mod data;
mod metadata;
pub mod names;
mod placement;
mod pod;
mod resources;
mod security;
mod storage;
#[cfg(test)]
mod tests;
mod volume;

use std::cell::RefCell;
use std::fmt;

use serde_json::Value;

use cursor::At;
pub use names::dns_subdomain;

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

/// The object must have its defaults, but may lack a namespace. Of a kind other than Pod, ConfigMap and
/// Secret nothing is checked, nor of the fields that `gates` would drop.
pub fn object(object: &Value) -> Vec<FieldError> {
    let rules = match object["kind"].as_str().unwrap_or("") {
        "Pod" => pod::pod,
        "ConfigMap" => data::config_map,
        "Secret" => data::secret,
        _ => return Vec::new(),
    };
    let ungated = object.get("spec").map(|_| {
        let mut copy = object.clone();
        super::gates::drop_disabled(&mut copy);
        copy
    });
    let errors = RefCell::default();
    let root = At::root(ungated.as_ref().unwrap_or(object), &errors);
    metadata::object_meta(&root.get("metadata"));
    rules(&root);
    errors.take()
}

/// What may not change. Both objects must have their defaults.
pub fn update(_new: &Value, _old: &Value) -> Vec<FieldError> {
    Vec::new()
}
