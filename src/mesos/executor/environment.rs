//! What the Mesos agent tells an executor: in its environment, and when it subscribes.

use std::time::Duration;

use serde_json::Value;

use crate::mesos::host::Host;
use crate::mesos::resources::{Resources, Size};
use crate::mesos::wire::{Endpoint, parse_duration, read_id};
use crate::mesos::{EXECUTOR_ID, EXECUTOR_RESOURCES};
use crate::model::StringMap;
use crate::net::http::Proxy;
use crate::sys::{Context, Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment {
    pub framework: String,
    pub executor: String,
    pub shutdown_grace: Duration,
    /// How long to wait for an agent that has gone. Zero without checkpointing.
    pub recovery: Duration,
    pub max_back_off: Duration,
}

impl Environment {
    /// Also gives the way to the agent.
    pub fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<(Self, Endpoint)> {
        let required = |name: &str| {
            variable(name).filter(|value| !value.is_empty()).ok_or_else(|| {
                Error::new(format!("{name} is not set"))
                    .remedy("Only a Mesos agent can start the executor: run `coracle mesos scheduler`.")
            })
        };
        let duration = |name: &str, default_seconds| {
            variable(name)
                .map_or(Ok(Duration::from_secs(default_seconds)), |text| parse_duration(&text))
                .context(|| name)
        };
        let checkpoints = variable("MESOS_CHECKPOINT").is_some_and(|on| on == "1" || on == "true");
        let own = Self {
            framework: required("MESOS_FRAMEWORK_ID")?,
            executor: required("MESOS_EXECUTOR_ID")?,
            shutdown_grace: duration("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", 5)?,
            recovery: if checkpoints { duration("MESOS_RECOVERY_TIMEOUT", 900)? } else { Duration::ZERO },
            max_back_off: duration("MESOS_SUBSCRIPTION_BACKOFF_MAX", 2)?,
        };
        let url = match variable("MESOS_SLAVE_PID").as_ref().and_then(|pid| pid.split_once('@')) {
            Some((process, address)) => format!("http://{address}/{process}"),
            None => format!("http://{}", required("MESOS_AGENT_ENDPOINT")?),
        };
        let mut agent = Endpoint::new(&url, "executor").context(|| "the agent's address")?;
        agent.authorization = variable("MESOS_EXECUTOR_AUTHENTICATION_TOKEN").map(|token| format!("Bearer {token}"));
        agent.options.proxy = Proxy::Never;
        Ok((own, agent))
    }
}

/// What `SUBSCRIBED` says of the agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub host: Host,
    /// For the Node. A restarted scheduler rebuilds this executor's exact `ExecutorInfo` from them.
    pub annotations: StringMap,
    agent: Size,
    own: Size,
}

impl Profile {
    pub fn read(subscribed: &Value) -> Self {
        let (agent, executor) = (&subscribed["agent_info"], &subscribed["executor_info"]);
        let (own, mut annotations) = (Resources::read(&executor["resources"]), StringMap::new());
        annotations.insert(EXECUTOR_ID.into(), read_id(&executor["executor_id"]).into());
        annotations.insert(EXECUTOR_RESOURCES.into(), own.to_value().to_string());
        Self {
            host: Host::read(agent),
            annotations,
            agent: Resources::read(&agent["resources"]).size(),
            own: own.size(),
        }
    }

    /// What is left for pods. The executor's resources include its static pods' limits, but the node counts those
    /// pods like any other, and must not do so twice.
    pub fn room(&self, static_pods: Size) -> Size {
        self.agent.minus(self.own.minus(static_pods))
    }
}
