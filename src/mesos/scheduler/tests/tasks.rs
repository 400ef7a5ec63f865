use super::*;
use crate::mesos::testing::{bound_pod, failed, found};
use crate::mesos::{AGENT_ID, BINDING_HOST};

fn running(changes: Value) -> Value {
    merged(bound_pod(json!({"metadata": {"annotations": {AGENT_ID: "a"}}, "status": {"phase": "Running"}})), changes)
}

/// With task `t1` running.
fn recovered() -> Bench {
    let mut bench = Bench::restarted(&[running(json!({}))]);
    assert_eq!([bench.poll(), bench.status("t1", "TASK_RUNNING", json!({}))], ["RECONCILE", ""]);
    bench
}

#[test]
fn a_restart_relaunches_and_kills_nothing() {
    let mut bench = recovered();
    assert_eq!(bench.last("RECONCILE")["tasks"], json!([{"task_id": {"value": "t1"}, "agent_id": {"value": "a"}}]));
    bench.offer(json!({"executor_ids": [{"value": settings().executor.id}]}));
    assert_eq!(bench.times_of("purge", 600), [0; 0]);
    assert!(bench.calls.iter().all(|call| call["type"] == "RECONCILE" || call["type"] == "DECLINE"));
}

#[test]
fn stray_annotations_leave_a_pod_unscheduled() {
    let copy =
        bound_pod(json!({"metadata": {"name": "copy", "uid": "copy", "creationTimestamp": "2030-01-01T00:00:00Z"}}));
    let never_bound = new_pod("copy", json!({"metadata": {"annotations": {BINDING_HOST: "n", AGENT_ID: "a"}}}));
    for pod in [copy, never_bound] {
        let mut bench = Bench::restarted(&[pod, running(json!({}))]);
        assert_eq!(bench.offer(json!({})), "tend, ACCEPT, RECONCILE");
        assert_eq!(bench.task()["name"], "copy.default.pod");
    }
}

#[test]
fn exactly_the_updates_with_a_uuid_are_acknowledged() {
    let (mut bench, id) = Bench::launched();
    assert_eq!(bench.status(&id, "TASK_STARTING", json!({"uuid": "AAAA"})), "scheduled on n, ACKNOWLEDGE");
    assert_eq!(
        *bench.last("ACKNOWLEDGE"),
        json!({"agent_id": {"value": "a"}, "task_id": {"value": id}, "uuid": "AAAA"})
    );
    assert_eq!(bench.status(&id, "TASK_STARTING", json!({"uuid": "AAAA"})), "ACKNOWLEDGE");
    assert_eq!(bench.status(&id, "TASK_RUNNING", json!({})), "");
    assert_eq!(bench.status("ended", "TASK_KILLED", json!({"uuid": "BBBB"})), "ACKNOWLEDGE");
}

#[test]
fn a_task_that_ends_unbound_in_any_way_is_launched_again() {
    for (state, reason) in [
        ("TASK_LOST", "REASON_INVALID_OFFERS"),
        ("TASK_LOST", "REASON_RECONCILIATION"),
        ("TASK_ERROR", "REASON_TASK_INVALID"),
        ("TASK_FAILED", "REASON_EXECUTOR_TERMINATED"),
        ("TASK_FINISHED", ""),
        ("TASK_KILLED", ""),
    ] {
        let (mut bench, id) = Bench::launched();
        assert_eq!(bench.status(&id, state, json!({"reason": reason, "message": "why"})), "report");
        assert_eq!(bench.reports, [format!("The launch failed with {state}: why")]);
        assert_eq!([bench.offer(json!({})), bench.at(2)], ["tend", "ACCEPT"], "{state}");
        assert_ne!(read_id(&bench.task()["task_id"]), id);
    }
}

#[test]
fn a_pod_that_nothing_runs_any_more_is_deleted() {
    for (state, more) in [
        ("TASK_LOST", json!({"reason": "REASON_RECONCILIATION"})),
        ("TASK_FAILED", json!({"reason": "REASON_EXECUTOR_TERMINATED"})),
        ("TASK_LOST", json!({"reason": "REASON_EXECUTOR_UNREGISTERED"})),
        ("TASK_KILLED", json!({"message": "executor-shutdown"})),
    ] {
        let mut bench = recovered();
        assert_eq!(bench.status("t1", state, more.clone()), "purge web", "{more}");
        assert_eq!(bench.times_of("purge", 25), [10, 20], "until it is gone");

        let mut bench = recovered();
        bench.pod(&running(json!({"status": {"phase": "Succeeded"}})));
        assert_eq!(bench.status("t1", state, more), "", "a finished pod stays");
    }
}

#[test]
fn another_loss_is_told_to_the_executor_which_gets_time_to_act() {
    let mut bench = recovered();
    assert_eq!(bench.status("t1", "TASK_LOST", json!({"reason": "REASON_AGENT_REMOVED"})), "MESSAGE");
    assert_eq!(wire::read_bytes(&bench.last("MESSAGE")["data"]), b"task-lost:t1");
    assert_eq!(bench.times_of("purge", 60), [60]);
}

#[test]
fn a_finished_pod_is_neither_launched_again_nor_deleted() {
    let (mut bench, id) = Bench::launched();
    bench.status(&id, "TASK_STARTING", json!({}));
    assert_eq!(
        [bench.status(&id, "TASK_FINISHED", json!({})), bench.offer(json!({}))],
        ["", "tend"],
        "while the cache lags"
    );
    bench.pod(&running(json!({"metadata": {"annotations": {TASK_ID: id}}, "status": {"phase": "Succeeded"}})));
    assert_eq!(bench.times_of("purge", 200), [0; 0]);
}

#[test]
fn a_deleted_pod_is_forgotten_or_its_task_killed() {
    let meta = Pod::from_value(&new_pod("web", json!({}))).unwrap().metadata;
    let mut bench = Bench::new();
    bench.pod(&new_pod("web", json!({})));
    bench.scheduler.remove_pod(&meta, at(0));
    assert_eq!(bench.offer(json!({})), "tend");

    let (mut bench, id) = Bench::launched();
    bench.scheduler.remove_pod(&meta, at(0));
    assert_eq!(bench.times_of("KILL", 59), [0, 30]);
    bench.status(&id, "TASK_KILLED", json!({}));
    assert_eq!(bench.times_of("KILL", 200), [0; 0]);
}

#[test]
fn a_waiting_pod_that_names_an_agent_can_be_deleted_with_no_executor_there() {
    let deleted = json!({"deletionTimestamp": "2030-01-01T00:00:00Z", "deletionGracePeriodSeconds": 30});
    let mut bench = Bench::new();
    bench.offer(json!({}));
    assert_eq!(bench.pod(&new_pod("far", json!({"metadata": deleted, "spec": {"nodeName": "kubelet"}}))), "");
    assert_eq!(bench.pod(&new_pod("web", json!({"metadata": deleted, "spec": {"nodeName": "n"}}))), "purge web");
}

#[test]
fn an_unknown_live_task_is_rebuilt_or_killed() {
    let named = json!({"data": wire::bytes(br#"{"metadata": {"name": "web_default"}}"#)});
    let mut bench = Bench::new();
    assert_eq!(bench.status("t1", "TASK_STAGING", json!({})), "");
    assert_eq!(bench.status("t1", "TASK_RUNNING", json!({})), "KILL");
    assert_eq!(bench.status("t1", "TASK_RUNNING", named), "look up Pod default/web");
    for (reply, want) in
        [(failed(0), ""), (failed(403), ""), (failed(404), "KILL"), (found(&new_pod("web", json!({}))), "KILL")]
    {
        bench.scheduler.looked_up("t1", "a", &reply, at(0));
        assert_eq!(bench.poll(), want);
    }
    bench.pod(&new_pod("web", json!({})));
    bench.scheduler.looked_up("t1", "a", &found(&running(json!({}))), at(0));
    assert_eq!([bench.offer(json!({})), bench.status("t1", "TASK_RUNNING", json!({}))], ["RECONCILE", ""]);
}

#[test]
fn explicit_reconciliation_asks_again_for_the_remainder() {
    let other = running(json!({"metadata": {"name": "b", "uid": "b", "annotations": {TASK_ID: "t2"}}}));
    let mut bench = Bench::restarted(&[running(json!({})), other]);
    assert_eq!((bench.poll(), items(&bench.last("RECONCILE")["tasks"]).len()), ("RECONCILE".into(), 2));
    bench.status("t1", "TASK_RUNNING", json!({}));
    assert_eq!(bench.times_of("RECONCILE", 400), [1, 3, 7, 15, 31, 63, 127, 247, 367]);
    assert!(bench.calls[1..].iter().all(|call| call["reconcile"]["tasks"] == json!([{"task_id": {"value": "t2"}, "agent_id": {"value": "a"}}])));
    bench.scheduler.event(&subscribed(), at(bench.now));
    assert_eq!(bench.times_of("RECONCILE", 375), [367, 368, 370, 374], "a new run cancels the old");
}

#[test]
fn implicit_reconciliation_is_regular_and_runs_keep_their_distance() {
    let mut bench = recovered();
    assert_eq!(bench.times_of("RECONCILE", 620), [15, 315, 615]);
    assert_eq!(bench.last("RECONCILE")["tasks"], json!([]));
    assert_eq!(bench.status("t9", "TASK_FAILED", json!({"reason": "REASON_EXECUTOR_TERMINATED"})), "");
    assert_eq!(bench.times_of("RECONCILE", 630), [630]);
}

#[test]
fn a_launch_that_nobody_mentions_again_is_asked_after() {
    let (mut bench, id) = Bench::launched();
    assert_eq!(bench.times_of("RECONCILE", 60), [15, 60]);
    assert_eq!(read_id(&bench.last("RECONCILE")["tasks"][0]["task_id"]), id);
}
