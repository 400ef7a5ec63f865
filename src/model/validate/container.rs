//! Containers: their names, ports, environment, mounts, probes and hooks.

use serde_json::Value;

use super::cursor::Seen;
use super::names::*;
use super::volume::Volumes;
use super::{At, resources, security};

const PROBES: &str = "livenessProbe readinessProbe startupProbe";
const POD_FIELDS: &str = "metadata.name metadata.namespace metadata.uid spec.nodeName spec.serviceAccountName \
                          status.hostIP status.hostIPs status.podIP status.podIPs";

/// Runs `rules` on every container of a pod spec.
pub fn each(spec: &At, rules: &mut dyn FnMut(&At)) {
    for list in ["containers", "initContainers", "ephemeralContainers"] {
        spec.each(list, rules);
    }
}

pub fn all(spec: &At, volumes: &Volumes, claims: &Seen) {
    spec.require("containers");
    let mut names = Seen::new();
    each(spec, &mut |container| {
        let name = container.get("name");
        name.required_as(dns_label);
        name.unique(&mut names);
        container.require("image");
        container.get("imagePullPolicy").required_one_of("Always IfNotPresent Never");
        container.get("terminationMessagePolicy").required_one_of("File FallbackToLogsOnError");
        ports(container);
        environment(container);
        mounts(container, volumes);
        resize_policy(container, spec);
        resources::of_container(&container.get("resources"), claims);
        security::of_container(&container.get("securityContext"), spec);
    });

    let mut host_ports = Seen::new();
    spec.each("containers", &mut |container| {
        probes_and_hooks(container, spec);
        claim_host_ports(container, &mut host_ports);
        container.each("ports", &mut |port| {
            if spec.is_true("hostNetwork")
                && port.has("hostPort")
                && port.value["hostPort"] != port.value["containerPort"]
            {
                port.get("hostPort").invalid("must equal containerPort when hostNetwork is true");
            }
        });
    });
    spec.each("initContainers", &mut |container| {
        if container.text("restartPolicy") == "Always" {
            probes_and_hooks(container, spec);
        } else {
            let why = "an init container can have this only with restartPolicy: Always";
            container.forbid("lifecycle", why);
            container.forbid(PROBES, why);
        }
        // Init containers run one at a time, but the API server reports each as the first.
        claim_host_ports(&spec.get("initContainers").item(0).holding(container.value), &mut Seen::new());
    });
    let mut targets = Seen::new();
    for list in ["containers", "initContainers"] {
        spec.each(list, &mut |container| _ = targets.insert(container.text("name").into()));
    }
    spec.each("ephemeralContainers", &mut |container| ephemeral(container, &targets));
}

fn ephemeral(container: &At, targets: &Seen) {
    let why = "an ephemeral container cannot have this";
    container.forbid("ports resizePolicy lifecycle", why);
    container.forbid(PROBES, why);
    if container.get("resources").count("limits requests claims") > 0 {
        container.forbid("resources", why);
    }
    container.each("volumeMounts", &mut |mount| mount.forbid("subPath subPathExpr", why));
    container.given("targetContainerName", &mut |target| {
        if !targets.contains(target.str()) {
            target.not_found("the pod has no container of this name");
        }
    });
}

fn ports(container: &At) {
    let mut names = Seen::new();
    container.each("ports", &mut |port| {
        let name = port.get("name");
        if name.is_set() && name.must_be(port_name) {
            name.unique(&mut names);
        }
        port.get("containerPort").number_between(1, 65535);
        port.get("hostPort").between(1, 65535);
        port.get("protocol").required_one_of("TCP UDP SCTP");
    });
}

fn claim_host_ports(container: &At, claimed: &mut Seen) {
    container.each("ports", &mut |port| {
        port.given("hostPort", &mut |number| {
            let claim = format!("{}/{}/{}", port.text("protocol"), port.text("hostIP"), number.int());
            number.holding(&claim.into()).unique(claimed);
        });
    });
}

fn environment(container: &At) {
    container.each("env", &mut |variable| {
        variable.get("name").required_as(env_name);
        variable.given("valueFrom", &mut |source| {
            source.given("fieldRef", &mut |selector| field_selector(selector, POD_FIELDS));
            source.given("resourceFieldRef", &mut |selector| resources::field_selector(selector, false));
            for kind in ["configMapKeyRef", "secretKeyRef"] {
                source.given(kind, &mut |selector| {
                    selector.get("name").must_be(dns_subdomain);
                    selector.get("key").required_as(data_key);
                });
            }
            if source.count("fieldRef resourceFieldRef configMapKeyRef secretKeyRef") != 1 {
                source.invalid("give exactly one of fieldRef, resourceFieldRef, configMapKeyRef and secretKeyRef");
            } else if variable.has("value") {
                source.invalid("cannot be given along with value");
            }
        });
    });
    container.each("envFrom", &mut |source| {
        source.get("prefix").optional_as(env_name);
        for kind in ["configMapRef", "secretRef"] {
            source.given(kind, &mut |object| _ = object.get("name").required_as(name_prefix));
        }
        if source.count("configMapRef secretRef") != 1 {
            container.get("envFrom").invalid("each item needs exactly one of configMapRef and secretRef");
        }
    });
}

/// `fields` are the paths allowed, besides a single label or annotation.
pub fn field_selector(selector: &At, fields: &str) {
    let path = selector.get("fieldPath");
    if !path.required() {
        return;
    }
    if selector.text("apiVersion") != "v1" {
        return path.invalid("needs apiVersion v1");
    }
    match path.str().strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => selector.text_must_be(key, qualified_name),
        Some(("metadata.annotations", key)) => selector.text_must_be(key, annotation_key),
        // An old name for spec.nodeName.
        None if path.str() == "spec.host" && fields == POD_FIELDS => true,
        _ => path.one_of(&format!("{fields} metadata.labels['KEY'] metadata.annotations['KEY']")),
    };
}

fn mounts(container: &At, volumes: &Volumes) {
    let column = |list: &str, field: &str| {
        let mut values = Seen::new();
        container.each(list, &mut |item| _ = values.insert(item.text(field).into()));
        values
    };
    let (device_names, device_paths) = (column("volumeDevices", "name"), column("volumeDevices", "devicePath"));
    let (list, mut paths) = (container.get("volumeMounts"), Seen::new());
    container.each("volumeMounts", &mut |mount| {
        let (name, path) = (mount.get("name"), mount.get("mountPath"));
        if name.required() && !volumes.names.contains(name.str()) {
            name.not_found("spec.volumes has no valid volume of this name");
        }
        if path.required() && !paths.insert(path.str().into()) {
            path.invalid("must be unique");
        }
        if device_names.contains(name.str()) {
            name.invalid("is in volumeDevices too");
        }
        if device_paths.contains(path.str()) {
            path.invalid("is in volumeDevices too");
        }
        if mount.has("subPath") {
            mount.forbid("subPathExpr", "cannot be given along with subPath");
        }
        // The API server reports these without the mount's index.
        mount_options(&list.holding(mount.value), container.is_true("securityContext.privileged"));
    });

    let (mount_names, mut names, mut device_paths) = (column("volumeMounts", "name"), Seen::new(), Seen::new());
    let last_paths = last_mount_paths(container);
    container.each("volumeDevices", &mut |device| {
        let (name, path) = (device.get("name"), device.get("devicePath"));
        if name.required() && name.unique(&mut names) && !volumes.claims.contains(name.str()) {
            name.not_found("spec.volumes has no persistentVolumeClaim or ephemeral volume of this name");
        }
        if path.required_as(no_backsteps) {
            path.unique(&mut device_paths);
        }
        if mount_names.contains(name.str()) {
            name.invalid("is in volumeMounts too");
        }
        if last_paths.contains(path.str()) {
            path.invalid("is in volumeMounts too");
        }
    });
}

/// The API server compares a device's path with only the last mount of each volume.
fn last_mount_paths(container: &At) -> Seen {
    let (mut names, mut paths) = (Seen::new(), Seen::new());
    for mount in container.get("volumeMounts").list().iter().rev() {
        if names.insert(mount["name"].to_string()) {
            paths.insert(mount["mountPath"].as_str().unwrap_or("").into());
        }
    }
    paths
}

fn mount_options(mount: &At, is_privileged: bool) {
    mount.get("subPath").optional_as(descending_path);
    mount.get("subPathExpr").optional_as(descending_path);
    let (propagation, recursive) = (mount.get("mountPropagation"), mount.get("recursiveReadOnly"));
    propagation.one_of("None HostToContainer Bidirectional");
    if propagation.str() == "Bidirectional" && !is_privileged {
        propagation.forbidden("Bidirectional needs a privileged container");
    }
    recursive.one_of("Disabled IfPossible Enabled");
    let propagates = propagation.is_set() && propagation.str() != "None";
    if matches!(recursive.str(), "IfPossible" | "Enabled") && (propagates || !mount.is_true("readOnly")) {
        recursive.forbidden("needs readOnly: true and no mountPropagation");
    }
}

fn resize_policy(container: &At, spec: &At) {
    let (list, mut seen) = (container.get("resizePolicy"), Seen::new());
    container.each("resizePolicy", &mut |policy| {
        policy.renamed("resourceName", "").unique(&mut seen);
        let restart = &policy.value["restartPolicy"];
        list.holding(&policy.value["resourceName"]).required_one_of("cpu memory");
        list.holding(restart).required_one_of("NotRequired RestartContainer");
        if spec.text("restartPolicy") == "Never" && restart != "NotRequired" {
            list.holding(restart).invalid("must be NotRequired when the pod's restartPolicy is Never");
        }
    });
}

fn probes_and_hooks(container: &At, spec: &At) {
    let grace = spec.get("terminationGracePeriodSeconds").int();
    for hook in ["lifecycle.postStart", "lifecycle.preStop"] {
        container.given(hook, &mut |hook| handler(hook, "exec httpGet tcpSocket sleep", grace));
    }
    for kind in PROBES.split(' ') {
        container.given(kind, &mut |probe| {
            handler(probe, "exec httpGet tcpSocket grpc", grace);
            probe.not_negative("initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold");
            probe.get("terminationGracePeriodSeconds").between(1, i64::MAX);
            if kind == "readinessProbe" {
                probe.forbid("terminationGracePeriodSeconds", "a readiness probe cannot have one");
            } else if probe.get("successThreshold").int() != 1 {
                probe.get("successThreshold").invalid("must be 1");
            }
        });
    }
}

fn handler(handler: &At, kinds: &str, grace: i64) {
    handler.exactly_one(kinds, &mut |kind, action| match kind {
        "exec" => action.require("command"),
        "sleep" => action.renamed("seconds", "").between(0, grace),
        _ => {
            let port = action.get("port");
            match port.value {
                Value::String(_) => port.optional_as(port_name),
                _ => port.number_between(1, 65535),
            }
            action.get("scheme").one_of("HTTP HTTPS");
            action.each("httpHeaders", &mut |header| {
                action.get("httpHeaders").text_must_be(header.text("name"), header_name);
            });
        }
    });
}
