use super::super::offers::Standing;
use super::*;

fn own() -> Value {
    json!({"value": settings().executor.id})
}

#[test]
fn an_offer_is_declined_until_its_node_shows_its_attributes() {
    let (mut bench, rack) = (Bench::new(), json!({"attributes": [{"name": "rack", "text": {"value": "a"}}]}));
    bench.scheduler.put_node("n", None);
    assert_eq!(bench.offer(rack.clone()), "tend, DECLINE");
    let labels =
        |rack: &str, more: &str| json!({"metadata": {"labels": {"k8s.mesosphere.io/attribute-rack": rack, more: "x"}}});
    for wrong in [labels("b", "site"), labels("a", "k8s.mesosphere.io/attribute-old")] {
        bench.node(wrong);
        assert_eq!(bench.offer(rack.clone()), "tend, DECLINE");
    }
    bench.node(labels("a", "site"));
    assert_eq!(bench.offer(merged(rack, json!({"executor_ids": [own()]}))), "");
    assert_eq!(bench.scheduler.offers.standing("o4"), Some(Standing::Live));
}

#[test]
fn an_offer_with_another_executor_is_declined_and_that_executor_asked_to_leave() {
    let mut bench = Bench::new();
    bench.pod(&new_pod("web", json!({})));
    for ids in [json!([{"value": "old"}]), json!([own(), {"value": "old"}])] {
        assert_eq!(bench.offer(json!({"executor_ids": ids})), "MESSAGE, DECLINE");
        assert_eq!(wire::read_bytes(&bench.last("MESSAGE")["data"]), b"kamikaze");
    }
    assert_eq!(bench.offer(json!({"executor_ids": [own(), own()]})), "DECLINE");
    bench.at(1);
    assert!(bench.reports[0].contains("an executor with other settings"));
}

#[test]
fn an_idle_agent_is_stood_in_for_with_all_that_it_offers() {
    let mut bench = Bench::new();
    bench.offer(json!({}));
    let offer =
        json!({"id": {"value": "o2"}, "agent_id": {"value": "a"}, "hostname": "n", "resources": resources(0.5, 0.0)});
    bench.scheduler.event(&event("OFFERS", json!({"offers": [offer]})), at(0));
    assert!(matches!(bench.scheduler.poll(at(0)).0[..], [Action::Tend(_, Some(Size { cpus: 2250, mem: 896_000 }))]));
}

#[test]
fn an_unclaimed_offer_is_declined_once_then_lingers_then_is_unknown() {
    let mut bench = Bench::new();
    bench.offer(json!({}));
    assert_eq!(bench.times_of("DECLINE", 124), [5]);
    bench.at(124);
    assert_eq!(bench.scheduler.offers.standing("o1"), Some(Standing::Lingering));
    bench.pod(&new_pod("web", json!({})));
    assert_eq!(bench.offer(json!({"id": {"value": "o1"}})), "", "a repeat does not revive it");
    bench.at(125);
    assert_eq!(bench.scheduler.offers.standing("o1"), None);
}

#[test]
fn a_failed_decline_is_repeated() {
    let mut bench = Bench::new();
    bench.offer(json!({}));
    bench.reachable = false;
    assert_eq!(bench.times_of("DECLINE", 7), [5, 6, 7]);
    bench.reachable = true;
    assert_eq!(bench.times_of("DECLINE", 200), [8]);
}

#[test]
fn a_void_offer_is_neither_used_nor_declined() {
    let voids: [fn(&mut Bench); 3] = [
        |bench| drop(bench.event("RESCIND", json!({"offer_id": {"value": "o1"}}))),
        |bench| drop(bench.event("FAILURE", json!({"agent_id": {"value": "a"}}))),
        |bench| {
            bench.scheduler.disconnected(at(0));
            bench.scheduler.event(&subscribed(), at(0));
        },
    ];
    for void in voids {
        let mut bench = Bench::new();
        bench.offer(json!({}));
        void(&mut bench);
        assert_eq!(bench.pod(&new_pod("web", json!({}))), "REVIVE");
        assert_eq!(bench.times_of("DECLINE", 200), [0; 0]);
    }
    let mut bench = Bench::new();
    bench.offer(json!({}));
    bench.event("FAILURE", json!({"agent_id": {"value": "a"}, "executor_id": own()}));
    assert_eq!(bench.pod(&new_pod("web", json!({}))), "ACCEPT", "an executor's end voids nothing");
}

#[test]
fn an_offer_serves_one_pod_and_its_remainder_is_wanted_back_while_others_wait() {
    let mut bench = Bench::new();
    for (name, priority) in [("a", 0), ("b", 0), ("c", 1)] {
        bench.pod(&new_pod(name, json!({"spec": {"priority": priority}})));
    }
    for (name, refuse) in [("c.default.pod", 0), ("a.default.pod", 0), ("b.default.pod", 5)] {
        assert_eq!(bench.offer(json!({})).matches("ACCEPT").count(), 1);
        assert_eq!(
            (text(&bench.task()["name"]), &bench.last("ACCEPT")["filters"]["refuse_seconds"]),
            (name, &json!(refuse))
        );
    }
    assert_eq!(bench.times_of("DECLINE", 50), [0; 0]);
}

#[test]
fn a_failed_launch_releases_the_offer_and_requeues_the_pod() {
    let mut bench = Bench::new();
    bench.offer(json!({}));
    bench.reachable = false;
    assert_eq!(bench.pod(&new_pod("web", json!({}))), "ACCEPT");
    bench.reachable = true;
    assert_eq!([bench.poll(), bench.offer(json!({})), bench.at(1)], ["report, DECLINE", "tend", "ACCEPT"]);
    assert_eq!(bench.last("ACCEPT")["offer_ids"], json!([{"value": "o2"}]));
}

#[test]
fn a_pod_that_fits_nothing_backs_off_says_why_and_wakes_for_an_offer_that_fits() {
    let mut bench = Bench::new();
    bench.pod(&new_pod("web", json!({})));
    assert_eq!(bench.times_of("report", 200), [15, 31, 63, 123, 183]);
    assert_eq!(bench.reports[0], "Mesos has made no offer");
    bench.offer(json!({"resources": resources(0.1, 1024.0)}));
    bench.offer(json!({"resources": resources(1.0, 100.0)}));
    assert_eq!(bench.times_of("report", 250), [243]);
    assert_eq!(
        bench.reports[5],
        "No offer fits: each had insufficient cpus, or had insufficient mem for the pod and an executor"
    );
    assert_eq!(bench.offer(json!({})), "tend, ACCEPT");
}
