//! The client against loopback servers.

use super::testing::{Reply, Request, SelfSigned, Server};
use super::*;

fn hello(_: &Request) -> Reply {
    Reply::with(200, &[], b"hello")
}

fn get(agent: &ureq::Agent, url: &str) -> Result<String, String> {
    let text = agent.get(url).call().and_then(|response| response.into_body().read_to_string());
    text.map_err(|error| explain(error).to_string())
}

fn trusting(server: &SelfSigned) -> Options {
    Options { trust: Trust::Only(server.chain()), ..Options::default() }
}

#[test]
fn a_certificate_must_be_trusted_named_and_in_date() {
    fn authority(params: &mut rcgen::CertificateParams) {
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    }
    type Adjust = fn(&mut rcgen::CertificateParams);
    let plain: Adjust = |_| {};
    let early: Adjust = |params| params.not_before = rcgen::date_time_ymd(2999, 1, 1);
    let late_authority: Adjust = |params| {
        authority(params);
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    };
    for (name, adjust, trusted, want) in [
        ("127.0.0.1", plain, true, "hello"),
        ("127.0.0.1", plain, false, "not from a trusted authority"),
        ("127.0.0.1", authority, true, "hello"),
        ("127.0.0.1", authority, false, "not from a trusted authority"),
        ("other.example", authority, true, "not valid for name"),
        ("127.0.0.1", early, true, "valid from 2999-01-01T00:00:00Z, and this machine's clock says"),
        ("127.0.0.1", late_authority, true, "expired at 2001-01-01T00:00:00Z"),
    ] {
        let certificate = SelfSigned::new(name, adjust);
        let server = Server::start(certificate.server(&[]), hello);
        let url = format!("https://{}/", server.address());
        let options = if trusted { trusting(&certificate) } else { Options::default() };
        let found = get(&options.agent(), &url).unwrap_or_else(|error| error);
        assert!(found.contains(want), "{want}: {found}");
        assert_eq!(get(&Options { trust: Trust::Insecure, ..options }.agent(), &url).unwrap(), "hello");
    }
}

#[test]
fn the_server_name_replaces_the_host() {
    let certificate = SelfSigned::new("api.example", |_| {});
    let server = Server::start(certificate.server(&[]), hello);
    let options = Options { server_name: Some("api.example".into()), ..trusting(&certificate) };
    assert_eq!(get(&options.agent(), &format!("https://{}/", server.address())).unwrap(), "hello");
}

#[test]
fn a_connection_is_reused_until_the_identity_changes() {
    let [own, old, new] = ["127.0.0.1", "old", "new"].map(|name| SelfSigned::new(name, |_| {}));
    let server = Server::start(own.server(&[&old, &new]), hello);
    let (options, url) = (trusting(&own), format!("https://{}/", server.address()));
    let agent = options.agent();
    assert!(options.identity.set(old.certificate.as_bytes(), new.key.as_bytes()).is_err());
    for client in [&old, &old, &new] {
        options.identity.set(client.certificate.as_bytes(), client.key.as_bytes()).unwrap();
        assert_eq!(get(&agent, &url).unwrap(), "hello");
    }
    let seen: Vec<_> = server.requests().into_iter().map(|r| (r.connection, r.client_certificate)).collect();
    assert_eq!(seen, [(0, old.chain().pop()), (0, old.chain().pop()), (1, new.chain().pop())]);
}

#[test]
fn a_small_head_waits_for_its_body() {
    /// A body that, when it is asked for, looks at what the server has so far.
    struct Onlooker(std::net::TcpListener, Option<std::net::TcpStream>);
    impl std::io::Read for Onlooker {
        fn read(&mut self, body: &mut [u8]) -> std::io::Result<usize> {
            let server = self.1.insert(self.0.accept()?.0);
            server.set_nonblocking(true)?;
            assert!(server.peek(&mut [0]).is_err(), "the head went alone");
            std::io::Write::write_all(server, &testing::response(200, &[], b""))?;
            body[0] = b'x';
            Ok(1)
        }
    }
    testing::isolate_network();
    let mut body = Onlooker(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), None);
    let request = Options::default().agent().put(format!("http://{}/", body.0.local_addr().unwrap()));
    request.header("Content-Length", 1).send(ureq::SendBody::from_reader(&mut body)).unwrap();
    let mut arrived = [0; 1024];
    let length = body.1.unwrap().peek(&mut arrived).unwrap();
    assert!(arrived[..length].ends_with(b"\r\n\r\nx"));
}

#[test]
fn a_body_of_any_size_arrives_whole() {
    let server = Server::start(None, hello);
    let (agent, url) = (Options::default().agent(), format!("http://{}/", server.address()));
    let bodies = (1200..1450).chain([0, 1, 100_000]).map(|size: u32| (0..size).map(|at| (at % 251) as u8).collect());
    let bodies: Vec<Vec<u8>> = bodies.collect();
    for body in &bodies {
        agent.put(&url).send(body).unwrap().into_body().read_to_vec().unwrap();
    }
    assert!(server.requests().iter().map(|request| &request.body).eq(&bodies));
}

#[test]
fn a_stalled_read_ends_by_timeout_or_by_shutdown() {
    let server = Server::start(None, |_| Reply::Stall(b"HTTP/1.1 200 OK\r\n\r\nso far".into()));
    let url = format!("http://{}/", server.address());
    let agent = Options { read_timeout: None, ..Options::default() }.agent();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| get(&agent, &url));
        server.stalls.recv_blocking().unwrap();
        agent.clone().shutdown();
        assert_eq!(reader.join().unwrap().unwrap_err(), "the request was cancelled");
    });
    let impatient = Options { read_timeout: Some(Duration::from_millis(50)), ..Options::default() };
    assert_eq!(get(&impatient.agent(), &url).unwrap_err(), "timed out waiting for the server");
}

#[test]
fn a_reset_does_not_end_a_body_of_no_stated_length() {
    use std::io::{BufRead, BufReader, Read, Write};
    super::testing::isolate_network();
    for is_reset in [false, true] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            let (mut tcp, _) = listener.accept().unwrap();
            BufReader::new(&tcp).lines().map_while(Result::ok).find(String::is_empty).unwrap();
            tcp.write_all(b"HTTP/1.1 200 OK\r\n\r\nso far").unwrap();
            tcp
        });
        let mut body = Options::default().agent().get(url).call().unwrap().into_body().into_reader();
        let tcp = server.join().unwrap();
        rustix::net::sockopt::set_socket_linger(&tcp, is_reset.then_some(Duration::ZERO)).unwrap();
        drop(tcp);
        match body.read_to_end(&mut Vec::new()) {
            Ok(length) => assert_eq!((is_reset, length), (false, 6)),
            Err(error) => assert!(is_reset && explain(error.into()).to_string().contains("reset by peer")),
        }
    }
}

#[test]
fn a_proxy_tunnels_tls_and_relays_plain_requests() {
    let certificate = SelfSigned::new("far.example", |_| {});
    let far = Server::start(certificate.server(&[]), hello);
    let port = far.port;
    let proxy = Server::start(None, move |request| match request.target.as_str() {
        "far.example:443" => Reply::Tunnel(port),
        "http://far.example:80/a?b" => Reply::with(200, &[], b"relayed"),
        _ => Reply::with(403, &[], b""),
    });
    let through = Proxy::parse(&format!("me:secret@{}", proxy.address())).unwrap();
    let agent = Options { proxy: through, ..trusting(&certificate) }.agent();
    assert_eq!(get(&agent, "https://far.example/").unwrap(), "hello");
    for _ in 0..2 {
        assert_eq!(get(&agent, "http://far.example/a?b").unwrap(), "relayed");
    }
    let refused = get(&agent, "https://other.example/").unwrap_err();
    assert_eq!(refused, format!("proxy {}: it refused the tunnel with status 403", proxy.address()));
    let login = basic_auth("me", "secret");
    assert!(proxy.requests().iter().all(|request| request.header("proxy-authorization") == Some(&login)));
    assert_eq!(far.requests()[0].header("proxy-authorization"), None);
}
