//! The server's side of TLS: the certificate that it shows, and the authorities whose clients it believes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rcgen::{ExtendedKeyUsagePurpose, SanType};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};

use super::Settings;
use crate::api::x509;
use crate::net::tls::{self, MAX_PEM_BYTES};
use crate::server::https::{server_config, timeless};
use crate::sys::dirs::Dirs;
use crate::sys::pool::DISK;
use crate::sys::{Context, Error, Result, damage, files};

pub struct Tls {
    clients: Arc<dyn ClientCertVerifier>,
    /// A certificate and its key, and when each was last changed.
    files: Option<([PathBuf; 2], [Option<SystemTime>; 2])>,
    /// The state folder, where the node keeps the certificate that it shows for want of those, and the name in it.
    own: (PathBuf, String),
    config: Option<Arc<ServerConfig>>,
}

impl Tls {
    pub fn new(settings: &Settings, dirs: &Dirs, name: &str) -> Result<Self> {
        let clients = client_verifier(&settings.client_ca).context(|| "the client CA")?;
        let (files, config) = match (settings.certificate_file.clone(), settings.key_file.clone()) {
            (Some(certificate), Some(key)) => {
                let paths = [certificate, key];
                let changed = change_times(&paths);
                let config = server_config(&clients, load(&paths)?)?;
                (Some((paths, changed)), Some(config))
            }
            (None, None) => {
                if let Some(file) = &settings.signed_file {
                    let sequel = "The cluster is asked for another.";
                    damage::load(&dirs.state, file, MAX_PEM_BYTES, sequel, &|pem| tls::certified_key(pem, pem))?;
                }
                (settings.signed_file.clone().map(|both| ([both.clone(), both], [None; 2])), None)
            }
            _ => {
                return Err(Error::new("a serving certificate and its key go together")
                    .remedy("Give both --tls-cert-file and --tls-private-key-file, or neither."));
            }
        };
        Ok(Self { clients, files, own: (dirs.state.clone(), name.to_owned()), config })
    }

    /// For the next connection. Files are read again once they change. The node's own certificate is made when
    /// first needed, since a key can mean waiting for entropy just after boot.
    pub async fn config(&mut self) -> Result<Arc<ServerConfig>> {
        if let Some((paths, changed)) = &mut self.files
            && std::mem::replace(changed, change_times(paths)) != *changed
        {
            match load(paths) {
                Ok(key) => self.config = Some(server_config(&self.clients, key)?),
                Err(error) => log::warn!("keeping the serving certificate as it is: {error}"),
            }
        }
        if let Some(config) = &self.config {
            return Ok(config.clone());
        }
        let (state, name) = self.own.clone();
        let key = DISK.run(move || self_signed(&state, &name)).await?;
        Ok(self.config.insert(server_config(&self.clients, key)?).clone())
    }
}

fn client_verifier(pem: &[u8]) -> Result<Arc<dyn ClientCertVerifier>> {
    if pem.is_empty() {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    for certificate in tls::certificates(pem)? {
        roots.add(certificate).map_err(failed)?;
    }
    // A client with no certificate may still have a token.
    WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
        .allow_unauthenticated()
        .build()
        .map_err(failed)
}

fn change_times(paths: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
    paths.each_ref().map(|path| path.metadata().and_then(|file| file.modified()).ok())
}

fn load([certificate, key]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
    let read = |path: &Path| {
        files::read(path, MAX_PEM_BYTES)?.ok_or_else(|| Error::new(format!("{} does not exist", path.display())))
    };
    let loaded = read(certificate).and_then(|chain| tls::certified_key(&chain, &read(key)?));
    loaded.context(|| format!("the serving certificate {} with the key {}", certificate.display(), key.display()))
}

/// Replaces one that is damaged or is for another name. A full disk is no reason not to serve.
fn self_signed(state: &Path, name: &str) -> Result<Arc<CertifiedKey>> {
    let path = &state.join("pki/serving.pem");
    let kept = damage::load(state, path, MAX_PEM_BYTES, "A new one is made.", &|pem| tls::certified_key(pem, pem))?;
    let holder = |key: &CertifiedKey| Some(x509::summary(key.cert.first()?).ok()?.common_name);
    if let Some(key) = kept.filter(|key| holder(key).as_deref() == Some(name)) {
        return Ok(key);
    }
    let pem = generate(name).map_err(failed).context(|| "cannot make a serving certificate")?.into_bytes();
    let folder = path.parent().map_or(Ok(()), files::create_dir_durable);
    if let Err(error) = folder.and_then(|()| files::write_durable(path, &pem)) {
        log::warn!("the serving certificate will change at the next start: {error}");
    }
    tls::certified_key(&pem, &pem)
}

fn generate(name: &str) -> Result<String, rcgen::Error> {
    let (key, mut params) = (tls::new_key()?, timeless(name));
    params.subject_alt_names =
        vec![name.parse().map(SanType::IpAddress).or_else(|_| name.try_into().map(SanType::DnsName))?];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::task::block_on;

    #[test]
    fn the_nodes_own_certificate_lasts_until_it_is_damaged_or_renamed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pki/serving.pem");
        let leaf = |name| self_signed(dir.path(), name).unwrap().cert[0].clone();
        let first = leaf("a");
        let summary = x509::summary(&first).unwrap();
        assert_eq!((summary.not_before.seconds, &summary.not_after.to_string()[..4]), (0, "9999"));
        assert_eq!(leaf("a"), first);
        assert_eq!(x509::summary(&leaf("b")).unwrap().common_name, "b");
        std::fs::write(&path, "damage").unwrap();
        assert_eq!(leaf("b"), leaf("b"));
    }

    #[test]
    fn given_files_are_read_again_when_they_change_and_are_whole() {
        let dir = tempfile::tempdir().unwrap();
        let (path, dirs) = (dir.path().join("both.pem"), Dirs::locate(Some(dir.path().into())).unwrap());
        let write = |text: &str, second| {
            std::fs::write(&path, text).unwrap();
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(second);
            std::fs::File::open(&path).unwrap().set_modified(time).unwrap();
        };
        let mut settings = Settings { certificate_file: Some(path.clone()), ..Settings::default() };
        assert!(Tls::new(&settings, &dirs, "n").err().unwrap().to_string().contains("go together"));
        settings.key_file = Some(path.clone());
        assert!(Tls::new(&settings, &dirs, "n").err().unwrap().to_string().contains("does not exist"));

        write(&generate("a").unwrap(), 1);
        let mut tls = Tls::new(&settings, &dirs, "n").unwrap();
        let first = block_on(tls.config()).unwrap();
        write("half written", 2);
        assert!(Arc::ptr_eq(&first, &block_on(tls.config()).unwrap()));
        write(&generate("b").unwrap(), 3);
        assert!(!Arc::ptr_eq(&first, &block_on(tls.config()).unwrap()));
    }
}
