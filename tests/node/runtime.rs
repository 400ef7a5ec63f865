//! What a container, and an exec in it, start with: descriptors, mounts, users and privileges.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::{Process, TestNode, container_status, wait_until};

/// What `script` prints as the container's own process, which must be what it prints in an exec.
#[track_caller]
pub fn observe(node: &TestNode, name: &str, mut spec: Value, script: &str) -> String {
    spec["containers"][0]["sh"] = format!("{script}\necho FINISHED; exec sleep 1000").replace('$', "$$").into();
    node.add_pod(name, spec);
    let own = node.wait_for_log(name, "main", "FINISHED").replace("FINISHED\n", "");
    assert_eq!(node.exec(name, "main", &format!("{script}\ntrue")).success(), own, "an exec differs, in pod {name}");
    own
}

pub fn container(fields: Value) -> Value {
    json!({"containers": [fields]})
}

/// The reason and message of a container that cannot start.
#[track_caller]
pub fn refusal(node: &TestNode, name: &str, mut spec: Value) -> String {
    spec["restartPolicy"] = "Never".into();
    node.add_pod(name, spec);
    let fault = |pod: &Value| {
        let state = &container_status(pod, "main")["state"];
        let failed = state["waiting"]["reason"].as_str().is_some_and(|reason| reason.ends_with("Error"));
        state.get(if failed { "waiting" } else { "terminated" }).cloned()
    };
    let fault = fault(&node.wait_for_pod(name, "a failure", |pod| fault(pod).is_some())).unwrap();
    format!("{}: {}", fault["reason"].as_str().unwrap(), fault["message"].as_str().unwrap_or(""))
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "wanted {parts:?} in: {text}");
}

pub fn host_path(name: &str, path: &Path) -> Value {
    json!({"name": name, "hostPath": {"path": path}})
}

/// A folder outside every root, which nothing may change.
struct Canary(PathBuf, String);

impl Canary {
    fn new(node: &TestNode) -> Self {
        let dir = node.files().join("canary");
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("file"), "untouched").unwrap();
        let before = Self::describe(&dir);
        Self(dir, before)
    }

    fn describe(dir: &Path) -> String {
        let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).chain([dir.to_owned()]);
        let line = |path: PathBuf| {
            let found = path.metadata().unwrap();
            format!("{path:?} {:o} {} {} {:?}\n", found.mode(), found.uid(), found.gid(), fs::read(&path).ok())
        };
        paths.map(line).collect()
    }

    fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }

    fn assert_intact(&self) {
        assert_eq!(Self::describe(&self.0), self.1);
    }
}

#[test]
fn nothing_of_the_agents_reaches_a_container() {
    let mut node = TestNode::new();
    let agent = node.agent_command();
    let arguments = agent.get_args().skip_while(|argument| *argument != node.binary);
    let mut careless = node.program("sh");
    let script = "exec 7</ 9</etc/passwd; trap '' HUP USR1; umask 077; ulimit -Sn 500; \
        echo 123 >/proc/self/oom_score_adj; AGENTS_SECRET=1 exec \"$@\"";
    node.start_with(careless.args(["-c", script, "sh"]).args(arguments));
    let script = "ls /proc/$$/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status; umask; cat /proc/self/oom_score_adj; \
        env | cut -d= -f1 | grep -vxE 'PWD|SHLVL|_' | sort; [ $(ulimit -Sn) = $(ulimit -Hn) ] && echo raised; \
        [ $(stat -Lc %d /proc/self/fd/0) = $(stat -c %d /dev/null) ] && echo own null";
    assert_eq!(
        observe(&node, "clean", container(json!({"env": [{"name": "OWN", "value": "1"}]})), script),
        "0\n1\n2\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n0022\n1000\nHOME\nHOSTNAME\nOWN\nPATH\nraised\n\
         own null\n"
    );
    let keeper = crate::runtime_keeper::keeper(&node);
    for entry in fs::read_dir(format!("/proc/{keeper}/fd")).unwrap() {
        let Ok(target) = fs::read_link(entry.unwrap().path()) else { continue };
        let is_file = target.is_absolute() && target != Path::new("/dev/null");
        let own = ["run/keeper", "logs"].iter().any(|dir| target.starts_with(node.state_dir().join(dir)));
        assert!(own || !is_file, "the keeper holds {target:?}");
    }
}

#[test]
fn the_working_directory_is_inside_the_root() {
    let node = TestNode::started();
    let canary = Canary::new(&node);
    node.import(
        "links:latest",
        &Image::base().layer(Layer::new().symlink("out", &format!("../../..{}", canary.path()))),
    );
    let at = |dir: &str| container(json!({"image": "links", "imagePullPolicy": "Never", "workingDir": dir}));
    assert_eq!(observe(&node, "link", at("/out/new"), "pwd -P; ls .."), format!("{}/new\nnew\n", canary.path()));
    for number in 0..12 {
        let message = refusal(&node, &format!("fd{number}"), at(&format!("/proc/self/fd/{number}")));
        assert_says(&message, &["StartError", "working directory"]);
    }
    canary.assert_intact();
}

#[test]
fn the_binary_cannot_be_written_through_a_launcher() {
    let mut node = TestNode::new();
    let (copy, original) = (node.files().join("coracle"), fs::read(&node.binary).unwrap());
    // Copied by another process, so that no fork of this one holds it open for writing.
    assert!(std::process::Command::new("cp").arg(&node.binary).arg(&copy).status().unwrap().success());
    node.binary = copy.clone();
    node.start();
    node.add_pod("idle", container(json!({"sh": "echo up; exec sleep 1000"})));
    node.wait_for_log("idle", "main", "up");
    // Launchers are forks of the keeper. The handle is tried once nothing runs the file, when only its mount protects it.
    let handle = fs::File::open(format!("/proc/{}/exe", crate::runtime_keeper::keeper(&node))).unwrap();
    node.coracle(&["stop"]).success();
    node.wait_for_exit();
    wait_until("the keeper to end", || node.processes().is_empty());
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
    assert_eq!(fs::File::options().write(true).open(path).unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    assert!(fs::read(copy).unwrap() == original);
}

#[test]
fn mount_targets_behind_links_stay_inside() {
    let node = TestNode::started();
    let canary = Canary::new(&node);
    let links = Layer::new()
        .symlink("absolute", canary.path())
        .symlink("relative", &format!("../../../../../../../..{}/deeper", canary.path()))
        .symlink("dangling", "/no/such/place")
        .symlink("top", "/")
        .symlink("kernel", "/proc/sys");
    node.import("links:latest", &Image::base().layer(links));
    let data = node.files().join("data");
    fs::create_dir(&data).unwrap();
    fs::write(data.join("mark"), "mark\n").unwrap();
    let mounting = |targets: &[&str]| {
        let mounts: Vec<_> = targets.iter().map(|target| json!({"name": "data", "mountPath": target})).collect();
        let main = json!({"image": "links", "imagePullPolicy": "Never", "volumeMounts": mounts});
        json!({"volumes": [host_path("data", &data)], "containers": [main]})
    };
    let script = format!("cat {0}/a/mark {0}/deeper/b/mark /no/such/place/mark; ls {0}", canary.path());
    let seen = observe(&node, "inside", mounting(&["/absolute/a", "/relative/b", "/dangling"]), &script);
    assert_eq!(seen, "mark\nmark\nmark\na\ndeeper\n");
    assert_says(&refusal(&node, "top", mounting(&["/top"])), &["/top", "leads to /"]);
    assert_says(&refusal(&node, "kernel", mounting(&["/kernel"])), &["/kernel", "inside /proc"]);
    canary.assert_intact();
}

#[test]
fn a_link_in_place_of_dev_proc_or_sys_is_refused() {
    let node = TestNode::started();
    let canary = Canary::new(&node);
    for name in ["dev", "proc", "sys"] {
        node.import(&format!("{name}:latest"), &Image::base().layer(Layer::new().symlink(name, canary.path())));
        let message = refusal(&node, name, container(json!({"image": name, "imagePullPolicy": "Never"})));
        assert_says(&message, &[&format!("the image's /{name} is not a real directory")]);
    }
    // The image's own nodes are never used, and nor is a null device that the container has replaced.
    let file = format!("{}/file", canary.path());
    node.import(
        "nodes:latest",
        &Image::base().layer(Layer::new().symlink("dev/null", &file).symlink("dev/console", &file)),
    );
    node.add_pod(
        "nodes",
        container(json!({"image": "nodes", "imagePullPolicy": "Never", "tty": true, "stdin": true,
            "sh": "stat -c %t:%T /dev/null /dev/console; rm /dev/null; echo x >/dev/null; echo up; exec sleep 1000"})),
    );
    assert_eq!(node.wait_for_log("nodes", "main", "up"), "1:3\n88:0\nup\n");
    assert_eq!(node.exec("nodes", "main", "cat").success(), "");
    canary.assert_intact();
}

#[test]
fn a_sub_path_stays_in_its_volume() {
    let node = TestNode::started();
    let canary = Canary::new(&node);
    let data = node.files().join("data");
    fs::create_dir_all(data.join("real")).unwrap();
    fs::write(data.join("real/mark"), "mark\n").unwrap();
    symlink(data.join("real"), data.join("within")).unwrap();
    symlink("../canary", data.join("out")).unwrap();
    fs::set_permissions(&data, std::os::unix::fs::PermissionsExt::from_mode(0o2771)).unwrap();
    let mounting = |below: &str| {
        let main =
            json!({"command": ["true"], "volumeMounts": [{"name": "data", "mountPath": "/v", "subPath": below}]});
        json!({"volumes": [host_path("data", &data)], "containers": [main]})
    };
    assert_eq!(observe(&node, "file", mounting("within/mark"), "cat /v"), "mark\n");
    assert_eq!(observe(&node, "made", mounting("new/er"), "stat -c %a /v"), "2771\n");
    assert_says(
        &refusal(&node, "out", mounting("out/new")),
        &["CreateContainerConfigError", "leads out of the volume"],
    );
    ["file", "made", "out"].into_iter().for_each(|pod| node.remove_pod(pod));
    assert!(data.join("real/mark").exists());
    canary.assert_intact();
}

#[test]
fn the_kernels_files_are_masked_or_read_only() {
    let node = TestNode::started();
    let script = "for f in kcore keys timer_list interrupts; do head -c1 /proc/$f 2>/dev/null | grep -qa '' && echo $f; done; \
        for d in /sys/firmware /sys/devices/virtual/powercap /proc/acpi /proc/scsi; do [ -e $d ] && ls -A $d; done; \
        grep -E ' /(proc/(sys|irq|bus|fs|sysrq-trigger)|sys(/[^ ]*)?) ' /proc/mounts | cut -d' ' -f2,4 | cut -d, -f1";
    let seen = observe(&node, "plain", container(json!({})), script);
    assert!(seen.lines().all(|line| line.starts_with('/') && line.ends_with(" ro")), "{seen}");
    assert_says(&seen, &["/sys ro", "/sys/fs/cgroup ro", "/proc/sys ro", "/proc/irq ro"]);
    let seen = observe(&node, "privileged", container(json!({"securityContext": {"privileged": true}})), script);
    assert!(seen.contains("interrupts\n") && seen.contains("/sys rw") && !seen.contains("/proc/sys"), "{seen}");
}

#[test]
fn a_read_only_root_includes_the_machines_directories() {
    let node = TestNode::started();
    let script = "for d in / /usr /dev/shm; do touch $d/coracle-test 2>/dev/null && echo yes || echo no; done";
    let locked = container(json!({"securityContext": {"readOnlyRootFilesystem": true}}));
    assert_eq!(observe(&node, "locked", locked, script), "no\nno\nyes\n");
    assert_eq!(observe(&node, "open", container(json!({})), script), "yes\nyes\nyes\n");
    assert!(!Path::new("/usr/coracle-test").exists());
}

#[test]
fn capabilities_users_and_filters_follow_the_security_context() {
    let node = TestNode::started();
    node.import("base:latest", &Image::base());
    node.import("named:latest", &Image::base().config("User", json!("app")));
    let script = "echo $(id -u) $(id -G) $HOME $(grep -E '^(Cap(Inh|Eff|Bnd|Amb)|NoNewPrivs|Seccomp):' /proc/self/status \
        | cut -f2 | sed 's/^0*\\(.\\)/\\1/') >/dev/stdout";
    let filter = json!({"type": "RuntimeDefault"});
    // Ids and home; then the inheritable, effective, bounding and ambient sets, no_new_privs and the seccomp mode.
    for (name, image, context, want) in [
        ("default", "base", json!({}), "0 0 /root 0 a80425fb a80425fb 0 0 0"),
        ("none", "base", json!({"capabilities": {"drop": ["ALL"]}}), "0 0 /root 0 0 0 0 0 0"),
        (
            "filtered",
            "base",
            json!({"capabilities": {"drop": ["ALL"]}, "seccompProfile": filter}),
            "0 0 /root 0 0 0 0 0 2",
        ),
        ("image", "named", json!({"seccompProfile": filter}), "1234 2345 3456 /home/app 0 0 a80425fb 0 0 2"),
        ("stranger", "named", json!({"runAsUser": 7, "allowPrivilegeEscalation": false}), "7 0 / 0 0 a80425fb 0 1 0"),
        ("group", "named", json!({"runAsGroup": 9}), "1234 9 3456 /home/app 0 0 a80425fb 0 0 0"),
    ] {
        let spec = container(json!({"image": image, "imagePullPolicy": "Never", "securityContext": context}));
        assert_eq!(observe(&node, name, spec, script).trim(), want, "{name}");
    }
    let as_root =
        container(json!({"image": "base", "imagePullPolicy": "Never", "securityContext": {"runAsNonRoot": true}}));
    assert_says(&refusal(&node, "root", as_root), &["CreateContainerConfigError", "runAsNonRoot"]);
    let huge = Layer::new().file("etc/group", 0o644, vec![b'#'; 5 << 20]);
    for (name, image, want) in [
        ("ghost", Image::base().config("User", json!("ghost")), "not in its /etc/passwd"),
        ("range", Image::base().config("User", json!("4294967296")), "is not an id"),
        ("huge", Image::base().layer(huge), "larger than the limit"),
    ] {
        node.import(&format!("{name}:latest"), &image);
        let message = refusal(&node, name, container(json!({"image": name, "imagePullPolicy": "Never"})));
        assert_says(&message, &["CreateContainerError", want]);
    }
}

#[test]
fn a_failed_step_is_named_and_leaves_nothing() {
    let node = TestNode::started();
    let files = Layer::new().file("bin/text", 0o755, "hello").file("bin/plain", 0o644, "").file(
        "bin/orphan",
        0o755,
        "#!/gone\n",
    );
    node.import("base:latest", &Image::base().layer(files));
    let profile = json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "missing.json"}});
    let cases = [
        (json!({"command": ["nonesuch"]}), "exec: \"nonesuch\": executable file not found in $PATH"),
        (json!({"command": ["/bin/nonesuch"]}), "exec: \"/bin/nonesuch\": no such file or directory"),
        (json!({"command": ["/bin/plain"]}), "permission denied"),
        (json!({"command": ["text"]}), "begin the script with #!"),
        (json!({"command": ["orphan"]}), "interpreter or dynamic loader is missing"),
        (json!({"workingDir": "/bin/sh/x"}), "cannot make the working directory"),
        (json!({"volumeMounts": [{"name": "v", "mountPath": "/bin/sh"}]}), "cannot mount a volume at /bin/sh"),
        (json!({"securityContext": {"capabilities": {"add": ["FLY"]}}}), "no capability \"FLY\""),
        (json!({"securityContext": profile}), "missing.json"),
    ];
    for (number, (mut main, want)) in cases.into_iter().enumerate() {
        (main["image"], main["imagePullPolicy"]) = ("base".into(), "Never".into());
        let name = format!("p{number}");
        let spec = json!({"volumes": [{"name": "v", "emptyDir": {}}], "containers": [main]});
        assert_says(&refusal(&node, &name, spec), &[want]);
        node.remove_pod(&name);
    }
    assert_eq!(node.inside(|| fs::read_dir(node.state_dir().join("run/keeper/containers")).unwrap().count()), 0);
    assert_eq!(node.processes().len(), 2, "only the agent and the keeper");
    let lasting =
        |line: &String| ["/keeper", "/burstable", "/besteffort", "/state/run"].iter().any(|end| line.ends_with(end));
    let top = |line: &String| line.starts_with("cgroup") && line.rsplit('/').next().unwrap().starts_with("coracle-");
    let left: Vec<_> = node.leftovers().into_iter().filter(|line| !lasting(line) && !top(line)).collect();
    assert!(!left.iter().any(|line| line.starts_with("cgroup") || line.starts_with("mount")), "{left:#?}");
}

#[test]
fn many_layers_mount_from_a_folder_with_any_name() {
    let node = TestNode::new();
    let state = node.files().join("a b,c:d\\e=\"f\u{e9}");
    let mut image = Image::base();
    for number in 1..=120 {
        image =
            image.layer(Layer::new().file(&format!("l/{number}"), 0o644, "").file("last", 0o644, number.to_string()));
    }
    let archive = node.files().join("image.tar");
    fs::write(&archive, image.oci_archive("tall:latest")).unwrap();
    let run =
        |arguments: &[&str]| Process::spawn(node.command(arguments).env("CORACLE_STATE_DIR", &state)).wait().success();
    run(&["image", "import", archive.to_str().unwrap()]);
    let main = json!({"image": "tall", "imagePullPolicy": "Never", "sh": "echo $(ls /l | wc -l) $(cat /last)"});
    node.add_pod("tall", json!({"restartPolicy": "Never", "containers": [main]}));
    let (manifests, state) = (node.manifests(), state.to_str().unwrap());
    let parent = node.cgroup_parent();
    let flags =
        ["run", "--once", "--state-dir", state, "--cgroup-parent", parent, "--manifests", manifests.to_str().unwrap()];
    assert_says(&run(&flags), &["120 120\n"]);
}

#[test]
fn a_shared_pid_namespace_has_a_powerless_first_process_that_reaps() {
    let node = TestNode::started();
    let watcher =
        json!({"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}, "sh": "echo up; exec sleep 1000"});
    let brief = json!({"name": "brief", "sh": "sleep 1001 & echo left"});
    node.add_pod("p", json!({"shareProcessNamespace": true, "restartPolicy": "Never", "containers": [watcher, brief]}));
    node.wait_for_log("p", "main", "up");
    node.wait_for_pod("p", "an exit", |pod| container_status(pod, "brief")["state"]["terminated"].is_object());
    let script = "cat /proc/1/comm /proc/1/environ; ls -A /proc/1/root/; grep -E '^(Uid|CapPrm)' /proc/1/status | cut -f2; \
        readlink /proc/1/fd/* | grep -vc ^pipe; grep -l '^State:.Z' /proc/[0-9]*/status; grep -c '100[1]' /proc/[0-9]*/cmdline | grep :1";
    assert_eq!(node.exec("p", "main", script).stdout, "pause\n65535\n0000000000000000\n0\n");
    node.remove_pod("p");
    assert_eq!(node.processes().len(), 2, "only the agent and the keeper");
}
