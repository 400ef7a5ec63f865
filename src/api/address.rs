//! Names an object, or a collection of them, in the API.

use std::fmt::{self, Write};

#[derive(Debug, PartialEq, Eq)]
pub struct Resource {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

const fn resource(api_version: &'static str, kind: &'static str, plural: &'static str) -> Resource {
    Resource { api_version, kind, plural }
}

pub static CLAIMS: Resource = resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub static CONFIG_MAPS: Resource = resource("v1", "ConfigMap", "configmaps");
pub static EVENTS: Resource = resource("v1", "Event", "events");
pub static NAMESPACES: Resource = resource("v1", "Namespace", "namespaces");
pub static NODES: Resource = resource("v1", "Node", "nodes");
pub static PODS: Resource = resource("v1", "Pod", "pods");
pub static SECRETS: Resource = resource("v1", "Secret", "secrets");
pub static SERVICE_ACCOUNTS: Resource = resource("v1", "ServiceAccount", "serviceaccounts");
pub static SERVICES: Resource = resource("v1", "Service", "services");
pub static VOLUMES: Resource = resource("v1", "PersistentVolume", "persistentvolumes");
pub static DAEMON_SETS: Resource = resource("apps/v1", "DaemonSet", "daemonsets");
pub static DEPLOYMENTS: Resource = resource("apps/v1", "Deployment", "deployments");
pub static REPLICA_SETS: Resource = resource("apps/v1", "ReplicaSet", "replicasets");
pub static REVISIONS: Resource = resource("apps/v1", "ControllerRevision", "controllerrevisions");
pub static CRON_JOBS: Resource = resource("batch/v1", "CronJob", "cronjobs");
pub static JOBS: Resource = resource("batch/v1", "Job", "jobs");
pub static ENDPOINT_SLICES: Resource = resource("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
pub static LEASES: Resource = resource("coordination.k8s.io/v1", "Lease", "leases");
pub static SIGNING_REQUESTS: Resource =
    resource("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests");
pub static TOKEN_REVIEWS: Resource = resource("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
pub static ACCESS_REVIEWS: Resource =
    resource("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");

impl Resource {
    /// Empty for the core group.
    pub fn group(&self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// The collection across every namespace, or of a kind that has none.
    pub fn all(&'static self) -> Address {
        self.within("")
    }

    pub fn within(&'static self, namespace: &str) -> Address {
        Address { resource: self, namespace: namespace.into(), name: None, subresource: "" }
    }

    /// `namespace` is empty for a kind that has none.
    pub fn named(&'static self, namespace: &str, name: &str) -> Address {
        Address { name: Some(name.into()), ..self.within(namespace) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub resource: &'static Resource,
    pub namespace: String,
    pub name: Option<String>,
    pub subresource: &'static str,
}

impl Address {
    pub fn sub(self, subresource: &'static str) -> Self {
        Self { subresource, ..self }
    }

    /// The URL path, or `None` if a name could not be one segment of it.
    pub(super) fn path(&self) -> Option<String> {
        let segment = |name: &str| (!matches!(name, "" | "." | "..") && !name.contains('/')).then(|| escape(name));
        let Resource { api_version, plural, .. } = self.resource;
        let mut path = format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" });
        if !self.namespace.is_empty() {
            path = format!("{path}/namespaces/{}", segment(&self.namespace)?);
        }
        path = format!("{path}/{plural}");
        if let Some(name) = &self.name {
            path = format!("{path}/{}", segment(name)?);
        }
        if !self.subresource.is_empty() {
            path = format!("{path}/{}", self.subresource);
        }
        Some(path)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            None => out.write_str(self.resource.plural),
            Some(name) if self.namespace.is_empty() => write!(out, "{} {name}", self.resource.kind),
            Some(name) => write!(out, "{} {}/{name}", self.resource.kind, self.namespace),
        }
    }
}

/// Percent-encodes text for a path segment or a query value.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            escaped.push(char::from(byte));
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment() {
        for (address, want) in [
            (PODS.all(), Some("/api/v1/pods")),
            (NODES.named("", "n").sub("status"), Some("/api/v1/nodes/n/status")),
            (LEASES.within("x"), Some("/apis/coordination.k8s.io/v1/namespaces/x/leases")),
            (SECRETS.named("x", "a?b c"), Some("/api/v1/namespaces/x/secrets/a%3Fb%20c")),
            (SECRETS.named("x", ""), None),
            (SECRETS.named("x", "../y"), None),
            (SECRETS.named("..", "y"), None),
        ] {
            assert_eq!(address.path().as_deref(), want, "{address}");
        }
    }
}
