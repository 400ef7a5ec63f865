//! Limits, device rules and emptying, on the machine's cgroups and on a v2 tree alone.

use std::fs;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use serde_json::json;

use crate::harness::{Process, TestNode, container_status, wait_until};
use crate::runtime::{assert_says, container, observe};

/// A node that sees only cgroup v2. On a machine that uses v1, that tree has no controllers.
pub fn node_on_v2() -> TestNode {
    let mut node = TestNode::new();
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let tree = table.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, "cgroup2", ..] if point.starts_with("/sys/") => Some(point),
        _ => None,
    });
    let tree = tree.expect("the machine has no cgroup v2 mount");
    node.inside(|| mount_bind(tree, "/sys/fs/cgroup").unwrap());
    node.start();
    node
}

/// Makes a node for the loop control device, and opens it without reading or writing.
const DEVICES: &str = "echo >/dev/null && head -c3 /dev/zero | wc -c; rm -f /dev/own; mknod /dev/own c 10 237 && echo made; \
    (: </dev/own) 2>&1 | grep -c 'not permitted'; rm -f /dev/own; mknod /dev/own b 1 3; (: </dev/own) 2>&1 | grep -c 'not permitted'";

#[test]
fn only_the_standard_devices_open_unless_privileged() {
    for node in [TestNode::started(), node_on_v2()] {
        assert_eq!(observe(&node, "plain", container(json!({})), DEVICES), "3\nmade\n1\n1\n");
        // A kernel with no tun driver refuses in other words.
        let tun = "mknod /dev/tun c 10 200; head -c 0 /dev/tun 2>&1 | grep -c 'not permitted'";
        assert_eq!(node.exec("plain", "main", tun).stdout, "0\n");
        let privileged = container(json!({"securityContext": {"privileged": true}}));
        assert_eq!(observe(&node, "privileged", privileged, DEVICES), "3\nmade\n0\n0\n");
        assert_eq!(node.exec("privileged", "main", "stat -c %t:%T /dev/kmsg").success(), "1:b\n");
    }
}

#[test]
fn a_process_is_in_its_cgroup_from_its_first_instruction() {
    for node in [TestNode::started(), node_on_v2()] {
        let script = "cd /sys/fs/cgroup; [ -e cgroup.procs ] || cd pids; grep -cx $$ cgroup.procs; \
            cut -d: -f3 /proc/self/cgroup | sort -u; stat -c %a .";
        assert_eq!(observe(&node, "p", container(json!({})), script), "1\n/\n755\n");
    }
}

/// Raspberry Pi OS boots with it off.
fn machine_has_memory_controller() -> bool {
    let on_v2 = |root| fs::read_to_string(format!("{root}/cgroup.controllers")).is_ok_and(|all| all.contains("memory"));
    fs::exists("/sys/fs/cgroup/memory/tasks").unwrap() || on_v2("/sys/fs/cgroup") || on_v2("/sys/fs/cgroup/unified")
}

/// Outgrows its memory limit once the node's `files` has one called `go`.
fn add_hog(node: &TestNode) {
    let main = json!({
        "sh": "echo up; until [ -e /ctl/go ]; do sleep 0.05; done; exec dd if=/dev/zero of=/dev/null bs=64M count=1",
        "resources": {"limits": {"memory": "16Mi"}},
        "volumeMounts": [{"name": "ctl", "mountPath": "/ctl"}],
    });
    let volume = json!({"name": "ctl", "hostPath": {"path": node.files()}});
    node.add_pod("hog", json!({"restartPolicy": "Never", "volumes": [volume], "containers": [main]}));
    node.wait_for_log("hog", "main", "up");
}

#[test]
fn a_memory_limit_kills_even_while_the_agent_is_down_or_is_said_to_be_unenforced() {
    let mut node = TestNode::started();
    add_hog(&node);
    let (phase, reason, code) = if machine_has_memory_controller() {
        ("Failed", "OOMKilled", 137)
    } else {
        node.wait_for_event("LimitNotEnforced", "cgroup_enable=memory");
        ("Succeeded", "Completed", 0)
    };
    node.kill();
    fs::write(node.files().join("go"), "").unwrap();
    wait_until("only the keeper to be left", || node.processes().len() == 1);
    node.start();
    let pod = node.wait_for_phase("hog", phase);
    let end = &container_status(&pod, "main")["state"]["terminated"];
    assert_eq!((&end["reason"], &end["exitCode"]), (&json!(reason), &json!(code)));
}

#[test]
fn a_guaranteed_pod_gets_as_low_an_oom_score_as_the_node_may_give() {
    let node = TestNode::started();
    let mut trial = node.program("sh");
    let allowed = Process::spawn(trial.args(["-c", "echo -997 >/proc/self/oom_score_adj"])).wait().code == 0;
    let spec = container(json!({"resources": {"limits": {"cpu": "500m", "memory": "32Mi"}}}));
    assert_eq!(observe(&node, "p", spec, "cat /proc/self/oom_score_adj"), if allowed { "-997\n" } else { "0\n" });
}

#[test]
fn a_process_above_the_nodes_cgroup_is_named_as_what_keeps_limits_from_it() {
    // Either v2 lacks the controller, or a process in the parent cgroup keeps it from being handed down.
    let mut node = node_on_v2();
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    let parent = format!("/sys/fs/cgroup/{}", node.cgroup_parent());
    let squat = format!(
        "mkdir -p {parent}; for c in $(cat {parent}/cgroup.subtree_control); do echo -$c >{parent}/cgroup.subtree_control; done; \
         echo $$ >{parent}/cgroup.procs; exec \"$@\""
    );
    let agent = node.agent_command();
    let mut command = node.program("sh");
    command.args(["-c", &squat, "sh"]).args(agent.get_args().skip_while(|argument| *argument != node.binary));
    node.start_with(&mut command);
    add_hog(&node);
    fs::write(node.files().join("go"), "").unwrap();
    node.wait_for_phase("hog", "Succeeded");
    node.wait_for_event("LimitNotEnforced", &format!("Move the processes in {parent}"));
}

#[test]
fn without_cgroups_the_agent_says_how_to_mount_them() {
    let node = TestNode::new();
    node.inside(|| mount("tmpfs", "/sys/fs/cgroup", "tmpfs", MountFlags::empty(), None).unwrap());
    let said = Process::spawn(&mut node.agent_command()).wait().failure();
    assert_says(&said, &["mount -t cgroup2"]);
    node.inside(|| unmount("/sys/fs/cgroup", UnmountFlags::DETACH).unwrap());
}

#[test]
fn an_exit_empties_the_cgroup_even_in_the_machines_pid_namespace() {
    for node in [TestNode::started(), node_on_v2()] {
        let script =
            "for n in 1 2 3; do (while :; do sleep 1000 & sleep 0.01; done) 2>/dev/null & done; sleep 0.2; printf last";
        assert_eq!(node.run_pod("p", json!({"hostPID": true, "containers": [{"sh": script}]})), "last");
        assert_eq!(node.processes().len(), 2, "only the agent and the keeper");
    }
}
