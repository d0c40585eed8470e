//! The fault file. Workers that overlap and `gpu clear` all write it, each under a lock.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::Faults;
use crate::files::{read::read_file, write::replace_file};

/// The format's version. Raise it when an older worker would misread the file. Adding a field does
/// not need that.
const VERSION: u32 = 1;
const MAX_BYTES: usize = 8 << 20;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_TRIES: u32 = 100;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
    #[error("{} is damaged: {}", .0.display(), .1)]
    Damaged(PathBuf, serde_json::Error),
    #[error("{} has version {}, and this nodemark reads version {VERSION}; upgrade it, or delete the file", .0.display(), .1)]
    Version(PathBuf, u32),
}

#[derive(Clone)]
pub struct FaultFile(PathBuf);

impl FaultFile {
    /// Each provider needs a `path` of its own, since only it knows what its codes mean.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Needs no lock, as the file is replaced in one step.
    pub fn read(&self) -> Result<Faults, Error> {
        #[derive(Deserialize)]
        struct Anything {}

        let bytes = match read_file(&self.0, MAX_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Faults::default()),
            bytes => bytes.map_err(|error| self.io(error))?,
        };
        let damaged = |error| Error::Damaged(self.0.clone(), error);
        match serde_json::from_slice::<Versioned<Anything>>(&bytes)
            .map_err(damaged)?
            .version
        {
            VERSION => serde_json::from_slice(&bytes).map_err(damaged),
            other => Err(Error::Version(self.0.clone(), other)),
        }
    }

    /// Replaces the content with what `change` makes of it. A damaged file is set aside, and
    /// `change` gets `None`. One of another version is left alone.
    pub fn update(&self, change: impl FnOnce(Option<&Faults>) -> Faults) -> Result<Faults, Error> {
        let _lock = self.lock().map_err(|error| self.io(error))?;
        let before = match self.read() {
            Err(Error::Damaged(..)) => {
                // Copied and not moved, since a reader would take a missing file to mean that there
                // are no faults.
                fs::copy(&self.0, self.damaged_copy()).map_err(|error| self.io(error))?;
                None
            }
            before => Some(before?),
        };
        let after = change(before.as_ref());
        if before.as_ref() != Some(&after) {
            self.write(&after).map_err(|error| self.io(error))?;
        }
        Ok(after)
    }

    /// The path to which a damaged file is copied.
    pub fn damaged_copy(&self) -> PathBuf {
        self.0.with_extension("damaged")
    }

    fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
        let lock = File::create(self.0.with_extension("lock"))?;
        for _ in 0..LOCK_TRIES {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_TIMEOUT / LOCK_TRIES),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other(format!(
            "another process has held its lock for {LOCK_TIMEOUT:?}"
        )))
    }

    fn write(&self, content: &Faults) -> io::Result<()> {
        let version = VERSION;
        replace_file(
            &self.0,
            &serde_json::to_vec_pretty(&Versioned { version, content })?,
        )
    }

    fn io(&self, error: io::Error) -> Error {
        Error::Io(self.0.clone(), error)
    }
}
