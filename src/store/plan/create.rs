//! A new object: its name, identity, first status and admission.

use serde_json::Value;

use super::{Origin, Planner, annotations};
use crate::api::{self, Reply};
use crate::model::{defaults, gates, validate};
use crate::store::{refuse, state, tree};
use crate::sys::{hex, random_u64};

pub const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
/// With its suffix, a generated name fits in a label.
const MAX_PREFIX_BYTES: usize = 58;

/// Five characters that spell no word.
pub fn suffix() -> String {
    const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
    random_u64().to_le_bytes().iter().take(5).map(|byte| char::from(ALPHABET[usize::from(byte % 27)])).collect()
}

/// A version 4 UUID.
fn new_uid() -> String {
    let high = hex(&(random_u64() & !0xf000 | 0x4000).to_be_bytes());
    let low = hex(&(random_u64() >> 2 | 1 << 63).to_be_bytes());
    [&high[..8], &high[8..12], &high[12..], &low[..4], &low[4..]].join("-")
}

impl Planner<'_> {
    pub(super) fn create(&mut self, mut new: Value) -> Reply<()> {
        defaults::apply(&mut new);
        self.name = self.choose_name(&new);
        self.check_namespace()?;
        if !tree::take(&mut new, "metadata.resourceVersion").is_null() && self.request.origin == Origin::Client {
            return Err(refuse::bad_request("resourceVersion should not be set on objects to be created".into()));
        }
        tree::copy(&mut new, &Value::Null, "metadata.deletionTimestamp metadata.deletionGracePeriodSeconds");
        tree::set_text(&mut new, "metadata.name", &self.name);
        tree::set_text(&mut new, "metadata.uid", &new_uid());
        tree::set_text(&mut new, "metadata.creationTimestamp", &self.now.to_string());
        if !self.plan.kind.generation.is_empty() {
            tree::set(&mut new, "metadata.generation", 1.into());
        }
        // A node registers with its status.
        if !(self.is(&api::NODES) && tree::has(&new, "status")) {
            tree::set(&mut new, "status", tree::parse(self.plan.kind.first_status));
        }
        defaults::identify(&mut new);
        gates::drop_disabled(&mut new);
        self.plan.after = new;
        self.admit()?;
        self.judge(&validate::object(&self.plan.after))?;
        if self.is(&api::SERVICES) {
            self.allocate()?;
        }
        match self.find(self.resource(), &self.name) {
            Some(old) => {
                Err(refuse::exists(self.resource(), &self.name, tree::has(&old, "metadata.deletionTimestamp")))
            }
            None => Ok(()),
        }
    }

    fn choose_name(&self, new: &Value) -> String {
        let (name, prefix) = (tree::text(new, "metadata.name"), tree::text(new, "metadata.generateName"));
        if !name.is_empty() || prefix.is_empty() {
            return name.into();
        }
        let prefix = prefix.get(..prefix.floor_char_boundary(MAX_PREFIX_BYTES)).unwrap_or(prefix);
        // There are a thousand times more suffixes than the store has room for objects.
        loop {
            let name = format!("{prefix}{}", suffix());
            if self.find(self.resource(), &name).is_none() {
                return name;
            }
        }
    }

    fn check_namespace(&self) -> Reply<()> {
        let name = &self.request.at.namespace;
        match self.state.find(&api::NAMESPACES, &state::key("", name)) {
            _ if !self.plan.kind.namespaced => Ok(()),
            None => Err(refuse::not_found(&api::NAMESPACES, name)),
            Some(namespace) if tree::has(&namespace, "metadata.deletionTimestamp") => {
                let why = format!("unable to create new content in namespace {name} because it is being terminated");
                Err(refuse::with_cause(self.forbidden(&why), "NamespaceTerminating", "metadata.namespace", &why))
            }
            Some(_) => Ok(()),
        }
    }

    fn admit(&mut self) -> Reply<()> {
        let (kind, new) = (self.plan.kind.resource.kind, &mut self.plan.after);
        let mut protect = |finalizer: &str| {
            if !tree::items(new, "metadata.finalizers").iter().any(|held| held == finalizer) {
                tree::push(new, "metadata.finalizers", finalizer.into());
            }
        };
        match kind {
            "PersistentVolumeClaim" => protect("kubernetes.io/pvc-protection"),
            "PersistentVolume" => {
                protect("kubernetes.io/pv-protection");
                tree::set_text(new, "status.lastPhaseTransitionTime", &self.now.to_string());
            }
            "DaemonSet" if template_generation(new) < 1 => {
                *tree::child(annotations(new), TEMPLATE_GENERATION) = "1".into()
            }
            "Pod" => return self.admit_pod(),
            _ => {}
        }
        Ok(())
    }
}

pub fn template_generation(daemon_set: &Value) -> i64 {
    daemon_set["metadata"]["annotations"][TEMPLATE_GENERATION].as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}
