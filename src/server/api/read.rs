//! Gets, lists and watches.

use std::time::Duration;

use smol::future::or;

use super::form::Form;
use super::{invalid, line, number};
use crate::api::{Address, Failure, Reply, Selector};
use crate::server::http::{Chunks, JSON, Request, Response};
use crate::store::{Event, Follower, Start, Store};
use crate::sys::Result;
use crate::sys::clock::{Uptime, timeout};
use crate::sys::task::Boxed;

/// For a watcher to take one event.
const STALLED: Duration = Duration::from_secs(60);
/// The same, once the store has given the watcher up.
const LAST_CHANCE: Duration = Duration::from_secs(1);

pub fn get(store: &Store, at: &Address, request: &Request) -> Reply<Response> {
    let form = Form::of(request, at)?;
    Ok(Response::Whole(JSON, line(&form.object(&store.read(at)?, true))))
}

pub fn selector(request: &Request) -> Selector {
    let read = |name| request.parameter(name).unwrap_or_default().to_owned();
    Selector { labels: read("labelSelector"), fields: read("fieldSelector") }
}

/// The store has only the present, which is never older than a version that it gave out.
pub fn list(store: &Store, at: &Address, request: &Request) -> Reply<Response> {
    let form = Form::of(request, at)?;
    let limit = usize::try_from(number(request, "limit")?.unwrap_or(0)).unwrap_or(0);
    let asked = number(request, "resourceVersion")?.unwrap_or(0);
    if request.parameter("sendInitialEvents").is_some() {
        return Err(invalid("ListOptions", "sendInitialEvents", "Forbidden: it is only for a watch".into()));
    }
    let listing = store.select(at, &selector(request), limit, request.parameter("continue").unwrap_or_default())?;
    let current: i64 = listing.version.parse().unwrap_or(i64::MAX);
    if asked > current {
        let details = r#"{"causes":[{"reason":"ResourceVersionTooLarge","message":"Too large resource version"}]}"#;
        let failure = Failure::new(504, format!("Timeout: Too large resource version: {asked}, current: {current}"));
        return Err(Failure { details: serde_json::from_str(details).ok(), ..failure });
    }
    if asked < current && request.parameter("resourceVersionMatch") == Some("Exact") {
        return Err(Failure::new(Failure::GONE, format!("too old resource version: {asked} ({current})")));
    }
    Ok(form.list(at, listing))
}

pub fn watch(store: &Store, mut at: Address, request: &Request) -> Reply<Response> {
    let (form, mut selector) = (Form::of(request, &at)?, selector(request));
    if let Some(name) = at.name.take() {
        let joint = if selector.fields.is_empty() { "" } else { "," };
        selector.fields.extend([joint, &Selector::field("metadata.name", &name).fields]);
    }
    let seconds = number(request, "timeoutSeconds")?.and_then(|seconds| u32::try_from(seconds).ok());
    let deadline =
        seconds.filter(|seconds| *seconds > 0).map(|seconds| Uptime::now() + Duration::from_secs(seconds.into()));
    let (follower, failure) = match store.follow(&at, &selector, start(request)?) {
        Ok(follower) => (Some(follower), None),
        // Clients look for this one inside the stream.
        Err(failure) if failure.code == Failure::GONE => (None, Some(failure)),
        Err(failure) => return Err(failure),
    };
    let bookmarks = request.switch("allowWatchBookmarks");
    Ok(Response::Stream(Box::new(Watch { follower, failure, form, deadline, bookmarks, is_first: true })))
}

fn start(request: &Request) -> Reply<Start<'_>> {
    let version = request.parameter("resourceVersion").unwrap_or_default();
    let initial = request.parameter("sendInitialEvents").map(|_| request.switch("sendInitialEvents"));
    match (initial, request.parameter("resourceVersionMatch").unwrap_or_default()) {
        (Some(true), "NotOlderThan") => Ok(Start::InitialEvents),
        (Some(false), "NotOlderThan") if matches!(version, "" | "0") => Ok(Start::Now),
        (Some(false), "NotOlderThan") | (None, "") => Ok(Start::Version(version)),
        _ => {
            let rule = "Forbidden: a watch sets it to NotOlderThan together with sendInitialEvents, and not otherwise";
            Err(invalid("ListOptions", "resourceVersionMatch", rule.into()))
        }
    }
}

/// It has no timer but the client's deadline, so its one bookmark comes then, when it is of use.
struct Watch {
    /// `None` once the last event has been given.
    follower: Option<Follower>,
    failure: Option<Failure>,
    form: Form,
    deadline: Option<Uptime>,
    bookmarks: bool,
    is_first: bool,
}

impl Watch {
    async fn next_event(&mut self) -> Option<Reply<Event>> {
        let Some(follower) = &self.follower else { return self.failure.take().map(Err) };
        let next = match self.deadline.map(|deadline| deadline.since(Uptime::now())) {
            None => Some(follower.next().await),
            Some(Duration::ZERO) => None,
            Some(left) => timeout(left, follower.next()).await,
        };
        match next {
            Some(Ok(_)) => next,
            Some(Err(_)) => self.follower.take().and(next),
            None => self.follower.take()?.bookmark().filter(|_| self.bookmarks).map(Ok),
        }
    }
}

impl Chunks for Watch {
    fn next_chunk(&mut self) -> Boxed<'_, Result<Option<Vec<u8>>>> {
        Box::pin(async move {
            let (kind, object) = match self.next_event().await {
                None => return Ok(None),
                Some(Err(failure)) => ("ERROR", failure.to_status().to_string()),
                Some(Ok(Event { kind: kind @ "BOOKMARK", json })) => (kind, self.form.bookmark(&json)),
                Some(Ok(Event { kind, json })) => (kind, self.form.object(&json, std::mem::take(&mut self.is_first))),
            };
            Ok(Some(format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n").into()))
        })
    }

    fn content_type(&self) -> &'static str {
        JSON
    }

    fn give_up(&self) -> Boxed<'_, ()> {
        let behind = async {
            if let Some(follower) = &self.follower {
                follower.dropped().await;
            }
            smol::Timer::after(LAST_CHANCE).await;
        };
        Box::pin(or(behind, async { _ = smol::Timer::after(STALLED).await }))
    }
}
