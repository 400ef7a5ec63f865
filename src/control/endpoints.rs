//! The EndpointSlice controller: lists the pods that each Service selects.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::{Context, Queue, key};
use crate::api::{ENDPOINT_SLICES, Failure, PODS, Reply, SERVICES};
use crate::model::{FromJson, Object, StringMap, ToJson, has_labels, items};
use crate::sys::sha256_hex;

const SERVICE_NAME: &str = "kubernetes.io/service-name";
const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const MANAGER: &str = "endpointslice-controller.k8s.io";
const HEADLESS: &str = "service.kubernetes.io/headless";
const MAX_ENDPOINTS: usize = 100;

pub async fn run(context: Context) {
    let (queue, caches) = (Queue::default(), [&SERVICES, &PODS, &ENDPOINT_SLICES].map(|kind| context.caches.of(kind)));
    for cache in &caches {
        cache.synced().await;
    }
    let [services, pods, slices] = caches;
    let (for_services, for_pods, for_slices, known) = (queue.clone(), queue.clone(), queue.clone(), services.clone());
    services.on_change(Box::new(move |old, new| {
        new.or(old).into_iter().for_each(|it| for_services.add(key(&it.metadata)))
    }));
    pods.on_change(Box::new(move |old, new| {
        for service in new.or(old).iter().flat_map(|pod| known.within(&pod.metadata.namespace)) {
            let selector = selector(&service.to_value());
            if !selector.is_empty() && old.iter().chain(&new).any(|pod| has_labels(&pod.metadata.labels, &selector)) {
                for_pods.add(key(&service.metadata));
            }
        }
    }));
    slices.on_change(Box::new(move |old, new| {
        old.into_iter().chain(new).filter_map(owner).for_each(|it| for_slices.add(it))
    }));
    queue.run("list the endpoints of Service", &|key| Box::pin(sync(&context, key))).await;
}

/// The key of the Service that this controller made the slice for.
fn owner(Object { metadata, .. }: &Object) -> Option<String> {
    let service = metadata
        .labels
        .get(SERVICE_NAME)
        .filter(|_| metadata.labels.get(MANAGED_BY).is_some_and(|it| it == MANAGER))?;
    Some(format!("{}/{service}", metadata.namespace))
}

/// Writes before it deletes, so that a pod which moves between slices is never in none.
async fn sync(Context { api, caches, .. }: &Context, key: String) -> Reply<()> {
    let namespace = key.split('/').next().unwrap_or_default();
    let mut old = caches.of(&ENDPOINT_SLICES).within(namespace);
    old.retain(|slice| owner(slice).as_ref() == Some(&key));
    let pods = caches.of(&PODS).within(namespace);
    let service = caches.of(&SERVICES).by_key(&key);
    for (name, mut slice) in service.map(|it| slices(&it, &mut pods.iter().map(|pod| &**pod))).unwrap_or_default() {
        let Some(at) = old.iter().position(|old| old.metadata.name == name) else {
            api.create(&ENDPOINT_SLICES.within(namespace), &slice).await?;
            continue;
        };
        let stored = old.swap_remove(at);
        if !is_same(&stored.to_value(), &slice) {
            slice["metadata"]["resourceVersion"] = stored.metadata.resource_version.as_str().into();
            api.update(&ENDPOINT_SLICES.named(namespace, &name), &slice).await?;
        }
    }
    for slice in old {
        let deleted = api.delete(&ENDPOINT_SLICES.named(namespace, &slice.metadata.name), &json!({})).await;
        deleted.or_else(|failure| if failure.code == Failure::NOT_FOUND { Ok(()) } else { Err(failure) })?;
    }
    Ok(())
}

fn is_same(one: &Value, other: &Value) -> bool {
    ["endpoints", "ports"].iter().all(|list| items(&one[list]) == items(&other[list]))
        && ["labels", "ownerReferences"].iter().all(|part| one["metadata"][part] == other["metadata"][part])
}

/// Empty if the Service's endpoints are not this controller's business.
fn selector(service: &Value) -> StringMap {
    let selector = StringMap::read(&service["spec"]["selector"]).ok();
    selector.filter(|_| service["spec"]["type"] != "ExternalName").unwrap_or_default()
}

/// With their names. Pods share a slice if their ports have the same numbers.
pub fn slices(service: &Object, pods: &mut dyn Iterator<Item = &Object>) -> Vec<(String, Value)> {
    let (value, metadata) = (service.to_value(), &service.metadata);
    let (selector, spec) = (selector(&value), &value["spec"]);
    if selector.is_empty() {
        return Vec::new();
    }
    let mut groups: BTreeMap<String, Value> = BTreeMap::new();
    for pod in pods.filter(|pod| has_labels(&pod.metadata.labels, &selector)) {
        let pod = pod.to_value();
        let Some(endpoint) = endpoint(&pod, &value) else { continue };
        let ports: Value = items(&spec["ports"]).iter().filter_map(|port| target(&pod["spec"], port)).collect();
        // The ports, and then the endpoints.
        if let Value::Array(group) = groups.entry(ports.to_string()).or_insert_with(|| vec![ports].into()) {
            group.push(endpoint);
        }
    }
    let mut labels = metadata.labels.clone();
    labels.remove(HEADLESS);
    let headless = (spec["clusterIP"] == "None").then_some((HEADLESS, ""));
    for (label, text) in [(SERVICE_NAME, metadata.name.as_str()), (MANAGED_BY, MANAGER)].into_iter().chain(headless) {
        labels.insert(label.into(), text.into());
    }
    let slice = |seed: String, ports: &Value, endpoints: &[Value]| {
        let name = format!("{}-{:.5}", metadata.name, sha256_hex(seed.as_bytes()));
        let owner = json!({"apiVersion": "v1", "kind": "Service", "name": metadata.name.as_str(),
            "uid": metadata.uid.as_str(), "controller": true, "blockOwnerDeletion": true});
        let mut slice = json!({"apiVersion": ENDPOINT_SLICES.api_version, "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name.as_str(), "namespace": metadata.namespace.as_str()}});
        (slice["metadata"]["labels"], slice["metadata"]["ownerReferences"]) = (labels.to_value(), vec![owner].into());
        (slice["ports"], slice["endpoints"]) = (ports.clone(), endpoints.into());
        (name, slice)
    };
    let mut slices = Vec::new();
    for (seed, group) in &groups {
        let Some((ports, endpoints)) = items(group).split_first() else { continue };
        let parts = endpoints.chunks(MAX_ENDPOINTS).enumerate();
        slices.extend(parts.map(|(number, part)| slice(format!("{seed}{number}"), ports, part)));
    }
    // An empty slice tells "no endpoints" from "not looked at yet".
    slices.extend(groups.is_empty().then(|| slice(String::new(), &Value::Null, &[])));
    slices
}

/// `None` for a pod that has no address, or has finished.
fn endpoint(pod: &Value, service: &Value) -> Option<Value> {
    let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
    let is_over = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"));
    let ip = status["podIP"].as_str().filter(|ip| !is_over && ip.parse::<Ipv4Addr>().is_ok())?;
    let serving = items(&status["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True");
    let terminating = !metadata["deletionTimestamp"].is_null();
    let ready = service["spec"]["publishNotReadyAddresses"] == true || (serving && !terminating);
    let mut endpoint = json!({"addresses": [ip], "targetRef": {"kind": "Pod"},
        "conditions": {"ready": ready, "serving": serving, "terminating": terminating}});
    for field in ["namespace", "name", "uid"] {
        endpoint["targetRef"][field] = metadata[field].clone();
    }
    let has_name = spec["subdomain"] == service["metadata"]["name"];
    for field in ["nodeName"].into_iter().chain(has_name.then_some("hostname")).filter(|it| spec[it].is_string()) {
        endpoint[field] = spec[field].clone();
    }
    Some(endpoint)
}

/// A Service's port as the pod has it. `None` if it has no port of that name.
fn target(pod: &Value, port: &Value) -> Option<Value> {
    let number = match &port["targetPort"] {
        name @ Value::String(_) => {
            let sidecars = items(&pod["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
            let mut own = items(&pod["containers"]).iter().chain(sidecars).flat_map(|it| items(&it["ports"]));
            &own.find(|own| own["name"] == *name && own["protocol"] == port["protocol"])?["containerPort"]
        }
        number => number,
    };
    let mut target = json!({"name": ""});
    target["port"] = number.clone();
    for field in ["name", "protocol", "appProtocol"].into_iter().filter(|field| port[field].is_string()) {
        target[field] = port[field].clone();
    }
    Some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(extra: Value) -> Object {
        let mut spec = json!({"selector": {"app": "web"}, "ports": [
            {"name": "http", "protocol": "TCP", "port": 80, "targetPort": "http"},
            {"name": "dns", "protocol": "UDP", "port": 53, "targetPort": 5353}]});
        spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Object::from_value(&json!({"metadata": {"name": "web", "namespace": "shop", "uid": "u"}, "spec": spec}))
            .unwrap()
    }

    fn pod(host: u8, change: impl Fn(&mut Value)) -> Object {
        let mut pod = json!({
            "metadata": {"name": format!("p{host}"), "namespace": "shop", "uid": "p", "labels": {"app": "web"}},
            "spec": {"nodeName": "n", "containers": [{"ports": [{"name": "http", "protocol": "TCP", "containerPort": 8080}]}]},
            "status": {"podIP": format!("10.0.0.{host}"), "conditions": [{"type": "Ready", "status": "True"}]}});
        change(&mut pod);
        Object::from_value(&pod).unwrap()
    }

    fn made(service: &Object, pods: &[Object]) -> Vec<Value> {
        slices(service, &mut pods.iter()).into_iter().map(|(_, slice)| slice).collect()
    }

    #[test]
    fn a_pod_is_listed_as_its_state_says() {
        type Row = (&'static str, fn(&mut Value), Option<[bool; 3]>);
        let rows: [Row; _] = [
            ("ready", |_| {}, Some([true, true, false])),
            ("not ready", |pod| pod["status"]["conditions"][0]["status"] = "False".into(), Some([false; 3])),
            (
                "terminating",
                |pod| pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into(),
                Some([false, true, true]),
            ),
            ("finished", |pod| pod["status"]["phase"] = "Failed".into(), None),
            ("no address", |pod| pod["status"]["podIP"] = Value::Null, None),
            ("IPv6", |pod| pod["status"]["podIP"] = "fd00::1".into(), None),
            ("not selected", |pod| pod["metadata"]["labels"]["app"] = "db".into(), None),
        ];
        for (why, change, want) in rows {
            for publish in [false, true] {
                let slices = made(&service(json!({"publishNotReadyAddresses": publish})), &[pod(2, change)]);
                let want = want.map(|[a, b, c]| json!({"ready": a || publish, "serving": b, "terminating": c}));
                assert_eq!(slices.len(), 1, "{why}");
                assert_eq!(slices[0]["endpoints"][0]["conditions"], want.unwrap_or_default(), "{why}");
            }
        }
    }

    #[test]
    fn pods_are_grouped_by_their_ports_and_slices_keep_their_names() {
        let sidecar =
            json!([{"restartPolicy": "Always", "ports": [{"name": "http", "protocol": "TCP", "containerPort": 81}]}]);
        let mut pods: Vec<_> = (1..=101).map(|host| pod(host, |_| {})).collect();
        pods.push(pod(200, |pod| pod["spec"] = json!({"initContainers": sidecar})));
        pods.push(pod(201, |pod| pod["spec"]["containers"][0]["ports"][0]["protocol"] = "UDP".into()));
        let slices = made(&service(json!({})), &pods);
        let shape = |it: &Value| {
            (items(&it["ports"]).iter().map(|port| port["port"].clone()).collect(), items(&it["endpoints"]).len())
        };
        let want = [(json!([5353]), 1), (json!([8080, 5353]), 100), (json!([8080, 5353]), 1), (json!([81, 5353]), 1)];
        assert_eq!(slices.iter().map(shape).collect::<Vec<_>>(), want);
        assert_eq!(made(&service(json!({})), &pods[..1])[0]["metadata"], slices[1]["metadata"]);
    }

    #[test]
    fn only_a_selecting_service_gets_slices_and_only_its_subdomain_gets_host_names() {
        assert!(made(&service(json!({"selector": null})), &[pod(2, |_| {})]).is_empty());
        assert!(made(&service(json!({"type": "ExternalName"})), &[pod(2, |_| {})]).is_empty());
        let named = |host, subdomain| pod(host, |pod| pod["spec"] = json!({"hostname": "one", "subdomain": subdomain}));
        let slices = made(&service(json!({"clusterIP": "None"})), &[named(2, "web"), named(3, "other")]);
        assert_eq!([0, 1].map(|at| slices[0]["endpoints"][at]["hostname"].as_str()), [Some("one"), None]);
        assert_eq!(slices[0]["metadata"]["labels"], json!({SERVICE_NAME: "web", MANAGED_BY: MANAGER, HEADLESS: ""}));
    }
}
