//! Status updates on their way to the agent. Each is kept until it is acknowledged, and a task's next waits for that.

use std::time::Duration;

use serde_json::Value;

use crate::mesos::Agenda;
use crate::mesos::wire::{self, Uuids, read_id};
use crate::sys::clock::Uptime;

/// The agent acknowledges an update as soon as it has stored it, and ignores a repeat.
const SEND_AGAIN: Duration = Duration::from_secs(2);
/// With so many unacknowledged, no new task is taken on.
const MAX_KEPT: usize = 4096;

pub struct Updates {
    executor: String,
    uuids: Uuids,
    /// The oldest first, each with the time to send it.
    kept: Vec<(Value, Uptime)>,
    /// The `TaskInfo` of each task that has no acknowledged update.
    unheard_of: Vec<Value>,
}

impl Updates {
    pub fn new(executor: &str, seed: u64) -> Self {
        Self { executor: executor.into(), uuids: Uuids::new(seed), kept: Vec::new(), unheard_of: Vec::new() }
    }

    pub fn launched(&mut self, info: &Value) {
        self.unheard_of.push(info.clone());
    }

    pub fn push(&mut self, task: &str, state: &str, message: &str, data: Option<Value>) {
        let status = object! {
            "task_id": wire::id(task),
            "executor_id": wire::id(&self.executor),
            "source": "SOURCE_EXECUTOR",
            "uuid": wire::bytes(&self.uuids.raw()),
            "state": state,
            "message": message,
            "data": data.map(|data| wire::bytes(data.to_string().as_bytes())),
        };
        self.kept.push((status, Uptime::default()));
    }

    pub fn acknowledged(&mut self, uuid: &Value) {
        if let Some(at) = self.kept.iter().position(|(status, _)| status["uuid"] == *uuid) {
            let (status, _) = self.kept.remove(at);
            self.unheard_of.retain(|info| read_id(&info["task_id"]) != read_id(&status["task_id"]));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.kept.len() >= MAX_KEPT
    }

    /// The details of `SUBSCRIBE`.
    pub fn unacknowledged(&self) -> Value {
        let updates = Value::Array(self.kept.iter().map(|(status, _)| object! {"status": status.clone()}).collect());
        object! {"unacknowledged_updates": updates, "unacknowledged_tasks": self.unheard_of.clone()}
    }

    /// The details of each `UPDATE` to send now.
    pub fn poll(&mut self, agenda: &mut Agenda) -> Vec<Value> {
        let (mut due, mut ahead) = (Vec::new(), Vec::new());
        for (status, send_at) in &mut self.kept {
            let task = read_id(&status["task_id"]);
            if !ahead.contains(&task) && agenda.is_due(Some(*send_at)) {
                *send_at = agenda.after(SEND_AGAIN);
                due.push(object! {"status": status.clone()});
            }
            ahead.push(task);
        }
        due
    }
}
