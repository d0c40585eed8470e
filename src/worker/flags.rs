//! The worker's flags, and the paths that follow from them.

use std::path::{Path, PathBuf};

use super::{discovery::Host, reporter::MasterFlags, topology};
use crate::{
    devices::{WorkerMode, WorkerProviders},
    features::names,
    files::{
        config::ConfigSource,
        root::{HostRootError, check_host_root},
        state::STATE_DIR,
    },
    gocompat::duration::GoDuration,
    ops::listener::ListenAddress,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-worker.conf";
const FEATURES_DIR: &str = "etc/kubernetes/node-feature-discovery/features.d";
const KUBELET_DIR: &str = "var/lib/kubelet";

/// Which machine to look at, and how. The offline commands take these too.
#[derive(Debug, clap::Args)]
pub struct HostFlags {
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// Folder of feature files [default: NFD's features.d, under --host-root]
    #[arg(long, value_name = "DIR")]
    features_dir: Option<PathBuf>,
    /// A further folder of custom rules, such as mounted ConfigMaps, which run after the host's custom.d
    #[arg(long, value_name = "DIR")]
    extra_custom_dir: Option<PathBuf>,
    /// The worker's config file [default: NFD's nfd-worker.conf, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl HostFlags {
    pub fn config(&self) -> ConfigSource {
        ConfigSource::new(self.config.clone(), DEFAULT_CONFIG)
    }

    pub fn host(&self, node_name: String) -> Result<Host, HostRootError> {
        check_host_root(&self.host_root)?;
        let features_dir = self.or_on_host(self.features_dir.as_deref(), FEATURES_DIR);
        Ok(Host {
            root: self.host_root.clone(),
            features_dir,
            extra_custom_dir: self.extra_custom_dir.clone(),
            node_name,
        })
    }

    fn or_on_host(&self, given: Option<&Path>, default: &str) -> PathBuf {
        given.map_or_else(|| self.host_root.join(default), Path::to_owned)
    }
}

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub(super) master_flags: MasterFlags,
    /// The Node that this worker reports for; NODE_NAME sets it too
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    pub(super) node_name: String,
    #[command(flatten)]
    pub(super) host: HostFlags,
    /// Where last good values are kept, in a folder for each node [default: /var/lib/nodemark, under --host-root]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The kubelet's folder, which holds its sockets [default: /var/lib/kubelet, under --host-root]
    #[arg(long, value_name = "DIR")]
    kubelet_dir: Option<PathBuf>,
    /// The kubelet's folder for device plugins, which its --root-dir does not move [default: device-plugins in --kubelet-dir]
    #[arg(long, value_name = "DIR")]
    device_plugin_dir: Option<PathBuf>,
    /// Where /healthz, /readyz and /metrics are served [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    pub(super) http_listen: Option<ListenAddress>,
    #[command(flatten)]
    pub(super) providers: WorkerProviders,
    #[command(flatten)]
    pub(super) topology: topology::TopologyFlags,
    /// Report as usual, but offer the kubelet nothing, and write only to --state-dir
    #[arg(long)]
    pub(super) shadow: bool,
    /// Report once, and exit when the master has accepted the report
    #[arg(long)]
    pub(super) oneshot: bool,
    /// How long --oneshot goes on trying
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    pub(super) oneshot_timeout: GoDuration,
}

impl Options {
    pub(super) fn worker_mode(&self) -> WorkerMode {
        match (self.oneshot, self.shadow) {
            (true, _) => WorkerMode::Once,
            (false, true) => WorkerMode::Shadow,
            (false, false) => WorkerMode::Serve,
        }
    }

    /// This node's folder.
    pub(super) fn state_dir(&self) -> PathBuf {
        let all = self.host.or_on_host(self.state_dir.as_deref(), STATE_DIR);
        all.join(&self.node_name)
    }

    pub(super) fn kubelet_dir(&self) -> PathBuf {
        self.host
            .or_on_host(self.kubelet_dir.as_deref(), KUBELET_DIR)
    }

    pub(super) fn device_plugin_dir(&self) -> PathBuf {
        (self.device_plugin_dir.clone())
            .unwrap_or_else(|| self.kubelet_dir().join("device-plugins"))
    }
}
