//! One task's way from its launch to its one terminal update.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::Local;
use crate::api::{Failure, Reply};
use crate::mesos::Agenda;
use crate::mesos::request::{Request, address_of};
use crate::model::{Object, Phase, Pod, PodStatus, ToJson};
use crate::sys::clock::Uptime;

const DELETE_AGAIN: Duration = Duration::from_secs(2);

/// A state and its message.
pub type Verdict = (&'static str, &'static str);

pub const POD_DELETED: Verdict = ("TASK_KILLED", "pod-deleted");
pub const NOTHING_TO_KILL: Verdict = ("TASK_LOST", "kill-pod-task");
pub const LOSS_ACCEPTED: Verdict = ("TASK_LOST", "task-lost-ack");

pub struct Task {
    pub id: String,
    /// As the registry last had it.
    pub pod: Arc<Pod>,
    pub stage: Stage,
    /// When it is given up on, unless its pod has left `Pending`.
    pub launch_by: Option<Uptime>,
    kill: Option<Kill>,
    /// The pod has left the server.
    pub gone: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Binding,
    Starting,
    Running,
}

struct Kill {
    verdict: Verdict,
    grace_seconds: Option<i64>,
    /// `None` while a deletion is under way, and once one has been answered.
    delete_at: Option<Uptime>,
    deleted: bool,
}

impl Task {
    pub fn new(id: &str, pod: Arc<Pod>, launch_by: Option<Uptime>) -> Self {
        Self { id: id.into(), pod, stage: Stage::Binding, launch_by, kill: None, gone: false }
    }

    /// Asking again can shorten the grace period. Gives the one that holds.
    pub fn kill(&mut self, verdict: Verdict, grace_seconds: Option<i64>) -> Option<i64> {
        self.launch_by = None;
        let new = Kill { verdict, grace_seconds, delete_at: Some(Uptime::default()), deleted: false };
        let kill = self.kill.get_or_insert(new);
        kill.grace_seconds = kill.grace_seconds.into_iter().chain(grace_seconds).min();
        kill.grace_seconds
    }

    pub fn deletion_due(&mut self, agenda: &mut Agenda) -> Option<Request> {
        let kill = self.kill.as_mut().filter(|kill| !self.gone && agenda.is_due(kill.delete_at))?;
        kill.delete_at = None;
        Some(Request::delete(address_of(&self.pod), &self.pod.metadata.uid, kill.grace_seconds))
    }

    pub fn deletion_answered(&mut self, reply: &Reply<Option<Object>>, now: Uptime) {
        let Some(kill) = &mut self.kill else { return };
        match reply.as_ref().map_err(|failure| failure.code) {
            Ok(_) => kill.deleted = true,
            // A conflict means that another pod has the name.
            Err(Failure::NOT_FOUND | Failure::CONFLICT) => {
                kill.deleted = true;
                if kill.verdict == POD_DELETED {
                    kill.verdict = NOTHING_TO_KILL;
                }
            }
            Err(_) => kill.delete_at = Some(now + DELETE_AGAIN),
        }
    }

    /// How the task ended, once nothing of it runs and the server knows. Only then may Mesos hand its resources on,
    /// and the scheduler take a pod that still looks alive for one that was lost.
    pub fn verdict(&self, local: Option<&Local>) -> Option<Verdict> {
        let is_leaving = self.gone || self.pod.metadata.deletion_timestamp.is_some();
        match (&self.kill, self.pod.status.phase) {
            _ if local.is_some_and(|local| !local.released) => None,
            (Some(Kill { verdict: LOSS_ACCEPTED, .. }), _) if is_leaving => Some(LOSS_ACCEPTED),
            _ if is_leaving => Some(POD_DELETED),
            (Some(kill), _) => kill.deleted.then_some(kill.verdict),
            (None, Phase::Succeeded) => Some(("TASK_FINISHED", "pod-succeeded")),
            (None, Phase::Failed) => Some(("TASK_FAILED", "pod-failed")),
            (None, _) => None,
        }
    }

    /// From this, a scheduler that does not know the task finds its pod.
    pub fn data(&self, status: &PodStatus) -> Value {
        object! {"metadata": object! {"name": self.pod.full_name()}, "status": status.to_value()}
    }
}
