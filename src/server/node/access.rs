//! Finds out who is asking, and has the API server say whether they may.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use smol::lock::Semaphore;

use crate::api::{self, Api, Resource, x509};
use crate::server::http::{Refusal, Request};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{sha256_hex, task};

/// The kubelet's defaults.
const KEEP_USER: Duration = Duration::from_secs(120);
const KEEP_ALLOWED: Duration = Duration::from_secs(300);
const KEEP_DENIED: Duration = Duration::from_secs(30);

const CACHE_ENTRIES: usize = 128;
const MAX_TOKEN_BYTES: usize = 16 << 10;
/// After each bad token, so that strangers cannot flood the API server through this node.
const PENALTY: Duration = Duration::from_millis(50);

pub struct Access {
    api: Rc<dyn Api>,
    node_name: String,
    users: Cache,
    allowed: Cache,
    /// Apart, so that denials displace no grant.
    denied: Cache,
    /// Apart, so that a client with a certificate never waits behind strangers' tokens.
    token_reviews: Arc<Semaphore>,
    access_reviews: Arc<Semaphore>,
}

impl Access {
    pub fn new(api: Rc<dyn Api>, node_name: String) -> Self {
        let [users, allowed, denied] = [KEEP_USER, KEEP_ALLOWED, KEEP_DENIED].map(Cache::new);
        let [token_reviews, access_reviews] = [1, 2].map(|at_once| Arc::new(Semaphore::new(at_once)));
        Self { api, node_name, users, allowed, denied, token_reviews, access_reviews }
    }

    pub async fn check(&self, certificate: Option<&x509::Summary>, request: &Request) -> Result<(), Refusal> {
        let now = Timestamp::now();
        let user = match certificate.and_then(|certificate| certificate_user(certificate, now)) {
            Some(user) => user,
            None => self.token_user(request).await?.ok_or_else(|| unauthorized(certificate, now))?,
        };
        let (verb, subresources) = needs(request)?;
        let specs: Vec<Value> = subresources.iter().map(|subresource| self.spec(&user, verb, subresource)).collect();
        let now = Uptime::now();
        if specs.iter().any(|spec| self.allowed.get(&spec.to_string(), now).is_some()) {
            return Ok(());
        }
        for spec in specs {
            let key = spec.to_string();
            if self.denied.get(&key, now).is_none() {
                if self.review(&api::ACCESS_REVIEWS, &self.access_reviews, spec).await?["allowed"] == true {
                    self.allowed.put(&key, Value::Null, now);
                    return Ok(());
                }
                self.denied.put(&key, Value::Null, now);
            }
        }
        let (name, subresources) = (user["username"].as_str().unwrap_or_default(), subresources.join(" "));
        let message = format!("Forbidden (user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])");
        Err(Refusal::new(403, message))
    }

    async fn token_user(&self, request: &Request) -> Result<Option<Value>, Refusal> {
        let token = match request.header("authorization").and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") && token.len() <= MAX_TOKEN_BYTES => token,
            _ => return Ok(None),
        };
        if let Some(user) = self.users.get(token, Uptime::now()) {
            return Ok(Some(user));
        }
        let status = self.review(&api::TOKEN_REVIEWS, &self.token_reviews, json!({"token": token})).await;
        // A stranger is not told what is wrong with the API server.
        let status = status.inspect_err(|refusal| log::debug!("{}", refusal.message)).unwrap_or_default();
        let user = (status["authenticated"] == true).then(|| status["user"].clone());
        Ok(user.inspect(|user| self.users.put(token, user.clone(), Uptime::now())))
    }

    fn spec(&self, user: &Value, verb: &str, subresource: &str) -> Value {
        let name = self.node_name.as_str();
        let attributes =
            json!({"verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": name});
        let mut spec = json!({"resourceAttributes": attributes});
        for (to, from) in [("user", "username"), ("uid", "uid"), ("groups", "groups"), ("extra", "extra")] {
            spec[to] = user[from].clone();
        }
        spec
    }

    /// The review's status. The call is a task of its own, so that a client who hangs up does not free its turn.
    async fn review(&self, resource: &'static Resource, turns: &Arc<Semaphore>, spec: Value) -> Result<Value, Refusal> {
        let (api, turn) = (self.api.clone(), turns.acquire_arc().await);
        let (done, answer) = async_channel::bounded(1);
        task::spawn(async move {
            let review = json!({"apiVersion": resource.api_version, "kind": resource.kind, "spec": spec});
            let status = api.create(&resource.all(), &review).await.map(|review| review.to_value()["status"].take());
            let is_stranger = spec.get("token").is_some() && !status.as_ref().is_ok_and(|s| s["authenticated"] == true);
            let _ = done.try_send(status.map_err(|failure| failure.message));
            if is_stranger {
                smol::Timer::after(PENALTY).await;
            }
            drop(turn);
        })
        .detach();
        let status = answer.recv().await.unwrap_or_else(|closed| Err(closed.to_string()));
        status.map_err(|cause| Refusal::new(500, format!("Authorization error: a {} failed: {cause}", resource.kind)))
    }
}

/// The dates are checked at each request, since a connection can outlast its certificate.
fn certificate_user(certificate: &x509::Summary, now: Timestamp) -> Option<Value> {
    let is_valid = !certificate.common_name.is_empty() && now.seconds <= certificate.not_after.seconds;
    let groups = certificate.organizations.iter().map(String::as_str).chain(["system:authenticated"]);
    is_valid.then(|| json!({"username": certificate.common_name.as_str(), "groups": Value::from_iter(groups)}))
}

fn unauthorized(certificate: Option<&x509::Summary>, now: Timestamp) -> Refusal {
    let why = match certificate.map(|certificate| certificate.not_after) {
        Some(end) if end.seconds < now.seconds => {
            format!(": the client's certificate expired at {end}, and the node's clock says {now}")
        }
        _ => String::new(),
    };
    Refusal::new(401, format!("Unauthorized{why}"))
}

/// The verb, and the subresources of this Node of which the user needs one.
fn needs(request: &Request) -> Result<(&'static str, &'static [&'static str]), Refusal> {
    let verb = match request.method.as_str() {
        "GET" => "get",
        "POST" => "create",
        method => return Err(Refusal::new(405, format!("no route takes {method}"))),
    };
    Ok(match request.path().first().copied().unwrap_or_default() {
        // A WebSocket arrives as a GET, but the right to read must not be a right to run commands.
        "exec" | "attach" | "portForward" => ("create", &["proxy"]),
        "pods" => (verb, &["pods", "proxy"]),
        "healthz" => (verb, &["healthz", "proxy"]),
        "stats" => (verb, &["stats"]),
        "metrics" => (verb, &["metrics"]),
        _ => (verb, &["proxy"]),
    })
}

/// Oldest first. Keys are hashed, so no token is kept.
struct Cache {
    keep: Duration,
    entries: RefCell<VecDeque<(String, Uptime, Value)>>,
}

impl Cache {
    fn new(keep: Duration) -> Self {
        Self { keep, entries: RefCell::default() }
    }

    fn get(&self, key: &str, now: Uptime) -> Option<Value> {
        let (key, mut entries) = (sha256_hex(key.as_bytes()), self.entries.borrow_mut());
        entries.retain(|(_, until, _)| now < *until);
        entries.iter().find(|(other, ..)| *other == key).map(|(.., value)| value.clone())
    }

    fn put(&self, key: &str, value: Value, now: Uptime) {
        let mut entries = self.entries.borrow_mut();
        if entries.len() >= CACHE_ENTRIES {
            entries.pop_front();
        }
        entries.push_back((sha256_hex(key.as_bytes()), now + self.keep, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_anything_needs_create_however_the_path_is_spelt() {
        for (line, verb, subresources) in [
            ("GET /exec/a/b/c", "create", "proxy"),
            ("GET /%65xec/a/b/c", "create", "proxy"),
            ("GET /portForward/a/b", "create", "proxy"),
            ("GET /containerLogs/a/b/c", "get", "proxy"),
            ("GET /pods/", "get", "pods proxy"),
            ("GET /metrics/resource", "get", "metrics"),
            ("GET /", "get", "proxy"),
        ] {
            let (request, _) = Request::parse(format!("{line} HTTP/1.1\r\n\r\n").as_bytes()).unwrap().unwrap();
            let needed = needs(&request).unwrap();
            assert_eq!((needed.0, needed.1.join(" ").as_str()), (verb, subresources), "{line}");
        }
    }

    #[test]
    fn a_certificate_names_nobody_once_expired_or_without_a_name() {
        let at = Timestamp::from_seconds;
        let nameless = x509::Summary { organizations: vec!["g".into()], not_after: at(5), ..Default::default() };
        let named = x509::Summary { common_name: "u".into(), ..nameless.clone() };
        let user = json!({"username": "u", "groups": ["g", "system:authenticated"]});
        assert_eq!(certificate_user(&named, at(5)), Some(user));
        assert_eq!((certificate_user(&named, at(6)), certificate_user(&nameless, at(5))), (None, None));
        assert!(unauthorized(Some(&named), at(6)).message.ends_with("the node's clock says 1970-01-01T00:00:06Z"));
        assert_eq!(unauthorized(Some(&nameless), at(5)).message, "Unauthorized");
    }

    #[test]
    fn the_cache_forgets_by_age_and_by_number() {
        let (cache, start) = (Cache::new(KEEP_USER), Uptime(0));
        (0..=CACHE_ENTRIES).for_each(|number| cache.put(&number.to_string(), number.into(), start));
        assert_eq!((cache.get("0", start), cache.get("1", start)), (None, Some(1.into())));
        assert_eq!(cache.get("1", start + KEEP_USER), None);
    }
}
