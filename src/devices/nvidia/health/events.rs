//! Which of the driver's events become faults, and when those are over.

use jiff::{SignedDuration, Timestamp};

use super::{
    HealthPolicy, ProbeResult, ProbeResults,
    check::Check,
    xid::{self, Remedy},
};
use crate::devices::{
    faults::{Fault, Faults},
    nvidia::{
        inventory::{Gpu, Inventory},
        nvml::protocol::{GpuEvent, Recovery},
        plan::has_mig_on,
    },
};

/// How long a fault's event must not recur, for the remedies that need a quiet minute.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(60);

/// Describes an Xid, or with `None` a double-bit ECC error.
pub fn describe_xid(xid: Option<u64>) -> String {
    match xid {
        Some(xid) => format!("Xid {xid}: {}", xid::look_up(xid).1),
        None => "double-bit ECC error".to_owned(),
    }
}

pub fn new_check_fault(
    device: &str,
    check: Check,
    code: Option<u64>,
    boot_id: Option<&str>,
    at: Timestamp,
) -> Fault {
    Fault {
        check: Some(check.name()),
        code,
        persistent: check.consequence().is_persistent,
        ..Fault::new(device, boot_id, at)
    }
}

/// Records `event` for the MIG devices that it names, or else for its GPU. Returns false, and
/// records nothing, if `policy` does not count it as a fault.
pub fn record(
    faults: &mut Faults,
    event: &GpuEvent,
    gpu: Option<&Gpu>,
    policy: &HealthPolicy,
    (boot_id, now): (Option<&str>, Timestamp),
) -> bool {
    let Some(remedy) = policy.remedy(event.xid) else {
        return false;
    };
    let mig_devices = gpu.iter().flat_map(|gpu| gpu.mig_devices());
    let mut devices: Vec<_> = mig_devices
        .filter(|mig| event.gpu_instance == Some(mig.gpu_instance))
        .filter(|mig| {
            event
                .compute_instance
                .is_none_or(|id| id == mig.compute_instance)
        })
        .map(|mig| &mig.uuid)
        .collect();
    if devices.is_empty() || remedy >= Remedy::Reboot {
        devices = vec![&event.gpu];
    }
    for device in devices {
        faults.record(Fault {
            parent: event.gpu.clone(),
            code: event.xid,
            persistent: remedy == Remedy::Replace,
            ..Fault::new(device, boot_id, now)
        });
    }
    true
}

/// Records that the kernel log has told of a new recovery `action`. The probe may never see it, if
/// the GPU hangs or is reset while the worker is down.
pub fn record_recovery_action(
    faults: &mut Faults,
    gpu: &str,
    action: u32,
    policy: &HealthPolicy,
    (boot_id, at): (Option<&str>, Timestamp),
) {
    let check = match Recovery::of_action(action) {
        Recovery::Reset => Check::ResetRequest,
        Recovery::Reboot => Check::RebootRequest,
        Recovery::Nothing | Recovery::Maintenance => return,
    };
    for fault in faults
        .faults
        .iter_mut()
        .filter(|it| it.parent == gpu && it.check.is_none())
    {
        (fault.reset_requested, fault.last_seen) = (true, fault.last_seen.max(at));
    }
    if policy.counts(check) {
        faults.record(new_check_fault(gpu, check, None, boot_id, at));
    }
}

/// Drops the events' faults whose remedy the probes show to have happened.
pub fn drop_resolved(
    faults: &mut Faults,
    inventory: &Inventory,
    probes: &ProbeResults,
    policy: &HealthPolicy,
    now: Timestamp,
) {
    faults.faults.retain_mut(|fault| {
        let remedy = policy.remedy(fault.code).filter(|_| fault.check.is_none());
        match (
            remedy,
            inventory.gpu(&fault.parent),
            probes.get(&fault.parent),
        ) {
            (Some(remedy), Some(gpu), Some(probe)) => {
                let has_link_down = fault.code.is_some_and(xid::is_about_nvlink)
                    && lacks_link(gpu, inventory, probes);
                !is_resolved(fault, remedy, has_link_down, probe, now)
            }
            _ => true,
        }
    });
}

/// Whether a link of `gpu` is down that others of its model have up. The rest may lead nowhere.
fn lacks_link(gpu: &Gpu, inventory: &Inventory, probes: &ProbeResults) -> bool {
    let links = |gpu: &Gpu| probes.get(&gpu.uuid)?.readings.nvlinks;
    let mut of_model = inventory
        .gpus
        .iter()
        .filter(|it| it.name == gpu.name)
        .filter_map(links);
    !has_mig_on(gpu) && links(gpu).is_some_and(|own| of_model.any(|other| own.down & other.up != 0))
}

fn is_resolved(
    fault: &mut Fault,
    remedy: Remedy,
    has_link_down: bool,
    probe: &ProbeResult,
    now: Timestamp,
) -> bool {
    if matches!(probe.recovery, Some(Recovery::Reset | Recovery::Reboot)) {
        fault.reset_requested = true;
        return false;
    }
    let is_quiet = now.duration_since(fault.last_seen) >= QUIET_PERIOD;
    let needs_nothing =
        probe.recovery == Some(Recovery::Nothing) && probe.is_after(fault.last_seen);
    let was_reset = fault.reset_requested && needs_nothing;
    match remedy {
        Remedy::QuietMinute => was_reset || is_quiet,
        Remedy::DriverAgrees => was_reset || (is_quiet && needs_nothing && !has_link_down),
        Remedy::Reset => was_reset,
        Remedy::Reboot | Remedy::Replace => false,
    }
}
