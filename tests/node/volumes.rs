//! Volumes of static pods, and what becomes of them when the folder changes or the agent dies.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use crate::harness::image::{Image, Layer};
use crate::harness::{TestNode, container_status, eventually};

fn write_object(node: &TestNode, kind: &str, name: &str, data: Value) {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: data});
    node.write_manifest(&format!("{name}.json"), object.to_string());
}

/// A pod whose container mounts each volume at `/NAME`.
fn mounting(volumes: Value, script: &str) -> Value {
    let names = volumes.as_array().unwrap().iter().map(|volume| volume["name"].as_str().unwrap());
    let mounts: Vec<_> = names.map(|name| json!({"name": name, "mountPath": format!("/{name}")})).collect();
    json!({"volumes": volumes, "containers": [{"sh": script, "volumeMounts": mounts}]})
}

#[track_caller]
fn wait_for_output(node: &TestNode, script: &str, want: &str) {
    eventually(&format!("`{script}` to print {want:?}"), || match node.exec("app", "main", script) {
        output if output.stdout == want => Ok(()),
        output => Err(output.stdout + &output.stderr),
    });
}

#[test]
fn files_follow_the_folder_and_outlast_their_source_and_the_agent() {
    let mut node = TestNode::started();
    let volumes = json!([
        {"name": "conf", "configMap": {"name": "settings"}},
        {"name": "spare", "secret": {"secretName": "vault", "optional": true}},
    ]);
    node.add_pod("app", mounting(volumes, "exec sleep 1000"));
    node.wait_for_event("FailedMount", "configmap \"settings\" not found");
    write_object(&node, "ConfigMap", "settings", json!({"kept": "1", "dropped": "1"}));
    wait_for_output(&node, "grep . /conf/*; ls /spare", "/conf/dropped:1\n/conf/kept:1\n");

    write_object(&node, "ConfigMap", "settings", json!({"kept": "2"}));
    wait_for_output(&node, "ls /conf; cat /conf/kept", "kept\n2");
    let version = node.exec("app", "main", "readlink /conf/..data").success();

    node.kill();
    fs::remove_file(node.manifests().join("settings.json")).unwrap();
    node.start();
    node.wait_for_event("FailedMount", "configmap \"settings\" not found");
    write_object(&node, "Secret", "vault", json!({"word": "sesame"}));
    wait_for_output(&node, "cat /spare/word /conf/kept; readlink /conf/..data", &format!("sesame2{version}"));
    assert_eq!(container_status(&node.pod("app").unwrap(), "main")["restartCount"], 0);
}

#[test]
fn generated_files_are_in_ram_and_a_container_cannot_fill_the_nodes() {
    let node = TestNode::started();
    write_object(&node, "ConfigMap", "settings", json!({"run": "#!/bin/sh\necho ran"}));
    let volumes = json!([{"name": "conf", "configMap": {"name": "settings", "defaultMode": 0o555}}]);
    let script = "/conf/run; stat -f -c %T /conf /etc/hosts /etc/hostname /etc/resolv.conf | uniq
        head -c 9M /dev/zero 2>/dev/null >> /etc/hosts || echo full";
    assert_eq!(node.run_pod("app", mounting(volumes, script)), "ran\ntmpfs\nfull\n");
}

#[test]
fn empty_dirs_outlast_the_container_and_the_agent_but_not_the_pod() {
    let mut node = TestNode::started();
    let volumes = json!([{"name": "disk", "emptyDir": {}}, {"name": "ram", "emptyDir": {"medium": "Memory"}}]);
    let script = "printf x | tee -a /disk/n /ram/n > /dev/null; echo $(cat /disk/n) $(cat /ram/n)
        until test -e /quit; do sleep 0.1; done";
    node.add_pod("app", mounting(volumes.clone(), script));
    node.wait_for_log("app", "main", "x x\n");
    node.kill();
    node.start();
    eventually("the container to restart", || {
        node.exec("app", "main", "test $(cat /disk/n) = x && touch /quit");
        let log = node.logs("app", "main").stdout;
        if log == "xx xx\n" { Ok(()) } else { Err(log) }
    });
    node.remove_pod("app");
    node.add_pod("app", mounting(volumes, script));
    assert_eq!(node.wait_for_log("app", "main", "\n"), "x x\n");
}

#[test]
fn a_static_pod_that_outgrows_its_empty_dir_is_warned_and_not_evicted() {
    let node = TestNode::started();
    let volumes = json!([{"name": "work", "emptyDir": {"sizeLimit": "1Mi"}}]);
    node.add_pod("app", mounting(volumes, "mkdir /work/a; head -c 2M /dev/urandom > /work/a/b; exec sleep 1000"));
    let event = node.wait_for_event("LimitNotEnforced", "Usage of EmptyDir volume \"work\" exceeds the limit \"1Mi\"");
    assert_eq!(event["type"], "Warning");
    node.wait_for_phase("app", "Running");
}

#[test]
fn links_that_a_container_plants_lead_nowhere() {
    let mut node = TestNode::started();
    let canary = node.files().join("canary");
    fs::create_dir(&canary).unwrap();
    fs::write(canary.join("note"), "private").unwrap();
    let access =
        || [canary.clone(), canary.join("note")].map(|path| path.metadata().map(|m| (m.gid(), m.mode())).unwrap());
    let before = access();
    let mount = |sub_path: &str| json!([{"name": "ram", "mountPath": "/ram", "subPath": sub_path}]);
    // Closing the top directory makes a new agent apply `fsGroup` to the whole volume again.
    let plant = format!("ln -s {} /ram/out; chmod 700 /ram", canary.display());
    let spec = json!({
        "securityContext": {"fsGroup": 2500},
        "volumes": [{"name": "ram", "emptyDir": {"medium": "Memory"}}],
        "initContainers": [{"name": "plant", "sh": plant, "volumeMounts": mount("")}],
        "containers": [
            {"sh": "exec sleep 1000", "volumeMounts": mount("")},
            {"name": "follow", "sh": "cat /ram/note", "volumeMounts": mount("out")},
        ],
    });
    node.add_pod("app", spec);
    node.wait_for_event("Failed", "subPath");
    wait_for_output(&node, "stat -c %a /ram", "2700\n");
    node.kill();
    node.start();
    wait_for_output(&node, "stat -c %a /ram", "2770\n");
    assert_eq!(node.logs("app", "follow").stdout, "");
    node.remove_pod("app");
    assert_eq!(access(), before);
}

#[test]
fn a_host_path_is_checked_shared_and_left_behind() {
    let node = TestNode::started();
    let (data, link) = (node.files().join("data"), node.files().join("link"));
    let volumes = json!([{"name": "data", "hostPath": {"path": link, "type": "Directory"}}]);
    node.add_pod("app", mounting(volumes, "echo kept > /data/note; echo done; exec sleep 1000"));
    node.wait_for_event("FailedMount", "is not a directory");
    fs::create_dir(&data).unwrap();
    symlink(&data, link).unwrap();
    node.wait_for_log("app", "main", "done");
    node.remove_pod("app");
    assert_eq!(fs::read_to_string(data.join("note")).unwrap(), "kept\n");
}

#[test]
fn mounts_nest_in_generated_volumes_but_never_write_to_a_read_only_host_path() {
    let node = TestNode::started();
    write_object(&node, "ConfigMap", "settings", json!({"word": "ahoy\n"}));
    let spec = |outer: &str| {
        let mounts = json!([
            {"name": outer, "mountPath": "/outer", "readOnly": true},
            {"name": "conf", "mountPath": "/outer/file", "subPath": "word"},
            {"name": "conf", "mountPath": "/outer/deep/dir"},
        ]);
        json!({
            "volumes": [{"name": "conf", "configMap": {"name": "settings"}}, {"name": "host", "hostPath": {"path": node.files()}}],
            "containers": [{"sh": "cat /outer/file /outer/deep/dir/word", "volumeMounts": mounts}],
        })
    };
    assert_eq!(node.run_pod("generated", spec("conf")), "ahoy\nahoy\n");
    node.add_pod("host", spec("host"));
    node.wait_for_event("Failed", "Read-only file system");
    assert_eq!(fs::read_dir(node.files()).unwrap().count(), 0);
}

#[test]
fn an_images_volumes_are_seeded_and_writable_unless_a_mount_covers_them() {
    let node = TestNode::started();
    let files = Layer::new()
        .symlink("alias", "/store")
        .dir("covered", 0o755)
        .file("covered/hidden", 0o644, "")
        .owner(7, 8)
        .dir("store", 0o750)
        .dir("store/sub", 0o2700)
        .file("store/sub/seed", 0o4750, "from the image\n")
        .symlink("store/link", "/etc");
    let volumes = json!({"/alias": {}, "/covered/": {}, "/absent": {}});
    node.import("shop.test/db:1", &Image::base().layer(files).config("Volumes", volumes));
    let script = "cd /store; cat sub/seed; stat -c '%a %u:%g' . sub sub/seed /absent; readlink link; ls /covered
        touch new /absent/new";
    let mut spec = mounting(json!([{"name": "covered", "emptyDir": {}}]), script);
    spec["containers"][0]["image"] = "shop.test/db:1".into();
    spec["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
    assert_eq!(node.run_pod("app", spec), "from the image\n750 7:8\n2700 7:8\n4750 7:8\n755 0:0\n/etc\n");
}

#[test]
fn a_recursive_read_only_mount_covers_the_mounts_below_it_and_says_so() {
    let node = TestNode::started();
    let inner = node.files().join("inner");
    fs::create_dir(&inner).unwrap();
    node.inside(|| mount("tmpfs", &inner, "tmpfs", MountFlags::empty(), None).unwrap());
    let mounts = ["Disabled", "Enabled", "IfPossible"].map(
        |mode| json!({"name": "v", "mountPath": format!("/m/{mode}"), "readOnly": true, "recursiveReadOnly": mode}),
    );
    let spec = json!({
        "volumes": [{"name": "v", "hostPath": {"path": node.files()}}],
        "containers": [{"sh": "for d in /m/* /m/*/inner; do touch $d/x 2>/dev/null && echo $d; done; true", "volumeMounts": mounts}],
    });
    assert_eq!(node.run_pod("app", spec), "/m/Disabled/inner\n");
    let pod = node.pod("app").unwrap();
    let reported = &container_status(&pod, "main")["volumeMounts"];
    assert_eq!([0, 1, 2].map(|at| &reported[at]["recursiveReadOnly"]), ["Disabled", "Enabled", "Enabled"]);
}
