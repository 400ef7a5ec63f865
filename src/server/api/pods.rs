//! A pod's log, exec, attach and port-forward: from the stored pod to the one that the node runs.

use std::rc::Rc;

use super::tree;
use crate::api::{Address, Failure, Reply};
use crate::model::{CONFIG_MIRROR, Phase, Pod};
use crate::node::cluster::mirror;
use crate::node::{Node, PodView};
use crate::server::http::{Request, Response, TEXT};
use crate::server::routes;
use crate::server::streams::command::Wanted;
use crate::store::Store;

pub async fn answer(node: &Rc<Node>, store: &Store, at: Address, request: &Request) -> Reply<Response> {
    let action = at.subresource;
    let pod = Pod::from_value(&tree(&store.read(&at.sub(""))?))?;
    let (name, host) = (&pod.metadata.name, &pod.spec.node_name);
    let container = if action == "portforward" { "" } else { container(&pod, request)? };
    let Some(view) = running(node, &pod) else {
        let message = match action {
            "log" if host.is_empty() => return Ok(Response::Whole(TEXT, Vec::new())),
            _ if host.is_empty() => format!("pod {name} does not have a host assigned"),
            _ if *host != node.facts().name => format!("pod {name} is assigned to {host}, which is not this node"),
            "log" if pod.status.phase == Phase::Pending => {
                format!("container {container:?} in pod {name:?} is waiting to start: ContainerCreating")
            }
            _ => format!("pod {name} is not running"),
        };
        return Err(Failure::new(Failure::BAD_REQUEST, message));
    };
    let on = |parameter| request.switch(parameter);
    let wanted = Wanted { stdin: on("stdin"), stdout: on("stdout"), stderr: on("stderr"), tty: on("tty") };
    Ok(match action {
        "log" => routes::logs(node, &view, container, request).await,
        "portforward" => routes::port_forward(node, view, "ports", request),
        _ => routes::join(node, &view, container, action == "exec", wanted, request),
    }?)
}

/// An earlier pod of the same name may still be stopping. A mirror stands for its static pod.
fn running(node: &Node, pod: &Pod) -> Option<PodView> {
    let (wanted, mirrored) = (&pod.metadata, pod.metadata.annotation(CONFIG_MIRROR));
    node.pods().into_iter().find(|view| {
        let found = &view.pod.metadata;
        let is_same = found.uid == wanted.uid || (!mirrored.is_empty() && mirror::hash(&view.pod) == mirrored);
        is_same && found.namespace == wanted.namespace && found.name == wanted.name
    })
}

fn container<'a>(pod: &'a Pod, request: &'a Request) -> Reply<&'a str> {
    let name = &pod.metadata.name;
    let message = match (request.parameter("container").unwrap_or_default(), &pod.spec.containers[..]) {
        ("", [only]) => return Ok(&only.name),
        ("", _) => {
            let names: Vec<&str> = pod.all_containers().map(|container| container.name.as_str()).collect();
            format!("a container name must be specified for pod {name}, choose one of: [{}]", names.join(" "))
        }
        (asked, _) if pod.container(asked).is_some() => return Ok(asked),
        (asked, _) => format!("container {asked} is not valid for pod {name}"),
    };
    Err(Failure::new(Failure::BAD_REQUEST, message))
}
