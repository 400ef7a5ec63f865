//! The text of the registry protocol: URLs, challenges, ranges and error bodies. No I/O.

use serde_json::Value;

use crate::image::oci::{list, text};
use crate::image::reference::excerpt;

/// An absolute URL. It has no `Display`, since its query may be signed.
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    pub tls: bool,
    /// `HOST[:PORT]`, without the scheme's own port.
    pub address: String,
    /// With any query.
    pub path: String,
}

impl Url {
    pub fn new(tls: bool, address: &str, path: String) -> Self {
        let address = address.strip_suffix(if tls { ":443" } else { ":80" }).unwrap_or(address);
        Self { tls, address: address.to_ascii_lowercase(), path }
    }

    /// Where a `Location` or a realm leads from here.
    pub fn join(&self, target: &str) -> Option<Self> {
        let target = target.split('#').next().filter(|target| !target.is_empty())?;
        let (tls, rest) = match target.split_once("//").map(|(scheme, rest)| (scheme.to_ascii_lowercase(), rest)) {
            Some((scheme, rest)) if scheme.is_empty() => (self.tls, rest),
            Some((scheme, rest)) if scheme == "https:" || scheme == "http:" => (scheme == "https:", rest),
            _ if target.split(['/', '?']).next()?.contains(':') => return None,
            _ if target.starts_with('/') => return Some(Self { path: target.to_owned(), ..self.clone() }),
            _ => {
                let here = self.path.split('?').next()?;
                let base = if target.starts_with('?') { here } else { here.trim_end_matches(|c| c != '/') };
                return Some(Self { path: format!("{base}{target}"), ..self.clone() });
            }
        };
        let (address, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let path = if path.starts_with('/') { path.to_owned() } else { format!("/{path}") };
        (!address.is_empty() && !address.contains(['@', '\\'])).then(|| Self::new(tls, address, path))
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.tls { "https" } else { "http" }, self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: String, scope: String },
}

/// From the values of `WWW-Authenticate`, joined by commas. Bearer is preferred.
pub fn challenge(header: &str) -> Option<Challenge> {
    let (mut scheme, mut basic, mut bearer) = (String::new(), false, [const { String::new() }; 3]);
    for item in split_unquoted(header) {
        let (words, value) = item.split_once('=').map_or((item.as_str(), None), |(words, value)| (words, Some(value)));
        let words = words.to_ascii_lowercase();
        let mut words = words.split_whitespace().rev();
        let key = value.and_then(|_| words.next());
        if let Some(new_scheme) = words.next() {
            new_scheme.clone_into(&mut scheme);
            basic |= scheme == "basic";
        }
        let mut fields = ["realm", "service", "scope"].into_iter().zip(&mut bearer);
        if let Some((_, field)) = fields.find(|(name, _)| scheme == "bearer" && Some(*name) == key) {
            value.unwrap_or_default().trim().clone_into(field);
        }
    }
    let [realm, service, scope] = bearer;
    if realm.is_empty() { basic.then_some(Challenge::Basic) } else { Some(Challenge::Bearer { realm, service, scope }) }
}

/// Splits at commas outside quotes, and takes the quotes off.
fn split_unquoted(header: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted, mut chars) = (Vec::new(), String::new(), false, header.chars());
    while let Some(c) = chars.next() {
        match c {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(chars.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            c => item.push(c),
        }
    }
    items.push(item);
    items
}

/// A query or a form. Empty values are left out.
pub fn form(fields: &[(&str, &str)]) -> String {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let pair = |(key, value): &(&str, &str)| format!("{key}={}", value.bytes().map(escape).collect::<String>());
    fields.iter().filter(|(_, value)| !value.is_empty()).map(pair).collect::<Vec<_>>().join("&")
}

/// The first offset of `bytes FIRST-LAST/TOTAL`.
pub fn range_start(content_range: &str) -> Option<u64> {
    content_range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

/// What a registry's error body says, if it is one.
pub fn error_message(body: &[u8]) -> Option<String> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let first = list(&body, "errors").first()?;
    [text(first, "message"), text(first, "code")].into_iter().find(|said| !said.is_empty()).map(excerpt)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read() {
        let bearer = |realm: &str, service: &str, scope: &str| {
            Some(Challenge::Bearer { realm: realm.into(), service: service.into(), scope: scope.into() })
        };
        for (header, want) in [
            (r#"Bearer realm="//a/t?x=1",service="s",scope="a:pull,push""#, bearer("//a/t?x=1", "s", "a:pull,push")),
            (r#"Basic realm="b", bearer Realm = /t , service="a \"b\"""#, bearer("/t", "a \"b\"", "")),
            (r#"Bearer realm="/t", Basic realm="b""#, bearer("/t", "", "")),
            (r#"Basic realm="Bearer realm=x""#, Some(Challenge::Basic)),
            ("Negotiate, Basic", Some(Challenge::Basic)),
            ("Bearer", None),
            ("=,\"", None),
        ] {
            assert_eq!(challenge(header), want, "{header}");
        }
    }

    #[test]
    fn locations_are_resolved() {
        let base = Url::new(true, "r.example:443", "/v2/a/b?q=/x".into());
        for (target, want) in [
            ("HTTP://CDN.example:80?sig=1#f", Some("http://cdn.example/?sig=1")),
            ("//cdn.example:8443/x", Some("https://cdn.example:8443/x")),
            ("/x?next=https://y//z", Some("https://r.example/x?next=https://y//z")),
            ("c", Some("https://r.example/v2/a/c")),
            ("?z", Some("https://r.example/v2/a/b?z")),
            ("https://r.example@other.example/", None),
            ("file:///etc/passwd", None),
            ("", None),
        ] {
            assert_eq!(base.join(target).map(|url| url.origin() + &url.path).as_deref(), want, "{target}");
        }
    }

    #[test]
    fn offsets_pass_32_bits() {
        assert_eq!(range_start("bytes 5000000000-5000000001/5000000002"), Some(5_000_000_000));
    }
}
