//! Takes sole charge of a state folder, and brings up the services that a node is made of.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::devices::{self, Declaration, Devices};
use super::objects::Objects;
use super::{Facts, Node, Parts, layout, network};
use crate::api::events::Recorder;
use crate::image::{Images, RegistrySettings};
use crate::net::{self, Cidr, PodNetwork};
use crate::runtime::{self, Cgroups, Keeper};
use crate::sys::clock::Uptime;
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Error, Result, damage, files, mount};

const LOCK_POLL: Duration = Duration::from_millis(20);

/// A locked state folder.
pub struct Home {
    pub dirs: Rc<Dirs>,
    _lock: File,
}

/// The choices that `Home::start` needs.
#[derive(Default)]
pub struct Services {
    /// `None` keeps what this boot has used, or else means the root.
    pub cgroup_parent: Option<String>,
    pub registries: RegistrySettings,
    /// `None` for a node that only stops its pods, and leaves their network and devices as they are.
    pub network: Option<network::Settings>,
    pub devices: Vec<Declaration>,
}

impl Home {
    /// `None` if another process has the folder.
    pub fn try_lock(dirs: &Dirs) -> Result<Option<Self>> {
        dirs.open_state()?;
        let path = dirs.state.join("lock");
        // A disk that has gone read-only must not keep the agent from its running pods.
        let create = || OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(&path).map_err(Error::from);
        let lock = opened.or_else(|error| {
            if error.errno() != Some(Errno::NOENT) && !damage::is_passing(&error) {
                damage::set_aside(&dirs.state, &path, &error, "It is made again.");
            }
            create().cannot("open", &path)
        })?;
        match lock.try_lock() {
            Ok(()) => {
                layout::check(&dirs.state);
                Ok(Some(Self { dirs: Rc::new(dirs.clone()), _lock: lock }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).cannot("lock", &path),
        }
    }

    /// Like `try_lock`, but blocks for a while in case the holder is ending.
    pub fn lock_within(dirs: &Dirs, patience: Duration) -> Result<Option<Self>> {
        let give_up = Uptime::now() + patience;
        loop {
            match Self::try_lock(dirs)? {
                None if Uptime::now() < give_up => std::thread::sleep(LOCK_POLL),
                outcome => return Ok(outcome),
            }
        }
    }

    /// Whether the node has been started since the last boot or reset.
    pub fn has_run(&self) -> bool {
        self.cgroup_note().exists()
    }

    /// Whether pods of this node have been running since the last boot or stop.
    pub fn has_pods(&self) -> bool {
        files::list(&self.dirs.run.join("pods")).is_ok_and(|pods| !pods.is_empty())
    }

    pub async fn start(
        &self,
        services: Services,
        objects: Objects,
        events: Recorder,
        facts: Facts,
    ) -> Result<Rc<Node>> {
        let dirs = self.dirs.clone();
        let parent = match (self.cgroup_parent()?, services.cgroup_parent) {
            (Some(used), Some(asked)) if used != asked && self.has_pods() => {
                log::warn!("pods are running under cgroup {used:?}; --cgroup-parent takes effect after `coracle stop`");
                used
            }
            (Some(used), Some(asked)) if used != asked => {
                self.reset()?;
                asked
            }
            (used, asked) => used.or(asked).unwrap_or_default(),
        };
        runtime::mount_run_dir(&dirs)?;
        self.clear_drafts();
        files::write_atomic(&self.cgroup_note(), parent.as_bytes())?;
        let cgroups = Cgroups::open(&parent, &dirs.id)?;
        let parts = Parts {
            keeper: Keeper::connect(&dirs, &cgroups).await?,
            cgroups,
            images: Images::open(&dirs, services.registries)?,
            network: Arc::new(PodNetwork::new(&dirs, Cidr::default())),
            cni_abandoned: Default::default(),
            devices: Devices::open(&dirs, services.devices),
            events,
            objects,
            dirs,
        };
        let node = Node::new(parts, facts);
        if let Some(settings) = services.network {
            network::start(node.clone(), settings).await?;
            devices::start(node.clone()).await;
        }
        Ok(node)
    }

    /// Kills whatever still runs, and undoes the node's links, rules, cgroups and mounts. Stored data stays.
    pub fn reset(&self) -> Result<()> {
        // Each step is tried whatever became of the last, and the first failure is reported.
        let network = net::reset(&self.dirs);
        let runtime = match self.cgroup_parent()?.map(|parent| Cgroups::open(&parent, &self.dirs.id)) {
            Some(Ok(cgroups)) => runtime::reset(&self.dirs, &cgroups).and_then(|()| Images::release_all(&self.dirs)),
            // With cgroups that never opened, nothing was ever started.
            _ => mount::remove_tree(&self.dirs.run),
        };
        network.and(runtime).and(mount::unmount_below(&self.dirs.state.join("pods")))
    }

    /// A killed agent leaves the draft that it was writing, and nobody may write a file of that name again.
    fn clear_drafts(&self) {
        let within = |folder: &Path| -> Vec<PathBuf> {
            files::list(folder).unwrap_or_default().iter().map(|name| folder.join(name)).collect()
        };
        let mut folders = within(&self.dirs.run);
        folders.push(self.dirs.state.join("pods"));
        for folder in folders {
            for draft in within(&folder).iter().filter(|path| path.extension().is_some_and(|end| end == "tmp")) {
                let _ = mount::remove_tree(draft);
            }
        }
    }

    fn cgroup_note(&self) -> PathBuf {
        self.dirs.run.join("cgroup-parent")
    }

    fn cgroup_parent(&self) -> Result<Option<String>> {
        Ok(files::read(&self.cgroup_note(), 4096)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }
}
