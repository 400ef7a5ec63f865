//! `pods`, `events`, `logs` and `exec`, as a person uses them.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::Stdio;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use serde_json::{Value, json};

use crate::harness::{Process, TestNode, container_status, eventually, pod_manifest, wait_until};

fn node_with_pod() -> TestNode {
    let node = TestNode::started();
    node.add_pod("web", json!({"containers": [{"sh": "echo ahoy; exec sleep 1000"}]}));
    node.wait_for_pod("web", "ready", |pod| container_status(pod, "main")["ready"] == true);
    node
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[test]
fn commands_say_when_there_is_no_agent_or_no_root() {
    let mut node = TestNode::new();
    let commands = ["pods", "events", "logs web", "exec web -- true"];
    for command in commands {
        assert_says(&node.coracle(&words(command)).failure(), "no agent is running");
        assert_says(&node.coracle(&[words(command)[0], "--help"]).success(), "--state-dir");
    }
    node.start();
    for command in commands {
        let mut as_nobody = node.program("setpriv");
        // By descriptor, since the way to the build folder may be closed to other users.
        as_nobody.args(["--reuid=65534", "--regid=65534", "--clear-groups", "/proc/self/fd/0"]).args(words(command));
        as_nobody.stdin(File::open(&node.binary).unwrap());
        assert_says(&Process::spawn(&mut as_nobody).wait().failure(), "root is needed");
    }
    node.kill();
    assert_says(&node.coracle(&["pods"]).failure(), "no agent is running");
}

#[test]
fn pods_and_events_print_tables_and_lists() {
    let node = node_with_pod();
    let table = node.coracle(&["pods"]).success();
    let rows: Vec<_> = table.lines().map(words).collect();
    assert_eq!(rows[0], words("NAMESPACE NAME READY STATUS RESTARTS AGE"));
    assert_eq!(rows[1][..5], words("default web-test 1/1 Running 0"));

    let list: Value = serde_json::from_str(&node.coracle(&words("pods -o json")).success()).unwrap();
    assert_eq!((&list["kind"], &list["apiVersion"]), (&json!("PodList"), &json!("v1")));
    let wide = node.coracle(&words("pods -o wide -n default")).success();
    assert!(wide.starts_with("NAME "), "{wide}");
    assert_says(&wide, list["items"][0]["status"]["podIP"].as_str().unwrap());
    assert_eq!(node.coracle(&words("pods -n other")).success(), "");
    assert_says(&node.coracle(&words("pods -o yaml")).failure(), "neither wide nor json");

    node.add_pod("odd", json!({"restartPolicy": "Never", "containers": [{"command": ["/no\u{1b}[2J\nsuch"]}]}));
    node.wait_for_event("Failed", "such");
    let events = node.coracle(&words("events odd")).success();
    assert!(events.contains("Pod/odd-test") && !events.contains("web-test") && !events.contains('\u{1b}'), "{events}");
    assert!(events.lines().skip(1).all(|line| line.starts_with("default ")), "{events}");
}

#[test]
fn names_are_completed_and_errors_list_the_choices() {
    let node = node_with_pod();
    assert_eq!(node.coracle(&words("exec web -- echo short")).success(), "short\n");
    assert_says(&node.coracle(&words("logs wob")).failure(), "web-test (-n default)");
    assert_says(&node.coracle(&words("logs web -c other")).failure(), "Choose from: main.");

    let containers = ["one", "two"].map(|name| json!({"name": name, "sh": format!("echo {name}; exec sleep 1000")}));
    let twin = pod_manifest("web", json!({"metadata": {"namespace": "other"}, "containers": containers}));
    node.write_manifest("twin.json", twin.to_string());
    wait_until("the twin's log", || node.coracle(&words("logs web -n other -c two")).stdout == "two\n");
    assert_says(&node.coracle(&words("logs web")).failure(), "web-test (-n other)");
    let defaulted = node.coracle(&words("exec web -n other -- true"));
    assert_says(&defaulted.stderr, "Defaulted container \"one\" out of: one, two");
}

#[test]
fn logs_can_be_cut_stamped_and_followed() {
    let node = TestNode::started();
    let script = "seq 3; until [ -e /go ]; do sleep 0.1; done; seq 4 100000; printf end";
    node.add_pod("web", json!({"restartPolicy": "Never", "containers": [{"sh": script}]}));
    node.wait_for_log("web", "main", "3\n");
    assert_eq!(node.coracle(&words("logs web --tail 2 --since 1h")).success(), "2\n3\n");
    let stamped = node.coracle(&words("logs web --tail=1 --timestamps")).success();
    assert!(stamped.ends_with("Z 3\n") && stamped.len() == 33, "{stamped:?}");
    wait_until("the lines to age", || node.coracle(&words("logs web --since 1s")).success().is_empty());

    let mut follower = Process::spawn(&mut node.command(&words("logs web -f")));
    wait_until("the first lines", || follower.stdout() == "1\n2\n3\n");
    node.exec("web", "main", "touch /go");
    let want: String = (1..=100_000).map(|number| format!("{number}\n")).collect::<String>() + "end";
    assert!(follower.wait().success().trim_end() == want);
    assert_says(&node.exec("web", "main", "true").failure(), "not running");
}

#[test]
fn logs_of_earlier_runs_and_waiting_containers_answer_as_the_kubelet_does() {
    let node = node_with_pod();
    assert_says(
        &node.coracle(&words("logs web --previous")).failure(),
        "previous terminated container \"main\" in pod \"web-test\" not found",
    );
    let init = json!([{"name": "init", "sh": "echo up; exec sleep 1000"}]);
    node.add_pod("slow", json!({"initContainers": init, "containers": [{"sh": "true"}]}));
    node.wait_for_log("slow", "init", "up");
    assert_says(&node.logs("slow", "main").failure(), "in pod \"slow-test\" is waiting to start: PodInitializing");

    let script = "if [ -e /state/ran ]; then echo second; exec sleep 1000; fi; touch /state/ran; echo first";
    let container = json!({"sh": script, "volumeMounts": [{"name": "state", "mountPath": "/state"}]});
    node.add_pod("twice", json!({"volumes": [{"name": "state", "emptyDir": {}}], "containers": [container]}));
    assert_eq!(node.wait_for_log("twice", "main", "second"), "second\n");
    assert_eq!(node.coracle(&words("logs twice --previous --follow")).success(), "first\n");
}

#[test]
fn a_client_that_goes_away_leaves_nothing_in_the_agent_or_the_container() {
    let node = node_with_pod();
    let open_logs = || {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", node.agent().pid())).unwrap();
        let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|target| target.ends_with("main/0.log")).count()
    };
    let follower = Process::spawn(&mut node.command(&words("logs web -f")));
    wait_until("the log to be followed", || follower.stdout() == "ahoy\n" && open_logs() == 1);
    drop(follower);
    wait_until("the agent to close the log", || open_logs() == 0);

    // The command never reads its input, so the agent is not reading from the client when it goes.
    let mut command = node.command(&["exec", "web", "-i", "--", "sh", "-c", "echo $$; exec sleep 1000"]);
    let stalled = Process::spawn(command.stdin(File::open("/dev/zero").unwrap()));
    let pid: u32 = eventually("the command's pid", || stalled.stdout().trim().parse().map_err(|_| stalled.stderr()));
    let is_alive = || node.exec("web", "main", &format!("test -e /proc/{pid}")).code == 0;
    assert!(is_alive());
    drop(stalled);
    wait_until("the command to be killed", || !is_alive());
}

#[test]
fn exec_passes_arguments_streams_and_the_exit_code() {
    let node = node_with_pod();
    let ended = node.exec("web", "main", "echo out; echo err >&2; exit 23");
    assert_eq!((ended.code, ended.stdout.as_str(), ended.stderr.as_str()), (23, "out\n", "err\n"));
    let odd = ["exec", "web", "--", "printf", "[%s]", "", "-c", "a b&c=%2f+\r\n\u{e9}", "--"];
    assert_eq!(node.coracle(&odd).success(), "[][-c][a b&c=%2f+\r\n\u{e9}][--]");
    assert_says(&node.coracle(&words("exec web -- /no/such")).failure(), "/no/such");
    assert_says(&node.coracle(&words("exec web")).failure(), "name a pod and a command");
    assert_says(&node.coracle(&words("exec web -it -- true")).stderr, "without a terminal");

    let (mut random, mut input) = (fastrand::Rng::with_seed(1), tempfile::tempfile().unwrap());
    let text: String = std::iter::repeat_with(|| random.alphanumeric()).take(4 << 20).collect();
    input.write_all(text.as_bytes()).unwrap();
    for (command, want) in [("exec -i web -- cat", &text[..]), ("exec -i web -- head -c 5", &text[..5])] {
        input.rewind().unwrap();
        let output = Process::spawn(node.command(&words(command)).stdin(input.try_clone().unwrap())).wait();
        assert!(output.success() == want, "{command}");
    }
}

#[test]
fn exec_ends_when_its_reader_does_and_fails_when_the_agent_dies() {
    let mut node = node_with_pod();
    let mut endless = node.command(&words("exec web -- yes")).stdout(Stdio::piped()).spawn().unwrap();
    endless.stdout.take().unwrap().read_exact(&mut [0; 4096]).unwrap();
    wait_until("exec to end", || endless.try_wait().unwrap().is_some());
    endless.wait().unwrap();

    let mut exec = Process::spawn(&mut node.command(&["exec", "web", "--", "sh", "-c", "echo up; exec sleep 1000"]));
    let mut logs = Process::spawn(&mut node.command(&words("logs web -f")));
    wait_until("both to begin", || exec.stdout() == "up\n" && logs.stdout() == "ahoy\n");
    node.kill();
    assert_says(&exec.wait().failure(), "the agent hung up");
    assert_says(&logs.wait().failure(), "the agent hung up");
}

#[test]
fn exec_gives_a_terminal_follows_its_size_and_restores_it() {
    let node = node_with_pod();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let is_raw = || !tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON);
    let resize = |ws_row, ws_col| tcsetwinsize(&keyboard, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
    let start = |script: &str| {
        let mut command = node.command(&["exec", "-it", "web", "--", "sh", "-c", script]);
        Process::spawn(command.stdin(terminal.try_clone().unwrap()))
    };

    resize(31, 97).unwrap();
    // The size has a moment to arrive, which a busy machine may miss.
    let sized_at_once = || start("exec stty size").wait().stdout.contains("31 97");
    wait_until("sizes that come before the command", || (0..5).all(|_| sized_at_once()));
    // The background job keeps the terminal open after the shell has ended.
    let mut shell = start("(trap '' HUP INT; sleep 1000) & trap 'exit 7' INT; while :; do stty size; sleep 0.2; done");
    wait_until("the first size", || shell.stdout().contains("31 97\r\n"));
    assert!(is_raw());
    resize(40, 120).unwrap();
    shell.signal(Signal::WINCH);
    wait_until("the new size", || shell.stdout().contains("40 120\r\n"));
    (&keyboard).write_all(b"\x03").unwrap();
    assert_eq!((shell.wait().code, is_raw()), (7, false));

    let mut shell = start("echo up; exec sleep 1000");
    wait_until("the command", || shell.stdout().contains("up"));
    shell.signal(Signal::TERM);
    assert_eq!((shell.wait().code, is_raw()), (143, false));
}
