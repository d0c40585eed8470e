//! Serves a certificate from the user's files, and reloads it when they change.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tokio::time::timeout;

use super::{
    TlsError, TlsFlags,
    store::CaStore,
    x509::{Certificate, ServerIdentity},
};
use crate::{
    files::{read::read_file, watch::FileWatch},
    text,
};

/// The size limit of each file, which is that of a ConfigMap.
const MAX_FILE_BYTES: usize = 1 << 20;

/// The certificate from `--tls-cert-file`, and the files that it is reloaded from.
pub struct FileCertificate {
    pub identity: ServerIdentity,
    ca_store: CaStore,
    chain: PathBuf,
    key: PathBuf,
    ca: Option<PathBuf>,
    watch: FileWatch,
    interval: Duration,
}

impl FileCertificate {
    pub async fn load(
        ca_store: CaStore,
        chain: PathBuf,
        key: PathBuf,
        flags: &TlsFlags,
    ) -> Result<Self, TlsError> {
        let ca = flags.tls_ca_file.clone();
        let watch = FileWatch::new([chain.clone(), key.clone()].into_iter().chain(ca.clone()));
        let identity = read_identity(&chain, &key)?;
        if let Some(ca) = &ca {
            ca_store.add(&read(ca, Certificate::parse_pem)?).await?;
        }
        Ok(Self {
            identity,
            ca_store,
            chain,
            key,
            ca,
            watch,
            interval: flags.poll_interval(),
        })
    }

    /// Waits for a file to change or for the poll interval. Then it reloads the files and, on the
    /// leader, brings the published CAs up to date.
    pub async fn wait_and_refresh(
        &mut self,
        is_leader: &impl Fn() -> bool,
    ) -> Result<(), TlsError> {
        let _ = timeout(self.interval, self.watch.changed()).await;
        let identity = read_identity(&self.chain, &self.key);
        let trusted = (self.ca.as_ref()).map(|ca| read(ca, Certificate::parse_pem));
        // A chain or bundle that is only partly written can still parse, so skip this round while
        // any file is being written.
        let mut paths = [&self.chain, &self.key].into_iter().chain(&self.ca);
        if paths.any(|path| self.watch.is_unsettled(path)) {
            return Ok(());
        }
        let loaded = identity.map(|identity| self.identity = identity);
        if let Some(trusted) = trusted.transpose()?
            && is_leader()
            && self.ca_store.published().await? != trusted
            && is_leader()
        {
            self.ca_store.publish(&trusted).await?;
        }
        loaded
    }
}

fn read_identity(chain: &Path, key: &Path) -> Result<ServerIdentity, TlsError> {
    let parse_key = |pem: &[u8]| {
        // The parser's error is dropped, because it may quote the key.
        PrivateKeyDer::from_pem_slice(pem).map_err(|_| "it holds no private key".to_owned())
    };
    ServerIdentity::new(read(chain, Certificate::parse_pem)?, read(key, parse_key)?)
}

fn read<T>(path: &Path, parse: impl Fn(&[u8]) -> Result<T, String>) -> Result<T, TlsError> {
    let bytes = read_file(path, MAX_FILE_BYTES).map_err(|error| text::causes(&error));
    let parsed = bytes.and_then(|bytes| parse(&bytes));
    parsed.map_err(|cause| TlsError::File {
        path: path.into(),
        cause,
    })
}
