//! When each probe runs, and what a series of results means.

use std::time::Duration;

use super::{Action, Lifecycle, Now, seconds};
use crate::model::{Container, Probe, RestartPolicy};
use crate::node::probe::Outcome;
use crate::sys::clock::Uptime;

/// Lets a program open its port before it is first asked whether it is ready.
const SETTLE: Duration = Duration::from_millis(250);
/// A container that has never been ready gets its second chance early, as on the kubelet.
const SECOND_CHANCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    Startup,
    Liveness,
    Readiness,
}

impl ProbeKind {
    pub fn of(self, container: &Container) -> Option<&Probe> {
        match self {
            Self::Startup => container.startup_probe.as_deref(),
            Self::Liveness => container.liveness_probe.as_deref(),
            Self::Readiness => container.readiness_probe.as_deref(),
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Startup => "Startup",
            Self::Liveness => "Liveness",
            Self::Readiness => "Readiness",
        }
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    pub in_flight: bool,
    next: Option<Uptime>,
    attempts: u32,
    passing: bool,
    /// How many results in a row were the same.
    in_a_row: u32,
}

fn period(probe: &Probe) -> Duration {
    seconds(probe.period_seconds.max(1).into())
}

/// The first tick after `now`. Ticks count from the container's start, so its probes wake the CPU together.
fn next_tick(probe: &Probe, started: Uptime, now: Uptime) -> Uptime {
    let period = period(probe).as_secs();
    started + Duration::from_secs((now.since(started).as_secs() / period + 1) * period)
}

/// A probe that can kill waits one period at least. The kubelet's are as late, and manifests rely on it.
fn first_attempt(kind: ProbeKind, probe: &Probe, started: Uptime) -> Uptime {
    let least = if kind == ProbeKind::Readiness { SETTLE } else { period(probe) };
    started + seconds(probe.initial_delay_seconds.into()).max(least)
}

impl Lifecycle {
    pub(super) fn run_probes(&mut self, index: usize, container: &Container, now: Now) {
        let Some(run) = self.state.slots[index].running().filter(|run| run.hooked) else { return };
        let (up, stopping, started) = (run.up, run.stop.is_some(), run.started);
        for (kind, active) in
            [(ProbeKind::Startup, !up && !stopping), (ProbeKind::Liveness, up && !stopping), (ProbeKind::Readiness, up)]
        {
            let schedule = &self.activities[index].probes[kind as usize];
            let Some(probe) = kind.of(container).filter(|_| active && !schedule.in_flight) else { continue };
            if self.due(schedule.next.unwrap_or_else(|| first_attempt(kind, probe, started)), now) {
                self.activities[index].probes[kind as usize].in_flight = true;
                self.actions.push(Action::Probe(index, kind));
            }
        }
    }

    pub(super) fn probed(&mut self, index: usize, kind: ProbeKind, outcome: Outcome, now: Now) {
        let pod = self.pod.clone();
        let probe = pod.all_containers().nth(index).and_then(|container| kind.of(container));
        let (Some(probe), Some(run)) = (probe, self.state.slots[index].running()) else { return };
        let schedule = &mut self.activities[index].probes[kind as usize];
        let tick = next_tick(probe, run.started, now.uptime);
        let early = kind == ProbeKind::Readiness && schedule.attempts == 0 && !run.ready;
        let early = early && !matches!(outcome, Outcome::Success);
        schedule.next = Some(if early { tick.min(now.uptime + SECOND_CHANCE) } else { tick });
        (schedule.in_flight, schedule.attempts) = (false, schedule.attempts.saturating_add(1));

        let Some(passing) = self.report_probe(index, kind, outcome) else { return };
        let schedule = &mut self.activities[index].probes[kind as usize];
        schedule.in_a_row = if schedule.passing == passing { schedule.in_a_row.saturating_add(1) } else { 1 };
        schedule.passing = passing;
        if schedule.in_a_row < if passing { probe.success_threshold } else { probe.failure_threshold } {
            return;
        }
        let Some(run) = self.running_mut(index) else { return };
        let before = (run.up, run.ready);
        match (kind, passing) {
            (ProbeKind::Readiness, _) => run.ready = passing,
            (_, true) => run.up = true,
            (_, false) => return self.kill_unhealthy(index, kind, probe, now),
        }
        self.changed |= before != (run.up, run.ready);
    }

    /// Whether the probe passed. A probe that could not be run counts for nothing.
    fn report_probe(&mut self, index: usize, kind: ProbeKind, outcome: Outcome) -> Option<bool> {
        let (passing, reason, what, output) = match outcome {
            Outcome::Success => return Some(true),
            Outcome::Warning(output) => (Some(true), "ProbeWarning", "warning", output),
            Outcome::Failure(output) => (Some(false), "Unhealthy", "failed", output),
            Outcome::Unknown(cause) => (None, "Unhealthy", "errored and resulted in unknown state", cause),
        };
        self.warn(Some(index), reason, format!("{} probe {what}: {output}", kind.title()));
        passing
    }

    fn kill_unhealthy(&mut self, index: usize, kind: ProbeKind, probe: &Probe, now: Now) {
        let is_sidecar = index < self.pod.spec.init_containers.len();
        let again = is_sidecar || self.pod.spec.restart_policy != RestartPolicy::Never;
        let sequel = if again { ", will be restarted" } else { "" };
        let why = format!("Container {} failed {} probe{sequel}", self.name(index), kind.title().to_ascii_lowercase());
        let grace = probe.termination_grace_period_seconds.map_or(self.grace(), seconds);
        if let Some(run) = self.running_mut(index) {
            run.again = again;
        }
        self.begin_stop(index, why, now.uptime + grace);
    }
}
