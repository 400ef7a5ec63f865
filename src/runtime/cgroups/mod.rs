//! The node's cgroups, on v1, v2 or a mixture. Each controller is used in whichever tree has it.
//!
//! Names are relative to the node's top cgroup, `PARENT/coracle-ID`. Every call blocks.

mod devices;
mod hierarchy;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{Device, Resources};
use crate::sys::clock::Uptime;
use crate::sys::{Context, Error, Result, process};
pub(super) use devices::{STANDARD_DEVICES, is_standard as is_standard_device};
pub(super) use hierarchy::MOUNT;
use hierarchy::{Hierarchy, processes, read, write};

const KEEPER: &str = "keeper";
/// How long killed processes get to leave. Only one that is stuck in the kernel needs more.
pub(super) const REMOVAL_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Cgroups {
    trees: Arc<[Hierarchy]>,
    parent: Arc<str>,
}

/// A figure is `None` where the kernel does not count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_nanos: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub working_set_bytes: Option<u64>,
    pub rss_bytes: Option<u64>,
    pub pids: Option<u64>,
}

impl Cgroups {
    /// `parent` is relative to the root of the cgroup mount, and may be empty.
    pub fn open(parent: &str, id: &str) -> Result<Self> {
        let parent = checked(parent.trim_matches('/'))?;
        let trees = hierarchy::discover(&Path::new(parent).join(format!("coracle-{id}")))?;
        Ok(Self { trees: trees.into(), parent: parent.into() })
    }

    /// The machine's cgroup version, and which of the controllers that we use it has. Creates nothing.
    pub fn survey() -> Result<(&'static str, Vec<&'static str>)> {
        let trees = hierarchy::discover("".as_ref())?;
        let version = if trees.iter().all(|tree| tree.v2) { "v2" } else { "v1" };
        Ok((version, trees.into_iter().flat_map(|tree| tree.controllers).collect()))
    }

    /// Creates a cgroup if need be, and sets its limits. Returns what `unenforced` does.
    pub fn apply(&self, name: &str, resources: &Resources) -> Result<Vec<String>> {
        for tree in self.used() {
            let dir = tree.create(checked(name)?)?;
            for (file, value, wanted) in settings(tree, resources) {
                match write(&dir, file, &value) {
                    Err(error) if wanted || error.errno() != Some(Errno::NOENT) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(self.unenforced(resources))
    }

    /// The limits among these that this machine cannot enforce, each in words with the remedy.
    pub fn unenforced(&self, resources: &Resources) -> Vec<String> {
        let mut notes = Vec::new();
        for (limit, controller, remedy) in [
            (resources.memory_bytes, "memory", "Add cgroup_enable=memory to the kernel command line and reboot."),
            (resources.cpu_quota, "cpu", "Use a kernel with CONFIG_CFS_BANDWIDTH, and mount the controller."),
            (resources.pids, "pids", "Use a kernel with CONFIG_CGROUP_PIDS, and mount the controller."),
        ] {
            let lacks_quota = |tree: &Hierarchy| {
                let file = tree.top.join(if tree.v2 { "cpu.max" } else { "cpu.cfs_quota_us" });
                controller == "cpu" && tree.top.exists() && !file.exists()
            };
            if limit.is_some() && self.with(controller).is_none_or(lacks_quota) {
                let remedy = match self.used().find_map(Hierarchy::obstacle) {
                    Some(dir) => format!("Move the processes in {} to a cgroup below it.", dir.display()),
                    None => remedy.into(),
                };
                notes.push(format!(
                    "the {controller} limit is not enforced: the {controller} cgroup controller is not available. {remedy}"
                ));
            }
        }
        notes
    }

    /// Kills every process in and below a cgroup, and removes it. The empty name is the node's top cgroup.
    pub fn remove(&self, name: &str) -> Result<()> {
        let began = Uptime::now();
        while !self.try_remove(name)? {
            let waited = Uptime::now().since(began);
            if waited > REMOVAL_LIMIT {
                return Err(Error::new(format!("cannot remove cgroup {name:?}: a process in it survives SIGKILL"))
                    .remedy("Look for a process in state D, and for the device or mount that it waits on."));
            }
            std::thread::sleep(retry_delay(waited));
        }
        Ok(())
    }

    /// One round of `remove`, which never waits. False while processes remain.
    pub(super) fn try_remove(&self, name: &str) -> Result<bool> {
        let mut gone = true;
        for tree in self.trees.iter() {
            let top = tree.top.join(checked(name)?);
            if remove_dir(&top)? {
                continue;
            }
            // Nothing can fork its way past the killing.
            let _ = write(&top, "pids.max", "0");
            for dir in descendants(top).iter().rev() {
                kill_members(dir);
                gone &= remove_dir(dir)?;
            }
        }
        Ok(gone)
    }

    pub fn usage(&self, name: &str) -> Usage {
        let memory_bytes = self.figure(name, "memory", ["memory.usage_in_bytes", "memory.current"], ["", ""]);
        let stat = |keys| self.figure(name, "memory", ["memory.stat"; 2], keys);
        let inactive = stat(["total_inactive_file", "inactive_file"]).unwrap_or(0);
        // Every v2 cgroup counts CPU time, with or without the controller.
        let v2_cpu = || {
            let dir = self.used().find(|tree| tree.v2)?.top.join(name);
            keyed(&read(&dir, "cpu.stat")?, "usage_usec")?.checked_mul(1000)
        };
        Usage {
            cpu_nanos: self.figure(name, "cpuacct", ["cpuacct.usage"; 2], ["", ""]).or_else(v2_cpu),
            memory_bytes,
            working_set_bytes: memory_bytes.map(|bytes| bytes.saturating_sub(inactive)),
            rss_bytes: stat(["total_rss", "anon"]),
            pids: self.figure(name, "pids", ["pids.current"; 2], ["", ""]),
        }
    }

    pub(super) fn saw_oom_kill(&self, name: &str) -> bool {
        self.figure(name, "memory", ["memory.oom_control", "memory.events"], ["oom_kill"; 2]).is_some_and(|n| n > 0)
    }

    /// A number from a controller's file. The file and the key are given for v1, then for v2.
    fn figure(&self, name: &str, controller: &str, files: [&str; 2], keys: [&str; 2]) -> Option<u64> {
        let tree = self.with(controller)?;
        let version = usize::from(tree.v2);
        keyed(&read(&tree.top.join(name), files[version])?, keys[version])
    }

    pub(super) fn parent(&self) -> &str {
        &self.parent
    }

    /// Leaves the agent's cgroup in every tree, so that a service manager that stops the agent spares the caller.
    pub(super) fn join_as_keeper(&self) -> Result<()> {
        self.trees.iter().try_for_each(|tree| tree.create(KEEPER).and_then(|_| tree.join(KEEPER)))
    }

    /// The v2 cgroup for a launcher to be born in, if containers use that tree.
    pub(super) fn birthplace(&self, name: &str) -> Result<Option<OwnedFd>> {
        let Some(tree) = self.used().find(|tree| tree.v2) else { return Ok(None) };
        let dir = tree.create(checked(name)?)?;
        Ok(Some(File::open(&dir).cannot("open", &dir)?.into()))
    }

    /// Moves a launcher into the v1 trees.
    pub(super) fn join(&self, name: &str) -> Result<()> {
        self.used().filter(|tree| !tree.v2).try_for_each(|tree| tree.join(name))
    }

    /// What a container's cgroup gets beyond its limits.
    pub(super) fn confine(&self, name: &str, privileged: bool, granted: &[Device]) -> Result<()> {
        if let Some(tree) = self.with("memory").filter(|tree| tree.v2) {
            let dir = tree.top.join(name);
            write(&dir, "memory.oom.group", "1")?;
            // The file is missing if the kernel has no swap.
            let _ = write(&dir, "memory.swap.max", "0");
        }
        match self.with("devices") {
            _ if privileged => Ok(()),
            Some(tree) if tree.v2 => devices::restrict_v2(&tree.top.join(name), granted, false),
            Some(tree) => devices::restrict_v1(&tree.top.join(name), granted),
            None => Err(Error::new("cannot restrict devices: neither cgroup v2 nor the devices controller is mounted")
                .remedy(format!("Mount one of them under {MOUNT}."))),
        }
    }

    /// Changes what `confine` has granted.
    pub(super) fn allow_devices(&self, name: &str, granted: &[Device]) -> Result<()> {
        match self.with("devices") {
            Some(tree) if tree.v2 => devices::restrict_v2(&tree.top.join(name), granted, true),
            Some(tree) => devices::regrant_v1(&tree.top.join(name), granted),
            None => Ok(()),
        }
    }

    /// Whether the process is in or below a cgroup.
    pub fn contains(&self, name: &str, pid: i32) -> bool {
        let below = self.used().take(1).flat_map(|tree| descendants(tree.top.join(name)));
        below.into_iter().any(|dir| processes(&dir).contains(&pid))
    }

    /// A cgroup's path from the root of each tree.
    pub fn path(&self, name: &str) -> PathBuf {
        let top = self.trees.first().and_then(|tree| tree.top.strip_prefix(&tree.mount).ok());
        Path::new("/").join(top.unwrap_or("".as_ref())).join(name)
    }

    /// For each tree that containers use, where it is mounted and where this cgroup is.
    pub(super) fn places(&self, name: &str) -> Vec<(&Path, PathBuf)> {
        self.used().map(|tree| (tree.mount.as_path(), tree.top.join(name))).collect()
    }

    fn used(&self) -> impl Iterator<Item = &Hierarchy> {
        self.trees.iter().filter(|tree| !tree.controllers.is_empty())
    }

    fn with(&self, controller: &str) -> Option<&Hierarchy> {
        self.trees.iter().find(|tree| tree.has(controller))
    }
}

/// How long to leave killed processes before looking again.
pub(super) fn retry_delay(waited: Duration) -> Duration {
    (waited / 2).clamp(Duration::from_millis(1), Duration::from_secs(1))
}

fn checked(name: &str) -> Result<&str> {
    if Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Ok(name);
    }
    Err(Error::new(format!("{name:?} is not a cgroup's name")).remedy("Use a relative path without `.` or `..`."))
}

/// The files to write, in order, each with its value and whether the kernel must have it.
fn settings(tree: &Hierarchy, resources: &Resources) -> Vec<(&'static str, String, bool)> {
    let limit = |value: Option<u64>, none: &str| value.map_or(none.into(), |value| value.to_string());
    let mut files = Vec::new();
    if tree.has("cpu") {
        let shares = (resources.cpu_shares != 0).then(|| resources.cpu_shares.clamp(2, 262_144));
        // The kernel's own bounds.
        let quota = resources.cpu_quota.map(|micros| micros.clamp(1000, (1 << 44) - 1));
        if tree.v2 {
            files.push(("cpu.weight", limit(shares.map(|shares| 1 + (shares - 2) * 9999 / 262_142), "100"), false));
            files.push(("cpu.max", format!("{} 100000", limit(quota, "max")), false));
        } else {
            files.push(("cpu.shares", limit(shares, "1024"), false));
            files.push(("cpu.cfs_quota_us", limit(quota, "-1"), false));
        }
    }
    if tree.has("memory") && tree.v2 {
        files.push(("memory.max", limit(resources.memory_bytes, "max"), true));
    } else if tree.has("memory") {
        // The limit with swap may never be below the one without.
        files.push(("memory.memsw.limit_in_bytes", "-1".into(), false));
        files.push(("memory.limit_in_bytes", limit(resources.memory_bytes, "-1"), true));
        files.push(("memory.memsw.limit_in_bytes", limit(resources.memory_bytes, "-1"), false));
    }
    if tree.has("pids") {
        let most = if cfg!(target_pointer_width = "64") { 1 << 22 } else { 1 << 15 };
        files.push(("pids.max", limit(resources.pids.filter(|pids| *pids <= most), "max"), true));
    }
    files
}

/// The number after `key` at the start of a line. With no key, the file's only number.
fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.trim_start_matches(' ').parse().ok())
}

/// False if the cgroup still has processes or children.
fn remove_dir(dir: &Path) -> Result<bool> {
    match fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).cannot("remove cgroup", dir),
        _ => Ok(true),
    }
}

/// Parents come before their children.
fn descendants(top: PathBuf) -> Vec<PathBuf> {
    let (mut dirs, mut next) = (vec![top], 0);
    while let Some(dir) = dirs.get(next) {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        dirs.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
        next += 1;
    }
    dirs
}

/// A pid that is still listed after its pidfd was opened has not passed to a stranger.
fn kill_members(dir: &Path) {
    for batch in processes(dir).chunks(256) {
        let open = |pid: &i32| Some((*pid, pidfd_open(Pid::from_raw(*pid)?, PidfdFlags::empty()).ok()?));
        let opened: Vec<_> = batch.iter().filter_map(open).collect();
        let members = processes(dir);
        for (_, pidfd) in opened.iter().filter(|(pid, _)| members.contains(pid)) {
            let _ = process::send_signal(pidfd.as_fd(), libc::SIGKILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_written_in_each_versions_terms() {
        let limited = Resources { cpu_shares: 1024, cpu_quota: Some(10), memory_bytes: Some(4096), pids: Some(9) };
        for (v2, resources, want) in [
            (true, &limited, "cpu.weight=39 cpu.max=1000 100000 memory.max=4096 pids.max=9"),
            (true, &Resources::default(), "cpu.weight=100 cpu.max=max 100000 memory.max=max pids.max=max"),
            (
                false,
                &limited,
                "cpu.shares=1024 cpu.cfs_quota_us=1000 memory.memsw.limit_in_bytes=-1 memory.limit_in_bytes=4096 \
                 memory.memsw.limit_in_bytes=4096 pids.max=9",
            ),
        ] {
            let tree = Hierarchy { mount: "/".into(), top: "/".into(), v2, controllers: vec!["cpu", "memory", "pids"] };
            let files: Vec<_> = settings(&tree, resources).iter().map(|(file, to, _)| format!("{file}={to}")).collect();
            assert_eq!(files.join(" "), want);
        }
    }

    #[test]
    fn a_key_matches_whole() {
        assert_eq!(keyed("oom_kill_disable 0\noom_kill 2\n", "oom_kill"), Some(2));
        assert_eq!(keyed("17\n", ""), Some(17));
    }

    #[test]
    fn a_name_cannot_leave_the_nodes_cgroup() {
        assert!(checked("").is_ok() && checked("a/b").is_ok());
        assert!(checked("/a").is_err() && checked("a/../..").is_err());
    }
}
