//! A cgroup that holds coracle to 64 MiB, with no swap, and counts its CPU time.
//!
//! `CAPPED_BINARY` names a release build to run there, which gets one second of CPU for each input.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{DEADLINE, Output, Process, TestNode};

const MEMORY_BYTES: u64 = 64 << 20;
const RELEASE_CPU: Duration = Duration::from_secs(1);
/// Unoptimised code is some twenty times slower. This catches only work that grows faster than its input.
const DEBUG_CPU: Duration = Duration::from_secs(60);

pub struct Capped {
    // Fields drop in order: the node's processes must go before the cgroup that holds them.
    pub node: TestNode,
    cgroups: Cgroups,
    max_cpu: Duration,
}

/// The same one twice, unless the memory controller is on cgroup v1.
struct Cgroups {
    unified: PathBuf,
    memory: PathBuf,
}

impl Capped {
    pub fn new() -> Self {
        let (mut node, release) = (TestNode::new(), std::env::var_os("CAPPED_BINARY"));
        let max_cpu = if release.is_some() { RELEASE_CPU } else { DEBUG_CPU };
        node.binary = release.map_or(node.binary.clone(), PathBuf::from);
        Self { cgroups: Cgroups::new(&format!("{}-cap", node.cgroup_parent())), node, max_cpu }
    }

    /// The same command, inside the cap.
    pub fn around(&self, inner: &Command) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", r#"echo $$ >"$0/cgroup.procs"; echo $$ >"$1/cgroup.procs"; shift; exec "$@""#]);
        command.args([&self.cgroups.unified, &self.cgroups.memory]).arg(inner.get_program()).args(inner.get_args());
        command.env_clear().envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn coracle(&self, args: &[&str]) -> Output {
        Process::spawn(&mut self.around(&self.node.command(args))).wait()
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.node.start_with(&mut self.around(&self.node.agent_command()));
    }

    /// Runs `work`, which gives coracle one input, and holds coracle to its CPU time for it.
    #[track_caller]
    pub fn promptly(&mut self, what: &str, work: impl FnOnce(&mut Self)) {
        let spent = self.measure(what, work);
        assert!(spent <= self.max_cpu, "{what} took {spent:?} of CPU");
    }

    /// Prints what `work` cost coracle, and returns the CPU time.
    #[track_caller]
    pub fn measure(&mut self, what: &str, work: impl FnOnce(&mut Self)) -> Duration {
        let cpu = |this: &Self| Duration::from_micros(number(&this.cgroups.unified, &["cpu.stat"], "usage_usec "));
        // Only cgroup v1 can forget its peak.
        let _ = fs::write(self.cgroups.memory.join("memory.max_usage_in_bytes"), "0");
        let before = cpu(self);
        work(self);
        self.assert_alive(what);
        let spent = cpu(self) - before;
        let peak = number(&self.cgroups.memory, &["memory.max_usage_in_bytes", "memory.peak", "memory.current"], "");
        println!("{:6} ms of CPU {:3} MiB  {what}", spent.as_millis(), peak >> 20);
        spent
    }

    /// Waits until `said` gives text that holds `want`.
    #[track_caller]
    pub fn wait_to_hear(&self, want: &str, said: impl Fn(&TestNode) -> String) {
        super::eventually(want, || {
            self.assert_alive(want);
            let said = said(&self.node);
            if said.contains(want) { Ok(()) } else { Err(said) }
        });
    }

    #[track_caller]
    fn assert_alive(&self, what: &str) {
        let kills = number(&self.cgroups.memory, &["memory.oom_control", "memory.events"], "oom_kill ");
        assert_eq!(kills, 0, "{what}: coracle was killed for want of memory");
    }
}

/// What follows `key` in the first of these files that exists.
fn number(cgroup: &Path, files: &[&str], key: &str) -> u64 {
    let text = files.iter().find_map(|file| fs::read_to_string(cgroup.join(file)).ok()).unwrap();
    text.lines().find_map(|line| line.strip_prefix(key)).unwrap().parse().unwrap()
}

impl Cgroups {
    fn new(name: &str) -> Self {
        let root = Path::new("/sys/fs/cgroup");
        let is_unified = root.join("cgroup.controllers").exists();
        let [unified, memory] = if is_unified { ["", ""] } else { ["unified", "memory"] };
        let cgroups = Self { unified: root.join(unified).join(name), memory: root.join(memory).join(name) };
        fs::create_dir_all(&cgroups.unified).and(fs::create_dir_all(&cgroups.memory)).unwrap();
        let (limit, swap) = if is_unified {
            fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
            ("memory.max", "memory.swap.max")
        } else {
            ("memory.limit_in_bytes", "memory.swappiness")
        };
        fs::write(cgroups.memory.join(limit), MEMORY_BYTES.to_string()).expect("a memory controller");
        // A kernel with no swap has no such file.
        let _ = fs::write(cgroups.memory.join(swap), "0");
        cgroups
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let began = Instant::now();
        for cgroup in [&self.unified, &self.memory] {
            while fs::remove_dir(cgroup).is_err() && cgroup.exists() && began.elapsed() < DEADLINE {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }
}
