//! The API's credentials: this machine's own authority, and the one client certificate that is let in.

use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    SanType,
};
use serde_json::Value;

use crate::net::tls;
use crate::server::https::timeless;
use crate::sys::dirs::Dirs;
use crate::sys::{Context, Error, Result, damage, files, sha256_hex};

pub const ADMIN: &str = "admin";
pub const ADMIN_GROUP: &str = "system:masters";
/// Every serving certificate has this name, so a kubeconfig that asks for it works through any address or tunnel.
const SERVER_NAME: &str = "kubernetes";
const MAX_FILE_BYTES: u64 = 64 << 10;
const CHECKSUM: &str = "sha256: ";

/// PEM texts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Authority(Rc<[String; 4]>);

impl Authority {
    /// Makes the credentials if there are none, or if they are damaged.
    pub fn open(dirs: &Dirs) -> Result<Self> {
        let sequel = "The API has new credentials, so fetch `coracle kubeconfig` again.";
        if let Some(kept) = damage::load(&dirs.state, &path(dirs), MAX_FILE_BYTES, sequel, &Self::parse)? {
            return Ok(kept);
        }
        let made =
            tls::new_key().and_then(Self::generate).map_err(failed).context(|| "cannot make the API's credentials")?;
        let (path, text) = (path(dirs), made.0.concat());
        let text = format!("{text}{CHECKSUM}{}\n", sha256_hex(text.as_bytes()));
        let folder = path.parent().map_or(Ok(()), files::create_dir_durable);
        if let Err(error) = folder.and_then(|()| files::write_durable(&path, text.as_bytes())) {
            log::warn!("kubectl cannot be let in until the agent starts again with a disk that it can write: {error}");
        }
        Ok(made)
    }

    /// `None` if the API has never been started here.
    pub fn read(dirs: &Dirs) -> Result<Option<Self>> {
        let path = path(dirs);
        let Some(bytes) = damage::read(&path, MAX_FILE_BYTES).cannot("read", &path)? else { return Ok(None) };
        Self::parse(&bytes).map(Some).map_err(|_| Error::new(format!("{} is damaged", path.display())))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (text, sum) = str::from_utf8(bytes).ok()?.rsplit_once(CHECKSUM)?;
            let blocks = text.split("-----BEGIN").skip(1).map(|rest| format!("-----BEGIN{rest}"));
            let blocks = blocks.collect::<Vec<_>>().try_into().ok()?;
            (sha256_hex(text.as_bytes()) == sum.trim_ascii()).then(|| Self(Rc::new(blocks)))
        };
        parse().ok_or_else(|| Error::new("its checksum is wrong or missing"))
    }

    /// What clients must trust.
    pub fn certificate_pem(&self) -> &str {
        &self.0[0]
    }

    pub(super) fn admin_pem(&self) -> &str {
        &self.0[2]
    }

    /// The administrator's kubeconfig, as YAML.
    pub fn kubeconfig(&self, server: &str) -> String {
        let [authority, _, admin, key] = self.0.each_ref().map(|pem| STANDARD.encode(pem));
        let server = Value::from(server);
        format!(
            "\
apiVersion: v1
kind: Config
current-context: coracle
clusters:
- name: coracle
  cluster:
    server: {server}
    tls-server-name: {SERVER_NAME}
    certificate-authority-data: {authority}
users:
- name: coracle
  user:
    client-certificate-data: {admin}
    client-key-data: {key}
contexts:
- name: coracle
  context:
    cluster: coracle
    user: coracle
"
        )
    }

    /// A new certificate and its key, for a server with these names and addresses.
    pub(super) fn serving_pem(&self, names: &[&str], addresses: &[IpAddr]) -> Result<String> {
        let issue = || {
            let mut server = params("coracle", KeyUsagePurpose::DigitalSignature);
            server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let names = [SERVER_NAME].iter().chain(names).filter_map(|name| (*name).try_into().ok());
            server.subject_alt_names.extend(names.map(SanType::DnsName));
            server.subject_alt_names.extend(addresses.iter().copied().map(SanType::IpAddress));
            Ok(sign(server, KeyPair::from_pem(&self.0[1])?)?.concat())
        };
        issue().map_err(failed).context(|| "cannot make a serving certificate")
    }

    fn generate(key: KeyPair) -> Result<Self, rcgen::Error> {
        let (certificate, key_pem) = (authority_params().self_signed(&key)?.pem(), key.serialize_pem());
        let mut admin = params(ADMIN, KeyUsagePurpose::DigitalSignature);
        admin.distinguished_name.push(DnType::OrganizationName, ADMIN_GROUP);
        admin.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let [admin, admin_key] = sign(admin, key)?;
        Ok(Self(Rc::new([certificate, key_pem, admin, admin_key])))
    }
}

fn path(dirs: &Dirs) -> PathBuf {
    dirs.state.join("pki/api.pem")
}

fn params(name: &str, usage: KeyUsagePurpose) -> CertificateParams {
    let mut params = timeless(name);
    params.key_usages = vec![usage];
    params
}

/// Kept certificates were made from these, so the name in them must never change.
fn authority_params() -> CertificateParams {
    let mut params = params("coracle authority", KeyUsagePurpose::KeyCertSign);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params
}

/// A certificate and its new key.
fn sign(mut params: CertificateParams, authority_key: KeyPair) -> Result<[String; 2], rcgen::Error> {
    let key = tls::new_key()?;
    params.use_authority_key_identifier_extension = true;
    Ok([params.signed_by(&key, &Issuer::new(authority_params(), authority_key))?.pem(), key.serialize_pem()])
}

fn failed(error: rcgen::Error) -> Error {
    Error::new(error.to_string())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::api::x509;

    fn folder() -> (tempfile::TempDir, Dirs) {
        let dir = tempfile::tempdir().unwrap();
        let dirs = Dirs::locate(Some(dir.path().into())).unwrap();
        (dir, dirs)
    }

    #[test]
    fn credentials_are_private_lasting_and_good_at_any_date() {
        let ((_one, dirs), (_two, other)) = (folder(), folder());
        assert_eq!(Authority::read(&dirs), Ok(None));
        let authority = Authority::open(&dirs).unwrap();
        assert_eq!(Authority::open(&dirs).unwrap(), authority);
        assert_ne!(Authority::open(&other).unwrap(), authority);
        assert_eq!(path(&dirs).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        for pem in [authority.certificate_pem(), authority.admin_pem(), &authority.serving_pem(&[], &[]).unwrap()] {
            let summary = x509::summary(&tls::certificates(pem.as_bytes()).unwrap()[0]).unwrap();
            assert_eq!((summary.not_before.seconds, &summary.not_after.to_string()[..4]), (0, "9999"));
        }
    }

    #[test]
    fn new_keys_are_on_p256_and_a_kept_authority_on_p384_still_signs() {
        use rcgen::{PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384};
        let (_dir, dirs) = folder();
        let new = Authority::open(&dirs).unwrap();
        for key in [&new.0[1], &new.0[3]] {
            assert_eq!(KeyPair::from_pem(key).unwrap().algorithm(), &PKCS_ECDSA_P256_SHA256);
        }
        let kept = Authority::generate(KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap()).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(tls::certificates(kept.certificate_pem().as_bytes()).unwrap());
        let served = tls::certificates(kept.serving_pem(&[], &[]).unwrap().as_bytes()).unwrap();
        let (served, algorithms) =
            ((&served[0]).try_into().unwrap(), tls::provider().signature_verification_algorithms);
        let now = rustls::pki_types::UnixTime::since_unix_epoch(std::time::Duration::from_secs(1));
        rustls::client::verify_server_cert_signed_by_trust_anchor(&served, &roots, &[], now, algorithms.all).unwrap();
    }

    #[test]
    fn any_damage_is_noticed_and_mended() {
        let (_dir, dirs) = folder();
        let (first, whole) = (Authority::open(&dirs).unwrap(), std::fs::read(path(&dirs)).unwrap());
        for at in (0..whole.len() - 1).step_by(37) {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &whole[..at]] {
                std::fs::write(path(&dirs), damaged).unwrap();
                assert!(Authority::read(&dirs).is_err(), "{at}");
            }
        }
        let second = Authority::open(&dirs).unwrap();
        assert!(second != first && Authority::read(&dirs) == Ok(Some(second)));
    }
}
