use super::*;
use crate::mesos::testing::scalar;
use crate::mesos::{AGENT_ID, BINDING_HOST, EXECUTOR_ID, EXECUTOR_RESOURCES, OFFER_ID};

/// The task, or why there is none.
fn place(pod: Value, node: Value, offer: Value) -> Result<Value, String> {
    let mut bench = Bench::new();
    bench.node(node);
    bench.offer(offer);
    if bench.pod(&new_pod("web", pod)) == "ACCEPT" {
        return Ok(bench.task().clone());
    }
    bench.at(1);
    Err(bench.reports.pop().unwrap_or_default())
}

fn task(pod: Value) -> Value {
    place(pod, json!({}), json!({})).unwrap()
}

fn containers(list: Value) -> Value {
    json!({"spec": {"containers": list}})
}

fn size(resources: &Value) -> (i64, i64) {
    let size = Resources::read(resources).size();
    (size.cpus, size.mem / 1000)
}

#[test]
fn a_task_carries_its_pod_and_where_it_goes() {
    let task = task(json!({}));
    let (id, executor) = (read_id(&task["task_id"]), read_id(&task["executor"]["executor_id"]));
    assert!(id.starts_with("pod.") && id.len() == 40 && task["name"] == "web.default.pod");
    let want = json!({BINDING_HOST: "n", TASK_ID: id, AGENT_ID: "a", OFFER_ID: "o1", EXECUTOR_ID: executor});
    assert_eq!(data(&task["data"])["metadata"]["annotations"], want);
}

#[test]
fn a_selector_is_held_against_all_of_the_nodes_labels() {
    let fits = |number: f64, shown: &str, selector: Value| {
        let node = json!({"metadata": {"labels": {"k8s.mesosphere.io/attribute-num": shown, "site": "dock"}}});
        let offer = json!({"attributes": [{"name": "num", "type": "SCALAR", "scalar": {"value": number}}]});
        place(json!({"spec": {"nodeSelector": selector}}), node, offer).map(drop)
    };
    let selector = json!({"k8s.mesosphere.io/attribute-num": "42", "site": "dock"});
    assert_eq!(fits(42.0, "42", selector.clone()), Ok(()));
    assert_eq!(
        fits(43.0, "43", selector).unwrap_err(),
        "No offer fits: each did not match the pod's node affinity/selector"
    );
}

#[test]
fn kubernetes_own_predicates_hold() {
    let taint = |effect| json!({"spec": {"taints": [{"key": "wet", "effect": effect}]}});
    let term = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "site", "operator": "Exists"}]}]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let dongle = json!({"containers": [{"resources": {"requests": {"a.test/dongle": "1"}}}]});
    let room = |name: &str, count| json!({"status": {"allocatable": {name: count}}});
    for (spec, node, want) in [
        (json!({"nodeName": "n"}), taint("NoSchedule"), None),
        (json!({"nodeName": "n"}), taint("NoExecute"), Some("taint")),
        (json!({"nodeName": "other"}), json!({}), Some("")),
        (json!({}), taint("NoSchedule"), Some("taint")),
        (json!({}), taint("PreferNoSchedule"), None),
        (json!({"tolerations": [{"key": "wet"}]}), taint("NoSchedule"), None),
        (json!({}), json!({"spec": {"unschedulable": true}}), Some("taint")),
        (json!({"affinity": {"nodeAffinity": {required: term}}}), json!({}), Some("affinity")),
        (
            json!({"affinity": {"podAntiAffinity": {required: [{}]}}}),
            json!({}),
            Some("podAntiAffinity is not implemented"),
        ),
        (json!({}), room("pods", "0"), Some("insufficient pods")),
        (dongle.clone(), json!({}), Some("insufficient a.test/dongle")),
        (dongle, room("a.test/dongle", "1"), None),
        (json!({"schedulingGates": [{"name": "later"}]}), json!({}), Some("")),
        (json!({"schedulerName": "another"}), json!({}), Some("")),
    ] {
        let got = place(json!({"spec": spec}), node, json!({})).err();
        assert!(
            got.as_ref().map(|why| why.contains(want.unwrap_or_default())) == want.map(|_| true),
            "{spec}: {got:?}"
        );
    }
    let mirror = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}, "spec": {"nodeName": "n"}});
    assert!(place(mirror, json!({}), json!({})).is_err());
}

#[test]
fn the_first_task_on_an_agent_pays_for_the_executor() {
    let two = containers(json!([{"name": "a"}, {"name": "b"}]));
    let fits = |cpus, mem, ids: Value| {
        place(two.clone(), json!({}), json!({"resources": resources(cpus, mem), "executor_ids": ids}))
    };
    let task = fits(0.75, 256.0, json!([])).unwrap();
    assert_eq!([size(&task["resources"]), size(&task["executor"]["resources"])], [(500, 128), (250, 128)]);
    assert!(fits(0.749, 256.0, json!([])).is_err() && fits(0.75, 255.9, json!([])).is_err());
    assert_eq!(fits(0.5, 128.0, json!([task["executor"]["executor_id"]])).unwrap()["executor"], task["executor"]);
}

#[test]
fn every_container_gets_a_request_and_a_limit() {
    let both = |cpu: &str, memory: &str| json!({"cpu": cpu, "memory": memory});
    for (given, requests, limits) in [
        (json!({}), both("250m", "64Mi"), both("250m", "64Mi")),
        (json!({"requests": {"cpu": "1"}, "limits": {"memory": "100Mi"}}), both("1", "100Mi"), both("1", "100Mi")),
        (json!({"requests": both("1m", "1Mi"), "limits": both("1", "2Mi")}), both("10m", "32Mi"), both("1", "32Mi")),
    ] {
        let pod = data(&task(containers(json!([{"name": "a", "resources": given}])))["data"]);
        assert_eq!(
            pod["spec"]["containers"][0]["resources"],
            json!({"requests": requests, "limits": limits}),
            "{given}"
        );
    }
    let init = json!({"spec": {"initContainers": [{"name": "i", "resources": {"limits": {"cpu": "1"}}}]}});
    assert_eq!(size(&task(init)["resources"]), (1000, 64));
    assert!(place(containers(json!([{"resources": {"limits": both("9E", "9E")}}])), json!({}), json!({})).is_err());
}

#[test]
fn resources_are_taken_in_the_order_of_the_pods_roles_and_keep_them() {
    let reserved = merged(scalar("cpus", 0.1, "prod"), json!({"reservation": {"principal": "ops"}}));
    let revocable = merged(scalar("cpus", 9.0, "prod"), json!({"revocable": {}}));
    let offer = json!({"resources": [scalar("cpus", 1.0, "*"), revocable, reserved, scalar("mem", 512.0, "*")]});
    let taken = |roles: &str| {
        let pod = json!({"metadata": {"annotations": {"k8s.mesosphere.io/roles": roles}}});
        place(pod, json!({}), offer.clone()).map(|mut task| task["resources"].take())
    };
    let mem = scalar("mem", 64.0, "*");
    assert_eq!(taken("other, prod,*"), Ok(json!([reserved, scalar("cpus", 0.15, "*"), mem])));
    assert_eq!([taken(""), taken("*,prod")], [0, 1].map(|_| Ok(json!([scalar("cpus", 0.25, "*"), mem]))));
    assert!(taken("prod").unwrap_err().contains("insufficient cpus") && taken("other").unwrap_err().contains("roles"));
}

#[test]
fn a_restarted_scheduler_repeats_the_running_executors_resources() {
    let (id, running) = (settings().executor.id, json!([scalar("cpus", 0.25, "prod"), scalar("mem", 128.0, "*")]));
    let node = json!({"metadata": {"annotations": {EXECUTOR_ID: id, EXECUTOR_RESOURCES: running.to_string()}}});
    let task = place(json!({}), node, json!({"executor_ids": [{"value": id}]})).unwrap();
    assert_eq!(task["executor"]["resources"], running);
}

#[test]
fn ports_are_mapped_from_the_offer() {
    let map = |mapping: &str, ports: Value| {
        let pod = json!({"metadata": {"labels": {"k8s.mesosphere.io/portMapping": mapping}}});
        let task = place(merged(pod, containers(json!([{"name": "a", "ports": ports}]))), json!({}), json!({}))?;
        let (pod, claims) = (data(&task["data"]), items(&task["resources"]).iter().skip(2));
        let held = items(&pod["spec"]["containers"][0]["ports"]).iter().map(|port| port["hostPort"].clone());
        Ok::<_, String>((
            Value::from_iter(held),
            Value::from_iter(claims.map(|it| it["ranges"]["range"][0]["end"].clone())),
            pod,
        ))
    };
    let (held, claimed, pod) = map("wildcard", json!([{"name": "http", "containerPort": 80}])).unwrap();
    let notes = &pod["metadata"]["annotations"];
    assert_eq!([&notes["k8s.mesosphere.io/port_TCP_80"], &notes["k8s.mesosphere.io/portName_TCP_http"]], ["31000"; 2]);
    assert_eq!([held, claimed], [json!([31000]), json!([31000])]);

    let mixed = json!([{"containerPort": 80}, {"hostPort": 31000}, {"hostPort": 31000, "protocol": "UDP"}, {"hostPort": 31099}]);
    let (held, claimed, _) = map("wildcard", mixed.clone()).unwrap();
    assert_eq!([held, claimed], [json!([31001, 31000, 31000, 31099]), json!([31000, 31099, 31001])]);
    assert_eq!(map("fixed", mixed).unwrap().0, json!([null, 31000, 31000, 31099]));
    assert!(map("fixed", json!([{"hostPort": 80}])).unwrap_err().contains("lacked host port 80"));
    assert!(map("wildcard", vec![json!({"containerPort": 1}); 101].into()).unwrap_err().contains("too few free ports"));
}
