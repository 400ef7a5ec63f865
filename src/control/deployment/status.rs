//! Works out a Deployment's status from its ReplicaSets'. No I/O and no clock.

use super::Revision;
use super::plan::Spec;
use crate::control::replicaset::REPLICA_FAILURE;
use crate::control::workload::{Condition, Conditions, Timers};

const PROGRESSING: &str = "Progressing";
const ROLLED_BACK: &str = "RolledBack";
const COMPLETE: &str = "NewReplicaSetAvailable";
const PAUSED: &str = "DeploymentPaused";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";

views! {
    pub struct Status {
        observed_generation: i64,
        replicas: i64,
        updated_replicas: i64,
        ready_replicas: i64,
        available_replicas: i64,
        unavailable_replicas: i64,
        conditions: Vec<Condition>,
        collision_count: Option<i64>,
    }
}

impl Status {
    pub fn is_complete(&self, spec: &Spec) -> bool {
        [self.replicas, self.updated_replicas, self.available_replicas] == [spec.replicas; 3]
    }

    /// `new` is among `sets`. `rollout` names the set that the Deployment is to end up with, which may not exist yet.
    pub fn next(
        &self,
        spec: &Spec,
        sets: &[Revision],
        new: Option<&Revision>,
        (rollout, rollback): (&str, &Option<String>),
        timers: &Timers,
    ) -> Self {
        let sum = |part: fn(&Revision) -> i64| sets.iter().map(part).sum::<i64>();
        let mut next = Self {
            replicas: sum(|set| set.status.replicas),
            updated_replicas: new.map_or(0, |set| set.status.replicas),
            ready_replicas: sum(|set| set.status.ready_replicas),
            available_replicas: sum(|set| set.status.available_replicas),
            unavailable_replicas: sum(|set| set.spec.replicas - set.status.available_replicas).max(0),
            ..self.clone()
        };
        let (status, reason, verb) = match next.available_replicas >= spec.min_available() {
            true => ("True", "MinimumReplicasAvailable", "has"),
            false => ("False", "MinimumReplicasUnavailable", "does not have"),
        };
        let message = format!("Deployment {verb} minimum availability.");
        next.conditions.set(stamped(Condition::new("Available", status, reason, message, timers.now)));
        match spec.progress_deadline_seconds.filter(|seconds| *seconds != i64::from(i32::MAX)) {
            // `kubectl rollout status` fails on this reason alone.
            _ if rollback.is_some() => {
                let message = "The edit was rolled back.".into();
                next.conditions.set(stamped(Condition::new(PROGRESSING, "False", TIMED_OUT, message, timers.now)));
            }
            None => next.conditions.unset(PROGRESSING),
            Some(deadline) => {
                if let Some(condition) = self.progress(&next, spec, (rollout, new.is_some()), timers, deadline) {
                    next.conditions.renew(condition);
                }
            }
        }
        if let Some(why) = rollback {
            next.conditions.set(stamped(Condition::new(ROLLED_BACK, "True", "EditNotReady", why.clone(), timers.now)));
        } else {
            next.conditions.unset(ROLLED_BACK);
        }
        if let Some(failure) = sets.iter().rev().find_map(|set| set.status.conditions.find(REPLICA_FAILURE)) {
            next.conditions.set(stamped(failure.clone()));
        } else {
            next.conditions.unset(REPLICA_FAILURE);
        }
        next
    }

    /// The condition that replaces the present one, if any does.
    fn progress(
        &self,
        next: &Self,
        spec: &Spec,
        (rollout, exists): (&str, bool),
        timers: &Timers,
        deadline: i64,
    ) -> Option<Condition> {
        let (known, subject) = (self.conditions.find(PROGRESSING), format!("ReplicaSet {rollout:?}"));
        let was = known.map_or("", |known| known.reason.as_str());
        let is_same_rollout =
            !self.conditions.holds(ROLLED_BACK) && known.is_some_and(|known| known.message.contains(&subject));
        let has_advanced = next.updated_replicas > self.updated_replicas
            || next.replicas - next.updated_replicas < self.replicas - self.updated_replicas
            || next.ready_replicas > self.ready_replicas
            || next.available_replicas > self.available_replicas;
        let (status, reason, message) = if spec.paused {
            (was != PAUSED && was != TIMED_OUT).then(|| ("Unknown", PAUSED, "Deployment is paused".into()))?
        } else if was == COMPLETE && is_same_rollout && next.replicas == next.updated_replicas {
            // A pod that fails after the rollout is a matter of availability.
            return None;
        } else if exists && next.is_complete(spec) {
            ("True", COMPLETE, format!("{subject} has successfully progressed."))
        } else if has_advanced || !is_same_rollout || was == COMPLETE {
            ("True", "ReplicaSetUpdated", format!("{subject} is progressing."))
        } else if was != TIMED_OUT && timers.has_expired(known?.last_update_time?, deadline) {
            ("False", TIMED_OUT, format!("{subject} has timed out progressing."))
        } else {
            return None;
        };
        let condition = stamped(Condition::new(PROGRESSING, status, reason, message, timers.now));
        if reason == "ReplicaSetUpdated" {
            // Sets the alarm, since an unchanged status would wake nobody.
            timers.has_expired(condition.last_update_time?, deadline);
        }
        Some(condition)
    }
}

fn stamped(condition: Condition) -> Condition {
    Condition { last_update_time: condition.last_transition_time, ..condition }
}
