//! Decides which proxy, if any, a request goes through. The environment is read as Go programs read it.

use std::net::IpAddr;

use ureq::http::Uri;

use crate::sys::{Error, Result};

#[derive(Clone, Debug, Default)]
pub enum Proxy {
    /// `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, in either case. Loopback is never proxied.
    #[default]
    FromEnvironment,
    /// For every request.
    Through(Server),
    Never,
}

/// A proxy's address. `Debug` leaves its password out.
#[derive(Clone)]
pub struct Server {
    pub(super) tls: bool,
    pub(super) host: String,
    pub(super) port: u16,
    /// A whole header line, or nothing.
    pub(super) authorization: String,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

impl Proxy {
    /// `[http[s]://][USER:PASSWORD@]HOST[:PORT]`.
    pub fn parse(url: &str) -> Result<Self> {
        Server::parse(url).map(Self::Through)
    }

    pub(super) fn choose(&self, tls: bool, host: &str, port: u16) -> Result<Option<Server>> {
        match self {
            Self::Through(server) => return Ok(Some(server.clone())),
            Self::Never => return Ok(None),
            Self::FromEnvironment => {}
        }
        let variable = |name: &str| {
            [name, &name.to_ascii_lowercase()]
                .iter()
                .filter_map(|name| std::env::var(name).ok())
                .find(|v| !v.is_empty())
        };
        let name = if tls { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        match variable(name) {
            Some(url) if !bypasses(&variable("NO_PROXY").unwrap_or_default(), host, port) => {
                Server::parse(&url).map(Some).map_err(|error| error.during(name))
            }
            _ => Ok(None),
        }
    }
}

impl Server {
    fn parse(url: &str) -> Result<Self> {
        // The text may hold a password, so the message does not repeat it.
        let invalid = || Error::new("the proxy's URL is not valid").remedy("Write it as http[s]://HOST:PORT.");
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let tls = match scheme.to_ascii_lowercase().as_str() {
            "http" => false,
            "https" => true,
            _ => return Err(Error::new("only http and https proxies are supported")),
        };
        let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let uri: Uri = format!("http://{address}").parse().map_err(|_| invalid())?;
        let host = bare(uri.host().filter(|host| !host.is_empty()).ok_or_else(invalid)?).to_owned();
        let authorization = match login {
            "" => String::new(),
            _ => format!("Proxy-Authorization: {}\r\n", url_auth(login)),
        };
        Ok(Self { tls, host, port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }), authorization })
    }
}

/// The `Authorization` value for a URL's `USER[:PASSWORD]`. ureq would leave its `%` escapes in.
pub fn url_auth(login: &str) -> String {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    super::basic_auth(&unescape(user), &unescape(password))
}

fn unescape(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        match piece.split_at_checked(2).and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            None => bytes.extend(b"%".iter().chain(piece.as_bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A host without the brackets of an IPv6 address.
pub(super) fn bare(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

/// Whether a URL's host, given without its port, is this machine.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || bare(host).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn bypasses(no_proxy: &str, host: &str, port: u16) -> bool {
    let (host, address) = (host.to_ascii_lowercase(), host.parse::<IpAddr>().ok());
    let matches = |entry: &str| {
        if let Some((network, bits)) = entry.split_once('/') {
            return matches!((address, network.parse(), bits.parse()), (Some(a), Ok(n), Ok(b)) if within(a, n, b));
        }
        let name = match entry.rsplit_once(':').filter(|_| bare(entry).parse::<IpAddr>().is_err()) {
            Some((name, wanted)) if wanted.parse() == Ok(port) => name,
            Some(_) => return false,
            None => entry,
        };
        if address.is_some() {
            return bare(name).parse().ok() == address;
        }
        // `example.com` covers the name and those under it; `.example.com` and `*.example.com` only those under it.
        let domain = name.trim_start_matches('*').trim_start_matches('.');
        !domain.is_empty() && (host == name || host.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.')))
    };
    is_loopback(&host) || no_proxy.to_ascii_lowercase().split(',').map(str::trim).any(|e| e == "*" || matches(e))
}

fn within(address: IpAddr, network: IpAddr, bits: u32) -> bool {
    match (address, network) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_reads_as_in_go() {
        for (list, host, want) in [
            ("", "localhost", true),
            ("", "127.0.0.9", true),
            ("", "::1", true),
            ("", "a.example.", false),
            ("*", "a.example", true),
            ("b.test, A.example", "a.example", true),
            ("a.example", "x.a.example", true),
            ("a.example", "xa.example", false),
            (".a.example", "a.example", false),
            ("*.a.example", "x.a.example", true),
            ("a.example:443", "a.example", true),
            ("a.example:80", "a.example", false),
            ("10.0.0.0/8", "10.2.3.4", true),
            ("10.0.0.0/8", "11.2.3.4", false),
            ("3.4", "10.2.3.4", false),
            ("fd00::1", "fd00::1", true),
            ("[fd00::1]:443", "fd00::1", true),
            ("fd00::/8", "fd12::1", true),
        ] {
            assert_eq!(bypasses(list, host, 443), want, "{list} {host}");
        }
    }

    #[test]
    fn a_proxy_url_may_hold_an_escaped_login() {
        let server = Server::parse("me:p%40ss%@proxy.example:3128/").unwrap();
        assert_eq!(format!("{server:?}"), "proxy.example:3128");
        assert!(server.authorization.contains(&super::super::basic_auth("me", "p@ss%")));
        assert!(Server::parse("socks5://proxy.example").unwrap_err().to_string().contains("only http"));
        assert!(!Server::parse("http://me:secret@").unwrap_err().to_string().contains("secret"));
    }
}
