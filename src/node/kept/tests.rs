//! What reaches the disk and when, and what comes back from it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use super::*;
use crate::api::{CONFIG_MAPS, SECRETS};
use crate::sys::task::block_on;

const VAULT: Need = Need::Data(&SECRETS, "shop", "vault");

fn pod(uid: &str, change: impl Fn(&mut Value)) -> Arc<Pod> {
    let mut value = json!({"metadata": {"name": uid, "namespace": "shop", "uid": uid, "resourceVersion": "1"},
        "spec": {"containers": [{"name": "main", "envFrom": [{"secretRef": {"name": "vault"}}]}]}});
    change(&mut value);
    Arc::new(Pod::from_value(&value).unwrap())
}

/// With pods `a` and `b` and their Secret on disk.
fn filled() -> (tempfile::TempDir, Kept) {
    let state = tempfile::tempdir().unwrap();
    let kept = Kept::open(state.path(), "home");
    kept.follow(Op::Set, &[pod("a", |_| {}), pod("b", |_| {})]);
    kept.put(VAULT, &"sesame".into());
    block_on(kept.flush());
    (state, kept)
}

fn path(state: &Path, need: Need) -> std::path::PathBuf {
    state.join(format!("kept/{:016x}/{:016x}", hash("home"), id_of(need)))
}

fn on_disk(state: &Path) -> [bool; 3] {
    [Need::Pod("a"), Need::Pod("b"), VAULT].map(|need| path(state, need).exists())
}

#[test]
fn a_pod_needs_what_it_mounts_and_names() {
    let pod = pod("u", |pod| {
        let projected = json!([{"serviceAccountToken": {"audience": "hub"}}, {"configMap": {"name": "ca"}}]);
        pod["spec"] = json!({
            "enableServiceLinks": false,
            "imagePullSecrets": [{"name": "login"}, {}],
            "volumes": [
                {"name": "p", "projected": {"sources": projected}},
                {"name": "d", "persistentVolumeClaim": {"claimName": "data"}},
                {"name": "unmounted", "secret": {"secretName": "other"}}],
            "initContainers": [{"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "vault"}}}]}],
            "containers": [{"volumeMounts": [{"name": "p"}, {"name": "d"}]}]});
    });
    let (map, secret) = (|name| Need::Data(&CONFIG_MAPS, "shop", name), |name| Need::Data(&SECRETS, "shop", name));
    let own = [Need::Token("u", "hub", 3600), Need::Claim("shop", "data"), map("ca"), VAULT, secret("login")];
    assert_eq!(needs(&pod), [&[Need::Links(""), Need::Routes("shop")], &own[..]].concat());
}

#[test]
fn only_a_change_that_matters_is_written_even_by_the_next_agent() {
    let (state, _) = filled();
    let kept = Kept::open(state.path(), "home");
    let churned = pod("a", |pod| {
        (pod["metadata"]["resourceVersion"], pod["status"]) = ("9".into(), json!({"phase": "Running"}));
    });
    kept.follow(Op::Set, &[churned, pod("b", |_| {})]);
    kept.put(VAULT, &"sesame".into());
    kept.put(Need::Data(&SECRETS, "shop", "unneeded"), &"x".into());
    assert!(kept.next_to_write(true, &[]).is_none());
    let map = |version: &str| json!({"metadata": {"resourceVersion": version, "annotations": {"leader": version}}});
    assert_eq!(of_object(map("1")), of_object(map("2")));

    kept.follow(Op::Update, &[pod("a", |pod| pod["spec"]["containers"][0]["image"] = "new".into())]);
    block_on(kept.flush());
    let reread = block_on(Kept::open(state.path(), "home").pod(id_of(Need::Pod("a")))).unwrap();
    assert_eq!(reread.spec.containers[0].image, "new");
    assert!(kept.entries.borrow().iter().all(|entry| entry.disk == Disk::Current));
    let file = path(state.path(), VAULT);
    assert_eq!([&*file, file.parent().unwrap()].map(|it| it.metadata().unwrap().mode() & 0o777), [0o600, 0o700]);
}

#[test]
fn a_pod_that_ends_goes_at_once_and_its_objects_with_the_last_that_needs_them() {
    let deleting = |pod: &mut Value| pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into();
    for (op, pods) in [
        (Op::Remove, vec![pod("a", |_| {})]),
        (Op::Update, vec![pod("a", deleting)]),
        (Op::Update, vec![pod("a", |pod| pod["status"]["phase"] = "Succeeded".into())]),
        (Op::Set, vec![pod("b", |_| {})]),
    ] {
        let (state, kept) = filled();
        kept.follow(op, &pods);
        block_on(kept.write(false)).unwrap();
        assert_eq!(on_disk(state.path()), [false, true, true], "{op:?}");
        kept.follow(Op::Remove, &[pod("b", |_| {})]);
        block_on(kept.write(false)).unwrap();
        assert_eq!(on_disk(state.path()), [false; 3]);
        assert!(kept.entries.borrow().is_empty());
    }
}

#[test]
fn a_deleted_object_leaves_the_disk_before_its_absence_is_written() {
    let (state, kept) = filled();
    kept.put(VAULT, &Value::Null);
    block_on(kept.write(false)).unwrap();
    assert_eq!((on_disk(state.path()), block_on(kept.get(VAULT))), ([true, true, false], Some(Value::Null)));
    block_on(kept.flush());
    assert_eq!(block_on(Kept::open(state.path(), "home").get(VAULT)), Some(Value::Null));
}

#[test]
fn a_pod_that_is_gone_before_its_turn_never_touches_the_disk() {
    let state = tempfile::tempdir().unwrap();
    let kept = Kept::open(state.path(), "home");
    kept.follow(Op::Update, &[pod("a", |_| {})]);
    block_on(kept.write(false)).unwrap();
    kept.follow(Op::Remove, &[pod("a", |_| {})]);
    block_on(kept.flush());
    assert!(!state.path().join("kept").exists());
}

#[test]
fn another_owner_finds_nothing_and_erases_it_all() {
    let (state, _) = filled();
    assert!(Kept::open(state.path(), "away").entries.borrow().is_empty());
    assert_eq!(on_disk(state.path()), [false; 3]);
    let (state, _) = filled();
    Kept::erase(state.path());
    assert_eq!(on_disk(state.path()), [false; 3]);
}

#[test]
fn a_damaged_file_loses_one_object_until_it_is_put_again() {
    let (state, _) = filled();
    let file = path(state.path(), VAULT);
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("sesame", "sesamo")).unwrap();
    fs::write(file.with_extension("tmp"), "half").unwrap();
    let kept = Kept::open(state.path(), "home");
    assert_eq!((kept.pod_ids().len(), kept.has(VAULT), file.with_extension("tmp").exists()), (2, false, false));
    assert_eq!(fs::read_dir(state.path().join("damaged")).unwrap().count(), 1);
    kept.put(VAULT, &"sesame".into());
    block_on(kept.flush());
    assert_eq!(block_on(kept.get(VAULT)), Some("sesame".into()));
}

#[test]
fn a_write_that_fails_holds_up_no_other_and_is_tried_again() {
    let (state, kept) = filled();
    let obstacle = path(state.path(), VAULT).with_extension("tmp");
    fs::create_dir(&obstacle).unwrap();
    kept.put(VAULT, &"newer".into());
    kept.put(Need::Node, &"labels".into());
    assert!(block_on(kept.write(true)).is_err() && path(state.path(), Need::Node).exists());
    assert_eq!(block_on(kept.get(VAULT)), Some("newer".into()));
    fs::remove_dir(&obstacle).unwrap();
    block_on(kept.write(true)).unwrap();
    assert_eq!(block_on(Kept::open(state.path(), "home").get(VAULT)), Some("newer".into()));
}
