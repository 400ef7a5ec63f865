//! The keeper: containers outlive the agent and the keeper itself, and no pod's output harms another.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::registry::{Mood, NAME, Registry};
use crate::harness::{DEADLINE, Process, TestNode, container_status, eventually, wait_until};
use crate::runtime::{assert_says, container};

pub fn status_field(pid: u32, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t")).unwrap_or("").into()
}

pub fn keeper(node: &TestNode) -> u32 {
    eventually("one keeper", || {
        let mut named = node.processes();
        named.retain(|pid| status_field(*pid, "Name") == "coracle-keeper");
        if let [pid] = named[..] { Ok(pid) } else { Err(format!("{named:?}")) }
    })
}

pub fn kill_keeper(node: &TestNode) {
    let pid = keeper(node);
    // Just after another kill, this may be a launcher of the same name that is ending anyway.
    let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
    wait_until("the keeper to die", || !node.processes().contains(&pid));
}

pub fn id_of(node: &TestNode, pod: &str) -> String {
    let running =
        node.wait_for_pod(pod, "running", |pod| container_status(pod, "main")["state"]["running"].is_object());
    container_status(&running, "main")["containerID"].as_str().unwrap().rsplit('/').next().unwrap().into()
}

pub fn record_path(node: &TestNode, id: &str) -> PathBuf {
    node.state_dir().join("run/keeper/containers").join(id).join("state")
}

pub fn record(node: &TestNode, id: &str) -> Value {
    node.inside(|| serde_json::from_slice(&fs::read(record_path(node, id)).unwrap()).unwrap())
}

pub fn connect(node: &TestNode) -> UnixStream {
    let home = node.inside(|| File::open(node.state_dir().join("run/keeper")).unwrap());
    let socket = UnixStream::connect(format!("/proc/self/fd/{}/socket", home.as_raw_fd())).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket
}

/// Sends the keeper one request. Gives the first reply, and the descriptors that came with it.
pub fn ask(node: &TestNode, request: &str) -> (UnixStream, Value, Vec<File>) {
    let mut socket = connect(node);
    socket.write_all(format!("{request}\n").as_bytes()).unwrap();
    let (mut buffer, mut space) = ([0; 4096], [MaybeUninit::uninit(); 128]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(&socket, &mut [IoSliceMut::new(&mut buffer)], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    let passed: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => fds.collect(),
        _ => Vec::new(),
    };
    (socket, serde_json::from_slice(&buffer[..length]).unwrap(), passed.into_iter().map(File::from).collect())
}

pub fn session(op: &str, id: &str, args: &[&str], stdin: bool, tty: bool) -> String {
    json!({"version": 1, "op": op, "id": id, "session": {"args": args, "stdin": stdin, "tty": tty}}).to_string()
}

pub fn last_reply(socket: UnixStream) -> Value {
    serde_json::from_str(&BufReader::new(socket).lines().next().unwrap().unwrap()).unwrap()
}

/// Counts until `/ctl/stop` appears, then exits with 42. It prints `held` and waits while there is a `/ctl/hold`.
pub fn add_counter(node: &TestNode, name: &str) {
    let script = "n=0; until [ -e /ctl/stop ]; do n=$((n+1)); echo $n; echo $n >/ctl/new; mv /ctl/new /ctl/count; sleep 0.01; \
        [ -e /ctl/hold ] && echo held; while [ -e /ctl/hold ]; do sleep 0.01; done; done; exit 42";
    let main = json!({"sh": script, "volumeMounts": [{"name": "ctl", "mountPath": "/ctl"}]});
    let volume = json!({"name": "ctl", "hostPath": {"path": node.files()}});
    node.add_pod(name, json!({"restartPolicy": "Never", "volumes": [volume], "containers": [main]}));
}

fn count(node: &TestNode) -> usize {
    fs::read_to_string(node.files().join("count")).map_or(0, |text| text.trim().parse().unwrap())
}

pub fn let_it_count(node: &TestNode) {
    let from = count(node);
    wait_until("the count to rise", || count(node) > from + 5);
}

pub fn assert_counted_to_the_end(node: &TestNode, name: &str) -> Value {
    let pod = node.wait_for_phase(name, "Failed");
    let want: String = (1..=count(node)).map(|number| format!("{number}\n")).collect();
    assert_eq!(node.logs(name, "main").success().replacen("held\n", "", 1), want);
    assert_eq!(container_status(&pod, "main")["restartCount"], 0);
    container_status(&pod, "main")["state"]["terminated"].clone()
}

#[test]
fn a_container_its_log_and_its_exit_code_outlive_the_agent() {
    let mut node = TestNode::started();
    add_counter(&node, "p");
    let id = id_of(&node, "p");
    let run = record(&node, &id)["run"].clone();
    node.kill();
    let_it_count(&node);
    node.start();
    assert_eq!((id_of(&node, "p"), &record(&node, &id)["run"]), (id.clone(), &run));
    let pid = u32::try_from(run["pid"].as_u64().unwrap()).unwrap();
    assert_eq!(status_field(pid, "NSpid"), format!("{pid}\t1"), "the container's first process is the same");
    node.kill();
    fs::write(node.files().join("stop"), "").unwrap();
    wait_until("the exit to be stored", || record(&node, &id)["end"]["code"] == 42);
    node.start();
    assert_eq!(assert_counted_to_the_end(&node, "p")["exitCode"], 42);
}

#[test]
fn a_new_keeper_adopts_containers_and_loses_no_line() {
    let mut node = TestNode::started();
    add_counter(&node, "p");
    let id = id_of(&node, "p");
    // With nothing on its way, the keeper cannot die between reading a line and writing it.
    fs::write(node.files().join("hold"), "").unwrap();
    node.wait_for_log("p", "main", "held\n");
    node.kill();
    kill_keeper(&node);
    fs::remove_file(node.files().join("hold")).unwrap();
    let_it_count(&node);
    node.start();
    assert_eq!(id_of(&node, "p"), id);
    assert_eq!(node.exec("p", "main", "echo in").success(), "in\n");
    fs::write(node.files().join("stop"), "").unwrap();
    let end = assert_counted_to_the_end(&node, "p");
    assert_eq!(end["reason"], "Unknown", "{end}");
}

#[test]
fn a_lost_keeper_is_replaced_even_when_the_binary_is_gone() {
    let mut node = TestNode::new();
    let (original, copy) = (node.binary.clone(), node.files().join("coracle"));
    assert!(std::process::Command::new("cp").arg(&original).arg(&copy).status().unwrap().success());
    node.binary = copy.clone();
    node.start();
    node.binary = original;
    let main = json!({"sh": "echo up; exec sleep 1000"});
    node.add_pod("p", json!({"shareProcessNamespace": true, "containers": [main]}));
    let id = id_of(&node, "p");
    node.wait_for_log("p", "main", "up");
    fs::remove_file(copy).unwrap();
    for _ in 0..3 {
        kill_keeper(&node);
        assert_eq!(node.exec("p", "main", "cat /proc/1/comm").success(), "pause\n");
    }
    assert_says(fs::read_link(format!("/proc/{}/exe", keeper(&node))).unwrap().to_str().unwrap(), &["memfd:"]);
    assert_eq!((id_of(&node, "p"), node.processes().len()), (id, 4));
    node.remove_pod("p");
    assert_eq!(node.processes().len(), 2, "only the agent and the keeper");
}

#[test]
fn a_stale_record_gets_no_stranger_killed() {
    let mut node = TestNode::started();
    let stranger = &mut Process::spawn(std::process::Command::new("sleep").arg("1000"));
    let stat = fs::read_to_string(format!("/proc/{}/stat", stranger.pid())).unwrap();
    let ticks: u64 = stat.rsplit(") ").next().unwrap().split(' ').nth(19).unwrap().parse().unwrap();
    let pods = ["other-boot", "other-time"];
    pods.iter().for_each(|pod| {
        node.add_pod(pod, json!({"restartPolicy": "Never", "containers": [{"sh": "exec sleep 1000"}]}))
    });
    let ids = pods.map(|pod| id_of(&node, pod));
    node.kill();
    kill_keeper(&node);
    for (id, same_boot) in ids.iter().zip([false, true]) {
        let mut stale = record(&node, id);
        (stale["run"]["pid"], stale["run"]["start_ticks"]) =
            (stranger.pid().into(), (ticks + u64::from(same_boot)).into());
        if !same_boot {
            stale["boot_id"] = "earlier".into();
        }
        node.inside(|| fs::write(record_path(&node, id), stale.to_string()).unwrap());
    }
    node.start();
    for pod in pods {
        node.wait_for_phase(pod, "Failed");
        node.remove_pod(pod);
    }
    assert_eq!(node.processes().len(), 2, "what ran under those records is not left unwatched");
    assert!(stranger.ended().is_none());
}

#[test]
fn the_keeper_refuses_what_it_does_not_understand() {
    let node = TestNode::started();
    for (request, want) in [
        (r#"{"version": 1, "op": "List", "id": "", "newer": null}"#, ""),
        (r#"{"version": 1, "op": "List", "id": "", "newer": 1}"#, "does not know the field \"newer\""),
        (r#"{"version": 2, "op": "List", "id": ""}"#, "speaks version 1"),
        (r#"{"version": 1, "op": "Dance", "id": ""}"#, "do not understand each other"),
        (r#"{"version": 1, "op": "Wait", "id": "nobody"}"#, "no container \"nobody\""),
    ] {
        let (_, reply, _) = ask(&node, request);
        let error = reply["error"].as_str().unwrap_or("");
        assert!(error.contains(want) && error.is_empty() == want.is_empty(), "{request}: {reply}");
    }
}

#[test]
fn a_node_inside_a_chroot_is_refused() {
    let node = TestNode::new();
    let agent = node.agent_command();
    let script = "mount --rbind / \"$0\" && exec chroot \"$0\" \"$@\"";
    let mut jailed = node.program("unshare");
    jailed.args(["--mount", "sh", "-c", script]).arg(node.files());
    jailed.args(agent.get_args().skip_while(|argument| *argument != node.binary));
    assert_says(&Process::spawn(&mut jailed).wait().failure(), &["inside a chroot", "switch_root"]);
    // The note that tells `reset` of the cgroup went with that mount namespace, and a normal start writes it again.
    let mut node = node;
    node.start();
}

#[test]
fn an_idle_keeper_has_one_thread_its_own_session_and_no_wake_up() {
    let node = TestNode::started();
    node.add_pod("p", container(json!({"sh": "echo up; exec sleep 1000"})));
    node.wait_for_log("p", "main", "up");
    let pid = keeper(&node);
    assert_eq!((status_field(pid, "Threads"), status_field(pid, "NSsid")), ("1".into(), pid.to_string()));
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let own = |line: &str| line.contains(node.cgroup_parent()) && line.ends_with("/keeper");
    // The list also has the v1 trees that are mounted elsewhere, or nowhere.
    let joinable = |line: &&str| {
        let tree = line.split(':').nth(1).unwrap().trim_start_matches("name=");
        tree.is_empty() || (!tree.contains("cpuset") && fs::exists(format!("/sys/fs/cgroup/{tree}/tasks")).unwrap())
    };
    assert!(cgroups.lines().filter(joinable).all(own), "{cgroups}");
    wait_until("three seconds without a wake-up", || {
        let before = status_field(pid, "voluntary_ctxt_switches");
        std::thread::sleep(std::time::Duration::from_secs(3));
        status_field(pid, "voluntary_ctxt_switches") == before && status_field(pid, "State").starts_with('S')
    });
}

#[test]
fn a_flood_stays_within_its_quota_and_a_full_disk_stalls_nobody() {
    let mut node = TestNode::new();
    let logs = node.files().join("logs");
    fs::create_dir(&logs).unwrap();
    node.inside(|| mount("tmpfs", &logs, "tmpfs", MountFlags::empty(), c"size=2m").unwrap());
    let flags =
        ["--container-log-max-size=64Ki", "--container-log-max-files=3", &format!("--log-dir={}", logs.display())];
    node.flags.extend(flags.map(String::from));
    node.start();
    node.add_pod("flood", container(json!({"command": ["yes", "flooding the log"]})));
    let id = id_of(&node, "flood");
    let long = node.run_pod("long", container(json!({"sh": "head -c 40000 /dev/zero | tr '\\0' x; echo"})));
    assert!(long == "x".repeat(40000) + "\n");
    let path = PathBuf::from(record(&node, &id)["start"]["log"].as_str().unwrap());
    wait_until("rotation", || node.inside(|| path.with_extension("log.2").exists()));
    let sizes: Vec<_> = node.inside(|| {
        let entries = fs::read_dir(path.parent().unwrap()).unwrap();
        entries
            .filter_map(|entry| Some((entry.as_ref().ok()?.file_name(), entry.ok()?.metadata().ok()?.len())))
            .collect()
    });
    let allowed = |name: &std::ffi::OsString| ["0.log", "0.log.1", "0.log.2"].iter().any(|known| name == known);
    assert!(sizes.iter().all(|(name, size)| allowed(name) && *size <= 65536), "{sizes:?}");
    node.remove_pod("flood");

    node.add_pod("p", container(json!({"sh": "exec sleep 1000"})));
    id_of(&node, "p");
    node.inside(|| fs::write(logs.join("filler"), vec![0; 4 << 20]).unwrap_err());
    node.exec("p", "main", "seq 200000 >/proc/1/fd/1").success();
    node.inside(|| fs::remove_file(logs.join("filler")).unwrap());
    node.exec("p", "main", "echo again >/proc/1/fd/1").success();
    let log = node.wait_for_log("p", "main", "again\n");
    assert!(log.lines().all(|line| line == "again" || line.parse::<u32>().is_ok()), "a record is garbled");
    node.remove_pod("p");
    node.inside(|| unmount(&logs, UnmountFlags::DETACH).unwrap());
}

#[test]
fn attach_passes_all_output_and_closes_input_only_once_asked() {
    let node = TestNode::started();
    let main = json!({"sh": "cat; seq 300000; exit 3", "stdin": true, "stdinOnce": true});
    node.add_pod("once", json!({"restartPolicy": "Never", "containers": [main]}));
    let (socket, reply, mut streams) = ask(&node, &session("Attach", &id_of(&node, "once"), &[], true, false));
    assert_eq!(reply["passed"], json!(["Stdout", "Stderr", "Stdin"]));
    streams.pop().unwrap().write_all(b"0\n").unwrap();
    let mut output = String::new();
    streams[0].read_to_string(&mut output).unwrap();
    assert!(output == (0..=300_000).map(|number| format!("{number}\n")).collect::<String>());
    assert_eq!(last_reply(socket)["code"], 3);

    node.add_pod("open", container(json!({"command": ["cat"], "stdin": true})));
    let id = id_of(&node, "open");
    for line in ["one\n", "two\n"] {
        ask(&node, &session("Attach", &id, &[], true, false)).2[2].write_all(line.as_bytes()).unwrap();
        node.wait_for_log("open", "main", line);
    }
    assert_eq!(id_of(&node, "open"), id);
}

#[test]
fn a_client_that_stops_reading_is_dropped_and_stalls_no_other_pod() {
    let node = TestNode::started();
    node.add_pod("p", container(json!({"sh": "read x; seq 100000; echo through; exec sleep 1000", "stdin": true})));
    let (socket, _, mut streams) = ask(&node, &session("Attach", &id_of(&node, "p"), &[], true, false));
    streams[2].write_all(b"go\n").unwrap();
    assert_eq!(node.run_pod("other", container(json!({"sh": "echo fine"}))), "fine\n");
    assert_says(last_reply(socket)["error"].as_str().unwrap(), &["stopped reading"]);
    assert_eq!(node.wait_for_log("p", "main", "through").lines().count(), 100_001);
}

#[test]
fn an_exec_gets_a_terminal_and_dies_with_its_client() {
    let node = TestNode::started();
    node.add_pod("p", container(json!({"sh": "exec sleep 1000", "securityContext": {"runAsUser": 7}})));
    let id = id_of(&node, "p");
    let script = "stty -echo; echo $(tty) $TERM $(stat -c %u $(tty)); read x; stty size; exit 5";
    let (socket, reply, mut streams) = ask(&node, &session("Exec", &id, &["sh", "-c", script], true, true));
    assert_eq!(reply["passed"], json!(["Stdin", "Stdout", "Terminal"]));
    let terminal = streams.pop().unwrap();
    rustix::io::ioctl_fionbio(&terminal, false).unwrap();
    let mut lines = BufReader::new(&streams[1]).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "/dev/pts/0 xterm 7");
    let size = rustix::termios::Winsize { ws_row: 24, ws_col: 99, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(&terminal, size).unwrap();
    (&streams[0]).write_all(b"\n").unwrap();
    assert_eq!(lines.next().unwrap(), "24 99");
    assert_eq!(last_reply(socket)["code"], 5);

    let abandoned = ask(&node, &session("Exec", &id, &["sh", "-c", "sleep 1000 & sleep 1000"], false, false));
    wait_until("the exec to fork", || node.processes().len() >= 5);
    drop(abandoned);
    wait_until("the exec's process group to die", || node.processes().len() == 3);
    assert_says(
        ask(&node, &session("Exec", &id, &["nonesuch"], false, false)).1["error"].as_str().unwrap(),
        &["nonesuch"],
    );
}

#[test]
fn a_thousand_launches_beside_pulls_neither_hang_nor_leak() {
    let node = TestNode::started();
    node.add_pod("p", container(json!({"sh": "exec sleep 1000"})));
    let id = id_of(&node, "p");
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", keeper(&node))).unwrap().count();
    let before = descriptors();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..5 {
                let name = format!("image{number}");
                let image = Image::base().layer(Layer::new().file("own", 0o644, &name));
                let registry = Registry::start(&node, &image, Mood::Willing);
                let main = |n| json!({"name": format!("c{n}"), "image": NAME, "imagePullPolicy": "Always", "command": ["true"]});
                node.add_pod(&name, json!({"restartPolicy": "Never", "containers": (0..10).map(main).collect::<Vec<_>>()}));
                node.wait_for_phase(&name, "Succeeded");
                drop(registry);
                node.remove_pod(&name);
            }
        });
        for _ in 0..950 {
            let (mut socket, mut replies) = (connect(&node), String::new());
            writeln!(socket, "{}", session("Exec", &id, &["true"], false, false)).unwrap();
            let mut reader = BufReader::new(socket);
            (0..2).for_each(|_| assert_ne!(reader.read_line(&mut replies).unwrap(), 0));
            assert_says(&replies, &["\"code\":0"]);
        }
    });
    wait_until("the keeper to close what it opened", || descriptors() <= before + 1);
}

#[test]
fn a_pod_costs_the_keeper_little_memory() {
    let node = TestNode::started();
    let mut started = 0;
    let own_kib = [1, 10, 50].map(|pods| {
        let names: Vec<_> = (std::mem::replace(&mut started, pods)..pods).map(|number| format!("p{number}")).collect();
        names.iter().for_each(|name| node.add_pod(name, container(json!({"sh": "echo up; exec sleep 1000"}))));
        wait_until("the pods to run", || {
            node.pods().iter().filter(|pod| pod["status"]["phase"] == "Running").count() == pods
        });
        // Code is left out: its share depends on how many other processes run the same file.
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", keeper(&node))).unwrap();
        let line = rollup.lines().find_map(|line| line.strip_prefix("Pss_Anon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    });
    println!("the keeper's own memory at 1, 10 and 50 pods: {own_kib:?} KiB");
    assert!(own_kib[2] <= own_kib[0] + 49 * 8, "more than 8 KiB a pod: {own_kib:?}");
}
