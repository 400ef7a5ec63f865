//! What this machine is and has, in the terms of a Node object.

use std::path::Path;

use serde_json::{Value, json};

use super::facts::Amounts;
use crate::model::StringMap;
use crate::sys::dirs::Dirs;
use crate::sys::{KUBERNETES_VERSION, VERSION, files};

const MAX_PODS: i64 = 110;

/// The architecture of this binary, and so of the images that it runs, as Go spells it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        other => other,
    }
}

/// In lower case, as a node's name must be.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()
}

/// The labels that every node has.
pub fn labels(node_name: &str) -> StringMap {
    let mut labels = StringMap::new();
    labels.insert("kubernetes.io/hostname".into(), node_name.into());
    for prefix in ["", "beta."] {
        labels.insert(format!("{prefix}kubernetes.io/os"), "linux".into());
        labels.insert(format!("{prefix}kubernetes.io/arch"), architecture().into());
    }
    labels
}

/// The state folder must exist: its file system is the node's storage.
pub fn capacity(dirs: &Dirs) -> Amounts {
    let allowed = || std::thread::available_parallelism().map_or(1, |count| signed(count.get() as u64));
    let cpus = count_cpus(&text("/sys/devices/system/cpu/online")).unwrap_or_else(allowed);
    Amounts {
        milli_cpu: cpus.saturating_mul(1000),
        memory_bytes: signed(memory().total),
        storage_bytes: signed(storage(&dirs.state).0.total),
        pods: MAX_PODS,
        ..Amounts::default()
    }
}

/// A Node's `status.nodeInfo`.
pub fn system_info() -> Value {
    let first = |paths: [&str; 2]| paths.into_iter().map(text).find(|text| !text.is_empty()).unwrap_or_default();
    let release = first(["/etc/os-release", "/usr/lib/os-release"]);
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let machine_id = first(["/etc/machine-id", "/var/lib/dbus/machine-id"]);
    let uuid = first(["/sys/class/dmi/id/product_uuid", "/proc/device-tree/serial-number"]);
    json!({
        "architecture": architecture(),
        "bootID": text("/proc/sys/kernel/random/boot_id"),
        "containerRuntimeVersion": format!("coracle://{VERSION}"),
        "kernelVersion": rustix::system::uname().release().to_string_lossy().into_owned(),
        "kubeProxyVersion": "",
        "kubeletVersion": format!("{KUBERNETES_VERSION}+coracle"),
        "machineID": machine_id.as_str(),
        "operatingSystem": "linux",
        "osImage": system.map_or("Unknown", |name| name.trim_matches(['"', '\''])),
        "systemUUID": if uuid.is_empty() { machine_id } else { uuid },
    })
}

/// How much there is of something. Both are zero if the machine does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stock {
    pub total: u64,
    pub available: u64,
}

/// In bytes.
pub fn memory() -> Stock {
    let info = text("/proc/meminfo");
    let bytes = |key: &str| {
        let kib = info.lines().find_map(|line| line.strip_prefix(key)?.trim_end_matches("kB").trim().parse().ok());
        kib.unwrap_or(0u64).saturating_mul(1024)
    };
    Stock { total: bytes("MemTotal:"), available: bytes("MemAvailable:") }
}

impl Stock {
    /// Whether less is left than one part in `parts`, and than `enough`.
    pub fn is_short(self, parts: u64, enough: u64) -> bool {
        self.available < (self.total / parts).min(enough)
    }
}

/// A tenth of a large disk, which is the kubelet's limit, is not short.
pub fn is_short_of_storage(bytes: Stock, inodes: Stock) -> bool {
    bytes.is_short(10, 1 << 30) || inodes.is_short(20, 100_000)
}

/// The bytes and the inodes of the file system that holds `path`.
pub fn storage(path: &Path) -> (Stock, Stock) {
    let Ok(found) = rustix::fs::statvfs(path) else { return Default::default() };
    let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
    (
        Stock { total: bytes(found.f_blocks), available: bytes(found.f_bavail) },
        Stock { total: found.f_files, available: found.f_favail },
    )
}

pub fn process_ids() -> Stock {
    let limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
    let total: u64 = limits.into_iter().filter_map(|path| text(path).parse().ok()).min().unwrap_or(0);
    let tasks = text("/proc/loadavg").split([' ', '/']).nth(4).and_then(|count| count.parse().ok());
    Stock { total, available: total.saturating_sub(tasks.unwrap_or(0)) }
}

/// Empty if the file cannot be read.
fn text(path: &str) -> String {
    let bytes = files::read(path.as_ref(), 64 << 10).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_matches(|c: char| c.is_whitespace() || c == '\0').into()
}

/// Counts a list such as `0-3,6`.
fn count_cpus(list: &str) -> Option<i64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(i64::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    list.split(',').map(count).sum()
}

fn signed(amount: u64) -> i64 {
    i64::try_from(amount).unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_cpu_lists() {
        for (list, want) in [("0", Some(1)), ("0-3", Some(4)), ("0-1,4,6-7", Some(5)), ("", None), ("3-1", None)] {
            assert_eq!(count_cpus(list), want, "{list}");
        }
    }

    #[test]
    fn this_machine_has_some_of_everything_left() {
        for stock in [memory(), storage(&std::env::temp_dir()).0, process_ids()] {
            assert!(0 < stock.available && stock.available < stock.total, "{stock:?}");
        }
    }
}
