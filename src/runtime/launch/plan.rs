//! Turns a container's spec into what the launcher reads. No I/O.

use std::path::{Component, Path, PathBuf};

use miniserde::{Deserialize, Serialize};

use super::capabilities;
use crate::runtime::protocol::path_text;
use crate::runtime::{ContainerSpec, Device, Mount, Propagation, Resources, Sandbox, Seccomp, User};
use crate::sys::{Error, Result};

/// Overlayfs takes no more.
pub const MAX_LAYERS: usize = 500;

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub net: Option<String>,
    pub ipc: Option<String>,
    pub uts: Option<String>,
    /// Topmost first.
    pub layers: Vec<String>,
    pub host_dirs: Vec<String>,
    pub scratch: String,
    pub read_only_root: bool,
    /// Parents first.
    pub binds: Vec<Bind>,
    /// `None` for none, which a keeper that knows no devices accepts.
    pub devices: Option<Vec<Device>>,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub working_dir: String,
    pub user: User,
    pub privileged: bool,
    /// Granted as far as the node has them.
    pub capabilities: u64,
    /// Asked for by name, so the node must have them.
    pub required_capabilities: u64,
    pub no_new_privileges: bool,
    pub default_seccomp: bool,
    pub seccomp_file: Option<String>,
    pub resources: Resources,
    pub oom_score_adj: i32,
}

#[derive(Serialize, Deserialize)]
pub struct Bind {
    pub source: String,
    pub sub_path: String,
    pub target: String,
    pub read_only: bool,
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    pub seed: bool,
}

impl Plan {
    /// All that a pause process needs.
    pub fn joining(sandbox: &Sandbox) -> Result<Self> {
        let text = |pin: &Option<PathBuf>| pin.as_deref().map(path_text).transpose();
        Ok(Self { net: text(&sandbox.net)?, ipc: text(&sandbox.ipc)?, uts: text(&sandbox.uts)?, ..Default::default() })
    }

    pub fn new(spec: &ContainerSpec) -> Result<Self> {
        let security = &spec.security;
        let (capabilities, required_capabilities) = capabilities::resolve(security)?;
        let seccomp = if security.privileged { &Seccomp::Unconfined } else { &security.seccomp };
        Ok(Self {
            layers: layers(&spec.layers)?,
            host_dirs: spec.host_dirs.iter().map(|dir| path_text(dir)).collect::<Result<_>>()?,
            scratch: path_text(&spec.scratch)?,
            read_only_root: spec.read_only_root,
            binds: binds(spec)?,
            devices: (!spec.devices.is_empty()).then(|| spec.devices.clone()),
            args: spec.args.clone(),
            env: spec.env.clone(),
            working_dir: spec.working_dir.clone(),
            user: spec.user.clone(),
            privileged: security.privileged,
            capabilities,
            required_capabilities,
            no_new_privileges: security.no_new_privileges,
            default_seccomp: *seccomp == Seccomp::RuntimeDefault,
            seccomp_file: if let Seccomp::File(path) = seccomp { Some(path_text(path)?) } else { None },
            resources: spec.resources.clone(),
            oom_score_adj: spec.oom_score_adj,
            ..Self::joining(&spec.sandbox)?
        })
    }

    pub fn seccomp(&self) -> Seccomp {
        match &self.seccomp_file {
            Some(path) => Seccomp::File(path.into()),
            None if self.default_seccomp => Seccomp::RuntimeDefault,
            None => Seccomp::Unconfined,
        }
    }
}

fn layers(lowest_first: &[PathBuf]) -> Result<Vec<String>> {
    if !(1..=MAX_LAYERS).contains(&lowest_first.len()) {
        let cause = format!("the image has {} layers, and overlayfs takes from 1 to {MAX_LAYERS}", lowest_first.len());
        return Err(Error::new(cause).remedy("Rebuild the image."));
    }
    lowest_first.iter().rev().map(|layer| path_text(layer)).collect()
}

fn binds(spec: &ContainerSpec) -> Result<Vec<Bind>> {
    let shm = Mount { source: spec.sandbox.shm.clone(), target: "/dev/shm".into(), ..Mount::default() };
    let mut binds: Vec<Bind> = Vec::new();
    for mount in std::iter::once(&shm).chain(&spec.mounts) {
        let target = clean(&mount.target);
        if target == "/" {
            return Err(Error::new("a volume cannot be mounted at /").remedy("Choose another mountPath."));
        }
        binds.retain(|earlier| earlier.target != target);
        let depth = |path: &str| path.bytes().filter(|byte| *byte == b'/').count();
        let place = binds.partition_point(|earlier| depth(&earlier.target) <= depth(&target));
        let &Mount { read_only, recursive_read_only, propagation, seed, .. } = mount;
        let (source, sub_path) = (path_text(&mount.source)?, mount.sub_path.clone());
        binds.insert(place, Bind { source, sub_path, target, read_only, recursive_read_only, propagation, seed });
    }
    Ok(binds)
}

/// Absolute, with no `.`, `..` or doubled slash.
fn clean(path: &str) -> String {
    let mut clean = PathBuf::from("/");
    for part in Path::new(path).components() {
        if part == Component::ParentDir {
            _ = clean.pop()
        } else if part != Component::CurDir {
            clean.push(part)
        }
    }
    clean.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_are_mounted_first_and_a_volume_replaces_the_pods_shm() {
        let mount = |target: &str| Mount { source: "/v".into(), target: target.into(), ..Mount::default() };
        let mut spec = ContainerSpec::default();
        spec.mounts.extend(["/a/b/c", "./a//b/", "/dev/shm/", "/x/../a"].map(mount));
        let binds = binds(&spec).unwrap();
        let targets: Vec<_> = binds.iter().map(|bind| bind.target.as_str()).collect();
        assert_eq!(targets, ["/a", "/a/b", "/dev/shm", "/a/b/c"]);
        assert!(binds.iter().all(|bind| bind.source == "/v"));
        spec.mounts.push(mount("/a/.."));
        assert!(super::binds(&spec).is_err());
    }
}
