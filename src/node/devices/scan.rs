//! Finds the devices that are plugged in, and the folders in which that can change. It blocks.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

use super::declare::{Declaration, Usb};
use crate::runtime::Device;
use crate::sys::files;

/// For each declaration.
const MAX_MATCHES: usize = 256;
/// `/dev/bus/usb/001/002` is as deep as the kernel goes.
const MAX_USB_DEPTH: u32 = 3;
const MAX_LINKS: usize = 40;

/// What one pod gets for each 1 that it requests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub resource: String,
    /// Tells it from the resource's other units, and stays the same when it is plugged in again, if anything does.
    pub id: String,
    pub shares: u32,
    pub container_path: String,
    /// Never empty. Each has the path that it would have in a container if nothing renamed it.
    pub nodes: Vec<Device>,
}

#[derive(Default)]
pub struct Scan {
    pub units: Vec<Unit>,
    pub folders: Vec<PathBuf>,
}

/// `dev` and `sys` are where the machine has those file systems.
pub fn scan(declarations: &[Declaration], dev: &Path, sys: &Path) -> Scan {
    let (mut scan, mut everything) = (Scan::default(), Vec::new());
    if declarations.iter().any(|declaration| declaration.usb.is_some()) {
        scan.walk(dev, MAX_USB_DEPTH, &mut everything);
    }
    for declaration in declarations {
        let (mut matched, mut units) = (Vec::new(), Vec::<Unit>::new());
        declaration.paths.iter().for_each(|pattern| matched.extend(scan.expand(pattern)));
        for path in if declaration.usb.is_some() { &everything } else { &matched } {
            let Some(node) = inspect(path, dev, declaration.read_only) else { continue };
            let kind = if node.block { "block" } else { "char" };
            let in_sys = sys.join(format!("dev/{kind}/{}:{}", node.major, node.minor));
            let subsystem = || fs::read_link(in_sys.join("subsystem")).unwrap_or_default();
            let is_repeat = |unit: &Unit| unit.nodes.iter().any(|other| other.is_same(&node));
            if units.iter().any(is_repeat)
                || !(declaration.class.is_empty() || subsystem().ends_with(&declaration.class))
            {
                continue;
            }
            let id = match &declaration.usb {
                Some(wanted) => usb_port(&in_sys, wanted),
                None => path.to_str().map(str::to_owned),
            };
            let Some(id) = id.map(|id| if declaration.together { declaration.describe() } else { id }) else {
                continue;
            };
            match units.iter_mut().find(|unit| unit.id == id) {
                Some(unit) => unit.nodes.push(node),
                None => units.push(Unit {
                    resource: declaration.name.clone(),
                    id,
                    shares: declaration.shared.unwrap_or(1),
                    container_path: declaration.container_path.clone(),
                    nodes: vec![node],
                }),
            }
        }
        for mut unit in units {
            // The first node is the one that `as` names: that of a driver, rather than the raw one.
            if unit.nodes.first().is_some_and(|node| node.path.starts_with("/dev/bus/")) {
                unit.nodes.rotate_left(1);
            }
            if !scan.units.iter().any(|known| known.resource == unit.resource && known.overlaps(&unit)) {
                scan.units.push(unit);
            }
        }
    }
    scan
}

impl Unit {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.nodes.iter().any(|node| other.nodes.iter().any(|theirs| theirs.is_same(node)))
    }
}

impl Scan {
    fn note(&mut self, folder: &Path) {
        if !self.folders.iter().any(|known| known == folder) {
            self.folders.push(folder.into());
        }
    }

    /// Follows neither links nor mounts, which leaves out the busy `/dev/pts` and `/dev/shm`.
    fn walk(&mut self, dir: &Path, depth: u32, nodes: &mut Vec<PathBuf>) {
        self.note(dir);
        let file_system = dir.metadata().map(|found| found.dev()).ok();
        for path in files::list(dir).unwrap_or_default().into_iter().map(|name| dir.join(name)) {
            match path.symlink_metadata() {
                Ok(found) if is_node(&found) => nodes.push(path),
                Ok(found) if found.is_dir() && depth > 0 && Some(found.dev()) == file_system => {
                    self.walk(&path, depth - 1, nodes);
                }
                _ => {}
            }
        }
    }

    fn expand(&mut self, pattern: &str) -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::from("/")];
        for part in pattern.split('/').skip(1) {
            let mut next = Vec::new();
            for dir in paths.iter().filter(|dir| dir.is_dir()) {
                if part.contains(['*', '?', '[']) {
                    self.note(dir);
                    let names = files::list(dir).unwrap_or_default().into_iter();
                    next.extend(
                        names.filter(|name| fits(part.as_bytes(), name.as_encoded_bytes())).map(|name| dir.join(name)),
                    );
                } else {
                    next.push(dir.join(part));
                }
            }
            next.truncate(MAX_MATCHES);
            next.iter().for_each(|path| self.note_changes_to(path));
            paths = next;
        }
        paths
    }

    /// A folder that is there reports its own end, so the busy folders above it are left alone.
    fn note_changes_to(&mut self, path: &Path) {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                return;
            }
            let Some(folder) = path.ancestors().skip(1).find(|dir| dir.is_dir()) else { return };
            self.note(folder);
            let Ok(target) = path.read_link() else { return };
            path = folder.join(target);
        }
    }
}

/// With `*`, `?` and sets such as `[0-3a]`.
fn fits(mut pattern: &[u8], mut name: &[u8]) -> bool {
    // Where to go on if the last star must take one more byte.
    let mut star = None;
    loop {
        let end = pattern.iter().position(|byte| *byte == b']').filter(|_| pattern.starts_with(b"["));
        let in_set = |set: &[u8], byte| {
            set.contains(&byte) || set.windows(3).any(|run| run[1] == b'-' && (run[0]..=run[2]).contains(&byte))
        };
        (pattern, name) = match (pattern, name, end) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => *star.insert((rest, name)),
            (_, [byte, tail @ ..], Some(end)) if in_set(&pattern[1..end], *byte) => (&pattern[end + 1..], tail),
            ([first, rest @ ..], [byte, tail @ ..], None) if first == byte || *first == b'?' => (rest, tail),
            _ => match star {
                Some((rest, [_, tail @ ..])) => *star.insert((rest, tail)),
                _ => return false,
            },
        };
    }
}

fn is_node(found: &Metadata) -> bool {
    found.file_type().is_char_device() || found.file_type().is_block_device()
}

fn inspect(path: &Path, dev: &Path, read_only: bool) -> Option<Device> {
    let found = path.metadata().ok().filter(is_node)?;
    let inside = path.strip_prefix(dev).ok().or(path.file_name().map(Path::new))?;
    Some(Device {
        path: format!("/dev/{}", inside.to_str()?),
        block: found.file_type().is_block_device(),
        major: major(found.rdev()),
        minor: minor(found.rdev()),
        uid: found.uid(),
        gid: found.gid(),
        mode: found.mode() & 0o666,
        read_only,
    })
}

/// The port, such as `1-1.2`, of the USB device that a node belongs to, if that is a `wanted` one.
fn usb_port(in_sys: &Path, wanted: &Usb) -> Option<String> {
    let real = in_sys.canonicalize().ok()?;
    // The nearest only: those above it are hubs.
    let device = real.ancestors().find(|dir| dir.join("idVendor").exists())?;
    let text = |name: &str| {
        let bytes = files::read(&device.join(name), 4096).ok().flatten().unwrap_or_default();
        String::from_utf8_lossy(bytes.trim_ascii()).into_owned()
    };
    let fits = format!("{}:{}", text("idVendor"), text("idProduct")) == wanted.id
        && (wanted.serial.is_empty() || text("serial") == wanted.serial);
    Some(device.file_name().filter(|_| fits)?.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

    use super::*;

    /// Two serial adapters and a camera behind a hub, laid out as the kernel and udev do it.
    #[test]
    fn finds_units_by_path_glob_and_usb_id() {
        let top = tempfile::tempdir().unwrap();
        let (dev, sys) = (top.path().join("dev"), top.path().join("sys"));
        let make = |dir: &Path| fs::create_dir_all(dir).unwrap();
        for (port, ids) in [("", "1d6b 0002 x"), ("1-1", "0403 6001 A"), ("1-2", "0403 6001 B"), ("1-3", "046d 0825 C")]
        {
            make(&sys.join("usb1").join(port));
            for (file, text) in ["idVendor", "idProduct", "serial"].into_iter().zip(ids.split(' ')) {
                fs::write(sys.join("usb1").join(port).join(file), format!("{text}\n")).unwrap();
            }
        }
        make(&sys.join("dev/char"));
        for (name, major, minor, place, class) in [
            ("bus/usb/001/001", 189, 0, "", "usb"),
            ("bus/usb/001/002", 189, 1, "1-1", "usb"),
            ("ttyUSB0", 188, 0, "1-1/1-1:1.0/tty/ttyUSB0", "tty"),
            ("ttyUSB1", 188, 1, "1-2/1-2:1.0/tty/ttyUSB1", "tty"),
            ("video0", 81, 0, "1-3/1-3:1.0/video0", "video4linux"),
        ] {
            let (node, place) = (dev.join(name), sys.join("usb1").join(place));
            [node.parent().unwrap(), &place].into_iter().for_each(make);
            mknodat(CWD, node, FileType::CharacterDevice, Mode::RUSR, makedev(major, minor)).unwrap();
            symlink(sys.join("class").join(class), place.join("subsystem")).unwrap();
            symlink(place, sys.join(format!("dev/char/{major}:{minor}"))).unwrap();
        }
        make(&dev.join("serial"));
        symlink("../ttyUSB1", dev.join("serial/b")).unwrap();

        for (flag, want, watched) in [
            ("DEV/ttyUSB*", "ttyUSB0 | ttyUSB1", "dev"),
            ("DEV/serial/b,DEV/ttyUSB?", "serial/b | ttyUSB0", "dev/serial dev/serial/.. dev"),
            ("DEV/video0,DEV/ttyUSB0,together", "video0 ttyUSB0", "dev"),
            ("DEV/*y*B[1-3x]", "ttyUSB1", "dev"),
            ("DEV/by-id/none", "", "dev"),
            ("DEV/serial", "", ""),
            (
                "usb:0403:6001",
                "ttyUSB0 bus/usb/001/002 | ttyUSB1",
                "dev dev/bus dev/bus/usb dev/bus/usb/001 dev/serial",
            ),
            ("usb:0403:6001:A,class=tty", "ttyUSB0", "*"),
            ("usb:1d6b:0002", "bus/usb/001/001", "*"),
            ("usb:0403:6001:Z", "", "*"),
        ] {
            let flag = format!("x={}", flag.replace("DEV", dev.to_str().unwrap()));
            let found = scan(&[Declaration::parse(&flag).unwrap()], &dev, &sys);
            let names = |unit: &Unit| Vec::from_iter(unit.nodes.iter().map(|node| &node.path[5..])).join(" ");
            assert_eq!(Vec::from_iter(found.units.iter().map(names)).join(" | "), want, "{flag}");
            let folders = found.folders.iter().map(|dir| dir.strip_prefix(top.path()).unwrap().to_str().unwrap());
            assert!(watched == "*" || Vec::from_iter(folders).join(" ") == watched, "{flag}: {:?}", found.folders);
        }
    }
}
