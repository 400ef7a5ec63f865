//! Nodes, Namespaces, Events, Bindings and requests for tokens.

use super::cursor::Seen;
use super::names::*;
use super::{At, resources, service};

pub fn node(node: &At, old: Option<&At>) {
    let spec = node.get("spec");
    let mut seen = Seen::new();
    // The API server reports taints under metadata.
    node.get("metadata").holding(spec.value).each("taints", &mut |taint| {
        taint.get("key").must_be(qualified_name);
        taint.get("value").must_be(label_value);
        taint.get("effect").required_one_of("NoSchedule PreferNoSchedule NoExecute");
        taint.holding(&format!("{}:{}", taint.text("key"), taint.text("effect")).into()).unique(&mut seen);
    });
    spec.each("podCIDRs", &mut |range| range.optional_as(cidr));
    service::one_of_each_family(&spec.get("podCIDRs"));
    node_resources(&node.get("status"));
    let Some(old) = old else { return };
    let old = old.get("spec");
    for name in ["podCIDRs", "providerID"].into_iter().filter(|name| old.has(name) && spec.changed(&old, name)) {
        spec.get(name).forbidden("cannot change once it is set");
    }
    if spec.changed(&old, "externalID") {
        spec.get("externalID").forbidden("cannot change");
    }
}

fn node_resources(status: &At) {
    for list in ["capacity", "allocatable"] {
        let list = status.get(list);
        list.entries(&mut |name, amount| resources::count(name, &list.get(name).holding(amount.value)));
    }
}

pub fn node_status(status: &At) {
    node_resources(status);
    let mut seen = Seen::new();
    status.each("addresses", &mut |address| _ = address.holding(&address.value.to_string().into()).unique(&mut seen));
}

pub fn namespace(namespace: &At, _: Option<&At>) {
    let list = namespace.get("spec.finalizers");
    namespace.each("spec.finalizers", &mut |name| {
        _ = list.text_must_be(name.str(), qualified_name) && list.text_must_be(name.str(), finalizer_domain);
    });
}

pub fn namespace_status(namespace: &At) {
    let phase = if namespace.has("metadata.deletionTimestamp") { "Terminating" } else { "Active" };
    namespace.renamed("status.phase", "status.Phase").one_of(phase);
}

pub fn event(event: &At, _: Option<&At>) {
    let (own, about) = (event.text("metadata.namespace"), event.get("involvedObject.namespace"));
    let is_newer_style = event.has("eventTime");
    let agrees = match about.str() {
        "" => matches!(own, "" | "default") || (is_newer_style && own == "kube-system"),
        other => is_newer_style || own.is_empty() || own == other,
    };
    if !agrees {
        about.invalid("must be the Event's own namespace");
    }
    if is_newer_style {
        event.get("reportingComponent").required_as(qualified_name);
        event.require("reportingInstance action reason");
        ["reportingInstance", "action", "reason"].iter().for_each(|name| event.get(name).max_length(128));
        event.get("message").max_length(1024);
    }
}

pub fn binding(binding: &At, _: Option<&At>) {
    binding.get("target.kind").one_of("Node");
    binding.require("target.name");
}

pub fn token_request(request: &At, _: Option<&At>) {
    request.get("spec.expirationSeconds").between(600, 1 << 32);
}
