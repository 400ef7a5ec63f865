//! Decides what happens to one pod, from its first volume to its last container's exit.
//!
//! No I/O and no clock: the pod's task hands in what happened, and carries out what `poll` returns. It
//! must save the state before it acts, which is what makes a crash at any point harmless.

mod probes;
mod start;
mod state;
mod status;
mod stop;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use probes::ProbeKind;
pub use start::pull_back_off;
pub use state::{Cause, Run, State};
pub use status::NODE_WAS_LOW;

use super::probe::Outcome;
use crate::model::{ContainerUser, Pod, ToJson, Waiting};
use crate::sys::clock::{Timestamp, Uptime};
use probes::Schedule;
use state::{Slot, members};

/// Containers are named by their index in `Pod::all_containers`, which only ever grows.
pub enum Input {
    Updated(Arc<Pod>),
    End(Cause),
    Evict {
        message: String,
        max_grace_seconds: Option<u64>,
    },
    /// The node fails the pod.
    Fail {
        reason: &'static str,
        message: String,
    },
    /// Something that a failed step depended on may have changed.
    Nudge,
    VolumesReady(Result<(), String>),
    /// With the pod's own addresses, if it has any, separated by a comma.
    SandboxReady(Result<String, String>),
    Prepared(usize, Result<Box<Run>, Obstacle>),
    Launched(usize, Result<Launch, String>),
    /// The launch was not tried after all.
    NotLaunched(usize, Obstacle),
    PostStartDone(usize, Result<(), String>),
    PreStopDone(usize, Result<(), String>),
    Probed(usize, ProbeKind, Outcome),
    Exited(usize, Exit),
    TornDown,
}

pub struct Launch {
    pub started_at: Timestamp,
    pub started: Uptime,
    pub user: ContainerUser,
}

pub struct Exit {
    pub code: Option<i32>,
    pub oom_killed: bool,
    pub message: String,
    pub finished_at: Timestamp,
    pub finished: Uptime,
}

/// Why a container cannot be created.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    SetUpVolumes,
    CreateSandbox,
    /// Gets the image and works out how to run it.
    Prepare {
        index: usize,
        attempt: u32,
    },
    Launch(usize),
    /// Waits for the container's exit.
    Watch(usize),
    PostStart(usize),
    PreStop(usize),
    Probe(usize, ProbeKind),
    /// Abandons the container's preparation or hook, and its probes. No answer from them may follow.
    Cancel(usize),
    Signal(usize, i32),
    /// Frees what an ended run held, except its log.
    Discard {
        id: String,
    },
    RemoveLog {
        index: usize,
        attempt: u32,
    },
    TearDown,
    Event {
        index: Option<usize>,
        warning: bool,
        reason: &'static str,
        message: String,
    },
}

#[derive(Clone, Copy)]
pub struct Now {
    pub uptime: Uptime,
    pub wall: Timestamp,
}

pub struct Lifecycle {
    pod: Arc<Pod>,
    state: State,
    /// One for each slot.
    activities: Vec<Activity>,
    set_up: SetUp,
    set_up_failures: u32,
    actions: Vec<Action>,
    deadline: Option<Uptime>,
    changed: bool,
    /// The record as it stood when a pod with a deadline was halted.
    parting: Option<Box<State>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SetUp {
    VolumesDue(Uptime),
    SandboxDue(Uptime),
    Working,
    Ready,
    TearingDown,
    Released,
}

/// What is under way for a container. A new agent starts it afresh.
#[derive(Default)]
struct Activity {
    preparing: bool,
    waiting: Option<Waiting>,
    retry_at: Uptime,
    pull_failures: u32,
    /// When `ErrImagePull` turns into `ImagePullBackOff`.
    back_off_shown_at: Option<Uptime>,
    probes: [Schedule; 3],
}

impl Lifecycle {
    /// Takes up a pod from `State::begin` or from an earlier agent. For each `launching` run, the caller
    /// must then give `Launched` or `NotLaunched`.
    pub fn new(pod: Arc<Pod>, state: State, now: Now) -> Self {
        let mut life = Self {
            pod: pod.clone(),
            state,
            activities: Vec::new(),
            set_up: SetUp::VolumesDue(now.uptime),
            set_up_failures: 0,
            actions: Vec::new(),
            deadline: None,
            changed: true,
            parting: None,
        };
        life.add_slots();
        for index in 0..life.activities.len() {
            life.resume(index);
        }
        life.follow_deletion(now);
        life
    }

    pub fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn cause(&self) -> Option<Cause> {
        self.state.ending.as_ref().map(|ending| ending.cause)
    }

    /// What the record on disk should hold. That of a pod that is leaving or halted stays as it was.
    pub fn lasting(&self) -> Option<State> {
        match self.cause() {
            None | Some(Cause::Finished) => Some(self.state.lasting(&self.pod)),
            Some(Cause::Halted) => self.parting.as_deref().cloned(),
            Some(_) => None,
        }
    }

    /// Whether the pod has ended, and its sandbox and volumes are gone.
    pub fn is_released(&self) -> bool {
        self.set_up == SetUp::Released
    }

    /// Whether the state or the status may differ since this was last asked. A passing probe changes neither.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn handle(&mut self, input: Input, now: Now) {
        self.changed |= !matches!(input, Input::Probed(..));
        match input {
            Input::Updated(pod) => self.update(pod, now),
            Input::End(cause) => self.end(cause, now),
            Input::Fail { reason, message } => self.fail(reason, message, now),
            Input::Evict { message, max_grace_seconds } => self.evict(message, max_grace_seconds, now),
            Input::Nudge => self.retry_now(now),
            Input::VolumesReady(result) => self.volumes_ready(result, now),
            Input::SandboxReady(result) => self.sandbox_ready(result, now),
            Input::Prepared(index, result) => self.prepared(index, result, now),
            Input::Launched(index, result) => self.launched(index, result, now),
            Input::NotLaunched(index, obstacle) => self.not_launched(index, obstacle, now),
            Input::PostStartDone(index, result) => self.post_start_done(index, result, now),
            Input::PreStopDone(index, result) => self.pre_stop_done(index, result),
            Input::Probed(index, kind, outcome) => self.probed(index, kind, outcome, now),
            Input::Exited(index, exit) => self.exited(index, exit),
            Input::TornDown => {
                self.set_up = SetUp::Released;
                self.state.has_sandbox = false;
            }
        }
    }

    /// What to do now, and when to ask again if nothing happens first.
    pub fn poll(&mut self, now: Now) -> (Vec<Action>, Option<Uptime>) {
        let pod = self.pod.clone();
        self.deadline = None;
        self.advance_init(&pod);
        self.end_if_over(&pod, now);
        if self.state.ending.is_none() {
            self.advance_set_up(now);
            self.start_containers(&pod, now);
        }
        for (index, role, container) in members(&pod) {
            self.advance_stop(index, role, container, now);
            self.run_probes(index, container, now);
        }
        self.finish_if_quiet(&pod);
        (std::mem::take(&mut self.actions), self.deadline)
    }

    fn update(&mut self, pod: Arc<Pod>, now: Now) {
        // The API server lets ephemeral containers be added, and no other change to the list.
        let mut new = members(&pod).map(|(_, role, container)| (role, &container.name));
        if !members(&self.pod).all(|(_, role, container)| new.next() == Some((role, &container.name))) {
            return self.warn(None, "FailedSync", "Ignored an update that removes or renames a container".into());
        }
        drop(new);
        let pod = self.without_resize(&pod).unwrap_or(pod);
        let old = std::mem::replace(&mut self.pod, pod.clone());
        self.add_slots();
        for ((index, _, container), before) in members(&pod).zip(old.all_containers()) {
            if container.image != before.image && self.state.slots[index].running().is_none() {
                self.activities[index] = Activity::default();
                self.actions.push(Action::Cancel(index));
            }
        }
        // As on the kubelet. Controllers have replaced such a pod, perhaps while the node ran it with no server.
        if !pod.is_static() && pod.status.phase.is_terminal() && self.state.ending.is_none() {
            self.end(Cause::Finished, now);
        }
        self.follow_deletion(now);
    }

    /// If `pod` changes any container's resources, a copy with those that were admitted. So the status and later
    /// restarts keep to what the cgroups enforce.
    fn without_resize(&mut self, pod: &Pod) -> Option<Arc<Pod>> {
        if self.pod.all_containers().zip(pod.all_containers()).all(|(old, new)| old.resources == new.resources) {
            return None;
        }
        let message = "Resizing a running pod is not implemented. Delete the pod and create it again.";
        self.warn(None, "UnsupportedField", message.into());
        let (mut value, spec) = (pod.to_value(), &self.pod.spec);
        for (list, admitted) in [("initContainers", &spec.init_containers), ("containers", &spec.containers)] {
            for (at, container) in admitted.iter().enumerate() {
                let entry = value.pointer_mut(&format!("/spec/{list}/{at}"))?.as_object_mut()?;
                entry.insert("resources".into(), container.resources.to_value());
            }
        }
        Pod::from_value(&value).ok().map(Arc::new)
    }

    fn add_slots(&mut self) {
        let count = self.pod.all_containers().count();
        self.state.slots.resize_with(count, Slot::default);
        self.activities.resize_with(count, Activity::default);
    }

    /// Takes up again what an earlier agent was doing for a container.
    fn resume(&mut self, index: usize) {
        let Some(run) = self.running_mut(index) else { return };
        let action = match &mut run.stop {
            Some(stop) if stop.stage == state::StopStage::Hook => Some(Action::PreStop(index)),
            // The signal may have been noted and never sent.
            Some(stop) => {
                stop.stage = state::StopStage::AwaitingTurn;
                None
            }
            None => (!run.hooked).then_some(Action::PostStart(index)),
        };
        self.actions.push(Action::Watch(index));
        self.actions.extend(action);
    }

    fn running_mut(&mut self, index: usize) -> Option<&mut Run> {
        self.state.slots[index].run.as_deref_mut().filter(|run| run.end.is_none())
    }

    /// Whether `at` has come. If not, `poll` asks to be called then.
    fn due(&mut self, at: Uptime, now: Now) -> bool {
        if at > now.uptime {
            self.deadline = Some(self.deadline.map_or(at, |deadline| deadline.min(at)));
        }
        at <= now.uptime
    }

    fn note(&mut self, index: Option<usize>, reason: &'static str, message: String) {
        self.actions.push(Action::Event { index, warning: false, reason, message });
    }

    fn warn(&mut self, index: Option<usize>, reason: &'static str, message: String) {
        self.actions.push(Action::Event { index, warning: true, reason, message });
    }

    fn name(&self, index: usize) -> &str {
        self.pod.all_containers().nth(index).map_or("", |container| &container.name)
    }
}

fn seconds(count: i64) -> Duration {
    Duration::from_secs(u64::try_from(count).unwrap_or(0))
}
