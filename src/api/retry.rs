//! Paces the attempts at something that keeps failing, and reports each cause once.

use std::time::Duration;

use smol::Timer;

use super::Failure;
use crate::sys::clock::doubled;
use crate::sys::{printable, random_u64};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Well inside the 50 s after which the control plane gives a silent node up.
const MAX_DELAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Retry {
    failures: u32,
    reported: String,
}

impl Retry {
    /// How long to wait before the next attempt.
    pub fn failed(&mut self, to: &str, failure: &Failure) -> Duration {
        // These are mended by the next attempt, and are news only if they are not.
        let is_routine = matches!(failure.code, Failure::CONFLICT | Failure::GONE) && self.failures <= 2;
        if self.reported != failure.message && !is_routine {
            log::warn!("{}", printable(&format!("cannot {to}, and will keep trying: {failure}")));
            self.reported.clone_from(&failure.message);
        }
        let delay = doubled(FIRST_DELAY, self.failures, MAX_DELAY);
        self.failures = self.failures.saturating_add(1);
        jitter(delay, 500, 1000).saturating_add(failure.retry_after)
    }

    pub async fn wait(&mut self, to: &str, failure: &Failure) {
        Timer::after(self.failed(to, failure)).await;
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    pub fn succeeded(&mut self, to: &str) {
        if !self.reported.is_empty() {
            log::info!("can {} again", printable(to));
        }
        *self = Self::default();
    }
}

/// A random part of `span`, between two shares in thousandths, so that a fleet does not act in step.
pub fn jitter(span: Duration, from: u32, to: u32) -> Duration {
    let share = from + u32::try_from(random_u64() % u64::from(to - from + 1)).unwrap_or(0);
    (span / 1000).saturating_mul(share)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_cap_and_never_undercut_the_server() {
        let (mut retry, down) = (Retry::default(), Failure::new(0, "down"));
        let delays: Vec<_> = (0..100).map(|_| retry.failed("test", &down)).collect();
        assert!(delays[0] <= FIRST_DELAY && delays[3] >= FIRST_DELAY * 4);
        assert!(delays[10..].iter().all(|delay| (MAX_DELAY / 2..=MAX_DELAY).contains(delay)));
        assert!(delays[10..].iter().any(|delay| *delay != delays[10]));
        retry.succeeded("test");
        assert!(retry.failed("test", &down) <= FIRST_DELAY);
        let busy = Failure { retry_after: Duration::from_secs(30), ..Failure::new(429, "busy") };
        assert!(retry.failed("test", &busy) >= busy.retry_after);
    }
}
