//! Records the driver's events, which come from both NVML and the kernel log, and counts each once.

use std::{collections::BTreeMap, path::Path};

use jiff::{SignedDuration, Timestamp};
use tracing::{info, warn};

use super::tracker::SavedInventory;
use crate::{
    devices::{
        faults::Faults,
        kernel_log::{KernelLog, LogRecord},
        nvidia::{
            health::{
                self, Check, FELL_OFF_THE_BUS, HealthPolicy, WarningTracker,
                log::{self, DriverMessage, LogParser, LoggedXid, PciSlot},
            },
            inventory::Inventory,
            metrics::XidCounter,
            nvml::protocol::GpuEvent,
        },
    },
    text::escape,
};

/// The log and NVML tell of the same Xid within this time.
const SAME_XID: SignedDuration = SignedDuration::from_secs(10);

/// What an event is recorded in, and by which rules.
pub struct EventContext<'a> {
    pub faults: &'a mut Faults,
    pub policy: &'a HealthPolicy,
    pub boot_id: Option<&'a str>,
    pub now: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum XidSource {
    Nvml,
    Log { is_nonfatal: bool },
}

#[derive(Default)]
pub struct EventRecorder {
    /// `None` where only the present state matters.
    log: Option<KernelLog>,
    parser: LogParser,
    counter: XidCounter,
    /// By GPU and Xid, those of the last [`SAME_XID`].
    recent: BTreeMap<(String, Option<u64>), (XidSource, Timestamp)>,
    pub warnings: WarningTracker,
    /// Why the last read of the log failed.
    pub log_error: Option<String>,
}

impl EventRecorder {
    pub fn with_log(host_root: &Path, counter: XidCounter) -> Self {
        Self {
            log: Some(KernelLog::new(host_root, log::is_from_driver)),
            counter,
            ..Self::default()
        }
    }

    /// Records what is new in the log. Call it before [`Self::record_nvml_events`], since the log
    /// says more of an Xid, and has it first.
    pub fn read_log(&mut self, saved: &mut SavedInventory, context: &mut EventContext) {
        let Some(log) = &mut self.log else { return };
        let records = log.read(&mut saved.kernel_log, context.boot_id);
        self.log_error =
            (records.as_ref().err()).map(|it| format!("some GPU faults may be missed: {it}"));
        for LogRecord { age, message } in records.unwrap_or_default() {
            let at = context.now.checked_sub(age).unwrap_or(context.now);
            match self.parser.parse(&message) {
                Some(DriverMessage::Xid(xid)) => {
                    self.record_logged(&xid, at, &saved.inventory, context);
                }
                Some(DriverMessage::Sxid(sxid)) => {
                    self.record_sxid(sxid, at, &saved.inventory, context);
                }
                None => {}
            }
        }
    }

    pub fn record_nvml_events(
        &mut self,
        events: Vec<GpuEvent>,
        inventory: &Inventory,
        context: &mut EventContext,
    ) {
        (self.recent).retain(|_, (_, at)| context.now.duration_since(*at) < SAME_XID);
        for event in events {
            self.record(&event, XidSource::Nvml, context.now, inventory, context);
        }
    }

    fn record_logged(
        &mut self,
        xid: &LoggedXid,
        at: Timestamp,
        inventory: &Inventory,
        context: &mut EventContext,
    ) {
        let mut gpus = inventory.gpus.iter();
        let Some(gpu) = gpus.find(|gpu| PciSlot::parse(&gpu.bus_id) == Some(xid.slot)) else {
            return;
        };
        if was_cleared(context.faults, &gpu.uuid, at) {
            return;
        }
        let event = GpuEvent {
            gpu: gpu.uuid.clone(),
            xid: Some(xid.xid),
            gpu_instance: xid.gpu_instance,
            compute_instance: xid.compute_instance,
        };
        let is_nonfatal = xid.is_nonfatal;
        self.record(
            &event,
            XidSource::Log { is_nonfatal },
            at,
            inventory,
            context,
        );
        if let Some(action) = xid.recovery_action {
            health::record_recovery_action(
                context.faults,
                &gpu.uuid,
                action,
                context.policy,
                (context.boot_id, at),
            );
        }
    }

    fn record(
        &mut self,
        event: &GpuEvent,
        source: XidSource,
        at: Timestamp,
        inventory: &Inventory,
        context: &mut EventContext,
    ) {
        let key = (event.gpu.clone(), event.xid);
        let earlier = self
            .recent
            .get(&key)
            .filter(|(_, then)| at.duration_since(*then) < SAME_XID);
        let earlier = earlier.map(|&(source, _)| source);
        let (is_repeat, source) = match (earlier, source) {
            (Some(logged @ XidSource::Log { .. }), XidSource::Nvml) => (true, logged),
            (Some(XidSource::Nvml), XidSource::Log { .. }) => (true, source),
            // The driver says this one in two ways, and it cannot happen twice.
            (Some(_), _) => (event.xid == Some(FELL_OFF_THE_BUS), source),
            (None, _) => (false, source),
        };
        self.recent.insert(key, (source, at));

        let gpu = inventory.gpu(&event.gpu);
        let is_fault = source != (XidSource::Log { is_nonfatal: true })
            && health::record(
                context.faults,
                event,
                gpu,
                context.policy,
                (context.boot_id, at),
            );
        if let Some(xid) = event.xid.filter(|_| !is_repeat) {
            self.counter.inc(&event.gpu, xid);
            if let Some(gpu) = gpu.filter(|_| !is_fault) {
                self.warnings.add_xid(gpu, xid, at);
            }
        }
        // A program that crashes can raise the same Xid thousands of times.
        if earlier.is_none() {
            let (gpu, reason) = (escape(&event.gpu), health::describe_xid(event.xid));
            if is_fault {
                warn!(gpu, reason, "GPU fault");
            } else {
                info!(gpu, reason, "GPU event that needs no action");
            }
        }
    }

    fn record_sxid(
        &mut self,
        sxid: u64,
        at: Timestamp,
        inventory: &Inventory,
        context: &mut EventContext,
    ) {
        if !log::is_fatal_sxid(sxid) || !context.policy.counts(Check::NvSwitch) {
            return self
                .warnings
                .add_event(format!("an NVSwitch has had SXid {sxid}"), at);
        }
        for gpu in inventory.uuids() {
            if !was_cleared(context.faults, gpu, at) {
                let fault =
                    health::new_check_fault(gpu, Check::NvSwitch, Some(sxid), context.boot_id, at);
                context.faults.record(fault);
            }
        }
    }
}

/// Whether an admin has cleared the GPU since `time`, while no worker read the log.
fn was_cleared(faults: &Faults, gpu: &str, time: Timestamp) -> bool {
    faults
        .cleared
        .get(gpu)
        .is_some_and(|&cleared| cleared > time)
}
