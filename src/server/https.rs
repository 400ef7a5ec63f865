//! What the two HTTPS servers share: the listening socket, the TLS handshake, and certificates that ignore the clock.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use futures_rustls::TlsAcceptor;
use rcgen::{CertificateParams, DistinguishedName, DnType, date_time_ymd};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use smol::Async;

use super::http::PATIENCE;
use super::wire::{PIECE_BYTES, Wire};
use crate::net::tls::{self, Certificate};
use crate::sys::clock::timeout;
use crate::sys::{Context, Error, Result};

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

pub fn server_config(clients: &Arc<dyn ClientCertVerifier>, key: Arc<CertifiedKey>) -> Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_details(tls::provider(), Arc::new(tls::WallClock))
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::new(error.to_string()))?
        .with_client_cert_verifier(clients.clone())
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Also gives the client's certificate, if it showed one and proved that it has the key.
pub async fn handshake(
    config: Arc<ServerConfig>,
    stream: Async<TcpStream>,
) -> std::io::Result<(Wire, Option<Certificate>)> {
    let accepted = timeout(PATIENCE, Box::pin(TlsAcceptor::from(config).accept(stream))).await;
    let mut stream = Box::new(accepted.ok_or(std::io::ErrorKind::TimedOut)??);
    let tls = stream.get_mut().1;
    tls.set_buffer_limit(Some(2 * PIECE_BYTES));
    let certificate = tls.peer_certificates().and_then(|chain| chain.first().cloned());
    Ok((Wire::new(stream), certificate))
}

/// A board with no clock battery cannot know the date, so every date is good.
pub fn timeless(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (date_time_ymd(1970, 1, 1), date_time_ymd(9999, 12, 31));
    params
}
