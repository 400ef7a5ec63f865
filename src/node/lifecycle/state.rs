//! What is remembered of a pod: all of it across a restart of the agent, and a small part across a reboot.

use crate::model::{Container, ContainerStatus, ContainerUser, Phase, Pod, PodCondition, RestartPolicy, Terminated};
use crate::sys::clock::{Timestamp, Uptime};

choices! {
    /// Why a pod's containers are being stopped for good.
    pub enum Cause {
        // Its containers have ended, or the node has failed it.
        Finished,
        // Its API object is terminating, and awaits the final status.
        Deleted,
        // Its source has dropped it.
        Removed,
        // The node is stopping; the pod goes on when the node returns.
        Halted,
    }

    pub enum StopStage { Hook, AwaitingTurn, Signalled, Killed, }
}

views! {
    pub struct State {
        start_time: Timestamp,
        /// When the pod was taken on, in this boot.
        accepted: Uptime,
        /// The seconds of its deadline that were used up before `accepted`, in boots that ended with a stop.
        spent: i64,
        has_sandbox: bool,
        pod_ip: String,
        /// Of the other family, if the network gives both.
        second_ip: String,
        /// How many init containers, from the first, have let the pod go on in this sandbox.
        cleared: u32,
        /// One for each of `Pod::all_containers`, in that order.
        slots: Vec<Slot>,
        ending: Option<Ending>,
        /// Set once, when nothing runs or ever will.
        outcome: Option<Phase>,
        /// As last reported, for their transition times.
        conditions: Vec<PodCondition>,
    }

    pub struct Ending {
        cause: Cause,
        /// Not empty if the node failed the pod.
        reason: String,
        message: String,
        deadline: Uptime,
    }

    pub struct Slot {
        run: Option<Box<Run>>,
        previous: Option<Box<Run>>,
        /// Noted before the keeper is asked, so that no crash can start a container twice or lose one.
        launching: Option<Box<Run>>,
        /// A launch that did not happen. The record on disk keeps it, so that trying again writes nothing.
        withdrawn: Option<Box<Run>>,
        /// Restarts since the container last stayed up for ten minutes.
        streak: u32,
    }

    /// One run of a container.
    pub struct Run {
        id: String,
        attempt: u32,
        /// The image as the pod named it, to notice a change.
        asked_image: String,
        image: String,
        image_id: String,
        stop_signal: i32,
        started_at: Option<Timestamp>,
        started: Uptime,
        user: Option<ContainerUser>,
        /// The postStart hook has finished, or there is none.
        hooked: bool,
        /// The startup probe has passed, or there is none.
        up: bool,
        ready: bool,
        stop: Option<Stop>,
        /// Runs again whatever the exit code and the restart policy.
        again: bool,
        end: Option<Terminated>,
        finished: Uptime,
    }

    pub struct Stop {
        stage: StopStage,
        deadline: Uptime,
        signalled: Uptime,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    Sidecar,
    Main,
    Ephemeral,
}

impl Role {
    pub fn policy(self, pod: &Pod) -> RestartPolicy {
        match (self, pod.spec.restart_policy) {
            (Self::Sidecar, _) => RestartPolicy::Always,
            (Self::Ephemeral, _) => RestartPolicy::Never,
            (Self::Init, RestartPolicy::Always) => RestartPolicy::OnFailure,
            (_, policy) => policy,
        }
    }
}

/// Each container with the index of its slot.
pub fn members(pod: &Pod) -> impl Iterator<Item = (usize, Role, &Container)> {
    let inits = pod.spec.init_containers.len();
    pod.all_containers().enumerate().map(move |(index, container)| {
        let role = match index.checked_sub(inits) {
            None if container.is_sidecar() => Role::Sidecar,
            None => Role::Init,
            Some(main) if main < pod.spec.containers.len() => Role::Main,
            Some(_) => Role::Ephemeral,
        };
        (index, role, container)
    })
}

impl Slot {
    pub fn running(&self) -> Option<&Run> {
        self.run.as_deref().filter(|run| run.end.is_none())
    }

    pub fn exit_code(&self) -> Option<i32> {
        Some(self.run.as_ref()?.end.as_ref()?.exit_code)
    }

    /// Whether the container has ended and its policy gives it no other run.
    pub fn is_done(&self, policy: RestartPolicy) -> bool {
        self.has_final_exit(policy) && self.run.as_ref().is_some_and(|run| !run.again)
    }

    pub fn has_final_exit(&self, policy: RestartPolicy) -> bool {
        matches!((policy, self.exit_code()), (RestartPolicy::Never, Some(_)) | (RestartPolicy::OnFailure, Some(0)))
    }
}

impl Run {
    pub fn container_id(&self) -> String {
        if self.id.is_empty() { String::new() } else { format!("coracle://{}", self.id) }
    }

    /// The end of a run that nobody saw, in containerd's words.
    pub fn lost(&self, at: Timestamp) -> Terminated {
        self.ended(255, "Unknown", String::new(), at)
    }

    pub fn ended(&self, exit_code: i32, reason: &str, message: String, at: Timestamp) -> Terminated {
        Terminated {
            exit_code,
            signal: 0,
            reason: reason.to_owned(),
            message,
            started_at: self.started_at,
            finished_at: Some(at),
            container_id: self.container_id(),
        }
    }

    /// Leaves out what changes between launch and exit, or between tries at a launch, so that it is written once.
    fn lasting(&self) -> Self {
        Self {
            id: if self.end.is_some() { self.id.clone() } else { String::new() },
            attempt: self.attempt,
            image: self.image.clone(),
            image_id: self.image_id.clone(),
            end: self.end.clone(),
            ..Self::default()
        }
    }

    fn reported(status: &ContainerStatus) -> Option<Self> {
        let state = &status.state;
        let end = if state.running.is_some() {
            None
        } else {
            Some(state.terminated.as_deref().or(status.last_state.terminated.as_deref())?.clone())
        };
        Some(Self {
            id: status.container_id.strip_prefix("coracle://").unwrap_or_default().to_owned(),
            attempt: status.restart_count,
            image: status.image.clone(),
            image_id: status.image_id.clone(),
            started_at: state.running.as_ref().and_then(|running| running.started_at),
            again: state.waiting.is_some(),
            end,
            ..Self::default()
        })
    }

    /// The run before the one that `reported` gives.
    fn reported_before(status: &ContainerStatus) -> Option<Self> {
        let end = status.last_state.terminated.as_deref().filter(|_| status.state.waiting.is_none())?;
        Some(Self { attempt: status.restart_count.checked_sub(1)?, end: Some(end.clone()), ..Self::default() })
    }
}

impl State {
    /// Whether the container with this id is running or being launched, as far as is known.
    pub fn is_live(&self, id: &str) -> bool {
        self.slots
            .iter()
            .any(|slot| slot.running().into_iter().chain(slot.launching.as_deref()).any(|run| run.id == id))
    }

    /// The part that must outlast a reboot. A crash loop leaves it unchanged.
    pub fn lasting(&self, pod: &Pod) -> Self {
        let slots = members(pod).zip(&self.slots).map(|((_, role, _), slot)| {
            let policy = role.policy(pod);
            let matters = self.outcome.is_some()
                || policy == RestartPolicy::Never
                || (role == Role::Main && slot.is_done(policy));
            let withdrawn = slot.withdrawn.as_ref().filter(|_| self.outcome.is_none());
            let run = slot.launching.as_ref().or(withdrawn).or(slot.run.as_ref()).filter(|_| matters);
            Slot { run: run.map(|run| Box::new(run.lasting())), ..Slot::default() }
        });
        Self {
            start_time: self.start_time,
            spent: self.spent,
            slots: slots.collect(),
            ending: self.ending.clone().filter(|ending| !ending.reason.is_empty()),
            outcome: self.outcome,
            ..Self::default()
        }
    }

    /// The state of a pod that has not run in this boot. It takes what the node wrote down, then what the API
    /// server was told, then `logged`: the highest attempt among each container's log files.
    pub fn begin(pod: &Pod, lasting: Option<Self>, logged: &[Option<u32>], wall: Timestamp, now: Uptime) -> Self {
        let start_time = pod.status.start_time.unwrap_or(wall);
        let mut state = lasting.unwrap_or_else(|| Self { start_time, ..Self::default() });
        state.accepted = now;
        state.slots.resize_with(pod.all_containers().count(), Slot::default);
        let mut interrupted = false;
        for ((index, role, container), slot) in members(pod).zip(&mut state.slots) {
            let reported = pod.status.all_containers().find(|status| status.name == container.name);
            let logged = logged.get(index).copied().flatten().map(|attempt| Run { attempt, ..Run::default() });
            for known in [reported.and_then(Run::reported), logged].into_iter().flatten() {
                if slot.run.as_ref().is_none_or(|run| run.attempt < known.attempt) {
                    slot.run = Some(Box::new(known));
                }
            }
            if let Some(run) = &mut slot.run {
                // What init containers prepared went with the old sandbox.
                run.again |= role == Role::Init && pod.spec.restart_policy != RestartPolicy::Never;
                run.end = Some(run.end.take().unwrap_or_else(|| run.lost(wall)));
                let before = reported.filter(|status| status.restart_count == run.attempt);
                slot.previous = before.and_then(Run::reported_before).map(Box::new);
                interrupted |= pod.spec.restart_policy == RestartPolicy::Never;
            }
        }
        if pod.status.phase.is_terminal() && state.outcome.is_none() {
            state.outcome = Some(pod.status.phase);
            let (reason, message) = (pod.status.reason.clone(), pod.status.message.clone());
            state.ending = Some(Ending { reason, message, ..Ending::default() });
        }
        // A run-once pod gets one sandbox, as on the kubelet.
        if interrupted || state.outcome.is_some() {
            state.ending.get_or_insert_default();
        }
        if state.outcome.is_some() {
            state.conditions.clone_from(&pod.status.conditions);
            state.pod_ip.clone_from(&pod.status.pod_ip);
            state.second_ip = pod.status.pod_ips.get(1).map(|second| second.ip.clone()).unwrap_or_default();
        }
        state
    }
}
