//! Decides the node's conditions from readings of the machine.

use std::time::Duration;

use crate::node::machine::{Stock, is_short_of_storage};
use crate::sys::clock::Uptime;

/// Pressure is reported for this long after it has eased, so that the scheduler does not see it flap.
const HOLD: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Default)]
pub struct Readings {
    pub memory: Stock,
    pub disk: Stock,
    pub inodes: Stock,
    pub process_ids: Stock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: &'static str,
    /// The reason of the event that reports a change to this state.
    pub event: &'static str,
}

const fn state(kind: &'static str, holds: bool, [reason, event, message]: [&'static str; 3]) -> Condition {
    Condition { kind, holds, reason, message, event }
}

/// Without pressure, and with it.
#[rustfmt::skip]
const PRESSURES: [[Condition; 2]; 3] = [
    [
        state("MemoryPressure", false, ["KubeletHasSufficientMemory", "NodeHasSufficientMemory", "enough memory is available"]),
        state("MemoryPressure", true, ["KubeletHasInsufficientMemory", "NodeHasInsufficientMemory", "memory is short"]),
    ],
    [
        state("DiskPressure", false, ["KubeletHasNoDiskPressure", "NodeHasNoDiskPressure", "the state folder's disk has room"]),
        state("DiskPressure", true, ["KubeletHasDiskPressure", "NodeHasDiskPressure", "the state folder's disk is nearly full"]),
    ],
    [
        state("PIDPressure", false, ["KubeletHasSufficientPID", "NodeHasSufficientPID", "enough process ids are available"]),
        state("PIDPressure", true, ["KubeletHasInsufficientPID", "NodeHasInsufficientPID", "process ids are short"]),
    ],
];
const READY: Condition = state("Ready", true, ["KubeletReady", "NodeReady", "coracle is ready to run pods"]);
pub const NO_NETWORK: Condition = state(
    "Ready",
    false,
    ["KubeletNotReady", "NodeNotReady", "network not ready: there is no usable CNI configuration"],
);

/// Until when each pressure holds.
#[derive(Default)]
pub struct Pressures([Uptime; 3]);

impl Pressures {
    pub fn observe(&mut self, readings: &Readings, now: Uptime) -> [Condition; 4] {
        // The kubelet's fixed 100 MiB would be most of a small board.
        let shortages = [
            readings.memory.is_short(10, 100 << 20),
            is_short_of_storage(readings.disk, readings.inodes),
            readings.process_ids.is_short(20, 1000),
        ];
        let mut conditions = [READY; 4];
        for (index, until) in self.0.iter_mut().enumerate() {
            if shortages[index] {
                *until = now + HOLD;
            }
            conditions[index] = PRESSURES[index][usize::from(now < *until)];
        }
        conditions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(pressures: &mut Pressures, readings: Readings, seconds: u64) -> String {
        let conditions = pressures.observe(&readings, Uptime(seconds * 1_000_000));
        Vec::from_iter(conditions.iter().filter(|condition| condition.holds).map(|condition| condition.kind)).join(" ")
    }

    #[test]
    fn thresholds_scale_down_to_small_machines() {
        let mib = |available: u64, total: u64| Stock { available: available << 20, total: total << 20 };
        let (none, few) = (Readings::default(), Stock { available: 40, total: 1000 });
        for (readings, want) in [
            (none, "Ready"),
            (Readings { memory: mib(60, 256), ..none }, "Ready"),
            (Readings { memory: mib(20, 256), ..none }, "MemoryPressure Ready"),
            (Readings { memory: mib(99, 8192), ..none }, "MemoryPressure Ready"),
            (Readings { disk: mib(5000, 500_000), ..none }, "Ready"),
            (Readings { disk: mib(300, 4000), ..none }, "DiskPressure Ready"),
            (Readings { inodes: few, process_ids: few, ..none }, "DiskPressure PIDPressure Ready"),
        ] {
            assert_eq!(holding(&mut Pressures::default(), readings, 1), want);
        }
    }

    #[test]
    fn pressure_outlasts_its_cause() {
        let (mut pressures, fine) = (Pressures::default(), Readings::default());
        holding(&mut pressures, Readings { memory: Stock { available: 0, total: 100 }, ..fine }, 10);
        assert_eq!(holding(&mut pressures, fine, 309), "MemoryPressure Ready");
        assert_eq!(holding(&mut pressures, fine, 310), "Ready");
    }
}
