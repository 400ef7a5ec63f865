//! The `proxy` subresource: passes one request on to a pod, or to a ready pod of a Service.

use std::time::Duration;

use smol::future::or;

use super::tree;
use crate::api::{Address, ENDPOINT_SLICES, Failure, Reply, SERVICES, Selector};
use crate::model::{items, text};
use crate::node::probe::{authority, connect};
use crate::server::http::{Request, Response};
use crate::server::wire::{Output, Wire};
use crate::store::{Location, Store};
use crate::sys::clock::timeout;
use crate::sys::{Error, Result};

/// For the pod to take the request and begin its answer.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
/// They concern one connection, or the caller's standing with this server.
const KEPT_BACK: &str =
    "authorization connection content-length expect host keep-alive proxy-authorization te transfer-encoding";

pub async fn answer(store: &Store, at: &Address, request: &Request) -> Reply<Response> {
    let id = at.name.as_deref().unwrap_or_default();
    let Location { https, ip, port } = if *at.resource == SERVICES {
        behind_service(store, &at.namespace, id)?
    } else {
        store.locate(&at.namespace, id)?
    };
    let (path, query) = request.target.split_at(request.target.find('?').unwrap_or(request.target.len()));
    // The slash after `/api/v1/namespaces/NAMESPACE/pods/ID/proxy`.
    let (prefix, rest) = path.split_at(path.match_indices('/').nth(7).map_or(path.len(), |(at, _)| at));
    if rest.is_empty() && request.method == "GET" {
        return Ok(Response::Json(301, format!("Location: {prefix}/{query}\r\n"), Vec::new()));
    }
    let (host, port) = (ip.to_string(), port.unwrap_or(if https { 443 } else { 80 }));
    let authority = authority(&host, port);
    let exchange = async {
        let mut pod = Wire::new(Box::new(connect(&host, port, https).await?));
        let head =
            request_head(request, &format!("/{}{query}", rest.strip_prefix('/').unwrap_or(rest)), &authority, prefix);
        pod.output.send([head.as_bytes(), &request.body].concat()).await?;
        loop {
            if let Some(is_upgrade) = rewrite_answer(&mut pod.input, &authority, prefix)? {
                return Ok((pod, is_upgrade));
            }
            if !pod.fill().await {
                return Err(Error::new("the pod closed the connection"));
            }
        }
    };
    let outcome =
        timeout(PATIENCE, exchange).await.unwrap_or_else(|| Err(Error::new("the pod did not answer in time")));
    let (mut pod, is_upgrade) =
        outcome.map_err(|error| Failure::new(503, format!("error trying to reach service: {error}")))?;
    Ok(Response::Raw(Box::new(move |mut client| {
        Box::pin(async move {
            // Whatever else the client sends is meant for this server, and must not reach the pod.
            let (to_client, to_pod) = (client.output.clone(), is_upgrade.then(|| pod.output.clone()));
            or(copy(&mut pod, Some(to_client)), copy(&mut client, to_pod)).await;
        })
    })))
}

async fn copy(from: &mut Wire, to: Option<Output>) -> Option<()> {
    loop {
        let bytes = std::mem::take(&mut from.input);
        if let Some(to) = &to {
            to.send(bytes).await.ok()?;
        }
        from.fill().await.then_some(())?;
    }
}

fn request_head(request: &Request, target: &str, authority: &str, prefix: &str) -> String {
    let connection = if request.header_has("connection", "upgrade") { "Upgrade" } else { "close" };
    let mut head = format!(
        "{} {target} HTTP/1.1\r\nHost: {authority}\r\nConnection: {connection}\r\nX-Forwarded-Uri: {prefix}{target}\r\n",
        request.method
    );
    if !request.body.is_empty() || !matches!(request.method.as_str(), "GET" | "HEAD") {
        head.push_str(&format!("Content-Length: {}\r\n", request.body.len()));
    }
    for (name, value) in &request.headers {
        if !KEPT_BACK.split(' ').any(|kept| kept.eq_ignore_ascii_case(name)) {
            head.extend([name, ": ", value, "\r\n"]);
        }
    }
    head + "\r\n"
}

/// Once the final head is at the front of `input`, makes it end the connection and keeps its redirect inside the
/// proxy. Tells whether it is an upgrade.
fn rewrite_answer(input: &mut Vec<u8>, authority: &str, prefix: &str) -> Result<Option<bool>> {
    loop {
        let mut headers = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut answer = httparse::Response::new(&mut headers);
        let length = match answer.parse(input) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if input.len() < MAX_HEAD_BYTES => return Ok(None),
            _ => return Err(Error::new("the pod's answer is not HTTP/1, or its head is too large")),
        };
        let (code, reason) = (answer.code.unwrap_or(0), answer.reason.unwrap_or_default());
        if matches!(code, 100 | 102..200) {
            input.drain(..length);
            continue;
        }
        let connection = if code == 101 { "Upgrade" } else { "close" };
        let mut head = format!("HTTP/1.1 {code} {reason}\r\nConnection: {connection}\r\n");
        for header in answer.headers.iter().filter(|header| !header.name.eq_ignore_ascii_case("connection")) {
            let value = String::from_utf8_lossy(header.value);
            let own = value.split_once("://").and_then(|(_, rest)| rest.strip_prefix(authority)).unwrap_or(&value);
            let is_redirect =
                header.name.eq_ignore_ascii_case("location") && own.starts_with('/') && !own.starts_with("//");
            let (prefix, value) = if is_redirect { (prefix, own) } else { ("", &*value) };
            head.extend([header.name, ": ", prefix, value, "\r\n"]);
        }
        *input = [head.as_bytes(), b"\r\n", input.get(length..).unwrap_or_default()].concat();
        return Ok(Some(code == 101));
    }
}

/// `id` is `name`, `name:port` or `scheme:name:port`, with the port's name or its number in the Service.
fn behind_service(store: &Store, namespace: &str, id: &str) -> Reply<Location> {
    let (scheme, name, port) = match id.split(':').collect::<Vec<_>>()[..] {
        [name] => ("", name, ""),
        [name, port] => ("", name, port),
        [scheme @ ("" | "http" | "https"), name, port] => (scheme, name, port),
        _ => return Err(Failure::new(Failure::BAD_REQUEST, format!("invalid service request {id:?}"))),
    };
    let service = tree(&store.read(&SERVICES.named(namespace, name))?);
    let numbered = items(&service["spec"]["ports"]).iter().find(|entry| entry["port"].as_u64() == port.parse().ok());
    let port = numbered.map_or(port, |entry| text(&entry["name"]));
    let selector = Selector { labels: format!("kubernetes.io/service-name={name}"), fields: String::new() };
    for slice in store.select(&ENDPOINT_SLICES.within(namespace), &selector, 0, "")?.items {
        let slice = tree(&slice);
        let Some(port) = items(&slice["ports"]).iter().find(|entry| text(&entry["name"]) == port) else { continue };
        // Only pods are reached, whatever addresses a slice lists.
        for endpoint in items(&slice["endpoints"]).iter().filter(|endpoint| endpoint["conditions"]["ready"] != false) {
            let id = format!("{}:{}", text(&endpoint["targetRef"]["name"]), port["port"]);
            if let Ok(location) = store.locate(namespace, &id) {
                return Ok(Location { https: scheme == "https", ..location });
            }
        }
    }
    Err(Failure::new(503, format!("no endpoints available for service {id:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_ends_its_connection_and_redirects_inside_the_proxy() {
        for (location, want) in
            [("/a", "/p/a"), ("http://10.0.0.5:80/a", "/p/a"), ("http://other/a", "http://other/a"), ("a", "a")]
        {
            let head = |connection, location| {
                format!("HTTP/1.1 302 Found\r\nConnection: {connection}\r\nLocation: {location}\r\n\r\nbody")
            };
            let mut input = format!("HTTP/1.1 100 Continue\r\n\r\n{}", head("keep-alive", location)).into_bytes();
            assert_eq!(rewrite_answer(&mut input[..40].to_vec(), "", ""), Ok(None));
            assert_eq!(rewrite_answer(&mut input, "10.0.0.5:80", "/p"), Ok(Some(false)));
            assert_eq!(String::from_utf8(input).unwrap(), head("close", want));
        }
        assert!(rewrite_answer(&mut b"SSH-2.0\r\n".to_vec(), "", "").is_err());
    }
}
