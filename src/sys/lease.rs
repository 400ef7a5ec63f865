//! Asks the kernel whether anyone has a file open for writing, and keeps writers out while it is read.

use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::io::Errno;

/// The same on every architecture that we build for, and missing from some of libc's.
const F_SETSIG: libc::c_int = 10;
/// NFS, CIFS and SMB2 refuse a lease whenever the server has not granted one, which says nothing about writers.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

pub enum Writers<'a> {
    /// Whoever opens the file for writing waits until the lease is dropped, so drop it soon.
    None {
        _lease: Lease<'a>,
    },
    Some,
    /// Leases are turned off, or the file system has none.
    Unknown,
}

pub struct Lease<'a>(&'a File);

/// `file` must be a regular file, open for reading only.
pub fn writers(file: &File) -> Writers<'_> {
    // A waiting writer is announced by SIGIO, which kills. SIGURG is ignored.
    match fcntl(file, F_SETSIG, libc::SIGURG).and_then(|()| fcntl(file, libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(()) => Writers::None { _lease: Lease(file) },
        Err(Errno::AGAIN) if !is_on_network(file) => Writers::Some,
        Err(_) => Writers::Unknown,
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // Closing would not be enough if another thread has just forked.
        let _ = fcntl(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

fn is_on_network(file: &File) -> bool {
    let is = |kind: i128| NETWORK_FILE_SYSTEMS.iter().any(|magic| i128::from(*magic) == kind & 0xffff_ffff);
    rustix::fs::fstatfs(file).is_ok_and(|system| is(system.f_type.into()))
}

fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> Result<(), Errno> {
    // SAFETY: both commands used here take an integer, not a pointer, and the borrow keeps the descriptor open.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0 {
        return Ok(());
    }
    Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;

    use super::*;

    #[test]
    fn sees_a_writer_and_survives_one_that_arrives() {
        let dir = tempfile::tempdir().unwrap();
        let (busy, idle) = (dir.path().join("busy"), dir.path().join("idle"));
        let _writer = File::create(&busy).unwrap();
        assert!(matches!(writers(&File::open(&busy).unwrap()), Writers::Some));

        // Never open for writing, so no child that another test forks can inherit it so.
        let flags = rustix::fs::OFlags::CREATE | rustix::fs::OFlags::CLOEXEC;
        let reader = File::from(rustix::fs::open(&idle, flags, 0o600.into()).unwrap());
        let try_write = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&idle);
        let Writers::None { _lease: lease } = writers(&reader) else { panic!("no lease") };
        assert_eq!(try_write().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        drop(lease);
        try_write().unwrap();
    }
}
