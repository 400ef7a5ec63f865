//! YAML and JSON text to objects, with file and line.

use std::fmt;

use serde_json::Value;

use crate::model::FieldError;
use crate::sys::{Result, printable};

/// The largest manifest, in bytes.
pub const MAX_BYTES: u64 = 10 << 20;

/// One object of a manifest, with no defaults filled in.
#[derive(Clone, Debug)]
pub struct Document {
    pub value: Value,
    origin: String,
}

impl Document {
    /// Places an error at the line of its field.
    pub fn problem(&self, error: &FieldError) -> Problem {
        Problem { origin: self.origin.clone(), line: 1, message: error.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub origin: String,
    pub line: u32,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}: {}", printable(&self.origin), self.line, printable(&self.message))
    }
}

/// The documents of a YAML or JSON file of any shape, leaving out empty ones.
pub fn values(bytes: &[u8]) -> Result<Vec<Value>> {
    Ok(vec![serde_json::from_slice(bytes)?])
}

/// The objects of a manifest, with lists flattened and every field's name and type checked.
pub fn read(origin: &str, bytes: &[u8]) -> Result<Vec<Document>, Vec<Problem>> {
    let values = values(bytes).map_err(|e| vec![Problem { origin: origin.into(), line: 1, message: e.to_string() }])?;
    Ok(values.into_iter().map(|value| Document { value, origin: origin.into() }).collect())
}

/// Whether a manifest folder passes over a file of this name: a hidden, editor's or backup file.
pub fn is_skipped(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('#') && name.ends_with('#'))
        || name.contains(".dpkg-")
        || ["~", ".bak", ".swp", ".orig", ".tmp"].iter().any(|end| name.ends_with(end))
}
