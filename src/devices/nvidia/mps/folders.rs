//! What MPS daemons, their clients and the worker share on the host.
//!
//! Clients have `shm` and `pipe` mounted, so neither is ever removed or mounted afresh.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{XattrFlags, setxattr},
    mount::{MountFlags, mount},
};
use tracing::warn;

use super::DaemonError;
use crate::{
    devices::nvidia::config::NvidiaConfig,
    files::{read::open_file, root::Root},
};

/// A log that has grown past this is emptied, since `/run` is memory.
const MAX_LOG_BYTES: u64 = 4 << 20;
const CONTAINER_LABEL: &[u8] = b"system_u:object_r:container_file_t:s0";

/// The folders of one resource, as this process sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MpsFolders {
    shm: PathBuf,
    own: PathBuf,
}

impl MpsFolders {
    pub fn new(host_root: &Path, config: &NvidiaConfig, resource: &str) -> Self {
        let root = Root(host_root.to_owned()).locate(config.mps_root());
        Self {
            shm: root.join("shm"),
            own: root.join(resource),
        }
    }

    pub fn pipe(&self) -> PathBuf {
        self.own.join("pipe")
    }

    pub fn log(&self) -> PathBuf {
        self.own.join("log")
    }

    /// Makes the folders, which are this process's alone for as long as it holds the result.
    pub fn claim(&self) -> Result<File, DaemonError> {
        for folder in [self.pipe(), self.log(), self.shm.clone()] {
            fs::create_dir_all(&folder).map_err(at(&folder))?;
        }
        if Path::new("/sys/fs/selinux/enforce").exists()
            && let Err(error) = setxattr(
                self.pipe(),
                "security.selinux",
                CONTAINER_LABEL,
                XattrFlags::empty(),
            )
        {
            warn!(
                "SELinux may keep clients from {:?}: cannot label it: {error}",
                self.pipe()
            );
        }
        let claim = File::open(&self.own).map_err(at(&self.own))?;
        match claim.try_lock() {
            Ok(()) => Ok(claim),
            Err(TryLockError::WouldBlock) => Err(DaemonError::Taken(self.pipe())),
            Err(TryLockError::Error(error)) => Err(at(&self.own)(error)),
        }
    }

    /// Gives `shm` a tmpfs of its own, so that clients cannot fill the host's `/run`. The pod has
    /// that folder at `/dev/shm` too, where the new mount arrives by propagation.
    pub fn share_memory(&self) -> Result<(), DaemonError> {
        let identity = |path: &Path| {
            fs::metadata(path)
                .map(|it| (it.dev(), it.ino()))
                .map_err(at(path))
        };
        if identity(&self.shm)?.0 == identity(&self.shm.join(".."))?.0 {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount("shm", &self.shm, "tmpfs", flags, c"size=50%")
                .map_err(|cause| DaemonError::Mount(self.shm.clone(), cause.into()))?;
        }
        if identity(&self.shm)? != identity(Path::new("/dev/shm"))? {
            return Err(DaemonError::Unshared(self.shm.clone()));
        }
        Ok(())
    }

    /// Removes the sockets and locks of a daemon that was killed.
    pub fn clear_pipes(&self) {
        for entry in fs::read_dir(self.pipe()).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path());
        }
    }

    pub fn trim_logs(&self) {
        for log in ["control.log", "server.log"].map(|name| self.log().join(name)) {
            if log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
                let _ = File::create(log);
            }
        }
    }

    /// Marks the daemon as serving until the returned file is dropped. The mark is a file lock,
    /// which is released however the process ends.
    pub fn mark_serving(&self) -> Result<File, DaemonError> {
        // The worker tries the lock, so the file gets its name only once it is locked.
        let (draft, mark) = (self.own.join(".starting"), self.mark());
        let make = || {
            let file = File::create(&draft)?;
            file.try_lock()?;
            fs::rename(&draft, &mark).map(|()| file)
        };
        make().map_err(at(&mark))
    }

    pub fn is_serving(&self) -> bool {
        let mark = open_file(&self.mark());
        mark.is_ok_and(|mark| matches!(mark.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn mark(&self) -> PathBuf {
        self.own.join(".serving")
    }
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> DaemonError {
    let path = path.to_owned();
    |cause| DaemonError::File(path, cause)
}
