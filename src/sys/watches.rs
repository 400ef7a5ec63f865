//! Chooses the inotify watches that notice every change to what some paths lead to, and little else.
//!
//! Each directory and link on the way is watched for its own end, which a swap causes too. Only the parent of a
//! missing entry is watched for new entries, so a busy `/tmp` or `/etc` above the folder wakes nobody.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::Result;
use super::inotify::{Inotify, Watch, WatchFlags};

/// The kernel's own limit for one path.
const MAX_LINKS: usize = 40;
const MAX_ENTRIES: usize = 4096;
const ITSELF: WatchFlags = WatchFlags::MOVE_SELF.union(WatchFlags::DELETE_SELF).union(WatchFlags::DONT_FOLLOW);
const ARRIVALS: WatchFlags = WatchFlags::CREATE.union(WatchFlags::MOVED_TO);
const DEPARTURES: WatchFlags = WatchFlags::DELETE.union(WatchFlags::MOVED_FROM);

type Plan = Vec<(PathBuf, WatchFlags)>;

pub struct Watches {
    inotify: Arc<Inotify>,
    active: Vec<Watch>,
}

impl Watches {
    pub fn new(inotify: Arc<Inotify>) -> Self {
        Self { inotify, active: Vec::new() }
    }

    /// Follows `root` and the links in it. Call it before reading them, and no later change is missed.
    pub fn renew(&mut self, root: &Path) -> Result<()> {
        // The paths may change between the plan and its watches, so go on until a round brings nothing new.
        let mut outcome = Ok(());
        for _ in 0..4 {
            let mut active = Vec::new();
            for (path, flags) in plan(root) {
                match self.inotify.watch(&path, flags) {
                    Ok(watch) => active.push(watch),
                    Err(error) if matches!(error.errno(), Some(Errno::NOENT | Errno::NOTDIR)) => {}
                    Err(error) => outcome = Err(error),
                }
            }
            if active == self.active {
                break;
            }
            self.active.iter().filter(|old| !active.contains(old)).for_each(|old| self.inotify.unwatch(*old));
            self.active = active;
        }
        outcome
    }
}

fn plan(root: &Path) -> Plan {
    let mut plan = Plan::new();
    let Some(real) = follow(&mut plan, PathBuf::new(), root, &mut 0) else { return plan };
    let Ok(entries) = real.read_dir() else { return plan };
    add(&mut plan, &real, ARRIVALS | DEPARTURES | WatchFlags::CLOSE_WRITE);
    for entry in entries.flatten().take(MAX_ENTRIES) {
        if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
            follow(&mut plan, real.clone(), entry.file_name().as_ref(), &mut 0);
        }
    }
    plan
}

/// Resolves `path` from the directory `real`, planning a watch at each step.
fn follow(plan: &mut Plan, mut real: PathBuf, path: &Path, links: &mut usize) -> Option<PathBuf> {
    for part in path {
        if part == ".." {
            real.pop();
            continue;
        }
        let next = real.join(part);
        let Ok(metadata) = next.symlink_metadata() else {
            add(plan, &real, ARRIVALS);
            return None;
        };
        // A file that is replaced while someone holds it open only loses a link, which is a change of attributes.
        add(plan, &next, if metadata.is_dir() { ITSELF } else { ITSELF | WatchFlags::ATTRIB });
        if metadata.is_file() {
            add(plan, &next, WatchFlags::CLOSE_WRITE);
        }
        if metadata.is_symlink() {
            *links += 1;
            let target = next.read_link().ok().filter(|_| *links <= MAX_LINKS)?;
            real = follow(plan, real, &target, links)?;
        } else {
            real = next;
        }
    }
    Some(real)
}

fn add(plan: &mut Plan, path: &Path, flags: WatchFlags) {
    match plan.iter_mut().find(|(known, _)| known == path) {
        Some((_, known)) => *known |= flags,
        None => plan.push((path.into(), flags)),
    }
}
