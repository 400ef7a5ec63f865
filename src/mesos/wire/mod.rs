//! Mesos's v1 HTTP APIs: its flavour of JSON, RecordIO, and the client.

/// A JSON object from `"key": value` pairs, in a fraction of the code that `json!` makes.
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::mesos::wire::object_of(&mut [$(($key, serde_json::Value::from($value))),*])
    };
}

mod client;
mod link;
pub(super) mod recordio;
#[cfg(test)]
mod tests;

use std::time::Duration;

use base64::Engine;
pub use client::{Endpoint, Session};
use serde_json::Value;

use crate::model::{decode_base64, text};
use crate::sys::{Error, Result, hex};

pub fn object_of(fields: &mut [(&str, Value)]) -> Value {
    let mut map = serde_json::Map::new();
    for (key, value) in fields.iter_mut().filter(|(_, value)| !value.is_null()) {
        map.insert((*key).to_owned(), value.take());
    }
    Value::Object(map)
}

pub fn read_id(value: &Value) -> &str {
    text(&value["value"])
}

/// Null, and so left out of an object, for an empty one.
pub fn id(id: &str) -> Value {
    if id.is_empty() {
        Value::Null
    } else {
        object! {"value": id}
    }
}

/// Empty if the value is absent or is not base64.
pub fn read_bytes(value: &Value) -> Vec<u8> {
    decode_base64(text(value)).unwrap_or_default()
}

pub fn bytes(bytes: &[u8]) -> String {
    base64::prelude::BASE64_STANDARD.encode(bytes)
}

pub fn read_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// Mesos keeps three decimals of a scalar. Anything but a number of a sane size counts as zero.
pub fn read_thousandths(value: &Value) -> i64 {
    let span = value.as_f64().and_then(|number| Duration::try_from_secs_f64(number + 0.0005).ok());
    span.and_then(|span| i64::try_from(span.as_millis()).ok()).unwrap_or(0)
}

pub fn is_terminal(state: &str) -> bool {
    matches!(
        state.strip_prefix("TASK_"),
        Some("FINISHED" | "FAILED" | "KILLED" | "ERROR" | "LOST" | "DROPPED" | "GONE" | "GONE_BY_OPERATOR")
    )
}

/// A call of this type, with its details under the type's name in lower case.
pub fn call(kind: &str, framework: &str, details: Value) -> Value {
    object_of(&mut [("type", kind.into()), ("framework_id", id(framework)), (&kind.to_ascii_lowercase(), details)])
}

/// An event's type, and its details.
pub fn open(event: &Value) -> (&str, &Value) {
    let kind = text(&event["type"]);
    (kind, &event[kind.to_ascii_lowercase().as_str()])
}

/// Such as `5secs` or `1.5mins`.
pub fn parse_duration(written: &str) -> Result<Duration> {
    const UNITS: [(&str, f64); 8] = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("ms", 1e-3),
        ("secs", 1.0),
        ("mins", 60.0),
        ("hrs", 3600.0),
        ("days", 86_400.0),
        ("weeks", 604_800.0),
    ];
    let read = |(unit, seconds): &(&str, f64)| {
        let number = serde_json::from_slice::<Value>(written.strip_suffix(unit)?.as_bytes()).ok()?.as_f64()?;
        Duration::try_from_secs_f64(number * seconds).ok()
    };
    UNITS.iter().find_map(read).or((written == "0").then_some(Duration::ZERO)).ok_or_else(|| {
        Error::new(format!("{written:?} is not a number followed by ns, us, ms, secs, mins, hrs, days or weeks"))
    })
}

/// Version 4 UUIDs that follow from a seed, so that the state machines stay repeatable.
pub struct Uuids {
    seed: u64,
    count: u64,
}

impl Uuids {
    pub fn new(seed: u64) -> Self {
        Self { seed, count: 0 }
    }

    pub fn raw(&mut self) -> [u8; 16] {
        self.count += 1;
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{} {}", self.seed, self.count).as_bytes());
        let mut raw = digest.as_ref().first_chunk::<16>().copied().unwrap_or_default();
        (raw[6], raw[8]) = (raw[6] & 0x0f | 0x40, raw[8] & 0x3f | 0x80);
        raw
    }

    pub fn text(&mut self) -> String {
        let mut text = hex(&self.raw());
        for at in [20, 16, 12, 8] {
            text.insert(at, '-');
        }
        text
    }
}
