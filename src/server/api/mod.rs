//! The standalone node's Kubernetes API, over HTTPS. Only the administrator's certificate is let in.

mod authority;
mod discovery;
mod form;
mod listen;
mod pods;
mod proxy;
mod read;
mod route;
mod table;
mod tls;
mod write;

use std::rc::Rc;

pub use authority::Authority;
pub use listen::{Settings, Whereabouts};
use serde_json::Value;

use super::http::{self, JSON, Refusal, Request, Response, Seat, Seats, Service};
use super::https;
use crate::api::{Failure, Reply};
use crate::model::FieldError;
use crate::node::Node;
use crate::store::Store;
use crate::sys::Result;
use crate::sys::task::{self, Boxed, Task};
use route::{Route, Verb};
use tls::Tls;

/// As in Kubernetes.
const MAX_BODY_BYTES: usize = 3 << 20;

struct Server {
    node: Rc<Node>,
    store: Store,
    tls: Tls,
}

/// Fails only if `settings` name a port that cannot be had. Dropping the task closes the port and its connections.
pub fn serve(node: Rc<Node>, store: Store, settings: Settings) -> Result<Task> {
    let dirs = node.dirs();
    let tls = Tls::new(Authority::open(dirs)?)?;
    let listener = settings.listen(dirs)?;
    let server = Rc::new(Server { node, store, tls });
    Ok(task::spawn(async move {
        let (Some(listener), mut seats) = (listener, Seats::default()) else { return };
        loop {
            match listener.accept().await {
                Err(error) => Seats::accept_failed(error).await,
                Ok((stream, peer)) => {
                    let server = server.clone();
                    let connection = move |seat| -> Boxed<'static, ()> {
                        Box::pin(async move { _ = connection(server, stream, seat).await })
                    };
                    seats.admit(Some(peer.ip().to_canonical()), Box::new(connection)).await;
                }
            }
        }
    }))
}

async fn connection(server: Rc<Server>, stream: smol::Async<std::net::TcpStream>, seat: Seat) -> Option<()> {
    let reached_at = stream.get_ref().local_addr().ok()?.ip().to_canonical();
    let config = server.tls.config(&server.node.facts(), reached_at).inspect_err(|error| log::warn!("{error}")).ok()?;
    let (wire, certificate) = https::handshake(config, stream).await.ok()?;
    let is_admin = certificate.is_some_and(|shown| server.tls.is_admin(&shown));
    http::serve(wire, &Client { server, is_admin, seat }).await;
    Some(())
}

struct Client {
    server: Rc<Server>,
    is_admin: bool,
    seat: Seat,
}

impl Service for Client {
    /// Every request passes here, before its body is read or its path is looked at.
    fn admit(&self, request: &Request) -> Result<usize, Refusal> {
        if !self.is_admin {
            return Err(Refusal::new(Failure::UNAUTHORIZED, "Unauthorized"));
        }
        if request.header("impersonate-user").is_some() {
            let message = "this API has one user, the administrator, and cannot act as another. Leave out --as.";
            return Err(Refusal::new(Failure::FORBIDDEN, message));
        }
        self.seat.trust().map(|()| MAX_BODY_BYTES)
    }

    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>> {
        Box::pin(async move { Ok(self.server.answer(request).await.unwrap_or_else(|failure| status(&failure))) })
    }

    fn explain(&self, refusal: Refusal) -> (&'static str, Vec<u8>) {
        (JSON, line(&Failure::from(refusal).to_status().to_string()))
    }
}

impl Server {
    async fn answer(&self, request: &Request) -> Reply<Response> {
        let path = request.path();
        if let Some(answer) = discovery::answer(&request.method, &path) {
            return answer;
        }
        let Route { verb, at } = route::find(&request.method, &path, request.switch("watch"))?;
        match verb {
            Verb::Get => read::get(&self.store, &at, request),
            Verb::List => read::list(&self.store, &at, request),
            Verb::Watch => read::watch(&self.store, at, request),
            Verb::Connect => Box::pin(pods::answer(&self.node, &self.store, at, request)).await,
            Verb::Proxy => Box::pin(proxy::answer(&self.store, &at, request)).await,
            _ => Box::pin(write::answer(&self.store, verb, &at, request)).await,
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.code, refusal.message)
    }
}

fn status(failure: &Failure) -> Response {
    let code = if failure.code == 0 { 500 } else { failure.code };
    let headers = match failure.retry_after.as_secs() {
        0 => String::new(),
        seconds => format!("Retry-After: {seconds}\r\n"),
    };
    Response::Json(code, headers, line(&failure.to_status().to_string()))
}

fn line(json: &str) -> Vec<u8> {
    [json.as_bytes(), b"\n"].concat()
}

/// A 422 for a parameter. `kind` is that of the request's options, such as `ListOptions`.
fn invalid(kind: &str, field: &str, message: String) -> Failure {
    let error = FieldError { field: field.into(), message };
    let (reason, message) = (error.reason(), Value::from(error.message.as_str()));
    let details = format!(
        r#"{{"group":"meta.k8s.io","kind":"{kind}","causes":[{{"reason":"{reason}","field":"{field}","message":{message}}}]}}"#
    );
    let failure = Failure::new(Failure::INVALID, format!("{kind}.meta.k8s.io \"\" is invalid: {error}"));
    Failure { details: serde_json::from_str(&details).ok(), ..failure }
}

/// A parameter that is absent or empty gives `None`.
fn number(request: &Request, name: &str) -> Reply<Option<i64>> {
    let text = request.parameter(name).filter(|text| !text.is_empty());
    let malformed = |_| Failure::new(Failure::BAD_REQUEST, format!("{name} must be a whole number"));
    text.map(|text| text.parse().map_err(malformed)).transpose()
}

/// The store's JSON always parses.
fn tree(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_default()
}
