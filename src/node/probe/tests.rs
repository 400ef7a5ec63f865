//! Network probes against loopback servers. The conformance suite sets them against real servers in pods.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use super::*;
use crate::model::FromJson;
use crate::net::http::testing::{Reply, SelfSigned, Server, isolate_network};
use crate::node::prepare::fixtures::pod;
use crate::sys::task::block_on;

/// With a container whose port `web` is `port` on loopback.
fn with_target<T>(port: u16, work: impl FnOnce(&Target) -> T) -> T {
    let pod = &pod(json!({"containers": [{"ports": [{"name": "web", "containerPort": port}]}]}));
    work(&Target { pod, container: &pod.spec.containers[0], id: "", pod_ip: "127.0.0.1".parse().ok() })
}

fn probe(port: u16, probe: Value, seconds: u32) -> String {
    let probe = Probe::read(&probe).unwrap();
    let outcome = with_target(port, |target| block_on(network_probe(target, &probe, seconds)));
    format!("{:?}", outcome.unwrap_or_else(|error| Outcome::Unknown(error.to_string())))
}

#[track_caller]
fn assert_outcome(got: &str, kind: &str, words: &str) {
    assert!(got.starts_with(kind) && got.contains(words), "{got} is not {kind} with {words:?}");
}

#[test]
fn http_outcomes() {
    let server = Server::start(None, |request| match request.target.as_str() {
        "/" => Reply::with(204, &[], b""),
        "/moved" => Reply::with(302, &[("Location", "/missing")], b""),
        "/loop" => Reply::with(307, &[("Location", "loop")], b""),
        "/away" => Reply::with(301, &[("Location", "http://127.0.0.2/")], b"gone"),
        "/old" => Reply::Cut(b"HTTP/1.0 200 OK\n\nuntil the end".into()),
        "/endless" => Reply::Stall([&b"HTTP/1.1 200 OK\r\n\r\n"[..], &[b'x'; MAX_OUTPUT]].concat()),
        "/short" => Reply::Cut(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx".into()),
        "/wide" => Reply::Stall([&b"HTTP/1.1 200 OK\r\nA: "[..], &[b'x'; 200_000]].concat()),
        "/other" => Reply::Cut(b"SSH-2.0\r\n".into()),
        "/silent" => Reply::Stall(Vec::new()),
        _ => Reply::with(404, &[], b"private"),
    });
    for (path, kind, words) in [
        ("", "Success", ""),
        ("moved", "Failure", "HTTP probe failed with statuscode: 404\""),
        ("loop", "Failure", "stopped after 10 redirects"),
        ("away", "Warning", "Response body: gone"),
        ("old", "Success", ""),
        ("endless", "Success", ""),
        ("short", "Failure", "unexpected EOF"),
        ("wide", "Failure", "128 KiB"),
        ("other", "Failure", "malformed HTTP response"),
    ] {
        assert_outcome(&probe(server.port, json!({"httpGet": {"port": "web", "path": path}}), 120), kind, words);
    }
    let silent = probe(server.port, json!({"httpGet": {"port": "web", "path": "silent"}}), 1);
    assert_outcome(&silent, "Failure", "context deadline exceeded");
    assert_outcome(&probe(server.port, json!({"httpGet": {"port": "nameless"}}), 120), "Unknown", "nameless");
}

#[test]
fn a_passing_probe_allocates_no_more_than_recorded() {
    let server = Server::start(None, |_| Reply::with(200, &[], b"ok"));
    for (recorded, probe) in [(46, json!({"httpGet": {"port": "web"}})), (14, json!({"tcpSocket": {"port": "web"}}))] {
        let probe = Probe::read(&probe).unwrap();
        with_target(server.port, |target| {
            let pass = || assert_eq!(block_on(network_probe(target, &probe, 120)), Ok(Outcome::Success));
            crate::sys::heap::testing::assert_allocates_at_most(recorded, pass);
        });
    }
}

#[test]
fn a_request_carries_the_pods_text_as_text() {
    let server = Server::start(None, |_| Reply::with(200, &[], b""));
    let get = |headers: &[(&str, &str)]| {
        let headers: Vec<_> = headers.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        probe(server.port, json!({"httpGet": {"port": "web", "path": "a b\r\n?c=%20", "httpHeaders": headers}}), 120)
    };
    assert_eq!(get(&[("host", "shop.test"), ("accept", ""), ("X", "1"), ("X", "2")]), "Success");
    assert_outcome(&get(&[("X", "1\r\nY: 2")]), "Failure", "invalid header field");
    let [request] = &server.requests()[..] else { panic!("the second request was sent") };
    assert_eq!(request.target, "/a%20b%0D%0A?c=%20");
    let headers: Vec<_> = request.headers.iter().map(|(name, value)| format!("{name}: {value}")).collect();
    assert_eq!(headers, ["Host: shop.test", "X: 1", "X: 2", "User-Agent: kube-probe/1.34", "Connection: close"]);
}

#[test]
fn https_trusts_any_certificate_and_only_a_hook_falls_back() {
    let secure = Server::start(SelfSigned::new("other.test", |_| ()).server(&[]), |_| Reply::with(200, &[], b""));
    let plain = Server::start(None, |_| Reply::with(500, &[], b""));
    let action = json!({"port": "web", "scheme": "HTTPS", "httpHeaders": [{"name": "Authorization", "value": "x"}]});
    assert_eq!(probe(secure.port, json!({"httpGet": action}), 120), "Success");
    assert_outcome(&probe(plain.port, json!({"httpGet": action}), 120), "Failure", "HTTP response to HTTPS client");
    with_target(plain.port, |target| block_on(http_hook(target, &FromJson::read(&action).unwrap()))).unwrap();
    let [request] = &plain.requests()[..] else { panic!("the probe fell back too") };
    assert_eq!((request.header("authorization"), request.header("user-agent")), (None, Some("kube-lifecycle/1.34")));
}

#[test]
fn tcp_needs_a_listener_at_the_named_host() {
    let server = Server::start(None, |_| Reply::Cut(Vec::new()));
    let at = |host: &str| probe(server.port, json!({"tcpSocket": {"port": "web", "host": host}}), 120);
    assert_eq!([at(""), at("localhost")], ["Success"; 2]);
    assert_outcome(
        &at("127.0.0.2"),
        "Failure",
        &format!("dial tcp 127.0.0.2:{}: connect: connection refused", server.port),
    );
}

#[test]
fn grpc_outcomes() {
    isolate_network();
    let frame = |kind: u8, flags: u8, payload: &[u8]| {
        [&[0, 0, payload.len().try_into().unwrap(), kind, flags, 0, 0, 0, 1], payload].concat()
    };
    let status = |code: &str| [&b"\0\x0bgrpc-status"[..], &[code.len().try_into().unwrap()], code.as_bytes()].concat();
    let answer = |message: &[u8]| [frame(1, 4, &[0x88]), frame(0, 0, message), frame(1, 5, &status("0"))].concat();
    let padded_and_split = [frame(0, 8, &[1, 0, 0, 0, 0, 2, 8, 1, 0]), frame(1, 1, &[]), frame(9, 4, &status("0"))];
    for (bytes, kind, words) in [
        (answer(&[0, 0, 0, 0, 2, 8, 1]), "Success", ""),
        (padded_and_split.concat(), "Success", ""),
        (answer(&[0, 0, 0, 0, 2, 8, 2]), "Failure", "NOT_SERVING"),
        (answer(&[0, 0, 0, 0, 0]), "Failure", "UNKNOWN"),
        ([frame(0, 0, &[0, 0, 0, 0, 2, 8, 1]), frame(1, 5, &status("13"))].concat(), "Failure", "code = Internal"),
        (frame(1, 5, &status("12")), "Failure", "does not implement"),
        (frame(3, 0, &[0; 4]), "Failure", "reset"),
        (frame(8, 0, &[0; 4]).repeat(300), "Failure", "not gRPC"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".into(), "Failure", "not gRPC"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = std::thread::spawn(move || {
            let (mut stream, mut request) = (listener.accept().unwrap().0, Vec::new());
            stream.write_all(&bytes).unwrap();
            let _ = stream.read_to_end(&mut request);
            request
        });
        assert_outcome(&probe(port, json!({"grpc": {"port": port, "service": "db"}}), 120), kind, words);
        assert!(server.join().unwrap().ends_with(b"\0\0\0\0\x04\x0a\x02db"));
    }
}
