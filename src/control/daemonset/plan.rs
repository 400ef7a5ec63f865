//! Decides which pods a DaemonSet creates and deletes, and counts its status, in one pass over the nodes.
//! No I/O and no clock.

use super::HASH_LABEL;
use super::fit::{Daemon, Obstacle, Standing};
use super::sites::{Node, Presence, Site, Sites};
use crate::control::workload::{BURST, Member, Strategy, Timers, portion};

views! {
    pub struct Spec {
        min_ready_seconds: i64,
        revision_history_limit: Option<i64>,
        update_strategy: Strategy,
    }

    /// Each counts nodes.
    pub struct Counts {
        desired_number_scheduled as "desired_number_scheduled!": i64,
        current_number_scheduled as "current_number_scheduled!": i64,
        number_misscheduled as "number_misscheduled!": i64,
        number_ready as "number_ready!": i64,
        updated_number_scheduled: i64,
        number_available: i64,
        number_unavailable: i64,
    }
}

pub struct Set<'a> {
    pub spec: &'a Spec,
    pub daemon: &'a Daemon,
    /// What the hash label of an up-to-date pod says.
    pub hash: &'a str,
    /// Without this, the plan is only counts.
    pub may_act: bool,
    pub timers: &'a Timers,
}

#[derive(Default)]
pub struct Plan<'a> {
    /// Names of nodes.
    pub create: Vec<&'a str>,
    pub delete: Vec<&'a Member>,
    /// Nodes that are short of something, and of what.
    pub unplaced: Vec<(&'a str, String)>,
    pub counts: Counts,
}

/// A node that is to have a pod or may keep one.
struct Post<'a> {
    name: &'a str,
    node: &'a Node,
    site: &'a Site,
    is_wanted: bool,
    /// Neither finished nor terminating, the senior first.
    live: Vec<&'a Member>,
    /// A pod is still stopping, or has finished and awaits its back-off, so no other is made yet.
    is_vacating: bool,
}

pub fn plan<'a>(set: &Set, sites: &'a Sites) -> Plan<'a> {
    let (mut plan, mut posts) = (Plan::default(), Vec::new());
    for (name, site) in &sites.0 {
        posts.extend(plan.survey(set, name, site));
    }
    let desired = plan.counts.desired_number_scheduled;
    plan.counts.number_unavailable = desired - plan.counts.number_available;
    if !set.may_act {
        return Plan { counts: plan.counts, ..Plan::default() };
    }
    let Strategy { kind, rolling_update: limits } = &set.spec.update_strategy;
    let is_rolling = kind != "OnDelete";
    let surge = if is_rolling { portion(&limits.max_surge, desired, true) } else { 0 };
    for post in &mut posts {
        plan.tend(set, post, surge > 0);
    }
    posts.retain(|post| post.is_wanted);
    if surge > 0 {
        plan.roll_beside(set, &posts, surge);
    } else if is_rolling {
        plan.roll_in_place(set, &posts, portion(&limits.max_unavailable, desired, true).max(1));
    }
    plan.delete.truncate(BURST);
    plan
}

impl Set<'_> {
    fn is_current(&self, pod: &Member) -> bool {
        pod.object.metadata.labels.get(HASH_LABEL).is_some_and(|hash| hash == self.hash)
    }

    fn is_available(&self, pod: &Member) -> bool {
        pod.is_available(self.spec.min_ready_seconds, self.timers)
    }
}

impl<'a> Plan<'a> {
    /// Counts the node, and deletes the pods that have no place on it.
    fn survey(&mut self, set: &Set, name: &'a str, site: &'a Site) -> Option<Post<'a>> {
        let own = || site.tenants.iter().map(|tenant| &tenant.member).filter(|pod| set.daemon.owns(pod));
        let node = match &site.node {
            Presence::Known(node) => node,
            Presence::Unreadable => return None,
            Presence::Gone => {
                // Bound pods are for the cluster's pod collector, which allows a node the time to come back.
                self.delete.extend(own().filter(|pod| !pod.is_bound && !pod.is_terminating()));
                return None;
            }
        };
        let mut live = Vec::<&Member>::new();
        for pod in own().filter(|pod| pod.is_active()) {
            live.insert(live.partition_point(|other| other.seniority() < pod.seniority()), pod);
        }
        let senior = live.first().copied();
        let standing = set.daemon.standing(name, node, site, senior);
        let (counts, has_pod) = (&mut self.counts, i64::from(own().next().is_some()));
        if standing == Standing::Wanted {
            counts.desired_number_scheduled += 1;
            counts.current_number_scheduled += has_pod;
            counts.number_ready += i64::from(senior.is_some_and(Member::is_ready));
            counts.number_available += i64::from(senior.is_some_and(|pod| set.is_available(pod)));
            counts.updated_number_scheduled += i64::from(senior.is_some_and(|pod| set.is_current(pod)));
        } else {
            counts.number_misscheduled += has_pod;
        }
        if standing == Standing::Barred {
            self.delete.extend(own().filter(|pod| !pod.is_terminating()));
            return None;
        }
        let mut is_vacating = own().any(|pod| pod.is_terminating() && !pod.phase.is_terminal());
        for finished in own().filter(|pod| set.may_act && pod.phase.is_terminal() && !pod.is_terminating()) {
            is_vacating = true;
            // A new template starts with a clean record.
            if set.timers.may_retry(format!("{name} {}", set.hash)) {
                self.delete.push(finished);
            }
        }
        Some(Post { name, node, site, is_wanted: standing == Standing::Wanted, live, is_vacating })
    }

    /// Gives the node a pod if it has none, and leaves it one, or during a surge one old and one new.
    fn tend(&mut self, set: &Set, post: &mut Post<'a>, may_surge: bool) {
        let mut is_taken = [false; 2];
        // A surge that a newer template overtakes leaves two old pods, and the one that works must stay.
        if let Some(working) =
            post.live.iter().position(|pod| may_surge && !set.is_current(pod) && set.is_available(pod))
        {
            post.live[..=working].rotate_right(1);
        }
        post.live.retain(|&pod| {
            let is_surplus = std::mem::replace(&mut is_taken[usize::from(may_surge && set.is_current(pod))], true);
            self.delete.extend(is_surplus.then_some(pod));
            // Creates go first, so until it has gone it counts against the surge.
            post.is_vacating |= is_surplus;
            !is_surplus
        });
        if post.is_wanted && post.live.is_empty() && !post.is_vacating {
            self.start(set, post);
        }
    }

    fn start(&mut self, set: &Set, post: &Post<'a>) -> bool {
        let starts = self.create.len() < BURST && self.has_room(set, post);
        self.create.extend(starts.then_some(post.name));
        starts
    }

    fn has_room(&mut self, set: &Set, post: &Post<'a>) -> bool {
        let obstacle = set.daemon.obstacle(post.node, post.site).unwrap_or(Some(Obstacle::Silent));
        let Some(obstacle) = obstacle else { return true };
        post.site.is_crowded.set(true);
        if let Obstacle::Reported(why) = obstacle {
            self.unplaced.push((post.name, why));
        }
        false
    }

    fn roll_in_place(&mut self, set: &Set, posts: &[Post<'a>], max_unavailable: i64) {
        let mut unavailable = self.counts.number_unavailable;
        for post in posts {
            let Some(&old) = post.live.first().filter(|pod| !set.is_current(pod)) else { continue };
            if !set.is_available(old) {
                self.delete.push(old);
            // A pod that works is not given up for one that could not start.
            } else if unavailable < max_unavailable && self.delete.len() < BURST && self.has_room(set, post) {
                self.delete.push(old);
                unavailable += 1;
            }
        }
    }

    fn roll_beside(&mut self, set: &Set, posts: &[Post<'a>], max_surge: i64) {
        let (mut surging, mut waiting) = (0, Vec::new());
        for post in posts {
            let Some(&old) = post.live.iter().find(|pod| !set.is_current(pod)) else { continue };
            match post.live.iter().find(|pod| set.is_current(pod)) {
                Some(new) if set.is_available(new) => self.delete.push(old),
                Some(_) => surging += 1,
                None if post.is_vacating => surging += 1,
                None if set.is_available(old) => waiting.push(post),
                None => surging += i64::from(self.start(set, post)),
            }
        }
        for post in waiting {
            surging += i64::from(surging < max_surge && self.start(set, post));
        }
    }
}
