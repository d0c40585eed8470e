//! What Secret `nodemark-ca` holds.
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

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it has format {0}, from a later release")]
    Later(String),
    #[error("tls.crt: {0}")]
    Damaged(String),
    /// As `Damaged`, in a Secret that no master made, and so none may overwrite.
    #[error("tls.crt: {0}")]
    Foreign(String),
    #[error("it is gone")]
    Gone,
}

#[derive(Clone)]
pub struct Keyring {
    pub current: Ca,
    /// Published, and not yet used.
    pub next: Option<Ca>,
    /// No longer used, and still published, for the replicas that have yet to notice.
    pub previous: Vec<Certificate>,
    /// A master made the Secret. Otherwise its renewal is someone else's business.
    pub is_ours: bool,
}

impl Keyring {
    pub fn of(current: Ca) -> Self {
        Self {
            current,
            next: None,
            previous: Vec::new(),
            is_ours: true,
        }
    }

    pub fn open(secret: &Secret) -> Result<Self, Unusable> {
        let annotations = secret.metadata.annotations.as_ref();
        let format = annotations.and_then(|all| all.get(FORMAT_ANNOTATION));
        if let Some(format) = format.filter(|&format| format != FORMAT) {
            return Err(Unusable::Later(text::escape(format)));
        }
        let pem = |name: &str| {
            let bytes = secret.data.as_ref().and_then(|data| data.get(name));
            bytes.map_or(&[][..], |bytes| &bytes.0)
        };
        let unusable = format.map_or(Unusable::Foreign as fn(_) -> _, |_| Unusable::Damaged);
        Ok(Self {
            current: Ca::open(pem("tls.crt"), pem("tls.key")).map_err(unusable)?,
            next: Ca::open(pem("next.crt"), pem("next.key")).ok(),
            previous: Certificate::all_in(pem("previous.crt")).unwrap_or_default(),
            is_ours: format.is_some(),
        })
    }

    /// The Secret's keys; `None` for those that it must not have.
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

    /// What clients are to trust.
    pub fn trusted(&self) -> Vec<Certificate> {
        let with_keys = [&self.current].into_iter().chain(&self.next);
        let all = with_keys.map(|ca| &ca.certificate).chain(&self.previous);
        all.cloned().collect()
    }
}

/// As PEM.
pub fn bundle(certificates: &[Certificate]) -> String {
    certificates.iter().map(Certificate::pem).collect()
}
