//! NVIDIA GPUs: their resources and their labels.
//!
//! The [`monitor`] reads the GPUs through [`nvml`]. From them and the [`config`], pure functions
//! compute the [`resources`] and the [`labels`]. The [`service`] keeps both current.

mod cdi;
mod command;
pub mod config;
mod facts;
mod flags;
mod gke;
mod health;
mod host_scan;
mod inventory;
mod labels;
mod monitor;
mod mps;
mod nvml;
mod observed;
mod operator;
mod plan;
mod prefer;
mod report;
mod resources;
#[cfg(test)]
mod samples;
mod service;
mod status;
mod vgpu;

use std::path::Path;

use jiff::Timestamp;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};

pub use self::command::NvidiaCommand;
use self::{
    facts::HostFacts, flags::NvidiaFlags, health::HealthPolicy, observed::GpuPresence,
    report::ReportedLabels,
};
use super::{
    admin_choices::ChoicesFile,
    provider::{DeviceFindings, Provider, ProviderContext, ProviderError, ProviderOutputs},
    status::{FaultStatus, GpuStatus},
};

pub const NAME: &str = "nvidia";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct NvidiaProvider {
    #[command(flatten)]
    flags: NvidiaFlags,
    #[arg(skip)]
    config_error: Gauge,
}

#[tonic::async_trait]
impl Provider for NvidiaProvider {
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError> {
        Ok(service::start(self.flags.clone(), context, self.config_error.clone()).await?)
    }

    fn register_metrics(&self, registry: &mut Registry) {
        let help = "1 while NVIDIA's config is bad, or the named one is missing";
        registry.register("nvidia_config_error", help, self.config_error.clone());
    }

    /// Uses the config of a Node that has no label to pick one.
    async fn scan(&self, host_root: &Path) -> Result<DeviceFindings, ProviderError> {
        let live = config::load(&self.flags.config, None)?;
        let settings = self.flags.settings(host_root, &live.value);
        let observed = monitor::once(host_root.to_owned(), &settings).await;
        let facts = match observed.gpus {
            GpuPresence::Found(_) => HostFacts::read(host_root, &live.value),
            GpuPresence::Absent | GpuPresence::Unknown(_) => HostFacts::default(),
        };
        let config = report::config_for_labels(&live, true);
        let mut findings =
            ReportedLabels::default().update(&observed, config, &facts, Timestamp::now());
        findings.warnings.extend(live.warnings);
        Ok(findings)
    }

    fn has_gpu_state(&self, state_dir: &Path) -> bool {
        monitor::has_state(state_dir)
    }

    /// A bad config is only a warning here, since admins run this when things are broken.
    async fn gpu_status(
        &self,
        host_root: &Path,
        state_dir: &Path,
    ) -> Result<GpuStatus, ProviderError> {
        let loaded = config::load(&self.flags.config, None);
        let warning = loaded.as_ref().err().map(ToString::to_string);
        let config = loaded.map(|live| live.value).unwrap_or_default();
        let settings = self.flags.settings(host_root, &config);
        let (mut observed, faults) = monitor::status(host_root.into(), state_dir, &settings).await;
        observed.warnings.extend(warning);
        let cordons = ChoicesFile::new(state_dir, NAME).read().await.cordons;
        Ok(status::gpu_status(
            observed,
            &faults,
            &cordons,
            &settings.health,
        )?)
    }

    async fn clear_faults(
        &self,
        host_root: &Path,
        state_dir: &Path,
        device: Option<&str>,
    ) -> Result<Option<Vec<FaultStatus>>, ProviderError> {
        let cleared = monitor::clear(host_root.into(), state_dir, device.map(Into::into)).await?;
        let policy = HealthPolicy::from_env();
        let describe = |fault| status::fault_status(&fault, &policy);
        Ok(cleared.map(|faults| faults.into_iter().map(describe).collect()))
    }
}
