//! Getting containers to run: set-up, init order, restarts and back-off.

use std::time::Duration;

use super::state::{Role, members};
use super::{Action, Activity, Exit, Launch, Lifecycle, Now, Obstacle, Run, SetUp};
use crate::model::{Container, Pod, Waiting};
use crate::node::devices;
use crate::sys::clock::{Timestamp, Uptime, doubled};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const MAX_DELAY: Duration = Duration::from_secs(300);
/// A run this long forgives the crashes before it.
const STABLE_RUN: Duration = Duration::from_secs(600);
const NO_RETRY: Duration = Duration::from_secs(365 * 24 * 3600);
const FIRST_SET_UP_DELAY: Duration = Duration::from_millis(500);
const MAX_SET_UP_DELAY: Duration = Duration::from_secs(60);

/// The wait after `failures` failures in a row.
fn back_off(first: Duration, max: Duration, failures: u32) -> Duration {
    failures.checked_sub(1).map_or(Duration::ZERO, |n| doubled(first, n, max))
}

pub fn pull_back_off(failures: u32) -> Duration {
    back_off(FIRST_DELAY, MAX_DELAY, failures)
}

/// As Go prints a duration: `10s`, `1m20s`, `5m0s`.
fn go_duration(span: Duration) -> String {
    match (span.as_secs() / 60, span.as_secs() % 60) {
        (0, seconds) => format!("{seconds}s"),
        (minutes, seconds) => format!("{minutes}m{seconds}s"),
    }
}

impl Lifecycle {
    pub(super) fn advance_set_up(&mut self, now: Now) {
        let (at, action) = match self.set_up {
            SetUp::VolumesDue(at) => (at, Action::SetUpVolumes),
            SetUp::SandboxDue(at) => (at, Action::CreateSandbox),
            _ => return,
        };
        if self.due(at, now) {
            self.set_up = SetUp::Working;
            self.actions.push(action);
        }
    }

    pub(super) fn volumes_ready(&mut self, result: Result<(), String>, now: Now) {
        self.set_up = match result {
            Ok(()) => SetUp::SandboxDue(now.uptime),
            Err(message) => SetUp::VolumesDue(self.set_up_failed("FailedMount", message, now)),
        };
    }

    pub(super) fn sandbox_ready(&mut self, result: Result<String, String>, now: Now) {
        match result {
            Ok(ips) => {
                let (first, second) = ips.split_once(',').unwrap_or((&ips, ""));
                (self.state.pod_ip, self.state.second_ip) = (first.into(), second.into());
                (self.set_up, self.state.has_sandbox) = (SetUp::Ready, true);
            }
            Err(cause) => {
                let message = format!("Failed to create pod sandbox: {cause}");
                self.set_up = SetUp::SandboxDue(self.set_up_failed("FailedCreatePodSandBox", message, now));
            }
        }
    }

    fn set_up_failed(&mut self, reason: &'static str, message: String, now: Now) -> Uptime {
        self.warn(None, reason, message);
        self.set_up_failures = self.set_up_failures.saturating_add(1);
        now.uptime + back_off(FIRST_SET_UP_DELAY, MAX_SET_UP_DELAY, self.set_up_failures)
    }

    /// Pulls keep their back-off: a registry that asked for patience gets it.
    pub(super) fn retry_now(&mut self, now: Now) {
        if let SetUp::VolumesDue(at) | SetUp::SandboxDue(at) = &mut self.set_up {
            *at = now.uptime;
        }
        for activity in self.activities.iter_mut().filter(|activity| activity.pull_failures == 0) {
            activity.retry_at = now.uptime;
        }
    }

    pub(super) fn advance_init(&mut self, pod: &Pod) {
        for (index, role, _) in members(pod).skip(self.state.cleared as usize) {
            let slot = &self.state.slots[index];
            let cleared = match role {
                Role::Init => slot.exit_code() == Some(0) && slot.is_done(role.policy(pod)),
                Role::Sidecar => slot.running().is_some_and(|run| run.hooked && run.up),
                Role::Main | Role::Ephemeral => false,
            };
            if !cleared {
                break;
            }
            self.state.cleared += 1;
            self.changed = true;
        }
    }

    /// Containers start in order: each waits for the pull and the postStart hook of those before it.
    pub(super) fn start_containers(&mut self, pod: &Pod, now: Now) {
        let cleared = self.state.cleared as usize;
        let mut earlier_is_starting = false;
        for (index, role, container) in members(pod) {
            let slot = &self.state.slots[index];
            let starting = self.activities[index].preparing
                || slot.launching.is_some()
                || slot.running().is_some_and(|run| !run.hooked && run.stop.is_none());
            let has_turn = match role {
                Role::Init => index == cleared,
                Role::Sidecar => index <= cleared,
                Role::Main => cleared >= pod.spec.init_containers.len(),
                Role::Ephemeral => true,
            };
            let wanted = has_turn && !starting && slot.running().is_none() && !slot.is_done(role.policy(pod));
            earlier_is_starting |= starting;
            if wanted
                && self.has_waited(index, container, now)
                && self.set_up == SetUp::Ready
                && (!earlier_is_starting || role == Role::Ephemeral)
            {
                let attempt = self.state.slots[index].run.as_ref().map_or(0, |run| run.attempt.saturating_add(1));
                self.activities[index].preparing = true;
                self.actions.push(Action::Prepare { index, attempt });
                earlier_is_starting = true;
            }
        }
    }

    /// Whether every back-off is over. Reports the one that is not.
    fn has_waited(&mut self, index: usize, container: &Container, now: Now) -> bool {
        if self.activities[index].back_off_shown_at.is_some_and(|at| self.due(at, now)) {
            self.show_pull_back_off(index, container);
        }
        let slot = &self.state.slots[index];
        let delay = back_off(FIRST_DELAY, MAX_DELAY, slot.streak);
        let crashed = slot.run.as_ref().filter(|run| run.asked_image == container.image).map(|run| run.finished);
        if crashed.is_none_or(|finished| self.due(finished + delay, now)) {
            return self.due(self.activities[index].retry_at, now);
        }
        if self.activities[index].waiting.is_none() {
            let (name, pod) = (&container.name, format!("{}({})", self.pod.full_name(), self.pod.metadata.uid));
            self.warn(Some(index), "BackOff", format!("Back-off restarting failed container {name} in pod {pod}"));
            let message = format!("back-off {} restarting failed container={name} pod={pod}", go_duration(delay));
            self.activities[index].waiting = Some(Waiting { reason: "CrashLoopBackOff".into(), message });
            self.changed = true;
        }
        false
    }

    fn show_pull_back_off(&mut self, index: usize, container: &Container) {
        let headline = format!("Back-off pulling image {:?}", container.image);
        let activity = &mut self.activities[index];
        let cause = activity.waiting.take().unwrap_or_default();
        let message = format!("{headline}: {}: {}", cause.reason, cause.message);
        activity.waiting = Some(Waiting { reason: "ImagePullBackOff".into(), message });
        activity.back_off_shown_at = None;
        self.note(Some(index), "BackOff", headline);
        self.warn(Some(index), "Failed", "Error: ImagePullBackOff".into());
        self.changed = true;
    }

    pub(super) fn prepared(&mut self, index: usize, result: Result<Box<Run>, Obstacle>, now: Now) {
        self.activities[index].preparing = false;
        match result {
            Ok(run) => {
                self.state.slots[index].launching = Some(run);
                self.actions.push(Action::Launch(index));
            }
            Err(obstacle) => self.obstructed(index, obstacle, now),
        }
    }

    pub(super) fn not_launched(&mut self, index: usize, obstacle: Obstacle, now: Now) {
        if let Some(run) = self.state.slots[index].launching.take() {
            self.actions.push(Action::Discard { id: run.id.clone() });
            self.state.slots[index].withdrawn = Some(run);
            self.obstructed(index, obstacle, now);
        }
    }

    fn obstructed(&mut self, index: usize, Obstacle { reason, message }: Obstacle, now: Now) {
        // For an image, the task has already recorded the details.
        let shown = if reason.contains("Image") { &reason } else { &message };
        self.warn(Some(index), "Failed", format!("Error: {shown}"));
        let activity = &mut self.activities[index];
        if reason == "ErrImagePull" {
            activity.pull_failures = activity.pull_failures.saturating_add(1);
            activity.back_off_shown_at = Some(now.uptime + FIRST_DELAY / 2);
        } else {
            activity.pull_failures = 0;
        }
        // A nudge ends the wait for a device.
        let delay =
            if reason == devices::UNAVAILABLE { NO_RETRY } else { pull_back_off(activity.pull_failures.max(1)) };
        activity.retry_at = now.uptime + delay;
        activity.waiting = self.state.ending.is_none().then_some(Waiting { reason, message });
    }

    pub(super) fn launched(&mut self, index: usize, result: Result<Launch, String>, now: Now) {
        let pod = self.pod.clone();
        let (Some(container), Some(mut run)) =
            (pod.all_containers().nth(index), self.state.slots[index].launching.take())
        else {
            return;
        };
        self.activities[index] = Activity::default();
        self.note(Some(index), "Created", format!("Created container: {}", container.name));
        match result {
            Ok(launch) => {
                (run.started_at, run.started, run.user) = (Some(launch.started_at), launch.started, Some(launch.user));
                run.hooked = container.lifecycle.as_ref().is_none_or(|hooks| hooks.post_start.is_none());
                run.up = container.startup_probe.is_none();
                run.ready = container.readiness_probe.is_none();
                self.note(Some(index), "Started", format!("Started container {}", container.name));
                self.actions.push(Action::Watch(index));
                self.actions.extend((!run.hooked).then_some(Action::PostStart(index)));
            }
            Err(message) => {
                self.warn(Some(index), "Failed", format!("Error: {message}"));
                (run.started_at, run.finished) = (Some(Timestamp::default()), now.uptime);
                run.end = Some(run.ended(128, "StartError", message, now.wall));
                self.actions.push(Action::Discard { id: run.id.clone() });
            }
        }
        if let Some(attempt) = run.attempt.checked_sub(2) {
            self.actions.push(Action::RemoveLog { index, attempt });
        }
        let slot = &mut self.state.slots[index];
        let same_image = slot.run.as_ref().is_some_and(|last| last.asked_image == run.asked_image);
        slot.streak = if same_image { slot.streak.saturating_add(1) } else { 0 };
        (slot.previous, slot.withdrawn) = (slot.run.replace(run), None);
    }

    pub(super) fn post_start_done(&mut self, index: usize, result: Result<(), String>, now: Now) {
        match result {
            Ok(()) => self.running_mut(index).into_iter().for_each(|run| run.hooked = true),
            Err(cause) => {
                self.warn(Some(index), "FailedPostStartHook", format!("PostStartHook failed: {cause}"));
                let deadline = now.uptime + self.grace();
                self.begin_stop(index, "FailedPostStartHook".into(), deadline);
            }
        }
    }

    pub(super) fn exited(&mut self, index: usize, exit: Exit) {
        let Some(run) = self.running_mut(index) else { return };
        run.end = Some(match exit.code {
            None => run.lost(exit.finished_at),
            Some(code) => {
                let reason = match code {
                    _ if exit.oom_killed => "OOMKilled",
                    0 => "Completed",
                    _ => "Error",
                };
                run.ended(code, reason, exit.message, exit.finished_at)
            }
        });
        (run.finished, run.stop) = (exit.finished, None);
        let (id, stable) = (run.id.clone(), run.finished.since(run.started) >= STABLE_RUN);
        if stable {
            self.state.slots[index].streak = 0;
        }
        self.activities[index] = Activity::default();
        self.actions.extend([Action::Cancel(index), Action::Discard { id }]);
    }
}
