//! Reads and makes certificates. Times are Unix seconds.

use std::{sync::Arc, time::Duration};

use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use rustls::{
    NamedGroup,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use time::OffsetDateTime;
use x509_parser::parse_x509_certificate;

use super::TlsError;
use crate::{
    api::dial::{self, SERVICE_NAME},
    text,
};

/// Certificates are backdated by this many seconds, for nodes whose clocks are behind.
pub const BACKDATE_SECONDS: i64 = 24 * 60 * 60;

pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// Returns the crypto provider without P-384 key exchange, which rustls would pick whenever a
/// client offers it. It would take half of a master's CPU time while its workers connect, and is
/// stronger than the certificate's own key anyway.
pub fn provider() -> CryptoProvider {
    let mut provider = dial::provider();
    (provider.kx_groups).retain(|group| group.name() != NamedGroup::secp384r1);
    provider
}

/// A parsed X.509 certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: CertificateDer<'static>,
    public_key: Vec<u8>,
    pub not_before: i64,
    pub expires: i64,
}

impl Certificate {
    /// Parses all certificates in `pem`, and fails if there is none. Other sections, such as a key,
    /// are skipped.
    pub fn parse_pem(pem: &[u8]) -> Result<Vec<Self>, String> {
        let all = CertificateDer::pem_slice_iter(pem)
            .map(|der| Self::parse(&der.map_err(|error| text::causes(&error))?))
            .collect::<Result<Vec<_>, _>>()?;
        if all.is_empty() {
            return Err("it holds no certificate".into());
        }
        Ok(all)
    }

    fn parse(der: &CertificateDer<'static>) -> Result<Self, String> {
        let (_, parsed) = parse_x509_certificate(der).map_err(|_| "a certificate is damaged")?;
        Ok(Self {
            public_key: parsed.public_key().subject_public_key.data.to_vec(),
            not_before: parsed.validity().not_before.timestamp(),
            expires: parsed.validity().not_after.timestamp(),
            der: der.clone(),
        })
    }

    pub fn is_valid(&self, now: i64) -> bool {
        (self.not_before..self.expires).contains(&now)
    }

    pub fn pem(&self) -> String {
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        pem::encode_config(&Pem::new("CERTIFICATE", self.der.as_ref()), config)
    }
}

/// A server's certificate chain and its private key.
pub struct ServerIdentity {
    pub key: Arc<CertifiedKey>,
    /// The earliest expiry of any certificate in the chain.
    pub expires: i64,
}

impl ServerIdentity {
    pub fn new(chain: Vec<Certificate>, key: PrivateKeyDer<'static>) -> Result<Self, TlsError> {
        let expires = chain.iter().map(|it| it.expires).min().unwrap_or_default();
        let chain = chain.into_iter().map(|it| it.der).collect();
        let key = Arc::new(CertifiedKey::from_der(chain, key, &provider())?);
        Ok(Self { key, expires })
    }
}

/// A CA's certificate and private key. It does not implement `Debug`, so that the key stays out of
/// logs.
#[derive(Clone)]
pub struct Ca {
    pub certificate: Certificate,
    issuer: Arc<Issuer<'static, KeyPair>>,
}

impl Ca {
    pub fn new(lifetime: Duration) -> Result<Self, rcgen::Error> {
        // Each CA gets a unique name, because some clients try only the first CA of a given name.
        let name = format!("nodemark CA {:08x}", fastrand::u32(..));
        let expires = now().saturating_add_unsigned(lifetime.as_secs());
        let mut params = params(&name, Vec::new(), expires)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = new_key()?;
        let certificate = Certificate::parse(params.self_signed(&key)?.der());
        Ok(Self {
            certificate: certificate.map_err(|_| rcgen::Error::CouldNotParseCertificate)?,
            issuer: Arc::new(Issuer::new(params, key)),
        })
    }

    /// Parses a CA from its certificate and key, both in PEM.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let certificate = Certificate::parse_pem(certificate)?.swap_remove(0);
        let key = KeyPair::from_pem(&String::from_utf8_lossy(key));
        let key = key.map_err(|_| "its key is not PKCS #8 in PEM")?;
        if key.der_bytes() != certificate.public_key {
            return Err("its key is that of another certificate".into());
        }
        let issuer = Issuer::from_ca_cert_der(&certificate.der, key);
        Ok(Self {
            issuer: Arc::new(issuer.map_err(|error| error.to_string())?),
            certificate,
        })
    }

    pub fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// Issues a server certificate that expires with this CA. Its key never leaves this process.
    pub fn issue(&self, names: &[String]) -> Result<ServerIdentity, TlsError> {
        let expires = self.certificate.expires;
        let mut params = params(SERVICE_NAME, names.into(), expires)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = Arc::new(CertifiedKey::from_der(chain, key.into(), &provider())?);
        Ok(ServerIdentity { key, expires })
    }
}

fn params(name: &str, names: Vec<String>, expires: i64) -> Result<CertificateParams, rcgen::Error> {
    let time = |second| OffsetDateTime::from_unix_timestamp(second).map_err(|_| rcgen::Error::Time);
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (time(now() - BACKDATE_SECONDS)?, time(expires)?);
    Ok(params)
}

/// Generates a P-256 key. The default, P-384, makes each handshake several times as expensive, and
/// a new leader does one with every worker within seconds while it has its Lease to renew.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pem_has_lines_of_64_characters_that_end_in_lf() {
        let certificate = Ca::new(Duration::from_hours(1)).unwrap().certificate;
        let pem = certificate.pem();
        assert!(pem.starts_with("-----BEGIN CERTIFICATE-----\n"), "{pem:?}");
        assert!(pem.ends_with("\n-----END CERTIFICATE-----\n"), "{pem:?}");
        assert_eq!(pem.split('\n').map(str::len).max(), Some(64));
        assert_eq!(
            Certificate::parse_pem(pem.as_bytes()),
            Ok(vec![certificate])
        );
    }
}
