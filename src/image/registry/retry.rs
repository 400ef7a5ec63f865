//! Decides whether and when to ask a busy or failing registry again. No I/O and no clock.

use std::time::Duration;

use crate::sys::clock::Timestamp;

const FIRST_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRIES: u32 = 4;
/// A longer wait is left to the pod's own back-off, so that its status shows the cause.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// A wild `Retry-After` must not shut a registry out for good.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The wait after `retries` earlier ones, or `None` to give up.
pub fn delay(retries: u32, asked: Option<Duration>, random: u64) -> Option<Duration> {
    let doubled = FIRST_DELAY * (1 << retries.min(MAX_RETRIES));
    let jitter = doubled / 200 * u32::try_from(random % 100).unwrap_or(0);
    let wait = asked.unwrap_or_default().max(doubled);
    (retries < MAX_RETRIES && wait <= MAX_WAIT).then(|| wait + jitter)
}

/// A date is measured from the response's own `Date` where there is one, as this machine's clock may be far out.
pub fn retry_after(header: &str, date: &str, now: Timestamp) -> Option<Duration> {
    let until = || Some(Timestamp::parse_http(header)?.since(Timestamp::parse_http(date).unwrap_or(now)));
    header.trim().parse().ok().map(Duration::from_secs).or_else(until).map(|wait| wait.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_retry_is_early_and_none_goes_on_for_ever() {
        let ms = Duration::from_millis;
        for (why, retries, asked, random, want) in [
            ("first", 0, None, 0, Some(ms(500))),
            ("doubles", 2, None, 0, Some(ms(2000))),
            ("jitter only adds", 2, None, 199, Some(ms(2990))),
            ("the registry's wait", 0, Some(ms(7000)), 0, Some(ms(7000))),
            ("never sooner than our own", 1, Some(ms(0)), 0, Some(ms(1000))),
            ("too long to wait here", 0, Some(ms(31_000)), 0, None),
            ("enough", 4, None, 0, None),
            ("no overflow", u32::MAX, None, u64::MAX, None),
        ] {
            assert_eq!(delay(retries, asked, random), want, "{why}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = Timestamp::parse("1994-11-06T08:49:00Z").unwrap();
        for (header, date, want) in [
            ("12", "", Some(12)),
            ("999999999999", "", Some(3600)),
            ("Sun, 06 Nov 1994 08:49:37 GMT", "", Some(37)),
            ("Tue, 01 Jan 2030 00:00:05 GMT", "Mon, 31 Dec 2029 23:59:55 GMT", Some(10)),
            ("Sat, 05 Nov 1994 08:49:37 GMT", "", Some(0)),
            ("soon", "", None),
        ] {
            assert_eq!(retry_after(header, date, now), want.map(Duration::from_secs), "{header}");
        }
    }
}
