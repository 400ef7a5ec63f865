//! The `api` source: the pods bound to this node go to the ledger, and all but mirrors to the config merge.

use std::rc::Rc;
use std::sync::Arc;

use super::Cluster;
use crate::api::events::Subject;
use crate::api::{Feed, PODS, Selector, Update};
use crate::config::{Op, Source};
use crate::model::{CONFIG_MIRROR, Object, Pod};
use crate::sys::clock::Uptime;

pub async fn run(cluster: Rc<Cluster>, source: Source) {
    // Admission judges a pod by the Node's labels and taints.
    cluster.registered().await;
    let mut feed = Feed::new(cluster.api.clone(), PODS.all(), Selector::field("spec.nodeName", &cluster.name));
    loop {
        let (op, objects) = match feed.next().await {
            Update::Listed(objects) => (Op::Set, objects),
            Update::Put(object) => (Op::Update, vec![object]),
            Update::Deleted(object) => (Op::Remove, vec![object]),
        };
        let pods = record(&cluster, op, objects);
        if op == Op::Set || !pods.is_empty() {
            source.send(op, pods).await;
        }
        cluster.ledger_changed.raise();
    }
}

/// Gives the pods that the node may run.
fn record(cluster: &Cluster, op: Op, objects: Vec<Object>) -> Vec<Arc<Pod>> {
    let (mut ledger, mut pods) = (cluster.ledger.borrow_mut(), Vec::new());
    if op == Op::Set {
        ledger.listed(&objects);
    }
    for object in objects {
        let (value, metadata) = (object.to_value(), &object.metadata);
        if op == Op::Remove {
            ledger.gone(metadata);
        } else if ledger.seen(metadata, &value["status"], Uptime::now()) {
            cluster.node.objects().note_new_pod();
        }
        if metadata.annotations.contains_key(CONFIG_MIRROR) {
            continue;
        }
        match Pod::from_value(&value) {
            Ok(pod) => pods.push(Arc::new(pod)),
            Err(error) => {
                let message = format!("This version of coracle cannot read the pod: {error}");
                cluster.node.events().warning(&Subject::object(&object), "FailedValidation", message);
            }
        }
    }
    pods
}
