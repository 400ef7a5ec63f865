//! What is special to pods: admission, binding, eviction and the host-port constraint.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Planner, Says, annotations, create, success};
use crate::api::{self, Reply, Resource};
use crate::model::{CONFIG_MIRROR, FromJson, PodSpec, validate};
use crate::store::{refuse, state, tree};

static BINDING: Resource = Resource { api_version: "v1", kind: "Binding", plural: "bindings" };
static EVICTION: Resource = Resource { api_version: "policy/v1", kind: "Eviction", plural: "evictions" };

const TOKEN_PREFIX: &str = "kube-api-access-";
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TOKEN_VOLUME: &str = r#"{"projected":{"defaultMode":420,"sources":[
{"serviceAccountToken":{"expirationSeconds":3607,"path":"token"}},
{"configMap":{"name":"kube-root-ca.crt","items":[{"key":"ca.crt","path":"ca.crt"}]}},
{"downwardAPI":{"items":[{"path":"namespace","fieldRef":{"apiVersion":"v1","fieldPath":"metadata.namespace"}}]}}]}}"#;

pub fn is_mirror(pod: &Value) -> bool {
    pod["metadata"]["annotations"].get(CONFIG_MIRROR).is_some()
}

/// Puts a condition in a status, in place of any of its type.
pub fn set_condition(status: &mut Value, condition: &Value) {
    match tree::items_mut(status, "conditions").iter_mut().find(|old| old["type"] == condition["type"]) {
        Some(old) => old.clone_from(condition),
        None => tree::push(status, "conditions", condition.clone()),
    }
}

/// Completes a written status, and keeps what such a write may not change.
pub fn settle_status(new: &mut Value, old: &Value) {
    tree::copy(new, old, "metadata.ownerReferences status.qosClass");
    let (single, first) = (new["status"]["podIP"].clone(), new["status"]["podIPs"][0]["ip"].clone());
    match single.as_str() {
        None => tree::set(new, "status.podIP", first),
        Some(ip) if single != first => tree::set(new, "status.podIPs", vec![tree::texts(&[("ip", ip)])].into()),
        Some(_) => {}
    }
}

impl Planner<'_> {
    pub(super) fn admit_pod(&mut self) -> Reply<()> {
        // A mirror shows what runs, and the static pod gets no account.
        if !is_mirror(&self.plan.after) {
            self.give_account()?;
        }
        self.give_priority()?;
        let pod = &mut self.plan.after;
        for taint in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
            let covers = |toleration: &Value| {
                [taint, ""].contains(&tree::text(toleration, "key"))
                    && matches!(tree::text(toleration, "effect"), "NoExecute" | "")
            };
            if !tree::items(pod, "spec.tolerations").iter().any(covers) {
                let mut toleration = tree::texts(&[("key", taint), ("operator", "Exists"), ("effect", "NoExecute")]);
                tree::set(&mut toleration, "tolerationSeconds", 300.into());
                tree::push(pod, "spec.tolerations", toleration);
            }
        }
        let class = PodSpec::read(&pod["spec"]).unwrap_or_default().qos();
        tree::set_text(pod, "status.qosClass", class.as_str());
        if tree::has(pod, "spec.schedulingGates") {
            let message = "Scheduling is blocked due to non-empty scheduling gates";
            self.give_condition("PodScheduled", "False", "SchedulingGated", message);
        }
        Ok(())
    }

    fn give_account(&mut self) -> Reply<()> {
        let name = Some(tree::text(&self.plan.after, "spec.serviceAccountName")).filter(|name| !name.is_empty());
        let name = name.unwrap_or("default").to_owned();
        let account = match self.find(&api::SERVICE_ACCOUNTS, &name) {
            None if name != "default" => {
                let namespace = &self.request.at.namespace;
                let why =
                    format!("error looking up service account {namespace}/{name}: serviceaccount {name:?} not found");
                return Err(self.forbidden(&why));
            }
            account => account.unwrap_or_default(),
        };
        let spec = tree::place(&mut self.plan.after, "spec");
        tree::set_text(spec, "serviceAccountName", &name);
        tree::set_text(spec, "serviceAccount", &name);
        if !tree::has(spec, "imagePullSecrets") {
            tree::copy(spec, &account, "imagePullSecrets");
        }
        if [&*spec, &account].iter().find_map(|side| side["automountServiceAccountToken"].as_bool()) != Some(false) {
            mount_token(spec);
        }
        Ok(())
    }

    fn give_priority(&mut self) -> Reply<()> {
        let spec = &self.plan.after["spec"];
        let priority = match tree::text(spec, "priorityClassName") {
            "" => 0,
            "system-cluster-critical" => 2_000_000_000,
            "system-node-critical" => 2_000_001_000,
            // Nobody could create the class here, so to refuse the pod would be to refuse it for good.
            other => {
                let priority = spec["priority"].as_i64().unwrap_or(0);
                let warning = format!("coracle has no PriorityClass {other:?}, so the pod has priority {priority}");
                self.plan.warnings.push(warning);
                priority
            }
        };
        if spec["priority"].as_i64().is_some_and(|given| given != priority) && !is_mirror(&self.plan.after) {
            return Err(self.forbidden(&format!("its class gives it priority {priority}. Leave spec.priority out.")));
        }
        for (path, value) in
            [("spec.priority", priority.into()), ("spec.preemptionPolicy", "PreemptLowerPriority".into())]
        {
            if !tree::has(&self.plan.after, path) {
                tree::set(&mut self.plan.after, path, value);
            }
        }
        Ok(())
    }

    fn give_condition(&mut self, kind: &str, status: &str, reason: &str, message: &str) {
        let now = self.now.to_string();
        let fields = [
            ("type", kind),
            ("status", status),
            ("reason", reason),
            ("message", message),
            ("lastTransitionTime", &now),
        ];
        let condition = self.plan.condition.insert(tree::texts(&fields));
        set_condition(tree::place(&mut self.plan.after, "status"), condition);
    }

    fn say_created(&mut self) {
        let mut status = success();
        tree::set(&mut status, "code", 201.into());
        (self.plan.code, self.plan.says) = (201, Says::This(status));
    }

    pub(super) fn bind(&mut self, body: &Value) -> Reply<()> {
        let binding = self.decode(&BINDING, body.clone())?;
        self.name = tree::text(&binding, "metadata.name").into();
        let node = tree::text(&binding, "target.name");
        let invalid = |field, why: &str| Err(refuse::invalid_field(&BINDING, &self.name, field, why));
        match (tree::text(&binding, "target.kind"), validate::dns_subdomain(node)) {
            _ if self.name.is_empty() => return invalid("metadata.name", "Required value: name the pod"),
            _ if node.is_empty() => return invalid("target.name", "Required value: name the node"),
            (_, Err(why)) => return invalid("target.name", &format!("Invalid value: {why}")),
            ("" | "Node", _) => {}
            _ => return invalid("target.kind", "Unsupported value: supported values: \"Node\""),
        }
        self.load()?;
        self.require(&binding["metadata"], &["uid", "resourceVersion"])?;
        let (pod, name) = (&self.plan.before, &self.name);
        if tree::has(pod, "metadata.deletionTimestamp") {
            return Err(self.conflict(&format!("pod {name} is being deleted, cannot be assigned to a host")));
        } else if tree::has(pod, "spec.nodeName") {
            return Err(self.conflict(&format!("pod {name} is already assigned to node {}", pod["spec"]["nodeName"])));
        } else if tree::has(pod, "spec.schedulingGates") {
            return Err(self.conflict(&format!("pod {name} has non-empty .spec.schedulingGates")));
        }
        let pod = &mut self.plan.after;
        tree::set_text(pod, "spec.nodeName", node);
        for (key, value) in binding["metadata"]["annotations"].as_object().into_iter().flatten() {
            // That one would lift the host-port constraint, and hide the pod from its node.
            if key != CONFIG_MIRROR {
                tree::child(annotations(pod), key).clone_from(value);
            }
        }
        let mut errors = validate::object(pod);
        errors.retain(|error| error.field.starts_with("metadata.annotations"));
        self.judge(&errors)?;
        self.give_condition("PodScheduled", "True", "", "");
        self.say_created();
        Ok(())
    }

    /// No disruption budget can exist here, so an eviction is a deletion that says why.
    pub(super) fn evict(&mut self, body: &Value) -> Reply<()> {
        let eviction = self.decode(&EVICTION, body.clone())?;
        self.delete(&eviction["deleteOptions"])?;
        if !tree::has(&self.plan.before, "metadata.deletionTimestamp") {
            self.give_condition("DisruptionTarget", "True", "EvictionByEvictionAPI", "Eviction API: evicting");
        }
        self.say_created();
        Ok(())
    }

    /// Every write of a pod ends here. Only one that gives it ports on a node can be refused.
    pub(super) fn check_host_ports(&self) -> Reply<()> {
        let (old, new) = (&self.plan.before, &self.plan.after);
        let holds_ports = |pod| tree::has(pod, "spec.nodeName") && !state::is_finished(pod);
        if holds_ports(old) || !holds_ports(new) || is_mirror(new) {
            return Ok(());
        }
        let spec = PodSpec::read(&new["spec"]).unwrap_or_default();
        // Each other pod is read once, however many numbers it shares.
        let (node, mut seen) = (&spec.node_name, BTreeSet::<String>::new());
        let holders =
            spec.host_ports().flat_map(|port| self.state.holders(&format!("host-port {} {node}", port.host_port)));
        for holder in holders.filter(|holder| seen.insert((*holder).into())) {
            let other = self.state.find(&api::PODS, holder).unwrap_or_default();
            let other = PodSpec::read(&other["spec"]).unwrap_or_default();
            if let Some(port) = spec.host_ports().find(|port| other.host_ports().any(|held| held.clashes(port))) {
                let (number, protocol) = (port.host_port, &port.protocol);
                return Err(
                    self.conflict(&format!("host port {number}/{protocol} on node {node} is held by pod {holder}"))
                );
            }
        }
        Ok(())
    }
}

fn mount_token(spec: &mut Value) {
    let names = tree::items(spec, "volumes").iter().map(|volume| tree::text(volume, "name"));
    // Validation comes later, and every container gets a copy of the name.
    let existing = names.into_iter().find(|name| name.starts_with(TOKEN_PREFIX) && name.len() < 64).map(String::from);
    let name = existing.clone().unwrap_or_else(|| format!("{TOKEN_PREFIX}{}", create::suffix()));
    let mut mount = tree::texts(&[("name", &name), ("mountPath", TOKEN_PATH)]);
    tree::set(&mut mount, "readOnly", true.into());
    let mut is_used = false;
    for list in ["initContainers", "containers"] {
        for container in tree::items_mut(spec, list) {
            if !tree::items(container, "volumeMounts").iter().any(|mount| mount["mountPath"] == TOKEN_PATH) {
                tree::push(container, "volumeMounts", mount.clone());
                is_used = true;
            }
        }
    }
    if is_used && existing.is_none() {
        let mut volume = tree::parse(TOKEN_VOLUME);
        tree::set_text(&mut volume, "name", &name);
        tree::push(spec, "volumes", volume);
    }
}
