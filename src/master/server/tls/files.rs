//! A certificate from the user's files.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tokio::time::timeout;

use super::{
    TlsError, TlsFlags,
    objects::Objects,
    x509::{Certificate, Identity},
};
use crate::{
    files::{read::read_file, watch::Watch},
    text,
};

/// As much as a ConfigMap holds.
const MAX_FILE_BYTES: usize = 1 << 20;

pub struct Files {
    pub identity: Identity,
    objects: Objects,
    chain: PathBuf,
    key: PathBuf,
    ca: Option<PathBuf>,
    watch: Watch,
    interval: Duration,
}

impl Files {
    pub async fn load(
        objects: Objects,
        chain: PathBuf,
        key: PathBuf,
        flags: &TlsFlags,
    ) -> Result<Self, TlsError> {
        let ca = flags.tls_ca_file.clone();
        let watch = Watch::new([chain.clone(), key.clone()].into_iter().chain(ca.clone()));
        let identity = read_identity(&chain, &key)?;
        if let Some(ca) = &ca {
            objects.add(&read(ca, Certificate::all_in)?).await?;
        }
        Ok(Self {
            identity,
            objects,
            chain,
            key,
            ca,
            watch,
            interval: flags.poll_interval(),
        })
    }

    /// Waits until a file changes or it is time, and then looks at the files and the ConfigMap once.
    pub async fn next_look(&mut self, leads: &impl Fn() -> bool) -> Result<(), TlsError> {
        let _ = timeout(self.interval, self.watch.changed()).await;
        let identity = read_identity(&self.chain, &self.key);
        let trusted = (self.ca.as_ref()).map(|ca| read(ca, Certificate::all_in));
        // Half a chain, or half a bundle, can look whole.
        let mut paths = [&self.chain, &self.key].into_iter().chain(&self.ca);
        if paths.any(|path| self.watch.is_unsettled(path)) {
            return Ok(());
        }
        let loaded = identity.map(|identity| self.identity = identity);
        if let Some(trusted) = trusted.transpose()?
            && leads()
            && self.objects.published().await? != trusted
            && leads()
        {
            self.objects.publish(&trusted).await?;
        }
        loaded
    }
}

fn read_identity(chain: &Path, key: &Path) -> Result<Identity, TlsError> {
    let parse_key = |pem: &[u8]| {
        // The parser's own message may quote the key.
        PrivateKeyDer::from_pem_slice(pem).map_err(|_| "it holds no private key".to_owned())
    };
    Identity::new(read(chain, Certificate::all_in)?, read(key, parse_key)?)
}

fn read<T>(path: &Path, parse: impl Fn(&[u8]) -> Result<T, String>) -> Result<T, TlsError> {
    let bytes = read_file(path, MAX_FILE_BYTES).map_err(|error| text::causes(&error));
    let parsed = bytes.and_then(|bytes| parse(&bytes));
    parsed.map_err(|cause| TlsError::File {
        path: path.into(),
        cause,
    })
}
