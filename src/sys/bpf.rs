//! Attaches a device program to a v2 cgroup.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_GET_FD_BY_ID: libc::c_int = 13;
const PROG_QUERY: libc::c_int = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Programs above and below this one run too, and every one must allow an access.
const ALLOW_MULTI: u32 = 2;
const REPLACE: u32 = 4;
/// The most that one cgroup can have.
const MAX_PROGRAMS: u32 = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub code: u8,
    /// The destination in the low four bits, and the source in the high four.
    pub registers: u8,
    pub offset: i16,
    pub value: i32,
}

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
#[derive(Default)]
struct Query {
    cgroup: u32,
    kind: u32,
    flags: [u32; 2],
    ids: u64,
    count: u32,
    /// Later kernels write their later fields whatever size they are told.
    later: [u32; 9],
}

/// With `replace`, it takes the place of the cgroup's first program in one step.
pub fn attach_device_program(cgroup: BorrowedFd, program: &[Instruction], replace: bool) -> io::Result<()> {
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: u32::try_from(program.len()).unwrap_or(0),
        instructions: program.as_ptr().expose_provenance() as u64,
        licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
    };
    // SAFETY: the kernel only reads `load`, at most `program.len()` instructions and the C string, during the call.
    // It returns a new descriptor, which nothing else owns.
    let loaded = unsafe { own(libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>())) }?;
    let old = if replace { first_program(cgroup)? } else { None };
    let (flags, old_number) = old.as_ref().map_or((ALLOW_MULTI, 0), |old| (ALLOW_MULTI | REPLACE, number(old)));
    let attach = [number(&cgroup), number(&loaded), ATTACH_CGROUP_DEVICE, flags, old_number];
    // SAFETY: the kernel only reads the five integers, during the call.
    if unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

fn first_program(cgroup: BorrowedFd) -> io::Result<Option<OwnedFd>> {
    let mut ids = [0u32; MAX_PROGRAMS as usize];
    let mut query = Query {
        cgroup: number(&cgroup),
        kind: ATTACH_CGROUP_DEVICE,
        ids: ids.as_mut_ptr().expose_provenance() as u64,
        count: MAX_PROGRAMS,
        ..Query::default()
    };
    // SAFETY: the kernel writes only within `query`, and at most `count` integers to `ids`, which has that many.
    if unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of::<Query>()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    if query.count == 0 {
        return Ok(None);
    }
    // SAFETY: the kernel only reads the first id, and returns a new descriptor, which nothing else owns.
    unsafe { own(libc::syscall(libc::SYS_bpf, PROG_GET_FD_BY_ID, ids.as_ptr(), size_of::<u32>())) }.map(Some)
}

/// # Safety
/// `result` is negative, or a descriptor that nothing else owns.
unsafe fn own(result: libc::c_long) -> io::Result<OwnedFd> {
    let fd = u32::try_from(result).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd.cast_signed()) })
}

fn number(fd: &dyn AsRawFd) -> u32 {
    fd.as_raw_fd().unsigned_abs()
}
