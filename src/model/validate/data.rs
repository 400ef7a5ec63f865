//! ConfigMaps and Secrets. No message shows a value.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::At;
use super::names::data_key;
use crate::model::decode_base64;

const MAX_BYTES: usize = 1 << 20;

fn decoded(entry: &At) -> Vec<u8> {
    decode_base64(entry.str()).unwrap_or_default()
}

/// Once an object is immutable, so are these fields, separated by spaces.
fn sealed(object: &At, old: Option<&At>, names: &str) {
    let Some(old) = old.filter(|old| old.is_true("immutable")) else { return };
    for name in names.split(' ').filter(|name| object.changed(old, name)) {
        object.get(name).forbidden("field is immutable when `immutable` is set");
    }
}

pub fn config_map(object: &At, old: Option<&At>) {
    sealed(object, old, "immutable data binaryData");
    let (binary, mut bytes) = (object.get("binaryData"), 0);
    object.get("data").entries(&mut |key, entry| {
        entry.text_must_be(key, data_key);
        if binary.key(key).is_set() {
            entry.holding(&key.into()).invalid("binaryData has this key too");
        }
        bytes += entry.str().len();
    });
    binary.entries(&mut |key, entry| {
        entry.text_must_be(key, data_key);
        bytes += decoded(entry).len();
    });
    if bytes > MAX_BYTES {
        object.key("").too_long(MAX_BYTES);
    }
}

pub fn secret(object: &At, old: Option<&At>) {
    old.inspect(|old| object.immutable(old, "type"));
    sealed(object, old, "immutable data");
    let (data, mut bytes) = (object.get("data"), 0);
    data.entries(&mut |key, entry| {
        entry.text_must_be(key, data_key);
        bytes += decoded(entry).len();
    });
    if bytes > MAX_BYTES {
        data.too_long(MAX_BYTES);
    }
    let need = |key: &str| {
        if !data.key(key).is_set() {
            data.key(key).missing("a Secret of this type needs it");
        }
    };
    let need_json = |key: &str| {
        need(key);
        let entry = data.key(key);
        let json = decoded(&entry);
        let is_object = matches!(json.trim_ascii_start(), [b'{' | b'n', ..]);
        if entry.is_set() && !(is_object && serde_json::from_slice::<IgnoredAny>(&json).is_ok()) {
            entry.holding(&Value::Null).invalid("must be a JSON object");
        }
    };
    match object.text("type").strip_prefix("kubernetes.io/") {
        Some("service-account-token") => {
            object.get("metadata.annotations").key("kubernetes.io/service-account.name").required();
        }
        Some("dockercfg") => need_json(".dockercfg"),
        Some("dockerconfigjson") => need_json(".dockerconfigjson"),
        Some("basic-auth") if data.count("username password") == 0 => {
            ["username", "password"].into_iter().for_each(need)
        }
        Some("ssh-auth") => _ = data.key("ssh-privatekey").required(),
        Some("tls") => ["tls.crt", "tls.key"].into_iter().for_each(need),
        _ => {}
    }
}
