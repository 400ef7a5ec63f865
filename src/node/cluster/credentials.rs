//! The node's client certificate: asked for with a bootstrap token, renewed in good time, and asked for again
//! if it has run out. Its dates are held against the API server's clock, since a board's may be years out.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rcgen::KeyPair;
use smol::Timer;

use super::signing::{self, APPROVAL_WAIT, NODES_GROUP, Purpose};
use crate::api::kubeconfig::{Kubeconfig, Text, User};
use crate::api::x509::Summary;
use crate::api::{self, Api, Failure, Remote, Reply, Retry, jitter};
use crate::net::tls::{self, MAX_PEM_BYTES};
use crate::sys::clock::{Timestamp, Uptime, timeout};
use crate::sys::dirs::Dirs;
use crate::sys::pool::DISK;
use crate::sys::{Context, Error, Result, damage, files, sha256_hex};

/// A clock may be set at any time, so no wait that depends on it is longer.
pub(super) const RECHECK: Duration = Duration::from_secs(600);
/// Between two new certificates. It doubles while the server refuses each new one.
const MIN_PAUSE: Duration = Duration::from_secs(2);

pub struct Credentials {
    remote: Remote,
    /// The kubeconfig's, in PEM.
    pub authority: Vec<u8>,
    /// Differs for another server, authority or node name.
    pub membership: String,
    node_name: String,
    bootstrap: Option<PathBuf>,
    rotate: bool,
    /// Holds the newest certificate and its key.
    pem: PathBuf,
    /// Where to write a kubeconfig, and what, once the first certificate has come.
    unwritten: Cell<Option<(PathBuf, String)>>,
    /// There is no certificate to start with.
    lacking: bool,
}

impl Credentials {
    /// Reads files, and nothing else. With no `kubeconfig`, bootstrapping keeps its own in the state folder.
    pub fn open(
        kubeconfig: Option<&Path>,
        bootstrap: Option<&Path>,
        rotate: bool,
        dirs: &Dirs,
        node_name: &str,
    ) -> Result<Self> {
        let pem = dirs.state.join("pki/client.pem");
        let path = kubeconfig.map_or_else(|| dirs.state.join("pki/kubeconfig"), Path::to_owned);
        if let (None, Some(bootstrap)) = (kubeconfig, bootstrap) {
            mend_own_kubeconfig(dirs, &path, bootstrap, &pem)?;
        }
        let (config, unwritten) = match (Kubeconfig::load(&path)?, bootstrap) {
            (Some(config), _) => (config, None),
            (None, Some(bootstrap)) => {
                let cluster = load_bootstrap(bootstrap)?.cluster;
                let certificate = Some((Text::File(pem.clone()), Text::File(pem.clone())));
                let unwritten = Some((path.clone(), cluster.kubeconfig_for(&pem)));
                (Kubeconfig { cluster, user: User { certificate, ..User::default() } }, unwritten)
            }
            (None, None) => {
                return Err(Error::new(format!("kubeconfig {} does not exist", path.display()))
                    .remedy("Correct the path, or give --bootstrap-kubeconfig to have the file written."));
            }
        };
        let authority = config.cluster.authority();
        let membership = format!("{node_name} {} {}", config.cluster.server, sha256_hex(&authority));
        let names_pem = matches!(&config.user.certificate, Some((Text::File(file), _)) if *file == pem);
        let remote = Remote::new(config);
        let sequel = "The node goes back to its kubeconfig's certificate, or else needs --bootstrap-kubeconfig.";
        let parse = |text: &[u8]| tls::certified_key(text, text).map(|_| text.to_vec());
        remote.login().adopt(damage::load(&dirs.state, &pem, MAX_PEM_BYTES, sequel, &parse)?.unwrap_or_default());
        let lacking = match remote.login().certificate() {
            // A node that has lost the certificate that it was given still runs its pods.
            Err(error) if (!names_pem || unwritten.is_some()) && !bootstrap.is_some_and(Path::exists) => {
                return Err(error.during(format!("kubeconfig {}", path.display())));
            }
            Err(_) => true,
            Ok(found) => {
                if let Some(name) =
                    found.as_ref().and_then(node_named).filter(|name| *name != node_name && unwritten.is_none())
                {
                    let cause = format!("its certificate is for node {name:?}, and this node is {node_name:?}");
                    return Err(Error::new(cause)
                        .during(format!("kubeconfig {}", path.display()))
                        .remedy(format!("Give --node-name {name}, or another kubeconfig.")));
                }
                unwritten.is_some()
            }
        };
        let (node_name, bootstrap) = (node_name.into(), bootstrap.map(Path::to_owned));
        let unwritten = Cell::new(unwritten);
        Ok(Self { remote, authority, membership, node_name, bootstrap, rotate, pem, unwritten, lacking })
    }

    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// Completes when there are credentials worth trying.
    pub(super) async fn obtain(&self) {
        if self.lacking {
            self.replace(None).await;
        }
    }

    /// Never completes.
    pub(super) async fn maintain(&self) {
        let (mut pause, mut not_before) = (MIN_PAUSE, Uptime::default());
        let share = renewal_share();
        loop {
            let Some(held) = self.certificate().await else { return std::future::pending().await };
            let due = match (self.rotate, &self.bootstrap) {
                (true, _) => Some(renewal_time(&held, share)),
                (false, Some(_)) => Some(held.not_after),
                (false, None) => None,
            };
            let wait = due.map_or(RECHECK, |due| due.since(self.remote.now()).max(not_before.since(Uptime::now())));
            if wait.is_zero() {
                pause = MIN_PAUSE;
            } else {
                let wait = wait.min(RECHECK);
                if timeout(wait, self.remote.refusal()).await.is_none() || !self.is_refused().await {
                    continue;
                }
                if self.bootstrap.is_none() {
                    log::error!("{}", self.no_way_back(&held));
                    Timer::after(RECHECK).await;
                    continue;
                }
                pause = (pause * 2).min(RECHECK);
            }
            if !self.replace(due.filter(|_| wait.is_zero())).await {
                continue;
            }
            // The signer dates a certificate five minutes back, so a short-lived one is due as soon as it comes.
            let left = self.certificate().await.map(|new| new.not_after.since(self.remote.now()));
            not_before = Uptime::now() + left.filter(|left| !left.is_zero()).map_or(RECHECK, |left| left / 2);
            Timer::after(pause).await;
        }
    }

    /// `None` unless the node logs in with a certificate that the cluster's signer would renew.
    async fn certificate(&self) -> Option<Summary> {
        let login = self.remote.login();
        DISK.run(move || login.certificate()).await.ok().flatten().filter(|found| node_named(found).is_some())
    }

    /// Asks again, since a refusal may have been meant for an earlier certificate.
    async fn is_refused(&self) -> bool {
        let reply = self.remote.get(&api::NODES.named("", &self.node_name)).await;
        reply.is_err_and(|failure| failure.code == Failure::UNAUTHORIZED)
    }

    /// Tries until there is a new certificate, be it one that someone else has put in place.
    ///
    /// Gives up, with false, if it was wanted because the moment `due` had come, and the server says that it has not.
    async fn replace(&self, due: Option<Timestamp>) -> bool {
        let (to, mut retry, mut key) = ("get a client certificate", Retry::default(), None);
        let old = self.certificate().await;
        loop {
            // The answer also tells the server's time.
            let is_refused = old.is_some() && self.is_refused().await;
            if !is_refused && due.is_some_and(|due| !due.since(self.remote.now()).is_zero()) {
                return false;
            }
            let Err(failure) = self.attempt(old.as_ref(), is_refused, &mut key).await else {
                retry.succeeded(to);
                return true;
            };
            retry.wait(to, &failure).await;
            if old.is_some() && self.certificate().await != old {
                return true;
            }
        }
    }

    async fn attempt(&self, old: Option<&Summary>, is_refused: bool, key: &mut Option<KeyPair>) -> Reply<()> {
        let unwritten = self.unwritten.take();
        let old = old.filter(|_| unwritten.is_none());
        self.unwritten.set(unwritten.clone());
        let left = old.map_or(Duration::ZERO, |old| old.not_after.since(self.remote.now()));
        let usable = !left.is_zero() && !is_refused;
        let (api, wait) = match (self.bootstrap.clone(), old) {
            _ if usable => (self.remote.clone(), APPROVAL_WAIT.min(left)),
            (Some(path), _) => (Remote::new(DISK.run(move || load_bootstrap(&path)).await?), APPROVAL_WAIT),
            (None, Some(old)) if is_refused => return Err(self.no_way_back(old).into()),
            (None, _) => (self.remote.clone(), APPROVAL_WAIT),
        };
        let (chain, key_pem) = signing::ask(api, &self.node_name, Purpose::Client, key, wait).await?;
        let (login, pem) = (self.remote.login(), self.pem.clone());
        let kept = DISK.run(move || {
            let renewal = login.renewal(&chain, key_pem.as_bytes()).context(|| "the signer's answer")?;
            write(&pem, &renewal)?;
            unwritten.map(|(path, text)| write(&path, text.as_bytes())).transpose()?;
            login.adopt(renewal);
            login.certificate()
        });
        if let Some(new) = kept.await? {
            log::info!("the node has a new client certificate, valid until {}", new.not_after);
        }
        self.unwritten.set(None);
        if !usable {
            // Ends the watches and connections of the refused certificate.
            self.remote.disconnect();
        }
        Ok(())
    }

    fn no_way_back(&self, held: &Summary) -> Error {
        let (until, now) = (held.not_after, self.remote.now());
        Error::new(format!(
            "the API server refuses the node's certificate, which is valid until {until}; it is now {now}"
        ))
        .remedy("Replace the kubeconfig, or give --bootstrap-kubeconfig, and restart the agent.")
    }
}

/// The node's own kubeconfig only repeats the bootstrap one's cluster, so its loss need not cost a certificate.
fn mend_own_kubeconfig(dirs: &Dirs, path: &Path, bootstrap: &Path, pem: &Path) -> Result<()> {
    let (was_there, sequel) = (path.exists(), "It is written again from the bootstrap kubeconfig.");
    let parse = |_: &[u8]| Kubeconfig::load(path);
    if damage::load(&dirs.state, path, MAX_PEM_BYTES, sequel, &parse)?.is_none() && was_there {
        let text = load_bootstrap(bootstrap)?.cluster.kubeconfig_for(pem);
        write(path, text.as_bytes()).unwrap_or_else(|error| log::warn!("{error}"));
    }
    Ok(())
}

fn load_bootstrap(path: &Path) -> Result<Kubeconfig> {
    Kubeconfig::load(path)?.ok_or_else(|| {
        Error::new(format!("bootstrap kubeconfig {} does not exist", path.display()))
            .remedy("Put a kubeconfig with a bootstrap token there.")
    })
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().map(files::create_dir_durable).transpose()?;
    files::write_durable(path, bytes)
}

fn node_named(certificate: &Summary) -> Option<&str> {
    let is_node = certificate.organizations.iter().any(|group| group == NODES_GROUP);
    certificate.common_name.strip_prefix("system:node:").filter(|_| is_node)
}

/// To be drawn once, since the earliest of many draws would bring a fleet back into step.
pub(super) fn renewal_share() -> Duration {
    jitter(Duration::from_secs(1), 700, 900)
}

/// When `share` of a second has passed for each second of the certificate's life.
pub(super) fn renewal_time(certificate: &Summary, share: Duration) -> Timestamp {
    let life = certificate.not_after.seconds - certificate.not_before.seconds;
    Timestamp::from_seconds(certificate.not_before.seconds + life * i64::from(share.subsec_millis()) / 1000)
}
