//! The executor: runs each task as a pod on this node, and tells the agent how it fares.
//!
//! No I/O and no clock. Give it its inputs, then `poll` it and carry out the actions.

mod environment;
pub mod shell;
mod task;
#[cfg(test)]
mod tests;
mod updates;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub(super) use environment::Environment;
use environment::Profile;
use serde_json::Value;
use task::{LOSS_ACCEPTED, NOTHING_TO_KILL, POD_DELETED, Stage, Task, Verdict};
use updates::Updates;

use super::registry::{Change, Event, Registry};
use super::request::{Request, Verb};
use super::wire::{self, read_bytes, read_id, read_integer};
use super::{Agenda, EXECUTOR_SHUTDOWN, KAMIKAZE, TASK_LOST};
use crate::api::Reply;
use crate::config::Op;
use crate::model::{Object, Phase, Pod, PodStatus, items, parse_json};
use crate::sys::clock::Uptime;

/// So many ended tasks are remembered, so that a late message about one causes no second terminal update.
const REMEMBERED: usize = 1024;
const MAX_TASKS: usize = 1024;

/// Zero means no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub launch_grace: Duration,
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { launch_grace: Duration::from_secs(5 * 60), idle_timeout: Duration::from_secs(20 * 60) }
    }
}

/// A pod from the `api` source, as the node has it.
pub(super) struct Local {
    pub uid: String,
    pub status: Rc<PodStatus>,
    /// It has ended, and holds nothing.
    pub released: bool,
}

pub(super) enum Action {
    Call(Value),
    /// For this task. Its answer goes to `answered`.
    Request(String, Request),
    /// The merge's new list.
    Publish(Vec<Arc<Pod>>),
    /// Bring the Node in line with the agent.
    Describe(Profile),
    /// Stop every pod, by force from this time, and then call `stopped`.
    Stop {
        why: &'static str,
        by: Uptime,
    },
    Exit,
}

pub(super) struct Executor {
    environment: Environment,
    limits: Limits,
    connected: bool,
    /// When to give up on an agent that has gone.
    recover_by: Option<Uptime>,
    idle_since: Option<Uptime>,
    /// Set once it is shutting down.
    exit_by: Option<Uptime>,
    registry: Registry,
    /// The merge's list is out of date.
    stale: bool,
    tasks: Vec<Task>,
    ended: VecDeque<String>,
    updates: Updates,
    actions: Vec<Action>,
    stopped: bool,
}

fn call(environment: &Environment, kind: &str, details: Value) -> Value {
    let mut call = wire::call(kind, &environment.framework, details);
    call["executor_id"] = wire::id(&environment.executor);
    call
}

impl Executor {
    pub fn new(environment: Environment, limits: Limits, node: &str, seed: u64, now: Uptime) -> Self {
        Self {
            updates: Updates::new(&environment.executor, seed),
            environment,
            limits,
            connected: false,
            recover_by: None,
            idle_since: Some(now),
            exit_by: None,
            registry: Registry::new(node),
            // An empty list, so that the source counts as seen.
            stale: true,
            tasks: Vec::new(),
            ended: VecDeque::new(),
            actions: Vec::new(),
            stopped: false,
        }
    }

    pub fn subscription(&self) -> Value {
        call(&self.environment, "SUBSCRIBE", self.updates.unacknowledged())
    }

    pub fn event(&mut self, event: &Value, now: Uptime) {
        let (kind, details) = wire::open(event);
        match kind {
            "ACKNOWLEDGED" => self.updates.acknowledged(&details["uuid"]),
            "SUBSCRIBED" => {
                (self.connected, self.recover_by) = (true, None);
                self.actions.extend(self.exit_by.is_none().then(|| Action::Describe(Profile::read(details))));
            }
            _ if self.exit_by.is_some() => {}
            "LAUNCH" => self.launch(&details["task"], now),
            "LAUNCH_GROUP" => {
                for info in items(&details["task_group"]["tasks"]) {
                    self.end_unknown(read_id(&info["task_id"]), ("TASK_FAILED", "task-groups-unsupported"));
                }
            }
            "KILL" => {
                let nanos = read_integer(&details["kill_policy"]["grace_period"]["nanoseconds"]);
                // A grace period of zero would have the server forget the pod while it still ran.
                let seconds = nanos.map(|nanos| (nanos.saturating_add(999_999_999) / 1_000_000_000).max(1));
                self.kill(read_id(&details["task_id"]), POD_DELETED, seconds);
                self.end_unknown(read_id(&details["task_id"]), NOTHING_TO_KILL);
            }
            "MESSAGE" => match &*String::from_utf8_lossy(&read_bytes(&details["data"])) {
                KAMIKAZE if self.is_idle() => self.shut_down("the scheduler has no more use for it", now),
                message => {
                    message.strip_prefix(TASK_LOST).into_iter().for_each(|id| self.kill(id, LOSS_ACCEPTED, None))
                }
            },
            "SHUTDOWN" => self.shut_down("the agent asked it to", now),
            _ => {}
        }
    }

    pub fn disconnected(&mut self, now: Uptime) {
        self.connected = false;
        self.recover_by.get_or_insert(now + self.environment.recovery);
    }

    /// Takes what the `api` source would have sent to the merge.
    pub fn watched(&mut self, op: Op, pods: &[Arc<Pod>], now: Uptime) {
        self.registry.watched(op, pods, now);
        self.follow_registry();
    }

    pub fn answered(&mut self, id: &str, verb: Verb, reply: &Reply<Option<Object>>, now: Uptime) {
        if verb == Verb::Delete {
            self.task(id).into_iter().for_each(|task| task.deletion_answered(reply, now));
        } else if let Err(failure) = self.registry.answered(id, verb, reply, now) {
            self.end(id, ("TASK_FAILED", failure));
        }
        self.follow_registry();
    }

    /// Half of the agent's grace period is the pods', and most of the rest is for telling the agent.
    pub fn shut_down(&mut self, why: &'static str, now: Uptime) {
        if self.exit_by.is_none() {
            let grace = self.environment.shutdown_grace;
            self.exit_by = Some(now + grace / 5 * 4);
            self.actions.push(Action::Stop { why, by: now + grace / 2 });
            self.registry.clear();
        }
    }

    pub fn stopped(&mut self) {
        self.stopped = true;
        for task in std::mem::take(&mut self.tasks) {
            self.end(&task.id, ("TASK_KILLED", EXECUTOR_SHUTDOWN));
        }
    }

    /// What to do now, and when to ask again if nothing happens first.
    pub fn poll(&mut self, local: &[Local], now: Uptime) -> (Vec<Action>, Option<Uptime>) {
        let agenda = &mut Agenda::new(now);
        if self.exit_by.is_none() {
            self.advance(local, agenda);
        }
        if self.connected {
            let due = self.updates.poll(agenda).into_iter();
            self.actions.extend(due.map(|details| Action::Call(call(&self.environment, "UPDATE", details))));
        }
        let is_done = self.stopped && (self.updates.is_empty() || !self.connected);
        if agenda.is_due(self.exit_by) || is_done {
            self.actions.push(Action::Exit);
        }
        (std::mem::take(&mut self.actions), agenda.next)
    }

    fn advance(&mut self, local: &[Local], agenda: &mut Agenda) {
        let (mut overdue, mut over) = (Vec::new(), Vec::new());
        for task in self.tasks.iter_mut().filter(|task| task.stage != Stage::Binding) {
            let local = local.iter().find(|local| local.uid == task.pod.metadata.uid);
            if let Some(Local { status, .. }) = local.filter(|local| local.status.phase != Phase::Pending) {
                task.launch_by = None;
                if status.phase == Phase::Running && task.stage == Stage::Starting {
                    task.stage = Stage::Running;
                    let message = format!("pod-running:{}", task.pod.full_name());
                    self.updates.push(&task.id, "TASK_RUNNING", &message, Some(task.data(status)));
                }
            }
            match task.verdict(local) {
                Some(verdict) => over.push((task.id.clone(), verdict)),
                None if agenda.is_due(task.launch_by) => overdue.push(task.id.clone()),
                None => {}
            }
        }
        over.into_iter().for_each(|(id, verdict)| self.end(&id, verdict));
        overdue.into_iter().for_each(|id| self.kill(&id, POD_DELETED, None));
        if std::mem::take(&mut self.stale) {
            self.actions.push(Action::Publish(self.registry.pods()));
        }
        for task in self.tasks.iter_mut().filter(|task| task.stage != Stage::Binding) {
            self.actions.extend(task.deletion_due(agenda).map(|request| Action::Request(task.id.clone(), request)));
        }
        self.actions.extend(self.registry.poll(agenda).into_iter().map(|(id, request)| Action::Request(id, request)));

        self.idle_since = self.is_idle().then(|| self.idle_since.unwrap_or(agenda.now));
        if agenda.is_due(self.idle_since.and_then(|since| deadline(since, self.limits.idle_timeout))) {
            self.shut_down("it has had no task for its idle timeout", agenda.now);
        } else if agenda.is_due(self.recover_by) {
            self.shut_down("the agent is gone", agenda.now);
        }
    }

    fn launch(&mut self, info: &Value, now: Uptime) {
        let id = read_id(&info["task_id"]);
        if self.knows(id) {
            return;
        }
        self.updates.launched(info);
        self.idle_since = None;
        let pod = match self.connected {
            false => Err("executor-unregistered"),
            true if self.tasks.len() >= MAX_TASKS => Err("too-many-tasks"),
            true => read_pod(&info["data"]),
        };
        match pod.and_then(|pod| Ok((self.registry.bind(id, pod.clone())?, pod))) {
            Ok((request, pod)) => {
                self.tasks.push(Task::new(id, pod, deadline(now, self.limits.launch_grace)));
                self.actions.push(Action::Request(id.into(), request));
            }
            Err(failure) => self.end(id, ("TASK_FAILED", failure)),
        }
    }

    fn follow_registry(&mut self) {
        while let Some(Event { change, task: id, pod }) = self.registry.next_event() {
            self.stale |= change != Change::Bound;
            let Some(task) = self.tasks.iter_mut().find(|task| task.id == id) else { continue };
            match change {
                Change::Bound => {
                    task.stage = Stage::Starting;
                    self.updates.push(&id, "TASK_STARTING", "create-binding-success", Some(task.data(&pod.status)));
                }
                Change::Updated => task.pod = pod,
                Change::Deleted => task.gone = true,
                Change::IncompatibleUpdate => self.kill(&id, POD_DELETED, None),
            }
        }
    }

    /// The pod stops here and now, whether or not the server can be told.
    fn kill(&mut self, id: &str, verdict: Verdict, grace_seconds: Option<i64>) {
        if let Some(grace_seconds) = self.task(id).map(|task| task.kill(verdict, grace_seconds)) {
            self.registry.stop(id, grace_seconds);
            self.stale |= self.registry.pod(id).is_some();
        }
    }

    /// The one way to a terminal update.
    fn end(&mut self, id: &str, (state, message): Verdict) {
        self.tasks.retain(|task| task.id != id);
        self.registry.retire(id);
        self.updates.push(id, state, message, None);
        if self.ended.len() == REMEMBERED {
            self.ended.pop_front();
        }
        self.ended.push_back(id.into());
    }

    fn end_unknown(&mut self, id: &str, verdict: Verdict) {
        if !self.knows(id) {
            self.end(id, verdict);
        }
    }

    /// Nothing can be reported of a task that has no id, or to an agent that acknowledges nothing. Those count as known.
    fn knows(&self, id: &str) -> bool {
        id.is_empty()
            || self.updates.is_full()
            || self.tasks.iter().map(|task| &task.id).chain(&self.ended).any(|known| known == id)
    }

    fn task(&mut self, id: &str) -> Option<&mut Task> {
        self.tasks.iter_mut().find(|task| task.id == id)
    }

    fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.registry.is_empty()
    }
}

fn deadline(from: Uptime, limit: Duration) -> Option<Uptime> {
    (!limit.is_zero()).then(|| from + limit)
}

fn read_pod(data: &Value) -> Result<Arc<Pod>, &'static str> {
    let value = parse_json(&read_bytes(data)).unwrap_or_default();
    let is_whole = |pod: &Pod| {
        let meta = &pod.metadata;
        value["apiVersion"] == "v1"
            && value["kind"] == "Pod"
            && ![&meta.name, &meta.namespace, &meta.uid].contains(&&String::new())
    };
    Pod::from_value(&value).ok().filter(is_whole).map(Arc::new).ok_or("unmarshal-task-data-failure")
}
