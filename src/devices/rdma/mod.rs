//! The ports of InfiniBand and RoCE adapters: a feature set, and a fault when one fails.
//!
//! Other plugins hand these devices to pods, so nothing is offered to the kubelet.

mod history;
mod monitor;
mod report;
mod sysfs;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::history::PortHistory;
pub use self::sysfs::PortScan;
use super::{
    faults::{Fault, Faults},
    provider::{DeviceFindings, Provider, ProviderContext, ProviderError, ProviderOutputs},
    status::{FaultStatus, GpuStatus},
};
use crate::files::{blocking::run_to_end, state::StateFile};

pub const NAME: &str = "rdma";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct RdmaProvider {
    /// Whether an RDMA port that goes down, flaps or vanishes has a fault
    #[arg(long, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    rdma_health: bool,
}

#[tonic::async_trait]
impl Provider for RdmaProvider {
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError> {
        Ok(monitor::start(context.host_root, context.state_dir, self.rdma_health).await)
    }

    async fn scan(&self, host_root: &Path) -> Result<DeviceFindings, ProviderError> {
        let ports = PortScan::read(host_root).ports;
        let ports = ports.as_ref().map(Option::as_deref).map_err(String::as_str);
        Ok(report::findings(ports, &Faults::default()))
    }

    fn has_state(&self, state_dir: &Path) -> bool {
        monitor::history_file(state_dir).exists()
    }

    async fn gpu_status(&self, _: &Path, state_dir: &Path) -> Result<GpuStatus, ProviderError> {
        let mut status = GpuStatus::default();
        match monitor::fault_file(state_dir).read() {
            Ok(faults) => status.faults = faults.faults.iter().map(fault_status).collect(),
            Err(error) => status
                .warnings
                .push(format!("RDMA faults are unknown: {error}")),
        }
        Ok(status)
    }

    /// Clears only a port that is named, since that also says that it is no longer meant to be up.
    async fn clear_faults(
        &self,
        _: &Path,
        state_dir: &Path,
        device: Option<&str>,
    ) -> Result<Option<Vec<FaultStatus>>, ProviderError> {
        let (_, history) = StateFile::<PortHistory>::open(monitor::history_file(state_dir)).await;
        let Some(port) = device.filter(|port| history.has(port)).map(str::to_owned) else {
            return Ok(None);
        };
        let file = monitor::fault_file(state_dir);
        let clear = move || {
            let mut cleared = Vec::new();
            let updated = file.update(|faults| {
                let mut faults = faults.cloned().unwrap_or_default();
                cleared = faults.clear(Some(&port));
                faults
            });
            updated.map(|_| cleared)
        };
        Ok(Some(
            run_to_end(clear).await??.iter().map(fault_status).collect(),
        ))
    }
}

fn fault_status(fault: &Fault) -> FaultStatus {
    let (reason, cleared_by) = history::describe(fault);
    FaultStatus {
        repair: Some(report::REPAIR.name()),
        cleared_by: Some(cleared_by),
        ..FaultStatus::new(fault, reason.into())
    }
}
