//! The credential that is presented to the API server, and its renewal.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig};
use parking_lot::Mutex;
use rustls::{
    InconsistentKeys,
    pki_types::{PrivateKeyDer, pem::PemObject as _},
    sign::CertifiedKey,
};
use secrecy::{ExposeSecret as _, SecretString};
use tokio::time::timeout;

use super::{
    exec,
    kubeconfig::{self, User, non_empty},
    oidc::OidcSession,
    url::Login,
};
use crate::api::dial;

/// How often token and certificate files are read again, since they may be rotated.
const REREAD_AFTER: SignedDuration = SignedDuration::from_mins(1);
/// This is long enough for a person to log in with a browser.
const ISSUE_DEADLINE: Duration = Duration::from_mins(5);

/// A header, a client certificate, both or neither. It has no `Debug`, so that it stays out of logs.
#[derive(Default)]
pub struct Credential {
    authorization: Option<HeaderValue>,
    pub certificate: Option<Arc<CertifiedKey>>,
    renew_at: Option<Timestamp>,
    is_rejected: AtomicBool,
}

impl Credential {
    pub fn authorize<B>(&self, mut request: Request<B>) -> Request<B> {
        if let Some(value) = self.authorization.clone() {
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        request
    }

    /// Notes that the API server has answered 401, so that the next request gets a new credential.
    pub fn mark_rejected(&self) {
        self.is_rejected.store(true, Ordering::Relaxed);
    }

    fn is_usable(&self) -> bool {
        !self.is_rejected.load(Ordering::Relaxed)
            && self.renew_at.is_none_or(|time| Timestamp::now() < time)
    }
}

/// What gives out credentials for a user whose own are not simply in the kubeconfig or in files.
enum Issuer {
    Exec(Box<ExecConfig>),
    Oidc(OidcSession),
}

/// Keeps a user's credential for as long as it can be used.
pub struct CredentialCache {
    user: AuthInfo,
    /// The lock lets one renewal run at a time.
    issuer: Option<Arc<tokio::sync::Mutex<Issuer>>>,
    current: Mutex<Option<Arc<Credential>>>,
}

impl CredentialCache {
    pub fn new(user: User) -> anyhow::Result<Self> {
        let info = &user.info;
        let issuer = match (&info.auth_provider, &info.exec) {
            (Some(provider), _) if provider.name == "oidc" => {
                Some(Issuer::Oidc(OidcSession::new(&user, provider)))
            }
            (Some(provider), _) => bail!(
                "auth-provider {:?} is no longer supported, by kubectl either; use the cloud's exec plugin",
                provider.name
            ),
            // As in kubectl, a credential in the kubeconfig comes before the plugin's.
            (None, Some(exec)) if !has_stored_credential(info) => {
                Some(Issuer::Exec(Box::new(exec.clone())))
            }
            (None, _) => None,
        };
        Ok(Self {
            user: user.info,
            issuer: issuer.map(|issuer| Arc::new(issuer.into())),
            current: Mutex::default(),
        })
    }

    /// Returns the credential, after renewing it if it has expired or been rejected.
    pub async fn get(self: &Arc<Self>) -> anyhow::Result<Arc<Credential>> {
        if let Some(credential) = self.usable() {
            return Ok(credential);
        }
        let Some(issuer) = self.issuer.clone() else {
            return Ok(self.set_current(self.read_stored()?));
        };
        let mut issuer = issuer.lock_owned().await;
        if let Some(renewed_meanwhile) = self.usable() {
            return Ok(renewed_meanwhile);
        }
        // A task of its own finishes the renewal even if this request times out. Otherwise a slow
        // plugin would never finish, and a refresh token could be spent and its successor lost.
        let cache = self.clone();
        let renewal = tokio::spawn(async move {
            let outcome = timeout(ISSUE_DEADLINE, cache.issue(&mut issuer)).await;
            let timed_out = |_| anyhow!("no credential was issued in {ISSUE_DEADLINE:?}");
            Ok(cache.set_current(outcome.map_err(timed_out)??))
        });
        renewal.await?
    }

    fn usable(&self) -> Option<Arc<Credential>> {
        self.current.lock().clone().filter(|it| it.is_usable())
    }

    fn set_current(&self, credential: Credential) -> Arc<Credential> {
        self.current.lock().insert(Arc::new(credential)).clone()
    }

    /// Reads what the kubeconfig holds or names. A file that has become unreadable, as it may in
    /// the middle of a rotation, keeps its last value.
    fn read_stored(&self) -> anyhow::Result<Credential> {
        let read = stored_authorization(&self.user)
            .and_then(|authorization| Ok((authorization, stored_certificate(&self.user)?)));
        let (authorization, certificate) = match (read, &*self.current.lock()) {
            (Err(_), Some(last)) => (last.authorization.clone(), last.certificate.clone()),
            (read, _) => read?,
        };
        Ok(Credential {
            authorization,
            certificate,
            renew_at: Timestamp::now().checked_add(REREAD_AFTER).ok(),
            ..Credential::default()
        })
    }

    async fn issue(&self, issuer: &mut Issuer) -> anyhow::Result<Credential> {
        match issuer {
            Issuer::Exec(plugin) => {
                let command = plugin.command.as_deref().unwrap_or_default();
                (run_plugin(plugin).await).with_context(|| format!("exec plugin {command}"))
            }
            Issuer::Oidc(session) => {
                let token = session.id_token().await.context("OIDC")?;
                Ok(Credential {
                    authorization: Some(bearer(&token.text)?),
                    renew_at: Some(token.renew_at),
                    ..self.read_stored()?
                })
            }
        }
    }
}

async fn run_plugin(plugin: &ExecConfig) -> anyhow::Result<Credential> {
    let status = exec::run(plugin).await?;
    let bytes = |pem: Option<String>| pem.filter(|it| !it.is_empty()).map(String::into_bytes);
    let credential = Credential {
        authorization: non_empty(status.token.as_deref()).map(bearer).transpose()?,
        certificate: certified_key(
            bytes(status.client_certificate_data),
            bytes(status.client_key_data),
        )?,
        renew_at: status.expiration_timestamp,
        ..Credential::default()
    };
    ensure!(
        credential.authorization.is_some() || credential.certificate.is_some(),
        "it printed neither a token nor a certificate"
    );
    Ok(credential)
}

fn has_stored_credential(user: &AuthInfo) -> bool {
    let fields = [
        non_empty(user.client_certificate_data.as_deref()),
        non_empty(user.client_certificate.as_deref()),
        secret(user.token.as_ref()),
        non_empty(user.token_file.as_deref()),
        non_empty(user.username.as_deref()),
    ];
    fields.iter().any(Option::is_some)
}

fn secret(field: Option<&SecretString>) -> Option<&str> {
    non_empty(field.map(SecretString::expose_secret))
}

fn stored_authorization(user: &AuthInfo) -> anyhow::Result<Option<HeaderValue>> {
    let from_file = non_empty(user.token_file.as_deref()).map(|file| {
        let token = fs::read_to_string(file).map_err(anyhow::Error::from);
        (token.and_then(|token| bearer(&token))).with_context(|| format!("tokenFile {file}"))
    });
    // The file comes first, since it may be newer.
    match (from_file, secret(user.token.as_ref())) {
        (None | Some(Err(_)), Some(token)) => bearer(token).map(Some),
        (Some(from_file), _) => from_file.map(Some),
        (None, None) => {
            let login = non_empty(user.username.as_deref()).map(|name| Login {
                name: name.into(),
                password: secret(user.password.as_ref()).unwrap_or_default().into(),
            });
            login.map(|login| sensitive(login.basic())).transpose()
        }
    }
}

fn bearer(token: &str) -> anyhow::Result<HeaderValue> {
    sensitive(format!("Bearer {}", dial::Token::new(token)?.text()))
}

fn sensitive(value: String) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::try_from(value)?;
    value.set_sensitive(true);
    Ok(value)
}

fn stored_certificate(user: &AuthInfo) -> anyhow::Result<Option<Arc<CertifiedKey>>> {
    let chain = kubeconfig::data_or_file(
        user.client_certificate_data.as_deref(),
        user.client_certificate.as_deref(),
    );
    let key = kubeconfig::data_or_file(
        secret(user.client_key_data.as_ref()),
        user.client_key.as_deref(),
    );
    certified_key(
        chain.context("client-certificate")?,
        key.context("client-key")?,
    )
}

/// Pairs a chain of certificates with its key. Both are in PEM.
fn certified_key(
    chain: Option<Vec<u8>>,
    key: Option<Vec<u8>>,
) -> anyhow::Result<Option<Arc<CertifiedKey>>> {
    let Some(chain) = chain else {
        return Ok(None);
    };
    let chain = kubeconfig::certificates(&chain).context("the client certificate")?;
    let key = key.and_then(|pem| PrivateKeyDer::from_pem_slice(&pem).ok());
    let key = key.context("the client certificate has no valid PEM key")?;
    let key = dial::provider().key_provider.load_private_key(key);
    let certified = CertifiedKey::new(chain, key.context("the client key")?);
    // The check also fails for a certificate that rustls cannot parse, such as one of X.509 version
    // 1. The API server accepts those.
    ensure!(
        certified.keys_match() != Err(InconsistentKeys::KeyMismatch.into()),
        "the client key does not belong to the client certificate"
    );
    Ok(Some(Arc::new(certified)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_rejected_token_is_read_again_and_stays_while_its_file_is_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut user = User::default();
        user.info.token_file = Some(file.path().to_str().unwrap().into());
        let cache = Arc::new(CredentialCache::new(user).unwrap());
        assert!(cache.get().await.is_err());

        for (content, expected) in [
            ("one\n", "Bearer one"),
            ("", "Bearer one"),
            ("two", "Bearer two"),
        ] {
            fs::write(&file, content).unwrap();
            let credential = cache.get().await.unwrap();
            assert_eq!(credential.authorization.as_ref().unwrap(), expected);
            credential.mark_rejected();
        }
    }
}
