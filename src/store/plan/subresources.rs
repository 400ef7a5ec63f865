//! The `scale` and `token` subresources, whose bodies are of kinds of their own.

use serde_json::Value;

use super::{Planner, Says};
use crate::api::{NAMESPACES, Reply, Resource};
use crate::model::{FromJson, LabelSelector, defaults, validate};
use crate::store::{refuse, tree};
use crate::sys::clock::Timestamp;
use crate::sys::{hex, random_u64};

static SCALE: Resource = Resource { api_version: "autoscaling/v1", kind: "Scale", plural: "scales" };
static TOKEN: Resource = Resource { api_version: "authentication.k8s.io/v1", kind: "TokenRequest", plural: "" };

pub fn scale_of(object: &Value) -> Value {
    let mut scale = tree::parse(r#"{"apiVersion":"autoscaling/v1","kind":"Scale","spec":{},"status":{"replicas":0}}"#);
    tree::copy(
        &mut scale,
        object,
        "metadata.name metadata.namespace metadata.uid metadata.resourceVersion metadata.creationTimestamp",
    );
    for path in ["spec.replicas", "status.replicas"] {
        if tree::get(object, path).as_i64().is_some_and(|replicas| replicas != 0) {
            tree::copy(&mut scale, object, path);
        }
    }
    let selector = LabelSelector::read(&object["spec"]["selector"]).unwrap_or_default();
    tree::set_text(&mut scale, "status.selector", &selector.to_string());
    scale
}

fn check(resource: &Resource, name: &str, body: &Value) -> Reply<()> {
    let errors = validate::object(body);
    if errors.is_empty() { Ok(()) } else { Err(refuse::invalid(resource, name, &errors)) }
}

impl Planner<'_> {
    pub(super) fn scale(&mut self) -> Reply<()> {
        self.load()?;
        let scale = self.proposed(&SCALE, scale_of(&self.plan.before))?;
        self.require(&scale["metadata"], &["uid", "resourceVersion"])?;
        let replicas = scale["spec"]["replicas"].as_i64().unwrap_or(0);
        check(&SCALE, &self.name, &scale)?;
        let mut new = self.plan.after.take();
        tree::set(&mut new, "spec.replicas", replicas.into());
        self.plan.says = Says::Scale;
        self.revise(new, "")
    }

    /// The token is kept nowhere, so nothing can ever accept it. Programs only expect to find one.
    pub(super) fn token(&mut self, body: &Value) -> Reply<()> {
        let mut request = self.decode(&TOKEN, body.clone())?;
        // A pod may start before its namespace has been given the default account.
        if self.name != "default" || self.state.find(&NAMESPACES, &format!("/{}", self.request.at.namespace)).is_none()
        {
            self.load()?;
        }
        defaults::apply(&mut request);
        let seconds = request["spec"]["expirationSeconds"].as_i64().unwrap_or(0);
        check(&TOKEN, &self.name, &request)?;
        if !tree::has(&request, "spec.audiences") {
            tree::push(&mut request, "spec.audiences", "https://kubernetes.default.svc".into());
        }
        tree::set_text(&mut request, "metadata.name", &self.name);
        tree::set_text(&mut request, "status.token", &hex([(); 4].map(|()| random_u64().to_le_bytes()).as_flattened()));
        let expiry = Timestamp::from_seconds(self.now.seconds.saturating_add(seconds));
        tree::set_text(&mut request, "status.expirationTimestamp", &expiry.to_string());
        self.plan.says = Says::This(request);
        Ok(())
    }
}
