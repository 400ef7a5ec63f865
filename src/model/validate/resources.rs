//! Requests, limits and claims, of containers and of the pod.

use serde_json::json;

use super::At;
use super::cursor::Seen;
use super::names::{Format, Verdict, dns_label, qualified_name};
use crate::model::{FromJson, PodSpec, Quantity};

pub fn amount(at: &At) -> Quantity {
    Quantity::read(at.value).unwrap_or_default()
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn container_resource(name: &str) -> Verdict {
    qualified_name(name)?;
    let is_known = match name {
        "cpu" | "memory" | "ephemeral-storage" => true,
        _ if is_extended(name) => !name.starts_with("requests.") && qualified_name(&format!("requests.{name}")).is_ok(),
        _ => name.starts_with("hugepages-") || name.contains('/'),
    };
    is_known.then_some(()).ok_or("must be cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME")
}

fn pod_resource(name: &str) -> Verdict {
    qualified_name(name)?;
    let is_known = matches!(name, "cpu" | "memory") || name.starts_with("hugepages-");
    is_known.then_some(()).ok_or("must be cpu, memory or hugepages-SIZE")
}

pub fn of_container(resources: &At, claims: &Seen) {
    requirements(resources, container_resource, claims);
}

fn requirements(resources: &At, known: Format, claims: &Seen) {
    let (limits, requests) = (resources.get("limits"), resources.get("requests"));
    let (mut has_huge_pages, mut has_cpu_or_memory) = (false, false);
    for list in [&limits, &requests] {
        list.entries(&mut |name, entry| {
            entry.text_must_be(name, known);
            quantity(name, entry);
            has_huge_pages |= name.starts_with("hugepages-");
            has_cpu_or_memory |= matches!(name, "cpu" | "memory");
        });
    }
    requests.entries(&mut |name, request| {
        let (limit, is_exact) = (limits.key(name), is_extended(name) || name.starts_with("hugepages-"));
        if !limit.is_set() {
            if is_exact {
                limits.missing(&format!("a request for {name:.100} needs an equal limit"));
            }
        } else if amount(request) > amount(&limit) || (is_exact && amount(request) != amount(&limit)) {
            let relation = if is_exact { "equal" } else { "not exceed" };
            requests
                .holding(request.value)
                .invalid(&format!("must {relation} the {name:.100} limit of {}", amount(&limit)));
        }
    });
    if has_huge_pages && !has_cpu_or_memory {
        resources.forbidden("huge pages need a request or limit for cpu or memory");
    }
    claim_uses(resources, claims);
}

pub fn count(name: &str, entry: &At) {
    let amount = amount(entry);
    if amount < Quantity::default() {
        entry.invalid("must not be negative");
    }
    if (is_extended(name) || name == "pods") && amount.milli() % 1000 != 0 {
        entry.invalid("must be a whole number");
    }
}

fn quantity(name: &str, entry: &At) {
    count(name, entry);
    let amount = amount(entry);
    if let Some(size) = name.strip_prefix("hugepages-") {
        let size = Quantity::parse(size).filter(|size| size.value() > 0 && size.milli() % 1000 == 0);
        if size.is_none_or(|size| amount.value() % size.value() != 0) {
            entry.invalid("must be a multiple of the page size");
        }
    }
}

fn claim_uses(resources: &At, claims: &Seen) {
    let (mut whole, mut in_part, mut pairs) = (Seen::new(), Seen::new(), Seen::new());
    resources.each("claims", &mut |claim| {
        let (name, request) = (claim.renamed("name", ""), claim.get("request"));
        if !name.required() {
            return;
        }
        if whole.contains(name.str()) || (!request.is_set() && in_part.contains(name.str())) {
            name.duplicate();
        } else if request.is_set() {
            request.must_be(dns_label);
            claim.holding(&format!("{}/{}", name.str(), request.str()).into()).unique(&mut pairs);
        }
        if request.is_set() { &mut in_part } else { &mut whole }.insert(name.str().into());
        if !claims.contains(name.str()) {
            name.not_found("spec.resourceClaims has no claim of this name");
        }
    });
}

pub fn of_pod(spec: &At, claims: &Seen) {
    spec.given("overhead", &mut |overhead| of_container(&overhead.holding(&json!({"limits": overhead.value})), claims));
    let resources = spec.get("resources");
    if !resources.is_set() {
        return;
    }
    if spec.text("os.name") == "windows" {
        return resources.forbidden("cannot be set for a Windows pod");
    }
    resources.forbid("claims", "only a container can use claims");
    requirements(&resources, pod_resource, claims);

    let (limits, requests) = (resources.get("limits"), resources.get("requests"));
    let view = PodSpec::read(spec.value).unwrap_or_default();
    let cover = |own: &At, total: Quantity| {
        if own.is_set() && amount(own) < total {
            own.invalid(&format!("must be at least the containers' total of {total}"));
        }
    };
    for (name, total) in view.container_totals(|resources| &resources.requests) {
        cover(&requests.key(&name), total);
    }
    for (name, total) in view.container_totals(|resources| &resources.limits) {
        if name.starts_with("hugepages-") {
            cover(&limits.key(&name), total);
        }
    }
    resources.holding(spec.value).each("containers", &mut |container| {
        container.get("resources.limits").entries(&mut |name, own| {
            let limit = limits.key(name);
            if limit.is_set() && amount(own) > amount(&limit) {
                let why = format!("must not exceed the pod's limit of {}", amount(&limit));
                container.key(name).get("limits").holding(own.value).invalid(&why);
            }
        });
    });
}

/// A `resourceFieldRef`.
pub fn field_selector(selector: &At, in_volume: bool) {
    let (resource, divisor) = (selector.get("resource"), selector.get("divisor"));
    let name = resource.str().strip_prefix("limits.").or(resource.str().strip_prefix("requests.")).unwrap_or("");
    let is_bytes = matches!(name, "memory" | "ephemeral-storage") || name.starts_with("hugepages-");
    if in_volume && selector.text("containerName").is_empty() {
        selector.require("containerName");
    } else if resource.required() && !is_bytes && name != "cpu" {
        resource.invalid("must be `limits.` or `requests.` and then cpu, memory, ephemeral-storage or hugepages-SIZE");
    }
    if !amount(&divisor).is_zero() && (is_bytes || name == "cpu") {
        divisor.one_of(if is_bytes { "1 1k 1M 1G 1T 1P 1E 1Ki 1Mi 1Gi 1Ti 1Pi 1Ei" } else { "1 1m" });
    }
}
