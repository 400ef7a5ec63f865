use serde_json::json;

use super::*;
use crate::mesos::testing::{at, bound_pod, failed, found, parsed, task_pod};

fn changes(registry: &mut Registry) -> Vec<Change> {
    std::iter::from_fn(|| registry.next_event()).map(|event| event.change).collect()
}

fn reads(registry: &mut Registry, seconds: u64) -> usize {
    registry.poll(&mut Agenda::new(at(seconds))).len()
}

fn binding(pod: &Value) -> Registry {
    let mut registry = Registry::new("n");
    registry.bind("t1", parsed(pod)).unwrap();
    registry
}

fn bound(pod: &Value) -> Registry {
    let mut registry = binding(pod);
    registry.answered("t1", Verb::Create, &Ok(None), at(0)).unwrap();
    assert_eq!(changes(&mut registry), [Change::Bound]);
    registry
}

fn containers(list: Value) -> Value {
    json!({"spec": {"containers": list}})
}

#[test]
fn a_bind_is_a_binding_or_a_patch_and_names_the_uid() {
    let write = Registry::new("n").bind("t1", parsed(&task_pod(json!({})))).unwrap();
    assert_eq!(
        (write.verb, write.at.subresource, write.at.to_string()),
        (Verb::Create, "binding", "Pod default/web".into())
    );
    let metadata = json!({"name": "web", "uid": "uid-web", "annotations": {TASK_ID: "t1", BINDING_HOST: "n"}});
    assert_eq!((&write.body["metadata"], &write.body["target"]["name"]), (&metadata, &json!("n")));

    let write = Registry::new("n").bind("t1", parsed(&bound_pod(json!({})))).unwrap();
    assert_eq!((write.verb, write.at.subresource, write.body), (Verb::Patch, "", json!({"metadata": metadata})));
}

#[test]
fn a_bind_that_cannot_be_right_makes_no_call() {
    for (pod, want) in [
        (task_pod(json!({"metadata": {"annotations": {TASK_ID: "t2"}}})), BINDING_FAILURE),
        (task_pod(json!({"metadata": {"annotations": {BINDING_HOST: "other"}}})), WRONG_AGENT),
        (task_pod(json!({"spec": {"nodeName": "other"}})), WRONG_AGENT),
    ] {
        let mut registry = Registry::new("n");
        assert_eq!(registry.bind("t1", parsed(&pod)), Err(want));
        assert!(registry.is_empty());
    }
}

#[test]
fn a_refused_bind_leaves_nothing() {
    for (pod, verb, want) in
        [(task_pod(json!({})), Verb::Create, BINDING_FAILURE), (bound_pod(json!({})), Verb::Patch, ANNOTATION_FAILURE)]
    {
        let mut registry = binding(&pod);
        assert_eq!(registry.answered("t1", verb, &failed(409), at(0)), Err(want));
        assert!(registry.is_empty() && changes(&mut registry).is_empty());
    }
}

#[test]
fn a_repeated_bind_leaves_the_live_entry_alone() {
    let mut registry = bound(&task_pod(json!({})));
    assert!(registry.bind("t1", parsed(&task_pod(json!({"metadata": {"uid": "other"}})))).is_err());
    assert!(registry.bind("t2", parsed(&task_pod(json!({"metadata": {"annotations": {TASK_ID: "t2"}}})))).is_err());
    assert_eq!(registry.pod("t1").unwrap().metadata.uid, "uid-web");
}

#[test]
fn a_bind_without_an_answer_is_settled_by_reading_the_pod() {
    for (why, read, want) in [
        ("it got through", found(&bound_pod(json!({}))), Ok(())),
        ("it did not", found(&task_pod(json!({}))), Err(BINDING_FAILURE)),
        ("made anew", found(&bound_pod(json!({"metadata": {"uid": "new"}}))), Err(BINDING_FAILURE)),
        (
            "another task's",
            found(&bound_pod(json!({"metadata": {"annotations": {TASK_ID: "t0"}}}))),
            Err(BINDING_FAILURE),
        ),
        ("gone", failed(404), Err(BINDING_FAILURE)),
    ] {
        let mut registry = binding(&task_pod(json!({})));
        assert_eq!(registry.answered("t1", Verb::Create, &failed(0), at(0)), Ok(()));
        assert_eq!((reads(&mut registry, 0), changes(&mut registry)), (1, vec![]));
        assert_eq!(registry.answered("t1", Verb::Get, &read, at(0)), want, "{why}");
        assert_eq!(changes(&mut registry).len(), usize::from(want.is_ok()), "{why}");
    }
    let mut registry = binding(&task_pod(json!({})));
    let tries = (0..100).take_while(|_| registry.answered("t1", Verb::Get, &failed(503), at(0)).is_ok()).count();
    assert_eq!((tries, registry.is_empty()), (10, true));
}

#[test]
fn bound_comes_first_and_then_only_real_changes() {
    let mut registry = binding(&task_pod(json!({})));
    let [older, newer] = ["a", "b"].map(|label| parsed(&bound_pod(json!({"metadata": {"labels": {"x": label}}}))));
    registry.watched(Op::Update, &[older, newer.clone()], at(0));
    assert!(changes(&mut registry).is_empty() && registry.pods().is_empty());
    registry.answered("t1", Verb::Create, &Ok(None), at(0)).unwrap();
    assert_eq!(changes(&mut registry), [Change::Bound, Change::Updated]);
    assert_eq!(registry.pods(), std::slice::from_ref(&newer));
    assert_eq!((registry.update(&newer), changes(&mut registry)), (Ok(()), vec![]));
}

#[test]
fn no_number_of_events_is_lost_or_reordered() {
    let mut registry = bound(&task_pod(json!({})));
    for generation in 0..300 {
        registry.update(&parsed(&bound_pod(json!({"metadata": {"generation": generation}})))).unwrap();
    }
    assert!(std::iter::from_fn(|| registry.next_event()).map(|event| event.pod.metadata.generation).eq(0..300));
}

#[test]
fn an_update_keeps_the_tasks_ports_and_limits() {
    let granted = json!({"name": "main", "image": "one", "ports": [{"containerPort": 80, "hostPort": 31000}],
        "resources": {"limits": {"cpu": "250m"}}});
    let mut registry = bound(&task_pod(containers(json!([granted]))));
    let update = json!([{"name": "main", "image": "two", "ports": [{"containerPort": 80}]}]);
    registry.update(&parsed(&bound_pod(containers(update)))).unwrap();
    let event = registry.next_event().unwrap();
    let main = &event.pod.spec.containers[0];
    assert_eq!((event.change, event.task.as_str()), (Change::Updated, "t1"));
    assert_eq!(
        (main.image.as_str(), main.ports[0].host_port, main.resources.limits["cpu"].milli()),
        ("two", 31000, 250)
    );
}

#[test]
fn other_containers_are_an_incompatible_update_but_a_debugger_is_not() {
    let stored = task_pod(containers(json!([{"name": "a", "ports": [{"hostPort": 31000}]}, {"name": "b"}])));
    for list in [json!([{"name": "a"}, {"name": "c"}]), json!([{"name": "a"}])] {
        let (mut registry, update) = (bound(&stored), parsed(&bound_pod(containers(list))));
        assert_eq!(registry.update(&update), Err(Refusal::UnsupportedUpdate));
        let event = registry.next_event().unwrap();
        assert_eq!((event.change, event.pod), (Change::IncompatibleUpdate, update));
        assert_eq!(registry.pod("t1"), Some(&parsed(&stored)));
    }
    let debugged = bound_pod(json!({"spec": {"ephemeralContainers": [{"name": "debug"}]}}));
    assert_eq!(bound(&task_pod(json!({}))).update(&parsed(&debugged)), Ok(()));
}

#[test]
fn a_pod_of_no_known_task_does_not_run() {
    let mut registry = bound(&task_pod(json!({})));
    for metadata in [json!({"annotations": null}), json!({"annotations": {TASK_ID: "t2"}}), json!({"uid": "copy"})] {
        let pod = parsed(&bound_pod(json!({"metadata": metadata})));
        assert_eq!(registry.update(&pod), Err(Refusal::UnknownTask));
        registry.watched(Op::Update, &[pod], at(0));
    }
    assert!(changes(&mut registry).is_empty() && registry.pods().is_empty() && !registry.is_empty());
}

#[test]
fn a_task_is_removed_once() {
    let mut registry = bound(&task_pod(json!({})));
    assert_eq!([registry.remove("t1"), registry.remove("t1")], [Ok(()), Err(Refusal::UnknownTask)]);
    assert_eq!(
        registry.next_event().map(|event| (event.change, event.pod)),
        Some((Change::Deleted, parsed(&task_pod(json!({})))))
    );
    assert!(registry.next_event().is_none() && registry.is_empty());
}

#[test]
fn no_departure_goes_unnoticed() {
    let (pod, stranger) = (parsed(&bound_pod(json!({}))), parsed(&bound_pod(json!({"metadata": {"uid": "old"}}))));
    let mut registry = binding(&task_pod(json!({})));
    registry.watched(Op::Remove, std::slice::from_ref(&pod), at(0));
    registry.answered("t1", Verb::Create, &Ok(None), at(0)).unwrap();
    assert_eq!(changes(&mut registry), [Change::Bound, Change::Deleted], "during the bind");

    let mut registry = bound(&task_pod(json!({})));
    assert_eq!([reads(&mut registry, 4), reads(&mut registry, 5)], [0, 1]);
    registry.answered("t1", Verb::Get, &failed(404), at(5)).unwrap();
    assert_eq!(changes(&mut registry), [Change::Deleted], "before the watch ever showed it");

    let mut registry = bound(&task_pod(json!({})));
    registry.watched(Op::Set, std::slice::from_ref(&pod), at(1));
    registry.watched(Op::Remove, &[stranger], at(1));
    assert_eq!((reads(&mut registry, 99), changes(&mut registry)), (0, vec![Change::Updated]));
    registry.watched(Op::Set, &[], at(100));
    assert_eq!(reads(&mut registry, 100), 1);
    registry.answered("t1", Verb::Get, &failed(500), at(100)).unwrap();
    assert_eq!((registry.pods().len(), reads(&mut registry, 105)), (1, 1), "an error proves nothing");
    registry.answered("t1", Verb::Get, &found(&bound_pod(json!({"metadata": {"uid": "new"}}))), at(105)).unwrap();
    assert_eq!(changes(&mut registry), [Change::Deleted], "while the watch was broken");
}

#[test]
fn an_ended_tasks_pod_stays_on_the_node_until_shutdown_clears_it() {
    let mut registry = bound(&task_pod(json!({})));
    registry.update(&parsed(&bound_pod(json!({})))).unwrap();
    registry.retire("t1");
    assert!(registry.is_empty() && registry.pods().len() == 1);
    registry.clear();
    assert!(registry.pods().is_empty() && registry.pod("t1").is_none());
}
