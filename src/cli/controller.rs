//! `coracle controller daemonset`.

use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;

use async_signal::Signal;
use smol::future::FutureExt;
use smol::stream::StreamExt;

use super::flags::{Arg, Flags};
use super::run::{listen_for, start_logging};
use crate::api::Remote;
use crate::api::events::Recorder;
use crate::api::kubeconfig::Kubeconfig;
use crate::control::leader::Campaign;
use crate::control::{Context, daemonset};
use crate::node::machine;
use crate::sys::task::{self, Boxed};
use crate::sys::{Error, Result};

const HELP: &str = "\
Runs the DaemonSet controller against a cluster whose own is turned off. Of several instances, the one that
holds the lease acts. One that loses the lease exits with 1.

Usage: coracle controller daemonset --kubeconfig FILE [FLAGS]

      --kubeconfig FILE         The cluster and the credentials
      --lease NAMESPACE/NAME    [kube-system/coracle-daemonset-controller]
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut is_named, mut path, mut lease) = (false, None, String::from("kube-system/coracle-daemonset-controller"));
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "--kubeconfig" => path = Some(flags.path()?),
            "--lease" => lease = flags.text()?,
            "-h" | "--help" => return super::print(HELP),
            _ if matches!(arg, Arg::Word(_)) && arg.text() == "daemonset" && !is_named => is_named = true,
            _ => return Err(flags.unexpected()),
        }
    }
    if !is_named {
        return Err(flags.misuse("name the controller to run: daemonset"));
    }
    let path = path.ok_or_else(|| flags.misuse("--kubeconfig is required"))?;
    let parts =
        lease.split_once('/').filter(|(space, name)| !(space.is_empty() || name.is_empty() || name.contains('/')));
    let (namespace, name) = parts.ok_or_else(|| flags.misuse(format!("--lease {lease:?}: expected NAMESPACE/NAME")))?;
    let work = |context| -> Boxed<'_, Result<()>> {
        Box::pin(async {
            daemonset::run(context).await;
            Ok(())
        })
    };
    lead(&path, namespace, name, &work)
}

type Work<'a> = &'a dyn Fn(Context) -> Boxed<'a, Result<()>>;

/// Does the work, and sends its events, for as long as this process holds the lease and is not asked to end.
pub(super) fn lead(kubeconfig: &Path, namespace: &str, lease: &str, work: Work) -> Result<ExitCode> {
    let missing =
        || Error::new(format!("there is no kubeconfig at {}", kubeconfig.display())).remedy("Check --kubeconfig.");
    let remote = Remote::new(Kubeconfig::load(kubeconfig)?.ok_or_else(missing)?);
    start_logging();
    task::block_on(serve(remote, namespace, lease, work)).map(|()| ExitCode::SUCCESS)
}

async fn serve(remote: Remote, namespace: &str, name: &str, work: Work<'_>) -> Result<()> {
    let (mut signals, machine) = (listen_for(&[Signal::Term, Signal::Int])?, machine::host_name());
    let campaign = Campaign::start(&remote, namespace, name, &machine)?;
    let context = Context::new(Rc::new(remote), Recorder::new(&machine));
    let events = async {
        context.events.send_to(&*context.api, &|_| Box::pin(async {})).await;
        Ok(())
    };
    let work = work(context.clone()).or(events);
    let asked_to_end = async {
        signals.next().await;
        Ok(())
    };
    asked_to_end.or(campaign.lead(Box::pin(work))).await?;
    campaign.resign().await;
    Ok(())
}
