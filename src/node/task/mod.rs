//! One task for each pod: it owns the lifecycle, saves it, and carries out what it decides.

mod admission;
mod containers;
mod jobs;
mod sandbox;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use smol::future::FutureExt;
use smol::lock::Mutex;

use super::ledger::{Inherited, Ledger};
use super::lifecycle::{Action, Cause, Input, Lifecycle, Now, Obstacle, Run, State};
use super::seats::{Seat, Seats};
use super::volumes::Volumes;
use super::{ContainerView, Node, PodContext, PodRuntime, PodView, edits, prepare};
use crate::api::events::Subject;
use crate::model::{Pod, PodStatus, ToJson};
use crate::runtime::{ContainerSpec, Record, Sandbox};
use crate::sys::bell::Bell;
use crate::sys::clock::{Timestamp, Uptime, sleep_until};
use crate::sys::pool::DISK;
use crate::sys::task::{Task, spawn};
use crate::sys::{Error, Result};
use jobs::{Job, Jobs};

/// After a failure, as on a full disk.
const SAVE_AGAIN: Duration = Duration::from_secs(10);

/// Runs the seat's pods, one after another, until no source wants one there.
pub async fn occupy(seats: Rc<Seats>, name: String, seat: Rc<Seat>, mut inherited: Option<(Inherited, Vec<Record>)>) {
    loop {
        let mut wanted = seat.wanted().filter(|_| !seats.node.is_halting());
        if let Some(pod) = wanted.take_if(|pod| pod.is_static() && inherited.is_none()) {
            wanted = Some(Box::pin(edits::before_start(&seats, &seat, pod)).await);
        }
        seat.shown.set(true);
        let task = match (inherited.take(), wanted) {
            (Some((Inherited { pod, state }, live)), _) => PodTask::new(&seats, &seat, pod, state).adopt(&live),
            (None, Some(pod)) => match admission::admit(&seats, &seat, pod).await {
                Some((pod, state)) => PodTask::new(&seats, &seat, pod, state),
                None => continue,
            },
            (None, None) => {
                seats.hold(&seat, None);
                return seats.vacate(&name);
            }
        };
        // A pod that was only halted comes back, though its source may still be silent.
        if !task.run().await {
            seat.inherited.take();
        }
    }
}

/// Erases the files of a pod that has no task.
pub(super) async fn erase(node: &Node, pod: &Pod) {
    let ledger = Ledger::of(node.dirs(), pod);
    if let Err(error) = DISK.run(move || ledger.erase()).await {
        node.events().warning(&Subject::pod(pod), "FailedKillPod", error.to_string());
    }
}

/// What a job reports.
enum Message {
    Input(Input),
    Sandbox(Result<(Sandbox, String)>),
    Prepared(usize, Result<(Box<Run>, Box<ContainerSpec>), Obstacle>),
    Bell,
    Nothing,
}

/// What the task shares with its jobs.
struct Shared {
    seats: Rc<Seats>,
    ledger: Ledger,
    /// The pod had run here before this task took it up.
    ran_before: bool,
    volumes: std::cell::RefCell<Option<Volumes>>,
    /// Held through a refresh. Containers do not take it, so a silent API server holds up no restart.
    refreshing: Mutex<()>,
    refresh: Bell,
    last_fetched: prepare::LastFetched,
    /// The latest version of the pod, for jobs that outlive an update.
    pod: std::cell::RefCell<Arc<Pod>>,
}

impl Shared {
    fn node(&self) -> &Node {
        &self.seats.node
    }

    fn context(&self) -> PodContext {
        PodContext { last_fetched: self.last_fetched.clone(), ..context(self.node(), &self.pod.borrow()) }
    }
}

pub(super) fn context(node: &Node, pod: &Arc<Pod>) -> PodContext {
    let Ledger { run_dir, state_dir, .. } = Ledger::of(node.dirs(), pod);
    PodContext {
        pod: pod.clone(),
        facts: node.facts(),
        objects: node.objects().clone(),
        last_fetched: Default::default(),
        events: node.events().clone(),
        dirs: node.parts.dirs.clone(),
        state_dir,
        run_dir,
        pod_ips: Vec::new(),
        running: Default::default(),
    }
}

struct PodTask {
    shared: Rc<Shared>,
    seat: Rc<Seat>,
    life: Lifecycle,
    jobs: Jobs,
    status: Rc<PodStatus>,
    sandbox: Sandbox,
    /// Between `Prepared` and the `Launch` that follows it at once.
    prepared: Option<Box<ContainerSpec>>,
    /// The key of the edit whose images are being fetched.
    successor: Option<String>,
    tear_down_due: bool,
    /// What the lasting record holds, or will once `lasting_write` has ended.
    lasting: String,
    lasting_write: Option<Task>,
}

fn now() -> Now {
    Now { uptime: Uptime::now(), wall: Timestamp::now() }
}

impl PodTask {
    fn new(seats: &Rc<Seats>, seat: &Rc<Seat>, pod: Arc<Pod>, state: State) -> Box<Self> {
        let ledger = Ledger::of(seats.node.dirs(), &pod);
        let lasting = ledger.lasting(seats.node.dirs()).map(|state| state.to_value().to_string()).unwrap_or_default();
        let shared = Shared {
            seats: seats.clone(),
            ledger,
            ran_before: !lasting.is_empty(),
            volumes: None.into(),
            refreshing: Mutex::new(()),
            refresh: Bell::default(),
            last_fetched: Default::default(),
            pod: pod.clone().into(),
        };
        Box::new(Self {
            shared: Rc::new(shared),
            seat: seat.clone(),
            life: Lifecycle::new(pod, state, now()),
            jobs: Jobs::default(),
            status: Rc::default(),
            sandbox: Sandbox::default(),
            prepared: None,
            successor: None,
            tear_down_due: false,
            lasting,
            lasting_write: None,
        })
    }

    /// Returns whether the pod is to start again: it moves to another network, or an earlier agent began to halt it.
    async fn run(mut self: Box<Self>) -> bool {
        self.follow_seat();
        self.update_status();
        self.publish();
        let mut save_again = None;
        loop {
            let (actions, deadline) = self.life.poll(now());
            let mut saved = Ok(());
            if self.life.take_changed() || save_again.is_some_and(|at| at <= Uptime::now()) {
                self.update_status();
                saved = self.save().await.inspect_err(|error| self.shared.warn("FailedSave", error));
                save_again = saved.is_err().then(|| Uptime::now() + SAVE_AGAIN);
                self.publish();
            }
            for action in actions {
                self.act(action, &saved);
            }
            if self.tear_down_due && !self.jobs.any(Job::Errand) {
                self.tear_down();
            }
            let (is_halting, cause) = (self.shared.node().is_halting(), self.life.cause());
            if (is_halting || matches!(cause, Some(Cause::Removed | Cause::Halted))) && self.life.is_released() {
                let (pod, shared, seat) = (self.life.pod().clone(), self.shared.clone(), self.seat.clone());
                let returns = cause == Some(Cause::Halted) && !is_halting;
                self.leave().await;
                if returns && seat.wanted().is_some_and(|edit| edit.key() != pod.key()) {
                    edits::put_back(shared.node(), &seat, pod);
                }
                return returns;
            }
            let message = self.next(deadline.into_iter().chain(save_again).min()).await;
            self.receive(message);
        }
    }

    async fn next(&mut self, deadline: Option<Uptime>) -> Message {
        let bell = async {
            self.seat.bell.rung().await;
            Message::Bell
        };
        let timer = async {
            sleep_until(deadline).await;
            Message::Nothing
        };
        bell.or(self.jobs.next()).or(timer).await
    }

    fn receive(&mut self, message: Message) {
        let input = match message {
            Message::Input(input) => input,
            Message::Sandbox(Err(error)) => Input::SandboxReady(Err(error.to_string())),
            Message::Sandbox(Ok((sandbox, ip))) => {
                self.sandbox = sandbox;
                self.keep_volumes_fresh();
                self.await_name_servers();
                Input::SandboxReady(Ok(ip))
            }
            Message::Prepared(index, prepared) => {
                let (run, spec) =
                    prepared.map_or_else(|obstacle| (Err(obstacle), None), |(run, spec)| (Ok(run), Some(spec)));
                self.prepared = spec;
                Input::Prepared(index, run)
            }
            Message::Bell => return self.follow_seat(),
            Message::Nothing => return,
        };
        let give_up = match &input {
            _ if !self.shared.seats.once => None,
            Input::VolumesReady(Err(message)) | Input::SandboxReady(Err(message)) => Some(message.clone()),
            Input::Prepared(_, Err(why)) | Input::NotLaunched(_, why) => {
                Some(format!("{}: {}", why.reason, why.message))
            }
            _ => None,
        };
        let has_address = matches!(input, Input::SandboxReady(Ok(_)));
        self.life.handle(input, now());
        if has_address {
            self.follow_network();
        }
        if let Some(message) = give_up {
            self.life.handle(Input::Fail { reason: "CannotStart", message }, now());
        }
    }

    /// Catches up with what the sources want in this seat.
    fn follow_seat(&mut self) {
        let (current, wanted) = (self.life.pod().clone(), self.seat.wanted());
        let mut stirred = self.seat.stirred.take();
        if let Some(eviction) = self.seat.eviction.take().filter(|eviction| eviction.0 == current.key()) {
            self.life.handle(eviction.1, now());
        }
        // A forced deletion shortens the grace period in an update that comes just before the removal.
        if let Some(last) = self.seat.dropped.take().filter(|last| last.key() == current.key() && wanted.is_none()) {
            self.life.handle(Input::Updated(last), now());
        }
        match wanted {
            Some(pod) if pod.key() == current.key() => {
                self.abandon_successor();
                if !Arc::ptr_eq(&pod, &current) {
                    let (old, new) = (&current.metadata, &pod.metadata);
                    stirred |= old.generation != new.generation
                        || old.labels != new.labels
                        || old.annotations != new.annotations;
                    self.life.handle(Input::Updated(pod), now());
                    self.shared.pod.replace(self.life.pod().clone());
                }
            }
            Some(pod) if self.is_worth_keeping() => self.prepare_successor(pod),
            // It keeps its data, to stand in for the edit when it starts again.
            Some(_) if self.life.cause() == Some(Cause::Halted) => self.abandon_successor(),
            _ => {
                self.abandon_successor();
                self.life.handle(Input::End(Cause::Removed), now());
            }
        }
        if self.shared.node().is_halting() {
            self.abandon_successor();
            self.life.handle(Input::End(Cause::Halted), now());
        } else if stirred {
            self.life.handle(Input::Nudge, now());
            self.shared.refresh.ring();
            self.follow_network();
        }
    }

    fn act(&mut self, action: Action, saved: &Result<()>) {
        match action {
            Action::SetUpVolumes => self.set_up_volumes(),
            Action::CreateSandbox => self.create_sandbox(),
            Action::Prepare { index, attempt } => self.prepare(index, attempt),
            Action::Launch(index) => self.launch(index, saved.clone()),
            Action::Watch(index) => self.watch(index),
            Action::PostStart(index) => self.run_hook(index, true),
            Action::PreStop(index) => self.run_hook(index, false),
            Action::Probe(index, kind) => self.run_probe(index, kind),
            Action::Cancel(index) => self.jobs.cancel(Job::Container(index)),
            Action::Signal(index, signal) => self.signal(index, signal),
            Action::Discard { id } => self.discard(id),
            Action::RemoveLog { index, attempt } => self.remove_log(index, attempt),
            Action::TearDown => self.tear_down_due = true,
            Action::Event { index, warning, reason, message } => {
                let (pod, events) = (self.life.pod(), self.shared.node().events());
                let container = index.and_then(|index| pod.all_containers().nth(index));
                let subject = container.map_or_else(|| Subject::pod(pod), |found| Subject::container(pod, &found.name));
                if warning {
                    events.warning(&subject, reason, message)
                } else {
                    events.normal(&subject, reason, message)
                }
            }
        }
    }

    fn update_status(&mut self) {
        let host_ip = self.shared.node().facts().ip.map(|ip| ip.to_string()).unwrap_or_default();
        let status = self.life.status(&host_ip, Timestamp::now());
        if status != *self.status {
            self.status = Rc::new(status);
        }
    }

    /// An error means that a launch could be forgotten, and so repeated.
    async fn save(&mut self) -> Result<()> {
        let (pod, state, ledger) = (self.life.pod(), self.life.state(), &self.shared.ledger);
        ledger.save(pod, state)?;
        let Some(lasting) = self.life.lasting() else { return Ok(()) };
        let binding = lasting.outcome.is_some() || lasting.slots.iter().any(|slot| slot.run.is_some());
        let json = lasting.to_value().to_string();
        // A record that holds only the start time waits until a container runs, to keep its fsync off that path.
        if json == self.lasting || !(binding || state.slots.iter().any(|slot| slot.run.is_some())) {
            return Ok(());
        }
        if let Some(earlier) = self.lasting_write.take() {
            earlier.await;
        }
        let (ledger, bytes, shared) = (ledger.clone(), json.clone(), self.shared.clone());
        let write = DISK.run(move || ledger.save_lasting(&bytes));
        if binding {
            write.await?;
        } else {
            self.lasting_write =
                Some(spawn(async move { write.await.unwrap_or_else(|error| shared.warn("FailedSave", &error)) }));
        }
        self.lasting = json;
        Ok(())
    }

    fn publish(&self) {
        let (pod, state, ledger) = (self.life.pod(), self.life.state(), &self.shared.ledger);
        let containers = pod.all_containers().zip(&state.slots).enumerate().filter_map(|(index, (container, slot))| {
            let run = slot.run.as_ref()?;
            Some(ContainerView {
                name: container.name.clone(),
                id: run.id.clone(),
                running: run.end.is_none(),
                cgroup: prepare::container_cgroup(pod, &run.id),
                log: ledger.log(&container.name, run.attempt),
                previous_log: self.life.last_run(index).map(|last| ledger.log(&container.name, last.attempt)),
            })
        });
        let removal = state.ending.as_ref().filter(|ending| ending.cause == Cause::Removed);
        let left = removal.map(|ending| ending.deadline.since(Uptime::now()).as_secs().cast_signed());
        let runtime = PodRuntime {
            removed_by: left.map(|left| Timestamp::from_seconds(Timestamp::now().seconds.saturating_add(left))),
            netns: self.sandbox.net.clone().filter(|_| state.has_sandbox),
            cgroup: prepare::pod_cgroup(pod),
            containers: containers.collect(),
            released: self.life.is_released() && state.outcome.is_some(),
        };
        // A refused static pod takes freed room at once. So a static pod keeps its host ports through the tear-down,
        // and one that is leaving keeps all its room for its successor.
        let holds = state.outcome.is_none() || (pod.is_static() && state.has_sandbox);
        if holds || !pod.is_static() || removal.is_none() {
            self.shared.seats.hold(&self.seat, holds.then_some(pod));
        }
        let view = PodView { pod: pod.clone(), status: self.status.clone(), runtime: Rc::new(runtime) };
        self.shared.node().publish(&pod.key(), Some(view));
    }

    async fn leave(mut self: Box<Self>) {
        if let Some(write) = self.lasting_write.take() {
            write.await;
        }
        for run in self.life.state().slots.iter().filter_map(|slot| slot.run.as_ref()) {
            self.shared.node().images().note_use(&run.image);
        }
        let (ledger, erase) = (self.shared.ledger.clone(), self.life.cause() == Some(Cause::Removed));
        if let Err(error) = DISK.run(move || if erase { ledger.erase() } else { ledger.close() }).await {
            self.shared.warn("FailedKillPod", &error);
        }
        self.shared.node().publish(&self.life.pod().key(), None);
    }
}

impl Shared {
    fn warn(&self, reason: &'static str, error: &Error) {
        self.node().events().warning(&Subject::pod(&self.pod.borrow()), reason, error.to_string());
    }
}
