//! `coracle mesos executor`: a cluster node whose pods are Mesos's tasks, and which lasts no longer than they may.

use std::process::ExitCode;
use std::time::Duration;

use smol::future::{FutureExt, pending};

use crate::cli::flags::Flags;
use crate::cli::join;
use crate::cli::run::{self, Ending, Options, Setup};
use crate::config::{self, folder::Folder};
use crate::mesos::executor::Limits;
use crate::mesos::executor::shell::Arrival;
use crate::node::Home;
use crate::sys::clock::{Uptime, timeout};
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::task::{block_on, spawn};
use crate::sys::{Error, Result, printable};

const HELP: &str = "\
Runs the pods that `coracle mesos scheduler` launches on this agent. The Mesos agent starts it.

Usage: coracle mesos executor --kubeconfig FILE [FLAGS]

      --launch-grace TIME   Delete a pod that is not running by then; 0 for never [5mins]
      --idle-timeout TIME   Exit after this long without a task; 0 for never [20mins]

It also takes the flags of `coracle run`, except --once, --node-name and --bootstrap-kubeconfig.
The node's name, cpu and memory are the agent's.
";

/// The last executor, or its keeper, may still be clearing up.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    run::start_logging();
    let Some((options, limits)) = read_with(&mut flags, &|_, _| Ok(false))? else { return crate::cli::print(HELP) };
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    block_on(Box::pin(serve(options, limits))).map(|()| ExitCode::SUCCESS)
}

/// Finds what an executor would refuse, as far as that can be told away from its machine.
pub fn check(arguments: &[String]) -> Result<()> {
    let options = read_with(&mut Flags::of("mesos executor", arguments), &|flags, flag| match flag {
        "--config" | "--client-ca-file" => flags.path().map(|_| true),
        "--manifest-url-header" => Err(Error::new("whoever can ask Mesos for its state would see the header")
            .remedy("Put it in a --config file on the agents.")),
        _ => Ok(false),
    });
    options?.map(drop).ok_or_else(|| Error::new("an executor would only print its help"))
}

fn read_with(flags: &mut Flags, first: &dyn Fn(&mut Flags, &str) -> Result<bool>) -> Result<Option<(Options, Limits)>> {
    let mut limits = Limits::default();
    let options = Options::read_with(flags, &mut |flags, flag| {
        match flag {
            "--launch-grace" => limits.launch_grace = super::duration(flags, flag)?.0,
            "--idle-timeout" => limits.idle_timeout = super::duration(flags, flag)?.0,
            "--once" | "--node-name" | "--hostname-override" | "--bootstrap-kubeconfig" => {
                return Err(flags.misuse(format!("an executor cannot take {flag}")));
            }
            _ => return first(flags, flag),
        }
        Ok(true)
    })?;
    if options.as_ref().is_some_and(|options| options.cluster.kubeconfig.is_none()) {
        return Err(flags.misuse("--kubeconfig is needed"));
    }
    Ok(options.map(|options| (options, limits)))
}

async fn serve(mut options: Options, limits: Limits) -> Result<()> {
    let mut arrival = Arrival::subscribe().await?;
    require_root("run containers")?;
    // No task outlives its executor, so nothing that an earlier one left may be taken up.
    if let Some(home) =
        Home::lock_within(&Dirs::locate(options.state_dir.clone())?, LOCK_PATIENCE)?.filter(Home::has_run)
    {
        home.reset()?;
    }
    options.cluster.offline_start = false;
    options.node_name = Some(arrival.node_name().into());
    let mut setup = Setup::new(options)?;
    let shipped = setup.home.dirs.state.join("shipped-pods");
    if let Err(error) = arrival.unpack(&shipped) {
        log::warn!("the static pods cannot be unpacked: {}", printable(&error.to_string()));
    }
    arrival.shape(&mut setup.facts);
    let link = join::connect(&setup.options.cluster, &setup.home.dirs, &setup.facts.name)?;
    let link = link.ok_or_else(|| Error::new("--kubeconfig is needed"))?;
    let mut agent = run::start_in_cluster(setup, &link).await?;

    // A source of their own, since only the machine's own manifests may use its files as an image.
    let (node, source) = (agent.node.clone(), agent.config.source("mesos"));
    let folder =
        Folder { path: shipped, node_name: node.facts().name.clone(), has_store: false, on_objects: Box::new(drop) };
    agent.tasks.push(spawn(async { _ = config::folder::once(folder, source).await }));
    let keeper = node.keeper().clone();
    agent.tasks.push(spawn(async move { keeper.tether().await }));
    let (executor, gate) = arrival.start(limits, node.clone(), link.api(), agent.api_source.clone());
    agent.tasks.extend(link.start(node.clone(), gate)?);

    let told = async {
        agent.follow().await;
        executor.shut_down("it was told to end");
        pending().await
    };
    let by = executor.stopping().or(told).await;
    if timeout(by.since(Uptime::now()), agent.halt()).await != Some(Ok(Ending::Stopped)) {
        // If this fails, the reset below kills what is left.
        let _ = node.keeper().shutdown().await;
    }
    executor.stopped().await;
    agent.home.reset()
}
