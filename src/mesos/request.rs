//! A call to the Kubernetes API as data, so that a state machine can ask for one.

use serde_json::Value;

use crate::api::{Address, Api, PODS, Reply};
use crate::model::{Object, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    Create,
    Patch,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub verb: Verb,
    pub at: Address,
    pub body: Value,
}

pub fn address_of(pod: &Pod) -> Address {
    PODS.named(&pod.metadata.namespace, &pod.metadata.name)
}

impl Request {
    pub fn get(at: Address) -> Self {
        Self { verb: Verb::Get, at, body: Value::Null }
    }

    /// The uid keeps it from reaching another pod that has since taken the name.
    pub fn delete(at: Address, uid: &str, grace_seconds: Option<i64>) -> Self {
        let body = object! {"gracePeriodSeconds": grace_seconds, "preconditions": object! {"uid": uid}};
        Self { verb: Verb::Delete, at, body }
    }

    /// Gives the server's answer, unless it was a deletion.
    pub async fn send(&self, api: &dyn Api) -> Reply<Option<Object>> {
        let answer = match self.verb {
            Verb::Get => api.get(&self.at),
            Verb::Create => api.create(&self.at, &self.body),
            Verb::Patch => api.patch(&self.at, &self.body),
            Verb::Delete => return api.delete(&self.at, &self.body).await.map(|()| None),
        };
        answer.await.map(Some)
    }
}
