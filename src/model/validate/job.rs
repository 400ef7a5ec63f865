//! Jobs and CronJobs.

use super::cursor::Seen;
use super::names::{dns_label, domain_path, qualified_name, time_zone};
use super::{At, container, pod, workload};
use crate::model::cron::Schedule;
use crate::model::defaults::JOB_LABELS;
use crate::model::{FromJson, LabelSelector, StringMap};

/// The most indexes that a Job's status may have to list.
const MAX_INDEXES: i64 = 100_000;
/// The same for parallel and failed indexes, in a Job with more completions than that.
const MAX_OPEN_INDEXES: i64 = 10_000;
/// What may change in the template of a Job that is suspended and has never started.
const PLACEMENT: &str = "metadata.labels metadata.annotations spec.nodeSelector spec.tolerations \
                         spec.schedulingGates spec.affinity";

pub fn job(object: &At, old: Option<&At>) {
    let spec = object.get("spec");
    job_spec(&spec);
    spec.require("selector");
    workload::selects_template(&spec);
    if let Some(old) = old {
        return update(&spec, old);
    }
    if !spec.is_true("manualSelector") {
        generated_selector(&spec, &object.get("metadata"));
    }
    let (name, completions) = (object.get("metadata.name"), spec.get("completions").int());
    if is_indexed(&spec) && completions > 0 && dns_label(&format!("{}-{}", name.str(), completions - 1)).is_err() {
        name.invalid("with a dash and the last index added it must be a valid host name");
    }
}

fn is_indexed(spec: &At) -> bool {
    spec.text("completionMode") == "Indexed"
}

fn generated_selector(spec: &At, meta: &At) {
    let (labels, mut expected) = (spec.get("template.metadata.labels"), StringMap::new());
    for (label, field) in JOB_LABELS {
        if labels.key(label).str() != meta.text(field) {
            labels.key(label).invalid(&format!("must be the Job's {field}. Leave it out, or set manualSelector"));
        }
        expected.insert(label.into(), meta.text(field).into());
    }
    let selector = spec.get("selector");
    if LabelSelector::read(selector.value).is_ok_and(|selector| !selector.matches(&expected)) {
        selector.invalid("is generated. Leave it out, or set manualSelector");
    }
}

fn update(spec: &At, old_job: &At) {
    let old = old_job.get("spec");
    spec.immutable(&old, "selector completionMode podFailurePolicy backoffLimitPerIndex managedBy successPolicy");
    if !is_indexed(spec) {
        spec.immutable(&old, "completions");
    } else if spec.changed(&old, "completions") && spec.value["completions"] != spec.value["parallelism"] {
        spec.get("completions").invalid("can change only together with parallelism, to the same number");
    }
    let (template, old_template) = (spec.get("template"), old.get("template"));
    let is_movable = old.is_true("suspend") && !old_job.has("status.startTime");
    if !is_movable
        || template.changed_beyond(&old_template, PLACEMENT)
        || super::placement::among_pods(&template.get("spec"))
            != super::placement::among_pods(&old_template.get("spec"))
    {
        spec.immutable(&old, "template");
    }
}

/// What a Job shares with a CronJob's template.
fn job_spec(spec: &At) {
    spec.not_negative(
        "parallelism completions activeDeadlineSeconds backoffLimit ttlSecondsAfterFinished backoffLimitPerIndex \
         maxFailedIndexes",
    );
    if spec.has("maxFailedIndexes") {
        spec.require("backoffLimitPerIndex");
    }
    spec.get("managedBy").optional_as(domain_path);
    spec.get("managedBy").max_length(63);
    let is_known_mode = spec.get("completionMode").one_of("NonIndexed Indexed");
    if is_indexed(spec) {
        indexes(spec);
        spec.given("successPolicy", &mut |policy| success_policy(policy, spec.get("completions").int()));
    } else {
        let names = if is_known_mode { "successPolicy backoffLimitPerIndex maxFailedIndexes" } else { "successPolicy" };
        for name in names.split(' ') {
            spec.given(name, &mut |field| field.invalid("needs completionMode Indexed"));
        }
    }
    let has_policy = spec.has("podFailurePolicy");
    spec.get("podReplacementPolicy").one_of(if has_policy { "Failed" } else { "TerminatingOrFailed Failed" });
    failure_policy(spec);
    pod::template(&spec.get("template"));
    spec.get("template.spec.restartPolicy").one_of(if has_policy { "Never" } else { "OnFailure Never" });
}

fn indexes(spec: &At) {
    let (completions, parallelism) = (spec.get("completions"), spec.get("parallelism"));
    let failures = spec.get("maxFailedIndexes");
    parallelism.between(0, MAX_INDEXES);
    failures.between(0, MAX_INDEXES);
    if completions.required() {
        failures.between(0, completions.int());
    }
    if completions.int() > MAX_INDEXES && spec.has("backoffLimitPerIndex") {
        failures.required();
        failures.between(0, MAX_OPEN_INDEXES);
        parallelism.between(0, MAX_OPEN_INDEXES);
    }
}

fn failure_policy(spec: &At) {
    let mut containers = Seen::new();
    container::each(&spec.get("template.spec"), &mut |container| _ = containers.insert(container.text("name").into()));
    spec.get("podFailurePolicy.rules").at_most(20);
    spec.each("podFailurePolicy.rules", &mut |rule| {
        let action = rule.get("action");
        action.required_one_of("Count FailIndex FailJob Ignore");
        if action.str() == "FailIndex" && !spec.has("backoffLimitPerIndex") {
            action.invalid("needs backoffLimitPerIndex");
        }
        if rule.count("onExitCodes onPodConditions") != 1 {
            rule.invalid("give exactly one of onExitCodes and onPodConditions");
        }
        rule.given("onExitCodes", &mut |codes| exit_codes(codes, &containers));
        rule.get("onPodConditions").at_most(20);
        rule.each("onPodConditions", &mut |condition| {
            condition.get("type").must_be(qualified_name);
            condition.get("status").required_one_of("True False Unknown");
        });
    });
}

fn exit_codes(codes: &At, containers: &Seen) {
    codes.get("operator").required_one_of("In NotIn");
    codes.given("containerName", &mut |name| {
        if !containers.contains(name.str()) {
            name.invalid("the template has no container of this name");
        }
    });
    let (values, mut seen) = (codes.get("values"), Seen::new());
    values.required();
    values.at_most(255);
    codes.each("values", &mut |code| {
        if code.int() == 0 && codes.text("operator") == "In" {
            code.invalid("0 is not a failure");
        }
        code.holding(&code.int().to_string().into()).unique(&mut seen);
    });
    if !values.list().is_sorted_by_key(|code| code.as_i64()) {
        values.invalid("must be in rising order");
    }
}

fn success_policy(policy: &At, completions: i64) {
    policy.require("rules");
    policy.get("rules").at_most(20);
    policy.each("rules", &mut |rule| {
        if rule.count("succeededIndexes succeededCount") == 0 {
            rule.missing("give succeededIndexes or succeededCount");
        }
        let mut most = completions;
        rule.given("succeededIndexes", &mut |indexes| {
            indexes.max_length(64 << 10);
            most = count_indexes(indexes.str(), completions).unwrap_or_else(|| {
                indexes.invalid("must be rising indexes and ranges below completions, as in 1,3-5");
                0
            });
        });
        rule.get("succeededCount").between(0, most);
    });
}

fn count_indexes(text: &str, completions: i64) -> Option<i64> {
    let (mut count, mut next) = (0, 0);
    for range in text.split(',').filter(|_| !text.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (i64, i64) = (first.parse().ok()?, last.parse().ok()?);
        if first < next || last >= completions || (range.contains('-') && first >= last) {
            return None;
        }
        (count, next) = (count + (last - first + 1), last + 1);
    }
    Some(count)
}

pub fn cron_job(object: &At, old: Option<&At>) {
    let (spec, name) = (object.get("spec"), object.get("metadata.name"));
    if old.is_none() && name.str().len() > 52 {
        name.invalid("must be at most 52 characters, which leaves room for the names of its Jobs");
    }
    let schedule = spec.get("schedule");
    if schedule.str().contains("TZ") {
        schedule.invalid("cannot use TZ or CRON_TZ. Set timeZone");
    } else if schedule.required()
        && let Err(why) = Schedule::parse(schedule.str())
    {
        schedule.invalid(&format!("{:.200}", why.to_string()));
    }
    spec.get("timeZone").optional_as(time_zone);
    spec.not_negative("startingDeadlineSeconds successfulJobsHistoryLimit failedJobsHistoryLimit");
    spec.get("concurrencyPolicy").one_of("Allow Forbid Replace");
    let job = spec.get("jobTemplate.spec");
    job_spec(&job);
    job.given("selector", &mut |selector| selector.invalid("is generated for each Job"));
    if job.is_true("manualSelector") {
        job.get("manualSelector").invalid("cannot be true in a CronJob");
    }
}
