//! The kinds that the store serves, and what sets each apart.

use crate::api::{self, Address, Failure, Reply, Resource};

pub struct Kind {
    pub resource: &'static Resource,
    pub namespaced: bool,
    pub short_names: &'static [&'static str],
    pub categories: &'static [&'static str],
    /// Those that the store answers itself. Logs, streams and the proxy are the server's.
    pub subresources: &'static [&'static str],
    /// What a field selector may name besides `metadata.*`, between spaces. `NAME=PATH` reads another path.
    pub(super) fields: &'static str,
    pub(super) lasting: Lasting,
    /// Changes to these top-level fields, between spaces, raise `metadata.generation`.
    pub(super) generation: &'static str,
    /// The status of a new object, as JSON, or empty for a kind that has none.
    pub(super) first_status: &'static str,
}

/// How much of a status that is written inside the process goes to disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lasting {
    All,
    /// These fields, between spaces.
    Only(&'static str),
    /// All of it once the pod has finished, and none before.
    WhenFinished,
}

const PLAIN: Kind = Kind {
    resource: &api::SECRETS,
    namespaced: true,
    short_names: &[],
    categories: &[],
    subresources: &[],
    fields: "",
    lasting: Lasting::All,
    generation: "",
    first_status: "",
};
const WITH_STATUS: Kind = Kind { subresources: &["status"], first_status: "{}", ..PLAIN };
const WORKLOAD: Kind = Kind { categories: &["all"], generation: "spec", ..WITH_STATUS };

pub static KINDS: [Kind; 17] = [
    Kind { resource: &api::CONFIG_MAPS, short_names: &["cm"], ..PLAIN },
    Kind {
        resource: &api::EVENTS,
        short_names: &["ev"],
        fields: "involvedObject.kind involvedObject.namespace involvedObject.name involvedObject.uid \
                 involvedObject.apiVersion involvedObject.resourceVersion involvedObject.fieldPath reason \
                 reportingComponent source=source.component type",
        ..PLAIN
    },
    Kind {
        resource: &api::NAMESPACES,
        namespaced: false,
        short_names: &["ns"],
        subresources: &["finalize", "status"],
        fields: "status.phase",
        first_status: r#"{"phase":"Active"}"#,
        ..PLAIN
    },
    Kind {
        resource: &api::NODES,
        namespaced: false,
        short_names: &["no"],
        fields: "spec.unschedulable",
        lasting: Lasting::Only(""),
        ..WITH_STATUS
    },
    Kind { resource: &api::CLAIMS, short_names: &["pvc"], first_status: r#"{"phase":"Pending"}"#, ..WITH_STATUS },
    Kind {
        resource: &api::VOLUMES,
        namespaced: false,
        short_names: &["pv"],
        first_status: r#"{"phase":"Pending"}"#,
        ..WITH_STATUS
    },
    Kind {
        resource: &api::PODS,
        short_names: &["po"],
        subresources: &["binding", "ephemeralcontainers", "eviction", "status"],
        fields: "spec.nodeName spec.host=spec.nodeName spec.restartPolicy spec.schedulerName spec.serviceAccountName \
                 spec.hostNetwork status.phase status.podIP status.podIPs=none status.nominatedNodeName",
        lasting: Lasting::WhenFinished,
        first_status: r#"{"phase":"Pending"}"#,
        ..WORKLOAD
    },
    Kind { resource: &api::SECRETS, fields: "type", ..PLAIN },
    Kind { resource: &api::SERVICE_ACCOUNTS, short_names: &["sa"], subresources: &["token"], ..PLAIN },
    Kind {
        resource: &api::SERVICES,
        short_names: &["svc"],
        categories: &["all"],
        fields: "spec.clusterIP spec.type",
        first_status: r#"{"loadBalancer":{}}"#,
        ..WITH_STATUS
    },
    Kind { resource: &api::REVISIONS, ..PLAIN },
    Kind {
        resource: &api::DAEMON_SETS,
        short_names: &["ds"],
        lasting: Lasting::Only("collisionCount"),
        first_status: r#"{"currentNumberScheduled":0,"desiredNumberScheduled":0,
            "numberMisscheduled":0,"numberReady":0}"#,
        ..WORKLOAD
    },
    Kind {
        resource: &api::DEPLOYMENTS,
        short_names: &["deploy"],
        subresources: &["scale", "status"],
        lasting: Lasting::Only("collisionCount"),
        generation: "spec metadata.annotations",
        ..WORKLOAD
    },
    Kind {
        resource: &api::REPLICA_SETS,
        short_names: &["rs"],
        subresources: &["scale", "status"],
        lasting: Lasting::Only(""),
        first_status: r#"{"replicas":0}"#,
        ..WORKLOAD
    },
    Kind {
        resource: &api::CRON_JOBS,
        short_names: &["cj"],
        lasting: Lasting::Only("lastScheduleTime lastSuccessfulTime"),
        ..WORKLOAD
    },
    Kind {
        resource: &api::JOBS,
        fields: "status.successful=status.succeeded",
        lasting: Lasting::Only(
            "completedIndexes completionTime conditions failed failedIndexes startTime succeeded \
             uncountedTerminatedPods",
        ),
        ..WORKLOAD
    },
    Kind { resource: &api::ENDPOINT_SLICES, generation: "addressType endpoints ports metadata.labels", ..PLAIN },
];

impl Kind {
    pub fn of(resource: &Resource) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.is(resource))
    }

    /// The kind that an object or an owner reference names, if it is served.
    pub fn named(api_version: &str, name: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.resource.kind == name && kind.resource.api_version == api_version)
    }

    /// The kind at an address, if the store serves such an address.
    pub(super) fn at(at: &Address) -> Reply<&'static Self> {
        let serves = |kind: &&Self| {
            (kind.namespaced || at.namespace.is_empty())
                && (at.subresource.is_empty() || kind.subresources.contains(&at.subresource))
        };
        let unserved = || format!("the server could not find the requested resource: {at} {}", at.subresource);
        Self::of(at.resource).filter(serves).ok_or_else(|| Failure::new(Failure::NOT_FOUND, unserved().trim_end()))
    }

    /// Its place in `KINDS`.
    pub(super) fn index(&self) -> usize {
        KINDS.iter().position(|kind| kind.is(self.resource)).unwrap_or(0)
    }

    pub(super) fn is(&self, resource: &Resource) -> bool {
        std::ptr::eq(self.resource, resource)
    }
}
