//! A pod as its controller sees it.

use std::rc::Rc;

use serde_json::Value;

use super::Timers;
use crate::model::{FromJson, Object, Phase, PodStatus};
use crate::sys::clock::Timestamp;

/// An owner makes no more pods while this many of its own wait for a node: a slip of `kubectl scale` must not fill a
/// small board's memory. It is more than a node holds.
const MAX_UNBOUND: usize = 250;

/// Compared from the left.
pub type Rank = [i64; 7];

#[derive(Clone, Debug)]
pub struct Member {
    pub object: Rc<Object>,
    pub is_bound: bool,
    pub phase: Phase,
    pub ready_since: Option<Timestamp>,
    pub restarts: i64,
}

impl Member {
    pub fn new(object: Rc<Object>) -> Self {
        let value = object.to_value();
        Self::with_value(object, &value)
    }

    pub fn with_value(object: Rc<Object>, value: &Value) -> Self {
        let status = PodStatus::read(&value["status"]).unwrap_or_default();
        let ready = status.condition("Ready").filter(|ready| ready.is_true() && !status.phase.is_terminal());
        Self {
            object,
            is_bound: value["spec"]["nodeName"].as_str().is_some_and(|node| !node.is_empty()),
            phase: status.phase,
            ready_since: ready.map(|ready| ready.last_transition_time.unwrap_or_default()),
            restarts: status.all_containers().map(|container| i64::from(container.restart_count)).sum(),
        }
    }

    pub fn is_terminating(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    pub fn is_active(&self) -> bool {
        !self.is_terminating() && !self.phase.is_terminal()
    }

    pub fn is_ready(&self) -> bool {
        self.ready_since.is_some()
    }

    pub fn is_available(&self, min_ready_seconds: i64, timers: &Timers) -> bool {
        self.ready_since.is_some_and(|since| timers.has_aged(since, min_ready_seconds))
    }

    pub fn created(&self) -> i64 {
        self.object.metadata.creation_timestamp.unwrap_or_default().seconds
    }

    /// Among pods that duplicate each other, the lowest stays.
    pub fn seniority(&self) -> (bool, i64, &str) {
        (!self.is_bound, self.created(), &self.object.metadata.name)
    }

    /// The pod that would be missed least comes first.
    pub fn worth(&self) -> Rank {
        let cost = self.object.metadata.annotation("controller.kubernetes.io/pod-deletion-cost");
        let phase = match self.phase {
            Phase::Running => 2,
            Phase::Unknown => 1,
            _ => 0,
        };
        let (cost, ready_since) = (cost.parse().unwrap_or(0), self.ready_since.unwrap_or_default().seconds);
        [self.is_bound.into(), phase, self.is_ready().into(), cost, -ready_since, -self.restarts, -self.created()]
    }

    /// Why the pod ended, to follow a sentence about it.
    pub fn epitaph(&self) -> String {
        let value = self.object.to_value();
        let parts = ["reason", "message"].map(|field| value["status"][field].as_str().unwrap_or_default());
        parts.iter().filter(|part| !part.is_empty()).map(|part| format!(": {part}")).collect()
    }

    /// How many more pods an owner that has these may make.
    pub fn room_beside(pods: &[&Self]) -> usize {
        MAX_UNBOUND.saturating_sub(pods.iter().filter(|pod| pod.is_active() && !pod.is_bound).count())
    }
}

/// The lowest first, and equals as they came.
pub fn ranked<T: Clone>(items: &[T], rank: &dyn Fn(&T) -> Rank) -> Vec<T> {
    // Not generic, so that the binary holds one sort.
    fn sort(ranks: &mut [(Rank, usize)]) {
        ranks.sort_unstable();
    }
    let mut ranks: Vec<_> = items.iter().map(rank).zip(0..).collect();
    sort(&mut ranks);
    ranks.iter().filter_map(|(_, index)| items.get(*index).cloned()).collect()
}

pub fn rising<T: Clone>(items: &[T], key: &dyn Fn(&T) -> i64) -> Vec<T> {
    ranked(items, &|item| [key(item); 7])
}

pub fn count<T>(items: &[T], counts: &dyn Fn(&T) -> bool) -> i64 {
    items.iter().map(|item| i64::from(counts(item))).sum()
}
