//! The state and steps that the worker's monitor shares with one-off probes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{
    MonitorSettings,
    pci::PciScan,
    recorder::{EventContext, EventRecorder},
    session::{HelperFailure, HelperSession},
    supervisor::Supervisor,
    tracker::{InventoryTracker, SavedInventory},
};
use crate::{
    devices::{
        faults::Faults,
        health::Monitoring,
        nvidia::{
            health::{self, HealthPolicy, polled},
            nvml::protocol::GpuEvent,
            observed::{GpuPresence, ObservedGpus},
        },
    },
    files::blocking::BlockingTask,
};

/// The messages of one round of probes are taken together.
const BURST: Duration = Duration::from_millis(50);
const RELEASED: &str = "an admin has closed NVML with `gpu release`";

pub struct Prober {
    pub pci: PciScan,
    pub supervisor: Supervisor,
    pub tracker: InventoryTracker,
    /// Events that have been received, and not yet turned into faults.
    events: Vec<GpuEvent>,
    recorder: EventRecorder,
    /// Those of the GPUs that stay in service.
    gpu_warnings: Vec<String>,
    /// As the last [`Self::update_inventory`] found them. In labels-only mode the helper is stopped
    /// right after that.
    has_driver: bool,
    is_listing_current: bool,
    has_new_gpu: bool,
    host_root: PathBuf,
    task: BlockingTask<PciScan>,
}

impl Prober {
    pub fn new(host_root: PathBuf, saved: SavedInventory, recorder: EventRecorder) -> Self {
        Self {
            pci: PciScan::unknown(String::new()),
            supervisor: Supervisor::new(),
            tracker: InventoryTracker::new(saved),
            events: Vec::new(),
            recorder,
            gpu_warnings: Vec::new(),
            has_driver: false,
            is_listing_current: false,
            has_new_gpu: false,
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
        let before = self.tracker.saved.inventory.clone();
        self.tracker.update(session, &self.pci, faults, now);
        self.has_new_gpu = self
            .tracker
            .saved
            .inventory
            .uuids()
            .any(|it| before.gpu(it).is_none());
        self.has_driver = self.supervisor.has_driver();
        self.is_listing_current = !self.supervisor.is_searching(now);
        given_up || session.is_some()
    }

    /// Closes NVML. The GPUs then do not answer, and are not to blame for it.
    pub fn release(&mut self) {
        self.supervisor.stop();
        self.supervisor.failure = None;
        self.tracker.forget_answers();
    }

    /// Raises faults and ends them. The age of each probe is measured from `as_of`. Until NVML has
    /// had its time to open, the log waits, since a reboot may have put other GPUs at its addresses.
    pub fn update_faults(
        &mut self,
        faults: &mut Faults,
        policy: &HealthPolicy,
        as_of: Instant,
        is_starting: bool,
    ) {
        let (boot_id, now) = (self.pci.boot_id.as_deref(), Timestamp::now());
        let (probes, saved) = (&self.tracker.probes(as_of), &mut self.tracker.saved);
        faults.forget_earlier_boots(boot_id);
        let mut context = EventContext {
            faults,
            policy,
            boot_id,
            now,
        };
        if !is_starting && !saved.inventory.gpus.is_empty() {
            self.recorder.read_log(saved, &mut context);
        }
        let inventory = &saved.inventory;
        (self.recorder).record_nvml_events(
            std::mem::take(&mut self.events),
            inventory,
            &mut context,
        );
        let evidence = polled::Evidence {
            inventory,
            probes,
            bus: self.pci.expected_gpus(inventory),
            cards: self
                .pci
                .cards
                .as_ref()
                .ok()
                .map(|it| it.keys().map(String::as_str).collect()),
            has_new_gpu: self.has_new_gpu,
            is_starting,
            has_driver: self.has_driver,
            is_listing_current: self.is_listing_current,
            boot_id,
        };
        polled::update(faults, &mut saved.nvlinks, &evidence, policy, now);
        self.gpu_warnings = self.recorder.warnings.update(inventory, probes, now);
        self.tracker.remember(faults, policy, now);
        health::drop_resolved(faults, &self.tracker.saved.inventory, probes, policy, now);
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
        warnings.extend(
            self.gpu_warnings
                .iter()
                .chain(&self.recorder.log_error)
                .cloned(),
        );
        let no_answer_reason = match (&self.supervisor.failure, &self.pci.cards) {
            _ if settings.is_released => RELEASED.to_owned(),
            _ if !self.needs_nvml(settings) => "no NVIDIA GPU is on the PCI bus".to_owned(),
            (Some(failure), Err(unread)) => format!("cannot use NVML: {failure}; and {unread}"),
            (Some(failure), Ok(_)) => format!("cannot use NVML: {failure}"),
            (None, _) => "NVML does not answer".to_owned(),
        };
        let monitoring = if inventory.gpus.is_empty() && self.pci.gpu_count().unwrap_or(0) == 0 {
            Monitoring::NoHardware
        } else if probes.is_empty() {
            Monitoring::Interrupted(no_answer_reason.clone())
        } else {
            Monitoring::Active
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
        if let Some(platform) = self.pci.platform.filter(|_| inventory.gpus.is_empty()) {
            warnings.push(format!(
                "this is a {platform} machine, and no GPU is offered: nodemark finds GPUs only through NVML, and only if the PCI bus or /dev shows one"
            ));
        }
        let policy = &settings.health;
        let mut unhealthy =
            health::unhealthy_reasons(inventory, &probes, faults, policy, Timestamp::now());
        for state in unhealthy
            .values_mut()
            .filter(|it| settings.is_released && it.since.is_none())
        {
            state.reason = RELEASED.into();
        }
        let (counted, read) = (self.tracker.saved.counted, inventory.gpus.len());
        ObservedGpus {
            gpus,
            unhealthy,
            incomplete_reason: (counted > read)
                .then(|| format!("NVML counts {counted} GPUs, and only {read} have ever answered")),
            last_faults: self.tracker.saved.last_faults.clone(),
            monitoring,
            is_starting: false,
            is_released: settings.is_released && self.supervisor.is_closed(),
            warnings,
        }
    }
}
