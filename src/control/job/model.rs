//! A Job's spec and status, and one of its pods as the spec's policies judge it.

use std::rc::Rc;

use super::{FAILURE_COUNT, IGNORED_COUNT, INDEX, is_tracked};
use crate::control::workload::{Condition, Conditions, Member};
use crate::model::{FromJson, Object, Phase, PodStatus, RestartPolicy};
use crate::sys::clock::Timestamp;

choices! {
    pub enum Action { Count, Ignore, FailIndex, FailJob, }
}

views! {
    pub struct Spec {
        parallelism: i64,
        completions: Option<i64>,
        completion_mode: String,
        suspend: bool,
        active_deadline_seconds: Option<i64>,
        ttl_seconds_after_finished: Option<i64>,
        backoff_limit: i64,
        backoff_limit_per_index: Option<i64>,
        max_failed_indexes: Option<i64>,
        pod_replacement_policy: String,
        pod_failure_policy: FailurePolicy,
        success_policy: SuccessPolicy,
        managed_by: String,
        template: Template,
    }

    pub struct Template {
        spec: TemplateSpec,
    }

    pub struct TemplateSpec {
        restart_policy: RestartPolicy,
    }

    pub struct FailurePolicy {
        rules: Vec<FailureRule>,
    }

    pub struct FailureRule {
        action: Action,
        on_exit_codes: ExitCodes,
        on_pod_conditions: Vec<Condition>,
    }

    pub struct ExitCodes {
        container_name: String,
        operator: String,
        values: Vec<i64>,
    }

    pub struct SuccessPolicy {
        rules: Vec<SuccessRule>,
    }

    pub struct SuccessRule {
        succeeded_indexes: String,
        succeeded_count: Option<i64>,
    }

    pub struct Status {
        conditions: Vec<Condition>,
        start_time: Option<Timestamp>,
        completion_time: Option<Timestamp>,
        active: i64,
        ready as "ready!": i64,
        terminating as "terminating!": i64,
        succeeded: i64,
        failed: i64,
        completed_indexes: String,
        failed_indexes: Option<String>,
        uncounted_terminated_pods: Uncounted,
    }

    /// The uids of pods that will be counted once their finalizer is gone.
    pub struct Uncounted {
        succeeded: Vec<String>,
        failed: Vec<String>,
    }
}

impl Spec {
    /// How many indexes there are, if the Job has any.
    pub fn indexes(&self) -> Option<i64> {
        self.completions.filter(|_| self.completion_mode == "Indexed")
    }

    /// Whether restarts of containers count against the back-off limit.
    pub fn restarts_count(&self) -> bool {
        self.template.spec.restart_policy == RestartPolicy::OnFailure
    }

    /// Whether a pod that is being deleted keeps its place until it has stopped.
    pub fn awaits_termination(&self) -> bool {
        self.pod_replacement_policy == "Failed" || !self.pod_failure_policy.rules.is_empty()
    }
}

impl Status {
    /// The first of these conditions that holds.
    pub fn either(&self, kinds: [&str; 2]) -> Option<&Condition> {
        kinds.into_iter().find_map(|kind| self.conditions.find(kind).filter(|it| it.is_true()))
    }

    pub fn ending(&self) -> Option<&Condition> {
        self.either(["Complete", "Failed"])
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// With the words of the rule that decided.
    Failed(Action, String),
}

pub struct Attempt {
    pub member: Member,
    /// It has the finalizer, so it has yet to be counted.
    pub is_tracked: bool,
    pub outcome: Option<Outcome>,
    pub ended: Timestamp,
    pub index: Option<i64>,
    /// The failures of its index before it: those that count, and those that were ignored.
    pub earlier: (i64, i64),
}

impl Attempt {
    pub fn new(object: Rc<Object>, spec: &Spec) -> Self {
        let (value, is_tracked) = (object.to_value(), is_tracked(&object));
        let (member, status) =
            (Member::with_value(object, &value), PodStatus::read(&value["status"]).unwrap_or_default());
        let metadata = &member.object.metadata;
        // No node will report the end of a pod that was never bound.
        let is_lost = member.is_terminating() && !(spec.awaits_termination() && member.is_bound);
        let outcome = match member.phase {
            Phase::Succeeded => Some(Outcome::Succeeded),
            // Either counted already, or ended by the controller itself.
            _ if member.is_terminating() && !is_tracked => None,
            phase => (phase == Phase::Failed || is_lost).then(|| judge(&member.object, &status, spec)),
        };
        let finished = status.all_containers().filter_map(|it| it.state.terminated.as_ref()?.finished_at).max();
        let grace = metadata.deletion_grace_period_seconds.unwrap_or(0);
        let deleted = metadata.deletion_timestamp.map(|due| Timestamp::from_seconds(due.seconds.saturating_sub(grace)));
        let unready = status.condition("Ready").and_then(|ready| ready.last_transition_time);
        let ended = finished.max(deleted).or(unready).or(metadata.creation_timestamp).unwrap_or_default();
        let number = |name| metadata.annotation(name).parse::<u32>().ok().map(i64::from);
        let index = number(INDEX).filter(|index| spec.indexes().is_some_and(|limit| *index < limit));
        let earlier = (number(FAILURE_COUNT).unwrap_or(0), number(IGNORED_COUNT).unwrap_or(0));
        Self { member, is_tracked, outcome, ended, index, earlier }
    }

    pub fn uid(&self) -> &String {
        &self.member.object.metadata.uid
    }

    pub fn action(&self) -> Option<Action> {
        if let Some(Outcome::Failed(action, _)) = self.outcome { Some(action) } else { None }
    }

    /// Like `earlier`, with this one.
    pub fn failures(&self) -> (i64, i64) {
        let (counted, ignored) = self.earlier;
        match self.action() {
            None => (counted, ignored),
            Some(Action::Ignore) => (counted, ignored + 1),
            Some(_) => (counted + 1, ignored),
        }
    }
}

/// The first rule of the failure policy that matches decides.
fn judge(pod: &Object, status: &PodStatus, spec: &Spec) -> Outcome {
    let pod = crate::control::key(&pod.metadata);
    for (number, rule) in spec.pod_failure_policy.rules.iter().enumerate() {
        let FailureRule { action, on_exit_codes: codes, on_pod_conditions } = rule;
        let mut containers = status.container_statuses.iter().chain(&status.init_container_statuses);
        let by_code = containers.find_map(|container| {
            let code = container.state.terminated.as_ref()?.exit_code;
            let is_named = codes.container_name.is_empty() || codes.container_name == container.name;
            let wanted = if codes.values.contains(&code.into()) { "In" } else { "NotIn" };
            (code != 0 && is_named && codes.operator == wanted)
                .then(|| format!("Container {} for pod {pod} failed with exit code {code}", container.name))
        });
        let holds = |wanted: &&Condition| status.condition(&wanted.kind).is_some_and(|it| it.status == wanted.status);
        let by_condition =
            on_pod_conditions.iter().find(holds).map(|it| format!("Pod {pod} has condition {}", it.kind));
        if let Some(cause) = by_code.or(by_condition) {
            return Outcome::Failed(*action, format!("{cause} matching {action} rule at index {number}"));
        }
    }
    Outcome::Failed(Action::Count, String::new())
}
