//! Carries out the writes that the ledger asks for: pod status, final deletions and mirrors.

use std::rc::Rc;

use serde_json::json;
use smol::future::FutureExt;

use super::ledger::{Action, Local, Write};
use super::{Cluster, mirror};
use crate::api::{Failure, PODS, Reply, create_with_namespace};
use crate::model::Object;
use crate::sys::clock::{Uptime, sleep_until};
use crate::sys::task::{Task, spawn};

pub async fn run(cluster: Rc<Cluster>) {
    let (changes, mut under_way) = (cluster.node.changes(), Vec::<Task>::new());
    loop {
        let registered = cluster.has_node();
        let (writes, next) = {
            let local = Local { views: &cluster.node.borrow_pods(), seen_all: cluster.node.seen_all(), registered };
            cluster.ledger.borrow_mut().review(&local, Uptime::now())
        };
        cluster.ledger_reviewed.ring();
        if cluster.ledger.borrow().is_caught_up() {
            cluster.unpublished.close();
        }
        under_way.retain(|task| !task.is_finished());
        for write in writes {
            let cluster = cluster.clone();
            under_way.push(spawn(async move {
                let reply = send(&cluster, &write).await;
                cluster.ledger.borrow_mut().finished(write, reply, Uptime::now());
                cluster.ledger_changed.ring();
            }));
        }
        cluster.ledger_changed.rung().or(async { _ = changes.recv().await }).or(sleep_until(next)).await;
    }
}

/// The uid keeps a write from reaching another pod that has since taken the name.
async fn send(cluster: &Cluster, Write { at, uid, action, .. }: &Write) -> Reply<Option<Object>> {
    match action {
        Action::Status { patch, .. } => {
            let mut body = json!({"metadata": {"uid": uid.as_str()}});
            body["status"] = patch.clone();
            cluster.api.patch(&at.clone().sub("status"), &body).await.map(Some)
        }
        Action::Delete => {
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid.as_str()}});
            cluster.api.delete(at, &options).await.map(|()| None)
        }
        Action::Mirror(pod) => {
            let owner = cluster.owner().ok_or_else(|| Failure::new(0, "the Node has been deleted"))?;
            let (pods, mirror) = (PODS.within(&at.namespace), mirror::of(pod, owner));
            if cluster.is_embedded {
                return create_with_namespace(&*cluster.api, &pods, &mirror).await.map(Some);
            }
            cluster.api.create(&pods, &mirror).await.map(Some)
        }
    }
}
