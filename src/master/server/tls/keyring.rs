//! The contents of Secret `nodemark-ca`.
//!
//! Format 1 has the CA in use in `tls.crt` and `tls.key`, as PEM. During a rotation there are also
//! `next.crt` and `next.key`, or `previous.crt`. A master that knows nothing of those three still
//! finds a CA that every worker trusts, so they need no new format.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::x509::{Ca, Certificate};
use crate::text;

pub const FORMAT_ANNOTATION: &str = "nodemark.io/format";
pub const FORMAT: &str = "1";

/// Why the Secret holds no usable CA.
#[derive(Debug, thiserror::Error)]
pub enum KeyringError {
    #[error("it has format {0}, from a later release")]
    NewerFormat(String),
    #[error("tls.crt: {0}")]
    Damaged(String),
    /// As `Damaged`, but no master created the Secret, so none may overwrite it.
    #[error("tls.crt: {0}")]
    Foreign(String),
    #[error("it is gone")]
    Missing,
}

/// The CA in use, and those that come before and after it in a rotation.
#[derive(Clone)]
pub struct Keyring {
    pub current: Ca,
    /// The CA that is published but not yet in use.
    pub next: Option<Ca>,
    /// CAs that are no longer in use. They stay published for the replicas that have not yet
    /// switched.
    pub previous: Vec<Certificate>,
    /// Whether a master created the Secret. If not, renewing the CA is up to whoever did.
    pub is_ours: bool,
}

impl Keyring {
    pub fn new(current: Ca) -> Self {
        Self {
            current,
            next: None,
            previous: Vec::new(),
            is_ours: true,
        }
    }

    pub fn from_secret(secret: &Secret) -> Result<Self, KeyringError> {
        let annotations = secret.metadata.annotations.as_ref();
        let format = annotations.and_then(|all| all.get(FORMAT_ANNOTATION));
        if let Some(format) = format.filter(|&format| format != FORMAT) {
            return Err(KeyringError::NewerFormat(text::escape(format)));
        }
        let pem = |name: &str| {
            let bytes = secret.data.as_ref().and_then(|data| data.get(name));
            bytes.map_or(&[][..], |bytes| &bytes.0)
        };
        let unusable = format.map_or(KeyringError::Foreign as fn(_) -> _, |_| {
            KeyringError::Damaged
        });
        Ok(Self {
            current: Ca::from_pem(pem("tls.crt"), pem("tls.key")).map_err(unusable)?,
            next: Ca::from_pem(pem("next.crt"), pem("next.key")).ok(),
            previous: Certificate::parse_pem(pem("previous.crt")).unwrap_or_default(),
            is_ours: format.is_some(),
        })
    }

    /// Returns the Secret's data, with `None` for the keys that it must not have.
    pub fn data(&self) -> BTreeMap<&'static str, Option<ByteString>> {
        let next = self.next.as_ref();
        let previous = (!self.previous.is_empty()).then(|| bundle(&self.previous));
        [
            ("tls.crt", Some(self.current.certificate.pem())),
            ("tls.key", Some(self.current.key_pem())),
            ("next.crt", next.map(|ca| ca.certificate.pem())),
            ("next.key", next.map(Ca::key_pem)),
            ("previous.crt", previous),
        ]
        .map(|(name, pem)| (name, pem.map(|pem| ByteString(pem.into()))))
        .into()
    }

    /// Returns the CAs that clients should trust.
    pub fn trusted(&self) -> Vec<Certificate> {
        let with_keys = [&self.current].into_iter().chain(&self.next);
        let all = with_keys.map(|ca| &ca.certificate).chain(&self.previous);
        all.cloned().collect()
    }
}

/// Concatenates `certificates` as PEM.
pub fn bundle(certificates: &[Certificate]) -> String {
    certificates.iter().map(Certificate::pem).collect()
}
