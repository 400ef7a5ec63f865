//! The `Api` of a real API server: blocking HTTP/1.1 calls on a few threads.
//!
//! Requests share a pool of threads and of connections, which shrinks to one connection when only the lease is
//! renewed. Each watch has a thread and a connection to itself, and leaves the connection to the watch that follows.

pub(super) mod decode;
#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use async_channel::{Receiver, Sender};
use serde_json::Value;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, AsSendBody, Body};

use super::address::escape;
use super::feed::MAX_LIST_BYTES;
use super::kubeconfig::Kubeconfig;
use super::login::Login;
use super::{Address, Api, Failure, LEASES, Page, Reply, Resource, Selector, Version, Watch, jitter};
use crate::model::{Object, parse_json_within, protobuf, text};
use crate::net::http::{self, Options};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::lock;
use crate::sys::pool::{self, Pool};
use crate::sys::task::Boxed;

const THREADS: usize = 4;
static REQUESTS: Pool = Pool::new("api", THREADS);
static RESERVED: Pool = Pool::new("leader", 1);

const PAGE_ITEMS: u32 = 250;
const WATCH_SPAN: Duration = Duration::from_secs(600);
/// A request that is told to come back within this time does so by itself, a few times.
const SHORT_WAIT: Duration = Duration::from_secs(2);
const BUSY_RETRIES: u32 = 3;
const MAX_STATUS_VALUES: usize = 25_000;
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const METADATA: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";
/// A table's descriptions of its columns take about this much more than metadata with no annotations.
const TABLE_BYTES: usize = 1100;

#[derive(Clone)]
pub struct Remote {
    shared: Arc<Shared>,
    runs_on: Thread,
}

#[derive(Clone, Copy)]
enum Thread {
    Of(&'static Pool),
    /// Which cannot cancel the request, so that has a limit of its own.
    Caller {
        limit: Duration,
    },
}

struct Shared {
    server: String,
    options: Options,
    login: Arc<Login>,
    agents: Mutex<Agents>,
    refusals: (Sender<()>, Receiver<()>),
    /// What the server's clock showed when this machine booted, going by its latest answer.
    booted_at: Mutex<Option<i64>>,
}

struct Agents {
    requests: Agent,
    watches: Vec<Weak<Watcher>>,
    /// From watches that ended in good order. A new connection costs as much as a quiet watch does in a quarter hour.
    spare: Vec<Agent>,
}

/// A watch's agent. Whoever ends the watch takes it.
struct Watcher(Mutex<Option<Agent>>);

impl Watcher {
    fn hang_up(&self) {
        if let Some(agent) = lock(&self.0).take() {
            agent.shutdown();
        }
    }
}

struct Call {
    method: Method,
    url: String,
    body: String,
    resource: &'static Resource,
    limit: Option<Duration>,
    /// What the objects of a list may take in memory.
    max_bytes: usize,
    accept: &'static str,
}

impl Remote {
    /// Touches neither the network nor the credentials.
    pub fn new(Kubeconfig { cluster, user }: Kubeconfig) -> Self {
        let login = Arc::new(Login::new(user));
        let options = Options {
            trust: cluster.trust,
            identity: login.identity.clone(),
            server_name: cluster.server_name,
            proxy: cluster.proxy,
            connect_timeout: Duration::from_secs(10),
            read_timeout: Some(Duration::from_secs(30)),
            total_timeout: Some(Duration::from_secs(120)),
            // Between one lease renewal and two, so that the lease keeps one connection alive and no more.
            idle_age: Duration::from_secs(15),
            idle_connections: THREADS,
            ..Options::default()
        };
        let agents = Mutex::new(Agents { requests: options.agent(), watches: Vec::new(), spare: Vec::new() });
        let shared = Shared {
            server: cluster.server,
            options,
            login,
            agents,
            refusals: async_channel::bounded(1),
            booted_at: Mutex::default(),
        };
        Self { shared: Arc::new(shared), runs_on: Thread::Of(&REQUESTS) }
    }

    /// The same client with a thread that no other call can occupy.
    pub fn reserved(&self) -> Self {
        Self { shared: self.shared.clone(), runs_on: Thread::Of(&RESERVED) }
    }

    /// The same client for a thread of the caller's own, which each request blocks for at most `limit`.
    pub fn blocking(&self, limit: Duration) -> Self {
        Self { shared: self.shared.clone(), runs_on: Thread::Caller { limit } }
    }

    pub fn login(&self) -> Arc<Login> {
        self.shared.login.clone()
    }

    /// The time by the server's clock, which judges our certificates; by ours until it has answered.
    pub fn now(&self) -> Timestamp {
        let booted_at = *lock(&self.shared.booted_at);
        booted_at.map_or_else(Timestamp::now, |boot| Timestamp::from_seconds(boot + Uptime::now().seconds()))
    }

    /// Completes once the server has refused the credentials, at any time since this last completed.
    pub async fn refusal(&self) {
        let _ = self.shared.refusals.1.recv().await;
    }

    /// Fails every call and watch under way. When one connection has gone dead, the others most likely have too.
    pub fn disconnect(&self) {
        let mut agents = self.shared.agents();
        std::mem::replace(&mut agents.requests, self.shared.options.agent()).shutdown();
        agents.watches.drain(..).filter_map(|watcher| watcher.upgrade()).for_each(|watcher| watcher.hang_up());
        agents.spare.clear();
    }

    fn run_unread(&self, call: Reply<Call>) -> Boxed<'_, Reply<()>> {
        Box::pin(async move { self.run(call, |body, _| decode::whole(body).map(|_| Page::default())).await.map(drop) })
    }

    fn call(&self, method: Method, at: &Address, query: &[(&str, &str)], body: Option<&Value>) -> Reply<Call> {
        let path = at.path().ok_or_else(|| Failure::new(400, format!("{at} is not a valid name")))?;
        let mut url = format!("{}{path}", self.shared.server);
        for (index, (key, value)) in query.iter().filter(|(_, value)| !value.is_empty()).enumerate() {
            url = format!("{url}{}{key}={}", if index == 0 { '?' } else { '&' }, escape(value));
        }
        let limit = if let Thread::Caller { limit } = self.runs_on { Some(limit) } else { None };
        let body = body.map(Value::to_string).unwrap_or_default();
        Ok(Call { method, url, body, resource: at.resource, limit, max_bytes: 0, accept: "application/json" })
    }

    /// Every answer is carried as a page, so that the binary holds this once.
    async fn run(&self, call: Reply<Call>, read: fn(&mut dyn BufRead, &Call) -> Reply<Page>) -> Reply<Page> {
        let (call, mut retries) = (Arc::new(call?), 0);
        loop {
            let (shared, call) = (self.shared.clone(), call.clone());
            let work = move || {
                let agent = shared.agents().requests.clone();
                Ok(shared.send(&agent, &call).and_then(|mut body| read(&mut body, &call)))
            };
            match if let Thread::Of(pool) = self.runs_on { pool.run(work).await } else { work() }? {
                Err(Failure { code: Failure::TOO_MANY_REQUESTS, retry_after, .. })
                    if retries < BUSY_RETRIES && !retry_after.is_zero() && retry_after <= SHORT_WAIT =>
                {
                    smol::Timer::after(jitter(retry_after, 1000, 1250)).await;
                    retries += 1;
                }
                reply => return reply,
            }
        }
    }

    fn object(&self, method: Method, at: &Address, body: Option<&Value>) -> Boxed<'_, Reply<Object>> {
        let call = self.call(method, at, &[], body);
        Box::pin(async move {
            let read = |body: &mut dyn BufRead, call: &Call| {
                Ok(Page { items: vec![decode::object(body, call.resource)?], ..Page::default() })
            };
            self.run(call, read).await?.items.pop().ok_or_else(|| Failure::new(0, "the answer is empty"))
        })
    }
}

impl Shared {
    fn send(&self, agent: &Agent, call: &Call) -> Reply<BufReader<ureq::BodyReader<'static>>> {
        let mut request = Request::builder().method(call.method.clone()).uri(call.url.as_str());
        request = request.header("accept", call.accept);
        if let Some(authorization) = self.login.prepare()? {
            request = request.header("authorization", authorization.as_str());
        }
        let sent = if call.body.is_empty() {
            request.body(()).map(|request| run(agent, request, call.limit))
        } else {
            let patch = call.method == Method::PATCH;
            let kind = if patch { "application/strategic-merge-patch+json" } else { "application/json" };
            request
                .header("content-type", kind)
                .body(call.body.as_bytes())
                .map(|request| run(agent, request, call.limit))
        };
        let explain = |error| http::explain(error).during(self.server.as_str());
        let response = sent.unwrap_or_else(|error| Err(error.into())).map_err(explain)?;
        let code = response.status().as_u16();
        if let Some(date) = response.headers().get("date").and_then(|value| Timestamp::parse_http(value.to_str().ok()?))
        {
            *lock(&self.booted_at) = Some(date.seconds - Uptime::now().seconds());
        }
        let retry_after = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let mut body = BufReader::with_capacity(4096, response.into_body().into_reader());
        if (200..300).contains(&code) {
            return Ok(body);
        }
        if code == Failure::UNAUTHORIZED {
            self.login.refused();
            let _ = self.refusals.0.try_send(());
        }
        let status = decode::whole(&mut body).unwrap_or_default();
        let status = parse_json_within(&status, MAX_STATUS_VALUES).unwrap_or_default();
        Err(decode::failure(code, &status, retry_after))
    }

    fn agents(&self) -> MutexGuard<'_, Agents> {
        lock(&self.agents)
    }
}

fn run<B: AsSendBody>(
    agent: &Agent,
    request: Request<B>,
    limit: Option<Duration>,
) -> Result<Response<Body>, ureq::Error> {
    agent.run(if limit.is_some() { agent.configure_request(request).timeout_global(limit).build() } else { request })
}

impl Api for Remote {
    fn get<'a>(&'a self, at: &'a Address) -> Boxed<'a, Reply<Object>> {
        self.object(Method::GET, at, None)
    }

    fn version<'a>(&'a self, at: &'a Address, known: &Version) -> Boxed<'a, Reply<String>> {
        let (accept, include) = if known.annotation_bytes > TABLE_BYTES { (TABLE, "None") } else { (METADATA, "") };
        let call = self.call(Method::GET, at, &[("includeObject", include)], None).map(|call| Call { accept, ..call });
        let read = |body: &mut dyn BufRead, call: &Call| {
            let body = decode::whole(body)?;
            let version = match call.accept {
                TABLE => text(&parse_json_within(&body, MAX_STATUS_VALUES)?["metadata"]["resourceVersion"]).into(),
                _ => protobuf::resource_version(&body)?,
            };
            if version.is_empty() {
                return Err(Failure::new(0, "the answer holds no version"));
            }
            Ok(Page { version, ..Page::default() })
        };
        Box::pin(async move { Ok(self.run(call, read).await?.version) })
    }

    fn list<'a>(&'a self, at: &'a Address, selector: &'a Selector, next: &'a str) -> Boxed<'a, Reply<Page>> {
        self.list_within(at, selector, next, MAX_LIST_BYTES)
    }

    fn list_within<'a>(
        &'a self,
        at: &'a Address,
        selector: &'a Selector,
        next: &'a str,
        max_bytes: usize,
    ) -> Boxed<'a, Reply<Page>> {
        let (Selector { labels, fields }, limit) = (selector, PAGE_ITEMS.to_string());
        let query = [("fieldSelector", &**fields), ("labelSelector", labels), ("limit", &limit), ("continue", next)];
        let call = self.call(Method::GET, at, &query, None).map(|call| Call { max_bytes, ..call });
        Box::pin(self.run(call, |body, call| decode::page(body, call.resource, call.max_bytes)))
    }

    fn watch(&self, at: &Address, selector: &Selector, version: &str) -> Reply<Watch> {
        let span = jitter(WATCH_SPAN, 500, 1000);
        let query = [
            ("watch", "true"),
            ("resourceVersion", version),
            ("fieldSelector", &selector.fields),
            ("labelSelector", &selector.labels),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &span.as_secs().to_string()),
        ];
        let call = Call { limit: Some(span + Duration::from_secs(30)), ..self.call(Method::GET, at, &query, None)? };
        let mut agents = self.shared.agents();
        let new_agent = || Options { read_timeout: None, ..self.shared.options.clone() }.agent();
        let (is_reused, agent) = (!agents.spare.is_empty(), agents.spare.pop().unwrap_or_else(new_agent));
        let watcher = Arc::new(Watcher(Mutex::new(Some(agent.clone()))));
        agents.watches.retain(|watcher| watcher.strong_count() > 0);
        agents.watches.push(Arc::downgrade(&watcher));
        let (shared, own, (sender, changes)) = (self.shared.clone(), watcher.clone(), async_channel::bounded(4));
        let pump = move || {
            let begun = match shared.send(&agent, &call) {
                // A server that is going away ends its watches first, and closes their connections a moment later.
                Err(Failure { code: 0, .. }) if is_reused && lock(&own.0).is_some() => shared.send(&agent, &call),
                begun => begun,
            };
            let pumped = begun.and_then(|mut body| {
                while let Some(change) = decode::change(&mut body, call.resource)?
                    && sender.send_blocking(Ok(change)).is_ok()
                {}
                Ok(())
            });
            match pumped {
                Ok(()) => shared.agents().spare.extend(lock(&own.0).take()),
                Err(failure) => drop(sender.send_blocking(Err(failure))),
            }
        };
        pool::spawn_thread("watch", Box::new(pump))?;
        Ok(Watch::new(changes, Box::new(move || watcher.hang_up())))
    }

    fn create<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.object(Method::POST, at, Some(object))
    }

    fn update<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.object(Method::PUT, at, Some(object))
    }

    fn patch<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.object(Method::PATCH, at, Some(patch))
    }

    fn patch_briefly<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<()>> {
        // The rest of a lease is shorter than the words that leave it out.
        let accept = if *at.resource == LEASES { PROTOBUF } else { METADATA };
        self.run_unread(self.call(Method::PATCH, at, &[], Some(patch)).map(|call| Call { accept, ..call }))
    }

    fn delete<'a>(&'a self, at: &'a Address, options: &'a Value) -> Boxed<'a, Reply<()>> {
        self.run_unread(self.call(Method::DELETE, at, &[], Some(options)))
    }
}
