//! Decides the size of each of a Deployment's ReplicaSets. No I/O and no clock.

use crate::control::workload::{Strategy, portion, ranked};

views! {
    pub struct Spec {
        replicas: i64,
        paused: bool,
        min_ready_seconds: i64,
        revision_history_limit: Option<i64>,
        progress_deadline_seconds: Option<i64>,
        strategy: Strategy,
    }
}

impl Spec {
    pub fn is_rolling(&self) -> bool {
        self.strategy.kind != "Recreate"
    }

    /// The most pods that all the sets together may ask for.
    pub fn max_replicas(&self) -> i64 {
        self.replicas + if self.is_rolling() { self.surge() } else { 0 }
    }

    pub fn min_available(&self) -> i64 {
        let allowed = portion(&self.strategy.rolling_update.max_unavailable, self.replicas, false);
        // Rounding may leave no room on either side, and then nothing could move.
        let allowed = if allowed == 0 && self.surge() == 0 { 1 } else { allowed };
        self.replicas - if self.is_rolling() { allowed.min(self.replicas) } else { 0 }
    }

    fn surge(&self) -> i64 {
        portion(&self.strategy.rolling_update.max_surge, self.replicas, true).min(i32::MAX.into())
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Set {
    pub size: i64,
    pub available: i64,
    /// The Deployment's `replicas` and `max_replicas` when this set was last sized.
    pub sized_for: Option<i64>,
    pub sized_within: i64,
}

/// Whether the sets are only to be resized, and the rollout not advanced.
pub fn is_scaling(spec: &Spec, sets: &[Set]) -> bool {
    spec.paused || sets.iter().any(|set| set.size > 0 && set.sized_for.is_some_and(|then| then != spec.replicas))
}

/// Spreads a change of `replicas` over the sets in proportion to their sizes. The newest is last.
pub fn scale(spec: &Spec, sets: &[Set]) -> Vec<i64> {
    let mut sizes: Vec<_> = sets.iter().map(|set| set.size).collect();
    let active: Vec<_> = sets.iter().enumerate().filter(|(_, set)| set.size > 0).collect();
    let newest = sets.len().saturating_sub(1);
    let is_saturated = sets.last().is_some_and(|set| set.size == spec.replicas && set.available >= spec.replicas);
    if active.len() <= 1 || is_saturated || spec.replicas == 0 {
        let only = if let [(index, _)] = active[..] { index } else { newest };
        return (0..sets.len()).map(|index| if index == only { spec.replicas } else { 0 }).collect();
    }
    if !spec.is_rolling() {
        return sizes;
    }
    let total: i64 = sizes.iter().sum();
    let mut left = spec.max_replicas() - total;
    // Among equals the newer grows first, and the older shrinks first.
    let age = |index: usize| i64::try_from(if left > 0 { newest - index } else { index }).unwrap_or(0);
    let order = ranked(&active, &|(index, set)| [-set.size, age(*index), 0, 0, 0, 0, 0]);
    for &(index, set) in &order {
        let before = if set.sized_within > 0 { set.sized_within } else { total };
        let share = set.size.saturating_mul(spec.max_replicas()).saturating_add(before / 2) / before - set.size;
        let step = match left {
            0 => 0,
            1.. => share.min(left),
            _ => share.max(left),
        };
        sizes[index] += step;
        left -= step;
    }
    for &(index, _) in &order {
        let step = left.max(-sizes[index]);
        sizes[index] += step;
        left -= step;
    }
    sizes
}

/// One step of a rollout towards the last set. `old_pods_remain` counts those that are still stopping.
pub fn roll(spec: &Spec, sets: &[Set], old_pods_remain: bool) -> Vec<i64> {
    let Some((new, old)) = sets.split_last() else { return Vec::new() };
    let mut sizes: Vec<_> = old.iter().map(|set| set.size).collect();
    let total = new.size + sizes.iter().sum::<i64>();
    if !spec.is_rolling() {
        sizes.fill(0);
        sizes.push(if old_pods_remain || total > new.size { new.size.min(spec.replicas) } else { spec.replicas });
        return sizes;
    }
    let grown = (new.size + (spec.max_replicas() - total).max(0)).min(spec.replicas);
    if grown == new.size {
        // A set's status may still count the pods that it has just deleted.
        let available = |set: &Set| set.available.min(set.size);
        let mut spare = total - (new.size - available(new)) - spec.min_available();
        let mut shrink = |size: &mut i64, by: i64| {
            let step = by.min(spare).max(0);
            *size -= step;
            spare -= step;
        };
        // Pods that serve nobody go first. Only if none of those is left is there anything to spare for the rest.
        sizes.iter_mut().zip(old).for_each(|(size, set)| shrink(size, set.size - available(set)));
        sizes.iter_mut().zip(old).for_each(|(size, set)| shrink(size, available(set)));
    }
    sizes.push(grown);
    sizes
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::FromJson;

    fn rolling(replicas: i64, surge: Value, unavailable: Value) -> Spec {
        let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
        Spec::read(&json!({"replicas": replicas, "strategy": {"rollingUpdate": limits}})).unwrap()
    }

    fn sets(sizes: &[(i64, i64)], sized_within: i64) -> Vec<Set> {
        sizes.iter().map(|&(size, available)| Set { size, available, sized_for: None, sized_within }).collect()
    }

    #[test]
    fn a_rolling_update_keeps_within_its_limits() {
        let spec = rolling(10, "25%".into(), "25%".into());
        for (why, before, want) in [
            ("the first set starts whole", &[(0, 0)][..], &[10][..]),
            ("surge rounds up", &[(10, 10), (0, 0)], &[10, 3]),
            ("unavailability rounds down", &[(10, 10), (3, 0)], &[8, 3]),
            ("a bad version stalls", &[(8, 8), (5, 0)], &[8, 5]),
            ("and goes first when replaced", &[(8, 8), (5, 0), (0, 0)], &[8, 0, 0]),
            ("old pods that are down are not all given up", &[(8, 0), (5, 0)], &[8, 5]),
            ("a stale status spares nothing", &[(8, 10), (5, 0)], &[8, 5]),
            ("the end", &[(3, 3), (10, 8)], &[0, 10]),
        ] {
            assert_eq!(roll(&spec, &sets(before, 13), false), want, "{why}");
        }
        assert_eq!(roll(&rolling(1, 0.into(), "10%".into()), &sets(&[(1, 1), (0, 0)], 1), false), [0, 0]);
    }

    #[test]
    fn recreating_waits_for_the_last_old_pod() {
        let spec = Spec::read(&json!({"replicas": 2, "strategy": {"type": "Recreate"}})).unwrap();
        assert_eq!(roll(&spec, &sets(&[(2, 0), (0, 0)], 2), false), [0, 0]);
        assert_eq!(roll(&spec, &sets(&[(0, 0), (0, 0)], 2), true), [0, 0]);
        assert_eq!(roll(&spec, &sets(&[(0, 0), (0, 0)], 2), false), [0, 2]);
    }

    #[test]
    fn scaling_is_proportional() {
        for (why, replicas, before, want) in [
            ("up", 15, &[(8, 8), (5, 0)][..], &[11, 7][..]),
            ("down", 5, &[(8, 8), (5, 0)], &[5, 3]),
            ("to nothing", 0, &[(8, 8), (5, 0)], &[0, 0]),
            ("from nothing", 4, &[(0, 0), (0, 0)], &[0, 4]),
            ("the only active set", 4, &[(2, 2), (0, 0)], &[4, 0]),
            ("a new set that suffices", 5, &[(8, 8), (5, 5)], &[0, 5]),
        ] {
            assert_eq!(scale(&rolling(replicas, 3.into(), 2.into()), &sets(before, 13)), want, "{why}");
        }
    }
}
