//! Turns a pod's spec into what the runtime needs: admission, cgroups, the sandbox, and each container's spec.

mod admission;
mod container;
mod dns;
pub mod downward;
mod env;
pub mod expand;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hosts;
mod mounts;
mod resources;
mod security;
pub mod sources;
mod sysctls;
mod termination;

use std::fmt;

pub use admission::{admit, check_host_image};
pub use container::container;
pub use dns::name_servers;
pub use env::sources as env_sources;
pub use hosts::{SANDBOX, await_name_servers, dir as network_files, host_ports, sandbox, write_network_files};
pub use resources::{container_cgroup, pod_cgroup, pod_limit, pod_resources, qos_cgroups};
pub use security::run_as_user;
pub use sources::{LastFetched, pull_credentials};
pub use termination::termination_message;

/// Why a pod or a container will not run, as its status gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: String,
    pub message: String,
}

impl Refusal {
    pub fn new(reason: &str, message: &dyn fmt::Display) -> Self {
        Self { reason: reason.into(), message: message.to_string() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

#[cfg(test)]
pub mod fixtures {
    use serde_json::{Value, json};

    use crate::model::Pod;
    use crate::node::Facts;

    pub fn pod(spec: Value) -> Pod {
        Pod::from_value(&json!({"metadata": {"name": "app", "namespace": "shop", "uid": "u-1"}, "spec": spec})).unwrap()
    }

    /// Two cores and 1 GiB.
    pub fn facts() -> Facts {
        let mut facts = Facts { name: "board".into(), ip: "192.0.2.1".parse().ok(), ..Facts::default() };
        (facts.capacity.milli_cpu, facts.capacity.memory_bytes, facts.capacity.pods) = (2000, 1 << 30, 110);
        facts.allocatable = facts.capacity.clone();
        facts.labels.insert("kubernetes.io/os".into(), "linux".into());
        facts
    }
}
