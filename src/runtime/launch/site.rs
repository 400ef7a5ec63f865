//! Where a container is built: a copy of the blank namespace, with only those of the machine's mounts that it needs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};

use super::blank::{change_root, current_namespace, enter, enter_copy_of};
use crate::sys::root::{Root, fd_path, kind_of};
use crate::sys::{Context, Result, mount};

/// A copy of one of the machine's mounts. Once the launcher is on its site, it can be bound or be an overlay's layer.
pub type Tree = Rc<OwnedFd>;

/// The trees that a launcher takes to its site.
#[derive(Default)]
pub struct Luggage(Vec<(Tree, MountPropagationFlags)>);

impl Luggage {
    /// On the site, no mount will pass between this tree and the original.
    pub fn add(&mut self, copy: OwnedFd) -> Tree {
        self.add_with(copy, MountPropagationFlags::PRIVATE)
    }

    /// A tree that stays shared must be made private before the site is left, or unmounting what is below it would
    /// unmount the machine's too.
    pub fn add_with(&mut self, copy: OwnedFd, propagation: MountPropagationFlags) -> Tree {
        let tree = Rc::new(copy);
        self.0.push((tree.clone(), propagation));
        tree
    }

    fn set_down(&self, site: &Root) -> Result<()> {
        for (number, (tree, propagation)) in self.0.iter().enumerate() {
            // Launchers share these mount points, each in a namespace of its own.
            let (name, kind) = match kind_of(tree)? {
                FileType::Directory => ("dir", FileType::Directory),
                _ => ("file", FileType::RegularFile),
            };
            mount::attach(tree.as_fd(), site.ensure(format!("{name}{number}").as_ref(), kind)?.as_fd())?;
            mount_change(fd_path(tree), *propagation | MountPropagationFlags::REC)?;
        }
        Ok(())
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
        let mut is_first_try = true;
        loop {
            let mut luggage = Luggage::default();
            let packed = pack(&mut luggage)?;
            enter(blank)?;
            let own_root = Root::open("/".as_ref())?;
            match luggage.set_down(&own_root).context(|| "cannot bring the image and the volumes to the container") {
                // A volume has a mount namespace pinned in it, as snapd does in `/run`. The kernel refuses such a tree
                // here, and leaves those pins out when it copies a whole namespace.
                Err(error) if is_first_try && error.errno() == Some(Errno::LOOP) => is_first_try = false,
                arrived => return arrived.map(|()| (Self { own_root, machines_root }, packed)),
            }
            enter_copy_of(machine.as_fd()).context(|| "cannot copy the machine's mounts")?;
        }
    }

    /// Runs `work` with paths that mean what they do on the machine. It can use files there, and mount nothing.
    pub fn on_the_machine(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        change_root(self.machines_root.as_fd())?;
        work().and(change_root(self.own_root.as_fd()))
    }
}
