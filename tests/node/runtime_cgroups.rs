//! Limits, device rules and emptying, on the machine's cgroups and on a v2 tree alone.

use std::fs;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use serde_json::json;

use crate::harness::{TestNode, container_status};
use crate::runtime::{assert_says, container, observe};

/// A node that sees only cgroup v2. On a machine that uses v1, that tree has no controllers.
fn node_on_v2() -> TestNode {
    let mut node = TestNode::new();
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let tree = table.lines().find_map(|line| line.strip_prefix("cgroup2 ").filter(|rest| rest.starts_with("/sys/")));
    let tree = tree.expect("the machine has no cgroup v2 mount").split(' ').next().unwrap();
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
        let privileged = container(json!({"securityContext": {"privileged": true}}));
        assert_eq!(observe(&node, "privileged", privileged, DEVICES), "3\nmade\n0\n0\n");
        assert_eq!(node.exec("privileged", "main", "stat -c %t:%T /dev/kmsg").success(), "1:b\n");
    }
}

#[test]
fn a_process_is_in_its_cgroup_from_its_first_instruction() {
    for node in [TestNode::started(), node_on_v2()] {
        let script = "cd /sys/fs/cgroup; [ -e cgroup.procs ] || cd pids; grep -cx $$ cgroup.procs; \
            cut -d: -f3 /proc/self/cgroup | sort -u";
        assert_eq!(observe(&node, "p", container(json!({})), script), "1\n/\n");
    }
}

#[test]
fn a_memory_limit_kills_or_is_said_to_be_unenforced() {
    let hog = json!({"restartPolicy": "Never", "containers": [{
        "command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"],
        "resources": {"limits": {"memory": "16Mi"}},
    }]});
    let node = TestNode::started();
    node.add_pod("hog", hog.clone());
    let pod = node.wait_for_phase("hog", "Failed");
    let end = &container_status(&pod, "main")["state"]["terminated"];
    assert_eq!((&end["reason"], &end["exitCode"]), (&json!("OOMKilled"), &json!(137)));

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
    node.add_pod("hog", hog);
    node.wait_for_phase("hog", "Succeeded");
    node.wait_for_event("LimitNotEnforced", &format!("Move the processes in {parent}"));
}

#[test]
fn without_cgroups_the_agent_says_how_to_mount_them() {
    let node = TestNode::new();
    node.inside(|| mount("tmpfs", "/sys/fs/cgroup", "tmpfs", MountFlags::empty(), None).unwrap());
    let said = crate::harness::Process::spawn(&mut node.agent_command()).wait().failure();
    assert_says(&said, &["mount -t cgroup2"]);
    node.inside(|| unmount("/sys/fs/cgroup", UnmountFlags::DETACH).unwrap());
}

#[test]
fn an_exit_empties_the_cgroup_even_in_the_machines_pid_namespace() {
    for node in [TestNode::started(), node_on_v2()] {
        let script = "for n in 1 2 3; do (while :; do sleep 1000 & sleep 0.01; done) & done; sleep 0.2; printf last";
        assert_eq!(node.run_pod("p", json!({"hostPID": true, "containers": [{"sh": script}]})), "last");
        assert_eq!(node.processes().len(), 2, "only the agent and the keeper");
    }
}
