//! The kubelet's routes for pods, for a caller who has already been let in.

use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::http::{Chunks, JSON, Refusal, Request, Response};
use super::streams::command::{self, Kind, Start, Wanted};
use super::streams::forward;
use crate::model::{ContainerStatus, ToJson};
use crate::node::{ContainerView, Node, PodView};
use crate::runtime::ExecSpec;
use crate::runtime::logs::{LogOptions, Reader};
use crate::sys::clock::Timestamp;
use crate::sys::task::Boxed;
use crate::sys::{Error, Result};

pub async fn answer(node: &Rc<Node>, request: &Request) -> Result<Response, Refusal> {
    match (request.method.as_str(), &request.path()[..]) {
        ("GET", ["pods"]) => Ok(list("PodList", &mut node.pods().iter().map(with_status))),
        ("GET", ["containerLogs", namespace, pod, container]) => {
            logs(node, &find(node, namespace, pod)?, container, request).await
        }
        ("GET" | "POST", [verb @ ("exec" | "attach"), namespace, pod, container]) => {
            let on = |parameter| request.parameter(parameter) == Some("1");
            let wanted = Wanted { stdin: on("input"), stdout: on("output"), stderr: on("error"), tty: on("tty") };
            join(node, &find(node, namespace, pod)?, container, *verb == "exec", wanted, request)
        }
        ("GET" | "POST", ["portForward", namespace, pod]) => {
            port_forward(node, find(node, namespace, pod)?, "port", request)
        }
        (method, ["pods"] | ["containerLogs" | "exec" | "attach", _, _, _] | ["portForward", _, _]) => {
            Err(Refusal::new(405, format!("this route does not take {method}")))
        }
        _ => Err(Refusal::new(404, "404 page not found")),
    }
}

/// Only one item is a tree of values at a time.
pub fn list(kind: &str, items: &mut dyn Iterator<Item = Value>) -> Response {
    let mut json = format!(r#"{{"kind":"{kind}","apiVersion":"v1","metadata":{{}},"items":["#);
    for (index, item) in items.enumerate() {
        json.push_str(if index == 0 { "" } else { "," });
        json.push_str(&item.to_string());
    }
    json.push_str("]}\n");
    Response::Whole(JSON, json.into_bytes())
}

fn with_status(view: &PodView) -> Value {
    let mut pod = view.pod.to_value();
    pod["status"] = view.status.to_value();
    if let Some(deadline) = view.runtime.removed_by.filter(|_| view.pod.metadata.deletion_timestamp.is_none()) {
        pod["metadata"]["deletionTimestamp"] = deadline.to_value();
    }
    pod
}

fn find(node: &Node, namespace: &str, name: &str) -> Result<PodView, Refusal> {
    node.pod(namespace, name).ok_or_else(|| Refusal::new(404, format!("pod {name:?} does not exist")))
}

fn latest_run<'a>(view: &'a PodView, container: &str) -> Option<&'a ContainerView> {
    view.runtime.containers.iter().find(|run| run.name == container)
}

fn no_container(view: &PodView, name: &str) -> Refusal {
    Refusal::new(404, format!("container {name:?} not found in pod {:?}", view.pod.metadata.name))
}

pub async fn logs(node: &Node, view: &PodView, name: &str, request: &Request) -> Result<Response, Refusal> {
    view.pod.container(name).ok_or_else(|| no_container(view, name))?;
    let mut options = log_options(request, Timestamp::now())?;
    let (run, previous) = (latest_run(view, name), request.switch("previous"));
    let status = view.status.all_containers().find(|status| status.name == name);
    let path = choose_log(&view.pod.metadata.name, name, run, status, previous)?;
    let running = run.filter(|run| run.running && !previous);
    options.follow &= running.is_some();
    let (keeper, id) = (node.keeper().clone(), running.map(|run| run.id.clone()).unwrap_or_default());
    let finished = Box::pin(async move { _ = keeper.wait(&id).await });
    Ok(Response::Stream(Box::new(Reader::open(path, options, finished).await?)))
}

/// The refusals are the kubelet's own words, which tools look for.
fn choose_log<'a>(
    pod: &str,
    name: &str,
    run: Option<&'a ContainerView>,
    status: Option<&ContainerStatus>,
    previous: bool,
) -> Result<&'a Path, Refusal> {
    let subject = format!("container {name:?} in pod {pod:?}");
    let state = status.map(|status| &status.state);
    let message = match (run, state, state.and_then(|state| state.waiting.as_ref())) {
        (Some(ContainerView { previous_log: Some(log), .. }), ..) if previous => return Ok(log),
        (Some(run), ..) if !previous => return Ok(&run.log),
        (_, None, _) => format!("{subject} is not available"),
        _ if previous => format!("previous terminated {subject} not found"),
        (_, _, Some(waiting)) => match waiting.reason.as_str() {
            "ErrImagePull" => format!("{subject} is waiting to start: image can't be pulled"),
            "ImagePullBackOff" => format!("{subject} is waiting to start: trying and failing to pull image"),
            reason => format!("{subject} is waiting to start: {reason}"),
        },
        (_, Some(state), _) if state.terminated.is_some() => format!("{subject} is terminated"),
        _ => format!("{subject} is waiting to start - no logs yet"),
    };
    Err(Refusal::new(400, message))
}

fn log_options(request: &Request, now: Timestamp) -> Result<LogOptions, Refusal> {
    let invalid = |message: String| Refusal::new(400, message);
    let number = |name: &str, least: i64| {
        let Some(text) = request.parameter(name) else { return Ok(None) };
        let number = text.parse::<i64>().ok().filter(|number| *number >= least);
        number.map(Some).ok_or_else(|| invalid(format!("{name} must be a whole number, {least} or more")))
    };
    let since = match (number("sinceSeconds", 1)?, request.parameter("sinceTime")) {
        (Some(_), Some(_)) => return Err(invalid("at most one of sinceTime and sinceSeconds may be given".into())),
        (Some(seconds), None) => Some(Timestamp { seconds: now.seconds.saturating_sub(seconds), ..now }),
        (None, Some(time)) => Some(Timestamp::parse(time).ok_or_else(|| invalid("sinceTime must be RFC 3339".into()))?),
        (None, None) => None,
    };
    Ok(LogOptions {
        follow: request.switch("follow"),
        tail_lines: number("tailLines", 0)?.map(i64::unsigned_abs),
        limit_bytes: number("limitBytes", 1)?.map(i64::unsigned_abs),
        since,
        timestamps: request.switch("timestamps"),
    })
}

impl Chunks for Reader {
    fn next_chunk(&mut self) -> Boxed<'_, Result<Option<Vec<u8>>>> {
        Box::pin(self.next())
    }
}

pub fn join(
    node: &Node,
    view: &PodView,
    name: &str,
    is_exec: bool,
    wanted: Wanted,
    request: &Request,
) -> Result<Response, Refusal> {
    let container = view.pod.container(name).ok_or_else(|| no_container(view, name))?;
    let Some(id) = latest_run(view, name).filter(|run| run.running).map(|run| run.id.clone()) else {
        // The kubelet's words come first, since clients retry on them.
        return Err(Refusal::new(500, format!("container not found ({name:?}): it is not running")));
    };
    let keeper = node.keeper().clone();
    if !is_exec {
        let kind = if container.stdin_once && !container.tty { Kind::AttachOnce } else { Kind::Attach };
        let stdin = wanted.stdin && container.stdin;
        let attach: Start = Box::new(move |_| Box::pin(async move { keeper.attach(&id, stdin).await }));
        return command::upgrade(request, wanted, kind, attach);
    }
    let args: Vec<String> = request.parameters("command").into_iter().map(str::to_owned).collect();
    if args.is_empty() {
        return Err(Refusal::new(400, "you must specify at least one command for the container"));
    }
    let Wanted { stdin, tty, .. } = wanted;
    let exec: Start =
        Box::new(move |size| Box::pin(async move { keeper.exec(&id, &ExecSpec { args, stdin, tty, size }).await }));
    command::upgrade(request, wanted, Kind::Exec, exec)
}

pub fn port_forward(node: &Rc<Node>, view: PodView, parameter: &str, request: &Request) -> Result<Response, Refusal> {
    let (node, pod) = (node.clone(), view.pod);
    let network = move || {
        let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
        let now = node.pod(namespace, name).filter(|now| now.pod.key() == pod.key() && !now.runtime.released);
        // Only a pod that asked for the machine's network may be reached through it.
        match now.map(|now| now.runtime.netns.clone()) {
            Some(netns) if netns.is_some() || pod.spec.host_network => Ok(netns),
            _ => Err(Error::new(format!("pod {namespace}/{name} is not running"))),
        }
    };
    forward::upgrade(request, parameter, Rc::new(network))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_options_are_checked() {
        let since = |seconds| Some(LogOptions { since: Some(Timestamp::from_seconds(seconds)), ..Default::default() });
        for (query, want) in [
            ("follow=false&timestamps=0", Some(LogOptions::default())),
            ("sinceSeconds=40", since(60)),
            ("sinceSeconds=9223372036854775807", since(100 - i64::MAX)),
            ("sinceTime=1970-01-01T00%3A00%3A07Z", since(7)),
            ("sinceSeconds=1&sinceTime=1970-01-01T00:00:07Z", None),
            ("sinceTime=noon", None),
            ("tailLines=-1", None),
            ("limitBytes=0", None),
        ] {
            let (request, _) = Request::parse(format!("GET /?{query} HTTP/1.1\r\n\r\n").as_bytes()).unwrap().unwrap();
            assert_eq!(log_options(&request, Timestamp::from_seconds(100)).ok(), want, "{query}");
        }
    }
}
