//! Two clocks. `Timestamp` is for people and may jump by years; every deadline uses `Uptime`.

use std::fmt;
use std::ops::Add;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime, timerfd_create,
    timerfd_settime,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Microseconds since boot. Unlike `Instant`, it means the same in every process until the next boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub u64);

impl Uptime {
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::Monotonic);
        Self(now.tv_sec.unsigned_abs() * 1_000_000 + now.tv_nsec.unsigned_abs() / 1000)
    }

    pub fn seconds(self) -> i64 {
        (self.0 / 1_000_000).cast_signed()
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// Completes when this moment has come.
    pub fn timer(self) -> smol::Timer {
        smol::Timer::after(self.since(Self::now()))
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_micros()).unwrap_or(u64::MAX)))
    }
}

/// Differs at each boot.
pub fn boot_id() -> super::Result<String> {
    let text = super::files::read("/proc/sys/kernel/random/boot_id".as_ref(), 64)?.unwrap_or_default();
    Ok(String::from_utf8_lossy(text.trim_ascii()).into_owned())
}

/// Sleeps until a deadline, or for ever if there is none.
pub async fn sleep_until(deadline: Option<Uptime>) {
    deadline.map_or_else(smol::Timer::never, Uptime::timer).await;
}

/// The output of `work`, or `None` if `limit` passes first.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    smol::future::or(async { Some(work.await) }, async {
        smol::Timer::after(limit).await;
        None
    })
    .await
}

/// Tells when the wall clock is set, or the machine wakes from sleep, and otherwise never stirs.
pub struct ClockWatch(smol::Async<OwnedFd>);

impl ClockWatch {
    pub fn new() -> std::io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        // The kernel reports a setting to any absolute timer with this flag, even one that is not armed.
        let (flags, never) = (TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET, Timespec::default());
        timerfd_settime(&timer, flags, &Itimerspec { it_interval: never, it_value: never })?;
        smol::Async::new(timer).map(Self)
    }

    pub async fn changed(&self) -> std::io::Result<()> {
        let read = |timer: &OwnedFd| match rustix::io::read(timer, &mut [0; 8]) {
            Ok(_) | Err(rustix::io::Errno::CANCELED) => Ok(()),
            Err(errno) => Err(errno.into()),
        };
        self.0.read_with(read).await
    }
}

/// Wall-clock time. It prints and serialises as Kubernetes does, in whole seconds; `{:#}` adds nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanos: u32,
}

impl Timestamp {
    /// The only way to read the wall clock: on 32-bit musl, `SystemTime::now` panics after January 2038.
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::Realtime);
        Self { seconds: now.tv_sec, nanos: u32::try_from(now.tv_nsec).unwrap_or(0) }
    }

    pub const fn from_seconds(seconds: i64) -> Self {
        Self { seconds, nanos: 0 }
    }

    /// Midnight UTC on a day of the Gregorian calendar, if there is such a day.
    pub fn from_date(year: i64, month: i64, day: i64) -> Option<Self> {
        if !(0..=9999).contains(&year) || !(1..=12).contains(&month) || !(1..=31).contains(&day) {
            return None;
        }
        // Years run from March here, which puts the leap day last.
        let (shifted_year, shifted_month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
        let days = days_before_year(shifted_year) + (153 * shifted_month + 2) / 5 + day - 1 - DAYS_TO_1970;
        (date_of(days) == (year, month, day)).then_some(Self::from_seconds(days * 86_400))
    }

    /// Reads RFC 3339, with any fraction and offset.
    pub fn parse(text: &str) -> Option<Self> {
        let separators = [(4, b'-'), (7, b'-'), (10, b'T'), (13, b':'), (16, b':')];
        if !separators.iter().all(|&(at, byte)| text.as_bytes().get(at) == Some(&byte)) {
            return None;
        }
        let day = Self::from_date(number(text, 0, 4, 9999)?, number(text, 5, 2, 12)?, number(text, 8, 2, 31)?)?;
        let time = number(text, 11, 2, 23)? * 3600 + number(text, 14, 2, 59)? * 60 + number(text, 17, 2, 59)?;
        let (mut zone, mut nanos) = (text.get(19..)?, 0);
        if let Some(fraction) = zone.strip_prefix('.') {
            zone = fraction.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = fraction.get(..fraction.len() - zone.len()).filter(|digits| !digits.is_empty())?;
            nanos = digits.bytes().chain([b'0'; 9]).take(9).fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0'));
        }
        let offset = match zone.as_bytes() {
            b"Z" => 0,
            [sign @ (b'+' | b'-'), _, _, b':', _, _] => {
                (number(zone, 1, 2, 23)? * 3600 + number(zone, 4, 2, 59)? * 60) * if *sign == b'-' { -1 } else { 1 }
            }
            _ => return None,
        };
        Some(Self { seconds: within_four_digit_years(day.seconds + time - offset), nanos })
    }

    /// Reads HTTP's `Sun, 06 Nov 1994 08:49:37 GMT`.
    pub fn parse_http(text: &str) -> Option<Self> {
        let [_, day, month, year, time, "GMT"] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let month = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(' ').position(|name| name == month)? + 1;
        Self::parse(&format!("{year}-{month:02}-{day}T{time}Z"))
    }

    /// With microseconds, as a Lease has its times.
    pub fn to_micro_time(self) -> String {
        format!("{}.{:06}Z", self.to_string().trim_end_matches('Z'), self.nanos / 1000)
    }

    /// Whole seconds from `earlier` to this, and zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_secs(u64::try_from(self.seconds.saturating_sub(earlier.seconds)).unwrap_or(0))
    }
}

const DAYS_TO_1970: i64 = 719_468;

/// RFC 3339 has no other years, so a time that an offset or a sum took past them could not be read again.
fn within_four_digit_years(seconds: i64) -> i64 {
    seconds.clamp(-62_167_219_200, 253_402_300_799)
}

fn days_before_year(year: i64) -> i64 {
    year * 365 + year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400)
}

/// The year, month and day.
pub fn date_of(days_since_1970: i64) -> (i64, i64, i64) {
    let days = days_since_1970 + DAYS_TO_1970;
    let mut year = (days * 400).div_euclid(146_097) + 1;
    while days_before_year(year) > days {
        year -= 1;
    }
    let day_of_year = days - days_before_year(year);
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * month + 2) / 5 + 1;
    if month < 10 { (year, month + 3, day) } else { (year + 1, month - 9, day) }
}

fn number(text: &str, at: usize, width: usize, max: i64) -> Option<i64> {
    let digits = text.get(at..at + width).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    digits.parse().ok().filter(|value| *value <= max)
}

impl fmt::Display for Timestamp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = within_four_digit_years(self.seconds);
        let (year, month, day) = date_of(seconds.div_euclid(86_400));
        let time = seconds.rem_euclid(86_400);
        write!(out, "{year:04}-{month:02}-{day:02}T{:02}:{:02}:{:02}", time / 3600, time / 60 % 60, time % 60)?;
        if out.alternate() {
            write!(out, ".{:09}", self.nanos)?;
        }
        out.write_str("Z")
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Self::parse(&text).ok_or_else(|| serde::de::Error::custom(format!("{text:?} is not an RFC 3339 time")))
    }
}

/// Reads whole hours, minutes and seconds, such as `1h30m`.
pub fn parse_seconds(duration: &str) -> Option<u32> {
    let mut total = (!duration.is_empty()).then_some(0u32)?;
    for part in duration.split_inclusive(['h', 'm', 's']) {
        let mut units = [('h', 3600), ('m', 60), ('s', 1)].into_iter();
        let (count, span) = units.find_map(|(unit, span)| Some((part.strip_suffix(unit)?, span)))?;
        total = total.checked_add(count.parse::<u32>().ok()?.checked_mul(span)?)?;
    }
    Some(total)
}

/// `first`, doubled `times` times, up to `max`.
pub fn doubled(first: Duration, times: u32, max: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_rfc_3339() {
        for (text, want) in [
            ("1970-01-01T00:00:00Z", Some((0, 0))),
            ("2024-02-29T12:00:00.5Z", Some((1_709_208_000, 500_000_000))),
            ("2040-01-01T01:00:00.0000000019+01:00", Some((2_208_988_800, 1))),
            ("0001-01-01T00:00:00Z", Some((-62_135_596_800, 0))),
            ("0000-01-01T00:00:00+05:30", Some((-62_167_219_200, 0))),
            ("9999-12-31T23:59:59-00:01", Some((253_402_300_799, 0))),
            ("2023-02-29T00:00:00Z", None),
            ("2023-01-01T00:00:00", None),
            ("2023-01-01T00:00:00.Z", None),
            ("2023-01-01T00:00:0\u{e9}Z", None),
        ] {
            assert_eq!(Timestamp::parse(text).map(|time| (time.seconds, time.nanos)), want, "{text}");
        }
    }

    #[test]
    fn a_time_beyond_four_digit_years_prints_as_the_nearest_within() {
        assert_eq!(Timestamp::from_seconds(i64::MIN).to_string(), "0000-01-01T00:00:00Z");
        assert_eq!(Timestamp::from_seconds(i64::MAX).to_string(), "9999-12-31T23:59:59Z");
    }

    #[test]
    fn what_is_printed_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let time = Timestamp { seconds: random.i64(-62_135_596_800..253_402_300_799), nanos: random.u32(..999) };
            assert_eq!(Timestamp::parse(&format!("{time:#}")), Some(time));
        }
    }
}
