//! A loopback HTTP server for unit tests, for faults that a real server cannot be made to produce.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::net::{AddressFamily, SendFlags, SocketType};

use crate::net::tls;

/// Moves this thread, and those that it starts later, to a network namespace with only a loopback.
pub fn isolate_network() {
    thread_local!(static DONE: Cell<bool> = const { Cell::new(false) });
    if DONE.replace(true) {
        return;
    }
    // Deprecated because unsharing descriptors is unsound, which this does not do.
    #[allow(deprecated)]
    rustix::thread::unshare(rustix::thread::UnshareFlags::NEWNET).expect("these tests need root");
    let netlink = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
    let header = [&32u32.to_ne_bytes()[..], &libc::RTM_NEWLINK.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 8]].concat();
    let link_1_up = [0u32, 1, 1, 1].map(u32::to_ne_bytes).concat();
    rustix::net::send(&netlink, &[header, link_1_up].concat(), SendFlags::empty()).unwrap();
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// Counted from 0.
    pub connection: usize,
    pub client_certificate: Option<tls::Certificate>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    fn read(stream: &mut dyn BufRead) -> Option<Self> {
        let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let headers = lines.filter_map(|line| line.split_once(": ").map(|(a, b)| (a.into(), b.into()))).collect();
        let mut request = Self { method: words.next()?, target: words.next()?, headers, ..Self::default() };
        request.body = vec![0; request.header("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut request.body).ok()?;
        Some(request)
    }
}

pub enum Reply {
    Whole(Vec<u8>),
    /// These bytes, and the connection closes.
    Cut(Vec<u8>),
    /// These bytes, and then silence until the client hangs up.
    Stall(Vec<u8>),
    /// A proxy's tunnel to this loopback port.
    Tunnel(u16),
}

pub fn response(status: u16, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    [format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n{headers}\r\n", body.len()).as_bytes(), body].concat()
}

impl Reply {
    pub fn with(status: u16, headers: &[(&str, &str)], body: &[u8]) -> Self {
        Self::Whole(response(status, headers, body))
    }
}

type Handler = dyn Fn(&Request) -> Reply + Send + Sync;

pub struct Server {
    pub port: u16,
    /// Gets a message when a stall begins (false) and when its client hangs up (true).
    pub stalls: async_channel::Receiver<bool>,
    shared: Arc<Shared>,
}

struct Shared {
    handler: Box<Handler>,
    tls: Option<Arc<rustls::ServerConfig>>,
    requests: Mutex<Vec<Request>>,
    stalls: async_channel::Sender<bool>,
    stopped: AtomicBool,
}

impl Server {
    pub fn start(
        tls: Option<rustls::ServerConfig>,
        handler: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        isolate_network();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (sender, stalls) = async_channel::unbounded();
        let (handler, tls) = (Box::new(handler), tls.map(Arc::new));
        let shared =
            Arc::new(Shared { handler, tls, requests: Mutex::default(), stalls: sender, stopped: false.into() });
        let server = Self { port: listener.local_addr().unwrap().port(), stalls, shared: shared.clone() };
        std::thread::spawn(move || {
            let accepted = listener.incoming().flatten().take_while(|_| !shared.stopped.load(Ordering::SeqCst));
            for (number, tcp) in accepted.enumerate() {
                let shared = shared.clone();
                std::thread::spawn(move || shared.serve(number, &tcp));
            }
        });
        server
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address());
    }
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

impl Shared {
    fn serve(&self, connection: usize, mut tcp: &TcpStream) -> Option<()> {
        tcp.set_nodelay(true).ok()?;
        let (stream, client_certificate): (Box<dyn Stream>, _) = match &self.tls {
            None => (Box::new(tcp), None),
            Some(config) => {
                let mut session = rustls::ServerConnection::new(config.clone()).unwrap();
                session.complete_io(&mut tcp).ok()?;
                let certificate = session.peer_certificates().map(|chain| chain[0].clone());
                (Box::new(rustls::StreamOwned::new(session, tcp)), certificate)
            }
        };
        let mut stream = BufReader::new(stream);
        loop {
            // Like Go's server, answer a TLS greeting on a plain port with 400.
            if stream.fill_buf().ok()?.first() == Some(&0x16) {
                return tcp.write_all(&response(400, &[], b"")).ok();
            }
            let client_certificate = client_certificate.clone();
            let request = Request { connection, client_certificate, ..Request::read(&mut stream)? };
            self.requests.lock().unwrap().push(request.clone());
            match (self.handler)(&request) {
                Reply::Whole(bytes) => stream.get_mut().write_all(&bytes).ok()?,
                Reply::Cut(bytes) => return stream.get_mut().write_all(&bytes).ok(),
                Reply::Stall(bytes) => {
                    let _ = stream.get_mut().write_all(&bytes);
                    self.stalls.send_blocking(false).ok()?;
                    let _ = stream.read_to_end(&mut Vec::new());
                    return self.stalls.send_blocking(true).ok();
                }
                Reply::Tunnel(port) => {
                    let far = TcpStream::connect(("127.0.0.1", port)).ok()?;
                    tcp.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").ok()?;
                    return std::thread::scope(|scope| {
                        scope.spawn(|| std::io::copy(&mut &far, &mut { tcp }));
                        let _ = std::io::copy(&mut { tcp }, &mut &far);
                        far.shutdown(std::net::Shutdown::Both).ok()
                    });
                }
            }
        }
    }
}

/// A self-signed certificate and its key.
pub struct SelfSigned {
    pub certificate: String,
    pub key: String,
}

impl SelfSigned {
    pub fn new(name: &str, adjust: impl FnOnce(&mut rcgen::CertificateParams)) -> Self {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        adjust(&mut params);
        Self { certificate: params.self_signed(&key).unwrap().pem(), key: key.serialize_pem() }
    }

    pub fn chain(&self) -> Vec<tls::Certificate> {
        tls::certificates(self.certificate.as_bytes()).unwrap()
    }

    /// A server that shows this certificate and, if `clients` names any, demands one of theirs.
    pub fn server(&self, clients: &[&Self]) -> Option<rustls::ServerConfig> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(clients.iter().flat_map(|client| client.chain()));
        let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
            .build()
            .unwrap_or_else(|_| rustls::server::WebPkiClientVerifier::no_client_auth());
        let key = tls::certified_key(self.certificate.as_bytes(), self.key.as_bytes()).unwrap();
        let builder = rustls::ServerConfig::builder_with_provider(tls::provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_client_cert_verifier(verifier);
        Some(builder.with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(key))))
    }
}
