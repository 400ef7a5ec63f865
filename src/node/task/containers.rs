//! Carries out the lifecycle's decisions on single containers.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::jobs::Job;
use super::{Message, PodTask, Shared, now};
use crate::api::events::Subject;
use crate::model::{Container, ContainerUser, LinuxContainerUser, Pod};
use crate::node::lifecycle::{Cause, Exit, Input, Launch, Obstacle, ProbeKind, Run};
use crate::node::probe::{self, Target};
use crate::node::pull::Occasion;
use crate::node::volumes::Prompt;
use crate::node::{PodContext, devices, prepare, pull};
use crate::runtime::{self, ContainerSpec, Keeper, Record, Sandbox, logs, signal_number};
use crate::sys::clock::{Timestamp, Uptime, timeout};
use crate::sys::pool::DISK;
use crate::sys::task::Boxed;
use crate::sys::{Result, files, mount, random_u64, room};

/// The longest that a container waits for the Services' rules, as it starts or stops.
const RULES_PATIENCE: Duration = Duration::from_secs(3);
/// What the folders of a writable layer need of the disk, with some to spare.
const LAUNCH_BYTES: u64 = 512 << 10;
const MAX_SPARE_BYTES: u64 = 64 << 20;

/// A running container, for a job to own.
struct Aim {
    keeper: Keeper,
    pod: Arc<Pod>,
    index: usize,
    id: String,
    pod_ip: Option<IpAddr>,
}

impl Aim {
    fn target(&self) -> Option<Target<'_>> {
        let container = self.pod.all_containers().nth(self.index)?;
        Some(Target { pod: &self.pod, container, id: &self.id, pod_ip: self.pod_ip })
    }
}

fn obstacle(reason: &str, message: &dyn ToString) -> Obstacle {
    Obstacle { reason: reason.to_owned(), message: message.to_string() }
}

fn launch_of(record: &Record) -> Launch {
    let linux = LinuxContainerUser { uid: record.uid, gid: record.gid, supplemental_groups: record.groups.clone() };
    Launch { started_at: record.started_at, started: record.started, user: ContainerUser { linux } }
}

impl PodTask {
    /// Settles the launches that an earlier agent had begun, by what the keeper knows, and frees the runs that it
    /// had not got round to.
    pub(super) fn adopt(mut self: Box<Self>, live: &[Record]) -> Box<Self> {
        let runs = files::list(&self.shared.ledger.state_dir.join("containers")).unwrap_or_default();
        for id in runs.into_iter().filter_map(|id| id.into_string().ok()) {
            if !self.life.state().is_live(&id) {
                self.discard(id);
            }
        }
        for index in 0..self.life.state().slots.len() {
            let Some(run) = &self.life.state().slots[index].launching else { continue };
            let input = match live.iter().find(|record| record.id == run.id) {
                Some(record) => Input::Launched(index, Ok(launch_of(record))),
                None => Input::NotLaunched(index, obstacle("CreateContainerError", &"the agent was restarted")),
            };
            self.life.handle(input, now());
            self.life.handle(Input::Nudge, now());
        }
        self
    }

    fn pod_ip(&self) -> Option<IpAddr> {
        if self.life.pod().spec.host_network {
            self.shared.node().facts().ip
        } else {
            self.life.state().pod_ip.parse().ok()
        }
    }

    fn aim(&self, index: usize) -> Option<Aim> {
        let id = self.life.state().slots.get(index)?.running()?.id.clone();
        Some(Aim {
            keeper: self.shared.node().keeper().clone(),
            pod: self.life.pod().clone(),
            index,
            id,
            pod_ip: self.pod_ip(),
        })
    }

    pub(super) fn prepare(&mut self, index: usize, attempt: u32) {
        let (shared, sandbox) = (self.shared.clone(), self.sandbox.clone());
        let pod_ips = self.pod_ip().into_iter().chain(self.life.state().second_ip.parse().ok()).collect();
        let mut ctx = PodContext { pod_ips, ..shared.context() };
        for (container, slot) in ctx.pod.all_containers().zip(&self.life.state().slots) {
            ctx.running.extend(slot.running().map(|run| (container.name.clone(), run.id.clone())));
        }
        self.jobs.start(Job::Container(index), async move {
            let Some(container) = ctx.pod.all_containers().nth(index) else { return Message::Nothing };
            Message::Prepared(index, prepare_run(&shared, &ctx, container, &sandbox, attempt).await)
        });
    }

    pub(super) fn launch(&mut self, index: usize, saved: Result<()>) {
        let Some(spec) = self.prepared.take() else { return };
        let keeper = self.shared.node().keeper().clone();
        self.jobs.start(Job::Errand, async move {
            Message::Input(match saved {
                Err(error) => Input::NotLaunched(index, obstacle("CreateContainerError", &error)),
                Ok(()) => match keeper.start(&spec).await {
                    Ok(record) => Input::Launched(index, Ok(launch_of(&record))),
                    Err(runtime::StartFailure { stage, error }) => match stage {
                        runtime::Stage::Configure => {
                            Input::NotLaunched(index, obstacle("CreateContainerConfigError", &error))
                        }
                        runtime::Stage::Create => Input::NotLaunched(index, obstacle("CreateContainerError", &error)),
                        runtime::Stage::Start => Input::Launched(index, Err(error.to_string())),
                    },
                },
            })
        });
    }

    pub(super) fn watch(&mut self, index: usize) {
        let Some(run) = self.life.state().slots.get(index).and_then(|slot| slot.running()) else { return };
        let (shared, id, attempt) = (self.shared.clone(), run.id.clone(), run.attempt);
        self.jobs.start(Job::Errand, async move {
            let runtime::Exit { code, oom_killed, finished_at, finished } = wait(shared.node().keeper(), &id).await;
            let (pod, ledger) = (shared.pod.borrow().clone(), shared.ledger.clone());
            let (dir, cgroups) = (shared.context().container_dir(&id), shared.node().cgroups().clone());
            let message = DISK.run(move || {
                if code.is_none() {
                    // If its record was lost with a keeper, it is still running, and would be beside its successor.
                    cgroups.remove(&prepare::container_cgroup(&pod, &id))?;
                }
                let read = |found: &Container| {
                    prepare::termination_message(&pod, found, &dir, code != Some(0), &ledger.log(&found.name, attempt))
                };
                Ok(pod.all_containers().nth(index).map(read).unwrap_or_default())
            });
            let message = message.await.unwrap_or_default();
            Message::Input(Input::Exited(index, Exit { code, oom_killed, message, finished_at, finished }))
        });
    }

    pub(super) fn run_hook(&mut self, index: usize, post_start: bool) {
        let Some(aim) = self.aim(index) else { return };
        let drained = self.drained(!post_start);
        self.jobs.start(Job::Container(index), async move {
            drained.await;
            let Some(target) = aim.target() else { return Message::Nothing };
            let hooks = target.container.lifecycle.as_deref();
            let result =
                match hooks.and_then(|hooks| if post_start { &hooks.post_start } else { &hooks.pre_stop }.as_ref()) {
                    Some(hook) => probe::run_hook(&aim.keeper, &target, hook).await.map_err(|error| error.to_string()),
                    None => Ok(()),
                };
            Message::Input(if post_start {
                Input::PostStartDone(index, result)
            } else {
                Input::PreStopDone(index, result)
            })
        });
    }

    pub(super) fn run_probe(&mut self, index: usize, kind: ProbeKind) {
        let Some(aim) = self.aim(index) else { return };
        self.jobs.start(Job::Container(index), async move {
            let Some((probe, target)) = aim.target().and_then(|target| Some((kind.of(target.container)?, target)))
            else {
                return Message::Nothing;
            };
            Message::Input(Input::Probed(index, kind, probe::run_probe(&aim.keeper, &target, probe).await))
        });
    }

    pub(super) fn signal(&mut self, index: usize, signal: i32) {
        let Some(aim) = self.aim(index) else { return };
        let drained = self.drained(signal != libc::SIGKILL);
        self.errand(async move {
            drained.await;
            aim.keeper.signal(&aim.id, signal).await
        });
    }

    /// Lets a terminating pod leave its Services first. That may take half of the grace period that is left.
    fn drained(&self, is_asked_to_stop: bool) -> Boxed<'static, ()> {
        let (node, state) = (self.shared.seats.node.clone(), self.life.state());
        let ending =
            state.ending.as_ref().filter(|it| is_asked_to_stop && matches!(it.cause, Cause::Deleted | Cause::Removed));
        let wait = ending.map(|ending| ending.deadline.since(Uptime::now()) / 2).zip(state.pod_ip.parse().ok());
        Box::pin(async move {
            if let Some((limit, ip)) = wait {
                timeout(limit.min(RULES_PATIENCE), node.gate.drained(ip)).await;
            }
        })
    }

    pub(super) fn discard(&mut self, id: String) {
        let (node, dir) = (self.shared.seats.node.clone(), self.shared.context().container_dir(&id));
        self.errand(async move {
            node.keeper().forget(&id).await?;
            node.images().release(&id)?;
            DISK.run(move || mount::remove_tree(&dir)).await
        });
    }

    pub(super) fn remove_log(&mut self, index: usize, attempt: u32) {
        let Some(container) = self.life.pod().all_containers().nth(index) else { return };
        let log = self.shared.ledger.log(&container.name, attempt);
        self.errand(DISK.run(move || logs::remove(&log)));
    }

    /// Work whose failure changes no decision, and is only reported.
    fn errand(&mut self, work: impl Future<Output = Result<()>> + 'static) {
        let shared = self.shared.clone();
        self.jobs.start(Job::Errand, async move {
            work.await.unwrap_or_else(|error| shared.warn("FailedKillPod", &error));
            Message::Nothing
        });
    }
}

async fn prepare_run(
    shared: &Shared,
    ctx: &PodContext,
    container: &Container,
    sandbox: &Sandbox,
    attempt: u32,
) -> Result<(Box<Run>, Box<ContainerSpec>), Obstacle> {
    let node = shared.node();
    let grant = || devices::grant(node, &ctx.pod, container).map_err(|error| obstacle(devices::UNAVAILABLE, &error));
    grant()?;
    let occasion = if attempt > 0 || shared.ran_before { Occasion::Restart } else { Occasion::FirstStart };
    let image = pull::image_for(ctx, node.images(), container, occasion).await?;
    timeout(RULES_PATIENCE, node.gate.caught_up()).await;
    // A pull takes long enough for a device to come back under another number.
    let grant = grant()?;
    if ctx.pod.spec.ephemeral_containers.iter().any(|added| added.name == container.name) {
        // It may be the first to mount one of the pod's volumes.
        shared.refresh_volumes(Prompt::Change).await.unwrap_or_else(|error| shared.warn("FailedMount", &error));
    }
    let volumes = shared.volumes.borrow().clone();
    let volumes = volumes.as_ref().ok_or_else(|| obstacle("CreateContainerError", &"the volumes are not set up"))?;
    let id = format!("{:016x}{:016x}", random_u64(), random_u64());
    let log = shared.ledger.log(&container.name, attempt);
    if attempt > 0 {
        Box::pin(do_without_disk(ctx, container, &id)).await;
    }
    let spec = prepare::container(ctx, container, &image, volumes, sandbox, &id, &log).await;
    let held = spec.map_err(|refusal| obstacle(&refusal.reason, &refusal.message)).and_then(|spec| {
        node.images().hold(&image, &id).map(|()| spec).map_err(|error| obstacle("CreateContainerError", &error))
    });
    let mut spec = match held {
        Ok(spec) => spec,
        Err(obstacle) => {
            // Each try has a folder of its own. One that stays goes with the pod.
            let dir = ctx.container_dir(&id);
            let _ = DISK.run(move || mount::remove_tree(&dir)).await;
            return Err(obstacle);
        }
    };
    grant.add_to(&mut spec);
    for limit in node.cgroups().unenforced(&spec.resources) {
        ctx.events.warning(&Subject::container(&ctx.pod, &container.name), "LimitNotEnforced", limit);
    }
    let run = Run {
        id,
        attempt,
        asked_image: container.image.clone(),
        stop_signal: stop_signal(ctx, container, &image.config.stop_signal),
        image: image.name,
        image_id: image.digest_ref,
        ..Run::default()
    };
    Ok((Box::new(run), Box::new(spec)))
}

/// Lets a container start again on a disk that takes no writes, by putting its writable layer in RAM.
async fn do_without_disk(ctx: &PodContext, container: &Container, id: &str) {
    let (dir, spare) = (ctx.container_dir(id), ctx.spare_dir(id));
    let bytes = (ctx.facts.capacity.memory_bytes.unsigned_abs() / 16).min(MAX_SPARE_BYTES);
    let moved = DISK.run(move || {
        let has_room = match files::create_dir(&dir) {
            Ok(()) => !room::lacks(&dir, LAUNCH_BYTES),
            Err(error) => !room::is_unwritable(&error),
        };
        if has_room {
            return Ok(false);
        }
        let _ = std::fs::remove_dir(&dir);
        mount::tmpfs(&spare, 0o700, Some(bytes)).inspect_err(|_| drop(std::fs::remove_dir(&spare))).map(|()| true)
    });
    if moved.await == Ok(true) {
        let (state, mib) = (ctx.dirs.state.display(), bytes >> 20);
        let message = format!(
            "The disk that holds {state} is full or read-only, so this run can write only {mib} MiB, to RAM. \
             Free or mend the disk, and the container's next run uses it again."
        );
        ctx.events.warning(&Subject::container(&ctx.pod, &container.name), "DiskUnwritable", message);
    }
}

fn stop_signal(ctx: &PodContext, container: &Container, of_image: &str) -> i32 {
    let own = container.lifecycle.as_ref().map(|lifecycle| lifecycle.stop_signal.as_str());
    let name = own.into_iter().chain([of_image]).find(|name| !name.is_empty()).unwrap_or("SIGTERM");
    signal_number(name).unwrap_or_else(|| {
        let message =
            format!("There is no signal called \"{name:.64}\", so the container will be stopped with SIGTERM");
        ctx.events.warning(&Subject::container(&ctx.pod, &container.name), "InvalidStopSignal", message);
        libc::SIGTERM
    })
}

/// Takes a container for lost only on the keeper's word, since starting another could make it run twice.
async fn wait(keeper: &Keeper, id: &str) -> runtime::Exit {
    loop {
        if let Ok(exit) = keeper.wait(id).await {
            return exit;
        }
        if keeper.list().await.is_ok_and(|known| known.iter().all(|record| record.id != id)) {
            return runtime::Exit {
                code: None,
                oom_killed: false,
                finished_at: Timestamp::now(),
                finished: Uptime::now(),
            };
        }
        smol::Timer::after(Duration::from_secs(1)).await;
    }
}
