//! Makes, maintains and removes what a pod's containers share: volumes, cgroup, namespaces and address.

use std::time::Duration;

use smol::future::{FutureExt, pending};

use super::jobs::Job;
use super::{Message, PodTask, Shared};
use crate::node::lifecycle::{Cause, Input};
use crate::node::volumes::{self, Volumes};
use crate::node::{Node, prepare};
use crate::runtime::{Sandbox, sandbox};
use crate::sys::clock::timeout;
use crate::sys::pool::DISK;
use crate::sys::tick::next_tick;
use crate::sys::{Error, Result, mount};

/// How long a pod waits to learn the cluster's subnet before it says so.
const SUBNET_PATIENCE: Duration = Duration::from_secs(10);
const TEAR_DOWN_ATTEMPTS: u32 = 3;

impl PodTask {
    pub(super) fn set_up_volumes(&mut self) {
        let shared = self.shared.clone();
        self.jobs.start(Job::Errand, async move {
            let made = Volumes::set_up(&shared.context()).await;
            Message::Input(Input::VolumesReady(
                made.map(|made| *shared.volumes.borrow_mut() = Some(made)).map_err(|error| error.to_string()),
            ))
        });
    }

    pub(super) fn create_sandbox(&mut self) {
        let (shared, fresh) = (self.shared.clone(), !self.life.state().has_sandbox);
        self.jobs.start(Job::Errand, async move { Message::Sandbox(create(&shared, fresh).await) });
    }

    pub(super) fn keep_volumes_fresh(&mut self) {
        if !self.life.pod().spec.volumes.is_empty() {
            let shared = self.shared.clone();
            self.jobs.start(Job::Upkeep, async move { upkeep(&shared).await });
        }
    }

    pub(super) fn await_name_servers(&mut self) {
        let ctx = self.shared.context();
        self.jobs.start(Job::Upkeep, async move {
            prepare::await_name_servers(&ctx).await;
            Message::Nothing
        });
    }

    pub(super) fn tear_down(&mut self) {
        self.tear_down_due = false;
        self.jobs.cancel(Job::Upkeep);
        let (shared, keep_data) = (self.shared.clone(), self.life.cause() == Some(Cause::Halted));
        self.jobs.start(Job::Errand, async move {
            // Going on after repeated failures leaks something; not going on would keep the pod's successor out.
            for _ in 0..TEAR_DOWN_ATTEMPTS {
                let Err(error) = destroy(&shared, keep_data).await else { break };
                shared.warn("FailedKillPod", &error);
                smol::Timer::after(Duration::from_secs(1)).await;
            }
            Message::Input(Input::TornDown)
        });
    }
}

async fn create(shared: &Shared, fresh: bool) -> Result<(Sandbox, String)> {
    let (node, pod) = (shared.node(), shared.pod.borrow().clone());
    if fresh && !pod.spec.host_network && timeout(SUBNET_PATIENCE, subnet_known(node)).await.is_none() {
        return Err(Error::new("the node has no pod CIDR yet"));
    }
    let ctx = shared.context();
    let (spec, ports, key) = (prepare::sandbox(&ctx)?, prepare::host_ports(&pod), pod.key());
    let (cgroup, limits) = (prepare::pod_cgroup(&pod), prepare::pod_resources(&pod, &ctx.facts));
    let (cgroups, network, old_runs) =
        (node.cgroups().clone(), node.parts.network.clone(), ctx.state_dir.join("containers"));
    ctx.facts.pod_cidr.into_iter().for_each(|subnet| network.set_subnet(subnet));
    let (sandbox, ip) = DISK
        .run(move || {
            if fresh && old_runs.exists() {
                mount::remove_tree(&old_runs)?;
            }
            cgroups.apply(&cgroup, &limits)?;
            let sandbox = sandbox::create(&spec)?;
            let ip = sandbox.net.as_deref().map(|netns| network.attach(&key, netns, &ports)).transpose()?;
            Ok((sandbox, ip))
        })
        .await?;
    prepare::write_network_files(&ctx).await?;
    Ok((sandbox, ip.map(|ip| ip.to_string()).unwrap_or_default()))
}

async fn subnet_known(node: &Node) {
    if node.facts().pod_cidr.is_none() {
        let changes = node.changes();
        while node.facts().pod_cidr.is_none() && changes.recv().await.is_ok() {}
    }
}

async fn destroy(shared: &Shared, keep_data: bool) -> Result<()> {
    let (node, pod, ledger) = (shared.node(), shared.pod.borrow().clone(), shared.ledger.clone());
    // Each step is tried whatever became of the last, and the first failure is reported.
    let released = node.keeper().release_pod(&pod.key()).await;
    let (cgroups, network) = (node.cgroups().clone(), node.parts.network.clone());
    DISK.run(move || {
        let clear = if keep_data { mount::unmount_below } else { mount::remove_tree };
        released
            .and(cgroups.remove(&prepare::pod_cgroup(&pod)))
            .and(network.detach(&pod.key()))
            .and(mount::remove_tree(&ledger.run_dir))
            .and(clear(&ledger.state_dir))
    })
    .await
}

/// Refreshes the volumes whenever their sources may have changed. Ends only to evict the pod.
async fn upkeep(shared: &Shared) -> Message {
    let refresh = async {
        loop {
            let due = shared.volumes.borrow().as_ref().and_then(Volumes::next_refresh);
            let timer = async {
                match due {
                    Some(due) => _ = due.timer().await,
                    None => pending().await,
                }
            };
            shared.refresh.rung().or(timer).await;
            if let Err(error) = shared.refresh_volumes().await {
                shared.warn("FailedMount", &error);
            }
        }
    };
    let measure = async {
        while volumes::has_size_limits(&shared.context().pod) {
            next_tick().await;
            let Some(message) = Box::pin(volumes::over_limit(&shared.context())).await else { continue };
            if !shared.pod.borrow().is_critical() {
                return Message::Input(Input::Fail { reason: "Evicted", message });
            }
            shared.warn("LimitNotEnforced", &Error::new(message + "A static or critical pod is not evicted."));
        }
        pending().await
    };
    refresh.or(measure).await
}

impl Shared {
    /// Boxed, so that an idle pod does not hold room for it.
    pub(super) fn refresh_volumes(&self) -> crate::sys::task::Boxed<'_, Result<()>> {
        Box::pin(async {
            let _turn = self.refreshing.lock().await;
            let Some(mut volumes) = self.volumes.borrow().clone() else { return Ok(()) };
            let refreshed = volumes.refresh(&self.context()).await;
            self.volumes.replace(Some(volumes));
            refreshed
        })
    }
}
