//! Kubernetes on Mesos: a scheduler that turns offers into tasks, and an executor that runs each task as a pod.
//!
//! The registry, the executor and the scheduler are state machines with no I/O and no clock. A `shell` beside each of
//! the last two does the talking.

// First, for its macro.
#[macro_use]
pub mod wire;

mod archive;
pub mod executor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod registry;
mod request;
mod resources;
pub mod scheduler;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod testing;

use crate::sys::clock::Uptime;

/// Of the original framework's annotations and labels, which users' manifests name.
const PREFIX: &str = "k8s.mesosphere.io/";
const BINDING_HOST: &str = "k8s.mesosphere.io/bindingHost";
const TASK_ID: &str = "k8s.mesosphere.io/taskId";
const AGENT_ID: &str = "k8s.mesosphere.io/slaveId";
const OFFER_ID: &str = "k8s.mesosphere.io/offerId";
const EXECUTOR_ID: &str = "k8s.mesosphere.io/executorId";
const EXECUTOR_RESOURCES: &str = "k8s.mesosphere.io/executorResources";

/// What the scheduler says to an executor, and the one status message on which it acts.
const KAMIKAZE: &str = "kamikaze";
const TASK_LOST: &str = "task-lost:";
const EXECUTOR_SHUTDOWN: &str = "executor-shutdown";

/// The time of one poll, and the earliest deadline that the poll has met and that is yet to come.
struct Agenda {
    now: Uptime,
    next: Option<Uptime>,
}

impl Agenda {
    fn new(now: Uptime) -> Self {
        Self { now, next: None }
    }

    fn is_due(&mut self, deadline: Option<Uptime>) -> bool {
        let Some(deadline) = deadline else { return false };
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
        deadline <= self.now
    }

    /// A new deadline, for which the next poll will be in time.
    fn after(&mut self, span: std::time::Duration) -> Uptime {
        self.is_due(Some(self.now + span));
        self.now + span
    }
}
