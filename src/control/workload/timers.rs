//! The time as one sync sees it, and the next moment at which its decisions would differ. No clock is read here.
//!
//! Objects carry wall-clock stamps, but the wall clock may jump. A stamp's age is therefore worked out once, when it
//! is first asked about, and from then on grows with the uptime.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use crate::sys::clock::{Timestamp, Uptime, doubled};

/// 2020. A clock that shows less has not been set.
const EARLIEST_BELIEVABLE: i64 = 1_577_836_800;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(900);

pub fn is_believable(seconds: i64) -> bool {
    seconds >= EARLIEST_BELIEVABLE
}

#[derive(Default)]
pub struct Timers {
    pub now: Timestamp,
    pub uptime: Uptime,
    /// A moment that a controller wants to recall at its next sync.
    pub memo: Cell<Option<i64>>,
    alarm: Cell<Option<Uptime>>,
    stamps: RefCell<BTreeMap<String, Mark>>,
    retries: RefCell<BTreeMap<String, Mark>>,
}

/// For a stamp, when it was first seen, its age then, and the syncs since it was last asked about. For a retry, when
/// it was made, the pause that follows it, and how many came before.
#[derive(Clone, Copy, Default)]
struct Mark {
    at: Uptime,
    span: Duration,
    count: u32,
}

impl Timers {
    /// For the next sync.
    pub fn advanced(mut self, now: Timestamp, uptime: Uptime) -> Self {
        // A sync that waits for the cache asks about nothing, so a stamp is not forgotten at once.
        const IDLE_SYNCS: u32 = 64;
        self.stamps.get_mut().retain(|_, mark| {
            mark.count += 1;
            mark.count < IDLE_SYNCS
        });
        self.retries.get_mut().retain(|_, mark| uptime < mark.at + 2 * MAX_RETRY);
        Self { now, uptime, alarm: Cell::default(), ..self }
    }

    pub fn alarm(&self) -> Option<Uptime> {
        self.alarm.get()
    }

    /// If it has not, the owner is synced again when it has.
    pub fn has_come(&self, moment: Uptime) -> bool {
        if moment > self.uptime {
            self.alarm.set(Some(self.alarm.get().map_or(moment, |other| other.min(moment))));
        }
        moment <= self.uptime
    }

    /// Whether the stamp is at least this many seconds old. If not, the owner is synced again when it is.
    pub fn has_aged(&self, stamp: Timestamp, seconds: i64) -> bool {
        let Ok(seconds @ 1..) = u64::try_from(seconds) else { return true };
        let mut stamps = self.stamps.borrow_mut();
        let mark = stamps.entry(stamp.seconds.to_string()).or_insert_with(|| {
            // The clock was set, or went back, since the stamp was made. Its age is unknown, and counts from now.
            let is_comparable = stamp <= self.now && is_believable(stamp.seconds) == is_believable(self.now.seconds);
            let age = self.now.since(stamp).saturating_add(Duration::from_nanos(self.now.nanos.into()));
            Mark { at: self.uptime, span: if is_comparable { age } else { Duration::ZERO }, count: 0 }
        });
        mark.count = 0;
        self.has_come(mark.at + Duration::from_secs(seconds).saturating_sub(mark.span))
    }

    /// For putting stamps in order. One from the future was made before the clock went back, and so is the oldest.
    pub fn recency(&self, stamp: Timestamp) -> i64 {
        if stamp.seconds > self.now.seconds { i64::MIN } else { stamp.seconds }
    }

    /// Whether a finished pod may be replaced now: at once the first time, and then at intervals that double.
    pub fn may_retry(&self, slot: String) -> bool {
        let mut retries = self.retries.borrow_mut();
        let mark = retries.entry(slot).or_default();
        let is_due = self.has_come(mark.at + mark.span);
        if is_due {
            let span = doubled(FIRST_RETRY, mark.count, MAX_RETRY);
            *mark = Mark { at: self.uptime, span, count: mark.count.saturating_add(1) };
        }
        is_due
    }
}

#[cfg(test)]
impl Timers {
    /// The wall clock shows `wall`, this many seconds after boot.
    pub fn at(self, wall: i64, uptime: u64) -> Self {
        self.advanced(Timestamp::from_seconds(wall), Uptime(uptime * 1_000_000))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TODAY: i64 = 1_800_000_000;

    #[test]
    fn a_jump_of_the_wall_clock_moves_no_deadline() {
        for jumped in [0, TODAY - 99_999_999, TODAY + 99_999_999] {
            let (stamp, timers) = (Timestamp::from_seconds(TODAY - 10), Timers::default().at(TODAY, 100));
            assert!(!timers.has_aged(stamp, 60));
            let timers = timers.at(jumped, 149);
            assert!(!timers.has_aged(stamp, 60));
            assert_eq!(timers.alarm(), Some(Uptime(150_000_000)));
            assert!(timers.at(jumped, 150).has_aged(stamp, 60));
        }
    }

    #[test]
    fn a_stamp_from_another_clock_counts_from_now() {
        for (stamp, now) in [(5, TODAY), (TODAY, 5), (TODAY + 99_999_999, TODAY)] {
            let timers = Timers::default().at(now, 100);
            assert!(!timers.has_aged(Timestamp::from_seconds(stamp), 60));
            assert_eq!(timers.alarm(), Some(Uptime(160_000_000)));
            assert!(!timers.has_aged(Timestamp::from_seconds(stamp), i64::MAX));
        }
    }

    #[test]
    fn retries_slow_down_to_a_cap_and_are_forgiven() {
        let (mut timers, mut granted) = (Timers::default(), Vec::new());
        for second in (0..3000).chain(5000..5002) {
            timers = timers.at(TODAY, second);
            granted.extend(timers.may_retry("a".into()).then_some(second));
        }
        assert_eq!(granted, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 1923, 2823, 5000, 5001]);
    }
}
