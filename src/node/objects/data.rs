//! The keys and bytes of a ConfigMap or a Secret.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::model::{Object, decode_base64};
use crate::sys::{Error, Result};

#[derive(Default, PartialEq, Eq)]
pub struct Data {
    pub entries: BTreeMap<String, Vec<u8>>,
    /// The entries from a ConfigMap's `binaryData`, which volumes get and the environment does not.
    pub binary_keys: Vec<String>,
    pub immutable: bool,
    /// Empty for a ConfigMap.
    pub secret_type: String,
}

impl Data {
    pub(super) fn read(object: &Object) -> Result<Rc<Self>> {
        let value = object.to_value();
        let mut data = Self { immutable: value["immutable"] == true, ..Self::default() };
        let (encoded, plain) = if object.kind == "Secret" {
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
        Ok(Rc::new(data))
    }
}
