//! `coracle run`: puts the node together and runs it until it is told to end.

mod kubelet_config;
mod once;
mod options;

use std::io::Write;
use std::process::ExitCode;
use std::rc::Rc;

use async_signal::{Signal, Signals};
use smol::future::FutureExt;
use smol::stream::StreamExt;

use super::flags::Flags;
use super::join;
use crate::config::{self, Config, Mode, folder::Folder};
use crate::image::RegistrySettings;
use crate::model::validate::names;
use crate::node::objects::Objects;
use crate::node::{Facts, Home, Node, Services, Supervisor, machine};
use crate::sys::clock::Timestamp;
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::task::{block_on, spawn};
use crate::sys::{Context, Error, Result, VERSION};
use crate::{net, server};
use options::{HELP, Options};

const DEFAULT_MANIFESTS: &str = "/etc/coracle/manifests";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    start_logging();
    let Some(options) = Options::read(&mut flags)? else { return super::print(HELP) };
    require_root("run containers")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if options.once { once::run(options) } else { block_on(Box::pin(serve(options))).map(|()| ExitCode::SUCCESS) }
}

pub(super) fn start_logging() {
    let mut logger = env_logger::Builder::from_env(env_logger::Env::new().filter_or("CORACLE_LOG", "info"));
    // At its finest level the HTTP client prints whole requests, with their tokens.
    logger.filter_module("ureq", log::LevelFilter::Warn);
    logger.format(|out, record| writeln!(out, "{} {:5} {}", Timestamp::now(), record.level(), record.args())).init();
}

async fn serve(mut options: Options) -> Result<()> {
    let mut signals = listen_for(&[Signal::Term, Signal::Int])?;
    let home = lock(&options)?;
    let facts = facts(&options, &home.dirs)?;
    options.cluster.fallback_pod_cidr = options.pod_cidr.unwrap_or_default();
    let link = join::connect(&options.cluster, &home.dirs, &facts.name)?;
    let facts = Facts { pod_cidr: link.is_none().then_some(options.cluster.fallback_pod_cidr), ..facts };
    let url =
        options.manifest_url.take().map(|url| config::url::Url::new(&url, &options.manifest_url_headers, &facts.name));
    let url = url.transpose()?;
    let node = home.start(services(&options)?, Objects::new(link.as_ref().map(join::Link::api)), facts).await?;
    let supervisor = Supervisor::open(node.clone(), false).await?;

    let (stop, stop_requests) = async_channel::bounded(1);
    let mut tasks = vec![server::local::serve(node.clone(), stop)?];
    let config = Config::new(Mode::Incremental, node.events().clone());
    let folder = folder(&options, &node);
    log::info!("coracle {VERSION} runs node {} with the manifests in {}", node.facts().name, folder.path.display());
    // No task has a turn before the first await below, so every source is registered before any starts.
    tasks.push(spawn(config::folder::run(folder, node.dirs().clone(), config.source("file"))));
    tasks.extend(url.map(|url| spawn(config::url::run(url, node.dirs().clone(), config.source("http")))));
    if let Some(link) = link {
        tasks.extend(link.start(node.clone(), config.source("api"))?);
    }
    if options.node_ip.is_none() {
        tasks.push(spawn(follow_address(node.clone())));
    }

    let stop_asked = async {
        supervisor.follow(&config).or(async { _ = stop_requests.recv().await }).await;
        log::info!("stopping every pod");
        supervisor.halt().await;
        node.keeper().shutdown().await
    };
    let signalled = async {
        signals.next().await;
        log::info!("the agent is ending and its pods keep running; `coracle stop` ends them");
        Ok(())
    };
    signalled.or(stop_asked).await
}

fn listen_for(signals: &[Signal]) -> Result<Signals> {
    Signals::new(signals).context(|| "cannot listen for signals")
}

fn lock(options: &Options) -> Result<Home> {
    let mut dirs = Dirs::locate(options.state_dir.clone())?;
    if let Some(logs) = &options.log_dir {
        dirs.logs = std::path::absolute(logs).cannot("resolve", logs)?;
    }
    Home::try_lock(&dirs)?.ok_or_else(|| {
        Error::new(format!("another agent is using the state folder {}", dirs.state.display()))
            .remedy("End it first, or choose another --state-dir.")
    })
}

fn facts(options: &Options, dirs: &Dirs) -> Result<Facts> {
    let name = options.node_name.clone().unwrap_or_else(machine::host_name);
    if let Err(fault) = names::dns_subdomain(&name) {
        return Err(Error::new(format!("the node cannot be called {name:?}: {fault}")).remedy("Give --node-name."));
    }
    let mut labels = machine::labels(&name);
    labels.extend(options.labels.clone());
    let mut capacity = machine::capacity(dirs);
    capacity.pods = options.max_pods.map_or(capacity.pods, i64::from);
    let mut allocatable = capacity.clone();
    for reserved in &options.reserved {
        allocatable.milli_cpu = (allocatable.milli_cpu - reserved.milli_cpu).max(0);
        allocatable.memory_bytes = (allocatable.memory_bytes - reserved.memory_bytes).max(0);
        allocatable.storage_bytes = (allocatable.storage_bytes - reserved.storage_bytes).max(0);
    }
    let ip = options.node_ip.or_else(net::node_address);
    Ok(Facts { name, ip, labels, capacity, allocatable, settings: options.pods.clone(), ..Facts::default() })
}

fn services(options: &Options) -> Result<Services> {
    Ok(Services {
        cgroup_parent: Some(options.cgroup_parent.clone()),
        registries: RegistrySettings::load(options.registries.as_deref())?,
        subnet: options.pod_cidr.unwrap_or_default(),
    })
}

fn folder(options: &Options, node: &Node) -> Folder {
    let objects = node.objects().clone();
    Folder {
        path: options.manifests.clone().unwrap_or_else(|| DEFAULT_MANIFESTS.into()),
        node_name: node.facts().name.clone(),
        on_objects: Box::new(move |found| objects.set_folder(found)),
    }
}

/// Keeps the last address while there is none, so that a lost link changes no pod's status.
async fn follow_address(node: Rc<Node>) {
    match net::address_changes() {
        Ok(changes) => loop {
            let ip = net::node_address();
            node.update_facts(|facts| facts.ip = ip.or(facts.ip));
            changes.next().await;
        },
        Err(error) => log::warn!("the node's address will not be followed: {error}"),
    }
}
