//! `image: host`: the machine's own programs and libraries, and nothing else of it.
//!
//! Directories are overlaid by the runtime. Links and single files go in a small layer on the node's tmpfs, named by
//! its contents, so a container that starts after `ldconfig` has run gets the new cache.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::reference::Digest;
use super::store::discard;
use super::{HOST, Image, ImageConfig};
use crate::sys::{Context, Result, files, random_u64};

const PROGRAMS: [&str; 8] = ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec"];
const SETTINGS: [&str; 6] =
    ["etc/alternatives", "etc/ld.so.cache", "etc/ld.so.conf", "etc/ld.so.conf.d", "etc/ld.so.preload", "etc/ssl/certs"];
const MAX_FILE: u64 = 8 << 20;
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

enum Item {
    Directory(u32),
    Link(PathBuf),
    File(Vec<u8>),
}

/// `machine` is `/`, and `cache` is where generated layers are kept.
pub fn image(machine: &Path, cache: &Path) -> Result<Image> {
    let mut items: Vec<(&str, Item)> =
        ["", "etc", "etc/ssl", "home", "run", "var"].map(|dir| (dir, Item::Directory(0o755))).into();
    items.extend([
        ("root", Item::Directory(0o700)),
        ("tmp", Item::Directory(0o1777)),
        ("var/tmp", Item::Directory(0o1777)),
        ("var/run", Item::Link("../run".into())),
        ("etc/passwd", Item::File("root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n".into())),
        ("etc/group", Item::File("root:x:0:\nnogroup:x:65534:\n".into())),
    ]);
    let mut host_dirs = Vec::new();
    for name in PROGRAMS.into_iter().chain(SETTINGS) {
        let path = machine.join(name);
        let Ok(real) = path.canonicalize() else { continue };
        let shown = real.strip_prefix(machine).ok().filter(|inside| PROGRAMS.iter().any(|dir| inside.starts_with(dir)));
        match shown.filter(|_| real != path) {
            Some(target) if PROGRAMS.contains(&name) => items.push((name, Item::Link(target.into()))),
            _ if real.is_dir() => {
                items.push((name, Item::Directory(0o755)));
                host_dirs.push(path);
            }
            _ if real.is_file() => items.extend(files::read(&real, MAX_FILE)?.map(|bytes| (name, Item::File(bytes)))),
            _ => {}
        }
    }
    let id = fingerprint(&items);
    let layer = cache.join(id.short());
    if !layer.exists() {
        let draft = cache.join(format!("{:x}.tmp", random_u64()));
        let written = write(&items, &draft).and_then(|()| fs::rename(&draft, &layer).cannot("create", &layer));
        discard(&draft);
        // Another pod's start may have made it meanwhile.
        written.or_else(|error| if layer.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(Image {
        id: id.to_string(),
        digest_ref: format!("{HOST}@{id}"),
        name: HOST.to_owned(),
        layers: vec![layer],
        config: ImageConfig { cmd: vec!["/bin/sh".into()], env: vec![PATH.into()], ..ImageConfig::default() },
        host: true,
        host_dirs,
        ..Image::default()
    })
}

fn fingerprint(items: &[(&str, Item)]) -> Digest {
    let mut hasher = ring::digest::Context::new(&ring::digest::SHA256);
    for (name, item) in items {
        let (kind, content) = match item {
            Item::Directory(mode) => (*mode, &[][..]),
            Item::Link(target) => (1, target.as_os_str().as_encoded_bytes()),
            Item::File(bytes) => (2, bytes.as_slice()),
        };
        hasher.update(format!("{name} {kind} {} ", content.len()).as_bytes());
        hasher.update(content);
    }
    Digest::from_hash(hasher.finish())
}

fn write(items: &[(&str, Item)], dir: &Path) -> Result<()> {
    files::create_dir(dir)?;
    items.iter().try_for_each(|(name, item)| {
        let path = dir.join(name);
        let set_mode = |mode| fs::set_permissions(&path, Permissions::from_mode(mode));
        let made = match item {
            Item::Directory(mode) => fs::create_dir_all(&path).and_then(|()| set_mode(*mode)),
            Item::Link(target) => symlink(target, &path),
            Item::File(bytes) => fs::write(&path, bytes).and_then(|()| set_mode(0o644)),
        };
        made.cannot("create", &path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_only_programs_and_follows_the_machine() {
        let dir = tempfile::tempdir().unwrap();
        let (machine, cache) = (dir.path().canonicalize().unwrap().join("machine"), dir.path().join("cache"));
        for name in ["usr/bin", "sbin", "data/lib", "etc/ssl/certs", "etc/ssl/private", "home/me"] {
            fs::create_dir_all(machine.join(name)).unwrap();
        }
        symlink("usr/bin", machine.join("bin")).unwrap();
        symlink("data/lib", machine.join("lib")).unwrap();
        fs::write(machine.join("etc/shadow"), "secret").unwrap();
        fs::write(machine.join("etc/ld.so.cache"), "old").unwrap();

        let first = image(&machine, &cache).unwrap();
        let layer = &first.layers[0];
        assert_eq!(first.host_dirs, ["usr", "sbin", "lib", "etc/ssl/certs"].map(|name| machine.join(name)));
        assert_eq!(fs::read_link(layer.join("bin")).unwrap(), Path::new("usr/bin"));
        assert_eq!(files::list(&layer.join("etc")).unwrap(), ["group", "ld.so.cache", "passwd", "ssl"]);
        assert_eq!(fs::metadata(layer.join("tmp")).unwrap().permissions().mode() & 0o7777, 0o1777);
        assert_eq!(image(&machine, &cache).unwrap(), first);

        fs::write(machine.join("etc/ld.so.cache"), "new").unwrap();
        let second = image(&machine, &cache).unwrap();
        assert_eq!(fs::read(second.layers[0].join("etc/ld.so.cache")).unwrap(), b"new");
        assert_eq!(fs::read(layer.join("etc/ld.so.cache")).unwrap(), b"old");
    }
}
