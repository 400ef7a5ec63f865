//! A pod's status, written as the kubelet writes it.

use super::{RecursiveReadOnly, ResourceList, ResourceRequirements};
use crate::sys::clock::Timestamp;

choices! {
    pub enum Phase { Pending, Running, Succeeded, Failed, Unknown, }
    pub enum QosClass { BestEffort, Burstable, Guaranteed, }
}

views! {
    pub struct PodStatus {
        observed_generation: i64,
        phase: Phase,
        conditions: Vec<PodCondition>,
        message: String,
        reason: String,
        host_ip as "hostIP": String,
        host_ips as "hostIPs": Vec<Ip>,
        pod_ip as "podIP": String,
        pod_ips as "podIPs": Vec<Ip>,
        start_time: Option<Timestamp>,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
        ephemeral_container_statuses: Vec<ContainerStatus>,
        qos_class: Option<QosClass>,
    }

    pub struct Ip {
        ip: String,
    }

    pub struct PodCondition {
        kind as "type": String,
        observed_generation: i64,
        /// Text, because the API server lets the owner of a readiness gate write anything here.
        status: String,
        last_probe_time as "lastProbeTime!": Option<Timestamp>,
        last_transition_time as "lastTransitionTime!": Option<Timestamp>,
        reason: String,
        message: String,
    }

    pub struct ContainerStatus {
        name: String,
        state: ContainerState,
        last_state: ContainerState,
        ready as "ready!": bool,
        restart_count as "restartCount!": u32,
        image as "image!": String,
        image_id as "imageID!": String,
        container_id as "containerID": String,
        started: Option<bool>,
        allocated_resources: ResourceList,
        resources: Option<ResourceRequirements>,
        volume_mounts: Vec<VolumeMountStatus>,
        user: Option<ContainerUser>,
    }

    /// At most one is set.
    pub struct ContainerState {
        waiting: Option<Waiting>,
        running: Option<Running>,
        terminated: Option<Box<Terminated>>,
    }

    pub struct Waiting {
        reason: String,
        message: String,
    }

    pub struct Running {
        started_at as "startedAt!": Option<Timestamp>,
    }

    pub struct Terminated {
        exit_code as "exitCode!": i32,
        signal: i32,
        reason: String,
        message: String,
        started_at as "startedAt!": Option<Timestamp>,
        finished_at as "finishedAt!": Option<Timestamp>,
        container_id as "containerID": String,
    }

    pub struct VolumeMountStatus {
        name: String,
        mount_path: String,
        read_only: bool,
        /// Set for read-only mounts, and never `IfPossible`.
        recursive_read_only: Option<RecursiveReadOnly>,
    }

    pub struct ContainerUser {
        linux: LinuxContainerUser,
    }

    pub struct LinuxContainerUser {
        uid as "uid!": u32,
        gid as "gid!": u32,
        supplemental_groups: Vec<u32>,
    }
}

impl Phase {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl PodStatus {
    pub fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Init containers, then ordinary ones, then ephemeral ones.
    pub fn all_containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        [&self.init_container_statuses, &self.container_statuses, &self.ephemeral_container_statuses]
            .into_iter()
            .flatten()
    }
}

impl PodCondition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}
