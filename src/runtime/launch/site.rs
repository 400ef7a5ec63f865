//! The mount namespace in which a container is built.
//!
//! A copy of the machine's would take longer with every pod, each of which has mounts there. So the keeper holds a
//! blank namespace. A launcher copies that, and brings along only the trees that its container needs.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change};
use rustix::process::{chroot, fchdir};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use super::root;
use crate::sys::root::{Root, kind_of};
use crate::sys::{Context, Result, files, mount, process};

/// Where a container's root is put together.
pub const STAGE: &str = "/stage";

/// A copy of one of the machine's mounts. Once the launcher is on its site, it can be bound or be an overlay's layer.
pub type Tree = Rc<OwnedFd>;

/// Makes the blank namespace, which has a tmpfs for a root, `/proc`, and nothing of the machine's. `scratch` is any
/// directory. The caller has one thread, and after an error must exit: it may be in neither namespace.
pub fn make_blank(scratch: &Path) -> Result<OwnedFd> {
    let machine = current_namespace()?;
    root::leave_the_machines_mounts()?;
    mount::tmpfs(scratch, 0o700, None)?;
    let proc = scratch.join("proc");
    files::create_dir(&proc)?;
    mount::new("proc", &proc, MountFlags::empty(), "").cannot("mount", &proc)?;
    root::switch_to(scratch)?;
    files::create_dir(STAGE.as_ref())?;
    let blank = current_namespace()?;
    move_into_link_name_space(machine.as_fd(), None)?;
    Ok(blank)
}

/// Moves to a copy of the blank namespace.
pub fn enter(blank: BorrowedFd) -> Result<()> {
    enter_copy_of(blank).context(|| "cannot create a mount namespace")
}

fn enter_copy_of(namespace: BorrowedFd) -> rustix::io::Result<()> {
    move_into_link_name_space(namespace, None).and_then(|()| process::unshare(UnshareFlags::NEWNS))
}

fn current_namespace() -> Result<OwnedFd> {
    let own = Path::new("/proc/self/ns/mnt");
    Ok(File::open(own).cannot("open", own)?.into())
}

/// The trees that a launcher takes to its site.
#[derive(Default)]
pub struct Luggage {
    followers: Vec<Tree>,
    peers: Vec<Tree>,
}

impl Luggage {
    /// What is mounted on this tree never reaches the machine.
    pub fn add(&mut self, copy: OwnedFd) -> Tree {
        let tree = Rc::new(copy);
        self.followers.push(tree.clone());
        tree
    }

    /// This tree stays a peer of the original. It must be made private before the site is left, or unmounting what
    /// is below it would unmount the machine's too.
    pub fn add_peer(&mut self, copy: OwnedFd) -> Tree {
        let tree = Rc::new(copy);
        self.peers.push(tree.clone());
        tree
    }

    fn set_down(&self, site: &Root) -> Result<()> {
        let mut count = 0;
        let mut attach = |tree: &Tree| -> Result<()> {
            count += 1;
            // Launchers share these mount points, each in a namespace of its own.
            let (name, kind) = match kind_of(tree)? {
                FileType::Directory => ("dir", FileType::Directory),
                _ => ("file", FileType::RegularFile),
            };
            Ok(mount::attach(tree.as_fd(), site.ensure(format!("{name}{count}").as_ref(), kind)?.as_fd())?)
        };
        self.followers.iter().try_for_each(&mut attach)?;
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        self.peers.iter().try_for_each(attach)
    }
}

/// A launcher that is on its site. It holds the machine's root, so it must be dropped before the container's is entered.
pub struct Site {
    own_root: Root,
    machines_root: Root,
}

impl Site {
    /// Runs `pack` among the machine's mounts, and moves to a new site with the trees that it has added.
    pub fn move_in<T>(blank: BorrowedFd, pack: &dyn Fn(&mut Luggage) -> Result<T>) -> Result<(Self, T)> {
        let (machine, machines_root) = (current_namespace()?, Root::open("/".as_ref())?);
        let attempt = || -> Result<(Root, T)> {
            let mut luggage = Luggage::default();
            let packed = pack(&mut luggage)?;
            enter(blank)?;
            let own_root = Root::open("/".as_ref())?;
            luggage.set_down(&own_root).context(|| "cannot bring the image and the volumes to the container")?;
            Ok((own_root, packed))
        };
        let (own_root, packed) = match attempt() {
            // A volume has a mount namespace pinned in it, as snapd does in `/run`. The kernel refuses such a tree
            // here, and leaves those pins out when it copies a whole namespace.
            Err(error) if error.errno() == Some(Errno::LOOP) => {
                enter_copy_of(machine.as_fd()).context(|| "cannot copy the machine's mounts")?;
                attempt()
            }
            moved => moved,
        }?;
        Ok((Self { own_root, machines_root }, packed))
    }

    /// Runs `work` with paths that mean what they do on the machine. It can use files there, and mount nothing.
    pub fn on_the_machine(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let change_to = |root: &Root| fchdir(root).and_then(|()| chroot(".")).context(|| "cannot change the root");
        change_to(&self.machines_root)?;
        work().and(change_to(&self.own_root))
    }
}
