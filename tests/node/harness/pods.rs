//! Static pods in the default namespace, by the names in their manifests, seen through the client commands.

use serde_json::{Value, json};

use super::{NODE_NAME, Output, TestNode, eventually};

/// A Pod with `spec`, which may also hold `metadata`. Unless it says otherwise the grace period is 1 s, and a
/// container is called `main` and runs `image: host`. A container's `sh` is short for `command: [sh, -c, ...]`.
pub fn pod_manifest(name: &str, mut spec: Value) -> Value {
    let fields = spec.as_object_mut().unwrap();
    let mut metadata = fields.remove("metadata").unwrap_or_default();
    metadata["name"] = name.into();
    fields.entry("terminationGracePeriodSeconds").or_insert(1.into());
    let lists = fields.iter_mut().filter(|(field, _)| ["containers", "initContainers"].contains(&field.as_str()));
    for container in lists.flat_map(|(_, list)| list.as_array_mut().unwrap()) {
        let container = container.as_object_mut().unwrap();
        container.entry("name").or_insert("main".into());
        container.entry("image").or_insert("host".into());
        if let Some(script) = container.remove("sh") {
            container.insert("command".into(), json!(["sh", "-c", script]));
        }
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// The status of a container or an init container, or null.
pub fn container_status<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let lists = ["containerStatuses", "initContainerStatuses"].map(|list| pod["status"][list].as_array());
    lists.into_iter().flatten().flatten().find(|status| status["name"] == container).unwrap_or(&Value::Null)
}

/// The name by which the node knows a static pod.
fn static_name(name: &str) -> String {
    format!("{name}-{NODE_NAME}")
}

impl TestNode {
    /// Writes `NAME.json`, in place of any earlier version. `pod_manifest` describes `spec`.
    pub fn add_pod(&self, name: &str, spec: Value) {
        self.write_manifest(&format!("{name}.json"), pod_manifest(name, spec).to_string());
    }

    /// A Deployment, a Job, or a CronJob that is suspended. Its pods are not static, so they can be evicted.
    pub fn add_workload(&self, kind: &str, name: &str, spec: Value) {
        let labels = json!({"app": name});
        let mut template = json!({"metadata": {"labels": labels}, "spec": pod_manifest(name, spec)["spec"]});
        let (version, spec) = if kind == "Deployment" {
            ("apps/v1", json!({"selector": {"matchLabels": labels}, "template": template}))
        } else {
            template["spec"]["restartPolicy"] = "Never".into();
            let job = json!({"backoffLimit": 0, "template": template});
            let later = json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": {"spec": job}});
            ("batch/v1", if kind == "Job" { job } else { later })
        };
        let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.write_manifest(&format!("{name}.json"), object.to_string());
    }

    /// Removes the file that `add_pod` wrote, and waits until the pod has gone.
    #[track_caller]
    pub fn remove_pod(&self, name: &str) {
        std::fs::remove_file(self.manifests().join(format!("{name}.json"))).unwrap();
        eventually(&format!("pod {name} to go"), || self.pod(name).map_or(Ok(()), |pod| Err(pod.to_string())));
    }

    /// Runs a pod with one container, `main`, until it has succeeded, and returns its log.
    #[track_caller]
    pub fn run_pod(&self, name: &str, mut spec: Value) -> String {
        spec["restartPolicy"] = "Never".into();
        self.add_pod(name, spec);
        self.wait_for_phase(name, "Succeeded");
        self.logs(name, "main").success()
    }

    #[track_caller]
    pub fn pods(&self) -> Vec<Value> {
        self.list("pods")
    }

    #[track_caller]
    pub fn pod(&self, name: &str) -> Option<Value> {
        self.pods().into_iter().find(|pod| pod["metadata"]["name"] == static_name(name))
    }

    #[track_caller]
    pub fn wait_for_pod(&self, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("pod {name}: {what}"), || match self.pod(name) {
            Some(pod) if holds(&pod) => Ok(pod),
            Some(pod) => Err(format!("{:#}", pod["status"])),
            None => Err("no such pod".into()),
        })
    }

    /// Fails at once if the pod ends in another phase.
    #[track_caller]
    pub fn wait_for_phase(&self, name: &str, phase: &str) -> Value {
        let settled = |pod: &Value| [phase, "Succeeded", "Failed"].iter().any(|known| pod["status"]["phase"] == *known);
        let pod = self.wait_for_pod(name, phase, settled);
        let status = &pod["status"];
        assert!(status["phase"] == phase, "pod {name} is not {phase}: {status:#}\n{:?}", self.logs(name, "main"));
        pod
    }

    #[track_caller]
    pub fn logs(&self, pod: &str, container: &str) -> Output {
        self.coracle(&["logs", &static_name(pod), "-c", container])
    }

    /// Returns the whole log once it contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, pod: &str, container: &str, text: &str) -> String {
        eventually(&format!("{text:?} in the log of {pod}/{container}"), || match self.logs(pod, container) {
            output if output.stdout.contains(text) => Ok(output.stdout),
            output => Err(output.stdout + &output.stderr),
        })
    }

    /// Runs a shell script in a container.
    #[track_caller]
    pub fn exec(&self, pod: &str, container: &str, script: &str) -> Output {
        self.coracle(&["exec", &static_name(pod), "-c", container, "--", "sh", "-c", script])
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.list("events")
    }

    /// Waits for an event with this reason whose message contains `text`.
    #[track_caller]
    pub fn wait_for_event(&self, reason: &str, text: &str) -> Value {
        eventually(&format!("a {reason} event that says {text:?}"), || {
            let events = self.events();
            let says = |event: &Value| event["message"].as_str().is_some_and(|message| message.contains(text));
            let seen = || events.iter().map(|event| format!("\n{}: {}", event["reason"], event["message"])).collect();
            events.iter().find(|event| event["reason"] == reason && says(event)).cloned().ok_or_else(seen)
        })
    }

    #[track_caller]
    fn list(&self, command: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.coracle(&[command, "-o", "json"]).success()).unwrap();
        list["items"].as_array().expect("a list has items").clone()
    }
}
