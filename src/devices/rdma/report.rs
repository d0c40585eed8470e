//! The ports as a feature set, and their faults as health. Pure.

use std::collections::BTreeMap;

use super::{NAME, history, sysfs::Port};
use crate::{
    api::v1::Repair,
    devices::{
        faults::Faults,
        health::{self, Unhealthy, UnhealthyReasons},
        provider::DeviceFindings,
    },
    features::{Attributes, FeatureSet, RDMA_FEATURE_SET, SetState},
};

/// Every fault of a port needs someone to look at its cable, its switch or its adapter.
pub const REPAIR: Repair = Repair::Inspect;

pub fn unhealthy_reasons(faults: &Faults) -> UnhealthyReasons {
    let mut unhealthy = UnhealthyReasons::new();
    // A port that flaps keeps that reason while it is down, so that each flap is no new change.
    for fault in &faults.faults {
        let state = Unhealthy {
            reason: history::describe(fault).0.into(),
            repair: REPAIR,
            since: Some(fault.first_seen),
        };
        if fault.check.as_deref() == Some(history::FLAPPING)
            || !unhealthy.contains_key(&fault.device)
        {
            unhealthy.insert(fault.device.clone(), state);
        }
    }
    unhealthy
}

/// `ports` is an error if they are unknown, and `None` if the machine has no RDMA.
pub fn findings(ports: Result<Option<&[Port]>, &str>, faults: &Faults) -> DeviceFindings {
    let mut findings = DeviceFindings {
        provider: NAME,
        ..DeviceFindings::default()
    };
    match ports {
        Ok(None) => {}
        Ok(Some(ports)) => {
            let unread = ports.iter().filter(|port| port.state.is_none());
            (findings.warnings).extend(
                unread.map(|port| format!("cannot read the state of RDMA port {}", port.name())),
            );
            findings
                .features
                .insert(RDMA_FEATURE_SET, features(ports, faults));
        }
        Err(reason) => {
            (findings.warnings).push(format!("{RDMA_FEATURE_SET} is unknown: {reason}"));
            findings
                .features
                .insert(RDMA_FEATURE_SET, SetState::Unknown(reason.into()));
        }
    }
    findings
}

/// One instance for each port, and for each that has vanished. An attribute whose value is not known
/// is left out.
fn features(ports: &[Port], faults: &Faults) -> FeatureSet {
    let mut failed: BTreeMap<_, _> = faults
        .faults
        .iter()
        .map(|it| (&it.parent, &it.device))
        .collect();
    let mut instances = Vec::new();
    for port in ports {
        let repair = failed.remove(&port.key()).map_or(Repair::None, |_| REPAIR);
        let attributes = [
            ("device", Some(port.device.clone())),
            ("port", Some(port.number.to_string())),
            ("link_layer", port.link_layer.clone()),
            ("state", port.state.clone()),
            ("rate", port.rate.map(|it| it.to_string())),
            (
                "virtual_function",
                Some(port.is_virtual_function.to_string()),
            ),
        ];
        instances.push(instance(attributes, repair));
    }
    for (device, port) in failed.values().filter_map(|name| name.rsplit_once('/')) {
        let attributes = [("device", device), ("port", port), ("state", "MISSING")];
        instances.push(instance(
            attributes.map(|(name, value)| (name, Some(value.into()))),
            REPAIR,
        ));
    }
    FeatureSet::of_instances(instances)
}

fn instance<const N: usize>(attributes: [(&str, Option<String>); N], repair: Repair) -> Attributes {
    (attributes.into_iter())
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .chain(health::attributes(repair))
        .collect()
}
