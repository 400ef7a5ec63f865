//! Pods across edits, restarts of the agent, `stop` and `reset`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::image::Image;
use crate::harness::{Process, TestNode, container_status, wait_until};

const POLITE: &str =
    "trap 'echo term >> /host/trace; exit 0' TERM; echo up >> /host/trace; while sleep 0.1; do :; done";

/// A pod whose container has the node's scratch folder at `/host`.
fn tracing(node: &TestNode, policy: &str, script: &str) -> Value {
    json!({
        "restartPolicy": policy,
        "terminationGracePeriodSeconds": 600,
        "volumes": [{"name": "host", "hostPath": {"path": node.files()}}, {"name": "work", "emptyDir": {}}],
        "containers": [{"sh": script, "volumeMounts": [{"name": "host", "mountPath": "/host"}, {"name": "work", "mountPath": "/work"}]}],
    })
}

fn trace(node: &TestNode) -> String {
    std::fs::read_to_string(node.files().join("trace")).unwrap_or_default().replace('\n', " ")
}

fn wait_for_trace(node: &TestNode, want: &str) {
    crate::harness::eventually(&format!("the trace {want:?}"), || {
        Some(trace(node)).filter(|t| t == want).ok_or(trace(node))
    });
}

fn container_id(node: &TestNode, pod: &str) -> Value {
    container_status(&node.wait_for_phase(pod, "Running"), "main")["containerID"].clone()
}

fn stored_pods(node: &TestNode) -> usize {
    ["pods", "logs"].iter().flat_map(|dir| std::fs::read_dir(node.state_dir().join(dir)).unwrap()).count()
}

#[test]
fn a_crash_is_restarted_and_then_backs_off() {
    let node = TestNode::started();
    node.add_pod("crash", tracing(&node, "Always", "echo run >> /work/runs; wc -l < /work/runs; exit 3"));
    let waiting = |pod: &Value| container_status(pod, "main")["state"]["waiting"]["reason"] == "CrashLoopBackOff";
    let pod = node.wait_for_pod("crash", "a back-off", waiting);
    assert_eq!(pod["status"]["phase"], "Running");
    assert_eq!(container_status(&pod, "main")["lastState"]["terminated"]["exitCode"], 3);
    node.wait_for_event("BackOff", "restarting failed container main");
    node.wait_for_log("crash", "main", "3");
    node.remove_pod("crash");
    assert_eq!(stored_pods(&node), 0);
}

#[test]
fn an_edit_starts_only_after_the_old_pod_has_stopped() {
    let node = TestNode::started();
    node.add_pod("app", tracing(&node, "Always", &POLITE.replace("echo term", "sleep 1; echo term")));
    wait_for_trace(&node, "up ");
    node.add_pod("app", tracing(&node, "Always", &POLITE.replace("echo up", "echo new")));
    wait_for_trace(&node, "up term new ");
    node.remove_pod("app");
    assert_eq!((trace(&node).as_str(), stored_pods(&node)), ("up term new term ", 0));
}

#[test]
fn an_edit_that_cannot_start_leaves_the_old_pod_running_until_it_can() {
    let mut node = TestNode::started();
    node.add_pod("app", json!({"containers": [{"sh": "sleep 9999"}]}));
    let old = container_id(&node, "app");
    node.add_pod("app", json!({"containers": [{"sh": "true", "resources": {"requests": {"cpu": "9000"}}}]}));
    node.wait_for_event("EditNotApplied", "cpu");
    node.add_pod("app", json!({"containers": [{"image": "127.0.0.1:1/late:1", "sh": "echo new; sleep 9999"}]}));
    node.wait_for_event("EditNotApplied", "127.0.0.1:1");
    node.kill();
    node.start();
    node.wait_for_event("EditNotApplied", "127.0.0.1:1");
    assert_eq!(container_id(&node, "app"), old);
    node.import("127.0.0.1:1/late:1", &Image::base());
    node.wait_for_log("app", "main", "new");
}

#[test]
fn a_refused_static_pod_runs_once_there_is_room() {
    let mut node = TestNode::new();
    node.flags.push("--max-pods=1".into());
    node.start();
    node.add_pod("first", json!({"containers": [{"sh": "sleep 9999"}]}));
    node.wait_for_phase("first", "Running");
    node.add_pod("second", json!({"containers": [{"sh": "echo in; sleep 9999"}]}));
    assert_eq!(node.wait_for_phase("second", "Failed")["status"]["reason"], "OutOfpods");
    node.add_pod("first", json!({"containers": [{"sh": "echo edited; sleep 9999"}]}));
    node.wait_for_log("first", "main", "edited");
    node.wait_for_phase("second", "Failed");
    node.remove_pod("first");
    node.wait_for_log("second", "main", "in");
}

#[test]
fn sigterm_leaves_pods_running_and_a_new_agent_stops_only_those_that_were_dropped() {
    let mut node = TestNode::started();
    node.add_pod("kept", json!({"containers": [{"sh": "sleep 9999"}]}));
    node.add_pod("dropped", tracing(&node, "Always", POLITE));
    wait_for_trace(&node, "up ");
    let before = node.wait_for_phase("kept", "Running")["status"].clone();
    node.agent().signal(Signal::TERM);
    assert_eq!(node.wait_for_exit().code, 0);
    assert!(node.agent_log().contains("its pods keep running"));
    std::fs::remove_file(node.manifests().join("dropped.json")).unwrap();
    node.start();
    wait_for_trace(&node, "up term ");
    wait_until("the dropped pod to go", || node.pod("dropped").is_none());
    assert_eq!(node.pod("kept").unwrap()["status"], before);
}

#[test]
fn a_new_agent_leaves_the_files_of_an_optional_config_map_in_place() {
    let mut node = TestNode::started();
    node.write_manifest("map.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: map}, data: {key: value}}");
    let main = json!({"sh": "sleep 9999", "volumeMounts": [{"name": "map", "mountPath": "/map"}]});
    let volume = json!({"name": "map", "configMap": {"name": "map", "optional": true}});
    node.add_pod("app", json!({"containers": [main], "volumes": [volume]}));
    node.wait_for_phase("app", "Running");
    let version = |node: &TestNode| node.exec("app", "main", "cat /map/key; readlink /map/..data").success();
    wait_until("the file", || node.exec("app", "main", "test -e /map/key").code == 0);
    let before = version(&node);
    node.kill();
    node.start();
    node.run_pod("later", json!({"containers": [{"sh": "true"}]}));
    assert_eq!(version(&node), before);
}

#[test]
fn stop_is_graceful_with_or_without_an_agent_and_finishes_nothing() {
    let mut node = TestNode::started();
    let mut spec = tracing(&node, "OnFailure", &format!("echo run >> /work/runs; wc -l < /work/runs; {POLITE}"));
    spec["containers"][0]["lifecycle"] =
        json!({"preStop": {"exec": {"command": ["sh", "-c", "echo hook >> /host/trace"]}}});
    node.add_pod("app", spec);
    wait_for_trace(&node, "up ");
    let began = node.wait_for_phase("app", "Running")["status"]["startTime"].clone();
    node.coracle(&["stop"]).success();
    assert_eq!((trace(&node).as_str(), node.wait_for_exit().code), ("up hook term ", 0));
    wait_until("every process to end", || node.processes().is_empty());

    node.start();
    wait_for_trace(&node, "up hook term up ");
    let pod = node.wait_for_phase("app", "Running");
    assert_eq!((&pod["status"]["startTime"], &container_status(&pod, "main")["restartCount"]), (&began, &json!(1)));
    node.wait_for_log("app", "main", "2");
    assert_eq!(node.coracle(&["logs", "app", "--previous"]).success(), "1\n");
    node.kill();
    node.coracle(&["reset"]).success();
    assert_eq!(trace(&node), "up hook term up hook term ");
    node.assert_nothing_left();
    assert!(stored_pods(&node) > 0, "reset erased stored data");
}

#[test]
fn run_once_work_is_not_repeated_when_the_node_returns() {
    let mut node = TestNode::started();
    node.add_pod("done", tracing(&node, "Never", "echo done >> /host/trace; echo result"));
    node.wait_for_phase("done", "Succeeded");
    node.add_pod("cut", tracing(&node, "Never", POLITE));
    node.add_pod("gone", json!({"restartPolicy": "Never", "containers": [{"sh": "true"}]}));
    node.wait_for_phase("gone", "Succeeded");
    wait_for_trace(&node, "done up ");
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    std::fs::remove_file(node.manifests().join("gone.json")).unwrap();
    node.start();
    node.wait_for_phase("cut", "Failed");
    node.wait_for_phase("done", "Succeeded");
    assert_eq!((node.logs("done", "main").success().as_str(), trace(&node).as_str()), ("result\n", "done up term "));
    wait_until("only two records and two log folders to be left", || stored_pods(&node) == 4);
}

#[test]
fn killing_the_agent_at_any_point_of_a_start_runs_each_container_once() {
    let mut node = TestNode::started();
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..25 {
        node.add_pod(&format!("p{round}"), tracing(&node, "Never", &format!("echo {round} >> /host/trace")));
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..80)));
        node.kill();
        node.start();
    }
    (0..25).for_each(|round| drop(node.wait_for_phase(&format!("p{round}"), "Succeeded")));
    let mut ran: Vec<u32> = trace(&node).split_whitespace().map(|round| round.parse().unwrap()).collect();
    ran.sort_unstable();
    assert_eq!(ran, (0..25).collect::<Vec<_>>());
}

#[test]
fn a_new_agent_frees_a_run_that_the_last_one_left() {
    let mut node = TestNode::started();
    node.add_pod("app", json!({"containers": [{"sh": "sleep 9999"}]}));
    let key = node.wait_for_phase("app", "Running")["metadata"]["uid"].clone();
    node.kill();
    let runs = node.state_dir().join("pods").join(key.as_str().unwrap()).join("containers");
    std::fs::create_dir(runs.join("0".repeat(32))).unwrap();
    node.start();
    wait_until("only the live run to be left", || std::fs::read_dir(&runs).unwrap().count() == 1);
    node.exec("app", "main", "touch /file").success();
}

#[test]
fn a_pod_that_is_refused_after_a_reboot_is_erased_with_its_manifest() {
    let mut node = TestNode::new();
    node.flags.push("--node-labels=role=a".into());
    node.start();
    node.add_pod("app", json!({"nodeSelector": {"role": "a"}, "containers": [{"sh": "sleep 9999"}]}));
    node.wait_for_phase("app", "Running");
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    node.flags.clear();
    node.start();
    node.wait_for_phase("app", "Failed");
    node.remove_pod("app");
    assert_eq!(stored_pods(&node), 0);
}

#[test]
fn a_static_pod_names_its_stop_signal() {
    let node = TestNode::started();
    let mut spec = tracing(&node, "Always", &POLITE.replace("TERM", "USR1"));
    spec["containers"][0]["lifecycle"] = json!({"stopSignal": "SIGUSR1"});
    node.add_pod("app", spec.clone());
    wait_for_trace(&node, "up ");
    spec["containers"][0]["lifecycle"] = json!({"stopSignal": "SIGNONE"});
    node.add_pod("app", spec);
    node.wait_for_event("EditNotApplied", "lifecycle.stopSignal: It must name a signal");
    node.remove_pod("app");
    assert_eq!(trace(&node), "up term ");
}

/// A node whose state folder is a small file system, with its logs elsewhere.
fn on_own_disk() -> TestNode {
    let mut node = TestNode::new();
    shell(&node, "mkdir $0 && mount -t tmpfs -o size=8m disk $0");
    node.flags.push(format!("--log-dir={}", node.files().join("logs").display()));
    node.start();
    node
}

/// Runs a script on the node, with the state folder as `$0`.
#[track_caller]
fn shell(node: &TestNode, script: &str) -> String {
    Process::spawn(node.program("sh").args(["-c", script]).arg(node.state_dir())).wait().success()
}

fn remove_disk(mut node: TestNode) {
    node.coracle(&["stop"]).success();
    shell(&node, "mount -o remount,bind,rw $0");
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    shell(&node, "umount $0");
}

#[test]
fn a_full_disk_delays_run_once_work_and_the_record_of_its_end() {
    let node = on_own_disk();
    let wait = "echo up >> /host/trace; until test -e /host/go; do sleep 0.1; done";
    node.add_pod("early", tracing(&node, "OnFailure", wait));
    wait_for_trace(&node, "up ");
    shell(&node, "! cat /dev/zero > $0/filler");
    node.add_pod("late", tracing(&node, "Never", "echo late >> /host/trace"));
    std::fs::write(node.files().join("go"), "").unwrap();
    node.wait_for_phase("early", "Succeeded");
    node.wait_for_event("FailedSave", "No space left");
    node.wait_for_event("Failed", "No space left");
    assert_eq!(trace(&node), "up ");
    shell(&node, "rm $0/filler");
    node.wait_for_phase("late", "Succeeded");
    wait_until("both records", || shell(&node, "grep -l Succeeded $0/pods/*.json || true").lines().count() == 2);
    assert_eq!(trace(&node), "up late ");
    remove_disk(node);
}

#[test]
fn a_read_only_disk_keeps_no_agent_from_its_pods() {
    let mut node = on_own_disk();
    node.add_pod("app", tracing(&node, "Always", POLITE));
    node.add_pod("other", json!({"containers": [{"sh": "sleep 9999"}]}));
    let id = container_id(&node, "app");
    node.wait_for_phase("other", "Running");
    wait_for_trace(&node, "up ");
    node.kill();
    shell(&node, "mount -o remount,bind,ro $0");
    node.start();
    node.remove_pod("other");
    assert_eq!(container_id(&node, "app"), id);
    assert_eq!(shell(&node, "ls $0/run/pods/*.json").lines().count(), 1, "the removed pod would be taken up again");
    remove_disk(node);
}

#[test]
fn a_second_agent_and_bad_flags_are_refused() {
    let node = TestNode::started();
    let refusal = |flags: &[&str]| Process::spawn(node.agent_command().args(flags)).wait().failure();
    assert!(refusal(&[]).contains("another agent is using the state folder"));
    for (flags, want) in [
        (&["--max-pods", "many"][..], "--max-pods \"many\""),
        (&["--node-labels=a b=c"], "--node-labels"),
        (&["--container-log-max-files=1"], "from 2 to"),
        (&["--manifest"], "unexpected argument \"--manifest\""),
        (&["--config", "/no/such/file"], "/no/such/file"),
        (&["--once", "--kubeconfig=x"], "no cluster"),
    ] {
        assert!(refusal(flags).contains(want), "{flags:?}: {}", refusal(flags));
    }
}
