//! Where pods come from: named sources send changes, and one consumer gets them merged and in order.

pub mod apply;
pub mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod last_good;
mod merge;
pub mod replaced;
mod static_pod;
#[cfg(test)]
mod testing;
pub mod url;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use async_channel::{Receiver, Sender};
use smol::lock::{Semaphore, SemaphoreGuardArc};

use self::merge::Merge;
pub use self::merge::{Message, Mode, Op};
use crate::api::events::{Recorder, Subject};
use crate::model::Pod;
use crate::sys::clock::Timestamp;

/// How many inputs may await the consumer before sources have to wait.
const QUEUE: usize = 50;
const FAILED_VALIDATION: &str = "FailedValidation";

/// The messages that one input caused. There is always at least one.
#[derive(Debug)]
pub struct Batch {
    pub messages: Vec<Message>,
    /// With this batch, every source has sent its whole list. Until then a missing pod proves nothing.
    pub seen_all: bool,
}

#[derive(Clone)]
pub struct Config(Rc<Shared>);

type Queued = (Batch, Option<SemaphoreGuardArc>);

struct Shared {
    merge: RefCell<Merge>,
    events: Recorder,
    /// `room` bounds the queue. A source waits for it before it touches the state, so nobody waits on a source.
    queue: (Sender<Queued>, Receiver<Queued>),
    room: Arc<Semaphore>,
}

impl Config {
    pub fn new(mode: Mode, events: Recorder) -> Self {
        let (merge, room) = (RefCell::new(Merge::new(mode)), Arc::new(Semaphore::new(QUEUE)));
        Self(Rc::new(Shared { merge, events, queue: async_channel::unbounded(), room }))
    }

    /// Register every source before starting any, or `seen_all` comes too early.
    pub fn source(&self, name: &'static str) -> Source {
        self.0.merge.borrow_mut().register(name);
        Source { name, shared: self.0.clone(), gate: None }
    }

    /// Dropping the future loses nothing.
    pub async fn next(&self) -> Batch {
        match self.0.queue.1.recv().await {
            Ok((batch, _room)) => batch,
            Err(_) => unreachable!("the queue's sender lives as long as its receiver"),
        }
    }

    /// Queues a `Set` of every pod, from source `*`. It never waits, so the consumer may call it.
    #[cfg_attr(not(test), expect(dead_code, reason = "the node consumes only incremental messages"))]
    pub fn sync(&self) {
        let snapshot = self.0.merge.borrow().snapshot("*");
        self.0.push(vec![snapshot], None);
    }
}

impl Shared {
    fn push(&self, messages: Vec<Message>, room: Option<SemaphoreGuardArc>) {
        if !messages.is_empty() {
            let _ = self.queue.0.try_send((Batch { messages, seen_all: self.merge.borrow().seen_all() }, room));
        }
    }
}

#[derive(Clone)]
pub struct Source {
    name: &'static str,
    shared: Rc<Shared>,
    gate: Option<Sender<Input>>,
}

type Input = (Op, Vec<Arc<Pod>>);

impl Source {
    /// A source that sends to the receiver in place of the merge. Whoever reads that decides what to send to this one.
    pub fn diverted(&self) -> (Self, Receiver<Input>) {
        let (gate, inputs) = async_channel::bounded(1);
        (Self { gate: Some(gate), ..self.clone() }, inputs)
    }

    /// Waits while the consumer is behind. A dropped future has sent nothing.
    pub async fn send(&self, op: Op, pods: Vec<Arc<Pod>>) {
        if let Some(gate) = &self.gate {
            return drop(gate.send((op, pods)).await);
        }
        let room = self.shared.room.acquire_arc().await;
        let outcome = self.shared.merge.borrow_mut().apply(self.name, op, pods, Timestamp::now());
        for (pod, message) in outcome.skipped {
            self.shared.events.warning(&Subject::pod(&pod), FAILED_VALIDATION, message);
        }
        self.shared.push(outcome.messages, Some(room));
    }

    /// Swaps a static pod that was sent for the merge's stamped copy, so that RAM holds only one.
    fn share(&self, pod: &mut Arc<Pod>) {
        if let Some(stored) = self.shared.merge.borrow().stored_copy(self.name, pod) {
            *pod = stored.clone();
        }
    }
}

#[cfg(test)]
mod tests {
    use smol::future::{block_on, poll_once};

    use super::testing::{pod, show, warnings};
    use super::*;

    #[test]
    fn a_slow_consumer_holds_up_sources_but_loses_nothing_and_can_still_sync() {
        let config = Config::new(Mode::Incremental, Recorder::new("n"));
        let source = config.source("api");
        let send = |n: usize| source.send(Op::Add, vec![pod(&format!("p{n}"), |_| {})]);
        (0..QUEUE).for_each(|n| block_on(send(n)));
        assert!(block_on(poll_once(send(99))).is_none());
        config.sync();

        assert_eq!(show(&block_on(config.next()).messages), "Add api [p0]");
        block_on(send(QUEUE));
        for n in 1..QUEUE {
            assert_eq!(show(&block_on(config.next()).messages), format!("Add api [p{n}]"));
        }
        let sync = block_on(config.next()).messages.remove(0);
        assert_eq!((sync.op, sync.source, sync.pods.len()), (Op::Set, "*", QUEUE));
        assert_eq!(show(&block_on(config.next()).messages), format!("Add api [p{QUEUE}]"));
        assert!(block_on(poll_once(config.next())).is_none());
    }

    #[test]
    fn sync_gives_every_sources_pods_in_any_mode() {
        for mode in [Mode::Incremental, Mode::SnapshotAndUpdates, Mode::Snapshot] {
            let config = Config::new(mode, Recorder::new("n"));
            for (source, name) in [("file", "a"), ("api", "b")] {
                block_on(config.source(source).send(Op::Set, vec![pod(name, |_| {})]));
                block_on(config.next());
            }
            config.sync();
            assert_eq!(show(&block_on(config.next()).messages), "Set * [b a]", "{mode:?}");
        }
    }

    #[test]
    fn seen_all_comes_with_the_batch_that_makes_it_true_and_skips_are_events() {
        let events = Recorder::new("n");
        let config = Config::new(Mode::Incremental, events.clone());
        let (file, api) = (config.source("file"), config.source("api"));
        block_on(file.send(Op::Set, vec![pod("a", |_| {}), pod("a", |_| {})]));
        block_on(api.send(Op::Set, Vec::new()));
        assert_eq!([block_on(config.next()).seen_all, block_on(config.next()).seen_all], [false, true]);
        assert_eq!(
            warnings(&events),
            ["FailedValidation: pod a.default from source file is ignored: an earlier pod has the same name"]
        );
    }
}
