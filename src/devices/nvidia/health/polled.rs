//! Raises and ends the faults that the present state of the GPUs shows.
//!
//! A check fails, passes, or cannot be made. Only passing ends its fault, so a driver that is away
//! or a query that is not supported changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    HealthPolicy, ProbeResult, ProbeResults, check::Check, check_of, events::new_check_fault,
};
use crate::devices::{
    faults::{Fault, Faults},
    nvidia::{
        inventory::{Gpu, Inventory},
        nvml::protocol::{FabricState, Recovery},
        plan::has_mig_on,
    },
};

/// A GPU can retire 64 pages.
const MAX_RETIRED_PAGES: u64 = 63;

/// What is known of the machine at one moment.
#[expect(clippy::struct_excessive_bools, reason = "the facts are independent")]
pub struct Evidence<'a> {
    pub inventory: &'a Inventory,
    pub probes: &'a ProbeResults,
    /// The addresses of the GPUs that NVML should find. `None` if the bus cannot be read.
    pub bus: Option<BTreeSet<&'a str>>,
    /// The addresses of all NVIDIA GPUs, even those of guests. `None` if the bus cannot be read.
    pub cards: Option<BTreeSet<&'a str>>,
    /// A GPU has just been seen for the first time, and may be in the place of one that has gone.
    pub has_new_gpu: bool,
    /// NVML is still being opened, and the kernel log has not been read.
    pub is_starting: bool,
    /// NVML works, so a GPU that does not answer is itself to blame.
    pub has_driver: bool,
    /// NVML has been opened since the bus last changed, and lists the GPUs only then.
    pub is_listing_current: bool,
    pub boot_id: Option<&'a str>,
}

/// The NVLinks that have been seen up. Many healthy GPUs have links that lead nowhere, so only these
/// count when they are down.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LinkHistory {
    /// Links take time to come up after a boot, so each starts a new history.
    boot_id: Option<String>,
    /// By UUID, for the GPUs that have MIG off: a bit for each link.
    seen_up: BTreeMap<String, u64>,
    /// When one of those was first seen down.
    #[serde(skip)]
    down_since: Option<Timestamp>,
}

/// The result of one check of one GPU.
struct CheckResult<'a> {
    device: &'a str,
    check: Check,
    link: Option<u64>,
    has_failed: bool,
}

pub fn update(
    faults: &mut Faults,
    links: &mut LinkHistory,
    evidence: &Evidence,
    policy: &HealthPolicy,
    now: Timestamp,
) {
    let mut results = links.update(evidence, now);
    for gpu in &evidence.inventory.gpus {
        let probe = evidence.probes.get(&gpu.uuid);
        let checks = probe
            .into_iter()
            .flat_map(of_probe)
            .chain(of_presence(gpu, evidence));
        results.extend(checks.filter_map(|(check, has_failed)| {
            Some(CheckResult::new(&gpu.uuid, check, has_failed?))
        }));
    }
    let unlisted = || {
        evidence
            .bus
            .iter()
            .flatten()
            .filter(|&&id| !evidence.is_listed(id))
    };
    if evidence.has_driver && evidence.is_listing_current {
        let unexplained = unlisted().filter(|&&id| !faults.cleared.contains_key(id));
        results.extend(unexplained.map(|id| CheckResult::new(id, Check::Unlisted, true)));
    }

    for CheckResult {
        device,
        check,
        link,
        has_failed,
    } in results
    {
        if has_failed && policy.counts(check) {
            faults.add_if_new(new_check_fault(device, check, link, evidence.boot_id, now));
        } else if !has_failed && !faults.faults.is_empty() {
            let (name, probe) = (Some(check.name()), evidence.probes.get(device));
            let is_request = matches!(check, Check::ResetRequest | Check::RebootRequest);
            faults.faults.retain(|fault| {
                (&*fault.parent, &fault.check, fault.code) != (device, &name, link)
                    // The kernel log can tell of a request before the probe does.
                    || (is_request && !probe.is_some_and(|probe| probe.is_after(fault.last_seen)))
            });
        }
    }

    forget_removed(faults, evidence);
}

/// Drops the faults of hardware that is gone, and the clears that have done their work.
fn forget_removed(faults: &mut Faults, evidence: &Evidence) {
    let gpus = &evidence.inventory.gpus;
    let is_expected = |id: &str| evidence.bus.as_ref().is_none_or(|bus| bus.contains(id));
    let is_unlisted = |id: &str| is_expected(id) && !evidence.is_listed(id);
    // A card that never started, and has now left the bus too, has not been repaired.
    let has_vanished = |fault: &Fault| {
        check_of(fault) == Some(Check::Unlisted)
            && evidence
                .cards
                .as_ref()
                .is_some_and(|it| !it.contains(&*fault.parent))
            && !(evidence.has_new_gpu || gpus.is_empty())
    };
    faults.faults.retain(|it| {
        it.check.is_none()
            || evidence.inventory.gpu(&it.parent).is_some()
            || is_unlisted(&it.parent)
            || has_vanished(it)
    });
    if evidence.is_starting {
        return;
    }
    // A clear accepts only an absence that is there now, and none that comes later.
    let has_looked = evidence.is_listing_current || !evidence.has_driver;
    faults.cleared.retain(|id, _| {
        match gpus
            .iter()
            .find(|gpu| [&gpu.uuid, &gpu.bus_id].contains(&id))
        {
            Some(gpu) => {
                !(evidence.probes.contains_key(&gpu.uuid)
                    || (has_looked && is_expected(&gpu.bus_id)))
            }
            None => is_unlisted(id),
        }
    });
}

impl<'a> CheckResult<'a> {
    fn new(device: &'a str, check: Check, has_failed: bool) -> Self {
        Self {
            device,
            check,
            link: None,
            has_failed,
        }
    }
}

impl Evidence<'_> {
    fn is_listed(&self, bus_id: &str) -> bool {
        // A GPU whose address NVML does not give may be any.
        (self.inventory.gpus.iter()).any(|gpu| gpu.bus_id == bus_id || gpu.bus_id.is_empty())
    }
}

fn of_probe(probe: &ProbeResult) -> [(Check, Option<bool>); 9] {
    let (readings, asks_for) = (probe.readings, |it| probe.recovery.map(|asked| asked == it));
    [
        (Check::ResetRequest, asks_for(Recovery::Reset)),
        (Check::RebootRequest, asks_for(Recovery::Reboot)),
        (
            Check::UncorrectedEcc,
            readings.uncorrected_errors.map(|count| count > 0),
        ),
        (Check::RowRemap, readings.row_remaps.map(|it| it.failed)),
        (
            Check::RetiredPages,
            readings
                .retired_pages
                .map(|count| count >= MAX_RETIRED_PAGES),
        ),
        (Check::SramThreshold, readings.sram_threshold_exceeded),
        (Check::UnrepairableMemory, readings.unrepairable_memory),
        (
            Check::FabricRegistration,
            readings
                .fabric
                .and_then(FabricState::has_failed_to_register),
        ),
        (
            Check::FabricHealth,
            readings.fabric.and_then(FabricState::is_unhealthy),
        ),
    ]
}

fn of_presence(gpu: &Gpu, evidence: &Evidence) -> [(Check, Option<bool>); 2] {
    let answers = evidence.probes.contains_key(&gpu.uuid);
    let bus = evidence.bus.as_ref().filter(|_| gpu.pci_class.is_some());
    let is_missing = bus.and_then(|bus| {
        let is_missing = !answers && !bus.contains(gpu.bus_id.as_str());
        // Without the driver, the GPUs that are on the bus may be its replacements.
        (!is_missing || evidence.has_driver || bus.is_empty()).then_some(is_missing)
    });
    [
        (
            Check::Unresponsive,
            (answers || evidence.has_driver).then_some(!answers),
        ),
        (Check::Missing, is_missing),
    ]
}

impl LinkHistory {
    /// Forgets a link once it has failed, so that after `gpu clear` it counts as unused.
    fn update<'a>(&mut self, evidence: &Evidence<'a>, now: Timestamp) -> Vec<CheckResult<'a>> {
        let all = &evidence.inventory.gpus;
        // MIG switches a GPU's links off, and so does handing it to a guest. That takes down the
        // far ends too.
        let gpus: Vec<_> = all.iter().filter(|gpu| !has_mig_on(gpu)).collect();
        let has_left = |uuid: &String| gpus.iter().all(|gpu| gpu.uuid != *uuid);
        // A driver that is loaded again, or a reset, trains the links anew.
        let is_closed = !evidence.has_driver && !evidence.is_starting;
        if self.boot_id.as_deref() != evidence.boot_id
            || is_closed
            || self.seen_up.keys().any(has_left)
        {
            (self.boot_id, self.seen_up) = (evidence.boot_id.map(Into::into), BTreeMap::new());
        }
        let states = |gpu: &Gpu| evidence.probes.get(&gpu.uuid)?.readings.nvlinks;
        // A link is not to blame for a GPU that is lost at its far end, nor for a driver that has
        // yet to bring any link up.
        let answers = || all.iter().map(|gpu| evidence.probes.get(&gpu.uuid));
        let is_down = |gpu: &&Gpu| {
            states(gpu)
                .zip(self.seen_up.get(&gpu.uuid))
                .is_some_and(|(now, seen_up)| now.down & seen_up != 0)
        };
        let is_suspect = answers().all(|it| it.is_some())
            && all.iter().filter_map(states).any(|states| states.up != 0)
            && gpus.iter().any(is_down);
        self.down_since = is_suspect.then(|| self.down_since.unwrap_or(now));
        // The far end's last answer may be from before it had MIG on, so all must answer once more.
        let can_fail = self
            .down_since
            .is_some_and(|since| answers().flatten().all(|probe| probe.is_after(since)));
        let mut results = Vec::new();
        for (gpu, states) in gpus.into_iter().filter_map(|gpu| Some((gpu, states(gpu)?))) {
            let seen_up = self.seen_up.entry(gpu.uuid.clone()).or_default();
            let failed = if can_fail { *seen_up & states.down } else { 0 };
            *seen_up = (*seen_up | states.up) & !failed;
            let links =
                (0..u64::from(u64::BITS)).filter(|link| (states.up | failed) >> link & 1 == 1);
            results.extend(links.map(|link| CheckResult {
                link: Some(link),
                ..CheckResult::new(&gpu.uuid, Check::NvLink, failed >> link & 1 == 1)
            }));
        }
        results
    }
}
