//! The decisions of one sync. Counting across crashes is tested in the simulations.

use std::rc::Rc;

use serde_json::json;

use super::*;
use crate::control::testing::{LONG_AGO, ended, merged};
use crate::control::workload::Timers;
use crate::sys::clock::Timestamp;

const NOW: i64 = 1_800_000_000;

fn ago(seconds: i64) -> String {
    Timestamp::from_seconds(NOW - seconds).to_string()
}

/// A running pod, whose index is the digit in its name.
fn pod(name: &str, changes: Value) -> Value {
    let metadata = json!({"name": name, "uid": name, "finalizers": [FINALIZER], "annotations": {INDEX: &name[1..]}});
    merged(json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": {"phase": "Running"}}), &changes)
}

fn exited(name: &str, code: i32, seconds_ago: i64) -> Value {
    pod(name, json!({"status": ended(code, &ago(seconds_ago))}))
}

/// `+` is a create, with any index and its failures; `~` a release; `-` a delete; then the conditions that hold.
fn decide(spec: &Value, status: Value, pods: &[Value]) -> String {
    let spec = Spec::read(&merged(json!({"parallelism": 1, "completions": 1, "backoffLimit": 6}), spec)).unwrap();
    let pods = Vec::from_iter(pods.iter().map(|pod| Attempt::new(Rc::new(Object::from_value(pod).unwrap()), &spec)));
    let plan = plan::plan(&spec, Status::read(&status).unwrap(), &pods, &Timers::default().at(NOW, 9));
    let start = |start: &Start| start.index.map_or("+".into(), |index| format!("+{index}:{}", start.earlier.0));
    let mut words = Vec::from_iter(plan.create.iter().map(start));
    words.extend(plan.release.iter().map(|pod| format!("~{}", pod.uid())));
    words.extend(plan.delete.iter().map(|pod| format!("-{}", pod.uid())));
    words
        .extend(plan.status.conditions.iter().filter(|it| it.is_true()).map(|it| format!("{}={}", it.kind, it.reason)));
    words.join(" ")
}

#[test]
fn pods_start_stop_and_back_off() {
    let (plain, queue) = (json!({}), json!({"parallelism": 3, "completions": null}));
    let (running, deleted) =
        (|| pod("a0", json!({})), || pod("a0", json!({"metadata": {"deletionTimestamp": LONG_AGO}})));
    let restarted = || pod("a0", json!({"status": {"containerStatuses": [{"restartCount": 6}]}}));
    let on_failure = json!({"template": {"spec": {"restartPolicy": "OnFailure"}}});
    for (why, spec, pods, want) in [
        ("no more than are needed", &json!({"parallelism": 5, "completions": 2}), vec![], "+ +"),
        ("a queue fills up", &queue, vec![running()], "+ +"),
        ("until one pod finds it empty", &queue, vec![running(), exited("b0", 0, 1)], "~b0"),
        ("the first back-off", &plain, vec![exited("a0", 1, 9)], "~a0"),
        ("ends", &plain, vec![exited("a0", 1, 10)], "+ ~a0"),
        ("the second is longer", &plain, vec![exited("a0", 1, 99), exited("b0", 1, 19)], "~a0 ~b0"),
        ("a success ends it", &json!({"completions": 2}), vec![exited("a0", 1, 2), exited("b0", 0, 1)], "+ ~a0 ~b0"),
        ("the limit", &json!({"backoffLimit": 0}), vec![exited("a0", 1, 1)], "~a0 FailureTarget=BackoffLimitExceeded"),
        ("restarts count", &on_failure, vec![restarted()], "-a0 FailureTarget=BackoffLimitExceeded"),
        ("but not a sidecar's under Never", &plain, vec![restarted()], ""),
        ("a deleted pod is replaced", &plain, vec![deleted()], "+ ~a0"),
        ("or waited for", &json!({"podReplacementPolicy": "Failed"}), vec![deleted()], ""),
        ("suspending fails no pod", &json!({"suspend": true}), vec![running()], "~a0 -a0 Suspended=JobSuspended"),
    ] {
        assert_eq!(decide(spec, json!({}), &pods), want, "{why}");
    }
}

#[test]
fn the_deadline_counts_active_time_only() {
    let (spec, started) = (json!({"activeDeadlineSeconds": 60}), |seconds| json!({"startTime": ago(seconds)}));
    let running = [pod("a0", json!({}))];
    assert_eq!(decide(&spec, started(59), &running), "");
    assert_eq!(decide(&spec, started(60), &running), "-a0 FailureTarget=DeadlineExceeded");
    assert_eq!(decide(&spec, started(60), &[]), "FailureTarget=DeadlineExceeded Failed=DeadlineExceeded");
    assert_eq!(decide(&spec, started(99), &[exited("a0", 0, 90)]), "~a0 SuccessCriteriaMet=CompletionsReached");
    assert_eq!(decide(&spec, started(NOW - 5), &running), "", "it started before the clock was set");
    assert_eq!(decide(&spec, started(365 * 86_400), &running), "", "the clock leapt while the agent was away");
    assert_eq!(
        decide(&spec, merged(started(99), &json!({"conditions": [{"type": SUSPENDED, "status": "True"}]})), &[]),
        "+"
    );
}

#[test]
fn a_jump_of_the_clock_neither_ends_nor_prolongs_a_back_off() {
    let spec = Spec::read(&json!({"parallelism": 1, "completions": 1, "backoffLimit": 6})).unwrap();
    let pods = [exited("b0", 1, 99), exited("a0", 1, 0)];
    let pods = pods.map(|pod| Attempt::new(Rc::new(Object::from_value(&pod).unwrap()), &spec));
    for jumped in [9, NOW - 99_999_999, NOW + 99_999_999] {
        let mut timers = Timers::default();
        for (wall, uptime, want) in [(NOW, 100, 0), (jumped, 119, 0), (jumped + 1, 120, 1)] {
            timers = timers.at(wall, uptime);
            assert_eq!(plan::plan(&spec, Status::default(), &pods, &timers).create.len(), want, "{wall}");
        }
    }
}

#[test]
fn the_first_failure_rule_that_matches_decides() {
    let spec = json!({"backoffLimit": 0, "podFailurePolicy": {"rules": [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"containerName": "other", "operator": "In", "values": [1]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [1]}},
    ]}});
    let disruption = json!({"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}});
    for (pod, want) in [
        (exited("a0", 1, 99), "~a0 FailureTarget=BackoffLimitExceeded"),
        (exited("a0", 2, 99), "~a0 FailureTarget=PodFailurePolicy"),
        (merged(exited("a0", 2, 99), &disruption), "+ ~a0"),
    ] {
        assert_eq!(decide(&spec, json!({}), &[pod]), want);
    }
}

#[test]
fn indexes_succeed_and_fail_one_by_one() {
    let indexed = |more: Value| merged(json!({"completionMode": "Indexed", "completions": 4, "parallelism": 2}), &more);
    let (plain, each) = (indexed(json!({})), indexed(json!({"backoffLimitPerIndex": 1})));
    let strict = merged(each.clone(), &json!({"maxFailedIndexes": 0}));
    let leader = indexed(json!({"successPolicy": {"rules": [{"succeededIndexes": "2,3"}, {"succeededIndexes": "0"}]}}));
    let second = |pod| merged(pod, &json!({"metadata": {"annotations": {FAILURE_COUNT: "1"}}}));
    let running = |name| pod(name, json!({}));
    for (why, spec, done, pods, want) in [
        ("the lowest open ones start", &plain, "0,2", vec![], "+1:0 +3:0"),
        ("a duplicate goes", &plain, "", vec![running("a0"), running("b0")], "~a0 -a0"),
        ("as does one out of range", &plain, "", vec![running("a7")], "~a7 -a7"),
        ("a failed pod is held", &each, "", vec![exited("a0", 1, 99)], "+0:1 +1:0"),
        ("while it backs off alone", &each, "", vec![exited("a0", 1, 1)], "+1:0"),
        ("until it has a successor", &each, "1-3", vec![exited("a0", 1, 99), second(running("b0"))], "~a0"),
        ("an index is given up", &each, "", vec![second(exited("b0", 1, 1))], "+1:0 +2:0 ~b0"),
        ("and fails the Job last", &each, "1-3", vec![second(exited("b0", 1, 1))], "~b0 FailureTarget=FailedIndexes"),
        ("or at once", &strict, "", vec![second(exited("b0", 1, 1))], "~b0 FailureTarget=MaxFailedIndexesExceeded"),
        ("half a rule is not enough", &leader, "2", vec![running("a0"), running("a1")], ""),
        ("a whole one is", &leader, "0", vec![running("a1")], "~a1 -a1 SuccessCriteriaMet=SuccessPolicy"),
    ] {
        assert_eq!(decide(spec, json!({"completedIndexes": done}), &pods), want, "{why}");
    }
}
