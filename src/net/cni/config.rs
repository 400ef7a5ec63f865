//! Finds the CNI network that the machine is configured for.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::model::parse_json;
use crate::sys::{Context, Error, Result, files};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PLUGINS: usize = 32;
/// Oldest first.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// Installing one of these tools puts its own network in the same folder.
const OTHER_TOOLS: [&str; 2] = ["podman", "nerdctl"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub name: String,
    version: String,
    /// Objects, each with a `type`.
    pub(super) plugins: Vec<Value>,
    /// Where the plugins are, separated by colons.
    pub(super) path: String,
}

impl Network {
    /// From the first configuration file in `dir` by name, if there is one.
    pub fn find(dir: &Path, path: &str) -> Result<Option<Self>> {
        for name in files::list(dir)? {
            let (file, name) = (dir.join(&name), name.to_string_lossy());
            let is_config = [".conf", ".conflist", ".json"].iter().any(|ending| name.ends_with(ending));
            if !is_config || OTHER_TOOLS.iter().any(|tool| name.contains(tool)) || !file.is_file() {
                continue;
            }
            let Some(bytes) = files::read(&file, MAX_FILE_BYTES)? else { continue };
            let read = || Self::read(&parse_json(&bytes)?, path);
            return read().map(Some).cannot("use", &file);
        }
        Ok(None)
    }

    /// A list of plugins, or a single one.
    pub(super) fn read(config: &Value, path: &str) -> Result<Self> {
        let name = config["name"].as_str().filter(|name| is_file_name(name));
        let name = name.ok_or_else(|| Error::new("it has no valid `name`"))?;
        let offered = config["cniVersions"].as_array().into_iter().flatten().chain([&config["cniVersion"]]);
        let offered: Vec<&str> = offered.filter_map(Value::as_str).filter(|version| !version.is_empty()).collect();
        let highest = VERSIONS.into_iter().rfind(|version| offered.contains(version));
        let version = highest.or(offered.is_empty().then_some(VERSIONS[0]));
        let version = version.ok_or_else(|| Error::new("its cniVersion is not one from 0.1.0 to 1.1.0"))?;
        let plugins = config["plugins"].as_array().map_or(std::slice::from_ref(config), Vec::as_slice);
        let has_type = |plugin: &Value| plugin["type"].as_str().is_some_and(is_file_name);
        if !(1..=MAX_PLUGINS).contains(&plugins.len()) || !plugins.iter().all(has_type) {
            return Err(Error::new(format!("it needs from 1 to {MAX_PLUGINS} plugins, each with a `type`")));
        }
        Ok(Self { name: name.into(), version: version.into(), plugins: plugins.to_vec(), path: path.into() })
    }

    /// What `read` takes.
    pub(super) fn to_value(&self) -> Value {
        self.with_header(Map::from_iter([("plugins".into(), self.plugins.clone().into())])).into()
    }

    pub fn has_capability(&self, name: &str) -> bool {
        self.plugins.iter().any(|plugin| plugin["capabilities"][name] == true)
    }

    pub(super) fn program(&self, plugin: &Value) -> Result<PathBuf> {
        let name = plugin["type"].as_str().unwrap_or_default();
        self.path.split(':').map(|dir| Path::new(dir).join(name)).find(|file| file.is_file()).ok_or_else(|| {
            Error::new(format!("there is no CNI plugin {name} in {}", self.path))
                .remedy("Install it, or give --cni-bin-dir.")
        })
    }

    /// What a plugin reads: its own part, what it has asked to know of the pod, and the result so far.
    pub(super) fn input(&self, plugin: &Value, capabilities: &Value, previous: Option<&Value>) -> String {
        let mut input = self.with_header(plugin.as_object().cloned().unwrap_or_default());
        let mut wanted = capabilities.as_object().cloned().unwrap_or_default();
        wanted.retain(|name, _| plugin["capabilities"][name] == true);
        input.extend((!wanted.is_empty()).then(|| ("runtimeConfig".into(), wanted.into())));
        input.extend(previous.map(|result| ("prevResult".into(), result.clone())));
        Value::from(input).to_string()
    }

    pub(super) fn deletes_with_result(&self) -> bool {
        self.version.as_str() >= "0.4.0"
    }

    fn with_header(&self, mut map: Map<String, Value>) -> Map<String, Value> {
        map.insert("name".into(), self.name.as_str().into());
        map.insert("cniVersion".into(), self.version.as_str().into());
        map
    }
}

fn is_file_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
