//! Chooses what a Deployment rolls towards while its edit is being prepared, is on trial, or has failed.

use serde_json::Value;

use super::plan::Spec;
use super::{HASH_LABEL, Revision};
use crate::api::PODS;
use crate::control::workload::editor::{Preparation, Ruling, Sight, Stage};
use crate::control::workload::template::{essence, hash, instance};
use crate::control::workload::{Member, Turn, is_owned_by};
use crate::model::{MANIFEST_LABEL, rollback};

#[derive(Default)]
pub struct Course {
    /// The template to roll towards in place of the Deployment's own.
    pub detour: Option<Value>,
    /// What to tell of a rollback that is in force.
    pub rollback: Option<String>,
    pub spares_old_pods: bool,
    pub withholds_new_pods: bool,
    /// An old ReplicaSet may be needed again.
    pub has_fallback: bool,
}

/// `name` is that of the set that has, or will have, the Deployment's template.
pub async fn course(turn: &Turn, spec: &Spec, sets: &[Revision], name: &str) -> Course {
    let is_idle = spec.paused || spec.replicas == 0 || turn.is_terminating();
    let mut ruling = review(turn, spec, sets, name, if is_idle { Stage::Suspended } else { Stage::Preparing }).await;
    let has_fallback = ruling.fallback.is_some();
    let is_guarded = has_fallback && ruling.is_untried;
    // One new pod that serves shows that the edit can start.
    let is_proven = sets.iter().any(|set| set.is_new && set.status.available_replicas > 0);
    let endangers = !is_proven && sets.iter().any(|set| !set.is_new && set.spec.replicas > 0);
    let is_needed = !is_idle && ruling.failure.is_empty() && (endangers || is_guarded);
    let preparation = turn.prepare(is_needed.then(|| instance(&turn.value["spec"]["template"], "")));
    if preparation == Preparation::Done && ruling.is_untried && !is_idle {
        ruling = review(turn, spec, sets, name, Stage::Running).await;
    }
    let rollback = (!ruling.failure.is_empty()).then(|| ruling.explain());
    let Ruling { fallback, again, .. } = ruling;
    again.into_iter().for_each(|at| _ = turn.timers.has_come(at));
    // What runs while this edit is stuck may be an earlier edit that never passed its trial.
    let goes_back = rollback.is_some() || (is_guarded && preparation == Preparation::Failing);
    let detour = fallback.filter(|_| goes_back).and_then(|text| serde_json::from_str(&text).ok());
    let spares_old_pods = preparation != Preparation::Done && detour.is_none();
    // No pod may start before its trial is on record.
    let withholds_new_pods = spares_old_pods && (is_guarded || !spec.is_rolling());
    Course { detour, rollback, spares_old_pods, withholds_new_pods, has_fallback }
}

async fn review(turn: &Turn, spec: &Spec, sets: &[Revision], name: &str, stage: Stage) -> Ruling {
    let (me, template) = (&turn.owner.metadata, &turn.value["spec"]["template"]);
    let Some(editor) = turn.editor() else { return Ruling::default() };
    let Some(limit) = rollback::limit(me) else { return editor.review(&turn.owner, None).await };
    let version_of = |template: &Value| hash(&essence(template, HASH_LABEL), None);
    let mark = me.labels.get(MANIFEST_LABEL).map_or("", String::as_str);
    let incumbent = || {
        let serves = |set: &&Revision| !set.is_new && (1..=set.status.available_replicas).contains(&set.spec.replicas);
        let template = sets.iter().find(serves)?.object.to_value()["spec"]["template"].take();
        Some((version_of(&template), template.to_string()))
    };
    let restarts = |set: &Revision| {
        let pods = turn.cache(&PODS).within(&me.namespace).into_iter();
        let own = pods.filter(|pod| is_owned_by(&pod.metadata, &set.object.metadata.uid));
        own.map(|pod| Member::new(pod).restarts).sum()
    };
    let is_ready = |set: &&Revision| set.is_new && set.status.available_replicas >= spec.replicas;
    let sight = Sight {
        version: &version_of(template),
        edition: &format!("{} {} {mark}", hash(template, None), limit.as_secs()),
        set: &format!("{}/{name}", me.namespace),
        spec: &|| template.to_string(),
        incumbent: &incumbent,
        limit,
        stage,
        ready: sets.last().filter(is_ready).map(restarts),
    };
    editor.review(&turn.owner, Some(sight)).await
}
