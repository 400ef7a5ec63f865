//! The annotations of an automatic rollback.

use std::time::Duration;

use super::ObjectMeta;
use crate::sys::clock::parse_seconds;

/// How long a new version may take to become Ready.
pub const AFTER: &str = "coracle/rollback-after";
/// The node puts this on a static pod that runs in place of its manifest. It says why.
pub const IN_FORCE: &str = "coracle/rolled-back";

pub fn parse(text: &str) -> Option<Duration> {
    parse_seconds(text).filter(|seconds| (1..=86_400).contains(seconds)).map(|span| Duration::from_secs(span.into()))
}

/// `None` for an object that has not opted in.
pub fn limit(metadata: &ObjectMeta) -> Option<Duration> {
    parse(metadata.annotation(AFTER))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_limit_is_from_a_second_to_a_day() {
        let good = [("1s", 1), ("1h30m5s", 5405), ("24h", 86_400)];
        assert_eq!(good.map(|(text, _)| super::parse(text).unwrap().as_secs()), good.map(|(_, seconds)| seconds));
        for bad in ["", "5", "0s", "5ms", "-5s", "1.5m", "24h1s", "9999999h", "s"] {
            assert_eq!(super::parse(bad), None, "{bad}");
        }
    }
}
