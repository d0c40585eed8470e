//! Starts and ends control daemons as the config and the GPUs change.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span, info, warn};

use super::{
    spec::{DaemonSpec, daemon_specs},
    supervisor::supervise,
};
use crate::{
    devices::{
        holders::{Routes, RoutesFile},
        nvidia::{
            NAME,
            config::NvidiaConfig,
            inventory::Inventory,
            monitor::{self, MonitorSettings},
            observed::GpuPresence,
        },
    },
    files::{config::LiveConfig, watch::FileWatch},
};

/// How often NVML is asked which GPUs there are, and how often until it has answered.
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
const FIRST_SCAN_INTERVAL: Duration = Duration::from_secs(3);
/// Each scan of a driver that hangs can leave a process behind, so after a slow scan the next one
/// waits long.
const SLOW_SCAN: Duration = Duration::from_secs(7);
const SLOW_SCAN_INTERVAL: Duration = Duration::from_mins(5);

pub struct Daemons {
    host_root: PathBuf,
    nvml: MonitorSettings,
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
    pub fn new(host_root: PathBuf, nvml: MonitorSettings, state_dir: PathBuf) -> Self {
        Self {
            host_root,
            nvml,
            state_dir,
            known: Arc::default(),
            inventory: None,
            running: BTreeMap::new(),
        }
    }

    pub async fn follow(&mut self, mut configs: watch::Receiver<LiveConfig<NvidiaConfig>>) {
        let routes_file = RoutesFile::new(&self.state_dir, NAME);
        let (mut routes_watch, mut routes) = (FileWatch::new([routes_file.path()]), Routes::new());
        let mut config_changed = true;
        loop {
            let (config, saved) = (
                configs.borrow_and_update().value.clone(),
                routes_file.open().await.1,
            );
            // A record that is gone or damaged ends no daemon.
            if !saved.is_empty() || !config.serves() {
                routes = saved;
            }
            let began = Instant::now();
            if config.sharing.is_mps() || routes.values().flatten().any(|it| it.has_daemon) {
                self.read_gpus(config_changed).await;
            }
            let pause = match self.inventory {
                _ if began.elapsed() > SLOW_SCAN => SLOW_SCAN_INTERVAL,
                Some(_) => SCAN_INTERVAL,
                None => FIRST_SCAN_INTERVAL,
            };
            self.apply(&config, &routes).await;
            if config_changed && self.running.is_empty() {
                info!("idle: MPS shares no GPU of this node");
            }
            config_changed = tokio::select! {
                Ok(()) = configs.changed() => true,
                _ = routes_watch.changed() => false,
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
            GpuPresence::Found(inventory) => inventory,
            GpuPresence::Unknown(reason) if logs_errors => {
                return warn!("waiting for NVML: {reason}");
            }
            GpuPresence::Unknown(_) | GpuPresence::Absent => return,
        };
        let workers = monitor::saved_inventory(&self.state_dir).await;
        let has_all =
            |wider: &Inventory| (inventory.gpus.iter()).all(|it| wider.gpu(&it.uuid).is_some());
        if has_all(&workers) {
            self.known = Arc::new(workers);
        } else if observed.incomplete_reason.is_none() || !has_all(&self.known) {
            self.known = inventory.clone();
        }
        self.inventory = Some(inventory);
    }

    async fn apply(&mut self, config: &NvidiaConfig, routes: &Routes) {
        let inventory = self.inventory.clone().unwrap_or_default();
        let mut wanted = daemon_specs(&self.host_root, &self.known, config, routes);
        // Daemons are stopped before any is started, since a GPU may move from one resource to
        // another.
        self.end(|resource, spec| {
            // The loss of one GPU must not end the clients of the others.
            let is_unchanged = |wanted: &DaemonSpec| {
                wanted.restricted_to(&inventory) == *spec
                    || (spec.covers(wanted, &inventory) && spec.folders.is_serving())
            };
            !wanted.get(resource).is_some_and(is_unchanged)
        })
        .await;
        wanted.retain(|_, spec| {
            *spec = spec.restricted_to(&inventory);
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
    pub async fn end(&mut self, ends: impl Fn(&str, &DaemonSpec) -> bool) {
        let mut stopped = Vec::new();
        for (resource, running) in &self.running {
            if ends(resource, &running.spec) {
                running.stop.cancel();
                stopped.push(resource.clone());
            }
        }
        for resource in stopped {
            if let Some(running) = self.running.get_mut(&resource) {
                let _ = (&mut running.supervisor).await;
            }
            self.running.remove(&resource);
        }
    }
}
