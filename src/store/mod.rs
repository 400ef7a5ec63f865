//! The embedded store: the objects of a standalone node, with the API server's rules for changing them.
//!
//! A write is a pure `plan` and then a `commit`. Reads, lists and watches never leave RAM.

mod commit;
mod disk;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod history;
mod kinds;
mod local;
mod locate;
mod open;
pub mod patch;
mod plan;
mod refuse;
mod select;
mod state;
#[cfg(test)]
pub mod tests;
mod tree;
mod watch;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

pub use kinds::{KINDS, Kind};
pub use locate::Location;
pub use patch::PatchType;
use plan::{Origin, Request};
use serde_json::Value;
pub use watch::{Event, Follower, Start};

use crate::api::{self, Address, Failure, Reply, Selector};
use crate::net::Cidr;
use crate::sys::bell::Bell;
use crate::sys::task::Boxed;
use crate::sys::{Error, Result};

/// The annotation that a claim gets when a client deletes it. No writer can set or remove it.
pub const ERASE: &str = "coracle/erase";

/// An object's compact JSON, with its `kind` and `apiVersion`.
pub type Json = Arc<str>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub service_cidr: Cidr,
    pub node_ports: RangeInclusive<u16>,
}

impl Settings {
    pub fn set_service_cidr(&mut self, range: Cidr) -> Result<()> {
        if !range.network().is_ipv4() || !(8..=28).contains(&range.prefix()) {
            return Err(Error::new("Services need an IPv4 range from /8 to /28").remedy("Write it like 10.96.0.0/16."));
        }
        self.service_cidr = range;
        Ok(())
    }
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

#[derive(Clone)]
pub struct Store(Rc<Shared>);

struct Shared {
    settings: Settings,
    folder: PathBuf,
    state: RefCell<state::State>,
    /// Versions stay below this.
    ceiling: Cell<u64>,
    /// Whether the disk knows of the ceiling.
    is_reserved: Cell<bool>,
    /// Rung while nobody has the turn to write to disk.
    turn: Bell,
    flight: RefCell<Option<commit::Flight>>,
    /// Stands in for a slow disk: each write to it first waits for a message.
    #[cfg(test)]
    gate: RefCell<Option<async_channel::Receiver<()>>>,
}

impl Store {
    /// An object, or its `status`, `scale` or `ephemeralcontainers`.
    pub fn read(&self, at: &Address) -> Reply<Json> {
        let (kind, name, state) = (Kind::at(at)?, at.name.as_deref().unwrap_or(""), self.0.state.borrow());
        let entry = state.entry(kind, &state::key(&at.namespace, name));
        let json = entry.map(|entry| &entry.json).ok_or_else(|| refuse::not_found(at.resource, name));
        match at.subresource {
            "" | "status" | "ephemeralcontainers" => json.cloned(),
            "scale" => Ok(plan::scale_of(&tree::parse(json?)).to_string().into()),
            _ => Err(plan::not_allowed(at)),
        }
    }

    /// One page of at most `limit` objects, or all if it is 0. `next` is empty for the first.
    pub fn select(&self, at: &Address, selector: &Selector, limit: usize, next: &str) -> Reply<Listing> {
        select::page(&self.0.state.borrow(), &select::Filter::new(at, selector)?, limit, next)
    }

    /// A client's write, which is on disk before it is answered. Dropping the future makes all of it or none.
    pub async fn write(&self, at: &Address, write: Write<'_>, options: Options) -> Reply<Answer> {
        self.carry_out(Request { at, write, options, origin: Origin::Client }).await
    }

    fn carry_out<'a>(&'a self, request: Request<'a>) -> Boxed<'a, Reply<Answer>> {
        Box::pin(async move {
            let answer = self.submit(&request).await?;
            let is_furniture = match request.at.name.as_deref() {
                Some("kubernetes") => *request.at.resource == api::SERVICES,
                Some("kube-node-lease") => *request.at.resource == api::NAMESPACES,
                _ => false,
            };
            if is_furniture {
                self.furnish().await;
            }
            Ok(answer)
        })
    }

    /// A client's deletion of all that the selector matches. `how` is a v1 `DeleteOptions`, or null.
    pub async fn delete_collection(
        &self,
        at: &Address,
        selector: &Selector,
        how: &Value,
        options: Options,
    ) -> Reply<Listing> {
        if *at.resource == api::NAMESPACES || (Kind::at(at)?.namespaced && at.namespace.is_empty()) {
            return Err(plan::not_allowed(at));
        }
        let listing = self.select(at, selector, 0, "")?;
        for json in &listing.items {
            let one = at.resource.named(&at.namespace, tree::text(&tree::parse(json), "metadata.name"));
            match self.write(&one, Write::Delete(how), options).await {
                Ok(_) | Err(Failure { code: Failure::NOT_FOUND, .. }) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(listing)
    }
}
