//! The flags for NVIDIA GPUs, and how they and the config set up the monitor.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    config::{self, NvidiaConfig},
    health,
    monitor::{MonitorSettings, ProbeMode},
    nvml,
};
use crate::files::state::StateFile;

/// How often NVML is opened where there are only labels. It is GFD's own interval.
const LABELS_ONLY_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct NvidiaFlags {
    /// NVML's library [default: looked for in the driver's root, if the machine has an NVIDIA GPU]
    #[arg(long, value_name = "FILE")]
    nvml_library: Option<PathBuf>,
    /// Use the `nodemark nvml-helper` that listens on this socket, instead of starting one [default with --gpu-operator: /run/nodemark/nvml.sock, under --host-root]
    #[arg(long, value_name = "FILE", conflicts_with = "nvml_library")]
    nvml_socket: Option<PathBuf>,
    #[command(flatten)]
    pub config: config::ConfigFlags,
}

/// Where the worker finds NVML, for `nodemark gpu status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedSource {
    /// The worker's. Under another, the paths in `source` mean nothing.
    pub host_root: PathBuf,
    pub source: nvml::HelperSource,
}

impl SavedSource {
    pub async fn open(state_dir: &Path) -> (StateFile<Option<Self>>, Option<Self>) {
        StateFile::open(state_dir.join("nvidia/nvml.json")).await
    }
}

impl NvidiaFlags {
    fn source(&self, host_root: &Path, config: &NvidiaConfig) -> nvml::HelperSource {
        if let Some(socket) = &self.nvml_socket {
            nvml::HelperSource::Socket(socket.clone())
        } else if self.config.gpu_operator && self.nvml_library.is_none() {
            nvml::HelperSource::Socket(nvml::default_socket(host_root))
        } else {
            nvml::HelperSource::Child(nvml::Library {
                nvml_library: self.nvml_library.clone(),
                host_root: host_root.to_owned(),
                driver_root: Some(&config.flags.plugin.container_driver_root)
                    .filter(|it| !it.is_empty())
                    .map(PathBuf::from),
                host_driver_root: Some(config.driver_root().into()),
            })
        }
    }

    /// Whether a flag says where NVML is.
    pub fn locate_nvml(&self) -> bool {
        self.nvml_library.is_some()
            || self.nvml_socket.is_some()
            || self.config.gpu_operator
            || self.config.gke
    }

    pub fn settings(&self, host_root: &Path, config: &NvidiaConfig) -> MonitorSettings {
        MonitorSettings {
            nvml: self.source(host_root, config),
            is_released: false,
            health: health::HealthPolicy::from_env(),
            mode: if config.flags.labels_only {
                let interval = Some(LABELS_ONLY_INTERVAL);
                ProbeMode::LabelsOnly { interval }
            } else {
                ProbeMode::Watch
            },
        }
    }
}
