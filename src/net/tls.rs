//! TLS on rustls and ring: PEM, whom a client trusts, the certificate it shows, and errors in plain words.

use std::sync::{Arc, Mutex, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use webpki_roots::TLS_SERVER_ROOTS;

use crate::sys::clock::Timestamp;
use crate::sys::{Error, Result, files, lock};

pub type Certificate = CertificateDer<'static>;

/// The limit on any file of certificates or keys.
pub const MAX_PEM_BYTES: u64 = 4 << 20;

/// Where Debian and Alpine, Red Hat, and SUSE keep their authorities.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: OnceLock<Arc<CryptoProvider>> = OnceLock::new();
    // Deprecated for lacking post-quantum key exchange; the alternative would outweigh the rest of the binary.
    #[allow(deprecated)]
    PROVIDER.get_or_init(|| Arc::new(rustls::crypto::ring::default_provider())).clone()
}

/// P-256, as the kubelet's keys are. rcgen would choose P-384, which makes each handshake many times dearer.
pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// For every configuration, in place of rustls's own, which panics on 32-bit musl after January 2038.
#[derive(Debug)]
pub struct WallClock;

impl TimeProvider for WallClock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Timestamp::now().since(Timestamp::default())))
    }
}

/// Every certificate in a PEM text, of which there must be one. Keys in it are passed over.
pub fn certificates(pem: &[u8]) -> Result<Vec<Certificate>> {
    match Certificate::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(Error::new("it holds no PEM certificate")),
        Err(_) => Err(Error::new("its PEM text is damaged")),
    }
}

/// A chain with its key, checked to match. One text may serve as both.
pub fn certified_key(chain_pem: &[u8], key_pem: &[u8]) -> Result<Arc<CertifiedKey>> {
    let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| Error::new("it holds no unencrypted PEM key"))?;
    match CertifiedKey::from_der(certificates(chain_pem)?, key, &provider()) {
        Ok(certified) => Ok(Arc::new(certified)),
        Err(error) => Err(Error::new(format!("the certificate and key cannot be used together: {error}"))),
    }
}

/// The certificate that a client shows, if any. Clones share it, so replacing it reaches every agent.
#[derive(Clone, Debug, Default)]
pub struct Identity(Arc<Mutex<Option<Arc<CertifiedKey>>>>);

impl Identity {
    /// Later requests use this certificate. Those under way, such as a watch, go on with the old one.
    pub fn set(&self, chain_pem: &[u8], key_pem: &[u8]) -> Result<()> {
        let key = certified_key(chain_pem, key_pem)?;
        let mut held = lock(&self.0);
        if held.as_ref().is_none_or(|old| old.cert != key.cert) {
            *held = Some(key);
        }
        Ok(())
    }

    pub(super) fn current(&self) -> Option<Arc<CertifiedKey>> {
        lock(&self.0).clone()
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _authorities: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.current()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Which servers a client accepts.
#[derive(Clone, Debug, Default)]
pub enum Trust {
    /// The machine's authorities and the built-in public ones.
    #[default]
    Public,
    PublicAnd(Vec<Certificate>),
    Only(Vec<Certificate>),
    /// Any server at all, even with an X.509 v1 certificate, which webpki cannot read. So its signature goes
    /// unchecked too: from an unknown key, that proves nothing.
    Insecure,
}

/// Made for each connection, so that the public roots take memory only while they are needed and a newly
/// installed authority counts at once.
pub fn client_config(trust: &Trust, identity: &Identity) -> Result<Arc<ClientConfig>, rustls::Error> {
    let mut config = ClientConfig::builder_with_details(provider(), Arc::new(WallClock))
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier(trust.clone())))
        .with_client_cert_resolver(Arc::new(identity.clone()));
    // A resumed session would keep the identity that it began with.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

fn machine_authorities() -> Vec<Certificate> {
    let chosen = std::env::var("SSL_CERT_FILE").ok();
    let mut bundles = chosen.as_deref().into_iter().chain(SYSTEM_BUNDLES);
    let pem = bundles.find_map(|path| files::read(path.as_ref(), MAX_PEM_BYTES).ok().flatten()).unwrap_or_default();
    Certificate::pem_slice_iter(&pem).flatten().collect()
}

#[derive(Debug)]
struct Verifier(Trust);

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (built_in, given) = match &self.0 {
            Trust::Insecure => return Ok(ServerCertVerified::assertion()),
            Trust::Public => (TLS_SERVER_ROOTS, machine_authorities()),
            Trust::PublicAnd(given) => (TLS_SERVER_ROOTS, [given.clone(), machine_authorities()].concat()),
            Trust::Only(given) => (&[][..], given.clone()),
        };
        let mut roots = RootCertStore { roots: built_in.to_vec() };
        for certificate in &given {
            // One odd certificate must not cost the rest of a bundle.
            let _ = roots.add(certificate.clone());
        }
        let parsed = ParsedCertificate::try_from(leaf)?;
        let algorithms = provider().signature_verification_algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, algorithms) {
            // `openssl req -x509` marks its certificate as an authority. Like Go, accept a server that shows the
            // very certificate that we were told to trust. Its dates are checked before this mark is.
            Err(error) if is_authority_as_leaf(&error) && given.iter().any(|known| known == leaf) => {}
            checked => checked?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if matches!(self.0, Trust::Insecure) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if matches!(self.0, Trust::Insecure) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = provider().signature_verification_algorithms.supported_schemes();
        if matches!(self.0, Trust::Insecure) {
            // ring cannot check these, and nothing is checked. etcd makes itself such a key.
            schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        }
        schemes
    }
}

/// rustls gives this case no variant of its own.
fn is_authority_as_leaf(error: &rustls::Error) -> bool {
    matches!(error, rustls::Error::InvalidCertificate(CertificateError::Other(other))
        if format!("{other:?}").contains("CaUsedAsEndEntity"))
}

/// A board with no clock battery boots in the past, so an error about the dates of `whose` certificate shows the clock.
pub fn explain_dates(whose: &str, error: &CertificateError) -> Option<Error> {
    let date = |time: &UnixTime| Timestamp::from_seconds(i64::try_from(time.as_secs()).unwrap_or(0));
    let (fault, limit, now, remedy) = match error {
        CertificateError::NotValidYetContext { time, not_before } => {
            ("is valid from", date(not_before), date(time), "Set the clock, or wait for it to synchronise.")
        }
        CertificateError::ExpiredContext { time, not_after } => {
            ("expired at", date(not_after), date(time), "Renew the certificate, or correct the clock.")
        }
        _ => return None,
    };
    Some(
        Error::new(format!("{whose} TLS certificate {fault} {limit}, and this machine's clock says {now}"))
            .remedy(remedy),
    )
}

/// A client's failed handshake.
pub fn explain(error: &rustls::Error) -> Error {
    if let rustls::Error::InvalidCertificate(cause) = error
        && let Some(explained) = explain_dates("the server's", cause)
    {
        return explained;
    }
    let untrusted = || {
        Error::new("the server's TLS certificate is not from a trusted authority")
            .remedy("Configure the certificate of the authority that signed it.")
    };
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => untrusted(),
        error if is_authority_as_leaf(error) => untrusted(),
        rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            Error::new("the server does not speak TLS on this port")
        }
        error => Error::new(format!("TLS failed: {error}")),
    }
}
