//! Derives a pod's status from its state, in the kubelet's words.

use super::state::{Role, Slot, members};
use super::{Lifecycle, Run};
use crate::model::{
    Container, ContainerState, ContainerStatus, Ip, Phase, Pod, PodCondition, PodStatus, RecursiveReadOnly,
    ResourceRequirements, Running, Terminated, VolumeMountStatus, Waiting,
};
use crate::sys::clock::Timestamp;

/// A condition's status, reason and message.
type Verdict = (bool, &'static str, String);

const HOLDS: Verdict = (true, "", String::new());

/// How the message begins when a pod is evicted for the node's sake, and not for a limit of its own.
pub const NODE_WAS_LOW: &str = "The node was low on resource: ";

impl Lifecycle {
    /// Also notes the conditions in the state, which keeps their transition times.
    pub fn status(&mut self, host_ip: &str, wall: Timestamp) -> PodStatus {
        let pod = self.pod.clone();
        let pod_ip = if pod.spec.host_network { host_ip } else { &self.state.pod_ip };
        let list = |ip: &str| if ip.is_empty() { Vec::new() } else { vec![Ip { ip: ip.to_owned() }] };
        let ending = self.state.ending.as_ref().filter(|_| self.state.outcome.is_some());
        let mut status = PodStatus {
            observed_generation: pod.metadata.generation,
            phase: self.phase(&pod),
            reason: ending.map(|ending| ending.reason.clone()).unwrap_or_default(),
            message: ending.map(|ending| ending.message.clone()).unwrap_or_default(),
            host_ip: host_ip.to_owned(),
            host_ips: list(host_ip),
            pod_ip: pod_ip.to_owned(),
            pod_ips: [list(pod_ip), list(&self.state.second_ip)].concat(),
            start_time: Some(self.state.start_time),
            qos_class: Some(pod.spec.qos()),
            ..PodStatus::default()
        };
        for (index, role, container) in members(&pod) {
            let list = match role {
                Role::Init | Role::Sidecar => &mut status.init_container_statuses,
                Role::Main => &mut status.container_statuses,
                Role::Ephemeral => &mut status.ephemeral_container_statuses,
            };
            list.reserve_exact(1);
            list.push(self.container_status(index, role, container));
        }
        self.state.conditions = self.conditions(&status, wall);
        status.conditions.clone_from(&self.state.conditions);
        status
    }

    /// The run that a container's status gives as its last state.
    pub fn last_run(&self, index: usize) -> Option<&Run> {
        let slot = &self.state.slots[index];
        let waiting = self.activities[index].waiting.is_some() || self.only_seems_done(index);
        slot.run.as_deref().filter(|run| waiting && run.end.is_some()).or(slot.previous.as_deref())
    }

    /// Whether a container will run again after an exit that its policy makes final. It is shown as waiting: once
    /// told that it has terminated, the API server would refuse every status in which it has not.
    fn only_seems_done(&self, index: usize) -> bool {
        let slot = &self.state.slots[index];
        let is_main = members(&self.pod).nth(index).is_some_and(|(_, role, _)| role == Role::Main);
        let policy = self.pod.spec.restart_policy;
        is_main && self.state.outcome.is_none() && slot.has_final_exit(policy) && !slot.is_done(policy)
    }

    fn main_slots(&self) -> impl Iterator<Item = &Slot> {
        self.state.slots.iter().skip(self.pod.spec.init_containers.len()).take(self.pod.spec.containers.len())
    }

    fn phase(&self, pod: &Pod) -> Phase {
        let has_run = |slot: &Slot| slot.previous.is_some() || slot.run.as_ref().is_some_and(|run| !is_creating(run));
        let begun = self.main_slots().filter(|slot| has_run(slot)).count() == pod.spec.containers.len();
        self.state.outcome.unwrap_or(if begun { Phase::Running } else { Phase::Pending })
    }

    pub(super) fn final_phase(&self, pod: &Pod) -> Phase {
        let failed_by_node = self.state.ending.as_ref().is_some_and(|ending| !ending.reason.is_empty());
        let succeeded = self.main_slots().filter(|slot| slot.exit_code() == Some(0)).count();
        if !failed_by_node && succeeded == pod.spec.containers.len() { Phase::Succeeded } else { Phase::Failed }
    }

    fn is_initialized(&self) -> bool {
        self.state.cleared as usize >= self.pod.spec.init_containers.len() || self.main_slots().any(|s| s.run.is_some())
    }

    fn container_status(&self, index: usize, role: Role, container: &Container) -> ContainerStatus {
        let slot = &self.state.slots[index];
        let run = slot.run.as_deref();
        let state = self.container_state(index, role);
        let started = state.running.is_some() && run.is_some_and(|run| run.up);
        let ready = match role {
            Role::Init => slot.exit_code() == Some(0),
            Role::Sidecar | Role::Main => started && run.is_some_and(|run| run.ready),
            Role::Ephemeral => false,
        };
        let resources = &container.resources;
        ContainerStatus {
            name: container.name.clone(),
            state,
            last_state: self.last_run(index).and_then(|run| run.end.clone()).map(terminated).unwrap_or_default(),
            ready,
            restart_count: run.map_or(0, |run| run.attempt),
            image: run.map(|run| &run.image).filter(|image| !image.is_empty()).unwrap_or(&container.image).clone(),
            image_id: run.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: run.map(Run::container_id).unwrap_or_default(),
            started: (role != Role::Ephemeral).then_some(started),
            allocated_resources: run.map(|_| resources.requests.clone()).unwrap_or_default(),
            resources: run.map(|_| ResourceRequirements { claims: Vec::new(), ..resources.clone() }),
            volume_mounts: volume_mounts(container),
            user: run.and_then(|run| run.user.clone()),
        }
    }

    fn container_state(&self, index: usize, role: Role) -> ContainerState {
        let waiting = |waiting| ContainerState { waiting: Some(waiting), ..ContainerState::default() };
        if let Some(why) = &self.activities[index].waiting {
            return waiting(why.clone());
        }
        match self.state.slots[index].run.as_deref() {
            Some(Run { end: Some(end), .. }) if !self.only_seems_done(index) => terminated(end.clone()),
            Some(run @ Run { end: None, hooked: true, .. }) => {
                ContainerState { running: Some(Running { started_at: run.started_at }), ..ContainerState::default() }
            }
            None if self.state.outcome.is_some() && role == Role::Main && self.is_initialized() => {
                terminated(Terminated {
                    exit_code: 137,
                    reason: "ContainerStatusUnknown".into(),
                    message: "The container could not be located when the pod was terminated".into(),
                    ..Terminated::default()
                })
            }
            _ => {
                let reason =
                    if self.pod.spec.init_containers.is_empty() { "ContainerCreating" } else { "PodInitializing" };
                waiting(Waiting { reason: reason.into(), message: String::new() })
            }
        }
    }

    fn conditions(&self, status: &PodStatus, wall: Timestamp) -> Vec<PodCondition> {
        let containers_ready = self.containers_ready(status);
        let ready = if containers_ready.0 { self.gates_open() } else { containers_ready.clone() };
        let verdicts = [
            ("PodReadyToStartContainers", (self.state.has_sandbox && self.state.outcome.is_none(), "", String::new())),
            ("Initialized", self.initialized(status)),
            ("Ready", ready),
            ("ContainersReady", containers_ready),
            ("PodScheduled", HOLDS),
        ];
        let condition = |(kind, (holds, reason, message)): (&str, Verdict)| {
            let text = if holds { "True" } else { "False" };
            let before = self.state.conditions.iter().chain(&self.pod.status.conditions).find(|c| c.kind == kind);
            let since = before.filter(|before| before.status == text).and_then(|before| before.last_transition_time);
            PodCondition {
                kind: kind.to_owned(),
                observed_generation: status.observed_generation,
                status: text.to_owned(),
                last_probe_time: None,
                last_transition_time: since.or(Some(wall)),
                reason: reason.to_owned(),
                message,
            }
        };
        let is_disrupted = status.reason == "Evicted" && status.message.starts_with(NODE_WAS_LOW);
        let disruption =
            is_disrupted.then(|| ("DisruptionTarget", (true, "TerminationByKubelet", status.message.clone())));
        verdicts.into_iter().chain(disruption).map(condition).collect()
    }

    fn initialized(&self, status: &PodStatus) -> Verdict {
        if self.is_initialized() {
            return (true, if status.phase == Phase::Succeeded { "PodCompleted" } else { "" }, String::new());
        }
        let left = self.pod.spec.init_containers.iter().skip(self.state.cleared as usize);
        let names: Vec<&str> = left.map(|container| container.name.as_str()).collect();
        (false, "ContainersNotInitialized", format!("containers with incomplete status: [{}]", names.join(" ")))
    }

    fn containers_ready(&self, status: &PodStatus) -> Verdict {
        let unready = members(&self.pod).zip(status.all_containers()).filter_map(|((_, role, _), container)| {
            (matches!(role, Role::Sidecar | Role::Main) && !container.ready).then_some(container.name.as_str())
        });
        let names: Vec<&str> = unready.collect();
        match status.phase {
            Phase::Succeeded => (false, "PodCompleted", String::new()),
            Phase::Failed => (false, "PodFailed", String::new()),
            _ if names.is_empty() => HOLDS,
            _ => (false, "ContainersNotReady", format!("containers with unready status: [{}]", names.join(" "))),
        }
    }

    fn gates_open(&self) -> Verdict {
        let closed = self.pod.spec.readiness_gates.iter().filter_map(|gate| {
            let name = &gate.condition_type;
            match self.pod.status.condition(name) {
                None => Some(format!("corresponding condition of pod readiness gate {name:?} does not exist")),
                Some(gate) if gate.is_true() => None,
                Some(gate) => {
                    Some(format!("the status of pod readiness gate {name:?} is not \"True\", but {}", gate.status))
                }
            }
        });
        let closed: Vec<String> = closed.collect();
        if closed.is_empty() { HOLDS } else { (false, "ReadinessGatesNotReady", closed.join(", ")) }
    }
}

/// The kubelet shows a container as running only once its postStart hook has returned.
fn is_creating(run: &Run) -> bool {
    run.end.is_none() && !run.hooked
}

fn terminated(end: Terminated) -> ContainerState {
    ContainerState { terminated: Some(Box::new(end)), ..ContainerState::default() }
}

fn volume_mounts(container: &Container) -> Vec<VolumeMountStatus> {
    let status = |mount: &crate::model::VolumeMount| VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only: mount.read_only,
        recursive_read_only: mount.read_only.then_some(match mount.recursive_read_only {
            RecursiveReadOnly::Disabled => RecursiveReadOnly::Disabled,
            RecursiveReadOnly::IfPossible | RecursiveReadOnly::Enabled => RecursiveReadOnly::Enabled,
        }),
    };
    container.volume_mounts.iter().map(status).collect()
}
