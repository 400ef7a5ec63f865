//! A cluster node's last known pods and what they need, on disk, for a start with no server.
//!
//! RAM holds a checksum of each file, so that a repeated answer costs no I/O, and a copy only until it is written.
//! Nobody waits for a write.

mod file;
mod needs;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use file::{Folder, hash};
pub use needs::{Need, needs, of_object};
use serde_json::Value;
use smol::future::{FutureExt, pending};
use smol::lock::Mutex;

use crate::config::Op;
use crate::model::Pod;
use crate::sys::bell::Bell;
use crate::sys::clock::Uptime;
use crate::sys::pool::DISK;
use crate::sys::tick::next_tick;
use crate::sys::{Error, Result};

/// Writing waits for this long a pause in the changes, so that no flush competes with a pod that is starting.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(5);

pub struct Kept {
    folder: Folder,
    entries: RefCell<Vec<Entry>>,
    /// When the first and the last of the changes that wait were made.
    changes: Cell<Option<(Uptime, Uptime)>>,
    changed: Bell,
    /// A file has one writer.
    writing: Mutex<()>,
    /// The server has not listed the pods to this agent, and gave no verdict when it was last asked.
    is_silent: Cell<bool>,
    /// Closed when that is first so.
    never_silent: Bell,
    /// Something that pods need may be missing or out of date.
    pub doubted: Bell,
}

struct Entry {
    id: u64,
    /// Of the newest contents.
    sum: u64,
    /// Not empty for a pod, and only for a pod.
    needs: Box<[u64]>,
    disk: Disk,
}

#[derive(Clone, PartialEq)]
enum Disk {
    Current,
    Absent(Arc<str>),
    Outdated(Arc<str>),
    /// The file must go at once, and then there may be something to write.
    Wrong(Option<Arc<str>>),
}

impl Entry {
    fn is_gone(&self) -> bool {
        self.disk == Disk::Wrong(None)
    }

    /// Whether anything is left to do about it.
    fn retire(&mut self, is_writing: bool) -> bool {
        let has_file = is_writing || !matches!(self.disk, Disk::Absent(_));
        (self.disk, self.needs) = (Disk::Wrong(None), Box::default());
        has_file
    }
}

fn id_of(need: Need) -> u64 {
    hash(&need.key())
}

fn ids_needed_by(pod: &Pod) -> Box<[u64]> {
    needs(pod).into_iter().map(id_of).collect()
}

fn complain(outcome: Result<()>) {
    if let Err(error) = outcome {
        log::warn!("{}", crate::sys::printable(&format!("the pods kept for an offline start: {error}")));
    }
}

impl Kept {
    /// `owner` stands for the cluster and the node's name. What was kept for any other is erased. It blocks.
    pub fn open(state: &Path, owner: &str) -> Self {
        let (folder, erased) = Folder::open(state, owner);
        let mut entries = Vec::new();
        complain(erased);
        complain(folder.list().map(|ids| {
            for id in ids {
                // A file that cannot be read now still gets an entry, so that it is replaced or removed in time.
                let read = folder.read(id).unwrap_or_else(|_| Some(Default::default()));
                let Some((sum, key, value)) = read else { continue };
                let pod = key.starts_with(&Need::Pod("").key()).then(|| Pod::from_value(&value).ok()).flatten();
                let needs = pod.as_ref().map(ids_needed_by).unwrap_or_default();
                entries.push(Entry { id, sum, needs, disk: Disk::Current });
            }
        }));
        let (changes, changed, is_silent, never_silent, doubted) = Default::default();
        let (entries, writing) = (RefCell::new(entries), Mutex::new(()));
        Self { folder, entries, changes, changed, writing, is_silent, never_silent, doubted }
    }

    /// For a node that keeps nothing. It blocks.
    pub fn erase(state: &Path) {
        complain(file::erase(state, None));
    }

    /// Takes in what the server says of the node's pods, and drops whatever none of them needs.
    pub fn follow(&self, op: Op, pods: &[Arc<Pod>]) {
        let (mut named, mut may_free) = (Vec::new(), op == Op::Set);
        for pod in pods {
            let need = Need::Pod(&pod.metadata.uid);
            named.push(id_of(need));
            may_free |= match needs::of_pod(pod).filter(|_| op != Op::Remove) {
                Some(value) => self.store(need, &value, Some(pod)),
                None => self.forget(need),
            };
        }
        if op == Op::Set {
            self.retain(&|entry| entry.needs.is_empty() || named.contains(&entry.id));
        }
        if may_free {
            let mut needed = vec![id_of(Need::Node)];
            self.entries.borrow().iter().for_each(|entry| needed.extend_from_slice(&entry.needs));
            self.retain(&|entry| !entry.needs.is_empty() || needed.contains(&entry.id));
        }
        self.doubted.ring();
    }

    /// Keeps the server's answer, if a kept pod needs it or an older one is kept. Null says that there is no such object.
    pub fn put(&self, need: Need, value: &Value) {
        let id = id_of(need);
        if need == Need::Node || self.has(need) || self.entries.borrow().iter().any(|entry| entry.needs.contains(&id)) {
            self.store(need, value, None);
        }
    }

    /// Returns whether it replaced other contents.
    fn store(&self, need: Need, value: &Value, pod: Option<&Pod>) -> bool {
        let (id, text) = (id_of(need), file::encode(&need.key(), value));
        let (sum, mut entries) = (hash(&text), self.entries.borrow_mut());
        let at = entries.iter().position(|entry| entry.id == id);
        if at.is_some_and(|at| entries[at].sum == sum && !entries[at].is_gone()) {
            return false;
        }
        let (old, text) = (at.map(|at| entries.swap_remove(at).disk), Arc::from(text));
        let disk = match old {
            None => Disk::Absent(text),
            Some(Disk::Wrong(_)) => Disk::Wrong(Some(text)),
            Some(_) if value.is_null() => Disk::Wrong(Some(text)),
            Some(Disk::Absent(_)) if !self.is_writing() => Disk::Absent(text),
            Some(_) => Disk::Outdated(text),
        };
        entries.push(Entry { id, sum, needs: pod.map(ids_needed_by).unwrap_or_default(), disk });
        self.note_change();
        at.is_some()
    }

    /// Returns whether it was kept.
    pub fn forget(&self, need: Need) -> bool {
        let id = id_of(need);
        self.retain(&|entry| entry.id != id)
    }

    /// Returns whether anything was dropped.
    fn retain(&self, stays: &dyn Fn(&Entry) -> bool) -> bool {
        let mut dropped = false;
        self.entries.borrow_mut().retain_mut(|entry| {
            let goes = !entry.is_gone() && !stays(entry);
            dropped |= goes;
            !goes || entry.retire(self.is_writing())
        });
        if dropped {
            self.changed.ring();
        }
        dropped
    }

    fn is_writing(&self) -> bool {
        self.writing.try_lock().is_none()
    }

    fn note_change(&self) {
        let now = Uptime::now();
        self.changes.set(Some((self.changes.get().map_or(now, |(first, _)| first), now)));
        self.changed.ring();
    }

    pub fn has(&self, need: Need) -> bool {
        let id = id_of(need);
        self.entries.borrow().iter().any(|entry| entry.id == id && !entry.is_gone())
    }

    pub async fn get(&self, need: Need<'_>) -> Option<Value> {
        self.read(id_of(need)).await.filter(|(key, _)| *key == need.key()).map(|(_, value)| value)
    }

    async fn read(&self, id: u64) -> Option<(String, Value)> {
        let disk = self.entries.borrow().iter().find(|entry| entry.id == id)?.disk.clone();
        match disk {
            Disk::Wrong(None) => None,
            Disk::Absent(text) | Disk::Outdated(text) | Disk::Wrong(Some(text)) => file::decode(&text).ok(),
            Disk::Current => {
                let folder = self.folder.clone();
                let found = DISK.run(move || folder.read(id)).await.map_err(|error| complain(Err(error))).ok()?;
                if found.is_none() {
                    self.entries.borrow_mut().retain(|entry| entry.id != id || entry.disk != Disk::Current);
                }
                found.map(|(_, key, value)| (key, value))
            }
        }
    }

    /// For `pod`.
    pub fn pod_ids(&self) -> Vec<u64> {
        self.entries.borrow().iter().filter(|entry| !entry.needs.is_empty()).map(|entry| entry.id).collect()
    }

    pub async fn pod(&self, id: u64) -> Option<Pod> {
        Pod::from_value(&self.read(id).await?.1).ok()
    }

    pub fn set_silent(&self, is_silent: bool) {
        self.is_silent.set(is_silent);
        if is_silent {
            self.never_silent.close();
        }
    }

    /// Ends once the server has been found silent at this start, even if it has answered since.
    pub async fn was_silent(&self) {
        self.never_silent.rung().await;
    }

    /// Ends if the server is silent now, or when it is first found so.
    pub async fn silence(&self) {
        self.was_silent().await;
        if !self.is_silent.get() {
            pending().await
        }
    }

    /// Carries the changes to the disk, and never ends. `failed` hears of the first failure in a row.
    pub async fn write_behind(&self, failed: &dyn Fn(Error)) {
        let mut was_failing = false;
        loop {
            let due = self.changes.get().map(|(first, last)| (last + PAUSE).min(first + MAX_DELAY));
            let is_due = due.is_none_or(|due| due <= Uptime::now());
            let outcome = self.write(is_due).await;
            let is_failing = outcome.is_err();
            if let (Err(error), false) = (outcome, was_failing) {
                failed(error);
            }
            was_failing = is_failing || (was_failing && !is_due);
            let timer = match due {
                Some(due) if !is_due => due.timer(),
                _ if is_failing => next_tick(),
                _ => smol::Timer::never(),
            };
            self.changed.rung().or(async { _ = timer.await }).await;
        }
    }

    /// For an agent that is about to end.
    pub async fn flush(&self) {
        complain(self.write(true).await);
    }

    /// Removes what is wrong and, with `all`, writes what is new. One failure holds up no other file.
    async fn write(&self, all: bool) -> Result<()> {
        let _turn = self.writing.lock().await;
        let (mut outcome, mut failed) = (Ok(()), Vec::new());
        if all {
            self.changes.take();
        }
        while let Some((id, before)) = self.next_to_write(all, &failed) {
            let (folder, text) = match &before {
                Disk::Absent(text) | Disk::Outdated(text) => (self.folder.clone(), Some(text.clone())),
                Disk::Current | Disk::Wrong(_) => (self.folder.clone(), None),
            };
            if let Err(error) = DISK.run(move || folder.write(id, text.as_deref())).await {
                outcome = Err(error);
                failed.push(id);
                continue;
            }
            let mut entries = self.entries.borrow_mut();
            let Some(at) = entries.iter().position(|entry| entry.id == id && entry.disk == before) else { continue };
            match before {
                Disk::Wrong(None) => drop(entries.swap_remove(at)),
                Disk::Wrong(Some(text)) => entries[at].disk = Disk::Absent(text),
                _ => entries[at].disk = Disk::Current,
            }
        }
        outcome
    }

    fn next_to_write(&self, all: bool, failed: &[u64]) -> Option<(u64, Disk)> {
        let entries = self.entries.borrow();
        let mut waiting = entries.iter().filter(|entry| entry.disk != Disk::Current && !failed.contains(&entry.id));
        let wrong = waiting.clone().find(|entry| matches!(entry.disk, Disk::Wrong(_)));
        wrong.or_else(|| waiting.next().filter(|_| all)).map(|entry| (entry.id, entry.disk.clone()))
    }
}
