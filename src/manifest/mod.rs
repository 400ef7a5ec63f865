//! YAML and JSON text to objects, with file and line.

mod body;
mod json;
mod metered;
mod scalar;
mod strict;
mod suggest;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod yaml;

use std::fmt;

use serde_json::Value;

use crate::model::FieldError;
use crate::sys::{Error, Result, printable};
pub use body::{Checked, check_fields};
use tree::{Fault, Lines, Node};

/// The largest manifest, in bytes.
pub const MAX_BYTES: u64 = 10 << 20;

/// One object of a manifest, with no defaults filled in.
#[derive(Clone, Debug)]
pub struct Document {
    pub value: Value,
    origin: String,
    lines: Lines,
}

impl Document {
    /// Places an error at the line of its field, or of the nearest enclosing field that was written.
    pub fn problem(&self, error: &FieldError) -> Problem {
        self.problem_at(&error.field, error.to_string())
    }

    pub fn problem_at(&self, field: &str, message: String) -> Problem {
        Problem { origin: self.origin.clone(), line: self.lines.find(field), message }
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

/// The documents of a YAML or JSON file of any shape, leaving out empty ones. Of repeated keys the last wins.
pub fn values(bytes: &[u8]) -> Result<Vec<Value>> {
    match parse(bytes) {
        Ok(tree) => Ok(tree.documents.into_iter().map(|node| node.value).collect()),
        Err(fault) => Err(Error::new(format!("line {}: {}", fault.line, fault.message))),
    }
}

/// The one value in a request's body, and the paths of the keys that it repeats.
pub fn request_body(bytes: &[u8], is_json: bool) -> Result<(Value, Vec<String>)> {
    let as_json = || text::decode(bytes).and_then(|text| json::check(&text).and_then(|()| json::parse(&text)));
    let mut tree = if is_json { as_json() } else { parse(bytes) }
        .map_err(|fault| Error::new(format!("line {}: {}", fault.line, fault.message)))?;
    match (tree.documents.pop(), tree.documents.is_empty()) {
        (Some(node), true) => Ok((node.value, tree.repeated_paths)),
        _ => Err(Error::new("it must hold exactly one document")),
    }
}

pub struct Manifest {
    /// The objects with nothing wrong, also when others have problems.
    pub documents: Vec<Document>,
    pub problems: Vec<Problem>,
    /// Keys given twice. Kubernetes keeps the last, and so does this.
    pub repeated_keys: Vec<Problem>,
}

/// Flattens lists, and checks every field's name and type.
pub fn read(origin: &str, bytes: &[u8]) -> Manifest {
    let ((nodes, faults), repeated_keys) = match parse(bytes) {
        Ok(tree) => (strict::objects(tree.documents), tree.repeated_keys),
        Err(fault) => ((Vec::new(), vec![fault]), Vec::new()),
    };
    let document = |Node { value, lines }| Document { value, origin: origin.into(), lines };
    let problem = |Fault { line, message }| Problem { origin: origin.into(), line, message };
    Manifest {
        documents: nodes.into_iter().map(document).collect(),
        problems: faults.into_iter().map(problem).collect(),
        repeated_keys: repeated_keys.into_iter().map(problem).collect(),
    }
}

fn parse(bytes: &[u8]) -> Result<tree::Tree, Fault> {
    let text = text::decode(bytes)?;
    let Some(inside) = text.trim_start().strip_prefix('{') else { return yaml::parse(text) };
    let looks_like_json = inside.trim_start().starts_with('"');
    match json::check(&text) {
        Ok(()) => json::parse(&text),
        // It may be YAML in flow style, or JSON with comments or trailing commas, which Kubernetes also reads.
        Err(as_json) => yaml::parse(text).map_err(|as_yaml| if looks_like_json { as_json } else { as_yaml }),
    }
}

/// Whether a manifest folder passes over a file of this name: a hidden, editor's or backup file.
pub fn is_skipped(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('#') && name.ends_with('#'))
        || name.contains(".dpkg-")
        || ["~", ".bak", ".swp", ".orig", ".tmp"].iter().any(|end| name.ends_with(end))
}
