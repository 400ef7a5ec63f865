//! What the agent and the keeper say to each other, and what the keeper stores.
//!
//! A connection carries one request and its replies, each a line of JSON. Any new field must be an `Option` that is
//! `None` while unused: then a new agent can drive an old keeper, which refuses only what it would get wrong.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use miniserde::json::{self, Value};
use miniserde::{Deserialize, Serialize};

use super::{Exit, Record, Stage};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::dirs::Dirs;
use crate::sys::root::fd_path;
use crate::sys::{Error, Result};

/// Raised only when an existing field changes its meaning.
pub const VERSION: u32 = 1;
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// What any version says of a request that it does not have.
pub const NOT_UNDERSTOOD: &str = "the agent and the keeper do not understand each other";
const PAUSE_PREFIX: &str = "pause-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    List,
    /// Comes with a file that holds the launcher's `Plan`. The keeper never reads it, so it holds no pod's secrets.
    Start,
    Wait,
    Signal,
    Forget,
    /// Answered twice: with the streams, then with the exit code. So is `Attach`.
    Exec,
    Attach,
    Shutdown,
    /// Never answered. When its connection closes, the keeper shuts down.
    Tether,
    /// Comes with a binary. A keeper that runs another hangs up as it becomes this one, and is asked again.
    Upgrade,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub op: Op,
    pub id: String,
    pub signal: Option<i32>,
    pub start: Option<Start>,
    pub session: Option<Streams>,
}

impl Request {
    pub fn new(op: Op, id: &str) -> Self {
        Self { version: VERSION, op, id: id.into(), signal: None, start: None, session: None }
    }
}

/// The keeper's part in running a container.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Start {
    pub cgroup: String,
    pub host_pid: bool,
    /// The container whose pid namespace this one joins.
    pub pid_of: Option<String>,
    /// Empty for a pause process, which has no streams.
    pub log: String,
    pub log_max_bytes: u64,
    pub log_max_files: u32,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Streams {
    pub args: Vec<String>,
    pub stdin: bool,
    pub tty: bool,
    pub columns: Option<u16>,
    pub rows: Option<u16>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    pub error: Option<String>,
    /// Goes with the error of a launch.
    pub stage: Option<Stage>,
    pub states: Vec<State>,
    /// What each descriptor that comes with this reply is.
    pub passed: Vec<Passed>,
    pub code: Option<i32>,
}

impl Reply {
    pub fn checked(mut self) -> Result<Self> {
        self.error.take().map_or(Ok(self), |cause| Err(Error::new(cause)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Passed {
    Stdin,
    Stdout,
    Stderr,
    Terminal,
}

/// A container's record. It is stored before each step that could not be undone without it.
#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    pub id: String,
    pub boot_id: String,
    pub start: Start,
    /// `None` until the launcher is told to run the program.
    pub run: Option<Run>,
    pub end: Option<End>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub pid: i32,
    pub start_ticks: u64,
    pub at: Moment,
    pub identity: Identity,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    pub code: Option<i32>,
    pub oom_killed: bool,
    pub at: Moment,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Moment {
    seconds: i64,
    nanos: u32,
    uptime: u64,
}

impl Moment {
    pub fn now() -> Self {
        let Timestamp { seconds, nanos } = Timestamp::now();
        Self { seconds, nanos, uptime: Uptime::now().0 }
    }

    fn clocks(self) -> (Timestamp, Uptime) {
        (Timestamp { seconds: self.seconds, nanos: self.nanos }, Uptime(self.uptime))
    }
}

impl State {
    pub fn into_record(self) -> Option<Record> {
        let Run { pid, at, identity: Identity { uid, gid, groups }, .. } = self.run?;
        let (started_at, started) = at.clocks();
        let exit = self.end.map(|End { code, oom_killed, at }| {
            let (finished_at, finished) = at.clocks();
            Exit { code, oom_killed, finished_at, finished }
        });
        Some(Record { id: self.id, pid, started_at, started, uid, gid, groups, exit })
    }
}

/// The keeper runs a pod's pause process as one more container, under this id.
pub fn pause_id(pod_key: &str) -> String {
    format!("{PAUSE_PREFIX}{pod_key}")
}

pub fn is_pause(id: &str) -> bool {
    id.starts_with(PAUSE_PREFIX)
}

pub fn encode(message: &dyn Serialize) -> Vec<u8> {
    let mut line = json::to_string(message).into_bytes();
    line.push(b'\n');
    line
}

pub fn decode<T: Deserialize>(bytes: &[u8]) -> Result<T> {
    let parsed = str::from_utf8(bytes).ok().and_then(|text| json::from_str(text).ok());
    parsed.ok_or_else(|| outdated(NOT_UNDERSTOOD.into()))
}

/// Like `decode`, for orders: one that was followed in part might leave a container less confined than was asked.
pub fn decode_strictly<T: Deserialize + Serialize>(bytes: &[u8]) -> Result<T> {
    let message = decode(bytes)?;
    refuse_unknown(bytes, &message)?;
    Ok(message)
}

fn refuse_unknown(sent: &[u8], understood: &dyn Serialize) -> Result<()> {
    match unknown_field(&decode(sent)?, &decode(&encode(understood))?) {
        Some(name) => Err(outdated(format!("the running keeper does not know the field {name:?}"))),
        None => Ok(()),
    }
}

/// It descends only where `known` does, so no deeper than our own types.
fn unknown_field<'a>(sent: &'a Value, known: &Value) -> Option<&'a str> {
    match (sent, known) {
        (Value::Object(sent), Value::Object(known)) => sent.iter().find_map(|(name, value)| match known.get(name) {
            Some(known) => unknown_field(value, known),
            None => (!matches!(value, Value::Null)).then_some(name.as_str()),
        }),
        (Value::Array(sent), Value::Array(known)) => {
            sent.iter().zip(known.iter()).find_map(|(a, b)| unknown_field(a, b))
        }
        _ => None,
    }
}

pub fn outdated(cause: String) -> Error {
    Error::new(cause).remedy("Run `coracle stop` and start the node again, so that both are one version.")
}

/// Runs `binary` as the keeper.
pub fn keeper_command(binary: &OwnedFd, dirs: &Dirs, cgroup_parent: &str) -> Command {
    let mut command = Command::new(fd_path(binary));
    command.arg0("coracle").args(["keeper", "--state-dir"]).arg(&dirs.state).args(["--cgroup-parent", cgroup_parent]);
    command.env_clear();
    command
}

/// A path as messages carry it.
pub fn path_text(path: &Path) -> Result<String> {
    let text = path.to_str().ok_or_else(|| Error::new(format!("the path {path:?} is not UTF-8")).remedy("Rename it."));
    text.map(String::from)
}

/// The keeper's files, on the node's tmpfs.
#[derive(Clone)]
pub struct Home(PathBuf);

impl Home {
    pub fn of(dirs: &Dirs) -> Self {
        Self(dirs.run.join("keeper"))
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("socket")
    }

    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }

    /// Where the binary is briefly mounted.
    pub fn binary(&self) -> PathBuf {
        self.0.join("binary")
    }

    /// An empty directory, on which the keeper builds the root of its blank mount namespace.
    pub fn stage(&self) -> PathBuf {
        self.0.join("stage")
    }

    /// Has a directory for each container, with its record and FIFOs.
    pub fn containers(&self) -> PathBuf {
        self.0.join("containers")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_from_the_future_is_refused_unless_it_is_unused() {
        let request = Request { start: Some(Default::default()), ..Request::new(Op::Start, "a") };
        let text = String::from_utf8(encode(&request)).unwrap();
        let with =
            |field: &str| decode_strictly::<Request>(text.replace("\"tty\"", &format!("{field},\"tty\"")).as_bytes());
        assert_eq!(with("\"jail\":null").unwrap().id, "a");
        assert!(with("\"jail\":true").err().unwrap().to_string().contains("does not know the field \"jail\""));
        assert!(with(&format!("\"jail\":{}{}", "[".repeat(100_000), "]".repeat(100_000))).is_err());
    }
}
