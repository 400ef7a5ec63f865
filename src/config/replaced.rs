//! Keeps the spec of a static pod that an edit is to replace, so that it can run again after a reboot.
//!
//! The file is in the pod's own folder, and goes with it. Everything here blocks.

use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::model::{CONFIG_HASH, CONFIG_SOURCE, Pod};
use crate::sys::{Result, damage, files, lock};

const FILE: &str = "replaced.json";
/// Twice the largest manifest.
const MAX_BYTES: u64 = 20 << 20;

/// A source and a pod's task may both come to write one file.
static WRITER: Mutex<()> = Mutex::new(());

/// Writes nothing for a pod that has no folder, since it has not started or has finished.
pub fn keep(state: &Path, source: &str, pod: &Pod) -> Result<()> {
    let (_turn, folder) = (lock(&WRITER), state.join("pods").join(pod.metadata.annotation(CONFIG_HASH)));
    if !folder.is_dir() || folder.join(FILE).exists() {
        return Ok(());
    }
    let mut value = pod.to_value();
    value["metadata"]["annotations"][CONFIG_SOURCE] = source.into();
    match files::write_durable(&folder.join(FILE), value.to_string().as_bytes()) {
        Err(_) if !folder.is_dir() => Ok(()),
        written => written.and_then(|()| files::sync_parent(&folder)),
    }
}

/// Keeps each pod of `old` that has another version in `new`.
pub(super) fn keep_edited(state: &Path, source: &str, old: &[Arc<Pod>], new: &[Arc<Pod>]) -> Result<()> {
    let is_edit = |old: &Pod, new: &Pod| {
        let (old, new) = (&old.metadata, &new.metadata);
        (&old.name, &old.namespace) == (&new.name, &new.namespace)
            && old.annotation(CONFIG_HASH) != new.annotation(CONFIG_HASH)
    };
    old.iter().filter(|old| new.iter().any(|new| is_edit(old, new))).try_for_each(|old| keep(state, source, old))
}

pub fn all(state: &Path) -> Vec<Arc<Pod>> {
    const SEQUEL: &str = "The pod's edit starts without waiting for its images.";
    let (folder, parse) = (state.join("pods"), |bytes: &[u8]| Pod::from_value(&serde_json::from_slice(bytes)?));
    let load = |key| damage::load(state, &folder.join(key).join(FILE), MAX_BYTES, SEQUEL, &parse).ok()?;
    files::list(&folder).unwrap_or_default().into_iter().filter_map(load).map(Arc::new).collect()
}
