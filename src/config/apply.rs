//! Keeps a standalone node's store in step with the objects in its manifest folder.
//!
//! Each such object carries a label with a hash of its manifest. So the store alone tells what the folder has
//! applied, a restart writes nothing, and an edit by `kubectl` lasts until the manifest next changes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::events::Subject;
use crate::api::{self, Failure, Reply, Resource, Selector, create_with_namespace, list_all};
use crate::control::{Context, Queue};
use crate::model::Object;
use crate::model::defaults::JOB_LABELS;
use crate::sys::clock::Uptime;
use crate::sys::sha256_hex;

pub const LABEL: &str = crate::model::MANIFEST_LABEL;

/// In the order in which they are applied: what a workload needs comes before it.
static KINDS: [&Resource; 14] = [
    &api::NAMESPACES,
    &api::SERVICE_ACCOUNTS,
    &api::CONFIG_MAPS,
    &api::SECRETS,
    &api::VOLUMES,
    &api::CLAIMS,
    &api::SERVICES,
    &api::ENDPOINT_SLICES,
    &api::REVISIONS,
    &api::DAEMON_SETS,
    &api::REPLICA_SETS,
    &api::DEPLOYMENTS,
    &api::JOBS,
    &api::CRON_JOBS,
];
/// These hold objects, data or an address, which a mistaken edit must not cost.
static NEVER_REPLACED: [&Resource; 4] = [&api::NAMESPACES, &api::VOLUMES, &api::CLAIMS, &api::SERVICES];
/// Kept from the stored object where the manifest does not say.
const KEPT_SPEC_FIELDS: [&str; 4] = ["replicas", "volumeName", "claimRef", "finalizers"];
const KEPT_ANNOTATIONS: [&str; 3] = ["deployment.kubernetes.io/", "deprecated.daemonset.", "pv.kubernetes.io/"];

/// The resource of a kind that the folder applies.
pub fn resource(api_version: &str, kind: &str) -> Option<&'static Resource> {
    KINDS.into_iter().find(|resource| resource.api_version == api_version && resource.kind == kind)
}

/// Labels a manifest whose name and namespace are final.
pub fn mark(manifest: &mut Value) {
    let [namespace, name] = ["namespace", "name"].map(|part| manifest["metadata"][part].as_str().unwrap_or_default());
    let mut mark = owner(manifest["kind"].as_str().unwrap_or_default(), namespace, name);
    mark.extend(sha256_hex(manifest.to_string().as_bytes()).chars().take(24));
    manifest["metadata"]["labels"][LABEL] = mark.into();
}

/// Begins the mark, so that an object to which someone has copied the label is not taken for the folder's.
fn owner(kind: &str, namespace: &str, name: &str) -> String {
    sha256_hex(format!("{kind} {namespace}/{name}").as_bytes()).chars().take(8).collect()
}

pub fn mark_of(Object { kind, metadata, .. }: &Object) -> Option<&str> {
    let mark = metadata.labels.get(LABEL)?;
    mark.starts_with(&owner(kind, &metadata.namespace, &metadata.name)).then_some(mark)
}

/// By mark: how often an object has been made in quick succession, and when last. A controller that deletes it each
/// time would otherwise wear out the card.
#[derive(Default)]
struct Creations(BTreeMap<String, (u32, Uptime)>);

impl Creations {
    const LIMIT: u32 = 10;
    const QUICK: Duration = Duration::from_secs(10);

    fn note(&mut self, mark: &str, now: Uptime) {
        let (count, last) = self.0.entry(mark.into()).or_default();
        (*count, *last) = (if now < *last + Self::QUICK { *count + 1 } else { 1 }, now);
    }

    fn is_futile(&self, mark: &str) -> bool {
        self.0.get(mark).is_some_and(|(count, _)| *count >= Self::LIMIT)
    }
}

#[derive(Clone, Default)]
pub struct Applier {
    /// `None` until the folder has been read.
    wanted: Rc<RefCell<Option<Rc<[Object]>>>>,
    creations: Rc<RefCell<Creations>>,
    queue: Queue,
}

impl Applier {
    pub fn set(&self, objects: Rc<[Object]>) {
        self.wanted.replace(Some(objects));
        self.creations.take();
        self.queue.add(String::new());
    }

    pub async fn run(self, context: Context) {
        for resource in KINDS {
            let queue = self.queue.clone();
            // Any deletion may free a name or a port that a manifest was refused.
            context.caches.of(resource).on_change(Box::new(move |old, new| {
                if old.is_some() && old.map(mark_of) != new.map(mark_of) {
                    queue.add(String::new());
                }
            }));
        }
        self.queue.run("the manifest folder", &|_| Box::pin(self.sync(&context))).await;
    }

    async fn sync(&self, context: &Context) -> Reply<()> {
        let Some(wanted) = self.wanted.borrow().clone() else { return Ok(()) };
        let mut outcome = Ok(());
        // A refusal is not tried again until something changes.
        let mut note = |object: &Object, doing: &str, done: Reply<()>| {
            if let Err(failure) = done {
                let message = format!("cannot {doing} from the manifest folder: {failure}");
                context.events.warning(&Subject::object(object), "FailedApply", message);
                if !failure.is_refusal() || matches!(failure.code, Failure::CONFLICT | Failure::NOT_FOUND) {
                    outcome = Err(failure);
                }
            }
        };
        for resource in KINDS {
            let stored = list_all(&*context.api, &resource.all(), &Selector::default()).await?;
            // Removals first, so that a renamed Service finds its ports free.
            for object in stored.iter().filter(|object| is_dropped(object, &wanted)) {
                note(object, "drop what has gone", delete(context, resource, object).await);
            }
            for object in wanted.iter().filter(|object| object.kind == resource.kind) {
                let stored = stored.iter().find(|stored| is_same(stored, object));
                let mark = object.metadata.labels.get(LABEL).map_or("", String::as_str);
                if stored.is_none() && self.creations.borrow().is_futile(mark) {
                    let message = "This is deleted as soon as it is made, and is left out until the manifest folder \
                        changes. If a controller manages it, remove its manifest";
                    context.events.warning(&Subject::object(object), "FailedApply", message.into());
                    continue;
                }
                let done = apply(context, resource, object, stored).await;
                if stored.is_none() && done.is_ok() {
                    self.creations.borrow_mut().note(mark, Uptime::now());
                }
                note(stored.unwrap_or(object), "apply this", done);
            }
        }
        outcome
    }
}

fn is_same(one: &Object, other: &Object) -> bool {
    one.kind == other.kind
        && one.metadata.name == other.metadata.name
        && one.metadata.namespace == other.metadata.namespace
}

/// A Namespace takes all that it holds with it, so it stays while the folder has anything there.
fn is_dropped(stored: &Object, wanted: &[Object]) -> bool {
    let is_namespace = stored.kind == api::NAMESPACES.kind;
    let needs = |object: &Object| {
        is_same(object, stored) || (is_namespace && object.metadata.namespace == stored.metadata.name)
    };
    let is_built_in = is_namespace && ["default", "kube-system", "kube-public"].contains(&&*stored.metadata.name);
    mark_of(stored).is_some()
        && stored.metadata.deletion_timestamp.is_none()
        && !is_built_in
        && !wanted.iter().any(needs)
}

async fn delete(context: &Context, resource: &'static Resource, Object { metadata, .. }: &Object) -> Reply<()> {
    let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": metadata.uid.as_str()}});
    let at = resource.named(&metadata.namespace, &metadata.name);
    context.api.delete(&at, &options).await.or_else(Failure::unless_missing)
}

async fn apply(context: &Context, resource: &'static Resource, wanted: &Object, stored: Option<&Object>) -> Reply<()> {
    let (api, namespace) = (&*context.api, &wanted.metadata.namespace);
    // One that is being deleted is made again once it has gone.
    if stored.is_some_and(|stored| mark_of(stored) == mark_of(wanted) || stored.metadata.deletion_timestamp.is_some()) {
        return Ok(());
    }
    let mut manifest = wanted.to_value();
    if manifest.get_mut("spec").and_then(|spec| spec.as_object_mut()?.remove("ttlSecondsAfterFinished")).is_some() {
        let message = "spec.ttlSecondsAfterFinished is ignored in the manifest folder, where a deleted Job runs again";
        context.events.warning(&Subject::object(wanted), "UnsupportedField", message.into());
    }
    let Some(stored) = stored else {
        return create_with_namespace(api, &resource.within(namespace), &manifest).await.map(drop);
    };
    let at = resource.named(namespace, &wanted.metadata.name);
    match api.update(&at, &laid_over(manifest, &stored.to_value())).await {
        // The manifest is valid, so it changes a field that cannot change.
        Err(Failure { code: Failure::INVALID, .. }) if !NEVER_REPLACED.contains(&resource) => {
            delete(context, resource, stored).await
        }
        reply => reply.map(drop),
    }
}

/// The manifest, with what controllers and `kubectl scale` have added to the stored object.
fn laid_over(mut wanted: Value, stored: &Value) -> Value {
    let annotations = stored["metadata"]["annotations"].as_object().into_iter().flatten();
    for (key, value) in annotations.filter(|(key, _)| KEPT_ANNOTATIONS.iter().any(|start| key.starts_with(start))) {
        wanted["metadata"]["annotations"][key] = value.clone();
    }
    let in_spec = KEPT_SPEC_FIELDS.map(|field| ("spec", field));
    for (part, field) in [("metadata", "resourceVersion"), ("metadata", "finalizers")].into_iter().chain(in_spec) {
        // A manifest's `claimRef` lacks the uid that binds it.
        let is_binding = field == "claimRef" && !stored[part][field]["uid"].is_null();
        if (wanted[part][field].is_null() || is_binding) && !stored[part][field].is_null() {
            wanted[part][field] = stored[part][field].clone();
        }
    }
    // Without what the store generated, every edit would count as one that runs the Job again.
    if stored["kind"] == api::JOBS.kind && wanted["spec"]["selector"].is_null() {
        wanted["spec"]["selector"] = stored["spec"]["selector"].clone();
        let labels = stored["spec"]["template"]["metadata"]["labels"].as_object().into_iter().flatten();
        for (key, value) in labels.filter(|(key, _)| JOB_LABELS.iter().any(|(label, _)| label == key)) {
            wanted["spec"]["template"]["metadata"]["labels"][key] = value.clone();
        }
    }
    wanted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(kind: &str, namespace: &str, name: &str) -> Value {
        let mut manifest = json!({"kind": kind, "metadata": {"namespace": namespace, "name": name}});
        mark(&mut manifest);
        manifest
    }

    #[test]
    fn only_the_folders_own_objects_are_dropped() {
        let object = |value: Value| Object::from_value(&value).unwrap();
        let mut copy = marked("Secret", "a", "old");
        copy["metadata"]["name"] = "copy".into();
        let wanted = [object(marked("Secret", "a", "kept"))];
        for (stored, want) in [
            (marked("Secret", "a", "old"), true),
            (marked("ConfigMap", "a", "kept"), true),
            (marked("Namespace", "", "empty"), true),
            (marked("Secret", "a", "kept"), false),
            (marked("Namespace", "", "a"), false),
            (marked("Namespace", "", "default"), false),
            (copy, false),
        ] {
            assert_eq!(is_dropped(&object(stored.clone()), &wanted), want, "{stored}");
        }
    }

    #[test]
    fn only_many_quick_creations_are_futile() {
        for (seconds_apart, times, want) in [(1, 10, true), (1, 9, false), (11, 50, false)] {
            let mut creations = Creations::default();
            (0..times).for_each(|turn| creations.note("mark", Uptime(turn * seconds_apart * 1_000_000)));
            assert_eq!((creations.is_futile("mark"), creations.is_futile("other")), (want, false));
        }
    }

    #[test]
    fn an_edit_keeps_what_the_manifest_leaves_to_others() {
        let annotations = json!({"deployment.kubernetes.io/revision": "3", "dropped": "x"});
        let stored = json!({"metadata": {"annotations": annotations}, "spec": {"replicas": 5, "paused": true}});
        let kept = json!({"annotations": {"deployment.kubernetes.io/revision": "3"}});
        assert_eq!(laid_over(json!({}), &stored), json!({"metadata": kept, "spec": {"replicas": 5}}));
        assert_eq!(laid_over(json!({"spec": {"replicas": 2}}), &stored)["spec"]["replicas"], 2);
    }
}
