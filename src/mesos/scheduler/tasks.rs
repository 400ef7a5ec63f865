//! Launched tasks: what their status updates mean, and what becomes of a pod that has lost its task.

use std::time::Duration;

use serde_json::Value;

use super::{Action, Scheduler, key};
use crate::api::{Failure, PODS, Reply};
use crate::mesos::request::Request;
use crate::mesos::wire::{self, read_bytes, read_id};
use crate::mesos::{AGENT_ID, Agenda, EXECUTOR_SHUTDOWN, TASK_ID, TASK_LOST};
use crate::model::{Object, parse_json, text};
use crate::sys::clock::Uptime;

/// Mesos may lose a call, and an update that the master made. So a task is asked after once it has been silent for
/// longer than two implicit reconciliations take, and sooner while it has yet to start.
pub const UNHEARD: Duration = Duration::from_secs(660);
pub const UNHEARD_STAGING: Duration = Duration::from_secs(60);
const KILL_AGAIN: Duration = Duration::from_secs(30);
/// An executor that still runs has this long to finish with a pod whose task has ended.
const SETTLE: Duration = Duration::from_secs(60);

pub struct Task {
    /// Its pod's key.
    pub pod: String,
    pub agent: String,
    pub stage: Stage,
    pub kill_at: Option<Uptime>,
    pub ask_at: Uptime,
    /// The explicit reconciliation under way has asked after it.
    pub unanswered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Staging,
    Bound,
    Running,
}

impl Scheduler {
    pub(super) fn add_task(&mut self, id: &str, pod: &str, agent: &str, stage: Stage, ask_at: Uptime) {
        let Some(entry) = self.pods.get_mut(pod).filter(|_| !self.tasks.contains_key(id)) else { return };
        entry.tasks += 1;
        let task = Task { pod: pod.into(), agent: agent.into(), stage, kill_at: None, ask_at, unanswered: false };
        self.tasks.insert(id.into(), task);
    }

    pub(super) fn status(&mut self, status: &Value, now: Uptime) {
        let (id, agent) = (read_id(&status["task_id"]), read_id(&status["agent_id"]));
        let (state, reason, message) = (text(&status["state"]), text(&status["reason"]), text(&status["message"]));
        let lost_executor = matches!(reason, "REASON_EXECUTOR_TERMINATED" | "REASON_EXECUTOR_UNREGISTERED");
        match (self.tasks.get_mut(id), wire::is_terminal(state)) {
            (Some(task), true) => {
                let is_dead = lost_executor || reason == "REASON_RECONCILIATION" || message == EXECUTOR_SHUTDOWN;
                if !is_dead
                    && state == "TASK_LOST"
                    && task.stage == Stage::Running
                    && status["source"] != "SOURCE_EXECUTOR"
                {
                    let (agent, named) = (task.agent.clone(), read_id(&status["executor_id"]));
                    let executor = if named.is_empty() { self.settings.executor.id.clone() } else { named.into() };
                    self.tell(&agent, &executor, &format!("{TASK_LOST}{id}"));
                }
                let purge_at = if is_dead { now } else { now + SETTLE };
                self.end_task(id, &format!("{state}: {message}"), purge_at, now);
            }
            (Some(task), false) => {
                let stage = match state {
                    "TASK_STARTING" => Stage::Bound,
                    "TASK_RUNNING" => Stage::Running,
                    _ => Stage::Staging,
                };
                let is_news = task.stage == Stage::Staging && stage > Stage::Staging;
                (task.stage, task.unanswered) = (task.stage.max(stage), false);
                task.ask_at = now + if task.stage == Stage::Staging { UNHEARD_STAGING } else { UNHEARD };
                if let (true, Some(entry), Some(agent)) =
                    (is_news, self.pods.get(&task.pod), self.agents.get(&task.agent))
                {
                    self.actions.push(Action::Scheduled(entry.pod.clone(), agent.host.clone()));
                }
            }
            (None, true) if lost_executor => self.reconciler.want(),
            (None, false) if matches!(state, "TASK_STARTING" | "TASK_RUNNING") => {
                self.look_up(id, agent, &status["data"])
            }
            (None, _) => {}
        }
        if let Some(uuid) = status["uuid"].as_str().filter(|uuid| !uuid.is_empty()) {
            self.call("ACKNOWLEDGE", object! {"agent_id": wire::id(agent), "task_id": wire::id(id), "uuid": uuid});
        }
    }

    /// A pod that was bound is deleted at `purge_at` if it still looks alive. One that was not waits for another offer.
    pub(super) fn end_task(&mut self, id: &str, why: &str, purge_at: Uptime, now: Uptime) {
        let Some(task) = self.tasks.remove(id) else { return };
        let Some(entry) = self.pods.get_mut(&task.pod) else { return };
        entry.tasks = entry.tasks.saturating_sub(1);
        if task.stage > Stage::Staging || entry.task_id() == Some(id) {
            entry.purge = Some((purge_at, format!("Its Mesos task ended with {why}")));
        } else if entry.task_id().is_none() {
            entry.waiting.hold(now);
            self.actions.push(Action::Unschedulable(entry.pod.clone(), format!("The launch failed with {why}")));
        }
    }

    fn look_up(&mut self, id: &str, agent: &str, data: &Value) {
        let data = parse_json(&read_bytes(data)).unwrap_or_default();
        match text(&data["metadata"]["name"]).rsplit_once('_') {
            Some((name, namespace)) => {
                let request = Request::get(PODS.named(namespace, name));
                self.actions.push(Action::LookUp { task: id.into(), agent: agent.into(), request });
            }
            None => self.kill(id, agent),
        }
    }

    /// Takes the answer to `Action::LookUp`.
    pub fn looked_up(&mut self, id: &str, agent: &str, reply: &Reply<Option<Object>>, now: Uptime) {
        match reply {
            _ if self.tasks.contains_key(id) => {}
            Ok(Some(pod)) if pod.metadata.annotation(TASK_ID) == id => {
                self.add_task(id, &key(&pod.metadata), agent, Stage::Bound, now);
            }
            // The server answers 400 for a name that no pod could have.
            Ok(_) | Err(Failure { code: Failure::NOT_FOUND | 400, .. }) => self.kill(id, agent),
            Err(_) => {}
        }
    }

    fn kill(&mut self, id: &str, agent: &str) {
        self.call("KILL", object! {"task_id": wire::id(id), "agent_id": wire::id(agent)});
    }

    /// Takes up the tasks that pods name. The oldest pod goes first, so a copy of its manifest cannot take its task.
    pub(super) fn adopt_tasks(&mut self, now: Uptime) {
        let unclaimed = self.pods.iter().filter(|(_, entry)| entry.tasks == 0 && entry.purge.is_none());
        let named = unclaimed.filter(|(_, entry)| entry.task_id().is_some() && !entry.pod.status.phase.is_terminal());
        for (key, pod) in Vec::from_iter(named.map(|(key, entry)| (key.clone(), entry.pod.clone()))) {
            let id = pod.metadata.annotation(TASK_ID);
            if self.tasks.contains_key(id) {
                self.pods.entry(key).and_modify(|entry| entry.copied = id.into());
            } else {
                self.add_task(id, &key, pod.metadata.annotation(AGENT_ID), Stage::Bound, now);
            }
        }
    }

    pub(super) fn kill_due(&mut self, agenda: &mut Agenda) {
        let mut due = Vec::new();
        for (id, task) in &mut self.tasks {
            if agenda.is_due(task.kill_at) {
                task.kill_at = Some(agenda.after(KILL_AGAIN));
                due.push((id.clone(), task.agent.clone()));
            }
        }
        due.iter().for_each(|(id, agent)| self.kill(id, agent));
    }
}
