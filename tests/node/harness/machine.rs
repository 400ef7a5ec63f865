//! What a test node takes for its machine: mount and network namespaces and a cgroup, all its own.
//!
//! Its one link, `eth0`, leads to a neighbour's namespace and no further, so no test can reach a real network.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::mount::{self, MountFlags, MountPropagationFlags as Propagation, UnmountFlags};
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;

use super::{DEADLINE, netlink};

pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
/// The node's default gateway. It has no route to pods.
pub const NEIGHBOUR_IP: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 2);

pub struct Machine {
    mounts: File,
    network: File,
    neighbour: File,
    /// Relative to the root of each hierarchy.
    pub cgroup: String,
    first_mounts: BTreeSet<PathBuf>,
    first_links: BTreeSet<String>,
}

impl Machine {
    pub fn new(scratch: &Path, cgroup: String) -> Self {
        let neighbour = on_new_thread(|| {
            unshare(UnshareFlags::NEWNET);
            own_namespace("net")
        });
        let machine = on_new_thread(|| {
            unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS);
            arrange_mounts(scratch);
            netlink::add_veth("eth0", "eth0", neighbour.as_fd());
            configure_links(NODE_IP);
            netlink::add_default_route(NEIGHBOUR_IP);
            let (mounts, network) = (own_namespace("mnt"), own_namespace("net"));
            Self { mounts, network, neighbour, cgroup, first_mounts: mount_points(), first_links: links() }
        });
        machine.on_neighbour(|| configure_links(NEIGHBOUR_IP));
        machine
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        within(&[&self.mounts, &self.network], work)
    }

    pub fn on_neighbour<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        within(&[&self.neighbour], work)
    }

    /// `nsenter` becomes the program, so the child's pid is the program's.
    pub fn command(&self, program: &Path) -> Command {
        let path = |namespace: &File| format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
        let mut command = Command::new("nsenter");
        command.arg(format!("--mount={}", path(&self.mounts))).arg(format!("--net={}", path(&self.network)));
        command.arg("--").arg(program);
        command
    }

    /// The cgroups below this machine's, in every hierarchy, children first.
    fn cgroups(&self) -> Vec<PathBuf> {
        self.top_cgroups().iter().flat_map(|top| directories_below(top)).collect()
    }

    /// Live processes in this machine's namespaces or cgroups.
    pub fn processes(&self) -> Vec<u32> {
        let cgroup = format!("/{}/", self.cgroup);
        let shares = |pid: u32, kind: &str, ours: &File| {
            fs::metadata(format!("/proc/{pid}/ns/{kind}")).map(|theirs| theirs.ino() == ours.metadata().unwrap().ino())
        };
        let is_ours = |pid: u32| -> std::io::Result<bool> {
            // A zombie has no namespaces, so it leaves here.
            Ok(shares(pid, "mnt", &self.mounts)?
                || shares(pid, "net", &self.network)?
                || fs::read_to_string(format!("/proc/{pid}/cgroup"))?.contains(&cgroup))
        };
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| is_ours(pid).unwrap_or(false)).collect()
    }

    /// Describes all that was not here at the start, but for mounts under `exempt`.
    pub fn leftovers(&self, exempt: &Path) -> Vec<String> {
        let (mounts, links, has_table) = self.inside(|| (mount_points(), links(), netlink::has_nftables_table()));
        let mounts = mounts.difference(&self.first_mounts).filter(|path| !path.starts_with(exempt));
        let describe = |pid| {
            let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            format!("process {pid}: {}", command.replace('\0', " "))
        };
        (self.processes().into_iter().map(describe))
            .chain(mounts.map(|path| format!("mount {}", path.display())))
            .chain(self.cgroups().iter().map(|path| format!("cgroup {}", path.display())))
            .chain(links.difference(&self.first_links).map(|name| format!("link {name}")))
            .chain(has_table.then(|| "an nftables table".into()))
            .collect()
    }

    fn top_cgroups(&self) -> Vec<PathBuf> {
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        let root = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup" | "cgroup2", ..] if path.starts_with("/sys/") => Some(PathBuf::from(path)),
            _ => None,
        };
        table.lines().filter_map(root).map(|root| root.join(&self.cgroup)).filter(|top| top.is_dir()).collect()
    }
}

/// Clears away by force what a failed test left. Mounts and links go with the namespaces.
impl Drop for Machine {
    fn drop(&mut self) {
        let began = Instant::now();
        loop {
            let processes = self.processes();
            for pid in processes.iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            for cgroup in self.cgroups().into_iter().chain(self.top_cgroups()) {
                let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
                let _ = fs::remove_dir(cgroup);
            }
            if (processes.is_empty() && self.top_cgroups().is_empty()) || began.elapsed() > DEADLINE {
                return;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Namespaces belong to threads, and the test's own thread must keep the host's.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn within<T: Send>(namespaces: &[&File], work: impl FnOnce() -> T + Send) -> T {
    on_new_thread(|| {
        // Threads that share a root and a working directory cannot change mount namespace.
        unshare(UnshareFlags::FS);
        for namespace in namespaces {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        }
        work()
    })
}

#[expect(deprecated, reason = "unsound only with the FILES flag, which no caller passes")]
fn unshare(flags: UnshareFlags) {
    rustix::thread::unshare(flags).expect("these tests need root, and a kernel with namespaces");
}

fn own_namespace(kind: &str) -> File {
    File::open(format!("/proc/thread-self/ns/{kind}")).unwrap()
}

fn arrange_mounts(scratch: &Path) {
    mount::mount_change("/", Propagation::PRIVATE | Propagation::REC).unwrap();

    // sysfs shows the links of the network namespace that mounted it.
    let sys = scratch.join("sys");
    fs::create_dir(&sys).unwrap();
    mount::mount("sysfs", &sys, "sysfs", MountFlags::empty(), None).unwrap();
    mount::mount_bind_recursive("/sys/fs/cgroup", sys.join("fs/cgroup")).unwrap();
    mount::unmount("/sys", UnmountFlags::DETACH).unwrap();
    mount::mount_move(&sys, "/sys").unwrap();

    let resolver = scratch.join("resolv.conf");
    fs::write(&resolver, format!("nameserver {NEIGHBOUR_IP}\noptions timeout:1 attempts:1\n")).unwrap();
    if Path::new("/etc/resolv.conf").exists() {
        mount::mount_bind(&resolver, "/etc/resolv.conf").unwrap();
    }

    // As under systemd, so that a container's mount can leak to here, where it is noticed.
    mount::mount_change("/", Propagation::SHARED | Propagation::REC).unwrap();
}

fn configure_links(address: Ipv4Addr) {
    netlink::set_up("lo");
    netlink::add_address("eth0", address, 24);
    netlink::set_up("eth0");
}

fn mount_points() -> BTreeSet<PathBuf> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    table.lines().filter_map(|line| line.split(' ').nth(4)).map(PathBuf::from).collect()
}

fn links() -> BTreeSet<String> {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned())).collect()
}

fn directories_below(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    children.flat_map(|child| directories_below(&child).into_iter().chain([child])).collect()
}
