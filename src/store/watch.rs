//! A watch: a place in the history, and a filter.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::history::{Cursor, Record};
use super::select::{self, Filter};
use super::{Json, Store, refuse, state, tree};
use crate::api::{Address, Reply, Selector};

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

pub struct Follower {
    store: Store,
    filter: Filter,
    cursor: Rc<Cursor>,
    initial: RefCell<std::vec::IntoIter<Json>>,
    owes_bookmark: Cell<bool>,
}

impl Store {
    pub fn follow(&self, at: &Address, selector: &Selector, start: Start) -> Reply<Follower> {
        let (filter, mut state) = (Filter::new(at, selector)?, self.0.state.borrow_mut());
        let (initial, after) = match start {
            Start::Version("" | "0") | Start::InitialEvents => {
                (select::page(&state, &filter, 0, "")?.items, state.version)
            }
            Start::Now => (Vec::new(), state.version),
            Start::Version(text) => {
                let malformed = |_| refuse::bad_request(format!("{text:?} is not a resource version"));
                (Vec::new(), text.parse().map_err(malformed)?)
            }
        };
        // A version from the future is from a state folder that has since been replaced.
        if after > state.version || state.history.since(filter.kind, after).is_none() {
            return Err(refuse::expired(after));
        }
        Ok(Follower {
            store: self.clone(),
            cursor: state.history.cursor(filter.kind, after),
            filter,
            initial: initial.into_iter().into(),
            owes_bookmark: matches!(start, Start::InitialEvents).into(),
        })
    }
}

impl Follower {
    /// Fails with 410 once it has fallen too far behind. Dropping the future loses nothing.
    pub async fn next(&self) -> Reply<Event> {
        loop {
            if let Some(event) = self.ready()? {
                return Ok(event);
            }
            self.cursor.changed.rung().await;
        }
    }

    pub(super) fn ready(&self) -> Reply<Option<Event>> {
        if let Some(json) = self.initial.borrow_mut().next() {
            return Ok(Some(Event { kind: "ADDED", json }));
        }
        self.initial.take();
        let after = &self.cursor.after;
        if self.owes_bookmark.take() {
            return Ok(Some(
                self.mark(r#"{"metadata":{"annotations":{"k8s.io/initial-events-end":"true"}}}"#, after.get()),
            ));
        }
        let mut state = self.store.0.state.borrow_mut();
        for record in state.history.since(self.filter.kind, after.get()).ok_or_else(|| refuse::expired(after.get()))? {
            after.set(record.version);
            if let Some(event) = self.event(record) {
                return Ok(Some(event));
            }
        }
        state.history.trim();
        Ok(None)
    }

    fn event(&self, Record { version, key, old, new, removes, .. }: &Record) -> Option<Event> {
        let matched = old.as_ref().filter(|old| self.filter.matches(key, old));
        let (kind, json) = match (matched, !removes && self.filter.matches(key, new)) {
            (None, false) => return None,
            (None, true) => ("ADDED", new.clone()),
            (Some(_), true) => ("MODIFIED", new.clone()),
            (Some(_), false) if *removes => ("DELETED", new.clone()),
            (Some(old), false) => ("DELETED", state::stamp(&mut tree::parse(old), *version)),
        };
        Some(Event { kind, json })
    }

    /// Completes once the store has given this watcher up, for a caller that is stuck writing to it.
    pub async fn dropped(&self) {
        self.cursor.dropped.rung().await;
    }

    /// A `BOOKMARK` for the version reached, unless initial events are still to come.
    pub fn bookmark(&self) -> Option<Event> {
        let (state, after) = (self.store.0.state.borrow(), self.cursor.after.get());
        let is_current = state.history.since(self.filter.kind, after)?.next().is_none();
        let is_past_initial = self.initial.borrow().len() == 0 && !self.owes_bookmark.get();
        is_past_initial.then(|| self.mark("{}", if is_current { state.version } else { after }))
    }

    fn mark(&self, json: &str, version: u64) -> Event {
        let mut object = tree::parse(json);
        tree::set_text(&mut object, "apiVersion", self.filter.kind.resource.api_version);
        tree::set_text(&mut object, "kind", self.filter.kind.resource.kind);
        Event { kind: "BOOKMARK", json: state::stamp(&mut object, version) }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.cursor.after.set(u64::MAX);
        self.store.0.state.borrow_mut().history.trim();
    }
}
