//! `GET` for probes and hooks: one connection a request, and redirects only within the same host.

use std::fmt::Write;
use std::io::ErrorKind;

use rustls::pki_types::ServerName;
use smol::io::{AsyncReadExt, AsyncWriteExt};

use super::MAX_OUTPUT;
use super::dial::{self, Stream, authority};
use crate::net::tls::{self, Identity, Trust};
use crate::sys::{Context, Error, Result};

/// Ends the error when an HTTPS request meets a server that does not speak TLS.
pub const NOT_TLS: &str = "server gave HTTP response to HTTPS client";

const MAX_REQUESTS: usize = 10;
/// Of a response as it arrives: the head, and as much of the body as is kept, with its framing.
const MAX_BYTES: usize = 128 << 10;
const MAX_HEADERS: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    /// The path and query, escaped.
    pub target: String,
    pub headers: Vec<(String, String)>,
}

#[derive(Debug, Default)]
pub struct Response {
    pub status: u16,
    pub(super) location: String,
    /// Its start only.
    pub body: Vec<u8>,
}

/// The path and query of an action's `path`. The kubelet reads that as a URL, and discards any scheme and host.
pub fn action_target(path: &str) -> String {
    let Some((_, rest)) = split_scheme(path) else { return target(path) };
    target(rest.trim_start_matches(|c| !matches!(c, '/' | '?' | '#')))
}

/// What comes before and after the `//` of a URL that names a host.
fn split_scheme(url: &str) -> Option<(&str, &str)> {
    let is_scheme = |text: &str| text.is_empty() || (text.ends_with(':') && !text.contains(['/', '?']));
    url.split_once("//").filter(|(scheme, rest)| is_scheme(scheme) && !rest.starts_with('/'))
}

/// Makes a path safe for a request line, leaving the escapes that it already has.
fn target(path: &str) -> String {
    let (mut target, mut in_query) = (String::from(if path.starts_with('/') { "" } else { "/" }), false);
    for byte in path.bytes().take_while(|byte| *byte != b'#') {
        in_query |= byte == b'?';
        let plain = byte.is_ascii_graphic() && (in_query || !b"\"<>\\^`{|}".contains(&byte));
        if plain { target.push(byte.into()) } else { _ = write!(target, "%{byte:02X}") }
    }
    target
}

pub async fn get(mut request: Request) -> Result<Response> {
    for _ in 0..MAX_REQUESTS {
        let response = exchange(&request).await.context(|| format!("Get {:?}", request.url()))?;
        let redirects = matches!(response.status, 301..=303 | 307 | 308) && !response.location.is_empty();
        match request.redirected(&response.location).filter(|_| redirects) {
            Some(next) => request = next,
            None => return Ok(response),
        }
    }
    Err(Error::new(format!("Get {:?}: stopped after {MAX_REQUESTS} redirects", request.url())))
}

impl Request {
    pub fn url(&self) -> String {
        format!("http{}://{}{}", if self.tls { "s" } else { "" }, authority(&self.host, self.port), self.target)
    }

    /// `None` if `location` is on another host.
    pub(super) fn redirected(&self, location: &str) -> Option<Self> {
        let mut next = self.clone();
        let path = self.target.split('?').next().unwrap_or_default();
        let wanted = match split_scheme(location) {
            Some((scheme, rest)) => {
                next.tls = match scheme.to_ascii_lowercase().as_str() {
                    "" => self.tls,
                    "http:" => false,
                    "https:" => true,
                    _ => return None,
                };
                let (place, rest) = rest.split_at_checked(rest.find(['/', '?', '#']).unwrap_or(rest.len()))?;
                let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
                    Some((host, port)) => (host, port.parse().ok()?),
                    None => (place, if next.tls { 443 } else { 80 }),
                };
                if host.trim_matches(['[', ']']) != self.host {
                    return None;
                }
                next.port = port;
                next.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("host"));
                rest.into()
            }
            None if location.starts_with('/') => location.into(),
            None if location.starts_with('?') => format!("{path}{location}"),
            None => format!("{}/{location}", path.rsplit_once('/').unwrap_or_default().0),
        };
        next.target = without_dots(&target(&wanted));
        Some(next)
    }

    fn head(&self) -> Result<String> {
        let mut head = format!("GET {} HTTP/1.1\r\n", self.target);
        let named_host = |(name, value): &&(String, String)| name.eq_ignore_ascii_case("host") && !value.is_empty();
        let host =
            self.headers.iter().find(named_host).map_or(authority(&self.host, self.port), |(_, host)| host.clone());
        let others = self.headers.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("host"));
        for (name, value) in [("Host", &*host)].into_iter().chain(others.map(|(name, value)| (&**name, &**value))) {
            if name.contains(|c: char| c == ':' || !c.is_ascii_graphic()) || value.contains(['\r', '\n', '\0']) {
                return Err(Error::new(format!("invalid header field {name:?}")));
            }
            head.extend([name, ": ", value, "\r\n"]);
        }
        Ok(head + "Connection: close\r\n\r\n")
    }
}

/// Resolves `.` and `..` in a path, as a relative redirect needs.
fn without_dots(target: &str) -> String {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let mut parts = Vec::new();
    for part in path.split('/').skip(1) {
        match part {
            "." => {}
            ".." => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        parts.push("");
    }
    format!("/{}{query}", parts.join("/"))
}

pub async fn connect(host: &str, port: u16, use_tls: bool) -> Result<Box<dyn Stream>> {
    let stream = dial::tcp(host, port).await?;
    if !use_tls {
        return Ok(Box::new(stream));
    }
    // A pod's certificate cannot name an address that it has only just been given, so none is checked.
    let config = tls::client_config(&Trust::Insecure, &Identity::default()).map_err(|error| tls::explain(&error))?;
    let name = ServerName::try_from(host.to_owned()).map_err(|_| Error::new("invalid host name"))?;
    match futures_rustls::TlsConnector::from(config).connect(name, stream).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => Err(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => Error::new(NOT_TLS),
            Some(inner) => tls::explain(inner),
            None => error.into(),
        }),
    }
}

async fn exchange(request: &Request) -> Result<Response> {
    let head = request.head()?;
    let mut stream = connect(&request.host, request.port, request.tls).await?;
    stream.write_all(head.as_bytes()).await?;
    stream.flush().await?;
    let (mut received, mut buffer) = (Vec::new(), vec![0; 4096]);
    while received.len() < MAX_BYTES {
        let count = match stream.read(&mut buffer).await {
            // Many servers close a TLS connection without saying so first.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
            count => count?,
        };
        received.extend(buffer.iter().take(count));
        match parse(&received, count == 0)? {
            Some(response) => return Ok(response),
            None if count == 0 => return Err(Error::new(if received.is_empty() { "EOF" } else { "unexpected EOF" })),
            None => {}
        }
    }
    Err(Error::new("the response's headers are longer than the limit of 128 KiB"))
}

/// `None` until the body is whole, or there is as much of it as is kept.
pub(super) fn parse(mut bytes: &[u8], closed: bool) -> Result<Option<Response>> {
    loop {
        let mut headers = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        let mut lenient = httparse::ParserConfig::default();
        lenient.allow_spaces_after_header_name_in_responses(true).allow_obsolete_multiline_headers_in_responses(true);
        let parsed = lenient.allow_multiple_spaces_in_response_status_delimiters(true).parse_response(&mut head, bytes);
        let httparse::Status::Complete(length) = parsed.map_err(|error| malformed(&error.to_string()))? else {
            return Ok(None);
        };
        bytes = bytes.get(length..).unwrap_or_default();
        let status = head.code.unwrap_or(0);
        if matches!(status, 100 | 102..200) {
            continue;
        }
        let header = |name: &str| {
            let found = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| String::from_utf8_lossy(header.value.trim_ascii()).into_owned())
        };
        let body = match header("content-length") {
            _ if matches!(status, 101 | 204 | 304) => Some(Vec::new()),
            _ if header("transfer-encoding").is_some() => unchunk(bytes)?,
            Some(length) => {
                let length = length.parse::<u64>().map_err(|_| malformed("bad Content-Length"))?;
                bytes.get(..usize::try_from(length).unwrap_or(MAX_OUTPUT).min(MAX_OUTPUT)).map(Vec::from)
            }
            None => bytes.get(..MAX_OUTPUT).or(closed.then_some(bytes)).map(Vec::from),
        };
        return Ok(body.map(|body| Response { status, location: header("location").unwrap_or_default(), body }));
    }
}

fn unchunk(mut bytes: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while body.len() < MAX_OUTPUT {
        let (start, size) = match httparse::parse_chunk_size(bytes).map_err(|_| malformed("bad chunk size"))? {
            httparse::Status::Complete((_, 0)) => break,
            httparse::Status::Complete((start, size)) => (start, usize::try_from(size).unwrap_or(MAX_OUTPUT)),
            httparse::Status::Partial => return Ok(None),
        };
        let end = start + size.min(MAX_OUTPUT - body.len());
        let Some(chunk) = bytes.get(start..end) else { return Ok(None) };
        body.extend_from_slice(chunk);
        bytes = bytes.get(end + 2..).unwrap_or_default();
    }
    Ok(Some(body))
}

fn malformed(how: &str) -> Error {
    Error::new(format!("malformed HTTP response: {how}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_stay_on_the_host() {
        let from = Request { host: "10.0.0.9".into(), port: 81, target: "/a/b?q".into(), ..Request::default() };
        for (location, want) in [
            ("/x y#part", Some("http://10.0.0.9:81/x%20y")),
            ("c", Some("http://10.0.0.9:81/a/c")),
            ("./../../c/.", Some("http://10.0.0.9:81/c/")),
            ("c//d", Some("http://10.0.0.9:81/a/c//d")),
            ("?r", Some("http://10.0.0.9:81/a/b?r")),
            ("/login?to=http://x/../", Some("http://10.0.0.9:81/login?to=http://x/../")),
            ("HTTPS://10.0.0.9", Some("https://10.0.0.9:443/")),
            ("//10.0.0.9:82?r", Some("http://10.0.0.9:82/?r")),
            ("http://elsewhere.test/", None),
            ("http://10.0.0.9:81@elsewhere.test/", None),
            ("ftp://10.0.0.9/", None),
        ] {
            assert_eq!(from.redirected(location).map(|next| next.url()).as_deref(), want, "{location}");
        }
    }

    #[test]
    fn an_actions_path_is_read_as_a_url() {
        for (path, want) in [
            ("http://localhost:8080/health?deep", "/health?deep"),
            ("https://localhost?deep", "/?deep"),
            ("a//b", "/a//b"),
            ("/go?to=http://a/b", "/go?to=http://a/b"),
            ("/{a|b}?q={a|b}", "/%7Ba%7Cb%7D?q={a|b}"),
        ] {
            assert_eq!(action_target(path), want);
        }
    }

    #[test]
    fn a_response_is_whole_only_at_its_last_byte() {
        for (text, status, body) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", 200, "hi"),
            ("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 204\r\n\r\n", 204, ""),
            ("HTTP/1.1 500 No\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1;x\r\ni\r\n0\r\n", 500, "hi"),
        ] {
            let response = parse(text.as_bytes(), false).unwrap().unwrap();
            assert_eq!((response.status, &response.body[..]), (status, body.as_bytes()));
            assert!((0..text.len()).all(|cut| parse(&text.as_bytes()[..cut], false).unwrap().is_none()), "{text}");
        }
    }
}
