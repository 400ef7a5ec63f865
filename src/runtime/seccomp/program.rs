//! Generates the filter: a check of the architecture, then for each ABI a binary search over ranges of numbers.

use libc::sock_filter;

use super::abi::{ARM_PRIVATE_BASE, AUDIT_I386, AUDIT_X86_64, Abi, Family};
use super::{ALLOW, Action, Comparison, Condition, Profile, Rule, fail_with};
use crate::sys::{Error, Result};

/// The kernel's limit.
const MAX_INSTRUCTIONS: usize = 4096;
/// The x32 ABI shares x86-64's architecture value, and sets this bit in its numbers.
const X32_BIT: u32 = 0x4000_0000;
const NO_SUCH_CALL: Action = fail_with(libc::ENOSYS);

// Places in `seccomp_data`. Every ABI here is little-endian.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

// Opcodes, all with a constant operand.
const JUMP: u16 = 0x05;
const RETURN: u16 = 0x06;
const IF_EQUAL: u16 = 0x15;
const LOAD: u16 = 0x20;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const AND: u16 = 0x54;

/// On i386 these calls can also be made through another, whose first argument is the place in this list.
const MULTIPLEXED: [(&str, &str); 2] = [
    (
        "socketcall",
        "- socket bind connect listen accept getsockname getpeername socketpair send recv sendto recvfrom shutdown \
         setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat shmdt shmget shmctl",
    ),
];

type Code = Vec<sock_filter>;

/// What happens to the numbers from `start` up to the next range's.
struct Range<'a> {
    start: u32,
    /// Tried in order.
    conditional: Vec<&'a Rule<'a>>,
    otherwise: Action,
}

pub fn build(profile: &Profile, family: Family) -> Result<Code> {
    let names: Vec<&str> = family.names.split(' ').collect();
    let mut code = vec![statement(LOAD, ARCHITECTURE)];
    for (abi, _) in family.abis.iter().zip(profile.abis).filter(|(_, usable)| *usable) {
        let extra = if abi.audit == AUDIT_I386 { multiplexed(&profile.rules) } else { Vec::new() };
        let mut section = vec![statement(LOAD, NUMBER)];
        section.extend(search(&ranges(profile, &extra, abi, &names), abi));
        code.extend([branch(IF_EQUAL, abi.audit, 1, 0), jump(section.len())]);
        code.extend(section);
    }
    code.push(statement(RETURN, libc::SECCOMP_RET_KILL_PROCESS));
    if code.len() > MAX_INSTRUCTIONS {
        return Err(Error::new(format!(
            "it needs {} instructions, and the kernel allows {MAX_INSTRUCTIONS}",
            code.len()
        ))
        .remedy("Use fewer argument comparisons."));
    }
    Ok(code)
}

/// The same rules for the multiplexers, unless the profile has its own. The real arguments are out of reach there.
fn multiplexed(rules: &[Rule]) -> Vec<Rule<'static>> {
    let mut extra = Vec::new();
    for (name, calls) in MULTIPLEXED.into_iter().filter(|(name, _)| rules.iter().all(|rule| rule.name != *name)) {
        for (value, call) in (0..).zip(calls.split(' ')).filter(|(_, call)| *call != "-") {
            let condition = Condition { index: 0, mask: 0xffff, comparison: Comparison::Equal, value };
            let same = |rule: &Rule| Rule { name, conditions: vec![condition], action: rule.action };
            extra.extend(rules.iter().filter(|rule| rule.name == call).map(same));
        }
    }
    extra
}

/// Covers every number, in order.
fn ranges<'a>(profile: &'a Profile, extra: &'a [Rule], abi: &Abi, names: &[&str]) -> Vec<Range<'a>> {
    let mut numbered: Vec<(u32, &Rule)> = Vec::new();
    for rule in profile.rules.iter().chain(extra) {
        if let Some(number) = names.binary_search(&rule.name).ok().and_then(|index| abi.number(index)) {
            numbered.insert(numbered.partition_point(|(other, _)| *other <= number), (number, rule));
        }
    }
    // As in runc, a call newer than any that an allow-list names seems not to exist, so that libc falls back.
    let newest = numbered.iter().map(|(number, _)| *number).rfind(|number| *number < ARM_PRIVATE_BASE);
    let newest = newest.filter(|_| strictness(profile.default) > strictness(libc::SECCOMP_RET_TRACE));

    let mut ranges = Vec::new();
    let mut add = |range: Range<'a>| {
        ranges.pop_if(|last: &mut Range| last.start == range.start);
        let is_plain = |it: &Range| it.conditional.is_empty() && it.otherwise == range.otherwise;
        if !(is_plain(&range) && ranges.last().is_some_and(is_plain)) {
            ranges.push(range);
        }
    };
    let plain = |start, otherwise| Range { start, conditional: Vec::new(), otherwise };
    add(plain(0, profile.default));
    for rules in numbered.chunk_by(|one, other| one.0 == other.0) {
        let number = rules[0].0;
        add(one_call(number, rules, profile.default));
        add(plain(
            number + 1,
            if newest.is_some_and(|newest| number >= newest) { NO_SUCH_CALL } else { profile.default },
        ));
    }
    if abi.audit == AUDIT_X86_64 {
        add(plain(X32_BIT, NO_SUCH_CALL));
    }
    ranges
}

/// The strictest matching rule wins. Of the rules with no conditions, only the first counts.
fn one_call<'a>(start: u32, rules: &[(u32, &'a Rule)], default: Action) -> Range<'a> {
    let rules = rules.iter().map(|(_, rule)| *rule);
    let always = rules.clone().find(|rule| rule.conditions.is_empty()).map(|rule| rule.action);
    let mut conditional: Vec<&Rule> = Vec::new();
    for rule in rules.filter(|rule| !rule.conditions.is_empty()) {
        if always.is_none_or(|always| strictness(rule.action) > strictness(always)) {
            let at = conditional.partition_point(|other| strictness(other.action) >= strictness(rule.action));
            conditional.insert(at, rule);
        }
    }
    Range { start, conditional, otherwise: always.unwrap_or(default) }
}

/// The kernel's order of precedence, from 0 for `ALLOW` up to killing the process.
fn strictness(action: Action) -> u32 {
    ALLOW.wrapping_sub(action & libc::SECCOMP_RET_ACTION_FULL)
}

/// Expects the call's number in the accumulator. Every path ends in a return.
fn search(ranges: &[Range], abi: &Abi) -> Code {
    let (below, above) = ranges.split_at(ranges.len() / 2);
    if below.is_empty() {
        let mut code: Code = above[0].conditional.iter().flat_map(|rule| attempt(rule, abi)).collect();
        code.push(statement(RETURN, above[0].otherwise));
        return code;
    }
    let (middle, below, above) = (above[0].start, search(below, abi), search(above, abi));
    let mut code = match u8::try_from(below.len()) {
        Ok(skip) => vec![branch(IF_AT_LEAST, middle, skip, 0)],
        Err(_) => vec![branch(IF_AT_LEAST, middle, 0, 1), jump(below.len())],
    };
    code.extend(below);
    code.extend(above);
    code
}

/// Returns the rule's action, or runs off its end. Built backwards, so that each jump's distance is known.
fn attempt(rule: &Rule, abi: &Abi) -> Code {
    let mut backwards = vec![statement(RETURN, rule.action)];
    for condition in &rule.conditions {
        let (operator, negated) = match condition.comparison {
            Comparison::Equal => (IF_EQUAL, false),
            Comparison::NotEqual => (IF_EQUAL, true),
            Comparison::Greater => (IF_GREATER, false),
            Comparison::AtMost => (IF_GREATER, true),
            Comparison::AtLeast => (IF_AT_LEAST, false),
            Comparison::Less => (IF_AT_LEAST, true),
        };
        // A place is the length that `backwards` had when it was next; 0 is just past the rule.
        let (yes, no) = if negated { (0, backwards.len()) } else { (backwards.len(), 0) };
        let test = |code: &mut Code, operator, value, yes: usize, no: usize| {
            let distance = |place| u8::try_from(code.len() - place).unwrap_or(u8::MAX);
            code.push(branch(operator, value, distance(yes), distance(no)));
        };
        let load = |code: &mut Code, half: u32, mask: u32| {
            code.extend((mask != u32::MAX).then(|| statement(AND, mask)));
            code.push(statement(LOAD, ARGUMENTS + 8 * u32::from(condition.index) + 4 * half));
        };
        let ([low, high], [low_mask, high_mask]) = (halves(condition.value), halves(condition.mask));
        test(&mut backwards, operator, low, yes, no);
        load(&mut backwards, 0, low_mask);
        if abi.is_64_bit() {
            let low_half = backwards.len();
            test(&mut backwards, IF_EQUAL, high, low_half, no);
            if operator != IF_EQUAL {
                let not_greater = backwards.len();
                test(&mut backwards, IF_GREATER, high, yes, not_greater);
            }
            load(&mut backwards, 1, high_mask);
        }
    }
    backwards.reverse();
    backwards
}

fn halves(value: u64) -> [u32; 2] {
    [(value & 0xffff_ffff) as u32, (value >> 32) as u32]
}

fn statement(code: u16, k: u32) -> sock_filter {
    branch(code, k, 0, 0)
}

fn branch(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

fn jump(over: usize) -> sock_filter {
    statement(JUMP, u32::try_from(over).unwrap_or(u32::MAX))
}
