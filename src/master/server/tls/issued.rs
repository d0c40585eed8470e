//! Serves a certificate issued by the masters' own CA. Every replica polls the CA's Secret, and
//! only the leader changes it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    TlsError, TlsFlags,
    keyring::{Keyring, KeyringError},
    rotation::Rotation,
    store::CaStore,
    x509::{self, Ca, ServerIdentity},
};
use crate::api::dial::{CA_OBJECT, SERVICE_NAME};

/// The certificate that this replica has issued for itself, and the state of the CA's rotation.
pub struct IssuedCertificate {
    pub identity: ServerIdentity,
    ca_store: CaStore,
    rotation: Rotation,
    names: Vec<String>,
    lifetime: Duration,
    interval: Duration,
}

impl IssuedCertificate {
    /// Loads the CA and issues a certificate. The first master to start creates the CA, whether or
    /// not it will lead.
    pub async fn load(ca_store: CaStore, flags: &TlsFlags) -> Result<Self, TlsError> {
        if flags.ca_lifetime / 4 < flags.ca_overlap {
            return Err(TlsError::LifetimeTooShort);
        }
        let secret = if let Some(secret) = ca_store.secret().await? {
            secret
        } else {
            let first = Keyring::new(Ca::new(flags.ca_lifetime)?);
            ca_store.store(None, &first).await?
        };
        let keyring = Keyring::from_secret(&secret)?;
        let names = subject_alt_names(&flags.service_name, &ca_store.namespace);
        let identity = keyring.current.issue(&names)?;
        let published = ca_store.add(&keyring.trusted()).await?;
        let mut rotation = Rotation::new(keyring.current, flags.ca_overlap);
        rotation.observe_published(&published);
        Ok(Self {
            identity,
            ca_store,
            rotation,
            names,
            lifetime: flags.ca_lifetime,
            interval: flags.poll_interval(),
        })
    }

    /// Waits for the poll interval, reads the Secret and the ConfigMap, and switches to a new CA if
    /// it is time to. The leader also advances the rotation and publishes the CAs.
    pub async fn wait_and_refresh(
        &mut self,
        is_leader: &impl Fn() -> bool,
    ) -> Result<(), TlsError> {
        sleep(self.interval).await;
        let published = self.ca_store.published().await?;
        self.rotation.observe_published(&published);
        let mut secret = self.ca_store.secret().await?;
        if is_leader()
            && let Some(changed) = self.next_keyring(secret.as_ref())?
        {
            secret = Some(self.ca_store.store(secret.as_ref(), &changed).await?);
        }
        let keyring = match read_keyring(secret.as_ref()) {
            // The leader is about to restore the Secret.
            Err(KeyringError::Missing | KeyringError::Damaged(_)) => return Ok(()),
            opened => opened?,
        };
        if self.rotation.should_switch(&keyring, x509::now()) {
            self.identity = keyring.current.issue(&self.names)?;
            self.rotation.set_signer(keyring.current.clone());
        }
        let trusted = keyring.trusted();
        if published != trusted && is_leader() {
            self.ca_store.publish(&trusted).await?;
            self.rotation.observe_published(&trusted);
        }
        if !keyring.current.certificate.is_valid(x509::now()) {
            return Err(TlsError::CaNotValid);
        }
        Ok(())
    }

    /// Returns the keyring that the leader should write to the Secret, or `None` if no change is
    /// due.
    fn next_keyring(&self, secret: Option<&Secret>) -> Result<Option<Keyring>, TlsError> {
        let new_ca = || Ca::new(self.lifetime);
        let keyring = match read_keyring(secret) {
            Ok(keyring) => keyring,
            Err(error @ (KeyringError::NewerFormat(_) | KeyringError::Foreign(_))) => {
                return Err(error.into());
            }
            Err(cause) => {
                warn!(%cause, "restoring Secret {CA_OBJECT}, and starting to rotate its CA");
                return Ok(Some(self.rotation.restored(new_ca()?)));
            }
        };
        let Some(step) = self.rotation.next_step(&keyring, x509::now()) else {
            return Ok(None);
        };
        info!(?step, "rotating the CA");
        Ok(Some(self.rotation.apply(step, keyring, new_ca)?))
    }
}

fn read_keyring(secret: Option<&Secret>) -> Result<Keyring, KeyringError> {
    Keyring::from_secret(secret.ok_or(KeyringError::Missing)?)
}

/// Returns the DNS names and addresses that the certificate is valid for.
fn subject_alt_names(service: &str, namespace: &str) -> Vec<String> {
    let mut names: Vec<String> = ["localhost", "127.0.0.1", "::1", SERVICE_NAME]
        .map(Into::into)
        .into();
    names.extend((service != SERVICE_NAME).then(|| service.into()));
    names.extend(
        ["", ".svc", ".svc.cluster.local"].map(|domain| format!("{service}.{namespace}{domain}")),
    );
    names
}
