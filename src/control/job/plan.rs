//! Decides a Job's next status, and what is done once that is stored. No I/O and no clock.
//!
//! A pod is counted in three steps, as in Kubernetes: its uid goes into the status, its finalizer is removed, and the
//! uid becomes a count. Whichever step a crash follows, the pod is counted once.

use std::time::Duration;

use super::indexes::Indexes;
use super::model::{Action, Attempt, Outcome, Spec, Status, Uncounted};
use crate::control::workload::{Condition, Conditions, Member, Timers, count, length, ranked, rising};
use crate::sys::clock::{Timestamp, doubled};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const MAX_DELAY: Duration = Duration::from_secs(600);
/// Older finished pods are deleted, with their logs.
const MAX_FINISHED_PODS: usize = 100;

const SUCCEEDING: &str = "SuccessCriteriaMet";
const FAILING: &str = "FailureTarget";
pub const SUSPENDED: &str = "Suspended";

#[derive(Default)]
pub struct Plan<'a> {
    pub status: Status,
    /// Pods that lose their finalizer, before any is deleted.
    pub release: Vec<&'a Attempt>,
    pub delete: Vec<&'a Attempt>,
    pub create: Vec<Start>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Start {
    pub index: Option<i64>,
    pub earlier: (i64, i64),
}

struct Job<'a, 'b> {
    spec: &'b Spec,
    timers: &'b Timers,
    pods: &'a [Attempt],
    active: Vec<&'a Attempt>,
    completed: Indexes,
    given_up: Indexes,
    /// Failed pods that keep their finalizer, because nothing else records how often their index has failed.
    held: i64,
    plan: Plan<'a>,
}

pub fn plan<'a>(spec: &Spec, status: Status, pods: &'a [Attempt], timers: &Timers) -> Plan<'a> {
    let indexes = |text: &str| Indexes::parse(text, spec.indexes().unwrap_or(0));
    let decided = status.either([SUCCEEDING, FAILING]).cloned();
    let mut job = Job {
        spec,
        timers,
        pods,
        active: pods.iter().filter(|pod| pod.member.is_active()).collect(),
        completed: indexes(&status.completed_indexes),
        given_up: indexes(status.failed_indexes.as_deref().unwrap_or_default()),
        held: 0,
        plan: Plan { status, ..Plan::default() },
    };
    job.count_released();
    job.close_indexes();
    job.release_ended(decided.is_some());
    match decided.or_else(|| job.verdict()) {
        Some(verdict) => job.wind_up(verdict),
        None => job.carry_on(),
    }
    job.prune();
    job.plan
}

impl<'a> Job<'a, '_> {
    fn count_released(&mut self) {
        let (pods, status) = (self.pods, &mut self.plan.status);
        let Uncounted { succeeded, failed } = &mut status.uncounted_terminated_pods;
        for (uids, total) in [(succeeded, &mut status.succeeded), (failed, &mut status.failed)] {
            uids.retain(|uid| {
                let is_tracked = pods.iter().any(|pod| pod.is_tracked && pod.uid() == uid);
                *total += i64::from(!is_tracked);
                is_tracked
            });
        }
        status.active = count(&self.active, &|_| true);
        status.ready = count(&self.active, &|pod| pod.member.is_ready());
        status.terminating = count(pods, &|pod| pod.member.is_terminating() && !pod.member.phase.is_terminal());
    }

    fn open_index(&self, pod: &Attempt) -> Option<i64> {
        pod.index.filter(|index| !self.completed.contains(*index) && !self.given_up.contains(*index))
    }

    fn is_listed(&self, pod: &Attempt) -> bool {
        let Uncounted { succeeded, failed } = &self.plan.status.uncounted_terminated_pods;
        succeeded.contains(pod.uid()) || failed.contains(pod.uid())
    }

    fn close_indexes(&mut self) {
        for pod in self.pods.iter().filter(|pod| pod.is_tracked && pod.outcome.is_some()) {
            let Some(index) = self.open_index(pod).filter(|_| !self.is_listed(pod)) else { continue };
            let is_spent = |limit| pod.action() == Some(Action::FailIndex) || pod.failures().0 > limit;
            if pod.outcome == Some(Outcome::Succeeded) {
                self.completed.add(index, index);
            } else if self.spec.backoff_limit_per_index.is_some_and(is_spent) {
                self.given_up.add(index, index);
            }
        }
        if self.spec.indexes().is_some() {
            let status = &mut self.plan.status;
            (status.succeeded, status.completed_indexes) = (self.completed.count(), self.completed.to_string());
            status.failed_indexes = self.spec.backoff_limit_per_index.map(|_| self.given_up.to_string());
        }
    }

    fn release_ended(&mut self, is_decided: bool) {
        let may_hold = self.spec.backoff_limit_per_index.is_some() && !is_decided;
        for pod in self.pods.iter().filter(|pod| pod.is_tracked && pod.outcome.is_some()) {
            let counts_as_failure = pod.action().is_some_and(|action| action != Action::Ignore);
            let is_followed = || self.pods.iter().any(|next| next.index == pod.index && next.earlier > pod.earlier);
            if !self.is_listed(pod) {
                if may_hold && self.open_index(pod).is_some() && !is_followed() {
                    self.held += i64::from(counts_as_failure);
                    continue;
                } else if counts_as_failure {
                    self.plan.status.uncounted_terminated_pods.failed.push(pod.uid().clone());
                } else if pod.outcome == Some(Outcome::Succeeded) && self.spec.indexes().is_none() {
                    self.plan.status.uncounted_terminated_pods.succeeded.push(pod.uid().clone());
                }
            }
            self.plan.release.push(pod);
        }
    }

    fn succeeded(&self) -> i64 {
        self.plan.status.succeeded + count(&self.plan.status.uncounted_terminated_pods.succeeded, &|_| true)
    }

    fn condition(&self, kind: &str, status: &str, reason: &str, message: &str) -> Condition {
        let condition = Condition::new(kind, status, reason, message.into(), self.timers.now);
        Condition { last_probe_time: condition.last_transition_time, ..condition }
    }

    /// How the Job is to end, if that is now certain.
    fn verdict(&self) -> Option<Condition> {
        let (spec, status) = (self.spec, &self.plan.status);
        let decide = |kind, reason, message: &str| Some(self.condition(kind, "True", reason, message));
        let fatal = self.pods.iter().find_map(|pod| match &pod.outcome {
            Some(Outcome::Failed(Action::FailJob, why)) => Some(why),
            _ => None,
        });
        let failed = status.failed + count(&status.uncounted_terminated_pods.failed, &|_| true) + self.held;
        let restarts: i64 = self.active.iter().map(|pod| pod.member.restarts).sum();
        let given_up = self.given_up.count();
        let deadline = status.start_time.zip(spec.active_deadline_seconds).filter(|_| !self.is_or_was_suspended());
        if let Some(why) = fatal {
            decide(FAILING, "PodFailurePolicy", why)
        } else if failed > spec.backoff_limit || (spec.restarts_count() && restarts >= spec.backoff_limit.max(1)) {
            decide(FAILING, "BackoffLimitExceeded", "Job has reached the specified backoff limit")
        } else if spec.max_failed_indexes.is_some_and(|limit| given_up > limit) {
            let why = "Job has exceeded the specified maximal number of failed indexes";
            decide(FAILING, "MaxFailedIndexesExceeded", why)
        } else if given_up > 0 && Some(given_up + self.completed.count()) >= spec.completions {
            decide(FAILING, "FailedIndexes", "Job has failed indexes")
        } else if let Some(rule) = self.met_success_rule() {
            decide(SUCCEEDING, "SuccessPolicy", &format!("Matched rules at index {rule}"))
        } else if self.active.is_empty() && self.succeeded() >= spec.completions.unwrap_or(1) {
            // Before the deadline, which may have passed only while the agent was away.
            decide(SUCCEEDING, "CompletionsReached", "Reached expected number of succeeded pods")
        } else if deadline.is_some_and(|(start, limit)| self.timers.has_expired(start, limit)) {
            decide(FAILING, "DeadlineExceeded", "Job was active longer than specified deadline")
        } else {
            None
        }
    }

    fn is_or_was_suspended(&self) -> bool {
        self.spec.suspend || self.plan.status.conditions.holds(SUSPENDED)
    }

    fn met_success_rule(&self) -> Option<usize> {
        let limit = self.spec.indexes()?;
        self.spec.success_policy.rules.iter().position(|rule| {
            let named = Indexes::parse(&rule.succeeded_indexes, limit);
            if rule.succeeded_indexes.is_empty() {
                return rule.succeeded_count.is_some_and(|needed| self.completed.count() >= needed);
            }
            let done = named.count() + self.completed.count() - named.union(&self.completed).count();
            named.count() > 0 && done >= rule.succeeded_count.unwrap_or(named.count())
        })
    }

    /// The Job is finished only when its last pod has stopped and been counted.
    fn wind_up(&mut self, verdict: Condition) {
        let succeeds = verdict.kind == SUCCEEDING;
        let kind = if succeeds { "Complete" } else { "Failed" };
        let ending = self.condition(kind, "True", &verdict.reason, &verdict.message);
        for pod in std::mem::take(&mut self.active) {
            if succeeds { self.dismiss(pod) } else { self.plan.delete.push(pod) }
        }
        let status = &mut self.plan.status;
        status.conditions.set(verdict);
        status.start_time = status.start_time.or(ending.last_transition_time);
        if status.active + status.terminating == 0 && !self.pods.iter().any(|pod| pod.is_tracked) {
            status.completion_time = ending.last_transition_time.filter(|_| succeeds);
            status.conditions.set(ending);
        }
    }

    /// Ends a pod without counting it as failed.
    fn dismiss(&mut self, pod: &'a Attempt) {
        self.plan.release.extend(pod.is_tracked.then_some(pod));
        self.plan.delete.push(pod);
    }

    fn carry_on(&mut self) {
        let (spec, now) = (self.spec, Timestamp::from_seconds(self.timers.now.seconds));
        if self.is_or_was_suspended() {
            let condition = match spec.suspend {
                true => self.condition(SUSPENDED, "True", "JobSuspended", "Job suspended"),
                false => self.condition(SUSPENDED, "False", "JobResumed", "Job resumed"),
            };
            self.plan.status.conditions.set(condition);
            // The deadline starts again on resuming.
            self.plan.status.start_time = None;
        }
        if !spec.suspend {
            self.plan.status.start_time.get_or_insert(now);
        }
        let mut vacancies = match spec.completions {
            _ if spec.suspend => 0,
            Some(completions) => spec.parallelism.min(completions - self.succeeded()),
            // The pods share a queue, and one has found it empty.
            None if self.succeeded() > 0 => self.plan.status.active,
            None => spec.parallelism,
        };
        let mut busy = self.completed.union(&self.given_up);
        for pod in ranked(&self.active, &|pod| pod.member.worth()).into_iter().rev() {
            let has_work = spec.indexes().is_none() || pod.index.is_some_and(|index| !busy.contains(index));
            // An untracked pod is one whose dismissal a crash cut short.
            if vacancies > 0 && has_work && pod.is_tracked {
                pod.index.into_iter().for_each(|index| busy.add(index, index));
                vacancies -= 1;
            } else {
                self.dismiss(pod);
            }
        }
        if spec.awaits_termination() {
            vacancies -= self.plan.status.terminating;
            let stopping = self.pods.iter().filter(|pod| !pod.member.phase.is_terminal());
            stopping.filter_map(|pod| pod.index).for_each(|index| busy.add(index, index));
        }
        if vacancies > 0 && self.plan.delete.is_empty() && (spec.backoff_limit_per_index.is_some() || self.has_rested())
        {
            let members = Vec::from_iter(self.pods.iter().map(|pod| &pod.member));
            self.fill(length(vacancies).min(Member::room_beside(&members)), &busy);
        }
    }

    /// Whether the back-off for the failures since the last success has passed.
    fn has_rested(&self) -> bool {
        let recency = |pod: &Attempt| self.timers.recency(pod.ended);
        let success = self.pods.iter().filter(|pod| pod.outcome == Some(Outcome::Succeeded)).map(recency).max();
        let since =
            Vec::from_iter(self.pods.iter().filter(|pod| pod.action().is_some() && Some(recency(pod)) >= success));
        since.iter().max_by_key(|pod| recency(pod)).is_none_or(|last| self.has_waited(last, count(&since, &|_| true)))
    }

    fn has_waited(&self, failed: &Attempt, failures: i64) -> bool {
        let delay = doubled(FIRST_DELAY, u32::try_from(failures - 1).unwrap_or(u32::MAX), MAX_DELAY);
        self.timers.has_aged(failed.ended, delay.as_secs().cast_signed())
    }

    fn fill(&mut self, vacancies: usize, busy: &Indexes) {
        let Some(limit) = self.spec.indexes() else { return self.plan.create.resize_with(vacancies, Start::default) };
        let mut index = busy.next_absent(0);
        // An index that is backing off keeps its place, or a Job whose pods all fail would race through every index.
        for _ in 0..vacancies {
            if index >= limit {
                break;
            }
            let tried = self.pods.iter().filter(|pod| pod.index == Some(index));
            let last = tried.max_by_key(|pod| pod.failures()).filter(|_| self.spec.backoff_limit_per_index.is_some());
            let earlier = last.map_or((0, 0), Attempt::failures);
            if last.is_none_or(|last| last.action().is_none() || self.has_waited(last, earlier.0 + earlier.1)) {
                self.plan.create.push(Start { index: Some(index), earlier });
            }
            index = busy.next_absent(index + 1);
        }
    }

    fn prune(&mut self) {
        let is_spent =
            |pod: &&Attempt| pod.member.phase.is_terminal() && !pod.is_tracked && !pod.member.is_terminating();
        let spent = Vec::from_iter(self.pods.iter().filter(is_spent));
        let oldest_first = rising(&spent, &|pod| self.timers.recency(pod.ended));
        self.plan.delete.extend(oldest_first.into_iter().take(spent.len().saturating_sub(MAX_FINISHED_PODS)));
    }
}
