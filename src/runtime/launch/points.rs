//! A layer below the image's that holds the mount points that nearly every container needs. Without it, each start
//! writes up to twelve files and directories to the disk. Whatever the image has at one of these paths hides it.

use std::path::{Path, PathBuf};

use rustix::fs::FileType::{self, Directory, RegularFile};
use rustix::fs::OFlags;

use super::plan::Bind;
use super::site::Tree;
use crate::sys::files;
use crate::sys::root::{Root, kind_of};

const ALWAYS: [(&str, FileType); 3] = [("/dev", Directory), ("/proc", Directory), ("/sys", Directory)];
/// A layer is named by the bits of those that it has, so this list may only grow at its end.
const USUAL: [(&str, FileType); 4] = [
    ("/etc/hostname", RegularFile),
    ("/etc/hosts", RegularFile),
    ("/etc/resolv.conf", RegularFile),
    ("/var/run/secrets/kubernetes.io/serviceaccount", Directory),
];

/// The layer for a container with these volumes, made or mended. A start can do without, so a fault gives `None`.
pub fn layer(state: &Path, binds: &[Bind], sources: &[Tree]) -> Option<PathBuf> {
    let (mut points, mut bits) = (Vec::from(ALWAYS), 0);
    for (bit, (path, kind)) in USUAL.into_iter().enumerate() {
        if binds.iter().zip(sources).any(|(bind, source)| bind.target == path && kind_of(source) == Ok(kind)) {
            points.push((path, kind));
            bits |= 1 << bit;
        }
    }
    let layer = state.join(format!("mount-points/{bits}"));
    let root = Root::open(&layer).or_else(|_| files::create_dir(&layer).and_then(|()| Root::open(&layer))).ok()?;
    let has = |(path, kind): (&str, _)| {
        let found = root.open_path(path.as_ref(), OFlags::PATH | OFlags::NOFOLLOW);
        found.or_else(|_| root.ensure(path.as_ref(), kind)).is_ok_and(|found| kind_of(&found) == Ok(kind))
    };
    points.into_iter().all(has).then_some(layer)
}
