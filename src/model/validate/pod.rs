//! A Pod, and the parts of its spec that have no file of their own.

use serde_json::Value;

use super::cursor::Seen;
use super::names::{dns_label, dns_search, dns_subdomain, ip_address, qualified_name, trimmed};
use super::{At, container, metadata, placement, resources, security, volume};
use crate::model::CONFIG_MIRROR;

/// A token projection needs no `serviceAccountName` here, because a cluster's admission fills one in.
pub fn pod(pod: &At) {
    let spec = pod.get("spec");
    annotations(&pod.get("metadata.annotations"), &spec);
    pod_spec(&spec, pod.text("metadata.name"));
    security::annotations_match_fields(&pod.get("metadata.annotations"), &spec);
    container::each(&spec, &mut |container| container.get("image").optional_as(trimmed));
    spec.forbid("ephemeralContainers", "can only be added to a pod that exists");
    if spec.has("schedulingGates") {
        spec.forbid("nodeName", "cannot be set while the pod has scheduling gates");
    }
}

/// The annotations of a pod or template that Kubernetes itself reads.
pub fn annotations(annotations: &At, spec: &At) {
    let mirror = annotations.key(CONFIG_MIRROR);
    if mirror.is_set() && !spec.has("nodeName") {
        mirror.invalid("a mirror pod needs spec.nodeName");
    }
    let cost = annotations.key("controller.kubernetes.io/pod-deletion-cost");
    let has_padding = cost.str() != "0" && cost.str().starts_with(['+', '0']);
    if cost.is_set() && (has_padding || cost.str().parse::<i32>().is_err()) {
        cost.invalid("must be a 32-bit whole number");
    }
    const TOLERATIONS: &str = "scheduler.alpha.kubernetes.io/tolerations";
    let text = annotations.key(TOLERATIONS).str().to_owned();
    match serde_json::from_str(&text) {
        Ok(list @ (Value::Array(_) | Value::Null)) => {
            placement::tolerations(&annotations.get(TOLERATIONS).holding(&list))
        }
        _ if text.is_empty() => {}
        _ => annotations.holding(&TOLERATIONS.into()).invalid("must be a JSON list of tolerations"),
    }
    security::annotations(annotations, spec);
}

/// For a template, `pod_name` is empty.
pub fn pod_spec(spec: &At, pod_name: &str) {
    let volumes = volume::volumes(spec, pod_name);
    let claims = resource_claims(spec);
    container::all(spec, &volumes, &claims);
    resources::of_pod(spec, &claims);
    security::of_pod(spec);
    placement::of_pod(spec);
    dns(spec);

    spec.get("restartPolicy").required_one_of("Always OnFailure Never");
    spec.get("activeDeadlineSeconds").between(1, i32::MAX.into());
    for name in ["serviceAccountName", "nodeName", "priorityClassName", "runtimeClassName"] {
        spec.get(name).optional_as(dns_subdomain);
    }
    spec.get("hostname").optional_as(dns_label);
    spec.get("subdomain").optional_as(dns_label);
    spec.get("preemptionPolicy").one_of("PreemptLowerPriority Never");
    metadata::labels(&spec.get("nodeSelector"));
    spec.each("readinessGates", &mut |gate| _ = gate.get("conditionType").must_be(qualified_name));
    let mut gates = Seen::new();
    spec.each("schedulingGates", &mut |gate| {
        let name = gate.renamed("name", "");
        name.must_be(qualified_name);
        name.unique(&mut gates);
    });
    spec.each("hostAliases", &mut |alias| {
        alias.get("ip").must_be(ip_address);
        alias.each("hostnames", &mut |name| name.optional_as(dns_subdomain));
    });
}

fn resource_claims(spec: &At) -> Seen {
    let (mut valid, mut all) = (Seen::new(), Seen::new());
    spec.each("resourceClaims", &mut |claim| {
        let name = claim.get("name");
        if name.required_as(dns_label) {
            name.unique(&mut valid);
        }
        all.insert(name.str().into());
        if claim.count("resourceClaimName resourceClaimTemplateName") != 1 {
            claim.invalid("give exactly one of resourceClaimName and resourceClaimTemplateName");
        }
        claim.get("resourceClaimName").optional_as(dns_subdomain);
        claim.get("resourceClaimTemplateName").optional_as(dns_subdomain);
    });
    all
}

fn dns(spec: &At) {
    spec.get("dnsPolicy").required_one_of("ClusterFirst ClusterFirstWithHostNet Default None");
    let config = spec.get("dnsConfig");
    let (servers, searches) = (config.get("nameservers"), config.get("searches"));
    if spec.text("dnsPolicy") == "None" && !servers.is_set() {
        return if config.is_set() { servers } else { config }.missing("dnsPolicy None needs a name server");
    }
    if servers.list().len() > 3 {
        servers.invalid("must have at most 3 name servers");
    }
    config.each("nameservers", &mut |server| server.optional_as(ip_address));
    let mut length = 0;
    config.each("searches", &mut |search| {
        search.must_be(dns_search);
        length += search.str().len() + 1;
    });
    if searches.list().len() > 32 || length > 2049 {
        searches.invalid("must have at most 32 domains and, with spaces between them, 2048 characters");
    }
    config.each("options", &mut |option| {
        if option.text("name").is_empty() {
            option.missing("an option needs a name");
        }
    });
}
