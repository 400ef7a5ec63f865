//! Requests to one repository at one endpoint, answering its challenges with each login in turn.

use serde_json::Value;

use super::client::{Ask, Client, MAX_SMALL_BODY, Response, is_loopback};
use super::docker_config;
use super::wire::{self, Challenge, Url};
use crate::image::credentials::Login;
use crate::image::job::Job;
use crate::image::oci::text;
use crate::image::record::Access;
use crate::image::settings::Endpoint;
use crate::image::{Inner, PullError, Reference, RegistrySettings};
use crate::net::http::basic_auth;
use crate::sys::{Error, Result};

pub struct Session<'a> {
    client: Client<'a>,
    settings: &'a RegistrySettings,
    pub job: &'a Job,
    name: &'a Reference,
    endpoint: &'a Endpoint,
    /// The pod's logins, then, once a challenge has come, the node's.
    logins: Vec<Login>,
    pod_logins: usize,
    /// Which of `logins` is being tried.
    current: usize,
    challenge: Option<Challenge>,
    authorization: Option<String>,
}

impl<'a> Session<'a> {
    /// A pod's logins are for the image's own registry, and never go to a mirror.
    pub fn new(images: &'a Inner, job: &'a Job, name: &'a Reference, endpoint: &'a Endpoint, logins: &[Login]) -> Self {
        let logins = if endpoint.registry() == name.registry() { logins.to_vec() } else { Vec::new() };
        Self {
            client: Client::new(images, job, endpoint),
            settings: &images.settings,
            job,
            name,
            endpoint,
            pod_logins: logins.len(),
            logins,
            current: 0,
            challenge: None,
            authorization: None,
        }
    }

    pub fn access(&self) -> Access {
        match self.account().filter(|_| self.authorization.is_some()) {
            Some(fingerprint) => Access::Logins(vec![fingerprint]),
            None => Access::Everyone,
        }
    }

    /// The fingerprint of the current login, if it is the pod's.
    fn account(&self) -> Option<String> {
        let login = self.logins.get(self.current).filter(|_| self.current < self.pod_logins)?;
        Some(login.fingerprint(self.name.registry()))
    }

    /// Asks for `kind/version` in the repository, logging in if challenged. Any status may come back.
    pub fn request(&mut self, kind: &str, version: &str, ask: Ask) -> Result<Response, PullError> {
        let mut path = format!("{}/{}/{kind}/{version}", self.endpoint.path, self.name.repository());
        // A mirror of several registries learns from `ns` which one is meant.
        if self.endpoint.registry() != self.name.registry() {
            path = format!("{path}?{}", wire::form(&[("ns", self.name.registry())]));
        }
        let (mut just_authorized, mut may_ask_as_guest) = (false, true);
        loop {
            let (authorization, account) = (self.authorization.as_deref(), &self.account().unwrap_or_default());
            let (home, response) = self.client.ask_home(&path, Ask { authorization, account, ..ask })?;
            if response.status() == 401 && response.url.origin() != home.origin() {
                let step = format!("{} redirects to another server, which gets no login", home.origin());
                self.ask_as_guest(response, std::mem::take(&mut may_ask_as_guest)).map_err(|e| e.during(step))?;
                continue;
            }
            // Some registries answer 403 or 404 to a login that is valid but has no right to the repository.
            let has_another = self.challenge.is_some() && self.current + 1 < self.logins.len();
            let denied = response.status() == 401 || (matches!(response.status(), 403 | 404) && has_another);
            if !denied || response.url.origin() != home.origin() {
                return Ok(response);
            }
            // A 401 to an older token means only that it has expired.
            if just_authorized || response.status() != 401 {
                if !has_another {
                    return Ok(response);
                }
                self.current += 1;
            }
            let Some(challenge) = response.challenge().or(self.challenge.clone()) else { return Ok(response) };
            if self.challenge.replace(challenge.clone()).is_none() {
                self.add_node_logins();
            }
            if self.logins.is_empty() && challenge == Challenge::Basic {
                return Ok(response);
            }
            response.discard();
            self.authorization = Some(loop {
                match self.authorize(&challenge, &home, self.logins.get(self.current).cloned().as_ref()) {
                    Err(error) if !error.is_unreachable() && self.current + 1 < self.logins.len() => self.current += 1,
                    authorized => break authorized?,
                }
            });
            just_authorized = true;
        }
    }

    /// A vanity name may redirect to a registry, such as ghcr.io, that wants a token even for public images.
    fn ask_as_guest(&mut self, refusal: Response, allowed: bool) -> Result<(), PullError> {
        let Some(challenge @ Challenge::Bearer { .. }) = refusal.challenge().filter(|_| allowed) else {
            return Err(refusal.failure());
        };
        let url = refusal.url.clone();
        refusal.discard();
        let pass = self.authorize(&challenge, &url, None)?;
        self.client.guest_passes.insert(url.origin(), pass);
        Ok(())
    }

    fn add_node_logins(&mut self) {
        let (paths, registry) = (&self.settings.docker_configs, self.endpoint.registry());
        self.logins.extend(self.settings.login(&self.endpoint.address));
        self.logins.extend(docker_config::logins(paths, &registry, self.name.repository(), self.job));
    }

    /// The value of `Authorization` that answers a challenge with a login, or with none.
    fn authorize(&mut self, challenge: &Challenge, home: &Url, login: Option<&Login>) -> Result<String, PullError> {
        let basic = match login {
            Some(Login::RegistryToken(token)) => return Ok(format!("Bearer {token}")),
            Some(Login::Password { user, password }) => Some(basic_auth(user, password)),
            _ => None,
        };
        let Challenge::Bearer { realm, service, scope } = challenge else {
            return Ok(basic.ok_or_else(|| Error::new("the registry wants a password, not a token"))?);
        };
        let mut url = home.join(realm).ok_or_else(|| Error::new("the registry's token realm is not a valid URL"))?;
        let plain_is_expected = url.origin() == home.origin()
            || (is_loopback(&url.address) && is_loopback(&home.address) && !home.tls)
            || self.settings.names_plain(&url.address);
        if login.is_some() && !url.tls && !plain_is_expected {
            let cause = format!("the registry asks for the login to be sent unencrypted to {}", url.origin());
            return Err(Error::new(cause).remedy("Give that server TLS, or list it as an http:// endpoint.").into());
        }
        let pull = format!("repository:{}:pull", self.name.repository());
        let (scope, account) = (if scope.is_empty() { &pull } else { scope }, &self.account().unwrap_or_default());
        let mut fields = vec![("service", service.as_str())];
        let response = if let Some(Login::IdentityToken(token)) = login {
            fields.extend([("scope", scope.as_str()), ("client_id", "coracle")]);
            fields.extend([("grant_type", "refresh_token"), ("refresh_token", token)]);
            let (headers, body) = (&[("content-type", "application/x-www-form-urlencoded")], &wire::form(&fields));
            self.client.ask(&url, Ask { method: "POST", headers, body, account, ..Ask::default() })?
        } else {
            fields.extend(scope.split(' ').map(|scope| ("scope", scope)));
            url.path = format!("{}{}{}", url.path, if url.path.contains('?') { '&' } else { '?' }, wire::form(&fields));
            self.client.ask(&url, Ask { method: "GET", authorization: basic.as_deref(), account, ..Ask::default() })?
        };
        if response.status() != 200 {
            return Err(response.failure().during("cannot get a token"));
        }
        let answer: Value = serde_json::from_slice(&response.bytes(MAX_SMALL_BODY)?).unwrap_or_default();
        let token = [text(&answer, "token"), text(&answer, "access_token")].into_iter().find(|token| !token.is_empty());
        Ok(format!("Bearer {}", token.ok_or_else(|| Error::new(format!("{} gave no token", url.origin())))?))
    }
}
