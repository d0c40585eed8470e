//! NVIDIA GPUs: their resources and their labels.
//!
//! The [`monitor`] reads the GPUs through [`nvml`]. From them and the [`config`], pure functions
//! compute the [`resources`] or the [`dra`] devices, and the [`labels`]. The [`service`] keeps them current.

mod cdi;
mod command;
pub mod config;
mod dra;
mod facts;
mod flags;
mod gke;
mod health;
mod host_scan;
mod inventory;
mod labels;
mod metrics;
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
use prometheus_client::registry::Registry;

pub use self::{command::NvidiaCommand, health::HealthPolicy};
use self::{
    facts::HostFacts,
    flags::{NvidiaFlags, SavedSource},
    metrics::NvidiaMetrics,
    observed::GpuPresence,
    report::ReportedLabels,
};
#[cfg(any(test, fuzzing))]
pub use self::{facts::parse_mig_minors, health::log, vgpu::Vgpu};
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
    metrics: NvidiaMetrics,
}

#[tonic::async_trait]
impl Provider for NvidiaProvider {
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError> {
        Ok(service::start(self.flags.clone(), context, self.metrics.clone()).await?)
    }

    fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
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

    fn has_state(&self, state_dir: &Path) -> bool {
        monitor::has_state(state_dir)
    }

    /// A bad config is only a warning here, since admins run this when things are broken.
    async fn gpu_status(
        &self,
        host_root: &Path,
        state_dir: &Path,
    ) -> Result<GpuStatus, ProviderError> {
        let choices = ChoicesFile::new(state_dir, NAME).read().await;
        let loaded = config::load(&self.flags.config, choices.config_name());
        let warning = loaded.as_ref().err().map(ToString::to_string);
        let config = loaded.map(|live| live.value).unwrap_or_default();
        let mut settings = self.flags.settings(host_root, &config);
        // In the worker's pod, this command has its variables but not its flags.
        if !self.flags.locate_nvml()
            && let (_, Some(saved)) = SavedSource::open(state_dir).await
            && saved.host_root == host_root
        {
            settings.nvml = saved.source;
        }
        let (mut observed, faults, probes) =
            monitor::status(host_root.into(), state_dir, &settings).await;
        observed.warnings.extend(warning);
        Ok(status::gpu_status(
            observed,
            &faults,
            &probes,
            &choices.cordons,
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
