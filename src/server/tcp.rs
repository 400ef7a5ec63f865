//! The listening socket of an HTTPS server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use smol::Async;

use crate::sys::{Context, Result};

/// Either unspecified address means all of the machine's, in both families. With `ahead`, the address need not be
/// the machine's yet.
pub fn listen(address: SocketAddr, ahead: bool) -> Result<Async<TcpListener>> {
    let open = |family| net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let (socket, ip) = match (address.ip(), open(AddressFamily::INET6)) {
        (ip, Ok(socket)) if ip.is_unspecified() => {
            sockopt::set_ipv6_v6only(&socket, false)?;
            (socket, Ipv6Addr::UNSPECIFIED.into())
        }
        (ip, _) if ip.is_unspecified() => (open(AddressFamily::INET)?, Ipv4Addr::UNSPECIFIED.into()),
        (ip @ IpAddr::V4(_), _) => (open(AddressFamily::INET)?, ip),
        (ip @ IpAddr::V6(_), socket) => (socket?, ip),
    };
    if ahead {
        sockopt::set_ip_freebind(&socket, true)?;
    }
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // Connections inherit these. Keep-alive ends a quiet `logs -f` or watch whose client has lost its link.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(15))?;
    net::bind(&socket, &SocketAddr::new(ip, address.port()))?;
    net::listen(&socket, 128)?;
    Async::new(TcpListener::from(socket)).context(|| "cannot wait for connections")
}
