use super::*;
use crate::api::SECRETS;
use crate::store::state::{Entry, Transition};

/// Takes up room with Secrets that were never written.
fn fill(bench: &Bench, count: usize, bytes_each: usize) {
    let (kind, json) = (Kind::of(&SECRETS).unwrap(), Json::from(" ".repeat(bytes_each)));
    for n in 0..count {
        let (key, entry) =
            (format!("default/s{n}"), Entry { json: json.clone(), stored_status: None, on_disk: true, version: 1 });
        let (released, held) = Default::default();
        bench.store.0.state.borrow_mut().put(Transition { kind, key, entry, removes: false, released, held });
    }
}

fn post(bench: &Bench, resource: &'static Resource, object: &Value) -> u16 {
    code(bench.write(&resource.within("default"), Write::Create(object)))
}

#[test]
fn at_the_limit_of_objects_only_new_ones_are_refused() {
    let bench = Bench::new();
    let used = bench.store.0.state.borrow().usage().0;
    fill(&bench, 9_999 - used, 1);
    assert_eq!(["a", "b"].map(|name| post(&bench, &CONFIG_MAPS, &named(name))), [201, 403]);
    let about = json!({"kind": "Pod", "namespace": "default", "name": "p"});
    assert_eq!(post(&bench, &EVENTS, &json!({"metadata": {"name": "e"}, "involvedObject": about})), 201);
    assert_eq!(bench.patch(&at(&CONFIG_MAPS, "a"), &json!({"data": {"k": "v"}})), 200);
    assert_eq!(bench.delete(&at(&CONFIG_MAPS, "a"), &Value::Null), 200);
    assert_eq!(post(&bench, &CONFIG_MAPS, &named("b")), 201);
}

#[test]
fn at_the_limit_of_bytes_things_can_still_report_shrink_and_go() {
    let (bench, map) = (Bench::new(), at(&CONFIG_MAPS, "a"));
    for name in ["deleted", "evicted"] {
        let mut bound = pod(name, json!([]));
        bound["spec"]["nodeName"] = "n".into();
        bench.create(&PODS, &bound);
    }
    fill(&bench, 47, 1 << 20);
    let large = |name: &str| json!({"metadata": {"name": name}, "data": {"k": "x".repeat(600 << 10), "l": "text"}});
    assert_eq!(["a", "b"].map(|name| post(&bench, &CONFIG_MAPS, &large(name))), [201, 403]);
    fill(&bench, 48, 1 << 20);
    assert_eq!(bench.patch(&map, &json!({"data": {"m": "more"}})), 403);
    assert_eq!(bench.patch(&map, &json!({"data": {"l": null}})), 200);
    bench.report(&at(&PODS, "deleted"), json!({"phase": "Running", "podIP": "10.0.0.5"}));
    assert_eq!(bench.delete(&at(&PODS, "deleted"), &Value::Null), 200);
    assert_eq!(code(bench.write(&at(&PODS, "evicted").sub("eviction"), Write::Create(&named("evicted")))), 201);
}

#[test]
fn a_small_body_cannot_grow_to_fill_the_memory() {
    let bench = Bench::new();
    let mut body = named("p");
    body["spec"]["containers"] = vec![Value::Null; 30_000].into();
    assert_eq!(post(&bench, &PODS, &body), 413);

    let long = format!("kube-api-access-{}", "x".repeat(99));
    let mut body = pod("p", json!([]));
    body["spec"]["volumes"] = json!([{"name": long}]);
    let failure = bench.write(&PODS.within("default"), Write::Create(&body)).unwrap_err();
    assert!(failure.code == 422 && !failure.message.contains("volumeMounts"), "{failure}");

    let revision = |maps| json!({"metadata": {"name": "r"}, "revision": 1, "data": {"a": vec![json!({}); maps]}});
    assert_eq!([17_000, 15_000].map(|maps| post(&bench, &api::REVISIONS, &revision(maps))), [413, 201]);
}
