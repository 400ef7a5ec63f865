//! The scheduler: a Mesos framework that launches each pod of its own as a task, on the first offer that fits.
//!
//! No I/O and no clock. Give it its inputs, then `poll` it and carry out the actions. All that it knows can be rebuilt
//! from the pods, the Nodes and the master.

mod chores;
mod demand;
mod identity;
mod offers;
mod queue;
mod reconcile;
pub mod shell;
mod tasks;
mod template;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

pub use demand::Defaults;
use demand::NodeView;
use offers::{Offer, Offers};
use queue::Waiting;
use reconcile::Reconciler;
use serde_json::Value;
use tasks::Task;
pub use template::{Template, read_static_pods};

use super::host::Host;
use super::request::Request;
use super::resources::{ANY_ROLE, Resources, Size};
use super::wire::{self, Uuids, read_id, read_thousandths};
use super::{Agenda, KAMIKAZE, TASK_ID};
use crate::model::{Object, ObjectMeta, Phase, Pod, items};
use crate::sys::clock::Uptime;

/// The offers of any more are declined.
const MAX_AGENTS: usize = 50_000;
/// For how long the master keeps back what was declined or left over.
const REFUSE_SECONDS: u32 = 5;
/// A hundred years: tasks outlast any absence of their scheduler.
const FAILOVER_SECONDS: u32 = 100 * 365 * 86_400;
const MISSED_HEARTBEATS: u32 = 5;
const PURGE_AGAIN: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Settings {
    /// The `schedulerName` of its pods.
    pub name: String,
    pub role: String,
    pub principal: Option<String>,
    pub defaults: Defaults,
    pub executor: Template,
}

pub(super) enum Action {
    /// Its outcome goes to `called`.
    Call(Value),
    /// Its answer goes to `looked_up`.
    LookUp {
        task: String,
        agent: String,
        request: Request,
    },
    /// For the registrator. With no executor there, it has the room that the offers leave for pods.
    Tend(Host, Option<Size>),
    /// Nothing runs this pod or ever will, for this reason: mark it failed and delete it.
    Purge(Rc<Pod>, String),
    Unschedulable(Rc<Pod>, String),
    Scheduled(Rc<Pod>, String),
    /// The master has gone silent.
    Reconnect,
}

pub(super) struct Scheduler {
    settings: Settings,
    /// Empty until the master has given one.
    framework: String,
    /// While subscribed: how long the master may be silent, and when it last spoke.
    link: Option<(Duration, Uptime)>,
    uuids: Uuids,
    offers: Offers,
    agents: BTreeMap<String, Agent>,
    nodes: BTreeMap<String, NodeView>,
    /// By `key`, and so the oldest first.
    pods: BTreeMap<String, Entry>,
    tasks: BTreeMap<String, Task>,
    reconciler: Reconciler,
    revive_at: Option<Uptime>,
    revived: Uptime,
    actions: Vec<Action>,
}

#[derive(Default)]
struct Agent {
    host: String,
    /// Of the executor that this scheduler last launched there.
    executor: Option<Resources>,
}

struct Entry {
    pod: Rc<Pod>,
    /// More than one only after a launch that seemed to fail and had not.
    tasks: u32,
    waiting: Waiting,
    /// Set once its task has ended: when to see whether it still looks alive, and why it should not.
    purge: Option<(Uptime, String)>,
    /// A task id in its annotations that is another pod's.
    copied: String,
}

fn key(meta: &ObjectMeta) -> String {
    format!("{} {}", meta.creation_timestamp.unwrap_or_default(), meta.uid)
}

impl Entry {
    /// `None` until an executor has bound the pod.
    fn task_id(&self) -> Option<&str> {
        let id = self.pod.metadata.annotation(TASK_ID);
        (!id.is_empty() && id != self.copied && !self.pod.spec.node_name.is_empty()).then_some(id)
    }

    /// No node, of Mesos or not, has taken the pod up.
    fn is_unclaimed(&self) -> bool {
        let status = &self.pod.status;
        self.tasks == 0
            && self.purge.is_none()
            && status.phase == Phase::Pending
            && status.start_time.is_none()
            && self.task_id().is_none()
    }

    fn is_waiting(&self) -> bool {
        self.is_unclaimed()
            && self.pod.metadata.deletion_timestamp.is_none()
            && self.pod.spec.scheduling_gates.is_empty()
    }
}

impl Scheduler {
    pub fn new(settings: Settings, framework: &str, seed: u64) -> Self {
        Self {
            settings,
            framework: framework.into(),
            link: None,
            uuids: Uuids::new(seed),
            offers: Offers::default(),
            agents: BTreeMap::new(),
            nodes: BTreeMap::new(),
            pods: BTreeMap::new(),
            tasks: BTreeMap::new(),
            reconciler: Reconciler::default(),
            revive_at: None,
            revived: Uptime::default(),
            actions: Vec::new(),
        }
    }

    pub fn subscription(&self) -> Value {
        let Settings { name, role, principal, .. } = &self.settings;
        let info = object! {
            "id": wire::id(&self.framework),
            "name": format!("coracle-{name}"),
            "user": "root",
            "role": (role != ANY_ROLE).then_some(role.as_str()),
            "principal": principal.as_deref(),
            "checkpoint": true,
            "failover_timeout": FAILOVER_SECONDS,
        };
        wire::call("SUBSCRIBE", &self.framework, object! {"framework_info": info})
    }

    /// The framework's id must have been stored before `SUBSCRIBED` comes here.
    pub fn event(&mut self, event: &Value, now: Uptime) {
        let (kind, details) = wire::open(event);
        if let Some((_, heard)) = &mut self.link {
            *heard = now;
        }
        match kind {
            "SUBSCRIBED" => {
                self.framework = read_id(&details["framework_id"]).into();
                let millis = read_thousandths(&details["heartbeat_interval_seconds"]).unsigned_abs();
                let interval = Duration::from_millis(if millis == 0 { 15_000 } else { millis.min(3_600_000) });
                self.link = Some((interval * MISSED_HEARTBEATS, now));
                self.reconciler.subscribed(now);
            }
            _ if self.link.is_none() => {}
            "OFFERS" => items(&details["offers"]).iter().for_each(|offer| self.offered(Offer::read(offer), now)),
            "RESCIND" => self.offers.rescind(read_id(&details["offer_id"]), now),
            "UPDATE" => self.status(&details["status"], now),
            "FAILURE" => self.failure(read_id(&details["agent_id"]), read_id(&details["executor_id"]), now),
            _ => {}
        }
    }

    /// The calls that had no outcome yet are lost. The reconciliation that follows finds any launch among them.
    pub fn disconnected(&mut self, now: Uptime) {
        self.link = None;
        self.offers.expire(None, now);
        self.actions.retain(|action| !matches!(action, Action::Call(_)));
    }

    /// Other calls are repeated by their own timers, or by the update that they answer.
    pub fn called(&mut self, call: &Value, received: bool, now: Uptime) {
        let (_, details) = wire::open(call);
        items(&details["offer_ids"]).iter().for_each(|id| self.offers.called(read_id(id), received, now));
        let launched = read_id(&details["operations"][0]["launch"]["task_infos"][0]["task_id"]);
        if !received && self.tasks.get(launched).is_some_and(|task| task.stage == tasks::Stage::Staging) {
            self.end_task(launched, "no answer from the master", now + tasks::UNHEARD_STAGING, now);
        }
    }

    pub fn put_node(&mut self, name: &str, node: Option<&Object>) {
        let Some(view) = node.map(NodeView::read) else { return drop(self.nodes.remove(name)) };
        if self.nodes.get(name) != Some(&view) {
            self.nodes.insert(name.into(), view);
            self.offers.live_mut().filter(|offer| offer.host.name == name).for_each(|offer| offer.fresh = true);
        }
    }

    pub fn put_pod(&mut self, pod: Pod) {
        if pod.spec.scheduler_name != self.settings.name || pod.is_mirror() {
            return;
        }
        let pod = Rc::new(pod);
        let new =
            || Entry { pod: pod.clone(), tasks: 0, waiting: Waiting::default(), purge: None, copied: String::new() };
        let entry = self.pods.entry(key(&pod.metadata)).or_insert_with(new);
        (entry.pod, entry.waiting.demand) = (pod, None);
    }

    pub fn remove_pod(&mut self, meta: &ObjectMeta, now: Uptime) {
        let key = key(meta);
        if self.pods.remove(&key).is_some_and(|entry| entry.tasks > 0) {
            self.tasks.values_mut().filter(|task| task.pod == key).for_each(|task| task.kill_at = Some(now));
        }
    }

    /// What to do now, and when to ask again if nothing happens first.
    pub fn poll(&mut self, now: Uptime) -> (Vec<Action>, Option<Uptime>) {
        let agenda = &mut Agenda::new(now);
        if agenda.is_due(self.link.map(|(silence, heard)| heard + silence)) {
            self.disconnected(now);
            self.actions.push(Action::Reconnect);
        }
        self.adopt_tasks(now);
        self.purge_due(agenda);
        if self.link.is_some() {
            let ids = Vec::from_iter(self.offers.poll(agenda).iter().map(|id| wire::id(id)));
            if !ids.is_empty() {
                self.call("DECLINE", object! {"offer_ids": ids, "filters": object! {"refuse_seconds": REFUSE_SECONDS}});
            }
            self.kill_due(agenda);
            self.schedule(agenda);
            if let Some(tasks) = self.reconciler.poll(&mut self.tasks, agenda) {
                self.call("RECONCILE", object! {"tasks": tasks});
            }
        }
        (std::mem::take(&mut self.actions), agenda.next)
    }

    fn offered(&mut self, offer: Offer, now: Uptime) {
        if self.offers.standing(&offer.id).is_some() {
            return;
        }
        if self.agents.len() >= MAX_AGENTS && !self.agents.contains_key(&offer.agent) {
            return self.offers.add(offer, false, now);
        }
        self.agents.entry(offer.agent.clone()).or_default().host.clone_from(&offer.host.name);
        let is_idle = !self.has_executor(&offer);
        let is_registered = self.nodes.get(&offer.host.name).is_some_and(|node| offer.host.is_shown_by(&node.labels));
        if is_idle || !is_registered {
            let others = self.offers.live().filter(|other| other.agent == offer.agent);
            let offered = others.map(|other| other.resources.size()).fold(offer.resources.size(), Size::plus);
            self.actions.push(Action::Tend(offer.host.clone(), is_idle.then(|| offered.minus(template::OWN_SIZE))));
        }
        let foreign = offer.executors.iter().find(|id| **id != self.settings.executor.id);
        if let Some(executor) = foreign {
            self.note_refusal(&offer.host.name, "came from an agent that still runs an executor with other settings");
            if !self.tasks.values().any(|task| task.agent == offer.agent) {
                self.tell(&offer.agent, executor, KAMIKAZE);
            }
        }
        let is_usable = is_registered && foreign.is_none() && offer.executors.len() <= 1;
        self.offers.add(offer, is_usable, now);
    }

    /// An offer may be older than the launch that brought the executor.
    fn has_executor(&self, offer: &Offer) -> bool {
        !offer.executors.is_empty() || self.tasks.values().any(|task| task.agent == offer.agent)
    }

    fn failure(&mut self, agent: &str, executor: &str, now: Uptime) {
        if executor.is_empty() {
            self.offers.expire(Some(agent), now);
            self.agents.remove(agent);
        }
        for offer in self.offers.live_mut().filter(|offer| offer.agent == agent) {
            offer.executors.retain(|id| id != executor);
        }
    }

    fn purge_due(&mut self, agenda: &mut Agenda) {
        for entry in self.pods.values_mut().filter(|entry| entry.tasks == 0) {
            let (pod, grace) = (entry.pod.clone(), entry.pod.metadata.deletion_grace_period_seconds);
            // The server leaves the deletion of a pod that names its node to that node, where nothing may be running.
            let is_terminating = pod.metadata.deletion_timestamp.is_some() && grace != Some(0);
            if is_terminating
                && entry.is_unclaimed()
                && self.agents.values().any(|agent| agent.host == pod.spec.node_name)
            {
                entry.purge = Some((agenda.now, "It was deleted before Mesos had room for it".into()));
            }
            if let Some((at, why)) = entry.purge.as_mut().filter(|_| is_terminating || !pod.status.phase.is_terminal())
                && agenda.is_due(Some(*at))
            {
                *at = agenda.after(PURGE_AGAIN);
                self.actions.push(Action::Purge(pod, why.clone()));
            }
        }
    }

    fn tell(&mut self, agent: &str, executor: &str, message: &str) {
        let data = wire::bytes(message.as_bytes());
        self.call("MESSAGE", object! {"agent_id": wire::id(agent), "executor_id": wire::id(executor), "data": data});
    }

    fn call(&mut self, kind: &str, details: Value) {
        if self.link.is_some() {
            self.actions.push(Action::Call(wire::call(kind, &self.framework, details)));
        }
    }
}
