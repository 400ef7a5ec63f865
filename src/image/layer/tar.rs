//! Reads tar headers with their PAX and GNU extensions.
//!
//! The `tar` crate decodes the fields. Its own reader is not used, as it loads extensions of any size.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ::tar::{EntryType, Header};
use rustix::fs::{Dev, FileType, Timespec};

use super::stream::skip;
use crate::sys::{Error, Result};

const BLOCK: u64 = 512;
/// For all the extension headers of one entry.
const MAX_EXTENSIONS: u64 = 1 << 20;
const MAX_NAME: usize = 4095;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    HardLink,
    Special(FileType, Dev),
}

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub modified: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug)]
pub struct Entry {
    pub kind: Kind,
    /// Relative, with no `.` or `..`.
    pub path: PathBuf,
    /// As written.
    pub link: PathBuf,
    /// The bytes that follow the header, before `padding`.
    pub size: u64,
    pub attributes: Attributes,
}

pub fn padding(size: u64) -> u64 {
    (BLOCK - size % BLOCK) % BLOCK
}

/// A name as seen from the archive's root, above which `..` leads nowhere.
pub fn confine(name: &Path) -> PathBuf {
    let mut path = PathBuf::new();
    for part in name.components() {
        match part {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
    }
    path
}

pub fn cut_short() -> Error {
    Error::new("the tar archive is cut short")
}

fn damaged() -> Error {
    Error::new("it is not a tar archive, or a header in it is damaged")
}

#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    modified: Option<Timespec>,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The next entry, with `source` left at its data, or `None` at the end of the archive.
pub fn next(source: &mut dyn Read) -> Result<Option<Entry>> {
    let (mut overrides, mut extension_bytes) = (Overrides::default(), 0u64);
    while let Some(header) = read_header(source)? {
        let kind = header.entry_type();
        if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K' | b'V') {
            return entry(&header, overrides).map(Some);
        }
        let size = header.entry_size().map_err(|_| damaged())?;
        extension_bytes = extension_bytes.saturating_add(size).saturating_add(BLOCK);
        if extension_bytes > MAX_EXTENSIONS {
            return Err(Error::new("an entry's PAX or GNU headers are larger than the limit of 1 MiB"));
        }
        let mut data = Vec::new();
        if source.take(size).read_to_end(&mut data)? as u64 != size {
            return Err(cut_short());
        }
        skip(source, padding(size))?;
        let name = || data.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
        match kind {
            EntryType::XHeader => overrides.read_pax(&data)?,
            EntryType::GNULongName => overrides.path = name(),
            EntryType::GNULongLink => overrides.link = name(),
            _ => {}
        }
    }
    Ok(None)
}

fn read_header(source: &mut dyn Read) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(512);
    source.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    let mut header = Header::new_old();
    *header.as_mut_bytes() = block.as_slice().try_into().map_err(|_| damaged())?;
    // The checksum counts its own field as spaces.
    let counted = block.iter().enumerate().map(|(at, byte)| if (148..156).contains(&at) { b' ' } else { *byte });
    if header.cksum().ok() != Some(counted.map(u32::from).sum()) {
        return Err(damaged());
    }
    Ok(Some(header))
}

fn entry(header: &Header, overrides: Overrides) -> Result<Entry> {
    let name = overrides.path.unwrap_or_else(|| header.path_bytes().into_owned());
    let link = overrides.link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
    if name.len().max(link.len()) > MAX_NAME {
        return Err(Error::new(format!("an entry's name is longer than the limit of {MAX_NAME} bytes")));
    }
    let path = confine(OsStr::from_bytes(&name).as_ref());
    let device = || {
        let [major, minor] = [header.device_major(), header.device_minor()].map(|n| n.ok().flatten().unwrap_or(0));
        rustix::fs::makedev(major, minor)
    };
    let kind = match header.entry_type().as_byte() {
        b'0' | 0 if name.ends_with(b"/") => Kind::Directory,
        b'0' | 0 | b'7' => Kind::File,
        b'1' => Kind::HardLink,
        b'2' => Kind::Symlink,
        b'3' => Kind::Special(FileType::CharacterDevice, device()),
        b'4' => Kind::Special(FileType::BlockDevice, device()),
        b'5' => Kind::Directory,
        b'6' => Kind::Special(FileType::Fifo, 0),
        b'S' => return Err(sparse()),
        other => return Err(Error::new(format!("{path:?} has the unknown tar type {:?}", char::from(other)))),
    };
    // Some writers leave a numeric field blank to mean zero.
    let number = |field: &[u8], decoded: std::io::Result<u64>| match decoded {
        Err(_) if field.iter().all(|byte| matches!(byte, 0 | b' ')) => Ok(0),
        decoded => decoded.map_err(|_| damaged()),
    };
    let id = |id: u64| {
        let in_range = u32::try_from(id).ok().filter(|id| *id != u32::MAX);
        in_range.ok_or_else(|| Error::new(format!("{path:?} has the owner {id}, which is out of range")))
    };
    let fields = header.as_old();
    let seconds = header.mtime().ok().and_then(|seconds| i64::try_from(seconds).ok()).unwrap_or(0);
    let attributes = Attributes {
        uid: id(overrides.uid.map_or_else(|| number(&fields.uid, header.uid()), Ok)?)?,
        gid: id(overrides.gid.map_or_else(|| number(&fields.gid, header.gid()), Ok)?)?,
        mode: header.mode().unwrap_or(0) & 0o7777,
        modified: overrides.modified.unwrap_or(Timespec { tv_sec: seconds, tv_nsec: 0 }),
        xattrs: overrides.xattrs,
    };
    let size = match kind {
        Kind::File => overrides.size.map_or_else(|| number(&fields.size, header.entry_size()), Ok)?,
        _ => 0,
    };
    Ok(Entry { kind, path, link: OsStr::from_bytes(&link).into(), size, attributes })
}

fn sparse() -> Error {
    Error::new("it holds a sparse tar entry, which is not supported").remedy("Build the layer without `tar --sparse`.")
}

impl Overrides {
    fn read_pax(&mut self, mut records: &[u8]) -> Result<()> {
        while records.first().is_some_and(|byte| *byte != 0) {
            let (key, value, rest) = pax_record(records).ok_or_else(damaged)?;
            records = rest;
            match key {
                b"path" | b"linkpath" | b"size" | b"uid" | b"gid" if value.is_empty() => {}
                b"path" => self.path = Some(value.to_vec()),
                b"linkpath" => self.link = Some(value.to_vec()),
                b"size" => self.size = Some(decimal(value).ok_or_else(damaged)?),
                b"uid" => self.uid = Some(decimal(value).ok_or_else(damaged)?),
                b"gid" => self.gid = Some(decimal(value).ok_or_else(damaged)?),
                b"mtime" => self.modified = pax_time(value),
                _ if key.starts_with(b"GNU.sparse.") => return Err(sparse()),
                _ => self.xattrs.extend(key.strip_prefix(b"SCHILY.xattr.").map(|name| (name.into(), value.into()))),
            }
        }
        Ok(())
    }
}

/// Splits `LENGTH KEY=VALUE\n` off the front. The length counts the whole record, and a value may hold any byte.
fn pax_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = records.split_at_checked(usize::try_from(decimal(records.get(..space)?)?).ok()?)?;
    let mut halves = record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |byte| *byte == b'=');
    Some((halves.next()?, halves.next()?, rest))
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn pax_time(value: &[u8]) -> Option<Timespec> {
    let mut halves = value.splitn(2, |byte| *byte == b'.');
    let tv_sec = decimal(halves.next()?)?.try_into().ok()?;
    let nanos: Vec<u8> = halves.next().unwrap_or_default().iter().copied().chain([b'0'; 9]).take(9).collect();
    Some(Timespec { tv_sec, tv_nsec: decimal(&nanos)?.try_into().ok()? })
}
