//! What all pods together, and each by default, may take, so that the agent and the system keep room to work.

use super::thresholds::{Readings, Resource};
use crate::node::Node;
use crate::node::machine::{self, Stock};
use crate::runtime::Resources;

/// As the kubelet's. It needs CAP_SYS_RESOURCE; without that the agent is still far too small to be chosen first.
const AGENT_OOM_SCORE: &str = "-999";

/// A quarter of the machine's process ids, so that one fork bomb leaves the rest alone.
pub fn default_pod_pids() -> Option<u64> {
    Some(machine::process_ids().total / 4).filter(|share| *share > 0).map(|share| share.max(128))
}

pub struct Bounds {
    limits: Resources,
    /// The operator has set memory aside, so pods can run short while the machine does not.
    is_reserved: bool,
}

impl Bounds {
    /// Limits the cgroup that holds every pod. At that limit the kernel kills a pod, and takes no page of the agent's.
    pub fn impose(node: &Node, reserved_memory: u64) -> Self {
        let _ = std::fs::write("/proc/self/oom_score_adj", AGENT_OOM_SCORE);
        let (memory, pids) = (machine::memory().total, machine::process_ids().total);
        let kept = if reserved_memory > 0 { reserved_memory } else { (memory / 20).min(50 << 20) };
        let limits = Resources {
            // The keeper is in there too, and must outlive any mistake in the flags.
            memory_bytes: (memory > 0).then(|| memory.saturating_sub(kept).max(16 << 20)),
            pids: (pids > 0).then(|| pids - pids / 8),
            ..Resources::default()
        };
        if let Err(error) = node.cgroups().apply("", &limits) {
            log::warn!("the pods have no limit in common: {error}");
        }
        Self { limits, is_reserved: reserved_memory > 0 }
    }

    /// What is left on the machine, or within the pods' limits if that is less.
    pub fn read(&self, node: &Node) -> Readings {
        let (disk, inodes) = machine::storage(&node.dirs().state);
        let mut readings = [machine::memory(), disk, inodes, machine::process_ids()];
        let pids = readings[Resource::Pids as usize];
        if self.is_reserved || pids.available < pids.total / 2 {
            let usage = node.cgroups().usage("");
            let narrow = |stock: &mut Stock, limit: Option<u64>, used: Option<u64>| {
                let left = limit.zip(used).map(|(limit, used)| limit.saturating_sub(used));
                stock.available = stock.available.min(left.unwrap_or(u64::MAX));
            };
            let memory = self.limits.memory_bytes.filter(|_| self.is_reserved);
            narrow(&mut readings[Resource::Memory as usize], memory, usage.working_set_bytes);
            narrow(&mut readings[Resource::Pids as usize], self.limits.pids, usage.pids);
        }
        readings
    }
}
