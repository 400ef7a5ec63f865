//! `coracle run --once`: runs a folder's pods to their end, prints their logs and leaves nothing behind.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;

use async_signal::{Signal, Signals};
use smol::future::FutureExt;
use smol::stream::StreamExt;

use super::{Options, facts, folder, listen_for, lock, services};
use crate::api::events::Recorder;
use crate::config::{self, Config, Mode};
use crate::model::{Phase, RestartPolicy};
use crate::net::ForwardingOff;
use crate::node::objects::Objects;
use crate::node::{ContainerView, Home, Node, PodView, Supervisor};
use crate::runtime::logs::{LogOptions, Reader};
use crate::sys::pool::Pool;
use crate::sys::task::{Task, block_on, spawn};
use crate::sys::{Context, Error, Result, mount, random_u64};

const OVERLAYFS_MAGIC: u32 = 0x794c_7630;
const MAX_LINE_BYTES: usize = 64 << 10;

/// A reader that stops reading must not stop the node.
static OUTPUT: Pool = Pool::new("output", 1);

pub fn run(mut options: Options) -> Result<ExitCode> {
    if std::env::var_os("CORACLE_LOG").is_none() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let signals = listen_for(&[Signal::Term, Signal::Int, Signal::Hup])?;
    if options.state_dir.is_some() {
        return run_in_state_dir(options, signals);
    }
    let scratch = make_scratch()?;
    options.state_dir = Some(scratch.clone());
    let outcome = run_in_state_dir(options, signals);
    let removed = mount::remove_tree(&scratch);
    outcome.and_then(|code| removed.map(|()| code))
}

fn make_scratch() -> Result<PathBuf> {
    // `/tmp` is often in RAM, and images are large.
    let on_disk = || Path::new("/var/tmp").is_dir().then(|| PathBuf::from("/var/tmp"));
    let parent = std::env::var_os("TMPDIR").map(PathBuf::from).or_else(on_disk).unwrap_or_else(|| "/tmp".into());
    let scratch = parent.join(format!("coracle-once-{:016x}", random_u64()));
    std::fs::DirBuilder::new().mode(0o700).create(&scratch).cannot("create", &scratch)?;
    // Inside a container the disk is an overlay, which cannot hold another overlay's writable layer.
    if mount::magic(&scratch) == Some(OVERLAYFS_MAGIC) {
        mount::tmpfs(&scratch, 0o700, None).inspect_err(|_| drop(std::fs::remove_dir(&scratch)))?;
    }
    Ok(scratch)
}

fn run_in_state_dir(mut options: Options, signals: Signals) -> Result<ExitCode> {
    let home = lock(&options)?;
    if home.has_pods() {
        return Err(Error::new(format!("pods of the node in {} are running", home.dirs.state.display()))
            .remedy("Run `coracle stop` first, or leave out --state-dir."));
    }
    // Away from the default subnet, which a real node on this machine may be using.
    options.network.passing_subnet = format!("10.245.{}.0/24", random_u64() % 256).parse().ok();
    let forwarding = ForwardingOff::observe();
    let outcome = block_on(Box::pin(run_pods(&options, &home, signals)));
    let reset = home.reset().and_then(|()| forwarding.map_or(Ok(()), ForwardingOff::restore));
    outcome.and_then(|code| reset.map(|()| code))
}

async fn run_pods(options: &Options, home: &Home, mut signals: Signals) -> Result<ExitCode> {
    let facts = facts(options, &home.dirs)?;
    let node = home.start(services(options)?, Objects::new(None), Recorder::new(&facts.name), facts).await?;
    let supervisor = Supervisor::open(node.clone(), true).await?;
    let config = Config::new(Mode::Incremental, node.events().clone());
    let folder = folder(options, &node, None);
    let path = folder.path.clone();
    if !config::folder::once(folder, config.source("file")).await {
        return Err(Error::new(format!("no pod was started, because of the faults above in {}", path.display())));
    }

    let mut printers = Printers { node: node.clone(), started: Vec::new() };
    let interrupted = async {
        supervisor.follow(&config).or(async { drop(signals.next().await) }).await;
        None
    };
    let finished = async { Some(printers.follow_pods().await) }.or(interrupted).await;
    let wind_up = async {
        if finished.is_some() {
            printers.finish().await;
        }
        supervisor.remove_all().await;
        printers.finish().await;
    };
    // A second signal skips the grace periods.
    wind_up.or(async { drop(signals.next().await) }).await;

    let pods = finished.ok_or_else(|| Error::new("interrupted; the pods have been stopped"))?;
    if pods.is_empty() {
        return Err(Error::new(format!("there is no pod in {}", path.display())).remedy("Check --manifests."));
    }
    let failures: Vec<String> = pods.iter().filter(|view| view.status.phase != Phase::Succeeded).map(failure).collect();
    if failures.is_empty() { Ok(ExitCode::SUCCESS) } else { Err(Error::new(failures.join("; "))) }
}

fn failure(view: &PodView) -> String {
    let exits = view.status.all_containers().filter_map(|container| {
        let end = container.state.terminated.as_ref().filter(|end| end.exit_code != 0)?;
        Some(format!("container {} exited with {} ({})", container.name, end.exit_code, end.reason))
    });
    let cause =
        if view.status.message.is_empty() { exits.collect::<Vec<_>>().join(", ") } else { view.status.message.clone() };
    format!("pod {}/{} failed: {cause}", view.pod.metadata.namespace, view.pod.metadata.name)
}

struct Printers {
    node: Rc<Node>,
    /// By container id.
    started: Vec<(String, Task)>,
}

impl Printers {
    /// Prints each run's log from its start, until every pod has finished.
    async fn follow_pods(&mut self) -> Vec<PodView> {
        let (changes, mut told) = (self.node.changes(), false);
        loop {
            let pods = self.node.pods();
            let alone = pods.iter().flat_map(|view| view.pod.all_containers()).count() == 1;
            for view in &pods {
                for run in &view.runtime.containers {
                    if self.started.iter().all(|(id, _)| *id != run.id) {
                        let label =
                            if alone { String::new() } else { format!("[{}/{}] ", view.pod.metadata.name, run.name) };
                        self.started.push((run.id.clone(), spawn(print_log(self.node.clone(), run.clone(), label))));
                    }
                }
            }
            if self.node.seen_all() && pods.iter().all(|view| view.runtime.released) {
                return pods;
            }
            if let Some(endless) =
                pods.iter().find(|view| !told && view.pod.spec.restart_policy == RestartPolicy::Always)
            {
                told = true;
                let name = &endless.pod.metadata.name;
                log::warn!("pod {name} has restartPolicy Always, so it runs until this command is interrupted");
            }
            let _ = changes.recv().await;
        }
    }

    async fn finish(&mut self) {
        while let Some((_, printer)) = self.started.pop() {
            printer.await;
        }
    }
}

async fn print_log(node: Rc<Node>, run: ContainerView, label: String) {
    let finished = async move {
        let changes = node.changes();
        let is_running = |view: &PodView| view.runtime.containers.iter().any(|now| now.id == run.id && now.running);
        while node.pods().iter().any(is_running) && changes.recv().await.is_ok() {}
    };
    let copy = async {
        let options = LogOptions { follow: true, ..LogOptions::default() };
        let (mut reader, mut unprinted) = (Reader::open(&run.log, options, Box::pin(finished)).await?, Vec::new());
        while let Some(chunk) = reader.next().await? {
            unprinted.extend(chunk);
            // Labelled lines go out whole, so that two containers never share one.
            let waits = !label.is_empty() && unprinted.len() < MAX_LINE_BYTES;
            let whole = unprinted.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
            let ready = whole.filter(|_| !label.is_empty()).unwrap_or(if waits { 0 } else { unprinted.len() });
            write_out(labelled(&label, unprinted.drain(..ready).as_slice())).await?;
        }
        write_out(labelled(&label, &unprinted)).await
    };
    match copy.await {
        Err(error) if error.errno() != Some(rustix::io::Errno::PIPE) => log::warn!("cannot print a log: {error}"),
        _ => {}
    }
}

fn labelled(label: &str, text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        out.extend_from_slice(label.as_bytes());
        out.extend_from_slice(line);
        out.extend((!label.is_empty() && !line.ends_with(b"\n")).then_some(b'\n'));
    }
    out
}

async fn write_out(bytes: Vec<u8>) -> Result<()> {
    let write = move || {
        let mut out = std::io::stdout().lock();
        Ok(out.write_all(&bytes).and_then(|()| out.flush())?)
    };
    OUTPUT.run(write).await
}
