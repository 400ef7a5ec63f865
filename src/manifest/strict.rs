//! Finds the objects in documents, and checks each field's name and type against the field table.

use std::fmt::Write;

use serde_json::Value;

use super::suggest;
use super::tree::{Fault, Lines, MAX_FAULTS, Node};
use crate::model::fields::{Kind, Shape, Struct, Type};
use crate::model::{Quantity, decode_base64};
use crate::sys::clock::Timestamp;

/// In one object, as in the store. With its defaults and the copies that judging it makes, each takes about 3 KiB.
const MAX_MAPS: usize = 15_000;

/// The objects with nothing wrong, and the faults found.
pub fn objects(documents: Vec<Node>) -> (Vec<Node>, Vec<Fault>) {
    let mut checker = Checker::default();
    documents.into_iter().for_each(|node| checker.document(node));
    (checker.objects, checker.faults)
}

#[derive(Default)]
struct Checker {
    objects: Vec<Node>,
    faults: Vec<Fault>,
    path: String,
    /// The structs that enclose the value in hand, outermost first, each with the length of its path.
    enclosing: Vec<(Struct, usize)>,
}

impl Checker {
    fn is_full(&self) -> bool {
        self.faults.len() >= MAX_FAULTS
    }

    fn fault(&mut self, line: u32, message: String) {
        if !self.is_full() {
            let place = if self.path.is_empty() { String::new() } else { format!("{:.200}: ", self.path) };
            self.faults.push(Fault::new(line, place + &message));
        }
    }

    fn document(&mut self, node: Node) {
        if self.is_full() {
            return;
        }
        let Node { value, lines } = &node;
        if !value.is_object() {
            let found = describe(value);
            return self.fault(lines.line, format!("expected an object with apiVersion and kind, found {found}"));
        }
        let (api_version, kind) = (value["apiVersion"].as_str().unwrap_or(""), value["kind"].as_str().unwrap_or(""));
        if api_version.is_empty() || kind.is_empty() {
            let missing = if kind.is_empty() { "kind" } else { "apiVersion" };
            let near = suggest::nearest(missing, &mut lines.children.iter().map(|child| child.key.as_str()));
            return match near.filter(|near| *near != missing) {
                Some(near) => {
                    self.fault(lines.find(near), format!("unknown field {near:?}. Did you mean {missing:?}?"))
                }
                None => self.fault(lines.find(missing), format!("the object needs `{missing}`, given as text")),
            };
        }
        let item_kind = kind.strip_suffix("List");
        if item_kind.is_some_and(|item| item.is_empty() || Kind::find(api_version, item).is_some()) {
            return self.list(node);
        }
        let before = self.faults.len();
        if let Some(fields) = Struct::of(value) {
            if maps(value) > MAX_MAPS {
                let message = format!("the object holds more than the limit of {MAX_MAPS} maps. Make it smaller.");
                return self.fault(lines.line, message);
            }
            self.one(Type::Struct(fields), value, lines);
        } else if let Some((field, message)) = suggest::unserved_kind(api_version, kind) {
            self.fault(lines.find(field), message);
        }
        if self.faults.len() == before {
            self.objects.push(node);
        }
    }

    fn list(&mut self, Node { mut value, lines }: Node) {
        let mut item_lines = Vec::new();
        for child in lines.children {
            match child.key.as_str() {
                "items" => item_lines = child.children,
                "apiVersion" | "kind" | "metadata" => {}
                other => {
                    self.fault(child.line, format!("unknown field {other:?}. A list holds its objects in \"items\"."))
                }
            }
        }
        let items = match value["items"].take() {
            Value::Array(items) => items,
            Value::Null => return,
            other => return self.fault(lines.line, format!("items: expected a list, found {}", describe(&other))),
        };
        let item_kind = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).unwrap_or("");
        for (mut item, lines) in items.into_iter().zip(item_lines) {
            if item.is_object() && !item_kind.is_empty() {
                for (name, inherited) in [("apiVersion", value["apiVersion"].clone()), ("kind", item_kind.into())] {
                    if item[name].is_null() {
                        item[name] = inherited;
                    }
                }
            }
            self.document(Node { value: item, lines });
        }
    }

    fn fields(&mut self, fields: Struct, value: &Value, lines: &Lines) {
        let length = self.path.len();
        self.enclosing.push((fields, length));
        for (child, value) in entries(value, lines) {
            if let Some(field) = fields.field(&child.key) {
                self.path.extend([if length == 0 { "" } else { "." }, field.name()]);
                self.shaped(field.shape, field.element, value, child);
                self.path.truncate(length);
            } else if !self.is_full() {
                let hint = suggest::unknown_field(&child.key, &self.path, &self.enclosing);
                self.fault(child.line, format!("unknown field {}. {hint}", quote(&child.key)));
            }
        }
        self.enclosing.pop();
    }

    fn shaped(&mut self, shape: Shape, element: Type, value: &Value, lines: &Lines) {
        let length = self.path.len();
        match (shape, value) {
            (Shape::List, Value::Array(items)) => {
                for (index, (item, lines)) in items.iter().zip(&lines.children).enumerate() {
                    let _ = write!(self.path, "[{index}]");
                    self.one(element, item, lines);
                    self.path.truncate(length);
                }
            }
            (Shape::Map, Value::Object(_)) => {
                for (child, item) in entries(value, lines) {
                    self.path.extend(["[", &child.key, "]"]);
                    self.one(element, item, child);
                    self.path.truncate(length);
                }
            }
            (_, Value::Null) => {}
            (Shape::List, _) => {
                self.fault(
                    lines.line,
                    format!("expected a list, found {}. Start each item with `- `.", describe(value)),
                );
            }
            (Shape::Map, _) => self.mismatch("a map of `key: value` lines", value, lines),
            _ => self.one(element, value, lines),
        }
    }

    fn one(&mut self, wanted: Type, value: &Value, lines: &Lines) {
        if let (Type::Struct(fields), true) = (wanted, value.is_object()) {
            return self.fields(fields, value, lines);
        }
        let Some(expected) = expectation(wanted, value) else { return };
        // A Secret's values must not reach logs and events.
        if wanted == Type::Bytes || self.path.starts_with("stringData") {
            let remedy = if wanted == Type::Bytes { "Encode it with `base64`." } else { "Put it in quotes." };
            return self.fault(lines.line, format!("expected {expected}. {remedy}"));
        }
        self.mismatch(expected, value, lines);
    }

    fn mismatch(&mut self, expected: &str, value: &Value, lines: &Lines) {
        let unquoted = value.as_str().and_then(super::scalar::plain).unwrap_or_default();
        let remedy = match value {
            Value::Bool(_) | Value::Number(_) if expected == "text" => ". Put it in quotes.",
            Value::Object(_) if expected == "text" => ". Quote text that holds `: ` or starts with `{`.",
            Value::Array(_) if expected.starts_with("a map") => ". Remove the `- ` before its keys.",
            _ if unquoted.is_boolean() && expected.starts_with("true") => ". Remove the quotes.",
            _ if unquoted.is_i64() && expected.ends_with("number") => ". Remove the quotes.",
            _ => "",
        };
        let is_private = matches!(self.path.as_str(), "data" | "stringData") && value.is_string();
        let found = if is_private { "text".into() } else { describe(value) };
        self.fault(lines.line, format!("expected {expected}, found {found}{remedy}"));
    }
}

/// A null in a list is read as one.
fn maps(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(|item| maps(item) + usize::from(item.is_null())).sum(),
        Value::Object(fields) => 1 + fields.values().map(maps).sum::<usize>(),
        _ => 0,
    }
}

/// What was expected, if the value is of another type.
pub fn expectation(wanted: Type, value: &Value) -> Option<&'static str> {
    let is_int32 = value.as_i64().is_some_and(|number| i32::try_from(number).is_ok());
    let is_time = || value.as_str().and_then(Timestamp::parse).is_some();
    let (fits, expected) = match wanted {
        Type::Struct(_) => (value.is_object(), "a map of fields"),
        Type::Any => return None,
        Type::Bool => (value.is_boolean(), "true or false"),
        Type::Bytes => (value.as_str().and_then(decode_base64).is_some(), "base64 text"),
        Type::Int32 => (is_int32, "a 32-bit whole number"),
        Type::Int64 => (value.is_i64(), "a 64-bit whole number"),
        Type::IntOrString => (is_int32 || value.is_string(), "a 32-bit whole number or text"),
        Type::Quantity => (Quantity::from_value(value).is_some(), "a quantity such as 500m, 2 or 64Mi"),
        Type::String => (value.is_string(), "text"),
        Type::Time => (is_time(), "a time such as 2025-01-31T12:00:00Z"),
        Type::MicroTime => (is_time(), "a time such as 2025-01-31T12:00:00.000000Z"),
    };
    (!fits && !value.is_null()).then_some(expected)
}

/// A map's entries in the order written, leaving out those that a later key replaced.
fn entries<'a>(map: &'a Value, lines: &'a Lines) -> Vec<(&'a Lines, &'a Value)> {
    let mut seen = serde_json::Map::new();
    let latest = lines.children.iter().rev().filter(|child| seen.insert(child.key.clone(), Value::Null).is_none());
    let mut entries: Vec<_> = latest.map(|child| (child, &map[&child.key])).collect();
    entries.reverse();
    entries
}

pub fn quote(text: &str) -> String {
    format!("\"{text:.64}\"")
}

fn describe(value: &Value) -> String {
    match value {
        Value::Null => "nothing".into(),
        Value::Bool(value) => format!("the boolean {value}"),
        Value::Number(value) => format!("the number {value}"),
        Value::String(text) => format!("the text {}", quote(text)),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "a map".into(),
    }
}
