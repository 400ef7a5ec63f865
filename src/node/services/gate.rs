//! Lets a pod wait for the rules: to have DNS before it starts, and to get no new connection once it is signalled.

use std::cell::{Cell, RefCell};
use std::net::Ipv4Addr;
use std::time::Duration;

use async_channel::Sender;

use crate::sys::bell::Bell;
use crate::sys::clock::Uptime;

/// For the connections that were on their way to a pod as it left the rules.
const LAST_CONNECTIONS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Gate {
    /// Services are routed on this node.
    pub(super) is_used: Cell<bool>,
    pub(super) asked: Bell,
    /// Each is dropped when rules that were decided after it came are in force.
    pub(super) waiting: RefCell<Vec<Sender<()>>>,
    /// The addresses that the rules lead to, and for a moment those that they led to, with when that ended.
    targets: RefCell<Vec<(Ipv4Addr, Option<Uptime>)>>,
}

impl Gate {
    /// Ends when the rules reflect the node's pods as they are now. The caller sets a time limit.
    pub async fn caught_up(&self) {
        if self.is_used.get() {
            let (sender, done) = async_channel::bounded(1);
            self.waiting.borrow_mut().retain(|waiter| !waiter.is_closed());
            self.waiting.borrow_mut().push(sender);
            self.asked.ring();
            let _ = done.recv().await;
        }
    }

    /// Ends when a terminating pod has had its last connection, and at once if it is behind no Service.
    pub async fn drained(&self, pod: Ipv4Addr) {
        let left = || self.targets.borrow().iter().find(|(ip, _)| *ip == pod).map(|(_, left)| *left);
        if left() == Some(None) {
            self.caught_up().await;
        }
        if let Some(Some(left)) = left() {
            (left + LAST_CONNECTIONS).timer().await;
        }
    }

    pub(super) fn set_targets(&self, current: &[Ipv4Addr], now: Uptime) {
        let mut targets = self.targets.borrow_mut();
        targets.retain_mut(|(ip, left)| !current.contains(ip) && now < *left.get_or_insert(now) + LAST_CONNECTIONS);
        targets.extend(current.iter().map(|ip| (*ip, None)));
    }
}
