//! Making and becoming processes: what the keeper and the launcher need beyond rustix's safe calls.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{null, null_mut};

use rustix::thread::UnshareFlags;

use super::{Context, Error, Result, files};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The kernel's signal set: 64 bits on every target that we build for.
const SIGNAL_SET_BYTES: usize = 8;

fn check(returned: impl Into<libc::c_long>) -> io::Result<libc::c_long> {
    let returned = returned.into();
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// Proof that this process has one thread, so that a copy of it inherits no held lock. It cannot be sent to
/// another thread, and its holder starts none.
pub struct SingleThread(std::marker::PhantomData<*const ()>);

#[repr(C, align(8))]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

pub struct Fork<'a> {
    pub new_pid_namespace: bool,
    /// A v2 cgroup to be born in. Moving there later would wait for an RCU grace period.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// Besides 0, 1 and 2, the only descriptors that the child has, and so the only ones that it may use.
    pub keep: &'a [BorrowedFd<'a>],
}

impl SingleThread {
    pub fn check() -> Result<Self> {
        match files::list("/proc/self/task".as_ref())?.len() {
            1 => Ok(Self(std::marker::PhantomData)),
            threads => Err(Error::new(format!("/proc shows {threads} threads in a process that must have one"))),
        }
    }

    /// Carries on in a new session, with only descriptors 0, 1 and 2. The calling process exits.
    /// It must be called before the process opens anything.
    pub fn detach(&self) -> Result<()> {
        close_all_but(&[]);
        // SAFETY: there is no other thread whose locks or data the child could find half-changed.
        if check(unsafe { libc::fork() }).context(|| "cannot fork")? != 0 {
            exit(0);
        }
        rustix::process::setsid().map(drop).context(|| "cannot start a session")
    }

    /// Runs `child` in a copy of this process, which exits if it returns. Gives the child's pid and a pidfd.
    pub fn fork(&self, how: &Fork, child: &mut dyn FnMut()) -> io::Result<(i32, OwnedFd)> {
        let mut pidfd: libc::c_int = -1;
        let mut args = CloneArgs {
            flags: u64::from(libc::CLONE_PIDFD.unsigned_abs()),
            pidfd: (&raw mut pidfd).expose_provenance() as u64,
            exit_signal: u64::from(libc::SIGCHLD.unsigned_abs()),
            ..CloneArgs::default()
        };
        if how.new_pid_namespace {
            args.flags |= u64::from(libc::CLONE_NEWPID.unsigned_abs());
        }
        if let Some(cgroup) = how.cgroup {
            args.flags |= CLONE_INTO_CGROUP;
            args.cgroup = u64::from(cgroup.as_raw_fd().unsigned_abs());
        }
        // SAFETY: `args` and `pidfd` outlive the call. Without CLONE_VM the child has its own copy of memory, and
        // with one thread no lock in it is held.
        let pid = check(unsafe { libc::syscall(libc::SYS_clone3, &raw mut args, size_of::<CloneArgs>()) })?;
        if pid == 0 {
            // libc has not seen this fork, so its `abort` would signal the parent's thread id.
            std::panic::set_hook(Box::new(|_| exit(1)));
            close_all_but(how.keep);
            child();
            exit(1);
        }
        // SAFETY: the kernel stored a new descriptor there, which nothing else owns.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        Ok((narrow(pid), pidfd))
    }
}

#[allow(clippy::useless_conversion, reason = "a C long is already 32 bits on ARM")]
fn narrow(returned: libc::c_long) -> i32 {
    i32::try_from(returned).unwrap_or(i32::MAX)
}

fn close_all_but(keep: &[BorrowedFd]) {
    let mut first = 3;
    loop {
        let kept = keep.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).filter(|fd| *fd >= first).min();
        if kept != Some(first) {
            // SAFETY: both callers rule out later use of what is closed: one has opened nothing yet, and the other
            // never returns to the frames that own the descriptors.
            let closed = unsafe { libc::syscall(libc::SYS_close_range, first, kept.map_or(u32::MAX, |fd| fd - 1), 0) };
            if closed < 0 {
                eprintln!("cannot close descriptors: {}. Linux 5.10 or later is needed.", io::Error::last_os_error());
                exit(1);
            }
        }
        let Some(kept) = kept else { return };
        first = kept + 1;
    }
}

/// Takes a descriptor that the program before this one left open. Each can be taken once.
pub fn inherit(fd: RawFd) -> Result<OwnedFd> {
    // SAFETY: `fcntl` gets only integers. All that this program opens is close-on-exec, but for 0, 1 and 2 and for the
    // copies that it makes to leave to a successor, long after this. So nothing owns this one, and now it is marked too.
    unsafe {
        if fd > 2 && libc::fcntl(fd, libc::F_GETFD) == 0 && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0 {
            return Ok(OwnedFd::from_raw_fd(fd));
        }
    }
    Err(Error::new(format!("descriptor {fd} was not inherited")))
}

/// Ends the process without running destructors or flushing buffers, which may be the parent's.
pub fn exit(code: i32) -> ! {
    // SAFETY: it takes an integer and does not return.
    unsafe { libc::_exit(code) }
}

/// Gives the calling thread new namespaces of these kinds.
pub fn unshare(kinds: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: the one hazard is a private descriptor table, and that flag is removed.
    unsafe { rustix::thread::unshare_unsafe(kinds - UnshareFlags::FILES) }
}

/// Unblocks every signal and gives it its default action.
pub fn reset_signals() {
    // Zeroes mean SIG_DFL and an empty set. libc's wrappers would skip the signals that libc reserves.
    let zeroes = [0u64; 4];
    // SAFETY: the kernel reads at most 32 bytes of `zeroes`, writes nothing, and no handler is installed.
    unsafe {
        for signal in 1..=64 {
            libc::syscall(libc::SYS_rt_sigaction, signal, zeroes.as_ptr(), null::<u8>(), SIGNAL_SET_BYTES);
        }
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, zeroes.as_ptr(), null::<u8>(), SIGNAL_SET_BYTES);
    }
}

pub fn ignore_signal(signal: i32) {
    // SAFETY: SIG_IGN runs no code of ours.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

/// Blocks SIGCHLD, and gives a non-blocking descriptor that is readable while one is pending.
pub fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: all zeroes is a valid, empty `sigset_t`, which outlives the calls. The descriptor is new.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&raw mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const set, null_mut());
        let fd = libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        check(fd).map(|_| OwnedFd::from_raw_fd(fd))
    }
}

/// Sends any signal, real-time ones included.
pub fn send_signal(pidfd: BorrowedFd, signal: i32) -> io::Result<()> {
    // SAFETY: the only pointer is null, which asks for the default signal information.
    check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, null::<u8>(), 0) }).map(drop)
}

/// When a process began, in clock ticks since boot. With the boot id, it tells a process from a later one with its pid.
pub fn start_ticks(pid: i32) -> Option<u64> {
    let stat = files::read(format!("/proc/{pid}/stat").as_ref(), 4096).ok()??;
    // The name before the last bracket is the process's own choice of bytes.
    let fields = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_ascii_whitespace().nth(19)?.parse().ok()
}

/// Leaves the inherited session keyring for an empty one.
pub fn new_session_keyring() -> io::Result<()> {
    // SAFETY: the only pointer is null, which asks for a keyring with no name.
    check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, null::<u8>()) }).map(drop)
}

/// Removes a capability from the bounding set, by number, so that those newer than this program go too.
pub fn drop_bounding_capability(number: u32) -> io::Result<()> {
    // SAFETY: all arguments are integers, so the kernel touches none of our memory.
    check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, libc::c_ulong::from(number), 0, 0, 0) }).map(drop)
}

/// The bounding set, as a mask.
pub fn bounding_capabilities() -> u64 {
    // SAFETY: all arguments are integers, so the kernel touches none of our memory.
    let held = |number: &u32| unsafe { libc::prctl(libc::PR_CAPBSET_READ, libc::c_ulong::from(*number), 0, 0, 0) } == 1;
    (0..64).filter(held).fold(0, |mask, number| mask | 1 << number)
}

/// Installs `filter`, unless it is empty, and replaces the process. Nothing runs between the two, so a filter need
/// allow no call of ours but `execve`.
pub fn execute(program: &CStr, args: &[CString], env: &[CString], filter: &[libc::sock_filter]) -> Error {
    let pointers = |list: &[CString]| list.iter().map(|text| text.as_ptr()).chain([null()]).collect::<Vec<_>>();
    let (args, env) = (pointers(args), pointers(env));
    if !filter.is_empty() {
        let length = u16::try_from(filter.len()).unwrap_or(0);
        let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads `program` and at most `filter.len()` instructions, during the call.
        let set = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) };
        if let Err(error) = check(set) {
            return Error::from(error).during("cannot install the seccomp filter");
        }
    }
    // SAFETY: both arrays end in null, and point at C strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), args.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error().into()
}
