//! Decides what is kept of a pod, and what else it needs to start with no server. No I/O.

use serde_json::Value;

use crate::api::{self, Resource};
use crate::model::{Pod, VolumeSource};
use crate::node::prepare::{self, sources::Source};
use crate::node::{support, volumes};

/// One thing that can be kept. The first text is a namespace, or for a pod and a token the pod's uid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need<'a> {
    Node,
    Pod(&'a str),
    /// A ConfigMap or a Secret.
    Data(&'static Resource, &'a str, &'a str),
    /// With its audience and the seconds asked for.
    Token(&'a str, &'a str, i64),
    /// The volume that it is bound to.
    Claim(&'a str, &'a str),
    /// The Services that variables name. With no namespace, only the API server's.
    Links(&'a str),
    /// The Services that the node's own proxy routes.
    Routes(&'a str),
}

impl<'a> Need<'a> {
    pub fn links(pod: &'a Pod) -> Self {
        Self::Links(if pod.spec.enable_service_links == Some(false) { "" } else { &pod.metadata.namespace })
    }

    /// Stored in the file, and hashed for its name.
    pub fn key(self) -> String {
        match self {
            Self::Node => "Node".into(),
            Self::Pod(uid) => format!("Pod {uid}"),
            Self::Data(resource, namespace, name) => format!("{} {namespace}/{name}", resource.kind),
            Self::Token(uid, audience, seconds) => format!("Token {uid} {seconds} {audience}"),
            Self::Claim(namespace, name) => format!("Claim {namespace}/{name}"),
            Self::Links(namespace) => format!("Links {namespace}"),
            Self::Routes(namespace) => format!("Routes {namespace}"),
        }
    }
}

/// It may name one thing twice.
pub fn needs(pod: &Pod) -> Vec<Need<'_>> {
    let namespace = &pod.metadata.namespace;
    let (mut needs, mut sources) = (vec![Need::links(pod), Need::Routes(namespace)], Vec::new());
    for volume in pod.spec.volumes.iter().filter(|volume| support::is_mounted(pod, &volume.name)) {
        if let VolumeSource::PersistentVolumeClaim(claim) = &volume.source {
            needs.push(Need::Claim(namespace, &claim.claim_name));
        }
        for part in volumes::parts(volume).0 {
            match part {
                volumes::Part::Object { source, .. } => sources.push(source),
                volumes::Part::Token(wanted) => {
                    needs.push(Need::Token(&pod.metadata.uid, &wanted.audience, volumes::token_seconds(wanted)));
                }
                volumes::Part::Downward(_) => {}
            }
        }
    }
    for container in pod.all_containers() {
        sources.append(&mut prepare::env_sources(container));
    }
    for secret in pod.spec.image_pull_secrets.iter().filter(|secret| !secret.name.is_empty()) {
        sources.push(Source::Secret(&secret.name));
    }
    for source in sources {
        needs.push(match source {
            Source::ConfigMap(name) => Need::Data(&api::CONFIG_MAPS, namespace, name),
            Source::Secret(name) => Need::Data(&api::SECRETS, namespace, name),
        });
    }
    needs
}

/// The pod without what changes while it runs as before. `None` if it must not come back.
pub fn of_pod(pod: &Pod) -> Option<Value> {
    if pod.metadata.deletion_timestamp.is_some() || pod.status.phase.is_terminal() {
        return None;
    }
    let mut value = pod.to_value();
    value.as_object_mut()?.remove("status");
    let metadata = value["metadata"].as_object_mut()?;
    for field in ["resourceVersion", "finalizers"] {
        metadata.remove(field);
    }
    Some(value)
}

/// What pods get of a ConfigMap, a Secret or a PersistentVolume. Annotations are left out, since some change often.
pub fn of_object(mut object: Value) -> Value {
    let mut metadata = Value::Null;
    metadata["name"] = object["metadata"]["name"].clone();
    if let Some(group) = object["metadata"]["annotations"].get(volumes::GROUP_ANNOTATION) {
        metadata["annotations"][volumes::GROUP_ANNOTATION] = group.clone();
    }
    (object["metadata"], object["status"]) = (metadata, Value::Null);
    object
}
