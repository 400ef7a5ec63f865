//! A changed object: what the writer may not touch, validation, and the generation.

use serde_json::Value;

use super::create::{TEMPLATE_GENERATION, template_generation};
use super::{Planner, annotations, delete, normalise, pods};
use crate::api::{self, Reply};
use crate::model::{FromJson, PodStatus, defaults, gates, validate};
use crate::store::{ERASE, Write, refuse, tree};

impl Planner<'_> {
    pub(super) fn update(&mut self) -> Reply<()> {
        let (is_put, part) = (matches!(self.request.write, Write::Replace(_)), self.request.at.subresource);
        let found = self.load();
        if !is_put {
            found.clone()?;
        }
        let current = self.plan.after.take();
        let mut new = self.proposed(self.resource(), current)?;
        if found.is_err() && part.is_empty() && (self.is(&api::SERVICES) || self.is(&api::EVENTS)) {
            self.plan.code = 201;
            tree::take(&mut new, "metadata.resourceVersion");
            return self.create(new);
        }
        found?;
        // A patch that names another uid is not stale but invalid.
        self.require(&new["metadata"], if is_put { &["uid", "resourceVersion"] } else { &["resourceVersion"] })?;
        self.revise(new, part)
    }

    /// Takes from `new` what a write to `part` may change.
    pub(super) fn revise(&mut self, mut new: Value, part: &str) -> Reply<()> {
        let (old, kind) = (&self.plan.before, self.resource().kind);
        keep_identity(&mut new, old);
        if part == "status" {
            tree::copy(&mut new, old, if kind == "Deployment" { "spec metadata.labels" } else { "spec" });
            if kind == "Pod" {
                pods::settle_status(&mut new, old);
            }
        } else {
            tree::copy(&mut new, old, if kind == "Namespace" && part.is_empty() { "status spec" } else { "status" });
            defaults::apply_to_update(&mut new, old);
            gates::drop_disabled(&mut new);
            if !part.is_empty() {
                let changed = std::mem::replace(&mut new, old.clone());
                tree::copy(
                    &mut new,
                    &changed,
                    if part == "finalize" { "spec.finalizers" } else { "spec.ephemeralContainers" },
                );
            } else if old["spec"]["type"] == "LoadBalancer" && new["spec"]["type"] != "LoadBalancer" {
                tree::set(&mut new, "status.loadBalancer", tree::parse("{}"));
            }
        }
        if kind == "DaemonSet" {
            let step = i64::from(new["spec"]["template"] != old["spec"]["template"]);
            let generation = template_generation(old).saturating_add(step);
            *tree::child(annotations(&mut new), TEMPLATE_GENERATION) = generation.to_string().into();
        }
        normalise(&mut new);
        self.judge(&match part {
            _ if new == *old => Vec::new(),
            "status" => validate::status(&new, old),
            "ephemeralcontainers" => validate::ephemeral_containers(&new, old),
            _ => validate::update(&new, old),
        })?;
        // Kubernetes stores any text as a phase, but the controllers here could then no longer read the pod.
        if kind == "Pod"
            && part == "status"
            && let Err(error) = PodStatus::read(&new["status"])
        {
            return Err(refuse::invalid_field(
                self.resource(),
                &self.name,
                "status",
                &format!("Invalid value: {error}"),
            ));
        }
        self.plan.after = new;
        if kind == "Service" && part.is_empty() {
            self.allocate()?;
        }
        let (old, new) = (&self.plan.before, &mut self.plan.after);
        if self.plan.kind.generation.split_ascii_whitespace().any(|path| tree::get(new, path) != tree::get(old, path))
            && part != "status"
        {
            next_generation(new);
        }
        self.plan.removes = delete::is_due(new);
        Ok(())
    }
}

pub fn next_generation(object: &mut Value) {
    let generation = object["metadata"]["generation"].as_i64().map(|generation| generation.saturating_add(1));
    tree::set(object, "metadata.generation", generation.into());
}

/// Restores the metadata that is the store's own. An attempt on the uid or on the deletion is left for validation.
fn keep_identity(new: &mut Value, old: &Value) {
    for path in ["metadata.uid", "metadata.deletionGracePeriodSeconds"] {
        if !tree::has(new, path) {
            tree::copy(new, old, path);
        }
    }
    if tree::has(old, "metadata.deletionTimestamp") {
        tree::copy(new, old, "metadata.deletionTimestamp");
    }
    tree::copy(new, old, "metadata.creationTimestamp metadata.generation metadata.resourceVersion");
    tree::copy(new, old, &format!("metadata.annotations.{ERASE}"));
}
