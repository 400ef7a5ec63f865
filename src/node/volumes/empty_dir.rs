//! `emptyDir` volumes and their size limits.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount_remount};

use super::{Ready, ownership};
use crate::control::placement::MEMORY;
use crate::model::{EmptyDirVolume, Pod, Quantity, VolumeSource};
use crate::node::{PodContext, prepare};
use crate::sys::pool::DISK;
use crate::sys::root::Root;
use crate::sys::{Context, Error, Result, files, mount, tree};

fn disk_path(ctx: &PodContext, name: &str) -> PathBuf {
    ctx.state_dir.join("volumes").join(name)
}

pub async fn make(ctx: &PodContext, name: &str, source: &EmptyDirVolume) -> Result<Ready> {
    let group = ctx.pod.spec.security_context.fs_group;
    let (path, tmpfs_bytes) = match source.medium.as_str() {
        "" => (disk_path(ctx, name), None),
        "Memory" => {
            let own = source.size_limit.map(Quantity::value);
            let limits = [own, prepare::pod_limit(&ctx.pod, MEMORY), Some(ctx.facts.allocatable.memory_bytes)];
            let least = limits.into_iter().flatten().filter(|bytes| *bytes > 0).min();
            (ctx.run_dir.join("volumes").join(name), Some(least.map(i64::unsigned_abs)))
        }
        other => return Err(Error::new(format!("unknown storage medium {other:?}"))),
    };
    let made = DISK.run(move || {
        match tmpfs_bytes {
            Some(bytes) => {
                mount::tmpfs(&path, 0o1777, bytes)?;
                // Without `nosuid` and `nodev`, as on the kubelet: image builders keep root file systems here.
                mount_remount(&path, MountFlags::empty(), "").cannot("remount", &path)?;
                if let Some(group) = group.filter(|group| !ownership::top_matches(&path, *group)) {
                    ownership::give(&path, group, ownership::READ_WRITE)?;
                }
            }
            None => make_open_dir(&path, 0o777, group)?,
        }
        Ok(path)
    });
    Ok(Ready { path: made.await?, ..Ready::default() })
}

/// The directory appears with its mode and group, or not at all. One that exists is the pod's to change.
pub fn make_open_dir(path: &Path, mode: u32, group: Option<u32>) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_extension("new");
    files::create_dir(&draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(mode)).cannot("create", path)?;
    group.map_or(Ok(()), |group| ownership::give(&draft, group, ownership::READ_WRITE))?;
    fs::rename(&draft, path).cannot("create", path)
}

/// The kernel itself holds a `Memory` volume to its size.
pub fn size_limits(pod: &Pod) -> impl Iterator<Item = (&str, Quantity)> {
    pod.spec.volumes.iter().filter_map(|volume| match &volume.source {
        VolumeSource::EmptyDir(EmptyDirVolume { medium, size_limit: Some(limit) }) if medium.is_empty() => {
            (limit.value() > 0).then_some((volume.name.as_str(), *limit))
        }
        _ => None,
    })
}

/// Bytes of disk, as `du` counts them, and inodes. If the walk fails, those counted until then.
pub fn usage(path: &Path) -> (u64, u64) {
    let (mut bytes, mut inodes, mut linked) = (0u64, 0, BTreeSet::new());
    let mut count = |entry: &tree::Entry| {
        let file = &entry.metadata;
        if file.is_dir() || file.nlink() < 2 || linked.insert(file.ino()) {
            bytes = bytes.saturating_add(file.blocks().saturating_mul(512));
            inodes += 1;
        }
        Ok(())
    };
    if let Err(error) = Root::open(path).and_then(|root| tree::walk(&root, &mut count)) {
        log::debug!("cannot measure {}: {}", path.display(), crate::sys::printable(&error.to_string()));
    }
    (bytes, inodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_counts_blocks_once_and_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let (volume, noise) = (dir.path().join("v"), std::iter::repeat_with(|| fastrand::u8(..)));
        make_open_dir(&volume, 0o777, None).unwrap();
        fs::write(volume.join("a"), noise.take(1 << 20).collect::<Vec<_>>()).unwrap();
        fs::copy(volume.join("a"), dir.path().join("outside")).unwrap();
        fs::hard_link(volume.join("a"), volume.join("b")).unwrap();
        std::os::unix::fs::symlink("..", volume.join("link")).unwrap();
        fs::File::create(volume.join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let (bytes, inodes) = usage(&volume);
        assert_eq!((bytes >> 20, inodes), (1, 4));
    }
}
