//! Who a container runs as and what it may do. The container's context overrides the pod's, field by field.

use std::path::{Component, Path};

use crate::model::{Container, Pod, ProfileType, SupplementalGroupsPolicy};
use crate::runtime::{Seccomp, Security, User};
use crate::sys::{Error, Result};

pub fn run_as_user(pod: &Pod, container: &Container) -> Option<u32> {
    container.security_context.as_ref().and_then(|own| own.run_as_user).or(pod.spec.security_context.run_as_user)
}

pub fn user(pod: &Pod, container: &Container, image_user: &str, volume_groups: &[u32]) -> Result<User> {
    let (shared, own) = (&pod.spec.security_context, container.security_context.as_deref());
    let uid = run_as_user(pod, container);
    if own.and_then(|own| own.run_as_non_root).or(shared.run_as_non_root) == Some(true)
        && let Some(fault) = may_be_root(uid, image_user)
    {
        let (pod, uid, container) = (pod.full_name(), &pod.metadata.uid, &container.name);
        return Err(Error::new(format!("{fault} (pod: \"{pod}({uid})\", container: {container})")));
    }
    Ok(User {
        image: image_user.into(),
        uid,
        gid: own.and_then(|own| own.run_as_group).or(shared.run_as_group),
        extra_groups: [shared.fs_group.as_slice(), &shared.supplemental_groups, volume_groups].concat(),
        strict_groups: shared.supplemental_groups_policy == SupplementalGroupsPolicy::Strict,
    })
}

fn may_be_root(uid: Option<u32>, image_user: &str) -> Option<String> {
    let name = image_user.split(':').next().filter(|name| !name.is_empty()).unwrap_or("0");
    match (uid, name.parse::<u32>()) {
        (Some(0), _) => Some("container's runAsUser breaks non-root policy".into()),
        (None, Ok(0)) => Some("container has runAsNonRoot and image will run as root".into()),
        (None, Err(_)) => Some(format!(
            "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
        )),
        _ => None,
    }
}

/// `Localhost` profiles are found under `profiles`.
pub fn privileges(pod: &Pod, container: &Container, seccomp_default: bool, profiles: &Path) -> Result<Security> {
    let own = container.security_context.as_deref().cloned().unwrap_or_default();
    let profile = own.seccomp_profile.as_ref().or(pod.spec.security_context.seccomp_profile.as_ref());
    let seccomp = match profile.map(|profile| (profile.kind, Path::new(&profile.localhost_profile))) {
        _ if own.privileged => Seccomp::Unconfined,
        None if seccomp_default => Seccomp::RuntimeDefault,
        None | Some((ProfileType::Unconfined, _)) => Seccomp::Unconfined,
        Some((ProfileType::RuntimeDefault, _)) => Seccomp::RuntimeDefault,
        Some((ProfileType::Localhost, name)) if descends(name) => Seccomp::File(profiles.join(name)),
        Some((ProfileType::Localhost, name)) => {
            return Err(Error::new(format!("localhostProfile {name:?} leads out of {}", profiles.display())));
        }
    };
    Ok(Security {
        privileged: own.privileged,
        add_capabilities: own.capabilities.add,
        drop_capabilities: own.capabilities.drop,
        no_new_privileges: own.allow_privilege_escalation == Some(false),
        seccomp,
    })
}

/// Whether a path is relative and free of `..`.
pub fn descends(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::pod;
    use serde_json::{Value, json};

    fn with(shared: Value, own: Value) -> Pod {
        pod(json!({"securityContext": shared, "containers": [{"securityContext": own}]}))
    }

    #[test]
    fn non_root_needs_a_number_that_is_not_zero() {
        for (own, image, want) in [
            (json!({}), "", "will run as root"),
            (json!({}), "00:5", "will run as root"),
            (json!({}), "app:5", "non-numeric user (app)"),
            (json!({}), "4294967296", "non-numeric"),
            (json!({}), "5:0", ""),
            (json!({"runAsUser": 0}), "5", "breaks non-root policy"),
            (json!({"runAsUser": 5}), "root", ""),
            (json!({"runAsNonRoot": false}), "", ""),
        ] {
            let pod = with(json!({"runAsNonRoot": true}), own);
            let got = user(&pod, &pod.spec.containers[0], image, &[]).err().map(|e| e.to_string()).unwrap_or_default();
            assert!(got.contains(want) && got.is_empty() == want.is_empty(), "{image}: {got}");
        }
    }

    #[test]
    fn the_nearest_seccomp_profile_applies() {
        let profile = |kind: &str, path: &str| json!({"seccompProfile": {"type": kind, "localhostProfile": path}});
        for (shared, own, by_default, want) in [
            (json!({}), json!({}), false, Some(Seccomp::Unconfined)),
            (json!({}), json!({}), true, Some(Seccomp::RuntimeDefault)),
            (profile("Unconfined", ""), json!({}), true, Some(Seccomp::Unconfined)),
            (profile("RuntimeDefault", ""), json!({"privileged": true}), true, Some(Seccomp::Unconfined)),
            (profile("Unconfined", ""), profile("Localhost", "a/b"), false, Some(Seccomp::File("/p/a/b".into()))),
            (profile("Localhost", "../b"), json!({}), false, None),
        ] {
            let pod = with(shared, own);
            let got = privileges(&pod, &pod.spec.containers[0], by_default, "/p".as_ref());
            assert_eq!(got.ok().map(|security| security.seccomp), want, "{}", pod.json());
        }
    }
}
