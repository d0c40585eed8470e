//! Reads and makes certificates. Times are Unix seconds.

use std::{sync::Arc, time::Duration};

use data_encoding::BASE64;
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

/// Certificates are dated back by this, for nodes whose clocks are behind.
pub const CLOCK_SLACK: i64 = 24 * 60 * 60;
/// As many as make a line of PEM.
const LINE_BYTES: usize = 48;

pub fn now() -> i64 {
    OffsetDateTime::now_utc().unix_timestamp()
}

/// Without key exchange by P-384, which rustls picks whenever a client has it. That would take half
/// of a master's time while its workers connect, and be stronger than the certificate's own key.
pub fn provider() -> CryptoProvider {
    let mut provider = dial::provider();
    (provider.kx_groups).retain(|group| group.name() != NamedGroup::secp384r1);
    provider
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: CertificateDer<'static>,
    public_key: Vec<u8>,
    pub starts: i64,
    pub expires: i64,
}

impl Certificate {
    /// At least one. Anything else in the text, such as a key, is left out.
    pub fn all_in(pem: &[u8]) -> Result<Vec<Self>, String> {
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
            starts: parsed.validity().not_before.timestamp(),
            expires: parsed.validity().not_after.timestamp(),
            der: der.clone(),
        })
    }

    pub fn is_valid(&self, now: i64) -> bool {
        (self.starts..self.expires).contains(&now)
    }

    pub fn pem(&self) -> String {
        let lines = self.der.chunks(LINE_BYTES).map(|line| BASE64.encode(line));
        let body = lines.collect::<Vec<_>>().join("\n");
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    }
}

/// A chain and its key.
pub struct Identity {
    pub key: Arc<CertifiedKey>,
    /// When the first of the chain does.
    pub expires: i64,
}

impl Identity {
    pub fn new(chain: Vec<Certificate>, key: PrivateKeyDer<'static>) -> Result<Self, TlsError> {
        let expires = chain.iter().map(|it| it.expires).min().unwrap_or_default();
        let chain = chain.into_iter().map(|it| it.der).collect();
        let key = Arc::new(CertifiedKey::from_der(chain, key, &provider())?);
        Ok(Self { key, expires })
    }
}

/// It has no `Debug`, so that its key stays out of logs.
#[derive(Clone)]
pub struct Ca {
    pub certificate: Certificate,
    issuer: Arc<Issuer<'static, KeyPair>>,
}

impl Ca {
    pub fn new(lifetime: Duration) -> Result<Self, rcgen::Error> {
        // Some clients try only the first CA of a name.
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

    /// Both are PEM.
    pub fn open(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let certificate = Certificate::all_in(certificate)?.swap_remove(0);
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

    /// A server's certificate that lasts as long as this CA. Its key never leaves this process.
    pub fn issue(&self, names: &[String]) -> Result<Identity, TlsError> {
        let expires = self.certificate.expires;
        let mut params = params(SERVICE_NAME, names.into(), expires)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = Arc::new(CertifiedKey::from_der(chain, key.into(), &provider())?);
        Ok(Identity { key, expires })
    }
}

fn params(name: &str, names: Vec<String>, expires: i64) -> Result<CertificateParams, rcgen::Error> {
    let time = |second| OffsetDateTime::from_unix_timestamp(second).map_err(|_| rcgen::Error::Time);
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (time(now() - CLOCK_SLACK)?, time(expires)?);
    Ok(params)
}

/// The default is P-384, which makes each handshake several times as dear. A new leader does one
/// with every worker within seconds, and has its Lease to renew meanwhile.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}
