//! Kubernetes' strategic merge patch: a merge patch in which some lists merge by a key, steered by `$` directives.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::api::Reply;
use crate::model::fields::{Field, Shape, Strategy, Struct, Type};
use crate::store::refuse::bad_request;
use crate::store::tree;

const DIRECTIVE: &str = "$patch";
const RETAIN: &str = "$retainKeys";
const ORDER: &str = "$setElementOrder/";
const DELETE: &str = "$deleteFromPrimitiveList/";
/// How often a patch may name one item. Each time can cost as much as all of that item.
const MAX_MENTIONS: u8 = 16;

type Fields = Map<String, Value>;
type Outcome<T> = Result<T, String>;

/// The object's `apiVersion` and `kind` tell how its lists merge.
pub fn strategic(object: &mut Value, patch: &Value) -> Reply<()> {
    merge_map(object, super::as_map(patch)?, Struct::of(object))
        .map_err(|why| bad_request(format!("the strategic merge patch is malformed: {why:.500}")))
}

fn is_directive(name: &str) -> bool {
    name == DIRECTIVE || name == RETAIN || name.starts_with(ORDER) || name.starts_with(DELETE)
}

fn list<'a>(name: &str, value: &'a Value) -> Outcome<&'a [Value]> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| format!("{name} must be a list"))
}

fn struct_in(field: Option<&Field>) -> Option<Struct> {
    match field? {
        Field { element: Type::Struct(fields), shape, .. } if *shape != Shape::Map => Some(*fields),
        _ => None,
    }
}

fn merge_map(target: &mut Value, patch: &Fields, schema: Option<Struct>) -> Outcome<()> {
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Fields::new() };
    match patch.get(DIRECTIVE) {
        None => {}
        Some(directive) if directive == "replace" => fields.clear(),
        Some(directive) if directive == "delete" => {
            *target = Fields::new().into();
            return Ok(());
        }
        Some(other) => return Err(format!("{DIRECTIVE} must be replace or delete, not {other}")),
    }
    if let Some(kept) = patch.get(RETAIN) {
        let kept = positions(list(RETAIN, kept)?, None);
        let is_kept = |name: &str| kept.contains_key(&Value::from(name).to_string());
        if let Some((name, _)) =
            patch.iter().find(|(name, new)| !(new.is_null() || is_directive(name) || is_kept(name)))
        {
            return Err(format!("it sets {name}, which {RETAIN} leaves out"));
        }
        fields.retain(|name, _| is_kept(name));
    }
    let field_named = |name: &str| schema.and_then(|schema| schema.field(name));
    for (name, change) in patch {
        if let Some(listed) = name.strip_prefix(DELETE) {
            let unwanted = positions(list(name, change)?, None);
            if let Some(Value::Array(items)) = fields.get_mut(listed) {
                items.retain(|item| !unwanted.contains_key(&identity(item, None)));
            }
        } else if let Some(listed) = name.strip_prefix(ORDER) {
            let order = list(name, change)?;
            if let (Some(items @ Value::Array(_)), None) = (fields.get_mut(listed), patch.get(listed)) {
                merge_list(items, &[], Some(order), field_named(listed))?;
            }
        } else if change.is_null() || (change[DIRECTIVE] == "delete" && !fields.contains_key(name)) {
            fields.remove(name);
        } else if !is_directive(name) {
            let (field, place) = (field_named(name), fields.entry(name).or_insert(Value::Null));
            match change {
                Value::Object(change) => {
                    if field.is_some_and(|field| field.patch == Strategy::Replace) {
                        place.take();
                    }
                    merge_map(place, change, struct_in(field))?;
                }
                Value::Array(changes) if field.is_some_and(Field::merges) => {
                    let order = patch.get(&format!("{ORDER}{name}")).and_then(Value::as_array);
                    merge_list(place, changes, order.map(Vec::as_slice), field)?;
                }
                _ => place.clone_from(change),
            }
        }
    }
    *target = fields.into();
    Ok(())
}

fn identity(item: &Value, key: Option<&str>) -> String {
    key.map_or(item, |key| &item[key]).to_string()
}

/// Where each identity first occurs.
fn positions(items: &[Value], key: Option<&str>) -> BTreeMap<String, usize> {
    let mut positions = BTreeMap::new();
    for (index, item) in items.iter().enumerate() {
        positions.entry(identity(item, key)).or_insert(index);
    }
    positions
}

fn merge_list(target: &mut Value, patch: &[Value], order: Option<&[Value]>, field: Option<&Field>) -> Outcome<()> {
    let (key, name) = (field.and_then(Field::merge_key), field.map_or("a list", Field::name));
    let keyless =
        |item: &Value| key.filter(|key| item[*key].is_null()).map(|key| format!("an item of {name} has no {key}"));
    let (mut changes, mut deletions, mut replaces) = (Vec::new(), Vec::new(), !target.is_array());
    for item in patch {
        match item.get(DIRECTIVE) {
            None => changes.push(item.clone()),
            Some(directive) if directive == "replace" => replaces = true,
            Some(directive) if directive == "delete" => {
                deletions.push(keyless(item).map_or_else(|| Ok(item.clone()), Err)?)
            }
            Some(other) => return Err(format!("{DIRECTIVE} in {name} must be replace or delete, not {other}")),
        }
    }
    let old_count = target.as_array().map_or(0, Vec::len);
    let (mut items, deleted) = (Vec::new(), positions(&deletions, key));
    if !replaces {
        items.extend(tree::into_items(target).into_iter().filter(|item| !deleted.contains_key(&identity(item, key))));
    }
    let (mut known, mut settled) = (positions(&items, key), items.len());
    let mut mentions = vec![0u8; items.len() + changes.len()];
    for change in &changes {
        // A list that is given whole keeps items that share a key, such as port 53 for both TCP and UDP.
        let mut index = items.len();
        if !replaces {
            keyless(change).map_or(Ok(()), Err)?;
            index = *known.entry(identity(change, key)).or_insert(index);
        }
        if index == items.len() {
            items.push(Value::Null);
        }
        match (change, &mut items[index]) {
            (Value::Object(_), _) if mentions[index] == MAX_MENTIONS => {
                return Err(format!("it names one item of {name} more than {MAX_MENTIONS} times"));
            }
            (Value::Object(change), item) => {
                mentions[index] += 1;
                merge_map(item, change, struct_in(field))?;
            }
            (_, item) => item.clone_from(change),
        }
    }
    if let Some(order) = order {
        let mut rest = order.iter().map(|item| identity(item, key));
        if !changes.iter().map(|change| identity(change, key)).all(|change| rest.any(|listed| listed == change)) {
            return Err(format!("{name} does not follow its {ORDER}{name}"));
        }
        // Kubernetes then counts as old as many of the new items as there were deletions.
        settled = old_count;
    }
    known.retain(|_, index| *index < settled);
    *target = if replaces { items } else { arrange(items, order.unwrap_or(&changes), &known, key) }.into();
    Ok(())
}

/// Items that `order` names come in that order. Each of the others stays ahead of the old items that it was ahead of.
fn arrange(items: Vec<Value>, order: &[Value], before: &BTreeMap<String, usize>, key: Option<&str>) -> Vec<Value> {
    let (wanted, mut named, mut others) = (positions(order, key), vec![Vec::new(); order.len()], Vec::new());
    for item in items {
        wanted.get(&identity(&item, key)).and_then(|index| named.get_mut(*index)).unwrap_or(&mut others).push(item);
    }
    let (mut arranged, mut others) = (Vec::new(), others.into_iter().peekable());
    for item in named.into_iter().flatten() {
        let place = before.get(&identity(&item, key));
        while let Some(other) = others.next_if(|other| before.get(&identity(other, key)) < place) {
            arranged.push(other);
        }
        arranged.push(item);
    }
    arranged.extend(others);
    arranged
}
