//! Renews the node's lease, on a thread that nothing else uses, and so finds out when the link has gone dead.

use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde_json::{Value, json};

use super::Cluster;
use crate::api::{Api, Failure, LEASES, Remote, Reply, Retry, jitter};
use crate::model::Object;
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::lock;
use crate::sys::pool::spawn_thread;
use crate::sys::tick::next_tick;

const NAMESPACE: &str = "kube-node-lease";
const DURATION_SECONDS: u32 = 40;
/// Also how long one request may take.
const INTERVAL: Duration = Duration::from_secs(10);
/// An agent whose executor has had no turn for this long lets the lease lapse, so that the cluster moves its pods.
const HUNG_AFTER: Duration = Duration::from_secs(180);

pub async fn run(cluster: Rc<Cluster>, remote: Remote) {
    cluster.registered().await;
    let last_turn = Arc::new(Mutex::new(Uptime::now()));
    let mut is_started = false;
    loop {
        if !is_started {
            let (remote, name, uid) = (remote.blocking(INTERVAL), cluster.name.clone(), cluster.uid.clone());
            let last_turn = Arc::downgrade(&last_turn);
            let started = spawn_thread("lease", Box::new(move || keep_renewing(&remote, &name, &uid, &last_turn)));
            is_started = started.inspect_err(|error| log::warn!("{error}")).is_ok();
        }
        next_tick().await;
        *lock(&last_turn) = Uptime::now();
    }
}

/// Wakes no other thread, which halves the cost of a renewal. Ends once `last_turn` is dropped.
fn keep_renewing(remote: &Remote, name: &str, uid: &Mutex<String>, last_turn: &Weak<Mutex<Uptime>>) {
    let (mut held, mut retry) = (None, Retry::default());
    while let Some(turn) = last_turn.upgrade().map(|turn| *lock(&turn)) {
        let (began, owner) = (Uptime::now(), super::owner(name, &lock(uid)));
        let renewed = if began.since(turn) < HUNG_AFTER {
            smol::future::block_on(renew(remote, name, owner, held.take(), remote.now()))
        } else {
            Err(Failure::new(500, "the agent is not responding"))
        };
        std::thread::sleep(match renewed {
            Ok(lease) => {
                held = Some(lease);
                retry.succeeded("renew the lease");
                jitter(INTERVAL, 1000, 1040)
            }
            Err(failure) => {
                // Perhaps the node's address has changed, which leaves the watches silent.
                if failure.code == 0 && (!retry.is_failing() || Uptime::now().since(began) >= INTERVAL) {
                    remote.disconnect();
                }
                retry.failed("renew the lease", &failure).min(INTERVAL)
            }
        });
    }
}

/// `owner` refers to the Node. `held` is the last renewal's result, which saves a read.
pub async fn renew(
    api: &dyn Api,
    name: &str,
    owner: Option<Value>,
    held: Option<Object>,
    now: Timestamp,
) -> Reply<Object> {
    let at = LEASES.named(NAMESPACE, name);
    let held = match held {
        Some(lease) => Some(lease),
        None => match api.get(&at).await {
            Err(Failure { code: Failure::NOT_FOUND, .. }) => None,
            found => Some(found?),
        },
    };
    let new = || json!({"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": {"name": name}});
    let mut lease = held.as_ref().map_or_else(new, Object::to_value);
    let renew_time = renew_time(&lease, now).to_micro_time();
    lease["spec"] = json!({"holderIdentity": name, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renew_time});
    if let Some(owner) = owner {
        lease["metadata"]["ownerReferences"] = vec![owner].into();
    }
    if held.is_some() { api.update(&at, &lease).await } else { api.create(&LEASES.within(NAMESPACE), &lease).await }
}

/// Kubernetes overlooks a renewal that is not later than the last. After a clock went back, it would take the node for
/// dead and evict its pods.
fn renew_time(lease: &Value, now: Timestamp) -> Timestamp {
    let Some(last) = lease["spec"]["renewTime"].as_str().and_then(Timestamp::parse) else { return now };
    let nanos = last.nanos + 1000;
    now.max(Timestamp { seconds: last.seconds + i64::from(nanos / 1_000_000_000), nanos: nanos % 1_000_000_000 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::kubeconfig::Kubeconfig;
    use crate::net::http::testing::{Reply, SelfSigned, Server};
    use crate::sys::heap::testing::assert_allocates_at_most;
    use crate::sys::task::block_on;

    #[test]
    fn each_renewal_is_later_than_the_last() {
        let now = Timestamp::parse("2030-01-01T00:00:00Z").unwrap();
        for (last, want) in [
            ("", "2030-01-01T00:00:00.000000Z"),
            ("1970-01-01T00:00:09.000000Z", "2030-01-01T00:00:00.000000Z"),
            ("2030-01-01T00:00:00.000000Z", "2030-01-01T00:00:00.000001Z"),
            ("2040-01-01T00:00:00.999999Z", "2040-01-01T00:00:01.000000Z"),
        ] {
            assert_eq!(renew_time(&json!({"spec": {"renewTime": last}}), now).to_micro_time(), want);
        }
    }

    #[test]
    fn a_renewal_allocates_no_more_than_recorded() {
        let server = Server::start(SelfSigned::new("api.test", |_| ()).server(&[]), |request| match &*request.method {
            "GET" => Reply::with(404, &[], b"{}"),
            _ => Reply::with(200, &[], &request.body),
        });
        let cluster = json!({"server": format!("https://{}", server.address()), "insecure-skip-tls-verify": true});
        let config = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
        });
        let remote = Remote::new(Kubeconfig::parse(config.to_string().as_bytes(), "/".as_ref()).unwrap());
        let remote = remote.blocking(INTERVAL);
        let (owner, mut held) = (json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1"}), None);
        assert_allocates_at_most(175, || {
            held = Some(block_on(renew(&remote, "n", Some(owner.clone()), held.take(), Timestamp::now())).unwrap());
        });
        assert_eq!(server.requests().last().unwrap().method, "PUT");
    }
}
