//! Talks to the running agent over its socket, and finds the pod and container that a person means.

use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;
use serde_json::Value;
use smol::Async;

use super::flags::Flags;
use crate::model::Pod;
use crate::server::http::escape;
use crate::server::wire::Wire;
use crate::sys::clock::timeout;
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::{Context, Error, Result, socket, task};

const ANSWER: Duration = Duration::from_secs(60);
const MAX_BODY_BYTES: usize = 256 << 20;
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Returns once the agent has taken the request, or false if none runs.
pub fn stop_agent(dirs: &Dirs) -> Result<bool> {
    let Some(wire) = connect(dirs)? else { return Ok(false) };
    // An agent that hangs up instead of answering has stopped all the sooner.
    smol::future::block_on(exchange(wire, "POST /stop", ""))?;
    Ok(true)
}

/// The flags that every command that asks the agent has.
#[derive(Default)]
pub struct Agent {
    state_dir: Option<PathBuf>,
    /// `None` for all.
    pub namespace: Option<String>,
}

impl Agent {
    /// Reads `flag`, if it is one of these.
    pub fn flag(&mut self, flag: &str, flags: &mut Flags) -> Result<()> {
        match flag {
            "--state-dir" | "--root-dir" => self.state_dir = Some(flags.path()?),
            "-n" | "--namespace" => self.namespace = Some(flags.text()?),
            "-A" | "--all-namespaces" => self.namespace = None,
            _ => return Err(flags.unexpected()),
        }
        Ok(())
    }

    /// `line` is a method and a target, and `headers` are whole lines.
    pub async fn request(&self, line: &str, headers: &str) -> Result<Answer> {
        let dirs = Dirs::locate(self.state_dir.clone())?;
        let wire = connect(&dirs)?.ok_or_else(|| {
            Error::new(format!("no agent is running with the state folder {}", dirs.state.display()))
                .remedy("Start one with `coracle run`, or name its folder with --state-dir.")
        })?;
        exchange(wire, line, headers).await?.ok_or_else(hung_up)
    }

    /// The items of a list, in the chosen namespace.
    pub fn list(&self, route: &str) -> Result<Vec<Value>> {
        let body = task::block_on(async { self.request(&format!("GET {route}"), "").await?.whole().await })?;
        let mut list: Value = serde_json::from_slice(&body).context(|| "cannot read the agent's answer")?;
        let mut items = list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        items.retain(|item| self.namespace.as_ref().is_none_or(|wanted| item["metadata"]["namespace"] == **wanted));
        Ok(items)
    }

    /// `NAMESPACE/POD/CONTAINER`, ready for a URL.
    pub fn find_container(&self, pod: &str, container: Option<&str>) -> Result<String> {
        let pods = self.list("/pods")?.iter().map(Pod::from_value).collect::<Result<Vec<_>>>()?;
        let pod = choose_pod(&pods, pod, self.namespace.as_deref())?;
        let path = [&pod.metadata.namespace, &pod.metadata.name, choose_container(pod, container)?];
        Ok(path.map(|segment| escape(segment.as_bytes())).join("/"))
    }
}

/// A pod answers to its name, and failing that a static pod to the name in its manifest.
fn choose_pod<'a>(pods: &'a [Pod], name: &str, namespace: Option<&str>) -> Result<&'a Pod> {
    let mut found: Vec<&Pod> = pods.iter().filter(|pod| pod.metadata.name == name).collect();
    if found.is_empty() {
        let is_meant = |pod: &&Pod| pod.is_static() && pod.metadata.name == format!("{name}-{}", pod.spec.node_name);
        found.extend(pods.iter().filter(is_meant));
    }
    let choices = |pods: &mut dyn Iterator<Item = &Pod>| {
        let names = pods.map(|pod| format!("{} (-n {})", pod.metadata.name, pod.metadata.namespace));
        names.collect::<Vec<_>>().join(", ")
    };
    let Some(&first) = found.first() else {
        let place = namespace.map_or("on this node".into(), |namespace| format!("in the namespace {namespace:?}"));
        let choices = if pods.is_empty() { "none".into() } else { choices(&mut pods.iter()) };
        return Err(Error::new(format!("there is no pod {name:?} {place}")).remedy(format!("Pods {place}: {choices}.")));
    };
    // While a pod is being replaced, the old and the new have one name, and the agent chooses.
    if found.iter().any(|pod| pod.full_name() != first.full_name()) {
        let choices = choices(&mut found.into_iter());
        return Err(Error::new(format!("{name:?} names several pods")).remedy(format!("Choose from: {choices}.")));
    }
    Ok(first)
}

fn choose_container<'a>(pod: &'a Pod, name: Option<&str>) -> Result<&'a String> {
    let choices = pod.all_containers().map(|container| container.name.as_str()).collect::<Vec<_>>().join(", ");
    let named = pod.container(name.unwrap_or(pod.metadata.annotation(DEFAULT_CONTAINER)));
    match (named, pod.spec.containers.first().filter(|_| name.is_none())) {
        (Some(container), _) => Ok(&container.name),
        (None, Some(first)) => {
            if pod.all_containers().count() > 1 {
                note(&format!("Defaulted container {:?} out of: {choices}", first.name));
            }
            Ok(&first.name)
        }
        (None, None) => {
            let cause = format!("pod {} has no container {:?}", pod.metadata.name, name.unwrap_or_default());
            Err(Error::new(cause).remedy(format!("Choose from: {choices}.")))
        }
    }
}

/// A line for the person, kept out of the output.
pub fn note(text: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{}", crate::sys::printable(text));
}

/// Passes on a container's bytes as they are. False once the reader has gone, as `head` does.
pub fn pass_on(out: &mut dyn std::io::Write, bytes: &[u8]) -> Result<bool> {
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context(|| "cannot write the output"),
    }
}

fn connect(dirs: &Dirs) -> Result<Option<Wire>> {
    match socket::connect(&dirs.agent_socket()) {
        Ok(stream) => Ok(Some(Wire::new(Box::new(Async::new(stream)?)))),
        Err(error) => match error.errno() {
            Some(Errno::NOENT | Errno::CONNREFUSED) => Ok(None),
            Some(Errno::ACCESS) => require_root("talk to the agent").and(Err(error)),
            _ => Err(error),
        },
    }
}

pub fn hung_up() -> Error {
    Error::new("the agent hung up before it had finished").remedy("See whether it is still running, and try again.")
}

pub struct Answer {
    pub wire: Wire,
    /// Bytes to come: of the body, or of this chunk and its line end.
    left: usize,
    chunked: bool,
}

/// `None` if the agent hangs up first. A refusal is an error, in the agent's words.
async fn exchange(mut wire: Wire, line: &str, headers: &str) -> Result<Option<Answer>> {
    let head = async {
        // After a failed send there may still be a refusal to read.
        let _ = wire.output.send(format!("{line} HTTP/1.1\r\nHost: coracle\r\n{headers}\r\n").into_bytes()).await;
        loop {
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            if let httparse::Status::Complete(bytes) = head.parse(&wire.input).ok()? {
                let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
                let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
                return Some((head.code?, bytes, length));
            }
            wire.fill().await.then_some(())?;
        }
    };
    let late = || Error::new(format!("the agent has not answered in {} s", ANSWER.as_secs())).remedy("See its log.");
    let Some((code, head_bytes, length)) = timeout(ANSWER, head).await.ok_or_else(late)? else { return Ok(None) };
    wire.take(head_bytes);
    let answer = Answer { wire, left: length.unwrap_or(0), chunked: length.is_none() };
    if code >= 400 {
        return Err(Error::new(String::from_utf8_lossy(&answer.whole().await?)));
    }
    Ok(Some(answer))
}

impl Answer {
    /// The next piece of the body.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            if self.left == 0 && !self.chunked {
                return Ok(None);
            } else if self.left == 0 {
                let size = httparse::parse_chunk_size(&self.wire.input).map_err(|_| hung_up())?;
                if let httparse::Status::Complete((line_bytes, size)) = size {
                    self.wire.take(line_bytes);
                    self.chunked = size > 0;
                    self.left =
                        if size > 0 { usize::try_from(size).map_err(|_| hung_up())?.saturating_add(2) } else { 0 };
                    continue;
                }
            } else if !self.wire.input.is_empty() {
                let text_left = if self.chunked { self.left.saturating_sub(2) } else { self.left };
                let mut piece = self.wire.take(self.left);
                self.left -= piece.len();
                piece.truncate(text_left);
                return Ok(Some(piece));
            }
            if !self.wire.fill().await {
                return Err(hung_up());
            }
        }
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(piece) = self.next().await? {
            body.extend_from_slice(&piece);
            if body.len() > MAX_BODY_BYTES {
                return Err(Error::new(format!("the agent's answer is over the limit of {MAX_BODY_BYTES} bytes")));
            }
        }
        Ok(body)
    }
}
