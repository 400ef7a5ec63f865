//! The last steps of a launch, the same for a container's own process and for an exec: from a launcher that is inside
//! the container with every privilege, to the program.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use miniserde::{Deserialize, Serialize};
use rustix::fs::{FileType, Gid, Mode, OFlags, Stat, Uid, fchown, fstat, makedev};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, fchdir, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::report;
use crate::runtime::protocol::Identity;
use crate::sys::root::Root;
use crate::sys::{Context, Error, Result, process};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What every process of a container starts with. It is decided once and stored, so an exec does not depend on files
/// that the container, or anyone else, has changed since.
#[derive(Default, Serialize, Deserialize)]
pub struct Setting {
    pub identity: Identity,
    pub env: Vec<String>,
    pub working_dir: String,
    pub capabilities: u64,
    pub no_new_privileges: bool,
    /// From `pack`.
    pub filter: Vec<u64>,
    pub oom_score_adj: i32,
}

pub fn pack(instruction: &libc::sock_filter) -> u64 {
    let libc::sock_filter { code, jt, jf, k } = *instruction;
    u64::from(code) << 48 | u64::from(jt) << 40 | u64::from(jf) << 32 | u64::from(k)
}

fn unpack(packed: &u64) -> libc::sock_filter {
    let [c0, c1, jt, jf, k @ ..] = packed.to_be_bytes();
    libc::sock_filter { code: u16::from_be_bytes([c0, c1]), jt, jf, k: u32::from_be_bytes(k) }
}

impl Setting {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn default_variable(&mut self, name: &str, value: &str) {
        if self.variable(name).is_none() {
            self.env.push(format!("{name}={value}"));
        }
    }

    pub fn add_defaults(&mut self, home: &str) {
        self.default_variable("PATH", DEFAULT_PATH);
        self.default_variable("HOME", home);
    }
}

/// It needs the machine's `/proc`, so it comes before the container's root.
pub fn set_oom_score(score: i32) -> Result<()> {
    let write = |score: i32| std::fs::write("/proc/self/oom_score_adj", score.to_string());
    // Without CAP_SYS_RESOURCE the score has a floor. Go as low as it allows.
    let allowed = |score: &i32| !write(*score).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
    let score = [score, score.max(0)].into_iter().find(allowed);
    score.map_or(Ok(()), write).context(|| "cannot set the OOM score")
}

/// A pseudo-terminal of the container's own.
pub struct Terminal {
    master: OwnedFd,
    pub slave: OwnedFd,
}

impl Terminal {
    pub fn open(root: &Root) -> Result<Self> {
        const DEVPTS_MAGIC: u32 = 0x1cd1;
        let master = root.open_path("/dev/pts/ptmx".as_ref(), OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK)?;
        let is_devpts = u32::try_from(rustix::fs::fstatfs(&master)?.f_type) == Ok(DEVPTS_MAGIC);
        if !is_devpts || fstat(&master)?.st_rdev != makedev(5, 2) {
            return Err(Error::new("the container's /dev/pts/ptmx is not the terminal multiplexer"));
        }
        use rustix::pty::{OpenptFlags as Flags, ioctl_tiocgptpeer, unlockpt};
        // Asking the master for its peer involves no path that the container could have replaced.
        let slave =
            unlockpt(&master).and_then(|()| ioctl_tiocgptpeer(&master, Flags::RDWR | Flags::NOCTTY | Flags::CLOEXEC));
        Ok(Self { slave: slave.context(|| "cannot open a terminal")?, master })
    }
}

/// Standard input, output and error. Only input may be left out, unless there is a terminal.
pub type Stdio<'a> = [Option<BorrowedFd<'a>>; 3];

/// Returns only if it fails.
pub fn run(
    setting: &Setting,
    args: &[String],
    stdio: Stdio,
    terminal: Option<Terminal>,
    socket: BorrowedFd,
) -> Result<()> {
    rustix::process::setsid().context(|| "cannot start a session")?;
    let master =
        connect_streams(stdio, terminal, setting.identity.uid).context(|| "cannot connect the standard streams")?;
    enter_working_dir(&setting.working_dir).context(|| "cannot enter the working directory")?;
    leave_keyring()?;
    drop_privileges(setting)?;
    let name = args.first().ok_or_else(|| Error::new("there is no command").remedy("Give the container one."))?;
    let program = find_program(name, setting.variable("PATH").unwrap_or("")).context(|| format!("exec: {name:?}"))?;
    let (args, env) = (c_strings(args, "an argument")?, c_strings(&setting.env, "an environment variable")?);
    let filter: Vec<_> = setting.filter.iter().map(unpack).collect();
    report::ready(socket, &setting.identity, master)?;
    process::reset_signals();
    let error = process::execute(&program, &args, &env, &filter);
    Err(match error.errno() {
        Some(Errno::NOENT) => error.remedy("The file is there, so its interpreter or dynamic loader is missing."),
        Some(Errno::NOEXEC) => {
            error.remedy("Use an image for this machine's architecture, or begin the script with #!.")
        }
        _ => error,
    })
    .context(|| format!("exec: {name:?}"))
}

/// Gives the terminal's master side.
fn connect_streams(stdio: Stdio, terminal: Option<Terminal>, uid: u32) -> Result<Option<OwnedFd>> {
    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
    let slave = terminal.as_ref().map(|terminal| terminal.slave.as_fd());
    if let Some(slave) = slave {
        rustix::process::ioctl_tiocsctty(slave)?;
    }
    for (number, stream) in stdio.into_iter().enumerate() {
        let null;
        let stream = match slave.or(stream) {
            // So that the program can open `/dev/stdout` again.
            Some(stream) => fchown(stream, Some(Uid::from_raw(uid)), None).map(|()| stream)?,
            None => {
                null = no_input()?;
                null.as_fd()
            }
        };
        match number {
            0 => dup2_stdin(stream),
            1 => dup2_stdout(stream),
            _ => dup2_stderr(stream),
        }?;
    }
    Ok(terminal.map(|terminal| terminal.master))
}

/// The container's own null device: with the machine's, it could change that one's mode. If it has put something
/// else there, an empty pipe does as well.
fn no_input() -> Result<OwnedFd> {
    let is_null = |stat: Stat| FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == makedev(1, 3);
    match Root::open("/".as_ref())?.open_path("/dev/null".as_ref(), OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY) {
        Ok(null) if fstat(&null).is_ok_and(is_null) => Ok(rustix::io::ioctl_fionbio(&null, false).map(|()| null)?),
        _ => Ok(rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?.0),
    }
}

/// The lookup refuses links such as `/proc/self/fd/N`, the only kind that could lead out of the root.
fn enter_working_dir(dir: &str) -> Result<()> {
    Ok(fchdir(Root::open("/".as_ref())?.open_path(dir.as_ref(), OFlags::PATH | OFlags::DIRECTORY)?)?)
}

pub fn leave_keyring() -> Result<()> {
    match process::new_session_keyring() {
        // The kernel has no keyrings, or a filter keeps the node, and so the container, from them.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        left => left.context(|| "cannot create a session keyring"),
    }
}

/// CAP_SYS_ADMIN stays, to install the seccomp filter. `execve` then grants nothing outside the bounding set.
fn drop_privileges(setting: &Setting) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let kept = setting.capabilities | if setting.filter.is_empty() { 0 } else { CapabilitySet::SYS_ADMIN.bits() };
    become_user(&setting.identity, setting.capabilities, kept)?;
    if setting.no_new_privileges {
        thread::set_no_new_privs(true).context(|| "cannot set no_new_privs")?;
    }
    Ok(())
}

pub fn become_user(identity: &Identity, bounding: u64, kept: u64) -> Result<()> {
    let surplus = process::bounding_capabilities() & !bounding;
    let mut numbers = (0..64).filter(|number| surplus >> number & 1 == 1);
    numbers.try_for_each(process::drop_bounding_capability).context(|| "cannot drop capabilities")?;
    let (uid, gid) = (Uid::from_raw(identity.uid), Gid::from_raw(identity.gid));
    let groups: Vec<_> = identity.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    thread::set_keep_capabilities(true)
        .and_then(|()| thread::set_thread_groups(&groups))
        .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        // A change of user resets this to the machine's `fs.suid_dumpable`.
        .and_then(|()| set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .context(|| format!("cannot become user {} and group {}", identity.uid, identity.gid))?;
    let kept = CapabilitySet::from_bits_retain(kept);
    // An empty inheritable set empties the ambient one too.
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context(|| "cannot set capabilities")
}

/// The messages are the ones that people know from other runtimes, and search for.
fn find_program(name: &str, search: &str) -> Result<CString> {
    let runnable = |path: &Path| match path.metadata() {
        Ok(found) if found.is_dir() => Err(Error::new("is a directory")),
        Ok(found) if found.permissions().mode() & 0o111 == 0 => Err(Error::new("permission denied")),
        Ok(_) => CString::new(path.as_os_str().as_encoded_bytes()).map_err(|_| Errno::INVAL.into()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::new("no such file or directory")),
        Err(error) => Err(error.into()),
    };
    if name.contains('/') {
        return runnable(name.as_ref());
    }
    let found = search.split(':').find_map(|dir| runnable(&Path::new(dir).join(name)).ok());
    found.ok_or_else(|| Error::new("executable file not found in $PATH"))
}

fn c_strings(texts: &[String], what: &str) -> Result<Vec<CString>> {
    let converted = texts.iter().map(|text| CString::new(text.as_str())).collect::<Result<_, _>>();
    converted.map_err(|_| Error::new(format!("{what} holds a NUL byte")).remedy("Put binary data in a volume."))
}
