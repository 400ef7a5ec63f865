//! The cluster's Services, cut down to what pods' environment variables say of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use async_channel::{Receiver, Sender};

use crate::api::{self, Api, Feed, Selector, Update};
use crate::model::{Object, ObjectMeta, Service};
use crate::sys::clock::timeout;
use crate::sys::{Error, Result};

const FIRST_LIST_WAIT: Duration = Duration::from_secs(10);
const API_SERVICE: &str = "default/kubernetes";

pub(super) struct Services {
    /// By `namespace/name`.
    known: RefCell<BTreeMap<String, Service>>,
    /// Closed by the first list.
    unlisted: (Sender<()>, Receiver<()>),
}

impl Services {
    pub fn new() -> Self {
        Self { known: RefCell::default(), unlisted: async_channel::bounded(1) }
    }

    pub async fn listed(&self) -> Result<()> {
        let waited = timeout(FIRST_LIST_WAIT, self.unlisted.1.recv()).await;
        waited.map(drop).ok_or_else(|| Error::new("the API server has not listed the Services yet"))
    }

    pub fn is_listed(&self) -> bool {
        self.unlisted.0.is_closed()
    }

    /// A namespace's own Service named `kubernetes` hides the API server's.
    pub fn visible_in(&self, namespace: &str) -> Vec<Service> {
        let known = self.known.borrow();
        let api = known.get(API_SERVICE).filter(|_| !known.contains_key(&format!("{namespace}/kubernetes")));
        known.values().filter(|service| service.metadata.namespace == namespace).chain(api).cloned().collect()
    }

    pub async fn follow(&self, api: Rc<dyn Api>, changed: &dyn Fn()) {
        let mut feed = Feed::new(api, api::SERVICES.all(), Selector::default());
        loop {
            match feed.next().await {
                Update::Listed(objects) => {
                    self.known.take();
                    objects.iter().for_each(|object| self.set(object, read(object)));
                    self.unlisted.0.close();
                }
                Update::Put(object) => self.set(&object, read(&object)),
                Update::Deleted(object) => self.set(&object, None),
            }
            changed();
        }
    }

    fn set(&self, object: &Object, service: Option<Service>) {
        let key = format!("{}/{}", object.metadata.namespace, object.metadata.name);
        match service {
            Some(service) => self.known.borrow_mut().insert(key, service),
            None => self.known.borrow_mut().remove(&key),
        };
    }
}

/// `None` for a Service with no cluster IP.
fn read(object: &Object) -> Option<Service> {
    let Service { metadata, spec } = Service::from_value(&object.to_value()).ok().filter(Service::has_cluster_ip)?;
    let metadata = ObjectMeta { name: metadata.name, namespace: metadata.namespace, ..ObjectMeta::default() };
    Some(Service { metadata, spec })
}
