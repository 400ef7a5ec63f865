//! Reads a request's head. No I/O.

use super::Refusal;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 64;
const MAX_PARAMETERS: usize = 4096;
const MAX_SEGMENTS: usize = 64;

#[derive(Debug, Default)]
pub struct Request {
    pub method: String,
    /// The path and query as they were sent.
    pub target: String,
    /// Decoded after splitting, so an escaped slash stays inside its segment.
    segments: Vec<String>,
    query: Vec<(String, String)>,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// `None` for a body that comes in chunks.
    pub(super) body_bytes: Option<usize>,
    pub(super) is_http_1_1: bool,
}

impl Request {
    /// The request at the front of `input` and the length of its head, or `None` if more is needed.
    pub fn parse(input: &[u8]) -> Result<Option<(Self, usize)>, Refusal> {
        let too_large = || format!("the request is over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers");
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let length = match head.parse(input) {
            Ok(httparse::Status::Complete(length)) if length <= MAX_HEAD_BYTES => length,
            Ok(httparse::Status::Partial) if input.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(Refusal::new(431, too_large())),
            Err(error) => return Err(Refusal::new(400, format!("this is not an HTTP/1.1 request: {error}"))),
        };
        let mut request = Self {
            method: head.method.unwrap_or_default().to_owned(),
            target: head.path.unwrap_or_default().to_owned(),
            is_http_1_1: head.version == Some(1),
            ..Self::default()
        };
        for header in head.headers {
            request.headers.push((header.name.to_owned(), String::from_utf8_lossy(header.value).into_owned()));
        }
        request.read_target(head.path.unwrap_or_default())?;
        request.body_bytes = request.declared_body()?;
        Ok(Some((request, length)))
    }

    fn read_target(&mut self, target: &str) -> Result<(), Refusal> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path.strip_prefix('/').ok_or_else(|| Refusal::new(400, "the path must start with /"))?;
        if path.split('/').count() > MAX_SEGMENTS || query.split('&').count() > MAX_PARAMETERS {
            let message = format!("the URL has over {MAX_SEGMENTS} path segments or {MAX_PARAMETERS} parameters");
            return Err(Refusal::new(414, message));
        }
        for segment in path.split_terminator('/') {
            self.segments.push(unescape(segment, b'+')?);
        }
        for pair in query.split_terminator('&') {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            self.query.push((unescape(name, b' ')?, unescape(value, b' ')?));
        }
        Ok(())
    }

    fn declared_body(&self) -> Result<Option<usize>, Refusal> {
        match (&self.header_list("transfer-encoding")[..], &self.header_list("content-length")[..]) {
            ([], []) => Ok(Some(0)),
            ([], [digits]) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                Ok(Some(digits.parse().unwrap_or(usize::MAX)))
            }
            ([coding], []) if coding.eq_ignore_ascii_case("chunked") => Ok(None),
            _ => Err(Refusal::new(400, "a body needs either one Content-Length or Transfer-Encoding: chunked")),
        }
    }

    pub fn path(&self) -> Vec<&str> {
        self.segments.iter().map(String::as_str).collect()
    }

    pub fn parameters(&self, name: &str) -> Vec<&str> {
        self.query.iter().filter(|(key, _)| key == name).map(|(_, value)| value.as_str()).collect()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters(name).first().copied()
    }

    /// As in Kubernetes, anything but `0` and `false` turns a switch on.
    pub fn switch(&self, name: &str) -> bool {
        self.parameter(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    /// The comma-separated items of every header of this name.
    pub fn header_list(&self, name: &str) -> Vec<&str> {
        let mut items = Vec::new();
        for (_, value) in self.headers.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name)) {
            items.extend(value.split(',').map(str::trim_ascii).filter(|item| !item.is_empty()));
        }
        items
    }

    pub fn header_has(&self, name: &str, item: &str) -> bool {
        self.header_list(name).iter().any(|found| found.eq_ignore_ascii_case(item))
    }
}

fn unescape(text: &str, plus: u8) -> Result<String, Refusal> {
    let invalid = || Refusal::new(400, format!("{text:?} is not percent-encoded UTF-8"));
    let (mut bytes, mut plain) = (text.bytes(), Vec::new());
    while let Some(byte) = bytes.next() {
        let mut digit = || u8::try_from(char::from(bytes.next()?).to_digit(16)?).ok();
        plain.push(match byte {
            b'%' => digit().zip(digit()).map(|(high, low)| high << 4 | low).ok_or_else(invalid)?,
            b'+' => plus,
            other => other,
        });
    }
    String::from_utf8(plain).map_err(|_| invalid())
}

/// Makes any bytes one path segment or query value.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for &byte in bytes {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            text.push(char::from(byte));
        } else {
            text.push('%');
            text.push_str(&crate::sys::hex(&[byte]));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_arrives_as_it_was() {
        let text = "a/b c+d&e=f?%\r\n\u{e9}";
        let head = format!("GET /x/{0}/?k={0}&k=1+2&on HTTP/1.1\r\nA: b, c\r\na: D\r\n\r\n", escape(text.as_bytes()));
        let (request, length) = Request::parse(format!("{head}next").as_bytes()).unwrap().unwrap();
        assert_eq!((request.path(), length), (vec!["x", text], head.len()));
        assert_eq!(request.parameters("k"), [text, "1 2"]);
        assert!(request.switch("on") && !request.switch("off") && request.header_has("A", "d"));
        for cut in 0..head.len() {
            assert!(Request::parse(&head.as_bytes()[..cut]).unwrap().is_none());
        }
    }

    #[test]
    fn bad_requests_are_refused() {
        for (head, code) in [
            ("\x16\x03\x01".to_owned(), 400),
            ("GET x HTTP/1.1\r\n\r\n".into(), 400),
            ("GET /%f HTTP/1.1\r\n\r\n".into(), 400),
            ("GET /?a=%ff HTTP/1.1\r\n\r\n".into(), 400),
            ("POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n".into(), 400),
            ("POST / HTTP/1.1\r\nContent-Length: +1\r\n\r\n".into(), 400),
            ("POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n".into(), 400),
            ("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n".into(), 400),
            (format!("GET /?{} HTTP/1.1\r\n\r\n", "&".repeat(MAX_PARAMETERS)), 414),
            (format!("GET /{}", "a".repeat(MAX_HEAD_BYTES)), 431),
            (format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(MAX_HEADERS + 1)), 431),
        ] {
            assert_eq!(Request::parse(head.as_bytes()).unwrap_err().code, code, "{head:.60}");
        }
    }
}
