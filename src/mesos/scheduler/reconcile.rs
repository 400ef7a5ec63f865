//! When to ask the master how tasks stand: explicitly by their ids, or implicitly for all that it knows.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::tasks::{Task, UNHEARD};
use crate::mesos::Agenda;
use crate::mesos::wire;
use crate::sys::clock::Uptime;

const SPACING: Duration = Duration::from_secs(15);
const IMPLICIT_PERIOD: Duration = Duration::from_secs(300);
const FIRST_WAIT: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Reconciler {
    wanted: bool,
    /// Of the explicit run under way: when to ask again, and how long the wait before that is.
    round: Option<(Uptime, Duration)>,
    implicit_at: Option<Uptime>,
    next_run: Uptime,
}

impl Reconciler {
    pub fn subscribed(&mut self, now: Uptime) {
        self.wanted = true;
        self.implicit_at.get_or_insert(now + SPACING);
    }

    pub fn want(&mut self) {
        self.wanted = true;
    }

    /// The tasks of a `RECONCILE` to send now.
    pub fn poll(&mut self, tasks: &mut BTreeMap<String, Task>, agenda: &mut Agenda) -> Option<Vec<Value>> {
        self.wanted = !tasks.is_empty() && (self.wanted || tasks.values().any(|task| agenda.is_due(Some(task.ask_at))));
        if self.wanted && agenda.is_due(Some(self.next_run)) {
            (self.wanted, self.next_run) = (false, agenda.now + SPACING);
            self.round = Some((agenda.now, FIRST_WAIT / 2));
            let ask_at = agenda.after(UNHEARD);
            tasks.values_mut().for_each(|task| (task.unanswered, task.ask_at) = (true, ask_at));
        }
        self.round.take_if(|_| !tasks.values().any(|task| task.unanswered));
        if agenda.is_due(self.implicit_at.map(|at| at.max(self.next_run))) {
            self.implicit_at = Some(agenda.after(IMPLICIT_PERIOD));
            if self.round.is_none() {
                self.next_run = agenda.now + SPACING;
                return Some(Vec::new());
            }
        }
        let wait = (self.round.filter(|(at, _)| agenda.is_due(Some(*at)))?.1 * 2).min(MAX_WAIT);
        self.round = Some((agenda.after(wait), wait));
        let remainder = tasks.iter().filter(|(_, task)| task.unanswered);
        Some(remainder.map(|(id, task)| object! {"task_id": wire::id(id), "agent_id": wire::id(&task.agent)}).collect())
    }
}
