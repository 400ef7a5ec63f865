//! What the machine, its pods and their containers use. Nothing is measured until someone asks.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use super::machine::{self, Stock};
use super::{Node, PodView};
use crate::runtime::Usage;
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::pool::DISK;
use crate::sys::{Result, files};

/// A rate over less than this would be mostly noise.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);

pub struct Stats {
    pub time: Timestamp,
    /// Its start is the boot.
    pub node: Consumer,
    pub memory_total: u64,
    /// The bytes and inodes of the state folder's file system.
    pub storage: (Stock, Stock),
    pub process_ids: Stock,
    /// Those with a container running.
    pub pods: Vec<PodStats>,
}

pub struct PodStats {
    pub namespace: String,
    pub uid: String,
    pub pod: Consumer,
    pub containers: Vec<Consumer>,
}

#[derive(Default)]
pub struct Consumer {
    pub name: String,
    pub started: Option<Timestamp>,
    pub usage: Usage,
    /// Since an earlier sample, so `None` in the first.
    pub nano_cores: Option<u64>,
    /// Empty for the machine.
    cgroup: String,
}

/// Remembers the last CPU counters, to turn the next into rates.
#[derive(Default)]
pub struct Sampler(RefCell<Vec<Reading>>);

#[derive(Clone)]
struct Reading {
    cgroup: String,
    at: Uptime,
    cpu_nanos: u64,
    nano_cores: Option<u64>,
}

impl Sampler {
    pub async fn sample(&self, node: &Node) -> Result<Stats> {
        let mut pods: Vec<PodStats> = node.pods().iter().filter_map(unmeasured).collect();
        let (name, cgroups, state) = (node.facts().name.clone(), node.cgroups().clone(), node.dirs().state.clone());
        let (mut stats, at) = DISK
            .run(move || {
                consumers(&mut pods).for_each(|consumer| consumer.usage = cgroups.usage(&consumer.cgroup));
                Ok((measure_machine(name, &state, pods), Uptime::now()))
            })
            .await?;
        self.add_rates(&mut consumers(&mut stats.pods).chain([&mut stats.node]), at);
        Ok(stats)
    }

    fn add_rates(&self, consumers: &mut dyn Iterator<Item = &mut Consumer>, at: Uptime) {
        let earlier = self.0.take();
        for consumer in consumers {
            let Some(cpu_nanos) = consumer.usage.cpu_nanos else { continue };
            let mut reading = Reading { cgroup: consumer.cgroup.clone(), at, cpu_nanos, nano_cores: None };
            match earlier.iter().find(|last| last.cgroup == reading.cgroup && last.cpu_nanos <= cpu_nanos) {
                Some(last) if at.since(last.at) < SHORTEST_SPAN => reading = last.clone(),
                Some(last) => {
                    let rate = u128::from(cpu_nanos - last.cpu_nanos) * 1_000_000_000 / at.since(last.at).as_nanos();
                    reading.nano_cores = rate.try_into().ok();
                }
                None => {}
            }
            consumer.nano_cores = reading.nano_cores;
            self.0.borrow_mut().push(reading);
        }
    }
}

fn consumers(pods: &mut [PodStats]) -> impl Iterator<Item = &mut Consumer> {
    pods.iter_mut().flat_map(|stats| stats.containers.iter_mut().chain([&mut stats.pod]))
}

fn unmeasured(view: &PodView) -> Option<PodStats> {
    let consumer = |name: &str, started, cgroup: &str| Consumer {
        name: name.to_owned(),
        started,
        cgroup: cgroup.to_owned(),
        ..Consumer::default()
    };
    let mut containers = Vec::new();
    for run in view.runtime.containers.iter().filter(|run| run.running) {
        let status = view.status.all_containers().find(|status| status.name == run.name);
        let started = status.and_then(|status| status.state.running.as_ref()?.started_at);
        containers.push(consumer(&run.name, started, &run.cgroup));
    }
    let metadata = &view.pod.metadata;
    (!containers.is_empty()).then(|| PodStats {
        namespace: metadata.namespace.clone(),
        uid: metadata.uid.clone(),
        pod: consumer(&metadata.name, view.status.start_time, &view.runtime.cgroup),
        containers,
    })
}

/// From `/proc`, which needs no cgroup controller, and counted as the kubelet counts the root cgroup.
fn measure_machine(name: String, state: &Path, pods: Vec<PodStats>) -> Stats {
    let (memory, times) = (proc_text("/proc/meminfo"), proc_text("/proc/stat"));
    let bytes = |key| Some(numbers(&memory, key).first()?.saturating_mul(1024));
    let used = bytes("MemTotal:").zip(bytes("MemFree:")).map(|(total, free)| total.saturating_sub(free));
    let cpu_nanos = match numbers(&times, "cpu ")[..] {
        [user, nice, system, _idle, _waiting, irq, soft_irq, ..] => Some(nanos(&[user, nice, system, irq, soft_irq])),
        _ => None,
    };
    let usage = Usage {
        cpu_nanos,
        memory_bytes: used,
        working_set_bytes: used.map(|used| used.saturating_sub(bytes("Inactive(file):").unwrap_or(0))),
        rss_bytes: bytes("AnonPages:"),
        pids: None,
    };
    let boot = numbers(&times, "btime ").first().and_then(|seconds| i64::try_from(*seconds).ok());
    Stats {
        time: Timestamp::now(),
        node: Consumer { name, started: boot.map(Timestamp::from_seconds), usage, ..Consumer::default() },
        memory_total: bytes("MemTotal:").unwrap_or(0),
        storage: machine::storage(state),
        process_ids: machine::process_ids(),
        pods,
    }
}

/// The agent's own CPU time and resident memory.
pub fn agent_usage() -> Usage {
    let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Usage {
        cpu_nanos: Some(cpu.tv_sec.unsigned_abs() * 1_000_000_000 + cpu.tv_nsec.unsigned_abs()),
        rss_bytes: numbers(&proc_text("/proc/self/status"), "VmRSS:").first().map(|kib| kib.saturating_mul(1024)),
        ..Usage::default()
    }
}

fn nanos(ticks: &[u64]) -> u64 {
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second().max(1);
    ticks.iter().fold(0, |sum, ticks| sum.saturating_add(ticks.saturating_mul(tick)))
}

fn proc_text(path: &str) -> String {
    String::from_utf8(files::read(path.as_ref(), 1 << 20).ok().flatten().unwrap_or_default()).unwrap_or_default()
}

/// The numbers on the line that starts with `key`.
fn numbers(text: &str, key: &str) -> Vec<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_ascii_whitespace().map_while(|word| word.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_two_samples_of_one_counter() {
        let sampler = Sampler::default();
        for (why, millis, cpu_nanos, want) in [
            ("the first sample", 0, 100, None),
            ("half a core", 2000, 1_000_000_100, Some(500_000_000)),
            ("too soon for a new rate", 2001, 1_001_000_100, Some(500_000_000)),
            ("measured from the last that counted", 3000, 1_002_000_100, Some(2_000_000)),
            ("the counter began again", 9000, 5, None),
        ] {
            let usage = Usage { cpu_nanos: Some(cpu_nanos), ..Usage::default() };
            let mut consumer = Consumer { usage, ..Consumer::default() };
            sampler.add_rates(&mut [&mut consumer].into_iter(), Uptime(millis * 1000));
            assert_eq!(consumer.nano_cores, want, "{why}");
        }
    }
}
