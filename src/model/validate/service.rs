//! Services and EndpointSlices. Whether an address or a port can be had is for whoever allocates it.

use super::cursor::Seen;
use super::names::*;
use super::{At, metadata};
use crate::model::defaults::is_external;

const PROTOCOLS: &str = "TCP UDP SCTP";

pub fn service(object: &At, old: Option<&At>) {
    let (spec, notes) = (object.get("spec"), object.get("metadata.annotations"));
    let kind = spec.text("type");
    spec.get("type").one_of("ClusterIP NodePort LoadBalancer ExternalName");
    if kind == "ExternalName" {
        spec.forbid("clusterIPs ipFamilies ipFamilyPolicy", "an ExternalName Service has no address");
        let name = spec.get("externalName");
        name.holding(&name.str().strip_suffix('.').unwrap_or(name.str()).into()).required_as(dns_subdomain);
    } else {
        addresses(&spec);
    }
    ports(&spec);
    metadata::labels(&spec.get("selector"));
    spec.get("sessionAffinity").one_of("ClientIP None");
    if spec.text("sessionAffinity") == "ClientIP" {
        spec.get("sessionAffinityConfig.clientIP.timeoutSeconds").between(1, 86_400);
    }
    spec.each("externalIPs", &mut |address| address.optional_as(routable_ip));
    spec.get("internalTrafficPolicy").one_of("Cluster Local");
    spec.get("trafficDistribution").one_of("PreferClose PreferSameZone PreferSameNode");
    if is_external(spec.value) {
        spec.get("externalTrafficPolicy").one_of("Cluster Local");
    } else {
        spec.given("externalTrafficPolicy", &mut |policy| policy.invalid("needs node ports or externalIPs"));
    }
    load_balancer(&spec, &notes);
    let (mode, hints) =
        (notes.key("service.kubernetes.io/topology-mode"), notes.key("service.kubernetes.io/topology-aware-hints"));
    if mode.is_set() && hints.is_set() && mode.value != hints.value {
        mode.invalid("must agree with the annotation topology-aware-hints");
    }
    old.inspect(|old| update(&spec, &old.get("spec")));
}

fn addresses(spec: &At) {
    let (addresses, families) = (spec.get("clusterIPs"), spec.get("ipFamilies"));
    let (first, errors, mut seen) = (addresses.item(0), spec.errors(), Seen::new());
    if addresses.is_set() && first.str() != spec.text("clusterIP") {
        addresses.invalid("must start with clusterIP");
    }
    spec.get("ipFamilyPolicy").one_of("SingleStack PreferDualStack RequireDualStack");
    spec.each("ipFamilies", &mut |family| _ = family.one_of("IPv4 IPv6") && family.unique(&mut seen));
    if first.str() == "None" {
        if addresses.list().len() > 1 {
            addresses.invalid("None must be the only address");
        } else if matches!(spec.text("type"), "NodePort" | "LoadBalancer") {
            first.invalid("a Service with node ports cannot be headless");
        }
    } else {
        let mut index = 0;
        spec.each("clusterIPs", &mut |address| address.optional_as(ip_address));
        one_of_each_family(&addresses);
        spec.each("clusterIPs", &mut |address| {
            let family = if is_v6(address.str()) { "IPv6" } else { "IPv4" };
            if spec.errors() == errors && families.item(index).is_set() && families.item(index).str() != family {
                address.invalid("must be of the family that ipFamilies gives it");
            }
            index += 1;
        });
    }
    let is_dual = addresses.list().len().max(families.list().len()) == 2;
    if is_dual && spec.text("ipFamilyPolicy") == "SingleStack" && spec.errors() == errors {
        spec.get("ipFamilyPolicy").invalid("must be PreferDualStack or RequireDualStack for two families");
    }
}

fn is_v6(address: &str) -> bool {
    read_ip(address.split('/').next().unwrap_or("")).is_some_and(|address| address.is_ipv6())
}

/// For a list of addresses or ranges.
pub fn one_of_each_family(list: &At) {
    let length = list.list().len();
    if length > 2 || (length == 2 && is_v6(list.item(0).str()) == is_v6(list.item(1).str())) {
        list.invalid("can have at most one of each IP family");
    }
}

fn ports(spec: &At) {
    let list = spec.get("ports");
    if spec.text("clusterIP") != "None" && spec.text("type") != "ExternalName" {
        list.required();
    }
    let (mut names, mut numbers, mut node_ports) = (Seen::new(), Seen::new(), Seen::new());
    spec.each("ports", &mut |port| {
        let (name, target) = (port.get("name"), port.get("targetPort"));
        if name.is_set() || list.list().len() > 1 {
            _ = name.required_as(dns_label) && name.unique(&mut names);
        }
        port.get("port").number_between(1, 65535);
        port.get("protocol").one_of(PROTOCOLS);
        port.get("appProtocol").optional_as(qualified_name);
        if target.value.is_string() {
            target.must_be(port_name);
        } else {
            target.number_between(1, 65535);
        }
        let with_protocol = |number: &At| format!("{}/{}", number.int(), port.text("protocol")).into();
        port.holding(&with_protocol(&port.get("port"))).unique(&mut numbers);
        port.given("nodePort", &mut |number| {
            number.between(1, 65535);
            number.holding(&with_protocol(number)).unique(&mut node_ports);
            if spec.text("type") == "ClusterIP" {
                number.forbidden("needs the type NodePort or LoadBalancer");
            }
        });
    });
}

fn load_balancer(spec: &At, notes: &At) {
    let is_balancer = spec.text("type") == "LoadBalancer";
    // The API server writes this one with a capital.
    let ranges = spec.renamed("loadBalancerSourceRanges", "LoadBalancerSourceRanges");
    let older = notes.key("service.beta.kubernetes.io/load-balancer-source-ranges");
    for index in 0..ranges.list().len() {
        ranges.item(index).text_must_be(ranges.item(index).str().trim(), cidr);
    }
    if !ranges.is_set() && !older.str().trim().is_empty() {
        older.str().split(',').for_each(|range| _ = older.text_must_be(range.trim(), cidr));
    }
    if !is_balancer {
        let why = "needs the type LoadBalancer";
        spec.forbid("allocateLoadBalancerNodePorts loadBalancerClass", why);
        [ranges, older].iter().find(|field| field.is_set()).inspect(|field| field.forbidden(why));
    }
    spec.get("loadBalancerClass").optional_as(qualified_name);
    spec.given("healthCheckNodePort", &mut |port| {
        port.between(1, 65535);
        if !is_balancer || spec.text("externalTrafficPolicy") != "Local" {
            port.invalid("needs the type LoadBalancer and externalTrafficPolicy Local");
        }
    });
}

fn update(spec: &At, old: &At) {
    let both = |path: &str, value: &str| spec.text(path) == value && old.text(path) == value;
    let keeps_first = |list: &str| {
        let (new, old) = (spec.get(list), old.get(list));
        if new.is_set() && old.is_set() && new.value[0] != old.value[0] {
            new.item(0).invalid("may not change once set");
        }
    };
    keeps_first("clusterIPs");
    if !both("clusterIP", "None") {
        keeps_first("ipFamilies");
    }
    if both("type", "LoadBalancer") {
        spec.immutable(old, "loadBalancerClass");
        if both("externalTrafficPolicy", "Local") {
            spec.immutable(old, "healthCheckNodePort");
        }
    }
}

pub fn endpoint_slice(slice: &At, old: Option<&At>) {
    slice.get("addressType").required_one_of("IPv4 IPv6 FQDN");
    old.inspect(|old| slice.immutable(old, "addressType"));
    if slice.get("endpoints").at_most(1000) {
        slice.each("endpoints", &mut |at| endpoint(at, slice.text("addressType")));
    }
    let mut names = Seen::new();
    if slice.get("ports").at_most(20_000) {
        slice.each("ports", &mut |port| {
            let name = port.get("name");
            _ = (name.str().is_empty() || name.must_be(dns_label)) && name.unique(&mut names);
            port.get("protocol").required_one_of(PROTOCOLS);
            port.get("appProtocol").optional_as(qualified_name);
        });
    }
}

fn endpoint(endpoint: &At, family: &str) {
    endpoint.require("addresses");
    endpoint.get("addresses").at_most(100);
    endpoint.each("addresses", &mut |address| match family {
        "FQDN" => address.optional_as(|name| {
            let name = name.strip_suffix('.').unwrap_or(name);
            dns_subdomain(name)?;
            unless(name.contains('.') && name.split('.').all(|label| label.len() <= 63), "must be a full domain name")
        }),
        "IPv4" | "IPv6" => {
            address.must_be(routable_ip);
            if read_ip(address.str()).is_some_and(|ip| ip.is_ipv6() != (family == "IPv6")) {
                endpoint.get("addresses").holding(address.value).invalid("must be of the slice's addressType");
            }
        }
        _ => {}
    });
    endpoint.get("nodeName").optional_as(dns_subdomain);
    endpoint.get("hostname").optional_as(dns_label);
    for (list, format) in [("hints.forZones", label_value as Format), ("hints.forNodes", dns_subdomain)] {
        let mut seen = Seen::new();
        if endpoint.get(list).at_most(8) {
            endpoint.each(list, &mut |hint| _ = hint.get("name").must_be(format) && hint.get("name").unique(&mut seen));
        }
    }
}
