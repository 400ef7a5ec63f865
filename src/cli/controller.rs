//! `coracle controller daemonset`.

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
use crate::sys::{Error, Result, task};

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
    let missing = || Error::new(format!("there is no kubeconfig at {}", path.display())).remedy("Check --kubeconfig.");
    let remote = Remote::new(Kubeconfig::load(&path)?.ok_or_else(missing)?);
    start_logging();
    task::block_on(serve(remote, namespace, name)).map(|()| ExitCode::SUCCESS)
}

async fn serve(remote: Remote, namespace: &str, name: &str) -> Result<()> {
    let (mut signals, machine) = (listen_for(&[Signal::Term, Signal::Int])?, machine::host_name());
    let campaign = Campaign::start(&remote, namespace, name, &machine)?;
    let context = Context::new(Rc::new(remote.clone()), Recorder::new(&machine));
    let work = async {
        let events = context.events.send_to(&*context.api, &|_| Box::pin(async {}));
        daemonset::run(context.clone()).or(events).await;
        Ok(())
    };
    let asked_to_end = async {
        signals.next().await;
        Ok(())
    };
    asked_to_end.or(campaign.lead(Box::pin(work))).await?;
    // The next leader must not find calls of ours still arriving.
    remote.disconnect();
    campaign.resign().await;
    Ok(())
}
