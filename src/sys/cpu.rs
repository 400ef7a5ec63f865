//! What programs this processor and kernel can run.

use std::path::Path;

const PER_LINUX32: libc::c_ulong = 8;

/// Whether a 64-bit machine also runs its 32-bit family.
pub fn runs_32_bit() -> bool {
    if cfg!(target_arch = "x86_64") {
        return Path::new("/proc/sys/abi/vsyscall32").exists();
    }
    // 32-bit ARM programs are laid out for 4 KiB pages, which the Raspberry Pi 5's default kernel does not use.
    if rustix::param::page_size() != 4096 || !Path::new("/proc/sys/vm/mmap_rnd_compat_bits").exists() {
        return false;
    }
    // arm64 refuses this personality on a core with no 32-bit mode.
    // SAFETY: the call takes an integer and changes only a flag of this thread, which is put back below.
    let before = unsafe { libc::personality(PER_LINUX32) };
    let Ok(before) = libc::c_ulong::try_from(before) else { return false };
    // SAFETY: as above; this is the value that the thread had.
    unsafe { libc::personality(before) };
    true
}
