//! Everything that preparing a pod's volumes and containers may consult.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::Facts;
use super::objects::Objects;
use super::prepare::LastFetched;
use crate::api::events::Recorder;
use crate::model::Pod;
use crate::sys::dirs::Dirs;

#[derive(Clone)]
pub struct PodContext {
    pub pod: Arc<Pod>,
    pub facts: Rc<Facts>,
    pub objects: Objects,
    pub last_fetched: LastFetched,
    pub events: Recorder,
    pub dirs: Rc<Dirs>,
    /// The pod's own directory on disk.
    pub state_dir: PathBuf,
    /// The pod's own directory on the node's tmpfs.
    pub run_dir: PathBuf,
    /// Known once the sandbox is up: at most one of each family. For a `hostNetwork` pod, the node's address.
    pub pod_ips: Vec<IpAddr>,
    /// The ids of the pod's running containers, by name.
    pub running: BTreeMap<String, String>,
}

impl PodContext {
    /// For one run of a container, and removed with it. It is on disk, unless the disk had no room.
    pub fn container_dir(&self, id: &str) -> PathBuf {
        Some(self.spare_dir(id))
            .filter(|dir| dir.exists())
            .unwrap_or_else(|| self.state_dir.join("containers").join(id))
    }

    /// In RAM.
    pub fn spare_dir(&self, id: &str) -> PathBuf {
        self.run_dir.join("containers").join(id)
    }
}
