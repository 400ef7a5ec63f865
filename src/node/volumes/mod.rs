//! A pod's volumes: makes each one that a container mounts, and keeps generated files current.
//!
//! Only an `emptyDir` is on disk. Everything generated is on the node's tmpfs, where it outlasts the agent
//! but not a reboot.

mod atomic;
mod empty_dir;
mod generated;
mod host;
mod ownership;
mod token;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use empty_dir::{size_limits, usage as disk_usage};
pub use generated::{Part, parts};
pub use host::GROUP_ANNOTATION;
pub use token::seconds as token_seconds;

use super::PodContext;
use crate::api::events::Subject;
use crate::model::{Container, Volume, VolumeSource};
use crate::sys::clock::Uptime;
use crate::sys::pool::Pool;
use crate::sys::task::{Boxed, join_all};
use crate::sys::{Error, Result};

const CHECK_PERIOD: Duration = Duration::from_secs(60);

/// Walking a large volume takes minutes, and must not hold up the threads that start other pods.
pub static WALKS: Pool = Pool::new("walk", 2);

#[derive(Clone, Default)]
pub struct Volumes(Vec<(String, Ready)>);

#[derive(Clone, Default)]
struct Ready {
    path: PathBuf,
    read_only: bool,
    /// A `hostPath` of no type becomes a directory if it is missing when a container starts.
    on_demand: bool,
    /// A group that the pod's containers join for this volume's sake.
    group: Option<u32>,
    /// Whether a refresh could change it.
    live: bool,
    due: Option<Uptime>,
    /// Of the generated files, which spares most refreshes a look at them.
    fingerprint: Option<u64>,
    basis: Option<generated::Basis>,
}

/// Why volumes are refreshed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prompt {
    /// `next_refresh` has come, and nothing else has happened.
    Timer,
    Change,
}

impl Volumes {
    /// Safe to repeat, also beside running containers. A volume that an earlier agent filled is good enough
    /// while its sources are out of reach.
    pub async fn set_up(ctx: &PodContext) -> Result<Self> {
        let mut volumes = Self::default();
        match volumes.refresh(ctx, Prompt::Change).await {
            Err(error) if volumes.0.len() < mounted(ctx).count() => return Err(error),
            Err(error) => ctx.events.warning(&Subject::pod(&ctx.pod), "FailedMount", error.to_string()),
            Ok(()) => {}
        }
        Ok(volumes)
    }

    /// Also makes the volumes that a new ephemeral container is the first to mount. A volume that cannot be
    /// updated keeps its files.
    pub async fn refresh(&mut self, ctx: &PodContext, prompt: Prompt) -> Result<()> {
        let wanted: Vec<&Volume> =
            mounted(ctx).filter(|volume| self.find(&volume.name).is_none_or(|ready| ready.live)).collect();
        let work: Vec<Boxed<Result<Ready>>> =
            wanted.iter().map(|volume| Box::pin(make(ctx, volume, self.find(&volume.name), prompt)) as _).collect();
        let mut faults = Vec::new();
        for (volume, made) in wanted.iter().zip(join_all(work).await) {
            let ready = made.map(Some).unwrap_or_else(|error| {
                faults.push(format!("MountVolume.SetUp failed for volume {:?} : {error}", volume.name));
                generated::left_over(ctx, volume)
            });
            self.0.retain(|(name, _)| *name != volume.name);
            self.0.extend(ready.map(|ready| (volume.name.clone(), ready)));
        }
        if faults.is_empty() { Ok(()) } else { Err(Error::new(faults.join("; "))) }
    }

    /// `None` when nothing can change by itself.
    pub fn next_refresh(&self) -> Option<Uptime> {
        self.0.iter().filter_map(|(_, ready)| ready.due).min()
    }

    fn find(&self, name: &str) -> Option<&Ready> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, ready)| ready)
    }

    /// What to mount for a volume, and whether it is read-only whatever the mount says.
    pub fn source(&self, name: &str) -> Option<(&Path, bool)> {
        self.find(name).map(|ready| (&*ready.path, ready.read_only))
    }

    /// The directories to make, if they are missing, before this container starts.
    pub fn made_on_demand(&self, container: &Container) -> Vec<PathBuf> {
        let mounted = container.volume_mounts.iter().filter_map(|mount| self.find(&mount.name));
        mounted.filter(|ready| ready.on_demand).map(|ready| ready.path.clone()).collect()
    }

    pub fn groups(&self) -> Vec<u32> {
        self.0.iter().filter_map(|(_, ready)| ready.group).collect()
    }
}

fn mounted(ctx: &PodContext) -> impl Iterator<Item = &Volume> {
    ctx.pod.spec.volumes.iter().filter(|volume| super::support::is_mounted(&ctx.pod, &volume.name))
}

async fn make(ctx: &PodContext, volume: &Volume, earlier: Option<&Ready>, prompt: Prompt) -> Result<Ready> {
    let name = &volume.name;
    if name.is_empty() || name.contains(['/', '.']) {
        return Err(Error::new("its name is not a DNS label"));
    }
    if let Some(earlier) = earlier.filter(|_| prompt == Prompt::Timer)
        && let Some(confirmed) = generated::confirm(ctx, volume, earlier).await
    {
        return Ok(confirmed);
    }
    match &volume.source {
        VolumeSource::EmptyDir(source) => empty_dir::make(ctx, name, source).await,
        VolumeSource::HostPath(source) => host::path(source).await,
        VolumeSource::PersistentVolumeClaim(source) => host::claim(ctx, name, source).await,
        VolumeSource::Other(kind) => Err(Error::new(format!("coracle does not implement {kind} volumes"))),
        _ => generated::write(ctx, volume, earlier.and_then(|ready| ready.fingerprint)).await,
    }
}

/// The same moment for every pod, so that the node wakes once and pods can share an answer.
fn next_check(now: Uptime) -> Uptime {
    let period = CHECK_PERIOD.as_secs() * 1_000_000;
    Uptime(now.0 - now.0 % period) + CHECK_PERIOD
}
