//! Keeps a certificate from the cluster for the node's HTTPS server, for API servers that check whom they call.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rcgen::KeyPair;
use smol::Timer;
use smol::future::FutureExt;

use super::Cluster;
use super::credentials::{RECHECK, renewal_share, renewal_time, write};
use super::signing::{self, APPROVAL_WAIT, Purpose};
use crate::api::x509::{self, Summary};
use crate::api::{Remote, Reply, Retry};
use crate::net::tls::{self, MAX_PEM_BYTES};
use crate::sys::pool::DISK;
use crate::sys::{Context, files, sha256_hex};

pub struct ServingCertificate {
    /// Holds the certificate and its key. The server reads it again when it changes.
    pub file: PathBuf,
    /// The kubeconfig's, which stands for the cluster.
    pub authority: Vec<u8>,
}

pub async fn run(cluster: Rc<Cluster>, remote: Remote, serving: ServingCertificate) {
    // Approvers compare a request with the Node's addresses.
    cluster.registered().await;
    let (node, changes) = (&cluster.node, cluster.node.changes());
    loop {
        let ip = node.facts().ip;
        let moved = async { while node.facts().ip == ip && changes.recv().await.is_ok() {} };
        moved.or(keep_current(&remote, &serving, &cluster.name, ip)).await;
    }
}

/// Never completes.
async fn keep_current(remote: &Remote, serving: &ServingCertificate, name: &str, ip: Option<IpAddr>) {
    let address = ip.map(|ip| ip.to_string()).unwrap_or_default();
    let heading = format!("# for {name} at {address} in cluster {:.16}\n", sha256_hex(&serving.authority));
    let (to, share, mut retry, mut key) = ("get a serving certificate", renewal_share(), Retry::default(), None);
    let mut held = kept(&serving.file, &heading);
    loop {
        let due = held.as_ref().map(|held| renewal_time(held, share).since(remote.now())).unwrap_or_default();
        if !due.is_zero() {
            Timer::after(due.min(RECHECK)).await;
            continue;
        }
        match obtain(remote, serving.file.clone(), heading.clone(), name, ip, &mut key).await {
            Err(failure) => retry.wait(to, &failure).await,
            Ok(new) => {
                retry.succeeded(to);
                log::info!("the node has a new serving certificate, valid until {}", new.not_after);
                // The signer dates a certificate back, so a short-lived one is due as soon as it comes.
                let left = new.not_after.since(remote.now());
                (held, key) = (Some(new), None);
                Timer::after(if left.is_zero() { RECHECK } else { RECHECK.min(left / 2) }).await;
            }
        }
    }
}

/// `None` if the file is missing or damaged, or is for another name, address or cluster.
fn kept(file: &Path, heading: &str) -> Option<Summary> {
    let pem = files::read(file, MAX_PEM_BYTES).ok()?.filter(|pem| pem.starts_with(heading.as_bytes()))?;
    x509::summary(tls::certified_key(&pem, &pem).ok()?.cert.first()?).ok()
}

async fn obtain(
    remote: &Remote,
    file: PathBuf,
    heading: String,
    name: &str,
    ip: Option<IpAddr>,
    key: &mut Option<KeyPair>,
) -> Reply<Summary> {
    let (chain, key_pem) = signing::ask(remote.clone(), name, Purpose::Serving(ip), key, APPROVAL_WAIT).await?;
    let stored = DISK.run(move || {
        let certified = tls::certified_key(&chain, key_pem.as_bytes()).context(|| "the signer's answer")?;
        write(&file, &[heading.as_bytes(), chain.trim_ascii(), b"\n", key_pem.as_bytes()].concat())?;
        x509::summary(certified.cert.first().map_or(&[], |leaf| leaf))
    });
    Ok(stored.await?)
}
