//! The node's one idle wake-up. Everything periodic waits for the same moment, so the CPU wakes once.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::clock::Uptime;

pub const PERIOD: Duration = Duration::from_secs(20);

/// Completes at the next tick, which is at most `PERIOD` away.
pub fn next_tick() -> smol::Timer {
    // `Uptime::timer` would give each waiter an `Instant` of its own, microseconds apart.
    static ORIGIN: OnceLock<(Instant, Uptime)> = OnceLock::new();
    let &(instant, uptime) = ORIGIN.get_or_init(|| (Instant::now(), Uptime::now()));
    smol::Timer::at(instant + next_multiple(Uptime::now().since(uptime)))
}

fn next_multiple(elapsed: Duration) -> Duration {
    Duration::from_secs((elapsed.as_secs() / PERIOD.as_secs() + 1) * PERIOD.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_of_one_period_share_its_end() {
        for (elapsed_ms, want) in [(0, 20), (1, 20), (19_999, 20), (20_000, 40), (61_000, 80)] {
            assert_eq!(next_multiple(Duration::from_millis(elapsed_ms)), Duration::from_secs(want));
        }
    }
}
