//! What a standalone node does for its controllers to make an edit safe. In a cluster there is no editor.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use crate::model::Object;
use crate::sys::clock::Uptime;
use crate::sys::task::{Boxed, Task};

pub trait Editor {
    /// Ends once the node would admit `pod` in place of the owner's others, and has its images. Calls `failed` after
    /// each attempt that did not get there.
    fn prepare(&self, owner: &Object, pod: Value, failed: Box<dyn Fn()>) -> Boxed<'static, ()>;

    /// Judges a Deployment's version, and has stored the ruling when it answers. `None` is for one that has not
    /// opted in.
    fn review<'a>(&'a self, owner: &'a Object, sight: Option<Sight<'a>>) -> Boxed<'a, Ruling>;
}

/// A version as it is seen at one moment.
#[derive(Clone, Copy)]
pub struct Sight<'a> {
    /// The same for the same pods.
    pub version: &'a str,
    /// Changes with the manifest. A version that has failed is tried again in another edition.
    pub edition: &'a str,
    /// `NAMESPACE/NAME` of the ReplicaSet that has the version, or empty for a static pod.
    pub set: &'a str,
    /// The pod or the template.
    pub spec: &'a dyn Fn() -> String,
    /// An earlier version that is Ready now, and its spec.
    pub incumbent: &'a dyn Fn() -> Option<(String, String)>,
    pub limit: Duration,
    pub stage: Stage,
    /// If it is Ready, how often its containers have restarted.
    pub ready: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// A trial that has begun goes on, and none begins.
    Preparing,
    Running,
    /// Paused, or scaled to nothing. The trial is called off.
    Suspended,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    /// The spec of the last version that was Ready, if that is another.
    pub fallback: Option<String>,
    /// Why the fallback is in force, or empty.
    pub failure: String,
    /// The trial has yet to begin.
    pub is_untried: bool,
    /// When to ask again, even if nothing changes.
    pub again: Option<Uptime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preparation {
    Underway,
    Failing,
    Done,
}

/// The preparation of one template. Dropping it ends the work.
pub(super) struct Staging {
    pub hash: String,
    pub state: Rc<Cell<Preparation>>,
    pub _task: Task,
}

impl Ruling {
    /// For a rollback that is in force.
    pub fn explain(&self) -> String {
        format!("The last version that was Ready runs until the manifest changes, since the edit {}", self.failure)
    }
}
