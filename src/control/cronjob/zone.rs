//! A time zone from the machine's zoneinfo: the TZif format of RFC 9636, with the rule at its end.

use std::path::Path;

use crate::sys::clock::{Timestamp, date_of};
use crate::sys::{Error, Result, files};

const FOLDERS: [&str; 3] = ["/usr/share/zoneinfo", "/usr/lib/zoneinfo", "/etc/zoneinfo"];
const LOCAL: &str = "/etc/localtime";
const MAX_BYTES: u64 = 256 << 10;
const HOUR: i64 = 3600;
const DAY: i64 = 86_400;

/// Offsets are seconds ahead of UTC. The default is UTC.
#[derive(Debug, Default)]
pub struct Zone {
    first: i64,
    /// Each moment of change, and the offset from then on.
    changes: Vec<(i64, i64)>,
    /// For the time after the last change.
    rule: Option<Rule>,
}

#[derive(Debug)]
struct Rule {
    standard: i64,
    /// Its offset, start and end.
    summer: Option<(i64, Switch, Switch)>,
}

/// A local time on the first to fourth such weekday of a month, or with 5 on the last.
#[derive(Debug)]
struct Switch {
    month: i64,
    week: i64,
    weekday: i64,
    time: i64,
}

impl Zone {
    /// With no name, the machine's own zone, or UTC if it has none.
    pub fn load(name: &str) -> Result<Self> {
        let read = |path: &Path| Self::parse(&files::read(path, MAX_BYTES).ok()??);
        if name.is_empty() {
            return Ok(read(LOCAL.as_ref()).unwrap_or_default());
        } else if matches!(name, "UTC" | "Etc/UTC" | "GMT" | "Etc/GMT") {
            return Ok(Self::default());
        }
        let stays_inside = name.split('/').all(|part| !matches!(part, "" | "." | ".."));
        let found = FOLDERS.iter().filter(|_| stays_inside).find_map(|folder| read(&Path::new(folder).join(name)));
        found.ok_or_else(|| {
            Error::new(format!("this machine has no time zone {name:?} in {}", FOLDERS[0]))
                .remedy("Check the name, or install tzdata.")
        })
    }

    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        let signed = |bytes: &[u8]| {
            let sign = if bytes.first().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
            bytes.iter().fold(sign, |sum: i64, byte| sum << 8 | i64::from(*byte))
        };
        let mut zone = Self::default();
        // The data comes with 32-bit times, and in all but the first version again with 64-bit ones.
        for width in [4, 8] {
            let header = bytes.split_off(..44).filter(|header| header.starts_with(b"TZif"))?;
            let mut counts = [0; 6];
            for (count, field) in counts.iter_mut().zip(header.get(20..)?.chunks(4)) {
                *count = usize::from(u16::try_from(signed(field)).ok()?);
            }
            let [universal, standard, leaps, times, kinds, letters] = counts;
            let (times, kind_of) = (bytes.split_off(..times * width)?, bytes.split_off(..times)?);
            let kinds = bytes.split_off(..kinds * 6)?;
            bytes.split_off(..letters + leaps * (width + 4) + standard + universal)?;
            let offset = |kind: u8| kinds.chunks(6).nth(kind.into())?.get(..4).map(signed);
            zone = Self { first: offset(0)?, ..Self::default() };
            for (time, kind) in times.chunks(width).zip(kind_of) {
                zone.changes.push((signed(time), offset(*kind)?));
            }
            if header.get(4) == Some(&0) {
                return Some(zone);
            }
        }
        Some(Self { rule: Rule::parse(str::from_utf8(bytes).ok()?.trim()), ..zone })
    }

    pub fn offset(&self, time: i64) -> i64 {
        let passed = self.changes.partition_point(|(at, _)| *at <= time);
        match &self.rule {
            Some(rule) if passed == self.changes.len() => rule.offset(time),
            _ => passed.checked_sub(1).and_then(|last| self.changes.get(last)).map_or(self.first, |change| change.1),
        }
    }
}

impl Rule {
    /// Such as `CET-1CEST,M3.5.0,M10.5.0/3`, whose offsets count westwards.
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(',');
        let (mut is_quoted, mut numbers) = (false, String::new());
        for c in parts.next()?.chars() {
            is_quoted = c == '<' || (is_quoted && c != '>');
            numbers.push(if is_quoted || c == '>' || c.is_ascii_alphabetic() { ' ' } else { c });
        }
        let mut offsets = numbers.split_whitespace().map(|west| Some(-span(west)?));
        let standard = offsets.next()??;
        let Some((start, end)) = parts.next().zip(parts.next()) else { return Some(Self { standard, summer: None }) };
        let summer = offsets.next().unwrap_or(Some(standard + HOUR))?;
        Some(Self { standard, summer: Some((summer, Switch::parse(start)?, Switch::parse(end)?)) })
    }

    fn offset(&self, time: i64) -> i64 {
        let Some((summer, start, end)) = &self.summer else { return self.standard };
        let (year, ..) = date_of((time + self.standard).div_euclid(DAY));
        let (start, end) = (start.within(year) - self.standard, end.within(year) - summer);
        // South of the equator, summer spans the new year.
        let is_summer = if start < end { (start..end).contains(&time) } else { !(end..start).contains(&time) };
        if is_summer { *summer } else { self.standard }
    }
}

impl Switch {
    fn parse(text: &str) -> Option<Self> {
        let (date, time) = text.strip_prefix('M').map(|rest| rest.split_once('/').unwrap_or((rest, "2")))?;
        let mut numbers = date.split('.').map(|number| number.parse::<u16>().ok().map(i64::from));
        Some(Self { month: numbers.next()??, week: numbers.next()??, weekday: numbers.next()??, time: span(time)? })
    }

    /// In local time.
    fn within(&self, year: i64) -> i64 {
        let midnight = |day| Timestamp::from_date(year, self.month, day).map(|midnight| midnight.seconds);
        let first_weekday = midnight(1).unwrap_or(0) / DAY + 4;
        let day = 1 + (self.weekday - first_weekday).rem_euclid(7) + 7 * (self.week - 1);
        midnight(day).or_else(|| midnight(day - 7)).unwrap_or(0) + self.time
    }
}

/// `[+-]hours[:minutes[:seconds]]`, in seconds.
fn span(text: &str) -> Option<i64> {
    let mut total = 0;
    for (part, unit) in text.trim_start_matches('-').split(':').zip([HOUR, 60, 1]) {
        total += i64::from(part.parse::<u16>().ok()?) * unit;
    }
    Some(if text.starts_with('-') { -total } else { total })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: &[u8] = include_bytes!("../../../tests/fixtures/Berlin.tzif");

    /// The offsets in minutes just before a moment, and from it on.
    fn around(offset: &dyn Fn(i64) -> i64, moment: &str) -> [i64; 2] {
        let time = Timestamp::parse(&format!("{moment}:00Z")).unwrap().seconds;
        [offset(time - 1) / 60, offset(time) / 60]
    }

    #[test]
    fn reads_a_zones_table_and_then_its_rule() {
        let zone = Zone::parse(BERLIN).unwrap();
        for (moment, want) in
            [("1975-07-01T00:00", [60, 60]), ("1995-09-24T01:00", [120, 60]), ("2045-03-26T01:00", [60, 120])]
        {
            assert_eq!(around(&|time| zone.offset(time), moment), want, "{moment}");
        }
    }

    #[test]
    fn rules_give_the_moments_of_change() {
        for (text, [there, back], [january, july]) in [
            ("<-04>4<-03>,M9.1.6/24,M4.1.6/24", ["04-02T03:00", "09-03T04:00"], [-180, -240]),
            ("<-02>2<-01>,M3.5.0/-1,M10.5.0/0", ["03-26T01:00", "10-29T01:00"], [-120, -60]),
            ("<+1030>-10:30<+11>-11,M10.1.0,M4.1.0", ["04-01T15:00", "09-30T15:30"], [660, 630]),
            ("IST-1GMT0,M10.5.0,M3.5.0/1", ["03-26T01:00", "10-29T01:00"], [0, 60]),
            ("IST-2IDT,M3.4.4/26,M10.5.0", ["03-24T00:00", "10-28T23:00"], [120, 180]),
        ] {
            let rule = Rule::parse(text).unwrap();
            let changes = [there, back].map(|moment| around(&|time| rule.offset(time), &format!("2045-{moment}")));
            assert_eq!(changes, [[january, july], [july, january]], "{text}");
        }
        assert_eq!(Rule::parse("<+0545>-5:45").unwrap().offset(0), 345 * 60);
    }

    #[test]
    fn a_bad_name_or_file_is_an_error() {
        for name in ["Mars/Olympus", "Europe/../Europe/Berlin", "/usr/share/zoneinfo/UTC", "Europe", "tzdata.zi"] {
            assert!(Zone::load(name).is_err(), "{name}");
        }
        let whole = BERLIN.to_vec();
        assert!((0..whole.len() - 40).all(|length| Zone::parse(&whole[..length]).is_none()));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] = random.u8(..);
            assert!(Zone::parse(&damaged).is_none_or(|zone| zone.offset(4_000_000_000).abs() <= 1 << 31));
        }
    }
}
