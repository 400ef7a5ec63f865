//! Creates an object whose namespace nobody may have declared.

use serde_json::{Value, json};

use super::{Address, Api, Failure, NAMESPACES, Reply};
use crate::model::Object;

/// For manifests on the node itself, which need no Namespace beside them.
pub async fn create_with_namespace(api: &dyn Api, at: &Address, object: &Value) -> Reply<Object> {
    match api.create(at, object).await {
        Err(Failure { code: Failure::NOT_FOUND, .. }) if !at.namespace.is_empty() => {}
        reply => return reply,
    }
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": at.namespace.as_str()}});
    match api.create(&NAMESPACES.all(), &namespace).await {
        Err(failure) if failure.code != Failure::CONFLICT => Err(failure),
        _ => api.create(at, object).await,
    }
}
