//! One sync of one owner: every call that a workload controller makes, with what it then expects to see.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::editor::{Editor, Preparation, Staging};
use super::template::{hash, nested, owner_reference, put};
use super::{Awaited, BURST, Driver, Member, Memory, Timers, controller_of, is_owned_by, suitors};
use crate::api::events::Subject;
use crate::api::{Address, Api, Failure, PODS, Reply, Resource};
use crate::control::{Cache, key};
use crate::model::{FromJson, LabelSelector, Object};
use crate::sys::clock::Uptime;
use crate::sys::task::{Boxed, join_all, spawn};

/// A child that came and went between two lists is never seen.
const PATIENCE: Duration = Duration::from_secs(300);
const STATUS_ATTEMPTS: u32 = 3;

pub struct Turn {
    pub owner: Object,
    pub value: Value,
    pub timers: Timers,
    driver: Driver,
    memory: Rc<Memory>,
}

impl Turn {
    pub(super) fn new(driver: Driver, memory: Rc<Memory>, owner: Object, timers: Timers) -> Self {
        Self { value: owner.to_value(), owner, timers, driver, memory }
    }

    pub fn api(&self) -> &dyn Api {
        &*self.driver.context.api
    }

    pub fn cache(&self, resource: &'static Resource) -> Cache {
        self.driver.context.caches.of(resource)
    }

    pub fn editor(&self) -> Option<&dyn Editor> {
        self.driver.context.editor.as_deref()
    }

    /// Has the node get ready for this pod, and syncs the owner again as that goes on. `None` calls it off.
    pub fn prepare(&self, pod: Option<Value>) -> Preparation {
        let known = self.memory.staging.take();
        let (Some(editor), Some(pod)) = (self.editor(), pod) else { return Preparation::Done };
        let hash = hash(&pod, None);
        let staging = known.filter(|known| known.hash == hash).unwrap_or_else(|| {
            let state = Rc::new(Cell::new(Preparation::Underway));
            let (shared, queue, key) = (state.clone(), self.driver.queue.clone(), key(&self.owner.metadata));
            let tell = move |news| {
                shared.set(news);
                queue.add(key.clone());
            };
            let failed = tell.clone();
            let work = editor.prepare(&self.owner, pod, Box::new(move || failed(Preparation::Failing)));
            let _task = spawn(async move {
                work.await;
                tell(Preparation::Done);
            });
            Staging { hash, state, _task }
        });
        let state = staging.state.get();
        self.memory.staging.set(Some(staging));
        state
    }

    pub fn is_terminating(&self) -> bool {
        self.owner.metadata.deletion_timestamp.is_some()
    }

    pub fn normal(&self, reason: &str, message: String) {
        self.driver.context.events.normal(&Subject::object(&self.owner), reason, message);
    }

    pub fn warning(&self, reason: &str, message: String) {
        self.driver.context.events.warning(&Subject::object(&self.owner), reason, message);
    }

    /// Adopts the orphans that the selector matches, unless an older owner matches them too, and releases the
    /// children that it does not. Tells whether the owner has a usable selector.
    pub async fn claim(&self, resource: &'static Resource) -> Reply<bool> {
        let selector = LabelSelector::read(&self.value["spec"]["selector"])?;
        if selector.is_empty() {
            self.warning("SelectingAll", "The selector matches every pod. A non-empty selector is required.".into());
            return Ok(false);
        }
        let (me, family) = (&self.owner.metadata, self.driver.family);
        for child in if self.is_terminating() { Vec::new() } else { self.cache(resource).within(&me.namespace) } {
            let mut change = Value::Null;
            let reference = match controller_of(&child.metadata) {
                Some(owner) if owner.uid == me.uid && !selector.matches(&child.metadata.labels) => {
                    let mut reference = nested(&["$patch"], "delete".into());
                    put(&mut reference, &["uid"], me.uid.as_str().into());
                    reference
                }
                None if selector.matches(&child.metadata.labels) && self.may_adopt(&child) => {
                    if !family.finalizer.is_empty() {
                        put(&mut change, &["metadata", "finalizers"], vec![family.finalizer].into());
                    }
                    owner_reference(family.owner, me)
                }
                _ => continue,
            };
            put(&mut change, &["metadata", "ownerReferences"], vec![reference].into());
            // The labels that decided this may have changed since.
            put(&mut change, &["metadata", "resourceVersion"], child.metadata.resource_version.as_str().into());
            self.patch(resource, &child, change).await?;
        }
        Ok(true)
    }

    fn may_adopt(&self, orphan: &Object) -> bool {
        let me = &self.owner.metadata;
        let is_older = |rival: &Rc<Object>| {
            (rival.metadata.creation_timestamp, &rival.metadata.name) < (me.creation_timestamp, &me.name)
                && rival.metadata.name != me.name
        };
        orphan.metadata.deletion_timestamp.is_none()
            && !orphan.metadata.annotations.contains_key(crate::model::CONFIG_MIRROR)
            && !suitors(&self.driver.owners, &orphan.metadata).iter().any(is_older)
    }

    /// In order of name.
    pub fn children(&self, resource: &'static Resource) -> Vec<Rc<Object>> {
        let mut children = self.cache(resource).within(&self.owner.metadata.namespace);
        children.retain(|child| is_owned_by(&child.metadata, &self.owner.metadata.uid));
        children
    }

    /// The pods, in order of name. Only those that have changed since the last call are parsed.
    pub fn members(&self) -> Vec<Member> {
        let mut known = self.memory.members.take().into_iter().peekable();
        let mut members = Vec::new();
        for pod in self.children(&PODS) {
            while known.next_if(|old| old.object.metadata.name < pod.metadata.name).is_some() {}
            members.push(known.next_if(|old| Rc::ptr_eq(&old.object, &pod)).unwrap_or_else(|| Member::new(pod)));
        }
        self.memory.members.set(members.clone());
        members
    }

    /// Whether the cache shows all that was done to the children. It holds for what is read before the next `await`.
    pub fn is_settled(&self) -> bool {
        let (cache, mut changes) = (self.cache(self.driver.family.child), self.memory.changes.borrow_mut());
        changes.retain(|Awaited { key, uid, version }| {
            cache.by_key(key).filter(|child| child.metadata.uid == *uid).is_some_and(|child| match version {
                Some(version) => version_of(&child) < *version,
                None => child.metadata.deletion_timestamp.is_none(),
            })
        });
        let is_met = changes.is_empty() && self.memory.creates.get() == 0;
        if !is_met && !self.timers.has_come(self.memory.sent.get() + PATIENCE) {
            return false;
        }
        *changes = Vec::new();
        self.memory.creates.set(0);
        true
    }

    fn expect(&self, child: &Object, version: Option<u64>) {
        let awaited = Awaited { key: key(&child.metadata), uid: child.metadata.uid.clone(), version };
        self.memory.changes.borrow_mut().push(awaited);
        self.memory.sent.set(Uptime::now());
    }

    /// Creates up to a burst of children in batches of 1, 2, 4 and so on, so that a bad template costs one call.
    pub async fn create(&self, count: usize, child: &dyn Fn(usize) -> Value) -> Reply<()> {
        let (mut sent, count) = (0, count.min(BURST));
        while sent < count {
            let batch = sent..count.min(2 * sent + 1);
            sent = batch.end;
            let mut calls: Vec<Boxed<'_, Reply<()>>> = Vec::new();
            batch.for_each(|index| calls.push(Box::pin(async move { self.create_one(child(index)).await.map(drop) })));
            all(calls).await?;
        }
        Ok(())
    }

    pub async fn create_one(&self, mut child: Value) -> Reply<Object> {
        let (family, creates) = (self.driver.family, &self.memory.creates);
        self.own(family.child, &mut child);
        creates.set(creates.get() + 1);
        self.memory.sent.set(Uptime::now());
        let reply = self.api().create(&family.child.within(&self.owner.metadata.namespace), &child).await;
        match &reply {
            Ok(_) if family.noun.is_empty() => {}
            Ok(child) => self.normal("SuccessfulCreate", format!("Created {} {}", family.noun, child.metadata.name)),
            Err(failure) => {
                creates.set(creates.get().saturating_sub(1));
                if failure.code != Failure::CONFLICT {
                    self.warning("FailedCreate", format!("Error creating: {failure}"));
                }
            }
        }
        reply
    }

    /// Makes a new object this owner's child.
    pub fn own(&self, resource: &Resource, child: &mut Value) {
        let reference = owner_reference(self.driver.family.owner, &self.owner.metadata);
        put(child, &["apiVersion"], resource.api_version.into());
        put(child, &["kind"], resource.kind.into());
        put(child, &["metadata", "namespace"], self.owner.metadata.namespace.as_str().into());
        put(child, &["metadata", "ownerReferences"], vec![reference].into());
    }

    /// Deletes up to a burst of children, and tells the first failure.
    pub async fn delete(&self, children: &[&Object]) -> Reply<()> {
        let mut calls: Vec<Boxed<'_, Reply<()>>> = Vec::new();
        children.iter().take(BURST).for_each(|child| calls.push(Box::pin(self.delete_one(child))));
        all(calls).await
    }

    async fn delete_one(&self, child: &Object) -> Reply<()> {
        let (family, name) = (self.driver.family, &child.metadata.name);
        let reply = self.remove(family.child, child).await;
        match &reply {
            Ok(()) if family.noun.is_empty() => {}
            Ok(()) => self.normal("SuccessfulDelete", format!("Deleted {} {name}", family.noun)),
            Err(failure) => self.warning("FailedDelete", format!("Error deleting {name}: {failure}")),
        }
        reply.map(|()| self.expect(child, None))
    }

    /// Deletes this very object and what it owns, if it still exists.
    pub async fn remove(&self, resource: &'static Resource, object: &Object) -> Reply<()> {
        let mut options = nested(&["preconditions", "uid"], object.metadata.uid.as_str().into());
        put(&mut options, &["propagationPolicy"], "Background".into());
        match self.api().delete(&address(resource, object), &options).await {
            Err(Failure { code: Failure::NOT_FOUND | Failure::CONFLICT, .. }) => Ok(()),
            reply => reply,
        }
    }

    /// Patches this very object, if it still exists.
    pub async fn patch(&self, resource: &'static Resource, child: &Object, mut change: Value) -> Reply<()> {
        put(&mut change, &["metadata", "uid"], child.metadata.uid.as_str().into());
        let version = match self.api().patch(&address(resource, child), &change).await {
            Err(Failure { code: Failure::NOT_FOUND, .. }) => u64::MAX,
            reply => version_of(&reply?),
        };
        if resource == self.driver.family.child {
            self.expect(child, Some(version));
        }
        Ok(())
    }

    /// Writes nothing if neither the status nor `annotation`, which only a Deployment's status can carry, has changed.
    pub async fn write_status(&mut self, status: Value, annotation: Option<(&str, &str)>) -> Reply<()> {
        let at = address(self.driver.family.owner, &self.owner);
        let mut attempts = 1;
        loop {
            let is_noted = annotation.is_none_or(|(name, text)| self.owner.metadata.annotation(name) == text);
            if is_noted && self.value["status"] == status {
                return Ok(());
            }
            let mut changed = self.value.clone();
            put(&mut changed, &["status"], status.clone());
            if let Some((name, text)) = annotation {
                put(&mut changed, &["metadata", "annotations", name], text.into());
            }
            let (owner, is_written) = match self.api().update(&at.clone().sub("status"), &changed).await {
                Err(Failure { code: Failure::CONFLICT, .. }) if attempts < STATUS_ATTEMPTS => {
                    (self.api().get(&at).await?, false)
                }
                reply => (reply?, true),
            };
            if owner.metadata.uid != self.owner.metadata.uid {
                return Err(Failure::new(Failure::CONFLICT, format!("{at} has been replaced")));
            }
            (self.value, self.owner) = (owner.to_value(), owner);
            if is_written {
                return Ok(());
            }
            attempts += 1;
        }
    }
}

async fn all(calls: Vec<Boxed<'_, Reply<()>>>) -> Reply<()> {
    join_all(calls).await.into_iter().collect()
}

fn address(resource: &'static Resource, object: &Object) -> Address {
    resource.named(&object.metadata.namespace, &object.metadata.name)
}

/// Both the API server and the embedded store count versions up.
fn version_of(object: &Object) -> u64 {
    object.metadata.resource_version.parse().unwrap_or(0)
}
