//! A CronJob's schedule: its syntax, and the times that it names.
//!
//! Times are seconds since 1970. A local time that a change of clocks skips is not run, and one that it repeats is
//! run twice, as in Kubernetes.

use crate::sys::clock::date_of;
use crate::sys::{Error, Result};

const MINUTE: i64 = 60;
const HOUR: i64 = 3600;
const DAY: i64 = 86_400;
/// Eight years may pass between two leap days.
const HORIZON: i64 = 9 * 366 * DAY;

/// The lowest and highest value of each field, and the names that count up from the lowest.
const FIELDS: [(u32, u32, &str); 5] = [
    (0, 59, ""),
    (0, 23, ""),
    (1, 31, ""),
    (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    (0, 6, "sun mon tue wed thu fri sat"),
];
const MACROS: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];
/// Set beside a field's values if it was a bare star, which decides how the two fields for days combine.
const STAR: u64 = 1 << 63;

/// How many seconds local time is ahead of UTC at a moment.
pub type Offset<'a> = &'a dyn Fn(i64) -> i64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// A bit for each minute, hour, day of the month, month and day of the week.
    Calendar([u64; 5]),
    /// This many seconds after the last run.
    Every(i64),
}

impl Schedule {
    /// A `TZ=` prefix is not part of the syntax: `timeZone` has replaced it.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(span) = text.strip_prefix("@every ") {
            let seconds = seconds_in(span).ok_or_else(|| Error::new(format!("failed to parse duration {text}")))?;
            return Ok(Self::Every(seconds.max(1)));
        }
        let text = match MACROS.iter().find(|(name, _)| *name == text) {
            Some((_, meaning)) => meaning,
            None if text.starts_with('@') => return Err(Error::new(format!("unrecognized descriptor: {text}"))),
            None => text,
        };
        let words: Vec<_> = text.split_whitespace().collect();
        if words.len() != FIELDS.len() {
            return Err(Error::new(format!("expected exactly 5 fields, found {}: [{}]", words.len(), words.join(" "))));
        }
        let mut sets = [0; 5];
        for ((set, word), field) in sets.iter_mut().zip(words).zip(FIELDS) {
            for range in word.split(',').filter(|range| !range.is_empty()) {
                *set |= values(range, field).map_err(|why| Error::new(format!("{why}: {range}")))?;
            }
        }
        Ok(Self::Calendar(sets))
    }

    /// Whether it names no hour and no day, and so means the same whatever a clock that was never set shows.
    pub fn is_interval(&self) -> bool {
        match self {
            Self::Calendar([_, hours, days, months, weekdays]) => hours & days & months & weekdays & STAR != 0,
            Self::Every(_) => true,
        }
    }

    /// The first run later than `after`, or `None` for a date that never comes.
    pub fn next(&self, after: i64, offset: Offset) -> Option<i64> {
        match self {
            Self::Calendar(sets) => search(sets, after - after.rem_euclid(MINUTE) + MINUTE, 1, offset),
            Self::Every(span) => after.checked_add(*span),
        }
    }

    /// The last run that is later than `after` and no later than `until`, however many lie between.
    pub fn latest(&self, after: i64, until: i64, offset: Offset) -> Option<i64> {
        let found = match self {
            Self::Calendar(sets) => search(sets, until - until.rem_euclid(MINUTE), -1, offset),
            Self::Every(span) => Some(until - (until - after).rem_euclid(*span)),
        };
        found.filter(|time| *time > after)
    }
}

/// The nearest match from `start` on, forwards or backwards as `direction` is 1 or -1.
fn search(
    [minutes, hours, days, months, weekdays]: &[u64; 5],
    start: i64,
    direction: i64,
    offset: Offset,
) -> Option<i64> {
    let has = |set: &u64, value: i64| set >> value & 1 == 1;
    let mut time = start;
    while (time - start).abs() < HORIZON && minutes & !STAR != 0 {
        let local = time + offset(time);
        let (_, month, day) = date_of(local.div_euclid(DAY));
        let (by_date, by_weekday) = (has(days, day), has(weekdays, (local.div_euclid(DAY) + 4).rem_euclid(7)));
        let on_day = if (days | weekdays) & STAR == 0 { by_date || by_weekday } else { by_date && by_weekday };
        let to_edge = |unit: i64| {
            let gone = local.rem_euclid(unit) / MINUTE * MINUTE;
            if direction > 0 { unit - gone } else { gone + MINUTE }
        };
        // Strides stop short of what a change of clocks could carry them over.
        let stride = if !(on_day && has(months, month)) {
            (to_edge(DAY) - 3 * HOUR).max(to_edge(HOUR / 2))
        } else if !has(hours, local.rem_euclid(DAY) / HOUR) {
            to_edge(HOUR / 2)
        } else if has(minutes, local.rem_euclid(HOUR) / MINUTE) {
            return Some(time);
        } else {
            MINUTE
        };
        time += direction * stride;
    }
    None
}

/// The bits of `*`, `?`, `N` or `N-M`, each with an optional `/step`.
fn values(text: &str, (min, max, names): (u32, u32, &str)) -> Result<u64, String> {
    let number = |word: &str| word.parse::<u32>().map_err(|_| format!("failed to parse int from {word}"));
    let value = |word: &str| {
        let named = (min..).zip(names.split_whitespace()).find(|(_, name)| name.eq_ignore_ascii_case(word));
        named.map_or_else(|| number(word), |(value, _)| Ok(value))
    };
    let (range, step) = match text.split_once('/') {
        Some((range, step)) => (range, Some(number(step)?)),
        None => (text, None),
    };
    let is_star = matches!(range.split('-').next(), Some("*" | "?"));
    let (first, last) = match range.split_once('-') {
        _ if is_star => (min, max),
        Some((first, last)) => (value(first)?, value(last)?),
        None => (value(range)?, if step.is_some() { max } else { value(range)? }),
    };
    match step.unwrap_or(1) {
        _ if first < min => Err(format!("beginning of range ({first}) below minimum ({min})")),
        _ if last > max => Err(format!("end of range ({last}) above maximum ({max})")),
        _ if first > last => Err(format!("beginning of range ({first}) beyond end of range ({last})")),
        0 => Err("step of range should be a positive number".into()),
        step => {
            let star = if is_star && step == 1 { STAR } else { 0 };
            Ok((first..=last).filter(|value| (value - first) % step == 0).fold(star, |set, value| set | 1 << value))
        }
    }
}

/// The whole seconds in a span written as Go does, such as `1h30m` or `1.5h`.
fn seconds_in(text: &str) -> Option<i64> {
    const SECOND: i64 = 1_000_000_000;
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let (mut rest, mut nanos) = (text.strip_prefix(['+', '-']).unwrap_or(text), 0i64);
    if rest == "0" {
        return Some(0);
    }
    loop {
        let (number, tail) = rest.split_at_checked(rest.find(|c| !is_number(c))?)?;
        let (unit, tail) = tail.split_at_checked(tail.find(is_number).unwrap_or(tail.len()))?;
        let mut unit = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => MINUTE * SECOND,
            "h" => HOUR * SECOND,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole: i64 = if whole.is_empty() && !fraction.is_empty() { 0 } else { whole.parse().ok()? };
        nanos = nanos.checked_add(whole.checked_mul(unit)?)?;
        for digit in fraction.chars() {
            unit /= 10;
            nanos = nanos.checked_add(i64::from(digit.to_digit(10)?) * unit)?;
        }
        rest = tail;
        if rest.is_empty() {
            return Some(if text.starts_with('-') { 0 } else { nanos / SECOND });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::clock::Timestamp;

    fn at(text: &str) -> i64 {
        Timestamp::parse(&format!("{text}:00Z")).unwrap().seconds
    }

    #[test]
    fn names_the_next_run() {
        // A Friday.
        let now = at("2026-12-25T16:30");
        for (text, want) in [
            ("* * * * *", Some("2026-12-25T16:31")),
            ("*/20 9-17 * * MON-fri", Some("2026-12-25T16:40")),
            ("5/25 3,4 ? * *", Some("2026-12-26T03:05")),
            ("0 0 13 * 1", Some("2026-12-28T00:00")),
            ("0 0 */13 * 1", Some("2026-12-27T00:00")),
            ("0 0 */1 * 1", Some("2026-12-28T00:00")),
            ("0 0 29 feb *", Some("2028-02-29T00:00")),
            ("0 0 30 2 *", None),
            (", * * * *", None),
            ("@weekly", Some("2026-12-27T00:00")),
            ("@yearly", Some("2027-01-01T00:00")),
            ("@every 1.5h10m", Some("2026-12-25T18:10")),
        ] {
            assert_eq!(Schedule::parse(text).unwrap().next(now, &|_| 0), want.map(at), "{text}");
        }
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        let fields = ["60", "1-", "-1", "5-1", "*/0", "1/2/3", "1-2-3", "L", "jan", "99999999999"];
        let whole =
            ["", "* * * *", "* * * * * *", "* * 0 * *", "* * * * 7", "@often", "@every", "@every 5", "@every ."];
        for text in fields.map(|field| format!("{field} * * * *")).into_iter().chain(whole.map(String::from)) {
            assert!(Schedule::parse(&text).is_err(), "{text}");
        }
    }

    #[test]
    fn strides_miss_no_minute_in_either_direction() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let (minute, hour, weekday) = (random.i64(0..60), random.i64(0..24), random.i64(0..7));
            let schedule = Schedule::parse(&format!("{minute} {hour} * * {weekday}")).unwrap();
            let start = random.i64(0..4_000_000_000);
            let (change, shift) = (start / HOUR * HOUR + random.i64(0..168) * HOUR, random.i64(-4..=4) * HOUR / 2);
            let offset = |time| 5 * HOUR + HOUR / 2 + if time >= change { shift } else { 0 };
            let wanted = (weekday + 3) % 7 * DAY + hour * HOUR + minute * MINUTE;
            let minutes = (start / MINUTE + 1..).map(|minute| minute * MINUTE);
            let first = minutes.into_iter().find(|time| (time + offset(*time)) % (7 * DAY) == wanted).unwrap();
            assert_eq!(schedule.next(start, &offset), Some(first));
            let second = schedule.next(first, &offset).unwrap();
            assert_eq!(schedule.latest(start, second - 1, &offset), Some(first));
            assert_eq!(schedule.latest(first, second - 1, &offset), None);
        }
    }
}
