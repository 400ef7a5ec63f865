//! One copy of each kind's objects for all controllers, kept current by one list and watch.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use async_channel::{Receiver, Sender};

use crate::api::{Api, Feed, Resource, Selector, Update};
use crate::model::{Object, ObjectMeta};
use crate::sys::task::{self, Task};

/// Room for the 150,000 pods that Kubernetes allows a cluster.
const MAX_LIST_BYTES: usize = 2000 << 20;

/// Told the old object and the new one. An object replaced by another of its name is a removal and an addition.
pub type Handler = Box<dyn Fn(Option<&Object>, Option<&Object>)>;

/// `namespace/name`, as queues and caches know an object. The namespace may be empty.
pub fn key(metadata: &ObjectMeta) -> String {
    format!("{}/{}", metadata.namespace, metadata.name)
}

#[derive(Clone)]
pub struct Caches {
    api: Rc<dyn Api>,
    started: Rc<RefCell<Vec<(&'static Resource, Cache)>>>,
}

impl Caches {
    pub fn new(api: Rc<dyn Api>) -> Self {
        Self { api, started: Rc::default() }
    }

    /// The first call for a kind starts following it.
    pub fn of(&self, resource: &'static Resource) -> Cache {
        let mut started = self.started.borrow_mut();
        if let Some((_, cache)) = started.iter().find(|(known, _)| *known == resource) {
            return cache.clone();
        }
        let mut feed = Feed::new(self.api.clone(), resource.all(), Selector::default()).up_to(MAX_LIST_BYTES);
        let cache = Cache::default();
        let weak = Rc::downgrade(&cache.0);
        cache.0.follower.set(Some(task::spawn(async move {
            loop {
                let update = feed.next().await;
                let Some(shared) = weak.upgrade() else { return };
                Cache(shared).apply(update);
            }
        })));
        started.push((resource, cache.clone()));
        cache
    }
}

/// It lags behind the API, even behind the reader's own writes.
#[derive(Clone, Default)]
pub struct Cache(Rc<Shared>);

struct Shared {
    objects: RefCell<BTreeMap<String, Rc<Object>>>,
    handlers: RefCell<Vec<Rc<Handler>>>,
    /// Closed by the first list.
    listed: (Sender<()>, Receiver<()>),
    follower: Cell<Option<Task>>,
}

impl Default for Shared {
    fn default() -> Self {
        let (objects, handlers, follower) = Default::default();
        Self { objects, handlers, listed: async_channel::bounded(1), follower }
    }
}

impl Cache {
    /// Completes once the cache has held a whole list.
    pub async fn synced(&self) {
        let _ = self.0.listed.1.recv().await;
    }

    pub fn is_synced(&self) -> bool {
        self.0.listed.1.is_closed()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Rc<Object>> {
        self.by_key(&format!("{namespace}/{name}"))
    }

    pub fn by_key(&self, key: &str) -> Option<Rc<Object>> {
        self.0.objects.borrow().get(key).cloned()
    }

    /// In order of name.
    pub fn within(&self, namespace: &str) -> Vec<Rc<Object>> {
        // `0` follows `/`.
        let range = format!("{namespace}/")..format!("{namespace}0");
        self.0.objects.borrow().range(range).map(|(_, object)| object.clone()).collect()
    }

    pub fn all(&self) -> Vec<Rc<Object>> {
        self.0.objects.borrow().values().cloned().collect()
    }

    /// `handler` is told at once of every object already here, and then of each change, after the cache shows it.
    pub fn on_change(&self, handler: Handler) {
        self.all().iter().for_each(|object| handler(None, Some(object)));
        self.0.handlers.borrow_mut().push(Rc::new(handler));
    }

    pub(super) fn apply(&self, update: Update) {
        match update {
            Update::Put(object) => {
                let object = Rc::new(object);
                let old = self.0.objects.borrow_mut().insert(key(&object.metadata), object.clone());
                self.tell(old.as_deref(), Some(&object));
            }
            Update::Deleted(object) => {
                let old = self.0.objects.borrow_mut().remove(&key(&object.metadata));
                self.tell(old.as_deref(), None);
            }
            Update::Listed(objects) => {
                let mut before = self.0.objects.take();
                for object in objects {
                    self.0.objects.borrow_mut().insert(key(&object.metadata), Rc::new(object));
                }
                for object in self.all() {
                    self.tell(before.remove(&key(&object.metadata)).as_deref(), Some(&object));
                }
                before.values().for_each(|gone| self.tell(Some(gone), None));
                self.0.listed.0.close();
            }
        }
    }

    fn tell(&self, old: Option<&Object>, new: Option<&Object>) {
        if old.zip(new).is_some_and(|(old, new)| old.metadata.uid != new.metadata.uid) {
            self.tell(old, None);
            self.tell(None, new);
        } else if old.map(Object::json) != new.map(Object::json) {
            let handlers = self.0.handlers.borrow().clone();
            handlers.iter().for_each(|handler| handler(old, new));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(namespace: &str, name: &str, uid: &str, version: &str) -> Object {
        let metadata = json!({"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version});
        Object::from_value(&json!({ "metadata": metadata })).unwrap()
    }

    #[test]
    fn a_new_list_tells_only_what_differs() {
        let (cache, told) = (Cache::default(), Rc::new(RefCell::new(Vec::new())));
        let first = ["changed", "gone", "replaced", "same"].map(|name| object("a", name, name, "1"));
        cache.apply(Update::Listed(first.to_vec()));
        let log = told.clone();
        cache.on_change(Box::new(move |old, new| {
            let uid = |side: Option<&Object>| side.map_or(String::new(), |object| object.metadata.uid.clone());
            log.borrow_mut().push(format!("{}>{}", uid(old), uid(new)));
        }));
        assert_eq!(told.take(), [">changed", ">gone", ">replaced", ">same"]);
        let changed = object("a", "changed", "changed", "2");
        cache.apply(Update::Listed(vec![changed, object("a", "replaced", "other", "3"), first[3].clone()]));
        assert_eq!(told.take(), ["changed>changed", "replaced>", ">other", "gone>"]);
    }

    #[test]
    fn a_namespace_is_not_confused_with_a_longer_one() {
        let cache = Cache::default();
        cache.apply(Update::Listed(["", "a", "a-b", "a0", "ab"].map(|space| object(space, "x", space, "1")).to_vec()));
        for space in ["", "a", "a-b", "a0"] {
            assert_eq!(cache.within(space), [cache.get(space, "x").unwrap()]);
        }
    }
}
