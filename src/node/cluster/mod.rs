//! Makes this machine a node of a cluster: its credentials, Node object and lease, its pods, their status,
//! mirrors and events.
//!
//! Each job is a task that outlasts every failure of the API server. None of them is needed to run a pod.

mod conditions;
mod credentials;
mod events;
mod lease;
mod ledger;
mod mirror;
mod node_status;
mod publisher;
mod registration;
mod serving;
mod signing;
mod source;
mod status_patch;
mod subnet;

use std::cell::RefCell;
use std::rc::Rc;

pub use credentials::Credentials;
use ledger::Ledger;
use serde_json::{Value, json};
pub use serving::ServingCertificate;
use subnet::Subnet;

use super::Node;
use super::bell::Bell;
use crate::api::events::Subject;
use crate::api::{Api, Remote};
use crate::config::Source;
use crate::model::Taint;
use crate::net::Cidr;
use crate::sys::task::{Task, spawn};

pub struct Settings {
    /// For a Node that does not exist yet.
    pub taints: Vec<Taint>,
    /// For as long as the cluster has allocated none.
    pub fallback_pod_cidr: Cidr,
    /// Where the node's HTTPS server listens.
    pub port: u16,
    /// If the cluster is to sign that server's certificate.
    pub serving: Option<ServingCertificate>,
}

/// What the tasks share.
struct Cluster {
    node: Rc<Node>,
    name: String,
    api: Rc<dyn Api>,
    /// Empty while there is no Node object.
    uid: RefCell<String>,
    /// Closed once the Node's labels and taints are among the facts.
    unregistered: Bell,
    ledger: RefCell<Ledger>,
    /// Wakes the publisher.
    ledger_changed: Bell,
    /// Wakes the event sender.
    ledger_reviewed: Bell,
}

impl Cluster {
    async fn registered(&self) {
        self.unregistered.rung().await;
    }

    /// An owner reference to the Node, if there is one.
    fn owner(&self) -> Option<Value> {
        let uid = self.uid.borrow();
        (!uid.is_empty())
            .then(|| json!({"apiVersion": "v1", "kind": "Node", "name": self.name.as_str(), "uid": uid.as_str()}))
    }
}

/// Returns at once, without touching the network.
pub fn start(node: Rc<Node>, credentials: Credentials, source: Source, mut settings: Settings) -> Vec<Task> {
    let remote: Remote = credentials.remote();
    let name = node.facts().name.clone();
    node.events().normal(&Subject::node(&name), "Starting", "Starting coracle.".into());
    let subnet = Subnet::restore(&node, settings.fallback_pod_cidr);
    let cluster = Rc::new(Cluster {
        node,
        name,
        api: Rc::new(remote.clone()),
        uid: RefCell::default(),
        unregistered: Bell::default(),
        ledger: RefCell::default(),
        ledger_changed: Bell::default(),
        ledger_reviewed: Bell::default(),
    });
    let (reports, subnet_task) = subnet.follow(cluster.node.clone());
    let member = async move {
        credentials.obtain().await;
        let node = cluster.node.clone();
        let _serving = settings.serving.take().map(|own| spawn(serving::run(cluster.clone(), remote.clone(), own)));
        let _tasks = [
            spawn(registration::run(cluster.clone(), settings, reports)),
            spawn(lease::run(cluster.clone(), remote.reserved())),
            spawn(source::run(cluster.clone(), source)),
            spawn(publisher::run(cluster.clone())),
            spawn(events::run(cluster)),
            spawn(async move { node.objects().follow_services().await }),
        ];
        credentials.maintain().await;
    };
    vec![subnet_task, spawn(member)]
}

/// Sleeps until a deadline, or for ever if there is none.
async fn sleep_until(deadline: Option<crate::sys::clock::Uptime>) {
    deadline.map_or_else(smol::Timer::never, |deadline| deadline.timer()).await;
}

/// A list that takes the place of the server's in a strategic merge patch, where it would otherwise be merged.
fn replacing(mut list: Value) -> Value {
    if let Some(items) = list.as_array_mut() {
        items.push(json!({"$patch": "replace"}));
    }
    list
}
