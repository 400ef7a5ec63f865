//! The calling conventions that a process on this machine can use, and their system call numbers.

use super::syscalls;

/// In a table: the ABI has no such call.
const ABSENT: u16 = 0xffff;
/// In a table: 32-bit ARM's own calls, which are really numbered from `ARM_PRIVATE_BASE`.
const ARM_PRIVATE: u16 = 0xf000;
pub const ARM_PRIVATE_BASE: u32 = 0x000f_0000;

pub struct Abi {
    /// As a profile's `architectures` names it.
    pub name: &'static str,
    /// As Docker's `includes` and `excludes` name it.
    pub go_name: &'static str,
    /// `AUDIT_ARCH_*`, which the kernel gives the filter.
    pub audit: u32,
    numbers: &'static [u16],
}

impl Abi {
    pub fn is_64_bit(&self) -> bool {
        self.audit >> 31 == 1
    }

    /// `index` is the name's place in the family's `names`.
    pub fn number(&self, index: usize) -> Option<u32> {
        match *self.numbers.get(index)? {
            ABSENT => None,
            private @ ARM_PRIVATE.. => Some(ARM_PRIVATE_BASE + u32::from(private - ARM_PRIVATE)),
            number => Some(number.into()),
        }
    }
}

/// Both ABIs of a CPU family. A 32-bit build needs both too, since its kernel may be a 64-bit one.
#[derive(Clone, Copy)]
pub struct Family {
    /// In byte order, with a space between each two.
    pub names: &'static str,
    /// The 64-bit one first.
    pub abis: &'static [Abi; 2],
    /// The one that this program uses, which every profile covers.
    pub native: usize,
}

const NATIVE: usize = if cfg!(target_pointer_width = "64") { 0 } else { 1 };
pub const AUDIT_X86_64: u32 = 0xc000_003e;
pub const AUDIT_I386: u32 = 0x4000_0003;

#[cfg(any(test, target_arch = "x86_64", target_arch = "x86"))]
pub const X86: Family = Family {
    names: syscalls::x86::NAMES,
    abis: &[
        Abi { name: "SCMP_ARCH_X86_64", go_name: "amd64", audit: AUDIT_X86_64, numbers: syscalls::x86::X86_64 },
        Abi { name: "SCMP_ARCH_X86", go_name: "x86", audit: AUDIT_I386, numbers: syscalls::x86::I386 },
    ],
    native: NATIVE,
};

#[cfg(any(test, target_arch = "aarch64", target_arch = "arm"))]
pub const ARM: Family = Family {
    names: syscalls::arm::NAMES,
    abis: &[
        Abi { name: "SCMP_ARCH_AARCH64", go_name: "arm64", audit: 0xc000_00b7, numbers: syscalls::arm::ARM64 },
        Abi { name: "SCMP_ARCH_ARM", go_name: "arm", audit: 0x4000_0028, numbers: syscalls::arm::ARM },
    ],
    native: NATIVE,
};

#[cfg(any(target_arch = "x86_64", target_arch = "x86"))]
pub const THIS_MACHINE: Family = X86;
#[cfg(any(target_arch = "aarch64", target_arch = "arm"))]
pub const THIS_MACHINE: Family = ARM;
