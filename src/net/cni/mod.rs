//! Attaches pods to a network by CNI plugins. Every call blocks.
//!
//! `KEY.json` in the state folder holds all that a DEL needs, and is durable before the first plugin runs.
//! `KEY.result` follows once the ADD has succeeded. A record whose DEL has failed becomes `RANDOM.left`, so that it can
//! be tried again without standing in the way of the pod's next attachment.

mod config;
mod plugin;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub use config::Network;
use serde_json::Value;

use super::links::LOOPBACK;
use super::netlink::Request;
use super::pods::{POD_LINK, socket_in};
use crate::model::{FromJson, ToJson, parse_json};
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Error, Result, damage, files, mount, random_u64};

const MAX_RECORD_BYTES: u64 = 8 << 20;
const NSFS_MAGIC: u32 = 0x6e73_6673;

/// What plugins are told of a pod.
#[derive(Clone, Debug, Default)]
pub struct Applicant {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// By capability.
    pub capabilities: Value,
}

views! {
    /// JSON is kept as text, as it is only passed on.
    pub struct Record {
        id: String,
        network: String,
        path: String,
        args: String,
        capabilities: String,
    }
}

#[derive(Clone)]
pub struct Attachments {
    state: PathBuf,
    records: PathBuf,
    scratch: PathBuf,
}

impl Attachments {
    pub fn new(dirs: &Dirs) -> Self {
        Self { state: dirs.state.clone(), records: dirs.state.join("cni"), scratch: dirs.run.join("cni") }
    }

    /// Gives the addresses of `eth0`. After an error, the plugins have been told to undo their work.
    pub fn add(&self, key: &str, network: &Network, netns: &Path, pod: &Applicant) -> Result<Vec<IpAddr>> {
        network.plugins.iter().try_for_each(|plugin| network.program(plugin).map(drop))?;
        let record = self.note(key, network, pod)?;
        socket_in(&File::open(netns).cannot("open", netns)?)?.execute(Request::default().set_up(LOOPBACK))?;
        let add = || {
            let mut result = None;
            for plugin in &network.plugins {
                let output = self.call("ADD", &record, network, plugin, netns, result.as_ref())?;
                let parsed = parse_json(&output).ok().filter(Value::is_object);
                result =
                    Some(parsed.ok_or_else(|| Error::new(format!("CNI plugin {} gave no result", plugin["type"])))?);
            }
            let result = result.unwrap_or_default();
            let found = addresses(&result);
            if found.is_empty() {
                return Err(Error::new(format!("CNI network {} gave {POD_LINK} no address", network.name)));
            }
            files::write_durable(&self.file(key, "result"), result.to_string().as_bytes()).map(|()| found)
        };
        // The record stays, so that trying again writes nothing.
        add().inspect_err(|_| drop(self.undo(&self.file(key, "json"), netns)))
    }

    /// The record of an earlier try serves again if nothing has changed.
    fn note(&self, key: &str, network: &Network, pod: &Applicant) -> Result<Record> {
        let plain = |text: &str| text.replace([';', '=', '\0'], "_");
        let (namespace, name, uid) = (plain(&pod.namespace), plain(&pod.name), plain(&pod.uid));
        let mut capabilities = pod.capabilities.as_object().cloned().unwrap_or_default();
        capabilities.retain(|name, _| network.has_capability(name));
        let mut record = Record {
            id: String::new(),
            network: network.to_value().to_string(),
            path: network.path.clone(),
            args: format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"),
            capabilities: Value::from(capabilities).to_string(),
        };
        let file = self.file(key, "json");
        if let Ok(earlier) = read_record(&file)
            && (Record { id: String::new(), ..earlier.clone() }) == record
        {
            return Ok(earlier);
        }
        // A failure has been reported already, and is tried again later.
        let _ = self.remove(key, "".as_ref());
        record.id = (0..4).map(|_| format!("{:016x}", random_u64())).collect();
        files::create_dir_durable(&self.records)?;
        files::write_durable(&file, record.to_value().to_string().as_bytes()).map(|()| record)
    }

    /// The addresses that the pod's ADD gave, if it has had one.
    pub fn addresses(&self, key: &str) -> Option<Vec<IpAddr>> {
        read_json(&self.file(key, "result")).ok().map(|result| addresses(&result))
    }

    /// Whether plugins have been run for the pod, with any outcome.
    pub fn knows(&self, key: &str) -> bool {
        self.file(key, "json").exists()
    }

    /// Whether any pod is attached.
    pub fn any(&self) -> bool {
        !self.named("result").is_empty()
    }

    /// Before an ADD: undoes what a reboot, a crash or a failure has left.
    pub fn clear(&self, key: &str, netns: &Path) -> Result<()> {
        if self.file(key, "result").exists() {
            return self.remove(key, netns);
        }
        // If this fails, the same attachment is about to be tried again, and to be deleted after that.
        let _ = self.undo(&self.file(key, "json"), netns);
        Ok(())
    }

    /// Runs DEL with the configuration that made the attachment. If that fails, `retry` takes over.
    pub fn remove(&self, key: &str, netns: &Path) -> Result<()> {
        let record = self.file(key, "json");
        if !record.exists() {
            return Ok(());
        }
        self.undo(&record, netns).and_then(|()| erase(&record)).or_else(|error| self.abandon(key).and(Err(error)))
    }

    /// Leaves to `retry` the attachments of all other pods.
    pub fn keep_only(&self, keys: &[String]) -> Result<()> {
        self.named("json").iter().filter(|key| !keys.contains(key)).try_for_each(|key| self.abandon(key))
    }

    pub fn has_abandoned(&self) -> bool {
        !self.named("left").is_empty()
    }

    /// Runs DEL for each attachment that has been abandoned, and reports the first failure.
    pub fn retry(&self) -> Result<()> {
        let records = self.named("left").into_iter().map(|name| self.file(&name, "left"));
        records.map(|record| self.undo(&record, "".as_ref()).and_then(|()| erase(&record))).fold(Ok(()), Result::and)
    }

    fn abandon(&self, key: &str) -> Result<()> {
        let (name, record) = (format!("{:016x}", random_u64()), self.file(key, "json"));
        // With an ending of its own, it no longer counts as attached.
        let _ = fs::rename(self.file(key, "result"), self.file(&name, "left-result"));
        fs::rename(&record, self.file(&name, "left")).cannot("rename", &record)
    }

    /// Every plugin has its turn whatever became of the last, so that one fault leaks as little as it can.
    fn undo(&self, file: &Path, netns: &Path) -> Result<()> {
        let json = |bytes: &[u8]| Ok(serde_json::from_slice::<Value>(bytes)?);
        let sequel = "The CNI plugins delete the attachment without it.";
        let result = damage::load(&self.state, &result_of(file), MAX_RECORD_BYTES, sequel, &json)?;
        let sequel = "The CNI plugins may keep a pod's old address reserved.";
        let record = damage::load(&self.state, file, MAX_RECORD_BYTES, sequel, &|bytes| Record::read(&json(bytes)?))?;
        let Some(record) = record else { return Ok(()) };
        let network = Network::read(&serde_json::from_str(&record.network)?, &record.path)?;
        let result = result.filter(|_| network.deletes_with_result());
        let netns = if mount::magic(netns) == Some(NSFS_MAGIC) { netns } else { "".as_ref() };
        let delete = |plugin| self.call("DEL", &record, &network, plugin, netns, result.as_ref()).map(drop);
        network.plugins.iter().rev().map(delete).fold(Ok(()), Result::and)
    }

    fn call(
        &self,
        command: &str,
        record: &Record,
        network: &Network,
        plugin: &Value,
        netns: &Path,
        previous: Option<&Value>,
    ) -> Result<Vec<u8>> {
        let input = network.input(plugin, &serde_json::from_str(&record.capabilities)?, previous);
        let args = format!("{};K8S_POD_INFRA_CONTAINER_ID={}", record.args, record.id);
        let env = [
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", &record.id),
            ("CNI_NETNS", &netns.to_string_lossy()),
            ("CNI_IFNAME", POD_LINK),
            ("CNI_ARGS", &args),
            ("CNI_PATH", &network.path),
        ];
        files::create_dir(&self.scratch)?;
        plugin::run(&network.program(plugin)?, &env, &input, &self.scratch.join(&record.id), plugin::TIME_LIMIT)
            .context(|| format!("CNI plugin {} failed to {command}", plugin["type"]))
    }

    fn file(&self, name: &str, ending: &str) -> PathBuf {
        self.records.join(format!("{name}.{ending}"))
    }

    /// The names of the files with this ending, without it.
    fn named(&self, ending: &str) -> Vec<String> {
        let names = files::list(&self.records).unwrap_or_default();
        names.iter().filter_map(|name| Some(name.to_str()?.strip_suffix(ending)?.strip_suffix('.')?.into())).collect()
    }
}

fn result_of(record: &Path) -> PathBuf {
    record.with_extension(if record.extension().is_some_and(|it| it == "left") { "left-result" } else { "result" })
}

/// The result goes first: without its record it could never be removed.
fn erase(record: &Path) -> Result<()> {
    mount::remove_tree(&result_of(record)).and_then(|()| mount::remove_tree(record))
}

fn read_json(file: &Path) -> Result<Value> {
    serde_json::from_slice(&damage::read(file, MAX_RECORD_BYTES)?.unwrap_or_default()).cannot("read", file)
}

fn read_record(file: &Path) -> Result<Record> {
    Record::read(&read_json(file)?)
}

/// The first of each family on the pod's `eth0`, IPv4 first, from a result of any version.
fn addresses(result: &Value) -> Vec<IpAddr> {
    let is_own = |entry: &&Value| {
        let link = entry["interface"].as_u64().and_then(|at| result["interfaces"].get(usize::try_from(at).ok()?));
        link.is_none_or(|link| link["name"] == POD_LINK)
    };
    let listed = result["ips"].as_array().into_iter().flatten().filter(is_own).map(|entry| &entry["address"]);
    let texts = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]).filter_map(Value::as_str);
    let all: Vec<IpAddr> = texts.filter_map(|text| text.split('/').next()?.parse().ok()).collect();
    [IpAddr::is_ipv4, IpAddr::is_ipv6].into_iter().filter_map(|family| all.iter().copied().find(family)).collect()
}
