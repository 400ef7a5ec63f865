//! `coracle run --once`.

use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Output, Process, TestNode, wait_until};

fn spawn_once(node: &TestNode, manifests: &Path) -> Process {
    let mut command = node.command(&["run", "--once", "--cgroup-parent", node.cgroup_parent(), "--manifests"]);
    Process::spawn(command.arg(manifests).env("TMPDIR", scratch(node)))
}

fn scratch(node: &TestNode) -> std::path::PathBuf {
    let dir = node.state_dir().with_file_name("tmp");
    std::fs::create_dir_all(&dir).unwrap();
    dir
}

/// Waits for the command, which must leave nothing behind whatever its outcome.
fn finish(node: &TestNode, mut once: Process) -> Output {
    let output = once.wait();
    node.assert_nothing_left();
    assert_eq!(std::fs::read_dir(scratch(node)).unwrap().count(), 0, "its temporary folder is still there");
    assert!(!node.state_dir().exists(), "it used the state folder of the real node");
    output
}

fn run_once(node: &TestNode, manifests: &Path) -> Output {
    finish(node, spawn_once(node, manifests))
}

fn example(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name)
}

#[test]
fn the_hello_example_greets() {
    let output = run_once(&TestNode::new(), &example("hello"));
    assert_eq!(output.stderr, "");
    assert!(output.success().starts_with("Hello from coracle! I am process 1 of pod hello-"));
}

#[test]
fn forwarding_is_left_as_it_was_found() {
    const SETTING: &str = "/proc/sys/net/ipv4/ip_forward";
    let node = TestNode::new();
    for found in ["0\n", "1\n"] {
        node.inside(|| std::fs::write(SETTING, found).unwrap());
        run_once(&node, &example("hello")).success();
        assert_eq!(node.inside(|| std::fs::read_to_string(SETTING).unwrap()), found);
    }
}

#[test]
fn the_sidecar_example_labels_its_lines() {
    let log = run_once(&TestNode::new(), &example("sidecar")).success();
    assert!(log.lines().count() == 4 && log.ends_with("/shipper] 3,23.5\n"), "{log}");
}

#[test]
fn one_failure_fails_the_run_and_every_log_is_whole() {
    let node = TestNode::new();
    node.add_pod("good", json!({"restartPolicy": "Never", "containers": [{"sh": "seq 20000"}]}));
    node.add_pod("bad", json!({"restartPolicy": "Never", "containers": [{"sh": "printf last >&2; exit 3"}]}));
    let output = run_once(&node, &node.manifests());
    assert_eq!(output.stdout.lines().filter(|line| line.starts_with("[good-")).count(), 20000);
    assert!(output.stdout.contains("/main] last\n"));
    assert!(output.failure().contains("failed: container main exited with 3 (Error)"));
}

#[test]
fn what_cannot_start_is_an_error_and_not_a_wait() {
    let mount = json!([{"sh": "true", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}]);
    for (spec, want) in [
        (json!({"containers": [{"image": "127.0.0.1:1/absent:1"}]}), "ErrImagePull"),
        (json!({"containers": mount, "volumes": [{"name": "v", "configMap": {"name": "gone"}}]}), "gone"),
        (json!({"containers": [{"sh": "true", "resources": {"requests": {"cpu": "9000"}}}]}), "Pod was rejected"),
        (json!({"containers": [{"sh": "true", "comand": []}]}), "no pod was started"),
    ] {
        let node = TestNode::new();
        node.add_pod("stuck", spec);
        let error = run_once(&node, &node.manifests()).failure();
        assert!(error.lines().last().unwrap().contains(want), "{error}");
    }
    let node = TestNode::new();
    assert!(run_once(&node, &node.manifests()).failure().contains("there is no pod in"));
    assert!(run_once(&node, &node.files().join("absent")).failure().contains("absent"));
}

#[test]
fn a_signal_stops_the_pods_gracefully_and_a_second_one_kills_them() {
    for (script, signals, want) in
        [("trap 'echo bye; exit' TERM", 1, "up\nbye\n"), ("trap 'echo bye' TERM", 2, "up\nbye\n")]
    {
        let node = TestNode::new();
        let script = format!("{script}; echo up; while :; do sleep 0.1; done");
        node.add_pod("daemon", json!({"terminationGracePeriodSeconds": 9999, "containers": [{"sh": script}]}));
        let once = spawn_once(&node, &node.manifests());
        for printed in ["up\n", "up\nbye\n"].into_iter().take(signals) {
            wait_until("the pod to print", || once.stdout() == printed);
            once.signal(Signal::INT);
        }
        let output = finish(&node, once);
        assert_eq!(output.stdout, want);
        assert!(output.failure().contains("interrupted"));
    }
}

#[test]
fn a_state_folder_of_its_own_serves_run_after_run() {
    let node = TestNode::new();
    node.add_pod("job", json!({"restartPolicy": "Never", "containers": [{"sh": "echo ran"}]}));
    for _ in 0..2 {
        assert_eq!(Process::spawn(node.agent_command().arg("--once")).wait().success(), "ran\n");
        node.assert_nothing_left();
    }
}

#[test]
fn a_stopped_nodes_pods_keep_their_records() {
    let mut node = TestNode::started();
    let first = node.run_pod("job", json!({"containers": [{"sh": "cat /proc/sys/kernel/random/uuid"}]}));
    node.coracle(&["stop"]).success();
    node.wait_for_exit();
    assert_ne!(Process::spawn(node.agent_command().arg("--once")).wait().success(), first);
    node.start();
    node.wait_for_phase("job", "Succeeded");
    assert_eq!(node.logs("job", "main").success(), first);
}

#[test]
fn without_root_it_says_so() {
    use std::os::unix::process::CommandExt;
    // Where cargo builds, other users may have no right to look.
    let dir =
        tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755)).tempdir().unwrap();
    let copy = dir.path().join("coracle");
    Process::spawn(std::process::Command::new("install").arg(env!("CARGO_BIN_EXE_coracle")).arg(&copy))
        .wait()
        .success();
    let error = Process::spawn(std::process::Command::new(copy).args(["run", "--once"]).uid(65534)).wait().failure();
    assert_eq!(error, "coracle: root is needed to run containers. Run the same command with sudo.\n");
}
