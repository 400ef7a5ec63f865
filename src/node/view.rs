//! What the rest of the agent may see of a pod on this node.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use crate::model::{Pod, PodStatus};
use crate::sys::clock::Timestamp;

/// A snapshot, cheap to clone.
#[derive(Clone)]
pub struct PodView {
    pub pod: Arc<Pod>,
    /// Holds only the node's own conditions. The `Rc` is replaced only when the status changes.
    pub status: Rc<PodStatus>,
    pub runtime: Rc<PodRuntime>,
}

impl PodView {
    /// Whether both are clones of one snapshot.
    pub fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.runtime, &other.runtime)
            && Rc::ptr_eq(&self.status, &other.status)
            && Arc::ptr_eq(&self.pod, &other.pod)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodRuntime {
    /// The pinned network namespace; `None` for `hostNetwork` and while there is no sandbox.
    pub netns: Option<PathBuf>,
    pub cgroup: String,
    /// Containers that have been started at least once.
    pub containers: Vec<ContainerView>,
    /// Set once its source has dropped the pod: when its grace period ends.
    pub removed_by: Option<Timestamp>,
    /// The phase is final and no process or address is left, so the API object may go.
    pub released: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerView {
    pub name: String,
    /// The keeper's id for the latest run.
    pub id: String,
    pub running: bool,
    pub cgroup: String,
    pub log: PathBuf,
    /// The log of the run that the status gives as `lastState`.
    pub previous_log: Option<PathBuf>,
}
