//! The defaults of a Service, in a cluster whose first family is IPv4.

use serde_json::{Value, json};

use super::{Fields, default_at, set_default, set_defaults, visit};

/// Whether a Service with this spec can be reached from outside the cluster.
pub fn is_external(spec: &Value) -> bool {
    has_node_ports(spec) || (spec["type"] == "ClusterIP" && !spec["externalIPs"].is_null())
}

fn has_addresses(spec: &Value) -> bool {
    spec["type"] != "ExternalName"
}

fn has_node_ports(spec: &Value) -> bool {
    spec["type"] == "NodePort" || is_balancer(spec)
}

fn is_balancer(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer"
}

fn has_health_check(spec: &Value) -> bool {
    is_balancer(spec) && spec["externalTrafficPolicy"] == "Local"
}

type Uses = fn(&Value) -> bool;

/// Fields that only some types of Service use.
const BY_TYPE: [(Uses, &str); 4] = [
    (has_addresses, "clusterIP clusterIPs ipFamilies ipFamilyPolicy"),
    (has_health_check, "healthCheckNodePort"),
    (is_balancer, "allocateLoadBalancerNodePorts loadBalancerClass"),
    (is_external, "externalTrafficPolicy"),
];

pub fn service(service: &mut Value) {
    let Some(spec) = service.get_mut("spec") else { return };
    visit(spec, "ports.*", &mut |port| {
        if let Some(number) = port.get("port").cloned() {
            set_default(port, "targetPort", number);
        }
    });
    match spec["sessionAffinity"].as_str() {
        Some("None") => remove(spec, "sessionAffinityConfig"),
        Some("ClientIP") => default_at(spec, "sessionAffinityConfig.clientIP", "timeoutSeconds", 10_800.into()),
        _ => {}
    }
    if is_external(spec) {
        set_defaults(spec, "", "externalTrafficPolicy \"Cluster\"");
    }
    if is_balancer(spec) {
        set_defaults(spec, "", "allocateLoadBalancerNodePorts true");
    }
    if has_node_ports(spec) || spec["type"] == "ClusterIP" {
        set_defaults(spec, "", "internalTrafficPolicy \"Cluster\"");
    }
}

/// Fills in the list of addresses and their families.
pub fn addresses(service: &mut Value) {
    let Some(spec) = service.get_mut("spec").filter(|spec| spec.is_object()) else { return };
    if spec["clusterIPs"].is_null() && !spec["clusterIP"].is_null() {
        spec["clusterIPs"] = Value::Array(vec![spec["clusterIP"].clone()]);
    }
    if !has_addresses(spec) {
        return remove(spec, "internalTrafficPolicy");
    }
    // Such a Service is only a name for endpoints, which may be of either family.
    let is_bare = spec["clusterIP"] == "None" && spec["selector"].is_null();
    if spec["ipFamilyPolicy"].is_null() {
        spec["ipFamilyPolicy"] = if is_bare { "RequireDualStack" } else { "SingleStack" }.into();
    }
    let mut families = spec["ipFamilies"].as_array().cloned().unwrap_or_default();
    for address in spec["clusterIPs"].as_array().into_iter().flatten().skip(families.len()).take(2) {
        let family = if address.as_str().is_some_and(|text| text.contains(':')) { "IPv6" } else { "IPv4" };
        if !families.iter().any(|listed| listed == family) {
            families.push(family.into());
        }
    }
    if families.is_empty() {
        families.push("IPv4".into());
    }
    if let ([first], true) = (families.as_slice(), is_bare && spec["ipFamilyPolicy"] != "SingleStack") {
        families.push(if first == "IPv6" { "IPv4" } else { "IPv6" }.into());
    }
    spec["ipFamilies"] = Value::Array(families);
}

/// Keeps what was allocated if an update leaves it out, and drops what it leaves in but the new type does not use.
pub fn inherit(new: &mut Value, old: &Value) {
    let (Some(spec), old) = (new.get_mut("spec").filter(|spec| spec.is_object()), &old["spec"]) else { return };
    let keep = |spec: &mut Value, names: &str| {
        for name in names.split(' ').filter(|name| !old[name].is_null()) {
            visit(spec, "", &mut |spec| set_default(spec, name, old[name].clone()));
        }
    };
    if has_addresses(old) && has_addresses(spec) {
        keep(spec, "clusterIP clusterIPs ipFamilyPolicy ipFamilies");
        if let (true, Some(Value::Array(families))) =
            (spec["ipFamilyPolicy"] == "SingleStack", spec.get_mut("ipFamilies"))
            && old["ipFamilies"].as_array() == Some(families)
        {
            families.truncate(1);
        }
    }
    // An old client knows only the single address.
    if spec["clusterIP"] != old["clusterIP"] && spec["clusterIPs"] == old["clusterIPs"] {
        remove(spec, "clusterIPs");
    }
    if has_health_check(old) && has_health_check(spec) {
        keep(spec, "healthCheckNodePort");
    }
    for (uses, names) in BY_TYPE {
        if uses(old) && !uses(spec) {
            for name in names.split(' ') {
                if spec[name] == old[name] {
                    remove(spec, name);
                }
            }
        }
    }
    if has_node_ports(old) {
        inherit_node_ports(spec, old);
    }
}

fn inherit_node_ports(spec: &mut Value, old: &Value) {
    let ports = |spec: &Value| spec["ports"].as_array().cloned().unwrap_or_default();
    // Maps, so that the time stays linear.
    let (mut by_name, mut before, mut now) = (Fields::new(), Fields::new(), Fields::new());
    for port in ports(old).iter().filter(|port| !port["nodePort"].is_null()) {
        by_name.insert(port["name"].to_string(), port["nodePort"].clone());
        before.insert(port["nodePort"].to_string(), json!(null));
    }
    for port in ports(spec).iter().filter(|port| !port["nodePort"].is_null()) {
        now.insert(port["nodePort"].to_string(), json!(null));
    }
    if !has_node_ports(spec) {
        if now.keys().all(|number| before.contains_key(number)) {
            visit(spec, "ports.*", &mut |port| _ = port.remove("nodePort"));
        }
    } else if spec["allocateLoadBalancerNodePorts"] != false || !is_balancer(spec) {
        visit(spec, "ports.*", &mut |port| {
            let number = by_name.get(&port.get("name").unwrap_or_default().to_string());
            if let Some(number) = number.filter(|number| !now.contains_key(&number.to_string())) {
                set_default(port, "nodePort", number.clone());
            }
        });
    }
}

fn remove(spec: &mut Value, name: &str) {
    spec.as_object_mut().map(|spec| spec.remove(name));
}
