//! Deletion: at once, or after a grace period and the finalizers.

use serde_json::Value;

use super::update::next_generation;
use super::{Origin, Planner, Says, annotations, success};
use crate::api::{self, Reply, Resource};
use crate::manifest;
use crate::store::{ERASE, refuse, state, tree};
use crate::sys::clock::Timestamp;

static OPTIONS: Resource = Resource { api_version: "meta.k8s.io/v1", kind: "DeleteOptions", plural: "" };

const DEADLINE: &str = "metadata.deletionTimestamp";
const GRACE: &str = "metadata.deletionGracePeriodSeconds";
const FINALIZERS: &str = "metadata.finalizers";

/// Whether the object has been deleted, and nothing holds it any longer.
pub fn is_due(object: &Value) -> bool {
    tree::has(object, DEADLINE)
        && tree::get(object, GRACE).as_i64().unwrap_or(0) == 0
        && tree::items(object, FINALIZERS).is_empty()
        && tree::items(object, "spec.finalizers").is_empty()
}

impl Planner<'_> {
    pub(super) fn delete(&mut self, how: &Value) -> Reply<()> {
        let how = read_options(how)?;
        let policy = policy(&how)?;
        self.plan.dry_run |= !tree::items(&how, "dryRun").is_empty();
        if self.is(&api::NAMESPACES) && matches!(self.name.as_str(), "default" | "kube-public" | "kube-system") {
            return Err(self.forbidden("this namespace may not be deleted"));
        }
        self.load()?;
        self.require(&how["preconditions"], &["uid", "resourceVersion"])?;

        let (kind, object) = (self.resource().kind, &mut self.plan.after);
        let asked = how["gracePeriodSeconds"].as_i64().map(|seconds| if seconds < 0 { 1 } else { seconds });
        match (Timestamp::parse(tree::text(object, DEADLINE)), tree::get(object, GRACE).as_i64().unwrap_or(0)) {
            (None, _) => {
                let is_running = kind == "Pod" && tree::has(object, "spec.nodeName") && !state::is_finished(object);
                let grace = asked.or(object["spec"]["terminationGracePeriodSeconds"].as_i64()).filter(|_| is_running);
                set_deadline(object, self.now.seconds, grace.unwrap_or(0).max(0));
                next_generation(object);
            }
            (Some(_), 0) => {}
            (Some(deadline), granted) => match asked.filter(|asked| *asked < granted) {
                Some(shorter) => set_deadline(object, deadline.seconds.saturating_sub(granted).max(0), shorter),
                None => return Ok(()),
            },
        }
        match policy {
            _ if kind == "Event" => {}
            Some(finalizer) => hand_to_collector(object, finalizer),
            None if kind == "Job" && !tree::has(&self.plan.before, DEADLINE) => {
                if !tree::items(object, FINALIZERS).contains(&"foregroundDeletion".into()) {
                    hand_to_collector(object, "orphan");
                }
                let warning = "child pods are preserved by default when jobs are deleted; set \
                               propagationPolicy=Background to remove them";
                self.plan.warnings.push(warning.into());
            }
            None => {}
        }
        if kind == "Namespace" {
            tree::take(object, GRACE);
            tree::set_text(object, "status.phase", "Terminating");
        }
        self.plan.removes = is_due(object);
        if self.plan.removes && kind != "Pod" {
            object.clone_from(&self.plan.before);
        }
        if kind == "PersistentVolumeClaim" && self.request.origin == Origin::Client {
            *tree::child(annotations(object), ERASE) = "true".into();
        }
        let shows_object =
            matches!(kind, "Pod" | "Service" | "ServiceAccount" | "PersistentVolume" | "PersistentVolumeClaim");
        if self.plan.removes && !shows_object {
            let mut status = success();
            tree::set(&mut status, "details", refuse::details(self.plan.kind.resource, &self.name));
            tree::set_text(&mut status, "details.uid", tree::text(object, "metadata.uid"));
            self.plan.says = Says::This(status);
        } else if !self.plan.removes && how["orphanDependents"] == false {
            self.plan.code = 202;
        }
        Ok(())
    }
}

fn read_options(how: &Value) -> Reply<Value> {
    let malformed = |why: &str| refuse::bad_request(format!("the body is not a DeleteOptions: {why}"));
    if !(how.is_null() || how.is_object()) || !matches!(tree::text(how, "kind"), "" | "DeleteOptions") {
        return Err(malformed("it is of another kind"));
    }
    let mut how = how.clone();
    tree::set_text(&mut how, "apiVersion", "v1");
    tree::set_text(&mut how, "kind", OPTIONS.kind);
    manifest::check_fields(&mut how).wrong.map_or(Ok(how), |why| Err(malformed(&why)))
}

/// The finalizer that the options ask for, if they state a policy. It is empty for deletion in the background.
fn policy(how: &Value) -> Reply<Option<&'static str>> {
    let invalid = |field, why| Err(refuse::invalid_field(&OPTIONS, "", field, why));
    if tree::items(how, "dryRun").iter().any(|stage| stage != "All") {
        return invalid("dryRun", "Unsupported value: supported values: \"All\"");
    }
    match (how["propagationPolicy"].as_str(), how["orphanDependents"].as_bool()) {
        (None, None) => Ok(None),
        (Some("Orphan"), None) | (None, Some(true)) => Ok(Some("orphan")),
        (Some("Foreground"), None) => Ok(Some("foregroundDeletion")),
        (Some("Background"), None) | (None, Some(false)) => Ok(Some("")),
        (Some(_), Some(_)) => invalid("propagationPolicy", "Invalid value: it and orphanDependents cannot both be set"),
        (Some(_), None) => invalid(
            "propagationPolicy",
            "Unsupported value: supported values: \"Foreground\", \"Background\", \"Orphan\"",
        ),
    }
}

fn set_deadline(object: &mut Value, from: i64, grace: i64) {
    let deadline = Timestamp::from_seconds(from.saturating_add(grace));
    tree::set_text(object, DEADLINE, &deadline.to_string());
    tree::set(object, GRACE, grace.into());
}

/// Leaves `wanted` as the only one of the collector's finalizers.
fn hand_to_collector(object: &mut Value, wanted: &str) {
    let mut finalizers = tree::into_items(&mut tree::take(object, FINALIZERS));
    finalizers.retain(|held| held == wanted || !(held == "orphan" || held == "foregroundDeletion"));
    if !wanted.is_empty() && !finalizers.contains(&wanted.into()) {
        finalizers.push(wanted.into());
    }
    tree::set(object, FINALIZERS, finalizers.into());
}
