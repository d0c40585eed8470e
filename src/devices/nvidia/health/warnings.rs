//! Signs of trouble that leave a GPU in service. Pure: time is an argument.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{ProbeResults, events::describe_xid};
use crate::devices::nvidia::{
    inventory::{Gpu, Inventory},
    nvml::protocol::{FabricState, HealthReadings},
    plan::has_mig_on,
};

/// How long a warning about an event stays, so that an admin can see it.
const SHOWN_FOR: SignedDuration = SignedDuration::from_mins(10);
/// The most warnings about events, and the most kinds of Xid that are counted.
const MAX_ENTRIES: usize = 512;
const MINUTE: SignedDuration = SignedDuration::from_mins(1);
/// The most PCIe replays a minute, which is DCGM's limit for 16 lanes of generation 5.
const MAX_PCIE_REPLAYS: u64 = 31;
const MAX_UNCORRECTABLE_REMAPS: u64 = 512;
/// The clock events that the hardware causes: any slowdown, one for heat, and the power brake.
const HARDWARE_SLOWDOWN: u64 = 0x8 | 0x40 | 0x80;
/// A harmless Xid is worth a warning at its fifth burst in a day.
const MAX_BURSTS: usize = 5;
const BURST: SignedDuration = SignedDuration::from_mins(3);
const DAY: SignedDuration = SignedDuration::from_hours(24);
/// These follow the ordinary end of a program, or only repeat another Xid.
const ROUTINE_XIDS: [u64; 2] = [45, 154];

#[derive(Default)]
pub struct WarningTracker {
    /// When each warning about an event was last due.
    recent: BTreeMap<String, Timestamp>,
    /// By UUID: when the present minute began, and the GPU's counters then.
    baselines: BTreeMap<String, (Timestamp, HealthReadings)>,
    /// By GPU index and Xid: when each of the last bursts began.
    bursts: BTreeMap<(u32, u64), Vec<Timestamp>>,
}

impl WarningTracker {
    /// Notes an Xid that is no fault.
    pub fn add_xid(&mut self, gpu: &Gpu, xid: u64, at: Timestamp) {
        if ROUTINE_XIDS.contains(&xid)
            || (self.bursts.len() == MAX_ENTRIES && !self.bursts.contains_key(&(gpu.index, xid)))
        {
            return;
        }
        let bursts = self.bursts.entry((gpu.index, xid)).or_default();
        if bursts
            .last()
            .is_none_or(|&last| at.duration_since(last) >= BURST)
        {
            bursts.push(at);
            bursts.drain(..bursts.len().saturating_sub(MAX_BURSTS));
        }
    }

    pub fn add_event(&mut self, warning: String, at: Timestamp) {
        if self.recent.len() < MAX_ENTRIES || self.recent.contains_key(&warning) {
            self.recent.insert(warning, at);
        }
    }

    /// Returns the warnings that apply `now`. Their text has no count, so that it seldom changes.
    pub fn update(
        &mut self,
        inventory: &Inventory,
        probes: &ProbeResults,
        now: Timestamp,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        self.baselines.retain(|uuid, _| probes.contains_key(uuid));
        for gpu in &inventory.gpus {
            let Some(readings) = probes.get(&gpu.uuid).map(|probe| probe.readings) else {
                continue;
            };
            let about_gpu = |warning: &str| format!("GPU {}: {warning}", gpu.index);
            let (began, before) = *self
                .baselines
                .entry(gpu.uuid.clone())
                .or_insert((now, readings));
            for warning in of_events(&before, &readings) {
                self.add_event(about_gpu(warning), now);
            }
            if now.duration_since(began) >= MINUTE {
                self.baselines.insert(gpu.uuid.clone(), (now, readings));
            }
            warnings.extend(of_state(&readings).map(|it| about_gpu(&it)));
            if has_fewer_links(gpu, inventory, probes) {
                warnings.push(about_gpu(
                    "fewer of its NVLinks are up than on another GPU of its model",
                ));
            }
        }
        self.recent
            .retain(|_, at| now.duration_since(*at) < SHOWN_FOR);
        warnings.extend(self.recent.keys().cloned());
        self.bursts.retain(|&(index, xid), bursts| {
            bursts.retain(|&at| now.duration_since(at) < DAY);
            if bursts.len() == MAX_BURSTS {
                let xid = describe_xid(Some(xid));
                warnings.push(format!(
                    "GPU {index}: {xid}, at least {MAX_BURSTS} times in a day"
                ));
            }
            !bursts.is_empty()
        });
        warnings
    }
}

fn of_events(before: &HealthReadings, now: &HealthReadings) -> impl Iterator<Item = &'static str> {
    let growth = |counter: fn(&HealthReadings) -> Option<u64>| {
        counter(now)
            .zip(counter(before))
            .map_or(0, |(now, before)| now.saturating_sub(before))
    };
    let events = [
        (
            growth(|it| it.pcie_replays) > MAX_PCIE_REPLAYS,
            "its PCIe link replays many packets",
        ),
        (
            growth(|it| it.nvlink_errors) > 0,
            "its NVLinks have had errors",
        ),
        (
            now.clock_events
                .is_some_and(|it| it & HARDWARE_SLOWDOWN != 0),
            "hardware slowdown, for heat or power",
        ),
    ];
    events
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
}

fn of_state(readings: &HealthReadings) -> impl Iterator<Item = String> {
    let remaps = readings.row_remaps.unwrap_or_default();
    let states = [
        (
            remaps.pending,
            "a row remap is pending until the next reset",
        ),
        (
            remaps.uncorrectable >= MAX_UNCORRECTABLE_REMAPS,
            "many rows are remapped for uncorrectable errors",
        ),
        (
            readings.retirement_pending == Some(true),
            "a page retirement is pending until the next reset",
        ),
    ];
    let action = readings.recovery_action.and_then(|action| match action {
        3 => Some("the driver asks to stop peer traffic (recovery action 3)".into()),
        5 => Some("the driver asks to recover the IMEX domain (recovery action 5)".into()),
        8.. => Some(format!(
            "the driver asks for recovery action {action}, which nodemark does not know"
        )),
        _ => None,
    });
    (states
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning)))
    .chain(readings.fabric.and_then(FabricState::warning))
    .map(String::from)
    .chain(action)
}

/// A GPU with no link up is left out, since it may just have no bridge.
fn has_fewer_links(gpu: &Gpu, inventory: &Inventory, probes: &ProbeResults) -> bool {
    let up = |gpu: &Gpu| Some(probes.get(&gpu.uuid)?.readings.nvlinks?.up.count_ones());
    let alike = inventory.gpus.iter().filter(|other| other.name == gpu.name);
    !has_mig_on(gpu) && up(gpu) > Some(0) && up(gpu) < alike.filter_map(up).max()
}
