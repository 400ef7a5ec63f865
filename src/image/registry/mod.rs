//! Pulls an image from its registry or a mirror, by the OCI distribution protocol. Everything here blocks.

mod client;
mod docker_config;
mod download;
mod retry;
mod session;
#[cfg(test)]
mod tests;
pub(super) mod wire;

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering;

use client::Ask;
pub use client::Quiet;
use session::Session;

use super::assemble::{self, Document, Source};
use super::credentials::Login;
use super::job::Job;
use super::oci::{Descriptor, MANIFEST_TYPES, MAX_DOCUMENT};
use super::record::{Access, Record};
use super::reference::Digest;
use super::{Inner, PullError, Reference};
use crate::sys::{Context, Error};

impl Inner {
    /// Tries each endpoint in turn. The attempt at the registry itself decides what kind of failure it is.
    pub(super) fn pull(&self, name: &Reference, logins: &[Login], job: &Job) -> Result<Record, PullError> {
        let (mut failures, mut unreachable, mut errno) = (Vec::new(), false, None);
        for endpoint in self.settings.endpoints(name.registry())? {
            let error = match self.pull_from(&mut Session::new(self, job, name, &endpoint, logins), name) {
                Ok(record) => {
                    failures.iter().for_each(|failure| log::warn!("image {name}: {failure}"));
                    return Ok(record);
                }
                Err(error) => error,
            };
            job.check()?;
            if endpoint.registry() == name.registry() {
                (unreachable, errno) = (error.is_unreachable(), error.error.errno());
                failures.insert(0, error.to_string());
            } else {
                failures.push(format!("mirror {}: {error}", endpoint.address));
            }
        }
        let joined = failures.into_iter().reduce(|all, next| format!("{}. Also: {next}", all.trim_end_matches('.')));
        Err(PullError { error: Error::with_errno(joined.unwrap_or_default(), errno), unreachable })
    }

    fn pull_from(&self, session: &mut Session, name: &Reference) -> Result<Record, PullError> {
        let verified = name.digest().is_some();
        let ask = Ask { method: "GET", headers: &[("accept", MANIFEST_TYPES)], verified, ..Ask::default() };
        let known = self.store.find(name)?;
        // Docker Hub's rate limit does not count a HEAD.
        if let Some(known) = &known {
            let head = session.request("manifests", name.version(), Ask { method: "HEAD", ..ask })?;
            session.job.is_answered.fetch_or(head.status() == 200, Ordering::Relaxed);
            if head.status() == 200 && head.header("docker-content-digest") == known.digest.as_str() {
                return self.confirm(known, session);
            }
        }
        let bytes = document(session, "manifests", name.version(), ask)?;
        name.digest().map(|wanted| wanted.verify(&bytes)).transpose().context(|| "the manifest")?;
        let digest = name.digest().cloned().unwrap_or_else(|| Digest::of(&bytes));
        if let Some(known) = known.filter(|known| known.digest == digest) {
            return self.confirm(&known, session);
        }
        let (plan, job) = (assemble::plan(session, digest, bytes)?, session.job);
        self.assemble(name, &plan, session, job)
    }

    /// The stored image is current. Nothing is written unless it was reached with a new login.
    fn confirm(&self, known: &Record, session: &Session) -> Result<Record, PullError> {
        let access = known.access.clone().and(session.access());
        Ok(if access == known.access { known.clone() } else { self.store.save(Record { access, ..known.clone() })? })
    }
}

fn document(session: &mut Session, kind: &str, version: &str, ask: Ask) -> Result<Vec<u8>, PullError> {
    let response = session.request(kind, version, ask)?;
    if response.status() == 200 { response.bytes(MAX_DOCUMENT) } else { Err(response.failure()) }
}

impl Source for Session<'_> {
    fn document(&mut self, kind: Document, descriptor: &Descriptor) -> Result<Vec<u8>, PullError> {
        let (kind, accept) = if kind == Document::Manifest { ("manifests", MANIFEST_TYPES) } else { ("blobs", "*/*") };
        let ask = Ask { method: "GET", headers: &[("accept", accept)], verified: true, ..Ask::default() };
        document(self, kind, descriptor.digest.as_str(), ask)
    }

    fn layer(&mut self, descriptor: &Descriptor, spool: &Path) -> Result<File, PullError> {
        download::blob(self, descriptor, spool)
    }

    fn access(&self) -> Access {
        Session::access(self)
    }

    fn is_registry(&self) -> bool {
        true
    }
}
