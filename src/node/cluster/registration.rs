//! Keeps the Node object in being and its status true, and the node's facts in step with it.

use std::rc::Rc;
use std::time::Duration;

use async_channel::Sender;
use serde_json::{Map, Value, json};
use smol::future::FutureExt;

use super::conditions::{self, Condition, NO_NETWORK};
use super::subnet::Report;
use super::{Cluster, Settings, node_status};
use crate::api::events::Subject;
use crate::api::{Failure, Feed, NODES, Reply, Retry, Selector, Update};
use crate::model::{FromJson, Object, StringMap, ToJson};
use crate::node::machine;
use crate::node::network::Wiring;
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::lock;
use crate::sys::task::spawn;
use crate::sys::tick::next_tick;

/// The lease shows that the node is alive. This only keeps `lastHeartbeatTime` from misleading people.
const HEARTBEAT: Duration = Duration::from_secs(300);
/// Whoever keeps undoing the status gets an answer no more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

struct Registration {
    cluster: Rc<Cluster>,
    settings: Settings,
    system_info: Value,
    served: Option<Object>,
    last_write: Uptime,
}

pub async fn run(cluster: Rc<Cluster>, settings: Settings, subnet: Sender<Report>) {
    let (node, changes) = (cluster.node.clone(), cluster.node.changes());
    let system_info = machine::system_info();
    let (news, latest) = async_channel::bounded(1);
    let _following = spawn(follow(cluster.clone(), news, subnet));
    let served = latest.recv().await.ok().flatten();
    let mut own = Registration { cluster, settings, system_info, served, last_write: Uptime::default() };
    let mut retry = Retry::default();
    loop {
        if let Ok(served) = latest.try_recv() {
            own.served = served;
        }
        let facts = node.facts();
        let mut conditions = conditions::under(facts.pressure);
        if matches!(facts.network.wiring, Wiring::AwaitingCni(_)) {
            conditions[3] = NO_NETWORK;
        }
        match own.reconcile(&conditions).await {
            Err(failure) => retry.wait("update the Node", &failure).await,
            Ok(Some(written)) => {
                own.served = Some(written);
                smol::Timer::after(MIN_INTERVAL).await;
            }
            Ok(None) => {
                retry.succeeded("update the Node");
                let from_server = async { own.served = latest.recv().await.ok().flatten() };
                let from_node = async { while Rc::ptr_eq(&facts, &node.facts()) && changes.recv().await.is_ok() {} };
                let heartbeat = async {
                    while Uptime::now() < own.last_write + HEARTBEAT {
                        next_tick().await;
                    }
                };
                from_server.or(from_node).or(heartbeat).await;
            }
        }
    }
}

/// A task of its own, so that no write delays a label on which the scheduler is already placing pods.
async fn follow(cluster: Rc<Cluster>, news: Sender<Option<Object>>, subnet: Sender<Report>) {
    let mut feed = Feed::new(cluster.api.clone(), NODES.all(), Selector::field("metadata.name", &cluster.name));
    let mut reported = None;
    loop {
        let served = match feed.next().await {
            Update::Listed(mut nodes) => nodes.pop(),
            Update::Put(node) => Some(node),
            Update::Deleted(_) => None,
        };
        *lock(&cluster.uid) = served.as_ref().map(|node| node.metadata.uid.clone()).unwrap_or_default();
        cluster.ledger_changed.ring();
        if let Some(served) = &served {
            let value = served.to_value();
            cluster.node.update_facts(|facts| {
                facts.labels = served.metadata.labels.clone();
                facts.taints = Vec::read(&value["spec"]["taints"]).unwrap_or_default();
                facts.set_extended(node_status::extended_resources(&value["status"]));
            });
            super::offline::keep_facts(&cluster.node);
            let report = Report::of(&value);
            if reported.replace(report) != Some(report) {
                let _ = subnet.force_send(report);
            }
            if stale_labels(&cluster.name, &served.metadata.labels).is_empty() {
                cluster.unregistered.close();
            }
        }
        let _ = news.force_send(served);
    }
}

impl Registration {
    /// Makes at most one write, and gives its result if that may call for another.
    async fn reconcile(&mut self, conditions: &[Condition]) -> Reply<Option<Object>> {
        let Cluster { node, name, api, .. } = &*self.cluster;
        let mut wanted = node_status::describe(&node.facts(), self.settings.port, &self.system_info);
        let served = self.served.as_ref().map(Object::to_value).unwrap_or_default();
        let heartbeat = node_status::heartbeat(conditions, &served["status"], Timestamp::now());
        let news = conditions.iter().filter(|condition| node_status::is_news(condition, &served["status"]));
        let written = if let Some(object) = &self.served {
            let labels = stale_labels(name, &object.metadata.labels);
            if !labels.is_empty() {
                let patch = json!({"metadata": {"labels": Value::from(labels)}});
                return api.patch(&NODES.named("", name), &patch).await.map(Some);
            }
            let mut changes = node_status::changes(&wanted, &served["status"]);
            let is_routine = changes.is_empty() && news.clone().next().is_none();
            if is_routine && Uptime::now() < self.last_write + HEARTBEAT {
                return Ok(None);
            }
            changes.insert("conditions".into(), heartbeat);
            let (at, patch) = (NODES.named("", name).sub("status"), json!({"status": Value::from(changes)}));
            // The watch brings the result anyway. The long way learns the reason for a failure.
            if is_routine && api.patch_briefly(&at, &patch).await.is_ok() {
                self.last_write = Uptime::now();
                return Ok(None);
            }
            api.patch(&at, &patch).await?
        } else {
            wanted["conditions"] = heartbeat;
            let mut object = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name.as_str()}});
            object["metadata"]["labels"] = self.cluster.labels.to_value();
            object["spec"]["taints"] = self.settings.taints.to_value();
            object["status"] = wanted;
            match api.create(&NODES.all(), &object).await {
                Err(Failure { code: Failure::CONFLICT, .. }) => return api.get(&NODES.named("", name)).await.map(Some),
                created => created.inspect(|_| log::info!("registered as node {name}"))?,
            }
        };
        self.last_write = Uptime::now();
        for Condition { event, .. } in news {
            node.events().normal(&Subject::node(name), event, format!("Node {name} status is now: {event}"));
        }
        Ok(Some(written))
    }
}

/// A Node that exists gets only the labels that describe the machine.
fn stale_labels(name: &str, served: &StringMap) -> Map<String, Value> {
    let mut stale = Map::new();
    for (key, value) in machine::labels(name) {
        // Volumes may be tied to a host name label that someone has changed on purpose.
        if served.get(&key).is_none_or(|found| *found != value && !key.ends_with("/hostname")) {
            stale.insert(key, value.into());
        }
    }
    stale
}
