//! The decisions of one sync, from objects as the API gives them.

use std::rc::Rc;

use serde_json::{Value, json};

use super::*;
use crate::control::testing::{LONG_AGO, ended, merged};
use crate::control::workload::Timers;
use crate::model::Object;

fn node(name: &str, changes: Value) -> Object {
    let room = json!({"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "2"}});
    let node = json!({"metadata": {"name": name, "labels": {"role": "edge"}}, "status": room});
    Object::from_value(&merged(node, &changes)).unwrap()
}

/// An available, up-to-date pod of the set, made at second `time`. Its node is the first letter of its name.
fn pod(name: &str, time: u8, changes: Value) -> Object {
    let owner = json!({"kind": "DaemonSet", "uid": "set", "controller": true});
    let made = format!("2024-01-01T00:00:0{time}Z");
    let pod = json!({
        "metadata": {
            "name": name, "uid": name, "creationTimestamp": made, "ownerReferences": [owner], "labels": {HASH_LABEL: "new"},
        },
        "spec": {"nodeName": &name[..1]},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO}]},
    });
    Object::from_value(&merged(pod, &changes)).unwrap()
}

fn stranger(name: &str, changes: Value) -> Object {
    pod(name, 1, merged(json!({"metadata": {"ownerReferences": []}}), &changes))
}

fn old(name: &str, changes: Value) -> Object {
    pod(name, 1, merged(json!({"metadata": {"labels": {HASH_LABEL: "old"}}}), &changes))
}

fn unready() -> Value {
    json!({"status": {"conditions": []}})
}

fn terminating() -> Value {
    json!({"metadata": {"deletionTimestamp": LONG_AGO}})
}

fn asking(resource: &str, amount: &str) -> Value {
    json!({"spec": {"containers": [{"resources": {"requests": {resource: amount}}}]}})
}

fn on_port() -> Value {
    json!({"spec": {"containers": [{"ports": [{"hostPort": 80}]}]}})
}

/// `+node` is a create, `-pod` a delete, `!node` an event; then desired, current, ready and misscheduled.
fn decide(spec: Value, nodes: &[Object], pods: &[Object]) -> String {
    let container = json!({"ports": [{"hostPort": 80}], "resources": {"limits": {"cpu": "500m", "memory": "512Mi"}}});
    let volumes = json!([{"name": "v", "iscsi": {"iqn": "disk"}}]);
    let template = json!({"spec": {"nodeSelector": {"role": "edge"}, "containers": [container], "volumes": volumes}});
    let spec = merged(json!({"template": template}), &spec);
    let mut sites = Sites::default();
    nodes.iter().for_each(|node| assert!(sites.set_node(&node.metadata.name, Some(node))));
    pods.iter().for_each(|pod| _ = sites.set_pod(None, Some(Rc::new(pod.clone()))));
    let (daemon, timers) =
        (Daemon::new(&spec["template"], "a", "set").unwrap(), Timers::default().at(1_800_000_000, 9));
    let set = Set { spec: &Spec::read(&spec).unwrap(), daemon: &daemon, hash: "new", may_act: true, timers: &timers };
    let plan = plan::plan(&set, &sites);
    let mut words = Vec::from_iter(plan.create.iter().map(|node| format!("+{node}")));
    words.extend(plan.delete.iter().map(|pod| format!("-{}", pod.object.metadata.name)));
    words.extend(plan.unplaced.iter().map(|(node, _)| format!("!{node}")));
    let counts = plan.counts;
    let (desired, current) = (counts.desired_number_scheduled, counts.current_number_scheduled);
    words.push(format!("{desired}/{current}/{}/{}", counts.number_ready, counts.number_misscheduled));
    words.join(" ")
}

#[test]
fn each_condition_decides_want_schedule_and_keep() {
    let (barred, tolerated) = (["0/0/0/0", "-x1 0/0/0/1"], ["0/0/0/0", "0/0/0/1"]);
    let (fits, short, silent) = (["+x 1/0/0/0", "1/1/1/0"], ["!x 1/0/0/0", "1/1/1/0"], ["1/0/0/0", "1/1/1/0"]);
    let taint = |key: &str, effect: &str| json!({"spec": {"taints": [{"key": key, "effect": effect}]}});
    let condition = |kind: &str, status: &str| json!({"status": {"conditions": [{"type": kind, "status": status}]}});
    let check = |why: &str, template: Value, changes: Value, others: &[Object], want: [&str; 2]| {
        let (spec, nodes) = (json!({"template": {"spec": template}}), [node("x", changes)]);
        let with_own = [others, &[pod("x1", 2, on_port())]].concat();
        assert_eq!([others, &with_own].map(|pods| decide(spec.clone(), &nodes, pods)), want, "{why}");
    };
    for (why, changes, want) in [
        ("room", json!({}), fits),
        ("the label is gone", json!({"metadata": {"labels": {"role": "core"}}}), barred),
        ("NoSchedule", taint("a", "NoSchedule"), tolerated),
        ("NoExecute", taint("a", "NoExecute"), barred),
        ("PreferNoSchedule", taint("a", "PreferNoSchedule"), fits),
        ("an added toleration", taint("node.kubernetes.io/unreachable", "NoExecute"), fits),
        ("one for the host's network only", taint("node.kubernetes.io/network-unavailable", "NoSchedule"), tolerated),
        ("not ready", condition("Ready", "False"), fits),
        ("cordoned", json!({"spec": {"unschedulable": true}}), fits),
        ("out of disk", condition("OutOfDisk", "True"), silent),
        ("memory pressure", condition("MemoryPressure", "True"), short),
        ("disk pressure", condition("DiskPressure", "True"), short),
        ("an unreadable node", taint("a", "Unheard"), ["0/0/0/0", "0/0/0/0"]),
    ] {
        check(why, json!({}), changes, &[], want);
    }
    let finished = |changes| merged(changes, &json!({"status": ended(0, LONG_AGO)}));
    for (why, others, want) in [
        ("the port is taken", vec![stranger("x8", on_port())], barred),
        ("by a finished pod", vec![stranger("x8", finished(on_port()))], fits),
        ("too little cpu", vec![stranger("x8", asking("cpu", "501m"))], short),
        ("too little memory", vec![stranger("x8", asking("memory", "513Mi"))], short),
        ("held by a finished pod", vec![stranger("x8", finished(asking("memory", "1Gi")))], fits),
        ("too many pods", vec![stranger("x8", json!({})), stranger("x9", json!({}))], short),
        ("a disk clashes", vec![stranger("x8", json!({"spec": {"volumes": [{"iscsi": {"iqn": "disk"}}]}}))], short),
    ] {
        check(why, json!({}), json!({}), &others, want);
    }
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]});
    let affinity = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
    check("affinity", affinity, json!({}), &[], barred);
    check("another node's name", json!({"nodeName": "y"}), json!({}), &[], barred);
    check("a device that the node lacks", asking("a.test/b", "1")["spec"].take(), json!({}), &[], short);
}

#[test]
fn each_node_gets_one_pod() {
    let nodes = [node("x", json!({})), node("y", json!({})), node("z", json!({"metadata": {"labels": {"role": ""}}}))];
    let plain = |name, time| pod(name, time, json!({}));
    let aimed = |name: &str| {
        let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [&name[..1]]}]}]);
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        pod(name, 0, merged(unready(), &json!({"spec": {"nodeName": "", "affinity": {"nodeAffinity": required}}})))
    };
    let owner = json!({"metadata": {"ownerReferences": [{"kind": "DaemonSet", "uid": "other", "controller": true}]}});
    let rival = |time| pod("x9", time, merged(on_port(), &owner));
    for (why, pods, want) in [
        ("two of three match", vec![], "+x +y 2/0/0/0"),
        ("the oldest stays", vec![plain("x3", 2), plain("x2", 2), plain("x9", 1)], "+y -x2 -x3 2/1/1/0"),
        ("then the first by name", vec![plain("x3", 2), plain("x2", 2)], "+y -x3 2/1/1/0"),
        ("the oldest is the one counted", vec![pod("x1", 1, unready()), plain("x2", 2)], "+y -x2 2/1/0/0"),
        ("a terminating pod is not ranked", vec![pod("x1", 1, terminating()), plain("x2", 2)], "+y 2/1/1/0"),
        ("but is waited for", vec![pod("x1", 1, terminating())], "+y 2/1/0/0"),
        ("and is misscheduled until gone", vec![pod("z1", 1, terminating())], "+x +y 2/0/0/1"),
        ("a failed pod goes", vec![pod("x1", 1, json!({"status": ended(1, LONG_AGO)}))], "+y -x1 2/1/0/0"),
        ("as does one that succeeded", vec![pod("x1", 1, json!({"status": ended(0, LONG_AGO)}))], "+y -x1 2/1/0/0"),
        ("an aimed pod counts", vec![aimed("x1")], "+y 2/1/0/0"),
        ("a bound one outranks it", vec![aimed("x1"), plain("x2", 2)], "+y -x1 2/1/1/0"),
        ("its node has vanished", vec![aimed("q1"), plain("q2", 1)], "+x +y -q1 2/0/0/0"),
        ("of two sets on one port the later yields", vec![plain("x1", 2), rival(1)], "+y -x1 1/0/0/1"),
        ("and the earlier does not", vec![plain("x1", 2), rival(3)], "+y 2/1/1/0"),
    ] {
        assert_eq!(decide(json!({}), &nodes, &pods), want, "{why}");
    }
}

#[test]
fn updates_keep_within_their_limits() {
    let nodes = ["x", "y", "z"].map(|name| node(name, json!({})));
    let limits = |surge: Value, unavailable: Value| json!({"updateStrategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}});
    let (one, half, surge) = (limits(json!(0), json!(1)), limits(json!(0), json!("50%")), limits(json!(1), json!(0)));
    let (on_delete, slow) =
        (json!({"updateStrategy": {"type": "OnDelete"}}), json!({"minReadySeconds": 2_000_000_000}));
    let (up, new) = (|| old("x1", json!({})), |changes| pod("x2", 2, changes));
    for (why, spec, on_x, want) in [
        ("one at a time", &one, vec![up()], "-x1 3/3/3/0"),
        ("none while it stops", &one, vec![old("x1", terminating())], "3/3/2/0"),
        ("nor while its successor starts", &one, vec![], "+x 3/2/2/0"),
        ("nor until that is ready", &one, vec![new(unready())], "3/3/2/0"),
        ("then the next", &one, vec![new(json!({}))], "-y1 3/3/3/0"),
        ("a broken old pod goes first", &one, vec![old("x1", unready())], "-x1 3/3/2/0"),
        ("ready is not yet available", &slow, vec![new(json!({}))], "-y1 -z1 3/3/3/0"),
        ("not where its successor has no room", &one, vec![up(), stranger("x8", asking("cpu", "1"))], "-y1 !x 3/3/3/0"),
        ("percentages round up", &half, vec![up()], "-x1 -y1 3/3/3/0"),
        ("OnDelete waits", &on_delete, vec![up()], "3/3/3/0"),
        ("a surge starts beside the old", &surge, vec![up()], "+x 3/3/3/0"),
        ("and waits for it", &surge, vec![up(), new(unready())], "3/3/3/0"),
        ("and moves on", &surge, vec![up(), new(json!({}))], "+y -x1 3/3/3/0"),
    ] {
        let pods = [on_x, vec![old("y1", json!({})), old("z1", json!({}))]].concat();
        assert_eq!(decide(spec.clone(), &nodes, &pods), want, "{why}");
    }
    let broken = ["x1", "y1"].map(|name| old(name, unready()));
    assert_eq!(decide(surge, &nodes[..2], &broken), "+x +y 2/2/0/0");
}

#[test]
fn only_what_can_alter_a_decision_wakes_the_sets() {
    let mut sites = Sites::default();
    let beat = json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": LONG_AGO}]}});
    let larger = json!({"status": {"allocatable": {"cpu": "2"}}});
    assert_eq!([json!({}), beat, larger].map(|it| sites.set_node("x", Some(&node("x", it)))), [true, false, true]);
    let (plain, holder) = (stranger("x1", json!({})), stranger("x2", on_port()));
    let shared = |pod: &Object| Some(Rc::new(pod.clone()));
    assert!(!sites.set_pod(None, shared(&plain)) && sites.set_pod(None, shared(&holder)));
    assert!(!sites.set_pod(Some(&holder), shared(&holder)) && sites.set_pod(Some(&holder), None));
    sites.0["x"].is_crowded.set(true);
    assert!(!sites.set_pod(Some(&plain), shared(&plain)) && sites.set_pod(Some(&plain), None));
    assert!(sites.set_node("x", None) && sites.0.is_empty());
}
