//! The other objects that a pod needs: from the API, or for a static pod in a cluster, from the manifest folder.

mod data;
mod services;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_channel::{Receiver, Sender};
pub use data::Data;
use serde_json::{Value, json};
use services::Services;
use smol::Timer;
use smol::future::yield_now;
use smol::lock::Mutex;

use crate::api::{self, Address, Api, Failure, Reply, Resource};
use crate::config::apply::mark_of;
use crate::model::{Object, Pod, Service};
use crate::sys::clock::timeout;
use crate::sys::{Context, Error, Result};

const FOLDER_WAIT: Duration = Duration::from_secs(10);
/// The node may hear of a pod before the server's authorizer does, which then refuses the pod's objects.
const AUTHORIZER_WAITS_MS: [u64; 7] = [3, 7, 15, 40, 100, 300, 600];

pub struct Token {
    pub text: String,
    /// From now. The server may grant less than was asked.
    pub lifetime: Duration,
}

#[derive(Clone)]
pub struct Objects(Rc<Shared>);

struct Shared {
    api: Option<Rc<dyn Api>>,
    /// The API is the node's own store, which serves static pods too.
    is_standalone: bool,
    folder: RefCell<Rc<[Object]>>,
    /// Closed once the folder has been read. Until then, an object that is not in `folder` may yet exist.
    folder_unread: (Sender<()>, Receiver<()>),
    watchers: RefCell<Vec<Sender<()>>>,
    answers: RefCell<BTreeMap<String, Weak<Slot>>>,
    services: Services,
}

/// A caller must see every write that came before its call, so it shares only a request that is sent after it.
#[derive(Default)]
struct Slot {
    /// How many requests have been sent.
    sent: Cell<u64>,
    /// The latest answer, with the number of its request.
    answer: Mutex<Option<(u64, Answer)>>,
}

type Answer = Result<Option<Rc<Data>>>;

impl Objects {
    pub fn new(api: Option<Rc<dyn Api>>) -> Self {
        Self::with(api, false)
    }

    /// Whoever follows the store must call `announce`.
    pub fn standalone(store: Rc<dyn Api>) -> Self {
        Self::with(Some(store), true)
    }

    fn with(api: Option<Rc<dyn Api>>, is_standalone: bool) -> Self {
        Self(Rc::new(Shared {
            api,
            is_standalone,
            folder: RefCell::default(),
            folder_unread: async_channel::bounded(1),
            watchers: RefCell::default(),
            answers: RefCell::default(),
            services: Services::new(),
        }))
    }

    /// Replaces the manifest folder's objects.
    pub fn set_folder(&self, objects: Rc<[Object]>) {
        self.0.folder_unread.0.close();
        if !self.0.folder.borrow().iter().map(Object::json).eq(objects.iter().map(Object::json)) {
            self.0.folder.replace(objects);
            self.announce();
        }
    }

    pub fn announce(&self) {
        self.0.watchers.borrow_mut().retain(|watcher| !watcher.try_send(()).is_err_and(|e| e.is_closed()));
    }

    /// Whether `changes` tells of this pod's objects. If not, they must be asked for again from time to time.
    pub fn announces_for(&self, pod: &Pod) -> bool {
        self.0.is_standalone || pod.is_static()
    }

    /// A coalescing wake-up, for this caller alone, whenever objects in the folder or the node's own store change.
    pub fn changes(&self) -> Receiver<()> {
        let (sender, receiver) = async_channel::bounded(1);
        let mut watchers = self.0.watchers.borrow_mut();
        watchers.retain(|watcher| !watcher.is_closed());
        watchers.push(sender);
        receiver
    }

    /// `None` if there is no such ConfigMap.
    pub async fn config_map(&self, pod: &Pod, name: &str) -> Result<Option<Rc<Data>>> {
        self.data(pod, &api::CONFIG_MAPS, name).await
    }

    /// `None` if there is no such Secret.
    pub async fn secret(&self, pod: &Pod, name: &str) -> Result<Option<Rc<Data>>> {
        self.data(pod, &api::SECRETS, name).await
    }

    async fn data(&self, pod: &Pod, resource: &'static Resource, name: &str) -> Result<Option<Rc<Data>>> {
        let at = resource.named(&pod.metadata.namespace, name);
        let api = match self.api_for(pod) {
            Ok(api) if !self.0.is_standalone => api,
            store => {
                let found = self.local(store.ok(), &at).await?;
                return found.as_ref().map(Data::read).transpose().context(|| at.to_string());
            }
        };
        let slot = self.slot(at.to_string());
        let too_early = slot.sent.get();
        let mut answer = slot.answer.lock().await;
        if let Some((_, data)) = answer.as_ref().filter(|(request, _)| *request > too_early) {
            return data.clone();
        }
        // Lets in the pods that were woken with this one.
        yield_now().await;
        slot.sent.set(slot.sent.get() + 1);
        let data = match ask(api, &at, None).await {
            Ok(object) => Data::read(&object).map(Some),
            Err(failure) if failure.code == Failure::NOT_FOUND => Ok(None),
            Err(failure) => Err(failure.into()),
        };
        answer.insert((slot.sent.get(), data.context(|| format!("cannot fetch {at}")))).1.clone()
    }

    /// A manifest that the store has not taken in yet, or cannot for want of room, comes before what it holds.
    async fn local(&self, store: Option<&dyn Api>, at: &Address) -> Result<Option<Object>> {
        let is_read = timeout(FOLDER_WAIT, self.0.folder_unread.1.recv()).await.is_some();
        let stored = match store {
            Some(store) => store.get(at).await.ok(),
            None => None,
        };
        if !is_read && stored.is_none() {
            return Err(Error::new("the manifest folder has not been read yet"));
        }
        let folder = self.0.folder.borrow().clone();
        let in_folder = folder.iter().find(|Object { kind, metadata, .. }| {
            kind == at.resource.kind && metadata.namespace == at.namespace && at.name.as_ref() == Some(&metadata.name)
        });
        let is_current = |stored: &Object| in_folder.is_none_or(|manifest| mark_of(manifest) == mark_of(stored));
        Ok(stored.filter(is_current).or_else(|| in_folder.cloned()))
    }

    /// Where those who ask for one object meet. It goes with the last of them.
    fn slot(&self, key: String) -> Rc<Slot> {
        let mut answers = self.0.answers.borrow_mut();
        answers.retain(|_, slot| slot.strong_count() > 0);
        let slot = answers.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        answers.insert(key, Rc::downgrade(&slot));
        slot
    }

    /// A token of the pod's service account that is valid only while the pod exists. An empty audience is
    /// the API server's own.
    pub async fn token(&self, pod: &Pod, audience: &str, seconds: i64) -> Result<Token> {
        let account = Some(pod.spec.service_account_name.as_str()).filter(|name| !name.is_empty());
        let at = api::SERVICE_ACCOUNTS.named(&pod.metadata.namespace, account.unwrap_or("default")).sub("token");
        let step = || format!("cannot fetch a token for {at}");
        let (name, uid) = (pod.metadata.name.as_str(), pod.metadata.uid.as_str());
        let mut request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "expirationSeconds": seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid},
        }});
        if !audience.is_empty() {
            request["spec"]["audiences"] = json!([audience]);
        }
        let answer = ask(self.api_for(pod).context(step)?, &at, Some(&request)).await.context(step)?.to_value();
        let text = answer["status"]["token"].as_str().filter(|text| !text.is_empty());
        let text = text.ok_or_else(|| Error::new("the answer holds none").during(step()))?.to_owned();
        let granted = answer["spec"]["expirationSeconds"].as_u64().unwrap_or(seconds.unsigned_abs());
        Ok(Token { text, lifetime: Duration::from_secs(granted) })
    }

    /// The PersistentVolume that a claim is bound to.
    pub async fn claim(&self, pod: &Pod, name: &str) -> Result<Object> {
        let at = api::CLAIMS.named(&pod.metadata.namespace, name);
        let step = || format!("cannot use {at}");
        let api = self.api_for(pod).context(step)?;
        let claim = ask(api, &at, None).await.context(step)?.to_value();
        let bound = claim["spec"]["volumeName"].as_str().filter(|_| claim["status"]["phase"] == "Bound");
        let bound = bound.ok_or_else(|| Error::new("it is not bound to a volume yet").during(step()))?;
        let volume = ask(api, &api::VOLUMES.named("", bound), None).await.context(step)?;
        if volume.to_value()["spec"]["claimRef"]["uid"] != claim["metadata"]["uid"] {
            return Err(Error::new(format!("volume {bound} is bound to another claim")).during(step()));
        }
        Ok(volume)
    }

    /// The Services with a cluster IP that a pod's environment names: its namespace's, and `default/kubernetes`.
    /// Only a pod with access to the API waits for the first list of them.
    pub async fn services(&self, pod: &Pod) -> Result<Vec<Service>> {
        if self.api_for(pod).is_ok() {
            self.0.services.listed().await?;
        }
        let mut services = self.0.services.visible_in(&pod.metadata.namespace);
        // Its variables make programs look for a token, which a static pod cannot have.
        let hides_api = self.0.is_standalone && pod.is_static();
        services.retain(|Service { metadata, .. }| !(hides_api && metadata.name == "kubernetes"));
        Ok(services)
    }

    /// Keeps `services` current for as long as it is polled.
    pub async fn follow_services(&self) {
        if let Some(api) = &self.0.api {
            self.0.services.follow(api.clone()).await;
        }
    }

    fn api_for(&self, pod: &Pod) -> Result<&dyn Api> {
        self.0.api.as_deref().filter(|_| self.0.is_standalone || !pod.is_static()).ok_or_else(|| {
            Error::new("a static pod has no access to a cluster's API")
                .remedy("Remove the reference from its manifest.")
        })
    }
}

/// Gets an object that belongs to a pod, or posts `request` to it.
async fn ask(api: &dyn Api, at: &Address, request: Option<&Value>) -> Reply<Object> {
    let mut waits = AUTHORIZER_WAITS_MS.into_iter();
    loop {
        let reply = request.map_or_else(|| api.get(at), |request| api.create(at, request)).await;
        match (&reply, waits.next()) {
            (Err(Failure { code: Failure::FORBIDDEN, .. }), Some(ms)) => Timer::after(Duration::from_millis(ms)).await,
            _ => return reply,
        };
    }
}
