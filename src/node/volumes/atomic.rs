//! Publishes a set of files so that a reader sees all of one version or all of the next.
//!
//! The files live in a directory named for the time. `..data` links to it and is replaced by one rename,
//! and each top-level name links through `..data`. Programs that reload their settings watch for that rename.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::ownership;
use crate::sys::clock::Timestamp;
use crate::sys::root::Root;
use crate::sys::{Context, Error, Result, files, tree};

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct File {
    pub bytes: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

/// Files by their path in the volume.
#[derive(Debug, Default)]
pub struct Payload(BTreeMap<String, File>);

impl Payload {
    /// A later file replaces an earlier one at the same path.
    pub fn insert(&mut self, path: &str, file: File) -> Result<()> {
        let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if path.starts_with('/') || parts.contains(&"..") || parts.first().is_none_or(|top| top.starts_with("..")) {
            return Err(Error::new(format!("invalid path {path:?}: it must be relative, and may not use `..`")));
        }
        self.0.insert(parts.join("/"), file);
        Ok(())
    }

    /// Keyed at random, so that nobody can write two payloads that are taken for one. Good for this process only.
    pub fn fingerprint(&self) -> u64 {
        static KEY: OnceLock<RandomState> = OnceLock::new();
        KEY.get_or_init(RandomState::new).hash_one(&self.0)
    }
}

pub fn is_published(dir: &Path) -> bool {
    dir.join(DATA).is_dir()
}

/// Writes nothing if `dir` already holds the payload. Containers see `dir` read-only, so its links are ours.
pub fn publish(dir: &Path, payload: &Payload, group: Option<u32>) -> Result<()> {
    let current = fs::read_link(dir.join(DATA)).ok().filter(|version| holds(&dir.join(version), payload));
    let version = match current {
        Some(version) => version,
        None => switch_to_new_version(dir, payload, group)?,
    };
    // Also when nothing changed, to finish the work of an agent that died here.
    let tops: Vec<&str> = payload.0.keys().filter_map(|path| path.split('/').next()).collect();
    for top in &tops {
        let link = dir.join(top);
        if link.symlink_metadata().is_err() {
            symlink(Path::new(DATA).join(top), &link).cannot("link", &link)?;
        }
    }
    for name in files::list(dir)? {
        let path = dir.join(&name);
        if name != DATA && name != version && name.as_encoded_bytes().starts_with(b"..") {
            fs::remove_dir_all(&path).cannot("remove", &path)?;
        } else if !tops.iter().any(|top| name == *top) && fs::read_link(&path).is_ok_and(|to| to.starts_with(DATA)) {
            fs::remove_file(&path).cannot("remove", &path)?;
        }
    }
    Ok(())
}

fn holds(version: &Path, payload: &Payload) -> bool {
    let Ok(root) = Root::open(version) else { return false };
    let same = |(path, file): (&String, &File)| matches!(root.read(path.as_ref(), file.bytes.len() as u64), Ok(Some(bytes)) if bytes == file.bytes);
    let mut count = 0;
    let counted = tree::walk(&root, &mut |entry| {
        count += usize::from(entry.metadata.is_file());
        Ok(())
    });
    counted.is_ok() && count == payload.0.len() && payload.0.iter().all(same)
}

fn switch_to_new_version(dir: &Path, payload: &Payload, group: Option<u32>) -> Result<PathBuf> {
    let time = format!("{:#}", Timestamp::now()).replace(['-', 'T', ':'], "_");
    let name = PathBuf::from(format!("..{}", time.trim_end_matches('Z')));
    let (version, next) = (dir.join(&name), dir.join(NEXT_DATA));
    make_dir(&version)?;
    let switched = fill(&version, payload, group).and_then(|()| {
        let _ = fs::remove_file(&next);
        symlink(&name, &next).and_then(|()| fs::rename(&next, dir.join(DATA))).cannot("publish", &version)
    });
    if switched.is_err() {
        let _ = fs::remove_dir_all(&version);
    }
    switched.map(|()| name)
}

fn fill(version: &Path, payload: &Payload, group: Option<u32>) -> Result<()> {
    for (path, file) in &payload.0 {
        let mut at = version.to_owned();
        for part in path.split('/') {
            if !at.is_dir() {
                make_dir(&at)?;
            }
            at.push(part);
        }
        let written = OpenOptions::new().write(true).create_new(true).open(&at).and_then(|mut out| {
            out.write_all(&file.bytes)?;
            chown(&at, file.owner, None)?;
            out.set_permissions(Permissions::from_mode(file.mode & 0o777))
        });
        written.cannot("write", path.as_ref())?;
    }
    group.map_or(Ok(()), |group| ownership::give(version, group, ownership::READ))
}

fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))).cannot("create", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> File {
        File { bytes: text.into(), mode: 0o640, owner: None }
    }

    fn payload(files: &[(&str, &str)]) -> Payload {
        let mut payload = Payload::default();
        files.iter().for_each(|(path, text)| payload.insert(path, file(text)).unwrap());
        payload
    }

    fn visible(dir: &Path) -> Vec<String> {
        let names = files::list(dir).unwrap().into_iter().map(|name| name.into_string().unwrap());
        names.map(|name| if name.starts_with("..2") { "VERSION".into() } else { name }).collect()
    }

    #[test]
    fn a_new_version_adds_changes_and_removes() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        publish(dir, &payload(&[("a", "1"), ("gone", "1"), ("sub/x", "1"), ("sub/y", "1")]), None).unwrap();
        fs::create_dir(dir.join("mount-point")).unwrap();
        publish(dir, &payload(&[("a", "2"), ("new", "2"), ("./sub//x", "2")]), None).unwrap();
        assert_eq!(visible(dir), ["VERSION", "..data", "a", "mount-point", "new", "sub"]);
        assert_eq!(fs::read_link(dir.join("sub")).unwrap(), Path::new("..data/sub"));
        assert_eq!(visible(&dir.join("sub")), ["x"]);
        assert_eq!(fs::read(dir.join("sub/x")).unwrap(), b"2");
        assert_eq!(dir.join("a").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn only_a_change_makes_a_version() {
        let dir = tempfile::tempdir().unwrap();
        let mut last = None;
        for (files, changes) in [
            (&[][..], true),
            (&[], false),
            (&[("a", "1"), ("b", "1")], true),
            (&[("a", "1"), ("b", "1")], false),
            (&[("a", "1")], true),
            (&[("a", "")], true),
            (&[("a/b", "")], true),
        ] {
            publish(dir.path(), &payload(files), None).unwrap();
            let version = fs::read_link(dir.path().join(DATA)).ok();
            assert_eq!(version != last, changes, "{files:?}");
            last = version;
        }
    }

    #[test]
    fn a_failed_write_keeps_the_old_version_and_a_cut_one_is_finished() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        publish(dir, &payload(&[("a", "1")]), None).unwrap();
        assert!(publish(dir, &payload(&[("a", "file"), ("a/b", "and directory")]), None).is_err());
        assert_eq!(visible(dir), ["VERSION", "..data", "a"]);
        fs::remove_file(dir.join("a")).unwrap();
        fs::create_dir(dir.join("..2001")).unwrap();
        symlink("..2001", dir.join(NEXT_DATA)).unwrap();
        publish(dir, &payload(&[("a", "1")]), None).unwrap();
        assert_eq!(visible(dir), ["VERSION", "..data", "a"]);
        assert_eq!(fs::read(dir.join("a")).unwrap(), b"1");
    }

    #[test]
    fn paths_stay_in_the_volume() {
        for path in ["", ".", "/etc/x", "../x", "a/../../x", "..data", "./..data/x"] {
            assert!(Payload::default().insert(path, file("")).is_err(), "{path}");
        }
        assert!(Payload::default().insert("a/..b", file("")).is_ok());
    }
}
