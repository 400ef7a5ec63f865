//! HTTP for one endpoint and the hosts that it sends us to: TLS settings, redirects, and waiting when told to.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::sync::Mutex;
use std::time::Duration;

use super::retry;
use super::wire::{self, Challenge, Url};
use crate::image::credentials::split_port;
use crate::image::job::Job;
use crate::image::settings::Endpoint;
use crate::image::{Inner, PullError};
use crate::net::http::{self, Options};
use crate::net::tls::Identity;
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{Error, Result, lock, random_u64};

const MAX_REDIRECTS: usize = 10;
/// For a token or an error.
pub const MAX_SMALL_BODY: u64 = 64 << 10;
/// Short, because a pod with a cached image waits this long to learn that it is offline.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Until when servers have asked, by `Retry-After`, to be left alone.
#[derive(Default)]
pub struct Quiet(Mutex<BTreeMap<String, Uptime>>);

impl Quiet {
    fn keep(&self, server: String, until: Uptime) {
        lock(&self.0).insert(server, until);
    }

    fn left(&self, server: &str, now: Uptime) -> Option<Duration> {
        let mut servers = lock(&self.0);
        servers.retain(|_, until| *until > now);
        servers.get(server).map(|until| until.since(now))
    }
}

pub struct Response {
    inner: ureq::http::Response<ureq::Body>,
    /// Where it came from, after redirects.
    pub url: Url,
}

impl Response {
    pub fn status(&self) -> u16 {
        self.inner.status().as_u16()
    }

    pub fn header(&self, name: &str) -> &str {
        self.inner.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn reader(&mut self) -> ureq::BodyReader<'_> {
        self.inner.body_mut().as_reader()
    }

    pub fn bytes(mut self, limit: u64) -> Result<Vec<u8>, PullError> {
        let (mut bytes, origin) = (Vec::new(), self.url.origin());
        let read = self.reader().take(limit + 1).read_to_end(&mut bytes);
        read.map_err(|error| PullError::unreachable(http::explain(error.into()).during(origin)))?;
        if bytes.len() as u64 > limit {
            return Err(Error::new(format!("the answer is larger than the limit of {} KiB", limit >> 10)).into());
        }
        Ok(bytes)
    }

    /// Reads it to the end, so that the connection can serve the next request.
    pub fn discard(self) {
        let _ = self.bytes(MAX_SMALL_BODY);
    }

    pub fn challenge(&self) -> Option<Challenge> {
        let headers = self.inner.headers().get_all("www-authenticate");
        wire::challenge(&headers.iter().filter_map(|value| value.to_str().ok()).collect::<Vec<_>>().join(","))
    }

    /// The error for a status that the caller has no use for.
    pub fn failure(self) -> PullError {
        let (status, origin) = (self.status(), self.url.origin());
        let reason = self.inner.status().canonical_reason().unwrap_or_default();
        let said = self.bytes(MAX_SMALL_BODY).ok().and_then(|body| wire::error_message(&body));
        let said = said.map(|said| format!(": {said}")).unwrap_or_default();
        let error = Error::new(format!("{origin} answered {status} {reason}{said}"));
        match status {
            401 | 403 => error.remedy("Check the image's name, and the pull secret or `docker login`.").into(),
            404 => error.remedy("Check the image's name and tag.").into(),
            429 => PullError::unreachable(error.during("rate limit").remedy("Wait, log in, or use a mirror.")),
            408 | 500.. => PullError::unreachable(error),
            _ => error.into(),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Ask<'a> {
    pub method: &'a str,
    pub headers: &'a [(&'a str, &'a str)],
    pub body: &'a str,
    /// Like `body`, it goes only to the scheme, host and port that are first asked.
    pub authorization: Option<&'a str>,
    /// Whom a rate limit would be counted against.
    pub account: &'a str,
    /// The answer will be checked against a digest, so a redirect may lead to plain HTTP.
    pub verified: bool,
}

pub struct Client<'a> {
    images: &'a Inner,
    job: &'a Job,
    endpoint: &'a Endpoint,
    /// `None` until a loopback registry has shown which it speaks.
    tls: Option<bool>,
    /// By origin.
    agents: Vec<(String, ureq::Agent)>,
    /// By origin, the `Authorization` that a host gave to anyone who asked, after we were redirected to it.
    pub guest_passes: BTreeMap<String, String>,
}

impl<'a> Client<'a> {
    pub fn new(images: &'a Inner, job: &'a Job, endpoint: &'a Endpoint) -> Self {
        let tls = endpoint.tls.or((!is_loopback(&endpoint.address)).then_some(true));
        Self { images, job, endpoint, tls, agents: Vec::new(), guest_passes: BTreeMap::new() }
    }

    /// Asks the endpoint itself, and says at which URL it was found.
    pub fn ask_home(&mut self, path: &str, ask: Ask) -> Result<(Url, Response), PullError> {
        loop {
            // In doubt, plain first: a TLS server rejects it at once, while a plain one may sit on a handshake.
            let url = Url::new(self.tls == Some(true), &self.endpoint.address, path.to_owned());
            let answer = self.ask(&url, ask);
            if url.tls == (self.tls == Some(true)) {
                return answer.map(|response| (url, response));
            }
        }
    }

    /// Waits and asks again while the server is busy. A wait that is too long for here is kept for later pulls.
    pub fn ask(&mut self, url: &Url, ask: Ask) -> Result<Response, PullError> {
        let (origin, mut retries) = (url.origin(), 0);
        let limited = format!("{origin} {}", ask.account);
        if let Some(left) = self.images.quiet.left(&limited, Uptime::now()) {
            let cause = format!("rate limit: {origin} asked for no request in the next {} s", left.as_secs() + 1);
            return Err(PullError::unreachable(Error::new(cause)));
        }
        loop {
            let response = self.follow(url, ask)?;
            if !matches!(response.status(), 408 | 429 | 500 | 502..=504) {
                return Ok(response);
            }
            let asked = retry::retry_after(response.header("retry-after"), response.header("date"), Timestamp::now());
            let Some(wait) = retry::delay(retries, asked, random_u64()) else {
                self.images.quiet.keep(limited, Uptime::now() + asked.unwrap_or_default());
                return Err(response.failure());
            };
            response.discard();
            self.job.back_off(wait)?;
            retries += 1;
        }
    }

    fn follow(&mut self, first: &Url, ask: Ask) -> Result<Response, PullError> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let pass = self.guest_passes.get(&url.origin()).cloned();
            let authorization = if url.origin() == first.origin() { ask.authorization } else { pass.as_deref() };
            let response = self.send(&url, Ask { authorization, ..ask })?;
            if !matches!(response.status(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            let refuse = |why: &str| Error::new(format!("{} redirects {why}", url.origin()));
            let next = url.join(response.header("location")).ok_or_else(|| refuse("to an invalid URL"))?;
            if url.tls && !next.tls && !ask.verified {
                return Err(refuse("from HTTPS to plain HTTP").into());
            }
            if !ask.body.is_empty() && next.origin() != first.origin() {
                return Err(refuse("a login to another server").into());
            }
            response.discard();
            url = next;
        }
        Err(Error::new(format!("{} redirects more than {MAX_REDIRECTS} times", first.origin())).into())
    }

    fn send(&mut self, url: &Url, ask: Ask) -> Result<Response, PullError> {
        self.job.check()?;
        let agent = self.agent(url)?;
        let attempt = || {
            let request = ureq::http::Request::builder().method(ask.method).uri(url.origin() + &url.path);
            let headers = ask.headers.iter().copied().chain(ask.authorization.map(|value| ("authorization", value)));
            let request = headers.fold(request, |request, (name, value)| request.header(name, value));
            match ask.body {
                "" => agent.run(request.body(())?),
                body => agent.run(request.body(body.as_bytes())?),
            }
        };
        // A server may close a kept connection just as we use it.
        let answer = attempt().or_else(|error| if is_hang_up(&error) { attempt() } else { Err(error) });
        self.tls.get_or_insert(match &answer {
            Ok(response) => response.status() == 400,
            Err(error) => is_hang_up(error) || matches!(error, ureq::Error::Protocol(_)),
        });
        answer.map(|inner| Response { inner, url: url.clone() }).map_err(|error| {
            let plain = is_not_tls(&error);
            let error = http::explain(error).during(url.origin());
            let remedy =
                format!("To allow plain HTTP, make http://{} its endpoint in the registries file.", url.address);
            PullError::unreachable(if plain { error.remedy(remedy) } else { error })
        })
    }

    /// A host that the registry sends us to is trusted as the registry is, unless it has settings of its own.
    fn agent(&mut self, url: &Url) -> Result<ureq::Agent> {
        if let Some((_, agent)) = self.agents.iter().find(|(origin, _)| *origin == url.origin()) {
            return Ok(agent.clone());
        }
        let (settings, home) = (&self.images.settings, &self.endpoint.address);
        let (trust, identity) = match url.tls {
            false => Default::default(),
            true if url.address == Url::new(true, home, String::new()).address => {
                settings.tls(home)?.unwrap_or_default()
            }
            true => match settings.tls(&url.address)? {
                Some(own) => own,
                None => (settings.tls(home)?.unwrap_or_default().0, Identity::default()),
            },
        };
        let read_timeout = Some(self.job.limits.read_timeout);
        let options = Options { trust, identity, connect_timeout: CONNECT_TIMEOUT, read_timeout, ..Options::default() };
        let agent = options.agent();
        self.job.adopt(&agent)?;
        self.agents.push((url.origin(), agent.clone()));
        Ok(agent)
    }
}

pub fn is_loopback(address: &str) -> bool {
    http::is_loopback(split_port(address).0)
}

fn is_hang_up(error: &ureq::Error) -> bool {
    let hang_ups = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset, ErrorKind::UnexpectedEof];
    matches!(error, ureq::Error::Io(error) if hang_ups.contains(&error.kind()))
}

fn is_not_tls(error: &ureq::Error) -> bool {
    let ureq::Error::Io(error) = error else { return false };
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::InvalidMessage(_)))
}
