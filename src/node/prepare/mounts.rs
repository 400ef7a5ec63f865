//! What is mounted in a container: the pod's volumes, the node's files for it, and its image's own volumes.

use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};

use super::env::Variables;
use super::{hosts, security, termination};
use crate::image::Image;
use crate::model::{Container, MountPropagation, RecursiveReadOnly};
use crate::node::PodContext;
use crate::node::volumes::Volumes;
use crate::runtime::{Mount, Propagation};
use crate::sys::root::Root;
use crate::sys::{Context, Error, Result, files};

pub fn of_volumes(container: &Container, volumes: &Volumes, variables: &Variables) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for mount in &container.volume_mounts {
        let (source, read_only) = volumes.source(&mount.name).ok_or_else(|| {
            Error::new(format!("cannot find volume {:?} to mount into container {:?}", mount.name, container.name))
        })?;
        let sub_path = match mount.sub_path_expr.as_str() {
            "" => mount.sub_path.clone(),
            expression => variables.expand_path(expression)?,
        };
        if !security::descends(sub_path.as_ref()) {
            return Err(Error::new(format!("subPath {sub_path:?} must be a relative path and must not contain '..'")));
        }
        mounts.push(Mount {
            source: source.into(),
            sub_path,
            target: absolute(&mount.mount_path),
            read_only: read_only || mount.read_only,
            recursive_read_only: mount.read_only && mount.recursive_read_only != RecursiveReadOnly::Disabled,
            propagation: match mount.mount_propagation {
                MountPropagation::None => Propagation::None,
                MountPropagation::HostToContainer => Propagation::HostToContainer,
                MountPropagation::Bidirectional => Propagation::Bidirectional,
            },
            seed: false,
        });
    }
    Ok(mounts)
}

fn absolute(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

/// Each gives way to a volume at the same place. `dir` is the container's own.
pub fn add_defaults(
    mounts: &mut Vec<Mount>,
    ctx: &PodContext,
    container: &Container,
    image: &Image,
    dir: &Path,
    read_only_root: bool,
) {
    let mut offer = |target: &str, mount: Mount| {
        let target = absolute(target);
        if target != "/" && mounts.iter().all(|taken| Path::new(&taken.target) != Path::new(&target)) {
            mounts.push(Mount { target, ..mount });
        }
    };
    let from = |source| Mount { source, ..Mount::default() };
    for name in hosts::FILES {
        let read_only = read_only_root && name != "hosts";
        offer(&format!("/etc/{name}"), Mount { read_only, ..from(hosts::dir(ctx).join(name)) });
    }
    offer(&container.termination_message_path, from(dir.join(termination::FILE)));
    for (index, target) in image.config.volumes.iter().enumerate() {
        offer(target, Mount { seed: true, ..from(dir.join(format!("volume-{index}"))) });
    }
}

pub fn make_sources(mounts: &[Mount], dir: &Path, on_demand: &[PathBuf]) -> Result<()> {
    files::create_dir(dir)?;
    let seeded = mounts.iter().filter(|mount| mount.seed).map(|mount| &mount.source);
    for path in seeded.chain(on_demand).filter(|path| !path.exists()) {
        DirBuilder::new().recursive(true).mode(0o755).create(path).cannot("create", path)?;
    }
    // The container may run as anyone.
    let open_to_all = |file: File| file.set_permissions(Permissions::from_mode(0o666));
    let message = dir.join(termination::FILE);
    File::create(&message).and_then(open_to_all).cannot("create", &message)
}

/// The launcher cannot make a mount point inside a read-only mount, so it is made here, but only in volumes under
/// the pod's `own` directories: a read-only `hostPath` must stay as it is.
pub fn make_nested_targets(mounts: &[Mount], own: &[PathBuf]) -> Result<()> {
    for inner in mounts {
        let below = |outer: &Mount| Path::new(&inner.target).strip_prefix(&outer.target).ok();
        let around = mounts.iter().filter_map(|outer| Some((outer, below(outer).filter(|rest| *rest != "")?)));
        let Some((outer, rest)) = around.min_by_key(|(_, rest)| rest.as_os_str().len()) else { continue };
        if outer.read_only && own.iter().any(|dir| outer.source.starts_with(dir)) {
            let kind = if is_directory(inner) { FileType::Directory } else { FileType::RegularFile };
            let made =
                Root::open(&outer.source).and_then(|root| root.ensure(&Path::new(&outer.sub_path).join(rest), kind));
            made.context(|| format!("cannot mount {} inside {}", inner.target, outer.target))?;
        }
    }
    Ok(())
}

/// A `subPath` that is missing will be made as a directory.
fn is_directory(mount: &Mount) -> bool {
    let opened = Root::open(&mount.source)
        .and_then(|root| root.open_path(mount.sub_path.as_ref(), OFlags::PATH | OFlags::DIRECTORY));
    !opened.is_err_and(|error| error.errno() == Some(rustix::io::Errno::NOTDIR))
}
