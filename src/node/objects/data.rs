//! The keys and bytes of a ConfigMap or a Secret.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use crate::api::Version;
use crate::model::decode_base64;
use crate::sys::{Error, Result};

#[derive(Default, PartialEq, Eq)]
pub struct Data {
    pub entries: BTreeMap<String, Vec<u8>>,
    /// The entries from a ConfigMap's `binaryData`, which volumes get and the environment does not.
    pub binary_keys: Vec<String>,
    pub immutable: bool,
    /// Empty for a ConfigMap.
    pub secret_type: String,
    /// If it has just come from a cluster's server.
    pub version: Option<Version>,
}

impl Data {
    /// Null stands for an object that does not exist.
    pub(super) fn read(value: &Value, version: Option<Version>) -> Result<Option<Rc<Self>>> {
        if value.is_null() {
            return Ok(None);
        }
        let mut data = Self { immutable: value["immutable"] == true, version, ..Self::default() };
        let (encoded, plain) = if value["kind"] == "Secret" {
            data.secret_type = value["type"].as_str().unwrap_or("Opaque").into();
            ("data", "stringData")
        } else {
            ("binaryData", "data")
        };
        for field in [encoded, plain] {
            for (key, text) in value[field].as_object().into_iter().flatten() {
                let text = text.as_str().unwrap_or_default();
                let bytes = if field == encoded { decode_base64(text) } else { Some(text.into()) };
                let bytes = bytes.ok_or_else(|| Error::new(format!("{field}[{key}] is not base64")))?;
                if field == "binaryData" {
                    data.binary_keys.push(key.clone());
                }
                data.entries.insert(key.clone(), bytes);
            }
        }
        Ok(Some(Rc::new(data)))
    }
}
