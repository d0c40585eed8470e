//! The inventory, and the rules by which a GPU enters and leaves it. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    pci::{Cards, PciScan},
    session::{HelperSession, PROBE_MAX_AGE},
};
use crate::devices::{
    faults::{Fault, Faults, LastFault},
    kernel_log::LogCursor,
    nvidia::{
        health::{self, Check, HealthPolicy, ProbeResult, ProbeResults, polled::LinkHistory},
        inventory::{Gpu, Inventory},
        nvml::protocol::{GpuField, GpuSample, Recovery},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SavedInventory {
    pub inventory: Inventory,
    /// How many GPUs NVML last counted.
    pub counted: usize,
    /// The boot in which each GPU last answered.
    boot_ids: BTreeMap<String, String>,
    pub last_faults: BTreeMap<String, LastFault>,
    pub nvlinks: LinkHistory,
    pub kernel_log: Option<LogCursor>,
}

#[derive(Default)]
pub struct InventoryTracker {
    pub saved: SavedInventory,
    /// Each GPU's last answer. It outlives the helper, so that a quick restart goes unnoticed.
    answers: BTreeMap<String, (Instant, ProbeResult)>,
}

impl InventoryTracker {
    pub fn new(saved: SavedInventory) -> Self {
        Self {
            saved,
            ..Self::default()
        }
    }

    pub fn probes(&self, now: Instant) -> ProbeResults {
        let fresh = self
            .answers
            .iter()
            .filter(|(_, (at, _))| now - *at < PROBE_MAX_AGE);
        fresh
            .map(|(uuid, (_, probe))| (uuid.clone(), *probe))
            .collect()
    }

    /// `session` is the helper in charge, once its first round is over.
    pub fn update(
        &mut self,
        session: Option<&HelperSession>,
        pci: &PciScan,
        faults: &Faults,
        now: Instant,
    ) {
        let (mut listed, before) = (BTreeSet::new(), self.saved.inventory.gpus.clone());
        if let Some(session) = session {
            for (sample, at) in session.samples(now) {
                listed.insert(sample.gpu.uuid.clone());
                self.add_gpu(sample, at, pci);
            }
            self.copy_session(session);
        }
        let gpus = &self.saved.inventory.gpus;
        let is_new = |gpu: &&Gpu| before.iter().all(|it| it.uuid != gpu.uuid);
        let has_new_address = |gpu: &&Gpu| before.iter().all(|it| it.bus_id != gpu.bus_id);
        let mut evidence = RemovalEvidence {
            is_new_machine: !listed.is_empty()
                && gpus.iter().filter(is_new).count() == listed.len(),
            replacements: gpus.iter().filter(is_new).filter(has_new_address).count(),
            pci,
            faults,
            boot_ids: &self.saved.boot_ids,
            answering: gpus
                .iter()
                .filter(|gpu| listed.contains(&gpu.uuid))
                .collect(),
            is_complete: session.is_some_and(|session| session.missing(now) == 0),
        };
        let stays = |gpu: &&Gpu| listed.contains(&gpu.uuid) || !evidence.is_gone(gpu);
        let mut gpus: Vec<_> = gpus.iter().filter(stays).cloned().collect();
        make_numbers_unique(&mut gpus, &listed);
        let uuids: BTreeSet<_> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        for gpu in &mut gpus {
            gpu.links.retain(|uuid, _| uuids.contains(uuid));
        }
        self.answers.retain(|uuid, _| uuids.contains(uuid));
        self.saved.boot_ids.retain(|uuid, _| uuids.contains(uuid));
        (self.saved.last_faults).retain(|uuid, _| uuids.contains(uuid));
        self.saved.inventory.gpus = gpus;
        if uuids.is_empty() {
            self.saved = SavedInventory::default();
        }
    }

    fn add_gpu(&mut self, sample: &GpuSample, at: Instant, pci: &PciScan) {
        let gpus = &mut self.saved.inventory.gpus;
        let mut gpu = sample.gpu.clone();
        let before = gpus
            .extract_if(.., |it| it.uuid == gpu.uuid)
            .last()
            .unwrap_or_default();
        for field in &sample.unread {
            match field {
                GpuField::Minor => gpu.minor = before.minor,
                GpuField::Memory => gpu.memory_bytes = before.memory_bytes,
                GpuField::ComputeCapability => gpu.compute_capability = before.compute_capability,
                GpuField::Clique => gpu.clique.clone_from(&before.clique),
            }
        }
        let card = pci
            .cards
            .as_ref()
            .ok()
            .and_then(|cards| cards.get(&gpu.bus_id));
        gpu.pci_class = card.map(|card| card.class).or(before.pci_class);
        let numa_node = card.and_then(|card| card.numa_node);
        gpu.numa_node = numa_node.map_or(before.numa_node, |node| node.try_into().ok());
        gpu.pcie_root = card.and_then(|card| card.root.clone()).or(before.pcie_root);
        gpu.brand = gpu.brand.or(before.brand);
        gpu.architecture = gpu.architecture.or(before.architecture);
        gpu.addressing_mode = gpu.addressing_mode.or(before.addressing_mode);
        gpu.links = before.links;
        if let Some(boot_id) = &pci.boot_id {
            self.saved
                .boot_ids
                .insert(gpu.uuid.clone(), boot_id.clone());
        }
        gpus.push(gpu);
        self.record_probe(sample, at);
    }

    /// Forgets the GPUs' answers, since NVML has been closed.
    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }

    /// Saves each GPU's newest fault, so that the GPU list can show it after it has cleared.
    pub fn remember(&mut self, faults: &Faults, policy: &HealthPolicy, now: Timestamp) {
        let saved = &mut self.saved;
        let is_symptom = |fault: &&Fault| health::check_of(fault).is_some_and(Check::is_symptom);
        let has_cause = |gpu| {
            faults
                .faults
                .iter()
                .any(|it| it.parent == gpu && !is_symptom(&it))
        };
        for fault in faults
            .faults
            .iter()
            .filter(|it| !is_symptom(it) || !has_cause(it.parent.as_str()))
        {
            let last = saved.last_faults.get(&fault.parent);
            if last.is_none_or(|last| last.began < fault.first_seen)
                && let Some(diagnosis) = health::diagnose(fault, policy, now)
                && saved.inventory.gpu(&fault.parent).is_some()
            {
                let (reason, began) = (diagnosis.reason, fault.first_seen);
                (saved.last_faults).insert(fault.parent.clone(), LastFault { reason, began });
            }
        }
    }

    /// Accepts the answers of known GPUs while the helper's first round still waits for others. A
    /// GPU whose MIG layout has changed must wait for the round, or its old MIG devices would be
    /// offered.
    pub fn accept_early(&mut self, session: &HelperSession, now: Instant) {
        for (sample, at) in session.samples(now) {
            let known = self.saved.inventory.gpu(&sample.gpu.uuid);
            if known.is_some_and(|known| known.mig == sample.gpu.mig) {
                self.record_probe(sample, at);
            }
        }
    }

    fn record_probe(&mut self, sample: &GpuSample, at: Instant) {
        let uuid = &sample.gpu.uuid;
        // A request for a reset stands until the driver takes it back.
        let earlier = self.answers.get(uuid).and_then(|(_, probe)| probe.recovery);
        let request = earlier.filter(|it| matches!(it, Recovery::Reset | Recovery::Reboot));
        let probe = ProbeResult {
            at: Timestamp::now()
                .checked_sub(at.elapsed())
                .unwrap_or_default(),
            recovery: sample.recovery.or(request),
            readings: sample.readings,
            cannot_subscribe: sample.cannot_subscribe,
        };
        self.answers.insert(uuid.clone(), (at, probe));
    }

    /// Copies what the session knows besides the samples: the driver, the links and the lost GPUs.
    fn copy_session(&mut self, session: &HelperSession) {
        self.saved.counted = session.counted();
        let inventory = &mut self.saved.inventory;
        if let Some(driver) = &session.driver {
            inventory.driver_version.clone_from(&driver.version);
            inventory.cuda_version = driver.cuda_version.or(inventory.cuda_version);
        }
        for link in session.links.iter().flatten() {
            if let Some(gpu) = inventory.gpus.iter_mut().find(|gpu| gpu.uuid == link.from) {
                gpu.links.insert(link.to.clone(), link.link);
            }
        }
        for probe in session.probes.values() {
            if let (Err(failure), Some(uuid)) = (&probe.result, &probe.uuid)
                && failure.certain
            {
                self.answers.remove(uuid);
            }
        }
    }
}

/// What is known that could show that a GPU has been removed.
struct RemovalEvidence<'a> {
    pci: &'a PciScan,
    faults: &'a Faults,
    boot_ids: &'a BTreeMap<String, String>,
    answering: Vec<&'a Gpu>,
    /// Whether every GPU that NVML counts is in `answering`.
    is_complete: bool,
    /// Every GPU that answers has just been seen for the first time.
    is_new_machine: bool,
    /// How many new GPUs at new addresses have yet to take the place of a missing one.
    replacements: usize,
}

impl RemovalEvidence<'_> {
    /// Whether `gpu`, which does not answer, has been removed. A GPU that fails can vanish from
    /// both NVML and sysfs, so that alone does not show it.
    fn is_gone(&mut self, gpu: &Gpu) -> bool {
        let has_its_place = |other: &&Gpu| !gpu.bus_id.is_empty() && other.bus_id == gpu.bus_id;
        let is_cleared = self.faults.cleared.contains_key(&gpu.uuid);
        // For a GPU that sysfs has never shown, only NVML's list can say that it is gone.
        let was_on_bus = gpu.pci_class.is_some();
        if self.answering.iter().any(has_its_place)
            || (self.is_complete && (is_cleared || !was_on_bus))
        {
            return true;
        }
        let boots = self.boot_ids.get(&gpu.uuid).zip(self.pci.boot_id.as_ref());
        let has_rebooted = boots.is_some_and(|(then, now)| then != now);
        match self.pci.cards.as_ref().map(|cards| cards.get(&gpu.bus_id)) {
            Ok(Some(card)) => card.is_passed_through(),
            Ok(None) if was_on_bus && self.replacements > 0 => {
                self.replacements -= 1;
                true
            }
            // A cloud machine can come back with other GPUs, or with none. But a GPU that failed
            // before the reboot, or is absent while its neighbours are there, is missing.
            Ok(None) => {
                let had_fault = self.faults.faults.iter().any(|it| it.parent == gpu.uuid);
                let has_no_gpus = self.pci.cards.as_ref().is_ok_and(Cards::is_empty);
                let is_resized = self.is_new_machine || (has_no_gpus && !had_fault);
                was_on_bus && (is_cleared || (has_rebooted && is_resized))
            }
            Err(_) => false,
        }
    }
}

/// When a GPU drops out, the driver may give its index and minor number to another. Both must be
/// unique, so the GPU that dropped out gets unused ones. Also sorts by index.
fn make_numbers_unique(gpus: &mut [Gpu], answering: &BTreeSet<String>) {
    gpus.sort_by_key(|gpu| !answering.contains(&gpu.uuid));
    let spare =
        |numbers: &mut dyn Iterator<Item = u32>| numbers.max().unwrap_or(0).saturating_add(1);
    for at in answering.len()..gpus.len() {
        if gpus[..at].iter().any(|other| other.index == gpus[at].index) {
            gpus[at].index = spare(&mut gpus.iter().map(|gpu| gpu.index));
        }
        if gpus[at].minor.is_some() && gpus[..at].iter().any(|other| other.minor == gpus[at].minor)
        {
            gpus[at].minor = Some(spare(&mut gpus.iter().filter_map(|gpu| gpu.minor)));
        }
    }
    gpus.sort_by_key(|gpu| gpu.index);
}
