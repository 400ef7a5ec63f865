//! Lets a passing node leave the machine's IPv4 forwarding as it found it.

use super::netlink::Socket;
use super::pods::set_sysctl;
use crate::sys::{Result, files};

/// The links that the machine had while forwarding was off.
pub struct ForwardingOff(Vec<u32>);

impl ForwardingOff {
    /// `None` if forwarding is on.
    pub fn observe() -> Option<Self> {
        let setting = files::read("/proc/sys/net/ipv4/ip_forward".as_ref(), 16).ok()??;
        links().ok().filter(|_| setting.trim_ascii() == b"0").map(Self)
    }

    /// A link that has appeared since may be another node's, Docker's or a VPN's, which needs forwarding to stay.
    pub fn restore(self) -> Result<()> {
        if links()?.iter().all(|link| self.0.contains(link)) { set_sysctl("ipv4/ip_forward", false) } else { Ok(()) }
    }
}

fn links() -> Result<Vec<u32>> {
    Ok(Socket::route()?.links()?.iter().map(|link| link.index).collect())
}
