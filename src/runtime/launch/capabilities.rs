//! Capability names, and the set that a container gets.

use crate::runtime::Security;
use crate::sys::{Error, Result};

/// In the order of their numbers.
const NAMES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";

/// containerd's fourteen.
const DEFAULT: u64 = 0xa804_25fb;

fn bit(name: &str) -> Option<u64> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("CAP_").unwrap_or(&name);
    NAMES.split(' ').position(|known| known == name).map(|number| 1 << number)
}

/// The set to grant, and the part of it that was asked for by name.
pub fn resolve(security: &Security) -> Result<(u64, u64)> {
    if security.privileged {
        return Ok((u64::MAX, 0));
    }
    let is_all = |name: &String| name.eq_ignore_ascii_case("ALL");
    let base = match (security.add_capabilities.iter().any(is_all), security.drop_capabilities.iter().any(is_all)) {
        (_, true) => 0,
        (true, _) => u64::MAX,
        _ => DEFAULT,
    };
    let mask = |names: &[String]| {
        names.iter().filter(|name| !is_all(name)).try_fold(0, |mask, name| match bit(name) {
            Some(bit) => Ok(mask | bit),
            None => {
                Err(Error::new(format!("there is no capability {name:?}")).remedy("`man 7 capabilities` lists them."))
            }
        })
    };
    let (added, dropped) = (mask(&security.add_capabilities)?, mask(&security.drop_capabilities)?);
    Ok(((base | added) & !dropped, added & !dropped))
}

/// Fails unless the node has all that is required.
pub fn check(required: u64, available: u64) -> Result<()> {
    match NAMES.split(' ').nth((required & !available).trailing_zeros() as usize) {
        Some(name) => Err(Error::new(format!("cannot add capability {name}: the node itself lacks it"))
            .remedy("Remove it from the pod, or start coracle with it.")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_apply_after_all() {
        for (add, drop, want) in [
            ("", "", Some(DEFAULT)),
            ("NET_ADMIN", "CHOWN cap_net_raw", Some(0xa804_15fa)),
            ("NET_BIND_SERVICE", "all", Some(0x400)),
            ("ALL", "CHOWN", Some(!1)),
            ("ALL", "ALL", Some(0)),
            ("CHECKPOINT_RESTORE KILL", "ALL KILL", Some(1 << 40)),
            ("", "NET_RAWW", None),
        ] {
            let list = |names: &str| names.split_whitespace().map(String::from).collect();
            let security =
                Security { add_capabilities: list(add), drop_capabilities: list(drop), ..Security::default() };
            assert_eq!(resolve(&security).ok().map(|(granted, _)| granted), want, "+{add} -{drop}");
        }
    }

    #[test]
    fn a_capability_that_the_node_lacks_is_named() {
        assert!(check(1 << 24, !(1 << 24)).unwrap_err().to_string().contains("SYS_RESOURCE"));
        assert_eq!(check(DEFAULT, DEFAULT), Ok(()));
    }
}
