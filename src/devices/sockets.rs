//! A folder of Unix sockets for gRPC, such as those in which the kubelet finds its plugins.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};
use tonic::{
    service::Routes,
    transport::{self, Channel, Endpoint},
};
use tracing::info;

use crate::text::escape;

pub const KUBELET_SOCKET: &str = "kubelet.sock";
/// For each socket. The kubelet itself needs only one or two connections.
pub const MAX_CONNECTIONS: usize = 32;
const PREFIX: &str = "nodemark-";
/// The longest part of a resource's name in its socket's name. A socket's path holds 107 bytes, of
/// which the kubelet's own path for the folder leaves 75.
const MAX_STEM_BYTES: usize = 40;

/// Distinguishes a file from an earlier one with the same name, and perhaps the same inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId(u64, Option<SystemTime>);

impl From<Metadata> for FileId {
    fn from(file: Metadata) -> Self {
        Self(file.ino(), file.modified().ok())
    }
}

/// By name.
pub type Sockets = BTreeMap<String, FileId>;

#[derive(Clone)]
pub struct SocketDir(pub PathBuf);

impl SocketDir {
    /// Lists the sockets in the folder. A missing folder has none.
    pub fn sockets(&self) -> io::Result<Sockets> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Sockets::new()),
            entries => entries?,
        };
        let socket = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            let name = entry.file_name().into_string().ok()?;
            file.file_type().is_socket().then(|| (name, file.into()))
        };
        Ok(entries.flatten().filter_map(socket).collect())
    }

    /// No name is used twice, so a worker can neither take nor remove another's socket.
    pub fn listen(&self, resource: &str, suffix: &str) -> io::Result<(SocketFile, UnixListener)> {
        let name = format!("{}{:016x}{suffix}", stem(resource), fastrand::u64(..));
        let listener = UnixListener::bind(short_path(&self.open()?, &name))?;
        let path = self.0.join(&name);
        Ok((SocketFile { name, path }, listener))
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(short_path(&self.open()?, name)).await
    }

    pub async fn channel(self, name: &str) -> Result<Channel, transport::Error> {
        let name = name.to_owned();
        let connector = tower::service_fn(move |_| {
            let (folder, name) = (self.clone(), name.clone());
            async move { folder.connect(&name).await.map(TokioIo::new) }
        });
        Endpoint::from_static("http://localhost")
            .connect_with_connector(connector)
            .await
    }

    /// Removes the sockets of workers that were killed.
    pub async fn remove_dead_sockets(&self) {
        for name in self.sockets().unwrap_or_default().into_keys() {
            let is_dead = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
            if name.starts_with(PREFIX)
                && self.connect(&name).await.is_err_and(is_dead)
                && fs::remove_file(self.0.join(&name)).is_ok()
            {
                info!(socket = escape(&name), "removed a dead worker's socket");
            }
        }
    }

    fn open(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(&self.0, flags, Mode::empty())?)
    }
}

/// Answers the calls on one connection, until it ends.
pub async fn serve(stream: UnixStream, routes: Routes) {
    let builder = http2::Builder::new(TokioExecutor::new());
    // A connection's error is dropped, since each call on it has already been given that error.
    let _ = builder
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
        .await;
}

/// A short path to `name` in `folder`. A socket's address holds only 107 bytes, and the folder may
/// be mounted anywhere.
fn short_path(folder: &OwnedFd, name: &str) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name)
}

/// How the names of a resource's sockets start. Long names differ most at their ends.
fn stem(resource: &str) -> String {
    let start = resource.ceil_char_boundary(resource.len().saturating_sub(MAX_STEM_BYTES));
    format!("{PREFIX}{}-", resource[start..].replace('/', "_"))
}

/// Whether `socket` may be that of some other plugin for `resource`.
pub fn may_serve(socket: &str, resource: &str) -> bool {
    socket != KUBELET_SOCKET && (!socket.starts_with(PREFIX) || socket.starts_with(&stem(resource)))
}

/// It is removed when dropped.
pub struct SocketFile {
    pub name: String,
    path: PathBuf,
}

impl SocketFile {
    pub fn is_in_place(&self) -> bool {
        (self.path.symlink_metadata()).is_ok_and(|file| file.file_type().is_socket())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // It may be gone already. If removing it fails, the next worker removes it.
        let _ = fs::remove_file(&self.path);
    }
}
