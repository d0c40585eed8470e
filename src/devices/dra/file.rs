//! The record of prepared claims on disk, and its lock.
//!
//! The file is the only copy. Whoever prepares a claim or moves a GPU holds the lock from reading
//! it until the decision is saved, so neither can miss the other. Workers that overlap share it too.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::claims::PreparedClaims;
use crate::files::{blocking::DEADLINE, state::StateFile};

const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct ClaimsFile(PathBuf);

/// Dropping it releases the lock.
pub struct LockedClaims {
    pub claims: PreparedClaims,
    store: StateFile<PreparedClaims>,
    _lock: File,
}

impl ClaimsFile {
    pub fn new(state_dir: &Path, provider: &str) -> Self {
        Self(state_dir.join(provider).join("claims.json"))
    }

    /// Whether DRA has ever been on on this node.
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub async fn lock(&self) -> Result<LockedClaims, String> {
        let lock = timeout(DEADLINE, self.lock_folder()).await;
        let lock = lock.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let lock = lock.map_err(|cause| format!("cannot lock {}: {cause}", self.0.display()))?;
        let (mut store, claims) = StateFile::open(self.0.clone()).await;
        if let Some(error) = store.take_load_error() {
            warn!("{error}; no GPU counts as free until the kubelet has listed its claims");
        }
        Ok(LockedClaims {
            claims,
            store,
            _lock: lock,
        })
    }

    /// The lock is on the folder, since each save replaces the file.
    async fn lock_folder(&self) -> io::Result<File> {
        let path = self.0.parent().unwrap_or(&self.0);
        fs::create_dir_all(path)?;
        let folder = File::open(path)?;
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::WouldBlock) => sleep(LOCK_RETRY).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

impl LockedClaims {
    pub async fn save(&mut self) -> Result<(), String> {
        match self.store.save(self.claims.clone()).await.pop() {
            Some(cause) => Err(format!("cannot record the node's claims: {cause}")),
            None => Ok(()),
        }
    }
}
