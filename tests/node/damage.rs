//! Each kind of file in the state folder, damaged in each way while the node is down.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::image::{Image, Layer};
use crate::harness::registry::{self, Mood, Registry};
use crate::harness::{NODE_IP, Process, TestNode, eventually, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Empty,
    Truncated,
    Garbage,
    Folder,
}

const HARMS: [Harm; 4] = [Harm::Empty, Harm::Truncated, Harm::Garbage, Harm::Folder];

/// Leaves the node as a reboot would, and makes `path` a damaged file, whatever it was.
fn damage(node: &mut TestNode, path: &Path, harm: Harm) {
    println!("{harm:?}: {}", path.display());
    reboot(node);
    let whole = if path.is_file() { fs::read(path).unwrap() } else { Vec::new() };
    // The reset takes this one away.
    if !path.ends_with("images/held") {
        fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).unwrap();
    }
    match harm {
        Harm::Empty => fs::write(path, ""),
        Harm::Truncated => fs::write(path, &whole[..whole.len() * 2 / 5]),
        Harm::Garbage => fs::write(path, b"\xff\xfe\0{garbage\n".repeat(9)),
        Harm::Folder => fs::create_dir_all(path.join("inside")),
    }
    .unwrap();
    node.start();
}

fn reboot(node: &mut TestNode) {
    node.kill();
    node.coracle(&["reset"]).success();
    // So that only a pod that runs again has a log.
    let logs = node.state_dir().join("logs");
    assert!(fs::remove_dir_all(&logs).is_ok() || !logs.exists());
}

/// The first path in a folder of the state whose name ends so, once there is one.
fn find(node: &TestNode, folder: &str, ending: &str) -> PathBuf {
    eventually(&format!("{folder}/*{ending}"), || {
        let entries = fs::read_dir(node.state_dir().join(folder)).map_err(|error| error.to_string())?;
        let mut paths = entries.map(|entry| entry.unwrap().path());
        let is_wanted = |name: &str| name.ends_with(ending) && !name.ends_with(".tmp");
        paths.find(|path| is_wanted(path.to_str().unwrap())).ok_or_else(|| "none".into())
    })
}

fn wait_for_notice(node: &TestNode, reason: &str, path: &Path) -> String {
    node.wait_for_event(reason, &format!("{} is damaged", path.display()))["message"].as_str().unwrap().into()
}

fn assert_set_aside(node: &TestNode, reason: &str, path: &Path) {
    let notice = wait_for_notice(node, reason, path);
    let aside = notice.split_once("It is now ").and_then(|(_, rest)| rest.split_once(". "));
    assert!(aside.is_some_and(|(aside, _)| Path::new(aside).exists()), "{notice}");
}

/// A node with a pod `web` that prints a file of its image's top layer, and a ConfigMap and a claim in its store.
fn furnished() -> (TestNode, Registry) {
    let node = TestNode::started();
    let image = Image::scratch().layer(Layer::new().programs(["sh", "cat", "sleep"]));
    let registry = Registry::start(&node, &image.layer(Layer::new().file("note", 0o644, "ahoy\n")), Mood::Willing);
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"word": "matey"}},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim},
    ]});
    node.write_manifest("objects.json", objects.to_string());
    let container = json!({
        "image": registry::NAME, "imagePullPolicy": "Always",
        "sh": "cat /note /words/word >/data/said && cat /data/said >/scratch/said && cat /scratch/said; echo; exec sleep 1000",
        "volumeMounts": (["words", "data", "scratch"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}))),
    });
    let volumes = json!([
        {"name": "words", "configMap": {"name": "words"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "scratch", "emptyDir": {}},
    ]);
    node.add_pod("web", json!({"containers": [container], "volumes": volumes}));
    wait_for_web(&node);
    (node, registry)
}

fn wait_for_web(node: &TestNode) {
    node.wait_for_log("web", "main", "ahoy\nmatey");
}

#[test]
fn a_damaged_file_is_set_aside_and_made_again() {
    let (mut node, _registry) = furnished();
    let state = node.state_dir();
    let mut paths = ["format", "pki/api.pem", "api-address", "service-cidr"].map(|name| state.join(name)).to_vec();
    let found = [("images/records", ""), ("pods", ".json"), ("store/configmaps", "_words.json")];
    paths.extend(found.map(|(folder, ending)| find(&node, folder, ending)));
    paths.extend([find(&node, "images/layers", "").join("size"), find(&node, "last-good/file", "")]);
    for path in paths {
        // Half of a number is a number.
        for harm in HARMS.into_iter().filter(|harm| *harm != Harm::Truncated || !path.ends_with("size")) {
            if path.ends_with("size") {
                // It is read only when a record is made.
                fs::remove_file(find(&node, "images/records", "")).unwrap();
            }
            damage(&mut node, &path, harm);
            if path.starts_with(state.join("last-good")) && harm == Harm::Truncated {
                wait_for_notice(&node, "DamagedFile", &path);
            } else {
                let is_object = path.starts_with(state.join("store"));
                assert_set_aside(&node, if is_object { "DamagedObject" } else { "DamagedFile" }, &path);
            }
            wait_for_web(&node);
            wait_until("the file to be made again", || path.is_file());
        }
    }
    reboot(&mut node);
    node.start();
    wait_for_web(&node);
    assert!(!node.events().iter().any(|event| event["reason"].as_str().unwrap().starts_with("Damaged")));
    node.coracle(&["kubeconfig"]).success();
}

#[test]
fn a_file_in_place_of_a_folder_is_set_aside_and_the_pod_runs() {
    let (mut node, _registry) = furnished();
    let (state, pod) = (node.state_dir(), find(&node, "pods", ".json").with_extension(""));
    let root = find(&node, "images/layers", "").join("root");
    for path in [root.clone(), root.parent().unwrap().into()] {
        damage(&mut node, &path, Harm::Garbage);
        wait_for_notice(&node, "DamagedFile", &root);
        wait_for_web(&node);
    }
    let names =
        "images/work images/records images/layers images last-good/file last-good pki pods store/configmaps store";
    for path in [pod.join("volumes"), pod].into_iter().chain(names.split(' ').map(|name| state.join(name))) {
        damage(&mut node, &path, Harm::Garbage);
        assert_set_aside(&node, "DamagedFile", &path);
        wait_for_web(&node);
        wait_until("the folder to be made again", || path.is_dir() || path.ends_with("work"));
    }
    for name in ["lock", "images/held"] {
        damage(&mut node, &state.join(name), Harm::Folder);
        wait_for_web(&node);
        let second = Process::spawn(&mut node.agent_command()).wait().failure();
        assert!(second.contains("another agent is using the state folder"), "{second}");
    }
    // A claim's data cannot be had again, and its pod must not take an empty folder for it.
    let data = state.join("claims/default/data");
    for path in data.ancestors().take(3) {
        damage(&mut node, path, Harm::Garbage);
        assert_set_aside(&node, "DamagedFile", path);
        node.wait_for_event("FailedMount", "claims/default/data is not a directory");
        fs::create_dir_all(&data).unwrap();
    }
    reboot(&mut node);
    node.start();
    wait_for_web(&node);
}

#[test]
fn a_lock_that_outlasts_its_agent_by_a_moment_does_not_refuse_the_next() {
    let mut node = TestNode::started();
    node.kill();
    let lock = fs::File::open(node.state_dir().join("lock")).unwrap();
    lock.lock().unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        lock.unlock()
    });
    node.start();
    assert_eq!(node.run_pod("app", json!({"containers": [{"sh": "echo ran"}]})), "ran\n");
}

#[test]
fn a_lost_folder_of_the_store_stops_no_pod_even_on_a_read_only_disk() {
    let mut node = TestNode::started();
    node.add_workload("Deployment", "web", json!({"containers": [{"sh": "exec sleep 1000"}]}));
    let running = |node: &TestNode| {
        let mut pods = node.pods().into_iter().filter(|pod| pod["status"]["phase"] == "Running");
        pods.next().map(|pod| pod["metadata"]["uid"].clone()).ok_or_else(|| "none".to_owned())
    };
    let (before, store) = (eventually("its pod", || running(&node)), node.state_dir().join("store"));
    let read_set = || fs::read_to_string(find(&node, "store/replicasets", ".json")).unwrap();
    let set = serde_json::from_str::<serde_json::Value>(&read_set()).unwrap()["metadata"]["uid"].clone();

    reboot(&mut node);
    // So that no new Deployment can hide the loss.
    fs::remove_file(node.manifests().join("web.json")).unwrap();
    let spoil = |path: &Path| fs::remove_dir_all(path).and_then(|()| fs::write(path, "garbage")).unwrap();
    spoil(&store.join("deployments"));
    node.start();
    assert_eq!(eventually("the pod to return", || running(&node)), before);
    let stored = fs::read_to_string(find(&node, "store/replicasets", ".json")).unwrap();
    assert!(stored.contains(set.as_str().unwrap()) && !stored.contains("ownerReferences"), "{stored}");

    node.kill();
    for path in [store.join("pods"), store] {
        spoil(&path);
        node.shell("mount --rbind $0 $0 && mount -o remount,bind,ro $0");
        node.start();
        assert!(wait_for_notice(&node, "DamagedFile", &path).contains("It stays where it is"));
        node.kill();
        node.shell("umount --lazy $0");
    }
    node.start();
}

#[test]
fn a_cluster_node_runs_its_pods_whichever_credential_is_damaged() {
    let mut node = TestNode::new();
    let (state, bootstrap) = (node.state_dir(), node.files().join("bootstrap"));
    let own = rcgen::generate_simple_self_signed(["test".to_owned()]).unwrap();
    let (pem, client) = (own.cert.pem() + &own.signing_key.serialize_pem(), state.join("pki/client.pem"));
    // Nothing listens there, in the node's own network namespace.
    let kubeconfig = |user| {
        let cluster = json!({"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": true});
        let config = json!({
            "current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}], "users": [{"name": "it", "user": user}],
        });
        config.to_string()
    };
    fs::write(&bootstrap, kubeconfig(json!({"token": "abcdef.0123456789abcdef"}))).unwrap();
    let joined = kubeconfig(json!({"client-certificate": client, "client-key": client}));
    let range = "10.77.0.0/24\n".to_owned();
    let files = [
        ("pki/kubeconfig", &joined),
        ("pki/client.pem", &pem),
        ("pki/serving.pem", &pem),
        ("pki/serving-signed.pem", &pem),
        ("pod-cidr", &range),
        ("own-pod-cidr", &range),
    ];
    node.flags = vec![format!("--bootstrap-kubeconfig={}", bootstrap.display()), "--rotate-server-certificates".into()];
    node.add_pod("web", json!({"hostNetwork": true, "containers": [{"sh": "echo ahoy; exec sleep 1000"}]}));
    node.start();
    node.wait_for_log("web", "main", "ahoy");
    fs::create_dir_all(state.join("pki")).unwrap();
    for (name, _) in files {
        for harm in HARMS {
            files.iter().for_each(|(name, text)| fs::write(state.join(name), text).unwrap());
            if name == "pki/serving.pem" {
                fs::remove_file(state.join("pki/serving-signed.pem")).unwrap();
            }
            damage(&mut node, &state.join(name), harm);
            node.wait_for_log("web", "main", "ahoy");
            // The node's own serving certificate is read for its first client.
            let connect = || node.inside(|| TcpStream::connect((NODE_IP, 10250))).map_err(|error| error.to_string());
            let _client = eventually("the node's server", connect);
            assert_set_aside(&node, "DamagedFile", &state.join(name));
            if ["pki/kubeconfig", "pki/serving.pem"].contains(&name) {
                wait_until("the file to be made again", || state.join(name).is_file());
            }
        }
        // As kubeadm does. From here on the node has no way to another certificate.
        let _ = fs::remove_file(&bootstrap);
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    fn snapshot(path: &Path, into: &mut Vec<String>) {
        let found = path.symlink_metadata().unwrap();
        into.push(format!("{} {} {:?}", path.display(), found.len(), found.modified().unwrap()));
        if found.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| snapshot(&entry.unwrap().path(), into));
        }
    }
    let (mut node, _registry) = furnished();
    reboot(&mut node);
    let (state, mut before, mut after) = (node.state_dir(), Vec::new(), Vec::new());
    fs::write(state.join("format"), "2\n").unwrap();
    // What looks like damage to this version may be right in that one.
    fs::write(state.join("cni"), "").unwrap();
    fs::write(find(&node, "images/records", ""), "").unwrap();
    snapshot(&state, &mut before);
    let others = [
        &["image", "ls"][..],
        &["image", "pull", registry::NAME],
        &["image", "rm", registry::NAME],
        &["reset"],
        &["kubeconfig"],
    ];
    for mut command in others.map(|args| node.command(args)).into_iter().chain([node.agent_command()]) {
        let refusal = Process::spawn(&mut command).wait().failure();
        assert!(refusal.contains("has format \"2\", and this version reads format 1"), "{refusal}");
    }
    snapshot(&state, &mut after);
    assert_eq!(before, after);
    fs::write(state.join("format"), "1\n").unwrap();
}
