//! A set of completion indexes, in the text form of a Job's status: `1,3-5`.

use std::fmt;

/// Ranges in order, with both ends included and a gap between any two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes(Vec<(i64, i64)>);

impl Indexes {
    /// Leaves out what is malformed, and indexes from `limit` on.
    pub fn parse(text: &str, limit: i64) -> Self {
        let mut indexes = Self::default();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            if let (Ok(first), Ok(last)) = (first.parse::<u32>(), last.parse::<u32>()) {
                indexes.add(first.into(), i64::from(last).min(limit - 1));
            }
        }
        indexes
    }

    pub fn add(&mut self, first: i64, last: i64) {
        if first <= last {
            let from = self.0.partition_point(|range| range.1 + 1 < first);
            let to = self.0.partition_point(|range| range.0 <= last + 1);
            let merged = self.0.drain(from..to).fold((first, last), |all, one| (all.0.min(one.0), all.1.max(one.1)));
            self.0.insert(from, merged);
        }
    }

    pub fn contains(&self, index: i64) -> bool {
        self.next_absent(index) != index
    }

    /// The lowest index from `from` on that is not in the set.
    pub fn next_absent(&self, from: i64) -> i64 {
        let range = self.0.get(self.0.partition_point(|range| range.1 < from));
        range.filter(|range| range.0 <= from).map_or(from, |range| range.1 + 1)
    }

    pub fn count(&self) -> i64 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut union = self.clone();
        other.0.iter().for_each(|&(first, last)| union.add(first, last));
        union
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (first, last)) in self.0.iter().enumerate() {
            write!(out, "{}{first}", if position == 0 { "" } else { "," })?;
            if last > first {
                write!(out, "{}{last}", if last - first == 1 { ',' } else { '-' })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_the_text_form() {
        for (text, want) in [("", ""), ("0,1", "0,1"), ("7,0,2,1", "0-2,7"), ("x,5-3,-1,8-4000000000", "8,9")] {
            assert_eq!(Indexes::parse(text, 10).to_string(), want);
        }
    }

    #[test]
    fn agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (mut indexes, mut plain) = (Indexes::default(), std::collections::BTreeSet::new());
            for _ in 0..random.usize(..12) {
                let (first, more) = (random.i64(0..30), random.i64(0..4));
                indexes.add(first, first + more);
                plain.extend(first..=first + more);
            }
            assert!((0..40).all(|index| indexes.contains(index) == plain.contains(&index)));
            assert_eq!(usize::try_from(indexes.count()), Ok(plain.len()));
            assert_eq!(Indexes::parse(&indexes.to_string(), 99), indexes);
        }
    }
}
