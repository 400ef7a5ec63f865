//! Sends recorded events to the server, one at a time and at a bounded rate.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::events::{Recorder, Unsent};
use super::{Api, EVENTS, Failure, Reply, Retry};
use crate::sys::clock::Uptime;
use crate::sys::printable;
use crate::sys::task::Boxed;

const PAUSE: Duration = Duration::from_millis(20);
/// One object gets this many events of a type at once, and then one each interval.
const BURST: u32 = 25;
const INTERVAL: Duration = Duration::from_secs(300);
/// Both types for each pod of a full node. A budget outlasts its pod by many minutes, so churn fills any number.
const MAX_BUDGETS: usize = 256;

impl Recorder {
    /// Never ends. Before each call it awaits `give_way`, which is told when the event was recorded.
    pub async fn send_to<'a>(&self, api: &dyn Api, give_way: &dyn Fn(Uptime) -> Boxed<'a, ()>) {
        let (mut budgets, mut retry) = (Budgets::default(), Retry::default());
        loop {
            let unsent = self.unsent().await;
            let event = &unsent.event;
            let subject = &event["involvedObject"];
            let key = format!("{}{}{}{}", event["type"], subject["uid"], subject["namespace"], subject["name"]);
            if !budgets.spend(key, Uptime::now()) {
                self.handled(&unsent, unsent.stored);
                continue;
            }
            let stored = loop {
                // Also lets a node's publisher see the change of status that goes with this event.
                smol::Timer::after(PAUSE).await;
                give_way(unsent.recorded).await;
                match send(api, &unsent).await {
                    Ok(()) => break true,
                    Err(failure) if failure.is_refusal() => {
                        // This is usual in a namespace that is being deleted.
                        log::debug!("the server refused an event: {}", printable(&failure.message));
                        break false;
                    }
                    Err(failure) => retry.wait("send events", &failure).await,
                }
            };
            retry.succeeded("send events");
            self.handled(&unsent, stored);
        }
    }
}

async fn send(api: &dyn Api, Unsent { event, stored, .. }: &Unsent) -> Reply<()> {
    let [namespace, name] = ["namespace", "name"].map(|field| event["metadata"][field].as_str().unwrap_or_default());
    if *stored {
        let mut patch = Value::Null;
        for field in ["count", "lastTimestamp", "message"] {
            patch[field] = event[field].clone();
        }
        match api.patch(&EVENTS.named(namespace, name), &patch).await {
            // The server forgets an event after an hour.
            Err(Failure { code: Failure::NOT_FOUND, .. }) => {}
            reply => return reply.map(drop),
        }
    }
    match api.create(&EVENTS.within(namespace), event).await {
        // An earlier attempt arrived, and its answer did not.
        Err(Failure { code: Failure::CONFLICT, .. }) => Ok(()),
        reply => reply.map(drop),
    }
}

/// For each key, when its budget will be whole again.
#[derive(Default)]
struct Budgets(BTreeMap<String, Uptime>);

impl Budgets {
    fn spend(&mut self, key: String, now: Uptime) -> bool {
        self.0.retain(|_, whole| *whole > now);
        if self.0.len() >= MAX_BUDGETS && !self.0.contains_key(&key) {
            let least_spent = self.0.values().min().copied();
            self.0.retain(|_, whole| Some(*whole) != least_spent);
        }
        let whole = self.0.entry(key).or_insert(now);
        let allowed = *whole + INTERVAL <= now + INTERVAL * BURST;
        if allowed {
            *whole = *whole + INTERVAL;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_object_is_slowed_and_others_are_not() {
        let mut budgets = Budgets::default();
        let mut allowed = |key: &str, now| (0..100).filter(|_| budgets.spend(key.into(), now)).count();
        assert_eq!([allowed("a", Uptime(0)), allowed("a", Uptime(1)), allowed("b", Uptime(1))], [25, 0, 25]);
        assert_eq!(allowed("a", Uptime(0) + INTERVAL * 2), 2);
        assert_eq!(allowed("a", Uptime(0) + INTERVAL * 999), 25);
    }

    #[test]
    fn churn_neither_grows_the_budgets_nor_frees_a_noisy_object() {
        let mut budgets = Budgets::default();
        while budgets.spend("a".into(), Uptime(0)) {}
        assert!((1..2000).all(|number| budgets.spend(format!("pod {number}"), Uptime(number))));
        assert_eq!(budgets.0.len(), MAX_BUDGETS);
        assert!(!budgets.spend("a".into(), Uptime(2000)));
    }
}
