//! Taints, tolerations and node affinity.

use super::NodeSelector;
use crate::sys::clock::Timestamp;

choices! {
    /// `Any` is for tolerations only.
    pub enum TaintEffect { Any as "", NoSchedule, PreferNoSchedule, NoExecute, }
}

views! {
    pub struct Taint {
        key: String,
        value: String,
        effect: TaintEffect,
        time_added: Option<Timestamp>,
    }

    pub struct Toleration {
        key: String,
        /// `Exists`, or `Equal`, which empty also means.
        operator: String,
        value: String,
        effect: TaintEffect,
        toleration_seconds: Option<i64>,
    }

    pub struct Affinity {
        node_affinity: NodeAffinity,
    }

    pub struct NodeAffinity {
        required as "requiredDuringSchedulingIgnoredDuringExecution": Option<NodeSelector>,
    }
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect == TaintEffect::Any || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && match self.operator.as_str() {
                "" | "Equal" => self.value == taint.value,
                "Exists" => true,
                _ => false,
            }
    }
}
