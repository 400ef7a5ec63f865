//! Frees room by removing images that a registry can supply again, least recently used first.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::store::is_recent;
use super::{Images, Reference};
use crate::sys::clock::Uptime;
use crate::sys::{Result, lock};

/// When each name was last in use. It is not stored, so that using an image writes nothing.
pub type Uses = Mutex<BTreeMap<String, Uptime>>;

impl Images {
    /// `name` is that of an `Image`.
    pub fn note_use(&self, name: &str) {
        lock(&self.0.uses).insert(name.to_owned(), Uptime::now());
    }

    /// Whether a pull has run out of room since this was last asked.
    pub fn take_lack_of_room(&self) -> bool {
        self.0.limits.lacked_room.swap(false, Ordering::Relaxed)
    }

    /// Removes one image and returns its name, or `None` if all are imported, `wanted`, or newer than `min_age`.
    pub fn collect_one(&self, wanted: &[String], min_age: Duration) -> Result<Option<String>> {
        let store = &self.0.store;
        let wanted: Vec<Reference> = wanted.iter().filter_map(|name| Reference::parse(name).ok()).collect();
        let records = store.list()?;
        // By id, since removing a second name of an image that stays would free nothing.
        let mut spared: Vec<_> = records.iter().filter(|it| !it.pulled).map(|it| it.id.clone()).collect();
        for name in &wanted {
            spared.extend(store.find(name)?.map(|record| record.id));
        }
        let uses = lock(&self.0.uses).clone();
        let unwanted = records.iter().filter(|record| !spared.contains(&record.id)).filter_map(|record| {
            let stored = store.stored_at(&record.name);
            (!is_recent(stored.0, min_age)).then(|| ((uses.get(&record.name.to_string()), stored), &record.name))
        });
        let oldest = unwanted.min_by_key(|(order, _)| *order).map(|(_, name)| name);
        let abandoned = store.abandon_pulls(&wanted, min_age)?;
        if let Some(name) = oldest {
            store.remove(name)?;
            lock(&self.0.uses).remove(&name.to_string());
        }
        if abandoned || oldest.is_some() {
            store.sweep(&self.job(Box::new(|_| {})))?;
        }
        Ok(oldest.map(Reference::to_string))
    }
}
