//! A DaemonSet's ControllerRevisions, in the form that `kubectl rollout history` and `undo` read.

use std::rc::Rc;

use serde_json::Value;

use super::HASH_LABEL;
use crate::api::{Failure, REVISIONS, Reply};
use crate::control::workload::template::{essence, hash, nested, put, revision_name, set_label};
use crate::control::workload::{Turn, is_owned_by, rising};
use crate::model::{Object, ToJson};

pub struct History {
    /// The label of pods that have today's template.
    pub hash: String,
    /// The other revisions, the oldest first.
    pub old: Vec<Rc<Object>>,
}

pub fn hash_of(object: &Object) -> &str {
    object.metadata.labels.get(HASH_LABEL).map_or("", String::as_str)
}

/// Makes the set's template its newest revision. Gives `None` if another holds the name that it would get.
pub async fn record(turn: &Turn, collisions: Option<i64>) -> Reply<Option<History>> {
    let (me, template) = (&turn.owner.metadata, &turn.value["spec"]["template"]);
    let wanted = essence(template, HASH_LABEL);
    let is_current =
        |revision: &Object| essence(&revision.to_value()["data"]["spec"]["template"], HASH_LABEL) == wanted;
    let number = |revision: &Object| revision.to_value()["revision"].as_i64().unwrap_or(0);
    let mut old = rising(&turn.children(&REVISIONS), &|revision| number(revision));
    let current = old.iter().rposition(|revision| is_current(revision)).map(|index| old.remove(index));
    let next = old.last().map_or(0, |revision| number(revision)).saturating_add(1);
    if let Some(current) = current {
        if number(&current) < next && !turn.is_terminating() {
            turn.patch(&REVISIONS, &current, nested(&["revision"], next.into())).await?;
        }
        return Ok(Some(History { hash: hash_of(&current).into(), old }));
    }
    let hash = hash(template, collisions);
    let name = revision_name(&me.name, &hash);
    if !turn.is_terminating() {
        match turn.api().create(&REVISIONS.within(&me.namespace), &revision(turn, &name, &hash, next)).await {
            // Usually the cache has yet to show the one that the last sync made.
            Err(Failure { code: Failure::CONFLICT, .. }) => {
                let holder = turn.api().get(&REVISIONS.named(&me.namespace, &name)).await?;
                if !is_current(&holder) || !is_owned_by(&holder.metadata, &me.uid) {
                    return Ok(None);
                }
            }
            reply => drop(reply?),
        }
    }
    Ok(Some(History { hash, old }))
}

fn revision(turn: &Turn, name: &str, hash: &str, number: i64) -> Value {
    let template = &turn.value["spec"]["template"];
    let mut revision = nested(&["data", "spec", "template"], template.clone());
    put(&mut revision, &["data", "spec", "template", "$patch"], "replace".into());
    put(&mut revision, &["revision"], number.into());
    put(&mut revision, &["metadata", "name"], name.into());
    put(&mut revision, &["metadata", "annotations"], turn.owner.metadata.annotations.to_value());
    put(&mut revision, &["metadata", "labels"], template["metadata"]["labels"].clone());
    set_label(&mut revision, HASH_LABEL, hash);
    turn.own(&REVISIONS, &mut revision);
    revision
}
