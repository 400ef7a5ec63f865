//! Where the API listens, and the note of it that `coracle kubeconfig` reads.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use rustix::io::Errno;
use smol::Async;

use crate::server::https;
use crate::sys::dirs::Dirs;
use crate::sys::{Error, Result, damage, files};

const DEFAULT_PORT: u16 = 6443;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// `None` opens no port.
    address: Option<IpAddr>,
    /// `None` is the default port, or another if that one is taken.
    port: Option<u16>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { address: Some(Ipv4Addr::LOCALHOST.into()), port: None }
    }
}

impl Settings {
    /// Takes the value of `--api-listen`.
    pub fn read_flag(&mut self, text: &str) -> Result<()> {
        let text = text.replace("localhost", "127.0.0.1");
        let bare = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(&text);
        *self = match (bare.parse(), text.parse::<SocketAddr>()) {
            _ if text == "off" => Self { address: None, port: None },
            (Ok(address), _) => Self { address: Some(address), port: None },
            (_, Ok(both)) => Self { address: Some(both.ip()), port: Some(both.port()) },
            _ => return Err(Error::new("expected an IP address with or without a port, such as 0.0.0.0:6443, or off")),
        };
        Ok(())
    }

    /// The address to try first, and whether the node cannot run without it.
    pub fn wanted(self) -> Option<(SocketAddr, bool)> {
        Some((SocketAddr::new(self.address?, self.port.unwrap_or(DEFAULT_PORT)), self.port.is_some()))
    }

    /// Fails only if a port was asked for by number.
    pub(super) fn listen(self, dirs: &Dirs) -> Result<Option<Async<TcpListener>>> {
        let opened = match (self.address, self.port) {
            (None, _) => None,
            (Some(ip), Some(port)) => Some((ip, bind(ip, port)?)),
            (Some(ip), None) => bind_any(ip, dirs)
                .inspect_err(|error| log::warn!("the node goes on without its API for kubectl: {error}"))
                .ok()
                .map(|listener| (ip, listener)),
        };
        let Some((ip, listener)) = opened else {
            Whereabouts::Off.record(dirs);
            return Ok(None);
        };
        let address = SocketAddr::new(ip, listener.get_ref().local_addr()?.port());
        Whereabouts::At(address).record(dirs);
        log::info!("the API listens on https://{address}; `coracle kubeconfig` prints what kubectl needs");
        Ok(Some(listener))
    }
}

fn bind_any(ip: IpAddr, dirs: &Dirs) -> Result<Async<TcpListener>> {
    bind(ip, DEFAULT_PORT).or_else(|error| {
        // The same stand-in as last time keeps kubeconfigs good.
        let last = match Whereabouts::read(dirs) {
            Ok(Some(Whereabouts::At(address))) => bind(ip, address.port()).ok(),
            _ => None,
        };
        let listener = last.map_or_else(|| bind(ip, 0), Ok)?;
        log::warn!("the API takes port {} instead: {error}", listener.get_ref().local_addr()?.port());
        Ok(listener)
    })
}

fn bind(ip: IpAddr, port: u16) -> Result<Async<TcpListener>> {
    let address = SocketAddr::new(ip, port);
    let listener = match https::listen(address, false) {
        // At boot the node may be ahead of its network.
        Err(error) if error.errno() == Some(Errno::ADDRNOTAVAIL) => https::listen(address, true)
            .inspect(|_| log::warn!("the API cannot be reached until this machine has the address {ip}")),
        other => other,
    };
    listener.map_err(|error| {
        error.during(format!("cannot listen on {address}")).remedy("--api-listen chooses another address or port.")
    })
}

/// What the agent last did about its API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    At(SocketAddr),
    Off,
    /// The node belongs to a cluster, and has no API of its own.
    Cluster,
}

impl Whereabouts {
    /// `None` if no agent has said.
    pub fn read(dirs: &Dirs) -> Result<Option<Self>> {
        let parse = |bytes: &[u8]| match damage::line(bytes)? {
            "off" => Ok(Self::Off),
            "cluster" => Ok(Self::Cluster),
            address => address.parse().map(Self::At).map_err(|_| Error::new("it is not an address")),
        };
        damage::load(&dirs.state, &Self::path(dirs), 256, "The agent writes it again when it starts.", &parse)
    }

    /// A full disk is no reason not to serve.
    pub(in crate::server) fn record(self, dirs: &Dirs) {
        let text = match self {
            Self::At(address) => format!("{address}\n"),
            Self::Off => "off\n".into(),
            Self::Cluster => "cluster\n".into(),
        };
        if Self::read(dirs) != Ok(Some(self))
            && let Err(error) = files::write_durable(&Self::path(dirs), text.as_bytes())
        {
            log::warn!("`coracle kubeconfig` will not know where the API is: {error}");
        }
    }

    fn path(dirs: &Dirs) -> PathBuf {
        dirs.state.join("api-address")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_takes_an_address_with_or_without_a_port() {
        let at = |ip: &str, port| Some(Settings { address: ip.parse().ok(), port });
        for (text, want) in [
            ("off", at("", None)),
            ("0.0.0.0", at("0.0.0.0", None)),
            ("localhost:7", at("127.0.0.1", Some(7))),
            ("::", at("::", None)),
            ("[::1]", at("::1", None)),
            ("[fd00::1]:443", at("fd00::1", Some(443))),
            ("", None),
            ("6443", None),
            ("board.local:6443", None),
            ("10.0.0.1:65536", None),
        ] {
            let mut settings = Settings::default();
            assert_eq!(settings.read_flag(text).ok().map(|()| settings), want, "{text}");
        }
    }
}
