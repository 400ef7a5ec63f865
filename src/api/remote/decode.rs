//! Turns response bodies into objects, holding the text of only one object at a time.

use std::io::{BufRead, ErrorKind, Read};
use std::time::Duration;

use serde_json::Value;

use crate::api::{Change, Failure, Page, Reply, Resource};
use crate::model::{MAX_VALUES, Object, count_values, parse_json, text};
use crate::net::http;
use crate::sys::printable;

/// The API server accepts 3 MiB, to which escapes and `managedFields` add.
const MAX_OBJECT_BYTES: usize = 8 << 20;
const MAX_PAGE_BYTES: usize = 64 << 20;
/// Below serde_json's limit of 128.
const MAX_DEPTH: usize = 100;
const MAX_RETRY_AFTER: u64 = 300;

pub fn object(body: &mut dyn Read, resource: &Resource) -> Reply<Object> {
    slim(parse(&whole(body)?)?, resource)
}

pub fn whole(body: &mut dyn Read) -> Reply<Vec<u8>> {
    let mut bytes = Vec::new();
    body.take(MAX_OBJECT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(broken)?;
    within_limit(&bytes).map(|()| bytes)
}

/// Cuts each item out of the list as it arrives. What is left, with `0` for each item, must be a whole list.
pub fn page(body: &mut dyn BufRead, resource: &Resource, max_bytes: usize) -> Reply<Page> {
    let (mut items, mut rest, mut item, mut total) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let (mut count, mut weight) = (0, 0);
    let (mut depth, mut quoted, mut escaped, mut in_items) = (0usize, false, false, false);
    loop {
        let chunk = body.fill_buf().map_err(broken)?;
        for &byte in chunk {
            let mut closes = false;
            match byte {
                _ if escaped => escaped = false,
                b'\\' if quoted => escaped = true,
                b'"' => quoted = !quoted,
                _ if quoted => {}
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'{' | b'[' => {
                    in_items = if depth == 1 { byte == b'[' && rest.ends_with(b"\"items\":") } else { in_items };
                    depth += 1;
                }
                b'}' | b']' => closes = true,
                _ => {}
            }
            if in_items && depth > 2 {
                item.push(byte)
            } else {
                rest.push(byte)
            }
            depth = depth.saturating_sub(closes.into());
            if depth == 2 && !item.is_empty() {
                match parse_or_outline(&item, 2)? {
                    (value, true) => {
                        let object = slim(value, resource)?;
                        weight += object.weight();
                        items.push(object);
                    }
                    (outline, false) => leave_out(&outline, resource),
                }
                count += 1;
                rest.push(b'0');
                item.clear();
            }
        }
        let length = chunk.len();
        if length == 0 {
            break;
        }
        body.consume(length);
        total += length;
        within_limit(&item).and(within_limit(&rest))?;
        if total > MAX_PAGE_BYTES {
            return Err(Failure::new(0, format!("a page is larger than the limit of {MAX_PAGE_BYTES} bytes")));
        }
        if weight > max_bytes {
            return Err(Failure::new(0, "the list takes more memory than the limit allows"));
        }
    }
    let list = parse(&rest)?;
    let text = |field: &str| text(&list["metadata"][field]).to_owned();
    let listed = list.get("items").map(|items| items.as_array().map_or(0, Vec::len));
    if list["kind"] != format!("{}List", resource.kind) || listed != Some(count) || text("resourceVersion").is_empty() {
        return Err(Failure::new(0, format!("the answer is not a list of {}", resource.plural)));
    }
    Ok(Page { items, version: text("resourceVersion"), next: text("continue") })
}

/// The next line of a watch, or `None` at its end. Hanging up counts as an end: load balancers do that to a quiet
/// watch, some within a minute, and the next watch will fail if it was the server that went.
pub fn change(body: &mut dyn BufRead, resource: &Resource) -> Reply<Option<Change>> {
    let mut line = Vec::new();
    while line.trim_ascii().is_empty() {
        match body.take(MAX_OBJECT_BYTES as u64 + 1).read_until(b'\n', &mut line) {
            Ok(0) => return Ok(None),
            Ok(_) => within_limit(&line)?,
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe) => {
                return Ok(None);
            }
            Err(error) => return Err(broken(error)),
        }
    }
    let (mut event, is_whole) = parse_or_outline(&line, 3)?;
    drop(line);
    let object = event.get_mut("object").map(Value::take).unwrap_or_default();
    Ok(Some(match (event["type"].as_str(), object["metadata"]["resourceVersion"].as_str()) {
        (Some("ERROR"), _) => {
            let code = object["code"].as_u64().and_then(|code| code.try_into().ok());
            return Err(failure(code.unwrap_or(500), &object, None));
        }
        (Some("ADDED" | "MODIFIED"), Some(version)) if !is_whole => {
            leave_out(&object, resource);
            Change::Bookmark(version.into())
        }
        (Some("ADDED" | "MODIFIED"), Some(_)) => Change::Put(slim(object, resource)?),
        (Some("DELETED"), Some(_)) => Change::Deleted(slim(object, resource)?),
        (Some("BOOKMARK"), Some(version)) => Change::Bookmark(version.into()),
        _ => return Err(Failure::new(0, "the watch sent something that is not a watch event")),
    }))
}

/// `status` is a v1 Status, unless a proxy gave the answer.
pub fn failure(code: u16, status: &Value, retry_after: Option<u64>) -> Failure {
    let message: String = match status["message"].as_str() {
        _ if code == Failure::UNAUTHORIZED => "the API server does not accept the credentials".into(),
        Some(message) => message.chars().take(1024).collect(),
        None => format!("the server answered with status {code}"),
    };
    let seconds = retry_after.or(status["details"]["retryAfterSeconds"].as_u64()).unwrap_or(0);
    let usual = Failure::new(code, message);
    Failure {
        reason: status["reason"].as_str().map_or(usual.reason, |reason| reason.to_owned().into()),
        details: status.get("details").cloned().map(Box::new),
        retry_after: Duration::from_secs(seconds.min(MAX_RETRY_AFTER)),
        ..usual
    }
}

fn slim(mut value: Value, resource: &Resource) -> Reply<Object> {
    let fields = value.as_object_mut().ok_or_else(|| Failure::new(0, "the answer is not an object"))?;
    // The items of a list name no kind.
    fields.entry("kind").or_insert_with(|| resource.kind.into());
    fields.entry("apiVersion").or_insert_with(|| resource.api_version.into());
    if let Some(Value::Object(metadata)) = fields.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    Ok(Object::from_value(&value).map_err(|error| error.during("the answer is not an object"))?)
}

fn parse(bytes: &[u8]) -> Reply<Value> {
    let parsed = parse_json(bytes).or_else(|_| parse_json(&pruned(bytes, MAX_DEPTH)));
    Ok(parsed.map_err(|error| error.during("the answer is not whole JSON"))?)
}

/// The value and true, or only its top `levels` and false if it holds too many values. Whoever may write an object can
/// make it so, and one such object must not keep every node from following its kind.
fn parse_or_outline(bytes: &[u8], levels: usize) -> Reply<(Value, bool)> {
    match parse(bytes) {
        Err(_) if count_values(&pruned(bytes, MAX_DEPTH)) > MAX_VALUES => Ok((parse(&pruned(bytes, levels))?, false)),
        parsed => Ok((parsed?, true)),
    }
}

fn leave_out(outline: &Value, resource: &Resource) {
    let [namespace, name] = ["namespace", "name"].map(|field| text(&outline["metadata"][field]));
    let subject = format!("{} {namespace:.63}/{name:.253}", resource.kind);
    log::warn!(
        "{} is left out: it holds more than the limit of {MAX_VALUES} values. Make it smaller.",
        printable(&subject)
    );
}

/// With `null` for whatever lies deeper than `levels`, and for `managedFields`, which can be of any depth and weight.
fn pruned(json: &[u8], levels: usize) -> Vec<u8> {
    let (mut kept, mut depth, mut quoted, mut escaped) = (Vec::new(), 0usize, false, false);
    let mut limit = levels;
    for &byte in json {
        let before = depth;
        if depth <= limit {
            let is_managed = byte == b'[' && !quoted && kept.trim_ascii_end().ends_with(b"\"managedFields\":");
            limit = if is_managed { depth } else { levels };
        }
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => depth += 1,
            b'}' | b']' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        match (before <= limit, depth <= limit) {
            (true, true) => kept.push(byte),
            (true, false) => kept.extend(b"null"),
            (false, _) => {}
        }
    }
    kept
}

fn within_limit(bytes: &[u8]) -> Reply<()> {
    if bytes.len() > MAX_OBJECT_BYTES {
        return Err(Failure::new(0, format!("an object is larger than the limit of {MAX_OBJECT_BYTES} bytes")));
    }
    Ok(())
}

fn broken(error: std::io::Error) -> Failure {
    http::explain(error.into()).into()
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;
    use crate::api::PODS;

    const LIST: &str = r#"{"kind": "PodList", "other": [{"items": [{}]}], "items" : [
        {"metadata": {"name": "a", "managedFields": [{}], "annotations": {"x": "} ] \" \\", "items": "["}}},
        {"metadata": {"name": "b"}, "spec": {"items": [[], {}]}}
    ], "metadata": {"resourceVersion": "7", "continue": "more"}}"#;

    fn page(body: &mut dyn BufRead, resource: &Resource) -> Reply<Page> {
        super::page(body, resource, 1 << 20)
    }

    #[test]
    fn a_list_reads_the_same_however_it_is_chunked() {
        for size in 1..40 {
            let page = page(&mut BufReader::with_capacity(size, LIST.as_bytes()), &PODS).unwrap();
            assert_eq!((page.version.as_str(), page.next.as_str(), page.items.len()), ("7", "more", 2));
            assert_eq!(page.items[0].metadata.annotation("x"), "} ] \" \\");
            assert_eq!(page.items[0].kind, "Pod");
            assert!(!page.items[0].json().contains("managedFields"));
        }
    }

    #[test]
    fn nothing_but_a_whole_list_is_a_page() {
        assert!((0..LIST.len()).all(|length| page(&mut &LIST.as_bytes()[..length], &PODS).is_err()));
        let list = |items: &str| format!(r#"{{"kind":"PodList","metadata":{{"resourceVersion":"1"}}{items}}}"#);
        let deep = format!(r#","items":[{}{}]"#, "[".repeat(9999), "]".repeat(9999));
        for text in ["{}".into(), "<html>".into(), list(""), list(r#","items":[1]"#), list(&deep)] {
            assert!(page(&mut text.as_bytes(), &PODS).is_err(), "{text:.80}");
        }
        assert!(page(&mut list(r#","items":[]"#).as_bytes(), &PODS).unwrap().items.is_empty());
    }

    #[test]
    fn deep_managed_fields_spoil_no_list() {
        let deep = format!(r#""managedFields": [{}{{}}{}]"#, r#"{"f:}\"":"#.repeat(999), "}".repeat(999));
        let read = |text: &str| page(&mut text.as_bytes(), &PODS).unwrap().items;
        assert_eq!(read(&LIST.replace(r#""managedFields": [{}]"#, &deep)), read(LIST));
    }

    #[test]
    fn an_object_with_too_many_values_is_left_out_unless_they_are_managed_fields() {
        let heavy = format!("[{}{{}}]", "{},".repeat(40_000));
        let names = |text: String| -> Vec<String> {
            page(&mut text.as_bytes(), &PODS).unwrap().items.into_iter().map(|item| item.metadata.name).collect()
        };
        assert_eq!(
            names(LIST.replace(r#""managedFields": [{}]"#, &format!(r#""managedFields": {heavy}"#))),
            ["a", "b"]
        );
        assert_eq!(names(LIST.replace("[[], {}]", &heavy)), ["a"]);

        let object = format!(r#"{{"metadata":{{"name":"b","resourceVersion":"8"}},"spec":{{"volumes":{heavy}}}}}"#);
        let event = |kind| change(&mut format!(r#"{{"type":"{kind}","object":{object}}}"#).as_bytes(), &PODS).unwrap();
        assert!(matches!(event("MODIFIED"), Some(Change::Bookmark(version)) if version == "8"));
        assert!(matches!(event("DELETED"), Some(Change::Deleted(gone)) if gone.metadata.name == "b"));
    }

    #[test]
    fn an_endless_object_is_refused() {
        let endless = || BufReader::new(br#"{"items":[{"a":""#.chain(std::io::repeat(b'x')));
        assert!(page(&mut endless(), &PODS).err().unwrap().message.contains("limit"));
        assert!(change(&mut endless(), &PODS).err().unwrap().message.contains("limit"));
        assert!(object(&mut endless(), &PODS).err().unwrap().message.contains("limit"));
    }
}
