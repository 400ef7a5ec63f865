//! A user's credentials as they stand now: files are read again, plugins run again and certificates renewed.
//!
//! Every method may block.

use std::sync::Mutex;
use std::time::Duration;

use super::kubeconfig::User;
use super::x509;
use crate::net::tls::{self, Identity};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{Context, Error, Result, lock, sha256_hex};

const TOKEN_REREAD: Duration = Duration::from_secs(60);
const CERTIFICATE_REREAD: Duration = Duration::from_secs(300);
/// However wrong the clock or the credential, a plugin runs no more often than this.
const MIN_AGE: Duration = Duration::from_secs(1);
const REPLACES: &str = "# replaces ";

pub struct Login {
    user: User,
    pub(super) identity: Identity,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    authorization: Option<String>,
    certificate: Option<x509::Summary>,
    /// What `renewal` made.
    renewed: Vec<u8>,
    loaded: Uptime,
    stale: Uptime,
}

impl Login {
    pub fn new(user: User) -> Self {
        Self { user, identity: Identity::default(), state: Mutex::default() }
    }

    /// Brings the certificate up to date, and gives the `Authorization` value.
    pub(super) fn prepare(&self) -> Result<Option<String>> {
        let mut state = lock(&self.state);
        if Uptime::now() >= state.stale {
            match self.load(&mut state) {
                Ok(lasts) => (state.loaded, state.stale) = (Uptime::now(), Uptime::now() + lasts.max(MIN_AGE)),
                Err(error) if state.authorization.is_none() && state.certificate.is_none() => return Err(error),
                // A file may be half replaced, and what was read before may still be good.
                Err(error) => {
                    log::warn!("{}", crate::sys::printable(&format!("cannot reload the credentials: {error}")));
                    (state.loaded, state.stale) = (Uptime::now(), Uptime::now() + TOKEN_REREAD);
                }
            }
        }
        Ok(state.authorization.clone())
    }

    /// The server has refused these credentials, so look for newer ones.
    pub(super) fn refused(&self) {
        let mut state = lock(&self.state);
        state.stale = state.stale.min(state.loaded + MIN_AGE);
    }

    /// Reads the credentials' files, and runs no plugin. `None` if the user logs in by other means than a
    /// certificate alone.
    pub fn certificate(&self) -> Result<Option<x509::Summary>> {
        if self.uses_plugin() {
            return Ok(None);
        }
        let by_token = self.prepare()?.is_some();
        Ok(lock(&self.state).certificate.clone().filter(|_| !by_token))
    }

    /// The text to keep for a renewed certificate. It names the kubeconfig's certificate that it descends from,
    /// and so gives way to any other that an operator puts there.
    pub fn renewal(&self, chain_pem: &[u8], key_pem: &[u8]) -> Result<Vec<u8>> {
        tls::certified_key(chain_pem, key_pem)?;
        Ok([self.lineage().as_bytes(), chain_pem.trim_ascii(), b"\n", key_pem].concat())
    }

    pub fn adopt(&self, renewal: Vec<u8>) {
        let mut state = lock(&self.state);
        (state.renewed, state.stale) = (renewal, Uptime::default());
    }

    fn lineage(&self) -> String {
        let chain = self.user.certificate.as_ref().and_then(|(chain, _)| chain.read().ok());
        format!("{REPLACES}{}\n", sha256_hex(&chain.unwrap_or_default()))
    }

    fn uses_plugin(&self) -> bool {
        let User { certificate, token, basic, plugin } = &self.user;
        plugin.is_some() && certificate.is_none() && token.is_none() && basic.is_none()
    }

    /// How long the result may be used.
    fn load(&self, state: &mut State) -> Result<Duration> {
        if let Some(plugin) = self.user.plugin.as_ref().filter(|_| self.uses_plugin()) {
            let issued = plugin.run()?;
            if let Some((chain, key)) = &issued.certificate {
                state.certificate = Some(self.show(chain.as_bytes(), key.as_bytes())?);
            }
            state.authorization = issued.token.map(|token| bearer(token.as_bytes())).transpose()?;
            return Ok(issued.expires.map_or(Duration::MAX, |expires| expires.since(Timestamp::now())));
        }
        if let Some((chain, key)) = &self.user.certificate {
            let renewed = state.renewed.starts_with(self.lineage().as_bytes()).then_some(&state.renewed);
            state.certificate = Some(match renewed.and_then(|pem| self.show(pem, pem).ok()) {
                Some(summary) => summary,
                None => self.show(&chain.read()?, &key.read()?)?,
            });
        }
        let token = self.user.token.as_ref().map(|token| bearer(&token.read()?)).transpose()?;
        state.authorization = token.or_else(|| self.user.basic.clone());
        Ok(if self.user.token.is_some() { TOKEN_REREAD } else { CERTIFICATE_REREAD })
    }

    fn show(&self, chain_pem: &[u8], key_pem: &[u8]) -> Result<x509::Summary> {
        let shown = self.identity.set(chain_pem, key_pem).and_then(|()| tls::certificates(chain_pem));
        shown.and_then(|chain| x509::summary(chain.first().map_or(&[], |leaf| leaf))).context(|| "client certificate")
    }
}

fn bearer(token: &[u8]) -> Result<String> {
    let token = token.trim_ascii();
    if token.is_empty() || !token.iter().all(u8::is_ascii_graphic) {
        return Err(Error::new("the token is empty, or is not one word of ASCII"));
    }
    Ok(format!("Bearer {}", String::from_utf8_lossy(token)))
}

#[cfg(test)]
mod tests {
    use super::super::kubeconfig::Text;
    use super::*;
    use crate::net::http::testing::SelfSigned;

    #[test]
    fn a_renewal_counts_until_the_kubeconfig_gets_another_certificate() {
        let [given, renewed, replaced] = [
            SelfSigned::new("a", |params| params.not_after = rcgen::date_time_ymd(2101, 1, 1)),
            SelfSigned::new("a", |params| params.not_after = rcgen::date_time_ymd(2102, 1, 1)),
            SelfSigned::new("a", |params| params.not_after = rcgen::date_time_ymd(2103, 1, 1)),
        ];
        let login = |own: &SelfSigned| {
            let [chain, key] = [&own.certificate, &own.key].map(|pem| Text::Inline(pem.clone().into()));
            Login::new(User { certificate: Some((chain, key)), ..User::default() })
        };
        let year = |login: Login, kept: &[u8]| {
            login.adopt(kept.into());
            login.certificate().unwrap().unwrap().not_after.to_string()[..4].to_owned()
        };
        assert!(login(&given).renewal(renewed.certificate.as_bytes(), given.key.as_bytes()).is_err());
        let kept = login(&given).renewal(renewed.certificate.as_bytes(), renewed.key.as_bytes()).unwrap();
        assert_eq!(year(login(&given), &kept), "2102");
        assert_eq!(year(login(&given), &kept[..200]), "2101");
        assert_eq!(year(login(&replaced), &kept), "2103");
    }

    #[test]
    fn a_token_cannot_add_a_header() {
        assert_eq!(bearer(b" abc.def\n").unwrap(), "Bearer abc.def");
        assert!(bearer(b"abc\r\nImpersonate-User: x").is_err() && bearer(b"\n").is_err());
    }
}
