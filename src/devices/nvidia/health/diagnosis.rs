//! What a recorded fault means: its reason, its repair, and what clears it.

use jiff::{SignedDuration, Timestamp};

use super::{HealthPolicy, check::Check, events::describe_xid, xid::Remedy};
use crate::{api::v1::Repair, devices::faults::Fault, text::showable};

/// For this long, a fault that can end by itself asks for no repair.
const RECOVERY_TIME: SignedDuration = SignedDuration::from_mins(2);

pub struct Diagnosis {
    pub reason: String,
    pub repair: Repair,
    /// What ends the fault, other than `gpu clear`.
    pub cleared_by: &'static str,
}

pub fn check_of(fault: &Fault) -> Option<Check> {
    Check::named(fault.check.as_deref()?)
}

pub fn describe(fault: &Fault) -> String {
    match (&fault.check, check_of(fault), fault.code) {
        (None, ..) => describe_xid(fault.code),
        (_, Some(Check::NvLink), Some(link)) => format!("NVLink {link} is down"),
        (_, Some(Check::NvSwitch), Some(sxid)) => format!("SXid {sxid}: an NVSwitch has failed"),
        (_, Some(check), _) => check.consequence().reason.into(),
        (Some(name), None, _) => {
            format!("a later release's check {} has failed", showable(name, 64))
        }
    }
}

/// `None` if `policy` ignores the fault.
pub fn diagnose(fault: &Fault, policy: &HealthPolicy, now: Timestamp) -> Option<Diagnosis> {
    let unless_recent = |repair| {
        if now.duration_since(fault.first_seen) < RECOVERY_TIME {
            Repair::Wait
        } else {
            repair
        }
    };
    let (repair, cleared_by) = match (&fault.check, check_of(fault)) {
        (None, _) => match policy.remedy(fault.code)? {
            Remedy::QuietMinute => (unless_recent(Repair::Reset), "a quiet minute"),
            Remedy::DriverAgrees => (
                unless_recent(Repair::Reset),
                "a quiet minute if the driver agrees, or a reboot",
            ),
            Remedy::Reset => (
                Repair::Reset,
                "a GPU reset that the driver asked for, or a reboot",
            ),
            Remedy::Reboot => (Repair::Reboot, "a reboot"),
            Remedy::Replace => (Repair::Replace, "a new GPU"),
        },
        (_, Some(check)) if !policy.counts(check) => return None,
        (_, Some(check)) => {
            let consequence = check.consequence();
            let repair = match check {
                Check::Unresponsive => unless_recent(consequence.repair),
                _ => consequence.repair,
            };
            (repair, consequence.cleared_by)
        }
        (Some(_), None) => (Repair::Inspect, "`gpu clear`"),
    };
    Some(Diagnosis {
        reason: describe(fault),
        repair,
        cleared_by,
    })
}
