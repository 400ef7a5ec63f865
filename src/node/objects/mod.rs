//! The other objects that a pod needs: from the API, or for a static pod in a cluster, from the manifest folder.

mod data;
mod offline;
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
use smol::future::{FutureExt, yield_now};
use smol::lock::Mutex;

use super::kept::{self, Kept, Need};
use crate::api::{self, Address, Api, Failure, Reply, Resource, Version};
use crate::config::apply::mark_of;
use crate::model::{Object, Pod, Service};
use crate::sys::clock::timeout;
use crate::sys::task::Boxed;
use crate::sys::{Context, Error, Result};

const FOLDER_WAIT: Duration = Duration::from_secs(10);
/// The node may hear of a pod before the server's own caches do.
const LAG_WAITS_MS: [u64; 7] = [3, 7, 15, 40, 100, 300, 600];

pub struct Token {
    pub text: String,
    /// From now. The server may grant less than was asked.
    /// `None` for a kept token, which may have expired.
    pub lifetime: Option<Duration>,
}

#[derive(Clone)]
pub struct Objects {
    shared: Rc<Shared>,
    /// Kept answers may stand in for the server's.
    may_recall: bool,
}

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
    kept: Option<Rc<Kept>>,
}

/// A caller must see every write that came before its call, so it shares only a request that is sent after it.
#[derive(Default)]
struct Slot {
    /// How many requests have been sent.
    sent: Cell<u64>,
    /// The latest answer, with the number of its request.
    answer: Mutex<Option<(u64, Answer)>>,
}

type Answer = Reply<Option<Rc<Data>>>;

impl Objects {
    pub fn new(api: Option<Rc<dyn Api>>) -> Self {
        Self::with(api, false, None)
    }

    pub fn of_cluster(api: Rc<dyn Api>, kept: Option<Rc<Kept>>) -> Self {
        Self::with(Some(api), false, kept)
    }

    /// Whoever follows the store must call `announce`.
    pub fn standalone(store: Rc<dyn Api>) -> Self {
        Self::with(Some(store), true, None)
    }

    fn with(api: Option<Rc<dyn Api>>, is_standalone: bool, kept: Option<Rc<Kept>>) -> Self {
        let shared = Rc::new(Shared {
            api,
            is_standalone,
            folder: RefCell::default(),
            folder_unread: async_channel::bounded(1),
            watchers: RefCell::default(),
            answers: RefCell::default(),
            services: Services::new(),
            kept,
        });
        Self { shared, may_recall: true }
    }

    /// Replaces the manifest folder's objects.
    pub fn set_folder(&self, objects: Rc<[Object]>) {
        self.shared.folder_unread.0.close();
        if !self.shared.folder.borrow().iter().map(Object::json).eq(objects.iter().map(Object::json)) {
            self.shared.folder.replace(objects);
            self.announce();
        }
    }

    pub fn announce(&self) {
        self.shared.watchers.borrow_mut().retain(|watcher| !watcher.try_send(()).is_err_and(|e| e.is_closed()));
    }

    /// Whether `changes` tells of this pod's objects. If not, they must be asked for again from time to time.
    pub fn announces_for(&self, pod: &Pod) -> bool {
        self.shared.is_standalone || pod.is_static()
    }

    /// A coalescing wake-up, for this caller alone, whenever objects in the folder or the node's own store change.
    pub fn changes(&self) -> Receiver<()> {
        let (sender, receiver) = async_channel::bounded(1);
        let mut watchers = self.shared.watchers.borrow_mut();
        watchers.retain(|watcher| !watcher.is_closed());
        watchers.push(sender);
        receiver
    }

    /// `None` if there is no such ConfigMap.
    pub async fn config_map(&self, pod: &Pod, name: &str) -> Answer {
        self.data(pod, &api::CONFIG_MAPS, name).await
    }

    /// `None` if there is no such Secret.
    pub async fn secret(&self, pod: &Pod, name: &str) -> Answer {
        self.data(pod, &api::SECRETS, name).await
    }

    async fn data(&self, pod: &Pod, resource: &'static Resource, name: &str) -> Answer {
        let at = resource.named(&pod.metadata.namespace, name);
        let api = match self.api_for(pod) {
            Ok(api) if !self.shared.is_standalone => api,
            store => {
                let found = self.local(store.ok(), &at).await?;
                let found = found.as_ref().map(Object::to_value).unwrap_or_default();
                return Ok(Data::read(&found, None).context(|| at.to_string())?);
            }
        };
        let need = Need::Data(resource, &pod.metadata.namespace, name);
        let data = match self.fetch(api, &at, need).await {
            Err(failure) => self.recall(need, failure).await.and_then(|value| Ok(Data::read(&value, None)?)),
            data => data,
        };
        data.map_err(|failure| Failure { message: format!("cannot fetch {at}: {failure}"), ..failure })
    }

    async fn fetch(&self, api: &dyn Api, at: &Address, need: Need<'_>) -> Answer {
        let request = async {
            let mut version = None;
            let request = async {
                let value = match ask(api, at, None).await {
                    Err(Failure { code: Failure::NOT_FOUND, .. }) => Value::Null,
                    found => {
                        let found = found?;
                        version = Version::of(&found);
                        kept::of_object(found.to_value())
                    }
                };
                self.keep(need, &value);
                Ok(value)
            };
            let value = self.unless_silent(need, Box::pin(request)).await?;
            Ok(Data::read(&value, version)?)
        };
        self.share(at.to_string(), Box::pin(request)).await
    }

    /// Whether the cluster's ConfigMap or Secret still has this version. After any failure it counts as changed, so
    /// that a fetch deals with the cause.
    pub async fn is_unchanged(&self, pod: &Pod, resource: &'static Resource, name: &str, known: &Version) -> bool {
        let namespace = &pod.metadata.namespace;
        let is_unkept = self.kept().is_some_and(|kept| !kept.has(Need::Data(resource, namespace, name)));
        let (Ok(api), false) = (self.api_for(pod), is_unkept) else { return false };
        let at = resource.named(namespace, name);
        // The answer is whether it is the same, so only those who know the same version can share it.
        let request = async {
            let found = match api.version(&at, known).await {
                Err(Failure { code: Failure::NOT_FOUND, .. }) => String::new(),
                found => found?,
            };
            Ok((found == known.text).then(Rc::default))
        };
        self.share(format!("version {} of {at}", known.text), Box::pin(request)).await.is_ok_and(|same| same.is_some())
    }

    /// Sends the request, unless another caller's with this key will do.
    async fn share(&self, key: String, request: Boxed<'_, Answer>) -> Answer {
        let slot = self.slot(key);
        let too_early = slot.sent.get();
        let mut answer = slot.answer.lock().await;
        if let Some((_, data)) = answer.as_ref().filter(|(request, _)| *request > too_early) {
            return data.clone();
        }
        // Lets in the pods that were woken with this one.
        yield_now().await;
        slot.sent.set(slot.sent.get() + 1);
        let data = request.await;
        answer.insert((slot.sent.get(), data)).1.clone()
    }

    /// A manifest that the store has not taken in yet, or cannot for want of room, comes before what it holds.
    async fn local(&self, store: Option<&dyn Api>, at: &Address) -> Result<Option<Object>> {
        let is_read = timeout(FOLDER_WAIT, self.shared.folder_unread.1.recv()).await.is_some();
        let stored = match store {
            Some(store) => store.get(at).await.ok(),
            None => None,
        };
        if !is_read && stored.is_none() {
            return Err(Error::new("the manifest folder has not been read yet"));
        }
        let folder = self.shared.folder.borrow().clone();
        let in_folder = folder.iter().find(|Object { kind, metadata, .. }| {
            kind == at.resource.kind && metadata.namespace == at.namespace && at.name.as_ref() == Some(&metadata.name)
        });
        let is_current = |stored: &Object| in_folder.is_none_or(|manifest| mark_of(manifest) == mark_of(stored));
        Ok(stored.filter(is_current).or_else(|| in_folder.cloned()))
    }

    /// Where those who ask for one object meet. It goes with the last of them.
    fn slot(&self, key: String) -> Rc<Slot> {
        let mut answers = self.shared.answers.borrow_mut();
        answers.retain(|_, slot| slot.strong_count() > 0);
        let slot = answers.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        answers.insert(key, Rc::downgrade(&slot));
        slot
    }

    /// A token of the pod's service account that is valid only while the pod exists. An empty audience is
    /// the API server's own. Only the pod's first since the boot is kept, so that renewals write nothing.
    pub async fn token(&self, pod: &Pod, audience: &str, seconds: i64, is_first: bool) -> Result<Token> {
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
        let (api, need) = (self.api_for(pod).context(step)?, Need::Token(uid, audience, seconds));
        let request = async { Ok(ask(api, &at, Some(&request)).await?.to_value()) };
        let answer = match self.unless_silent(need, Box::pin(request)).await {
            Ok(answer) => answer,
            Err(failure) => {
                let text = self.recall(need, failure).await.context(step)?;
                return Ok(Token { text: text.as_str().unwrap_or_default().into(), lifetime: None });
            }
        };
        let text = answer["status"]["token"].as_str().filter(|text| !text.is_empty());
        let text = text.ok_or_else(|| Error::new("the answer holds none").during(step()))?.to_owned();
        let granted = answer["spec"]["expirationSeconds"].as_u64().unwrap_or(seconds.unsigned_abs());
        if is_first {
            self.keep(need, &answer["status"]["token"]);
        }
        Ok(Token { text, lifetime: Some(Duration::from_secs(granted)) })
    }

    /// The PersistentVolume that a claim is bound to.
    pub async fn claim(&self, pod: &Pod, name: &str) -> Result<Object> {
        let at = api::CLAIMS.named(&pod.metadata.namespace, name);
        let step = || format!("cannot use {at}");
        let (api, need) = (self.api_for(pod).context(step)?, Need::Claim(&pod.metadata.namespace, name));
        let volume = match self.unless_silent(need, Box::pin(bound_volume(api, &at))).await {
            Err(failure) => self.recall(need, failure).await.context(step)?,
            Ok(volume) => {
                self.keep(need, &volume);
                volume
            }
        };
        Object::from_value(&volume)
    }

    /// The Services with a cluster IP that a pod's environment names: its namespace's, and `default/kubernetes`.
    /// Only a pod with access to the API waits for the first list of them.
    pub async fn services(&self, pod: &Pod) -> Result<Vec<Service>> {
        if self.api_for(pod).is_ok() {
            let listed = async { self.shared.services.listed().await.map(|()| None) };
            if let Some(recalled) = listed.or(Box::pin(async { Ok(Some(self.recall_links(pod).await)) })).await? {
                return Ok(recalled);
            }
            if self.kept().is_some_and(|kept| !kept.has(Need::links(pod))) {
                self.keep_links(Need::links(pod));
            }
        }
        let mut services = self.shared.services.visible_in(&pod.metadata.namespace);
        // Its variables make programs look for a token, which a static pod cannot have.
        let hides_api = self.shared.is_standalone && pod.is_static();
        services.retain(|Service { metadata, .. }| !(hides_api && metadata.name == "kubernetes"));
        Ok(services)
    }

    /// Keeps `services` current for as long as it is polled.
    pub async fn follow_services(&self) {
        if let Some(api) = &self.shared.api {
            self.shared.services.follow(api.clone(), &|| self.kept().iter().for_each(|kept| kept.doubted.ring())).await;
        }
    }

    fn api_for(&self, pod: &Pod) -> Result<&dyn Api> {
        self.shared.api.as_deref().filter(|_| self.shared.is_standalone || !pod.is_static()).ok_or_else(|| {
            Error::new("a static pod has no access to a cluster's API")
                .remedy("Remove the reference from its manifest.")
        })
    }
}

async fn bound_volume(api: &dyn Api, at: &Address) -> Reply<Value> {
    let claim = ask(api, at, None).await?.to_value();
    let bound = claim["spec"]["volumeName"].as_str().filter(|_| claim["status"]["phase"] == "Bound");
    let bound = bound.ok_or_else(|| Failure::new(Failure::CONFLICT, "it is not bound to a volume yet"))?;
    let volume = ask(api, &api::VOLUMES.named("", bound), None).await?.to_value();
    if volume["spec"]["claimRef"]["uid"] != claim["metadata"]["uid"] {
        return Err(Failure::new(Failure::CONFLICT, format!("volume {bound} is bound to another claim")));
    }
    Ok(kept::of_object(volume))
}

/// Gets an object that belongs to a pod, or posts `request` to it.
async fn ask(api: &dyn Api, at: &Address, request: Option<&Value>) -> Reply<Object> {
    let mut waits = LAG_WAITS_MS.into_iter();
    loop {
        let reply = request.map_or_else(|| api.get(at), |request| api.create(at, request)).await;
        match (&reply, waits.next()) {
            (Err(failure), Some(ms)) if may_be_lag(failure) => Timer::after(Duration::from_millis(ms)).await,
            _ => return reply,
        };
    }
}

/// Until they know a pod, the authorizer forbids its objects, and admission answers a token request with "not found".
fn may_be_lag(failure: &Failure) -> bool {
    let is_about_pod = failure.details.as_ref().is_some_and(|details| details["kind"] == "pod");
    failure.code == Failure::FORBIDDEN || (failure.code == Failure::NOT_FOUND && is_about_pod)
}
