//! The conditions in a workload's status.

use crate::sys::clock::Timestamp;

views! {
    pub struct Condition {
        kind as "type": String,
        status: String,
        /// A Job's.
        last_probe_time: Option<Timestamp>,
        /// A Deployment's.
        last_update_time: Option<Timestamp>,
        last_transition_time: Option<Timestamp>,
        reason: String,
        message: String,
    }
}

impl Condition {
    pub fn new(kind: &str, status: &str, reason: &str, message: String, now: Timestamp) -> Self {
        let last_transition_time = Some(Timestamp::from_seconds(now.seconds));
        let (kind, status, reason) = (kind.into(), status.into(), reason.into());
        Self { kind, status, reason, message, last_transition_time, ..Self::default() }
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

pub trait Conditions {
    fn find(&self, kind: &str) -> Option<&Condition>;

    fn holds(&self, kind: &str) -> bool {
        self.find(kind).is_some_and(Condition::is_true)
    }

    /// Replaces the one of its type, whose time of transition it keeps if the status is the same.
    fn renew(&mut self, condition: Condition);

    /// Like `renew`, but only if the status or the reason differs. Tells whether it did.
    fn set(&mut self, condition: Condition) -> bool {
        let same = |old: &Condition| old.status == condition.status && old.reason == condition.reason;
        let differs = !self.find(&condition.kind).is_some_and(same);
        if differs {
            self.renew(condition);
        }
        differs
    }

    fn unset(&mut self, kind: &str);
}

impl Conditions for Vec<Condition> {
    fn find(&self, kind: &str) -> Option<&Condition> {
        self.iter().find(|condition| condition.kind == kind)
    }

    fn renew(&mut self, mut condition: Condition) {
        let Some(old) = self.iter_mut().find(|old| old.kind == condition.kind) else { return self.push(condition) };
        if old.status == condition.status {
            condition.last_transition_time = old.last_transition_time;
        }
        *old = condition;
    }

    fn unset(&mut self, kind: &str) {
        self.retain(|condition| condition.kind != kind);
    }
}
