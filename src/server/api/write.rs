//! Creates, replaces, patches and deletes: reads the body and the options, and hands them to the store.

use serde_json::{Map, Value};

use super::form::Form;
use super::route::Verb;
use super::{invalid, line, number, read};
use crate::api::{Address, Failure, Reply};
use crate::manifest;
use crate::model::{items, protobuf, text};
use crate::server::http::{Request, Response};
use crate::store::{Options, PatchType, Store, Validation, Write};
use crate::sys::printable;

const MAX_WARNINGS: usize = 32;
const MAX_WARNING_CHARACTERS: usize = 512;

pub async fn answer(store: &Store, verb: Verb, at: &Address, request: &Request) -> Reply<Response> {
    let media = request.header("content-type").and_then(|value| value.split(';').next()).unwrap_or_default();
    let media = media.trim_ascii().to_ascii_lowercase();
    let patch = (verb == Verb::Patch).then(|| PatchType::from_content_type(&media)).transpose()?;
    let is_delete = matches!(verb, Verb::Delete | Verb::DeleteAll);
    let (body, repeated) = if is_delete && request.body.is_empty() {
        (delete_options(request)?, Vec::new())
    } else {
        decode(if patch.is_some() { "" } else { &media }, &request.body, patch.is_some())?
    };
    let how = if at.subresource == "eviction" {
        &body["deleteOptions"]
    } else if is_delete {
        &body
    } else {
        &Value::Null
    };
    let options = options(verb, request, &how["dryRun"])?;

    let mut warnings: Vec<String> = repeated.iter().map(|path| format!("duplicate field {path:?}")).collect();
    match options.validation {
        Validation::Strict if !warnings.is_empty() => {
            let code = if patch.is_some() { Failure::INVALID } else { Failure::BAD_REQUEST };
            return Err(Failure::new(code, format!("{at}: strict decoding error: {}", warnings.join(", "))));
        }
        Validation::Ignore => warnings.clear(),
        _ => {}
    }
    let write = match (verb, patch) {
        (Verb::DeleteAll, _) => {
            let form = Form::of(request, at)?;
            return Ok(form.list(at, store.delete_collection(at, &read::selector(request), &body, options).await?));
        }
        (_, Some(patch)) => Write::Patch(patch, &body),
        (Verb::Delete, _) => Write::Delete(&body),
        (Verb::Replace, _) => Write::Replace(&body),
        _ => Write::Create(&body),
    };
    let form = Form::of(request, at)?;
    let mut answer = store.write(at, write, options).await?;
    warnings.append(&mut answer.warnings);
    // Deletions and subresources may answer with a `Status`, which has no other form.
    let json =
        if is_delete || !at.subresource.is_empty() { answer.json.to_string() } else { form.object(&answer.json, true) };
    Ok(Response::Json(answer.code, warning_headers(&warnings), line(&json)))
}

/// Also gives the paths of repeated keys.
fn decode(media: &str, bytes: &[u8], may_be_list: bool) -> Reply<(Value, Vec<String>)> {
    let decoded = match media {
        "" | "application/json" => manifest::request_body(bytes, true),
        "application/yaml" => manifest::request_body(bytes, false),
        "application/vnd.kubernetes.protobuf" => protobuf::decode(bytes).map(|value| (value, Vec::new())),
        _ => {
            let known = "application/json, application/yaml or application/vnd.kubernetes.protobuf";
            return Err(Failure::new(415, format!("the body's Content-Type must be {known}")));
        }
    };
    let cause = match decoded {
        Ok(found) if found.0.is_object() || (may_be_list && found.0.is_array()) => return Ok(found),
        Ok(_) => "it must be a map of fields".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Failure::new(Failure::BAD_REQUEST, format!("cannot read the request's body: {cause}")))
}

/// A deletion with no body may give its options as parameters.
fn delete_options(request: &Request) -> Reply<Value> {
    let given = [
        ("gracePeriodSeconds", number(request, "gracePeriodSeconds")?.map(Value::from)),
        ("propagationPolicy", request.parameter("propagationPolicy").map(Value::from)),
        ("orphanDependents", request.parameter("orphanDependents").map(|_| request.switch("orphanDependents").into())),
    ];
    let mut options = Map::new();
    for (name, value) in given {
        if let Some(value) = value {
            options.insert(name.into(), value);
        }
    }
    Ok(options.into())
}

/// A deletion asks for a dry run in its body.
fn options(verb: Verb, request: &Request, dry_run_in_body: &Value) -> Reply<Options> {
    let unsupported = |field, value: &str, supported| {
        let kind = match verb {
            Verb::Create => "CreateOptions",
            Verb::Replace => "UpdateOptions",
            Verb::Patch => "PatchOptions",
            _ => "DeleteOptions",
        };
        invalid(kind, field, format!("Unsupported value: {value:?}: supported values: {supported}"))
    };
    if !dry_run_in_body.is_null() && !dry_run_in_body.is_array() {
        return Err(Failure::new(Failure::BAD_REQUEST, "dryRun must be a list, such as [\"All\"]"));
    }
    let mut dry_runs = request.parameters("dryRun");
    dry_runs.extend(items(dry_run_in_body).iter().map(text));
    if let Some(other) = dry_runs.iter().find(|stage| **stage != "All") {
        return Err(unsupported("dryRun", other, r#""All""#));
    }
    let validation = match request.parameter("fieldValidation").unwrap_or_default() {
        "" | "Warn" => Validation::Warn,
        "Strict" => Validation::Strict,
        "Ignore" => Validation::Ignore,
        other => return Err(unsupported("fieldValidation", other, r#""", "Ignore", "Strict", "Warn""#)),
    };
    Ok(Options { dry_run: !dry_runs.is_empty(), validation })
}

fn warning_headers(warnings: &[String]) -> String {
    let more = warnings.len().checked_sub(MAX_WARNINGS).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let mut headers = String::new();
    for warning in warnings.iter().take(MAX_WARNINGS).chain(&more) {
        let short: String = warning.chars().take(MAX_WARNING_CHARACTERS).collect();
        headers.extend(["Warning: 299 - \"", &printable(&short).replace('\\', "\\\\").replace('"', "\\\""), "\"\r\n"]);
    }
    headers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_stays_inside_its_header() {
        assert_eq!(warning_headers(&["a\"\r\nB: c".into()]), "Warning: 299 - \"a\\\"\\\\r\\\\nB: c\"\r\n");
        let many = warning_headers(&vec!["\u{e9}".repeat(9999); 40]);
        assert!(many.len() < 40_000 && many.ends_with("\"and 8 more\"\r\n"));
    }

    #[test]
    fn repeated_keys_are_told_by_path() {
        let json = r#"{"a": 1, "spec": {"list": [{}, {"b": 1, "b": 2}]}, "a": 3}"#;
        for media in ["application/json", "application/yaml"] {
            let (value, repeated) = decode(media, json.as_bytes(), false).unwrap();
            assert_eq!((&value["a"], repeated), (&3.into(), vec!["spec.list[1].b".to_owned(), "a".to_owned()]));
        }
        let under_long_key = format!(r#"{{"{}": {{"b": 1, "b": 2}}}}"#, "a".repeat(99_999));
        assert!(decode("", under_long_key.as_bytes(), false).unwrap().1[0].len() < 999);
        for bad in ["", "[]", "{", "{} {}", "a: b", &"[".repeat(99_999)] {
            assert_eq!(decode("", bad.as_bytes(), false).unwrap_err().code, 400, "{bad:.9}");
        }
    }
}
