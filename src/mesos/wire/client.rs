//! Subscribes to a master or an agent, and makes calls beside the subscription.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use async_channel::{Receiver, Sender};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Request, Response, Uri};

use super::link::refuse_error;
use super::recordio::Decoder;
use crate::api::{Failure, Reply};
use crate::model::{MAX_VALUES, parse_json_within};
use crate::net::http::{self, Options};
use crate::sys::clock::timeout;
use crate::sys::pool::{self, Pool};
use crate::sys::{Context, Error, Result};

static CALLS: Pool = Pool::new("mesos", 1);

/// For a call, and for a subscription up to its first event.
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;
const MAX_STREAM_ID_BYTES: usize = 128;
const MAX_COMPLAINT_BYTES: u64 = 1024;
/// One event can hold an offer from each agent, of about 300 values.
const MAX_SCHEDULER_VALUES: usize = 4_000_000;
const STREAM_ID: &str = "mesos-stream-id";

#[derive(Clone)]
pub struct Endpoint {
    url: String,
    /// An `Authorization` value.
    pub authorization: Option<String>,
    pub options: Options,
    /// In one event.
    max_values: usize,
}

/// A subscription. Dropping it ends the stream and fails the calls under way.
pub struct Session {
    target: Arc<Target>,
    events: Receiver<Reply<Value>>,
    _connections: Connections,
}

struct Target {
    /// Where the redirects led.
    endpoint: Endpoint,
    stream_id: Option<String>,
    agent: Agent,
}

struct Connections([Agent; 2]);

impl Drop for Connections {
    fn drop(&mut self) {
        self.0.iter().for_each(|agent| agent.clone().shutdown());
    }
}

impl Endpoint {
    /// `api` is `scheduler` or `executor`. The URL may carry a process id as its path, or the API's whole path.
    pub fn new(url: &str, api: &str) -> Result<Self> {
        let is_sound = |uri: Uri| {
            let has_host = uri.authority().is_some_and(|at| !at.host().is_empty() && !at.as_str().contains('@'));
            has_host && matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
        };
        if !url.parse().is_ok_and(is_sound) {
            // The text may hold a password, so the message does not repeat it.
            return Err(Error::new("the URL is not of the form http[s]://HOST:PORT[/PATH]"));
        }
        let path = format!("/api/v1/{api}");
        let url = format!("{}{path}", url.trim_end_matches('/').trim_end_matches(path.as_str()));
        let options = Options { connect_timeout: Duration::from_secs(5), read_timeout: None, ..Options::default() };
        let max_values = if api == "scheduler" { MAX_SCHEDULER_VALUES } else { MAX_VALUES };
        Ok(Self { url, authorization: None, options, max_values })
    }

    /// Gives the subscription and its `SUBSCRIBED` event. An `ERROR` event in its place has the code `GONE`.
    pub async fn subscribe(&self, call: &Value) -> Reply<(Session, Value)> {
        let (stream, agent) = (self.options.agent(), Options { total_timeout: Some(PATIENCE), ..self.options.clone() });
        let connections = Connections([stream.clone(), agent.agent()]);
        let mut target = Target { endpoint: self.clone(), stream_id: None, agent: connections.0[1].clone() };
        let ((opened, reached), (sender, events)) = (async_channel::bounded(1), async_channel::bounded(4));
        let (body, max_values) = (call.to_string(), self.max_values);
        let follow = move || {
            let followed = target.open(&stream, &body).and_then(|response| {
                let _ = opened.try_send(Arc::new(target));
                pump(&mut response.into_body().into_reader(), max_values, &sender)
            });
            let _ = sender.send_blocking(followed.and(Err(Failure::new(0, "Mesos ended the event stream"))));
        };
        pool::spawn_thread("mesos-events", Box::new(follow))?;
        let first = timeout(PATIENCE, events.recv()).await.and_then(Result::ok);
        let first = first.unwrap_or_else(|| Err(Failure::new(0, format!("{} does not answer", self.url))))?;
        match (refuse_error(first)?, reached.try_recv()) {
            (first, Ok(target)) if first["type"] == "SUBSCRIBED" => {
                Ok((Session { target, events, _connections: connections }, first))
            }
            _ => Err(Failure::new(0, format!("{} does not begin its events with SUBSCRIBED", self.url))),
        }
    }
}

impl Session {
    /// Fails when the stream ends. Dropping the future loses nothing.
    pub(super) async fn next(&self) -> Reply<Value> {
        self.events.recv().await.unwrap_or_else(|_| Err(Failure::new(0, "the event stream has ended")))
    }

    /// Success means only that Mesos has received the call.
    pub(super) async fn call(&self, call: &Value) -> Reply<()> {
        let (target, body) = (self.target.clone(), call.to_string());
        let post = move || {
            let response = target.post(&target.agent, &body)?;
            if response.status().is_success() { Ok(()) } else { Err(target.complaint(response)) }
        };
        CALLS.run(move || Ok(post())).await?
    }
}

impl Target {
    fn open(&mut self, agent: &Agent, body: &str) -> Reply<Response<ureq::Body>> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.post(agent, body)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            match (response.status().as_u16(), header(STREAM_ID)) {
                (200, Some(id)) if id.len() > MAX_STREAM_ID_BYTES => {
                    return Err(Failure::new(0, format!("the stream id is longer than {MAX_STREAM_ID_BYTES} bytes")));
                }
                (200, id) => {
                    self.stream_id = id.map(str::to_owned);
                    return Ok(response);
                }
                (307, _) => {
                    let leader = header("location").and_then(|location| redirect(&self.endpoint.url, location));
                    self.endpoint.url = leader.ok_or_else(|| Failure::new(0, "a redirect names no leading master"))?;
                }
                _ => return Err(self.complaint(response)),
            }
        }
        Err(Failure::new(0, format!("the masters redirect more than {MAX_REDIRECTS} times in a row")))
    }

    fn post(&self, agent: &Agent, body: &str) -> Reply<Response<ureq::Body>> {
        let Endpoint { url, authorization, .. } = &self.endpoint;
        let mut request = Request::builder().method(ureq::http::Method::POST).uri(url.as_str());
        let json = Some("application/json");
        for (name, value) in [
            ("content-type", json),
            ("accept", json),
            ("authorization", authorization.as_deref()),
            (STREAM_ID, self.stream_id.as_deref()),
        ] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        let sent = request.body(body.as_bytes()).map(|request| agent.run(request));
        Ok(sent.unwrap_or_else(|error| Err(error.into())).map_err(|error| http::explain(error).during(url.as_str()))?)
    }

    fn complaint(&self, response: Response<ureq::Body>) -> Failure {
        let (code, mut said) = (response.status().as_u16(), Vec::new());
        let body: &mut dyn Read = &mut response.into_body().into_reader();
        let _ = body.take(MAX_COMPLAINT_BYTES).read_to_end(&mut said);
        let said = match code {
            Failure::UNAUTHORIZED => "the credentials are missing or wrong".into(),
            _ => String::from_utf8_lossy(&said),
        };
        let message = format!("{} answered {code}: {}", self.endpoint.url, said.trim());
        // That code is kept for Mesos's own last word.
        Failure::new(if code == Failure::GONE { 0 } else { code }, message)
    }
}

/// The scheme stays as the operator chose it, so a redirect never takes credentials out of TLS.
pub(super) fn redirect(from: &str, location: &str) -> Option<String> {
    let ((scheme, old), (_, new)) = (from.split_once("://")?, location.split_once("//")?);
    let (address, path) = new.split_once('/').unwrap_or((new, ""));
    let path = if path.is_empty() { old.split_once('/')?.1 } else { path };
    (!address.is_empty() && !address.contains('@')).then(|| format!("{scheme}://{address}/{path}"))
}

fn pump(body: &mut dyn Read, max_values: usize, events: &Sender<Reply<Value>>) -> Reply<()> {
    let (mut decoder, mut buffer) = (Decoder::default(), [0; 4096]);
    loop {
        let length = body.read(&mut buffer).map_err(|error| http::explain(error.into()))?;
        let Some(mut input @ [_, ..]) = buffer.get(..length) else { return Ok(()) };
        while let Some(record) = decoder.decode(&mut input)? {
            let event = parse_json_within(&record, max_values).context(|| "an event is not JSON that can be read")?;
            drop(record);
            if events.send_blocking(Ok(event)).is_err() {
                return Ok(());
            }
        }
    }
}
