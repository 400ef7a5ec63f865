//! Gives pods their addresses and host ports.

use std::net::IpAddr;
use std::path::Path;

use super::Cidr;
use crate::sys::dirs::Dirs;
use crate::sys::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub protocol: Protocol,
    /// `None` or `0.0.0.0` for every address of the node.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
}

pub struct PodNetwork;

impl PodNetwork {
    /// Touches nothing until a pod needs it. `Cidr::default()` is the usual subnet.
    pub fn new(_dirs: &Dirs, _subnet: Cidr) -> Self {
        Self
    }

    /// For pods attached from now on. Does no I/O and never waits.
    pub fn set_subnet(&self, _subnet: Cidr) {}

    pub fn attach(&self, _pod_key: &str, _netns: &Path, _host_ports: &[HostPort]) -> Result<IpAddr> {
        Err(Error::new("pod networking is not built yet"))
    }

    pub fn detach(&self, _pod_key: &str) -> Result<()> {
        Ok(())
    }
}

/// Removes this node's links and rules.
pub fn reset(_dirs: &Dirs) -> Result<()> {
    Ok(())
}
