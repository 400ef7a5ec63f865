//! Recent changes, in one log that every watcher reads at its own pace. A watcher has no buffer of its own.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use super::{Json, KINDS, Kind};
use crate::sys::bell::Bell;

/// Kept for watches and pages that are yet to be asked for.
const REPLAY_BYTES: usize = 384 << 10;
/// Kept while a watcher has yet to read it. One that falls further behind is dropped.
const BACKLOG_BYTES: usize = 4 << 20;
const RECORD_OVERHEAD: usize = 128;

pub struct Record {
    pub version: u64,
    pub kind: &'static Kind,
    pub key: Box<str>,
    pub old: Option<Json>,
    /// For a removal, the last state.
    pub new: Json,
    pub removes: bool,
}

impl Record {
    /// What forgetting it frees. Unless it was removed, `new` is also the live object or a later record's `old`.
    fn bytes(&self) -> usize {
        let texts = self.old.as_ref().map_or(0, |old| old.len()) + if self.removes { self.new.len() } else { 0 };
        RECORD_OVERHEAD + self.key.len() + texts
    }
}

pub struct Cursor {
    pub kind: &'static Kind,
    /// It has read everything up to this version.
    pub after: Cell<u64>,
    pub changed: Bell,
    /// Closed once a record that it had not read is forgotten.
    pub dropped: Bell,
}

pub struct History {
    records: VecDeque<Record>,
    bytes: usize,
    /// For each kind, the newest version that is not here, so that a busy kind costs a quiet one nothing.
    forgotten: [u64; KINDS.len()],
    cursors: Vec<Weak<Cursor>>,
}

impl History {
    pub fn new(version: u64) -> Self {
        Self { records: VecDeque::new(), bytes: 0, forgotten: [version; KINDS.len()], cursors: Vec::new() }
    }

    /// The kind's changes after `version`, oldest first, if they are all still here.
    pub fn since(&self, kind: &'static Kind, version: u64) -> Option<impl DoubleEndedIterator<Item = &Record>> {
        let later = self.records.range(self.records.partition_point(|record| record.version <= version)..);
        (self.forgotten[kind.index()] <= version).then(|| later.filter(|record| record.kind.is(kind.resource)))
    }

    pub fn cursor(&mut self, kind: &'static Kind, after: u64) -> Rc<Cursor> {
        let cursor = Rc::new(Cursor { kind, after: after.into(), changed: Bell::default(), dropped: Bell::default() });
        self.cursors.retain(|cursor| cursor.strong_count() > 0);
        self.cursors.push(Rc::downgrade(&cursor));
        cursor
    }

    pub fn record(&mut self, record: Record) {
        self.yet_to_read(&record).for_each(|cursor| cursor.changed.ring());
        self.bytes += record.bytes();
        self.records.push_back(record);
        self.trim();
    }

    fn yet_to_read(&self, record: &Record) -> impl Iterator<Item = Rc<Cursor>> {
        let (forgotten, kind, version) = (self.forgotten[record.kind.index()], record.kind, record.version);
        let cursors = self.cursors.iter().filter_map(Weak::upgrade);
        cursors
            .filter(move |cursor| cursor.kind.is(kind.resource) && (forgotten..version).contains(&cursor.after.get()))
    }

    pub fn trim(&mut self) {
        while let Some(oldest) = self.records.front().filter(|_| self.bytes > REPLAY_BYTES) {
            for cursor in self.yet_to_read(oldest) {
                if self.bytes <= BACKLOG_BYTES {
                    return;
                }
                cursor.dropped.close();
            }
            self.bytes -= oldest.bytes();
            self.forgotten[oldest.kind.index()] = oldest.version;
            self.records.pop_front();
        }
        if self.records.capacity() > 4 * self.records.len() {
            self.records.shrink_to_fit();
        }
    }
}
