//! What the workload controllers share: an owner is synced when it or a child changes, claims its children, and
//! does not act again until the cache shows what it last did.
//!
//! The owner is read from the API at each sync, so only the children can be stale.

pub mod editor;
mod member;
mod status;
pub mod template;
mod timers;
mod turn;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

pub use member::{Member, count, ranked, rising};
pub use status::{Condition, Conditions};
pub use timers::{MAX_ARREARS, Timers, is_believable};
pub use turn::Turn;

use super::{Cache, Context, Queue, key};
use crate::api::{Failure, Reply, Resource};
use crate::model::{FromJson, IntOrString, LabelSelector, Object, ObjectMeta, OwnerReference};
use crate::sys::clock::{ClockWatch, Timestamp, Uptime};
use crate::sys::task::Boxed;

/// The most creates, and the most deletes, of one sync.
pub const BURST: usize = 500;

views! {
    pub struct Strategy {
        kind as "type": String,
        rolling_update: RollingUpdate,
    }

    pub struct RollingUpdate {
        max_surge: IntOrString,
        max_unavailable: IntOrString,
    }
}

pub struct Family {
    pub owner: &'static Resource,
    pub child: &'static Resource,
    /// What events put before a child's name. With none, creating and deleting are not announced.
    pub noun: &'static str,
    /// Put on a child as it is adopted, unless empty.
    pub finalizer: &'static str,
}

pub type Sync<'s> = &'s dyn for<'a> Fn(&'a mut Turn) -> Boxed<'a, Reply<()>>;

#[derive(Clone)]
pub struct Driver {
    pub context: Context,
    pub queue: Queue,
    pub owners: Cache,
    family: &'static Family,
    memories: Rc<RefCell<BTreeMap<String, Rc<Memory>>>>,
}

/// What is known of an owner between syncs. A restart may lose all of it.
#[derive(Default)]
struct Memory {
    uid: String,
    /// Creates that the cache has yet to show.
    creates: Cell<usize>,
    changes: RefCell<Vec<Awaited>>,
    /// When the latest of these was sent.
    sent: Cell<Uptime>,
    timers: Cell<Timers>,
    /// The pods as last read, in order of name.
    members: Cell<Vec<Member>>,
    staging: Cell<Option<editor::Staging>>,
}

/// A change to a child that the cache has yet to show.
struct Awaited {
    key: String,
    uid: String,
    /// The version that a write gave it, or none for a deletion.
    version: Option<u64>,
}

impl Driver {
    pub fn new(context: Context, family: &'static Family) -> Self {
        let (owners, queue) = (context.caches.of(family.owner), Queue::default());
        let wake = queue.clone();
        owners.on_change(Box::new(move |old, new| new.or(old).into_iter().for_each(|it| wake.add(key(&it.metadata)))));
        Self { context, queue, owners, family, memories: Rc::default() }
    }

    /// Has every owner synced when the wall clock is set.
    async fn follow_clock(&self) -> std::io::Result<Infallible> {
        let clock = ClockWatch::new()?;
        loop {
            clock.changed().await?;
            self.owners.all().iter().for_each(|owner| self.queue.add(key(&owner.metadata)));
        }
    }

    /// Like `run`, for a kind whose decisions depend on the date.
    pub async fn run_by_the_clock(&self, sync: Sync<'_>) {
        self.needed().await;
        let follow_clock = async {
            let Err(error) = self.follow_clock().await;
            log::warn!("a {} will be slow to notice a change of the clock: {error}", self.family.owner.kind);
            std::future::pending().await
        };
        smol::future::or(follow_clock, self.run(sync)).await;
    }

    /// Completes once an owner exists. A node that has none of a kind then pays nothing for its controller.
    pub async fn needed(&self) {
        let (sender, seen) = async_channel::bounded::<()>(1);
        self.owners.on_change(Box::new(move |_, _| _ = sender.close()));
        let _ = seen.recv().await;
    }

    pub async fn run(&self, sync: Sync<'_>) {
        self.needed().await;
        self.follow(self.family.child).await;
        self.owners.synced().await;
        self.queue.run(self.family.owner.kind, &|key| Box::pin(self.take_turn(key, sync))).await;
    }

    /// Has a change to an object of this kind wake its owner, or those that might adopt it.
    pub async fn follow(&self, resource: &'static Resource) {
        let Self { queue, owners, family, memories, .. } = self.clone();
        let cache = self.context.caches.of(resource);
        cache.on_change(Box::new(move |old, new| {
            for child in [old, new].into_iter().flatten().map(|child| &child.metadata) {
                let Some(owner) = controller_of(child).filter(|owner| owner.kind == family.owner.kind) else {
                    continue;
                };
                let key = format!("{}/{}", child.namespace, owner.name);
                if let Some(memory) = memories.borrow().get(&key).filter(|memory| memory.uid == owner.uid)
                    && old.is_none()
                    && resource == family.child
                {
                    memory.creates.set(memory.creates.get().saturating_sub(1));
                }
                queue.add(key);
            }
            let Some(orphan) = new.map(|new| &new.metadata).filter(|new| controller_of(new).is_none()) else { return };
            if !old.is_some_and(|old| controller_of(&old.metadata).is_none() && old.metadata.labels == orphan.labels) {
                suitors(&owners, orphan).iter().for_each(|owner| queue.add(key(&owner.metadata)));
            }
        }));
        cache.synced().await;
    }

    async fn take_turn(&self, key: String, sync: Sync<'_>) -> Reply<()> {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        let owner = match self.context.api.get(&self.family.owner.named(namespace, name)).await {
            Err(Failure { code: Failure::NOT_FOUND, .. }) => {
                self.memories.borrow_mut().remove(&key);
                return Ok(());
            }
            found => found?,
        };
        let known = self.memories.borrow().get(&key).filter(|memory| memory.uid == owner.metadata.uid).cloned();
        let memory = known.unwrap_or_else(|| Rc::new(Memory { uid: owner.metadata.uid.clone(), ..Memory::default() }));
        self.memories.borrow_mut().insert(key.clone(), memory.clone());
        let timers = memory.timers.take().advanced(Timestamp::now(), Uptime::now());
        let mut turn = Turn::new(self.clone(), memory.clone(), owner, timers);
        let outcome = sync(&mut turn).await;
        if let Some(alarm) = turn.timers.alarm() {
            self.queue.add_at(key, alarm);
        }
        memory.timers.set(turn.timers);
        outcome
    }
}

pub fn controller_of(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().find(|owner| owner.controller)
}

pub fn is_owned_by(metadata: &ObjectMeta, uid: &str) -> bool {
    controller_of(metadata).is_some_and(|owner| owner.uid == uid)
}

/// The owners that would adopt the orphan, in order of name.
fn suitors(owners: &Cache, orphan: &ObjectMeta) -> Vec<Rc<Object>> {
    let mut owners = owners.within(&orphan.namespace);
    owners.retain(|owner| {
        let selector = LabelSelector::read(&owner.to_value()["spec"]["selector"]).unwrap_or_default();
        owner.metadata.deletion_timestamp.is_none() && !selector.is_empty() && selector.matches(&orphan.labels)
    });
    owners
}

/// A count, or a percentage of `total`.
pub fn portion(amount: &IntOrString, total: i64, round_up: bool) -> i64 {
    match amount {
        IntOrString::Int(count) => i64::from(*count).max(0),
        IntOrString::String(text) => {
            let percent = text.strip_suffix('%').and_then(|number| number.parse::<u32>().ok()).unwrap_or(0);
            total.saturating_mul(percent.into()).saturating_add(if round_up { 99 } else { 0 }) / 100
        }
    }
}

/// A count from the API as a length. A negative one is zero.
pub fn length(count: i64) -> usize {
    usize::try_from(count.max(0)).unwrap_or(usize::MAX)
}
