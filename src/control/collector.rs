//! Deletes objects whose owners have gone, carries out foreground and orphaning deletions, and clears away pods that
//! nothing else would.
//!
//! The caches only say where to look. Whatever justifies a deletion is read from the API.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::workload::ranked;
use super::{Context, Queue, key};
use crate::api::{self, Address, EVENTS, Failure, NODES, PODS, Reply, Selector};
use crate::model::{CONFIG_MIRROR, Object, ObjectMeta, OwnerReference};
use crate::store::{KINDS, Kind};
use crate::sys::clock::Uptime;

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";
/// Of those that no Job accounts for.
const MAX_FINISHED_PODS: usize = if cfg!(test) { 3 } else { 250 };

/// Keys are `PLURAL NAMESPACE/NAME` for an object, `STRANDED NAMESPACE/NAME`, and `FINISHED`.
const STRANDED: &str = "stranded";
const FINISHED: &str = "finished pods";

#[derive(Clone)]
struct Collector {
    context: Context,
    queue: Queue,
    /// `OWNER-UID KEY` for each owner reference.
    references: Rc<RefCell<BTreeSet<String>>>,
}

/// The kinds that can be owned or waited for. Events come and go by themselves.
pub(super) fn lasting_kinds() -> impl Iterator<Item = &'static Kind> {
    KINDS.iter().filter(|kind| *kind.resource != EVENTS)
}

pub async fn run(context: Context) {
    let collector = Collector { context, queue: Queue::default(), references: Rc::default() };
    for kind in lasting_kinds() {
        collector.context.caches.of(kind.resource).synced().await;
    }
    for kind in lasting_kinds() {
        let own = collector.clone();
        collector.context.caches.of(kind.resource).on_change(Box::new(move |old, new| own.notice(kind, old, new)));
    }
    collector.queue.run("the removal of", &|key| Box::pin(collector.sync(key))).await;
}

fn awaits(metadata: &ObjectMeta, finalizer: &str) -> bool {
    metadata.deletion_timestamp.is_some() && metadata.finalizers.iter().any(|held| held == finalizer)
}

/// `None` for an owner that cannot be looked up, which therefore counts as present.
fn address_of(owner: &OwnerReference, namespace: &str) -> Option<Address> {
    match Kind::named(&owner.api_version, &owner.kind)? {
        kind if !kind.namespaced => Some(kind.resource.named("", &owner.name)),
        kind => (!namespace.is_empty()).then(|| kind.resource.named(namespace, &owner.name)),
    }
}

fn queue_key(at: &Address) -> String {
    format!("{} {}/{}", at.resource.plural, at.namespace, at.name.as_deref().unwrap_or(""))
}

fn address_in(key: &str) -> Option<Address> {
    let (plural, rest) = key.split_once(' ')?;
    let (namespace, name) = rest.split_once('/')?;
    let kind = KINDS.iter().find(|kind| kind.resource.plural == plural);
    Some(kind.map_or(&PODS, |kind| kind.resource).named(namespace, name))
}

/// Without parsing, so a label of the same words misleads it.
fn seems_finished(pod: &Object) -> bool {
    pod.json().contains(r#""phase":"Succeeded""#) || pod.json().contains(r#""phase":"Failed""#)
}

impl Collector {
    fn notice(&self, kind: &Kind, old: Option<&Object>, new: Option<&Object>) {
        let Some(Object { metadata, .. }) = new.or(old) else { return };
        let own = queue_key(&kind.resource.named(&metadata.namespace, &metadata.name));
        let [before, after] = [old, new].map(|side| side.map_or(&[][..], |object| &object.metadata.owner_references));
        if before != after {
            for owner in before {
                self.references.borrow_mut().remove(&format!("{} {own}", owner.uid));
                address_of(owner, &metadata.namespace).iter().for_each(|at| self.queue.add(queue_key(at)));
            }
            after.iter().for_each(|owner| _ = self.references.borrow_mut().insert(format!("{} {own}", owner.uid)));
        }
        if new.is_none() || awaits(metadata, FOREGROUND) {
            self.dependents(&metadata.uid).into_iter().for_each(|key| self.queue.add(key));
        }
        if new.is_none() && *kind.resource == NODES {
            self.context.caches.of(&PODS).all().iter().for_each(|pod| self.notice_stranded(pod));
        }
        let Some(new) = new else { return };
        if before != after || awaits(metadata, FOREGROUND) || awaits(metadata, ORPHAN) {
            self.queue.add(own);
        }
        if *kind.resource == PODS {
            if seems_finished(new) && !old.is_some_and(seems_finished) {
                self.queue.add(FINISHED.into());
            }
            self.notice_stranded(new);
        }
    }

    fn notice_stranded(&self, pod: &Object) {
        if let Some(grace) = self.stranded_for(pod) {
            self.queue.add_at(format!("{STRANDED} {}", key(&pod.metadata)), Uptime::now() + grace);
        }
    }

    /// The grace period of a pod whose deletion waits for a node that does not exist.
    fn stranded_for(&self, pod: &Object) -> Option<Duration> {
        let grace = pod.metadata.deletion_grace_period_seconds.filter(|seconds| *seconds > 0)?;
        let node = self.context.caches.of(&NODES).get("", pod.to_value()["spec"]["nodeName"].as_str()?);
        node.is_none().then(|| Duration::from_secs(grace.unsigned_abs().min(3600)))
    }

    fn dependents(&self, uid: &str) -> Vec<String> {
        let (prefix, references) = (format!("{uid} "), self.references.borrow());
        references.range(prefix.clone()..).map_while(|line| line.strip_prefix(&prefix)).map(String::from).collect()
    }

    fn has_dependent(&self, owner: &ObjectMeta, that: &dyn Fn(&ObjectMeta) -> bool) -> bool {
        let cached = |at: Address| self.context.caches.of(at.resource).get(&at.namespace, &at.name?);
        let mut dependents = self.dependents(&owner.uid).into_iter().filter_map(|key| cached(address_in(&key)?));
        dependents.any(|dependent| dependent.metadata.uid != owner.uid && that(&dependent.metadata))
    }

    async fn find(&self, at: &Address) -> Reply<Option<Object>> {
        self.context.api.get(at).await.map(Some).or_else(|failure| failure.unless_missing().map(|()| None))
    }

    async fn sync(&self, key: String) -> Reply<()> {
        let Some(at) = address_in(&key) else { return self.trim_finished().await };
        let Some(object) = self.find(&at).await? else { return Ok(()) };
        let metadata = &object.metadata;
        let blocks = |dependent: &ObjectMeta| {
            dependent.owner_references.iter().any(|owner| owner.uid == metadata.uid && owner.block_owner_deletion)
        };
        if key.starts_with(STRANDED) {
            if self.stranded_for(&object).is_some() {
                self.delete(&at, metadata, "gracePeriodSeconds", 0.into()).await?;
            }
        } else if metadata.deletion_timestamp.is_none() {
            self.check_owners(&at, &object).await?;
        } else if awaits(metadata, ORPHAN) {
            self.orphan_dependents(metadata).await?;
            self.amend(&at, metadata, "$deleteFromPrimitiveList/finalizers", vec![ORPHAN.into()]).await?;
        } else if awaits(metadata, FOREGROUND) && !self.has_dependent(metadata, &blocks) {
            self.amend(&at, metadata, "$deleteFromPrimitiveList/finalizers", vec![FOREGROUND.into()]).await?;
        }
        Ok(())
    }

    async fn check_owners(&self, at: &Address, Object { metadata, .. }: &Object) -> Reply<()> {
        let (mut lost, mut is_awaited) = (Vec::new(), false);
        for reference in &metadata.owner_references {
            let Some(address) = address_of(reference, &metadata.namespace) else { continue };
            let owner = self.find(&address).await?.filter(|owner| owner.metadata.uid == reference.uid);
            if owner.as_ref().is_none_or(|owner| awaits(&owner.metadata, FOREGROUND)) {
                is_awaited |= owner.is_some();
                lost.push(without(&reference.uid));
            }
        }
        if lost.is_empty() {
            return Ok(());
        } else if lost.len() < metadata.owner_references.len() {
            return self.amend(at, metadata, "ownerReferences", lost).await;
        }
        // Owners that own each other would each wait for the other.
        if self.has_dependent(metadata, &|dependent| awaits(dependent, FOREGROUND)) {
            let blocking = metadata.owner_references.iter().filter(|owner| owner.block_owner_deletion);
            let freed: Vec<_> =
                blocking.map(|owner| json!({"uid": owner.uid.as_str(), "blockOwnerDeletion": false})).collect();
            if !freed.is_empty() {
                return self.amend(at, metadata, "ownerReferences", freed).await;
            }
        }
        let asks = |finalizer| metadata.finalizers.iter().any(|held| held == finalizer);
        let policy = if asks(FOREGROUND) || (is_awaited && self.has_dependent(metadata, &|_| true)) {
            "Foreground"
        } else if asks(ORPHAN) {
            "Orphan"
        } else {
            "Background"
        };
        self.delete(at, metadata, "propagationPolicy", policy.into()).await
    }

    /// By fresh lists: a dependent that a cache had yet to show would be collected along with its owner.
    async fn orphan_dependents(&self, owner: &ObjectMeta) -> Reply<()> {
        for kind in lasting_kinds().filter(|kind| kind.namespaced || owner.namespace.is_empty()) {
            let all = api::list_all(&*self.context.api, &kind.resource.within(&owner.namespace), &Selector::default())
                .await?;
            for Object { metadata, .. } in &all {
                if metadata.owner_references.iter().any(|reference| reference.uid == owner.uid) {
                    let at = kind.resource.named(&metadata.namespace, &metadata.name);
                    self.amend(&at, metadata, "ownerReferences", vec![without(&owner.uid)]).await?;
                }
            }
        }
        Ok(())
    }

    /// The oldest go first. A pod's logs go with it.
    async fn trim_finished(&self) -> Reply<()> {
        let mut pods = self.context.caches.of(&PODS).all();
        pods.retain(|pod| {
            let ObjectMeta { deletion_timestamp, annotations, owner_references, .. } = &pod.metadata;
            deletion_timestamp.is_none()
                && !annotations.contains_key(CONFIG_MIRROR)
                && !owner_references.iter().any(|owner| owner.kind == api::JOBS.kind)
                && seems_finished(pod)
        });
        if pods.len() > MAX_FINISHED_PODS {
            pods.retain(|pod| matches!(pod.to_value()["status"]["phase"].as_str(), Some("Succeeded" | "Failed")));
        }
        let pods = ranked(&pods, &|pod| [pod.metadata.creation_timestamp.unwrap_or_default().seconds; _]);
        for pod in pods.iter().take(pods.len().saturating_sub(MAX_FINISHED_PODS)) {
            let at = PODS.named(&pod.metadata.namespace, &pod.metadata.name);
            self.delete(&at, &pod.metadata, "propagationPolicy", "Background".into()).await?;
        }
        Ok(())
    }

    /// Patches one list in the metadata, unless the object has changed since it was judged.
    async fn amend(&self, at: &Address, seen: &ObjectMeta, list: &str, items: Vec<Value>) -> Reply<()> {
        let mut patch = json!({"metadata": {"resourceVersion": seen.resource_version.as_str()}});
        patch["metadata"][list] = items.into();
        self.context.api.patch(at, &patch).await.map(drop).or_else(Failure::unless_missing)
    }

    async fn delete(&self, at: &Address, seen: &ObjectMeta, option: &str, value: Value) -> Reply<()> {
        let mut options = json!({"preconditions": {"resourceVersion": seen.resource_version.as_str()}});
        options[option] = value;
        self.context.api.delete(at, &options).await.or_else(Failure::unless_missing)
    }
}

/// The item of a patch that removes an owner reference.
fn without(uid: &str) -> Value {
    json!({"$patch": "delete", "uid": uid})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{CONFIG_MAPS, SECRETS};
    use crate::store::tests::{Bench, at, named, owned, pod, until};

    fn start(bench: &Bench) -> crate::sys::task::Task {
        crate::sys::task::spawn(run(Context::new(Rc::new(bench.store.clone()), bench.events.clone())))
    }

    #[test]
    fn a_dependent_goes_with_its_last_owner() {
        let bench = Bench::new();
        let [a, b, replaced] = ["a", "b", "replaced"].map(|name| bench.create(&SECRETS, &named(name)));
        let foreign = json!({"kind": "Gadget", "metadata": {"name": "g", "uid": "1"}});
        let child = bench.create(&CONFIG_MAPS, &owned("child", &[&a]));
        for (name, owners) in
            [("grandchild", &[&child][..]), ("shared", &[&a, &b]), ("alien", &[&foreign]), ("stale", &[&replaced])]
        {
            bench.create(&CONFIG_MAPS, &owned(name, owners));
        }
        bench.delete(&at(&SECRETS, "replaced"), &Value::Null);
        bench.create(&SECRETS, &named("replaced"));
        let (_collector, get) = (start(&bench), |name| bench.get(&at(&CONFIG_MAPS, name)));
        until(&|| get("stale").is_null());
        bench.delete(&at(&SECRETS, "a"), &Value::Null);
        until(&|| get("grandchild").is_null() && get("shared")["metadata"]["ownerReferences"][0]["name"] == "b");
        assert!(get("child").is_null() && !get("alien").is_null());
    }

    #[test]
    fn an_owner_waits_in_the_foreground_and_orphans_on_request() {
        let bench = Bench::new();
        let [first, leaving] = ["first", "leaving"].map(|name| bench.create(&CONFIG_MAPS, &named(name)));
        let child = bench.create(&CONFIG_MAPS, &owned("child", &[&first]));
        let mut held = owned("held", &[&child]);
        held["metadata"]["finalizers"] = json!(["a.test/hold"]);
        bench.create(&CONFIG_MAPS, &held);
        bench.create(&CONFIG_MAPS, &owned("kept", &[&leaving]));
        let (_collector, get) = (start(&bench), |name| bench.get(&at(&CONFIG_MAPS, name)));
        bench.delete(&at(&CONFIG_MAPS, "first"), &json!({"propagationPolicy": "Foreground"}));
        until(&|| !get("held")["metadata"]["deletionTimestamp"].is_null());
        bench.delete(&at(&CONFIG_MAPS, "leaving"), &json!({"propagationPolicy": "Orphan"}));
        until(&|| get("leaving").is_null());
        assert!(!get("first").is_null() && !get("child").is_null());
        bench.patch(&at(&CONFIG_MAPS, "held"), &json!({"metadata": {"finalizers": null}}));
        until(&|| get("first").is_null());
        assert!(
            get("child").is_null() && !get("kept").is_null() && get("kept")["metadata"]["ownerReferences"].is_null()
        );
    }

    #[test]
    fn owners_of_each_other_do_not_wait_for_ever() {
        let bench = Bench::new();
        let a = bench.create(&CONFIG_MAPS, &named("a"));
        let b = bench.create(&CONFIG_MAPS, &owned("b", &[&a]));
        bench.patch(&at(&CONFIG_MAPS, "a"), &owned("a", &[&b]));
        let _collector = start(&bench);
        bench.delete(&at(&CONFIG_MAPS, "a"), &json!({"propagationPolicy": "Foreground"}));
        until(&|| ["a", "b"].iter().all(|name| bench.get(&at(&CONFIG_MAPS, name)).is_null()));
    }

    #[test]
    fn finished_pods_are_bounded_and_stranded_ones_go() {
        let bench = Bench::new();
        let (_collector, exists) = (start(&bench), |name: &str| !bench.get(&at(&PODS, name)).is_null());
        let mut running = pod("running", json!([]));
        (running["metadata"]["labels"], running["spec"]["nodeName"]) = (json!({"phase": "Failed"}), "absent".into());
        bench.create(&PODS, &running);
        for name in ["v", "w", "x", "y", "z"] {
            bench.create(&PODS, &pod(name, json!([])));
            bench.report(&at(&PODS, name), json!({"phase": "Succeeded"}));
        }
        until(&|| !exists("v") && !exists("w"));
        assert!(exists("running") && exists("x"));
        bench.delete(&at(&PODS, "running"), &json!({"gracePeriodSeconds": 1}));
        until(&|| !exists("running"));

        // This one's node goes after it.
        bench.create(&NODES, &named("absent"));
        bench.create(&PODS, &running);
        bench.delete(&at(&PODS, "running"), &json!({"gracePeriodSeconds": 1}));
        bench.create(&PODS, &pod("zz", json!([])));
        bench.report(&at(&PODS, "zz"), json!({"phase": "Succeeded"}));
        until(&|| !exists("x"));
        assert!(exists("running"));
        bench.delete(&at(&NODES, "absent"), &Value::Null);
        until(&|| !exists("running"));
    }
}
