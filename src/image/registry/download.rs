//! Downloads a blob to a file, going on from whatever an earlier attempt, process or boot left there.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek};
use std::path::Path;

use super::client::Ask;
use super::session::Session;
use super::{retry, wire};
use crate::image::PullError;
use crate::image::job::Stage;
use crate::image::layer::stream::{Disk, Measured};
use crate::image::oci::Descriptor;
use crate::image::store::CHECKPOINT_BYTES;
use crate::net::http;
use crate::sys::{Context, Error, Result, random_u64};

/// The whole blob, checked and placed at its start. A wrong one is not kept.
pub fn blob(session: &mut Session, blob: &Descriptor, spool: &Path) -> Result<File, PullError> {
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(spool).cannot("open", spool)?;
    let job = session.job;
    let mut disk = Disk::new(spool, job).writing_back(blob.size >= CHECKPOINT_BYTES);
    // What was there before may have been hurt by a power cut, so it earns one fresh start.
    let mut inherited = length(&file)? > 0;
    loop {
        fill(session, blob, &file, &mut disk)?;
        file.rewind().cannot("read", spool)?;
        let checked = blob
            .check_size(length(&file)?)
            .and_then(|()| Measured::new(&mut file, Some(&blob.digest), &|_| job.check()).verify(&blob.digest));
        job.check()?;
        let Err(error) = checked else {
            file.rewind().cannot("read", spool)?;
            return Ok(file);
        };
        file.set_len(0).cannot("empty", spool)?;
        if !std::mem::take(&mut inherited) {
            return Err(error.into());
        }
    }
}

fn length(file: &File) -> Result<u64> {
    Ok(file.metadata()?.len())
}

/// Appends until the file is long enough or the registry has sent all that it has. A cut costs nothing so long as
/// each attempt gets further than the last.
fn fill(session: &mut Session, blob: &Descriptor, file: &File, disk: &mut Disk) -> Result<(), PullError> {
    let (mut furthest, mut fruitless) = (length(file)?, 0);
    while length(file)? < blob.size {
        let Sent::Part(why) = append(session, blob, file, disk)? else { break };
        if length(file)? > furthest {
            (furthest, fruitless) = (length(file)?, 0);
        } else {
            session.job.back_off(retry::delay(fruitless, None, random_u64()).ok_or(PullError::unreachable(why))?)?;
            fruitless += 1;
        }
    }
    Ok(())
}

enum Sent {
    All,
    Part(Error),
}

fn append(session: &mut Session, blob: &Descriptor, file: &File, disk: &mut Disk) -> Result<Sent, PullError> {
    let (job, mut start) = (session.job, length(file)?);
    disk.require(blob.size.saturating_sub(start))?;
    let range = format!("bytes={start}-");
    let headers = if start > 0 { &[("range", range.as_str())][..] } else { &[] };
    let ask = Ask { method: "GET", headers, verified: true, ..Ask::default() };
    let mut response = session.request("blobs", blob.digest.as_str(), ask)?;
    let start_over = || file.set_len(0).context(|| "cannot empty the download");
    match response.status() {
        206 if wire::range_start(response.header("content-range")) == Some(start) => {}
        200 => {
            start_over()?;
            start = 0;
        }
        206 | 416 if start > 0 => {
            start_over()?;
            return Ok(Sent::Part(Error::new("the registry cannot resume the download")));
        }
        _ => return Err(response.failure()),
    }
    // Without a stated length, a cut looks like the end. And a range may come in several parts.
    let is_whole = response.status() == 200 && !response.header("content-length").is_empty();
    let watch = |done: u64| {
        job.report(Stage::Downloading, start.saturating_add(done), blob.size);
        job.check()
    };
    // One byte more than is due shows a blob that is too long.
    let mut body = response.reader().take(blob.size.saturating_sub(start).saturating_add(1));
    Ok(match copy_flushing(disk, &mut Measured::new(&mut body, None, &watch), file, start)? {
        Ok(()) if is_whole => Sent::All,
        Ok(()) => Sent::Part(Error::new("the registry sent only part of it")),
        Err(error) => Sent::Part(http::explain(error.into())),
    })
}

/// Like `Disk::copy` to a file that has `at` bytes, with a flush at each checkpoint.
fn copy_flushing(disk: &mut Disk, source: &mut dyn Read, file: &File, mut at: u64) -> Result<io::Result<()>> {
    loop {
        let due = CHECKPOINT_BYTES - at % CHECKPOINT_BYTES;
        match disk.copy(&mut source.take(due), file)? {
            Ok(copied) if copied == due => at += due,
            ended => return Ok(ended.map(drop)),
        }
        // The first also makes the file's name last, and the pull's lease, which keeps it from being swept.
        let flushed = if at == CHECKPOINT_BYTES { rustix::fs::syncfs(file) } else { rustix::fs::fdatasync(file) };
        flushed.context(|| "cannot write to the disk")?;
    }
}
