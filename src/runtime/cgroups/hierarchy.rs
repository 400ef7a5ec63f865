//! One mounted cgroup tree, of either version.

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::sys::{Context, Error, Result, files, mount};

pub const MOUNT: &str = "/sys/fs/cgroup";
const V1_MAGIC: u32 = 0x0027_e0eb;
const V2_MAGIC: u32 = 0x6367_7270;
const CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "memory", "pids", "devices"];
/// `cgroup.procs` with every pid that Linux can give out.
const MAX_FILE_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub struct Hierarchy {
    pub mount: PathBuf,
    /// The node's top cgroup.
    pub top: PathBuf,
    pub v2: bool,
    /// Those that we use. `devices` on v2 stands for a BPF program. With none, only the keeper joins this tree.
    pub controllers: Vec<&'static str>,
}

/// The trees that can be seen at and directly below the usual place.
pub fn discover(top: &Path) -> Result<Vec<Hierarchy>> {
    let mut found: Vec<Hierarchy> = Vec::new();
    let only_v2 = mount::magic(MOUNT.as_ref()) == Some(V2_MAGIC);
    for entry in mount::table()?.into_iter().rev() {
        let v2 = entry.kind == "cgroup2";
        let place = if only_v2 { Some(entry.point.as_path()) } else { entry.point.parent() };
        let listed = |name: &&str| entry.options.split(',').any(|option| option == *name);
        let controllers: Vec<_> = CONTROLLERS.into_iter().filter(listed).collect();
        let seen = |other: &Hierarchy| {
            other.mount == entry.point || (v2 && other.v2) || controllers.iter().any(|name| other.has(name))
        };
        // A new cpuset cgroup takes no process until it is given CPUs, and we have no use for one.
        if (v2 || entry.kind == "cgroup")
            && place == Some(MOUNT.as_ref())
            && mount::magic(&entry.point) == Some(if v2 { V2_MAGIC } else { V1_MAGIC })
            && !listed(&"cpuset")
            && !found.iter().any(seen)
        {
            found.push(Hierarchy { top: entry.point.join(top), mount: entry.point, v2, controllers });
        }
    }
    let v1_devices = found.iter().any(|tree| tree.has("devices"));
    if let Some(tree) = found.iter_mut().find(|tree| tree.v2) {
        tree.controllers = offered(&tree.mount);
        tree.create("")?;
        tree.controllers = offered(&tree.top);
        if !v1_devices {
            tree.controllers.push("devices");
        }
    }
    if found.iter().all(|tree| tree.controllers.is_empty()) {
        return Err(Error::new(format!("no cgroup file system is mounted at {MOUNT}"))
            .remedy(format!("Run `mount -t cgroup2 none {MOUNT}`.")));
    }
    Ok(found)
}

fn offered(dir: &Path) -> Vec<&'static str> {
    let names = read(dir, "cgroup.controllers").unwrap_or_default();
    CONTROLLERS.into_iter().filter(|name| names.split_ascii_whitespace().any(|offered| offered == *name)).collect()
}

impl Hierarchy {
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.contains(&controller)
    }

    /// Makes a cgroup and its parents, and hands our controllers down to it.
    pub fn create(&self, name: &str) -> Result<PathBuf> {
        let dir = self.top.join(name);
        // A launcher has no umask, and whoever may write to a cgroup's directory may make and own a cgroup in it.
        let mut builder = DirBuilder::new();
        builder.mode(0o755);
        if !self.v2 {
            return builder.recursive(true).create(&dir).cannot("create cgroup", &dir).map(|()| dir);
        }
        let mut level = self.mount.clone();
        for part in dir.strip_prefix(&self.mount).unwrap_or(&dir) {
            self.delegate(&level);
            level.push(part);
            match builder.create(&level) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(error).cannot("create cgroup", &level);
                }
                _ => {}
            }
        }
        Ok(dir)
    }

    /// A controller that cannot be handed down is found missing below, and reported there.
    fn delegate(&self, dir: &Path) {
        let enabled = read(dir, "cgroup.subtree_control").unwrap_or_default();
        for name in &self.controllers {
            if *name != "devices" && !enabled.split_ascii_whitespace().any(|on| on == *name) && !is_occupied(dir) {
                let _ = write(dir, "cgroup.subtree_control", &format!("+{name}"));
            }
        }
    }

    /// The cgroup above ours, if any, whose own processes keep it from handing controllers down.
    pub fn obstacle(&self) -> Option<&Path> {
        self.top.ancestors().take_while(|dir| self.v2 && dir.starts_with(&self.mount)).find(|dir| is_occupied(dir))
    }

    /// Moves the calling process, which has one thread, into a cgroup.
    pub fn join(&self, name: &str) -> Result<()> {
        // Moving a thread, unlike moving a process, need not wait for an RCU grace period.
        write(&self.top.join(name), if self.v2 { "cgroup.procs" } else { "tasks" }, "0")
    }
}

/// The kernel would accept `+cpu` for such a cgroup, and then let no process into its children. The machine's true
/// root is exempt, and has no `cgroup.type`; the root of a cgroup namespace is not.
fn is_occupied(dir: &Path) -> bool {
    dir.join("cgroup.type").exists() && !processes(dir).is_empty()
}

pub fn processes(dir: &Path) -> Vec<i32> {
    read(dir, "cgroup.procs").unwrap_or_default().lines().filter_map(|pid| pid.parse().ok()).collect()
}

pub fn read(dir: &Path, file: &str) -> Option<String> {
    String::from_utf8(files::read(&dir.join(file), MAX_FILE_BYTES).ok()??).ok()
}

pub fn write(dir: &Path, file: &str, value: &str) -> Result<()> {
    let path = dir.join(file);
    let written = File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.context(|| format!("cannot write {value:?} to {}", path.display()))
}
