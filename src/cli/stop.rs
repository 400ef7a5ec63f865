//! `coracle stop` and `coracle reset`.

use std::process::ExitCode;
use std::time::Duration;

use super::client;
use super::flags::Flags;
use crate::api::events::Recorder;
use crate::net;
use crate::node::objects::Objects;
use crate::node::{Facts, Home, Services, Supervisor};
use crate::sys::Result;
use crate::sys::clock::Uptime;
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::task::block_on;

const HELP: &str = "\
Usage: coracle stop [--state-dir DIR]
       coracle reset [--state-dir DIR]

`stop` ends the agent and stops its pods gracefully, with their hooks and grace periods. They are not
marked finished, and start again with the node. It works whether or not the agent is running.

`reset` does the same, then undoes the node's mounts, links, rules and cgroups.

Neither erases images, logs or volumes.
";

const LOCK_POLL: Duration = Duration::from_millis(50);
const ASK_AGAIN: Duration = Duration::from_secs(1);

pub fn run(mut flags: Flags, reset: bool) -> Result<ExitCode> {
    let mut state_dir = None;
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "--state-dir" | "--root-dir" => state_dir = Some(flags.path()?),
            "-h" | "--help" => return super::print(HELP),
            _ => return Err(flags.unexpected()),
        }
    }
    require_root("stop the node")?;
    let dirs = Dirs::locate(state_dir)?;
    if !dirs.state.exists() && !dirs.run.exists() {
        return super::print(&format!("There is no node in {}.\n", dirs.state.display()));
    }
    super::run::start_logging();
    let home = take_over(&dirs)?;
    let stopped = if home.has_run() { block_on(Box::pin(stop_pods(&home))) } else { Ok(()) };
    match stopped {
        // A reset kills what a graceful stop could not reach.
        Err(error) if reset => log::warn!("the pods could not be stopped gracefully: {error}"),
        stopped => stopped?,
    }
    if reset {
        home.reset()?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Asks the agent to end, and waits for its lock. One that is just starting cannot be asked yet, and a service
/// manager may start another, so the request is repeated.
fn take_over(dirs: &Dirs) -> Result<Home> {
    let mut ask_at = Uptime::default();
    loop {
        if let Some(home) = Home::try_lock(dirs)? {
            return Ok(home);
        }
        if ask_at <= Uptime::now() && client::stop_agent(dirs)? {
            ask_at = Uptime::now() + ASK_AGAIN;
        }
        std::thread::sleep(LOCK_POLL);
    }
}

/// Stands in for an agent that has left pods or a keeper running.
async fn stop_pods(home: &Home) -> Result<()> {
    // The hooks of a `hostNetwork` pod call the node's address.
    let facts = Facts { ip: net::node_address(), ..Facts::default() };
    let node = home.start(Services::default(), Objects::new(None), Recorder::new(&facts.name), facts).await?;
    Supervisor::open(node.clone(), false).await?.halt().await;
    node.keeper().shutdown().await
}
