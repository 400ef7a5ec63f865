//! Reads the JSON documents of OCI and Docker images: indexes, manifests and configurations. No I/O.

use serde_json::{Value, json};

use super::reference::{Digest, excerpt};
use super::{ImageConfig, platform};
use crate::sys::{Context, Error, Result};

/// For an index, a manifest or a configuration.
pub const MAX_DOCUMENT: u64 = 4 << 20;
pub const MAX_LAYERS: usize = 128;
/// In one document. Parsed, 4 MiB of tiny objects would take hundreds of megabytes.
const MAX_VALUES: usize = 30_000;

pub const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub fn parse(bytes: &[u8]) -> Result<Value> {
    let (mut values, mut quoted, mut rest) = (0, false, bytes.iter());
    while let Some(byte) = rest.next() {
        match byte {
            b'"' => quoted = !quoted,
            b'\\' => _ = rest.next(),
            b'{' | b'[' | b',' if !quoted => values += 1,
            _ => {}
        }
    }
    if values > MAX_VALUES {
        return Err(Error::new(format!("it holds more than the limit of {MAX_VALUES} JSON values")));
    }
    Ok(serde_json::from_slice(bytes)?)
}

/// A string field, or nothing.
pub fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

pub fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().map_or(&[], Vec::as_slice)
}

pub fn strings(object: &Value, key: &str) -> Vec<String> {
    list(object, key).iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

pub fn digests(object: &Value, key: &str) -> Result<Vec<Digest>> {
    list(object, key).iter().map(|digest| Digest::parse(digest.as_str().unwrap_or_default())).collect()
}

#[derive(Clone, Debug)]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    /// Empty if it names none.
    pub platform: String,
}

impl Descriptor {
    pub fn read(value: &Value) -> Result<Self> {
        let digest = Digest::parse(text(value, "digest"))?;
        let size =
            value["size"].as_u64().ok_or_else(|| Error::new(format!("{digest} is listed with no valid size")))?;
        let named = !text(&value["platform"], "architecture").is_empty();
        let platform = if named { platform::name(&value["platform"]) } else { String::new() };
        Ok(Self { media_type: text(value, "mediaType").to_owned(), digest, size, platform })
    }

    pub fn check_size(&self, found: u64) -> Result<()> {
        match found.cmp(&self.size) {
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Less => Err(Error::new(format!("it has {found} of its {} bytes", self.size))),
            std::cmp::Ordering::Greater => Err(Error::new(format!("it is longer than its {} bytes", self.size))),
        }
    }
}

pub enum Manifest {
    Index(Vec<Descriptor>),
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

impl Manifest {
    /// By its shape, since many registries and archives state no media type or a wrong one.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let value = parse(bytes).context(|| "cannot read the manifest")?;
        if value["schemaVersion"].as_u64() == Some(1) {
            return Err(Error::new("it has a Docker schema 1 manifest").remedy("Push it again with a current tool."));
        }
        match (value["manifests"].is_array(), value["config"].is_object()) {
            // An entry that we cannot read, such as one with a new kind of digest, is one that we would not choose.
            (true, false) => Ok(Self::Index(list(&value, "manifests").iter().flat_map(Descriptor::read).collect())),
            (false, true) => {
                let config = Descriptor::read(&value["config"])?;
                let layers = list(&value, "layers").iter().map(Descriptor::read).collect::<Result<Vec<_>>>()?;
                let is_config =
                    |kind: &str| kind.contains(".image.") || matches!(kind, "" | "application/octet-stream");
                let mut kinds = layers.iter().map(|layer| &layer.media_type);
                let odd_layer = kinds.find(|kind| kind.ends_with("+encrypted") || kind.ends_with("json"));
                match Some(&config.media_type).filter(|kind| !is_config(kind)).or(odd_layer) {
                    Some(kind) => Err(Error::new(format!("it is not a runnable image: it holds {:?}", excerpt(kind)))),
                    None => Ok(Self::Image { config, layers }),
                }
            }
            _ => Err(Error::new("the manifest is neither an index nor an image")),
        }
    }
}

/// The entry for the first of `runnable` that has one, or else one that names no platform.
pub fn choose(entries: Vec<Descriptor>, runnable: &[String]) -> Result<Descriptor> {
    let mut wanted = runnable.iter().map(String::as_str).chain([""]);
    if let Some(entry) = wanted.find_map(|platform| entries.iter().find(|entry| entry.platform == platform)) {
        return Ok(entry.clone());
    }
    let offered = entries.iter().map(|entry| entry.platform.as_str()).filter(|name| !name.starts_with("unknown/"));
    let offered = excerpt(&offered.collect::<Vec<_>>().join(", "));
    let offered = if offered.is_empty() { "no platform" } else { &offered };
    Err(Error::new(format!("it offers {offered}, and this machine runs {}", runnable.join(", ")))
        .remedy("Use an image that is built for this machine."))
}

pub struct Configuration {
    pub platform: String,
    /// The digests of the uncompressed layers, lowest first.
    pub diff_ids: Vec<Digest>,
    pub run: ImageConfig,
}

impl Configuration {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let value = parse(bytes).context(|| "cannot read its configuration")?;
        let platform = excerpt(&platform::name(&value));
        if !platform.starts_with("linux/") {
            return Err(Error::new(format!("it is an image for {platform}, not for Linux")));
        }
        if !value["rootfs"].is_object() {
            return Err(Error::new("its configuration has no rootfs"));
        }
        let diff_ids = digests(&value["rootfs"], "diff_ids")?;
        if diff_ids.len() > MAX_LAYERS {
            return Err(Error::new(format!("it has {} layers, over the limit of {MAX_LAYERS}", diff_ids.len())));
        }
        Ok(Self { platform, diff_ids, run: ImageConfig::read(&value["config"])? })
    }
}

impl ImageConfig {
    pub(super) fn read(value: &Value) -> Result<Self> {
        // A `User` of the wrong type must not turn into root.
        let is_list = |key: &&str| value[key].as_array().is_some_and(|items| items.iter().all(Value::is_string));
        let odd_lists = ["Entrypoint", "Cmd", "Env"].into_iter().filter(|key| !is_list(key));
        let odd_texts = ["WorkingDir", "User", "StopSignal"].into_iter().filter(|key| !value[key].is_string());
        if let Some(key) = odd_lists.chain(odd_texts).find(|key| !value[key].is_null()) {
            return Err(Error::new(format!("{key} in its configuration has the wrong type")));
        }
        Ok(Self {
            entrypoint: strings(value, "Entrypoint"),
            cmd: strings(value, "Cmd"),
            env: strings(value, "Env"),
            working_dir: text(value, "WorkingDir").to_owned(),
            user: text(value, "User").to_owned(),
            stop_signal: text(value, "StopSignal").to_owned(),
            volumes: value["Volumes"].as_object().into_iter().flat_map(|paths| paths.keys().cloned()).collect(),
        })
    }

    pub(super) fn to_value(&self) -> Value {
        let mut volumes = json!({});
        for path in &self.volumes {
            volumes[path] = json!({});
        }
        json!({
            "Entrypoint": self.entrypoint, "Cmd": self.cmd, "Env": self.env, "WorkingDir": self.working_dir,
            "User": self.user, "StopSignal": self.stop_signal, "Volumes": volumes,
        })
    }
}

/// Names each layer together with all those under it, as the OCI image specification defines.
pub fn chain_ids(diff_ids: &[Digest]) -> Vec<Digest> {
    let mut chain: Vec<Digest> = Vec::new();
    for diff in diff_ids {
        chain.push(chain.last().map_or_else(|| diff.clone(), |below| Digest::of(format!("{below} {diff}").as_bytes())));
    }
    chain
}
