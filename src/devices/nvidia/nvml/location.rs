//! Where NVML is, and where its helper.

use std::path::{Path, PathBuf};

use crate::files::{dir::Dir, root::Root};

const LIBRARY: &str = "libnvidia-ml.so.1";
const FOLDERS: [&str; 6] = [
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
];
const SOCKET: &str = "/run/nodemark/nvml.sock";

/// The helper's flags.
#[derive(Debug, clap::Args)]
pub struct HelperFlags {
    /// Serve workers on this socket [default with --gpu-operator: /run/nodemark/nvml.sock, under --host-root]
    #[arg(long, value_name = "FILE")]
    nvml_socket: Option<PathBuf>,
    /// Load NVML only while the GPU Operator has a driver ready, and from that driver's root
    #[arg(long)]
    pub(super) gpu_operator: bool,
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub(super) host_root: PathBuf,
    #[command(flatten)]
    pub(super) library: Library,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
#[group(skip)]
pub struct Library {
    /// The library to load, in place of looking for one
    #[arg(long, value_name = "FILE")]
    pub nvml_library: Option<PathBuf>,
    /// Where the driver's files are, to be searched ahead of the loader's path
    #[arg(long, value_name = "DIR")]
    pub driver_root: Option<PathBuf>,
}

/// How the worker gets a helper.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HelperSource {
    Child(Library),
    /// One in another pod listens there.
    Socket(PathBuf),
}

/// Where worker and helper meet under the GPU Operator.
pub fn default_socket(host_root: &Path) -> PathBuf {
    Root(host_root.to_owned()).locate(SOCKET)
}

impl HelperFlags {
    /// `None` for a helper that is someone's child.
    pub(super) fn socket(&self) -> Option<PathBuf> {
        let default = || self.gpu_operator.then(|| default_socket(&self.host_root));
        self.nvml_socket.clone().or_else(default)
    }
}

impl Library {
    /// A bare name leaves the search to the loader.
    pub(super) fn file(&self) -> PathBuf {
        let root = self
            .driver_root
            .as_deref()
            .filter(|&root| root != Path::new("/"));
        // Debian reaches the library by absolute links, which must not lead out of the root.
        let within = |folder| Dir::root(root?).enter(&format!("{folder}/{LIBRARY}")).ok();
        let found = || FOLDERS.iter().find_map(within).map(|file| file.path());
        self.nvml_library
            .clone()
            .or_else(found)
            .unwrap_or_else(|| LIBRARY.into())
    }
}

impl HelperSource {
    pub fn names_a_library(&self) -> bool {
        matches!(self, Self::Child(library) if library.nvml_library.is_some())
    }
}

impl Default for HelperSource {
    fn default() -> Self {
        Self::Child(Library::default())
    }
}
