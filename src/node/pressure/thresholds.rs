//! The eviction thresholds, and what readings of the machine mean under them. No I/O and no clock.

use std::time::Duration;

use crate::model::Quantity;
use crate::node::machine::Stock;
use crate::sys::clock::Uptime;
use crate::sys::{Error, Result};

/// What can run short, in the order in which it is reclaimed. Images, containers and volumes share one disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Disk,
    Inodes,
    Pids,
}

/// By `Resource`.
pub type Readings = [Stock; 4];

const MILLION: u64 = 1_000_000;

impl Resource {
    fn of_signal(signal: &str) -> Result<Self> {
        match signal.split_once('.') {
            Some(("memory" | "allocatableMemory", "available")) => Ok(Self::Memory),
            Some(("nodefs" | "imagefs" | "containerfs", "available")) => Ok(Self::Disk),
            Some(("nodefs" | "imagefs" | "containerfs", "inodesFree")) => Ok(Self::Inodes),
            Some(("pid", "available")) => Ok(Self::Pids),
            _ => Err(Error::new(format!("there is no signal {signal:?}"))
                .remedy("Use memory.available, pid.available, or nodefs or imagefs with .available or .inodesFree.")),
        }
    }

    /// As messages and requests spell it.
    pub fn name(self) -> &'static str {
        ["memory", "ephemeral-storage", "inodes", "pids"][self as usize]
    }

    pub fn is_on_disk(self) -> bool {
        matches!(self, Self::Disk | Self::Inodes)
    }

    pub fn show(self, amount: u64) -> String {
        match self {
            Self::Memory | Self::Disk => Quantity::from_bytes(i64::try_from(amount).unwrap_or(i64::MAX)).to_string(),
            Self::Inodes | Self::Pids => amount.to_string(),
        }
    }
}

/// The smaller of a share of the whole and a fixed amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    millionths: Option<u64>,
    most: u64,
}

impl Level {
    const fn capped(percent: u64, most: u64) -> Self {
        Self { millionths: Some(percent * MILLION / 100), most }
    }

    fn parse(text: &str) -> Result<Self> {
        let number = Quantity::parse(text.strip_suffix('%').unwrap_or(text));
        let level = if text.ends_with('%') {
            let share = number.and_then(|percent| u64::try_from(percent.milli()).ok()?.checked_mul(10));
            // To the kubelet 100% means off, like 0%.
            share.filter(|share| *share <= MILLION).map(|it| Self { millionths: Some(it % MILLION), most: u64::MAX })
        } else {
            number.and_then(|amount| u64::try_from(amount.value()).ok()).map(|most| Self { millionths: None, most })
        };
        level.ok_or_else(|| Error::new(format!("{text:?} is neither a quantity such as 32Mi nor from 0% to 100%")))
    }

    fn of(self, total: u64) -> u64 {
        let part = |share: u64| total / MILLION * share + total % MILLION * share / MILLION;
        self.millionths.map_or(u64::MAX, part).min(self.most)
    }
}

/// The kubelet's fixed 100 MiB would be most of a small board, and its 10% far more than a large disk needs.
const DEFAULT_HARD: [(Resource, Level); 4] = [
    (Resource::Memory, Level::capped(10, 100 << 20)),
    (Resource::Disk, Level::capped(10, 1 << 30)),
    (Resource::Inodes, Level::capped(5, 100_000)),
    (Resource::Pids, Level::capped(5, 1000)),
];

/// Values by signal, as `memory.available<32Mi,nodefs.available<5%`. A KubeletConfiguration has `=` for `<`.
pub struct BySignal<T>(Vec<(String, Resource, T)>);

impl<T> Default for BySignal<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> BySignal<T> {
    pub fn parse(text: &str, value: fn(&str) -> Result<T>) -> Result<Self> {
        let mut entries = Vec::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (signal, text) =
                item.split_once(['<', '=']).ok_or_else(|| Error::new(format!("{item:?} lacks `<` or `=`")))?;
            entries.push((signal.trim().to_owned(), Resource::of_signal(signal.trim())?, value(text.trim())?));
        }
        Ok(Self(entries))
    }

    fn get(&self, signal: &str) -> Option<&T> {
        self.0.iter().find(|(name, ..)| name == signal).map(|(.., value)| value)
    }
}

pub fn levels(text: &str) -> Result<BySignal<Level>> {
    BySignal::parse(text, Level::parse)
}

pub struct Settings {
    /// `None` for the defaults.
    pub hard: Option<BySignal<Level>>,
    /// Keeps the defaults for what `hard` does not name.
    pub merge_defaults: bool,
    pub soft: BySignal<Level>,
    pub soft_grace: BySignal<Duration>,
    pub minimum_reclaim: BySignal<Level>,
    /// For a soft threshold. If negative, the pod's own period.
    pub max_pod_grace_seconds: i64,
    pub transition: Duration,
    /// Images are collected from the first percentage of the disk in use down to the second.
    pub image_percents: (u8, u8),
    pub image_min_age: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            hard: None,
            merge_defaults: false,
            soft: BySignal::default(),
            soft_grace: BySignal::default(),
            minimum_reclaim: BySignal::default(),
            max_pod_grace_seconds: 0,
            transition: Duration::from_secs(300),
            image_percents: (85, 80),
            image_min_age: Duration::from_secs(120),
        }
    }
}

impl Settings {
    /// What no single flag shows.
    pub fn check(&self) -> Result<()> {
        if let Some((signal, ..)) = self.soft.0.iter().find(|(signal, ..)| self.soft_grace.get(signal).is_none()) {
            return Err(Error::new(format!("the soft threshold {signal} needs an --eviction-soft-grace-period")));
        }
        match self.image_percents {
            (high, low) if low < high && high <= 100 => Ok(()),
            (high, low) => Err(Error::new(format!(
                "--image-gc-high-threshold ({high}) must be above --image-gc-low-threshold ({low}), and at most 100"
            ))),
        }
    }

    /// What the hard thresholds that the operator gave take from the node's allocatable amount.
    pub fn withheld(&self, resource: Resource, total: i64) -> i64 {
        let given = self.hard.iter().flat_map(|hard| &hard.0).filter(|(_, of, _)| *of == resource);
        let most = given.map(|(.., level)| level.of(total.unsigned_abs())).max();
        i64::try_from(most.unwrap_or(0)).unwrap_or(i64::MAX)
    }
}

struct Threshold {
    resource: Resource,
    level: Level,
    reclaim: Option<Level>,
    /// `None` for a hard one.
    grace: Option<Duration>,
    met_since: Option<Uptime>,
}

/// A threshold that calls for reclaiming now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    pub resource: Resource,
    pub is_hard: bool,
    pub threshold: u64,
    pub available: u64,
    /// What must be available for it to be over.
    pub goal: u64,
}

pub struct Gauge {
    thresholds: Vec<Threshold>,
    transition: Duration,
    /// When each pressure was last seen.
    seen: [Option<Uptime>; 3],
}

impl Gauge {
    pub fn new(settings: &Settings) -> Self {
        let mut thresholds = Vec::new();
        let mut add = |signal: &str, resource, level, grace| {
            let reclaim = settings.minimum_reclaim.get(signal).copied();
            thresholds.push(Threshold { resource, level, reclaim, grace, met_since: None });
        };
        let given = settings.hard.as_ref().map_or(&[][..], |hard| &hard.0);
        given.iter().for_each(|(signal, resource, level)| add(signal, *resource, *level, None));
        let signals = ["memory.available", "nodefs.available", "nodefs.inodesFree", "pid.available"];
        for (signal, (resource, level)) in signals.into_iter().zip(DEFAULT_HARD) {
            if settings.hard.is_none() || (settings.merge_defaults && given.iter().all(|it| it.1 != resource)) {
                add(signal, resource, level, None);
            }
        }
        for (signal, resource, level) in &settings.soft.0 {
            add(signal, *resource, *level, settings.soft_grace.get(signal).copied());
        }
        Self { thresholds, transition: settings.transition, seen: [None; 3] }
    }

    /// The pressures to report, and the shortages to act on, most urgent first.
    pub fn observe(&mut self, readings: &Readings, now: Uptime) -> ([bool; 3], Vec<Shortage>) {
        let mut shortages: Vec<Shortage> = Vec::new();
        for Threshold { resource, level, reclaim, grace, met_since } in &mut self.thresholds {
            let Stock { total, available } = readings[*resource as usize];
            let is_due = |since: Uptime| now.since(since) >= grace.unwrap_or_default();
            let threshold = level.of(total);
            let goal = threshold.saturating_add(reclaim.map_or(0, |more| more.of(total)));
            // A total of zero says that the machine does not count this.
            let is_met = total > 0 && available < if met_since.is_some_and(is_due) { goal } else { threshold };
            *met_since = is_met.then(|| met_since.unwrap_or(now));
            if is_met {
                self.seen[[0, 1, 1, 2][*resource as usize]] = Some(now);
            }
            // Hard thresholds come first, and one of each resource is enough.
            if met_since.is_some_and(is_due) && shortages.iter().all(|other| other.resource != *resource) {
                let at = shortages.partition_point(|other| (other.resource as usize) < *resource as usize);
                shortages
                    .insert(at, Shortage { resource: *resource, is_hard: grace.is_none(), threshold, available, goal });
            }
        }
        (self.seen.map(|seen| seen.is_some_and(|at| at == now || now.since(at) < self.transition)), shortages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mib(available: u64, total: u64) -> Stock {
        Stock { available: available << 20, total: total << 20 }
    }

    fn observe(gauge: &mut Gauge, readings: Readings, seconds: u64) -> String {
        let (pressure, shortages) = gauge.observe(&readings, Uptime(seconds * 1_000_000));
        let conditions = crate::control::placement::PRESSURES
            .iter()
            .zip(pressure)
            .filter(|(_, holds)| *holds)
            .map(|(names, _)| names.0.into());
        let shortages =
            shortages.iter().map(|it| format!("{}{}", it.resource.name(), if it.is_hard { "!" } else { "?" }));
        Vec::from_iter(conditions.chain(shortages)).join(" ")
    }

    #[test]
    fn the_defaults_scale_down_to_small_machines() {
        let (none, few) = (Stock::default(), Stock { available: 40, total: 1000 });
        for (readings, want) in [
            ([none; 4], ""),
            ([mib(30, 128), mib(500, 4000), none, none], ""),
            ([mib(20, 256), none, none, none], "MemoryPressure memory!"),
            ([mib(101, 8192), mib(5000, 500_000), none, none], ""),
            ([mib(99, 8192), mib(300, 4000), none, none], "MemoryPressure DiskPressure memory! ephemeral-storage!"),
            ([none, none, few, few], "DiskPressure PIDPressure inodes! pids!"),
        ] {
            assert_eq!(observe(&mut Gauge::new(&Settings::default()), readings, 1), want);
        }
    }

    #[test]
    fn given_thresholds_replace_the_defaults_unless_merged() {
        let readings = [mib(1, 256), mib(600, 4000), Stock::default(), Stock::default()];
        for (hard, merge_defaults, want) in [
            ("", false, ""),
            ("memory.available<100%,nodefs.available<0%", true, ""),
            ("imagefs.available<15.5%,nodefs.available=1Gi", false, "DiskPressure ephemeral-storage!"),
            ("imagefs.available<15%", true, "MemoryPressure memory!"),
        ] {
            let settings = Settings { hard: levels(hard).ok(), merge_defaults, ..Settings::default() };
            assert_eq!(observe(&mut Gauge::new(&settings), readings, 1), want, "{hard}");
        }
        for bad in ["memory<1", "memory.available", "memory.available>1", "pid.available<-1", "pid.available<101%"] {
            assert!(levels(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn grace_periods_minimum_reclaim_and_the_transition_period() {
        let mut settings = Settings {
            hard: levels("memory.available<10Mi").ok(),
            soft: levels("memory.available<50Mi").unwrap(),
            minimum_reclaim: levels("memory.available=10%").unwrap(),
            ..Settings::default()
        };
        assert!(settings.check().is_err());
        settings.soft_grace = BySignal::parse("memory.available=", |_| Ok(Duration::from_secs(60))).unwrap();
        assert_eq!((settings.check(), settings.withheld(Resource::Memory, 1 << 30)), (Ok(()), 10 << 20));
        let mut gauge = Gauge::new(&settings);
        for (why, seconds, available, want) in [
            ("reported at once", 0, 49, "MemoryPressure"),
            ("a recovery begins the grace period again", 40, 51, "MemoryPressure"),
            ("so this is too soon", 70, 49, "MemoryPressure"),
            ("the grace period is over", 130, 49, "MemoryPressure memory?"),
            ("a hard threshold does not wait", 131, 9, "MemoryPressure memory!"),
            ("not enough is reclaimed", 140, 69, "MemoryPressure memory?"),
            ("enough", 150, 70, "MemoryPressure"),
            ("within the transition period", 439, 55, "MemoryPressure"),
            ("after it", 440, 55, ""),
        ] {
            let none = Stock::default();
            assert_eq!(observe(&mut gauge, [mib(available, 200), none, none, none], seconds), want, "{why}");
        }
    }
}
