//! The pods that wait for an offer: their order, their back-off, and their launch.

use std::time::Duration;

use super::demand::{Demand, Share};
use super::offers::Offer;
use super::tasks::{Stage, UNHEARD_STAGING};
use super::{Action, Entry, REFUSE_SECONDS, Scheduler};
use crate::mesos::resources::Resources;
use crate::mesos::wire;
use crate::mesos::{AGENT_ID, Agenda, BINDING_HOST, EXECUTOR_ID, OFFER_ID, TASK_ID};
use crate::model::Pod;
use crate::sys::clock::Uptime;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);
/// Offers come every few seconds, so only a longer lack of them is news.
const SILENCE: Duration = Duration::from_secs(8);
const REVIVE_SPACING: Duration = Duration::from_secs(1);
const MAX_REASONS: usize = 8;

#[derive(Default)]
pub struct Waiting {
    /// Worked out at the first try, and again after the pod has changed.
    pub demand: Option<Box<Demand>>,
    /// Zero before the first try.
    delay: Duration,
    retry_at: Uptime,
    /// A launch has failed, so no offer cuts this wait short.
    held: bool,
    /// Why offers did not fit since the last report, in order.
    reasons: Vec<String>,
}

impl Waiting {
    pub fn hold(&mut self, now: Uptime) {
        self.back_off(now);
        self.held = true;
    }

    fn back_off(&mut self, now: Uptime) {
        self.delay = (self.delay * 2).clamp(FIRST_DELAY, MAX_DELAY);
        (self.retry_at, self.held) = (now + self.delay, false);
    }

    pub fn note(&mut self, reason: String) {
        if let (Err(at), true) = (self.reasons.binary_search(&reason), self.reasons.len() < MAX_REASONS) {
            self.reasons.insert(at, reason);
        }
    }

    /// Why the pod still waits, if there is anything to say yet.
    fn report(&mut self, pod: &Pod) -> Option<String> {
        let reasons = std::mem::take(&mut self.reasons);
        match (self.demand.as_ref().and_then(|demand| demand.unsupported), pod.spec.node_name.as_str()) {
            (Some(why), _) => Some(format!("The pod cannot be placed through Mesos: {why}")),
            _ if !reasons.is_empty() => Some(format!("No offer fits: each {}", reasons.join(", or "))),
            _ if self.delay < SILENCE => None,
            (_, "") => Some("Mesos has made no offer".into()),
            (_, node) => Some(format!("Mesos has made no offer from node {node}")),
        }
    }
}

impl Scheduler {
    /// A pod whose wait is over tries every live offer, and the others only the new ones.
    pub(super) fn schedule(&mut self, agenda: &mut Agenda) {
        let (any_fresh, mut queue, mut waiting) = (self.offers.live().any(|offer| offer.fresh), Vec::new(), 0usize);
        for (key, entry) in self.pods.iter().filter(|(_, entry)| entry.is_waiting()) {
            waiting += 1;
            if agenda.is_due(Some(entry.waiting.retry_at)) || (any_fresh && !entry.waiting.held) {
                // The highest priority first, and among equals the oldest.
                let priority = entry.pod.spec.priority.unwrap_or(0);
                queue.insert(queue.partition_point(|(ahead, _)| *ahead >= priority), (priority, key.clone()));
            }
        }
        for (_, key) in queue {
            let Some(entry) = self.pods.get_mut(&key) else { continue };
            let (pod, mut state) = (entry.pod.clone(), std::mem::take(&mut entry.waiting));
            let is_due = state.retry_at <= agenda.now;
            if state.demand.is_none() {
                state.demand = Demand::of(&pod, self.settings.defaults, &self.settings.role).ok().map(Box::new);
            }
            match (self.first_fit(&pod, &mut state, is_due), &state.demand) {
                (Some((offer, share)), Some(demand)) => {
                    waiting -= 1;
                    self.launch(&key, &pod, demand, &offer, &share, waiting > 0, agenda);
                    state = Waiting { delay: state.delay, ..Waiting::default() };
                }
                _ if is_due => {
                    if state.delay.is_zero() {
                        // Recently declined resources may fit, and the master is holding them back.
                        self.revive_at.get_or_insert(self.revived + REVIVE_SPACING);
                    } else {
                        self.actions.extend(state.report(&pod).map(|why| Action::Unschedulable(pod.clone(), why)));
                    }
                    state.back_off(agenda.now);
                    agenda.is_due(Some(state.retry_at));
                }
                _ => {}
            }
            self.pods.entry(key).and_modify(|entry| entry.waiting = state);
        }
        self.offers.live_mut().for_each(|offer| offer.fresh = false);
        if agenda.is_due(self.revive_at) {
            (self.revive_at, self.revived) = (None, agenda.now);
            self.call("REVIVE", serde_json::Value::Null);
        }
    }

    /// Claims the offer.
    fn first_fit(&mut self, pod: &Pod, state: &mut Waiting, all: bool) -> Option<(Box<Offer>, Share)> {
        let mut found = None;
        for offer in self.offers.live().filter(|offer| (all || offer.fresh) && may_go_to(pod, &offer.host.name)) {
            let demand = state.demand.as_ref().filter(|demand| demand.unsupported.is_none())?;
            match self.fit(demand, offer) {
                Ok(share) => {
                    found = Some((offer.id.clone(), share));
                    break;
                }
                Err(reason) => state.note(reason),
            }
        }
        found.and_then(|(id, share)| Some((self.offers.claim(&id)?, share)))
    }

    fn fit(&self, demand: &Demand, offer: &Offer) -> Result<Share, String> {
        let node = self.nodes.get(&offer.host.name).ok_or("came from an agent whose Node is gone")?;
        let template = &self.settings.executor;
        let needed = (!self.has_executor(offer)).then_some(template.size);
        let mut share = demand.fit(&offer.host.name, node, &offer.resources, needed)?;
        let there = self.tasks.values().filter(|task| task.agent == offer.agent);
        demand.fit_beside(node, &Vec::from_iter(there.filter_map(|task| Some(&*self.pods.get(&task.pod)?.pod))))?;
        if share.executor.is_none() {
            let remembered = self.agents.get(&offer.agent).and_then(|agent| agent.executor.as_ref());
            let annotated = Some(&node.executor.1).filter(|_| node.executor.0 == template.id);
            // If the guess is wrong, Mesos refuses the launch, and the pod waits again.
            share.executor =
                Some(remembered.or(annotated).cloned().unwrap_or_else(|| Resources::unreserved(template.size)));
        }
        Ok(share)
    }

    #[expect(clippy::too_many_arguments, reason = "they are the parts of one call")]
    fn launch(
        &mut self,
        key: &str,
        pod: &Pod,
        demand: &Demand,
        offer: &Offer,
        share: &Share,
        hurry: bool,
        agenda: &mut Agenda,
    ) {
        let (id, template) = (format!("pod.{}", self.uuids.text()), &self.settings.executor);
        let annotations = [
            (BINDING_HOST, offer.host.name.as_str()),
            (TASK_ID, &id),
            (AGENT_ID, &offer.agent),
            (OFFER_ID, &offer.id),
            (EXECUTOR_ID, &template.id),
        ];
        let task = object! {
            "name": format!("{}.{}.pod", pod.metadata.name, pod.metadata.namespace),
            "task_id": wire::id(&id),
            "agent_id": wire::id(&offer.agent),
            "executor": share.executor.as_ref().map(|resources| template.info(resources)),
            "resources": share.task.to_value(),
            "data": wire::bytes(demand.launched(share, &annotations).to_string().as_bytes()),
        };
        let accept = object! {
            "offer_ids": vec![wire::id(&offer.id)],
            "operations": vec![object! {"type": "LAUNCH", "launch": object! {"task_infos": vec![task]}}],
            "filters": object! {"refuse_seconds": if hurry { 0 } else { REFUSE_SECONDS }},
        };
        self.call("ACCEPT", accept);
        if let Some(agent) = self.agents.get_mut(&offer.agent) {
            agent.executor.clone_from(&share.executor);
        }
        self.add_task(&id, key, &offer.agent, Stage::Staging, agenda.after(UNHEARD_STAGING));
    }

    /// Tells the waiting pods of an offer that none of them could use.
    pub(super) fn note_refusal(&mut self, host: &str, reason: &str) {
        let concerned = |entry: &&mut Entry| entry.is_waiting() && may_go_to(&entry.pod, host);
        self.pods.values_mut().filter(concerned).for_each(|entry| entry.waiting.note(reason.into()));
    }
}

fn may_go_to(pod: &Pod, host: &str) -> bool {
    pod.spec.node_name.is_empty() || pod.spec.node_name == host
}
