use serde_json::{Value, json};

use super::Mode::{Incremental, Snapshot, SnapshotAndUpdates};
use super::*;
use crate::config::testing::{pod, show};

const MODES: [Mode; 3] = [Incremental, SnapshotAndUpdates, Snapshot];

fn plain(name: &str) -> Arc<Pod> {
    pod(name, |_| {})
}

fn edited(name: &str) -> Arc<Pod> {
    pod(name, |pod| pod["spec"]["containers"][0]["image"] = "two".into())
}

fn invalid(name: &str) -> Arc<Pod> {
    pod(name, |pod| pod["spec"]["containers"] = json!([]))
}

fn with_metadata(field: &str, value: Value) -> Arc<Pod> {
    pod("a", |pod| pod["metadata"][field] = value)
}

fn send(merge: &mut Merge, op: Op, pods: &[Arc<Pod>]) -> Outcome {
    merge.apply("api", op, pods.to_vec(), Timestamp::from_seconds(60))
}

/// A merge whose `api` source sent these pods at time zero.
fn holding(mode: Mode, pods: &[Arc<Pod>]) -> Merge {
    let mut merge = Merge::new(mode);
    assert!(merge.apply("api", Op::Set, pods.to_vec(), Timestamp::default()).skipped.is_empty());
    merge
}

#[test]
fn each_mode_reports_a_new_list_in_its_own_way() {
    for (mode, first, second) in [
        (Incremental, "Add api [a b]", "Remove api [a]; Add api [c]; Update api [b]"),
        (SnapshotAndUpdates, "Set api [a b]", "Update api [b]; Set api [b c]"),
        (Snapshot, "Set api [a b]", "Set api [b c]"),
    ] {
        let mut merge = Merge::new(mode);
        assert_eq!(show(&send(&mut merge, Op::Set, &[plain("b"), plain("a")]).messages), first);
        assert_eq!(show(&send(&mut merge, Op::Set, &[plain("c"), edited("b")]).messages), second);
    }
}

#[test]
fn what_counts_as_a_change() {
    const NOTHING: [&str; 3] = ["", "", ""];
    const UPDATE: [&str; 3] = ["Update api [a]", "Update api [a]", "Set api [a]"];
    let local = json!({CONFIG_SOURCE: "file", CONFIG_SEEN: "then", CONFIG_MIRROR: "x"});
    for (why, after, want) in [
        ("the same pod", plain("a"), NOTHING),
        ("resource version", with_metadata("resourceVersion", "9".into()), NOTHING),
        ("empty annotations", with_metadata("annotations", json!({})), NOTHING),
        ("its own local annotations", with_metadata("annotations", local), NOTHING),
        ("status", pod("a", |pod| pod["status"] = json!({"phase": "Running"})), ["Reconcile api [a]", "", ""]),
        ("spec", edited("a"), UPDATE),
        ("a field with no typed view", pod("a", |pod| pod["spec"]["fromTheFuture"] = true.into()), UPDATE),
        ("labels", with_metadata("labels", json!({"x": "1"})), UPDATE),
        ("annotations", with_metadata("annotations", json!({"x": "1"})), UPDATE),
        ("grace period", with_metadata("deletionGracePeriodSeconds", 5.into()), UPDATE),
        (
            "an ephemeral container",
            pod("a", |pod| pod["spec"]["ephemeralContainers"] = json!([{"name": "debug", "image": "one"}])),
            UPDATE,
        ),
        (
            "deletion",
            with_metadata("deletionTimestamp", "2030-01-01T00:00:00Z".into()),
            ["Delete api [a]", "Update api [a]", "Set api [a]"],
        ),
        ("uid", with_metadata("uid", "other".into()), ["Remove api [a]; Add api [a]", "Set api [a]", "Set api [a]"]),
    ] {
        for (mode, want) in MODES.into_iter().zip(want) {
            for op in [Op::Set, Op::Add, Op::Update] {
                let (mut merge, input) = (holding(mode, &[plain("a")]), [after.clone()]);
                assert_eq!(show(&send(&mut merge, op, &input).messages), want, "{why}, {mode:?}, {op:?}");
                assert_eq!(show(&send(&mut merge, op, &input).messages), "", "{why} again, {mode:?}, {op:?}");
            }
        }
    }
}

#[test]
fn incremental_messages_come_in_a_fixed_order() {
    let mut merge = holding(Incremental, &["a", "b", "c", "d"].map(plain));
    let running = pod("a", |pod| pod["status"] = json!({"phase": "Running"}));
    let deleted = pod("b", |pod| pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into());
    assert_eq!(
        show(&send(&mut merge, Op::Set, &[running, deleted, edited("c"), plain("e")]).messages),
        "Remove api [d]; Add api [e]; Update api [c]; Delete api [b]; Reconcile api [a]"
    );
}

#[test]
fn an_update_of_an_unknown_pod_adds_it_and_a_removal_reports_the_stored_copy() {
    let mut merge = holding(Incremental, &[]);
    let added = send(&mut merge, Op::Update, &[plain("a")]).messages;
    assert_eq!(show(&added), "Add api [a]");
    assert_eq!(show(&send(&mut merge, Op::Remove, &[plain("unknown")]).messages), "");
    let removed = send(&mut merge, Op::Remove, &[invalid("a")]);
    assert_eq!((show(&removed.messages).as_str(), removed.skipped.len()), ("Remove api [a]", 0));
    assert_eq!(removed.messages[0].pods, added[0].pods);
}

#[test]
fn local_annotations_are_stamped_once_and_survive_updates() {
    let mirror = pod("a", |pod| {
        pod["metadata"]["annotations"] = json!({"x": "1", CONFIG_SOURCE: "file", CONFIG_SEEN: "x", CONFIG_MIRROR: "h"});
        pod["spec"]["nodeName"] = "n".into();
    });
    let mut merge = holding(Incremental, &[mirror]);
    let before = merge.snapshot("*");
    let after = pod("a", |pod| {
        pod["metadata"]["labels"] = json!({"new": "label"});
        pod["spec"]["nodeName"] = "n".into();
    });
    let messages = send(&mut merge, Op::Update, &[after]).messages;
    assert_eq!(show(&messages), "Update api [a]");
    let stored = merge.snapshot("*").pods[0].to_value();
    let want = json!({CONFIG_SOURCE: "api", CONFIG_SEEN: "1970-01-01T00:00:00.000000000Z", CONFIG_MIRROR: "h"});
    assert_eq!(stored["metadata"]["annotations"], want);
    assert_eq!(stored["metadata"]["labels"], json!({"new": "label"}));
    assert_eq!(before.pods[0].metadata.annotation("x"), "1", "a message that was sent never changes");
}

#[test]
fn removing_the_last_annotation_is_an_update() {
    let mut merge = holding(Incremental, &[with_metadata("annotations", json!({"x": "1"}))]);
    assert_eq!(show(&send(&mut merge, Op::Set, &[plain("a")]).messages), "Update api [a]");
}

#[test]
fn a_static_pod_with_a_fixed_uid_is_replaced_when_its_hash_changes() {
    let hashed = |hash: &str| vec![with_metadata("annotations", json!({CONFIG_HASH: hash}))];
    for (source, want) in [("file", "Remove file [a]; Add file [a]"), ("api", "Update api [a]")] {
        let mut merge = Merge::new(Incremental);
        merge.apply(source, Op::Set, hashed("1"), Timestamp::default());
        assert_eq!(show(&merge.apply(source, Op::Set, hashed("2"), Timestamp::default()).messages), want);
    }
}

#[test]
fn invalid_and_repeated_pods_are_skipped_and_the_rest_proceed() {
    let mut merge = Merge::new(Incremental);
    let outcome = send(&mut merge, Op::Set, &[plain("a"), edited("a"), invalid("b")]);
    assert_eq!(show(&outcome.messages), "Add api [a]");
    assert_eq!(outcome.messages[0].pods[0].spec.containers[0].image, "one");
    let [(_, repeated), (_, broken)] = &outcome.skipped[..] else { panic!("{:?}", outcome.skipped) };
    assert_eq!(repeated, "pod a.default from source api is ignored: an earlier pod has the same name");
    assert!(broken.starts_with("pod b.default from source api is ignored: spec.containers: Required"), "{broken}");

    let blank = pod("", |pod| pod["metadata"]["namespace"] = "".into());
    assert!(send(&mut merge, Op::Add, &[blank]).skipped[0].1.starts_with("pod <empty-name>.<empty-namespace> "));
    assert_eq!(show(&send(&mut merge, Op::Add, &[invalid("b"), plain("b")]).messages), "Add api [b]");
    assert_eq!(show(&send(&mut merge, Op::Update, &[invalid("a")]).messages), "");
    assert_eq!(show(&send(&mut merge, Op::Set, &[invalid("a"), plain("b")]).messages), "Remove api [a]");
}

#[test]
fn only_the_api_server_is_trusted_to_have_validated() {
    let newer = || vec![pod("a", |pod| pod["spec"]["tolerations"] = json!([{"key": "k", "operator": "Gt"}]))];
    for (source, skipped) in [("api", 0), ("file", 1), ("http", 1)] {
        let outcome = Merge::new(Incremental).apply(source, Op::Set, newer(), Timestamp::default());
        assert_eq!((outcome.skipped.len(), outcome.messages[0].pods.len()), (skipped, 1 - skipped), "{source}");
    }
}

#[test]
fn only_a_set_marks_a_source_seen_and_the_first_always_wakes_the_consumer() {
    for (mode, first, second) in [
        (Incremental, "Add file []", "Add api []"),
        (SnapshotAndUpdates, "Set file []", "Set api [a]"),
        (Snapshot, "Set file []", "Set api [a]"),
    ] {
        let mut merge = Merge::new(mode);
        merge.register("file");
        merge.register("api");
        assert_eq!(show(&merge.apply("file", Op::Set, Vec::new(), Timestamp::default()).messages), first);
        assert_eq!(show(&merge.apply("file", Op::Set, Vec::new(), Timestamp::default()).messages), "");
        send(&mut merge, Op::Add, &[plain("a")]);
        assert!(!merge.seen_all());
        assert_eq!(show(&send(&mut merge, Op::Set, &[plain("a")]).messages), second);
        assert!(merge.seen_all());
    }
}

#[test]
fn sources_keep_their_own_pods_and_snapshots_are_sorted() {
    let mut merge = Merge::new(Snapshot);
    merge.apply("file", Op::Set, vec![plain("b"), plain("a")], Timestamp::default());
    let both = send(&mut merge, Op::Set, &[plain("c"), plain("b")]).messages;
    assert_eq!(show(&both), "Set api [b c a b]");
    assert_eq!(both[0].pods.iter().map(|pod| pod.source()).collect::<Vec<_>>(), ["api", "api", "file", "file"]);
    assert_eq!(show(&send(&mut merge, Op::Remove, &[plain("a"), plain("b")]).messages), "Set api [c a b]");
    assert_eq!(show(&send(&mut merge, Op::Set, &[]).messages), "Set api [a b]");
}

type State = BTreeMap<(String, String), Arc<Pod>>;

/// A consumer that insists on every message making sense in the state that it has built.
fn replay(state: &mut State, message: Message) {
    if message.op == Op::Set {
        state.clear();
    }
    for pod in message.pods {
        assert!(message.op == Op::Set || pod.source() == message.source);
        let key = (pod.source().to_owned(), pod.full_name());
        match message.op {
            Op::Remove => assert_eq!(state.remove(&key), Some(pod)),
            Op::Add | Op::Set => assert_eq!(state.insert(key, pod), None),
            _ => assert_ne!(state.insert(key, pod.clone()).unwrap(), pod),
        }
    }
}

fn random_pod(random: &mut fastrand::Rng) -> (Arc<Pod>, bool) {
    let valid = random.u8(..8) > 0;
    let pod = pod(["a", "b", "c"][random.usize(..3)], |pod| {
        for (part, field, value) in [
            ("metadata", "namespace", json!("other")),
            ("metadata", "uid", json!("other")),
            ("metadata", "labels", json!({"x": "1"})),
            ("metadata", "annotations", json!({"x": "1", CONFIG_SOURCE: "forged"})),
            ("metadata", "deletionTimestamp", json!("2030-01-01T00:00:00Z")),
            ("spec", "hostname", json!("other")),
            ("status", "phase", json!("Running")),
        ] {
            if random.u8(..5) == 0 {
                pod[part][field] = value;
            }
        }
        if !valid {
            pod["spec"]["containers"] = json!([]);
        }
    });
    (pod, valid)
}

/// What every mode must convey. Only `Incremental` conveys the status.
fn essence(state: &State, mode: Mode) -> Vec<String> {
    let one = |(key, pod): (_, &Arc<Pod>)| {
        let ObjectMeta { uid, labels, deletion_timestamp, .. } = &pod.metadata;
        let (annotation, status) = (pod.metadata.annotation("x"), (mode == Incremental).then_some(&pod.status));
        format!("{key:?} {uid} {labels:?} {annotation} {deletion_timestamp:?} {} {status:?}", pod.spec.hostname)
    };
    state.iter().map(one).collect()
}

#[test]
fn replaying_the_messages_of_any_mode_gives_the_state() {
    for (seed, mode) in (0..30).zip(MODES.into_iter().cycle()) {
        let (mut random, mut merge) = (fastrand::Rng::with_seed(seed), Merge::new(mode));
        let (mut replayed, mut expected) = (State::new(), State::new());
        for step in 0..60 {
            let source = ["api", "file"][random.usize(..2)];
            let op = [Op::Set, Op::Add, Op::Update, Op::Remove][random.usize(..4)];
            let input: Vec<_> = (0..random.usize(..5)).map(|_| random_pod(&mut random)).collect();
            expected.retain(|(from, _), _| op != Op::Set || from != source);
            // Backwards, so that the first valid pod of a name wins.
            for (pod, valid) in input.iter().rev() {
                if op == Op::Remove {
                    expected.remove(&(source.into(), pod.full_name()));
                } else if *valid {
                    expected.insert((source.into(), pod.full_name()), pod.clone());
                }
            }

            let pods = input.into_iter().map(|(pod, _)| pod).collect();
            for message in merge.apply(source, op, pods, Timestamp::from_seconds(step)).messages {
                replay(&mut replayed, message);
            }
            let mut held = State::new();
            replay(&mut held, merge.snapshot("*"));
            assert_eq!(essence(&held, Incremental), essence(&expected, Incremental), "seed {seed}, step {step}");
            assert_eq!(essence(&replayed, mode), essence(&held, mode), "seed {seed}, step {step}");
            assert!(mode != Incremental || replayed == held, "seed {seed}, step {step}");
        }
    }
}
