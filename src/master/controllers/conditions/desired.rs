//! The conditions that follow from the health of a node's devices. Pure.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{
    api::v1::{Hardware, Repair},
    master::{
        cache::devices::{CheckState, DeviceHealthStates},
        config::{GpuCondition, RDMA_CONDITION},
    },
    rules::node::NodeCondition,
    text::shorten,
};

const MAX_MESSAGE_BYTES: usize = 4096;

/// `None` until the worker has said which hardware the node has. `present` are the conditions that
/// the Node has now.
pub fn desired(
    devices: &DeviceHealthStates,
    gpu: &GpuCondition,
    present: &[NodeCondition],
) -> Option<Vec<NodeCondition>> {
    let condition = |(&hardware, &state): (&Hardware, &CheckState)| {
        let (kind, is_true_on_fault, noun) = match hardware {
            Hardware::Gpu => (gpu.kind.as_str(), gpu.is_true_on_fault, "GPU"),
            Hardware::Rdma => (RDMA_CONDITION, true, "RDMA port"),
        };
        let status = |has_fault| {
            if has_fault == is_true_on_fault {
                "True"
            } else {
                "False"
            }
        };
        // A driver's upgrade changes nothing on a healthy node.
        let was_healthy = present
            .iter()
            .any(|it| it.kind == kind && it.reason == Repair::None.reason());
        let is_known =
            state == CheckState::Running || (state == CheckState::Interrupted && was_healthy);
        let (status, reason, message) = match (faults(devices, hardware), is_known) {
            (Some((repair, message)), _) => (status(true), repair.reason(), message),
            // The cause can change many times while a driver is installed, so it is left out.
            (None, false) => (
                "Unknown",
                "DriverUnavailable",
                format!("no {noun} can be checked; `nodemark admin node` says why"),
            ),
            (None, true) => (
                status(false),
                Repair::None.reason(),
                format!("no {noun} has a fault"),
            ),
        };
        NodeCondition {
            kind: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            last_transition_time: None,
        }
    };
    Some(devices.checked.as_ref()?.iter().map(condition).collect())
}

/// The most severe repair that is needed, and a message with the most severe fault first.
fn faults(devices: &DeviceHealthStates, hardware: Hardware) -> Option<(Repair, String)> {
    let mut by_fault = BTreeMap::<_, Vec<_>>::new();
    for (id, reason, repair) in devices
        .unhealthy(hardware)
        .filter(|it| it.2 != Repair::None)
    {
        by_fault
            .entry((Reverse(repair), reason))
            .or_default()
            .push(id);
    }
    let &(Reverse(most_severe), _) = by_fault.keys().next()?;
    let describe = |((Reverse(repair), reason), ids): ((Reverse<Repair>, _), Vec<_>)| {
        format!("{}: {reason}; {}", ids.join(", "), repair.advice())
    };
    let message = by_fault
        .into_iter()
        .map(describe)
        .collect::<Vec<_>>()
        .join(". ");
    Some((most_severe, shorten(&message, MAX_MESSAGE_BYTES)))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::api::v1;

    fn conditions(states: &[(&str, &str, Repair)], unknown_reason: &str, gpu: &str) -> String {
        let state = |&(id, reason, repair): &(&str, &str, Repair)| v1::DeviceState {
            id: id.into(),
            ailment: reason.into(),
            repair: repair.into(),
            ..v1::DeviceState::default()
        };
        let check = v1::HardwareCheck {
            unknown_reason: unknown_reason.into(),
            ..Default::default()
        };
        let health = v1::DeviceHealth {
            devices: states.iter().map(state).collect(),
            checked: Some(v1::CheckedHardware { kinds: vec![check] }),
        };
        let mut devices = DeviceHealthStates::default();
        assert_eq!(desired(&devices, &GpuCondition::default(), &[]), None);
        devices.update(health, Timestamp::UNIX_EPOCH);
        let [it] = &desired(&devices, &gpu.parse().unwrap(), &[]).unwrap()[..] else {
            unreachable!()
        };
        format!("{}={} {}: {}", it.kind, it.status, it.reason, it.message)
    }

    #[test]
    fn only_a_fault_of_the_hardware_sets_the_condition() {
        const USUAL: &str = "GPUUnhealthy=True";
        let not_ready = [("a", "no CDI spec", Repair::None)];
        assert_eq!(
            conditions(&not_ready, "", USUAL),
            "GPUUnhealthy=False NoFault: no GPU has a fault"
        );
        assert!(
            conditions(&not_ready, "no driver", USUAL)
                .starts_with("GPUUnhealthy=Unknown DriverUnavailable")
        );
        let faults = [
            ("a", "x", Repair::Reset),
            ("b", "y", Repair::Replace),
            ("c", "x", Repair::Reset),
        ];
        assert_eq!(
            conditions(&faults, "no driver", "GPUReady=False"),
            "GPUReady=False ReplacementRequired: b: y; needs to be replaced. a, c: x; needs a reset"
        );
        assert!(conditions(&[], "", "GPUReady=False").starts_with("GPUReady=True NoFault"));
    }

    #[test]
    fn a_healthy_node_becomes_unknown_only_when_its_driver_stays_away() {
        let mut present = Vec::new();
        for (state, expected) in [
            (CheckState::Interrupted, "Unknown"),
            (CheckState::Running, "False"),
            (CheckState::Interrupted, "False"),
            (CheckState::Stopped, "Unknown"),
        ] {
            let mut devices = DeviceHealthStates::default();
            devices.checked = Some(std::sync::Arc::new([(Hardware::Gpu, state)].into()));
            present = desired(&devices, &GpuCondition::default(), &present).unwrap();
            assert_eq!(present[0].status, expected);
        }
    }
}
