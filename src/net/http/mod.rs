//! The one way to make an HTTP client: a blocking `ureq::Agent` with our TLS, proxies, timeouts and small buffers.
//!
//! An agent is cheap and owns its connections. `agent.clone().shutdown()`, from any thread, fails every request of
//! that agent at once, blocked reads and connects included. So give a watch or a download an agent of its own.

mod buffers;
mod connection;
mod proxy;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

pub use proxy::{Proxy, is_loopback, url_auth};

use super::tls::{self, Identity, Trust};
use crate::sys::{Error, VERSION};

/// Also the limit on a response's headers.
const INPUT_BUFFER: usize = 32 << 10;
/// Also the limit on one request header, of which bearer tokens are the longest.
const OUTPUT_BUFFER: usize = 16 << 10;

#[derive(Clone, Debug)]
pub struct Options {
    pub trust: Trust,
    pub identity: Identity,
    /// The name to ask for and expect in the server's certificate, in place of the URL's host.
    pub server_name: Option<String>,
    pub proxy: Proxy,
    /// For TCP, the proxy and TLS together.
    pub connect_timeout: Duration,
    /// How long one read or write may wait. With `None`, only TCP keep-alive notices a dead peer.
    pub read_timeout: Option<Duration>,
    /// For a whole request, its body included.
    pub total_timeout: Option<Duration>,
    /// How many to follow, dropping `Authorization`. With 0, the caller gets the redirect.
    pub redirects: u32,
    /// How long an unused connection may be kept for the next request.
    pub idle_age: Duration,
    /// How many such connections to keep for each host.
    pub idle_connections: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            trust: Trust::Public,
            identity: Identity::default(),
            server_name: None,
            proxy: Proxy::FromEnvironment,
            connect_timeout: Duration::from_secs(30),
            read_timeout: Some(Duration::from_secs(60)),
            total_timeout: None,
            redirects: 0,
            idle_age: Duration::from_secs(90),
            idle_connections: 2,
        }
    }
}

impl Options {
    /// Every status is a response, not an error, and bodies arrive as the server sent them.
    pub fn agent(&self) -> ureq::Agent {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .user_agent(format!("coracle/{VERSION}"))
            .max_redirects(self.redirects)
            .input_buffer_size(INPUT_BUFFER)
            .output_buffer_size(OUTPUT_BUFFER)
            .max_response_header_size(INPUT_BUFFER - 1024)
            .max_idle_connections_per_host(self.idle_connections)
            .max_idle_age(self.idle_age)
            .timeout_connect(Some(self.connect_timeout))
            .timeout_per_read(self.read_timeout)
            .timeout_per_write(self.read_timeout)
            .timeout_global(self.total_timeout)
            .build();
        ureq::Agent::with_parts(config, connection::Dialer(self.clone()), connection::NoLookup)
    }
}

/// An `Authorization` value.
pub fn basic_auth(user: &str, password: &str) -> String {
    use base64::Engine;
    format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// A failed request or body read (`explain(io_error.into())`), in plain words. It never quotes the URL.
pub fn explain(error: ureq::Error) -> Error {
    match error {
        ureq::Error::Io(error) => explain_io(error),
        ureq::Error::Timeout(ureq::Timeout::Connect) => Error::new("the connection timed out"),
        ureq::Error::Timeout(_) => Error::new("timed out waiting for the server"),
        ureq::Error::BadUri(_) => Error::new("the URL is not a valid http or https URL"),
        ureq::Error::ConnectProxyFailed(why) => Error::new(why),
        other => Error::new(other.to_string()),
    }
}

fn explain_io(error: io::Error) -> Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(failure) => tls::explain(failure),
        None if error.kind() == io::ErrorKind::UnexpectedEof => Error::new("the server closed the connection early"),
        None => error.into(),
    }
}
