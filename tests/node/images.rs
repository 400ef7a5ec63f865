//! Images as a user meets them: the `image` commands, and what a container finds at its root.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::registry::{Mood, NAME, Registry};
use crate::harness::{Process, TestNode, container_status, wait_until};

fn pod(image: &str, script: &str) -> Value {
    json!({"containers": [{"image": image, "sh": script}]})
}

/// The names in a part of the store.
fn stored(node: &TestNode, part: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(node.state_dir().join("images").join(part));
    entries.into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn wait_for_spool(node: &TestNode) {
    let files = || stored(node, "work").into_iter().flat_map(fs::read_dir).flatten().flatten();
    wait_until("the first bytes on disk", || files().any(|file| file.metadata().is_ok_and(|m| m.len() == 100_000)));
}

fn archive(node: &TestNode, image: &Image) -> String {
    let path = node.files().join("image.tar");
    fs::write(&path, image.oci_archive("app:1")).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn the_commands_work_with_no_agent() {
    let node = TestNode::new();
    assert_eq!(node.coracle(&["image", "ls"]).success(), "NAME   ID   SIZE\n");
    assert!(!node.state_dir().exists());
    let path = archive(&node, &Image::scratch().layer(Layer::new().file("a", 0o644, "1")));
    let said = node.coracle(&["image", "import", &path]).success();
    let id = said.strip_prefix("Imported docker.io/library/app:1 (").unwrap().strip_suffix(", 4.0 KiB)\n").unwrap();
    let piped = "cat \"$1\" | \"$0\" image import --name r.example/b -";
    Process::spawn(node.program("sh").args(["-c", piped]).arg(&node.binary).arg(&path)).wait().success();
    let listing = node.coracle(&["image", "ls"]).success();
    let rows: Vec<_> =
        listing.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows, [format!("docker.io/library/app:1 {id} 4.0 KiB"), format!("r.example/b:latest {id} 4.0 KiB")]);

    for (args, want) in [
        (&["image"][..], "expected ls, pull, import or rm"),
        (&["image", "pull"], "name at least one image"),
        (&["image", "pull", "App"], "must be lowercase"),
        (&["image", "pull", "host"], "built in"),
        (&["image", "pull", "--registries", "/no/such.yaml", NAME], "/no/such.yaml"),
        (&["image", "import", "/no/such.tar"], "cannot import /no/such.tar"),
        (&["image", "rm", "other", "app:1"], "there is no image docker.io/library/other:latest"),
    ] {
        let said = node.coracle(args).failure();
        assert!(said.contains(want), "{args:?}: {said}");
    }
    assert_eq!(node.coracle(&["image", "rm", id]).success(), "Removed r.example/b:latest\n");
    assert!(stored(&node, "layers").is_empty());
}

#[test]
fn progress_shows_on_a_terminal_only() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let node = TestNode::new();
    let _registry = Registry::start(&node, &Image::base(), Mood::Willing);
    assert_eq!(node.coracle(&["image", "pull", NAME]).stderr, "");
    node.coracle(&["image", "rm", NAME]).success();

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let mut pull =
        node.command(&["image", "pull", NAME]).stdout(terminal.try_clone().unwrap()).stderr(terminal).spawn().unwrap();
    let mut shown = String::new();
    BufReader::new(File::from(screen)).read_line(&mut shown).unwrap();
    assert!(pull.wait().unwrap().success());
    assert!(shown.contains("Downloading layer 1/1: ") && shown.contains("Unpacking layer 1/1: "), "{shown:?}");
    assert!(shown.contains("\r\x1b[KPulled 127.0.0.1:5000/app:1"), "{shown:?}");
}

#[test]
fn memory_does_not_grow_with_a_layer() {
    let node = TestNode::new();
    let image = Image::scratch().layer(Layer::new().file("large", 0o644, vec![7; 32 << 20]));
    let _registry = Registry::start(&node, &image, Mood::Willing);
    let script = "ulimit -d 12000; \"$0\" image pull $2 && \"$0\" image rm $2 && cat \"$1\" | \"$0\" image import -";
    let mut command = node.program("sh");
    command.args(["-c", script]).arg(&node.binary).args([&archive(&node, &image), NAME]);
    assert_eq!(Process::spawn(&mut command).wait().success().matches("32.0 MiB").count(), 2);
}

#[test]
fn an_image_does_not_fill_the_disk() {
    let node = TestNode::new();
    let small = node.files().join("small");
    fs::create_dir(&small).unwrap();
    node.inside(|| {
        rustix::mount::mount("tmpfs", &small, "tmpfs", rustix::mount::MountFlags::empty(), c"size=64m").unwrap()
    });
    let import = |megabytes: usize| {
        let image = Image::scratch().layer(Layer::new().file("large", 0o644, vec![7; megabytes << 20]));
        node.coracle(&["image", "import", "--state-dir", small.to_str().unwrap(), &archive(&node, &image)])
    };
    let filler = node.inside(|| File::create(small.join("filler")).unwrap());
    rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), 0, 55 << 20).unwrap();
    let said = import(8).failure();
    assert!(said.contains("no space") && said.contains("3.1 MiB must stay free"), "{said}");
    import(5).success();
}

#[test]
fn a_container_sees_the_layers_merged() {
    let node = TestNode::started();
    let lower = ["kept", "replaced", "deleted", "opaque/old"]
        .iter()
        .fold(Layer::new(), |layer, name| layer.file(&format!("data/{name}"), 0o644, "lower\n"));
    let upper = Layer::new()
        .file("data/.wh.deleted", 0o644, "")
        .file("data/opaque/new", 0o644, "")
        .file("data/opaque/.wh..wh..opq", 0o644, "")
        .file("tmp/from-upper", 0o644, "")
        .owner(1234, 2345)
        .file("data/replaced", 0o4750, "upper\n");
    node.import("app:1", &Image::base().layer(lower).layer(upper));
    let script = "cd /data; echo * */*; cat kept replaced; stat -c '%u:%g %a' replaced /tmp; echo changed >kept";
    for name in ["first", "second"] {
        let log = node.run_pod(name, pod("app:1", script));
        assert_eq!(log, "kept opaque replaced opaque/new\nlower\nupper\n1234:2345 4750\n0:0 1777\n");
    }
}

#[test]
fn an_image_with_the_most_layers_mounts() {
    let node = TestNode::started();
    let add = |image: Image, n: usize| {
        image.layer(Layer::new().file(&format!("n/{n}"), 0o644, "").file("top", 0o644, n.to_string()))
    };
    node.import("tall:1", &(2..=128).fold(Image::base(), add));
    assert_eq!(node.run_pod("tall", pod("tall:1", "ls /n | wc -l; cat /top; echo")), "127\n128\n");
}

#[test]
fn removing_an_image_spares_its_running_container() {
    let node = TestNode::started();
    node.import("app:1", &Image::base().layer(Layer::new().file("note", 0o644, "still here")));
    node.add_pod("web", pod("app:1", "echo up; exec sleep 1000"));
    node.wait_for_log("web", "main", "up");
    node.coracle(&["image", "rm", "app:1"]).success();
    assert_eq!(node.exec("web", "main", "cat /note").success(), "still here");
    node.remove_pod("web");
    wait_until("the layers to be freed", || {
        node.import("other:1", &Image::scratch());
        stored(&node, "layers").len() == 1
    });
}

#[test]
fn a_command_in_another_mount_namespace_spares_running_containers() {
    let mut node = TestNode::started();
    node.import("app:1", &Image::base().layer(Layer::new().file("note", 0o644, "still here")));
    node.add_pod("web", pod("app:1", "echo up; exec sleep 1000"));
    node.wait_for_log("web", "main", "up");
    let (binary, state, other) = (node.binary.clone(), node.state_dir(), archive(&node, &Image::scratch()));
    let outside = |args: &[&str]| {
        let done = std::process::Command::new(&binary).args(args).arg("--state-dir").arg(&state).output().unwrap();
        assert!(done.status.success(), "{done:?}");
        String::from_utf8(done.stderr).unwrap()
    };
    for args in [&["image", "rm", "app:1"][..], &["image", "import", "--name", "other", &other]] {
        assert!(outside(args).contains("no layer is freed"));
        assert_eq!(node.exec("web", "main", "cat /note").success(), "still here");
    }
    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    assert_eq!(outside(&["image", "rm", "other"]), "");
    assert!(stored(&node, "layers").is_empty());
}

#[test]
fn the_host_image_has_the_machines_programs_and_not_its_secrets() {
    let node = TestNode::started();
    let script = "id -un; stat -c %a /tmp; echo own >/usr/coracle-test; cat /usr/coracle-test; \
        ls -A /root /home /etc/ssl; ls /etc";
    let log = node.run_pod("host", pod("host", script));
    assert!(log.starts_with("root\n1777\nown\n"), "{log}");
    assert!(!["shadow", "private", "fstab", ".cargo"].iter().any(|secret| log.contains(secret)), "{log}");
    assert!(!fs::exists("/usr/coracle-test").unwrap());
}

#[test]
fn deleting_a_pod_cancels_its_pull() {
    let node = TestNode::started();
    let registry = Registry::start(&node, &Image::base(), Mood::Stalling);
    node.add_pod("web", pod(NAME, "true"));
    registry.wait_to_see("stalled");
    node.remove_pod("web");
    let threads = || fs::read_dir(format!("/proc/{}/task", node.agent().pid())).unwrap().flatten();
    let names = || threads().filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    wait_until("the pull's thread to end", || names().all(|name| name != "pull\n"));
    registry.wait_to_see("hung up");
    // A pull that had only timed out would have asked for the rest.
    assert_eq!(registry.seen(), ["stalled", "hung up"]);
}

#[test]
fn a_pull_resumes_after_the_agent_is_killed() {
    let mut node = TestNode::started();
    let registry = Registry::start(&node, &Image::base(), Mood::Stalling);
    node.add_pod("web", pod(NAME, "echo up; exec sleep 1000"));
    wait_for_spool(&node);
    node.kill();
    registry.set(Mood::Willing);
    node.start();
    registry.wait_to_see("from 100000");
    let running = node.wait_for_phase("web", "Running");
    let image_id = container_status(&running, "main")["imageID"].as_str().unwrap();
    assert!(image_id.starts_with("127.0.0.1:5000/app@sha256:"), "{image_id}");
}

#[test]
fn a_pods_event_names_the_rate_limit() {
    let node = TestNode::started();
    let _registry = Registry::start(&node, &Image::base(), Mood::Answering("429 Slow Down\r\nRetry-After: 600"));
    node.add_pod("web", pod(NAME, "true"));
    node.wait_for_event("Failed", "rate limit");
}

#[test]
fn no_log_event_or_status_holds_a_token_or_a_signed_query() {
    let mut node = TestNode::new();
    node.start_with(node.agent_command().env("CORACLE_LOG", "trace"));
    let _registry = Registry::start(&node, &Image::base(), Mood::Secretive);
    node.add_pod("web", pod(NAME, "true"));
    node.wait_for_event("Failed", "403 Forbidden");
    node.wait_for_pod("web", "the failure", |pod| pod["status"].to_string().contains("403 Forbidden"));
    let told = format!("{} {:?} {:?}", node.agent_log(), node.events(), node.pods());
    assert!(!told.contains("s3cret"), "{told}");
}

#[test]
fn always_falls_back_to_the_stored_image_unless_the_registry_refuses() {
    let node = TestNode::started();
    let registry = Registry::start(&node, &Image::base(), Mood::Willing);
    let always = json!({"containers": [{"image": NAME, "imagePullPolicy": "Always", "sh": "echo ran"}]});
    assert_eq!(node.run_pod("online", always.clone()), "ran\n");
    registry.set(Mood::Answering("403 Forbidden"));
    node.add_pod("refused", always.clone());
    node.wait_for_event("Failed", "403 Forbidden");
    node.remove_pod("refused");
    drop(registry);
    assert_eq!(node.run_pod("offline", always), "ran\n");
}
