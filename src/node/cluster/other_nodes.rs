//! Learns the other nodes' pod subnets and addresses, for as long as pods are on the built-in bridge.
//!
//! Unlike a `Feed`, it keeps only a few bytes of each Node even while it lists them, and all but gives up when refused.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use smol::Timer;
use smol::future::FutureExt;

use super::Cluster;
use super::subnet::Report;
use crate::api::events::Subject;
use crate::api::{Change, Failure, NODES, Reply, Retry, Selector, jitter};
use crate::model::Object;
use crate::net::OtherNode;
use crate::node::network::{Allocation, Wiring};
use crate::sys::clock::{Uptime, doubled};

/// Kubernetes' own limit.
const MAX_NODES: usize = 5000;
const FIRST_REFUSAL_DELAY: Duration = Duration::from_secs(10);
const MAX_REFUSAL_DELAY: Duration = Duration::from_secs(600);
/// A watch that ends sooner has failed.
const SOUND_WATCH: Duration = Duration::from_secs(1);
const WHAT: &str = "follow the other nodes";

/// `labels` selects the nodes. With `None`, no node gets a route.
pub async fn run(cluster: Rc<Cluster>, labels: Option<String>) {
    let Some(labels) = labels else { return publish(&cluster, &BTreeMap::new()) };
    let selector = Selector { labels, fields: format!("metadata.name!={}", cluster.name) };
    let (node, changes) = (&cluster.node, cluster.node.changes());
    let is_wanted = || {
        let plan = &node.facts().network;
        plan.wiring == Wiring::Bridge && matches!(plan.allocation, Allocation::Given(_))
    };
    loop {
        while !is_wanted() && changes.recv().await.is_ok() {}
        let unwanted = async { while is_wanted() && changes.recv().await.is_ok() {} };
        unwanted.or(persist(&cluster, &selector)).await;
    }
}

async fn persist(cluster: &Cluster, selector: &Selector) {
    let (mut retry, mut refusals) = (Retry::default(), 0);
    loop {
        let Err(failure) = follow(cluster, selector, &mut retry, &mut refusals).await;
        if !failure.is_refusal() || failure.code == Failure::GONE {
            retry.wait(WHAT, &failure).await;
            continue;
        }
        if refusals == 0 {
            let message = format!(
                "Pods cannot reach those of other nodes: {failure}. Let the group system:nodes list and watch nodes, \
                 or install a CNI network, or give --pod-routes=false."
            );
            cluster.node.events().warning(&Subject::node(&cluster.name), "NoPodRoutes", message);
        }
        let delay = doubled(FIRST_REFUSAL_DELAY, refusals, MAX_REFUSAL_DELAY);
        refusals = refusals.saturating_add(1);
        Timer::after(jitter(delay, 800, 1000)).await;
    }
}

async fn follow(
    cluster: &Cluster,
    selector: &Selector,
    retry: &mut Retry,
    refusals: &mut u32,
) -> Reply<std::convert::Infallible> {
    let (at, mut known, mut next, mut pages) = (NODES.all(), BTreeMap::new(), String::new(), 0..MAX_NODES);
    let mut version = loop {
        let page = cluster.api.list(&at, selector, &next).await?;
        page.items.iter().for_each(|node| _ = note(&mut known, node));
        next = page.next;
        if next.is_empty() || pages.next().is_none() {
            break page.version;
        }
    };
    publish(cluster, &known);
    loop {
        let (watch, since) = (cluster.api.watch(&at, selector, &version)?, Uptime::now());
        while let Some(change) = watch.next().await? {
            let (is_news, reached) = match change {
                Change::Bookmark(reached) => (false, reached),
                Change::Put(node) => (note(&mut known, &node), node.metadata.resource_version.clone()),
                Change::Deleted(node) => {
                    (known.remove(&node.metadata.name).is_some(), node.metadata.resource_version.clone())
                }
            };
            (version, *refusals) = (reached, 0);
            if is_news {
                publish(cluster, &known);
            }
        }
        if Uptime::now().since(since) < SOUND_WATCH {
            return Err(Failure::new(0, "the server ended the watch at once"));
        }
        retry.succeeded(WHAT);
    }
}

/// Whether that changed anything.
fn note(known: &mut BTreeMap<String, OtherNode>, node: &Object) -> bool {
    let (name, value) = (&node.metadata.name, node.to_value());
    let Report::Allocated(subnet) = Report::of(&value) else { return known.remove(name).is_some() };
    let listed = value["status"]["addresses"].as_array().into_iter().flatten();
    let addresses = listed.filter_map(|entry| entry["address"].as_str()?.parse().ok()).take(8).collect();
    let new = OtherNode { subnet, addresses };
    (known.len() < MAX_NODES || known.contains_key(name)) && known.insert(name.clone(), new.clone()) != Some(new)
}

fn publish(cluster: &Cluster, known: &BTreeMap<String, OtherNode>) {
    cluster.node.update_facts(|facts| facts.network.other_nodes = Some(known.values().cloned().collect()));
}
