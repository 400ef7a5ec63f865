//! Logins for registries: Docker's `config.json` in both its forms, matched to images as the kubelet matches them.

use std::collections::BTreeMap;

use base64::Engine;
use serde_json::Value;

use super::oci::text;
use super::reference::{DOCKER_HUB, excerpt};
use crate::model::parse_json;
use crate::sys::{Error, Result, sha256_hex};

pub const MAX_CONFIG: u64 = 1 << 20;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Password {
        user: String,
        password: String,
    },
    /// Exchanged for access tokens.
    IdentityToken(String),
    /// Sent to the registry as it is.
    RegistryToken(String),
}

impl Login {
    /// From an entry of `auths`, or the `auth` of a registries file. `None` if it holds nothing.
    pub fn read(entry: &Value) -> Result<Option<Self>> {
        let either = |keys: [&str; 2]| keys.iter().map(|key| text(entry, key)).find(|token| !token.is_empty());
        if let Some(token) = either(["identitytoken", "identity_token"]) {
            return Ok(Some(Self::IdentityToken(token.to_owned())));
        }
        if let Some(token) = either(["registrytoken", "token"]) {
            return Ok(Some(Self::RegistryToken(token.to_owned())));
        }
        let decoded;
        let (user, password) = match text(entry, "auth").split_whitespace().collect::<String>().trim_end_matches('=') {
            "" => (text(entry, "username"), text(entry, "password")),
            encoded => {
                let bytes = base64::prelude::BASE64_STANDARD_NO_PAD.decode(encoded).unwrap_or_default();
                decoded = String::from_utf8(bytes).unwrap_or_default();
                decoded.split_once(':').ok_or_else(|| Error::new("`auth` is not USER:PASSWORD in base64"))?
            }
        };
        let given = !user.is_empty() || !password.is_empty();
        Ok(given.then(|| Self::Password { user: user.to_owned(), password: password.to_owned() }))
    }

    /// What the store keeps to recognise this login again.
    pub fn fingerprint(&self, registry: &str) -> String {
        let (user, secret) = match self {
            Self::Password { user, password } => (user.as_str(), password),
            Self::IdentityToken(token) | Self::RegistryToken(token) => ("", token),
        };
        sha256_hex(format!("{registry}\0{user}\0{secret}").as_bytes())
    }
}

/// A pod's pull secrets.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// By `HOST[:PORT][/PATH]`, in the order given.
    logins: BTreeMap<String, Vec<Login>>,
}

impl Credentials {
    /// Adds a `.dockerconfigjson` or a `.dockercfg`. An error never quotes it.
    pub fn add_docker_config(&mut self, bytes: &[u8]) -> Result<()> {
        let config = parse_config(bytes)?;
        self.add(if config["auths"].is_object() { &config["auths"] } else { &config })
    }

    pub(super) fn add(&mut self, auths: &Value) -> Result<()> {
        for (key, entry) in auths.as_object().into_iter().flatten() {
            let key = location(key);
            let login = Login::read(entry).map_err(|error| error.during(format!("entry {:?}", excerpt(&key))))?;
            self.logins.entry(key).or_default().extend(login);
        }
        Ok(())
    }

    /// The most specific first.
    pub(super) fn matching(&self, registry: &str, repository: &str) -> Vec<Login> {
        let mut found = Vec::new();
        for (_, logins) in self.logins.iter().rev().filter(|(key, _)| covers(key, registry, repository)) {
            for login in logins {
                if !found.contains(login) {
                    found.push(login.clone());
                }
            }
        }
        found
    }
}

pub fn parse_config(bytes: &[u8]) -> Result<Value> {
    if bytes.len() as u64 > MAX_CONFIG {
        return Err(Error::new("it is larger than the limit of 1 MiB"));
    }
    let config = parse_json(bytes).ok().filter(Value::is_object);
    config.ok_or_else(|| Error::new("it is not a Docker configuration in JSON"))
}

/// A key as people write them, such as `https://index.docker.io/v1/`, as `HOST[:PORT][/PATH]`.
pub fn location(key: &str) -> String {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { DOCKER_HUB } else { host };
    if matches!(path, "" | "v1" | "v2") { host.to_owned() } else { format!("{host}/{path}") }
}

/// Each label of the host may be a pattern; the ports must be equal, and the path a prefix.
fn covers(key: &str, registry: &str, repository: &str) -> bool {
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let ((pattern, key_port), (name, port)) = (split_port(host), split_port(registry));
    let labels_match = pattern.split('.').count() == name.split('.').count()
        && pattern.split('.').zip(name.split('.')).all(|(pattern, label)| wildcard(pattern, label));
    labels_match && key_port == port && repository.starts_with(path)
}

pub fn split_port(address: &str) -> (&str, &str) {
    address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""))
}

fn wildcard(pattern: &str, text: &str) -> bool {
    let Some((first, starred)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = starred.rsplit_once('*').unwrap_or(("", starred));
    let inner = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::Reference;

    #[test]
    fn keys_match_as_on_the_kubelet() {
        for (key, image, want) in [
            ("https://index.docker.io/v1/", "busybox", true),
            ("docker.io", "me/app", true),
            ("docker.io", "quay.io/me/app", false),
            ("https://r.example/v2/", "r.example/app", true),
            ("r.example", "r.example:5000/app", false),
            ("http://r.example:5000", "r.example:5000/app", true),
            ("*.example", "r.example/app", true),
            ("*.example", "a.r.example/app", false),
            ("*.*.example", "a.r.example/app", true),
            ("app*-*u.example", "app1-eu.example/app", true),
            ("app*.example", "web.example/app", false),
            ("r.example", "r.example.net/app", false),
            ("r.example/team", "r.example/team/app", true),
            ("r.example/v2/team", "r.example/team/app", true),
            ("r.example/team", "r.example/other/app", false),
            ("[::1]:5000", "[::1]:5000/app", true),
        ] {
            let image = Reference::parse(image).unwrap();
            assert_eq!(covers(&location(key), image.registry(), image.repository()), want, "{key} {image}");
        }
    }

    #[test]
    fn both_forms_are_read_and_the_most_specific_comes_first() {
        let mut credentials = Credentials::default();
        for config in [
            r#"{"auths": {"*.example": {"auth": "d2lsZDpwOnc="},
                "r.example": {"username": "host", "password": "p:w"}}}"#,
            r#"{"r.example/team": {"auth": "dGVhbTpwOnc"}, "r.example": {}, "s.example": {"auth": "bm86bm8="}}"#,
        ] {
            credentials.add_docker_config(config.as_bytes()).unwrap();
        }
        let want = ["team", "host", "wild"].map(|user| Login::Password { user: user.into(), password: "p:w".into() });
        assert!(credentials.matching("r.example", "team/app") == want);
        for bad in [r#"{"auths": {"r.example": {"auth": "hunter2"}}}"#, r#""hunter2""#, "hunter2"] {
            assert!(!credentials.add_docker_config(bad.as_bytes()).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
