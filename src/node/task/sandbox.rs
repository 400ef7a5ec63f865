//! Makes, maintains and removes what a pod's containers share: volumes, cgroup, namespaces and address.

use std::time::Duration;

use smol::future::FutureExt;

use super::jobs::Job;
use super::{Message, PodTask, Shared};
use crate::api::events::Subject;
use crate::node::lifecycle::{Cause, Input};
use crate::node::network::attach;
use crate::node::prepare;
use crate::node::volumes::{Prompt, Volumes};
use crate::runtime::{Sandbox, sandbox};
use crate::sys::clock::sleep_until;
use crate::sys::pool::DISK;
use crate::sys::{Result, mount, room};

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

    /// Starts the pod again, as after a reboot, if it cannot stay where it is on the network.
    pub(super) fn follow_network(&mut self) {
        let (state, pod, node) = (self.life.state(), self.life.pod(), self.shared.node());
        let ip = state.pod_ip.parse().ok().filter(|_| state.has_sandbox && state.ending.is_none());
        if let Some(why) = ip.and_then(|ip| attach::displaced(node, pod, ip)) {
            node.events().normal(&Subject::pod(pod), "SandboxChanged", format!("The pod needs a new address: {why}"));
            self.life.handle(Input::End(Cause::Halted), super::now());
        }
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
    let spec = prepare::sandbox(&shared.context())?;
    if fresh && !pod.spec.host_network {
        Box::pin(attach::prepare(node, &pod.key(), &spec.dir)).await?;
    }
    let ctx = shared.context();
    let (cgroup, limits) = (prepare::pod_cgroup(&pod), prepare::pod_resources(&pod, &ctx.facts));
    let (cgroups, old_runs) = (node.cgroups().clone(), ctx.state_dir.join("containers"));
    let sandbox = DISK
        .run(move || {
            if fresh && old_runs.exists() {
                mount::remove_tree(&old_runs).or_else(|it| if room::is_unwritable(&it) { Ok(()) } else { Err(it) })?;
            }
            cgroups.apply(&cgroup, &limits)?;
            sandbox::create(&spec)
        })
        .await?;
    let addresses = match sandbox.net.clone() {
        Some(netns) => Box::pin(attach::attach(node, &ctx, netns, fresh)).await?,
        None => Vec::new(),
    };
    prepare::write_network_files(&ctx).await?;
    Ok((sandbox, addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")))
}

async fn destroy(shared: &Shared, keep_data: bool) -> Result<()> {
    let (node, pod, ledger) = (shared.node(), shared.pod.borrow().clone(), shared.ledger.clone());
    // Each step is tried whatever became of the last, and the first failure is reported.
    let (key, released) = (pod.key(), node.keeper().release_pod(&pod.key()).await);
    let released = released.and(attach::detach_from_cni(node, pod.key(), ledger.run_dir.join(prepare::SANDBOX)).await);
    let (cgroups, network) = (node.cgroups().clone(), node.parts.network.clone());
    let destroyed = DISK
        .run(move || {
            let clear = if keep_data { mount::unmount_below } else { mount::remove_tree };
            released
                .and(cgroups.remove(&prepare::pod_cgroup(&pod)))
                .and(network.detach(&pod.key()))
                .and(mount::remove_tree(&ledger.run_dir))
                .and(clear(&ledger.state_dir))
        })
        .await;
    node.parts.devices.release(&|holder| holder == key);
    destroyed
}

/// Refreshes the volumes whenever their sources may have changed.
async fn upkeep(shared: &Shared) -> Message {
    loop {
        let due = shared.volumes.borrow().as_ref().and_then(Volumes::next_refresh);
        let change = async {
            shared.refresh.rung().await;
            Prompt::Change
        };
        let timer = async {
            sleep_until(due).await;
            Prompt::Timer
        };
        if let Err(error) = shared.refresh_volumes(change.or(timer).await).await {
            shared.warn("FailedMount", &error);
        }
    }
}

impl Shared {
    /// Boxed, so that an idle pod does not hold room for it.
    pub(super) fn refresh_volumes(&self, prompt: Prompt) -> crate::sys::task::Boxed<'_, Result<()>> {
        Box::pin(async move {
            let _turn = self.refreshing.lock().await;
            let Some(mut volumes) = self.volumes.borrow().clone() else { return Ok(()) };
            let refreshed = volumes.refresh(&self.context(), prompt).await;
            self.volumes.replace(Some(volumes));
            refreshed
        })
    }
}
