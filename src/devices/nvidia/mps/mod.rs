//! `nodemark mps`: a control daemon for each resource that MPS shares.
//!
//! Clients end with their daemon. So this is a pod of its own, which a worker's rollout leaves
//! alone, and it ends a daemon only if that resource's settings have changed.

mod folders;
mod programs;
mod spec;
mod supervisor;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span, info, warn};

use self::{
    folders::Folders,
    spec::{DaemonSpec, daemon_specs},
    supervisor::supervise,
};
use super::{
    choice,
    config::{self, NvidiaConfig},
    inventory::Inventory,
    monitor,
    nvml::{HelperSource, Library},
    observed::Gpus,
};
use crate::{
    files::{
        config::Live,
        root::{HostRootError, check_host_root},
        saved_config,
        state::STATE_DIR,
    },
    ops::VERSION,
    rules::names,
};

/// How often NVML is asked which GPUs there are, and how often until it has answered.
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
const FIRST_SCAN_INTERVAL: Duration = Duration::from_secs(3);
/// Each scan of a driver that hangs can leave a process behind, so after a slow scan the next one
/// waits long.
const SLOW_SCAN: Duration = Duration::from_secs(7);
const SLOW_SCAN_INTERVAL: Duration = Duration::from_mins(5);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Node that this runs on; NODE_NAME sets it too
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    node_name: String,
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// The worker's, which says which named config applies [default: /var/lib/nodemark, under --host-root]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// NVML's library, in place of the one on the loader's path
    #[arg(long, value_name = "FILE")]
    nvml_library: Option<PathBuf>,
    #[command(flatten)]
    config: config::Flags,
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
    #[error("another MPS daemon has {0:?}")]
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
pub fn unready(host_root: &Path, config: &NvidiaConfig, resource: &str) -> Option<String> {
    let is_serving = Folders::new(host_root, config, resource).is_serving();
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
    let chosen = choice::follow_saved(state_dir.clone()).await;
    // The worker saves it, and this pod only reads the state folder.
    let (_, stored) = saved_config::open(&state_dir, config::SAVED_NAME).await;
    let name = chosen.borrow().clone();
    let first = config::load_or_last_good(&options.config, name.as_deref(), stored.as_ref())?;
    info!(version = VERSION, node = options.node_name, "starting");

    let mut daemons = Daemons {
        host_root,
        nvml: monitor::MonitorSettings {
            nvml: HelperSource::Child(Library {
                nvml_library: options.nvml_library,
                driver_root: None,
            }),
            ..monitor::MonitorSettings::default()
        },
        state_dir,
        known: Arc::default(),
        inventory: None,
        running: BTreeMap::new(),
    };
    let configs = config::follow(options.config, first, chosen);
    stop.run_until_cancelled(daemons.follow(configs)).await;
    daemons.end(|_, _| true).await;
    Ok(())
}

struct Daemons {
    host_root: PathBuf,
    nvml: monitor::MonitorSettings,
    state_dir: PathBuf,
    /// Includes GPUs that no longer answer, so that the others fall into the same resources as in
    /// the worker.
    known: Arc<Inventory>,
    /// NVML's last answer. A daemon is not ended because NVML stops answering.
    inventory: Option<Arc<Inventory>>,
    /// By resource.
    running: BTreeMap<String, RunningDaemon>,
}

struct RunningDaemon {
    spec: DaemonSpec,
    stop: CancellationToken,
    supervisor: JoinHandle<()>,
}

impl Daemons {
    async fn follow(&mut self, mut configs: watch::Receiver<Live<NvidiaConfig>>) {
        let mut config_changed = true;
        loop {
            let config = configs.borrow_and_update().value.clone();
            let began = Instant::now();
            if config.sharing.is_mps() {
                self.read_gpus(config_changed).await;
            }
            let pause = match self.inventory {
                _ if began.elapsed() > SLOW_SCAN => SLOW_SCAN_INTERVAL,
                Some(_) => SCAN_INTERVAL,
                None => FIRST_SCAN_INTERVAL,
            };
            self.apply(&config).await;
            if config_changed && self.running.is_empty() {
                info!("idle: MPS shares no GPU of this node");
            }
            config_changed = tokio::select! {
                Ok(()) = configs.changed() => true,
                () = sleep(pause) => false,
            };
        }
    }

    async fn read_gpus(&mut self, logs_errors: bool) {
        // Until a daemon keeps the GPUs awake, opening NVML starts each of them, which is slow.
        let observed = if self.inventory.is_none() {
            monitor::once_with_longest_timeout(self.host_root.clone(), &self.nvml).await
        } else {
            monitor::once(self.host_root.clone(), &self.nvml).await
        };
        let inventory = match observed.gpus {
            Gpus::Found(inventory) => inventory,
            Gpus::Unknown(reason) if logs_errors => return warn!("waiting for NVML: {reason}"),
            Gpus::Unknown(_) | Gpus::Absent => return,
        };
        let workers = monitor::saved_inventory(&self.state_dir).await;
        let has_all =
            |wider: &Inventory| (inventory.gpus.iter()).all(|it| wider.gpu(&it.uuid).is_some());
        if has_all(&workers) {
            self.known = Arc::new(workers);
        } else if observed.gap.is_none() || !has_all(&self.known) {
            self.known = inventory.clone();
        }
        self.inventory = Some(inventory);
    }

    async fn apply(&mut self, config: &NvidiaConfig) {
        let inventory = self.inventory.clone().unwrap_or_default();
        let mut wanted = daemon_specs(&self.host_root, &self.known, config);
        // All that must go goes first, since a GPU may pass from one resource to another.
        self.end(|resource, spec| {
            // The loss of one GPU must not end the clients of the others.
            let is_unchanged = |wanted: &DaemonSpec| {
                wanted.among(&inventory) == *spec
                    || (spec.covers(wanted, &inventory) && spec.folders.is_serving())
            };
            !wanted.get(resource).is_some_and(is_unchanged)
        })
        .await;
        wanted.retain(|_, spec| {
            *spec = spec.among(&inventory);
            spec.uuids().next().is_some()
        });
        for (resource, spec) in wanted {
            self.running.entry(resource).or_insert_with_key(|resource| {
                let stop = CancellationToken::new();
                let work = supervise(spec.clone(), stop.clone());
                let supervisor = tokio::spawn(work.instrument(error_span!("mps", resource)));
                RunningDaemon {
                    spec,
                    stop,
                    supervisor,
                }
            });
        }
    }

    /// Ends those that `ends` picks, and waits for them. It may be cancelled, and called again.
    async fn end(&mut self, ends: impl Fn(&str, &DaemonSpec) -> bool) {
        let mut ending = Vec::new();
        for (resource, running) in &self.running {
            if ends(resource, &running.spec) {
                running.stop.cancel();
                ending.push(resource.clone());
            }
        }
        for resource in ending {
            if let Some(running) = self.running.get_mut(&resource) {
                let _ = (&mut running.supervisor).await;
            }
            self.running.remove(&resource);
        }
    }
}
