//! A node's folders and its agent.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tempfile::TempDir;

use super::image::Image;
use super::machine::Machine;
use super::{Output, Process, eventually};

pub const NODE_NAME: &str = "test";

/// How long a process that `reset` has ended may take to vanish.
const SETTLING: Duration = Duration::from_secs(20);

pub struct TestNode {
    /// The program that the node's commands run.
    pub binary: PathBuf,
    /// More flags for `coracle run`, from the next start on.
    pub flags: Vec<String>,
    agent: Option<Process>,
    ended_agents_log: String,
    // Fields drop in order: the mounts must go before the folder that holds them.
    machine: Machine,
    scratch: TempDir,
}

impl TestNode {
    /// A node whose agent has not started.
    pub fn new() -> Self {
        // On a disk, as a real state folder is; /tmp is often a tmpfs.
        let parent = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from).canonicalize().unwrap();
        let scratch = TempDir::with_prefix_in("coracle-test-", parent).unwrap();
        for folder in ["manifests", "files", "home", "tmp"] {
            fs::create_dir(scratch.path().join(folder)).unwrap();
        }
        let cgroup = scratch.path().file_name().unwrap().to_str().unwrap().to_owned();
        Self {
            binary: env!("CARGO_BIN_EXE_coracle").into(),
            flags: Vec::new(),
            agent: None,
            ended_agents_log: String::new(),
            machine: Machine::new(scratch.path(), cgroup),
            scratch,
        }
    }

    #[track_caller]
    pub fn started() -> Self {
        let mut node = Self::new();
        node.start();
        node
    }

    pub fn state_dir(&self) -> PathBuf {
        self.scratch.path().join("state")
    }

    pub fn manifests(&self) -> PathBuf {
        self.scratch.path().join("manifests")
    }

    /// A folder for the test's own files, such as `hostPath` data. Mounts below it do not count as leftovers.
    pub fn files(&self) -> PathBuf {
        self.scratch.path().join("files")
    }

    pub fn cgroup_parent(&self) -> &str {
        &self.machine.cgroup
    }

    /// Runs `work` with the node's view of mounts and the network. Its threads and sockets stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.machine.inside(work)
    }

    /// Runs `work` in the network namespace of the machine at the other end of the node's link.
    pub fn on_neighbour<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.machine.on_neighbour(work)
    }

    /// Any program, on the node, with none of the developer's proxies or credentials.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.machine.command(program.as_ref());
        command.env_clear().stdin(Stdio::null()).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.scratch.path().join("home")).env("TMPDIR", self.scratch.path().join("tmp"));
        command.env("CORACLE_STATE_DIR", self.state_dir()).env("RUST_BACKTRACE", "1");
        command
    }

    /// `coracle ARGS` for this node, to adjust and pass to `Process::spawn`.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    /// Runs `coracle ARGS` to its end.
    #[track_caller]
    pub fn coracle(&self, args: &[&str]) -> Output {
        Process::spawn(&mut self.command(args)).wait()
    }

    /// The `coracle run` command that `start` uses.
    pub fn agent_command(&self) -> Command {
        let mut command = self.command(&["run", "--node-name", NODE_NAME, "--cgroup-parent", self.cgroup_parent()]);
        command.arg("--manifests").arg(self.manifests()).arg("--state-dir").arg(self.state_dir()).args(&self.flags);
        command
    }

    /// Starts the agent and waits until it answers.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(&mut self.agent_command());
    }

    #[track_caller]
    pub fn start_with(&mut self, command: &mut Command) {
        assert!(self.agent.is_none(), "the agent is running already");
        self.agent = Some(Process::spawn(command));
        eventually("the agent to answer", || {
            if let Some(output) = self.agent.as_mut().and_then(Process::ended) {
                panic!("the agent ended with {} as it started", output.code);
            }
            let answer = self.coracle(&["pods"]);
            if answer.code == 0 { Ok(()) } else { Err(answer.stderr) }
        });
    }

    #[track_caller]
    pub fn agent(&self) -> &Process {
        self.agent.as_ref().expect("the agent is not running")
    }

    /// `kill -9` of the agent alone.
    #[track_caller]
    pub fn kill(&mut self) {
        self.agent().signal(Signal::KILL);
        self.wait_for_exit();
    }

    /// Waits for the agent to end, after a signal or `coracle stop`.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> Output {
        let output = self.agent.as_mut().expect("the agent is not running").wait();
        self.agent = None;
        self.ended_agents_log += &format!("{}{}[ended with {}]\n", output.stdout, output.stderr, output.code);
        output
    }

    /// Runs a script on the node, with the state folder as `$0`.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        Process::spawn(self.program("sh").args(["-c", script]).arg(self.state_dir())).wait().success()
    }

    /// All that this node's agents have printed.
    pub fn agent_log(&self) -> String {
        let running = self.agent.as_ref().map(|agent| agent.stdout() + &agent.stderr());
        self.ended_agents_log.clone() + &running.unwrap_or_default()
    }

    /// Writes a file into the manifest folder in one step.
    pub fn write_manifest(&self, file: &str, text: impl AsRef<[u8]>) {
        let draft = self.scratch.path().join("draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, self.manifests().join(file)).unwrap();
    }

    #[track_caller]
    pub fn import(&self, name: &str, image: &Image) {
        let archive = self.scratch.path().join("image.tar");
        fs::write(&archive, image.oci_archive(name)).unwrap();
        self.coracle(&["image", "import", archive.to_str().unwrap()]).success();
    }

    /// The pids of the agent, the keeper, the containers and any command that is running on the node.
    pub fn processes(&self) -> Vec<u32> {
        self.machine.processes()
    }

    /// A line for each process, mount, cgroup, link and nftables table that a new node does not have.
    pub fn leftovers(&self) -> Vec<String> {
        self.machine.leftovers(&self.files())
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let began = Instant::now();
        while let left @ [_, ..] = &self.leftovers()[..] {
            assert!(began.elapsed() < SETTLING, "left behind:\n{}", left.join("\n"));
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn reset(&mut self) {
        if let Some(output) = self.agent.as_mut().and_then(Process::ended) {
            panic!("the agent ended by itself, with {}", output.code);
        }
        self.coracle(&["reset"]).success();
        self.assert_nothing_left();
    }
}

impl Drop for TestNode {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the agent's log ---\n{}", self.agent_log());
        } else if let Err(panic) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.reset())) {
            eprintln!("--- the agent's log ---\n{}", self.agent_log());
            std::panic::resume_unwind(panic);
        }
    }
}
