//! A Pod, and the parts of its spec that have no file of their own.

use serde_json::Value;

use super::cursor::Seen;
use super::names::{dns_label, dns_search, dns_subdomain, ip_address, qualified_name, trimmed};
use super::{At, container, metadata, placement, resources, security, volume};
use crate::model::defaults::APPARMOR_ANNOTATION;
use crate::model::{CONFIG_MIRROR, parse_json};

/// A token projection needs no `serviceAccountName` here, because a cluster's admission fills one in.
pub fn pod(pod: &At, old: Option<&At>) {
    let spec = pod.get("spec");
    existing(pod);
    if let Some(old) = old {
        return update(pod, old);
    }
    spec.forbid("ephemeralContainers", "can only be added to a pod that exists");
    if spec.has("schedulingGates") {
        spec.forbid("nodeName", "cannot be set while the pod has scheduling gates");
    }
    security::annotations_match_fields(&pod.get("metadata.annotations"), &spec);
}

fn existing(pod: &At) {
    let spec = pod.get("spec");
    annotations(&pod.get("metadata.annotations"), &spec);
    pod_spec(&spec, pod.text("metadata.name"));
    container::each(&spec, &mut |container| container.get("image").optional_as(trimmed));
}

/// The API server reports a template's labels and annotations without `metadata`.
pub fn template(template: &At) {
    let (spec, notes) = (template.get("spec"), template.renamed("metadata.annotations", "annotations"));
    metadata::labels(&template.renamed("metadata.labels", "labels"));
    metadata::annotations(&notes);
    annotations(&notes, &spec);
    pod_spec(&spec, "");
    security::annotations_match_fields(&template.get("metadata.annotations"), &spec);
    spec.forbid("ephemeralContainers", "a template cannot have these");
}

fn update(pod: &At, old: &At) {
    let (notes, old_notes) = (pod.get("metadata.annotations"), old.get("metadata.annotations"));
    for side in [&notes, &old_notes] {
        side.entries(&mut |key, _| {
            if (key == CONFIG_MIRROR || key.starts_with(APPARMOR_ANNOTATION))
                && notes.value[key] != old_notes.value[key]
            {
                notes.key(key).forbidden("this annotation cannot be added, changed or removed");
            }
        });
    }
    let (spec, old) = (pod.get("spec"), old.get("spec"));
    for list in ["containers", "initContainers"] {
        if spec.get(list).list().len() != old.get(list).list().len() {
            return spec.get(list).forbidden("pod updates may not add or remove containers");
        }
    }
    let (deadline, old_deadline) = (spec.get("activeDeadlineSeconds"), old.get("activeDeadlineSeconds"));
    if old_deadline.is_set() && (!deadline.is_set() || deadline.int() > old_deadline.int()) {
        return deadline.invalid("can only be lowered once it is set");
    }
    let mut kept = Seen::new();
    spec.each("tolerations", &mut |toleration| _ = kept.insert(toleration.without("tolerationSeconds").to_string()));
    old.each("tolerations", &mut |toleration| {
        if !kept.contains(&toleration.without("tolerationSeconds").to_string()) {
            spec.get("tolerations").forbidden("existing tolerations can change only in tolerationSeconds");
        }
    });
    let mut gates = Seen::new();
    old.each("schedulingGates", &mut |gate| _ = gates.insert(gate.text("name").into()));
    spec.each("schedulingGates", &mut |gate| {
        if !gates.contains(gate.text("name")) {
            gate.get("name").forbidden("scheduling gates can only be removed");
        }
    });
    let mut free = String::from("containers|initContainers.*.image activeDeadlineSeconds tolerations schedulingGates");
    if old.has("schedulingGates") {
        placement::only_narrowed(&spec, &old);
        free.push_str(" nodeSelector affinity");
    }
    if spec.changed_beyond(&old, &free) || placement::among_pods(&spec) != placement::among_pods(&old) {
        spec.forbidden(
            "pod updates may not change fields other than a container's image, activeDeadlineSeconds and \
             tolerations (only by additions). Delete the pod and create it again",
        );
    }
}

pub fn ephemeral_containers(pod: &At, old: &At) {
    existing(pod);
    let (list, mut given) = (pod.get("spec.ephemeralContainers"), Seen::new());
    if pod.get("metadata.annotations").key(CONFIG_MIRROR).is_set() {
        return pod.key("").forbidden("a static pod cannot have ephemeral containers");
    }
    pod.each("spec.ephemeralContainers", &mut |container| _ = given.insert(container.value.to_string()));
    if old.get("spec.ephemeralContainers").list().iter().any(|container| !given.contains(&container.to_string())) {
        list.forbidden("existing ephemeral containers may not be changed or removed");
    }
}

/// The annotations of a pod or template that Kubernetes itself reads.
fn annotations(annotations: &At, spec: &At) {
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
    match parse_json(text.as_bytes()) {
        Ok(list @ (Value::Array(_) | Value::Null)) => {
            placement::tolerations(&annotations.get(TOLERATIONS).holding(&list))
        }
        _ if text.is_empty() => {}
        _ => annotations.holding(&TOLERATIONS.into()).invalid("must be a JSON list of tolerations"),
    }
    security::annotations(annotations, spec);
}

/// For a template, `pod_name` is empty.
fn pod_spec(spec: &At, pod_name: &str) {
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
