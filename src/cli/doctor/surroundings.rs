//! The checks of the clock, the disk, the ports and the firewall.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::StatVfsMountFlags;

use super::Finding;
use crate::cli::run::Options;
use crate::net;
use crate::node::machine;
use crate::sys::clock::Timestamp;
use crate::sys::dirs::Dirs;
use crate::sys::{mount, socket};

/// 2026-01-01, before any release.
const EARLIEST_SECONDS: i64 = 1_767_225_600;
const DAY_SECONDS: i64 = 86_400;
/// tmpfs and ramfs.
const IN_RAM: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// The folder itself, or the one that it would be made in.
pub fn nearest(folder: &Path) -> &Path {
    folder.ancestors().find(|known| known.exists()).unwrap_or(folder)
}

pub fn clock(dirs: &Dirs) -> Finding {
    let (now, written) = (Timestamp::now(), dirs.state.metadata().map_or(0, |folder| folder.mtime()));
    if now.seconds >= EARLIEST_SECONDS.max(written.saturating_sub(DAY_SECONDS)) {
        return Finding::fine(now.to_string());
    }
    Finding::warning(
        format!("{now} is in the past, so the certificates of registries and clusters are refused"),
        "Run `timedatectl set-ntp true` or start an NTP client. With no network, run `date -s 'YYYY-MM-DD hh:mm'`.",
    )
}

pub fn disk(dirs: &Dirs) -> Finding {
    let (place, state) = (nearest(&dirs.state), dirs.state.display());
    let ((bytes, inodes), elsewhere) = (machine::storage(place), "or choose another --state-dir.");
    let free = format!("{} MiB free for {state}", bytes.available >> 20);
    if let Err(error) = dirs.has_format() {
        Finding::failure(error.to_string(), "")
    } else if rustix::fs::statvfs(place).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY)) {
        let remedy = format!("Look in `dmesg` for disk errors, and mount it read-write, {elsewhere}");
        Finding::failure(format!("{state} is on a read-only file system"), remedy)
    } else if machine::is_short_of_storage(bytes, inodes) {
        let remedy = format!("Make room, for example with `coracle image rm`, {elsewhere}");
        Finding::warning(format!("only {free}, and {} inodes", inodes.available), remedy)
    } else if mount::magic(place).is_some_and(|magic| IN_RAM.contains(&magic)) {
        Finding::warning(format!("{state} is in RAM, so a reboot loses it"), format!("Mount a disk there, {elsewhere}"))
    } else {
        Finding::fine(free)
    }
}

pub fn port(options: &Options, dirs: &Dirs) -> Finding {
    if socket::connect(&dirs.agent_socket()).is_ok() {
        return Finding::fine("the agent is running, and has its ports");
    }
    let (wanted, flag) = match options.cluster.is_chosen() {
        true => (Some(((options.cluster.server.address, options.cluster.server.port).into(), true)), "--port"),
        false => (options.api.wanted(), "--api-listen"),
    };
    let Some((address, is_needed)) = wanted else { return Finding::fine("none is opened") };
    let Err(error) = TcpListener::bind(address) else { return Finding::fine(format!("{address} is free")) };
    let (what, port) = (format!("cannot listen on {address}: {error}"), address.port());
    if error.kind() != std::io::ErrorKind::AddrInUse {
        return Finding::warning(what, "Give the machine that address, or for loopback run `ip link set lo up`.");
    }
    let remedy = format!("`ss -tlnp sport = {port}` names the program. Stop it, or choose another port with {flag}.");
    if is_needed {
        Finding::failure(what, remedy)
    } else {
        Finding::warning(what + "; the API takes another port", remedy)
    }
}

pub fn firewall() -> Vec<Finding> {
    let found = Vec::from_iter(net::obstacles().into_iter().map(|obstacle| Finding::warning(obstacle, "")));
    if found.is_empty() { vec![Finding::fine("nothing is in the pods' way")] } else { found }
}
