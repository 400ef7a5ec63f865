//! Denies a container every device but the standard ones and those that it is granted.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::hierarchy::{read, write};
use crate::runtime::Device;
use crate::sys::bpf::{Instruction, attach_device_program};
use crate::sys::{Context, Result};

/// The character devices in every container's `/dev`, with their major and minor numbers.
pub const STANDARD_DEVICES: [(&str, u8, u8); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];

/// Those, the terminal multiplexer, every terminal that it makes, and `/dev/net/tun`. VPN pods count on runc
/// allowing that one, and it does nothing without `NET_ADMIN`.
fn allowed() -> impl Iterator<Item = (u8, Option<u8>)> {
    STANDARD_DEVICES.into_iter().map(|(_, major, minor)| (major, Some(minor))).chain([
        (5, Some(2)),
        (136, None),
        (10, Some(200)),
    ])
}

/// Whether every container may open this character device.
pub fn is_standard(major: u32, minor: u32) -> bool {
    allowed().any(|(high, low)| u32::from(high) == major && low.is_none_or(|low| u32::from(low) == minor))
}

/// As under other runtimes, any node may be made, and only the allowed ones opened.
pub fn restrict_v1(dir: &Path, granted: &[Device]) -> Result<()> {
    write(dir, "devices.deny", "a")?;
    for rule in ["c *:* m", "b *:* m"] {
        // Refused if the node itself may not make every device, which only leaves the container with less.
        let _ = write(dir, "devices.allow", rule);
    }
    allowed().try_for_each(|(major, minor)| {
        let minor = minor.map_or("*".into(), |minor| minor.to_string());
        write(dir, "devices.allow", &format!("c {major}:{minor} rwm"))
    })?;
    granted.iter().try_for_each(|device| write(dir, "devices.allow", &rule(device)))
}

/// Revokes what the kernel lists beyond the standard and the granted devices, and never interrupts those.
pub fn regrant_v1(dir: &Path, granted: &[Device]) -> Result<()> {
    let rules: Vec<String> = granted.iter().map(rule).collect();
    for listed in read(dir, "devices.list").unwrap_or_default().lines() {
        let words: Vec<&str> = listed.split([' ', ':']).collect();
        let [kind, major, minor, _] = words[..] else { continue };
        let (Ok(major), Ok(minor)) = (major.parse(), minor.parse()) else { continue };
        if !(kind == "c" && is_standard(major, minor) || rules.iter().any(|rule| rule == listed)) {
            write(dir, "devices.deny", listed)?;
        }
    }
    rules.iter().try_for_each(|rule| write(dir, "devices.allow", rule))
}

fn rule(device: &Device) -> String {
    let (kind, access) = (if device.block { 'b' } else { 'c' }, if device.read_only { "r" } else { "rw" });
    format!("{kind} {}:{} {access}", device.major, device.minor)
}

pub fn restrict_v2(dir: &Path, granted: &[Device], replace: bool) -> Result<()> {
    let cgroup = File::open(dir).cannot("open", dir)?;
    // Before 5.11, all of root's programs together count against the loader's limit on locked memory.
    let limit = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    let attached = attach_device_program(cgroup.as_fd(), &program(granted), replace);
    setrlimit(Resource::Memlock, limit).context(|| "cannot restore the limit on locked memory")?;
    attached.cannot("attach the device rules to", dir).map_err(|error| {
        error.remedy("Use a kernel with CONFIG_CGROUP_BPF: without it only privileged containers can run.")
    })
}

/// The program is given three words: the access and the kind of device, the major number, and the minor.
fn program(granted: &[Device]) -> Vec<Instruction> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SHIFT_RIGHT: u8 = 0x77;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const SET: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    const ACCESS_MKNOD: i32 = 1;
    const ACCESS_READ: i32 = 2;
    const BLOCK: i32 = 1;
    const CHARACTER: i32 = 2;
    let (verdict, request, kind, access, major, minor) = (0, 1, 2, 3, 4, 5);
    let op = |code, registers, offset, value| Instruction { code, registers, offset, value };
    let load = |register: u8, offset| op(LOAD_WORD, request << 4 | register, offset, 0);
    let mut program = vec![
        load(kind, 0),
        op(AND, kind, 0, 0xffff),
        load(access, 0),
        op(SHIFT_RIGHT, access, 0, 16),
        load(major, 4),
        load(minor, 8),
    ];
    let mut allow_if = |tests: &[(u8, i32)]| {
        let skips = (2..).take(tests.len()).collect::<Vec<i16>>().into_iter().rev();
        program.extend(
            tests.iter().zip(skips).map(|(&(register, value), skip)| op(SKIP_UNLESS_EQUAL, register, skip, value)),
        );
        program.extend([op(SET, verdict, 0, 1), op(EXIT, 0, 0, 0)]);
    };
    allow_if(&[(access, ACCESS_MKNOD)]);
    for device in allowed() {
        match device {
            (high, Some(low)) => allow_if(&[(kind, CHARACTER), (major, high.into()), (minor, low.into())]),
            (high, None) => allow_if(&[(kind, CHARACTER), (major, high.into())]),
        }
    }
    for device in granted {
        let (class, high, low) = (if device.block { BLOCK } else { CHARACTER }, device.major, device.minor);
        let tests = [(access, ACCESS_READ), (kind, class), (major, high.cast_signed()), (minor, low.cast_signed())];
        allow_if(&tests[usize::from(!device.read_only)..]);
    }
    program.extend([op(SET, verdict, 0, 0), op(EXIT, 0, 0, 0)]);
    program
}
