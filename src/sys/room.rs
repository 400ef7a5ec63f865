//! A disk that takes no more: how to tell, what to say, and a reserve that lets deletions through.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, StatVfsMountFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::{Context, Error, Result, files};

/// In pieces, because whatever filled the disk takes each one soon after it is freed, and inodes run out too.
const PIECES: u64 = 16;
const PIECE_BYTES: u32 = 64 << 10;
pub const RESERVE_BYTES: u64 = PIECES * PIECE_BYTES as u64;
const RESERVE: &str = "reserve";

pub fn is_full(error: &Error) -> bool {
    matches!(error.errno(), Some(Errno::NOSPC | Errno::DQUOT))
}

/// Full, read-only or failing.
pub fn is_unwritable(error: &Error) -> bool {
    is_full(error) || matches!(error.errno(), Some(Errno::ROFS | Errno::IO))
}

/// Whether the disk that holds `path` has less than `bytes` free, or next to no inodes.
pub fn lacks(path: &Path, bytes: u64) -> bool {
    statvfs(path).is_ok_and(|disk| {
        (disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes)
            || (disk.f_files > 0 && disk.f_favail < 4 * PIECES)
    })
}

/// Names the disk behind a failure at `path`. The kernel gives the same errors for limits of other kinds.
#[cold]
pub(super) fn remedy(error: &Error, path: &Path) -> Option<String> {
    let known = path.ancestors().find(|dir| is_unwritable(error) && dir.is_absolute() && dir.exists())?;
    let fault = if is_full(error) && lacks(known, 4 * RESERVE_BYTES) {
        "is full: delete pods, images or files from it"
    } else if statvfs(known).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        "is read-only: look for its errors in `dmesg`, and mount it for writing"
    } else {
        return None;
    };
    let device = |dir: &Path| dir.metadata().map(|found| found.dev()).ok();
    let top = known.ancestors().take_while(|dir| device(dir) == device(known)).last()?;
    Some(format!("The disk at {} {fault}.", top.display()))
}

/// Repeats `work` while the disk is full, each time with another piece of the state folder's reserve freed.
pub fn with_reserve(state: &Path, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    let mut pieces = (0..PIECES).map(|piece| state.join(RESERVE).join(piece.to_string()));
    loop {
        match work() {
            Err(error) if is_full(&error) && pieces.any(|piece| fs::remove_file(piece).is_ok()) => {}
            outcome => return outcome,
        }
    }
}

/// The first piece is spent first and made last.
pub fn has_reserve(state: &Path) -> bool {
    state.join(RESERVE).join("0").exists()
}

pub fn fill_reserve(state: &Path) -> Result<()> {
    let dir = state.join(RESERVE);
    files::create_dir(&dir)?;
    for piece in (0..PIECES).rev().map(|piece| dir.join(piece.to_string())) {
        let file = File::options().append(true).create(true).open(&piece).cannot("create", &piece)?;
        // Allocating writes no data to the card, but not every file system can.
        if fallocate(&file, FallocateFlags::empty(), 0, PIECE_BYTES.into()).is_err() {
            files::write_atomic(&piece, &vec![0; PIECE_BYTES as usize])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_spent_piece_by_piece_and_only_on_a_full_disk() {
        let dir = tempfile::tempdir().unwrap();
        let (state, left) = (dir.path(), || files::list(&dir.path().join(RESERVE)).unwrap().len());
        fill_reserve(state).unwrap();
        assert!(with_reserve(state, &mut || Err(Errno::ROFS.into())).is_err() && has_reserve(state));
        with_reserve(state, &mut || if left() > 14 { Err(Errno::NOSPC.into()) } else { Ok(()) }).unwrap();
        assert_eq!((left(), has_reserve(state)), (14, false));
        assert!(with_reserve(state, &mut || Err(Errno::NOSPC.into())).is_err());
        fill_reserve(state).unwrap();
        assert_eq!((left(), has_reserve(state)), (16, true));
    }
}
