use libc::{SECCOMP_RET_KILL_PROCESS as KILL, SECCOMP_RET_LOG as LOG, SECCOMP_RET_TRAP as TRAP, sock_filter};
use serde_json::{Value, json};

use super::abi::{ARM, Abi, Family, X86};
use super::*;

const EPERM: Action = fail_with(libc::EPERM);
const ENOSYS: Action = fail_with(libc::ENOSYS);
const USUAL: CapabilitySet = CapabilitySet::from_bits_retain(0xa804_25fb);

/// Runs a filter as the kernel does. A jump or a load out of bounds panics.
fn interpret(code: &[sock_filter], audit: u32, number: u32, arguments: &[u64]) -> Action {
    let mut data = [number.to_le_bytes(), audit.to_le_bytes(), [0; 4], [0; 4]].concat();
    data.extend((0..6).flat_map(|at| arguments.get(at).unwrap_or(&0).to_le_bytes()));
    let (mut at, mut accumulator) = (0, 0);
    loop {
        let sock_filter { code, jt, jf, k } = code[at];
        let skip = |taken: bool| usize::from(if taken { jt } else { jf });
        at += 1;
        match u32::from(code) {
            libc::BPF_RET => return k,
            libc::BPF_ABS => accumulator = u32::from_le_bytes(*data[k as usize..].first_chunk().unwrap()),
            code if code == libc::BPF_ALU | libc::BPF_AND => accumulator &= k,
            libc::BPF_JMP => at += k as usize,
            code if code == libc::BPF_JMP | libc::BPF_JEQ => at += skip(accumulator == k),
            code if code == libc::BPF_JMP | libc::BPF_JGT => at += skip(accumulator > k),
            code if code == libc::BPF_JMP | libc::BPF_JGE => at += skip(accumulator >= k),
            code => panic!("opcode {code:#x}"),
        }
    }
}

struct Filter(Vec<sock_filter>, Family);

impl Filter {
    fn default(family: Family, capabilities: CapabilitySet) -> Self {
        Self(program::build(&default::profile(capabilities), family).unwrap(), family)
    }

    fn parse(family: Family, value: &Value) -> Result<Self> {
        let machine = json::Machine { family, capabilities: USUAL, kernel: "6.1.0-rpi7" };
        Ok(Self(program::build(&json::profile(value, &machine)?, family)?, family))
    }

    /// Allows all but what the rules say, on both ABIs of x86.
    fn with(rules: Value) -> Self {
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "syscalls": rules});
        Self::parse(Family { native: 0, ..X86 }, &profile).unwrap()
    }

    /// For the 64-bit ABI and the 32-bit one, if they have this call.
    fn on(&self, name: &str, arguments: &[u64]) -> [Option<Action>; 2] {
        let run = |abi: &Abi| Some(interpret(&self.0, abi.audit, number(self.1, abi, name)?, arguments));
        self.1.abis.each_ref().map(run)
    }
}

fn number(family: Family, abi: &Abi, name: &str) -> Option<u32> {
    abi.number(family.names.split(' ').position(|known| known == name)?)
}

#[test]
fn the_tables_hold_the_well_known_numbers() {
    for (name, want) in [
        ("read", [Some(0), Some(3), Some(63), Some(3)]),
        ("keyctl", [Some(250), Some(288), Some(219), Some(311)]),
        ("open", [Some(2), Some(5), None, Some(5)]),
        ("clock_gettime64", [None, Some(403), None, Some(403)]),
        ("set_tls", [None, None, None, Some(0xf0005)]),
        ("fchmodat2", [Some(452); 4]),
    ] {
        let found = [X86, ARM].map(|family| family.abis.each_ref().map(|abi| number(family, abi, name)));
        assert_eq!(found.concat(), want, "{name}");
    }
    assert!(X86.names.split(' ').is_sorted() && ARM.names.split(' ').is_sorted());
    let native = &THIS_MACHINE.abis[THIS_MACHINE.native];
    assert_eq!(number(THIS_MACHINE, native, "unshare"), libc::SYS_unshare.try_into().ok());
}

#[test]
fn the_default_filter_says_of_every_number_what_its_profile_does() {
    let profile = default::profile(USUAL);
    for rule in &profile.rules {
        assert!([X86, ARM].iter().any(|family| family.names.split(' ').any(|name| name == rule.name)), "{}", rule.name);
    }
    for (family, abi) in [X86, ARM].into_iter().flat_map(|family| family.abis.iter().map(move |abi| (family, abi))) {
        let filter = Filter::default(family, USUAL);
        let allowed = profile.rules.iter().filter(|rule| rule.action == ALLOW);
        let allowed: Vec<u32> = allowed.filter_map(|rule| number(family, abi, rule.name)).collect();
        let newest = number(family, abi, "removexattrat").unwrap();
        for call in (0..1024).chain(0xf0000..0xf0010).chain([0x4000_0000, 0x4000_0001, u32::MAX]) {
            let want = match call {
                _ if allowed.contains(&call) => ALLOW,
                _ if call > newest || Some(call) == number(family, abi, "clone3") => ENOSYS,
                _ => EPERM,
            };
            assert_eq!(interpret(&filter.0, abi.audit, call, &[]), want, "{} {call}", abi.name);
        }
        assert!(filter.0.len() < 512);
    }
}

#[test]
fn the_default_filter_follows_arguments_and_capabilities() {
    let (thread, new_user, none) = (0x3d_0f00, libc::CLONE_NEWUSER as u64, CapabilitySet::empty());
    for (name, argument, capabilities, want) in [
        ("execve", 0, none, ALLOW),
        ("cacheflush", 0, none, ALLOW),
        ("set_tls", 0, none, ALLOW),
        ("futex_time64", 0, none, ALLOW),
        ("ptrace", 0, none, ALLOW),
        ("keyctl", 0, CapabilitySet::all(), EPERM),
        ("io_uring_setup", 0, CapabilitySet::all(), EPERM),
        ("pivot_root", 0, CapabilitySet::all(), EPERM),
        ("clone", thread, USUAL, ALLOW),
        ("clone", thread | new_user, USUAL, EPERM),
        ("clone", new_user, CapabilitySet::SYS_ADMIN, ALLOW),
        ("clone3", 0, USUAL, ENOSYS),
        ("clone3", 0, CapabilitySet::SYS_ADMIN, ALLOW),
        ("unshare", 0, USUAL, EPERM),
        ("mount", 0, CapabilitySet::SYS_ADMIN, ALLOW),
        ("chroot", 0, USUAL, ALLOW),
        ("chroot", 0, none, EPERM),
        ("clock_settime64", 0, USUAL, EPERM),
        ("clock_settime64", 0, CapabilitySet::SYS_TIME, ALLOW),
        ("bpf", 0, CapabilitySet::BPF, ALLOW),
        ("personality", 8, none, ALLOW),
        ("personality", 0x4_0000, none, EPERM),
        ("socket", 2, none, ALLOW),
        ("socket", 38, none, EPERM),
        ("socket", 40, none, EPERM),
        ("socket", 1 << 32 | 40, none, EPERM),
    ] {
        let verdicts = [X86, ARM].map(|family| Filter::default(family, capabilities).on(name, &[argument]));
        let mut verdicts: Vec<_> = verdicts.into_iter().flatten().flatten().collect();
        verdicts.dedup();
        assert_eq!(verdicts, [want], "{name}({argument:#x}) with {capabilities:?}");
    }
}

#[test]
fn other_abis_are_no_way_round_a_deny_list() {
    let rules = json!([{"names": ["connect", "shmget", "from_the_future"], "action": "SCMP_ACT_ERRNO"}]);
    let filter = Filter::with(rules.clone());
    assert_eq!(filter.on("connect", &[]), [Some(EPERM); 2]);
    assert_eq!([3, 2].map(|call| filter.on("socketcall", &[call])[1]), [Some(EPERM), Some(ALLOW)]);
    assert_eq!([1 << 16 | 23, 21].map(|call| filter.on("ipc", &[call])[1]), [Some(EPERM), Some(ALLOW)]);
    assert_eq!(interpret(&filter.0, X86.abis[0].audit, 0x4000_0000 | 42, &[]), ENOSYS);
    assert_eq!(interpret(&filter.0, X86.abis[0].audit, 999, &[]), ALLOW);
    assert_eq!(interpret(&filter.0, ARM.abis[0].audit, 0, &[]), KILL);

    let mut profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules});
    let read = |native, profile: &Value| Filter::parse(Family { native, ..ARM }, profile).unwrap().on("read", &[]);
    assert_eq!([read(0, &profile), read(1, &profile)], [[Some(ALLOW), Some(KILL)], [Some(KILL), Some(ALLOW)]]);
    profile["archMap"] = json!([{"architecture": "SCMP_ARCH_AARCH64", "subArchitectures": ["SCMP_ARCH_ARM"]}]);
    assert_eq!(read(0, &profile), [Some(ALLOW); 2]);
}

#[test]
fn actions_and_their_precedence() {
    let rule = |action: &str| json!({"name": "read", "action": format!("SCMP_ACT_{action}")});
    let with = |mut rule: Value, field: &str, value: Value| {
        rule[field] = value;
        rule
    };
    let equals = |value: u64| json!({"index": 0, "value": value, "op": "SCMP_CMP_EQ"});
    let when = |action: &str, values: &[u64]| with(rule(action), "args", values.iter().copied().map(equals).collect());
    let only = |field: &str, filter: Value| json!([with(rule("TRAP"), field, filter)]);
    for (rules, want) in [
        (json!([with(rule("ERRNO"), "errnoRet", 38.into())]), ENOSYS),
        (json!([rule("KILL")]), libc::SECCOMP_RET_KILL_THREAD),
        (json!([rule("KILL_PROCESS")]), KILL),
        (json!([rule("TRACE")]), libc::SECCOMP_RET_TRACE | 1),
        (json!([rule("ALLOW"), rule("LOG"), rule("TRAP")]), LOG),
        (json!([rule("LOG"), when("TRAP", &[7])]), TRAP),
        (json!([when("LOG", &[7]), rule("TRAP")]), TRAP),
        (json!([when("TRAP", &[7]), when("KILL_PROCESS", &[7]), when("ERRNO", &[7])]), KILL),
        (json!([when("TRAP", &[6, 7])]), TRAP),
        (json!([when("TRAP", &[6, 8])]), ALLOW),
        (only("includes", json!({"caps": ["CAP_CHOWN"], "arches": ["arm", "amd64"], "minKernel": "4.18"})), TRAP),
        (only("includes", json!({"caps": ["CAP_CHOWN", "CAP_SYS_ADMIN"]})), ALLOW),
        (only("includes", json!({"minKernel": "6.10"})), ALLOW),
        (only("includes", json!({"arches": ["s390x"]})), ALLOW),
        (only("excludes", json!({"caps": ["CAP_CHOWN", "CAP_SYS_ADMIN"]})), ALLOW),
        (only("excludes", json!({"caps": ["CAP_SYS_ADMIN"], "arches": ["s390x"]})), TRAP),
    ] {
        assert_eq!(Filter::with(rules.clone()).on("read", &[7]), [Some(want); 2], "{rules}");
    }
    let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 13});
    assert_eq!(Filter::parse(ARM, &profile).unwrap().on("read", &[])[ARM.native], Some(fail_with(13)));
}

#[test]
fn comparisons_agree_with_arithmetic() {
    type Holds = fn(u64, u64, u64) -> bool;
    /// The argument's index, the operator, `value` and `valueTwo`.
    type Test = (usize, (&'static str, Holds), u64, u64);
    let operators: [(&str, Holds); 7] = [
        ("EQ", |argument, value, _| argument == value),
        ("NE", |argument, value, _| argument != value),
        ("LT", |argument, value, _| argument < value),
        ("LE", |argument, value, _| argument <= value),
        ("GT", |argument, value, _| argument > value),
        ("GE", |argument, value, _| argument >= value),
        ("MASKED_EQ", |argument, mask, value| argument & mask == value & mask),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let edgy =
        |random: &mut fastrand::Rng| (0..2).fold(0, |sum, _| sum << 32 | [0, 1, 2, 0xffff_ffff][random.usize(..4)]);
    let names: Vec<_> = X86.names.split(' ').step_by(5).collect();
    for _ in 0..10 {
        // So many rules also need long jumps.
        let mut rules = Vec::new();
        for name in &names {
            let (first, count) = (random.usize(..4), random.usize(1..=3));
            let condition = |index| (index, operators[random.usize(..7)], edgy(&mut random), edgy(&mut random));
            rules.push((name, (first..first + count).map(condition).collect::<Vec<_>>()));
        }
        let as_json = |(name, conditions): &(_, Vec<Test>)| {
            let args = conditions.iter().map(|(index, (op, _), value, two)| {
                json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value, "valueTwo": two})
            });
            json!({"names": [name], "action": "SCMP_ACT_TRAP", "args": args.collect::<Value>()})
        };
        let filter = Filter::with(rules.iter().map(as_json).collect());
        for (name, conditions) in
            rules.iter().filter(|(name, _)| !["ipc", "socketcall"].contains(name)).cycle().take(900)
        {
            let arguments = [(); 6].map(|()| edgy(&mut random));
            for (verdict, width) in filter.on(name, &arguments).into_iter().zip([u64::MAX, 0xffff_ffff]) {
                let all = conditions
                    .iter()
                    .all(|&(at, (_, holds), one, two)| holds(arguments[at] & width, one & width, two & width));
                assert!(
                    verdict.is_none_or(|verdict| verdict == if all { TRAP } else { ALLOW }),
                    "{name} {arguments:x?}"
                );
            }
        }
    }
}

#[test]
fn a_bad_profile_is_refused_by_name_and_cause() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("profile.json");
    let error = || compile(&Seccomp::File(path.clone()), 0).err().unwrap().to_string();
    assert!(error().starts_with(&format!("cannot load the seccomp profile {}: there is no such file", path.display())));
    let rule = |rule: Value| json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}).to_string();
    let trap =
        |names: Vec<&str>, args: Vec<Value>| rule(json!({"names": names, "action": "SCMP_ACT_TRAP", "args": args}));
    let equal = |index: u8| json!({"index": index, "op": "SCMP_CMP_EQ"});
    for (text, want) in [
        ("{".into(), "EOF while parsing"),
        ("[".repeat(500), "recursion limit"),
        (" ".repeat(2 << 20), "larger than the limit"),
        ("[]".into(), "expected a JSON object"),
        ("{}".into(), "defaultAction null is not supported"),
        (r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscals": []}"#.into(), "unknown field \"syscals\""),
        (r#"{"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["x86"]}"#.into(), "not an architecture"),
        (
            rule(json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"})),
            "syscalls[0]: action \"SCMP_ACT_NOTIFY\" is not",
        ),
        (rule(json!({"names": "read", "action": "SCMP_ACT_TRAP"})), "names must be a list"),
        (
            rule(json!({"action": "SCMP_ACT_ERRNO", "errnoRet": 65536})),
            "errnoRet must be a whole number from 0 to 4095",
        ),
        (trap(vec!["read"], vec![equal(6)]), "index must be"),
        (trap(vec!["read"], vec![json!({"op": "=="})]), "is not a comparison"),
        (trap(vec!["read"], vec![equal(0); 2000]), "the kernel allows 4096"),
        (trap(vec!["read"; 2000], vec![equal(0); 2000]), "more than 8192 rules"),
    ] {
        std::fs::write(&path, text).unwrap();
        assert!(error().contains(want), "{}", error());
    }
}
