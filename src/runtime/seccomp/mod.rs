//! Turns a seccomp profile into a classic BPF program.

mod abi;
mod default;
mod json;
mod program;
mod syscalls;
#[cfg(test)]
mod tests;

use std::path::Path;

use rustix::thread::CapabilitySet;

use self::abi::THIS_MACHINE;
use super::Seccomp;
use crate::model::parse_json;
use crate::sys::{Context, Error, Result, files};

const MAX_PROFILE_BYTES: u64 = 1 << 20;

/// The value that a filter returns: `SECCOMP_RET_*` and its data.
type Action = u32;

const ALLOW: Action = libc::SECCOMP_RET_ALLOW;

const fn fail_with(errno: i32) -> Action {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

struct Profile<'a> {
    default: Action,
    /// For each ABI of the family: whether it may be used at all.
    abis: [bool; 2],
    rules: Vec<Rule<'a>>,
}

struct Rule<'a> {
    name: &'a str,
    /// All must hold. Six at most.
    conditions: Vec<Condition>,
    action: Action,
}

/// Holds if `arguments[index] & mask` compares so with `value`.
#[derive(Clone, Copy, Debug)]
struct Condition {
    index: u8,
    mask: u64,
    comparison: Comparison,
    value: u64,
}

#[derive(Clone, Copy, Debug)]
enum Comparison {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// `capabilities` is the container's bounding set, with bit `n` for capability `n`. `None` means no filter.
pub fn compile(profile: &Seccomp, capabilities: u64) -> Result<Option<Vec<libc::sock_filter>>> {
    let capabilities = CapabilitySet::from_bits_retain(capabilities);
    match profile {
        Seccomp::Unconfined => Ok(None),
        Seccomp::RuntimeDefault => program::build(&default::profile(capabilities), THIS_MACHINE).map(Some),
        Seccomp::File(path) => compile_file(path, capabilities).cannot("load the seccomp profile", path).map(Some),
    }
}

fn compile_file(path: &Path, capabilities: CapabilitySet) -> Result<Vec<libc::sock_filter>> {
    // Opening a FIFO would wait for ever.
    if !path.is_file() {
        return Err(
            Error::new("there is no such file").remedy("Put the profile on this node, or correct localhostProfile.")
        );
    }
    compile_json(&files::read_limited(&mut std::fs::File::open(path)?, MAX_PROFILE_BYTES)?, capabilities)
}

pub(super) fn compile_json(text: &[u8], capabilities: CapabilitySet) -> Result<Vec<libc::sock_filter>> {
    let value = parse_json(text)?;
    let uname = rustix::system::uname();
    let machine = json::Machine { family: THIS_MACHINE, capabilities, kernel: &uname.release().to_string_lossy() };
    program::build(&json::profile(&value, &machine)?, THIS_MACHINE)
}
