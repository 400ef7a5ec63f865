//! Fuzz targets for schedules and time zones.

use super::zone::Zone;
use crate::model::cron::Schedule;
use crate::sys::fuzz::{Target, lines, seeds};

pub const SCHEDULE: Target = Target {
    name: "schedules",
    run: schedule,
    seeds: || seeds(&["*/5 1-3,7 ? jan-Mar/2 sun", "0 0 29 2 *", "@weekly", "@every 1h2.5m3us"]),
};

pub const TIME_ZONE: Target = Target {
    name: "time zones",
    run: time_zone,
    seeds: || {
        let header = [&b"TZif2"[..], &[0; 27], &[0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0]].concat();
        let block = |width| [&header[..], &[0; 8][..width], &[0, 0, 0, 14, 16, 0, 0]].concat();
        vec![[block(4), block(8), b"\n<+01>-1CEST,M3.5.0,M10.5.0/3:30\n".to_vec()].concat()]
    },
};

const NOW: i64 = 1_800_000_000;

fn schedule(input: &[u8]) {
    let [text] = lines(input);
    let Ok(schedule) = Schedule::parse(&text) else { return };
    let Some(next) = schedule.next(NOW, &|_| 3600) else { return };
    assert!(next > NOW);
    assert_eq!(schedule.latest(NOW, next, &|_| 3600), Some(next), "searching back finds the same run");
    assert_eq!(schedule.latest(NOW, next - 1, &|_| 3600), None, "and none before it");
}

fn time_zone(input: &[u8]) {
    let Some(zone) = Zone::parse(input) else { return };
    let _ = [0, -1 << 35, 253_402_300_799].map(|time| zone.offset(time));
    let daily = Schedule::parse("30 2 * * *").expect("a schedule");
    assert!(daily.next(NOW, &|time| zone.offset(time)).is_none_or(|next| next > NOW));
}
