//! After a reboot with no server, routes the Services of the kept pods' namespaces to this node's own pods.
//!
//! No endpoint is kept: local ones get new addresses with the reboot, and others change too often for a card.

use std::rc::Rc;

use serde_json::{Value, json};

use super::Inbox;
use super::objects::Known;
use crate::api::Update;
use crate::control::endpoints;
use crate::model::{Object, ToJson, items};
use crate::node::kept::Need;
use crate::node::{Node, PodView};

fn namespaces(pods: &[PodView]) -> Vec<&str> {
    let mut found = Vec::new();
    for view in pods.iter().filter(|view| !view.pod.is_static()) {
        if !found.contains(&&*view.pod.metadata.namespace) {
            found.push(&view.pod.metadata.namespace);
        }
    }
    found
}

/// Keeps the Services that could lead to a pod here. `kept_for` holds the namespaces that are up to date.
pub fn keep(node: &Node, known: &Known, kept_for: &mut Vec<String>) {
    let Some(kept) = node.objects().kept() else { return };
    let pods = node.pods();
    let namespaces = namespaces(&pods);
    kept_for.retain(|namespace| namespaces.contains(&&**namespace) && kept.has(Need::Routes(namespace)));
    for namespace in namespaces {
        if kept_for.iter().any(|done| done == namespace) {
            continue;
        }
        let within = known.services.values().filter(|it| it.namespace == namespace && !it.has_other_proxy);
        let services = within.filter(|it| !it.spec.selector.is_empty() && it.cluster_ip().is_some()).map(|it| {
            let mut service = json!({"kind": "Service", "metadata": {"namespace": namespace, "name": &*it.name}});
            (service["spec"], service["status"]["loadBalancer"]["ingress"]) =
                (it.spec.to_value(), it.ingress.to_value());
            service
        });
        kept.put(Need::Routes(namespace), &services.collect());
        kept_for.push(namespace.into());
    }
}

/// Feeds the inbox until the server does.
pub async fn stand_in(node: Rc<Node>, inbox: Rc<Inbox>) {
    let Some(kept) = node.objects().kept() else { return };
    kept.was_silent().await;
    let (changes, mut last) = (node.changes(), (Vec::new(), Vec::new()));
    loop {
        let (pods, mut services) = (node.pods(), Vec::new());
        for namespace in namespaces(&pods) {
            let list = kept.get(Need::Routes(namespace)).await.unwrap_or_default();
            services.extend(items(&list).iter().filter_map(|service| Object::from_value(service).ok()));
        }
        let [has_services, has_slices] = inbox.is_served.get();
        if has_slices {
            return;
        }
        let next = (local_slices(&services, &pods), services);
        if next != last {
            let mut known = inbox.known.borrow_mut();
            known.update_slices(Update::Listed(next.0.clone()));
            if !has_services {
                known.update_services(Update::Listed(next.1.clone()));
            }
            inbox.changed.set(true);
            node.gate.asked.ring();
            last = next;
        }
        let _ = changes.recv().await;
    }
}

fn local_slices(services: &[Object], views: &[PodView]) -> Vec<Object> {
    let (mut pods, mut slices) = (Vec::new(), Vec::new());
    for view in views {
        let mut pod: Value = view.pod.to_value();
        pod["status"] = view.status.to_value();
        pods.extend(Object::from_value(&pod).ok());
    }
    for service in services {
        let mut near = pods.iter().filter(|pod| pod.metadata.namespace == service.metadata.namespace);
        for (_, slice) in endpoints::slices(service, &mut near) {
            slices.extend(Object::from_value(&slice).ok());
        }
    }
    slices
}
