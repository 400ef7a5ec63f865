//! Stopping containers and ending the pod: hooks, signals, grace periods and the sidecars' order.

use std::time::Duration;

use super::state::{Ending, Role, Stop, StopStage, members};
use super::{Action, Cause, Lifecycle, Now, SetUp, seconds};
use crate::model::{Container, Pod};
use crate::sys::clock::Uptime;

/// Between the stop signal and SIGKILL, however much of the grace period a hook has used.
const MIN_WINDOW: Duration = Duration::from_secs(2);
/// A SIGKILL is lost if the keeper is out of reach just then.
const KILL_AGAIN: Duration = Duration::from_secs(10);
const MIN_GRACE: Duration = Duration::from_secs(1);
const DEFAULT_GRACE_SECONDS: i64 = 30;

impl Lifecycle {
    pub(super) fn grace(&self) -> Duration {
        let asked = self.pod.metadata.deletion_grace_period_seconds.or(self.pod.spec.termination_grace_period_seconds);
        seconds(asked.unwrap_or(DEFAULT_GRACE_SECONDS)).max(MIN_GRACE)
    }

    pub(super) fn follow_deletion(&mut self, now: Now) {
        if self.pod.metadata.deletion_timestamp.is_some() {
            self.end(Cause::Deleted, now);
        }
    }

    /// Asking again can shorten the grace period, and never lengthens it.
    pub(super) fn end(&mut self, cause: Cause, now: Now) {
        let deadline = now.uptime + self.grace();
        if cause == Cause::Halted && self.state.ending.is_none() && self.pod.spec.active_deadline_seconds.is_some() {
            let accepted = std::mem::replace(&mut self.state.accepted, now.uptime);
            self.state.spent = self.state.spent.saturating_add(now.uptime.seconds() - accepted.seconds());
            self.parting = Some(Box::new(self.state.lasting(&self.pod)));
        }
        let ending = self.state.ending.get_or_insert(Ending { cause, deadline, ..Ending::default() });
        ending.deadline = ending.deadline.min(deadline);
        // A halt leaves a pod that was ending anyway to end as it would have.
        if cause == Cause::Removed || (cause == Cause::Deleted && ending.cause != Cause::Removed) {
            ending.cause = cause;
        }
        for (index, activity) in self.activities.iter_mut().enumerate() {
            if std::mem::take(&mut activity.preparing) {
                self.actions.push(Action::Cancel(index));
            }
            activity.waiting = None;
        }
        self.changed = true;
    }

    pub(super) fn fail(&mut self, reason: &'static str, message: String, now: Now) {
        if self.state.ending.is_some() {
            return;
        }
        let warning = reason != "DeadlineExceeded";
        self.actions.push(Action::Event { index: None, warning, reason, message: message.clone() });
        let deadline = now.uptime + self.grace();
        self.state.ending = Some(Ending { cause: Cause::Finished, reason: reason.into(), message, deadline });
        self.end(Cause::Finished, now);
    }

    /// A pod that is ending already keeps its reason, and is only hurried.
    pub(super) fn evict(&mut self, message: String, max_grace_seconds: Option<u64>, now: Now) {
        let grace = Duration::from_secs(max_grace_seconds.unwrap_or(u64::MAX)).min(self.grace()).max(MIN_GRACE);
        self.fail("Evicted", message, now);
        if let Some(ending) = &mut self.state.ending {
            ending.deadline = ending.deadline.min(now.uptime + grace);
        }
    }

    pub(super) fn end_if_over(&mut self, pod: &Pod, now: Now) {
        if self.state.ending.is_some() {
            return;
        }
        let (mut mains_done, mut init_failed) = (true, false);
        for ((_, role, _), slot) in members(pod).zip(&self.state.slots) {
            let done = slot.is_done(role.policy(pod));
            mains_done &= role != Role::Main || done;
            init_failed |= role == Role::Init && done && slot.exit_code() != Some(0);
        }
        let left = pod.spec.active_deadline_seconds.map(|limit| seconds(limit.saturating_sub(self.state.spent)));
        let limit = left.map(|left| self.state.accepted + left);
        if mains_done || init_failed {
            self.end(Cause::Finished, now);
        } else if limit.is_some_and(|limit| self.due(limit, now)) {
            self.fail("DeadlineExceeded", "Pod was active on the node longer than the specified deadline".into(), now);
        }
    }

    pub(super) fn begin_stop(&mut self, index: usize, why: String, deadline: Uptime) {
        let hooks = self.pod.all_containers().nth(index).and_then(|container| container.lifecycle.as_ref());
        let has_hook = hooks.is_some_and(|hooks| hooks.pre_stop.is_some());
        let Some(run) = self.running_mut(index).filter(|run| run.stop.is_none()) else { return };
        let stage = if has_hook { StopStage::Hook } else { StopStage::AwaitingTurn };
        run.stop = Some(Stop { stage, deadline, signalled: Uptime::default() });
        self.cancel(index);
        self.note(Some(index), "Killing", why);
        self.actions.extend(has_hook.then_some(Action::PreStop(index)));
        self.changed = true;
    }

    fn cancel(&mut self, index: usize) {
        self.actions.push(Action::Cancel(index));
        self.activities[index].probes.iter_mut().for_each(|schedule| schedule.in_flight = false);
    }

    pub(super) fn pre_stop_done(&mut self, index: usize, result: Result<(), String>) {
        if let Err(cause) = result {
            self.warn(Some(index), "FailedPreStopHook", format!("PreStopHook failed: {cause}"));
        }
        if let Some(stop) = self.running_mut(index).and_then(|run| run.stop.as_mut()) {
            stop.stage = stop.stage.max(StopStage::AwaitingTurn);
        }
    }

    pub(super) fn advance_stop(&mut self, index: usize, role: Role, container: &Container, now: Now) {
        let pod_deadline = self.state.ending.as_ref().map(|ending| ending.deadline);
        let halted = self.cause() == Some(Cause::Halted);
        let Some(run) = self.running_mut(index) else { return };
        if run.stop.is_none() {
            let name = &container.name;
            if let Some(deadline) = pod_deadline {
                // A clean exit on the stop signal is not finished work.
                run.again |= halted;
                self.begin_stop(index, format!("Stopping container {name}"), deadline);
            } else if run.asked_image != container.image && matches!(role, Role::Main | Role::Sidecar) {
                run.again = true;
                let why = format!("Container {name} definition changed, will be restarted");
                self.begin_stop(index, why, now.uptime + self.grace());
            }
        }
        let Some((mut stop, signal)) =
            self.running_mut(index).and_then(|run| Some((run.stop.clone()?, run.stop_signal)))
        else {
            return;
        };
        let (before, deadline) = (stop.stage, pod_deadline.map_or(stop.deadline, |pod| pod.min(stop.deadline)));
        if stop.stage == StopStage::Hook && self.due(deadline, now) {
            self.cancel(index);
            stop.stage = StopStage::AwaitingTurn;
        }
        let has_turn = role != Role::Sidecar || pod_deadline.is_none() || !self.is_needed_by_later(index);
        if stop.stage == StopStage::AwaitingTurn && (has_turn || self.due(deadline, now)) {
            self.actions.push(Action::Signal(index, signal));
            (stop.stage, stop.signalled) = (StopStage::Signalled, now.uptime);
        }
        if stop.stage == StopStage::Signalled && self.due(deadline.max(stop.signalled + MIN_WINDOW), now) {
            self.actions.push(Action::Signal(index, libc::SIGKILL));
            (stop.stage, stop.signalled) = (StopStage::Killed, now.uptime);
        }
        while stop.stage == StopStage::Killed && self.due(stop.signalled + KILL_AGAIN, now) {
            self.actions.push(Action::Signal(index, libc::SIGKILL));
            stop.signalled = now.uptime;
        }
        self.changed |= stop.stage != before;
        if let Some(run) = self.running_mut(index) {
            run.stop = Some(stop);
        }
    }

    /// A sidecar outlives the containers that started after it.
    fn is_needed_by_later(&self, index: usize) -> bool {
        let mut later = members(&self.pod).zip(&self.state.slots).skip(index + 1);
        later.any(|((_, role, _), slot)| {
            role != Role::Ephemeral && (slot.running().is_some() || slot.launching.is_some())
        })
    }

    pub(super) fn finish_if_quiet(&mut self, pod: &Pod) {
        let Some(ending) = &self.state.ending else { return };
        if self.state.slots.iter().any(|slot| slot.running().is_some() || slot.launching.is_some()) {
            return;
        }
        if self.state.outcome.is_none() && ending.cause != Cause::Halted {
            self.state.outcome = Some(self.final_phase(pod));
            self.changed = true;
        }
        if !matches!(self.set_up, SetUp::Working | SetUp::TearingDown | SetUp::Released) {
            self.set_up = SetUp::TearingDown;
            self.actions.push(Action::TearDown);
        }
    }
}
