//! The launcher: a fork of the keeper that builds a container around itself, and becomes its program.
//!
//! It has one thread, and may block. All that it mounts is in its own mount namespace, so when a step fails, exiting
//! undoes the rest; the keeper removes the cgroup.

mod blank;
mod capabilities;
mod image;
mod pause;
mod plan;
mod points;
mod program;
pub mod report;
mod site;
mod system;
pub(super) mod users;
mod volumes;

use std::cell::Cell;
use std::fs::File;
use std::io::Seek;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_link_name_space, move_into_thread_name_spaces};

use super::protocol::{self, MAX_MESSAGE_BYTES, Start, Streams};
use super::{Cgroups, Stage, devices, logs, seccomp};
use crate::sys::dirs::Dirs;
use crate::sys::root::Root;
use crate::sys::{Context, Error, Result, files, mount, process, tree};
use blank::STAGE;
pub use blank::make_blank;
use image::Image;
pub use image::probe_overlay;
pub use pause::run_pause;
pub use plan::Plan;
pub use program::Stdio;
use program::{Setting, Terminal};
use site::{Luggage, Site, Tree};

const MAX_ACCOUNTS_BYTES: u64 = 4 << 20;
const SETTING: &str = "setting";

/// What a launcher has from the keeper. It is already in the right pid namespace, and on v2 in its cgroup.
pub struct Launch<'a> {
    pub dirs: &'a Dirs,
    pub cgroups: &'a Cgroups,
    /// What `make_blank` gave.
    pub blank: BorrowedFd<'a>,
    /// The keeper's directory for the container.
    pub dir: &'a Path,
    pub start: &'a Start,
    pub stdio: Stdio<'a>,
    pub report: BorrowedFd<'a>,
    /// What a failure is reported as.
    pub stage: Cell<Stage>,
}

impl Launch<'_> {
    fn as_part_of<T>(&self, stage: Stage, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.stage.set(stage))
    }
}

/// Starts a container. Like the next two, it returns only if it fails.
pub fn container(launch: &Launch, plan: BorrowedFd) -> Result<()> {
    let plan = read_plan(plan)?;
    rustix::process::umask(Mode::empty());
    match logs::create(launch.start.log.as_ref()) {
        // The keeper drops the output until the disk takes it.
        Err(error) if !crate::sys::room::is_unwritable(&error) => return Err(error),
        _ => {}
    }
    let mut setting = launch.as_part_of(Stage::Create, decide_setting(&plan))?;
    enter_cgroup(launch, &plan)?;
    // The next keeper kills what it finds in the cgroup, and may then launch this container again in the same folder.
    report::check_awaited(launch.report)?;
    program::set_oom_score(plan.oom_score_adj)?;
    join_sandbox(&plan)?;
    let terminal = build_root(launch, &plan, &mut setting)?;
    if !plan.privileged {
        process::unshare(UnshareFlags::NEWCGROUP).context(|| "cannot create a cgroup namespace")?;
    }
    blank::switch_to(STAGE.as_ref())?;
    program::run(&setting, &plan.args, launch.stdio, terminal, launch.report)
}

/// Starts one more process in the running container whose first process is behind `pidfd`.
pub fn exec(launch: &Launch, pidfd: BorrowedFd, command: &Streams) -> Result<()> {
    let stored = files::read(&launch.dir.join(SETTING), 2 * MAX_MESSAGE_BYTES as u64)?;
    let mut setting: Setting = protocol::decode_strictly(&stored.unwrap_or_default())?;
    launch.cgroups.join(&launch.start.cgroup)?;
    program::set_oom_score(setting.oom_score_adj)?;
    use ThreadNameSpaceType as Kind;
    let kinds = Kind::MOUNT | Kind::NETWORK | Kind::INTER_PROCESS_COMMUNICATION | Kind::HOST_NAME_AND_NIS_DOMAIN_NAME;
    move_into_thread_name_spaces(pidfd, kinds | Kind::CONTROL_GROUP).context(|| "cannot enter the container")?;
    let terminal = command.tty.then(|| Terminal::open(&Root::open("/".as_ref())?)).transpose()?;
    if let Some(terminal) = &terminal {
        crate::sys::terminal::resize(terminal.slave.as_fd(), command.columns.unwrap_or(0), command.rows.unwrap_or(0));
    }
    if command.tty {
        setting.default_variable("TERM", "xterm");
    }
    program::run(&setting, &command.args, launch.stdio, terminal, launch.report)
}

/// Starts a pod's pause process.
pub fn pause(launch: &Launch, plan: BorrowedFd) -> Result<()> {
    let plan = read_plan(plan)?;
    launch.cgroups.apply(&launch.start.cgroup, &plan.resources)?;
    launch.cgroups.join(&launch.start.cgroup)?;
    launch.cgroups.confine(&launch.start.cgroup, false, &[])?;
    join_sandbox(&plan)?;
    pause::exec(launch.dirs, launch.report, launch.blank)
}

fn read_plan(plan: BorrowedFd) -> Result<Plan> {
    let mut file = File::from(plan.try_clone_to_owned()?);
    file.rewind()?;
    let bytes = files::read_limited(&mut file, MAX_MESSAGE_BYTES as u64);
    protocol::decode_strictly(&bytes.context(|| "cannot read the container's command, environment and mounts")?)
}

/// All but what depends on the image's files.
fn decide_setting(plan: &Plan) -> Result<Setting> {
    let available = process::bounding_capabilities();
    capabilities::check(plan.required_capabilities, available)?;
    let capabilities = plan.capabilities & available;
    let filter = seccomp::compile(&plan.seccomp(), capabilities)?.unwrap_or_default();
    Ok(Setting {
        env: plan.env.clone(),
        working_dir: plan.working_dir.clone(),
        capabilities,
        no_new_privileges: plan.no_new_privileges,
        filter: filter.iter().map(program::pack).collect(),
        oom_score_adj: plan.oom_score_adj,
        ..Setting::default()
    })
}

fn enter_cgroup(launch: &Launch, plan: &Plan) -> Result<()> {
    let name = &launch.start.cgroup;
    launch.cgroups.apply(name, &plan.resources)?;
    launch.cgroups.join(name)
}

fn join_sandbox(plan: &Plan) -> Result<()> {
    for pin in [&plan.net, &plan.ipc, &plan.uts].into_iter().flatten() {
        let joined =
            File::open(pin).map_err(Error::from).and_then(|pin| Ok(move_into_link_name_space(pin.as_fd(), None)?));
        joined.cannot("join the pod's namespace at", pin.as_ref())?;
    }
    Ok(())
}

/// Every descriptor that it opens on the machine's files is closed when it returns.
fn build_root(launch: &Launch, plan: &Plan, setting: &mut Setting) -> Result<Option<Terminal>> {
    let (cgroups, cgroup) = (launch.cgroups, &launch.start.cgroup);
    let mounting = |bind: &plan::Bind| format!("cannot mount a volume at {}", bind.target);
    let mounting_cgroup = || "cannot mount the container's cgroup";
    let throttle_counters = system::throttle_counters()?;
    let (site, (trees, image, cgroup_trees)) = Site::move_in(launch.blank, &|luggage| {
        let trees = plan.binds.iter().map(|bind| pack_volume(launch, bind, luggage).context(|| mounting(bind)));
        let trees = trees.collect::<Result<Vec<_>>>()?;
        let image = Image::pack(plan, points::layer(&launch.dirs.state, &plan.binds, &trees), luggage)?;
        Ok((trees, image, system::pack_cgroups(cgroups, cgroup, plan.privileged, luggage).context(mounting_cgroup)?))
    })?;
    let (root, other_parts) = image.mount(STAGE.as_ref())?;
    launch.as_part_of(Stage::Create, find_user(&root, plan, setting))?;
    if launch.start.tty {
        setting.default_variable("TERM", "xterm");
    }
    for (bind, tree) in plan.binds.iter().zip(&trees).filter(|(bind, _)| bind.seed) {
        let copied = root.ensure(bind.target.as_ref(), FileType::Directory).and_then(|from| tree::copy(&from, tree));
        copied.context(|| format!("cannot copy the image's files into its volume at {}", bind.target))?;
    }
    let null = system::mount_all(&root, plan.privileged)?;
    site.on_the_machine(&mut || {
        give_devices(launch, plan, &root, setting)?;
        files::write_atomic(&launch.dir.join(SETTING), &protocol::encode(setting))
    })?;
    system::mount_cgroups(&root, &cgroup_trees, plan.privileged).context(mounting_cgroup)?;
    // All before the first is mounted, which may pass a mount to the machine and so to another volume's source.
    let copies = plan.binds.iter().zip(&trees).map(|(bind, tree)| volumes::unpack(tree).context(|| mounting(bind)));
    for (bind, tree) in plan.binds.iter().zip(&copies.collect::<Result<Vec<_>>>()?) {
        volumes::place(&root, bind, tree).context(|| mounting(bind))?;
    }
    let terminal = launch.start.tty.then(|| Terminal::open(&root)).transpose()?;
    if let Some(terminal) = &terminal {
        system::mount_console(&root, terminal.slave.as_fd()).context(|| "cannot mount /dev/console")?;
    }
    root.ensure(plan.working_dir.as_ref(), FileType::Directory).context(|| "cannot make the working directory")?;
    if !plan.privileged {
        system::restrict(&root, &null, &throttle_counters)?;
    }
    if plan.read_only_root {
        let mut parts = other_parts.iter().map(AsFd::as_fd).chain([root.as_fd()]);
        parts.try_for_each(mount::make_read_only).context(|| "cannot make the root read-only")?;
    }
    Ok(terminal)
}

fn pack_volume(launch: &Launch, bind: &plan::Bind, luggage: &mut Luggage) -> Result<Tree> {
    let source = launch.as_part_of(Stage::Configure, volumes::open_source(bind))?;
    launch.as_part_of(Stage::Create, volumes::check_propagation(&source, bind))?;
    volumes::pack(&source, bind, luggage)
}

/// Makes the nodes beyond the standard ones, and then denies every other device.
fn give_devices(launch: &Launch, plan: &Plan, root: &Root, setting: &Setting) -> Result<()> {
    let dev = || root.open_path("/dev".as_ref(), OFlags::PATH);
    if plan.privileged {
        system::copy_devices(&dev()?.into(), "".as_ref()).context(|| "cannot fill /dev")?;
    }
    if let Some(granted) = &plan.devices {
        devices::place(&dev()?, granted, &setting.identity)?;
    }
    launch.cgroups.confine(&launch.start.cgroup, plan.privileged, plan.devices.as_deref().unwrap_or_default())
}

/// It comes before any other mount, so only the image's own files have a say.
fn find_user(root: &Root, plan: &Plan, setting: &mut Setting) -> Result<()> {
    let text = |path: &str| {
        let bytes = root.read(path.as_ref(), MAX_ACCOUNTS_BYTES).context(|| "cannot look up the image's users")?;
        Ok::<_, Error>(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
    };
    let (identity, home) = users::resolve(&plan.user, &text("/etc/passwd")?, &text("/etc/group")?)?;
    setting.identity = identity;
    setting.add_defaults(&home);
    Ok(())
}
