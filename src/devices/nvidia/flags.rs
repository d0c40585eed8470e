//! The flags for NVIDIA GPUs, and how they and the config set up the monitor.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    cdi,
    config::{self, NvidiaConfig},
    health,
    monitor::{MonitorSettings, ProbeMode},
    nvml,
};
use crate::files::root::Root;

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

impl NvidiaFlags {
    fn source(&self, host_root: &Path, config: &NvidiaConfig) -> nvml::HelperSource {
        if let Some(socket) = &self.nvml_socket {
            nvml::HelperSource::Socket(socket.clone())
        } else if self.config.gpu_operator && self.nvml_library.is_none() {
            nvml::HelperSource::Socket(nvml::default_socket(host_root))
        } else {
            nvml::HelperSource::Child(nvml::Library {
                nvml_library: self.nvml_library.clone(),
                driver_root: Some(cdi::driver_root(&Root(host_root.to_owned()), config).0),
            })
        }
    }

    pub fn settings(&self, host_root: &Path, config: &NvidiaConfig) -> MonitorSettings {
        MonitorSettings {
            nvml: self.source(host_root, config),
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
