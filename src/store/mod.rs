//! The embedded store.

mod kinds;
pub mod patch;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use kinds::{KINDS, Kind};
pub use patch::PatchType;
use serde_json::Value;

use crate::api::events::Recorder;
use crate::api::{Address, Api, Failure, Page, Reply, Selector, Watch};
use crate::model::Object;
use crate::net::Cidr;
use crate::sys::Result;
use crate::sys::dirs::Dirs;
use crate::sys::task::Boxed;

/// The annotation that a claim gets when a client deletes it. No writer can set or remove it.
pub const ERASE: &str = "coracle/erase";

/// An object's compact JSON, with its `kind` and `apiVersion`.
pub type Json = Arc<str>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub service_cidr: Cidr,
    pub node_ports: RangeInclusive<u16>,
}

impl Default for Settings {
    fn default() -> Self {
        let service_cidr = Cidr::around(IpAddr::from([10, 96, 0, 0]), 16).unwrap_or_default();
        Self { service_cidr, node_ports: 30000..=32767 }
    }
}

/// What becomes of a field that the kind does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Validation {
    Strict,
    #[default]
    Warn,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub dry_run: bool,
    pub validation: Validation,
}

#[derive(Clone, Copy)]
pub enum Write<'a> {
    /// A POST: to a collection, or to `binding`, `eviction` or `token`.
    Create(&'a Value),
    Replace(&'a Value),
    Patch(PatchType, &'a Value),
    /// With a v1 `DeleteOptions`, or null.
    Delete(&'a Value),
}

#[derive(Debug)]
pub struct Answer {
    /// 200, 201 or 202.
    pub code: u16,
    /// The object, or a `Status` where Kubernetes answers with one.
    pub json: Json,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub items: Vec<Json>,
    pub version: String,
    /// Empty on the last page.
    pub next: String,
}

/// Where a watch begins.
#[derive(Clone, Copy, Debug)]
pub enum Start<'a> {
    /// After this version. Empty or `0` begins with an `ADDED` for everything that exists.
    Version(&'a str),
    /// `sendInitialEvents=true`: everything that exists, and then a bookmark that says so.
    InitialEvents,
    /// `sendInitialEvents=false` with no version.
    Now,
}

#[derive(Debug)]
pub struct Event {
    /// `ADDED`, `MODIFIED`, `DELETED` or `BOOKMARK`.
    pub kind: &'static str,
    pub json: Json,
}

pub struct Follower;

impl Follower {
    /// Fails with 410 once it has fallen too far behind. Dropping the future loses nothing.
    pub async fn next(&self) -> Reply<Event> {
        not_yet()
    }

    /// Completes once the store has given this watcher up, for a caller that is stuck writing to it.
    pub async fn dropped(&self) {}

    /// A `BOOKMARK` for the version reached, unless initial events are still to come.
    pub fn bookmark(&self) -> Option<Event> {
        None
    }
}

/// Where a pod is to be reached. It prints as `10.0.0.5:8080`, or as the bare address.
#[derive(Debug, PartialEq, Eq)]
pub struct Location {
    pub https: bool,
    pub ip: IpAddr,
    pub port: Option<u16>,
}

#[derive(Clone)]
pub struct Store;

fn not_yet<T>() -> Reply<T> {
    Err(Failure::new(503, "the store is not ready"))
}

impl Store {
    pub async fn open(_dirs: &Dirs, _settings: Settings, _events: Recorder) -> Result<Self> {
        Ok(Self)
    }

    /// An object, or its `status`, `scale` or `ephemeralcontainers`.
    pub fn read(&self, _at: &Address) -> Reply<Json> {
        not_yet()
    }

    /// One page of at most `limit` objects, or all if it is 0. `next` is empty for the first.
    pub fn select(&self, _at: &Address, _selector: &Selector, _limit: usize, _next: &str) -> Reply<Listing> {
        not_yet()
    }

    pub fn follow(&self, _at: &Address, _selector: &Selector, _start: Start) -> Reply<Follower> {
        not_yet()
    }

    /// A client's write, which is on disk before it is answered.
    pub async fn write(&self, _at: &Address, _write: Write<'_>, _options: Options) -> Reply<Answer> {
        not_yet()
    }

    /// A client's deletion of all that the selector matches. `how` is a v1 `DeleteOptions`, or null.
    pub async fn delete_collection(&self, _at: &Address, _: &Selector, _how: &Value, _: Options) -> Reply<Listing> {
        not_yet()
    }

    /// `id` is `name`, `name:port` or `scheme:name:port`.
    pub fn locate(&self, _namespace: &str, _id: &str) -> Reply<Location> {
        not_yet()
    }
}

impl Api for Store {
    fn get<'a>(&'a self, _: &'a Address) -> Boxed<'a, Reply<Object>> {
        Box::pin(async { not_yet() })
    }
    fn list<'a>(&'a self, _: &'a Address, _: &'a Selector, _: &'a str) -> Boxed<'a, Reply<Page>> {
        Box::pin(async { not_yet() })
    }
    fn watch(&self, _: &Address, _: &Selector, _: &str) -> Reply<Watch> {
        not_yet()
    }
    fn create<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        Box::pin(async { not_yet() })
    }
    fn update<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        Box::pin(async { not_yet() })
    }
    fn patch<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        Box::pin(async { not_yet() })
    }
    fn delete<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<()>> {
        Box::pin(async { not_yet() })
    }
}
