//! Where NVML is, and where its helper.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    devices::nvidia::cdi::{NVML_LIBRARY, find_nvml},
    files::root::Root,
};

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
    #[command(flatten)]
    pub(super) library: Library,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[expect(clippy::struct_field_names, reason = "a field has its flag's name")]
pub struct Library {
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub host_root: PathBuf,
    /// The library to load, in place of looking for one
    #[arg(long, value_name = "FILE")]
    pub nvml_library: Option<PathBuf>,
    /// Where the driver's files are, to be searched ahead of the loader's path
    #[arg(long, value_name = "DIR")]
    pub driver_root: Option<PathBuf>,
    /// Where the host has the driver's files, to be searched after --driver-root
    #[arg(long, value_name = "DIR", hide = true)]
    pub host_driver_root: Option<String>,
}

/// How the worker gets a helper.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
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
        let default = || {
            self.gpu_operator
                .then(|| default_socket(&self.library.host_root))
        };
        self.nvml_socket.clone().or_else(default)
    }
}

impl Library {
    /// The file to load, and the folders that were searched for it in vain. A bare name leaves the
    /// search to the loader. Only the helper calls this, since a driver's mount can hang.
    pub(super) fn find(&self) -> (PathBuf, Vec<PathBuf>) {
        if let Some(file) = &self.nvml_library {
            return (file.clone(), Vec::new());
        }
        let host = Root(self.host_root.clone());
        let on_host = self.host_driver_root.iter().map(|it| host.locate(it));
        let roots: Vec<_> = self.driver_root.iter().cloned().chain(on_host).collect();
        match roots.iter().find_map(|it| find_nvml(&Root(it.clone()))) {
            Some(file) => (file, Vec::new()),
            None => (NVML_LIBRARY.into(), roots),
        }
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
