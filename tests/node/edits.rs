//! Edits that wait for their images, and edits that are rolled back, across restarts and reboots.

use std::fs;

use serde_json::{Value, json};

use crate::harness::image::Image;
use crate::harness::{Process, TestNode, eventually, pod_manifest, wait_until};

const MISSING: &str = "127.0.0.1:1/late:1";
const SHORT: &str = "2s";
const LONG: &str = "1h";

/// One version of the pods of `app`. `kind` is `Pod`, `DaemonSet`, or a Deployment's strategy.
#[derive(Clone, Copy)]
struct Version {
    kind: &'static str,
    /// One that starts with `bad` is never Ready, and `brief` is for a moment.
    word: &'static str,
    image: &'static str,
    limit: Option<&'static str>,
}

impl Version {
    fn of(kind: &'static str, word: &'static str) -> Self {
        Self { kind, word, image: "host", limit: None }
    }

    fn within(self, limit: &'static str) -> Self {
        Self { limit: Some(limit), ..self }
    }

    fn unpullable(self) -> Self {
        Self { image: MISSING, ..self }
    }

    fn manifest(self, node: &TestNode) -> Value {
        let (app, word) = (self.kind.to_lowercase(), self.word);
        let rest = if word == "brief" { "sleep 1" } else { "sleep 9999 & wait" };
        let mut spec = json!({
            "metadata": {"labels": {"app": app, "word": word}},
            "volumes": [{"name": "host", "hostPath": {"path": node.files()}}],
            "containers": [{
                "image": self.image,
                "sh": format!("trap exit TERM; echo {word} >> /host/{app}; {rest}"),
                "volumeMounts": [{"name": "host", "mountPath": "/host"}],
            }],
        });
        if word.starts_with("bad") {
            spec["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 1}});
        }
        let mut object = pod_manifest(&app, spec);
        if self.kind != "Pod" {
            let template = json!({"metadata": {"labels": object["metadata"]["labels"]}, "spec": object["spec"]});
            let mut spec = json!({"selector": {"matchLabels": {"app": app}}, "template": template});
            match self.kind {
                "Recreate" => spec["strategy"] = json!({"type": "Recreate"}),
                "NoSurge" => {
                    spec["strategy"] = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
                    spec["template"]["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
                }
                _ => {}
            }
            let kind = if self.kind == "DaemonSet" { self.kind } else { "Deployment" };
            object = json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": app}, "spec": spec});
        }
        if let Some(limit) = self.limit {
            object["metadata"]["annotations"] = json!({"coracle/rollback-after": limit});
        }
        object
    }
}

struct Apps {
    node: TestNode,
    kinds: &'static [&'static str],
}

impl Apps {
    /// With version `one` Ready, which has no annotation.
    fn new(kinds: &'static [&'static str]) -> Self {
        let apps = Self { node: TestNode::started(), kinds };
        apps.write("one", &|version| version);
        apps.await_ready("one");
        apps
    }

    fn write(&self, word: &'static str, adjust: &dyn Fn(Version) -> Version) {
        for kind in self.kinds {
            let manifest = adjust(Version::of(kind, word)).manifest(&self.node);
            self.node.write_manifest(&format!("{kind}.json"), manifest.to_string());
        }
    }

    /// The versions whose containers have started, in order.
    fn starts(&self, kind: &str) -> Vec<String> {
        let trace = fs::read_to_string(self.node.files().join(kind.to_lowercase())).unwrap_or_default();
        trace.lines().map(String::from).collect()
    }

    fn count(&self, word: &str) -> Vec<usize> {
        self.kinds.iter().map(|kind| self.starts(kind).iter().filter(|started| *started == word).count()).collect()
    }

    #[track_caller]
    fn await_starts(&self, word: &str, times: usize) {
        eventually(&format!("{times} starts of {word}"), || match self.count(word) {
            counts if counts.iter().all(|count| *count == times) => Ok(()),
            counts => Err(format!("{counts:?}")),
        });
    }

    /// Until this version is Ready for every kind, and no other has a container.
    #[track_caller]
    fn await_ready(&self, word: &str) {
        eventually(&format!("version {word} alone"), || {
            let mut pods = self.node.pods();
            pods.retain(|pod| pod["status"]["containerStatuses"][0]["containerID"].is_string());
            let state = |pod: &Value| {
                (pod["metadata"]["labels"].clone(), pod["status"]["containerStatuses"][0]["ready"] == true)
            };
            let seen = Vec::from_iter(pods.iter().map(state));
            let is_so =
                seen.len() == self.kinds.len() && seen.iter().all(|(labels, ready)| labels["word"] == word && *ready);
            if is_so && !self.count(word).contains(&0) { Ok(()) } else { Err(format!("{seen:?}")) }
        });
    }

    /// Until every kind has had this event from the running agent.
    #[track_caller]
    fn await_events(&self, reason: &str, text: &str) {
        eventually(&format!("{reason} for each kind"), || {
            let events = self.node.events();
            let has = |kind: &&str| {
                events.iter().any(|event| {
                    let name = event["involvedObject"]["name"].as_str().unwrap();
                    (event["reason"] == reason && event["type"] == "Warning")
                        && event["message"].as_str().unwrap().contains(text)
                        && name.trim_end_matches("-test") == kind.to_lowercase()
                })
            };
            self.kinds.iter().find(|kind| !has(kind)).map_or(Ok(()), |kind| Err(format!("none for {kind}")))
        });
    }

    /// The agent gets no warning, and the tmpfs is lost.
    fn power_off(&mut self) {
        self.node.kill();
        self.node.coracle(&["reset"]).success();
    }

    fn reboot(&mut self) {
        self.power_off();
        self.node.start();
    }

    fn shut_down_and_boot(&mut self) {
        self.node.coracle(&["stop"]).success();
        self.node.wait_for_exit();
        self.node.coracle(&["reset"]).success();
        self.node.start();
    }

    fn records(&self) -> Vec<Value> {
        let files = fs::read_dir(self.node.state_dir().join("versions")).into_iter().flatten();
        let whole = files.map(|file| file.unwrap().path()).filter(|path| path.extension().unwrap() == "json");
        whole.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok()).collect()
    }
}

const GUARDED: &[&str] = &["Pod", "Rolling", "Recreate", "NoSurge"];

#[test]
fn an_edit_that_lacks_its_image_stops_nothing_even_after_a_reboot() {
    let mut apps = Apps::new(&["Pod", "Rolling", "Recreate", "NoSurge", "DaemonSet"]);
    apps.write("two", &Version::unpullable);
    apps.await_events("EditNotApplied", "127.0.0.1:1");
    let of_workload = |event: &Value| event["reason"] == "Failed" && event["involvedObject"]["name"] == "recreate";
    assert_eq!(apps.node.events().into_iter().find(of_workload).unwrap()["involvedObject"]["kind"], "Deployment");
    apps.await_ready("one");
    apps.await_starts("one", 1);
    apps.write("three", &Version::unpullable);
    apps.reboot();
    apps.await_events("EditNotApplied", "127.0.0.1:1");
    apps.await_starts("one", 2);
    apps.await_ready("one");

    apps.node.import(MISSING, &Image::base());
    apps.await_ready("three");
    apps.reboot();
    apps.await_starts("three", 2);
    apps.await_starts("one", 2);
    assert!(!apps.node.state_dir().join("versions").exists());
}

#[test]
fn an_edit_made_while_the_node_is_off_is_prepared_too() {
    let mut apps = Apps::new(&["Pod"]);
    let pods = apps.node.state_dir().join("pods");
    let has_record = |file: fs::DirEntry| file.path().extension().is_some_and(|extension| extension == "json");
    let await_record = || wait_until("the pod's record", || fs::read_dir(&pods).unwrap().flatten().any(has_record));
    await_record();
    apps.power_off();
    apps.write("two", &Version::unpullable);
    apps.node.start();
    apps.await_events("EditNotApplied", "127.0.0.1:1");
    apps.await_starts("one", 2);
    // One that needs nothing starts with no detour.
    apps.power_off();
    apps.write("three", &|version| version);
    apps.node.start();
    apps.await_ready("three");
    assert_eq!(apps.starts("Pod"), ["one", "one", "three"]);
}

#[test]
fn a_version_that_is_not_ready_is_rolled_back_until_the_manifest_changes() {
    let mut apps = Apps::new(GUARDED);
    apps.write("bad", &|version| version.within(SHORT));
    apps.await_events("RolledBack", "within 2s");
    apps.await_ready("one");
    assert!(apps.node.coracle(&["pods"]).stderr.contains("Pod pod-test is rolled back"));
    // A surge never stops the old pod.
    let (good, bad) = ([2, 1, 2, 2], apps.count("bad"));
    wait_until("the old versions to start", || apps.count("one") == good);
    apps.node.kill();
    apps.node.start();
    apps.await_events("RolledBack", "within 2s");
    apps.await_ready("one");
    assert_eq!(apps.count("one"), good);
    apps.reboot();
    apps.await_events("RolledBack", "within 2s");
    apps.await_ready("one");
    assert_eq!(apps.count("bad"), bad);

    apps.write("two", &|version| version.within(LONG));
    apps.await_ready("two");
    assert_eq!(apps.node.coracle(&["pods"]).stderr, "");
    let has_passed = |record: &Value| record["spec"].as_str().unwrap().contains("echo two");
    wait_until("the trials to end", || {
        apps.records().iter().filter(|record| has_passed(record)).count() == GUARDED.len()
    });
    apps.write("brief", &|version| version.within("5s"));
    apps.await_events("RolledBack", "within 5s");
    apps.await_ready("two");

    GUARDED.iter().for_each(|kind| fs::remove_file(apps.node.manifests().join(format!("{kind}.json"))).unwrap());
    wait_until("the records to go", || apps.records().is_empty());
}

#[test]
fn a_trial_is_given_up_at_the_second_reboot() {
    let mut apps = Apps::new(GUARDED);
    apps.write("bad", &|version| version.within(LONG));
    apps.await_starts("bad", 1);
    apps.reboot();
    apps.await_starts("bad", 2);
    apps.reboot();
    apps.await_events("RolledBack", "on trial twice");
    apps.await_ready("one");
    apps.await_starts("bad", 2);
}

#[test]
fn a_trial_and_its_rollback_outlast_a_graceful_shutdown() {
    let mut apps = Apps::new(GUARDED);
    // It keeps the agent at work after the others have stopped.
    let slow = json!({"containers": [{"sh": "trap 'sleep 2; exit' TERM; echo ready; sleep 9999 & wait"}]});
    apps.node.add_pod("slow", slow);
    apps.write("bad", &|version| version.within(LONG));
    apps.await_starts("bad", 1);
    apps.node.wait_for_log("slow", "main", "ready");
    apps.shut_down_and_boot();
    apps.await_starts("bad", 2);
    for _ in 0..2 {
        let before = apps.count("one");
        apps.shut_down_and_boot();
        apps.await_events("RolledBack", "on trial twice");
        wait_until("the old versions", || apps.count("one").iter().zip(&before).all(|(now, then)| now > then));
        apps.await_starts("bad", 2);
    }
}

/// Begins a `coracle stop` that lasts until `/host/go` exists, for which every pod of `stubborn` waits.
fn begin_stop(node: &TestNode) -> Process {
    let stop = Process::spawn(&mut node.command(&["stop"]));
    wait_until("the stop signal", || node.files().join("stopping").exists());
    stop
}

fn stubborn(node: &TestNode, image: &str) -> Value {
    let linger = "touch /host/stopping; until [ -e /host/go ]; do sleep 0.1; done; exit";
    let script =
        format!("trap '{linger}' TERM; echo >> /work/runs; echo runs $(wc -l < /work/runs); sleep 9999 & wait");
    let mounts = ["host", "work"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    json!({
        "terminationGracePeriodSeconds": 600,
        "volumes": [{"name": "host", "hostPath": {"path": node.files()}}, {"name": "work", "emptyDir": {}}],
        "containers": [{"image": image, "sh": script, "volumeMounts": mounts}],
    })
}

#[test]
fn a_halt_that_is_given_up_costs_no_pod_that_waits_for_its_edit() {
    let mut node = TestNode::started();
    node.add_pod("app", stubborn(&node, "host"));
    node.wait_for_log("app", "main", "runs 1");
    node.add_pod("app", stubborn(&node, MISSING));
    node.wait_for_event("EditNotApplied", "127.0.0.1:1");
    drop(begin_stop(&node));
    node.kill();
    node.start();
    // This comes in the same list as the edit.
    node.add_pod("witness", json!({"containers": [{"sh": "exec sleep 9999"}]}));
    node.wait_for_phase("witness", "Running");
    fs::write(node.files().join("go"), "").unwrap();
    node.wait_for_log("app", "main", "runs 2");
}

#[test]
fn a_halt_that_is_given_up_leaves_nothing_of_a_pod_whose_edit_can_start() {
    let mut node = TestNode::started();
    node.add_pod("app", stubborn(&node, "host"));
    node.wait_for_log("app", "main", "runs 1");
    let folders = fs::read_dir(node.state_dir().join("pods")).unwrap().map(|entry| entry.unwrap().path());
    let old = folders.into_iter().find(|path| path.is_dir()).unwrap();
    drop(begin_stop(&node));
    node.kill();
    node.add_pod("app", json!({"containers": [{"sh": "echo edited; exec sleep 9999"}]}));
    node.start();
    node.run_pod("witness", json!({"containers": [{"sh": "true"}]}));
    fs::write(node.files().join("go"), "").unwrap();
    node.wait_for_log("app", "main", "edited");
    assert!(!old.exists());
}

#[test]
fn a_trial_does_not_run_out_during_a_halt() {
    let mut apps = Apps::new(&["Recreate"]);
    apps.node.add_pod("slow", stubborn(&apps.node, "host"));
    apps.node.wait_for_log("slow", "main", "runs 1");
    apps.write("two", &|version| version.within("9s"));
    apps.await_starts("two", 1);
    let mut stop = begin_stop(&apps.node);
    let failures = |apps: &Apps| Vec::from_iter(apps.records().iter().map(|record| record["failure"].clone()));
    let before = failures(&apps);
    std::thread::sleep(std::time::Duration::from_secs(10));
    fs::write(apps.node.files().join("go"), "").unwrap();
    stop.wait().success();
    apps.node.wait_for_exit();
    assert_eq!((before.len(), failures(&apps)), (1, before));
    apps.node.start();
    // Until it has set its trap, it would miss the last stop signal and use up its grace period.
    apps.node.wait_for_log("slow", "main", "runs 2");
}

#[test]
fn an_edit_during_a_trial_falls_back_on_the_version_before_both() {
    let apps = Apps::new(GUARDED);
    apps.write("bad", &|version| version.within(LONG));
    apps.await_starts("bad", 1);
    apps.write("two", &|version| version.within(LONG).unpullable());
    apps.await_events("EditNotApplied", "127.0.0.1:1");
    apps.await_ready("one");
    apps.write("bad-too", &|version| version.within(LONG));
    apps.await_starts("bad-too", 1);
    apps.write("bad-again", &|version| version.within(SHORT));
    apps.await_events("RolledBack", "within 2s");
    apps.await_ready("one");
}

#[test]
fn a_first_version_is_not_rolled_back_and_a_bad_limit_is_refused() {
    let apps = Apps { node: TestNode::started(), kinds: &["Pod", "Recreate"] };
    apps.write("bad", &|version| version.within(SHORT));
    apps.await_events("CannotRollBack", "none to go back to");
    apps.await_starts("bad", 1);
    apps.write("two", &|version| version.within("soon"));
    for kind in apps.kinds {
        apps.node.wait_for_event("FailedValidation", &format!("{kind}.json:1: "));
    }
    apps.node.wait_for_event("FailedValidation", "such as 90s");
    let check = apps.node.coracle(&["check", apps.node.manifests().to_str().unwrap()]);
    assert!(check.code == 1 && check.stderr.matches("such as 90s").count() == 2, "{check:?}");
    assert_eq!((apps.count("two"), apps.records()), (vec![0, 0], Vec::new()));
}

#[test]
fn a_damaged_record_costs_only_the_rollback() {
    let mut apps = Apps::new(&["Pod"]);
    apps.write("bad", &|version| version.within(SHORT));
    apps.await_events("RolledBack", "within 2s");
    apps.await_ready("one");
    apps.power_off();
    for file in fs::read_dir(apps.node.state_dir().join("versions")).unwrap() {
        fs::write(file.unwrap().path(), "{}").unwrap();
    }
    apps.node.start();
    apps.node.wait_for_event("DamagedFile", "no version to go back to");
    apps.node.wait_for_pod("pod", "the manifest's version", |pod| pod["metadata"]["labels"]["word"] == "bad");
}
