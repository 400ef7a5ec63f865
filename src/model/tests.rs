//! Views, quantities and selectors.

use serde_json::{Value, json};

use super::*;

fn pod(metadata: Value) -> Pod {
    Pod::from_value(&json!({ "metadata": metadata })).unwrap()
}

#[test]
fn a_pod_keeps_unknown_fields_and_takes_null_for_absent() {
    let mut value = json!({
        "metadata": {"name": "web", "labels": null, "creationTimestamp": null},
        "spec": {"hostPID": true, "future": 1, "restartPolicy": "", "volumes": [{"name": "v", "hostPath": null, "nfs": {}}]},
    });
    let kept = value.clone();
    value["metadata"]["managedFields"] = json!([{}]);
    let pod = Pod::from_value(&value).unwrap();
    assert_eq!((pod.to_value(), pod.spec.host_pid, pod.spec.restart_policy), (kept, true, RestartPolicy::Always));
    assert_eq!(pod.spec.volumes[0].source, VolumeSource::Other("nfs".into()));
    let error = Pod::from_value(&json!({"spec": {"securityContext": {"runAsUser": -1}}})).unwrap_err();
    assert_eq!(error.to_string(), "spec: securityContext: runAsUser: unexpected value -1");
}

/// A misspelt name in a view would read as absent for ever.
#[test]
fn every_name_in_a_view_is_in_the_field_table() {
    let table = include_str!("fields.txt");
    let mut checked = 0;
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/model")).unwrap() {
        let source = std::fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        let blocks = source.split("\nviews! {\n").skip(1).filter_map(|rest| rest.split("\n}").next());
        for line in blocks.flat_map(str::lines).filter(|line| line.ends_with(',') && !line.contains("///")) {
            let declared = line.split(':').next().unwrap().trim();
            let mut name = String::new();
            view::camel_case(declared.split('"').nth(1).unwrap_or(declared), &mut name);
            assert!(table.contains(&format!("\n {name} ")), "{name}");
            checked += 1;
        }
    }
    assert!(checked > 250, "{checked}");
}

#[test]
fn a_status_is_written_as_the_kubelet_writes_it() {
    let written = json!({
        "phase": "Running", "hostIPs": [{"ip": "10.0.0.1"}], "podIP": "10.1.0.2", "qosClass": "BestEffort",
        "conditions": [{"type": "Ready", "status": "False", "lastProbeTime": null, "lastTransitionTime": "2025-01-01T00:00:00Z"}],
        "containerStatuses": [{
            "name": "c", "ready": false, "started": false, "restartCount": 0, "image": "i", "imageID": "", "lastState": {},
            "state": {"terminated": {"exitCode": 0, "startedAt": null, "finishedAt": null, "containerID": "a://b"}},
            "resources": {}, "user": {"linux": {"uid": 0, "gid": 0}},
        }],
    });
    let status: PodStatus = serde_json::from_str(&written.to_string()).unwrap();
    assert_eq!(serde_json::to_value(status).unwrap(), written);
}

#[test]
fn a_key_is_safe_as_a_file_name() {
    let annotated = |source| json!({"uid": "u-1", "annotations": {CONFIG_SOURCE: source, CONFIG_HASH: "h"}});
    assert_eq!((pod(annotated("file")).key(), pod(annotated("api")).key()), ("h".into(), "u-1".into()));
    for uid in ["", "../a", &"a".repeat(65)] {
        assert_eq!(pod(json!({ "uid": uid })).key(), crate::sys::sha256_hex(uid.as_bytes()));
    }
}

#[test]
fn quantities_round_up_and_print_canonically() {
    for (text, printed, value, milli) in [
        ("100m", "100m", 1, 100),
        ("1.5", "1500m", 2, 1500),
        ("-0.0001", "-100u", -1, -1),
        ("1.5Gi", "1536Mi", 3 << 29, (3 << 29) * 1000),
        ("0.5Ki", "512", 512, 512_000),
        ("12e4", "120e3", 120_000, 120_000_000),
        ("1e-99", "1e-9", 1, 1),
        ("2E", "2E", 2_000_000_000_000_000_000, i64::MAX),
        ("99Ei", "9223372036854775807", i64::MAX, i64::MAX),
    ] {
        let amount = Quantity::parse(text).unwrap();
        assert_eq!((amount.to_string().as_str(), amount.value(), amount.milli()), (printed, value, milli), "{text}");
    }
    for text in ["", "1K", "1 Mi", "1mi", "1.2.3", "1e", "--1", "1GB", "\u{661}"] {
        assert_eq!(Quantity::parse(text), None, "{text}");
    }
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..2000 {
        let suffix = random.choice(["n", "m", "", "k", "T", "Ki", "Gi", "e-3", "e7"]).unwrap();
        let amount = Quantity::parse(&format!("{}.{}{suffix}", random.i32(-5000..5000), random.u8(..30))).unwrap();
        assert_eq!(Quantity::parse(&amount.to_string()), Some(amount));
    }
}

#[test]
fn selectors_match_as_in_kubernetes() {
    let labels = StringMap::read(&json!({"a": "1"})).unwrap();
    let rule =
        |key: &str, operator: &str, values: &[&str]| json!([{"key": key, "operator": operator, "values": values}]);
    for (term, want) in [
        (json!({}), false),
        (json!({"matchExpressions": rule("a", "In", &["1", "2"])}), true),
        (json!({"matchExpressions": rule("b", "In", &[""])}), false),
        (json!({"matchExpressions": rule("b", "NotIn", &["1"])}), true),
        (json!({"matchExpressions": rule("a", "DoesNotExist", &[])}), false),
        (json!({"matchExpressions": rule("a", "Gt", &["0"])}), true),
        (json!({"matchExpressions": rule("a", "Lt", &["x"])}), false),
        (json!({"matchFields": rule("metadata.name", "In", &["edge"])}), true),
        (json!({"matchFields": rule("metadata.name", "NotIn", &["edge"])}), false),
    ] {
        let selector = NodeSelector::read(&json!({ "nodeSelectorTerms": [term] })).unwrap();
        assert_eq!(selector.matches("edge", &labels), want, "{term}");
    }
}

#[test]
fn tolerations_match_key_value_and_effect() {
    let taint = Taint::read(&json!({"key": "a", "value": "b", "effect": "NoExecute"})).unwrap();
    for (toleration, want) in [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "a", "value": "b"}), true),
        (json!({"key": "a"}), false),
        (json!({"key": "b", "operator": "Exists"}), false),
        (json!({"operator": "Exists", "effect": "NoSchedule"}), false),
        (json!({"key": "a", "value": "b", "operator": "Gt"}), false),
    ] {
        assert_eq!(Toleration::read(&toleration).unwrap().tolerates(&taint), want, "{toleration}");
    }
}
