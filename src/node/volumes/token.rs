//! Service-account tokens, each fetched once and renewed when four fifths of its life have passed.
//!
//! They are remembered on the node's tmpfs, so the agent holds none in memory and a new agent fetches none again.

use std::path::Path;
use std::time::Duration;

use crate::model::TokenProjection;
use crate::node::PodContext;
use crate::sys::clock::Uptime;
use crate::sys::{Result, files, sha256_hex};

const DEFAULT_SECONDS: i64 = 3600;
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);
const MAX_BYTES: u64 = 64 << 10;

pub struct Held {
    pub text: String,
    pub renew: Uptime,
}

pub fn seconds(wanted: &TokenProjection) -> i64 {
    wanted.expiration_seconds.unwrap_or(DEFAULT_SECONDS)
}

pub async fn current(ctx: &PodContext, wanted: &TokenProjection) -> Result<Held> {
    let (dir, seconds) = (ctx.run_dir.join("tokens"), seconds(wanted));
    let record = dir.join(sha256_hex(format!("{seconds} {}", wanted.audience).as_bytes()));
    let asked = Uptime::now();
    if let Some(held) = recall(&record).filter(|held| asked < held.renew) {
        return Ok(held);
    }
    let token = ctx.objects.token(&ctx.pod, &wanted.audience, seconds, !record.exists()).await?;
    let Some(lifetime) = token.lifetime else { return Ok(Held { text: token.text, renew: super::next_check(asked) }) };
    let held = Held { text: token.text, renew: asked + renew_after(lifetime) };
    files::create_dir(&dir)?;
    files::write_atomic(&record, format!("{} {}", held.renew.0, held.text).as_bytes())?;
    Ok(held)
}

fn recall(record: &Path) -> Option<Held> {
    let text = String::from_utf8(files::read(record, MAX_BYTES).ok()??).ok()?;
    let (renew, text) = text.split_once(' ')?;
    Some(Held { text: text.into(), renew: Uptime(renew.parse().ok()?) })
}

/// The lower bound keeps a server that grants no time at all from being asked without pause.
fn renew_after(lifetime: Duration) -> Duration {
    (lifetime / 5 * 4).clamp(Duration::from_secs(10), MAX_AGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_at_four_fifths_and_within_a_day() {
        for (lifetime, want) in [(600, 480), (3600, 2880), (u64::MAX, 86_400), (0, 10)] {
            assert_eq!(renew_after(Duration::from_secs(lifetime)).as_secs(), want);
        }
    }
}
