use serde_json::json;

use super::client::redirect;
use super::recordio::{Decoder, MAX_RECORD_BYTES};
use super::*;
use crate::api::Failure;
use crate::net::http::testing::{Reply, Request, Server};
use crate::sys::task::block_on;

fn decode(pieces: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    for mut input in pieces.iter().copied() {
        while let Some(record) = decoder.decode(&mut input)? {
            records.push(record);
        }
        assert!(input.is_empty());
    }
    Ok(records)
}

#[test]
fn records_are_the_same_however_the_bytes_are_cut() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let records =
            Vec::from_iter((0..5).map(|_| Vec::from_iter((0..random.usize(1..40)).map(|_| random.u8(9..58)))));
        let stream = records.iter().flat_map(|record| [format!("{}\n", record.len()).into_bytes(), record.clone()]);
        let mut stream = stream.collect::<Vec<_>>().concat();
        assert_eq!(decode(&Vec::from_iter(stream.chunks(random.usize(1..50)))).unwrap(), records);
        let damaged = random.usize(..stream.len());
        stream[damaged] = random.u8(..);
        assert_eq!(decode(&[&stream]), decode(&Vec::from_iter(stream.chunks(1))));
    }
}

#[test]
fn a_count_is_plain_positive_and_bounded() {
    let too_long = (MAX_RECORD_BYTES + 1).to_string();
    for wrong in
        ["0\n", "\n", "-1\nx", "+1\nx", "1\r\nx", "1\nx\n1\nx", "<html>", &too_long, &"9".repeat(30), &"0".repeat(30)]
    {
        assert!(decode(&[wrong.as_bytes()]).is_err(), "{wrong:?}");
    }
    assert_eq!(decode(&[format!("{MAX_RECORD_BYTES}\nshort").as_bytes()]), Ok(Vec::new()));
}

#[test]
fn durations_and_numbers_are_read_as_mesos_writes_them() {
    for (written, millis) in [("5secs", 5000), ("1.5mins", 90_000), ("2e6ns", 2), ("3000us", 3), ("7ms", 7), ("0", 0)] {
        assert_eq!(parse_duration(written).unwrap().as_millis(), millis, "{written}");
    }
    assert_eq!(
        ["1hrs", "1days", "1weeks"].map(|text| parse_duration(text).unwrap().as_secs()),
        [3600, 86_400, 604_800]
    );
    for wrong in ["", "5", "5s", "-1secs", "secs", "1e300weeks"] {
        assert!(parse_duration(wrong).is_err(), "{wrong}");
    }
    assert_eq!(
        [json!(0.1 + 0.2), json!(0.999), json!(-1), json!(1e300), json!("1")].map(|it| read_thousandths(&it)),
        [300, 999, 0, 0, 0]
    );
    assert_eq!([json!(7), json!("7"), json!(null)].map(|it| read_integer(&it)), [Some(7), Some(7), None]);
}

#[test]
fn a_redirect_keeps_the_scheme() {
    let from = "https://a:5050/api/v1/scheduler";
    for (location, want) in [
        ("//b:5050/master/api/v1/scheduler", Some("https://b:5050/master/api/v1/scheduler")),
        ("//b:5050", Some("https://b:5050/api/v1/scheduler")),
        ("http://b:5050/x", Some("https://b:5050/x")),
        ("/x", None),
        ("///x", None),
    ] {
        assert_eq!(redirect(from, location).as_deref(), want, "{location}");
    }
    for wrong in ["a:5050", "zk://a:2181/mesos", "http://", "http://user:secret@a", "http://a/?x"] {
        assert!(!Endpoint::new(wrong, "scheduler").err().unwrap().to_string().contains("secret"), "{wrong}");
    }
}

/// The events, each as a record, and then silence.
fn stream(stream_id: &str, events: &[Value]) -> Reply {
    let records: String = events.iter().map(|event| format!("{}\n{event}", event.to_string().len())).collect();
    let head = format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nMesos-Stream-Id: {stream_id}\r\n\r\n");
    Reply::Stall(format!("{head}{:x}\r\n{records}\r\n", records.len()).into_bytes())
}

fn subscribe(server: &Server, path: &str) -> crate::api::Reply<(Session, Value)> {
    let mut endpoint = Endpoint::new(&format!("http://{}{path}", server.address()), "scheduler").unwrap();
    endpoint.authorization = Some("Basic x".into());
    block_on(endpoint.subscribe(&call("SUBSCRIBE", "", json!({}))))
}

#[test]
fn calls_go_to_the_leader_with_its_stream_id() {
    let events = [json!({"type": "SUBSCRIBED"}), json!({"type": "FROM_THE_FUTURE"}), json!({})];
    let server = Server::start(None, move |request: &Request| {
        match (request.target.as_str(), request.header("mesos-stream-id")) {
            ("/follower/api/v1/scheduler", _) => {
                Reply::with(307, &[("Location", &format!("//{}/leader", request.header("host").unwrap()))], b"")
            }
            (_, None) => stream("s1", &events),
            _ if request.body.ends_with(b"\"REVIVE\"}") => Reply::with(202, &[], b""),
            _ => Reply::with(403, &[], b"Framework is not subscribed"),
        }
    });
    let (session, _) = subscribe(&server, "/follower/").unwrap();
    assert_eq!(
        [block_on(session.next()).unwrap()["type"].take(), block_on(session.next()).unwrap()],
        [json!("FROM_THE_FUTURE"), json!({})]
    );

    let ((sender, calls), outcomes) = (async_channel::unbounded(), std::cell::RefCell::new(Vec::new()));
    ["REVIVE", "KILL"].iter().for_each(|kind| sender.try_send(call(kind, "f", Value::Null)).unwrap());
    let failure = block_on(session.carry(&calls, &|_| {}, &|_, received| outcomes.borrow_mut().push(received)));
    assert!(failure.message.ends_with("403: Framework is not subscribed") && outcomes.take() == [true, false]);
    let seen = server.requests();
    let told = seen.iter().map(|request| (request.target.as_str(), request.header("mesos-stream-id")));
    assert!(told.skip(1).eq([("/leader", None), ("/leader", Some("s1")), ("/leader", Some("s1"))]));
    for (name, value) in
        [("authorization", "Basic x"), ("accept", "application/json"), ("content-type", "application/json")]
    {
        assert!(seen.iter().all(|request| request.header(name) == Some(value)), "{name}");
    }
    drop(session);
    assert_eq!(
        [server.stalls.recv_blocking(), server.stalls.recv_blocking()],
        [Ok(false), Ok(true)],
        "the stream is closed"
    );
}

#[test]
fn a_subscription_that_goes_wrong_says_how() {
    let server = Server::start(None, |request: &Request| match request.target.split('/').nth(1).unwrap() {
        "loop" => Reply::with(307, &[("Location", &format!("//{}", request.header("host").unwrap()))], b""),
        "electing" => Reply::with(503, &[], b"No leader elected"),
        "locked" => Reply::with(401, &[], b""),
        "long" => stream(&"x".repeat(129), &[json!({"type": "SUBSCRIBED"})]),
        "removed" => stream("s", &[json!({"type": "ERROR", "error": {"message": "Framework has been removed"}})]),
        "odd" => stream("s", &[json!([])]),
        "deep" => Reply::with(200, &[], format!("500\n{}", "[".repeat(500)).as_bytes()),
        _ => Reply::with(200, &[], b"<html>"),
    });
    for (path, code, words) in [
        ("/loop", 0, "redirect more than 5"),
        ("/electing", 503, "No leader elected"),
        ("/locked", 401, "credentials"),
        ("/long", 0, "128 bytes"),
        ("/removed", Failure::GONE, "has been removed"),
        ("/odd", 0, "SUBSCRIBED"),
        ("/deep", 0, "not JSON"),
        ("/web", 0, "not RecordIO"),
    ] {
        let failure = subscribe(&server, path).err().unwrap();
        assert!(failure.code == code && failure.message.contains(words), "{path}: {failure:?}");
    }
}
