//! Mesos's part: offers, launches, and status updates that are repeated until they are acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::Running;
use super::{AGENTS, World};
use crate::mesos::executor::{Executor, Limits};
use crate::mesos::resources::{Resources, Size};
use crate::mesos::testing::{data, environment, event, merged, scalar, settings};
use crate::mesos::wire::{self, read_id};
use crate::model::{items, text};
use crate::sys::clock::Uptime;

const SIZE: Size = Size { cpus: 1000, mem: 512_000 };
const EXECUTOR: Size = Size { cpus: 250, mem: 128_000 };
const PORTS: std::ops::Range<u64> = 31000..31004;
const OFFER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Agent {
    pub executor: Option<Executor>,
    /// Counts executors.
    pub run: u32,
    pub due: Option<Uptime>,
    pub pods: BTreeMap<String, Running>,
    /// Its id, and when it is rescinded.
    pub offer: Option<(String, Uptime)>,
    refused_until: Uptime,
    live: Vec<String>,
}

pub struct Task {
    agent: usize,
    info: Value,
    /// Its uid.
    pub pod: String,
    state: String,
    uuids: Vec<Value>,
    pub terminal_updates: u32,
    /// The first is sent until the scheduler acknowledges it.
    pub unacknowledged: VecDeque<Value>,
}

impl World {
    pub(super) fn executor(&mut self, index: usize, run: u32, input: &dyn Fn(&mut Executor, Uptime)) {
        let agent = &mut self.agents[index];
        if let Some(executor) = agent.executor.as_mut().filter(|_| agent.run == run) {
            input(executor, self.now);
            agent.due = Some(self.now);
        }
    }

    fn tell_executor(&mut self, index: usize, kind: &str, details: Value) {
        let (event, run) = (event(kind, details), self.agents[index].run);
        self.send(move |world| world.executor(index, run, &|executor, now| executor.event(&event, now)));
    }

    fn free(&self, index: usize) -> (Size, Vec<u64>) {
        let agent = &self.agents[index];
        let (mut used, mut ports) =
            (agent.executor.as_ref().map_or_else(Size::default, |_| EXECUTOR), Vec::from_iter(PORTS));
        for resources in agent.live.iter().map(|id| &self.tasks[id].info["resources"]) {
            used = used.plus(Resources::read(resources).size());
            for port in items(resources).iter().filter_map(|resource| resource["ranges"]["range"][0]["begin"].as_u64())
            {
                ports.remove(ports.iter().position(|free| *free == port).expect("a port is given out twice"));
            }
        }
        assert_eq!(SIZE.minus(used).plus(used), SIZE, "agent {index} is overcommitted");
        (SIZE.minus(used), ports)
    }

    pub(super) fn master_second(&mut self) {
        let (now, own) = (self.now, settings().executor.id);
        self.tell_scheduler("HEARTBEAT", Value::Null);
        for index in 0..AGENTS {
            if let Some((id, _)) = self.agents[index].offer.take_if(|(_, until)| *until <= now) {
                self.tell_scheduler("RESCIND", json!({"offer_id": {"value": id}}));
            }
            if self.agents[index].offer.is_some() || now < self.agents[index].refused_until {
                continue;
            }
            let (id, (size, ports)) = (format!("o{index}-{}", now.0), self.free(index));
            let ports = Vec::from_iter(ports.iter().map(|port| json!({"begin": port, "end": port})));
            let offer = json!({
                "id": {"value": id}, "agent_id": {"value": index.to_string()}, "hostname": format!("n{index}"),
                "executor_ids": Vec::from_iter(self.agents[index].executor.as_ref().map(|_| json!({"value": own}))),
                "resources": [
                    scalar("cpus", size.cpus as f64 / 1000.0, "*"), scalar("mem", size.mem as f64 / 1000.0, "*"),
                    {"name": "ports", "ranges": {"range": ports}},
                ],
            });
            self.agents[index].offer = Some((id, now + OFFER_TIMEOUT));
            self.tell_scheduler("OFFERS", json!({"offers": [offer]}));
        }
        let unheard = self.tasks.values().filter(|task| task.state == "TASK_STAGING");
        for (agent, info) in Vec::from_iter(unheard.map(|task| (task.agent, task.info.clone()))) {
            self.tell_executor(agent, "LAUNCH", json!({"task": info}));
        }
        for status in Vec::from_iter(self.tasks.values().filter_map(|task| task.unacknowledged.front().cloned())) {
            self.tell_scheduler("UPDATE", json!({"status": status}));
        }
    }

    /// Takes an offer back, and tells whose it was.
    fn redeem(&mut self, id: &Value, filters: &Value) -> Option<usize> {
        let index =
            self.agents.iter().position(|agent| agent.offer.as_ref().is_some_and(|(known, _)| known == read_id(id)))?;
        let refuse = Duration::from_secs(filters["refuse_seconds"].as_u64().unwrap());
        (self.agents[index].offer, self.agents[index].refused_until) = (None, self.now + refuse);
        Some(index)
    }

    pub(super) fn master_takes(&mut self, call: &Value) {
        let (kind, details) = wire::open(call);
        let task = read_id(&details["task_id"]);
        match kind {
            "ACCEPT" => self.accept(details),
            "DECLINE" => items(&details["offer_ids"]).iter().for_each(|id| _ = self.redeem(id, &details["filters"])),
            "REVIVE" => self.agents.iter_mut().for_each(|agent| agent.refused_until = Uptime::default()),
            "ACKNOWLEDGE" => {
                _ = self
                    .tasks
                    .get_mut(task)
                    .unwrap()
                    .unacknowledged
                    .pop_front_if(|first| first["uuid"] == details["uuid"])
            }
            "KILL" => match self.tasks.get(task).filter(|task| task.terminal_updates == 0) {
                Some(known) => self.tell_executor(known.agent, "KILL", details.clone()),
                None => self.reconcile(task),
            },
            "MESSAGE" => self.tell_executor(read_id(&details["agent_id"]).parse().unwrap(), "MESSAGE", details.clone()),
            "RECONCILE" if items(&details["tasks"]).is_empty() => {
                Vec::from_iter(self.agents.iter().flat_map(|agent| agent.live.clone()))
                    .iter()
                    .for_each(|id| self.reconcile(id));
            }
            "RECONCILE" => items(&details["tasks"]).iter().for_each(|task| self.reconcile(read_id(&task["task_id"]))),
            _ => panic!("an unexpected call: {call}"),
        }
    }

    fn answer(&mut self, task: &str, state: &str, reason: &str) {
        let agent = self.tasks.get(task).map(|task| task.agent.to_string());
        let status =
            json!({"task_id": {"value": task}, "agent_id": {"value": agent}, "state": state, "reason": reason});
        self.tell_scheduler("UPDATE", json!({"status": status}));
    }

    fn reconcile(&mut self, id: &str) {
        let known = self.tasks.get(id).filter(|task| task.terminal_updates == 0 || !task.unacknowledged.is_empty());
        let state = known.map_or("TASK_LOST".into(), |task| task.state.clone());
        self.answer(id, &state, "REASON_RECONCILIATION");
    }

    fn accept(&mut self, details: &Value) {
        let info = &details["operations"][0]["launch"]["task_infos"][0];
        let id = read_id(&info["task_id"]);
        if self.tasks.contains_key(id) {
            return;
        }
        let Some(index) = self.redeem(&details["offer_ids"][0], &details["filters"]) else {
            return self.answer(id, "TASK_LOST", "REASON_INVALID_OFFERS");
        };
        let is_new = self.agents[index].executor.is_none();
        let needed = Resources::read(&info["resources"]).size().plus(if is_new { EXECUTOR } else { Size::default() });
        if needed.minus(self.free(index).0) != Size::default() {
            return self.answer(id, "TASK_ERROR", "REASON_TASK_INVALID");
        }
        if is_new {
            let limits = Limits { idle_timeout: Duration::from_secs(20), ..Limits::default() };
            let mut executor =
                Executor::new(environment(), limits, &format!("n{index}"), self.random.u64(..), self.now);
            executor.event(&event("SUBSCRIBED", json!({})), self.now);
            (self.agents[index].executor, self.agents[index].due) = (Some(executor), Some(self.now));
            self.relist(index);
        }
        let (pod, state) = (text(&data(&info["data"])["metadata"]["uid"]).into(), "TASK_STAGING".into());
        let (uuids, unacknowledged) = Default::default();
        self.tasks.insert(
            id.into(),
            Task { agent: index, info: info.clone(), pod, state, uuids, terminal_updates: 0, unacknowledged },
        );
        self.agents[index].live.push(id.into());
        self.tell_executor(index, "LAUNCH", json!({"task": info}));
    }

    pub(super) fn agent_takes(&mut self, index: usize, run: u32, status: &Value) {
        if self.agents[index].run == run {
            self.record(status);
            self.tell_executor(index, "ACKNOWLEDGED", status.clone());
        }
    }

    fn record(&mut self, status: &Value) {
        let id = read_id(&status["task_id"]);
        let task = self.tasks.get_mut(id).unwrap();
        if !task.uuids.contains(&status["uuid"]) {
            assert_eq!(task.terminal_updates, 0, "{id} has an update after its terminal one: {status}");
            task.uuids.push(status["uuid"].clone());
            task.state = text(&status["state"]).into();
            task.unacknowledged
                .push_back(merged(status.clone(), json!({"agent_id": {"value": task.agent.to_string()}})));
            if wire::is_terminal(&task.state) {
                task.terminal_updates += 1;
                self.agents[task.agent].live.retain(|live| live != id);
            }
        }
    }

    /// Its keeper kills its pods.
    pub(super) fn end_executor(&mut self, index: usize, reason: &str) {
        let agent = &mut self.agents[index];
        (agent.executor, agent.run) = (None, agent.run + 1);
        agent.pods.clear();
        for id in agent.live.clone() {
            self.record(
                &json!({"task_id": {"value": id}, "state": "TASK_LOST", "reason": reason, "uuid": "the agent's"}),
            );
        }
        let executor = (reason == "REASON_EXECUTOR_TERMINATED").then(|| settings().executor.id);
        self.tell_scheduler(
            "FAILURE",
            json!({"agent_id": {"value": index.to_string()}, "executor_id": {"value": executor}}),
        );
    }

    pub(super) fn restart_agent(&mut self, index: usize) {
        let run = self.agents[index].run;
        self.executor(index, run, &Executor::disconnected);
        let resume = move |world: &mut World| {
            let call = world.agents[index]
                .executor
                .as_ref()
                .filter(|_| world.agents[index].run == run)
                .map(Executor::subscription);
            for update in items(&call.unwrap_or_default()["subscribe"]["unacknowledged_updates"]) {
                world.agent_takes(index, run, &update["status"]);
            }
            world.executor(index, run, &|executor, now| executor.event(&event("SUBSCRIBED", json!({})), now));
            world.relist(index);
        };
        self.after(5000, Rc::new(resume));
    }
}
