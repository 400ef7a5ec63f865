//! JSON Patch (RFC 6902).

use serde_json::Value;

use crate::api::{Failure, Reply};
use crate::store::refuse::bad_request;
use crate::store::tree::{self, MAX_DEPTH};

const MAX_OPERATIONS: usize = 10_000;
/// What all operations together may add or move. A few dozen copies could otherwise fill any memory.
const MAX_WEIGHT: usize = 4 << 20;
const TOO_MUCH: &str = "the patch adds or moves more than 4 MiB";
const MISSING: &str = "there is nothing at that path";

type Outcome<T> = Result<T, &'static str>;

pub fn apply(object: &mut Value, patch: &Value) -> Reply<()> {
    let operations = patch.as_array().filter(|operations| operations.iter().all(Value::is_object));
    let operations = operations.ok_or_else(|| bad_request("a JSON patch must be a list of operations".into()))?;
    if operations.len() > MAX_OPERATIONS {
        return Err(Failure::new(413, format!("a JSON patch may have at most {MAX_OPERATIONS} operations")));
    }
    let mut allowance = MAX_WEIGHT;
    for (index, operation) in operations.iter().enumerate() {
        carry_out(object, operation, &mut allowance).map_err(|why| {
            let (verb, path) = (tree::text(operation, "op"), tree::text(operation, "path"));
            Failure::new(Failure::INVALID, format!("operation {index} of the patch ({verb:.20} {path:.200}): {why}"))
        })?;
    }
    Ok(())
}

fn carry_out(object: &mut Value, operation: &Value, allowance: &mut usize) -> Outcome<()> {
    let pointer = |name: &str| {
        let pointer = operation[name].as_str().filter(|pointer| pointer.is_empty() || pointer.starts_with('/'));
        pointer.ok_or("`path` and `from` must be JSON pointers, such as /spec/replicas")
    };
    let (path, given) = (pointer("path")?, &operation["value"]);
    // An edit in a list shifts its other items.
    for place in [path, tree::text(operation, "from")] {
        if let Ok((Value::Array(items), _)) = parent(object, place) {
            *allowance = allowance.checked_sub(items.len() / 32).ok_or(TOO_MUCH)?;
        }
    }
    let value = match tree::text(operation, "op") {
        "test" if object.pointer(path).unwrap_or(&Value::Null) == given => return Ok(()),
        "test" => return Err("the value there is another"),
        "remove" => return remove(object, path).map(drop),
        "add" => given.clone(),
        "replace" => {
            // As in Kubernetes, a map's field need not exist, since an empty one is not written out.
            if !path.is_empty() && parent(object, path)?.0.is_array() {
                remove(object, path)?;
            }
            given.clone()
        }
        "copy" => object.pointer(pointer("from")?).ok_or(MISSING)?.clone(),
        "move" => remove(object, pointer("from")?)?,
        _ => return Err("`op` must be add, remove, replace, move, copy or test"),
    };
    let levels = MAX_DEPTH.checked_sub(path.matches('/').count());
    let weight =
        levels.and_then(|levels| tree::weigh(&value, levels)).ok_or("the result would be nested too deeply")?;
    *allowance = allowance.checked_sub(weight).ok_or(TOO_MUCH)?;
    if path.is_empty() {
        *object = value;
        return Ok(());
    }
    match parent(object, path)? {
        (Value::Object(fields), name) => drop(fields.insert(name, value)),
        (Value::Array(items), name) if name == "-" => items.push(value),
        (Value::Array(items), name) => items.insert(index(&name, items.len() + 1)?, value),
        _ => return Err(MISSING),
    }
    Ok(())
}

fn parent<'a>(object: &'a mut Value, path: &str) -> Outcome<(&'a mut Value, String)> {
    let (parent, name) = path.rsplit_once('/').ok_or(MISSING)?;
    Ok((object.pointer_mut(parent).ok_or(MISSING)?, name.replace("~1", "/").replace("~0", "~")))
}

fn index(name: &str, count: usize) -> Outcome<usize> {
    name.parse().ok().filter(|index| *index < count).ok_or("the list has no such index")
}

fn remove(object: &mut Value, path: &str) -> Outcome<Value> {
    match parent(object, path)? {
        (Value::Object(fields), name) => fields.remove(&name).ok_or(MISSING),
        (Value::Array(items), name) => Ok(items.remove(index(&name, items.len())?)),
        _ => Err(MISSING),
    }
}
