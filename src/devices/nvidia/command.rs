//! The subcommands of `nodemark` that exist only for NVIDIA GPUs.

use tokio_util::sync::CancellationToken;

use super::{mps, nvml};
use crate::devices::provider::ProviderError;

#[derive(Debug, clap::Subcommand)]
pub enum NvidiaCommand {
    /// Keep NVIDIA's MPS control daemons running; this is a pod of its own
    Mps(mps::Options),
    /// Make the worker's calls into NVML; the worker starts this itself, except under the GPU Operator
    #[command(name = nvml::SUBCOMMAND)]
    NvmlHelper(nvml::HelperFlags),
}

impl NvidiaCommand {
    /// Runs the command to its end. `stop_signal` installs the handlers for SIGTERM and SIGINT. The
    /// NVML helper does not call it: it blocks this thread, so the handlers would never run.
    pub async fn run<E: Into<ProviderError>>(
        self,
        stop_signal: impl FnOnce() -> Result<CancellationToken, E>,
    ) -> Result<(), ProviderError> {
        match self {
            Self::Mps(options) => Ok(mps::run(options, stop_signal().map_err(Into::into)?).await?),
            Self::NvmlHelper(flags) => Ok(nvml::serve(flags)?),
        }
    }
}
