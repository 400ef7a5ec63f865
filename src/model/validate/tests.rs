//! Defaults and validation, against verdicts recorded from the real API server.

use serde_json::{Value, json};

use crate::model::{Pod, defaults, gates};

/// The same as `build` in tests/peer/test_validation.py.
fn build(case: &str) -> Value {
    let mut case = case.to_owned();
    while let Some(end) = case.find('>') {
        let start = case[..end].rfind('<').unwrap();
        let (text, times) = case[start + 1..end].rsplit_once('*').unwrap();
        case.replace_range(start..=end, &text.repeat(times.parse().unwrap()));
    }
    let (place, fields) = case.split_once(' ').unwrap();
    let mut object = json!({"apiVersion": "v1", "kind": place, "metadata": {"name": "p"}});
    if !matches!(place, "ConfigMap" | "Secret") {
        object["kind"] = "Pod".into();
        object["spec"] = json!({"containers": [{"name": "c", "image": "i"}]});
    }
    match place {
        "init" => object["spec"]["initContainers"] = json!([{"name": "d", "image": "i"}]),
        "volume" | "mount" => object["spec"]["volumes"] = json!([{"name": "v"}]),
        _ => {}
    }
    if place == "mount" {
        object["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "v", "mountPath": "/a"}]);
    }
    let target = object.pointer_mut(match place {
        "metadata" => "/metadata",
        "spec" => "/spec",
        "container" => "/spec/containers/0",
        "init" => "/spec/initContainers/0",
        "volume" => "/spec/volumes/0",
        "mount" => "/spec/containers/0/volumeMounts/0",
        _ => "",
    });
    let fields = crate::manifest::values(fields.as_bytes()).unwrap().remove(0);
    target.unwrap().as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

#[test]
fn verdicts_and_defaults_are_the_api_servers() {
    let text = include_str!("../../../tests/fixtures/validation.txt");
    let lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')));
    let (mut differences, mut invalid) = (String::new(), 0);
    for pair in lines.chunks(2) {
        let mut object = build(pair[0]);
        defaults::apply(&mut object);
        let fields = std::collections::BTreeSet::from_iter(super::object(&object).into_iter().map(|error| error.field));
        let verdict = if fields.is_empty() {
            assert!(object["kind"] != "Pod" || Pod::from_value(&object).is_ok(), "{}", pair[0]);
            gates::drop_disabled(&mut object);
            object
        } else {
            invalid += 1;
            json!(fields)
        };
        if verdict != serde_json::from_str::<Value>(pair[1]).unwrap() {
            differences += &format!("{}\n    {verdict}\n{}\n", pair[0], pair[1]);
        }
    }
    assert!(differences.is_empty(), "case, coracle's verdict, the server's:\n{differences}");
    assert!(invalid > 250, "{invalid}");
}

/// Callers may skip the type check, as for a pod from a store.
#[test]
fn values_of_any_type_cause_no_panic() {
    let pods = crate::manifest::values(include_bytes!("../../../tests/fixtures/every-field.yaml")).unwrap();
    let odd = json!([null, true, -1, i64::MAX, i64::MIN, 0.5, "", "\u{e9}-", "9e99", "-9e99", [], [[1]], {}, {"a": 1}]);
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..1000 {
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
        defaults::apply(&mut pod);
        assert!(super::object(&pod).iter().all(|error| !error.field.is_empty()), "{pod}");
        if let Ok(view) = Pod::from_value(&pod) {
            assert_eq!(view.to_value(), pod);
        }
    }
}
