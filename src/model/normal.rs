//! What a trip through Kubernetes' Go types does to an object, after which equal objects have equal JSON.

use base64::Engine;
use serde_json::{Map, Value};

use super::fields::{Shape, Struct, Type};
use super::{Quantity, ToJson, decode_base64};
use crate::sys::clock::Timestamp;

/// Nulls and optional zeros go, required zeros come, and amounts, times and base64 take one form.
/// An absent `status` stays absent, and values of the wrong type stay as they are.
pub fn normalise(fields: Struct, object: &mut Value) {
    let Value::Object(map) = object else { return };
    for field in fields.fields() {
        let (name, mut value) = map.remove_entry(field.name()).unwrap_or_default();
        let is_always_written = match (field.shape, field.element) {
            (Shape::Plain | Shape::Required, Type::Struct(_)) => field.name() != "status",
            (shape, _) => shape == Shape::Required,
        };
        if value.is_null() && !is_always_written {
            continue;
        }
        match (field.shape, &mut value) {
            (Shape::List, Value::Array(items)) => items.iter_mut().for_each(|item| one(field.element, item, false)),
            (Shape::Map, Value::Object(items)) => items.values_mut().for_each(|item| one(field.element, item, true)),
            _ => one(field.element, &mut value, false),
        }
        let is_omitted = match (field.shape, &value) {
            (_, Value::Null) => true,
            (Shape::List, Value::Array(items)) => items.is_empty(),
            (Shape::Map, Value::Object(items)) => items.is_empty(),
            (Shape::Plain, _) => value == "" || value == 0 || value == false,
            _ => false,
        };
        if !is_omitted {
            map.insert(if name.is_empty() { field.name().into() } else { name }, value);
        }
    }
}

fn one(wanted: Type, value: &mut Value, in_resource_list: bool) {
    match (wanted, &mut *value) {
        (Type::Struct(fields), _) => {
            if value.is_null() {
                *value = Value::Object(Map::new());
            }
            normalise(fields, value);
        }
        (Type::String | Type::Bytes, Value::Null) => *value = "".into(),
        (Type::Int32 | Type::Int64 | Type::IntOrString, Value::Null) => *value = 0.into(),
        (Type::Bool, Value::Null) => *value = false.into(),
        (Type::Quantity, Value::Null) => *value = "0".into(),
        (Type::Quantity, _) => {
            if let Some(amount) = Quantity::from_value(value) {
                *value = if in_resource_list { amount.rounded_to_milli() } else { amount }.to_value();
            }
        }
        (Type::Bytes, Value::String(text)) => {
            if let Some(bytes) = decode_base64(text) {
                *text = base64::engine::general_purpose::STANDARD.encode(bytes);
            }
        }
        (Type::Time | Type::MicroTime, Value::String(text)) => {
            if let Some(time) = Timestamp::parse(text) {
                *value = written_time(wanted, time);
            }
        }
        _ => {}
    }
}

/// Null for Go's zero time, the start of the year 1.
pub(super) fn written_time(precision: Type, time: Timestamp) -> Value {
    const ZERO: i64 = -62_135_596_800;
    match precision {
        _ if time.seconds == ZERO => Value::Null,
        Type::MicroTime => format!("{}.{:06}Z", time.to_string().trim_end_matches('Z'), time.nanos / 1000).into(),
        _ => time.to_value(),
    }
}
