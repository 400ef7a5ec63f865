//! What the store remembers of one image name, and its form on disk.

use serde_json::{Value, json};

use super::oci::{digests, strings, text};
use super::reference::Digest;
use super::{ImageConfig, Reference};
use crate::sys::{Error, Result};

/// Rotating secrets must not make a record grow for ever.
const MAX_LOGINS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub name: Reference,
    /// Of the manifest or index that the name stood for. An old Docker archive has none, and this repeats `id`.
    pub digest: Digest,
    pub id: Digest,
    /// Chain ids, lowest first.
    pub layers: Vec<Digest>,
    pub size: u64,
    pub config: ImageConfig,
    pub access: Access,
    /// It is known to have come from a registry and never from an archive, so it may be collected.
    pub pulled: bool,
}

/// Who has shown a right to an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// It was imported, or pulled anonymously or with the node's own credentials.
    Everyone,
    /// Fingerprints of the pull secrets that the registry accepted, oldest first.
    Logins(Vec<String>),
}

impl Access {
    pub fn and(self, newer: Self) -> Self {
        let (Self::Logins(mut known), Self::Logins(newer)) = (self, newer) else { return Self::Everyone };
        for login in newer {
            if !known.contains(&login) {
                known.push(login);
            }
        }
        Self::Logins(known.split_off(known.len().saturating_sub(MAX_LOGINS)))
    }
}

impl Record {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let value: Value = serde_json::from_slice(bytes)?;
        let layers = digests(&value, "layers")?;
        if layers.is_empty() || !value["config"].is_object() {
            return Err(Error::new("it is incomplete"));
        }
        let everyone = value["everyone"].as_bool() == Some(true);
        Ok(Self {
            name: Reference::parse(text(&value, "name"))?,
            digest: Digest::parse(text(&value, "digest"))?,
            id: Digest::parse(text(&value, "id"))?,
            layers,
            size: value["size"].as_u64().unwrap_or(0),
            config: ImageConfig::read(&value["config"])?,
            access: if everyone { Access::Everyone } else { Access::Logins(strings(&value, "logins")) },
            pulled: value["pulled"] == true,
        })
    }

    pub fn encode(&self) -> String {
        let layers: Vec<String> = self.layers.iter().map(Digest::to_string).collect();
        let mut value = json!({
            "name": self.name.to_string(), "digest": self.digest.as_str(), "id": self.id.as_str(),
            "layers": layers, "size": self.size,
        });
        value["config"] = self.config.to_value();
        if self.pulled {
            value["pulled"] = true.into();
        }
        match &self.access {
            Access::Everyone => value["everyone"] = true.into(),
            Access::Logins(logins) => value["logins"] = json!(logins),
        }
        value.to_string()
    }
}
