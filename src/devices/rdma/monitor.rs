//! The loop that polls the RDMA ports in a worker.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};

use super::{
    history::PortHistory,
    report,
    sysfs::{self, PortScan},
};
use crate::{
    api::v1::{DeviceHealth, Hardware},
    devices::{
        faults::{Faults, cache::FaultCache, file::FaultFile},
        health::{self, HealthHistory, Monitoring, UnhealthyReasons},
        provider::{DeviceFindings, ProviderOutputs},
    },
    files::{blocking::BlockingTask, channel::send_if_changed, state::StateFile},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// For a machine that has no port.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);

pub fn history_file(state_dir: &Path) -> PathBuf {
    state_dir.join("rdma-ports.json")
}

pub fn fault_file(state_dir: &Path) -> FaultFile {
    FaultFile::new(state_dir.join("rdma-faults.json"))
}

/// Polls until the findings have no receiver. Without `finds_faults`, there is only the set.
pub async fn start(host_root: PathBuf, state_dir: PathBuf, finds_faults: bool) -> ProviderOutputs {
    let (store, mut history) = StateFile::<PortHistory>::open(history_file(&state_dir)).await;
    history.forget_counts();
    let mut monitor = PortMonitor {
        host_root,
        state_dir,
        finds_faults,
        store,
        history,
        fault_cache: None,
        task: BlockingTask::default(),
        owners_task: BlockingTask::default(),
        unhealthy: UnhealthyReasons::new(),
        health_history: HealthHistory::default(),
        findings: watch::Sender::default(),
        health: watch::Sender::default(),
    };
    let outputs = ProviderOutputs {
        findings: Some(monitor.findings.subscribe()),
        health: Some(monitor.health.subscribe()),
        ..ProviderOutputs::default()
    };
    tokio::spawn(async move {
        loop {
            let interval = monitor.step().await;
            let written = async {
                match &mut monitor.fault_cache {
                    Some(cache) => cache.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = monitor.findings.closed() => return,
                () = written => {}
                () = sleep(interval) => {}
            }
        }
    });
    outputs
}

struct PortMonitor {
    host_root: PathBuf,
    state_dir: PathBuf,
    finds_faults: bool,
    store: StateFile<PortHistory>,
    history: PortHistory,
    /// Opened once a port has been up, so that other nodes do not pay for it.
    fault_cache: Option<FaultCache>,
    task: BlockingTask<PortScan>,
    owners_task: BlockingTask<BTreeSet<String>>,
    unhealthy: UnhealthyReasons,
    health_history: HealthHistory,
    findings: watch::Sender<Option<DeviceFindings>>,
    health: watch::Sender<Option<DeviceHealth>>,
}

impl PortMonitor {
    /// Returns how long to wait for the next step.
    async fn step(&mut self) -> Duration {
        let root = self.host_root.clone();
        let scan = self.task.run(move || PortScan::read(&root)).await;
        let scan = scan.unwrap_or_else(|error| PortScan {
            ports: Err(format!("sysfs: {error}")),
            boot_id: None,
        });
        let (faults, warnings) = self.update_faults(&scan).await;

        let ports = match &scan.ports {
            Ok(None) if !self.history.is_empty() => {
                Err("the kernel shows no RDMA devices, though the machine has had some")
            }
            ports => ports.as_ref().map(Option::as_deref).map_err(String::as_str),
        };
        let has_ports = ports.is_ok_and(|ports| {
            ports
                .unwrap_or_default()
                .iter()
                .any(|it| !it.is_virtual_function)
        });
        let monitoring = match ports {
            _ if !self.finds_faults || (!has_ports && self.history.is_empty()) => {
                Monitoring::NoHardware
            }
            Ok(_) => Monitoring::Active,
            Err(reason) => Monitoring::Interrupted(reason.into()),
        };
        let unhealthy = report::unhealthy_reasons(&faults);
        health::log_changes(&self.unhealthy, &unhealthy);
        let health = (self.health_history).update(
            (Hardware::Rdma, &monitoring),
            &unhealthy,
            Timestamp::now(),
        );
        send_if_changed(&self.health, Some(health));
        self.unhealthy = unhealthy;

        let mut findings = report::findings(ports, &faults);
        findings.warnings.extend(warnings);
        send_if_changed(&self.findings, Some(findings));
        if monitoring == Monitoring::NoHardware {
            IDLE_INTERVAL
        } else {
            POLL_INTERVAL
        }
    }

    /// Returns the faults, and warnings.
    async fn update_faults(&mut self, scan: &PortScan) -> (Faults, Vec<String>) {
        if !self.finds_faults {
            self.history = PortHistory::default();
        }
        let has_ports = matches!(&scan.ports, Ok(Some(ports)) if !ports.is_empty());
        if self.fault_cache.is_none()
            && self.finds_faults
            && (has_ports || !self.history.is_empty())
        {
            self.fault_cache = Some(FaultCache::new(fault_file(&self.state_dir)));
        }
        let Some(cache) = &mut self.fault_cache else {
            return Default::default();
        };
        cache.sync().await;
        if let Ok(ports) = &scan.ports {
            let (root, absent) = (
                self.host_root.clone(),
                self.history.absent(ports.as_deref().unwrap_or_default()),
            );
            if !absent.is_empty() {
                let handed_over = self
                    .owners_task
                    .run(move || sysfs::handed_over(&root, absent))
                    .await;
                for key in handed_over.unwrap_or_default() {
                    self.history.forget(&mut cache.faults, &key);
                }
            }
            (self.history).update(
                &mut cache.faults,
                ports.as_deref(),
                scan.boot_id.as_deref(),
                Timestamp::now(),
            );
        }
        // The faults go first, since the history forgets a port that has one.
        cache.sync().await;
        let mut warnings = self.store.save(self.history.clone()).await;
        warnings.extend(cache.warning.clone());
        (cache.faults.clone(), warnings)
    }
}
