//! Carries one subscription's traffic in both directions, until it breaks.

use async_channel::Receiver;
use serde_json::Value;
use smol::future::FutureExt;

use super::Session;
use crate::api::Failure;
use crate::sys::printable;

/// So many failed calls in a row mean a subscription that only looks alive.
const MAX_FAILURES: u32 = 3;

impl Session {
    /// Makes the calls in order, and tells `called` whether each was received. An `ERROR` event breaks the link too,
    /// and is the failure that has the code `GONE`.
    pub async fn carry(
        &self,
        calls: &Receiver<Value>,
        event: &dyn Fn(&Value),
        called: &dyn Fn(&Value, bool),
    ) -> Failure {
        let listen = async {
            loop {
                match self.next().await.and_then(refuse_error) {
                    Ok(next) => event(&next),
                    Err(failure) => return failure,
                }
            }
        };
        let speak = async {
            let mut failures = 0;
            while let Ok(call) = calls.recv().await {
                let outcome = self.call(&call).await;
                called(&call, outcome.is_ok());
                failures = if outcome.is_ok() { 0 } else { failures + 1 };
                match outcome {
                    // The first two say that this is no longer the leader, or no longer our subscription.
                    Err(failure) if matches!(failure.code, 307 | Failure::FORBIDDEN) || failures == MAX_FAILURES => {
                        return Failure::new(0, failure.message);
                    }
                    Err(failure) => {
                        log::warn!("{}", printable(&format!("the call {} failed: {failure}", call["type"])))
                    }
                    Ok(()) => {}
                }
            }
            Failure::new(0, "there will be no more calls")
        };
        listen.or(speak).await
    }
}

pub(super) fn refuse_error(event: Value) -> Result<Value, Failure> {
    match super::open(&event) {
        ("ERROR", details) => {
            Err(Failure::new(Failure::GONE, format!("Mesos says: {:.1000}", super::text(&details["message"]))))
        }
        _ => Ok(event),
    }
}
