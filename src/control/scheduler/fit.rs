//! Whether an unbound pod can go on the one node, and if not, why, in kube-scheduler's words. No I/O.

use std::rc::Rc;

use serde_json::Value;

use crate::control::claims::{is_bound, names_of};
use crate::control::placement::{self, Amounts, Misfit};
use crate::model::{
    FromJson, LabelSelector, NodeSelector, Object, Pod, ResourceList, StringMap, Taint, TaintEffect, items,
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// The node, and what else bears on a pod's place there.
pub struct Site {
    name: String,
    labels: StringMap,
    taints: Vec<Taint>,
    allocatable: Amounts,
    /// Bound to the node and unfinished.
    pub pods: Vec<Rc<Pod>>,
    pub claims: Vec<Object>,
    pub volumes: Vec<Object>,
    pub namespaces: Vec<Object>,
}

impl Site {
    pub fn new(node: &Object) -> Self {
        let value = node.to_value();
        let mut taints = Vec::<Taint>::read(&value["spec"]["taints"]).unwrap_or_default();
        if value["spec"]["unschedulable"] == true {
            taints.insert(0, Taint { key: CORDONED.into(), effect: TaintEffect::NoSchedule, ..Taint::default() });
        }
        // In a cluster the node controller adds these.
        for (kind, key) in placement::PRESSURES {
            if items(&value["status"]["conditions"]).iter().any(|it| it["type"] == kind && it["status"] == "True") {
                taints.push(Taint { key: key.into(), effect: TaintEffect::NoSchedule, ..Taint::default() });
            }
        }
        let offered = ResourceList::read(&value["status"]["allocatable"]).unwrap_or_default();
        let amounts = offered.keys().map(|name| (name.clone(), placement::amount(&offered, name).unwrap_or(0)));
        let (name, labels) = (node.metadata.name.clone(), node.metadata.labels.clone());
        let (pods, claims, volumes, namespaces) = Default::default();
        Self { name, labels, taints, allocatable: amounts.collect(), pods, claims, volumes, namespaces }
    }

    /// False until the node has said how much room it has.
    pub fn has_reported(&self) -> bool {
        !self.allocatable.is_empty()
    }

    pub fn judge(&self, pod: &Pod) -> Result<(), String> {
        let on_node = || self.admits(pod).and_then(|()| self.suits_neighbours(pod).map_err(Into::into));
        let verdict = self.has_claims(pod).and_then(|()| on_node().map_err(|why| format!("1 {why}")));
        verdict.map_err(|why| format!("0/1 nodes are available: {why}."))
    }

    fn admits(&self, pod: &Pod) -> Result<(), String> {
        let effects = [TaintEffect::NoSchedule, TaintEffect::NoExecute];
        match self.taints.chunks(1).find(|one| placement::tolerates(pod, one, &effects).is_err()) {
            Some([taint]) if taint.key == CORDONED => return Err("node(s) were unschedulable".into()),
            Some([Taint { key, value, .. }]) => {
                return Err(format!("node(s) had untolerated taint {{{key}: {value}}}"));
            }
            _ => {}
        }
        // The node lists only what it has, and has none of the rest.
        let mut room = self.allocatable.clone();
        for name in pod.spec.container_totals(|resources| &resources.requests).into_keys() {
            room.entry(name).or_default();
        }
        let others = Vec::from_iter(self.pods.iter().map(Rc::as_ref));
        let fits = placement::matches_node(pod, &self.name, &self.labels)
            .and_then(|()| placement::fits_ports(pod, &others))
            .and_then(|()| placement::fits_resources(pod, &others, &room));
        fits.map_err(|misfit: Misfit| misfit.to_scheduler())
    }

    fn has_claims(&self, pod: &Pod) -> Result<(), String> {
        let namespace = &pod.metadata.namespace;
        for name in names_of(pod) {
            let found =
                self.claims.iter().find(|one| one.metadata.namespace == *namespace && one.metadata.name == name);
            let claim = found.ok_or_else(|| format!("persistentvolumeclaim {name:?} not found"))?;
            if claim.metadata.deletion_timestamp.is_some() {
                return Err(format!("persistentvolumeclaim {name:?} is being deleted"));
            }
            let claim = claim.to_value();
            let volume = self.volumes.iter().find(|volume| claim["spec"]["volumeName"] == *volume.metadata.name);
            let volume =
                volume.filter(|_| is_bound(&claim)).ok_or("pod has unbound immediate PersistentVolumeClaims")?;
            let nodes = Option::<NodeSelector>::read(&volume.to_value()["spec"]["nodeAffinity"]["required"]);
            if nodes.ok().flatten().is_some_and(|nodes| !nodes.matches(&self.name, &self.labels)) {
                return Err("1 node(s) didn't match PersistentVolume's node affinity".into());
            }
            let uses = |other: &Pod| other.metadata.namespace == *namespace && names_of(other).any(|used| used == name);
            if claim["spec"]["accessModes"][0] == "ReadWriteOncePod" && self.pods.iter().map(Rc::as_ref).any(uses) {
                return Err(format!("1 node has a pod that uses the ReadWriteOncePod claim {name:?}"));
            }
        }
        Ok(())
    }

    /// With one node, two pods share a topology whenever the node has that label.
    fn suits_neighbours(&self, pod: &Pod) -> Result<(), &'static str> {
        let spec = &pod.to_value()["spec"];
        let mut spreads = items(&spec["topologySpreadConstraints"]).iter();
        if spreads.any(|rule| rule["whenUnsatisfiable"] == "DoNotSchedule" && !self.has_topology(rule)) {
            return Err("node(s) didn't match pod topology spread constraints (missing required label)");
        }
        if items(&spec["topologySpreadConstraints"]).iter().any(|rule| self.is_skewed(rule, pod)) {
            return Err("node(s) didn't match pod topology spread constraints");
        }
        let is_met = |term: &Value| self.pods.iter().any(|other| self.selects(term, pod, other));
        // One pod has to meet every term. The first of a group that wants to be together has nobody to join.
        let terms = items(&spec["affinity"]["podAffinity"][REQUIRED]);
        let meets_all = |other: &Pod| terms.iter().all(|term| self.selects(term, pod, other));
        if !meets_all(pod) && !self.pods.iter().map(Rc::as_ref).any(meets_all) {
            return Err("node(s) didn't match pod affinity rules");
        }
        if items(&spec["affinity"]["podAntiAffinity"][REQUIRED]).iter().any(is_met) {
            return Err("node(s) didn't match pod anti-affinity rules");
        }
        let repels = |other: &Pod| {
            let terms = &other.to_value()["spec"]["affinity"]["podAntiAffinity"][REQUIRED];
            items(terms).iter().any(|term| self.selects(term, other, pod))
        };
        if self.pods.iter().map(Rc::as_ref).filter(|other| other.spec.affinity.is_some()).any(repels) {
            return Err("node(s) didn't satisfy existing pods anti-affinity rules");
        }
        Ok(())
    }

    /// One domain is skewed only against others that `minDomains` asks for, which count as empty.
    fn is_skewed(&self, rule: &Value, pod: &Pod) -> bool {
        let staying = self.pods.iter().map(Rc::as_ref).filter(|other| other.metadata.deletion_timestamp.is_none());
        let counted = staying.chain([pod]).filter(|other| self.selects(rule, pod, other));
        rule["whenUnsatisfiable"] == "DoNotSchedule"
            && rule["minDomains"].as_u64() > Some(1)
            && Some(counted.count() as u64) > rule["maxSkew"].as_u64()
    }

    fn has_topology(&self, rule: &Value) -> bool {
        rule["topologyKey"].as_str().is_some_and(|key| self.labels.contains_key(key))
    }

    /// Whether an affinity term of `owner` speaks of `other`.
    fn selects(&self, term: &Value, owner: &Pod, other: &Pod) -> bool {
        let matches = |selector: &Value, labels| {
            !selector.is_null() && LabelSelector::read(selector).is_ok_and(|selector| selector.matches(labels))
        };
        let (namespace, by_label) = (&other.metadata.namespace, &term["namespaceSelector"]);
        let in_scope = if by_label.is_null() && term["namespaces"][0].is_null() {
            *namespace == owner.metadata.namespace
        } else {
            let mut homes = self.namespaces.iter().filter(|home| home.metadata.name == *namespace);
            items(&term["namespaces"]).iter().any(|name| name == namespace)
                || homes.any(|home| matches(by_label, &home.metadata.labels))
        };
        let keys_agree = |list: &str, same: bool| {
            let own = items(&term[list]).iter().filter_map(|key| owner.metadata.labels.get_key_value(key.as_str()?));
            own.into_iter().all(|(key, value)| (other.metadata.labels.get(key) == Some(value)) == same)
        };
        in_scope
            && self.has_topology(term)
            && matches(&term["labelSelector"], &other.metadata.labels)
            && keys_agree("matchLabelKeys", true)
            && keys_agree("mismatchLabelKeys", false)
    }
}

const CORDONED: &str = "node.kubernetes.io/unschedulable";

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(app: &str, spec: Value) -> Rc<Pod> {
        Pod::from_value(&json!({"metadata": {"namespace": "a", "labels": {"app": app}}, "spec": spec})).unwrap().into()
    }

    fn object(name: &str, mut value: Value) -> Object {
        value["metadata"]["name"] = name.into();
        value["metadata"]["namespace"] = "a".into();
        Object::from_value(&value).unwrap()
    }

    fn site(spec: Value) -> Site {
        let status = json!({"allocatable": {"cpu": "1", "pods": "9"}});
        Site::new(&object("n", json!({"metadata": {"labels": {"host": "n"}}, "spec": spec, "status": status})))
    }

    fn near(side: &str, app: &str, key: &str) -> Value {
        json!({"affinity": {side: {REQUIRED: [{"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}]}}})
    }

    fn assert_verdict(site: &Site, pod: &Pod, want: &str) {
        let verdict = site.judge(pod).err().unwrap_or_default();
        assert!(verdict.contains(want) && verdict.is_empty() == want.is_empty(), "{}: {verdict:?}", pod.json());
    }

    #[test]
    fn each_obstacle_is_named() {
        let asking = |name: &str| json!({"containers": [{"resources": {"requests": {name: "2"}}}]});
        let mut site = site(Value::Null);
        site.pods.push(pod("db", json!({"containers": [{"ports": [{"hostPort": 80}]}]})));
        site.pods.push(pod("shy", near("podAntiAffinity", "loud", "host")));
        let spread =
            |key| json!({"topologySpreadConstraints": [{"topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}]});
        let over_two = |max_skew: u8| {
            let mut spec = spread("host");
            let rule = &mut spec["topologySpreadConstraints"][0];
            (rule["minDomains"], rule["maxSkew"]) = (2.into(), max_skew.into());
            rule["labelSelector"] = json!({"matchLabels": {"app": "db"}});
            spec
        };
        let mut near_both = near("podAffinity", "db", "host");
        let shy = near("podAffinity", "shy", "host")["affinity"]["podAffinity"][REQUIRED][0].clone();
        near_both["affinity"]["podAffinity"][REQUIRED].as_array_mut().unwrap().push(shy);
        for (app, spec, want) in [
            ("db", over_two(1), "topology spread"),
            ("db", over_two(2), ""),
            ("web", near_both, "pod affinity"),
            ("web", json!({}), ""),
            ("web", asking("cpu"), "0/1 nodes are available: 1 Insufficient cpu."),
            ("web", asking("a.test/radio"), "1 Insufficient a.test/radio"),
            ("web", json!({"nodeSelector": {"host": "m"}}), "didn't match Pod's node affinity/selector"),
            ("web", json!({"containers": [{"ports": [{"hostPort": 80}]}]}), "didn't have free ports"),
            ("web", near("podAffinity", "db", "host"), ""),
            ("web", near("podAffinity", "web", "host"), ""),
            ("web", near("podAffinity", "cache", "host"), "pod affinity"),
            ("web", near("podAffinity", "db", "zone"), "pod affinity"),
            ("web", near("podAntiAffinity", "db", "host"), "pod anti-affinity"),
            ("web", near("podAntiAffinity", "db", "zone"), ""),
            ("loud", json!({}), "existing pods anti-affinity"),
            ("web", spread("host"), ""),
            ("web", spread("zone"), "topology spread"),
        ] {
            assert_verdict(&site, &pod(app, spec), want);
        }
    }

    #[test]
    fn a_cordon_and_a_taint_can_be_tolerated() {
        let tolerant = pod("web", json!({"tolerations": [{"operator": "Exists"}]}));
        for (spec, want) in [
            (json!({"unschedulable": true}), "node(s) were unschedulable"),
            (json!({"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}), "untolerated taint {k: v}"),
            (json!({"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}), ""),
        ] {
            assert_verdict(&site(spec.clone()), &pod("web", json!({})), want);
            assert_verdict(&site(spec), &tolerant, "");
        }
    }

    #[test]
    fn a_pod_waits_for_its_claim() {
        let user = pod("web", json!({"volumes": [{"persistentVolumeClaim": {"claimName": "c"}}]}));
        let mut site = site(Value::Null);
        assert_verdict(&site, &user, "persistentvolumeclaim \"c\" not found");
        let mut claim = json!({"spec": {"volumeName": "v", "accessModes": ["ReadWriteOncePod"]}});
        (site.claims, site.volumes) = (vec![object("c", claim.clone())], vec![object("v", json!({}))]);
        assert_verdict(&site, &user, "unbound");
        claim["status"]["phase"] = "Bound".into();
        site.claims = vec![object("c", claim.clone())];
        assert_verdict(&site, &user, "");
        site.pods.push(user.clone());
        assert_verdict(&site, &user, "ReadWriteOncePod");
        claim["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into();
        site.claims = vec![object("c", claim)];
        assert_verdict(&site, &user, "being deleted");
    }
}
