//! Decides whether a new version stays or gives way to the last one that was Ready. No I/O and no clock.

use std::time::Duration;

use crate::control::editor::{Ruling, Sight, Stage};
use crate::sys::clock::Uptime;

/// A version passes once it has been Ready this long with no restart, or for its whole limit if that is shorter.
const HOLD: Duration = Duration::from_secs(10);
/// One power cut may be chance. A version that has seen the node go down twice may be the cause.
const MAX_STARTS: u32 = 2;

views! {
    /// What outlasts a reboot.
    pub struct Record {
        /// Whose it is.
        name: String,
        /// The last version that passed, and its pod or template.
        good: String,
        spec: String,
        /// What the manifest says now. The fields below are about this.
        edition: String,
        set: String,
        /// How many boots the trial has had, or zero if there is none.
        starts: u32,
        /// When the trial began in this boot, or zero.
        since: Uptime,
        /// Why it was rolled back, or empty.
        failure: String,
    }
}

#[derive(Default)]
pub struct Trial {
    pub record: Record,
    /// The record is to be stored. Whoever does so clears this.
    pub is_changed: bool,
    /// Since when it has been Ready, and its restarts then.
    ready: Option<(Uptime, i64)>,
    is_told: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    RolledBack,
    /// It has missed its limit, and there is nothing to go back to.
    Stranded,
}

impl Trial {
    pub fn resume(mut record: Record, is_new_boot: bool) -> Self {
        let is_changed = is_new_boot && record.starts > 0;
        if is_changed {
            (record.starts, record.since) = (record.starts.saturating_add(1), Uptime::default());
        }
        if record.starts > MAX_STARTS {
            (record.starts, record.failure) = (0, "was on trial twice when the node went down".into());
        }
        Self { record, is_changed, ..Self::default() }
    }

    /// Each piece of news is given once to an agent.
    pub fn judge(&mut self, sight: &Sight, now: Uptime) -> (Ruling, Option<News>) {
        if self.record.edition != sight.edition {
            self.call_off();
            let record = &mut self.record;
            (record.edition, record.set, record.failure) = (sight.edition.into(), sight.set.into(), String::new());
            self.is_changed = true;
        }
        if self.record.good.is_empty()
            && let Some(incumbent) = (sight.incumbent)()
        {
            ((self.record.good, self.record.spec), self.is_changed) = (incumbent, true);
        }
        let is_open = self.record.failure.is_empty() && self.record.good != sight.version;
        let (again, is_late) = if is_open { self.advance(sight, now) } else { (None, false) };
        let Record { good, spec, failure, starts, .. } = &self.record;
        let news = if failure.is_empty() { is_late.then_some(News::Stranded) } else { Some(News::RolledBack) };
        let ruling = Ruling {
            fallback: (!good.is_empty() && good != sight.version).then(|| spec.clone()),
            failure: failure.clone(),
            is_untried: *starts == 0 && failure.is_empty() && good != sight.version,
            again,
        };
        let news = news.filter(|_| !std::mem::replace(&mut self.is_told, true));
        (ruling, news)
    }

    /// Gives the next deadline, and whether the limit has been missed.
    fn advance(&mut self, sight: &Sight, now: Uptime) -> (Option<Uptime>, bool) {
        if sight.stage == Stage::Suspended || (sight.stage == Stage::Preparing && self.record.starts == 0) {
            self.call_off();
            return (None, false);
        }
        let record = &mut self.record;
        if record.since == Uptime::default() || record.since > now {
            (record.starts, record.since, self.is_changed) = (record.starts.max(1), now, true);
        }
        let (deadline, before) = (record.since + sight.limit, self.ready);
        let unbroken = before.filter(|(_, restarts)| Some(*restarts) == sight.ready);
        self.ready = unbroken.or(sight.ready.map(|restarts| (now, restarts)));
        let has_lapsed = sight.ready.is_none() || (before.is_some() && unbroken.is_none());
        let passes_at = self.ready.map(|(since, _)| since + HOLD.min(sight.limit));
        if passes_at.is_some_and(|at| at <= now) {
            (record.good, record.spec) = (sight.version.into(), (sight.spec)());
        } else if now < deadline || !has_lapsed {
            return (passes_at.or(Some(deadline)), false);
        } else if record.good.is_empty() {
            return (passes_at, true);
        } else {
            record.failure = format!("was not steadily Ready within {}s", sight.limit.as_secs());
        }
        self.call_off();
        (None, false)
    }

    fn call_off(&mut self) {
        self.is_changed |= self.record.starts > 0;
        (self.record.starts, self.record.since, self.ready, self.is_told) = (0, Uptime::default(), None, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One look at a version with a limit of 60 s. Gives the good version, then `!` while a rollback is in force,
    /// the next deadline and any news.
    fn look(trial: &mut Trial, second: u64, version: &str, stage: Stage, ready: Option<i64>) -> String {
        let (spec, limit) = (&|| format!("spec of {version}"), Duration::from_secs(60));
        let sight = Sight { version, edition: version, set: "", spec, incumbent: &|| None, limit, stage, ready };
        let (ruling, news) = trial.judge(&sight, Uptime(second * 1_000_000));
        let good = &trial.record.good;
        assert_eq!(ruling.fallback, (good != version && !good.is_empty()).then(|| format!("spec of {good}")));
        let again = ruling.again.map_or(String::new(), |at| format!(" {}", at.0 / 1_000_000));
        let news = news.map_or(String::new(), |news| format!(" {news:?}"));
        format!("{good}{}{again}{news}", if ruling.failure.is_empty() { "" } else { "!" })
    }

    type Step = (u64, &'static str, Stage, Option<i64>, &'static str);
    const RUN: Stage = Stage::Running;
    const PULL: Stage = Stage::Preparing;
    const BEGUN: Step = (100, "b", RUN, None, "a 160");

    fn play(why: &str, mut trial: Trial, steps: &[Step]) -> Trial {
        for &(second, version, stage, ready, want) in steps {
            assert_eq!(look(&mut trial, second, version, stage, ready), want, "{why}, at {second} s");
        }
        trial
    }

    fn after_a(why: &str, steps: &[Step]) -> Trial {
        let first = [(1, "a", RUN, Some(0), " 11"), (11, "a", RUN, Some(0), "a")];
        play(why, play(why, Trial::default(), &first), steps)
    }

    #[test]
    fn a_version_passes_or_goes_back() {
        let failed = (160, "b", RUN, None, "a! RolledBack");
        let ready = (155, "b", RUN, Some(0), "a 165");
        for (why, steps) in [
            ("never Ready", &[BEGUN, failed, (999, "b", RUN, Some(0), "a!")][..]),
            ("Ready just in time", &[BEGUN, ready, (165, "b", RUN, Some(0), "b"), (999, "b", RUN, None, "b")]),
            ("Ready for a moment", &[BEGUN, ready, (156, "b", RUN, None, "a 160"), failed]),
            ("an unseen restart", &[BEGUN, ready, (165, "b", RUN, Some(1), "a! RolledBack")]),
            ("an early restart", &[BEGUN, (101, "b", RUN, Some(0), "a 111"), (111, "b", RUN, Some(1), "a 121")]),
            ("a slow pull", &[(20, "b", PULL, None, "a"), (99, "b", PULL, None, "a"), BEGUN]),
            ("a pull in the trial", &[BEGUN, (160, "b", PULL, None, "a! RolledBack")]),
            ("a pause", &[BEGUN, (200, "b", Stage::Suspended, None, "a"), (300, "b", RUN, None, "a 360")]),
            ("a second edit", &[BEGUN, ready, (159, "c", RUN, None, "a 219"), (219, "c", RUN, None, "a! RolledBack")]),
            ("undone and redone", &[BEGUN, failed, (170, "a", RUN, None, "a"), (180, "b", RUN, None, "a 240")]),
        ] {
            after_a(why, steps);
        }
    }

    #[test]
    fn with_nothing_to_go_back_to_a_version_runs_on_and_may_still_pass() {
        let late = [(1, "a", RUN, None, " 61"), (61, "a", RUN, None, " Stranded"), (70, "a", RUN, None, "")];
        let trial = play("late", Trial::default(), &late);
        play("passes", trial, &[(80, "a", RUN, Some(3), " 90"), (90, "a", RUN, Some(3), "a")]);
    }

    #[test]
    fn a_restart_of_the_agent_gives_no_more_time_and_only_one_reboot_does() {
        let record = after_a("begun", &[BEGUN]).record;
        play("restart", Trial::resume(record.clone(), false), &[(150, "b", RUN, None, "a 160")]);
        play("Ready meanwhile", Trial::resume(record.clone(), false), &[(500, "b", RUN, Some(0), "a 510")]);
        let once = Trial::resume(record, true);
        assert!(once.is_changed);
        let once = play("one reboot", once, &[(5, "b", PULL, None, "a 65")]);
        let twice = play("two", Trial::resume(once.record, true), &[(5, "b", PULL, None, "a! RolledBack")]);
        let later = play("three", Trial::resume(twice.record, true), &[(5, "b", RUN, Some(0), "a! RolledBack")]);
        assert!(!later.is_changed);
    }
}
