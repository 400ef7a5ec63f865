//! How a process becomes the keeper.

use std::fs::File;
use std::os::fd::{AsFd, RawFd};
use std::path::Path;

use rustix::event::epoll::EventFlags;
use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, StatxFlags, flock, statx};
use rustix::io::Errno;
use rustix::process::{self as os, DumpableBehavior, Resource, Rlimit};
use rustix::thread::move_into_link_name_space;

use super::container::Container;
use super::host::Host;
use super::{Keeper, clients, handover};
use crate::runtime::Cgroups;
use crate::runtime::protocol::Home;
use crate::sys::dirs::Dirs;
use crate::sys::process::{self, SingleThread};
use crate::sys::{Context, Error, Result, files, mount, socket};

/// What containers inherit, where the machine allows as many.
const OPEN_FILES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub enum Origin {
    /// An agent has found no keeper.
    Agent,
    /// This process was the keeper under another binary, and has left its hand-over at this descriptor.
    Upgrade(RawFd),
    /// The keeper wants to know whether this binary could take over.
    Rehearsal(RawFd),
}

/// Whoever starts the keeper reads its standard error, which closes without a word once it is serving, or has found
/// that another keeper is. `clear_up` runs once the containers of a tethered agent that died have been killed.
pub fn run_keeper(dirs: Dirs, cgroup_parent: &str, origin: Origin, clear_up: &dyn Fn()) -> Result<()> {
    let thread = SingleThread::check()?;
    let home = Home::of(&dirs);
    let (host, (lock, listener, containers)) = match origin {
        Origin::Agent => {
            thread.detach()?;
            let lock = File::create(home.lock()).cannot("create", &home.lock())?;
            match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => return Ok(()),
                locked => locked.cannot("lock", &home.lock())?,
            }
            refuse_chroot()?;
            let host = become_host(dirs, cgroup_parent, thread)?;
            host.cgroups.join_as_keeper()?;
            let containers = adopt_all(&host, &home)?;
            let listener = socket::listen(&home.socket())?;
            listener.set_nonblocking(true)?;
            (host, (lock.into(), listener.into(), containers))
        }
        Origin::Upgrade(file) | Origin::Rehearsal(file) => {
            let host = become_host(dirs, cgroup_parent, thread)?;
            let taken = handover::take_over(&host, file)?;
            (host, taken)
        }
    };
    let child_signals = host.poller.reading(process::child_signals()?)?;
    let listener = host.poller.watch(listener, EventFlags::IN | EventFlags::ET)?;
    if matches!(origin, Origin::Rehearsal(_)) {
        return Ok(());
    }
    release_streams()?;
    let clients = Vec::new();
    let mut keeper =
        Keeper { host, lock, listener, child_signals, containers, clients, closing: false, abandoned: false };
    // The signals of children that ended during a hand-over are gone.
    keeper.reap();
    keeper.serve()?;
    if keeper.abandoned {
        clear_up();
    }
    // The client learns of the end when its socket closes, and may start another keeper at once.
    let _ = std::fs::remove_file(home.socket());
    drop(keeper.lock);
    process::exit(0)
}

fn become_host(dirs: Dirs, cgroup_parent: &str, thread: SingleThread) -> Result<Host> {
    set_up_process().context(|| "cannot set up the keeper's process")?;
    let cgroups = Cgroups::open(cgroup_parent, &dirs.id)?;
    Host::new(dirs, cgroups, thread)
}

fn adopt_all(host: &Host, home: &Home) -> Result<Vec<Container>> {
    let mut containers = Vec::new();
    for id in files::list(&home.containers())? {
        match Container::adopt(host, &id.to_string_lossy()).context(|| format!("cannot adopt container {id:?}"))? {
            Some(container) => clients::insert(&mut containers, container),
            None => mount::remove_tree(&home.containers().join(id))?,
        }
    }
    Ok(containers)
}

/// Under a chroot, a container's root would have the outer system above it. The container could climb out, and an
/// exec, which starts at the top of the mount namespace, would run outside.
fn refuse_chroot() -> Result<()> {
    let root = || {
        statx(CWD, "/", AtFlags::empty(), StatxFlags::MNT_ID | StatxFlags::INO)
            .map(|root| (root.stx_mnt_id, root.stx_ino))
    };
    let own = Path::new("/proc/self/ns/mnt");
    let (before, namespace) = (root()?, File::open(own).cannot("open", own)?);
    move_into_link_name_space(namespace.as_fd(), None).cannot("enter", own)?;
    if root()? == before {
        return Ok(());
    }
    Err(Error::new("containers cannot be isolated inside a chroot")
        .remedy("Enter this root with pivot_root or switch_root."))
}

fn set_up_process() -> Result<()> {
    // Launchers inherit this, so no container can look into one, or open the binary through it.
    os::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    os::set_child_subreaper(Some(os::getpid()))?;
    os::chdir("/")?;
    os::umask(Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"coracle-keeper")?;
    process::reset_signals();
    process::ignore_signal(libc::SIGPIPE);
    process::ignore_signal(libc::SIGXFSZ);
    let allow = |files| os::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    allow(Some(OPEN_FILES)).or_else(|_| allow(os::getrlimit(Resource::Nofile).maximum))?;
    // This needs CAP_SYS_RESOURCE. Without it, the keeper is still far too small to be chosen first.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-999");
    Ok(())
}

fn release_streams() -> Result<()> {
    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
    let null = File::options().read(true).write(true).open("/dev/null").cannot("open", "/dev/null".as_ref())?;
    Ok(dup2_stdin(&null).and_then(|()| dup2_stdout(&null)).and_then(|()| dup2_stderr(&null))?)
}
