//! The real scheduler and a hundred real executors, between a model of Mesos and one of Kubernetes, over a network
//! that loses, repeats and reorders. Each machine is polled only after an input or at the deadline that it gave.

mod cluster;
mod master;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use master::{Agent, Task};
use serde_json::{Value, json};

use super::executor::{self, Local};
use super::scheduler::{self, Scheduler};
use super::testing::{at, event, new_pod, settings};
use super::wire::{self, read_id};
use crate::model::{Phase, Pod, items, text};
use crate::sys::clock::Uptime;

const AGENTS: usize = 100;
const PODS: usize = 250;
const TICK: Duration = Duration::from_millis(200);
/// Pods come and faults happen up to here. Messages are lost to the end.
const STORM_SECONDS: u64 = 100;
const MAX_SECONDS: u64 = 2500;

type Step = Rc<dyn Fn(&mut World)>;

struct World {
    random: fastrand::Rng,
    now: Uptime,
    /// By time, and then by when they were sent.
    steps: BTreeMap<(Uptime, u64), Step>,
    sent: u64,
    scheduler: Scheduler,
    /// Counts restarts, so that a new scheduler gets no answer that was meant for an old one.
    generation: u32,
    scheduler_due: Option<Uptime>,
    agents: Vec<Agent>,
    tasks: BTreeMap<String, Task>,
    /// The API server's, by name.
    pods: BTreeMap<String, Value>,
    nodes: Vec<Value>,
    /// When the last event of each watch arrives. Watches keep their order. The scheduler's is the last.
    watches: Vec<Uptime>,
    accepted: BTreeSet<String>,
    /// The uuids of each task's updates, as its executor sent them, and whether each is terminal.
    updates: BTreeMap<String, Vec<(Value, bool)>>,
    /// The pods that a node has started.
    started: BTreeSet<String>,
    /// How often each kind of thing happened.
    tally: BTreeMap<String, u32>,
}

impl World {
    fn after(&mut self, millis: u64, step: Step) {
        self.sent += 1;
        self.steps.insert((self.now + Duration::from_millis(millis), self.sent), step);
    }

    /// Tells whether any copy is on its way.
    fn send(&mut self, step: impl Fn(&mut World) + 'static) -> bool {
        let (step, copies): (Step, _) = (Rc::new(step), [0, 2, 1, 1, 1, 1, 1, 1, 1, 1][self.random.usize(..10)]);
        self.count(["lost", "sent", "repeated"][copies]);
        for _ in 0..copies {
            let longest = if self.random.u8(..20) == 0 { 8000 } else { 600 };
            let delay = self.random.u64(..longest);
            self.after(delay, step.clone());
        }
        copies > 0
    }

    fn count(&mut self, what: &str) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn scheduler(&mut self) -> &mut Scheduler {
        self.scheduler_due = Some(self.now);
        &mut self.scheduler
    }

    fn tell_scheduler(&mut self, kind: &str, details: Value) {
        let (event, generation) = (event(kind, details), self.generation);
        self.send(move |world| {
            let now = world.now;
            if world.generation == generation {
                world.scheduler().event(&event, now);
            }
        });
    }

    fn restart_scheduler(&mut self) {
        self.generation += 1;
        self.agents.iter_mut().for_each(|agent| agent.offer = None);
        let (mut new, subscribed) =
            (Scheduler::new(settings(), "f", self.random.u64(..)), json!({"framework_id": {"value": "f"}}));
        self.pods.values().for_each(|pod| new.put_pod(Pod::from_value(pod).unwrap()));
        self.nodes.iter().for_each(|node| cluster::show_node(&mut new, node));
        new.event(&event("SUBSCRIBED", subscribed), self.now);
        *self.scheduler() = new;
    }

    fn poll_scheduler(&mut self) {
        let (actions, now, generation);
        ((actions, self.scheduler_due), now, generation) = (self.scheduler.poll(self.now), self.now, self.generation);
        for action in actions {
            match action {
                scheduler::Action::Call(call) => {
                    for offer in items(&call["accept"]["offer_ids"]) {
                        assert!(self.accepted.insert(read_id(offer).into()), "{offer} is used twice");
                    }
                    let copy = call.clone();
                    // A call that seems to have failed may have arrived, and the other way round.
                    let received = self.send(move |world| world.master_takes(&copy)) == (self.random.u8(..10) > 0);
                    self.scheduler().called(&call, received, now);
                }
                scheduler::Action::LookUp { task, agent, request } => self.request(request, move |world, reply| {
                    let now = world.now;
                    if world.generation == generation {
                        world.scheduler().looked_up(&task, &agent, reply, now);
                    }
                }),
                scheduler::Action::Tend(host, _) => self.register(&host),
                scheduler::Action::Purge(pod, _) => {
                    self.count("purged");
                    self.send(move |world| world.remove_pod(&pod.metadata.name));
                }
                scheduler::Action::Reconnect => self.restart_scheduler(),
                scheduler::Action::Unschedulable(..) | scheduler::Action::Scheduled(..) => {}
            }
        }
    }

    fn poll_executor(&mut self, index: usize) {
        let agent = &mut self.agents[index];
        let Some(executor) = agent.executor.as_mut().filter(|_| agent.due.is_some_and(|due| due <= self.now)) else {
            return;
        };
        let (actions, run, local) = {
            let local: Vec<Local> = agent.pods.values().map(cluster::Running::view).collect();
            let (actions, due) = executor.poll(&local, self.now);
            agent.due = due;
            (actions, agent.run, local)
        };
        for action in actions {
            match action {
                executor::Action::Call(call) => {
                    let status = call["update"]["status"].clone();
                    self.check_update(&status, &local);
                    self.send(move |world| world.agent_takes(index, run, &status));
                }
                executor::Action::Request(task, request) => self.request(request.clone(), move |world, reply| {
                    world.executor(index, run, &|executor, now| executor.answered(&task, request.verb, reply, now));
                }),
                executor::Action::Publish(pods) => self.run_pods(index, &pods),
                executor::Action::Describe(_) => {}
                executor::Action::Stop { .. } => {
                    self.agents[index].pods.clear();
                    self.executor(index, run, &|executor, _| executor.stopped());
                }
                executor::Action::Exit => {
                    self.count("exited");
                    self.end_executor(index, "REASON_EXECUTOR_TERMINATED");
                }
            }
        }
    }

    fn check_update(&mut self, status: &Value, local: &[Local]) {
        let (task, is_terminal) = (read_id(&status["task_id"]), wire::is_terminal(text(&status["state"])));
        let made = self.updates.entry(task.into()).or_default();
        if made.iter().all(|(uuid, _)| *uuid != status["uuid"]) {
            assert!(made.iter().all(|(_, ended)| !ended), "{task} has an update after its terminal one: {status}");
            let pod = &self.tasks[task].pod;
            // One that came to the node already deleted is pending for a moment, and never starts.
            let still_runs = local.iter().any(|local| local.uid == *pod && local.status.phase == Phase::Running);
            assert!(!(is_terminal && !made.is_empty() && still_runs), "{task} ends while its pod runs: {status}");
            made.push((status["uuid"].clone(), is_terminal));
            self.count(text(&status["state"]));
        }
    }

    fn storm(&mut self) {
        for index in 0..PODS {
            let (name, begins) = (format!("p{index}"), self.random.u64(..STORM_SECONDS * 500));
            let mut pod =
                new_pod(&name, json!({"spec": {"containers": [{"name": "main", "ports": [{"containerPort": 80}]}]}}));
            if index % 5 == 0 {
                pod["spec"]["nodeName"] = format!("n{}", self.random.usize(..AGENTS)).into();
            }
            if index % 2 == 0 {
                pod["spec"]["restartPolicy"] = "Never".into();
            } else {
                let (lasts, by_force) = (self.random.u64(..STORM_SECONDS * 500), index % 3 == 0);
                self.after(begins + lasts, Rc::new(move |world| world.delete_pod(&name, by_force)));
            }
            self.after(begins, Rc::new(move |world| world.put_pod(pod.clone())));
        }
        for fault in 0..30 {
            let (when, index) = (self.random.u64(..STORM_SECONDS * 1000), self.random.usize(..AGENTS));
            let strike = move |world: &mut World| match fault % 10 {
                0 => world.restart_scheduler(),
                1..=3 => world.end_executor(index, "REASON_EXECUTOR_TERMINATED"),
                4 => world.end_executor(index, "REASON_AGENT_REMOVED"),
                _ => world.restart_agent(index),
            };
            self.after(when, Rc::new(strike));
        }
    }

    fn is_calm(&self) -> bool {
        self.now > at(STORM_SECONDS)
            && self
                .pods
                .values()
                .all(|pod| pod["status"]["phase"] == "Succeeded" && pod["metadata"]["deletionTimestamp"].is_null())
            && self.tasks.values().all(|task| task.terminal_updates > 0 && task.unacknowledged.is_empty())
            && self.agents.iter().all(|agent| agent.executor.is_none())
    }
}

fn simulate(seed: u64) -> World {
    let (steps, tasks, pods, nodes, accepted, updates, started, tally) = Default::default();
    let mut world = World {
        random: fastrand::Rng::with_seed(seed),
        now: at(0),
        steps,
        sent: 0,
        scheduler: Scheduler::new(settings(), "", 0),
        generation: 0,
        scheduler_due: None,
        agents: (0..AGENTS).map(|_| Agent::default()).collect(),
        tasks,
        pods,
        nodes,
        watches: vec![at(0); AGENTS + 1],
        accepted,
        updates,
        started,
        tally,
    };
    world.restart_scheduler();
    world.storm();
    for tick in 0.. {
        world.now = world.now + TICK;
        while let Some(due) = world.steps.first_entry().filter(|step| step.key().0 <= world.now) {
            due.remove()(&mut world);
        }
        if tick % 5 == 0 {
            world.master_second();
            (0..AGENTS).for_each(|index| world.node_second(index));
            if world.is_calm() {
                break;
            }
            assert!(world.now < at(MAX_SECONDS), "seed {seed} never settles: {:?}", world.tally);
        }
        if world.scheduler_due.is_some_and(|due| due <= world.now) {
            world.poll_scheduler();
        }
        (0..AGENTS).for_each(|index| world.poll_executor(index));
    }
    world
}

/// `MESOS_SEEDS=100` tries more.
#[test]
fn every_task_ends_once_and_no_offer_is_used_twice() {
    for seed in 0..std::env::var("MESOS_SEEDS").map_or(2, |count| count.parse().unwrap()) {
        let world = simulate(seed);
        assert!(world.tasks.values().all(|task| task.terminal_updates == 1), "seed {seed}");
        assert!(world.tasks.len() > PODS / 2 && world.pods.len() > PODS / 3, "seed {seed}: {:?}", world.tally);
        for what in ["lost", "repeated", "exited", "TASK_RUNNING", "TASK_FINISHED", "TASK_KILLED"] {
            assert!(world.tally.contains_key(what), "seed {seed} has no {what}: {:?}", world.tally);
        }
        println!("seed {seed}: {} tasks by {:?}: {:?}", world.tasks.len(), world.now.since(at(0)), world.tally);
    }
}
