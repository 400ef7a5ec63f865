//! The next step for a claim or a volume. No I/O and no clock.
//!
//! Each step is one write, and any prefix of the steps is a state from which the same decision goes on.

use serde_json::{Value, json};

use crate::model::{FromJson, LabelSelector, Quantity, StringMap, text};
use crate::store::ERASE;

pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const PROVISIONER: &str = "coracle/local";
pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";
pub const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";

#[derive(Debug, PartialEq)]
pub enum Step {
    Done,
    /// Nothing can be done until something changes. The text is for an event.
    Wait(String),
    /// Make the claim's folder and a volume for it.
    Provision,
    /// Write the claim into this volume's `claimRef`.
    Reserve(String),
    /// Write this volume's name into the claim.
    Name(String),
    Status(Value),
    /// Let a deleted claim or volume go.
    Release {
        erase: bool,
    },
    Delete,
}

/// What is known of a claim besides its JSON.
#[derive(Default)]
pub struct Standing {
    pub is_in_use: bool,
    /// An earlier claim of this name has left a folder.
    pub has_data: bool,
    /// It has waited long enough for a volume that was applied together with it.
    pub has_waited: bool,
}

pub fn is_bound(claim: &Value) -> bool {
    claim["status"]["phase"] == "Bound"
}

pub fn own_volume_name(claim: &Value) -> String {
    format!("pvc-{}", text(&claim["metadata"]["uid"]))
}

pub fn is_own(volume: &Value) -> bool {
    volume["metadata"]["annotations"][PROVISIONED_BY] == PROVISIONER
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn is_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn has(list: &Value, item: &Value) -> bool {
    list.as_array().is_some_and(|list| list.contains(item))
}

fn holds(volume: &Value, claim: &Value) -> bool {
    volume["spec"]["claimRef"]["uid"] == claim["metadata"]["uid"]
}

/// Whether the volume is meant for a claim of this name, or has served an earlier one.
fn names(volume: &Value, claim: &Value) -> bool {
    ["namespace", "name"].iter().all(|part| volume["spec"]["claimRef"][part] == claim["metadata"][part])
}

fn is_retained_folder(volume: &Value) -> bool {
    is_own(volume) && volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
}

/// The field that a folder cannot honour.
fn beyond_a_folder(spec: &Value) -> Option<&'static str> {
    let field = ["selector", "dataSource", "dataSourceRef"].into_iter().find(|field| !spec[field].is_null());
    field.or((spec["volumeMode"] == "Block").then_some("volumeMode: Block"))
}

pub fn for_claim(claim: &Value, volumes: &[Value], standing: &Standing) -> Step {
    let (spec, class) = (&claim["spec"], &claim["spec"]["storageClassName"]);
    let wanted = text(&spec["volumeName"]);
    let (wants_own, may_provision) = (wanted == own_volume_name(claim), wanted.is_empty() && class != "");
    let may_take = |volume: &&Value| wanted.is_empty() || wanted == name(volume);
    let held = volumes.iter().filter(may_take).find(|volume| holds(volume, claim));
    let mut retained = volumes.iter().filter(|volume| is_retained_folder(volume) && names(volume, claim));
    if is_deleted(claim) {
        if standing.is_in_use || !has(&claim["metadata"]["finalizers"], &CLAIM_PROTECTION.into()) {
            return Step::Done;
        }
        // A claim that could only ever wait must not cost an earlier one's data.
        let has_folder = held.map_or(wants_own || (may_provision && beyond_a_folder(spec).is_none()), is_own);
        let is_asked = !claim["metadata"]["annotations"][ERASE].is_null();
        return Step::Release { erase: is_asked && has_folder && retained.next().is_none() };
    }
    if let Some(volume) = held {
        let size = if is_own(volume) { &spec["resources"]["requests"] } else { &volume["spec"]["capacity"] };
        let status = json!({"phase": "Bound", "accessModes": volume["spec"]["accessModes"], "capacity": size});
        return if wanted.is_empty() { Step::Name(name(volume).into()) } else { status_step(claim, status) };
    }
    let retained = retained.filter(may_take).find(|volume| standing.has_data && !is_deleted(volume));
    let take_folder = retained.map_or(Step::Provision, |volume| Step::Reserve(name(volume).into()));
    if wants_own {
        return take_folder;
    }
    if is_bound(claim) {
        return Step::Status(json!({"phase": "Lost"}));
    }
    // A volume that names this claim comes first, also if it served an earlier claim of the name.
    let by_hand = || volumes.iter().filter(may_take).filter(|volume| !is_own(volume) && !is_deleted(volume));
    let usable = || by_hand().filter(|volume| suits(volume, claim));
    let named_in = |volume: &&Value| names(volume, claim);
    let returns = may_provision && standing.has_data;
    if let Some(volume) = usable().find(named_in) {
        return Step::Reserve(name(volume).into());
    }
    // Any other volume would look as if the data had gone.
    if let Some(volume) = by_hand().find(named_in).filter(|_| !returns).map(name) {
        return Step::Wait(format!(
            "PersistentVolume {volume} is kept for this claim, but is too small or has other modes. \
             Make them agree, or delete the volume"
        ));
    }
    let free = usable().filter(|volume| !returns && volume["spec"]["claimRef"].is_null() && is_selected(volume, claim));
    if let Some(volume) = free.min_by_key(|volume| size(&volume["spec"]["capacity"])) {
        return Step::Reserve(name(volume).into());
    }
    // A claim that was saved with `kubectl get` names the volume that its folder once had.
    let is_saved = wanted.starts_with("pvc-") && standing.has_data && standing.has_waited;
    if !wanted.is_empty() && (retained.is_some() || (is_saved && !volumes.iter().any(|volume| may_take(&volume)))) {
        return take_folder;
    }
    if !may_provision {
        let which = if wanted.is_empty() { "of no storage class".into() } else { format!("called {wanted}") };
        return Step::Wait(format!("no free PersistentVolume {which} is large enough and has these access modes"));
    }
    if let Some(field) = beyond_a_folder(spec) {
        return Step::Wait(format!("no PersistentVolume fits, and a local folder cannot honour spec.{field}"));
    }
    // Whoever has made volumes of a class by hand means the data to be there, and not on the card.
    let is_by_hand = volumes.iter().any(|volume| !is_own(volume) && volume["spec"]["storageClassName"] == *class);
    if class.is_null() || standing.has_data || (standing.has_waited && !is_by_hand) {
        return take_folder;
    }
    Step::Wait(format!("no free PersistentVolume of storage class {class} is large enough and has these access modes"))
}

fn size(resources: &Value) -> i64 {
    Quantity::from_value(&resources["storage"]).map_or(0, Quantity::value)
}

fn suits(volume: &Value, claim: &Value) -> bool {
    let (has_spec, wants) = (&volume["spec"], &claim["spec"]);
    size(&has_spec["capacity"]) >= size(&wants["resources"]["requests"])
        && has_spec["volumeMode"] == wants["volumeMode"]
        && wants["accessModes"].as_array().into_iter().flatten().all(|mode| has(&has_spec["accessModes"], mode))
}

fn is_selected(volume: &Value, claim: &Value) -> bool {
    let (labels, wants) = (StringMap::read(&volume["metadata"]["labels"]).unwrap_or_default(), &claim["spec"]);
    text(&volume["spec"]["storageClassName"]) == text(&wants["storageClassName"])
        && LabelSelector::read(&wants["selector"]).is_ok_and(|selector| selector.matches(&labels))
}

fn status_step(object: &Value, status: Value) -> Step {
    let is_current = status.as_object().into_iter().flatten().all(|(key, value)| object["status"][key] == *value);
    if is_current { Step::Done } else { Step::Status(status) }
}

/// `folder` is where a volume that was provisioned for its claim belongs.
pub fn for_volume(volume: &Value, claims: &[Value], folder: &str) -> Step {
    let claim = claims.iter().find(|claim| holds(volume, claim));
    let claim = claim.filter(|claim| ["", name(volume)].contains(&text(&claim["spec"]["volumeName"])));
    // The state folder has moved, and a volume's path cannot change. The claim gets a new one.
    let is_stale = is_own(volume) && volume["spec"]["local"]["path"] != folder;
    let is_spent = claim.is_none() || is_stale;
    if is_deleted(volume) && is_spent {
        let is_protected = has(&volume["metadata"]["finalizers"], &VOLUME_PROTECTION.into());
        return if is_protected { Step::Release { erase: false } } else { Step::Done };
    }
    let phase = match claim {
        // One that is retained stays, so that the policy also guards the data against the next claim of the name.
        _ if is_stale || (is_spent && is_own(volume) && !is_retained_folder(volume)) => return Step::Delete,
        Some(_) => "Bound",
        None if text(&volume["spec"]["claimRef"]["uid"]).is_empty() => "Available",
        None => "Released",
    };
    status_step(volume, json!({"phase": phase}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(mut base: Value, changes: &[(&str, Value)]) -> Value {
        for (path, value) in changes {
            *path.split(' ').fold(&mut base, |at, field| &mut at[field]) = value.clone();
        }
        base
    }

    fn claim(changes: &[(&str, Value)]) -> Value {
        let metadata = json!({"namespace": "a", "name": "c", "uid": "u", "finalizers": [CLAIM_PROTECTION]});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}});
        with(json!({"metadata": metadata, "spec": spec}), changes)
    }

    fn volume(name: &str, size: &str, changes: &[(&str, Value)]) -> Value {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}});
        with(json!({"metadata": {"name": name, "finalizers": [VOLUME_PROTECTION]}, "spec": spec}), changes)
    }

    fn own() -> Value {
        let marks = json!({PROVISIONED_BY: PROVISIONER});
        let held = json!({"namespace": "a", "name": "c", "uid": "u"});
        volume(
            "pvc-u",
            "2Gi",
            &[("metadata annotations", marks), ("spec claimRef", held), ("spec local path", "/f".into())],
        )
    }

    /// What an earlier claim of the name has left.
    fn retained() -> Value {
        let policy = ("spec persistentVolumeReclaimPolicy", "Retain".into());
        with(own(), &[policy, ("metadata name", "pvc-earlier".into()), ("spec claimRef uid", "earlier".into())])
    }

    #[test]
    fn a_new_claim_takes_the_best_volume_or_gets_a_folder() {
        let class = |name: &str| [("spec storageClassName", Value::from(name))];
        let sizes = [volume("small", "1Gi", &[]), volume("large", "9Gi", &[]), volume("snug", "3Gi", &[])];
        let earlier = [("spec claimRef", json!({"namespace": "a", "name": "c", "uid": "earlier"}))];
        let (fresh, waited) = (Standing::default(), Standing { has_waited: true, ..Standing::default() });
        let returning = Standing { has_data: true, ..Standing::default() };
        let (saved, restored) =
            (claim(&[("spec volumeName", "pvc-earlier".into())]), Standing { has_waited: true, ..returning });
        let (waits, reserves) = (|| None, |name: &str| Some(Step::Reserve(name.into())));
        for (why, claim, volumes, standing, want) in [
            ("no class", claim(&[]), &[][..], &fresh, Some(Step::Provision)),
            ("the smallest that fits", claim(&[]), &sizes, &fresh, reserves("snug")),
            ("its old folder comes first", claim(&[]), &sizes, &returning, Some(Step::Provision)),
            (
                "its old volume too",
                claim(&[]),
                &[sizes[2].clone(), volume("old", "9Gi", &earlier)],
                &fresh,
                reserves("old"),
            ),
            (
                "even if it has outgrown it",
                claim(&[]),
                &[sizes[2].clone(), volume("old", "1Gi", &earlier)],
                &waited,
                waits(),
            ),
            ("its retained folder", claim(&[]), &[retained()], &returning, reserves("pvc-earlier")),
            ("saved, with that volume", saved.clone(), &[retained()], &returning, reserves("pvc-earlier")),
            ("saved, with its folder", saved.clone(), &[], &restored, Some(Step::Provision)),
            ("saved elsewhere", saved, &[], &waited, waits()),
            ("by name", claim(&[("spec volumeName", "large".into())]), &sizes, &fresh, reserves("large")),
            ("too small by name", claim(&[("spec volumeName", "small".into())]), &sizes, &waited, waits()),
            ("an empty class wants a volume", claim(&class("")), &[], &waited, waits()),
            ("a class may get a volume soon", claim(&class("nfs")), &sizes, &fresh, waits()),
            ("or else a folder", claim(&class("nfs")), &sizes, &waited, Some(Step::Provision)),
            ("unless it is kept by hand", claim(&class("nfs")), &[volume("v", "1Gi", &class("nfs"))], &waited, waits()),
            ("a folder is no disk", claim(&[("spec volumeMode", "Block".into())]), &sizes, &waited, waits()),
            (
                "its own volume was lost",
                claim(&[("spec volumeName", "pvc-u".into())]),
                &[],
                &fresh,
                Some(Step::Provision),
            ),
            ("interrupted", claim(&[]), &[own()], &fresh, Some(Step::Name("pvc-u".into()))),
        ] {
            let step = for_claim(&claim, volumes, standing);
            assert!(want.map_or(matches!(step, Step::Wait(_)), |want| step == want), "{why}: {step:?}");
        }
    }

    #[test]
    fn only_a_clients_deletion_erases_and_only_once_no_pod_uses_it() {
        let deleted = claim(&[("metadata deletionTimestamp", "now".into()), ("spec volumeName", "pvc-u".into())]);
        let by_client = with(deleted.clone(), &[("metadata annotations", json!({ERASE: "true"}))]);
        let kept = with(own(), &[("spec persistentVolumeReclaimPolicy", "Retain".into())]);
        let unbound = with(by_client.clone(), &[("spec volumeName", Value::Null)]);
        let waiting = with(unbound.clone(), &[("spec storageClassName", "".into())]);
        let elsewhere = with(by_client.clone(), &[("spec volumeName", "disk".into())]);
        for (claim, volume, is_in_use, want) in [
            (&by_client, own(), true, Step::Done),
            (&by_client, own(), false, Step::Release { erase: true }),
            (&deleted, own(), false, Step::Release { erase: false }),
            (&by_client, kept, false, Step::Release { erase: false }),
            (&unbound, volume("other", "1Gi", &[]), false, Step::Release { erase: true }),
            (&unbound, retained(), false, Step::Release { erase: false }),
            (&waiting, volume("other", "1Gi", &[]), false, Step::Release { erase: false }),
            (&elsewhere, volume("disk", "2Gi", &[]), false, Step::Release { erase: false }),
        ] {
            assert_eq!(for_claim(claim, &[volume], &Standing { is_in_use, ..Standing::default() }), want, "{claim}");
        }
    }

    #[test]
    fn a_volume_follows_its_claim() {
        let phase = |phase: &str| Step::Status(json!({"phase": phase}));
        let held = volume("v", "1Gi", &[("spec claimRef uid", "u".into())]);
        let deleted = with(held.clone(), &[("metadata deletionTimestamp", "now".into())]);
        for (volume, claims, folder, want) in [
            (volume("v", "1Gi", &[]), &[][..], "", phase("Available")),
            (held.clone(), &[claim(&[])], "", phase("Bound")),
            (held, &[], "", phase("Released")),
            (deleted.clone(), &[claim(&[])], "", phase("Bound")),
            (deleted, &[], "", Step::Release { erase: false }),
            (own(), &[claim(&[])], "/f", phase("Bound")),
            (own(), &[claim(&[])], "/moved", Step::Delete),
            (own(), &[], "/f", Step::Delete),
            (retained(), &[], "/f", phase("Released")),
        ] {
            assert_eq!(for_volume(&volume, claims, folder), want, "{volume}");
        }
    }
}
