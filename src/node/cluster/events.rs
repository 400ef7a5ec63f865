//! Sends the recorded events to the server: one at a time, at a bounded rate, and after pods' status.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use smol::future::FutureExt;

use super::{Cluster, sleep_until};
use crate::api::events::Unsent;
use crate::api::{Api, EVENTS, Failure, Reply, Retry};
use crate::sys::clock::Uptime;
use crate::sys::printable;

const PAUSE: Duration = Duration::from_millis(20);
/// How long an event gives way to pods that are starting.
const PATIENCE: Duration = Duration::from_secs(3);
/// One object gets this many events of a type at once, and then one each interval.
const BURST: u32 = 25;
const INTERVAL: Duration = Duration::from_secs(300);
const MAX_BUDGETS: usize = 1024;

pub async fn run(cluster: Rc<Cluster>) {
    cluster.registered().await;
    let (recorder, mut budgets, mut retry) = (cluster.node.events(), Budgets::default(), Retry::default());
    loop {
        let unsent = recorder.unsent().await;
        let (event, patient_until) = (&unsent.event, unsent.recorded + PATIENCE);
        let subject = &event["involvedObject"];
        let key = format!("{}{}{}{}", event["type"], subject["uid"], subject["namespace"], subject["name"]);
        if !budgets.spend(key, Uptime::now()) {
            recorder.handled(&unsent, unsent.stored);
            continue;
        }
        let stored = loop {
            // Also lets the publisher see the change of status that goes with this event.
            smol::Timer::after(PAUSE).await;
            give_way(&cluster, patient_until).await;
            match send(&*cluster.api, &unsent).await {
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
        recorder.handled(&unsent, stored);
    }
}

async fn give_way(cluster: &Cluster, patient_until: Uptime) {
    loop {
        let patient = Uptime::now() < patient_until;
        let status_due = cluster.ledger.borrow().is_writing() || (patient && cluster.ledger.borrow().is_holding());
        if !status_due {
            return;
        }
        cluster.ledger_reviewed.rung().or(sleep_until(patient.then_some(patient_until))).await;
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
        if self.0.len() > MAX_BUDGETS {
            self.0.pop_first();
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
}
