//! `coracle kubeconfig`.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;

use super::flags::Flags;
use crate::net;
use crate::server::api::{Authority, Whereabouts};
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::{Error, Result};

const HELP: &str = "\
Prints the administrator's kubeconfig for a standalone node, whether or not its agent is running.
Whoever holds it is root on this machine.

Usage: coracle kubeconfig [FLAGS]

      --server URL      Where kubectl will reach the node, such as https://board.local:6443
                        [where the agent listens; for 0.0.0.0, the address on the default route]
      --state-dir DIR   [$CORACLE_STATE_DIR, /var/lib/coracle]
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut state_dir, mut server) = (None, None);
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "--state-dir" | "--root-dir" => state_dir = Some(flags.path()?),
            "--server" => server = Some(flags.text()?),
            "-h" | "--help" => return super::print(HELP),
            _ => return Err(flags.unexpected()),
        }
    }
    if let Some(url) = server.as_deref().filter(|url| !is_https(url)) {
        return Err(flags.misuse(format!("--server {url:?}: expected a URL such as https://board.local:6443")));
    }
    require_root("read the node's credentials")?;
    let dirs = Dirs::locate(state_dir)?;
    let refuse = |cause: &str, remedy: &str| Error::new(format!("{cause} {}", dirs.state.display())).remedy(remedy);
    let never_ran = || {
        let remedy = "Start `coracle run` first, or give its --state-dir. A node of a cluster has no API of its own.";
        refuse("no standalone node has served its API from", remedy)
    };
    dirs.has_format()?;
    let address = match Whereabouts::read(&dirs)?.ok_or_else(never_ran)? {
        Whereabouts::At(address) => address,
        Whereabouts::Off => {
            return Err(refuse("the API is off for the node in", "See the agent's log and its --api-listen flag."));
        }
        Whereabouts::Cluster => {
            return Err(refuse(
                "a cluster owns the node in",
                "It has no API of its own; use the cluster's kubeconfig.",
            ));
        }
    };
    let authority = Authority::read(&dirs).map_err(|error| error.remedy("Restart the agent to make new credentials."));
    let server = server.unwrap_or_else(|| format!("https://{}", reachable(address)));
    super::print(&authority?.ok_or_else(never_ran)?.kubeconfig(&server))
}

fn is_https(url: &str) -> bool {
    let is_host = |rest: &str| !rest.is_empty() && !rest.starts_with(['/', ':']);
    url.strip_prefix("https://").is_some_and(is_host) && url.bytes().all(|byte| byte.is_ascii_graphic())
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(net::node_address().unwrap_or(Ipv4Addr::LOCALHOST.into()));
    }
    address
}
