//! What the server holds of this node's pods, and which write each of them needs next.
//!
//! No I/O and no clock. A write is worked out only when it can be sent, so it carries the newest status.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{mirror, status_patch};
use crate::api::{Address, Failure, PODS, Reply, Retry};
use crate::model::{CONFIG_MIRROR, FromJson, Object, ObjectMeta, Phase, Pod, PodStatus};
use crate::node::PodView;
use crate::sys::clock::Uptime;

/// One fewer than the client's threads, so that starting pods can always fetch what they need.
const MAX_WRITES: usize = 3;
/// Most pods are running by then, and cost the server one write in place of two.
const PENDING_HOLD: Duration = Duration::from_secs(1);
/// A terminating pod that the node has not taken up by then is one that it could not read.
const UNCLAIMED_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Ledger {
    /// By full name.
    slots: BTreeMap<String, Slot>,
    listed: bool,
    /// Some new pod's status is being held back.
    holding: bool,
    /// The node's side as of the last review, so that the next costs only what has changed.
    views: Vec<PodView>,
    seen_all: bool,
    registered: bool,
}

#[derive(Default)]
struct Slot {
    served: Option<Served>,
    /// The node's pods of this name.
    views: Vec<PodView>,
    /// It needed nothing, and neither side has changed since.
    idle: bool,
    writing: bool,
    retry: Retry,
    resume: Uptime,
}

struct Served {
    at: Address,
    uid: String,
    version: Option<u64>,
    mirror_of: Option<String>,
    status: PodStatus,
    /// The node's status that needs no further write, although the server may have stored it in other words.
    settled: Option<Rc<PodStatus>>,
    first_seen: Uptime,
    terminating_since: Option<Uptime>,
    /// Finalizers may keep it for a long time yet.
    deleted: bool,
}

pub struct Write {
    slot: String,
    pub at: Address,
    /// Of the pod that the write is meant for. Empty for a new mirror.
    pub uid: String,
    pub action: Action,
}

pub enum Action {
    Status { own: Rc<PodStatus>, patch: Value },
    Delete,
    Mirror(Arc<Pod>),
}

/// What the node has.
pub struct Local<'a> {
    pub views: &'a [PodView],
    pub seen_all: bool,
    /// A mirror needs the Node as its owner.
    pub registered: bool,
}

enum Need {
    Nothing,
    Until(Uptime),
    Write(Action),
}

impl Ledger {
    /// Forgets what a whole list lacks. `seen` must follow for each of its pods.
    pub fn listed(&mut self, pods: &[Object]) {
        self.listed = true;
        for slot in self.slots.values_mut() {
            slot.served.take_if(|served| {
                // Versions go back when a server is restored from a backup.
                served.version = None;
                !pods.iter().any(|pod| pod.metadata.uid == served.uid)
            });
            (slot.resume, slot.idle) = (Uptime::default(), false);
        }
    }

    pub fn seen(&mut self, metadata: &ObjectMeta, status: &Value, now: Uptime) {
        let slot = self.slots.entry(metadata.full_name()).or_default();
        let version = metadata.resource_version.parse().ok();
        // The watch lags behind the answers to our own writes.
        if version.is_some() && slot.served.as_ref().is_some_and(|served| served.version > version) {
            return;
        }
        slot.idle = false;
        slot.served.take_if(|served| served.uid != metadata.uid);
        let served = slot.served.get_or_insert_with(|| Served {
            at: PODS.named(&metadata.namespace, &metadata.name),
            uid: metadata.uid.clone(),
            version,
            mirror_of: metadata.annotations.get(CONFIG_MIRROR).cloned(),
            status: PodStatus::default(),
            settled: None,
            first_seen: now,
            terminating_since: None,
            deleted: false,
        });
        let status =
            PodStatus::read(status).or_else(|_| PodStatus::read(&status_patch::readable(status))).unwrap_or_default();
        if served.status != status {
            (served.status, served.settled) = (status, None);
        }
        served.version = version;
        served.terminating_since = metadata.deletion_timestamp.map(|_| served.terminating_since.unwrap_or(now));
    }

    pub fn gone(&mut self, metadata: &ObjectMeta) {
        if let Some(slot) = self.slots.get_mut(&metadata.full_name()) {
            slot.idle = false;
            slot.served.take_if(|served| served.uid == metadata.uid);
        }
    }

    /// The writes to start now, each to be reported to `finished`, and when to ask again if nothing changes.
    pub fn review(&mut self, local: &Local, now: Uptime) -> (Vec<Write>, Option<Uptime>) {
        let (mut writes, mut next) = (Vec::new(), None::<Uptime>);
        if !self.listed {
            return (writes, next);
        }
        self.take_in(local);
        let mut room = MAX_WRITES.saturating_sub(self.slots.values().filter(|slot| slot.writing).count());
        self.holding = false;
        for (name, slot) in self.slots.iter_mut().filter(|(_, slot)| !slot.writing && !slot.idle) {
            if room == 0 {
                break;
            }
            let views = &slot.views;
            let need = match &mut slot.served {
                _ if now < slot.resume => Need::Until(slot.resume),
                Some(served) => served.need(views, local.seen_all, now),
                None => {
                    let wanted = views.iter().find(|view| local.registered && view.pod.is_static());
                    wanted.map_or(Need::Nothing, |view| Need::Write(Action::Mirror(view.pod.clone())))
                }
            };
            match need {
                Need::Nothing => slot.idle = true,
                Need::Until(time) => {
                    self.holding |= slot.served.as_ref().is_some_and(|served| now < served.first_seen + PENDING_HOLD);
                    next = Some(next.map_or(time, |next| next.min(time)));
                }
                Need::Write(action) => {
                    let (at, uid) = match (&slot.served, &action) {
                        (Some(served), _) => (served.at.clone(), served.uid.clone()),
                        (None, Action::Mirror(pod)) => {
                            (PODS.named(&pod.metadata.namespace, &pod.metadata.name), String::new())
                        }
                        (None, _) => continue,
                    };
                    (slot.writing, room) = (true, room - 1);
                    writes.push(Write { slot: name.clone(), at, uid, action });
                }
            }
        }
        (writes, next)
    }

    /// Brings each slot's views up to date, and drops the slots that neither side has a pod for.
    fn take_in(&mut self, local: &Local) {
        let (old, new) = (&self.views[..], local.views);
        let same_first = old.iter().zip(new).take_while(|(old, new)| old.is_same(new)).count();
        let (old, new) = (&old[same_first..], &new[same_first..]);
        let same_last = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old.is_same(new)).count();
        let (old, new) = (&old[..old.len() - same_last], &new[..new.len() - same_last]);
        for view in old {
            let slot = self.slots.entry(view.pod.full_name()).or_default();
            slot.views.retain(|kept| !kept.is_same(view));
            slot.idle = false;
        }
        for view in new {
            let slot = self.slots.entry(view.pod.full_name()).or_default();
            slot.views.reserve_exact(1);
            slot.views.push(view.clone());
            slot.idle = false;
        }
        self.views.splice(same_first..same_first + old.len(), new.iter().cloned());
        if (self.seen_all, self.registered) != (local.seen_all, local.registered) {
            (self.seen_all, self.registered) = (local.seen_all, local.registered);
            self.slots.values_mut().for_each(|slot| slot.idle = false);
        }
        self.slots.retain(|_, slot| slot.served.is_some() || slot.writing || !slot.views.is_empty());
    }

    /// `reply` holds the pod as the write left it, unless that was a deletion.
    pub fn finished(&mut self, write: Write, reply: Reply<Option<Object>>, now: Uptime) {
        let known = |slot: &Slot| slot.served.as_ref().is_some_and(|served| served.uid == write.uid);
        // A pod that has gone meanwhile must not come back.
        if let Ok(Some(pod)) = &reply
            && (write.uid.is_empty() || self.slots.get(&write.slot).is_some_and(known))
        {
            self.seen(&pod.metadata, &pod.to_value()["status"], now);
        }
        let Some(slot) = self.slots.get_mut(&write.slot) else { return };
        (slot.writing, slot.idle) = (false, false);
        let to = match write.action {
            Action::Status { .. } => format!("write the status of {}", write.at),
            Action::Delete => format!("delete {}", write.at),
            Action::Mirror(_) => format!("create the mirror {}", write.at),
        };
        let served = slot.served.as_mut().filter(|served| served.uid == write.uid);
        match (reply, write.action, served) {
            (Ok(pod), Action::Status { own, .. }, Some(served)) => {
                if pod.is_some_and(|pod| pod.metadata.resource_version.parse().ok() == served.version) {
                    served.settled = Some(own);
                }
            }
            (Ok(_), Action::Delete, Some(served)) => served.deleted = true,
            (Ok(_), ..) | (Err(_), Action::Status { .. } | Action::Delete, None) => {}
            (Err(Failure { code: Failure::NOT_FOUND, .. }), _, Some(_)) => slot.served = None,
            // The same status would be refused again, and must not keep a terminating pod for ever.
            (Err(failure @ Failure { code: Failure::INVALID, .. }), Action::Status { own, .. }, Some(served)) => {
                log::warn!("{}", crate::sys::printable(&format!("cannot {to}: {failure}")));
                served.settled = Some(own);
            }
            (Err(failure), ..) => return slot.resume = now + slot.retry.failed(&to, &failure),
        }
        slot.retry.succeeded(&to);
    }

    pub fn is_writing(&self) -> bool {
        self.slots.values().any(|slot| slot.writing)
    }

    /// Whether the last review found nothing to write.
    pub fn is_caught_up(&self) -> bool {
        self.listed && !self.is_writing()
    }

    pub fn is_holding(&self) -> bool {
        self.holding
    }
}

impl Served {
    /// `views` are the node's pods of this name.
    fn need(&mut self, views: &[PodView], seen_all: bool, now: Uptime) -> Need {
        if self.deleted {
            return Need::Nothing;
        }
        let own = views.iter().find(|view| match &self.mirror_of {
            Some(hash) => view.pod.is_static() && mirror::hash(&view.pod) == *hash,
            None => !view.pod.is_static() && view.pod.metadata.uid == self.uid,
        });
        let delete = Need::Write(Action::Delete);
        match (own, self.mirror_of.is_some(), self.terminating_since) {
            (_, true, Some(_)) => delete,
            (None, true, None) if seen_all || views.iter().any(|view| view.pod.is_static()) => delete,
            (None, false, Some(since)) if seen_all && now >= since + UNCLAIMED_WAIT => delete,
            (None, false, Some(since)) if seen_all => Need::Until(since + UNCLAIMED_WAIT),
            (None, ..) => Need::Nothing,
            (Some(view), _, terminating) => match self.status_need(&view.status, now) {
                Need::Nothing if terminating.is_some() && view.runtime.released => delete,
                need => need,
            },
        }
    }

    fn status_need(&mut self, own: &Rc<PodStatus>, now: Uptime) -> Need {
        if self.settled.as_ref().is_some_and(|settled| Rc::ptr_eq(settled, own)) {
            return Need::Nothing;
        }
        if own.phase == Phase::Pending && now < self.first_seen + PENDING_HOLD {
            return Need::Until(self.first_seen + PENDING_HOLD);
        }
        // Controllers have already acted on a final phase, whoever wrote it. A mirror only reflects its pod.
        let revives = self.mirror_of.is_none() && self.status.phase.is_terminal() && own.phase != self.status.phase;
        match status_patch::between(&self.status, own).filter(|_| !revives) {
            Some(patch) => Need::Write(Action::Status { own: own.clone(), patch }),
            None => {
                self.settled = Some(own.clone());
                Need::Nothing
            }
        }
    }
}

#[cfg(test)]
mod tests;
