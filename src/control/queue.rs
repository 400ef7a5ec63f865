//! A controller's work: keys that wait their turn once each, however often they are added.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::api::{Failure, Reply};
use crate::sys::clock::{Uptime, doubled};
use crate::sys::printable;
use crate::sys::task::Boxed;

const FIRST_DELAY: Duration = Duration::from_millis(5);
const MAX_DELAY: Duration = Duration::from_secs(1000);
/// A conflict, or an object that has gone, means a stale cache, and is news only if it lasts this many attempts.
const ROUTINE_FAILURES: u32 = 10;

#[derive(Clone, Default)]
pub struct Queue(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    ready: VecDeque<String>,
    /// Only keys that are ready, waiting or failing.
    entries: BTreeMap<String, Entry>,
    worker: Option<Waker>,
}

#[derive(Default)]
struct Entry {
    is_ready: bool,
    due: Option<Uptime>,
    failures: u32,
    reported: String,
}

impl Queue {
    pub fn add(&self, key: String) {
        let state = &mut *self.0.borrow_mut();
        if !std::mem::replace(&mut state.entries.entry(key.clone()).or_default().is_ready, true) {
            state.ready.push_back(key);
            state.worker.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Has the key synced by `due` at the latest. An earlier sync meets that, so each sync asks anew for what it needs.
    pub fn add_at(&self, key: String, due: Uptime) {
        let state = &mut *self.0.borrow_mut();
        let entry = state.entries.entry(key).or_default();
        entry.due = Some(entry.due.map_or(due, |other| other.min(due)));
        state.worker.take().into_iter().for_each(Waker::wake);
    }

    /// Syncs one key at a time, for ever, and tries a failed one again with back-off. `what` is a noun for the log.
    pub async fn run<'a>(&self, what: &str, sync: &dyn Fn(String) -> Boxed<'a, Reply<()>>) {
        loop {
            let key = self.next().await;
            let outcome = sync(key.clone()).await;
            self.finish(what, key, outcome);
            // The embedded store may answer without ever suspending, and the node shares this thread.
            smol::future::yield_now().await;
        }
    }

    async fn next(&self) -> String {
        let mut timer = smol::Timer::never();
        std::future::poll_fn(|context| {
            loop {
                let now = Uptime::now();
                let (alarm, state) = (self.release(now), &mut *self.0.borrow_mut());
                if let Some(key) = state.ready.pop_front() {
                    let entry = state.entries.entry(key.clone()).or_default();
                    (entry.is_ready, entry.due) = (false, None);
                    return Poll::Ready(key);
                }
                timer = alarm.map_or_else(smol::Timer::never, Uptime::timer);
                if Pin::new(&mut timer).poll(context).is_pending() {
                    state.worker = Some(context.waker().clone());
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// Readies the keys that are due, and tells when the next is.
    fn release(&self, now: Uptime) -> Option<Uptime> {
        let (state, mut alarm) = (&mut *self.0.borrow_mut(), None::<Uptime>);
        for (key, entry) in state.entries.iter_mut().filter(|(_, entry)| !entry.is_ready) {
            match entry.due {
                Some(due) if due <= now => {
                    entry.is_ready = true;
                    state.ready.push_back(key.clone());
                }
                Some(due) => alarm = Some(alarm.map_or(due, |other| other.min(due))),
                None => {}
            }
        }
        alarm
    }

    fn finish(&self, what: &str, key: String, outcome: Reply<()>) {
        let mut state = self.0.borrow_mut();
        let entry = state.entries.entry(key.clone()).or_default();
        let Err(failure) = outcome else {
            (entry.failures, entry.reported) = (0, String::new());
            if !entry.is_ready && entry.due.is_none() {
                state.entries.remove(&key);
            }
            return;
        };
        let is_stale = matches!(failure.code, Failure::CONFLICT | Failure::NOT_FOUND);
        // Messages may differ in a generated name alone, so later ones are left to the times when the delay is long.
        let is_news = entry.reported.is_empty() || entry.failures > ROUTINE_FAILURES;
        if is_news && entry.reported != failure.message && !(is_stale && entry.failures < ROUTINE_FAILURES) {
            let name = key.trim_start_matches('/');
            log::warn!("{}", printable(&format!("cannot sync {what} {name}, and will keep trying: {failure}")));
            entry.reported.clone_from(&failure.message);
        }
        let delay = doubled(FIRST_DELAY, entry.failures, MAX_DELAY).max(failure.retry_after);
        entry.failures = entry.failures.saturating_add(1);
        drop(state);
        self.add_at(key, Uptime::now() + delay);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::task::block_on;

    /// Runs the queue until `sync` has been called `count` times, and gives the keys in order.
    fn drain(queue: &Queue, count: usize, sync: &dyn Fn(&str) -> Reply<()>) -> Vec<String> {
        let (sender, synced) = async_channel::unbounded();
        let work = |key: String| -> Boxed<'_, Reply<()>> {
            let outcome = sync(&key);
            sender.try_send(key).unwrap();
            Box::pin(async { outcome })
        };
        let mut keys = Vec::new();
        block_on(smol::future::or(queue.run("test", &work), async {
            while keys.len() < count {
                keys.push(synced.recv().await.unwrap());
            }
        }));
        keys
    }

    #[test]
    fn a_key_waits_once_and_comes_back_if_added_during_its_sync() {
        let (queue, again) = (Queue::default(), std::cell::Cell::new(true));
        ["b", "a", "b"].into_iter().for_each(|key| queue.add(key.into()));
        queue.add_at("a".into(), Uptime::now() + MAX_DELAY);
        let keys = drain(&queue, 3, &|key| {
            if again.take() {
                queue.add(key.into());
            }
            Ok(())
        });
        assert_eq!(keys, ["b", "a", "b"]);
        assert!(queue.0.borrow().entries.is_empty());
    }

    #[test]
    fn failures_back_off() {
        let (queue, start) = (Queue::default(), Uptime::now());
        queue.add("a".into());
        drain(&queue, 5, &|_| Err(Failure::new(Failure::CONFLICT, "stale")));
        assert!(Uptime::now().since(start) >= FIRST_DELAY * 15);
        assert_eq!(doubled(FIRST_DELAY, u32::MAX, MAX_DELAY), MAX_DELAY);
    }
}
