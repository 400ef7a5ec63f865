//! Reads a profile in the OCI format, with Docker's additions: `archMap`, `includes`, `excludes` and `name`.

use rustix::thread::CapabilitySet;
use serde_json::Value;

use super::abi::Family;
use super::{ALLOW, Action, Comparison, Condition, Profile, Rule};
use crate::sys::{Context, Error, Result};

const PROFILE_FIELDS: &str =
    "defaultAction defaultErrnoRet defaultErrno architectures archMap flags listenerPath listenerMetadata syscalls";
const RULE_FIELDS: &str = "names name action errnoRet errno args includes excludes";
const MAX_ERRNO: u32 = 4095;
const MAX_CONDITIONS: usize = 6;
/// Names times alternatives, which could otherwise multiply a small file.
const MAX_RULES: usize = 8192;

/// What `includes` and `excludes` ask about.
pub struct Machine<'a> {
    pub family: Family,
    pub capabilities: CapabilitySet,
    /// Such as `6.1.0-rpi7`.
    pub kernel: &'a str,
}

pub fn profile<'a>(value: &'a Value, machine: &Machine) -> Result<Profile<'a>> {
    check_fields(value, PROFILE_FIELDS)?;
    let default = action(value, "defaultAction", "defaultErrnoRet")?;
    let Family { abis, native, .. } = machine.family;
    let mut listed = texts(value, "architectures")?;
    for entry in list(value, "archMap")?.iter().filter(|entry| entry["architecture"] == abis[native].name) {
        listed.extend(texts(entry, "subArchitectures")?);
    }
    if let Some(odd) = listed.iter().find(|name| !name.starts_with("SCMP_ARCH_")) {
        return Err(Error::new(format!("{odd:?} is not an architecture")));
    }
    let mut profile =
        Profile { default, abis: [0, 1].map(|at| at == native || listed.contains(&abis[at].name)), rules: Vec::new() };
    for (at, entry) in list(value, "syscalls")?.iter().enumerate() {
        add_rules(&mut profile, entry, machine).context(|| format!("syscalls[{at}]"))?;
    }
    Ok(profile)
}

fn add_rules<'a>(profile: &mut Profile<'a>, entry: &'a Value, machine: &Machine) -> Result<()> {
    check_fields(entry, RULE_FIELDS)?;
    let action = action(entry, "action", "errnoRet")?;
    let mut names = texts(entry, "names")?;
    names.extend(entry["name"].as_str().filter(|name| !name.is_empty()));
    let conditions = list(entry, "args")?.iter().map(condition).collect::<Result<Vec<_>>>()?;
    let applies = facts(&entry["includes"], machine, true)?.iter().all(|holds| *holds)
        && !facts(&entry["excludes"], machine, false)?.contains(&true);
    // Like runc, drop a rule that only restates the default, and read two conditions on one argument as "any of them".
    if !applies || action == profile.default {
        return Ok(());
    }
    let arguments = conditions.iter().fold(0_u8, |seen, condition| seen | 1 << condition.index);
    let all_of = arguments.count_ones() as usize == conditions.len();
    let alternatives: Vec<&[Condition]> = if all_of { vec![&conditions] } else { conditions.chunks(1).collect() };
    for name in names {
        profile.rules.extend(alternatives.iter().map(|conditions| Rule {
            name,
            conditions: conditions.to_vec(),
            action,
        }));
        if profile.rules.len() > MAX_RULES {
            return Err(Error::new(format!("the profile has more than {MAX_RULES} rules")));
        }
    }
    Ok(())
}

/// Whether each thing that an `includes` or `excludes` names is so. Its architectures count as one.
fn facts(filter: &Value, machine: &Machine, includes: bool) -> Result<Vec<bool>> {
    if filter.is_null() {
        return Ok(Vec::new());
    }
    check_fields(filter, "caps arches minKernel").context(|| if includes { "includes" } else { "excludes" })?;
    let is_held = |name: &&str| {
        let capability = name.strip_prefix("CAP_").and_then(CapabilitySet::from_name);
        capability.is_some_and(|capability| machine.capabilities.contains(capability))
    };
    let mut facts: Vec<bool> = texts(filter, "caps")?.iter().map(is_held).collect();
    let arches = texts(filter, "arches")?;
    if !arches.is_empty() {
        facts.push(arches.contains(&machine.family.abis[machine.family.native].go_name));
    }
    if !filter["minKernel"].is_null() {
        let wanted = filter["minKernel"].as_str().and_then(version);
        facts
            .push(version(machine.kernel) >= Some(wanted.ok_or_else(|| Error::new("minKernel must be like \"4.8\""))?));
    }
    Ok(facts)
}

fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn action(object: &Value, field: &str, errno_field: &str) -> Result<Action> {
    let errno = number(object, errno_field, MAX_ERRNO.into())?.and_then(|errno| u32::try_from(errno).ok());
    let data = errno.unwrap_or(libc::EPERM.cast_unsigned());
    Ok(match object[field].as_str().and_then(|name| name.strip_prefix("SCMP_ACT_")) {
        Some("ALLOW") => ALLOW,
        Some("LOG") => libc::SECCOMP_RET_LOG,
        Some("ERRNO") => libc::SECCOMP_RET_ERRNO | data,
        Some("TRACE") => libc::SECCOMP_RET_TRACE | data,
        Some("TRAP") => libc::SECCOMP_RET_TRAP,
        Some("KILL" | "KILL_THREAD") => libc::SECCOMP_RET_KILL_THREAD,
        Some("KILL_PROCESS") => libc::SECCOMP_RET_KILL_PROCESS,
        _ => {
            return Err(Error::new(format!("{field} {} is not supported", object[field])).remedy(
                "Use SCMP_ACT_ and one of ALLOW, LOG, ERRNO, TRACE, TRAP, KILL, KILL_THREAD or KILL_PROCESS.",
            ));
        }
    })
}

fn condition(argument: &Value) -> Result<Condition> {
    check_fields(argument, "index value valueTwo op")?;
    let index =
        number(argument, "index", MAX_CONDITIONS as u64 - 1)?.and_then(|index| index.try_into().ok()).unwrap_or(0);
    let (mut mask, mut value) = (u64::MAX, number(argument, "value", u64::MAX)?.unwrap_or(0));
    let comparison = match argument["op"].as_str().and_then(|name| name.strip_prefix("SCMP_CMP_")) {
        Some("EQ") => Comparison::Equal,
        Some("NE") => Comparison::NotEqual,
        Some("LT") => Comparison::Less,
        Some("LE") => Comparison::AtMost,
        Some("GT") => Comparison::Greater,
        Some("GE") => Comparison::AtLeast,
        Some("MASKED_EQ") => {
            (mask, value) = (value, number(argument, "valueTwo", u64::MAX)?.unwrap_or(0) & value);
            Comparison::Equal
        }
        _ => {
            return Err(Error::new(format!("op {} is not a comparison", argument["op"]))
                .remedy("Use SCMP_CMP_ and one of EQ, NE, LT, LE, GT, GE or MASKED_EQ."));
        }
    };
    Ok(Condition { index, mask, comparison, value })
}

/// A misspelt field could leave a container unconfined without a word.
fn check_fields(object: &Value, known: &str) -> Result<()> {
    let fields = object.as_object().ok_or_else(|| Error::new("expected a JSON object"))?;
    let is_note = |field: &str| field == "comment" || field.starts_with(['_', '$']);
    match fields.keys().find(|field| !is_note(field) && !known.split(' ').any(|known| known == *field)) {
        Some(field) => {
            Err(Error::new(format!("unknown field {field:?}")).remedy(format!("The fields here are: {known}.")))
        }
        None => Ok(()),
    }
}

fn list<'a>(object: &'a Value, field: &str) -> Result<&'a [Value]> {
    match &object[field] {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => Err(Error::new(format!("{field} must be a list"))),
    }
}

fn texts<'a>(object: &'a Value, field: &str) -> Result<Vec<&'a str>> {
    let texts: Option<_> = list(object, field)?.iter().map(Value::as_str).collect();
    texts.ok_or_else(|| Error::new(format!("{field} must be a list of strings")))
}

fn number(object: &Value, field: &str, max: u64) -> Result<Option<u64>> {
    match object[field].as_u64().filter(|number| *number <= max) {
        None if !object[field].is_null() => Err(Error::new(format!("{field} must be a whole number from 0 to {max}"))),
        number => Ok(number),
    }
}
