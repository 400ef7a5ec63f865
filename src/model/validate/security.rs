//! Security contexts, host namespaces, and what each operating system rules out.

use serde_json::Value;

use super::cursor::Seen;
use super::names::{Verdict, descending_path, sysctl_name, trimmed};
use super::{At, container};
use crate::model::defaults::{APPARMOR_ANNOTATION, annotated_profile};

const MAX_ID: i64 = i32::MAX as i64;
const POD_SECCOMP_ANNOTATION: &str = "seccomp.security.alpha.kubernetes.io/pod";
const SECCOMP_ANNOTATION: &str = "container.seccomp.security.alpha.kubernetes.io/";

pub fn of_pod(spec: &At) {
    let context = spec.get("securityContext");
    shared(&context);
    context.get("fsGroup").between(0, MAX_ID);
    context.each("supplementalGroups", &mut |group| group.between(0, MAX_ID));
    context.get("fsGroupChangePolicy").one_of("Always OnRootMismatch");
    context.get("supplementalGroupsPolicy").one_of("Merge Strict");
    context.get("seLinuxChangePolicy").one_of("Recursive");
    if spec.is_true("shareProcessNamespace") && spec.is_true("hostPID") {
        context.get("shareProcessNamespace").invalid("cannot be true along with hostPID");
    }
    sysctls(&context, spec);
    if has_own_users(spec) {
        let why = "cannot be used when hostUsers is false";
        for (field, name) in [("hostNetwork", "hostNetwork"), ("hostPID", "HostPID"), ("hostIPC", "HostIPC")] {
            if spec.is_true(field) {
                spec.get(name).forbidden(why);
            }
        }
        container::each(spec, &mut |container| container.forbid("volumeDevices", why));
    }
    host_process(spec);
    spec.given("os", &mut |os| {
        match os.text("name") {
            "" => os.require("name"),
            "linux" => for_linux(spec),
            "windows" => for_windows(spec),
            _ => _ = os.renamed("name", "").one_of("linux windows"),
        };
    });
}

fn has_own_users(spec: &At) -> bool {
    spec.value["hostUsers"] == false
}

pub fn of_container(context: &At, spec: &At) {
    shared(context);
    let proc_mount = context.get("procMount");
    proc_mount.one_of("Default Unmasked");
    if proc_mount.str() == "Unmasked" && !has_own_users(spec) {
        proc_mount.invalid("needs hostUsers: false");
    }
    let is_admin = context.get("capabilities.add").list().iter().any(|name| name == "CAP_SYS_ADMIN");
    if context.value["allowPrivilegeEscalation"] == false && (is_admin || context.is_true("privileged")) {
        context.invalid("allowPrivilegeEscalation cannot be false along with privileged or CAP_SYS_ADMIN");
    }
}

/// The fields that a pod's context and a container's both have.
fn shared(context: &At) {
    context.get("runAsUser").between(0, MAX_ID);
    context.get("runAsGroup").between(0, MAX_ID);
    for (kind, format) in [("seccompProfile", descending_path as fn(&str) -> _), ("appArmorProfile", apparmor_name)] {
        context.given(kind, &mut |profile| {
            let is_known = profile.get("type").required_one_of("RuntimeDefault Unconfined Localhost");
            let name = profile.get("localhostProfile");
            match (profile.text("type") == "Localhost", name.is_set()) {
                (true, true) => name.optional_as(format),
                (true, false) => name.missing("type Localhost needs it"),
                (false, true) if is_known || kind == "seccompProfile" => name.invalid("needs type Localhost"),
                (false, _) => {}
            }
        });
    }
    let windows = context.get("windowsOptions");
    windows.get("gmsaCredentialSpecName").optional_as(super::names::dns_subdomain);
    windows.get("gmsaCredentialSpec").optional_as(|text| match text.len() {
        1..=65_536 => Ok(()),
        _ => Err("must be 1 to 65536 bytes"),
    });
    windows.get("runAsUserName").optional_as(windows_user);
}

fn apparmor_name(name: &str) -> Verdict {
    if (1..4096).contains(&name.len()) { trimmed(name) } else { Err("must be 1 to 4095 bytes") }
}

fn windows_user(text: &str) -> Verdict {
    let (domain, user) = text.split_once('\\').unwrap_or(("", text));
    let is_net_bios =
        domain.chars().count() <= 15 && !domain.starts_with('.') && !domain.contains(|c| "/:*?\"<>|".contains(c));
    let is_dns = domain.split('.').all(|label| super::names::dns_label(&label.to_ascii_lowercase()).is_ok());
    let is_user = user.len() <= 104
        && user.contains(|c| c != '.' && c != ' ')
        && !user.contains(|c| "\"/\\:;|=,+*?<>@[]".contains(c));
    let is_good =
        is_user && domain.len() < 256 && (is_net_bios || is_dns) && !text.contains(|c: char| c.is_ascii_control());
    is_good.then_some(()).ok_or("must be a Windows user name: USER or DOMAIN\\USER")
}

fn sysctls(context: &At, spec: &At) {
    let mut names = Seen::new();
    context.each("sysctls", &mut |sysctl| {
        let name = sysctl.get("name");
        if name.required_as(sysctl_name) {
            name.unique(&mut names);
        }
        let dotted = name.str().replace('/', ".");
        let is_ipc = dotted.starts_with("fs.mqueue.")
            || dotted.strip_prefix("kernel.").is_some_and(|rest| {
                "sem shm shmall shmmax shmmni shm_rmid_forced msg msgmax msgmnb msgmni"
                    .split(' ')
                    .any(|ipc| ipc == rest)
            });
        if (is_ipc && spec.is_true("hostIPC")) || (dotted.starts_with("net.") && spec.is_true("hostNetwork")) {
            name.invalid("cannot be set in a namespace that the pod shares with the host");
        }
    });
}

fn host_process(spec: &At) {
    const FIELD: &str = "securityContext.windowsOptions.hostProcess";
    let (of_pod, mut any, mut all) = (spec.get(FIELD), false, true);
    container::each(spec, &mut |container| {
        let own = container.get(FIELD);
        if own.is_set() && of_pod.is_set() && own.value != of_pod.value {
            own.invalid("must be the same as the pod's");
        }
        let is_host_process = if own.is_set() { own.value } else { of_pod.value } == true;
        (any, all) = (any || is_host_process, all && is_host_process);
    });
    if any && !all {
        spec.invalid("if one container is a host process, all must be");
    }
    if any && !spec.is_true("hostNetwork") {
        spec.get("hostNetwork").invalid("must be true for host processes");
    }
}

fn for_linux(spec: &At) {
    let mut rule = |at: &At| at.forbid("securityContext.windowsOptions", "cannot be set for a Linux pod");
    rule(spec);
    container::each(spec, &mut rule);
}

fn for_windows(spec: &At) {
    let why = "cannot be set for a Windows pod";
    let shared = "appArmorProfile seLinuxOptions seccompProfile runAsUser runAsGroup";
    spec.forbid("hostUsers hostPID hostIPC shareProcessNamespace", why);
    let context = spec.get("securityContext");
    context.forbid(shared, why);
    context.forbid(
        "fsGroup fsGroupChangePolicy sysctls supplementalGroups supplementalGroupsPolicy seLinuxChangePolicy",
        why,
    );
    container::each(spec, &mut |container| {
        let context = container.get("securityContext");
        context.forbid(shared, why);
        context.forbid("capabilities readOnlyRootFilesystem privileged allowPrivilegeEscalation procMount", why);
    });
}

/// The annotations that named profiles before there were fields for them.
pub fn annotations(annotations: &At, spec: &At) {
    let mut containers = Seen::new();
    container::each(spec, &mut |container| _ = containers.insert(container.text("name").into()));
    annotations.entries(&mut |key, entry| {
        let (profile, why) = (entry.str(), "must be runtime/default, unconfined or localhost/NAME");
        let (local, is_built_in) =
            (profile.strip_prefix("localhost/"), matches!(profile, "runtime/default" | "unconfined"));
        if key == POD_SECCOMP_ANNOTATION || key.starts_with(SECCOMP_ANNOTATION) {
            let field = annotations.get(key);
            match local {
                Some(path) => _ = field.text_must_be(path, descending_path),
                None if is_built_in || profile == "docker/default" => {}
                None => field.holding(entry.value).invalid(why),
            }
        } else if let Some(name) = key.strip_prefix(APPARMOR_ANNOTATION) {
            if !containers.contains(name) {
                entry.holding(&name.into()).invalid("the pod has no container of this name");
            }
            if !is_built_in && !profile.is_empty() && local.is_none() {
                entry.invalid(why);
            }
        }
    });
}

pub fn annotations_match_fields(annotations: &At, spec: &At) {
    let agree = |key: &str, profile: &At| {
        let Value::String(text) = &annotations.value[key] else { return };
        let is_docker = text == "docker/default" && !key.starts_with(APPARMOR_ANNOTATION);
        let named = annotated_profile(if is_docker { "runtime/default" } else { text }).unwrap_or_default();
        if matches!(profile.text("type"), "RuntimeDefault" | "Unconfined" | "Localhost") {
            let differing = ["type", "localhostProfile"].into_iter().find(|name| named[name] != profile.value[name]);
            differing
                .inspect(|name| profile.get(name).forbidden(&format!("must agree with the annotation {key:.200}")));
        }
    };
    agree(POD_SECCOMP_ANNOTATION, &spec.get("securityContext.seccompProfile"));
    container::each(spec, &mut |container| {
        let name = container.text("name");
        agree(&format!("{SECCOMP_ANNOTATION}{name}"), &container.get("securityContext.seccompProfile"));
        let (own, of_pod) =
            (container.get("securityContext.appArmorProfile"), spec.get("securityContext.appArmorProfile"));
        if spec.text("os.name") != "windows" {
            agree(
                &format!("{APPARMOR_ANNOTATION}{name}"),
                &own.holding(if own.is_set() { own.value } else { of_pod.value }),
            );
        }
    });
}
