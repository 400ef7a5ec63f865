//! The HTTPS server through which a cluster reaches this node. Every request is authenticated and authorised.

mod access;
mod certificate;
pub(super) mod metrics;

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use smol::Async;

use super::api::Whereabouts;
use super::http::{self, JSON, Refusal, Request, Response, Seat, Seats, Service, TEXT};
use super::{https, routes};
use crate::api::{Api, x509};
use crate::node::Node;
use crate::node::stats::Sampler;
use crate::sys::clock::Uptime;
use crate::sys::task::{self, Boxed, Task};
use crate::sys::{Result, printable};
use access::Access;
use certificate::Tls;

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Strangers must not be able to fill the log.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Either unspecified address means all of the machine's, in both families.
    pub address: IpAddr,
    pub port: u16,
    /// Both or neither. Without them the node signs a certificate for itself.
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Where a certificate from the cluster will appear, with its key, to replace the node's own.
    pub signed_file: Option<PathBuf>,
    /// PEM. If it is empty, only tokens are accepted.
    pub client_ca: Vec<u8>,
}

impl Default for Settings {
    fn default() -> Self {
        let address = Ipv4Addr::UNSPECIFIED.into();
        Self { address, port: 10250, certificate_file: None, key_file: None, signed_file: None, client_ca: Vec::new() }
    }
}

struct Server {
    node: Rc<Node>,
    access: Access,
    sampler: Sampler,
    quiet_until: Cell<Uptime>,
}

/// Dropping the task closes the port and its connections.
pub fn serve(node: Rc<Node>, api: Rc<dyn Api>, settings: Settings) -> Result<Task> {
    let name = node.facts().name.clone();
    let mut tls = Tls::new(&settings, node.dirs(), &name)?;
    let address = SocketAddr::new(settings.address, settings.port);
    let listener = https::listen(address, false).map_err(|error| {
        error.during(format!("cannot listen on {address}")).remedy("Stop any other node agent, or choose another port.")
    })?;
    Whereabouts::Cluster.record(node.dirs());
    let access = Access::new(api, name);
    let server = Rc::new(Server { node, access, sampler: Sampler::default(), quiet_until: Cell::default() });
    Ok(task::spawn(async move {
        let mut seats = Seats::default();
        loop {
            let (stream, peer) = match listener.accept().await {
                Ok((stream, peer)) => (stream, peer.ip().to_canonical()),
                Err(error) => {
                    Seats::accept_failed(error).await;
                    continue;
                }
            };
            match tls.config().await {
                Err(error) => server.complain(peer, &error.to_string()),
                Ok(config) => {
                    let server = server.clone();
                    let connection = move |seat| -> Boxed<'static, ()> {
                        Box::pin(async move { _ = connection(server, config, stream, peer, seat).await })
                    };
                    seats.admit(Some(peer), Box::new(connection)).await;
                }
            }
        }
    }))
}

async fn connection(
    server: Rc<Server>,
    config: Arc<ServerConfig>,
    stream: Async<TcpStream>,
    peer: IpAddr,
    seat: Seat,
) -> Option<()> {
    let handshake = https::handshake(config, stream).await;
    let (wire, certificate) = handshake.inspect_err(|error| server.handshake_failed(peer, error)).ok()?;
    let certificate = certificate.and_then(|der| x509::summary(&der).ok());
    http::serve(wire, &Client { server, peer, certificate, seat }).await;
    Some(())
}

impl Server {
    fn handshake_failed(&self, peer: IpAddr, error: &std::io::Error) {
        if let Some(rustls::Error::InvalidCertificate(cause)) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            let advice = "If that is the API server, check --client-ca-file";
            let other = || format!("its certificate is not accepted: {cause}. {advice}");
            self.complain(
                peer,
                &crate::net::tls::explain_dates("its", cause).map_or_else(other, |why| why.to_string()),
            );
        }
    }

    fn complain(&self, peer: IpAddr, why: &str) {
        if Uptime::now() >= self.quiet_until.get() {
            self.quiet_until.set(Uptime::now() + COMPLAINT_INTERVAL);
            log::warn!("refused a client at {peer}: {}", printable(why));
        }
    }
}

struct Client {
    server: Rc<Server>,
    peer: IpAddr,
    /// Verified during the handshake.
    certificate: Option<x509::Summary>,
    seat: Seat,
}

impl Service for Client {
    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>> {
        Box::pin(async move {
            let Server { node, access, sampler, .. } = &*self.server;
            let checked = access.check(self.certificate.as_ref(), request).await;
            checked.inspect_err(|refusal| self.server.complain(self.peer, &refusal.message))?;
            self.seat.trust()?;
            let (content_type, body) = match (request.method.as_str(), &request.path()[..]) {
                ("GET", ["healthz"] | ["healthz", "ping"]) => (TEXT, "ok".into()),
                ("GET", ["stats", "summary"]) => (JSON, metrics::summary(&sampler.sample(node).await?)),
                ("GET", ["metrics", "resource"]) => (PROMETHEUS, metrics::resources(&sampler.sample(node).await?)),
                ("GET", ["metrics"]) => (PROMETHEUS, metrics::agent(node)),
                _ => return routes::answer(node, request).await,
            };
            Ok(Response::Whole(content_type, body.into_bytes()))
        })
    }
}
