//! Renews the node's lease, on a thread that nothing else uses, and so finds out when the link has gone dead.

use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::Cluster;
use crate::api::{Api, Failure, LEASES, Remote, Reply, Retry, jitter};
use crate::model::Object;
use crate::sys::clock::{Timestamp, timeout};

const NAMESPACE: &str = "kube-node-lease";
const DURATION_SECONDS: u32 = 40;
/// Also how long one renewal may take.
const INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(cluster: Rc<Cluster>, remote: Remote) {
    cluster.registered().await;
    let (mut held, mut retry) = (None, Retry::default());
    loop {
        let renewed = timeout(INTERVAL, renew(&remote, &cluster.name, cluster.owner(), held.take())).await;
        let renewed = renewed.unwrap_or_else(|| {
            remote.disconnect();
            Err(Failure::new(0, "the API server does not answer"))
        });
        match renewed {
            Ok(lease) => {
                held = Some(lease);
                retry.succeeded("renew the lease");
                smol::Timer::after(jitter(INTERVAL, 1000, 1040)).await;
            }
            Err(failure) => {
                // Perhaps the node's address has changed, which leaves the watches silent.
                if failure.code == 0 && !retry.is_failing() {
                    remote.disconnect();
                }
                smol::Timer::after(retry.failed("renew the lease", &failure).min(INTERVAL)).await;
            }
        }
    }
}

/// `owner` refers to the Node. `held` is the last renewal's result, which saves a read.
pub async fn renew(api: &dyn Api, name: &str, owner: Option<Value>, held: Option<Object>) -> Reply<Object> {
    let at = LEASES.named(NAMESPACE, name);
    let held = match held {
        Some(lease) => Some(lease),
        None => match api.get(&at).await {
            Err(Failure { code: Failure::NOT_FOUND, .. }) => None,
            found => Some(found?),
        },
    };
    let renew_time = Timestamp::now().to_micro_time();
    let new = || json!({"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": {"name": name}});
    let mut lease = held.as_ref().map_or_else(new, Object::to_value);
    lease["spec"] = json!({"holderIdentity": name, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renew_time});
    if let Some(owner) = owner {
        lease["metadata"]["ownerReferences"] = vec![owner].into();
    }
    if held.is_some() { api.update(&at, &lease).await } else { api.create(&LEASES.within(NAMESPACE), &lease).await }
}
