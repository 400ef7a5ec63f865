//! Readers and writers that count, hash, and keep the disk from filling.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use ring::digest::Context as Hasher;

use crate::image::job::{Job, Limits};
use crate::image::reference::Digest;
use crate::sys::{Context, Error, Result, files};

pub const BUFFER_BYTES: usize = 64 << 10;
/// The disk's free space is looked at again after this much.
const SPACE_STEP: u64 = 1 << 20;
/// Smaller files wait for the flush, which writes them in fewer requests.
const WRITEBACK_STEP: u64 = 2 << 20;
/// Left free, or a twentieth of the disk's if that is less.
const RESERVE_INODES: u64 = 10_000;

/// Hashes and counts what passes, and shows the count to `watch`, which may stop the stream.
pub struct Measured<'a> {
    source: &'a mut dyn Read,
    hasher: Option<Hasher>,
    watch: &'a dyn Fn(u64) -> Result<()>,
    pub count: u64,
}

impl<'a> Measured<'a> {
    /// Hashes only if there is a digest to compare with.
    pub fn new(source: &'a mut dyn Read, like: Option<&Digest>, watch: &'a dyn Fn(u64) -> Result<()>) -> Self {
        Self { source, hasher: like.map(|digest| Hasher::new(digest.algorithm())), watch, count: 0 }
    }

    /// Reads whatever is left, and checks the whole.
    pub fn verify(mut self, expected: &Digest) -> Result<()> {
        skip(&mut self, u64::MAX)?;
        self.hasher.map_or(Ok(()), |hasher| expected.expect(&Digest::from_hash(hasher.finish())))
    }
}

impl Read for Measured<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let amount = self.source.read(buffer)?;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(buffer.get(..amount).unwrap_or_default());
        }
        self.count = self.count.saturating_add(amount as u64);
        (self.watch)(self.count).map_err(io::Error::other)?;
        Ok(amount)
    }
}

/// Discards up to `limit` bytes, and says how many there were.
pub fn skip(source: &mut dyn Read, limit: u64) -> io::Result<u64> {
    io::copy(&mut source.take(limit), &mut io::sink())
}

pub fn check_expanded(job: &Job, bytes: u64) -> Result<()> {
    if bytes > job.limits.expanded_bytes {
        return Err(Error::new(format!("it expands to more than the limit of {} bytes", job.limits.expanded_bytes)));
    }
    job.check()
}

/// Writes to the store's disk while enough of it stays free for logs and the node's own records.
pub struct Disk<'a> {
    dir: &'a Path,
    limits: Limits,
    /// Bytes that may be written before the next look.
    allowance: u64,
    buffer: Vec<u8>,
    writes_back: bool,
}

impl<'a> Disk<'a> {
    pub fn new(dir: &'a Path, job: &Job) -> Self {
        Self { dir, limits: job.limits.clone(), allowance: 0, buffer: vec![0; BUFFER_BYTES], writes_back: false }
    }

    /// For what will be flushed anyway: the disk then works while we do, and the flush finds little left.
    pub fn writing_back(self, writes_back: bool) -> Self {
        Self { writes_back, ..self }
    }

    /// Fails unless `bytes` more would fit.
    pub fn require(&self, bytes: u64) -> Result<()> {
        self.room(bytes).map(drop)
    }

    /// How much would fit, if `bytes` would.
    fn room(&self, bytes: u64) -> Result<u64> {
        let disk = rustix::fs::statvfs(self.dir).cannot("inspect", self.dir)?;
        let [free, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        let reserve = self.limits.reserve_bytes.min(total / 20);
        // Empty files can use up the inodes and no blocks. A file system with no fixed number reports none.
        let spare_inodes = RESERVE_INODES.min(disk.f_files / 20);
        if disk.f_favail < spare_inodes {
            let refusal = self.no_space(&format!("must keep {spare_inodes} inodes free"));
            return Err(refusal.remedy("Remove some files, perhaps with `coracle image rm`."));
        }
        // A ramfs reports no size.
        if total == 0 || free >= bytes.saturating_add(reserve) {
            return Ok(if total == 0 { u64::MAX } else { free - reserve });
        }
        let [free, bytes, reserve] = [free, bytes, reserve].map(crate::image::human_size);
        let refusal = self.no_space(&format!("has {free} free, {bytes} more is needed, and {reserve} must stay free"));
        Err(refusal.remedy("Free some space, perhaps with `coracle image rm`."))
    }

    fn no_space(&self, state: &str) -> Error {
        self.limits.lacked_room.store(true, std::sync::atomic::Ordering::Relaxed);
        Error::with_errno(format!("no space: the disk {state}"), Some(rustix::io::Errno::NOSPC))
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.allowance {
            self.allowance = self.room(bytes)?.min(SPACE_STEP);
        }
        self.allowance = self.allowance.saturating_sub(bytes);
        Ok(())
    }

    /// Copies to the end of `source`. The inner error is a failed read; all that came before it is written.
    pub fn copy(&mut self, source: &mut dyn Read, mut file: &File) -> Result<io::Result<u64>> {
        let mut copied = 0;
        loop {
            let amount = match source.read(&mut self.buffer) {
                Ok(0) => return Ok(Ok(copied)),
                Ok(amount) => amount,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Ok(Err(error)),
            };
            self.spend(amount as u64)?;
            file.write_all(self.buffer.get(..amount).unwrap_or_default()).context(|| "cannot write to the disk")?;
            copied += amount as u64;
            if self.writes_back && copied % WRITEBACK_STEP < amount as u64 {
                files::start_writeback(file);
            }
        }
    }
}
