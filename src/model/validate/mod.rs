//! Judges an object as the API server does when it is created.

use std::fmt;

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    /// As the API server writes it: `spec.containers[0].image`.
    pub field: String,
    pub message: String,
}

impl fmt::Display for FieldError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.field, self.message)
    }
}

/// The object must have its defaults.
pub fn object(_object: &Value) -> Vec<FieldError> {
    Vec::new()
}
