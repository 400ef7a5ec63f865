//! What the node asks the runtime to run, as plain data.

use std::path::PathBuf;

use miniserde::{Deserialize, Serialize};

use crate::sys::Error;
use crate::sys::clock::{Timestamp, Uptime};

#[derive(Clone, Debug, Default)]
pub struct SandboxSpec {
    /// On the node's tmpfs. The namespaces are pinned here.
    pub dir: PathBuf,
    /// Shares the machine's network and host name.
    pub host_network: bool,
    pub host_ipc: bool,
    pub hostname: String,
    pub sysctls: Vec<(String, String)>,
}

/// A pod's pinned namespaces. `None` means the machine's own.
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub net: Option<PathBuf>,
    pub ipc: Option<PathBuf>,
    pub uts: Option<PathBuf>,
    /// What containers get at `/dev/shm`.
    pub shm: PathBuf,
}

#[derive(Clone, Debug, Default)]
pub struct ContainerSpec {
    /// Hex digits, unique on the node.
    pub id: String,
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    /// Directories of the machine that appear at their own paths, each under a writable layer.
    pub host_dirs: Vec<PathBuf>,
    /// The runtime makes this directory, and keeps the writable layer in it.
    pub scratch: PathBuf,
    pub read_only_root: bool,
    pub args: Vec<String>,
    /// `NAME=value`. The launcher adds `HOME` from the image's passwd file if it is missing.
    pub env: Vec<String>,
    pub working_dir: String,
    pub user: User,
    /// In any order: the launcher mounts parents first.
    pub mounts: Vec<Mount>,
    /// Beyond the standard ones.
    pub devices: Vec<Device>,
    pub sandbox: Sandbox,
    pub pid: Pid,
    pub security: Security,
    /// Relative to the node's top cgroup. The runtime makes and removes it.
    pub cgroup: String,
    pub resources: Resources,
    pub oom_score_adj: i32,
    pub log: LogSpec,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct User {
    /// The image's `USER`: a name or a number, optionally with `:group`.
    pub image: String,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub extra_groups: Vec<u32>,
    /// Leaves out the groups that the image's group file gives the user.
    pub strict_groups: bool,
}

/// A device that a container may open, with the owner and mode that it has on the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// In the container's `/dev`.
    pub path: String,
    pub block: bool,
    pub major: u32,
    pub minor: u32,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub read_only: bool,
}

impl Device {
    /// Whatever their paths.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.block, self.major, self.minor) == (other.block, other.major, other.minor)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Mount {
    pub source: PathBuf,
    /// A path inside `source` to mount in its place, made if missing. It may not lead out of `source`.
    pub sub_path: String,
    pub target: String,
    pub read_only: bool,
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    /// `source` is a new, empty directory, which first gets a copy of what the image has at `target`.
    pub seed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Propagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Pid {
    #[default]
    Private,
    Host,
    /// Shared by the containers that give this pod key.
    Pod(String),
    /// That of another running container, by id.
    Container(String),
}

#[derive(Clone, Debug, Default)]
pub struct Security {
    pub privileged: bool,
    /// Names as a pod writes them, `ALL` included, applied to the default set.
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub seccomp: Seccomp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Seccomp {
    #[default]
    Unconfined,
    RuntimeDefault,
    /// A JSON profile in the OCI format.
    File(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// On cgroup v1's scale, from 2 to 262144.
    pub cpu_shares: u64,
    /// Microseconds in each 100 ms.
    pub cpu_quota: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub pids: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct LogSpec {
    /// The runtime makes its parents.
    pub path: PathBuf,
    pub max_bytes: u64,
    pub max_files: u32,
}

#[derive(Clone, Debug, Default)]
pub struct ExecSpec {
    pub args: Vec<String>,
    pub stdin: bool,
    pub tty: bool,
    /// The terminal's first columns and rows.
    pub size: (u16, u16),
}

/// What the keeper knows of a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub id: String,
    pub pid: i32,
    pub started_at: Timestamp,
    pub started: Uptime,
    /// The user and groups that it was started with.
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// 128 plus the signal for a killed process. `None` if it was lost with a keeper.
    pub code: Option<i32>,
    pub oom_killed: bool,
    pub finished_at: Timestamp,
    pub finished: Uptime,
}

#[derive(Clone, Debug)]
pub struct StartFailure {
    pub stage: Stage,
    pub error: Error,
}

/// Where the kubelet and containerd would have met a fault, which decides how a pod reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Resolving a `sub_path`.
    Configure,
    /// Resolving the user, the capabilities, the seccomp profile or mount propagation; or reaching the keeper.
    Create,
    #[default]
    Start,
}

impl From<Error> for StartFailure {
    fn from(error: Error) -> Self {
        Self { stage: Stage::Start, error }
    }
}
