//! Low memory, full disks and pods that take too much. Each hog is bounded by a cgroup or a disk of the test's own.
//!
//! An agent checks as it starts, so most tests restart it and need not wait for its 20 s timer.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::registry::{Mood, NAME, Registry};
use crate::harness::{Process, TestNode, container_status, eventually, wait_until};

const IDLE: &str = "exec sleep 1000";

fn with_flags(flags: &[&str]) -> TestNode {
    let mut node = TestNode::new();
    node.flags.extend(flags.iter().map(ToString::to_string));
    node
}

/// A started node whose state folder and logs are on a file system of 32 MiB.
fn on_small_disk(flags: &[&str]) -> TestNode {
    let mut node = with_flags(flags);
    node.shell("mkdir $0 && mount -t tmpfs -o size=32m,nr_inodes=2000 disk $0");
    node.start();
    wait_for_reserve(&node);
    node
}

fn wait_for_reserve(node: &TestNode) {
    wait_until("the reserve", || node.inside(|| node.state_dir().join("reserve/0").exists()));
}

fn remove_disk(mut node: TestNode) {
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    node.shell("umount $0");
}

fn fill_disk(node: &TestNode) {
    // A tmpfs makes folders without blocks, so its inodes must go too.
    let script = "mkdir -p $0/filler; cd $0/filler; cat /dev/zero >> bytes; while true > $$.$((i += 1)); do :; done";
    node.shell(script);
}

fn check_now(node: &mut TestNode) {
    node.kill();
    node.start();
}

fn pods_of(node: &TestNode, app: &str) -> Vec<Value> {
    node.pods().into_iter().filter(|pod| pod["metadata"]["labels"]["app"] == app).collect()
}

#[track_caller]
fn status_in(node: &TestNode, app: &str, phase: &str) -> Value {
    eventually(&format!("a pod of {app} that is {phase}"), || {
        let all = Vec::from_iter(pods_of(node, app).into_iter().map(|pod| pod["status"].clone()));
        all.iter().find(|status| status["phase"] == phase).cloned().ok_or_else(|| format!("{:#}", json!(all)))
    })
}

/// Waits until the pod has printed `ready`.
#[track_caller]
fn wait_for_ready(node: &TestNode, app: &str) {
    status_in(node, app, "Running");
    let name = pods_of(node, app)[0]["metadata"]["name"].as_str().unwrap().to_owned();
    wait_until(app, || node.coracle(&["logs", &name]).stdout.contains("ready"));
}

/// The message, and whether the pod has the `DisruptionTarget` condition.
#[track_caller]
fn evicted(node: &TestNode, app: &str) -> (String, bool) {
    let status = status_in(node, app, "Failed");
    assert_eq!(status["reason"], "Evicted", "{status:#}");
    let disruption = status["conditions"].as_array().into_iter().flatten().find(|it| it["type"] == "DisruptionTarget");
    assert!(disruption.is_none_or(|it| it["reason"] == "TerminationByKubelet" && it["message"] == status["message"]));
    (status["message"].as_str().unwrap().to_owned(), disruption.is_some())
}

fn running(script: &str) -> Value {
    json!({"containers": [{"sh": script}]})
}

fn writing(path: &str, mib: u32) -> String {
    format!("head -c {mib}M /dev/zero > {path}; echo ready; {IDLE}")
}

/// Makes the test's own cgroup, above the node's, and gives the folder that has this controller's files.
fn own_cgroup(node: &TestNode, controller: &str) -> (PathBuf, bool) {
    let root = Path::new("/sys/fs/cgroup");
    let v1 = root.join(controller).is_dir();
    if !v1 {
        fs::write(root.join("cgroup.subtree_control"), format!("+{controller}")).unwrap();
    }
    let dir = if v1 { root.join(controller) } else { root.into() }.join(node.cgroup_parent());
    fs::create_dir_all(&dir).unwrap();
    (dir, v1)
}

/// A node that leaves its pods 260 MiB, inside a cgroup that holds them to 500 MiB if coracle fails to.
fn with_little_memory(flags: &[&str]) -> TestNode {
    let info = fs::read_to_string("/proc/meminfo").unwrap();
    let total_kib: u64 = info.split_whitespace().nth(1).unwrap().parse().unwrap();
    let mut node = with_flags(flags);
    node.flags.push(format!("--system-reserved=memory={}Ki", total_kib - (260 << 10)));
    let (dir, v1) = own_cgroup(&node, "memory");
    fs::write(dir.join(if v1 { "memory.limit_in_bytes" } else { "memory.max" }), "500M").unwrap();
    node
}

#[test]
fn low_memory_evicts_the_pod_furthest_beyond_its_request_and_keeps_new_ones_out() {
    let mut node = with_little_memory(&["--eviction-hard=memory.available<115Mi"]);
    node.start();
    // `/dev/shm` is memory that the pod is charged for.
    let mut modest = running(&writing("/dev/shm/a", 60));
    modest["containers"][0]["resources"] = json!({"requests": {"memory": "80Mi"}});
    node.add_pod("static", running(&writing("/dev/shm/a", 50)));
    node.add_workload("Job", "modest", modest);
    node.add_workload("Job", "small", running(&writing("/dev/shm/a", 1)));
    node.wait_for_log("static", "main", "ready");
    wait_for_ready(&node, "modest");
    wait_for_ready(&node, "small");
    node.add_workload("Deployment", "greedy", running(&writing("/dev/shm/a", 45)));

    // Its ReplicaSet deletes the failed pod at once, so only events tell of it.
    node.wait_for_event("Evicted", "The node was low on resource: memory. Threshold quantity: 115Mi, available: ");
    node.wait_for_event("Evicted", ", request is 0, has larger consumption of memory.");
    node.wait_for_event("FailedPod", "Removing pod greedy-");
    node.wait_for_event("EvictionThresholdMet", "Attempting to reclaim memory");
    node.wait_for_event("NodeHasInsufficientMemory", "");
    node.wait_for_event("FailedScheduling", "untolerated taint {node.kubernetes.io/memory-pressure: }");
    let mut bound = running(IDLE);
    bound["nodeName"] = "test".into();
    node.add_workload("Job", "bound", bound);
    assert_eq!(evicted(&node, "bound").0, "Pod was rejected: The node had condition: [MemoryPressure]. ");
    node.add_pod("late", running(IDLE));
    node.wait_for_phase("late", "Running");
    node.wait_for_phase("static", "Running");
    status_in(&node, "modest", "Running");
    status_in(&node, "small", "Running");
}

#[test]
fn a_soft_threshold_from_a_kubelet_configuration_grants_a_grace_period() {
    let mut node = TestNode::started();
    let trace = node.files().join("trace");
    let script = "trap 'sleep 4; echo done > /host/trace; exit' TERM; echo ready; sleep 1000 & wait";
    let spec = json!({
        "terminationGracePeriodSeconds": 100,
        "volumes": [{"name": "host", "hostPath": {"path": node.files()}}],
        "containers": [{"sh": script, "volumeMounts": [{"name": "host", "mountPath": "/host"}]}],
    });
    node.add_workload("Job", "slow", spec);
    wait_for_ready(&node, "slow");
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "evictionMaxPodGracePeriod": 90,
        "evictionSoft": {"pid.available": "1G"}, "evictionSoftGracePeriod": {"pid.available": "0s"},
    });
    fs::write(node.files().join("config"), config.to_string()).unwrap();
    node.flags.push(format!("--config={}", node.files().join("config").display()));
    check_now(&mut node);
    assert!(evicted(&node, "slow").0.starts_with("The node was low on resource: pids. "));
    assert_eq!(fs::read_to_string(trace).unwrap(), "done\n");
    node.wait_for_event("NodeHasInsufficientPID", "");

    for (flag, want) in [
        ("--eviction-hard=disk<1Gi", "there is no signal \"disk\""),
        ("--eviction-soft=memory.available<1Gi", "needs an --eviction-soft-grace-period"),
        ("--image-gc-high-threshold=70", "must be above --image-gc-low-threshold (80)"),
    ] {
        let said = Process::spawn(node.agent_command().arg(flag)).wait().failure();
        assert!(said.contains(want), "{said}");
    }
}

#[test]
fn a_pod_is_evicted_for_outgrowing_its_own_limits() {
    let node = TestNode::started();
    let limited = |script: &str| json!({"sh": script, "resources": {"limits": {"ephemeral-storage": "2Mi"}}});
    let volume = |limit: Value, mut container: Value| {
        container["volumeMounts"] = json!([{"name": "work", "mountPath": "/work"}]);
        json!({"volumes": [{"name": "work", "emptyDir": limit}], "containers": [container]})
    };
    let (mut other, noise) = (limited(IDLE), |path: &str| writing(path, 3).replace("zero", "urandom"));
    other["name"] = "other".into();
    node.add_workload("Job", "within", volume(json!({"sizeLimit": "2Mi"}), limited(&writing("/work/a", 1))));
    wait_for_ready(&node, "within");
    node.add_workload("Job", "volume", volume(json!({"sizeLimit": "1Mi"}), json!({"sh": noise("/work/a")})));
    node.add_workload("Job", "total", volume(json!({}), limited(&noise("/work/a"))));
    node.add_workload("Job", "layer", json!({"containers": [limited(&noise("/a")), other]}));
    node.add_workload("Job", "logs", json!({"containers": [limited(&format!("head -c 3M /dev/urandom; {IDLE}"))]}));
    let total = "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. ";
    for (app, want) in [
        ("volume", "Usage of EmptyDir volume \"work\" exceeds the limit \"1Mi\". "),
        ("total", total),
        ("layer", "Container main exceeded its local ephemeral storage limit \"2Mi\". "),
        ("logs", total),
    ] {
        assert_eq!(evicted(&node, app), (want.into(), false));
    }
    status_in(&node, "within", "Running");
}

/// Pulls an image of 3 MiB as `127.0.0.1:5000/NAME:1`.
fn pull(node: &TestNode, name: &str) -> String {
    let _registry = Registry::start(node, &bulky(name), Mood::Willing);
    let full = NAME.replace("app", name);
    node.coracle(&["image", "pull", &full]).success();
    full
}

fn bulky(name: &str) -> Image {
    Image::scratch().layer(Layer::new().file(name, 0o644, vec![1; 3 << 20]))
}

fn stored(node: &TestNode) -> String {
    let listing = node.coracle(&["image", "ls"]).success();
    let names = listing.lines().skip(1).map(|row| row.split('/').nth(1).unwrap().split(':').next().unwrap());
    Vec::from_iter(names).join(" ")
}

#[test]
fn collection_takes_the_oldest_unwanted_images_even_from_a_full_disk() {
    let mut node = on_small_disk(&["--minimum-image-ttl-duration=0s", "--image-gc-high-threshold=100"]);
    node.import("127.0.0.1:5000/imported:1", &bulky("imported"));
    let [_, of_pod, of_cron, ..] = ["earlier", "pod", "cron", "old", "new"].map(|name| pull(&node, name));
    // As the first release wrote its records.
    node.shell("sed -i 's/\"pulled\":true,//' $(grep -l /earlier: $0/images/records/*)");
    node.add_pod(
        "waiting",
        json!({"initContainers": [{"name": "first", "sh": IDLE}], "containers": [{"image": of_pod}]}),
    );
    node.add_workload("CronJob", "yearly", json!({"containers": [{"image": of_cron}]}));
    wait_until("the CronJob", || node.shell("ls $0/store/cronjobs 2>&1 || true").contains("yearly.json\n"));
    node.wait_for_pod("waiting", "started", |pod| container_status(pod, "first")["state"]["running"].is_object());

    // A little over 19 MiB is in use, and one image less is below both.
    node.flags.extend(["--image-gc-high-threshold=58", "--image-gc-low-threshold=57"].map(String::from));
    check_now(&mut node);
    node.wait_for_event("ImageCollected", "/old:1");
    assert_eq!(stored(&node), "cron earlier imported new pod");

    node.kill();
    fill_disk(&node);
    node.start();
    node.wait_for_event("ImageCollected", "/new:1");
    node.wait_for_event("FreeDiskSpaceFailed", "Delete files, claims or imported images");
    assert_eq!(stored(&node), "cron earlier imported pod");
    assert_eq!(node.shell("ls $0/images/layers").lines().count(), 4);
    remove_disk(node);
}

#[test]
fn an_image_that_does_not_fit_takes_the_place_of_unused_ones() {
    let node = on_small_disk(&["--minimum-image-ttl-duration=0s"]);
    let unused = ["a", "b", "c", "d"].map(|name| pull(&node, name));
    // It needs room for the download too.
    let image = Image::scratch().layer(Layer::new().file("large", 0o644, vec![1; 12 << 20]));
    let _registry = Registry::start(&node, &image, Mood::Willing);
    node.add_pod("app", json!({"containers": [{"image": NAME, "command": ["/absent"]}]}));
    node.wait_for_event("Failed", "no space");
    node.wait_for_event("ImageCollected", &unused[3]);
    // A new pod has no back-off to wait out.
    node.add_pod("again", json!({"containers": [{"image": NAME, "command": ["/absent"]}]}));
    node.wait_for_event("Pulled", NAME);
    remove_disk(node);
}

#[test]
fn a_shutdown_collects_no_image_of_a_pod_that_has_stopped() {
    let mut node = on_small_disk(&["--minimum-image-ttl-duration=0s"]);
    let image = pull(&node, "app");
    let waiting = json!({"initContainers": [{"name": "first", "sh": CHATTY}], "containers": [{"image": image}]});
    node.add_pod("quick", waiting);
    let mut slow = running("trap 'until [ -e /go ]; do sleep 0.1; done; exit' TERM; echo ready; sleep 1000 & wait");
    slow["terminationGracePeriodSeconds"] = 600.into();
    node.add_pod("slow", slow);
    node.wait_for_log("quick", "first", "500");
    node.wait_for_log("slow", "main", "ready");

    let mut stop = Process::spawn(&mut node.command(&["stop"]));
    wait_until("the first pod to stop", || node.pod("quick").is_none());
    node.shell("head -c 26M /dev/zero > $0/filler");
    node.wait_for_event("EvictionThresholdMet", "ephemeral-storage");
    node.exec("slow", "main", "touch /go");
    stop.wait().success();
    node.wait_for_exit();
    assert_eq!(stored(&node), "app");
    fs::remove_file(node.manifests().join("slow.json")).unwrap();
    node.start();
    remove_disk(node);
}

#[test]
fn with_a_source_silent_unused_images_still_go_before_a_pod() {
    let mut node = on_small_disk(&["--minimum-image-ttl-duration=0s"]);
    pull(&node, "unused");
    node.add_workload("Job", "writer", running(&writing("/a", 16)));
    wait_for_ready(&node, "writer");
    // About 12 MiB is free, and 15 MiB without the image.
    node.flags.extend(["--eviction-hard=nodefs.available<13Mi", "--manifest-url=http://127.0.0.1:1"].map(String::from));
    check_now(&mut node);
    node.wait_for_event("ImageCollected", "/unused:1");
    status_in(&node, "writer", "Running");
    remove_disk(node);
}

#[test]
fn a_newer_image_that_the_disk_does_not_take_keeps_no_container_down() {
    // Too large to download, too large to unpack, and small on a disk that takes nothing.
    for (mib, is_read_only) in [(31, false), (16, false), (0, true)] {
        let mut node = on_small_disk(&[]);
        let old = Registry::start(&node, &Image::scratch().layer(Layer::new().file("old", 0o644, "")), Mood::Willing);
        let programs = ["/usr", "/bin", "/lib", "/lib64"].into_iter().filter(|path| Path::new(path).exists());
        let (volumes, mounts): (Vec<_>, Vec<_>) = programs
            .map(|path| (&path[1..], path))
            .map(|(name, path)| {
                (json!({"name": name, "hostPath": {"path": path}}), json!({"name": name, "mountPath": path}))
            })
            .unzip();
        let script = "trap exit TERM; touch /up; sleep 1000 & wait";
        let container = json!({"image": NAME, "imagePullPolicy": "Always", "sh": script, "volumeMounts": mounts});
        node.add_pod("app", json!({"volumes": volumes, "containers": [container]}));
        wait_until("the trap", || node.exec("app", "main", "test -e /up").code == 0);
        drop(old);
        let newer = Image::scratch().layer(Layer::new().file("new", 0o644, vec![1; mib << 20]));
        let _registry = Registry::start(&node, &newer, Mood::Willing);
        if is_read_only {
            node.kill();
            node.shell("mount -o remount,bind,ro $0");
            node.start();
        }
        crash(&node, "app", 1);
        node.wait_for_event("UsingCachedImage", "the disk does not take the new one");
        node.exec("app", "main", "test -e /old").success();
        node.shell("mount -o remount,bind,rw $0");
        if !is_read_only {
            node.add_pod("new", json!({"containers": [{"image": NAME, "imagePullPolicy": "Always", "sh": IDLE}]}));
            let waits = |pod: &Value| container_status(pod, "main")["state"]["waiting"]["message"].to_string();
            node.wait_for_pod("new", "waiting for room", |pod| waits(pod).contains("no space"));
        }
        remove_disk(node);
    }
}

#[test]
fn a_short_disk_loses_images_and_dead_logs_before_the_pod_that_fills_it() {
    let mut node = on_small_disk(&["--minimum-image-ttl-duration=0s", "--image-gc-high-threshold=100"]);
    pull(&node, "unused");
    node.add_pod("done", json!({"restartPolicy": "Never", "containers": [{"sh": "head -c 2200K /dev/zero"}]}));
    node.wait_for_phase("done", "Succeeded");
    node.add_workload("Job", "quiet", running(&writing("/a", 2)));
    node.add_workload("Job", "writer", running(&writing("/a", 16)));
    wait_for_ready(&node, "quiet");
    wait_for_ready(&node, "writer");
    // About 8 MiB is free, and 13 MiB without the image and the log.
    node.flags.push("--eviction-hard=imagefs.available<12Mi".into());
    check_now(&mut node);
    node.wait_for_event("NodeHasDiskPressure", "");
    wait_until("the dead log to go", || node.shell("ls $0/logs/*done*/main").is_empty());
    assert_eq!(stored(&node), "");
    status_in(&node, "writer", "Running");

    node.flags.push("--eviction-hard=nodefs.available<50%".into());
    check_now(&mut node);
    let (message, is_disruption) = evicted(&node, "writer");
    assert!(message.contains("low on resource: ephemeral-storage. Threshold quantity: 16Mi") && is_disruption);
    status_in(&node, "quiet", "Running");

    // Pressure keeps no pod from returning, and one that cannot cure it is left alone.
    node.add_workload("Deployment", "web", running(&writing("/a", 2)));
    node.flags.truncate(2);
    wait_until("the room to return", || node.shell("find $0/pods -size +10M || true").is_empty());
    check_now(&mut node);
    wait_for_ready(&node, "web");
    node.coracle(&["stop"]).success();
    node.wait_for_exit();
    node.flags.push("--eviction-hard=nodefs.inodesFree<1P".into());
    node.start();
    node.wait_for_event("FreeDiskSpaceFailed", "low on inodes");
    status_in(&node, "web", "Running");
    remove_disk(node);
}

/// Has the container exit, and waits until it runs again.
#[track_caller]
fn crash(node: &TestNode, pod: &str, restarts: u32) {
    node.exec(pod, "main", "kill 1");
    node.wait_for_pod(pod, "restarted", |pod| {
        let status = container_status(pod, "main");
        status["restartCount"] == restarts && status["state"]["running"].is_object()
    });
}

const CHATTY: &str = "trap exit TERM; while sleep 0.05; do seq 500; done";

#[test]
fn on_a_full_disk_pods_run_restart_and_can_be_deleted_and_all_recovers() {
    let node = on_small_disk(&[]);
    // Its log takes whatever room is freed.
    node.add_pod("app", running(CHATTY));
    node.add_workload("Deployment", "web", running(&format!("echo ready; {IDLE}")));
    node.wait_for_log("app", "main", "500");
    wait_for_ready(&node, "web");
    fill_disk(&node);
    node.add_pod("new", running(IDLE));
    node.wait_for_event("Failed", &format!("The disk at {} is full", node.state_dir().display()));
    crash(&node, "app", 1);
    node.wait_for_event("DiskUnwritable", "to RAM");
    assert_eq!(node.exec("app", "main", "echo kept > /a; cat /a").success(), "kept\n");
    status_in(&node, "web", "Running");

    fill_disk(&node);
    fs::remove_file(node.manifests().join("web.json")).unwrap();
    wait_until("the Deployment's pod to go", || pods_of(&node, "web").is_empty());
    assert_eq!(node.shell("find $0/store -name '*web*'"), "");

    node.shell("rm -r $0/filler");
    node.wait_for_phase("new", "Running");
    node.wait_for_log("app", "main", "500");
    wait_for_reserve(&node);
    remove_disk(node);
}

#[test]
fn on_a_read_only_disk_a_container_restarts_and_all_recovers() {
    let mut node = on_small_disk(&[]);
    node.add_pod("app", running("trap exit TERM; touch /up; sleep 1000 & wait"));
    wait_until("the trap", || node.exec("app", "main", "test -e /up").code == 0);
    // The first agent of a state folder has a file open for writing.
    node.kill();
    node.shell("mount -o remount,bind,ro $0");
    node.start();
    node.add_pod("new", running(IDLE));
    node.wait_for_event("Failed", &format!("The disk at {} is read-only", node.state_dir().display()));
    crash(&node, "app", 1);
    node.shell("mount -o remount,bind,rw $0");
    node.wait_for_phase("new", "Running");
    node.exec("app", "main", "echo again > /proc/1/fd/1").success();
    node.wait_for_log("app", "main", "again");
    remove_disk(node);
}

#[test]
fn a_memory_hog_a_fork_bomb_and_a_log_flood_harm_no_neighbour() {
    let mut node = with_little_memory(&["--pod-max-pids=40", "--container-log-max-size=256Ki"]);
    fs::write(own_cgroup(&node, "pids").0.join("pids.max"), "300").unwrap();
    node.start();
    node.add_pod("neighbour", running(IDLE));
    node.wait_for_phase("neighbour", "Running");
    node.add_pod("flood", running("exec yes flooding the log"));
    // It forks until it is refused, and its children stay.
    node.add_pod("bomb", running(&format!("sh -c 'while :; do sleep 1000 & done'; echo refused; {IDLE}")));
    // With no limit of its own, and less than the test's cgroup allows: only the pods' common limit can stop it.
    node.add_pod(
        "hog",
        json!({"restartPolicy": "Never", "containers": [{"sh": "exec dd if=/dev/zero of=/dev/null bs=350M count=1"}]}),
    );
    let hog = node.wait_for_phase("hog", "Failed");
    assert_eq!(container_status(&hog, "main")["state"]["terminated"]["reason"], "OOMKilled");
    node.wait_for_log("bomb", "main", "refused");
    assert!(node.processes().len() < 60, "{:?}", node.processes());

    node.exec("neighbour", "main", "echo heard > /proc/1/fd/1").success();
    node.wait_for_log("neighbour", "main", "heard");
    assert_eq!(node.run_pod("late", running("echo ran")), "ran\n");
    assert_eq!(container_status(&node.pod("neighbour").unwrap(), "main")["restartCount"], 0);
}

#[test]
fn by_default_a_pod_gets_a_quarter_of_the_process_ids() {
    let number = |name: &str| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap().trim().parse::<u64>();
    let share = (number("pid_max").unwrap().min(number("threads-max").unwrap()) / 4).max(128).to_string();
    for (flags, want) in [(&[][..], share.as_str()), (&["--pod-max-pids=-1"], "max")] {
        let mut node = with_flags(flags);
        node.start();
        node.add_pod("app", running(IDLE));
        node.wait_for_phase("app", "Running");
        let limit = format!("cat {}/coracle-*/besteffort/pod*/pids.max", own_cgroup(&node, "pids").0.display());
        assert_eq!(node.shell(&limit).trim(), want);
    }
}
