//! The state and steps that the worker's monitor shares with one-off probes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    MonitorSettings,
    pci::PciScan,
    session::{HelperFailure, HelperSession},
    supervisor::Supervisor,
    tracker::{InventoryTracker, SavedInventory},
};
use crate::{
    devices::{
        faults::Faults,
        nvidia::{
            health,
            nvml::protocol::GpuEvent,
            observed::{GpuPresence, ObservedGpus},
        },
    },
    files::blocking::BlockingTask,
};

/// The messages of one round of probes are taken together.
const BURST: Duration = Duration::from_millis(50);

pub struct Prober {
    pub pci: PciScan,
    pub supervisor: Supervisor,
    pub tracker: InventoryTracker,
    /// Events that have been received, and not yet turned into faults.
    pub events: Vec<GpuEvent>,
    host_root: PathBuf,
    task: BlockingTask<PciScan>,
}

impl Prober {
    pub fn new(host_root: PathBuf, saved: SavedInventory) -> Self {
        Self {
            pci: PciScan::unknown(String::new()),
            supervisor: Supervisor::new(),
            tracker: InventoryTracker::new(saved),
            events: Vec::new(),
            host_root,
            task: BlockingTask::default(),
        }
    }

    /// Returns whether the cards have changed.
    pub async fn scan(&mut self) -> bool {
        let (before, root) = (self.pci.clone(), self.host_root.clone());
        let pci = self.task.run(move || before.read_again(&root)).await;
        let pci = pci.unwrap_or_else(|error| PciScan::unknown(format!("sysfs: {error}")));
        let changed = pci.cards != self.pci.cards;
        self.pci = pci;
        changed
    }

    pub fn needs_nvml(&self, settings: &MonitorSettings) -> bool {
        settings.nvml.names_a_library()
            || self.pci.gpu_count() != Some(0)
            || self.pci.has_gpu_off_the_bus
    }

    /// Waits for a message. Cancel-safe.
    pub async fn listen(&mut self) {
        let event = self.supervisor.listen().await;
        self.events.extend(event);
    }

    /// Receives the messages that are waiting, or that arrive within [`BURST`].
    pub async fn catch_up(&mut self) {
        let end = Instant::now() + BURST;
        while timeout_at(end, self.listen()).await.is_ok() && Instant::now() < end {}
    }

    /// The session of the current helper, once it has probed every GPU or given up on some.
    pub fn session(&self) -> Option<&HelperSession> {
        self.supervisor.session().filter(|session| session.settled)
    }

    /// Brings the inventory up to date. Returns whether NVML has given its answer, good or bad.
    pub fn update_inventory(&mut self, faults: &Faults, now: Instant) -> bool {
        let given_up = self.supervisor.check_helpers(now);
        if let Some(early) = self.supervisor.session().filter(|session| !session.settled) {
            self.tracker.accept_early(early, now);
        }
        let session = self.supervisor.session().filter(|session| session.settled);
        self.tracker.update(session, &self.pci, faults, now);
        given_up || session.is_some()
    }

    /// The age of each probe is measured from `now`.
    pub fn observed(
        &self,
        faults: &Faults,
        settings: &MonitorSettings,
        now: Instant,
    ) -> ObservedGpus {
        let inventory = &self.tracker.saved.inventory;
        let probes = self.tracker.probes(now);
        let mut warnings = settings.health.warnings().to_vec();
        warnings.extend(
            self.session()
                .iter()
                .flat_map(|session| session.warnings(now)),
        );
        let no_answer_reason = match (&self.supervisor.failure, &self.pci.cards) {
            _ if !self.needs_nvml(settings) => "no NVIDIA GPU is on the PCI bus".to_owned(),
            (Some(failure), Err(unread)) => format!("cannot use NVML: {failure}; and {unread}"),
            (Some(failure), Ok(_)) => format!("cannot use NVML: {failure}"),
            (None, _) => "NVML does not answer".to_owned(),
        };
        // Device nodes outlast a GPU that is unplugged.
        let is_false_alarm =
            self.pci.has_gpu_off_the_bus && self.supervisor.failure == Some(HelperFailure::NoGpu);
        let gpus = if !inventory.gpus.is_empty() {
            if probes.is_empty() {
                warnings.push(format!(
                    "the GPUs are shown as they were last seen: {no_answer_reason}"
                ));
            }
            GpuPresence::Found(Arc::new(inventory.clone()))
        } else if self.needs_nvml(settings) && !is_false_alarm {
            GpuPresence::Unknown(no_answer_reason)
        } else {
            GpuPresence::Absent
        };
        let unhealthy = health::unhealthy_reasons(inventory, &probes, faults, &settings.health);
        let (counted, read) = (self.tracker.saved.counted, inventory.gpus.len());
        ObservedGpus {
            gpus,
            unhealthy,
            incomplete_reason: (counted > read)
                .then(|| format!("NVML counts {counted} GPUs, and only {read} have ever answered")),
            last_faults: self.tracker.saved.last_faults.clone(),
            is_starting: false,
            warnings,
        }
    }
}
