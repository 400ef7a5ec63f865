//! The container's files: overlays of the image's layers, and of the machine's directories.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, XattrFlags, symlinkat};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::process::chdir;

use super::blank;
use super::plan::{MAX_LAYERS, Plan};
use super::site::{Luggage, Tree};
use crate::sys::root::{Root, fd_path};
use crate::sys::{Context, Error, Result, files, mount, random_u64};

/// The name of the image's writable layer.
const TOP: &str = "root";

pub struct Image<'a> {
    /// Topmost first.
    layers: Vec<Tree>,
    /// Holds the writable layers.
    scratch: Tree,
    host_paths: Vec<(&'a Path, HostPath)>,
}

enum HostPath {
    /// It gets the writable layer of this name.
    Directory(Tree, String),
    Link(PathBuf),
    /// It is mounted read-only.
    File(Tree),
}

impl<'a> Image<'a> {
    /// Makes the writable layers, and takes all that `mount` needs from the machine. `bottom` goes below the image's
    /// layers, if there is room.
    pub fn pack(plan: &'a Plan, bottom: Option<PathBuf>, luggage: &mut Luggage) -> Result<Self> {
        let scratch = Path::new(&plan.scratch);
        // A volatile overlay cannot be mounted twice, and one may be left from before a power cut.
        mount::remove_tree(scratch)?;
        files::create_dir(scratch)?;
        let layers = plan.layers.iter().map(Path::new).chain(bottom.as_deref()).take(MAX_LAYERS);
        let layers = make_writable_layer(scratch, TOP, 0o755)
            .and_then(|()| layers.map(|layer| pack_one(layer, luggage)).collect());
        let layers = layers.context(|| "cannot mount the image")?;
        let mut host_paths = Vec::new();
        for (number, path) in plan.host_dirs.iter().map(Path::new).enumerate() {
            let packed = HostPath::pack(path, scratch, number.to_string(), luggage).cannot(GIVE, path)?;
            host_paths.extend(packed.map(|packed| (path, packed)));
        }
        Ok(Self { layers, scratch: pack_one(scratch, luggage)?, host_paths })
    }

    /// Mounts the image on `stage`. Gives the root, and the other writable mounts that are part of it.
    pub fn mount(&self, stage: &Path) -> Result<(Root, Vec<OwnedFd>)> {
        let layers: Vec<_> = self.layers.iter().map(AsFd::as_fd).collect();
        overlay(&layers, self.scratch.as_fd(), TOP, stage).context(|| "cannot mount the image")?;
        let root = Root::open(stage)?;
        let mut parts = Vec::new();
        for (place, host_path) in &self.host_paths {
            parts.extend(host_path.mount(&root, place, self.scratch.as_fd()).cannot(GIVE, place)?);
        }
        Ok((root, parts))
    }
}

const GIVE: &str = "give the container the machine's";

impl HostPath {
    fn pack(path: &Path, scratch: &Path, name: String, luggage: &mut Luggage) -> Result<Option<Self>> {
        let found = match path.symlink_metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        Ok(Some(if found.is_dir() {
            make_writable_layer(scratch, &name, found.mode())?;
            Self::Directory(pack_one(path, luggage)?, name)
        } else if found.is_symlink() {
            Self::Link(fs::read_link(path)?)
        } else {
            Self::File(pack_one(path, luggage)?)
        }))
    }

    fn mount(&self, root: &Root, place: &Path, scratch: BorrowedFd) -> Result<Option<OwnedFd>> {
        match self {
            Self::Directory(tree, name) => {
                overlay(&[tree.as_fd()], scratch, name, &fd_path(&root.ensure(place, FileType::Directory)?))?;
                return root.open_path(place, OFlags::PATH).map(Some);
            }
            Self::Link(target) => {
                let parent = root.ensure(place.parent().unwrap_or(place), FileType::Directory)?;
                match symlinkat(target, parent, place.file_name().unwrap_or_default()) {
                    Err(Errno::EXIST) => {}
                    made => made?,
                }
            }
            Self::File(tree) => {
                let file = mount::clone_tree(tree.as_fd())?;
                mount::attach(file.as_fd(), root.ensure(place, FileType::RegularFile)?.as_fd())?;
                mount::make_read_only(file.as_fd())?;
            }
        }
        Ok(None)
    }
}

/// An overlay shows no mount that is inside a layer, so those stay behind.
fn pack_one(path: &Path, luggage: &mut Luggage) -> Result<Tree> {
    let source = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).cannot("open", path)?;
    Ok(luggage.add(mount::clone_one(source.as_fd()).cannot("bind", path)?))
}

/// Tries, in a folder below `place`, what layers and containers need of a file system. Moves the calling thread into
/// a new mount namespace, for good.
pub fn probe_overlay(place: &Path) -> Result<()> {
    blank::leave_the_machines_mounts()?;
    let scratch = place.join(format!(".coracle-doctor-{:016x}", random_u64()));
    let (lower, stage) = (scratch.join("lower"), scratch.join("stage"));
    let tried = files::create_dir(&lower).and_then(|()| files::create_dir(&stage)).and_then(|()| {
        make_writable_layer(&scratch, TOP, 0o755)?;
        overlay(&[Root::open(&lower)?.as_fd()], Root::open(&scratch)?.as_fd(), TOP, &stage)?;
        rustix::fs::setxattr(&lower, "trusted.overlay.opaque", b"y", XattrFlags::empty()).map_err(|errno| {
            Error::from(errno).remedy("Layers need extended attributes: put --state-dir on a file system such as ext4.")
        })
    });
    tried.and(mount::remove_tree(&scratch))
}

fn make_writable_layer(scratch: &Path, name: &str, mode: u32) -> Result<()> {
    let upper = scratch.join(name);
    for dir in [&upper, &upper.with_extension("work")] {
        fs::create_dir(dir).cannot("create", dir)?;
    }
    fs::set_permissions(&upper, fs::Permissions::from_mode(mode)).cannot("set the mode of", &upper)
}

/// `lower` is topmost first. The writable layer is `name`, in `scratch`.
fn overlay(lower: &[BorrowedFd], scratch: BorrowedFd, name: &str, target: &Path) -> Result<()> {
    // Each directory is named by its descriptor's number. So 500 layers fit in the one page that options may fill,
    // no character needs escaping, and the container's mount table shows none of the machine's paths.
    let lower = lower.iter().map(|dir| dir.as_raw_fd().to_string()).collect::<Vec<_>>().join(":");
    let upper = format!("{}/{name}", scratch.as_raw_fd());
    // Unless it is volatile, unmounting an overlay syncs the whole file system under it.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={upper}.work,index=off,volatile");
    chdir("/proc/self/fd")?;
    let mounted = mount::new("overlay", target, MountFlags::empty(), &options);
    chdir("/")?;
    mounted.map_err(|errno| match errno {
        Errno::NODEV => Error::new("the kernel has no overlayfs").remedy("Run `modprobe overlay`."),
        Errno::INVAL => Error::from(errno)
            .remedy("Overlayfs needs --state-dir on a local file system such as ext4, not on FAT, NFS or an overlay."),
        _ => errno.into(),
    })
}
