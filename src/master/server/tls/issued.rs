//! A certificate from the masters' own CA. Every replica follows the Secret; the leader changes it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{
    TlsError, TlsFlags,
    keyring::{Keyring, Unusable},
    objects::Objects,
    rotation::Rotation,
    x509::{self, Ca, Identity},
};
use crate::api::dial::{CA_OBJECT, SERVICE_NAME};

pub struct Issued {
    pub identity: Identity,
    objects: Objects,
    rotation: Rotation,
    names: Vec<String>,
    lifetime: Duration,
    interval: Duration,
}

impl Issued {
    /// The first master to start makes the CA, whether or not it will lead.
    pub async fn load(objects: Objects, flags: &TlsFlags) -> Result<Self, TlsError> {
        if flags.ca_lifetime / 4 < flags.ca_overlap {
            return Err(TlsError::Periods);
        }
        let secret = if let Some(secret) = objects.secret().await? {
            secret
        } else {
            let first = Keyring::of(Ca::new(flags.ca_lifetime)?);
            objects.store(None, &first).await?
        };
        let keyring = Keyring::open(&secret)?;
        let names = names(&flags.service_name, &objects.namespace);
        let identity = keyring.current.issue(&names)?;
        let published = objects.add(&keyring.trusted()).await?;
        let mut rotation = Rotation::new(keyring.current, flags.ca_overlap);
        rotation.see_published(&published);
        Ok(Self {
            identity,
            objects,
            rotation,
            names,
            lifetime: flags.ca_lifetime,
            interval: flags.poll_interval(),
        })
    }

    /// Waits until it is time, and then looks at the cluster once.
    pub async fn next_look(&mut self, leads: &impl Fn() -> bool) -> Result<(), TlsError> {
        sleep(self.interval).await;
        let published = self.objects.published().await?;
        self.rotation.see_published(&published);
        let mut secret = self.objects.secret().await?;
        if leads()
            && let Some(changed) = self.change(secret.as_ref())?
        {
            secret = Some(self.objects.store(secret.as_ref(), &changed).await?);
        }
        let keyring = match open(secret.as_ref()) {
            // The leader is about to restore it.
            Err(Unusable::Gone | Unusable::Damaged(_)) => return Ok(()),
            opened => opened?,
        };
        if self.rotation.should_follow(&keyring, x509::now()) {
            self.identity = keyring.current.issue(&self.names)?;
            self.rotation.sign_with(keyring.current.clone());
        }
        let trusted = keyring.trusted();
        if published != trusted && leads() {
            self.objects.publish(&trusted).await?;
            self.rotation.see_published(&trusted);
        }
        if !keyring.current.certificate.is_valid(x509::now()) {
            return Err(TlsError::Lapsed);
        }
        Ok(())
    }

    /// What the Secret is to hold instead, if anything.
    fn change(&self, secret: Option<&Secret>) -> Result<Option<Keyring>, TlsError> {
        let fresh = || Ca::new(self.lifetime);
        let keyring = match open(secret) {
            Ok(keyring) => keyring,
            Err(theirs @ (Unusable::Later(_) | Unusable::Foreign(_))) => return Err(theirs.into()),
            Err(cause) => {
                warn!(%cause, "restoring Secret {CA_OBJECT}, and starting to rotate its CA");
                return Ok(Some(self.rotation.restored(fresh()?)));
            }
        };
        let Some(step) = self.rotation.step(&keyring, x509::now()) else {
            return Ok(None);
        };
        info!(?step, "rotating the CA");
        Ok(Some(self.rotation.after(step, keyring, fresh)?))
    }
}

fn open(secret: Option<&Secret>) -> Result<Keyring, Unusable> {
    Keyring::open(secret.ok_or(Unusable::Gone)?)
}

fn names(service: &str, namespace: &str) -> Vec<String> {
    let mut names: Vec<String> = ["localhost", "127.0.0.1", "::1", SERVICE_NAME]
        .map(Into::into)
        .into();
    names.extend((service != SERVICE_NAME).then(|| service.into()));
    names.extend(
        ["", ".svc", ".svc.cluster.local"].map(|domain| format!("{service}.{namespace}{domain}")),
    );
    names
}
