//! The manifest folder and the manifest URL, with real pods.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::{TestNode, container_status, eventually, pod_manifest, wait_until};

fn saying(word: &str) -> Value {
    json!({"containers": [{"sh": format!("echo {word}; exec sleep 1000")}]})
}

#[track_caller]
fn container_id(node: &TestNode, name: &str) -> Value {
    container_status(&node.wait_for_phase(name, "Running"), "main")["containerID"].clone()
}

/// How many times each event with this reason has occurred.
fn counts(node: &TestNode, reason: &str) -> Vec<Value> {
    node.events().iter().filter(|event| event["reason"] == reason).map(|event| event["count"].clone()).collect()
}

/// Answers the next request, and returns its head.
#[track_caller]
fn answer(listener: &TcpListener, status: u16, body: &str) -> String {
    let (mut stream, _) = eventually("a request", || listener.accept().map_err(|error| error.to_string()));
    let head: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    head.join("\n").to_lowercase()
}

fn with_url() -> (TestNode, TcpListener) {
    let mut node = TestNode::new();
    let listener = node.inside(|| TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    node.flags.push(format!("--manifest-url=http://{}/pods", listener.local_addr().unwrap()));
    node.flags.push("--manifest-url-header=X-Site: north".into());
    (node, listener)
}

#[test]
fn adding_editing_and_removing_a_file_starts_replaces_and_stops_its_pod() {
    let node = TestNode::started();
    node.add_pod("web", saying("first"));
    node.wait_for_log("web", "main", "first");
    let first = node.pod("web").unwrap();
    assert_eq!(first["metadata"]["annotations"]["kubernetes.io/config.source"], "file");
    node.add_pod("web", saying("second"));
    assert_eq!(node.wait_for_log("web", "main", "second"), "second\n");
    assert_ne!(node.pod("web").unwrap()["metadata"]["uid"], first["metadata"]["uid"]);
    node.remove_pod("web");
}

#[test]
fn a_broken_edit_gives_one_event_and_the_pod_outlasts_it_and_a_reboot() {
    let mut node = TestNode::started();
    node.add_pod("web", saying("good"));
    let before = container_id(&node, "web");
    node.write_manifest("web.json", "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  contaners: []\n");
    let event = node.wait_for_event("FailedValidation", "web.json:5: ");
    assert!(event["message"].as_str().unwrap().contains("containers"), "{event}");
    node.add_pod("other", saying("other"));
    node.wait_for_phase("other", "Running");
    assert_eq!((container_id(&node, "web"), counts(&node, "FailedValidation")), (before, vec![json!(1)]));

    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    fs::remove_dir_all(node.manifests()).unwrap();
    node.start();
    node.wait_for_event("ManifestsUnreadable", "stay until it can be read again");
    node.wait_for_phase("web", "Running");
    node.wait_for_log("web", "main", "good");
}

#[test]
fn a_pod_reads_the_folders_config_maps_and_secrets_beside_other_kinds() {
    let node = TestNode::started();
    let spec = json!({"restartPolicy": "Never", "containers": [{
        "sh": "echo $COLOUR $WORD",
        "envFrom": [{"configMapRef": {"name": "settings"}}, {"secretRef": {"name": "settings"}}],
    }]});
    let others = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {COLOUR: red}}\n\
        ---\n{apiVersion: v1, kind: Secret, metadata: {name: settings}, stringData: {WORD: hush}}\n\
        ---\n{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web}}\n";
    node.write_manifest("all.yaml", format!("{}\n{others}", pod_manifest("web", spec)));
    node.wait_for_log("web", "main", "red hush");
    assert_eq!(counts(&node, "UnsupportedKind"), [1]);
}

/// The URL and the folder are read at the same tick, so a second request shows that the folder's turn has come too.
#[test]
fn the_periodic_reading_leaves_a_half_written_file_alone() {
    let (mut node, listener) = with_url();
    node.add_pod("web", saying("first"));
    node.start();
    let before = container_id(&node, "web");
    let mut file = fs::File::create(node.manifests().join("web.json")).unwrap();
    file.write_all(pod_manifest("web", saying("second")).to_string().as_bytes()).unwrap();
    answer(&listener, 200, "");
    answer(&listener, 200, &pod_manifest("remote", saying("remote")).to_string());
    node.wait_for_event("FailedValidation", "`image: host` is only for pods in the manifest folder");
    assert_eq!((container_id(&node, "web"), node.pod("remote")), (before, None));
    drop(file);
    node.wait_for_log("web", "main", "second");
}

#[test]
fn a_urls_pods_return_after_a_reboot_with_its_server_down() {
    let (mut node, listener) = with_url();
    node.import("example.com/base:1", &crate::harness::image::Image::base());
    let mut spec = saying("remote");
    spec["containers"][0]["image"] = "example.com/base:1".into();
    node.start();
    let head = answer(&listener, 200, &pod_manifest("web", spec).to_string());
    assert!(head.starts_with("get /pods ") && head.contains("\nx-site: north"), "{head}");
    assert_eq!(node.wait_for_phase("web", "Running")["metadata"]["annotations"]["kubernetes.io/config.source"], "http");

    node.coracle(&["reset"]).success();
    node.wait_for_exit();
    node.start();
    answer(&listener, 500, "");
    node.wait_for_event("ManifestsUnreadable", "status 500");
    node.wait_for_phase("web", "Running");

    node.kill();
    node.start();
    answer(&listener, 200, "");
    wait_until("only the agent and the keeper to be left", || node.pods().is_empty() && node.processes().len() <= 2);
}

#[test]
fn an_edit_from_the_url_is_rolled_back_and_stays_so_with_the_server_silent() {
    let (mut node, listener) = with_url();
    let image = "example.test/app:1";
    node.import(image, &crate::harness::image::Image::base());
    let mut pod = pod_manifest("web", saying("good"));
    pod["spec"]["containers"][0]["image"] = image.into();
    node.start();
    answer(&listener, 200, &pod.to_string());
    node.wait_for_pod("web", "readiness", |pod| container_status(pod, "main")["ready"] == true);

    // A new agent asks at once.
    node.kill();
    while listener.accept().is_ok() {}
    node.start();
    pod["metadata"]["annotations"] = json!({"coracle/rollback-after": "1s"});
    pod["spec"]["containers"][0]["command"] = json!(["/no-such-program"]);
    answer(&listener, 200, &pod.to_string());
    let is_back = |pod: &Value| {
        pod["metadata"]["annotations"]["coracle/rolled-back"].is_string() && pod["status"]["phase"] == "Running"
    };
    node.wait_for_pod("web", "the rollback", is_back);
    node.kill();
    node.coracle(&["reset"]).success();
    node.start();
    node.wait_for_pod("web", "the rollback after a reboot", is_back);
    node.wait_for_log("web", "main", "good");
}

#[test]
fn a_node_that_is_alone_for_a_while_erases_nothing_of_pods_that_it_does_not_hear_of() {
    let mut node = TestNode::started();
    let container = json!({
        "sh": "echo run >> /work/runs; echo runs $(wc -l < /work/runs); exec sleep 1000",
        "volumeMounts": [{"name": "work", "mountPath": "/work"}],
    });
    let spec = json!({"volumes": [{"name": "work", "emptyDir": {}}], "containers": [container]});
    node.add_pod("away", spec.clone());
    node.wait_for_log("away", "main", "runs 1");
    let kept = node.state_dir().join("kept/cluster");
    for (flags, is_spared) in [(&["--spare-cluster-pods"][..], true), (&[], false)] {
        node.coracle(&["stop"]).success();
        node.wait_for_exit();
        fs::create_dir_all(&kept).unwrap();
        fs::remove_file(node.manifests().join("away.json")).unwrap();
        node.start_with(node.agent_command().args(flags));
        assert_eq!(node.run_pod(&format!("local-{is_spared}"), json!({"containers": [{"sh": "echo ran"}]})), "ran\n");
        assert_eq!(kept.exists(), is_spared);
        node.add_pod("away", spec.clone());
        node.wait_for_log("away", "main", if is_spared { "runs 2" } else { "runs 1" });
    }
}

#[test]
fn a_missing_folder_deletes_no_stored_object_and_holds_up_no_pod() {
    let mut node = TestNode::started();
    let variables = ["words", "absent"].map(|name| json!({"configMapRef": {"name": name, "optional": true}}));
    let words =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"WORD": "ahoy"}});
    node.write_manifest("words.json", words.to_string());
    let spec = json!({"containers": [{"sh": "echo $WORD; exec sleep 1000", "envFrom": variables}]});
    node.add_workload("Deployment", "web", spec);
    let has_spoken = |node: &TestNode| {
        let says_it =
            |pod: &Value| node.coracle(&["logs", pod["metadata"]["name"].as_str().unwrap()]).stdout == "ahoy\n";
        node.pods().iter().any(|pod| pod["status"]["phase"] == "Running" && says_it(pod))
    };
    wait_until("the pod", || has_spoken(&node));
    node.coracle(&["stop"]).success();
    node.wait_for_exit();
    fs::remove_dir_all(node.state_dir().join("logs")).unwrap();
    node.flags.push(format!("--manifests={}", node.files().join("mistyped").display()));
    node.start();
    wait_until("the pod to return", || has_spoken(&node));
    assert!(node.state_dir().join("store/deployments/default_web.json").exists());
}
