//! The client and the feed against a scripted server, for faults that a real one cannot be made to show.

use std::collections::VecDeque;
use std::rc::Rc;

use serde_json::json;

use super::*;
use crate::api::{Feed, PODS, Update};
use crate::net::http::testing::{self, Server};
use crate::sys::clock::timeout;
use crate::sys::task::block_on;

type Answer = testing::Reply;

/// Gives these answers in turn, and then silence.
fn scripted(answers: Vec<Answer>) -> (Server, Remote) {
    let answers = Mutex::new(VecDeque::from(answers));
    let server = Server::start(None, move |_| answers.lock().unwrap().pop_front().unwrap_or(Answer::Stall(Vec::new())));
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", server.address())}}],
    });
    let mut remote = Remote::new(Kubeconfig::parse(config.to_string().as_bytes(), "/".as_ref()).unwrap());
    // A shared pool's threads would be in another test's network namespace.
    remote.runs_on = Thread::Of(Box::leak(Box::new(Pool::new("test", 1))));
    (server, remote)
}

fn pod(name: &str, version: &str) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version}})
}

fn list_text(names: &[&str], version: &str, next: &str) -> String {
    let items: Vec<_> = names.iter().map(|name| pod(name, "1")).collect();
    json!({"kind": "PodList", "metadata": {"resourceVersion": version, "continue": next}, "items": items}).to_string()
}

fn list(names: &[&str], version: &str, next: &str) -> Answer {
    Answer::with(200, &[], list_text(names, version, next).as_bytes())
}

fn events(events: &[(&str, Value)]) -> Answer {
    let lines = events.iter().map(|(kind, object)| format!("{}\n", json!({"type": kind, "object": object})));
    Answer::with(200, &[], String::from_iter(lines).as_bytes())
}

fn updates(remote: Remote, count: usize) -> Vec<String> {
    let mut feed = Feed::new(Rc::new(remote), PODS.all(), Selector::field("spec.nodeName", "n"));
    let next = |_| match block_on(timeout(Duration::from_secs(60), feed.next())).unwrap() {
        Update::Listed(all) => format!("list {}", String::from_iter(all.into_iter().map(|pod| pod.metadata.name))),
        Update::Put(pod) => format!("put {}", pod.metadata.name),
        Update::Deleted(pod) => format!("delete {}", pod.metadata.name),
    };
    (0..count).map(next).collect()
}

#[test]
fn a_list_that_breaks_off_is_never_passed_on() {
    let whole = list_text(&["b"], "5", "");
    let (server, remote) = scripted(vec![
        list(&["a"], "5", "p2"),
        Answer::with(410, &[], br#"{"kind":"Status","message":"the continue token is too old"}"#),
        list(&["a"], "5", "p2"),
        Answer::Cut(format!("HTTP/1.1 200 OK\r\n\r\n{}", &whole[..whole.len() - 1]).into()),
        Answer::with(200, &[], b"<html>Log in to this network</html>"),
        list(&["a"], "6", "p/2"),
        list(&["b", "c"], "6", ""),
    ]);
    assert_eq!(updates(remote, 1), ["list abc"]);
    let requests = server.requests();
    assert_eq!(requests[5].target, "/api/v1/pods?fieldSelector=spec.nodeName%3Dn&limit=250");
    assert!(requests[6].target.ends_with("&continue=p%2F2"));
}

#[test]
fn a_busy_watch_resumes_from_its_bookmark_and_a_gone_one_lists_again() {
    let (server, remote) = scripted(vec![
        list(&["a"], "5", ""),
        events(&[("ADDED", pod("b", "6")), ("BOOKMARK", pod("", "9")), ("ERROR", json!({"code": 429}))]),
        events(&[("DELETED", pod("a", "10")), ("ERROR", json!({"code": 410}))]),
        list(&["b", "c"], "20", ""),
        Answer::with(410, &[], b"{}"),
        list(&["c"], "30", ""),
    ]);
    assert_eq!(updates(remote, 5), ["list a", "put b", "delete a", "list bc", "list c"]);
    let requests = server.requests();
    for (at, version) in [(1, 5), (2, 9), (4, 20)] {
        assert!(requests[at].target.contains(&format!("watch=true&resourceVersion={version}&")), "{:?}", requests[at]);
    }
}

#[test]
fn a_watch_that_a_load_balancer_cuts_has_ended_and_not_failed() {
    let line = format!("{}\n", json!({"type": "ADDED", "object": pod("a", "6")}));
    let head = format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{line}\r\n", line.len());
    for rest in ["", "ff\r\n{\"type\":"] {
        let answers = [format!("{head}{rest}"), String::new(), String::new()];
        let (_server, remote) = scripted(Vec::from(answers.map(|text| Answer::Cut(text.into()))));
        let watch = || remote.watch(&PODS.all(), &Selector::default(), "5").unwrap();
        let cut = watch();
        assert!(block_on(cut.next()).unwrap().is_some() && block_on(cut.next()).unwrap().is_none());
        assert!(block_on(watch().next()).is_err(), "one that was never accepted has failed");
    }
}

#[test]
fn a_watch_that_ended_leaves_its_connection_to_the_next_until_a_disconnect() {
    let (server, remote) = scripted((0..4).map(|_| events(&[("BOOKMARK", pod("", "9"))])).collect());
    for round in 0..4 {
        if round == 3 {
            remote.disconnect();
        }
        let watch = remote.watch(&PODS.all(), &Selector::default(), "5").unwrap();
        assert!(block_on(watch.next()).unwrap().is_some() && block_on(watch.next()).unwrap().is_none());
    }
    assert_eq!(Vec::from_iter(server.requests().iter().map(|request| request.connection)), [0, 0, 0, 1]);
}

#[test]
fn a_watch_dials_again_once_if_its_inherited_connection_closes() {
    let (ended, closed) = (|| events(&[]), || Answer::Cut(Vec::new()));
    let (server, remote) = scripted(vec![ended(), closed(), ended(), closed(), closed()]);
    let is_sound = |_| block_on(remote.watch(&PODS.all(), &Selector::default(), "5").unwrap().next()).is_ok();
    assert_eq!([(); 3].map(is_sound), [true, true, false]);
    assert_eq!(Vec::from_iter(server.requests().iter().map(|request| request.connection)), [0, 0, 1, 1, 2]);
}

#[test]
fn a_version_comes_as_metadata_or_if_that_is_long_as_a_table() {
    let metadata = b"k8s\0\x0a\x00\x12\x09\x0a\x07\x0a\x01a\x32\x0242";
    let table = br#"{"kind":"Table","metadata":{"resourceVersion":"42"}}"#;
    for (whole, annotation_bytes, accept, query) in
        [(&metadata[..], 300, METADATA, ""), (table, 2000, TABLE, "?includeObject=None")]
    {
        let answers = [whole, &whole[..whole.len() - 1], b"{}"];
        let (server, remote) = scripted(Vec::from(answers.map(|body| Answer::with(200, &[], body))));
        let (at, known) = (PODS.named("x", "a"), Version { text: "1".into(), annotation_bytes });
        assert_eq!(answers.map(|_| block_on(remote.version(&at, &known)).ok()), [Some("42".into()), None, None]);
        let asked = &server.requests()[0];
        assert!(asked.header("accept") == Some(accept) && asked.target.ends_with(&format!("/a{query}")), "{asked:?}");
    }
}

#[test]
fn a_body_of_any_length_arrives_whole_behind_its_head() {
    let lengths = [0, 1000, 1200, 1400, 1500, 100_000];
    let (server, remote) = scripted(Vec::from(lengths.map(|_| Answer::with(200, &[], b"{}"))));
    for length in lengths {
        let patch = Value::from("x".repeat(length));
        block_on(remote.patch_briefly(&PODS.named("x", "a"), &patch)).unwrap();
        assert_eq!(server.requests().last().unwrap().body, patch.to_string().as_bytes());
    }
    assert_eq!(server.requests()[0].header("accept"), Some(METADATA));
}

#[test]
fn retry_after_is_obeyed() {
    let busy = |seconds| Answer::with(429, &[("Retry-After", seconds)], b"Too many requests");
    let (server, remote) =
        scripted(vec![busy("1"), Answer::with(200, &[], pod("a", "1").to_string().as_bytes()), busy("77")]);
    let (at, began) = (PODS.named("x", "a"), Uptime::now());
    assert_eq!(block_on(remote.get(&at)).unwrap().metadata.name, "a");
    assert!(Uptime::now().since(began) >= Duration::from_secs(1));
    assert_eq!(block_on(remote.get(&at)).unwrap_err().retry_after, Duration::from_secs(77));
    assert_eq!(server.requests().len(), 3);
}

#[test]
fn disconnecting_frees_calls_and_watches_and_dropping_a_watch_hangs_up() {
    let (server, remote) = scripted(Vec::new());
    let (at, all) = (PODS.all(), Selector::default());
    let watch = remote.watch(&at, &all, "1").unwrap();
    let cut = async {
        for _ in 0..2 {
            assert!(!server.stalls.recv().await.unwrap());
        }
        remote.disconnect();
    };
    let (listed, ()) = block_on(smol::future::zip(remote.list(&at, &all, ""), cut));
    assert!(listed.err().unwrap().message.contains("cancelled"));
    assert!(block_on(watch.next()).is_err());
    assert!(server.stalls.recv_blocking().unwrap() && server.stalls.recv_blocking().unwrap());
    let watch = remote.watch(&at, &all, "1").unwrap();
    assert!(!server.stalls.recv_blocking().unwrap());
    drop(watch);
    assert!(server.stalls.recv_blocking().unwrap());
}

#[test]
fn the_reserved_thread_works_while_the_others_are_stuck() {
    let (server, remote) = scripted(vec![Answer::Stall(Vec::new()), Answer::with(200, &[], b"{}")]);
    let at = PODS.named("x", "a");
    let lease = async {
        server.stalls.recv().await.unwrap();
        remote.reserved().get(&at).await
    };
    assert!(block_on(smol::future::or(remote.get(&at), lease)).is_ok());
    remote.disconnect();
}

#[test]
fn the_servers_clock_is_learned_even_from_a_refusal() {
    let answers = ["Thu, 01 Jan 2099 00:00:00 GMT", "soon", "Mon, 01 Jan 2001 00:00:00 GMT"];
    let (_server, remote) = scripted(Vec::from(answers.map(|date| Answer::with(401, &[("Date", date)], b""))));
    assert!(remote.now().seconds.abs_diff(Timestamp::now().seconds) < 3600);
    for day in ["2099-01-01T", "2099-01-01T", "2001-01-01T"] {
        assert!(block_on(remote.get(&PODS.named("default", "a"))).is_err());
        assert!(remote.now().to_string().starts_with(day));
    }
}
