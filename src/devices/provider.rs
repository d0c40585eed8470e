//! The trait that every kind of device implements.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::{
    holders::AssignmentFeed,
    resource::Offer,
    status::{FaultStatus, GpuStatus},
};
use crate::{
    api::v1::{DeviceHealth, GpuList, NodeSettings},
    features::{Attributes, Features},
};

pub type ProviderError = Box<dyn std::error::Error + Send + Sync>;

/// One kind of device, such as one vendor's GPUs. The type that implements this also holds that
/// kind's flags, by deriving `clap::Args`.
///
/// A plain device plugin needs only [`Self::start`]. The rest is for devices that have faults.
#[tonic::async_trait]
pub trait Provider: std::fmt::Debug + Send + Sync {
    /// Follows the devices in tasks of its own, which end when the outputs are dropped. An error
    /// ends the worker, so it is for bad settings only, and never for hardware. So does the end of
    /// the task that sends `health`, since the last health would otherwise be served for good.
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError>;

    /// Called whether or not `--plugins` names this provider, so that every worker has the same metrics.
    fn register_metrics(&self, _registry: &mut Registry) {}

    /// Reads the devices once, with no saved state, for `nodemark features` and `nodemark labels`.
    async fn scan(&self, _host_root: &Path) -> Result<DeviceFindings, ProviderError> {
        Ok(DeviceFindings::default())
    }

    /// Whether a worker has saved anything about this provider's devices in `state_dir`.
    fn has_state(&self, _state_dir: &Path) -> bool {
        false
    }

    /// Probes the GPUs for `nodemark gpu status`. It writes nothing, and needs no running worker.
    async fn gpu_status(
        &self,
        _host_root: &Path,
        _state_dir: &Path,
    ) -> Result<GpuStatus, ProviderError> {
        Ok(GpuStatus::default())
    }

    /// Clears the faults of one device or of all, and returns them. `None` if `device` is not one
    /// of this provider's.
    async fn clear_faults(
        &self,
        _host_root: &Path,
        _state_dir: &Path,
        _device: Option<&str>,
    ) -> Result<Option<Vec<FaultStatus>>, ProviderError> {
        Ok(None)
    }
}

/// What the worker gives each provider.
#[derive(Clone)]
pub struct ProviderContext {
    pub node_name: String,
    pub host_root: PathBuf,
    pub kubelet_dir: PathBuf,
    /// This node's folder for saved state, which all providers share.
    pub state_dir: PathBuf,
    /// What the master says about the Node. `None` until it has said anything.
    pub node_settings: watch::Receiver<Option<NodeSettings>>,
    pub worker_mode: WorkerMode,
    /// Which pods have which devices.
    pub assignments: AssignmentFeed,
    /// Until when an admin wants the GPUs' driver closed, if one does.
    pub release: watch::Receiver<Option<Timestamp>>,
}

/// How the worker runs, which decides what a provider may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkerMode {
    /// Devices are offered to the kubelet.
    Serve,
    /// The offer is worked out but not served, and nothing is written for containers.
    Shadow,
    /// Only labels are needed, for one report.
    Once,
}

/// A channel whose value is `None` until there is a first result.
pub type Latest<T> = watch::Receiver<Option<T>>;

/// What a running provider produces. It leaves out the channels that it has no use for.
#[derive(Default)]
pub struct ProviderOutputs {
    /// For the kubelet.
    pub offer: Option<Offer>,
    /// For the report. The worker's first report waits for the first value.
    pub findings: Option<Latest<DeviceFindings>>,
    pub health: Option<Latest<DeviceHealth>>,
    pub gpu_list: Option<Latest<GpuList>>,
    /// The labels are unknown until the master has sent the Node's settings.
    pub awaits_settings: bool,
}

/// A provider's part of the worker's report.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceFindings {
    /// The provider's name, which `explain` gives as the source of the labels.
    pub provider: &'static str,
    pub features: Features,
    /// By their full keys.
    pub labels: Attributes,
    pub warnings: Vec<String>,
    pub replaces: Option<ReplacedFile>,
}

/// A file in `features.d` in which the vendor's own tool leaves the same labels. It is ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplacedFile {
    pub name: &'static str,
    /// What `explain` says of its labels.
    pub reason: &'static str,
}
