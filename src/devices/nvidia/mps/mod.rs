//! `nodemark mps`: a control daemon for each resource that MPS shares.
//!
//! Clients end with their daemon. So this is a pod of its own, which a worker's rollout leaves
//! alone, and it ends a daemon only if that resource's settings have changed.

mod daemons;
mod folders;
mod programs;
mod spec;
mod supervisor;
#[cfg(test)]
mod tests;

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::Duration,
};

use tokio_util::sync::CancellationToken;
use tracing::info;

use self::{daemons::Daemons, folders::MpsFolders};
use super::{
    config::{self, NvidiaConfig},
    monitor,
    nvml::{HelperSource, Library},
};
use crate::{
    devices::admin_choices::ChoicesFile,
    features::names,
    files::{
        root::{HostRootError, check_host_root},
        saved_config,
        state::STATE_DIR,
    },
    ops::VERSION,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Node that this runs on; NODE_NAME sets it too
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    node_name: String,
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// The worker's --state-dir, where it saves which named config applies [default: /var/lib/nodemark, under --host-root]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// NVML's library, in place of the one on the loader's path
    #[arg(long, value_name = "FILE")]
    nvml_library: Option<PathBuf>,
    #[command(flatten)]
    config: config::ConfigFlags,
}

#[derive(Debug, thiserror::Error)]
pub enum MpsError {
    #[error(transparent)]
    NvidiaConfig(#[from] config::Error),
    #[error(transparent)]
    Host(#[from] HostRootError),
}

/// Why a daemon is not serving. Each deserves another try.
#[derive(Debug, thiserror::Error)]
enum DaemonError {
    #[error("cannot use {0:?}: {1}")]
    File(PathBuf, io::Error),
    #[error("another MPS daemon is using {0:?}")]
    Taken(PathBuf),
    #[error("cannot mount a tmpfs on {0:?}: {1}; the pod must be privileged")]
    Mount(PathBuf, io::Error),
    #[error(
        "/dev/shm is not {0:?}; mount that host folder there with HostToContainer propagation, and its parent with Bidirectional"
    )]
    Unshared(PathBuf),
    #[error("cannot run {0}: {1}; it must be on PATH")]
    Run(&'static str, io::Error),
    #[error("{0} gave no answer within {1:?}")]
    Overdue(&'static str, Duration),
    #[error("{0} failed ({1}): {2}")]
    Refused(&'static str, ExitStatus, String),
    #[error("the control daemon ended ({0})")]
    Ended(ExitStatus),
}

/// Why a container could not use `resource`, which MPS shares, right now. It blocks, briefly.
pub fn why_not_ready(host_root: &Path, config: &NvidiaConfig, resource: &str) -> Option<String> {
    let is_serving = MpsFolders::new(host_root, config, resource).is_serving();
    (!is_serving).then(|| {
        format!("no MPS daemon serves {resource}; see the log of `nodemark mps` on this node")
    })
}

/// Runs until `stop`. Only a bad start is an error.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), MpsError> {
    let Options { host_root, .. } = options;
    check_host_root(&host_root)?;
    let state_dir = options
        .state_dir
        .unwrap_or_else(|| host_root.join(STATE_DIR));
    let state_dir = state_dir.join(&options.node_name);
    let chosen = ChoicesFile::new(&state_dir, super::NAME)
        .follow_config_name()
        .await;
    // The worker saves the last good config. This pod only reads it.
    let (_, stored) = saved_config::open(&state_dir, config::SAVED_NAME).await;
    let name = chosen.borrow().clone();
    let first = config::load_or_last_good(&options.config, name.as_deref(), stored.as_ref())?;
    info!(version = VERSION, node = options.node_name, "starting");

    let nvml = monitor::MonitorSettings {
        nvml: HelperSource::Child(Library {
            nvml_library: options.nvml_library,
            ..Library::default()
        }),
        ..monitor::MonitorSettings::default()
    };
    let mut daemons = Daemons::new(host_root, nvml, state_dir);
    let configs = config::follow(options.config, first, chosen);
    stop.run_until_cancelled(daemons.follow(configs)).await;
    daemons.end(|_, _| true).await;
    Ok(())
}
