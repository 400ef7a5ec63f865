use super::*;
use crate::model::Object;

fn service(name: &str, mut spec: Value, status: Value) -> Object {
    spec["clusterIP"] = "10.96.0.7".into();
    spec["ports"] = json!([{"name": "http", "port": 80}]);
    let status = json!({"loadBalancer": {"ingress": status}});
    Object::from_value(&json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec, "status": status}))
        .unwrap()
}

fn slice(name: &str, service: &str, port: Value, endpoints: Value) -> Object {
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"kubernetes.io/service-name": service}});
    Object::from_value(&json!({"metadata": metadata, "addressType": "IPv4", "ports": [port], "endpoints": endpoints}))
        .unwrap()
}

fn here(standalone: bool) -> Here {
    Here { name: "n".into(), ip: "192.168.1.5".parse().ok(), standalone, leaving: vec![[10, 0, 0, 9].into()] }
}

#[test]
fn a_port_leads_to_the_ready_endpoints_of_its_name_that_are_not_leaving() {
    let (mut known, http) = (Known::default(), json!({"name": "http", "port": 8080}));
    let at = |host: u8, ready: Value| json!({"addresses": [format!("10.0.0.{host}")], "conditions": {"ready": ready}});
    known.update_slices(Update::Listed(vec![
        slice("a", "web", http.clone(), json!([at(3, true.into()), at(4, false.into()), at(9, true.into())])),
        slice("b", "web", http.clone(), json!([at(3, true.into()), at(2, Value::Null), {"addresses": ["nonsense"]}])),
        slice("c", "web", json!({"name": "other", "port": 1}), json!([at(5, true.into())])),
        slice("d", "web", json!({"name": "http"}), json!([at(6, true.into())])),
        slice("e", "web-2", http.clone(), json!([at(7, true.into())])),
    ]));
    let mut hosts = |spec: Value, change: Option<Object>| {
        known.update_services(Update::Put(service("web", spec, Value::Null)));
        change.into_iter().for_each(|slice| known.update_slices(Update::Put(slice)));
        let endpoints = routing::decide(&known, &here(false)).services.remove(0).ports.remove(0).endpoints;
        endpoints.iter().map(|endpoint| endpoint.address.ip().octets()[3]).collect::<Vec<_>>()
    };
    assert_eq!(hosts(json!({}), None), [2, 3]);
    assert_eq!(hosts(json!({"publishNotReadyAddresses": true}), None), [2, 3, 9]);
    assert_eq!(hosts(json!({}), Some(slice("b", "relabelled", http, json!([at(2, true.into())])))), [3]);
}

#[test]
fn a_standalone_port_stays_with_the_balancer_that_has_it() {
    let (mut known, balancer) = (Known::default(), json!({"type": "LoadBalancer"}));
    known.update_services(Update::Listed(vec![
        service("a-late", balancer.clone(), Value::Null),
        service("b-moved", balancer, json!([{"ip": "192.168.1.4"}])),
        service("c-plain", json!({}), json!([{"ip": "192.168.1.5"}])),
        service("d-foreign", json!({"type": "LoadBalancer", "loadBalancerClass": "x"}), Value::Null),
    ]));
    let routing = routing::decide(&known, &here(true));
    assert!(routing.services.iter().map(|service| service.balancer_ips.len()).eq([0, 1, 0, 0]));
    let statuses = routing.statuses.iter().map(|(service, ip)| (service.name.as_str(), *ip));
    assert!(statuses.eq([("b-moved", here(true).ip), ("c-plain", None)]));
    let warnings = routing.warnings.iter().map(|(service, reason, _)| (service.name.as_str(), *reason));
    assert!(warnings.eq([("a-late", "SyncLoadBalancerFailed"), ("d-foreign", "UnsupportedField")]));

    let routing = routing::decide(&known, &here(false));
    assert!(routing.statuses.is_empty() && routing.warnings.is_empty());
    assert_eq!(routing.services[1].balancer_ips, [Ipv4Addr::new(192, 168, 1, 4)]);
}

#[test]
fn a_balancer_that_waits_holds_no_other_back() {
    let balancer = |name, ports: &[u16]| {
        let mut value = service(name, json!({"type": "LoadBalancer"}), Value::Null).to_value();
        value["spec"]["ports"] = ports.iter().map(|port| json!({"port": *port})).collect();
        Object::from_value(&value).unwrap()
    };
    let mut known = Known::default();
    known.update_services(Update::Listed(vec![balancer("a", &[80]), balancer("b", &[80, 443]), balancer("c", &[443])]));
    assert!(routing::decide(&known, &here(true)).services.iter().map(|it| it.balancer_ips.len()).eq([1, 0, 1]));
}

#[test]
fn a_service_wants_the_nodes_port_unless_its_own_endpoint_listens_there() {
    for (spec, target, endpoint, want) in [
        (json!({"type": "LoadBalancer"}), 80, "10.0.0.2", 1),
        (json!({"type": "LoadBalancer"}), 8080, "192.168.1.5", 1),
        (json!({"type": "LoadBalancer"}), 80, "192.168.1.5", 0),
        (json!({"externalIPs": ["192.168.1.5"]}), 80, "10.0.0.2", 1),
        (json!({"externalIPs": ["192.168.1.6"]}), 80, "10.0.0.2", 0),
    ] {
        let mut known = Known::default();
        known.update_services(Update::Put(service("web", spec.clone(), Value::Null)));
        let endpoints = json!([{"addresses": [endpoint], "conditions": {"ready": false}}]);
        known.update_slices(Update::Put(slice("a", "web", json!({"name": "http", "port": target}), endpoints)));
        assert_eq!(routing::decide(&known, &here(true)).doors.len(), want, "{spec} {endpoint}:{target}");
    }
}
