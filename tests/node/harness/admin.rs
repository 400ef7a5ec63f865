//! The administrator's way into a standalone node's API.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use base64::Engine;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use super::{DEADLINE, TestNode, eventually};

/// It outlasts agents, as a kubeconfig does.
pub struct Admin {
    tls: Arc<ClientConfig>,
    name: ServerName<'static>,
    address: String,
}

impl Admin {
    pub fn of(node: &TestNode) -> Self {
        let kubeconfig = eventually("a kubeconfig", || match node.coracle(&["kubeconfig"]) {
            output if output.code == 0 => Ok(output.stdout),
            output => Err(output.stderr),
        });
        let field = |name: &str| {
            kubeconfig.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": ")).unwrap().to_owned()
        };
        let pem = |name| base64::engine::general_purpose::STANDARD.decode(field(name)).unwrap();
        let certificate = |name| CertificateDer::from_pem_slice(&pem(name)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("certificate-authority-data")).unwrap();
        let key = PrivateKeyDer::from_pem_slice(&pem("client-key-data")).unwrap();
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, as the node does")]
        let tls = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        Self {
            tls: Arc::new(tls.with_client_auth_cert(vec![certificate("client-certificate-data")], key).unwrap()),
            name: field("tls-server-name").try_into().unwrap(),
            address: field("server").trim_matches('"').trim_start_matches("https://").into(),
        }
    }

    #[track_caller]
    pub fn connect(&self, node: &TestNode) -> StreamOwned<ClientConnection, TcpStream> {
        let connect = || node.inside(|| TcpStream::connect(&self.address)).map_err(|error| error.to_string());
        let socket = eventually("the API to listen", connect);
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        StreamOwned::new(ClientConnection::new(self.tls.clone(), self.name.clone()).unwrap(), socket)
    }

    /// Sends a request that must succeed. A PATCH is a merge patch.
    #[track_caller]
    pub fn send(&self, node: &TestNode, method: &str, path: &str, body: &Value) {
        let mut stream = self.connect(node);
        let (media, body) = (if method == "PATCH" { "merge-patch+json" } else { "json" }, body.to_string());
        let head = format!("Host: node\r\nConnection: close\r\nContent-Type: application/{media}");
        let request = format!("{method} {path} HTTP/1.1\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        let mut answer = Vec::new();
        let ended = stream.read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer);
        assert!(answer.starts_with("HTTP/1.1 20"), "{method} {path}: {ended:?}\n{answer}");
    }
}
