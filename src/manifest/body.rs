//! Checks the names and types of an object's fields where it has no lines to point at, as in a request's body.

use std::fmt::Write;

use serde_json::Value;

use super::strict::expectation;
use super::tree::MAX_FAULTS;
use crate::model::fields::{Shape, Struct, Type};
use crate::model::normalise;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Checked {
    /// The paths of the first unknown fields, as the API server writes them: `spec.containers[0].imag`.
    pub unknown: Vec<String>,
    /// The first value of the wrong type. It never quotes the value, which may be a secret.
    pub wrong: Option<String>,
}

/// Removes unknown fields and, unless a type is wrong, normalises the rest. The kind is the object's own
/// `apiVersion` and `kind`.
pub fn check_fields(object: &mut Value) -> Checked {
    let mut checked = Checked::default();
    let Some(fields) = Struct::of(object) else {
        checked.wrong = Some("expected an object with the apiVersion and kind of a served resource".into());
        return checked;
    };
    checked.value(Shape::Plain, Type::Struct(fields), object, &mut String::new());
    if checked.wrong.is_none() {
        normalise(fields, object);
    }
    checked
}

impl Checked {
    fn value(&mut self, shape: Shape, wanted: Type, value: &mut Value, path: &mut String) {
        let length = path.len();
        match (shape, wanted, value) {
            (_, _, Value::Null) => {}
            (Shape::List, _, Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let _ = write!(path, "[{index}]");
                    self.value(Shape::Plain, wanted, item, path);
                    path.truncate(length);
                }
            }
            (Shape::Map, _, Value::Object(items)) => {
                for (key, item) in items {
                    let _ = write!(path, ".{key:.400}");
                    self.value(Shape::Plain, wanted, item, path);
                    path.truncate(length);
                }
            }
            (Shape::List, ..) => self.expected("a list", path),
            (Shape::Map, ..) => self.expected("a map", path),
            (_, Type::Struct(fields), Value::Object(map)) => map.retain(|name, item| {
                let _ = write!(path, "{}{name:.400}", if length == 0 { "" } else { "." });
                let field = fields.field(name);
                match field {
                    Some(field) => self.value(field.shape, field.element, item, path),
                    None if self.unknown.len() < MAX_FAULTS => self.unknown.push(path.clone()),
                    None => {}
                }
                path.truncate(length);
                field.is_some()
            }),
            (.., value) => expectation(wanted, value).into_iter().for_each(|what| self.expected(what, path)),
        }
    }

    fn expected(&mut self, what: &str, path: &str) {
        self.wrong.get_or_insert_with(|| format!("{path}: expected {what}"));
    }
}
