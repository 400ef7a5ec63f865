//! Image names and digests, checked once and normalised as Docker does.

use std::fmt;

use crate::sys::{Error, Result};

pub const DOCKER_HUB: &str = "docker.io";
const MAX_PATH: usize = 255;
const MAX_TAG: usize = 128;
const MAX_TEXT: usize = 1024;

/// `sha256:` or `sha512:` and its lower-case hex digits, so `hex()` is safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest(String);

impl Digest {
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("sha256", hex)) if is_hex(hex, 64) => Ok(Self(text.to_owned())),
            Some(("sha512", hex)) if is_hex(hex, 128) => Ok(Self(text.to_owned())),
            _ => Err(Error::new(format!("{:?} is not a sha256 or sha512 digest", excerpt(text)))),
        }
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(ring::digest::digest(&ring::digest::SHA256, bytes))
    }

    pub(super) fn from_hash(hash: ring::digest::Digest) -> Self {
        Self(format!("sha{}:{}", hash.as_ref().len() * 8, crate::sys::hex(hash.as_ref())))
    }

    pub(super) fn algorithm(&self) -> &'static ring::digest::Algorithm {
        if self.0.starts_with("sha512") { &ring::digest::SHA512 } else { &ring::digest::SHA256 }
    }

    /// Fails unless `bytes` are what this digest names.
    pub(super) fn verify(&self, bytes: &[u8]) -> Result<()> {
        self.expect(&Self::from_hash(ring::digest::digest(self.algorithm(), bytes)))
    }

    pub(super) fn expect(&self, found: &Self) -> Result<()> {
        if self == found { Ok(()) } else { Err(Error::new(format!("its digest is {found}, not {self}"))) }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hex(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, hex)| hex)
    }

    /// Enough digits for a person.
    pub fn short(&self) -> &str {
        self.hex().get(..12).unwrap_or_default()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// A full image name. It has a tag or a digest: a digest displaces the tag, and `latest` stands in for neither.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    registry: String,
    repository: String,
    version: Version,
    host: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text).map_err(|error| {
            error
                .during(format!("{:?} is not an image name", excerpt(text)))
                .remedy("Write it as [REGISTRY/]NAME[:TAG][@DIGEST].")
        })
    }

    fn read(text: &str) -> Result<Self> {
        let refuse = |why: &str| Err(Error::new(why));
        if text.len() > MAX_TEXT {
            return refuse("it is longer than 1024 bytes");
        }
        if is_hex(text, 64) {
            return refuse("it is an image id");
        }
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(Digest::parse(digest)?)),
            None => (text, None),
        };
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let names_a_registry =
            |first: &str| first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_ascii_uppercase());
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((first, path)) if names_a_registry(first) && !first.contains('_') => (first, path),
            _ => (DOCKER_HUB, name),
        };
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{path}");
        if !is_registry(registry) {
            return refuse("its registry is not a host name with an optional port");
        }
        if path.contains(|c: char| c.is_ascii_uppercase()) {
            return refuse("the repository name must be lowercase");
        }
        if !path.split('/').all(is_path_part) {
            return refuse("a repository name holds letters and digits, joined by '.', '_', '-' or '/'");
        }
        if repository.len() > MAX_PATH {
            return refuse("the repository name is longer than 255 characters");
        }
        if !is_tag(tag) {
            return refuse("a tag holds up to 128 letters, digits, '_', '.' and '-', and starts with none of '.-'");
        }
        let version = digest.map_or_else(|| Version::Tag(tag.to_owned()), Version::Digest);
        Ok(Self { registry: registry.to_owned(), repository, version, host: text == super::HOST })
    }

    /// Whether this was written as exactly `host`, which means the machine's own programs.
    pub fn is_host(&self) -> bool {
        self.host
    }

    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// Registry and repository.
    pub fn name(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }

    /// The tag or the digest, as a registry is asked for it.
    pub fn version(&self) -> &str {
        match &self.version {
            Version::Tag(tag) => tag,
            Version::Digest(digest) => digest.as_str(),
        }
    }

    pub(super) fn with_digest(&self, digest: &Digest) -> Self {
        Self { version: Version::Digest(digest.clone()), ..self.clone() }
    }

    pub fn digest(&self) -> Option<&Digest> {
        match &self.version {
            Version::Tag(_) => None,
            Version::Digest(digest) => Some(digest),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host {
            return out.write_str(super::HOST);
        }
        let separator = if self.digest().is_some() { '@' } else { ':' };
        write!(out, "{}/{}{separator}{}", self.registry, self.repository, self.version())
    }
}

/// The start of a text from outside, for a message.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(200).collect()
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// `HOST` or `HOST:PORT`.
pub(super) fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok() => host,
        Some(_) => return false,
        None => text,
    };
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    host.split('.').all(|label| {
        let edges = !label.is_empty() && !label.starts_with('-') && !label.ends_with('-');
        edges && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    })
}

fn is_path_part(part: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |gap: &str| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-');
    part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(joins)
}

fn is_tag(tag: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= MAX_TAG && tag.starts_with(word) && tag.chars().all(|c| word(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_normalised_as_docker_does() {
        let digest = Digest::of(b"");
        for (text, want) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("busybox:1.36-musl", "docker.io/library/busybox:1.36-musl"),
            ("index.docker.io/nginx", "docker.io/library/nginx:latest"),
            ("grafana/grafana:V_1", "docker.io/grafana/grafana:V_1"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Registry/a", "Registry/a:latest"),
            ("my_org.x/a", "docker.io/my_org.x/a:latest"),
            ("r.example:5000/a/b__c/d--e.f", "r.example:5000/a/b__c/d--e.f:latest"),
            ("[::1]:5000/a:1", "[::1]:5000/a:1"),
            ("host", "host"),
            ("host:latest", "docker.io/library/host:latest"),
            (&format!("a:1@{digest}"), &format!("docker.io/library/a@{digest}")),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(reference.to_string(), want);
            assert_eq!(Reference::parse(want).unwrap(), reference);
        }
    }

    #[test]
    fn a_bad_name_is_explained() {
        for (text, want) in [
            ("", "holds letters"),
            ("Busybox", "lowercase"),
            ("a//b", "holds letters"),
            ("r.example/../b", "holds letters"),
            ("a___b", "holds letters"),
            (" a", "holds letters"),
            ("a:", "a tag"),
            ("a:-1", "a tag"),
            ("a:1?x", "a tag"),
            ("https://r.example/a", "its registry"),
            ("r.example:99999/a", "its registry"),
            ("a@sha256:../../x", "not a sha256"),
            (&"a".repeat(64), "image id"),
            (&"z".repeat(250), "255"),
        ] {
            let error = Reference::parse(text).unwrap_err().to_string();
            assert!(error.contains(want), "{text}: {error}");
        }
    }
}
