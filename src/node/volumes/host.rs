//! Volumes that are paths on the machine: `hostPath`, and claims bound to a `hostPath` or `local` volume.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use serde_json::Value;

use super::{Ready, WALKS, ownership};
use crate::api::events::Subject;
use crate::model::{ClaimVolume, FromJson, FsGroupChangePolicy, HostPathType, HostPathVolume, NodeSelector};
use crate::node::PodContext;
use crate::sys::pool::DISK;
use crate::sys::{Context, Error, Result, files};

pub const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";
const MAX_RECORD_BYTES: u64 = 2 << 20;

pub async fn path(source: &HostPathVolume) -> Result<Ready> {
    let (path, kind) = (Path::new("/").join(&source.path), source.kind);
    if kind == HostPathType::Unchecked {
        return Ok(Ready { path, on_demand: true, ..Ready::default() });
    }
    Ok(Ready { path: DISK.run(move || check(&path, kind).map(|()| path)).await?, ..Ready::default() })
}

/// Links are followed: whoever may name a path on the machine may name any.
fn check(path: &Path, kind: HostPathType) -> Result<()> {
    match kind {
        _ if path.exists() => Ok(()),
        HostPathType::DirectoryOrCreate => DirBuilder::new().recursive(true).mode(0o755).create(path),
        HostPathType::FileOrCreate => OpenOptions::new().append(true).create(true).mode(0o644).open(path).map(drop),
        _ => Ok(()),
    }
    .cannot("create", path)?;
    let (what, is): (_, fn(&FileType) -> bool) = match kind {
        HostPathType::Unchecked => return Ok(()),
        HostPathType::Directory | HostPathType::DirectoryOrCreate => ("directory", FileType::is_dir),
        HostPathType::File | HostPathType::FileOrCreate => ("file", FileType::is_file),
        HostPathType::Socket => ("socket file", FileType::is_socket),
        HostPathType::CharDevice => ("character device", FileType::is_char_device),
        HostPathType::BlockDevice => ("block device", FileType::is_block_device),
    };
    if fs::metadata(path).is_ok_and(|found| is(&found.file_type())) {
        return Ok(());
    }
    Err(Error::new(format!("hostPath type check failed: {} is not a {what}", path.display())))
}

/// The bound volume is recorded once it is ready, so a new agent neither asks for it nor changes its owner again.
pub async fn claim(ctx: &PodContext, name: &str, source: &ClaimVolume) -> Result<Ready> {
    let record = ctx.run_dir.join("claims").join(name);
    if let Some(bytes) = files::read(&record, MAX_RECORD_BYTES)? {
        return bound_path(&serde_json::from_slice(&bytes)?, source.read_only).await;
    }
    let object = ctx.objects.claim(&ctx.pod, &source.claim_name).await?;
    let (volume, step) = (object.to_value(), || format!("persistentvolume {}", object.metadata.name));
    let nodes = Option::<NodeSelector>::read(&volume["spec"]["nodeAffinity"]["required"])?;
    if nodes.is_some_and(|nodes| !nodes.matches(&ctx.facts.name, &ctx.facts.labels)) {
        return Err(Error::new("NodeAffinity check failed: no matching NodeSelectorTerms").during(step()));
    }
    let ready = bound_path(&volume, source.read_only).await.context(step)?;
    // As on the kubelet, `fsGroup` leaves a `hostPath` alone.
    let security = &ctx.pod.spec.security_context;
    if let Some(group) = security.fs_group.filter(|_| volume["spec"]["local"].is_object() && !source.read_only) {
        let (path, always) = (ready.path.clone(), security.fs_group_change_policy == FsGroupChangePolicy::Always);
        let glance = path.clone();
        let due = always || !DISK.run(move || Ok(ownership::top_matches(&glance, group))).await?;
        // FAT and most network shares have no owners to change, and the pod can often use them as they are.
        if due && let Err(error) = WALKS.run(move || ownership::give(&path, group, ownership::READ_WRITE)).await {
            ctx.events.warning(&Subject::pod(&ctx.pod), "FSGroupNotApplied", format!("volume {name:?}: {error}"));
        }
    }
    files::create_dir(&ctx.run_dir.join("claims"))?;
    files::write_atomic(&record, object.json().as_bytes())?;
    Ok(ready)
}

async fn bound_path(volume: &Value, read_only: bool) -> Result<Ready> {
    let spec = &volume["spec"];
    let source = match spec["local"]["path"].as_str() {
        _ if spec["volumeMode"] == "Block" => return Err(Error::new("coracle does not implement block volumes")),
        _ if spec["mountOptions"].is_array() => return Err(Error::new("coracle does not implement mountOptions")),
        Some(path) => HostPathVolume { path: path.into(), kind: HostPathType::Directory },
        None if spec["hostPath"].is_object() => FromJson::read(&spec["hostPath"])?,
        None => return Err(Error::new("coracle mounts only hostPath and local volumes")),
    };
    let group = volume["metadata"]["annotations"][GROUP_ANNOTATION].as_str().and_then(|id| id.parse().ok());
    Ok(Ready { read_only, group, ..path(&source).await? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use HostPathType::*;

    #[test]
    fn each_type_accepts_only_its_own_kind() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        let _socket = std::os::unix::net::UnixListener::bind(at("socket")).unwrap();
        check(&at("a/dir"), DirectoryOrCreate).unwrap();
        check(&at("file"), FileOrCreate).unwrap();
        std::os::unix::fs::symlink("file", at("link")).unwrap();
        assert!(check(&at("no/parent"), FileOrCreate).is_err());
        for (name, accepted) in [
            ("a/dir", &[Directory, DirectoryOrCreate][..]),
            ("file", &[File, FileOrCreate]),
            ("link", &[File, FileOrCreate]),
            ("socket", &[Socket]),
            ("/dev/null", &[CharDevice]),
        ] {
            for kind in [Directory, DirectoryOrCreate, File, FileOrCreate, Socket, CharDevice, BlockDevice] {
                assert_eq!(check(&at(name), kind).is_ok(), accepted.contains(&kind), "{name} as {kind}");
            }
        }
    }
}
