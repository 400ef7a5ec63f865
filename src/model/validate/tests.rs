//! Defaults and validation, against verdicts recorded from the real API server.

use serde_json::{Value, json};

use crate::manifest::{check_fields, values};
use crate::model::{Pod, defaults, gates};

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The same as `merged` in tests/peer/verdicts.py.
fn merged(whole: &Value, place: &Value, text: &str) -> Value {
    fn merge(target: &mut Value, fields: &Value) {
        match fields {
            Value::Object(map) if target.is_object() => {
                map.iter().for_each(|(key, item)| merge(&mut target[key], item))
            }
            _ => *target = fields.clone(),
        }
    }
    let (mut whole, mut text) = (whole.clone(), text.to_owned());
    while let Some(end) = text.find('>') {
        let start = text[..end].rfind('<').unwrap();
        let (piece, times) = text[start + 1..end].rsplit_once('*').unwrap();
        text.replace_range(start..=end, &piece.repeat(times.parse().unwrap()));
    }
    merge(whole.pointer_mut(place[0].as_str().unwrap()).unwrap(), &values(text.as_bytes()).unwrap()[0]);
    assert_eq!(check_fields(&mut whole), Default::default(), "{text}");
    whole
}

fn verdict(case: &str, places: &Value) -> Value {
    let (first, update) = case.split_once(" then").unwrap_or((case, ""));
    let (place, fields) = first.split_once(' ').unwrap();
    let place = &places[place];
    let mut object = merged(&place[1], place, fields);
    defaults::apply(&mut object);
    let mut errors = super::object(&object);
    if errors.is_empty() {
        assert!(object["kind"] != "Pod" || Pod::from_value(&object).is_ok(), "{case}");
        object["metadata"]["uid"] = "generated".into();
        defaults::identify(&mut object);
        gates::drop_disabled(&mut object);
        let Some((subresource, fields)) = update.split_once(' ') else {
            object["metadata"].as_object_mut().unwrap().retain(|name, _| name != "uid" && name != "namespace");
            return object;
        };
        let mut new = merged(&object, place, fields);
        defaults::apply_to_update(&mut new, &object);
        errors = match subresource {
            "-debug" => super::ephemeral_containers(&new, &object),
            "-status" => super::status(&new, &object),
            _ => super::update(&new, &object),
        };
    }
    json!(std::collections::BTreeSet::from_iter(errors.into_iter().map(|error| error.field)))
}

#[test]
fn verdicts_and_defaults_are_the_api_servers() {
    let places = values(fixture("verdicts/places.yaml").as_bytes()).unwrap().remove(0);
    let mut differences = String::new();
    for (name, least_invalid) in [("pods", 250), ("workloads", 130), ("services", 70), ("others", 50), ("updates", 60)]
    {
        let (text, mut invalid) = (fixture(&format!("verdicts/{name}.txt")), 0);
        let lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')));
        for pair in lines.chunks(2) {
            let (ours, theirs) = (verdict(pair[0], &places), serde_json::from_str::<Value>(pair[1]).unwrap());
            invalid += usize::from(theirs.get(0).is_some());
            if ours != theirs {
                differences += &format!("{}\n    {ours}\n{}\n", pair[0], pair[1]);
            }
        }
        assert!(invalid >= least_invalid, "{name}: {invalid}");
    }
    assert!(differences.is_empty(), "case, coracle's verdict, the server's:\n{differences}");
}

fn valid_objects() -> Vec<Value> {
    values([fixture("every-field.yaml"), fixture("every-kind.yaml")].join("---\n").as_bytes()).unwrap()
}

/// Or else a second `kubectl apply` would change the object.
#[test]
fn writing_an_object_again_changes_nothing() {
    for manifest in valid_objects() {
        let mut stored = manifest.clone();
        defaults::apply(&mut stored);
        defaults::identify(&mut stored);
        gates::drop_disabled(&mut stored);
        let mut again = stored.clone();
        assert_eq!(check_fields(&mut again), Default::default());
        defaults::apply_to_update(&mut again, &stored);
        assert_eq!((&again, super::update(&again, &stored)), (&stored, Vec::new()));
    }
}

#[test]
fn a_service_keeps_its_address_and_ports_when_an_update_leaves_them_out() {
    let service = |spec| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": spec});
    let ports = json!([{"name": "a", "port": 1, "nodePort": 30001}, {"name": "b", "port": 2, "nodePort": 30002}]);
    let mut old = service(json!({"type": "NodePort", "clusterIP": "10.96.0.7", "ports": ports}));
    defaults::apply(&mut old);
    for (why, ports, want) in [
        ("by name", json!([{"name": "b", "port": 3}, {"name": "c", "port": 1}]), json!([30002, null])),
        (
            "unless taken",
            json!([{"name": "a", "port": 1}, {"name": "b", "port": 2, "nodePort": 30001}]),
            json!([null, 30001]),
        ),
    ] {
        let mut new = service(json!({"type": "NodePort", "ports": ports}));
        defaults::apply_to_update(&mut new, &old);
        assert_eq!(new["spec"]["clusterIPs"], json!(["10.96.0.7"]));
        assert_eq!(json!([0, 1].map(|index| &new["spec"]["ports"][index]["nodePort"])), want, "{why}");
    }
}

#[test]
fn an_object_that_is_being_deleted_can_only_lose_finalizers() {
    let with = |finalizers: &[&str]| {
        let metadata = json!({"name": "c", "deletionTimestamp": "2025-01-01T00:00:00Z", "finalizers": finalizers});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    };
    assert_eq!(super::update(&with(&[]), &with(&["a.b/c"])), []);
    let errors = super::update(&with(&["a.b/d"]), &with(&["a.b/c"]));
    assert_eq!((errors[0].field.as_str(), errors[0].reason()), ("metadata.finalizers", "FieldValueForbidden"));
}

/// Callers may skip the type check, as for a pod from a store.
#[test]
fn values_of_any_type_cause_no_panic() {
    let pods = valid_objects();
    let odd = json!([null, true, -1, i64::MAX, i64::MIN, 0.5, "", "\u{e9}-", "9e99", "-9e99", [], [[1]], {}, {"a": 1}]);
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..1200 {
        let mut pod = pods[round % pods.len()].clone();
        for _ in 0..3 {
            let mut at = &mut pod;
            while random.u8(..8) > 0 && (at.as_object().is_some_and(|map| !map.is_empty()) || at.get(0).is_some()) {
                at = match at {
                    Value::Object(map) => random.choice(map.values_mut()).unwrap(),
                    list => random.choice(list.as_array_mut().unwrap()).unwrap(),
                };
            }
            *at = random.choice(odd.as_array().unwrap()).unwrap().clone();
        }
        let old = &pods[round % pods.len()];
        check_fields(&mut pod.clone());
        defaults::apply_to_update(&mut pod.clone(), old);
        defaults::apply(&mut pod);
        let errors =
            [super::object(&pod), super::update(&pod, old), super::update(old, &pod), super::status(&pod, old)];
        assert!(errors.concat().iter().all(|error| !error.field.is_empty()), "{pod}");
        if let Ok(view) = Pod::from_value(&pod) {
            assert_eq!(view.to_value(), pod);
        }
    }
}
