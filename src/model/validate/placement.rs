//! Tolerations, affinity and topology spread.

use super::At;
use super::cursor::Seen;
use super::metadata::{label_selector, requirement};
use super::names::{dns_label, dns_subdomain, label_value, qualified_name};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn of_pod(spec: &At) {
    tolerations(&spec.get("tolerations"));
    let nodes = spec.get("affinity.nodeAffinity");
    nodes.given(REQUIRED, &mut node_selector);
    nodes.each(PREFERRED, &mut |term| {
        term.get("weight").number_between(1, 100);
        node_term(&term.get("preference"), false);
    });
    for kind in ["affinity.podAffinity", "affinity.podAntiAffinity"] {
        spec.get(kind).each(REQUIRED, &mut pod_term);
        spec.get(kind).each(PREFERRED, &mut |term| {
            term.get("weight").number_between(1, 100);
            pod_term(&term.get("podAffinityTerm"));
        });
    }
    spread(spec);
}

pub fn node_selector(selector: &At) {
    selector.require("nodeSelectorTerms");
    selector.each("nodeSelectorTerms", &mut |term| node_term(term, true));
}

/// While a pod has scheduling gates, its choice of nodes may be narrowed.
pub fn only_narrowed(spec: &At, old: &At) {
    let selector = spec.get("nodeSelector");
    old.get("nodeSelector").entries(&mut |key, value| {
        if selector.value[key] != *value.value {
            selector.invalid("can only be added to");
        }
    });
    let path = format!("affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms");
    let (terms, old_terms) = (spec.get(&path), old.get(&path));
    if old_terms.is_set() && terms.list().len() != old_terms.list().len() {
        return terms.invalid("terms cannot be added or removed");
    }
    for index in 0..old_terms.list().len() {
        let (term, old) = (terms.item(index), old_terms.item(index));
        if ["matchExpressions", "matchFields"]
            .iter()
            .any(|list| !term.get(list).list().starts_with(old.get(list).list()))
        {
            term.invalid("can only be added to");
        }
    }
}

/// The affinities that no update may change.
pub fn among_pods<'a>(spec: &At<'a>) -> [&'a serde_json::Value; 2] {
    ["podAffinity", "podAntiAffinity"].map(|kind| &spec.value["affinity"][kind])
}

pub fn tolerations(list: &At) {
    for index in 0..list.list().len() {
        let toleration = list.item(index);
        let (operator, effect) = (toleration.get("operator"), toleration.get("effect"));
        toleration.get("key").optional_as(qualified_name);
        match (operator.str(), toleration.text("value")) {
            ("Exists", "") => {}
            ("Exists", _) => operator.invalid("takes no value"),
            _ if !toleration.has("key") => operator.invalid("must be Exists when there is no key"),
            ("" | "Equal", value) => _ = operator.text_must_be(value, label_value),
            _ => _ = operator.one_of("Equal Exists"),
        }
        if toleration.has("tolerationSeconds") && effect.str() != "NoExecute" {
            effect.invalid("must be NoExecute when tolerationSeconds is set");
        }
        effect.one_of("NoSchedule PreferNoSchedule NoExecute");
    }
}

fn node_term(term: &At, values_are_labels: bool) {
    term.each("matchExpressions", &mut |rule| {
        requirement(rule, "In NotIn Exists DoesNotExist Gt Lt", values_are_labels)
    });
    term.each("matchFields", &mut |rule| {
        if rule.get("operator").required_one_of("In NotIn") && rule.get("values").list().len() != 1 {
            rule.get("values").missing("give exactly one value");
        }
        if rule.get("key").required_one_of("metadata.name") {
            rule.each("values", &mut |name| name.optional_as(dns_subdomain));
        }
    });
}

fn pod_term(term: &At) {
    label_selector(&term.get("labelSelector"));
    label_selector(&term.get("namespaceSelector"));
    term.each("namespaces", &mut |name| _ = term.get("namespace").text_must_be(name.str(), dns_label));
    term.get("topologyKey").required_as(qualified_name);
    label_keys(term, "matchLabelKeys");
    label_keys(term, "mismatchLabelKeys");
    let mut excluded = Seen::new();
    term.each("mismatchLabelKeys", &mut |key| _ = excluded.insert(key.str().into()));
    term.each("matchLabelKeys", &mut |key| {
        if excluded.contains(key.str()) {
            key.invalid("is in mismatchLabelKeys too");
        }
    });
    selector_repeats_label_key(term);
}

fn label_keys(term: &At, list: &str) {
    if term.has("labelSelector") {
        term.each(list, &mut |key| key.optional_as(qualified_name));
    } else {
        term.forbid(list, "needs a labelSelector");
    }
}

/// The defaults have put each of `matchLabelKeys` in the selector once, so it is a second use that is wrong.
fn selector_repeats_label_key(term: &At) {
    let (keys, mut seen) = (term.get("matchLabelKeys"), Seen::new());
    term.get("labelSelector.matchLabels").entries(&mut |key, _| _ = seen.insert(key.into()));
    term.each("labelSelector.matchExpressions", &mut |rule| {
        let key = rule.get("key");
        if !seen.insert(key.str().into())
            && let Some(index) = keys.list().iter().rposition(|listed| listed == key.str())
        {
            term.item(index).holding(key.value).invalid("is in both matchLabelKeys and labelSelector");
        }
    });
}

fn spread(spec: &At) {
    let pair = |rule: &At| format!("{{{}, {}}}", rule.text("topologyKey"), rule.text("whenUnsatisfiable"));
    let (list, mut later) = (spec.get("topologySpreadConstraints"), Seen::new());
    for index in (0..list.list().len()).rev() {
        let rule = list.item(index);
        rule.get("maxSkew").number_between(1, i64::MAX);
        rule.require("topologyKey");
        rule.get("whenUnsatisfiable").required_one_of("DoNotSchedule ScheduleAnyway");
        rule.get("{topologyKey, whenUnsatisfiable}").holding(&pair(&rule).into()).unique(&mut later);
        rule.get("minDomains").between(1, i64::MAX);
        if rule.text("whenUnsatisfiable") != "DoNotSchedule" {
            rule.forbid("minDomains", "needs whenUnsatisfiable to be DoNotSchedule");
        }
        rule.get("nodeAffinityPolicy").one_of("Honor Ignore");
        rule.get("nodeTaintsPolicy").one_of("Honor Ignore");
        label_keys(&rule, "matchLabelKeys");
        selector_repeats_label_key(&rule);
        label_selector(&rule.get("labelSelector"));
    }
}
