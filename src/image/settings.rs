//! How this node reaches registries: the registries file, `certs.d` folders, and where Docker's logins are.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::credentials::{Login, location};
use super::oci::text;
use super::reference::{DOCKER_HUB, is_registry};
use crate::net::tls::{self, Identity, MAX_PEM_BYTES, Trust};
use crate::sys::{Context, Error, Result, files};

const DEFAULT_FILE: &str = "/etc/coracle/registries.yaml";
const CERTIFICATE_DIRS: [&str; 3] = ["/etc/coracle/certs.d", "/etc/docker/certs.d", "/etc/containers/certs.d"];
const MAX_FILE: u64 = 1 << 20;

/// The default has no mirrors and reads nothing from the machine.
#[derive(Clone, Default)]
pub struct RegistrySettings {
    /// By registry, or `*`.
    mirrors: Vec<(String, Vec<Endpoint>)>,
    /// By the host that is spoken to, or `*`.
    hosts: Vec<(String, Host)>,
    pub(super) certificate_dirs: Vec<PathBuf>,
    pub(super) docker_configs: Vec<PathBuf>,
}

#[derive(Clone, Default)]
struct Host {
    login: Option<Login>,
    ca_file: Option<PathBuf>,
    /// A certificate and its key.
    client: Option<(PathBuf, PathBuf)>,
    skip_verify: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// `None` leaves it to the rule: TLS, except that loopback may be plain.
    pub tls: Option<bool>,
    /// `HOST[:PORT]`.
    pub address: String,
    /// What comes before the repository in a URL: `/v2`, as a rule.
    pub path: String,
}

impl Endpoint {
    fn parse(url: &str) -> Result<Self> {
        let (tls, rest) = match url.split_once("://") {
            Some(("https", rest)) => (Some(true), rest),
            Some(("http", rest)) => (Some(false), rest),
            _ => (None, url),
        };
        let (address, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if !is_registry(address) || !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte)) {
            return Err(Error::new("an endpoint is not valid").remedy("Write it as http[s]://HOST[:PORT][/PATH]."));
        }
        let path = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or("/v2");
        let address = if location(address) == DOCKER_HUB { "registry-1.docker.io" } else { address };
        Ok(Self { tls, address: address.to_owned(), path: path.to_owned() })
    }

    /// The name that images and logins know this host by.
    pub fn registry(&self) -> String {
        location(&self.address)
    }
}

impl RegistrySettings {
    /// From `--registries FILE`, or else from the default file if there is one.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let path = file.unwrap_or(DEFAULT_FILE.as_ref());
        let mut settings = match files::read(path, MAX_FILE)? {
            Some(bytes) => Self::parse(&bytes, path.parent().unwrap_or(path)).cannot("use", path)?,
            None if file.is_some() => return Err(Error::new("there is no such file")).cannot("read", path),
            None => Self::default(),
        };
        settings.certificate_dirs = CERTIFICATE_DIRS.map(PathBuf::from).into();
        let chosen = std::env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let docker = chosen.or_else(|| Some(std::env::home_dir()?.join(".docker")));
        settings.docker_configs.extend(docker.map(|dir| dir.join("config.json")));
        Ok(settings)
    }

    /// Relative paths in it start from `dir`.
    pub(super) fn parse(bytes: &[u8], dir: &Path) -> Result<Self> {
        let mut settings = Self::default();
        for document in crate::manifest::values(bytes)? {
            check(&document, "mirrors{ configs{")?;
            for (registry, mirror) in document["mirrors"].as_object().into_iter().flatten() {
                let endpoints = read_mirror(registry, mirror).context(|| format!("mirrors: {registry}"))?;
                settings.mirrors.push((location(registry), endpoints));
            }
            for (host, config) in document["configs"].as_object().into_iter().flatten() {
                settings
                    .hosts
                    .push((location(host), Host::read(host, config, dir).context(|| format!("configs: {host}"))?));
            }
        }
        Ok(settings)
    }

    /// Where to ask for a registry's images: its mirrors in order, and itself last unless it is among them.
    pub(super) fn endpoints(&self, registry: &str) -> Result<Vec<Endpoint>> {
        let named = |name: &str| self.mirrors.iter().find(|(known, _)| known == name);
        let mut endpoints = named(registry).or(named("*")).map(|(_, endpoints)| endpoints.clone()).unwrap_or_default();
        if !endpoints.iter().any(|endpoint| endpoint.registry() == registry) {
            endpoints.push(Endpoint::parse(registry)?);
        }
        Ok(endpoints)
    }

    /// Whether the file itself says to speak plain HTTP to this address.
    pub(super) fn names_plain(&self, address: &str) -> bool {
        self.mirrors.iter().flat_map(|(_, all)| all).any(|known| known.tls == Some(false) && known.address == address)
    }

    fn host(&self, address: &str) -> Option<&Host> {
        let named = |name: &str| self.hosts.iter().find(|(known, _)| known == name);
        named(&location(address)).or(named("*")).map(|(_, host)| host)
    }

    pub(super) fn login(&self, address: &str) -> Option<Login> {
        self.host(address)?.login.clone()
    }

    /// `None` if nothing is set up for this address. Files are read now, so renewed ones need no restart.
    pub(super) fn tls(&self, address: &str) -> Result<Option<(Trust, Identity)>> {
        let host = self.host(address).cloned().unwrap_or_default();
        let (mut authorities, mut client) = (Vec::from_iter(host.ca_file), host.client);
        for dir in self.certificate_dirs.iter().filter(|_| is_registry(address)).map(|dir| dir.join(location(address)))
        {
            for path in files::list(&dir)?.iter().map(|name| dir.join(name)) {
                match path.extension().and_then(|extension| extension.to_str()) {
                    Some("crt") => authorities.push(path),
                    Some("cert") if client.is_none() => client = Some((path.clone(), path.with_extension("key"))),
                    _ => {}
                }
            }
        }
        if authorities.is_empty() && client.is_none() && !host.skip_verify {
            return Ok(None);
        }
        let read = |path: &Path| {
            files::read(path, MAX_PEM_BYTES)?.ok_or_else(|| Error::new(format!("{} does not exist", path.display())))
        };
        let (mut trusted, identity) = (Vec::new(), Identity::default());
        for path in &authorities {
            trusted.extend(tls::certificates(&read(path)?).cannot("use", path)?);
        }
        if let Some((certificate, key)) = &client {
            identity.set(&read(certificate)?, &read(key)?).cannot("use", certificate)?;
        }
        Ok(Some((if host.skip_verify { Trust::Insecure } else { Trust::PublicAnd(trusted) }, identity)))
    }
}

fn check_name(name: &str) -> Result<()> {
    if name == "*" || is_registry(&location(name)) { Ok(()) } else { Err(Error::new("it is not HOST[:PORT] or \"*\"")) }
}

fn read_mirror(registry: &str, mirror: &Value) -> Result<Vec<Endpoint>> {
    check_name(registry)?;
    check(mirror, "endpoint[")?;
    super::oci::list(mirror, "endpoint").iter().map(|url| Endpoint::parse(url.as_str().unwrap_or_default())).collect()
}

impl Host {
    fn read(name: &str, config: &Value, dir: &Path) -> Result<Self> {
        let (auth, tls) = (&config["auth"], &config["tls"]);
        check_name(name)?;
        check(config, "auth{ tls{")?;
        check(auth, "username password auth token identity_token").context(|| "auth")?;
        check(tls, "ca_file cert_file key_file insecure_skip_verify?").context(|| "tls")?;
        let path = |key| Some(text(tls, key)).filter(|path| !path.is_empty()).map(|path| dir.join(path));
        if path("cert_file").is_some() != path("key_file").is_some() {
            return Err(Error::new("tls: cert_file and key_file go together"));
        }
        let login = Login::read(auth)?;
        if name == "*" && login.is_some() {
            return Err(Error::new("a login here would go to every registry").remedy("Name its registry."));
        }
        let skip_verify = tls["insecure_skip_verify"].as_bool() == Some(true);
        Ok(Self { login, ca_file: path("ca_file"), client: path("cert_file").zip(path("key_file")), skip_verify })
    }
}

/// Refuses other keys and types than `fields` gives: `name{` is a map, `name[` a list, `name?` a switch, `name` text.
fn check(object: &Value, fields: &str) -> Result<()> {
    const MARKS: [char; 3] = ['{', '[', '?'];
    if !object.is_null() && !object.is_object() {
        return Err(Error::new(format!("expected a map of: {}", fields.replace(MARKS, ""))));
    }
    for (key, value) in object.as_object().into_iter().flatten() {
        let Some(field) = fields.split(' ').find(|field| field.trim_end_matches(MARKS) == key) else {
            let known = fields.replace(MARKS, "").replace(' ', ", ");
            return Err(Error::new(format!("unknown field {key:?}")).remedy(format!("The fields here are: {known}.")));
        };
        let (fits, kind) = match field.chars().last() {
            Some('{') => (value.is_object(), "a map"),
            Some('[') => (value.is_array(), "a list"),
            Some('?') => (value.is_boolean(), "true or false"),
            _ => (value.is_string(), "text, in quotes if it looks like a number"),
        };
        if !fits && !value.is_null() {
            return Err(Error::new(format!("{key} must be {kind}")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_come_before_the_registry() {
        let file = "
mirrors:
  docker.io: {endpoint: ['https://a.example/', 'b.example:8443/v2/hub']}
  nas:5000: {endpoint: ['http://nas:5000']}
  '*': {endpoint: ['http://cache']}
";
        let settings = RegistrySettings::parse(file.as_bytes(), "".as_ref()).unwrap();
        for (registry, want) in [
            ("docker.io", "Some(true) a.example/v2, None b.example:8443/v2/hub, None registry-1.docker.io/v2"),
            ("nas:5000", "Some(false) nas:5000/v2"),
            ("quay.io", "Some(false) cache/v2, None quay.io/v2"),
        ] {
            let endpoints = settings.endpoints(registry).unwrap();
            let found: Vec<_> = endpoints.iter().map(|e| format!("{:?} {}{}", e.tls, e.address, e.path)).collect();
            assert_eq!(found.join(", "), want);
        }
    }

    #[test]
    fn a_mistake_in_the_file_is_named() {
        for (file, want) in [
            ("mirror: {}", "unknown field \"mirror\". The fields here are: mirrors, configs."),
            ("- a", "expected a map"),
            ("mirrors: {a: {endpoint: b}}", "mirrors: a: endpoint must be a list"),
            ("mirrors: {a: {rewrite: {}}}", "unknown field \"rewrite\""),
            ("mirrors: {a: {endpoint: ['ftp://b']}}", "an endpoint is not valid"),
            ("mirrors: {a/b: {}}", "not HOST[:PORT]"),
            ("configs: {a: {auth: {password: 1234}}}", "configs: a: auth: password must be text"),
            ("configs: {a: {tls: {cert_file: c}}}", "go together"),
            ("configs: {'*': {auth: {token: t}}}", "every registry"),
        ] {
            let error = RegistrySettings::parse(file.as_bytes(), "".as_ref()).err().unwrap().to_string();
            assert!(error.contains(want), "{file}: {error}");
        }
    }
}
