//! The master's certificate: issued by a CA that the masters keep in a Secret, or read from the
//! user's files. It is replaced while the master runs, which only new connections notice.

mod files;
mod issued;
mod keyring;
mod rotation;
mod store;
mod x509;

use std::{path::PathBuf, sync::Arc, time::Duration};

use kube::Client;
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::{
    files::FileCertificate, issued::IssuedCertificate, store::CaStore, x509::ServerIdentity,
};
use crate::{
    api::{
        cluster::CallError,
        dial::{CA_OBJECT, SERVICE_NAME},
    },
    gocompat::duration::GoDuration,
};

/// How often the Secret and the ConfigMap are read. The master's RBAC role does not allow a watch.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// The flags that choose the master's certificate.
#[derive(Clone, Debug, clap::Args)]
pub struct TlsFlags {
    /// The Service that the master's own certificate names
    #[arg(long, value_name = "NAME", default_value = SERVICE_NAME)]
    service_name: String,
    /// How long each new CA is valid; it is replaced after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = parse_period)]
    ca_lifetime: Duration,
    /// How long a new CA is published before its use, and an old one after
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_period)]
    ca_overlap: Duration,
    /// Serve this PEM certificate chain instead of issuing one; reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The PEM key of --tls-cert-file
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_key_file: Option<PathBuf>,
    /// The CA of --tls-cert-file, to publish in ConfigMap nodemark-ca
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_ca_file: Option<PathBuf>,
}

impl TlsFlags {
    /// Returns how often to poll the CA, which is often enough for every step of a rotation to fit
    /// in one overlap.
    pub fn poll_interval(&self) -> Duration {
        POLL_INTERVAL.min(self.ca_overlap / 8)
    }
}

/// Returns the CAs that clients should trust, as PEM. The result is empty if none is published.
pub async fn published_bundle(client: &Client, namespace: &str) -> Result<String, TlsError> {
    let published = CaStore::new(client, namespace).published().await?;
    Ok(keyring::bundle(&published))
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let period = text.parse().ok().and_then(GoDuration::positive);
    period
        .filter(|period| period.as_secs() >= 1)
        .ok_or("give a duration of a second or more, such as 10m or 720h")
}

/// Why a certificate could not be set up or renewed.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(
        "cannot {action} {CA_OBJECT} in namespace {namespace} ({cause}); apply deploy/rbac, and check --namespace"
    )]
    Cluster {
        action: &'static str,
        namespace: String,
        cause: CallError,
    },
    #[error(
        "Secret {CA_OBJECT} is not a usable CA ({0}); restore it, or delete it to have a new one made"
    )]
    Secret(#[from] keyring::KeyringError),
    #[error("the CA in Secret {CA_OBJECT} has expired, or is not valid yet; replace or delete it")]
    CaNotValid,
    #[error("--ca-lifetime must be at least four times --ca-overlap, or a CA would expire in use")]
    LifetimeTooShort,
    #[error("cannot use {} ({cause}); give a PEM file", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot issue a certificate ({0}); check --service-name")]
    Issue(#[from] rcgen::Error),
    #[error("cannot serve the certificate ({0}); check that it and its key belong together")]
    Serve(#[from] rustls::Error),
}

/// Gives each new connection the current certificate.
#[derive(Debug)]
struct CertificateResolver(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

/// Where the certificate comes from.
enum CertificateSource {
    Issued(Box<IssuedCertificate>),
    Files(Box<FileCertificate>),
}

impl CertificateSource {
    fn identity(&self) -> &ServerIdentity {
        match self {
            Self::Issued(issued) => &issued.identity,
            Self::Files(files) => &files.identity,
        }
    }

    async fn wait_and_refresh(&mut self, is_leader: &impl Fn() -> bool) -> Result<(), TlsError> {
        match self {
            Self::Issued(issued) => issued.wait_and_refresh(is_leader).await,
            Self::Files(files) => files.wait_and_refresh(is_leader).await,
        }
    }
}

/// The master's TLS configuration, and the source that keeps its certificate current.
pub struct Certificates {
    config: Arc<ServerConfig>,
    resolver: Arc<CertificateResolver>,
    source: CertificateSource,
}

impl Certificates {
    /// Sets up the certificate, and publishes its CA for workers and admins.
    pub async fn load(
        client: &Client,
        namespace: &str,
        flags: &TlsFlags,
    ) -> Result<Self, TlsError> {
        let ca_store = CaStore::new(client, namespace);
        let source = match flags.tls_cert_file.clone().zip(flags.tls_key_file.clone()) {
            Some((chain, key)) => {
                let files = FileCertificate::load(ca_store, chain, key, flags);
                CertificateSource::Files(Box::new(files.await?))
            }
            None => {
                CertificateSource::Issued(Box::new(IssuedCertificate::load(ca_store, flags).await?))
            }
        };
        let resolver = Arc::new(CertificateResolver(source.identity().key.clone().into()));
        let mut config = ServerConfig::builder_with_provider(x509::provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(resolver.clone());
        config.alpn_protocols = vec![b"h2".into()];
        // No client of ours resumes a session.
        config.send_tls13_tickets = 0;
        Ok(Self {
            config: Arc::new(config),
            resolver,
            source,
        })
    }

    /// Spawns a task that keeps the certificate current and the gauge `expiry` at its expiry time,
    /// and returns the TLS configuration. The task writes to the cluster only while `is_leader`
    /// returns true. After any error, the last good certificate stays in use.
    pub fn spawn_refresh(
        mut self,
        tasks: &mut JoinSet<()>,
        is_leader: impl Fn() -> bool + Send + Sync + 'static,
        expiry: Gauge,
    ) -> Arc<ServerConfig> {
        expiry.set(self.source.identity().expires);
        let config = self.config.clone();
        tasks.spawn(async move {
            let mut last_error = None;
            loop {
                let refreshed = self.source.wait_and_refresh(&is_leader).await;
                let error = refreshed.err().map(|error| error.to_string());
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    warn!("{error}; the certificate in use stays");
                }
                last_error = error;

                let identity = self.source.identity();
                if identity.key.cert != self.resolver.0.read().cert {
                    *self.resolver.0.write() = identity.key.clone();
                    expiry.set(identity.expires);
                    let expires =
                        jiff::Timestamp::from_second(identity.expires).unwrap_or_default();
                    info!(%expires, "serving a new certificate");
                }
            }
        });
        config
    }
}
