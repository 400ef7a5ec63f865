//! What a real client and a real resolver cannot be made to do. `tests/peer` has those.

use std::cell::Cell;

use super::*;
use crate::net::http::testing::isolate_network;
use crate::sys::task::block_on;

const PATIENCE: Duration = Duration::from_secs(30);
const DOMAIN: &str = "cluster.local";
const WEB: &str = "web.shop.svc.cluster.local";
/// An OPT record that allows datagrams of 4096 bytes.
const EDNS: [u8; 11] = [0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0];

fn zone() -> Zone {
    let record = |name: &str, data| Record { name: format!("{name}.shop.svc.{DOMAIN}"), data };
    let alias = |name, target: &str| record(name, Data::Alias(target.into()));
    let mut records = vec![alias("in", WEB), alias("out", "example.org"), alias("loop", "loop.shop.svc.cluster.local")];
    records.extend((0..100).map(|host| record("web", Data::Address([10, 244, 0, host].into()))));
    Zone::new(DOMAIN, Cidr::default(), records)
}

fn ask(name: &str) -> Vec<u8> {
    wire::question(name, wire::A).unwrap()
}

fn with_edns(mut query: Vec<u8>) -> Vec<u8> {
    query[11] += 1;
    [query.as_slice(), &EDNS].concat()
}

fn server(upstream: Vec<SocketAddr>) -> Rc<Server> {
    let server = Server::new("127.0.0.0/24".parse().unwrap(), Box::new(move || upstream.clone()));
    server.set_zone(zone());
    server
}

#[test]
fn names_exist_are_empty_or_belong_elsewhere() {
    let zone = zone();
    for (name, kind, want) in [
        (WEB, wire::A, "Success 100"),
        (WEB, wire::AAAA, "Success 0"),
        ("shop.svc.cluster.local", wire::A, "Success 0"),
        ("hop.svc.cluster.local", wire::A, "NoSuchName 0"),
        ("web.shop.svc.cluster.local.lan", wire::A, "NoSuchName 0"),
        (DOMAIN, wire::SOA, "Success 1"),
        ("10-1-2-3.shop.pod.cluster.local", wire::A, "Success 1"),
        ("10-1-2-300.shop.pod.cluster.local", wire::A, "NoSuchName 0"),
        ("shop.pod.cluster.local", wire::A, "Success 0"),
        ("in.shop.svc.cluster.local", wire::A, "Success 101"),
        ("in.shop.svc.cluster.local", wire::CNAME, "Success 1"),
        ("out.shop.svc.cluster.local", wire::A, "example.org"),
        ("loop.shop.svc.cluster.local", wire::A, "Failure 0"),
        ("9.0.244.10.in-addr.arpa", wire::ANY, "NoSuchName 0"),
        ("9.1.244.10.in-addr.arpa", wire::ANY, "elsewhere"),
        ("mycluster.local", wire::A, "elsewhere"),
        ("", wire::A, "elsewhere"),
    ] {
        let seen = match zone.answer(name, kind) {
            Answer::Here(code, records, _) => format!("{code:?} {}", records.len()),
            Answer::Leads(_, target) => target,
            Answer::Elsewhere => "elsewhere".into(),
        };
        assert_eq!(seen, want, "{name}");
    }
}

#[test]
fn a_faulty_query_gets_its_error_or_nothing() {
    let changed = |at: usize, byte| {
        let mut query = with_edns(ask("a.b"));
        query[at] = byte;
        query
    };
    let long = [&ask("a")[..12], &[[63; 64]; 4].concat(), &[0, 0, 1, 0, 1]].concat();
    for (why, message, want) in [
        ("sound", changed(0, 0), Some(None)),
        ("a response", changed(2, 0x80), None),
        ("no whole header", vec![0; 11], None),
        ("an update", changed(2, 5 << 3), Some(Some(Code::NotImplemented))),
        ("two questions", changed(5, 2), Some(Some(Code::Malformed))),
        ("a pointer", changed(12, 0xc0), Some(Some(Code::Malformed))),
        ("too long a name", long, Some(Some(Code::Malformed))),
        ("two OPT records", with_edns(changed(0, 0)), Some(Some(Code::Malformed))),
        ("EDNS 1", changed(27, 1), Some(Some(Code::BadVersion))),
    ] {
        assert_eq!(wire::parse(&message).map(|query| query.fault), want, "{why}");
    }
    assert_eq!(wire::parse(&changed(13, b'.')).unwrap().name, "?.b", "a dot inside a label is no separator");
}

#[test]
fn damaged_messages_never_panic_or_exceed_the_limit() {
    let (server, mut random) = (server(Vec::new()), fastrand::Rng::with_seed(53));
    let query = with_edns(ask(WEB));
    let response = server.answer_here(&wire::parse(&query).unwrap(), 600).unwrap();
    for round in 0..5000 {
        let mut message = if round % 2 == 0 { query.clone() } else { response.clone() };
        for _ in 0..random.usize(..4) {
            let at = random.usize(..message.len());
            message[at] = random.choice([0, 1, 63, 64, 0xc0, 0xff, message[at] ^ 0x20]).unwrap();
        }
        message.truncate(random.usize(..message.len() * 3));
        assert!(wire::answers_of(&message, wire::A).len() <= message.len() / 11);
        if let Some(answer) = block_on(server.answer(&message, false)) {
            assert!(answer.len() <= wire::parse(&message).unwrap().udp_limit().into() && answer[..2] == message[..2]);
        }
    }
}

#[test]
fn silent_and_failing_resolvers_are_passed_over_and_strays_ignored() {
    isolate_network();
    let [silent, failing, good] = [(); 3].map(|()| Async::<UdpSocket>::bind(([127, 0, 0, 1], 0)).unwrap());
    let server = server([&silent, &failing, &good].map(|it| it.get_ref().local_addr().unwrap()).into());
    let failures = Cell::new(0);
    let resolve = async |socket: &Async<UdpSocket>, code| loop {
        let mut buffer = [0; 512];
        let (length, client) = socket.recv_from(&mut buffer).await.unwrap();
        let query = wire::parse(&buffer[..length]).unwrap();
        let records = [Record { name: query.name.clone(), data: Data::Address([192, 0, 2, 1].into()) }];
        let mut stray = query.respond(Code::NoSuchName, &[], None, 512);
        stray[0] ^= 1;
        failures.set(failures.get() + usize::from(code != Code::Success));
        for response in [stray, query.respond(code, &records, None, 512)] {
            socket.send_to(&response, client).await.unwrap();
        }
    };
    let client = async {
        for name in ["example.org", "out.shop.svc.cluster.local"] {
            // A stalled machine may run out of time on any server.
            let mut response = Vec::new();
            while wire::code(&response) != Code::Success {
                response = server.answer(&ask(name), false).await.unwrap();
            }
            assert!(wire::answers(&response, &ask(name)));
            assert_eq!(wire::answers_of(&response, wire::A), [Data::Raw(wire::A, vec![192, 0, 2, 1])]);
        }
    };
    let resolvers = smol::future::or(resolve(&failing, Code::Refused), resolve(&good, Code::Success));
    block_on(timeout(PATIENCE, smol::future::or(client, resolvers))).unwrap();
    assert!(failures.get() > 0 && silent.get_ref().recv(&mut [0; 512]).is_ok());
}

#[test]
fn only_pods_are_answered_and_one_cannot_take_every_seat() {
    isolate_network();
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let server = server(vec![silent.local_addr().unwrap()]);
    let listener = server.listen(Ipv4Addr::LOCALHOST, 0).unwrap();
    let [stranger, greedy, modest] =
        [[127, 0, 1, 1], [127, 0, 0, 2], [127, 0, 0, 3]].map(|ip| Async::<UdpSocket>::bind((ip, 0)).unwrap());
    let exchange = async |client: &Async<UdpSocket>, name| {
        let mut buffer = vec![0; 512];
        client.send_to(&ask(name), listener.address).await.unwrap();
        client.recv(&mut buffer).await.unwrap();
        wire::code(&buffer)
    };
    let clients = async {
        stranger.send_to(&ask(WEB), listener.address).await.unwrap();
        let seats: Vec<_> = std::iter::from_fn(|| server.seat([127, 0, 0, 2].into())).collect();
        assert_eq!(seats.len(), MAX_SEATS_EACH);
        assert_eq!(exchange(&greedy, "example.org").await, Code::Failure);
        assert_eq!(exchange(&greedy, WEB).await, Code::Success);
        silent.set_nonblocking(true).unwrap();
        assert!(stranger.get_ref().recv(&mut [0]).is_err() && silent.recv(&mut [0]).is_err());
        modest.send_to(&ask("example.org"), listener.address).await.unwrap();
        Async::new(silent).unwrap().recv(&mut [0]).await.unwrap();
    };
    block_on(timeout(PATIENCE, clients)).unwrap();
}
