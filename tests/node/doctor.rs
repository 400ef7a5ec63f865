//! `coracle doctor`, and what the agent tells a service manager.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use crate::harness::{DEADLINE, Output, Process, TestNode};

#[track_caller]
fn assert_finding(report: &Output, start: &str, words: &str) {
    let found =
        report.stdout.split_once(start).is_some_and(|(_, rest)| rest.lines().take(2).any(|line| line.contains(words)));
    assert!(found, "no {start:?} with {words:?} in:\n{}{}", report.stdout, report.stderr);
}

/// Runs `doctor` in a mount namespace that a shell script has prepared.
fn doctor_after(node: &TestNode, script: &str) -> Output {
    let script = format!("{script} && exec \"$0\" doctor");
    Process::spawn(node.program("unshare").args(["--mount", "sh", "-c", &script]).arg(&node.binary)).wait()
}

#[test]
fn a_sound_machine_passes_and_is_left_as_it_was() {
    let node = TestNode::new();
    let report = node.coracle(&["doctor"]);
    assert_eq!(report.code, 0, "{}", report.stdout);
    for check in ["kernel", "cgroups", "clock", "ports", "firewall", "overlay", "modules"] {
        assert!(report.stdout.contains(&format!("ok    {check}")), "{}", report.stdout);
    }
    let beside = std::fs::read_dir(node.state_dir().parent().unwrap()).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!node.state_dir().exists() && beside.into_iter().all(|name| !name.to_string_lossy().contains("doctor")));
    node.assert_nothing_left();
}

#[test]
fn a_port_that_is_taken_is_named() {
    let node = TestNode::new();
    let _taken = node.inside(|| [6443, 10250].map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap()));
    let report = node.coracle(&["doctor"]);
    assert_finding(&report, "WARN  ports", "--api-listen");
    assert_eq!(report.code, 0);
    let report = node.coracle(&["doctor", "--kubeconfig", "unread"]);
    assert_finding(&report, "FAIL  ports", "sport = 10250");
    assert_eq!(report.code, 1);
}

#[test]
fn a_bad_state_folder_or_no_cgroups_get_their_remedy() {
    let node = TestNode::new();
    let state = "S=$CORACLE_STATE_DIR && mkdir -p $S";
    let overlay =
        "mount -t tmpfs none $S && cd $S && mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none $S";
    for (script, start, words) in [
        ("mount -t tmpfs -o ro none $S", "FAIL  disk", "read-only"),
        ("mount -t tmpfs none $S", "WARN  disk", "in RAM"),
        ("mount -t tmpfs -o size=1m none $S && head -c 1000000 /dev/zero >$S/fill", "WARN  disk", "Make room"),
        ("mount -t tmpfs none $S && echo 9 >$S/format", "FAIL  disk", "format"),
        ("mount -t tmpfs none $S && touch -d 2037-01-01 $S", "WARN  clock", "NTP"),
        (overlay, "FAIL  overlay", "ext4"),
        ("mount -t tmpfs none /sys/fs/cgroup", "FAIL  cgroups", "mount -t cgroup2"),
    ] {
        let report = doctor_after(&node, &format!("{state} && {script}"));
        assert_finding(&report, start, words);
        assert!(report.code == 1 || start.starts_with("WARN"), "{script}");
    }
}

#[test]
fn a_service_manager_hears_when_the_agent_answers() {
    let node = TestNode::new();
    let path = node.files().join("notify");
    let (manager, mut said) = (UnixDatagram::bind(&path).unwrap(), [0; 64]);
    manager.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut agent = Process::spawn(node.agent_command().env("NOTIFY_SOCKET", &path));
    let length = manager.recv(&mut said).unwrap();
    assert_eq!(&said[..length], b"READY=1");
    node.coracle(&["pods"]).success();
    assert_finding(&node.coracle(&["doctor"]), "ok    ports", "the agent is running");
    node.coracle(&["stop"]).success();
    assert_eq!(agent.wait().code, 0);
}
