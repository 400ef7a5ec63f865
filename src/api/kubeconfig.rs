//! Reads the current context of a kubeconfig: which server, whom to trust and how to log in.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::plugin::Plugin;
use crate::manifest;
use crate::net::http::{self, Proxy};
use crate::net::tls::{self, Trust};
use crate::sys::{Context, Error, Result, files};

const MAX_BYTES: u64 = 1 << 20;

pub struct Kubeconfig {
    pub cluster: Cluster,
    pub user: User,
}

#[derive(Clone)]
pub struct Cluster {
    /// With its scheme, and with no slash at the end.
    pub server: String,
    pub trust: Trust,
    pub server_name: Option<String>,
    pub proxy: Proxy,
    /// The `cluster` entry, with its authority inline so that it can be written elsewhere.
    entry: Value,
}

#[derive(Default)]
pub struct User {
    /// The chain and its key.
    pub certificate: Option<(Text, Text)>,
    pub token: Option<Text>,
    /// An `Authorization` value.
    pub basic: Option<String>,
    pub plugin: Option<Plugin>,
}

/// A file is read again from time to time, since another program may renew it.
pub enum Text {
    Inline(Vec<u8>),
    File(PathBuf),
}

impl Text {
    pub fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::Inline(bytes) => Ok(bytes.clone()),
            Self::File(path) => files::read(path, tls::MAX_PEM_BYTES)?
                .ok_or_else(|| Error::new(format!("{} does not exist", path.display()))),
        }
    }
}

impl Kubeconfig {
    /// `None` if there is no such file.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = files::read(path, MAX_BYTES)? else { return Ok(None) };
        let path = std::path::absolute(path)?;
        let parsed = Self::parse(&bytes, path.parent().unwrap_or(&path));
        parsed.map(Some).context(|| format!("kubeconfig {}", path.display()))
    }

    /// Relative paths start from `dir`.
    pub fn parse(bytes: &[u8], dir: &Path) -> Result<Self> {
        let config = manifest::values(bytes)?.into_iter().next().unwrap_or_default();
        let current = text(&config, "current-context")?.ok_or_else(|| {
            Error::new("it has no current-context").remedy("Choose one with `kubectl config use-context`.")
        })?;
        let context = entry(&config, "context", current)?;
        let name = text(context, "cluster")?.unwrap_or_default();
        let cluster = Cluster::read(entry(&config, "cluster", name)?, dir).context(|| format!("cluster {name:?}"))?;
        let user = match text(context, "user")? {
            None => User::default(),
            Some(name) => {
                User::read(entry(&config, "user", name)?, &cluster, dir).context(|| format!("user {name:?}"))?
            }
        };
        // As with kubectl, which sends no credentials in the clear.
        Ok(Self { user: if cluster.server.starts_with("https://") { user } else { User::default() }, cluster })
    }
}

impl Cluster {
    fn read(found: &Value, dir: &Path) -> Result<Self> {
        let server = text(found, "server")?.unwrap_or_default().trim_end_matches('/');
        let server = if server.contains("://") { server.into() } else { format!("https://{server}") };
        let usable = server.parse::<ureq::http::Uri>().is_ok_and(|url| {
            let plain = url.authority().is_some_and(|host| !host.as_str().contains('@')) && url.query().is_none();
            plain && matches!(url.scheme_str(), Some("http" | "https"))
        });
        if !usable {
            return Err(Error::new("server is not a URL").remedy("Write it as https://HOST:PORT."));
        }
        let mut entry = found.clone();
        let authority = inline_or_file(found, "certificate-authority", dir)?.map(|text| text.read()).transpose()?;
        let trust = match (authority, found["insecure-skip-tls-verify"] == true) {
            (None, false) => Trust::Public,
            (None, true) => Trust::Insecure,
            (Some(pem), false) => {
                if let Some(entry) = entry.as_object_mut() {
                    entry.remove("certificate-authority");
                    entry.insert("certificate-authority-data".into(), BASE64_STANDARD.encode(&pem).into());
                }
                Trust::Only(tls::certificates(&pem).context(|| "certificate-authority")?)
            }
            (Some(_), true) => {
                return Err(Error::new("it has both a certificate-authority and insecure-skip-tls-verify")
                    .remedy("Remove one of them."));
            }
        };
        let proxy = text(found, "proxy-url")?.map(Proxy::parse).transpose().context(|| "proxy-url")?;
        let server_name = text(found, "tls-server-name")?.map(str::to_owned);
        Ok(Self { server, trust, server_name, proxy: proxy.unwrap_or_default(), entry })
    }

    /// PEM, and empty if the kubeconfig names no authority.
    pub fn authority(&self) -> Vec<u8> {
        let encoded = self.entry["certificate-authority-data"].as_str().unwrap_or_default();
        BASE64_STANDARD.decode(encoded).unwrap_or_default()
    }

    /// A kubeconfig for this cluster whose user's certificate and key are in one file.
    pub fn kubeconfig_for(&self, pem: &Path) -> String {
        let pem = pem.to_string_lossy().into_owned();
        let mut config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "node",
            "contexts": [{"name": "node", "context": {"cluster": "cluster", "user": "node"}}],
            "clusters": [{"name": "cluster"}],
            "users": [{"name": "node", "user": {"client-certificate": pem.as_str(), "client-key": pem.as_str()}}],
        });
        config["clusters"][0]["cluster"] = self.entry.clone();
        format!("{config:#}\n")
    }

    /// As a credential plugin is told of it.
    pub(super) fn for_plugin(&self) -> Value {
        let mut cluster = self.entry.clone();
        if let Some(fields) = cluster.as_object_mut()
            && let Some(Value::Array(extensions)) = fields.remove("extensions")
            && let Some(own) = extensions.iter().find(|found| found["name"] == "client.authentication.k8s.io/exec")
        {
            fields.insert("config".into(), own["extension"].clone());
        }
        cluster
    }
}

impl User {
    fn read(found: &Value, cluster: &Cluster, dir: &Path) -> Result<Self> {
        for field in ["auth-provider", "as", "as-uid", "as-groups", "as-user-extra"] {
            if !matches!(found[field].to_string().as_str(), "null" | "\"\"" | "[]" | "{}") {
                return Err(Error::new(format!("{field} is not supported"))
                    .remedy("Use a client certificate, a token or an exec plugin."));
            }
        }
        let certificate =
            match (inline_or_file(found, "client-certificate", dir)?, inline_or_file(found, "client-key", dir)?) {
                (Some(chain), Some(key)) => Some((chain, key)),
                (None, None) => None,
                _ => {
                    return Err(Error::new("it has only one of client-certificate and client-key").remedy("Give both."));
                }
            };
        let inline_token = text(found, "token")?.map(|token| Text::Inline(token.into()));
        let token = text(found, "tokenFile")?.map(|path| Text::File(dir.join(path))).or(inline_token);
        let password = text(found, "password")?.unwrap_or_default();
        let basic = text(found, "username")?.map(|name| http::basic_auth(name, password));
        let plugin = found.get("exec").filter(|exec| !exec.is_null()).map(|exec| Plugin::read(exec, cluster, dir));
        Ok(Self { certificate, token, basic, plugin: plugin.transpose().context(|| "exec")? })
    }
}

/// The body of the named entry in the list of `kind`s.
fn entry<'a>(config: &'a Value, kind: &str, name: &str) -> Result<&'a Value> {
    let found = config[format!("{kind}s")].as_array().into_iter().flatten().find(|entry| entry["name"] == name);
    found.map(|entry| &entry[kind]).ok_or_else(|| Error::new(format!("it has no {kind} named {name:?}")))
}

/// `None` if the field is absent or empty.
pub(super) fn text<'a>(map: &'a Value, field: &str) -> Result<Option<&'a str>> {
    match &map[field] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
        _ => Err(Error::new(format!("{field} is not a string"))),
    }
}

fn inline_or_file(map: &Value, field: &str, dir: &Path) -> Result<Option<Text>> {
    let Some(encoded) = text(map, &format!("{field}-data"))? else {
        return Ok(text(map, field)?.map(|path| Text::File(dir.join(path))));
    };
    let decoded = BASE64_STANDARD.decode(String::from_iter(encoded.split_whitespace()));
    decoded.map(|bytes| Some(Text::Inline(bytes))).map_err(|_| Error::new(format!("{field}-data is not base64")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::http::testing::SelfSigned;

    fn parse(cluster: Value, user: Value, dir: &Path) -> Result<Kubeconfig> {
        let config = json!({
            "current-context": "b",
            "contexts": [{"name": "a", "context": {}}, {"name": "b", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        });
        Kubeconfig::parse(config.to_string().as_bytes(), dir)
    }

    #[test]
    fn a_mistake_is_named() {
        let server = json!({"server": "https://h"});
        let exec = |version: &str, mode: &str| json!({"exec": {"command": "x", "apiVersion": version, "interactiveMode": mode}});
        for (cluster, user, want) in [
            (json!({}), json!({}), "cluster \"c\": server is not a URL"),
            (json!(7), json!({}), "server is not a URL"),
            (json!({"server": "ftp://h"}), json!({}), "server is not a URL"),
            (json!({"server": 1}), json!({}), "server is not a string"),
            (json!({"server": "h", "certificate-authority": "ca"}), json!({}), "/nowhere/ca does not exist"),
            (json!({"server": "h", "certificate-authority-data": "!"}), json!({}), "is not base64"),
            (json!({"server": "h", "certificate-authority-data": "eA=="}), json!({}), "no PEM certificate"),
            (json!({"server": "h", "proxy-url": "socks5://p"}), json!({}), "proxy-url"),
            (server.clone(), json!({"client-key": "k"}), "user \"u\": it has only one of"),
            (server.clone(), json!({"auth-provider": {"name": "oidc"}}), "auth-provider is not supported"),
            (server.clone(), json!({"as": "admin"}), "as is not supported"),
            (server.clone(), exec("v0", "Never"), "apiVersion"),
            (server.clone(), exec("client.authentication.k8s.io/v1", "Always"), "no terminal"),
        ] {
            let error = parse(cluster, user, "/nowhere".as_ref()).err().unwrap().to_string();
            assert!(error.contains(want), "{want}: {error}");
        }
        assert!(Kubeconfig::parse(b"[]", "/".as_ref()).err().unwrap().to_string().contains("no current-context"));
    }

    #[test]
    fn plain_http_gets_no_credentials() {
        for (server, has_token) in [("http://h", false), ("https://h", true), ("h:6443", true)] {
            let config = parse(json!({"server": server}), json!({"token": "t"}), "/".as_ref()).unwrap();
            assert_eq!(config.user.token.is_some(), has_token, "{server}");
        }
    }

    #[test]
    fn a_written_kubeconfig_outlives_the_authority_file() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("ca"), SelfSigned::new("ca", |_| {}).certificate).unwrap();
        let cluster = json!({"server": "https://h/prefix/", "certificate-authority": "ca", "tls-server-name": "n"});
        let written = parse(cluster, json!({}), dir.path()).unwrap().cluster.kubeconfig_for("/pki/c.pem".as_ref());
        drop(dir);
        let Kubeconfig { cluster, user } = Kubeconfig::parse(written.as_bytes(), "/".as_ref()).unwrap();
        assert_eq!((cluster.server.as_str(), cluster.server_name.as_deref()), ("https://h/prefix", Some("n")));
        assert!(matches!(cluster.trust, Trust::Only(_)));
        assert!(matches!(user.certificate, Some((Text::File(path), _)) if path == Path::new("/pki/c.pem")));
    }
}
