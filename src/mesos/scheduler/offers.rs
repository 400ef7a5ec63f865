//! The offer registry. An offer is live for a few seconds, can be claimed once, and then lingers as a bare id.

use std::time::Duration;

use serde_json::Value;

use crate::mesos::Agenda;
use crate::mesos::host::Host;
use crate::mesos::resources::Resources;
use crate::mesos::wire::read_id;
use crate::model::items;
use crate::sys::clock::Uptime;

const MAX_OFFERS: usize = 100_000;
const TTL: Duration = Duration::from_secs(5);
const LINGER: Duration = Duration::from_secs(120);
const DECLINE_AGAIN: Duration = Duration::from_secs(1);

pub struct Offer {
    pub id: String,
    pub agent: String,
    pub host: Host,
    pub resources: Resources,
    /// This framework's, on that agent.
    pub executors: Vec<String>,
    /// The waiting pods have not been tried against it yet.
    pub fresh: bool,
}

impl Offer {
    pub fn read(value: &Value) -> Self {
        Self {
            id: read_id(&value["id"]).into(),
            agent: read_id(&value["agent_id"]).into(),
            host: Host::read(value),
            resources: Resources::read(&value["resources"]),
            executors: items(&value["executor_ids"]).iter().map(|id| read_id(id).into()).collect(),
            fresh: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// An `ACCEPT` is under way.
    Claimed,
    /// It is to be declined.
    Unwanted,
    /// A `DECLINE` is under way.
    Declining,
    Lingering,
}

struct Entry {
    id: String,
    agent: String,
    standing: Standing,
    /// When it expires, is to be declined, or is forgotten.
    until: Uptime,
    /// While it is live.
    offer: Option<Box<Offer>>,
}

#[derive(Default)]
pub struct Offers {
    /// In order of arrival.
    entries: Vec<Entry>,
}

impl Entry {
    fn turn(&mut self, standing: Standing, until: Uptime) {
        (self.standing, self.until, self.offer) = (standing, until, None);
    }
}

impl Offers {
    pub fn standing(&self, id: &str) -> Option<Standing> {
        self.entries.iter().find(|entry| entry.id == id).map(|entry| entry.standing)
    }

    /// One that is not `usable` is declined at the next poll.
    pub fn add(&mut self, offer: Offer, usable: bool, now: Uptime) {
        let (id, agent) = (offer.id.clone(), offer.agent.clone());
        let (standing, until) = if usable { (Standing::Live, now + TTL) } else { (Standing::Unwanted, now) };
        self.push(Entry { id, agent, standing, until, offer: usable.then(|| Box::new(offer)) });
    }

    /// The oldest makes room. It has long been answered, unless the master floods us.
    fn push(&mut self, entry: Entry) {
        if self.entries.len() >= MAX_OFFERS {
            self.entries.remove(0);
        }
        self.entries.push(entry);
    }

    pub fn live(&self) -> impl Iterator<Item = &Offer> {
        self.entries.iter().filter_map(|entry| entry.offer.as_deref())
    }

    pub fn live_mut(&mut self) -> impl Iterator<Item = &mut Offer> {
        self.entries.iter_mut().filter_map(|entry| entry.offer.as_deref_mut())
    }

    pub fn claim(&mut self, id: &str) -> Option<Box<Offer>> {
        let entry = self.entries.iter_mut().find(|entry| entry.id == id)?;
        let offer = entry.offer.take()?;
        entry.standing = Standing::Claimed;
        Some(offer)
    }

    /// Takes the outcome of an `ACCEPT` or a `DECLINE`. A call that failed may yet have arrived, so its offer is never
    /// used again, only declined.
    pub fn called(&mut self, id: &str, received: bool, now: Uptime) {
        let Some(entry) = self.entries.iter_mut().find(|entry| entry.id == id) else { return };
        match (entry.standing, received) {
            (Standing::Claimed | Standing::Declining, true) => entry.turn(Standing::Lingering, now + LINGER),
            (Standing::Claimed, false) => entry.turn(Standing::Unwanted, now),
            (Standing::Declining, false) => entry.turn(Standing::Unwanted, now + DECLINE_AGAIN),
            _ => {}
        }
    }

    pub fn rescind(&mut self, id: &str, now: Uptime) {
        self.entries.retain(|entry| entry.id != id);
        let (agent, until) = (String::new(), now + LINGER);
        self.push(Entry { id: id.into(), agent, standing: Standing::Lingering, until, offer: None });
    }

    /// The offers of one agent, or of all, are void, and need no declining.
    pub fn expire(&mut self, agent: Option<&str>, now: Uptime) {
        for entry in self.entries.iter_mut().filter(|entry| agent.is_none_or(|agent| agent == entry.agent)) {
            if entry.standing != Standing::Lingering {
                entry.turn(Standing::Lingering, now + LINGER);
            }
        }
    }

    /// The ids to decline now.
    pub fn poll(&mut self, agenda: &mut Agenda) -> Vec<String> {
        // Forgetting is not worth a wake-up of its own.
        self.entries.retain(|entry| entry.standing != Standing::Lingering || agenda.now < entry.until);
        let mut due = Vec::new();
        for entry in &mut self.entries {
            if matches!(entry.standing, Standing::Live | Standing::Unwanted) && agenda.is_due(Some(entry.until)) {
                entry.turn(Standing::Declining, agenda.now);
                due.push(entry.id.clone());
            }
        }
        due
    }
}
