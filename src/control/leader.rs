//! Lets one of several processes act at a time, by a Lease that they take and renew as Kubernetes' own do.
//!
//! A lease counts as expired when it has been seen unchanged for its duration, so no two clocks need agree. It is
//! renewed from a thread of its own, which a long sync cannot hold up.

use std::time::Duration;

use async_channel::{Receiver, Sender};
use serde_json::Value;
use smol::future::FutureExt;

use super::workload::template::{nested, put};
use crate::api::{Address, Api, Failure, LEASES, Remote, Reply, Retry, jitter};
use crate::sys::clock::{Timestamp, Uptime, timeout};
use crate::sys::{Error, Result, hex, pool, printable, random_u64, task};

const DURATION_SECONDS: u64 = 15;
/// A leader that could not renew for this long stops, well before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);
const CALL_LIMIT: Duration = Duration::from_secs(4);

pub struct Campaign {
    /// `Ok` once the lease is won, then `Err` if it is lost. It closes when the thread ends.
    news: Receiver<Result<()>>,
    resign: Sender<()>,
}

impl Campaign {
    /// `machine` tells people who holds the lease.
    pub fn start(remote: &Remote, namespace: &str, name: &str, machine: &str) -> Result<Self> {
        let ((tell, news), (resign, resigned)) = (async_channel::bounded(2), async_channel::bounded::<()>(1));
        let mut seat = Seat {
            remote: remote.reserved(),
            at: LEASES.named(namespace, name),
            identity: format!("{machine}_{}", hex(&random_u64().to_be_bytes())),
            lease: Value::Null,
            changed: Uptime::now(),
        };
        let campaign = move || async move {
            let resigned = async { resigned.recv().await.ok().and(None) };
            match resigned.or(async { Some(seat.serve(&tell).await) }).await {
                Some(loss) => drop(tell.try_send(Err(loss))),
                None => seat.vacate().await,
            }
        };
        pool::spawn_thread("leader", Box::new(move || task::block_on(campaign())))?;
        Ok(Self { news, resign })
    }

    /// Waits for the lease, and then runs `work` until it ends or the lease is lost. After a loss the process must
    /// end, since its calls may still be under way.
    pub async fn lead(&self, work: task::Boxed<'_, Result<()>>) -> Result<()> {
        let news = || async { self.news.recv().await.unwrap_or_else(|_| Err(Error::new("the lease was given up"))) };
        news().await?;
        news().or(work).await
    }

    /// Hands the lease back if it is held, so that the next need not wait for it to expire.
    pub async fn resign(self) {
        self.resign.close();
        while self.news.recv().await.is_ok() {}
    }
}

struct Seat {
    remote: Remote,
    at: Address,
    identity: String,
    /// As last seen, or null.
    lease: Value,
    changed: Uptime,
}

impl Seat {
    async fn serve(&mut self, tell: &Sender<Result<()>>) -> Error {
        let (mut retry, to) = (Retry::default(), format!("take or renew {}", self.at));
        let (mut deadline, mut announced) = (None::<Uptime>, String::new());
        loop {
            let began = Uptime::now();
            let limit = deadline.map_or(RENEW_DEADLINE, |deadline| deadline.since(began).min(CALL_LIMIT));
            let attempt = timeout(limit, self.claim()).await;
            let mut pause = jitter(INTERVAL, 900, 1100);
            match attempt.unwrap_or_else(|| self.unanswered()) {
                Ok(true) => {
                    retry.succeeded(&to);
                    if deadline.replace(began + RENEW_DEADLINE).is_none() {
                        log::info!("holding {} as {}", self.at, self.identity);
                        let _ = tell.try_send(Ok(()));
                    }
                }
                Ok(false) if deadline.is_some() => return self.loss(&format!("{} has taken it", self.holder())),
                Ok(false) if announced != self.holder() => {
                    announced = self.holder().into();
                    log::info!("waiting for {}, which {} holds", self.at, printable(&announced));
                }
                Ok(false) => {}
                Err(failure) if deadline.is_some_and(|deadline| deadline <= Uptime::now() + INTERVAL / 4) => {
                    return self.loss(&failure.message);
                }
                Err(failure) => pause = retry.failed(&to, &failure),
            }
            smol::Timer::after(deadline.map_or(pause, |deadline| pause.min(deadline.since(Uptime::now()) / 2))).await;
        }
    }

    fn unanswered(&self) -> Reply<bool> {
        self.remote.disconnect();
        Err(Failure::new(0, "the API server does not answer"))
    }

    fn loss(&self, cause: &str) -> Error {
        Error::new(format!("lost {}: {cause}", self.at)).remedy("Start again to wait for it.")
    }

    fn holder(&self) -> &str {
        self.lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
    }

    /// Takes or renews the lease, unless another holds it.
    async fn claim(&mut self) -> Reply<bool> {
        let found = match self.remote.get(&self.at).await {
            Err(Failure { code: Failure::NOT_FOUND, .. }) => None,
            found => Some(found?.to_value()),
        };
        // A lease that was deleted is still respected: its holder does not know yet.
        if let Some(found) = &found {
            if found["spec"] != self.lease["spec"] {
                self.changed = Uptime::now();
            }
            self.lease = found.clone();
        }
        let duration = Duration::from_secs(self.lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0));
        let is_mine = self.holder() == self.identity;
        if !is_mine && !self.holder().is_empty() && Uptime::now() < self.changed + duration {
            return Ok(false);
        }
        let exists = found.is_some();
        let mut lease = found.unwrap_or_else(|| nested(&["metadata", "name"], self.at.name.clone().into()));
        let transitions = lease["spec"]["leaseTransitions"].as_i64().unwrap_or(0).saturating_add(exists.into());
        let now = Timestamp::now().to_micro_time();
        put(&mut lease, &["apiVersion"], LEASES.api_version.into());
        put(&mut lease, &["kind"], LEASES.kind.into());
        put(&mut lease, &["spec", "holderIdentity"], self.identity.as_str().into());
        put(&mut lease, &["spec", "leaseDurationSeconds"], DURATION_SECONDS.into());
        put(&mut lease, &["spec", "renewTime"], now.as_str().into());
        if !is_mine {
            put(&mut lease, &["spec", "acquireTime"], now.into());
            put(&mut lease, &["spec", "leaseTransitions"], transitions.into());
        }
        let all = LEASES.within(&self.at.namespace);
        let written = if exists { self.remote.update(&self.at, &lease) } else { self.remote.create(&all, &lease) };
        self.lease = written.await?.to_value();
        Ok(true)
    }

    async fn vacate(&mut self) {
        let hand_back = async {
            self.lease = self.remote.get(&self.at).await?.to_value();
            if self.holder() == self.identity {
                put(&mut self.lease, &["spec", "holderIdentity"], "".into());
                self.remote.update(&self.at, &self.lease).await?;
            }
            Reply::Ok(())
        };
        // If this fails, the lease expires.
        timeout(CALL_LIMIT, hand_back).await;
    }
}
