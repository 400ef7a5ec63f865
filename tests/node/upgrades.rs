//! The keeper changes its binary in place, and is lost at the worst moments.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::admin::Admin;
use crate::harness::image::Image;
use crate::harness::{Process, TestNode, container_status, pod_manifest, wait_until};
use crate::runtime::{assert_says, container};
use crate::runtime_keeper::{
    add_counter, ask, assert_counted_to_the_end, connect, id_of, keeper, kill_keeper, let_it_count, record_path,
    session,
};

/// By another process, or a fork of this one could hold the file open for writing when it is to be run.
fn copy_of_binary(node: &TestNode, name: &str) -> PathBuf {
    let copy = node.files().join(name);
    assert!(std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_coracle")).arg(&copy).status().unwrap().success());
    copy
}

fn runs(pid: u32, binary: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|found| (found.dev(), found.ino())).unwrap();
    identity(format!("/proc/{pid}/exe").as_ref()) == identity(binary)
}

/// Asks what an agent asks when it starts. `None` if the keeper hangs up, as it does when it obeys.
fn offer(node: &TestNode, binary: &Path) -> Option<Value> {
    let (socket, file) = (connect(node), File::open(binary).unwrap());
    let (fds, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); 64]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    let request = b"{\"version\": 1, \"op\": \"Upgrade\", \"id\": \"\"}\n";
    sendmsg(&socket, &[IoSlice::new(request)], &mut control, SendFlags::NOSIGNAL).unwrap();
    BufReader::new(socket).lines().next().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

/// Those that are neither connections nor logs, which come and go.
fn lasting_descriptors(pid: u32) -> usize {
    let targets = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    let passing = |target: &str| target.starts_with("socket:") || target.ends_with(".log");
    targets.filter(|target| !passing(target.to_str().unwrap())).count()
}

fn type_into(node: &TestNode, pod: &str, text: &str) {
    let (_socket, _, mut streams) = ask(node, &session("Attach", &id_of(node, pod), &[], true, false));
    streams.last_mut().unwrap().write_all(text.as_bytes()).unwrap();
}

/// A run-once pod whose containers each add their name to `files/NAME`, print it, and exit with their number.
fn add_batch(node: &TestNode, name: &str, size: usize) {
    let one = |n| {
        let script = format!("echo c{n} >>/w/{name}; echo c{n}; sleep 0.0{n}; exit {n}");
        json!({"name": format!("c{n}"), "sh": script, "volumeMounts": [{"name": "w", "mountPath": "/w"}]})
    };
    let volume = json!({"name": "w", "hostPath": {"path": node.files()}});
    let containers: Vec<_> = (1..=size).map(one).collect();
    node.add_pod(name, json!({"restartPolicy": "Never", "volumes": [volume], "containers": containers}));
}

fn witnessed(node: &TestNode, name: &str) -> Vec<String> {
    let mut lines: Vec<_> =
        fs::read_to_string(node.files().join(name)).unwrap_or_default().lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn an_upgrade_keeps_containers_exit_codes_output_terminals_and_input() {
    let mut node = TestNode::new();
    let (old, installed) = (node.files().join("old"), copy_of_binary(&node, "coracle"));
    fs::hard_link(&installed, &old).unwrap();
    node.binary = installed.clone();
    node.start();
    add_counter(&node, "counter");
    let reader = "printf half; read word; echo \" and $word\"; cat; exit 7";
    let once = |main: Value| json!({"restartPolicy": "Never", "containers": [main]});
    node.add_pod("input", once(json!({"sh": reader, "stdin": true, "stdinOnce": true})));
    node.add_pod("terminal", once(json!({"sh": "read word; echo got $word; exit 8", "stdin": true, "tty": true})));
    let pods = ["counter", "input", "terminal"];
    let (ids, pid) = (pods.map(|pod| id_of(&node, pod)), keeper(&node));
    let descriptors = lasting_descriptors(pid);

    for signal in [Signal::TERM, Signal::KILL] {
        fs::rename(copy_of_binary(&node, "next"), &installed).unwrap();
        node.agent().signal(signal);
        node.wait_for_exit();
        node.start();
        assert!(keeper(&node) == pid && runs(pid, &installed), "the same process runs the new file");
        assert_eq!(pods.map(|pod| id_of(&node, pod)), ids);
        assert_eq!(lasting_descriptors(pid), descriptors);
        let_it_count(&node);
    }
    // The kernel refuses this for as long as anything runs the file.
    File::options().write(true).open(&old).unwrap();
    let through_keeper = fs::set_permissions(format!("/proc/{pid}/exe"), fs::metadata(&old).unwrap().permissions());
    assert_eq!(through_keeper.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    assert_eq!(node.exec("counter", "main", "ls /proc/self/fd").success(), "0\n1\n2\n3\n");

    type_into(&node, "input", "half\n");
    type_into(&node, "terminal", "this\n");
    fs::write(node.files().join("stop"), "").unwrap();
    assert_eq!(assert_counted_to_the_end(&node, "counter")["exitCode"], 42);
    for (pod, code, log) in [("input", 7, "half and half\n"), ("terminal", 8, "this\ngot this\n")] {
        let ended = node.wait_for_phase(pod, "Failed");
        assert_eq!(container_status(&ended, "main")["state"]["terminated"]["exitCode"], code);
        assert_eq!(node.logs(pod, "main").success(), log);
    }
}

#[test]
#[ignore = "needs an earlier release's binary in $CORACLE_RELEASED, which `.ci/full upgrade` builds"]
fn an_upgrade_from_a_keeper_that_cannot_change_in_place_restarts_nothing() {
    let mut node = TestNode::new();
    let (released, new) = (PathBuf::from(std::env::var_os("CORACLE_RELEASED").unwrap()), node.binary.clone());
    node.binary = released.clone();
    node.import("example.com/base:1", &Image::base());
    node.start();
    add_counter(&node, "counter");
    add_batch(&node, "done", 1);
    let sleeper = container(json!({"sh": "echo up; exec sleep 1000", "image": "example.com/base:1"}));
    let (admin, pods) = (Admin::of(&node), "/api/v1/namespaces/default/pods");
    // Named as the harness names a static pod.
    admin.send(&node, "POST", pods, &pod_manifest("stored-test", sleeper.clone()));
    node.wait_for_phase("done", "Failed");
    let ids = |node: &TestNode| ["counter", "stored"].map(|pod| id_of(node, pod));
    let (before, pid) = (ids(&node), keeper(&node));

    node.agent().signal(Signal::TERM);
    node.wait_for_exit();
    node.binary = new.clone();
    node.start();
    assert_says(&node.agent_log(), &["the keeper stays at its version", "too old"]);
    assert!(keeper(&node) == pid && runs(pid, &released));
    let mut later = sleeper;
    later["shareProcessNamespace"] = true.into();
    later["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi", "cpu": "1"}});
    admin.send(&node, "POST", pods, &pod_manifest("later-test", later));
    node.wait_for_log("later", "main", "up");
    assert_eq!(node.exec("stored", "main", "echo in").success(), "in\n");
    assert_eq!(ids(&node), before);
    let_it_count(&node);
    fs::write(node.files().join("stop"), "").unwrap();
    assert_eq!(assert_counted_to_the_end(&node, "counter")["exitCode"], 42);

    // A new keeper reads the old one's records, and a stop and a start its state folder.
    kill_keeper(&node);
    assert_eq!(node.exec("stored", "main", "echo in").success(), "in\n");
    assert!(runs(keeper(&node), &new) && id_of(&node, "stored") == before[1]);
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    node.start();
    assert_ne!(id_of(&node, "stored"), before[1]);
    node.wait_for_phase("done", "Failed");
    assert_eq!(witnessed(&node, "done"), ["c1"]);
}

#[test]
fn a_new_agent_clears_the_drafts_of_one_that_was_killed() {
    let mut node = TestNode::started();
    node.run_pod("p", container(json!({"sh": "true"})));
    node.kill();
    let drafts = ["run/pods/a.json.tmp", "run/net/a.tmp", "run/host-image/a.tmp"].map(|it| node.state_dir().join(it));
    node.inside(|| drafts.iter().for_each(|draft| fs::write(draft, "half").unwrap()));
    node.start();
    assert!(!node.inside(|| drafts.iter().any(|draft| draft.exists())));
}

#[test]
fn a_stop_stays_graceful_when_the_agent_and_the_keeper_die_in_its_midst() {
    let mut node = TestNode::started();
    // The next agent cannot know that the signal was sent, and sends it again.
    let script = "trap 'trap \"\" TERM; echo asked >>/w/p; until [ -e /w/go ]; do sleep 0.05; done; \
        echo ended >>/w/p; exit' TERM; echo up; sleep 1000 & wait";
    let main = json!({"sh": script, "volumeMounts": [{"name": "w", "mountPath": "/w"}]});
    let volumes = json!([{"name": "w", "hostPath": {"path": node.files()}}]);
    node.add_pod("p", json!({"terminationGracePeriodSeconds": 600, "volumes": volumes, "containers": [main]}));
    node.wait_for_log("p", "main", "up");
    let mut stop = Process::spawn(&mut node.command(&["stop"]));
    wait_until("the stop signal", || witnessed(&node, "p") == ["asked"]);
    kill_keeper(&node);
    node.kill();
    wait_until("`stop` to take the agent's place", || {
        let holds_lock = |fd: PathBuf| fs::read_link(fd).is_ok_and(|target| target == node.state_dir().join("lock"));
        fs::read_dir(format!("/proc/{}/fd", stop.pid())).unwrap().flatten().any(|fd| holds_lock(fd.path()))
    });
    fs::write(node.files().join("go"), "").unwrap();
    stop.wait().success();
    assert_eq!(witnessed(&node, "p"), ["asked", "ended"]);
    wait_until("every process to end", || node.processes().is_empty());
}

#[test]
fn launches_and_exits_in_the_midst_of_hand_overs_happen_once_and_keep_their_codes() {
    let node = TestNode::started();
    let (binaries, pid) = (["a", "b"].map(|name| copy_of_binary(&node, name)), keeper(&node));
    let (pods, mut random) = (["p", "q", "r"], fastrand::Rng::with_seed(1));
    pods.iter().for_each(|pod| add_batch(&node, pod, 9));
    let mut turns = binaries.iter().cycle();
    wait_until("every container to have run", || {
        for binary in turns.by_ref().take(4) {
            assert_eq!(offer(&node, binary), None);
            assert!(offer(&node, binary).unwrap()["error"].is_null() && runs(pid, binary));
            std::thread::sleep(Duration::from_millis(random.u64(..30)));
        }
        pods.iter().all(|pod| witnessed(&node, pod).len() >= 9)
    });
    for pod in pods {
        let ended = node.wait_for_phase(pod, "Failed");
        let names: Vec<_> = (1..=9).map(|n| format!("c{n}")).collect();
        assert_eq!(witnessed(&node, pod), names);
        for (code, name) in (1..).zip(&names) {
            assert_eq!(container_status(&ended, name)["state"]["terminated"]["exitCode"], code, "{ended:#}");
            assert_eq!(node.logs(pod, name).success(), format!("{name}\n"));
        }
    }
}

#[test]
fn a_binary_that_cannot_take_over_costs_no_container() {
    let node = TestNode::started();
    add_counter(&node, "p");
    let (id, pid) = (id_of(&node, "p"), keeper(&node));
    let descriptors = lasting_descriptors(pid);
    let truncated = copy_of_binary(&node, "truncated");
    assert!(std::process::Command::new("truncate").arg("--size=8K").arg(&truncated).status().unwrap().success());
    for binary in [&truncated, Path::new("/bin/false"), Path::new("/etc/passwd")] {
        assert_says(offer(&node, binary).unwrap()["error"].as_str().unwrap(), &["cannot take over"]);
        assert!(runs(pid, &node.binary));
        wait_until("the keeper to close what it opened", || lasting_descriptors(pid) == descriptors);
    }
    // This one passes the rehearsal and then ends, which is to lose the keeper.
    assert_eq!(offer(&node, "/bin/true".as_ref()), None);
    wait_until("the keeper to end", || !node.processes().contains(&pid));
    let_it_count(&node);
    assert_eq!(node.exec("p", "main", "echo in").success(), "in\n");
    assert_eq!(id_of(&node, "p"), id);
}

#[test]
fn a_hand_over_ends_exec_sessions_with_their_processes() {
    let node = TestNode::started();
    node.add_pod("p", container(json!({"sh": "exec sleep 1000"})));
    let _session = ask(&node, &session("Exec", &id_of(&node, "p"), &["sleep", "1000"], false, false));
    assert_eq!(offer(&node, &copy_of_binary(&node, "new")), None);
    let children = format!("/proc/{0}/task/{0}/children", keeper(&node));
    wait_until("it to be killed and reaped", || fs::read_to_string(&children).unwrap().split_whitespace().count() == 1);
}

#[test]
fn keepers_lost_in_the_midst_of_launches_run_nothing_twice_and_leave_nothing_unwatched() {
    let mut node = TestNode::started();
    let mut random = fastrand::Rng::with_seed(2);
    // Somebody waits for it, so each keeper is replaced at once.
    node.add_pod("steady", container(json!({"sh": "exec sleep 1000"})));
    let steady = id_of(&node, "steady");
    let pods: Vec<_> = (0..8).map(|number| format!("p{number}")).collect();
    for (number, pod) in pods.iter().enumerate() {
        add_batch(&node, pod, 5);
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
            kill_keeper(&node);
        }
        if number % 3 == 0 {
            keeper(&node);
            node.kill();
            kill_keeper(&node);
            node.start();
        }
    }
    for pod in &pods {
        let (ended, ran) = (node.wait_for_phase(pod, "Failed"), witnessed(&node, pod));
        for (code, name) in (1..=5).map(|n| (n, format!("c{n}"))) {
            let (end, runs) =
                (&container_status(&ended, &name)["state"]["terminated"], ran.iter().filter(|it| **it == name));
            let as_reported = match runs.count() {
                0 => end["reason"] == "Unknown",
                1 => end["reason"] == "Unknown" || end["exitCode"] == code,
                _ => false,
            };
            assert!(as_reported, "{pod}/{name} ran {ran:?} and ended with {end}");
        }
    }
    assert_eq!(id_of(&node, "steady"), steady);
    wait_until("only the agent, the keeper and one container", || node.processes().len() == 3);
}

#[test]
fn a_container_whose_record_went_with_the_keeper_is_killed_before_it_is_replaced() {
    let node = TestNode::started();
    let script = "exec 9>/w/lock; flock -n 9 && echo alone || echo twice; exec sleep 1000";
    let main = json!({"sh": script, "volumeMounts": [{"name": "w", "mountPath": "/w"}]});
    node.add_pod("p", json!({"volumes": [{"name": "w", "hostPath": {"path": node.files()}}], "containers": [main]}));
    let id = id_of(&node, "p");
    node.wait_for_log("p", "main", "alone");
    node.inside(|| fs::write(record_path(&node, &id), "damaged").unwrap());
    kill_keeper(&node);
    wait_until("a restart", || id_of(&node, "p") != id);
    assert_eq!(node.wait_for_log("p", "main", "\n"), "alone\n");
    assert_eq!(node.processes().len(), 3);
}
