//! Connections for probes and hooks, on the executor.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};

use smol::Async;
use smol::io::{AsyncRead, AsyncWrite};

use crate::sys::pool::Pool;
use crate::sys::{Context, Error, Result};

/// Only a probe that names a host needs it.
static RESOLVER: Pool = Pool::new("resolve", 2);

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// `host:port`, with brackets round an IPv6 address.
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub async fn tcp(host: &str, port: u16) -> Result<Async<TcpStream>> {
    let addresses: Vec<SocketAddr> = match host.parse::<IpAddr>() {
        Ok(ip) => vec![(ip, port).into()],
        Err(_) => resolve(host, port).await.context(|| format!("dial tcp: lookup {host}"))?,
    };
    let mut failure = Error::new("no such host");
    for address in addresses {
        match Async::<TcpStream>::connect(address).await {
            Ok(stream) => {
                let _ = stream.get_ref().set_nodelay(true);
                return Ok(stream);
            }
            // In lower case, as people and their alert rules know it: `connection refused`.
            Err(error) => failure = Error::new(format!("connect: {}", error.kind())),
        }
    }
    Err(failure.during(format!("dial tcp {}", authority(host, port))))
}

async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    // While the name server is silent, lookups whose probes have timed out must not pile up behind it.
    let wanted = std::sync::Arc::<str>::from(host);
    let host = std::sync::Arc::downgrade(&wanted);
    RESOLVER
        .run(move || host.upgrade().map_or(Ok(Vec::new()), |host| Ok((&*host, port).to_socket_addrs()?.collect())))
        .await
}
