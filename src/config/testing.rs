//! Fixtures shared by this module's tests.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Batch, Config, Message};
use crate::api::events::Recorder;
use crate::model::Pod;
use crate::sys::clock::timeout;

pub fn pod(name: &str, edit: impl FnOnce(&mut Value)) -> Arc<Pod> {
    let mut value = json!({
        "metadata": {"name": name, "namespace": "default", "uid": format!("uid-{name}")},
        "spec": {"containers": [{"name": "main", "image": "one"}]},
    });
    edit(&mut value);
    Arc::new(Pod::from_value(&value).unwrap())
}

pub fn manifest(name: &str, image: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n  - name: main\n    image: {image}\n"
    )
}

/// `Remove file [a]; Add file [b c]`.
pub fn show(messages: &[Message]) -> String {
    let one = |message: &Message| {
        let names: Vec<_> = message.pods.iter().map(|pod| pod.metadata.name.as_str()).collect();
        format!("{:?} {} [{}]", message.op, message.source, names.join(" "))
    };
    messages.iter().map(one).collect::<Vec<_>>().join("; ")
}

pub async fn next(config: &Config) -> Batch {
    timeout(Duration::from_secs(15), config.next()).await.expect("no batch came")
}

/// One line for each time that an event occurred.
pub fn warnings(events: &Recorder) -> Vec<String> {
    let lines = |event: &Value| {
        assert_eq!(event["type"], "Warning");
        let line = format!("{}: {}", event["reason"].as_str().unwrap(), event["message"].as_str().unwrap());
        vec![line; usize::try_from(event["count"].as_u64().unwrap()).unwrap()]
    };
    events.list().iter().flat_map(lines).collect()
}
