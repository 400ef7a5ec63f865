//! Hands the server's answers to `Kept`, and answers from it when the server gives no verdict.

use std::rc::Rc;

use serde_json::Value;
use smol::future::FutureExt;

use super::Objects;
use crate::api::{Failure, Reply};
use crate::model::{FromJson, Pod, Service, ToJson};
use crate::node::kept::{Kept, Need, needs};
use crate::sys::task::Boxed;

impl Objects {
    pub fn kept(&self) -> Option<&Rc<Kept>> {
        self.shared.kept.as_ref()
    }

    /// The same objects, for a caller that has an answer at least as new as the kept one.
    pub fn only_fresh(&self) -> Self {
        Self { shared: self.shared.clone(), may_recall: false }
    }

    /// Writes what waits to be kept.
    pub async fn flush(&self) {
        if let Some(kept) = self.kept() {
            kept.flush().await;
        }
    }

    /// Spares a silent server the request, for which the caller would only wait. A refusal erases the kept copy.
    pub(super) async fn unless_silent(&self, need: Need<'_>, request: Boxed<'_, Reply<Value>>) -> Reply<Value> {
        let Some(kept) = self.kept() else { return request.await };
        let silence = async {
            kept.silence().await;
            Err(Failure::new(0, "the API server does not answer"))
        };
        let reply = silence.or(request).await;
        if reply.as_ref().is_err_and(Failure::is_refusal) {
            kept.forget(need);
        }
        reply
    }

    pub(super) fn keep(&self, need: Need, value: &Value) {
        if let Some(kept) = self.kept() {
            kept.put(need, value);
        }
    }

    /// The kept answer in place of a failure, unless that is the server's verdict.
    pub(super) async fn recall(&self, need: Need<'_>, failure: Failure) -> Reply<Value> {
        match self.kept().filter(|_| self.may_recall && !failure.is_refusal()) {
            Some(kept) => Box::pin(kept.get(need)).await.ok_or(failure),
            None => Err(failure),
        }
    }

    pub fn keep_links(&self, need: Need) {
        if let (Need::Links(namespace), Some(kept), true) = (need, self.kept(), self.shared.services.is_listed()) {
            kept.put(need, &self.shared.services.visible_in(namespace).to_value());
        }
    }

    /// Ends only if this agent started with no server, and has had no list of the Services since.
    pub(super) async fn recall_links(&self, pod: &Pod) -> Vec<Service> {
        if let Some(kept) = self.kept() {
            kept.was_silent().await;
            if let Some(Ok(services)) = kept.get(Need::links(pod)).await.as_ref().map(Vec::read) {
                return services;
            }
        }
        std::future::pending().await
    }

    /// What fails is asked for again at the next review.
    pub async fn fetch_unkept(&self, pod: &Pod) {
        for need in needs(pod) {
            match need {
                _ if self.kept().is_none_or(|kept| kept.has(need)) => {}
                Need::Data(resource, _, name) => drop(self.data(pod, resource, name).await),
                Need::Token(_, audience, seconds) => drop(self.token(pod, audience, seconds, true).await),
                Need::Claim(_, name) => drop(self.claim(pod, name).await),
                Need::Node | Need::Pod(_) | Need::Links(_) | Need::Routes(_) => {}
            }
        }
    }
}
