//! Decides which objects the folder's files stand for: when a missing file counts as removed, and who wins a name.
//!
//! No I/O and no clock.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Warning;
use super::scan::Version;
use crate::config::FAILED_VALIDATION;
use crate::config::static_pod::Item;
use crate::model::Pod;
use crate::sys::clock::Uptime;

/// Editors and copying tools remove a file or make a second one for a moment. This outlasts them.
pub const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct File {
    pub path: PathBuf,
    /// Of its last good version.
    pub entries: Vec<Entry>,
    /// When it appeared, unless it was there at the start.
    pub appeared: Option<Uptime>,
    pub missing_since: Option<Uptime>,
    pub version: Version,
}

impl File {
    pub fn pods(&self) -> Vec<Arc<Pod>> {
        let pod = |entry: &Entry| if let Item::Pod(pod) = &entry.item { Some(pod.clone()) } else { None };
        self.entries.iter().filter_map(pod).collect()
    }
}

pub struct Entry {
    pub item: Item,
    in_force: bool,
    clash_reported: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// In byte order of path.
    pub files: Vec<File>,
    /// The items in force are no longer those that were last taken.
    changed: bool,
}

#[derive(Default)]
pub struct Decision {
    /// Every item in force, if they have changed.
    pub items: Option<Vec<Item>>,
    pub removed: Vec<PathBuf>,
    pub warnings: Vec<Warning>,
    /// When to decide again, even if nothing happens.
    pub again: Option<Uptime>,
}

impl Ledger {
    /// The place of this file, which is added if it is unknown.
    pub fn place(&mut self, path: PathBuf, appeared: Option<Uptime>) -> usize {
        self.files.binary_search_by(|file| file.path.as_os_str().cmp(path.as_os_str())).unwrap_or_else(|at| {
            self.files.insert(at, File { path, appeared, ..File::default() });
            at
        })
    }

    pub fn set_items(&mut self, at: usize, items: Vec<Item>) {
        self.files[at].entries =
            items.into_iter().map(|item| Entry { item, in_force: false, clash_reported: false }).collect();
        self.changed = true;
    }

    /// A name goes to the first file in order. For its first moments, though, a new file takes a name only from a
    /// missing one: so a rename acts at once, and an editor's temporary copy does nothing.
    pub fn decide(&mut self, now: Uptime) -> Decision {
        let mut decision = Decision::default();
        for file in self.files.extract_if(.., |file| file.missing_since.is_some_and(|since| since + GRACE <= now)) {
            self.changed |= !file.entries.is_empty();
            decision.removed.push(file.path);
        }
        let mut again = |at: Uptime| decision.again = Some(decision.again.map_or(at, |known| known.min(at)));
        for file in &mut self.files {
            file.appeared = file.appeared.filter(|appeared| now < *appeared + GRACE);
            file.missing_since.into_iter().for_each(|since| again(since + GRACE));
        }

        let winners = self.winners();
        for at in 0..self.files.len() {
            for index in 0..self.files[at].entries.len() {
                let (file, name) = (&self.files[at], self.files[at].entries[index].item.name());
                let winner = winners.get(&name).copied();
                let in_force = winner == Some((at, index));
                let rival = winner.map(|(at, _)| &self.files[at]).filter(|_| !in_force && file.missing_since.is_none());
                let mut reported = file.entries[index].clash_reported && rival.is_some();
                if let Some(rival) = rival.filter(|rival| !reported && rival.missing_since.is_none()) {
                    if let Some(appeared) = file.appeared {
                        again(appeared + GRACE);
                    } else {
                        let (loser, rival) = (file.path.display(), rival.path.display());
                        let message = format!("{loser}: {name} is ignored, because {rival} defines it first");
                        decision.warnings.push(Warning::about(
                            &file.entries[index..=index],
                            FAILED_VALIDATION,
                            message,
                        ));
                        reported = true;
                    }
                }
                let entry = &mut self.files[at].entries[index];
                self.changed |= entry.in_force != in_force;
                (entry.in_force, entry.clash_reported) = (in_force, reported);
            }
        }
        if std::mem::take(&mut self.changed) {
            decision.items =
                Some(winners.values().map(|&(at, index)| self.files[at].entries[index].item.clone()).collect());
        }
        decision
    }

    /// For each name, the places of its file and its entry.
    fn winners(&self) -> BTreeMap<String, (usize, usize)> {
        let is_new = |file: &&File| file.appeared.is_some() && file.missing_since.is_none();
        let mut winners = BTreeMap::<String, (usize, usize)>::new();
        for (at, file) in self.files.iter().enumerate() {
            for (index, entry) in file.entries.iter().enumerate() {
                let name = entry.item.name();
                if file.missing_since.is_some() {
                    let mut arrivals = self.files.iter().filter(is_new).flat_map(|new| &new.entries);
                    if !entry.in_force || arrivals.any(|other| other.item.name() == name) {
                        continue;
                    }
                }
                // `None` sorts first, so settled files win, and among new ones the oldest does.
                if winners.get(&name).is_none_or(|&(holder, _)| file.appeared < self.files[holder].appeared) {
                    winners.insert(name, (at, index));
                }
            }
        }
        winners
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::testing::pod;

    /// At each millisecond: the files that are there, all naming one pod; then whose pod is in force, how many
    /// warnings come, and when to look again.
    type Step = (u64, &'static [&'static str], &'static str, usize, Option<u64>);

    fn play(why: &str, steps: &[Step]) {
        let (mut ledger, mut in_force) = (Ledger::default(), String::new());
        for &(ms, present, want, warnings, again) in steps {
            let now = Uptime(ms * 1000);
            for name in present {
                let at = ledger.place(name.into(), (ms > 0).then_some(now));
                if ledger.files[at].entries.is_empty() {
                    ledger.set_items(at, vec![Item::Pod(pod("web", |pod| pod["metadata"]["uid"] = (*name).into()))]);
                }
            }
            for file in &mut ledger.files {
                let missing = !present.contains(&file.path.to_str().unwrap());
                file.missing_since = missing.then(|| file.missing_since.unwrap_or(now));
            }
            let decision = ledger.decide(now);
            match decision.items.as_deref() {
                Some([Item::Pod(pod)]) => in_force.clone_from(&pod.metadata.uid),
                Some([]) => in_force.clear(),
                other => assert!(other.is_none()),
            }
            let seen = (in_force.as_str(), decision.warnings.len(), decision.again.map(|at| at.0 / 1000));
            assert_eq!(seen, (want, warnings, again), "{why}, at {ms} ms");
        }
    }

    #[test]
    fn a_removal_counts_after_two_seconds_of_absence() {
        let start = [(0, &["a"][..], "a", 0, None), (100, &[], "a", 0, Some(2100))];
        play("removed", &[start[0], start[1], (2099, &[], "a", 0, Some(2100)), (2100, &[], "", 0, None)]);
        play("back in time", &[start[0], start[1], (900, &["a"], "a", 0, None), (2100, &[], "a", 0, Some(4100))]);
    }

    #[test]
    fn the_first_file_wins_with_one_event() {
        let start = (0, &["a", "b"][..], "a", 1, None);
        play("steady", &[start, (9000, &["a", "b"], "a", 0, None)]);
        play("winner saved", &[start, (10, &["b"], "a", 0, Some(2010)), (20, &["a", "b"], "a", 0, None)]);
        play("winner removed", &[start, (10, &["b"], "a", 0, Some(2010)), (2010, &["b"], "b", 0, None)]);
        play(
            "both removed",
            &[start, (10, &["b"], "a", 0, Some(2010)), (20, &[], "a", 0, Some(2010)), (2010, &[], "", 0, Some(2020))],
        );
    }

    #[test]
    fn a_new_file_waits_before_it_takes_a_name_but_a_rename_does_not() {
        let (start, copied) = ((0, &["b"][..], "b", 0, None), (10, &["a", "b"][..], "b", 0, Some(2010)));
        play("a lasting copy", &[start, copied, (2010, &["a", "b"], "a", 1, None)]);
        play("a passing copy", &[start, copied, (20, &["b"], "b", 0, Some(2020)), (2010, &["b"], "b", 0, Some(2020))]);
        play("a rename", &[start, (10, &["c"], "c", 0, Some(2010)), (2010, &["c"], "c", 0, None)]);
        play(
            "two new files",
            &[(10, &["b"], "b", 0, None), (20, &["a", "b"], "b", 0, Some(2020)), (2020, &["a", "b"], "a", 1, None)],
        );
    }
}
