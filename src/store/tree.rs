//! Reads and edits JSON by dotted paths, whatever shape it turns out to have.

use serde_json::{Map, Value};

/// Below serde_json's limit of 128, with room for a list or a watch event around the object.
pub const MAX_DEPTH: usize = 100;
/// Of an object, by `weigh`. Its JSON can be a hundred times smaller.
pub const MAX_WEIGHT: usize = 10 << 20;
/// One node of a B-tree, however few fields it holds.
const MAP_BYTES: usize = 600;

/// Null if there is nothing there.
pub fn get<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(value, |value, name| &value[name])
}

pub fn text<'a>(value: &'a Value, path: &str) -> &'a str {
    get(value, path).as_str().unwrap_or("")
}

pub fn items<'a>(value: &'a Value, path: &str) -> &'a [Value] {
    get(value, path).as_array().map_or(&[], Vec::as_slice)
}

pub fn has(value: &Value, path: &str) -> bool {
    !get(value, path).is_null()
}

fn get_mut<'a>(value: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').try_fold(value, |value, name| value.get_mut(name))
}

pub fn items_mut<'a>(value: &'a mut Value, path: &str) -> &'a mut [Value] {
    get_mut(value, path).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// The place of `name` in a map. Whatever is not a map becomes one.
pub fn child<'a>(value: &'a mut Value, name: &str) -> &'a mut Value {
    if !value.is_object() {
        *value = Map::new().into();
    }
    &mut value[name]
}

/// The place at `path`, made if need be.
pub fn place<'a>(value: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('.').fold(value, child)
}

/// Null removes.
pub fn set(value: &mut Value, path: &str, new: Value) {
    if new.is_null() { drop(take(value, path)) } else { *place(value, path) = new }
}

pub fn set_text(value: &mut Value, path: &str, text: &str) {
    set(value, path, text.into());
}

pub fn take(value: &mut Value, path: &str) -> Value {
    let (parent, name) = match path.rsplit_once('.') {
        Some((parent, name)) => (get_mut(value, parent), name),
        None => (Some(value), path),
    };
    parent.and_then(Value::as_object_mut).and_then(|parent| parent.remove(name)).unwrap_or_default()
}

/// Makes each of `paths`, between spaces, the same as in `from`.
pub fn copy(to: &mut Value, from: &Value, paths: &str) {
    paths.split_ascii_whitespace().for_each(|path| set(to, path, get(from, path).clone()));
}

pub fn push(value: &mut Value, path: &str, item: Value) {
    match place(value, path) {
        Value::Array(items) => items.push(item),
        other => *other = vec![item].into(),
    }
}

/// A map of texts, by path. Empty ones are left out.
pub fn texts(fields: &[(&str, &str)]) -> Value {
    let mut map = Value::from(Map::new());
    fields.iter().filter(|(_, text)| !text.is_empty()).for_each(|(path, text)| set_text(&mut map, path, text));
    map
}

/// For JSON that coracle wrote itself.
pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_default()
}

/// About how many bytes the value takes in RAM, or `None` if it has more than `levels` levels.
pub fn weigh(value: &Value, levels: usize) -> Option<usize> {
    let below = |item| weigh(item, levels.checked_sub(1)?);
    let within = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => {
            // A null in a list of structs is read as a struct.
            let nulls = items.iter().filter(|item| item.is_null()).count();
            items.iter().try_fold(nulls * MAP_BYTES, |sum, item| Some(sum + below(item)?))?
        }
        Value::Object(map) => {
            map.iter().try_fold(MAP_BYTES, |sum, (name, item)| Some(sum + name.len() + below(item)?))?
        }
        _ => 0,
    };
    Some(within + 32)
}

/// Takes a list's items, and leaves null.
pub fn into_items(list: &mut Value) -> Vec<Value> {
    if let Value::Array(items) = list.take() { items } else { Vec::new() }
}
