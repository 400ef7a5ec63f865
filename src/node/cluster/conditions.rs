//! The node's conditions, in the kubelet's words.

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

pub fn under(pressure: [bool; 3]) -> [Condition; 4] {
    let of = |index: usize| PRESSURES[index][usize::from(pressure[index])];
    [of(0), of(1), of(2), READY]
}
