//! Chooses the pods' subnet: the cluster's, the one that it gave last time, or else the configured one.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use async_channel::Sender;
use serde_json::Value;

use super::sleep_until;
use crate::net::Cidr;
use crate::node::Node;
use crate::sys::clock::Uptime;
use crate::sys::pool::DISK;
use crate::sys::task::{Task, spawn};
use crate::sys::{Context, files};

/// Static pods wait this long for a server that has never answered.
const SERVER_WAIT: Duration = Duration::from_secs(5);
/// For an allocation, while the controller manager has yet to notice the Node.
const CONTROLLER_WAIT: Duration = Duration::from_secs(30);
/// For an allocation, once it has.
const ALLOCATOR_WAIT: Duration = Duration::from_secs(3);

/// What the Node object says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Allocated(Cidr),
    /// The control plane lifts a new Node's `not-ready` taint, which shows that its controllers are running.
    Unallocated {
        noticed: bool,
    },
}

impl Report {
    pub fn of(node: &Value) -> Self {
        let list = |field: &str| node["spec"][field].as_array().into_iter().flatten();
        let ranges = list("podCIDRs").chain([&node["spec"]["podCIDR"]]).filter_map(|text| text.as_str()?.parse().ok());
        match ranges.min_by_key(|range: &Cidr| range.network().is_ipv6()) {
            Some(range) => Self::Allocated(range),
            None => Self::Unallocated { noticed: !list("taints").any(|t| t["key"] == "node.kubernetes.io/not-ready") },
        }
    }
}

pub struct Subnet {
    file: PathBuf,
    remembered: Option<Cidr>,
    fallback: Cidr,
}

impl Subnet {
    pub fn restore(node: &Node, fallback: Cidr) -> Self {
        let file = node.dirs().state.join("pod-cidr");
        // The cluster will say it again, so a damaged record is as good as none.
        let text = files::read(&file, 64).ok().flatten().and_then(|bytes| String::from_utf8(bytes).ok());
        let remembered = text.and_then(|text| text.trim().parse().ok());
        node.update_facts(|facts| facts.pod_cidr = remembered);
        Self { file, remembered, fallback }
    }

    pub fn follow(mut self, node: Rc<Node>) -> (Sender<Report>, Task) {
        let (sender, reports) = async_channel::bounded(1);
        let task = spawn(async move {
            let mut give_up = self.remembered.is_none().then(|| Uptime::now() + SERVER_WAIT);
            let mut unallocated = false;
            loop {
                let report = smol::future::or(async { Some(reports.recv().await) }, async {
                    sleep_until(give_up).await;
                    None
                });
                let chosen = match report.await {
                    Some(Err(_)) => return,
                    Some(Ok(Report::Allocated(range))) => {
                        self.remember(Some(range)).await;
                        (give_up, unallocated) = (None, false);
                        Some(range)
                    }
                    Some(Ok(Report::Unallocated { .. })) if unallocated && give_up.is_none() => continue,
                    Some(Ok(Report::Unallocated { noticed })) => {
                        unallocated = true;
                        self.remember(None).await;
                        give_up = Some(Uptime::now() + if noticed { ALLOCATOR_WAIT } else { CONTROLLER_WAIT });
                        None
                    }
                    None => {
                        log::info!("the cluster has allocated no pod CIDR so far, so pods use {}", self.fallback);
                        give_up = None;
                        Some(self.fallback)
                    }
                };
                node.update_facts(|facts| facts.pod_cidr = chosen);
            }
        });
        (sender, task)
    }

    async fn remember(&mut self, range: Option<Cidr>) {
        if std::mem::replace(&mut self.remembered, range) == range {
            return;
        }
        let file = self.file.clone();
        let stored = DISK.run(move || match range {
            Some(range) => files::write_durable(&file, format!("{range}\n").as_bytes()),
            None => std::fs::remove_file(&file).cannot("remove", &file),
        });
        if let Err(error) = stored.await {
            log::warn!("{error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_the_allocation_and_prefers_ipv4() {
        let allocated = Report::Allocated("10.1.0.0/24".parse().unwrap());
        for (spec, want) in [
            (json!({"podCIDR": "10.1.0.0/24"}), allocated),
            (json!({"podCIDR": "fd00::/64", "podCIDRs": ["fd00::/64", "10.1.0.0/24"]}), allocated),
            (json!({"taints": [{"key": "node.kubernetes.io/not-ready"}]}), Report::Unallocated { noticed: false }),
            (json!({}), Report::Unallocated { noticed: true }),
        ] {
            assert_eq!(Report::of(&json!({"spec": spec})), want);
        }
    }
}
