//! Attaches a device program to a v2 cgroup.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Programs above and below this one run too, and every one must allow an access.
const ALLOW_MULTI: u32 = 2;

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

pub fn attach_device_program(cgroup: BorrowedFd, program: &[Instruction]) -> io::Result<()> {
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: u32::try_from(program.len()).unwrap_or(0),
        instructions: program.as_ptr().expose_provenance() as u64,
        licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
    };
    // SAFETY: the kernel only reads `load`, at most `program.len()` instructions and the C string, during the call.
    let loaded = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()) };
    let loaded = u32::try_from(loaded).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: a successful load returns a new descriptor, which nothing else owns.
    let _close = unsafe { OwnedFd::from_raw_fd(loaded.cast_signed()) };
    let attach = [cgroup.as_raw_fd().unsigned_abs(), loaded, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads the four integers, during the call.
    if unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
