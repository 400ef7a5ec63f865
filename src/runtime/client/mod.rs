//! The agent's side of the keeper. It starts one whenever none answers, so a lost keeper is replaced by the next
//! request, or at once if anyone is waiting for a container.

mod session;
mod spawn;

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use smol::lock::Mutex;

use super::launch::Plan;
use super::protocol::{self, Home, Op, Reply, Request, Start, State, Streams, path_text};
use super::{Cgroups, ContainerSpec, ExecSpec, Exit, Pid, Record, Stage, StartFailure, logs};
use crate::sys::clock::Uptime;
use crate::sys::dirs::Dirs;
use crate::sys::pool::DISK;
use crate::sys::task::Boxed;
use crate::sys::{Context, Error, Result, mount, printable, socket};
pub use session::Session;
use session::{Connection, lost};

/// The pauses between tries, when keepers die as soon as they are asked, or an old one is slow to let go.
const RETRY_MILLIS: [u64; 7] = [0, 5, 20, 100, 500, 2000, LONGEST_PAUSE];
const LONGEST_PAUSE: u64 = 5000;

#[derive(Clone)]
pub struct Keeper(Rc<Shared>);

struct Shared {
    dirs: Dirs,
    cgroup_parent: String,
    spawning: Mutex<()>,
    /// This process has started a keeper.
    spawned: Cell<bool>,
    shut_down: Cell<bool>,
}

impl Keeper {
    pub async fn connect(dirs: &Dirs, cgroups: &Cgroups) -> Result<Self> {
        let (dirs, cgroup_parent) = (dirs.clone(), cgroups.parent().into());
        let (spawning, spawned, shut_down) = Default::default();
        let keeper = Self(Rc::new(Shared { dirs, cgroup_parent, spawning, spawned, shut_down }));
        keeper.dial().await?;
        Ok(keeper)
    }

    /// Has the keeper run this binary, if it does not. That ends exec and attach sessions, so it comes before any. After
    /// a failure the keeper serves on as it was.
    pub async fn upgrade(&self) {
        if self.0.spawned.get() {
            return;
        }
        let upgraded = async {
            let dirs = self.0.dirs.clone();
            let binary = {
                let _alone = self.0.spawning.lock().await;
                DISK.run(move || spawn::protected_binary(&dirs)).await?
            };
            self.insist(Request::new(Op::Upgrade, ""), Some(binary.into())).await?.checked()
        };
        if let Err(error) = upgraded.await {
            let cause = error.to_string();
            let cause =
                if cause.starts_with(protocol::NOT_UNDERSTOOD) { "it is too old to change in place" } else { &cause };
            log::warn!("the keeper stays at its version until `coracle stop` or a reboot: {}", printable(cause));
        }
    }

    /// Every container that has been started and not forgotten. A launch that an earlier agent asked for is either
    /// on the list or will never run.
    pub async fn list(&self) -> Result<Vec<Record>> {
        let reply = self.call(Request::new(Op::List, "")).await?;
        Ok(reply.states.into_iter().filter_map(State::into_record).collect())
    }

    /// Returns once the program runs. A known id gives its record. After a failure, nothing of the container is left.
    pub async fn start(&self, spec: &ContainerSpec) -> Result<Record, StartFailure> {
        let reply = self.launch(spec).await.map_err(|error| StartFailure { stage: Stage::Create, error })?;
        let stage = reply.stage.unwrap_or_default();
        let started = reply.checked().and_then(only_record);
        if started.is_err() {
            let (scratch, log) = (spec.scratch.clone(), spec.log.path.clone());
            let _ = DISK.run(move || mount::remove_tree(&scratch).and(logs::remove(&log))).await;
        }
        started.map_err(|error| StartFailure { stage, error })
    }

    async fn launch(&self, spec: &ContainerSpec) -> Result<Reply> {
        let plan = Plan::new(spec)?;
        let pid_of = match &spec.pid {
            Pid::Private | Pid::Host => None,
            Pid::Container(id) => Some(id.clone()),
            Pid::Pod(key) => {
                let id = protocol::pause_id(key);
                let start =
                    Start { cgroup: path_text(&Path::new(&spec.cgroup).with_file_name(&id))?, ..Start::default() };
                self.send_plan(&id, start, &Plan::joining(&spec.sandbox)?).await?.checked()?;
                Some(id)
            }
        };
        let start = Start {
            cgroup: spec.cgroup.clone(),
            host_pid: spec.pid == Pid::Host,
            pid_of,
            log: path_text(&spec.log.path)?,
            log_max_bytes: spec.log.max_bytes,
            log_max_files: spec.log.max_files,
            stdin: spec.stdin,
            stdin_once: spec.stdin_once,
            tty: spec.tty,
        };
        self.send_plan(&spec.id, start, &plan).await
    }

    async fn send_plan(&self, id: &str, start: Start, plan: &Plan) -> Result<Reply> {
        let mut file = File::from(memfd_create("plan", MemfdFlags::CLOEXEC).context(|| "cannot create a memory file")?);
        file.write_all(&protocol::encode(plan))?;
        self.insist(Request { start: Some(start), ..Request::new(Op::Start, id) }, Some(file)).await
    }

    /// By the time it returns, the log is complete and the container's cgroup is gone.
    pub async fn wait(&self, id: &str) -> Result<Exit> {
        only_record(self.call(Request::new(Op::Wait, id)).await?)?.exit.ok_or_else(lost)
    }

    /// Signals the first process. One that has ended is no error.
    pub async fn signal(&self, id: &str, signal: i32) -> Result<()> {
        self.call(Request { signal: Some(signal), ..Request::new(Op::Signal, id) }).await.map(drop)
    }

    /// Kills the container if need be, and drops its record. The caller removes `scratch` and the log.
    pub async fn forget(&self, id: &str) -> Result<()> {
        self.call(Request::new(Op::Forget, id)).await.map(drop)
    }

    /// Ends a pod's pause process, if it has one.
    pub async fn release_pod(&self, key: &str) -> Result<()> {
        self.forget(&protocol::pause_id(key)).await
    }

    /// Returns once the program runs.
    pub async fn exec(&self, id: &str, spec: &ExecSpec) -> Result<Session> {
        let ExecSpec { args, stdin, tty, size: (columns, rows) } = spec.clone();
        self.open(Op::Exec, id, Streams { args, stdin, tty, columns: Some(columns), rows: Some(rows) }).await
    }

    /// Gives the output from now on. The session has `stdin` only if the container takes input.
    pub async fn attach(&self, id: &str, stdin: bool) -> Result<Session> {
        self.open(Op::Attach, id, Streams { stdin, ..Streams::default() }).await
    }

    /// Kills and forgets every container, and ends the keeper. Later requests fail.
    pub async fn shutdown(&self) -> Result<()> {
        let mut connection = self.dial().await?;
        self.0.shut_down.set(true);
        connection
            .ask(&Request::new(Op::Shutdown, ""), None)
            .await
            .map_or(Ok(()), |refusal| refusal?.checked().map(drop))
    }

    /// For as long as this is awaited, and so until this process dies: once it is not, the keeper kills every container
    /// and ends. A keeper that is lost is replaced at once.
    pub async fn tether(&self) {
        while !self.0.shut_down.get() {
            if let Err(error) = self.call(Request::new(Op::Tether, "")).await
                && !self.0.shut_down.get()
            {
                log::warn!("pods may outlive this process: {error}");
                smol::Timer::after(Duration::from_secs(5)).await;
            }
        }
    }

    /// Never repeated, since the command may have run.
    fn open(&self, op: Op, id: &str, streams: Streams) -> Boxed<'_, Result<Session>> {
        let request = Request { session: Some(streams), ..Request::new(op, id) };
        Box::pin(async move {
            let mut connection = self.dial().await?;
            let reply = connection.ask(&request, None).await.ok_or_else(lost)??.checked()?;
            Session::new(connection, &reply.passed)
        })
    }

    async fn call(&self, request: Request) -> Result<Reply> {
        self.insist(request, None).await?.checked()
    }

    /// Repeats the request to the next keeper if this one dies. A launch that a keeper may have heard is never given up,
    /// since the container may be running, and the caller would start another.
    fn insist(&self, request: Request, file: Option<File>) -> Boxed<'_, Result<Reply>> {
        Box::pin(async move {
            let (mut pauses, mut in_doubt) = (RETRY_MILLIS.iter(), false);
            loop {
                let mut connection = match self.dial().await {
                    Err(error) if in_doubt && !self.0.shut_down.get() => {
                        log::warn!("container {} may or may not have started: {error}", request.id);
                        smol::Timer::after(Duration::from_millis(LONGEST_PAUSE)).await;
                        continue;
                    }
                    connection => connection?,
                };
                let asked = Uptime::now();
                if let Some(reply) = connection.ask(&request, file.as_ref().map(AsFd::as_fd)).await {
                    return reply;
                }
                if Uptime::now().since(asked) > Duration::from_secs(1) {
                    pauses = RETRY_MILLIS.iter();
                }
                in_doubt = request.op == Op::Start;
                let pause = pauses.next().copied().or(in_doubt.then_some(LONGEST_PAUSE)).ok_or_else(lost)?;
                smol::Timer::after(Duration::from_millis(pause)).await;
            }
        })
    }

    fn dial(&self) -> Boxed<'_, Result<Connection>> {
        Box::pin(async move {
            if let Some(connection) = self.try_dial()? {
                return Ok(connection);
            }
            let _alone = self.0.spawning.lock().await;
            for millis in RETRY_MILLIS {
                smol::Timer::after(Duration::from_millis(millis)).await;
                if let Some(connection) = self.try_dial()? {
                    return Ok(connection);
                }
                let (dirs, parent) = (self.0.dirs.clone(), self.0.cgroup_parent.clone());
                DISK.run(move || spawn::keeper(&dirs, &parent)).await.context(|| "cannot start the keeper")?;
                self.0.spawned.set(true);
                if let Some(connection) = self.try_dial()? {
                    return Ok(connection);
                }
            }
            Err(Error::new("a keeper holds the lock but does not listen").remedy("Run `coracle reset`."))
        })
    }

    /// `None` if no keeper listens.
    fn try_dial(&self) -> Result<Option<Connection>> {
        if self.0.shut_down.get() {
            return Err(Error::new("the keeper has been shut down"));
        }
        match socket::connect(&Home::of(&self.0.dirs).socket()) {
            Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::CONNREFUSED)) => Ok(None),
            socket => Connection::new(socket?).map(Some),
        }
    }
}

fn only_record(mut reply: Reply) -> Result<Record> {
    reply.states.pop().and_then(State::into_record).ok_or_else(|| Error::new("the container never started"))
}
