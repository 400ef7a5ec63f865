//! How a container's mounts and the machine's bear on each other, and what they are mounted on.

use std::fs;
use std::path::Path;

use rustix::fs::inotify;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::{Process, TestNode, wait_until};
use crate::runtime::{assert_says, container, host_path, observe, refusal};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[test]
fn mounts_cross_only_when_asked_and_read_only_keeps_other_flags() {
    let node = TestNode::started();
    let (shared, private) = (node.files().join("shared"), node.files().join("private"));
    let tmpfs = |dir: &Path| {
        fs::create_dir(dir).unwrap();
        mount("tmpfs", dir, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None).unwrap();
    };
    node.inside(|| {
        [&shared, &shared.join("early"), &private].into_iter().for_each(|dir| tmpfs(dir));
        mount_change(&shared, MountPropagationFlags::SHARED).unwrap();
        mount_change(&private, MountPropagationFlags::PRIVATE).unwrap();
    });
    let table = || {
        let all = node.inside(|| fs::read_to_string("/proc/thread-self/mounts").unwrap());
        all.lines().filter(|line| !line.contains("/state/run")).map(String::from).collect::<Vec<_>>()
    };
    let before = table();
    let spec = |source: &Path, mounts: Value| {
        let main =
            json!({"sh": "echo up; exec sleep 1000", "securityContext": {"privileged": true}, "volumeMounts": mounts});
        json!({"volumes": [host_path("v", source)], "containers": [main]})
    };
    let mounts = json!([
        {"name": "v", "mountPath": "/none"},
        {"name": "v", "mountPath": "/in", "mountPropagation": "HostToContainer"},
        {"name": "v", "mountPath": "/both", "mountPropagation": "Bidirectional"},
        {"name": "v", "mountPath": "/ro", "readOnly": true},
        {"name": "v", "mountPath": "/all", "readOnly": true, "recursiveReadOnly": "Enabled"},
    ]);
    node.add_pod("p", spec(&shared, mounts));
    node.wait_for_log("p", "main", "up");
    let run = |script: &str| node.exec("p", "main", script).success();
    run("for d in /none/a /in/b /own; do mkdir $d && mount -t tmpfs none $d || exit; done");
    // A copy of one of the real machine's mounts goes whenever its owner removes the mount point.
    let ours = |line: &&String| line.contains(node.files().to_str().unwrap());
    let after = table();
    assert!(after.iter().all(|line| before.contains(line)), "{after:#?}");
    assert!(after.iter().filter(ours).eq(before.iter().filter(ours)), "{after:#?}");
    let writes = "for d in /ro /ro/early /all /all/early; do touch $d/x 2>&1 | grep -c Read-only; done; true";
    assert_eq!(run(writes), "1\n0\n1\n1\n");
    assert_says(&run("grep ' /ro ' /proc/mounts"), &["ro,nosuid,nodev"]);
    node.inside(|| tmpfs(&shared.join("late")));
    assert_eq!(run("grep -o '/[a-z]*/late' /proc/mounts | sort"), "/both/late\n/in/late\n");
    run("mkdir /both/c && mount -t tmpfs none /both/c && echo back >/both/c/mark");
    assert_eq!(node.inside(|| fs::read_to_string(shared.join("c/mark")).unwrap()), "back\n");
    let mounts = json!([{"name": "v", "mountPath": "/both", "mountPropagation": "Bidirectional"}]);
    assert_says(&refusal(&node, "q", spec(&private, mounts)), &["CreateContainerError", "not a shared mount"]);
    node.inside(|| [&shared, &private].map(|dir| unmount(dir, UnmountFlags::DETACH).unwrap()));
}

#[test]
fn a_mount_that_one_volume_passes_to_the_machine_does_not_cover_the_next() {
    let node = TestNode::started();
    let shared = node.files().join("shared");
    node.inside(|| {
        fs::create_dir(&shared).unwrap();
        mount("tmpfs", &shared, "tmpfs", MountFlags::empty(), None).unwrap();
        mount_change(&shared, MountPropagationFlags::SHARED).unwrap();
        fs::create_dir(shared.join("b")).unwrap();
    });
    let mounts = json!([
        {"name": "outer", "mountPath": "/a", "mountPropagation": "Bidirectional"},
        {"name": "inner", "mountPath": "/a/b"},
        {"name": "inner", "mountPath": "/c/none", "readOnly": true},
        {"name": "inner", "mountPath": "/c/in", "readOnly": true, "mountPropagation": "HostToContainer"},
    ]);
    let main = json!({"securityContext": {"privileged": true}, "volumeMounts": mounts});
    let volumes = [host_path("outer", &shared), host_path("inner", &shared.join("b"))];
    let script = "touch /c/none/x /c/in/x 2>&1 | grep -c Read-only";
    assert_eq!(observe(&node, "p", json!({"volumes": volumes, "containers": [main]}), script), "2\n");
    node.inside(|| unmount(&shared, UnmountFlags::DETACH).unwrap());
}

/// snapd keeps such pins in `/run`, which agents that watch a node mount.
#[test]
fn a_volume_may_have_a_mount_namespace_pinned_in_it() {
    let node = TestNode::started();
    let (shared, pins) = (node.files().join("shared"), node.files().join("shared/pins"));
    node.inside(|| {
        for (dir, propagation) in [(&shared, MountPropagationFlags::SHARED), (&pins, MountPropagationFlags::PRIVATE)] {
            fs::create_dir(dir).unwrap();
            mount("tmpfs", dir, "tmpfs", MountFlags::empty(), None).unwrap();
            mount_change(dir, propagation).unwrap();
        }
        fs::write(pins.join("pin"), "").unwrap();
    });
    let pin = format!("--mount={}/pin", pins.display());
    Process::spawn(node.program("unshare").args([&pin, "true"])).wait().success();
    let mounts = json!([
        {"name": "v", "mountPath": "/none"},
        {"name": "v", "mountPath": "/in", "mountPropagation": "HostToContainer"},
        {"name": "v", "mountPath": "/both", "mountPropagation": "Bidirectional"},
    ]);
    let main = json!({"securityContext": {"privileged": true}, "volumeMounts": mounts});
    let spec = json!({"volumes": [host_path("v", &shared)], "containers": [main]});
    assert_eq!(observe(&node, "p", spec, "echo /*/pins/pin"), "/both/pins/pin /in/pins/pin /none/pins/pin\n");
    let run = |script: &str| node.exec("p", "main", script).success();
    run("for d in /none/a /in/b /both/c; do mkdir $d && mount -t tmpfs none $d || exit; done");
    assert_eq!(run("grep -o '/[a-z]*/c ' /proc/mounts | sort"), "/both/c \n/in/c \n");
    let table = node.inside(|| fs::read_to_string("/proc/thread-self/mounts").unwrap());
    let below = format!("{}/", shared.display());
    let points = table.lines().filter_map(|line| line.split(' ').nth(1)?.strip_prefix(&below));
    assert_eq!(points.collect::<Vec<_>>(), ["pins", "pins/pin", "c"]);
    node.inside(|| unmount(&shared, UnmountFlags::DETACH).unwrap());
}

/// Programs find the mount that holds a path by taking the last line that matches.
#[test]
fn the_mount_table_lists_each_mount_after_the_one_that_it_is_on() {
    let node = TestNode::started();
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v/inner"}, {"name": "v", "mountPath": "/v"}]});
    let spec = json!({"volumes": [{"name": "v", "emptyDir": {}}], "containers": [main]});
    let table = observe(&node, "p", spec, "cut -d' ' -f1,2,5 /proc/self/mountinfo");
    let lines: Vec<Vec<&str>> = table.lines().map(|line| line.split(' ').collect()).collect();
    assert!(lines[0][2] == "/" && lines.iter().any(|line| line[2] == "/v/inner"), "{table}");
    for (place, line) in lines.iter().enumerate().skip(1) {
        assert!(lines[..place].iter().any(|earlier| earlier[0] == line[1]), "{line:?} in {table}");
    }
}

/// The keeper's blank namespace must be no snapshot of the machine's mounts.
#[test]
fn a_disk_can_be_swapped_under_a_running_keeper() {
    let mut node = TestNode::new();
    let disk = node.files().join("disk");
    fs::create_dir(&disk).unwrap();
    let insert = |node: &TestNode, label: &str| {
        node.inside(|| {
            mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), None).unwrap();
            fs::write(disk.join("label"), label).unwrap();
        });
    };
    insert(&node, "old\n");
    let watch = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    node.inside(|| inotify::add_watch(&watch, &disk, inotify::WatchFlags::DELETE_SELF).unwrap());
    node.start();
    observe(&node, "first", container(json!({})), "true");
    node.inside(|| unmount(&disk, UnmountFlags::empty()).unwrap());
    // The event comes only once no namespace has the file system.
    wait_until("the old disk to be let go", || rustix::io::read(&watch, &mut [0; 256]).is_ok());
    insert(&node, "new\n");
    let main = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let spec = json!({"volumes": [host_path("v", &disk)], "containers": [main]});
    assert_eq!(observe(&node, "second", spec, "cat /v/label"), "new\n");
    node.inside(|| unmount(&disk, UnmountFlags::DETACH).unwrap());
}

/// A service with `PrivateTmp` follows the machine's mounts, and a sandbox keeps those that it found as it started.
#[test]
fn other_mount_namespaces_neither_keep_a_pods_mounts_nor_hold_up_its_removal() {
    let node = TestNode::started();
    let ram = json!({"name": "ram", "emptyDir": {"medium": "Memory"}});
    let main = json!({"sh": "echo up; exec sleep 1000", "volumeMounts": [{"name": "ram", "mountPath": "/ram"}]});
    node.add_pod("p", json!({"volumes": [ram], "containers": [main]}));
    node.wait_for_log("p", "main", "up");
    let bystanders = ["slave", "private"].map(|propagation| {
        let mut command = node.program("unshare");
        command.args(["--mount", "--propagation", propagation, "sh", "-c", "echo up; exec sleep 1000"]);
        let process = Process::spawn(&mut command);
        wait_until("a new mount namespace", || process.stdout() == "up\n");
        process
    });
    let state = format!("{}/", node.state_dir().display());
    let pods_mounts = |process: &Process| {
        let table = fs::read_to_string(format!("/proc/{}/mounts", process.pid())).unwrap();
        table.lines().filter(|line| line.contains(&state) && !line.contains("/state/run ")).count()
    };
    assert!(bystanders.iter().all(|process| pods_mounts(process) >= 5), "three namespaces, shm and the volume");
    node.remove_pod("p");
    wait_until("the copies to go", || bystanders.iter().all(|process| pods_mounts(process) == 0));
}

/// A pod with an empty directory at each of `paths`.
fn mounting(image: &str, paths: &[&str]) -> Value {
    let mounts: Vec<_> = paths.iter().map(|path| json!({"name": "v", "mountPath": path})).collect();
    let main = json!({"image": image, "imagePullPolicy": "Never", "volumeMounts": mounts});
    json!({"automountServiceAccountToken": false, "volumes": [{"name": "v", "emptyDir": {}}], "containers": [main]})
}

#[test]
fn the_usual_mount_points_are_not_written_to_a_containers_layer() {
    let node = TestNode::started();
    node.import("base:latest", &Image::base());
    let script = format!("grep -c ' {TOKEN} \\| /etc/hosts ' /proc/mounts");
    assert_eq!(observe(&node, "p", mounting("base", &[TOKEN, "/unusual"]), &script), "2\n");
    let mut find = node.program("find");
    find.arg(node.state_dir().join("pods")).args(["-path", "*/root/root/*", "-printf", "%f\n"]);
    assert_eq!(Process::spawn(&mut find).wait().success(), "unusual\n");
}

#[test]
fn ready_made_mount_points_hide_nothing_and_add_nothing() {
    let node = TestNode::started();
    node.import("base:latest", &Image::base());
    let linked = Layer::new().dir("run", 0o755).dir("var", 0o751).symlink("var/run", "../run");
    node.import("linked:latest", &Image::base().layer(linked));
    let script = "grep -o ' [^ ]*serviceaccount' /proc/mounts; ls -ld /var | cut -c1-10";
    let seen = observe(&node, "linked", mounting("linked", &[TOKEN]), script);
    assert_eq!(seen, " /run/secrets/kubernetes.io/serviceaccount\ndrwxr-x--x\n");
    assert_eq!(observe(&node, "bare", mounting("base", &[]), "[ -e /var ] || echo none"), "none\n");
    assert_eq!(observe(&node, "odd", mounting("base", &["/etc/hosts"]), "[ -d /etc/hosts ] && echo dir"), "dir\n");
}

#[test]
fn containers_start_however_the_ready_made_mount_points_are_damaged() {
    let node = TestNode::started();
    node.import("base:latest", &Image::base());
    let starts = |name| assert_eq!(observe(&node, name, mounting("base", &[]), "ls -d /proc/1"), "/proc/1\n");
    starts("first");
    node.remove_pod("first");
    let layers = node.state_dir().join("mount-points");
    let proc = fs::read_dir(&layers).unwrap().next().unwrap().unwrap().path().join("proc");
    fs::remove_dir(&proc).unwrap();
    std::os::unix::fs::symlink("sys", &proc).unwrap();
    starts("second");
    fs::remove_dir_all(&layers).unwrap();
    fs::write(&layers, "").unwrap();
    starts("third");
}
