use super::*;
use crate::model::CONFIG_MIRROR;
use crate::sys::task::join_all;

fn port(number: u16, protocol: &str, ip: &str) -> Value {
    json!([{"containerPort": 1, "hostPort": number, "protocol": protocol, "hostIP": ip}])
}

fn bind<'a>(store: &'a Store, name: &'a str, node: &'a str) -> Boxed<'a, u16> {
    Box::pin(async move {
        let binding = json!({"metadata": {"name": name, "annotations": {"by": "test"}}, "target": {"name": node}});
        code(store.write(&at(&PODS, name).sub("binding"), Write::Create(&binding), Options::default()).await)
    })
}

fn bound_to(bench: &Bench, node: &str) -> Vec<String> {
    let pods = bench.list(&PODS, &Selector::field("spec.nodeName", node)).items;
    pods.iter().map(|json| tree::text(&tree::parse(json), "metadata.name").to_owned()).collect()
}

#[test]
fn of_two_binds_of_one_pod_one_wins() {
    let bench = Bench::new();
    bench.create(&PODS, &pod("a", json!([])));
    assert_eq!(block_on(join_all(vec![bind(&bench.store, "a", "n1"), bind(&bench.store, "a", "n2")])), [201, 409]);
    assert_eq!(block_on(bind(&bench.store, "a", "n1")), 409);
    let bench = bench.reopen();
    let pod = bench.get(&at(&PODS, "a"));
    assert_eq!((bound_to(&bench, "n1"), bound_to(&bench, "n2")), (vec!["a".into()], vec![]));
    assert_eq!(pod["metadata"]["annotations"]["by"], "test");
    assert_eq!(pod["status"]["conditions"][0]["type"], "PodScheduled");
}

#[test]
fn of_two_pods_with_one_port_the_loser_is_untouched() {
    let bench = Bench::new();
    let [_, loser] = ["a", "b"].map(|name| bench.create(&PODS, &pod(name, port(80, "TCP", ""))));
    let watcher = bench.follow(&PODS, &Selector::default());
    assert_eq!(block_on(join_all(vec![bind(&bench.store, "a", "n"), bind(&bench.store, "b", "n")])), [201, 409]);
    assert_eq!((bench.get(&at(&PODS, "b")), drain(&watcher)), (loser, vec!["MODIFIED a".into()]));
    let bench = bench.reopen();
    assert_eq!(["n", "n2"].map(|node| block_on(bind(&bench.store, "b", node))), [409, 201]);
}

#[test]
fn ports_clash_on_number_protocol_and_address() {
    for (first, second, want) in [
        (port(53, "TCP", ""), port(53, "UDP", ""), 201),
        (port(80, "TCP", "10.0.0.1"), port(80, "TCP", "10.0.0.2"), 201),
        (port(80, "TCP", "10.0.0.1"), port(80, "", "10.0.0.1"), 409),
        (port(80, "TCP", "10.0.0.1"), port(80, "TCP", "0.0.0.0"), 409),
        (port(80, "TCP", ""), port(80, "TCP", "10.0.0.2"), 409),
        (port(0, "TCP", ""), port(0, "TCP", ""), 201),
    ] {
        let bench = Bench::new();
        bench.create(&PODS, &pod("a", first.clone()));
        bench.create(&PODS, &pod("b", second.clone()));
        assert_eq!(["a", "b"].map(|name| block_on(bind(&bench.store, name, "n"))), [201, want], "{first} {second}");
    }
}

#[test]
fn a_port_is_held_until_its_pod_has_gone_or_finished() {
    let bench = Bench::new();
    ["a", "b", "c"].iter().for_each(|name| drop(bench.create(&PODS, &pod(name, port(80, "TCP", "")))));
    let bind = |name| block_on(bind(&bench.store, name, "n"));
    assert_eq!(bind("a"), 201);
    bench.delete(&at(&PODS, "a"), &Value::Null);
    assert_eq!((&bench.get(&at(&PODS, "a"))["metadata"]["deletionGracePeriodSeconds"], bind("b")), (&json!(30), 409));
    bench.delete(&at(&PODS, "a"), &json!({"gracePeriodSeconds": 0}));
    assert_eq!((bind("b"), bind("c")), (201, 409));
    bench.report(&at(&PODS, "b"), json!({"phase": "Succeeded"}));
    assert_eq!((bind("c"), bound_to(&bench, "n")), (201, vec!["b".into(), "c".into()]));
    assert_eq!(bench.patch(&at(&PODS, "b").sub("status"), &json!({"status": {"phase": "Running"}})), 409);
    for unreadable in
        [json!({"phase": "Z\r"}), json!({"containerStatuses": [{"name": "main", "user": {"linux": {"uid": -1}}}]})]
    {
        assert_eq!(bench.patch(&at(&PODS, "c").sub("status"), &json!({ "status": unreadable })), 422);
    }
}

#[test]
fn a_pod_that_names_its_node_obeys_too_but_a_mirror_does_not() {
    let bench = Bench::new();
    let create = |name: &str, annotations: Value| {
        let mut pod = pod(name, port(80, "TCP", ""));
        (pod["spec"]["nodeName"], pod["metadata"]["annotations"]) = ("n".into(), annotations);
        block_on(bench.store.create(&PODS.within("default"), &pod)).map(drop).map_err(|failure| failure.code)
    };
    assert_eq!(["a", "b"].map(|name| create(name, json!({}))), [Ok(()), Err(409)]);
    assert_eq!(create("mirror", json!({CONFIG_MIRROR: "hash"})), Ok(()));
    bench.delete(&at(&PODS, "a"), &json!({"gracePeriodSeconds": 0}));
    assert_eq!(create("b", json!({})), Err(409));
    assert!(!bench.file("pods/default_mirror.json").exists());
}

#[test]
fn a_bind_moves_the_pod_from_one_watch_to_another() {
    let bench = Bench::new();
    bench.create(&PODS, &pod("a", json!([])));
    let [unbound, on_n1] = ["", "n1"].map(|node| bench.follow(&PODS, &Selector::field("spec.nodeName", node)));
    block_on(bind(&bench.store, "a", "n1"));
    let left = unbound.ready().unwrap().unwrap();
    let (last, now) = (tree::parse(&left.json), bench.get(&at(&PODS, "a")));
    assert_eq!((left.kind, tree::has(&last, "spec.nodeName"), version(&last)), ("DELETED", false, version(&now)));
    assert_eq!((drain(&unbound), drain(&on_n1)), (vec![], vec!["ADDED a".into()]));
}

#[test]
fn a_bind_is_seen_only_once_durable_and_outlives_its_caller() {
    let bench = Bench::new();
    ["a", "b"].iter().for_each(|name| drop(bench.create(&PODS, &pod(name, port(80, "TCP", "")))));
    let (watcher, disk) = (bench.follow(&PODS, &Selector::default()), bench.stall_disk());
    assert_eq!(block_on(poll_once(bind(&bench.store, "a", "n"))), None);
    assert_eq!((bound_to(&bench, "n"), drain(&watcher)), (vec![], vec![]));
    drop(disk);
    assert_eq!(block_on(bind(&bench.store, "b", "n")), 409);
    assert_eq!(drain(&watcher), ["MODIFIED a"]);
    assert_eq!(bound_to(&bench.reopen(), "n"), ["a"]);
}
