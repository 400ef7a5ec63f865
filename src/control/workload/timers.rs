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
/// What seems to be overdue by more than this is put down to a jump of the clock.
pub const MAX_ARREARS: i64 = 90 * 86_400;
/// An object may have been stamped since the sync began.
const MAX_LEAD: i64 = 60;
const MICROS: i64 = 1_000_000;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(900);

pub fn is_believable(seconds: i64) -> bool {
    seconds >= EARLIEST_BELIEVABLE
}

#[derive(Default)]
pub struct Timers {
    pub now: Timestamp,
    pub uptime: Uptime,
    /// A moment that a controller wants to recall at its next sync, and what `boot_time` was then.
    pub memo: Cell<Option<(i64, i64)>>,
    alarm: Cell<Option<Uptime>>,
    stamps: RefCell<BTreeMap<String, Mark>>,
    retries: RefCell<BTreeMap<String, Mark>>,
}

/// Of a stamp or a retry. They share a type so that the binary holds one map.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// When the stamp was first seen, or the retry made.
    at: Uptime,
    /// The syncs since the stamp was last asked about, or the retries before this one.
    count: u32,
    /// The pause that follows a retry.
    pause: Duration,
    /// When the stamp was made, in microseconds from boot, unless the clock was set or went back since.
    made: Option<i64>,
    /// It has yet to be held against a clock that is set.
    awaits_clock: bool,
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

    /// What the wall clock showed at boot, if it had run evenly. This changes only when it is set.
    pub fn boot_time(&self) -> i64 {
        self.now.seconds - self.uptime.seconds()
    }

    fn mark(&self, stamp: Timestamp) -> Mark {
        let (mut stamps, is_set) = (self.stamps.borrow_mut(), is_believable(self.now.seconds));
        let first_sight = Mark { at: self.uptime, awaits_clock: true, ..Mark::default() };
        let mark = stamps.entry(stamp.seconds.to_string()).or_insert(first_sight);
        if mark.awaits_clock {
            let age = self.now.seconds.saturating_sub(stamp.seconds);
            let micros = age.saturating_mul(MICROS).saturating_add(i64::from(self.now.nanos / 1000));
            let is_comparable = age >= -MAX_LEAD && is_believable(stamp.seconds) == is_set;
            mark.made = is_comparable.then(|| self.uptime.0.cast_signed().saturating_sub(micros));
            mark.awaits_clock = !is_set && is_believable(stamp.seconds);
        }
        mark.count = 0;
        *mark
    }

    /// Whether the stamp is at least this many seconds old. If not, the owner is synced again when it is.
    pub fn has_aged(&self, stamp: Timestamp, seconds: i64) -> bool {
        self.has_lasted(stamp, seconds, i64::MAX)
    }

    /// Like `has_aged`, for a deadline that does harm when it is early. One that seems to have passed long before the
    /// stamp was first seen counts from then.
    pub fn has_expired(&self, stamp: Timestamp, seconds: i64) -> bool {
        self.has_lasted(stamp, seconds, MAX_ARREARS * MICROS)
    }

    fn has_lasted(&self, stamp: Timestamp, seconds: i64, max_arrears: i64) -> bool {
        if seconds <= 0 {
            return true;
        }
        let (mark, span) = (self.mark(stamp), seconds.saturating_mul(MICROS));
        let seen = mark.at.0.cast_signed();
        let made = mark.made.filter(|made| seen.saturating_sub(made.saturating_add(span)) <= max_arrears);
        self.has_come(Uptime(made.unwrap_or(seen).min(seen).saturating_add(span).max(0).cast_unsigned()))
    }

    /// For putting stamps in order. Those of an unknown age are the oldest.
    pub fn recency(&self, stamp: Timestamp) -> i64 {
        self.mark(stamp).made.unwrap_or(i64::MIN / 2 + stamp.seconds)
    }

    /// Whether a finished pod may be replaced now: at once the first time, and then at intervals that double.
    pub fn may_retry(&self, slot: String) -> bool {
        let mut retries = self.retries.borrow_mut();
        let mark = retries.entry(slot).or_default();
        let is_due = self.has_come(mark.at + mark.pause);
        if is_due {
            let pause = doubled(FIRST_RETRY, mark.count, MAX_RETRY);
            *mark = Mark { at: self.uptime, pause, count: mark.count.saturating_add(1), ..*mark };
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
    fn a_stamp_from_before_a_boot_in_1970_gets_its_age_when_the_clock_is_set() {
        for (set_to, want) in
            [(TODAY + 3600, true), (TODAY + 3599, false), (TODAY + 99_999_999, false), (TODAY - 999, false)]
        {
            let (stamp, timers) = (Timestamp::from_seconds(TODAY), Timers::default().at(20, 20));
            assert!(!timers.has_expired(stamp, 3600));
            let timers = timers.at(set_to, 30);
            assert_eq!(timers.has_expired(stamp, 3600), want, "{set_to}");
            let timers = timers.at(TODAY + 7200, 30);
            assert_eq!(timers.has_expired(stamp, 3600), want, "only the first setting counts");
            assert!(timers.at(set_to, 3620).has_expired(stamp, 3600));
        }
    }

    #[test]
    fn stamps_stay_in_the_order_in_which_they_were_made() {
        let (mut timers, mut stamps) = (Timers::default(), Vec::new());
        for (wall, uptime) in [30, TODAY, TODAY + 99_999_999, TODAY + 5, TODAY - 99_999_999, 7].into_iter().zip(1..) {
            timers = timers.at(wall, uptime);
            stamps.push(Timestamp::from_seconds(wall));
            assert!(stamps.iter().map(|stamp| timers.recency(*stamp)).is_sorted_by(|a, b| a < b), "{wall}");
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
