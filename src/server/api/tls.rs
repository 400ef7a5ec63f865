//! The API's side of TLS: a certificate for the address that a client dialled, and who that client is.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};

use super::Authority;
use crate::net::tls::{self, Certificate, provider};
use crate::node::Facts;
use crate::server::https::server_config;
use crate::sys::Result;

pub struct Tls {
    authority: Authority,
    admin: Vec<Certificate>,
    /// The last address that was dialled, and what serves it. It is never written down.
    last: RefCell<Option<(IpAddr, Arc<ServerConfig>)>>,
}

impl Tls {
    pub fn new(authority: Authority) -> Result<Self> {
        Ok(Self { admin: tls::certificates(authority.admin_pem().as_bytes())?, authority, last: RefCell::default() })
    }

    /// The very certificate is asked for, so neither dates nor anything else that the authority signs can matter.
    pub fn is_admin(&self, shown: &Certificate) -> bool {
        self.admin.contains(shown)
    }

    pub fn config(&self, facts: &Facts, reached_at: IpAddr) -> Result<Arc<ServerConfig>> {
        let mut last = self.last.borrow_mut();
        if let Some((_, config)) = last.as_ref().filter(|(address, _)| *address == reached_at) {
            return Ok(config.clone());
        }
        let (local, service) = (format!("{}.local", facts.name), "kubernetes.default.svc");
        let names = ["localhost", &facts.name, &local, "kubernetes.default", service];
        let addresses = [reached_at, Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let pem = self.authority.serving_pem(&names, &addresses)?;
        let clients: Arc<dyn ClientCertVerifier> = Arc::new(KeyHolders);
        let config = server_config(&clients, tls::certified_key(pem.as_bytes(), pem.as_bytes())?)?;
        Ok(last.insert((reached_at, config)).1.clone())
    }
}

/// Checks only that a client has the key of the certificate that it shows. Whose it is decides each request, so
/// that a stranger gets a 401 that kubectl can explain.
#[derive(Debug)]
struct KeyHolders;

impl ClientCertVerifier for KeyHolders {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rustls::sign::{CertifiedKey, SingleCertAndKey};
    use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConnection};

    use super::*;
    use crate::sys::dirs::Dirs;

    /// Whether a client that dials `name` and holds `key` ends up as the administrator.
    fn greet(
        tls: &Tls,
        name: &'static str,
        key: CertifiedKey,
        version: &'static rustls::SupportedProtocolVersion,
    ) -> Result<bool, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(tls::certificates(tls.authority.certificate_pem().as_bytes()).unwrap());
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[version])?
            .with_root_certificates(roots)
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        let server = tls.config(&Facts { name: "board".into(), ..Facts::default() }, [192, 0, 2, 7].into()).unwrap();
        let mut ends: [Connection; 2] = [
            ClientConnection::new(client.into(), name.try_into().unwrap())?.into(),
            ServerConnection::new(server)?.into(),
        ];
        for _ in 0..6 {
            let mut bytes = Vec::new();
            ends[0].write_tls(&mut bytes).unwrap();
            if !bytes.is_empty() {
                ends[1].read_tls(&mut &bytes[..]).unwrap();
                ends[1].process_new_packets()?;
            }
            ends.swap(0, 1);
        }
        assert!(!ends[1].is_handshaking());
        Ok(tls.is_admin(&ends[1].peer_certificates().unwrap()[0]))
    }

    #[test]
    fn only_the_holder_of_the_admins_key_is_the_admin() {
        let dir = tempfile::tempdir().unwrap();
        let tls = Tls::new(Authority::open(&Dirs::locate(Some(dir.path().into())).unwrap()).unwrap()).unwrap();
        let load = |pem: &[u8]| CertifiedKey::clone(&tls::certified_key(pem, pem).unwrap());
        let kept = std::fs::read_to_string(dir.path().join("pki/api.pem")).unwrap();
        let admin = load(&kept.as_bytes()[kept.find(tls.authority.admin_pem()).unwrap()..]);
        let signed = load(tls.authority.serving_pem(&[], &[]).unwrap().as_bytes());
        for version in rustls::ALL_VERSIONS {
            for name in ["kubernetes", "192.0.2.7", "127.0.0.1", "board.local"] {
                assert_eq!(greet(&tls, name, admin.clone(), version), Ok(true), "{name}");
            }
            assert!(greet(&tls, "192.0.2.8", admin.clone(), version).is_err());
            assert_eq!(greet(&tls, "board", signed.clone(), version), Ok(false));
            assert!(greet(&tls, "board", CertifiedKey::new(admin.cert.clone(), signed.key.clone()), version).is_err());
        }
    }
}
