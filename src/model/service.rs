//! A Service, as far as a pod's environment shows it.

use serde_json::Value;

use super::{FromJson, ObjectMeta, Protocol};
use crate::sys::Result;

views! {
    pub struct Service {
        metadata: ObjectMeta,
        spec: ServiceSpec,
    }

    pub struct ServiceSpec {
        /// Empty or `None` if the Service has no address.
        cluster_ip as "clusterIP": String,
        ports: Vec<ServicePort>,
    }

    pub struct ServicePort {
        name: String,
        protocol: Protocol,
        port: u16,
    }
}

impl Service {
    pub fn from_value(value: &Value) -> Result<Self> {
        Self::read(value)
    }

    pub fn has_cluster_ip(&self) -> bool {
        !matches!(self.spec.cluster_ip.as_str(), "" | "None")
    }
}
