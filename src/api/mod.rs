//! The seam between a node and wherever its objects live, and the client for a remote API server.
//!
//! Knows how to address, read and follow objects, and nothing of what a node does with them.

mod address;
mod event_sender;
pub mod events;
mod failure;
mod feed;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod kubeconfig;
pub mod login;
mod namespace;
mod plugin;
mod remote;
mod retry;
pub mod x509;

pub use address::*;
pub use failure::{Failure, Reply};
pub use feed::{Feed, Update, list_all};
pub use namespace::create_with_namespace;
pub use remote::Remote;
pub use retry::{Retry, jitter};
use serde_json::Value;

use crate::model::Object;
use crate::sys::task::Boxed;

/// The verbs of the Kubernetes API. Objects come back with their `kind` and without `managedFields`.
///
/// No call waits for ever, and dropping one does not undo it.
pub trait Api {
    fn get<'a>(&'a self, at: &'a Address) -> Boxed<'a, Reply<Object>>;

    /// The object's `resourceVersion`, for less than the whole object costs. `known` tells what to expect.
    fn version<'a>(&'a self, at: &'a Address, _known: &Version) -> Boxed<'a, Reply<String>> {
        Box::pin(async { Ok(self.get(at).await?.metadata.resource_version.clone()) })
    }

    /// One page. `next` is empty for the first, and then the previous page's.
    fn list<'a>(&'a self, at: &'a Address, selector: &'a Selector, next: &'a str) -> Boxed<'a, Reply<Page>>;

    /// As `list`. It may give up once the page's objects take more than `max_bytes` of memory.
    fn list_within<'a>(
        &'a self,
        at: &'a Address,
        selector: &'a Selector,
        next: &'a str,
        _max_bytes: usize,
    ) -> Boxed<'a, Reply<Page>> {
        self.list(at, selector, next)
    }

    /// The changes after `version`. Dropping the watch ends it.
    fn watch(&self, at: &Address, selector: &Selector, version: &str) -> Reply<Watch>;

    fn create<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>>;

    fn update<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>>;

    /// A strategic merge patch.
    fn patch<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<Object>>;

    /// A patch whose answer is not read, and may therefore come in its shortest form. A refusal may have only its code.
    fn patch_briefly<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<()>> {
        Box::pin(async { self.patch(at, patch).await.map(drop) })
    }

    /// `options` is a v1 `DeleteOptions`.
    fn delete<'a>(&'a self, at: &'a Address, options: &'a Value) -> Boxed<'a, Reply<()>>;
}

/// Both parts are in the API's own syntax, and an empty one selects everything.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub labels: String,
    pub fields: String,
}

impl Selector {
    pub fn field(name: &str, value: &str) -> Self {
        let value = value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        Self { labels: String::new(), fields: format!("{name}={value}") }
    }
}

/// Of an object that was fetched. The default stands for one that did not exist.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Version {
    pub text: String,
    /// `kubectl apply` leaves a copy of the whole object among them.
    annotation_bytes: usize,
}

impl Version {
    pub fn of(Object { metadata, .. }: &Object) -> Option<Self> {
        let annotation_bytes = metadata.annotations.values().map(String::len).sum();
        Some(Self { text: metadata.resource_version.clone(), annotation_bytes }).filter(|own| !own.text.is_empty())
    }
}

#[derive(Default)]
pub struct Page {
    pub items: Vec<Object>,
    pub version: String,
    /// Empty on the last page.
    pub next: String,
}

pub enum Change {
    /// Added or modified.
    Put(Object),
    Deleted(Object),
    /// Nothing happened up to this version.
    Bookmark(String),
}

/// Where a watch's changes come from. Dropping `next` must lose none.
pub trait Changes {
    fn next(&self) -> Boxed<'_, Reply<Option<Change>>>;
}

pub struct Watch(pub Box<dyn Changes>);

impl Watch {
    /// Fed through a channel. `stop` is called when the watch is dropped.
    pub fn new(changes: async_channel::Receiver<Reply<Change>>, stop: Box<dyn FnOnce()>) -> Self {
        Self(Box::new(Channel { changes, stop: Some(stop) }))
    }

    /// `None` once the server has ended the watch in good order.
    pub async fn next(&self) -> Reply<Option<Change>> {
        self.0.next().await
    }
}

struct Channel {
    changes: async_channel::Receiver<Reply<Change>>,
    stop: Option<Box<dyn FnOnce()>>,
}

impl Changes for Channel {
    fn next(&self) -> Boxed<'_, Reply<Option<Change>>> {
        Box::pin(async { self.changes.recv().await.ok().transpose() })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Some(stop) = self.stop.take() {
            stop();
        }
    }
}
