//! The `api` source: the pods bound to this node go to the ledger, and all but mirrors to the config merge.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;

use super::{Cluster, status_patch};
use crate::api::events::Subject;
use crate::api::{Feed, PODS, Selector, Update};
use crate::config::{Op, Source};
use crate::model::{CONFIG_MIRROR, Object, Pod};
use crate::sys::Error;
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
        cluster.unlisted.close();
        if op == Op::Set || !pods.is_empty() {
            cluster.node.objects().kept().iter().for_each(|kept| kept.follow(op, &pods));
            source.send(op, pods).await;
        }
        cluster.ledger_changed.ring();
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
        } else {
            ledger.seen(metadata, &value["status"], Uptime::now());
        }
        if metadata.annotations.contains_key(CONFIG_MIRROR) {
            continue;
        }
        let held = || {
            let mut views = cluster.node.pods().into_iter();
            views.find(|view| !view.pod.is_static() && view.pod.metadata.uid == metadata.uid).map(|view| view.pod)
        };
        let (pod, fault) = read(value, op, &held);
        if let Some(error) = fault {
            let outcome = if pod.is_some() { "it keeps the spec that it had" } else { "it does not run" };
            let message = format!("This version of coracle cannot read the pod, so {outcome}: {error}");
            cluster.node.events().warning(&Subject::object(&object), "FailedValidation", message);
        }
        pods.extend(pod.map(Arc::new));
    }
    pods
}

/// A newer server may send a value that has no meaning here. A pod that the node already has then keeps its
/// `held` spec, and still follows its metadata, so that it neither stops nor misses its deletion.
fn read(mut value: Value, op: Op, held: &dyn Fn() -> Option<Arc<Pod>>) -> (Option<Pod>, Option<Error>) {
    if let Ok(pod) = Pod::from_value(&value) {
        return (Some(pod), None);
    }
    value["status"] = status_patch::readable(&value["status"]);
    if op == Op::Remove {
        value["spec"] = Value::Null;
    }
    let fault = match Pod::from_value(&value) {
        Ok(pod) => return (Some(pod), None),
        Err(fault) => fault,
    };
    let kept = held().and_then(|held| {
        value["spec"] = held.to_value()["spec"].take();
        Pod::from_value(&value).ok()
    });
    (kept, Some(fault))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Phase;

    #[test]
    fn a_version_that_cannot_be_read_stops_nothing_and_hides_no_deletion() {
        let first = json!({"metadata": {"name": "a"}, "spec": {"containers": [{"name": "main"}]}});
        let held = Arc::new(Pod::from_value(&first).unwrap());

        let mut later = first;
        later["status"] = json!({"phase": "Failed", "qosClass": "FromTheFuture"});
        let (pod, fault) = read(later.clone(), Op::Set, &|| None);
        assert!(pod.unwrap().status.phase == Phase::Failed && fault.is_none());

        later["spec"]["ephemeralContainers"] = json!([{"name": "debug", "imagePullPolicy": "FromTheFuture"}]);
        later["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into();
        let (pod, fault) = read(later.clone(), Op::Set, &|| Some(held.clone()));
        assert!(pod.is_some_and(|pod| pod.spec == held.spec && pod.metadata.deletion_timestamp.is_some()));
        assert!(fault.unwrap().to_string().contains("imagePullPolicy"));

        assert!(matches!(read(later.clone(), Op::Set, &|| None), (None, Some(_))));
        assert!(matches!(read(later, Op::Remove, &|| None), (Some(_), None)));
    }
}
