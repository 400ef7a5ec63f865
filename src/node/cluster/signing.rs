//! Asks the cluster for a certificate, and waits for its verdict.

use std::net::IpAddr;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};
use serde_json::{Value, json};

use crate::api::{self, Api, Failure, Feed, Remote, Reply, Selector, Update};
use crate::net::tls;
use crate::sys::clock::timeout;
use crate::sys::{Error, Result, sha256_hex};

pub const NODES_GROUP: &str = "system:nodes";
/// How long one attempt waits for approval. The next one takes up the same request.
pub const APPROVAL_WAIT: Duration = Duration::from_secs(300);
const AFTER_DENIAL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub enum Purpose {
    Client,
    /// At the node's name and this address.
    Serving(Option<IpAddr>),
}

/// The chain and its key, in PEM. `key` lasts from one attempt to the next, unless the cluster turns it down.
pub async fn ask(
    api: Remote,
    node_name: &str,
    purpose: Purpose,
    key: &mut Option<KeyPair>,
    wait: Duration,
) -> Reply<(Vec<u8>, String)> {
    let own_key = match key {
        Some(key) => key,
        None => key.insert(tls::new_key().map_err(cannot_sign)?),
    };
    let key_pem = own_key.serialize_pem();
    let verdict = request(api, &signing_request(node_name, purpose, own_key)?, wait).await?;
    Ok((verdict.inspect_err(|_| *key = None)?, key_pem))
}

fn cannot_sign(error: rcgen::Error) -> Error {
    Error::new(format!("cannot make a certificate request: {error}"))
}

/// Named after the key, so that a repeated attempt finds the request that is already waiting.
fn signing_request(node_name: &str, purpose: Purpose, key: &KeyPair) -> Result<Value> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, NODES_GROUP);
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node_name}"));
    let (signer, usage) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        Purpose::Serving(ip) => {
            params.subject_alt_names =
                CertificateParams::new([node_name.to_owned()]).map_err(cannot_sign)?.subject_alt_names;
            params.subject_alt_names.extend(ip.map(SanType::IpAddress));
            ("kubernetes.io/kubelet-serving", "server auth")
        }
    };
    let pem = params.serialize_request(key).and_then(|request| request.pem()).map_err(cannot_sign)?;
    Ok(json!({
        "apiVersion": api::SIGNING_REQUESTS.api_version,
        "kind": api::SIGNING_REQUESTS.kind,
        "metadata": {"name": format!("node-csr-{:.20}", sha256_hex(key.public_key_raw()))},
        "spec": {
            "request": BASE64_STANDARD.encode(pem),
            "signerName": signer,
            "usages": ["digital signature", usage],
        },
    }))
}

/// The inner failure is the cluster's verdict on this request, which must not be made again.
async fn request(api: Remote, request: &Value, wait: Duration) -> Reply<Reply<Vec<u8>>> {
    let name = request["metadata"]["name"].as_str().unwrap_or_default();
    match api.create(&api::SIGNING_REQUESTS.all(), request).await {
        Ok(_) => log::info!("asked for a certificate with CertificateSigningRequest {name}"),
        Err(Failure { code: Failure::CONFLICT, .. }) => {}
        Err(failure) => return Err(failure),
    }
    let selector = Selector::field("metadata.name", name);
    let mut feed = Feed::new(std::rc::Rc::new(api), api::SIGNING_REQUESTS.all(), selector);
    let verdict = async {
        loop {
            let found = match feed.next().await {
                Update::Listed(mut found) => found.pop(),
                Update::Put(found) => Some(found),
                Update::Deleted(_) => None,
            };
            let Some(found) = found.map(|found| found.to_value()) else {
                return Err(Failure::new(0, format!("request {name} was deleted")));
            };
            let mut conditions = found["status"]["conditions"].as_array().into_iter().flatten();
            if let Some(refusal) = conditions.find(|found| found["type"] == "Denied" || found["type"] == "Failed") {
                let message = format!("request {name} was marked {}: {}", refusal["type"], refusal["message"]);
                return Err(Failure { retry_after: AFTER_DENIAL, ..Failure::new(0, message) });
            }
            if let Some(chain) = found["status"]["certificate"].as_str().filter(|chain| !chain.is_empty()) {
                return Ok(BASE64_STANDARD.decode(chain).unwrap_or_default());
            }
        }
    };
    timeout(wait, verdict).await.ok_or_else(|| {
        let remedy = format!("Approve it with `kubectl certificate approve {name}`.");
        Error::new(format!("request {name} has not been signed")).remedy(remedy).into()
    })
}
