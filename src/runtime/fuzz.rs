//! Fuzz targets for seccomp profiles, container logs, and an image's users and groups.

use super::launch::users;
use super::logs::{Decoder, LogOptions};
use super::{User, seccomp};
use crate::sys::fuzz::{Target, lines, pieces, seeds};

pub const SECCOMP: Target = Target {
    name: "seccomp profiles",
    run: profile,
    seeds: || {
        seeds(&[
            r#"{"defaultAction":"SCMP_ACT_ERRNO","defaultErrnoRet":38,"architectures":["SCMP_ARCH_X86"],"syscalls":[
            {"names":["read","socket"],"action":"SCMP_ACT_ALLOW","includes":{"minKernel":"4.8","caps":["CAP_CHOWN"]},
            "args":[{"index":1,"value":2,"valueTwo":2,"op":"SCMP_CMP_MASKED_EQ"},{"index":0,"value":9,"op":"SCMP_CMP_LT"}]}]}"#,
        ])
    },
};

pub const LOG: Target = Target {
    name: "logs",
    run: log,
    seeds: || seeds(&["2025-01-01T00:00:00.5Z stdout P a\n\0\x002025-01-01T00:00:01Z stderr F b c\ndamaged\n"]),
};

pub const USERS: Target = Target {
    name: "users",
    run: user,
    seeds: || seeds(&["web:staff\nweb:x:7:8::/home:/bin/sh\nstaff:x:9:a,web\nmore:x:10:web", "7\n#\n"]),
};

fn profile(input: &[u8]) {
    let Ok(program) = seccomp::compile_json(input, rustix::thread::CapabilitySet::CHOWN) else { return };
    let class = |at: usize| u32::from(program[at].code) & 7;
    assert_eq!(class(program.len() - 1), libc::BPF_RET);
    for (at, step) in program.iter().enumerate().filter(|(at, _)| class(*at) == libc::BPF_JMP) {
        let is_plain = u32::from(step.code) == libc::BPF_JMP | libc::BPF_JA;
        let over = if is_plain { u64::from(step.k) } else { step.jt.max(step.jf).into() };
        assert!(at as u64 + 1 + over < program.len() as u64, "every jump lands inside the program");
    }
}

fn log(input: &[u8]) {
    let text = |pieces: &[&[u8]]| {
        let options = LogOptions { timestamps: input.len() % 2 == 1, limit_bytes: Some(100), ..LogOptions::default() };
        let mut decoder = Decoder::new(options);
        pieces.iter().flat_map(|piece| decoder.decode(piece)).collect::<Vec<u8>>()
    };
    let whole = text(&[input]);
    assert!(whole.len() <= 100);
    assert_eq!(text(&pieces(input)), whole, "the text does not depend on where the blocks end");
}

fn user(input: &[u8]) {
    let [image, passwd, group] = lines(input);
    if let Ok((identity, _)) = users::resolve(&User { image, ..User::default() }, &passwd, &group) {
        assert!(identity.uid != u32::MAX && identity.gid != u32::MAX, "to the kernel, that id means staying root");
    }
}
