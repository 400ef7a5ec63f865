//! A container's spec: its process, environment, mounts, probes, hooks and security context.

use super::{IntOrString, LocalObjectReference, Quantity, ResourceList, RestartPolicy};

choices! {
    pub enum PullPolicy { IfNotPresent, Always, Never, }
    pub enum TerminationMessagePolicy { File, FallbackToLogsOnError, }
    pub enum Protocol { Tcp as "TCP", Udp as "UDP", Sctp as "SCTP", }
    pub enum MountPropagation { None, HostToContainer, Bidirectional, }
    pub enum RecursiveReadOnly { Disabled, IfPossible, Enabled, }
    pub enum Scheme { Http as "HTTP", Https as "HTTPS", }
    pub enum ProcMount { Default, Unmasked, }
    /// Of a seccomp or AppArmor profile.
    pub enum ProfileType { RuntimeDefault, Unconfined, Localhost, }
}

views! {
    /// An init, ordinary or ephemeral container.
    pub struct Container {
        name: String,
        image: String,
        image_pull_policy: PullPolicy,
        command: Vec<String>,
        args: Vec<String>,
        working_dir: String,
        ports: Vec<ContainerPort>,
        env_from: Vec<EnvFromSource>,
        env: Vec<EnvVar>,
        resources: ResourceRequirements,
        /// `Always` on an init container makes it a sidecar.
        restart_policy: Option<RestartPolicy>,
        volume_mounts: Vec<VolumeMount>,
        volume_devices: Vec<VolumeDevice>,
        liveness_probe: Option<Box<Probe>>,
        readiness_probe: Option<Box<Probe>>,
        startup_probe: Option<Box<Probe>>,
        lifecycle: Option<Box<Lifecycle>>,
        termination_message_path: String,
        termination_message_policy: TerminationMessagePolicy,
        security_context: Option<Box<SecurityContext>>,
        stdin: bool,
        stdin_once: bool,
        tty: bool,
        /// Ephemeral containers only.
        target_container_name: String,
    }

    pub struct ContainerPort {
        name: String,
        /// Zero for none.
        host_port: u16,
        container_port: u16,
        protocol: Protocol,
        host_ip as "hostIP": String,
    }

    pub struct EnvVar {
        name: String,
        value: String,
        value_from: Option<Box<EnvVarSource>>,
    }

    pub struct EnvVarSource {
        field_ref: Option<ObjectFieldSelector>,
        resource_field_ref: Option<ResourceFieldSelector>,
        config_map_key_ref: Option<KeySelector>,
        secret_key_ref: Option<KeySelector>,
    }

    pub struct ObjectFieldSelector {
        field_path: String,
    }

    pub struct ResourceFieldSelector {
        container_name: String,
        resource: String,
        /// Zero means one.
        divisor: Quantity,
    }

    /// One key of a ConfigMap or Secret.
    pub struct KeySelector {
        name: String,
        key: String,
        optional: bool,
    }

    pub struct EnvFromSource {
        prefix: String,
        config_map_ref: Option<EnvSource>,
        secret_ref: Option<EnvSource>,
    }

    /// A whole ConfigMap or Secret.
    pub struct EnvSource {
        name: String,
        optional: bool,
    }

    pub struct ResourceRequirements {
        limits: ResourceList,
        requests: ResourceList,
        claims: Vec<LocalObjectReference>,
    }

    pub struct VolumeMount {
        name: String,
        mount_path: String,
        read_only: bool,
        recursive_read_only: RecursiveReadOnly,
        sub_path: String,
        sub_path_expr: String,
        mount_propagation: MountPropagation,
    }

    pub struct VolumeDevice {
        name: String,
        device_path: String,
    }

    pub struct Probe {
        exec: Option<ExecAction>,
        http_get: Option<HttpGetAction>,
        tcp_socket: Option<TcpSocketAction>,
        grpc: Option<GrpcAction>,
        initial_delay_seconds: u32,
        timeout_seconds: u32,
        period_seconds: u32,
        success_threshold: u32,
        failure_threshold: u32,
        termination_grace_period_seconds: Option<i64>,
    }

    pub struct ExecAction {
        command: Vec<String>,
    }

    pub struct HttpGetAction {
        path: String,
        port: IntOrString,
        host: String,
        scheme: Scheme,
        http_headers: Vec<HttpHeader>,
    }

    pub struct HttpHeader {
        name: String,
        value: String,
    }

    pub struct TcpSocketAction {
        port: IntOrString,
        host: String,
    }

    pub struct GrpcAction {
        port: u16,
        service: String,
    }

    pub struct SleepAction {
        seconds: i64,
    }

    pub struct Lifecycle {
        post_start: Option<LifecycleHandler>,
        pre_stop: Option<LifecycleHandler>,
        stop_signal: String,
    }

    pub struct LifecycleHandler {
        exec: Option<ExecAction>,
        http_get: Option<HttpGetAction>,
        tcp_socket: Option<TcpSocketAction>,
        sleep: Option<SleepAction>,
    }

    pub struct SecurityContext {
        capabilities: Capabilities,
        privileged: bool,
        run_as_user: Option<u32>,
        run_as_group: Option<u32>,
        run_as_non_root: Option<bool>,
        read_only_root_filesystem: bool,
        allow_privilege_escalation: Option<bool>,
        proc_mount: ProcMount,
        seccomp_profile: Option<SeccompProfile>,
        app_armor_profile: Option<AppArmorProfile>,
        se_linux_options: Option<Box<SeLinuxOptions>>,
    }

    pub struct Capabilities {
        add: Vec<String>,
        drop: Vec<String>,
    }

    pub struct SeccompProfile {
        kind as "type": ProfileType,
        localhost_profile: String,
    }

    pub struct SeLinuxOptions {
        user: String,
        role: String,
        kind as "type": String,
        level: String,
    }
}

pub type AppArmorProfile = SeccompProfile;

impl ContainerPort {
    /// Whether one node cannot give both their host ports.
    pub fn clashes(&self, other: &Self) -> bool {
        let everywhere = |port: &Self| matches!(port.host_ip.as_str(), "" | "0.0.0.0");
        (self.host_port, self.protocol) == (other.host_port, other.protocol)
            && (self.host_ip == other.host_ip || everywhere(self) || everywhere(other))
    }
}

impl Container {
    /// For an init container: whether it keeps running beside the ordinary ones.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy == Some(RestartPolicy::Always)
    }
}
