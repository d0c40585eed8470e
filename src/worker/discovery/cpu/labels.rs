//! The built-in labels that come from the `cpu.*` sets.

use super::security::CAPACITIES;
use crate::{
    features::{Attributes, Features, Packed},
    worker::config::CpuConfig,
};

/// Sets whose attributes are labels, and how those labels' names start.
const LABELLED: [(&str, &str); 7] = [
    ("cpu.coprocessor", "coprocessor."),
    ("cpu.cpuid", "cpuid."),
    ("cpu.cstate", "cstate."),
    ("cpu.model", "model."),
    ("cpu.pstate", "pstate."),
    ("cpu.security", "security."),
    ("cpu.sst", "power.sst_"),
];

/// The labels, named without their namespace and without `cpu-`.
pub fn labels(features: &Features, config: &CpuConfig) -> Attributes {
    let flags = features.get("cpu.cpuid").into_iter();
    let mut labels: Attributes = flags
        .flat_map(crate::features::FeatureSet::flag_names)
        .filter(|flag| config.labels_flag(flag))
        .map(|flag| (format!("cpuid.{flag}"), "true".to_owned()))
        .collect();
    for (set, prefix) in LABELLED {
        let elements = features.get(set).and_then(|set| set.attributes.as_ref());
        for (name, value) in elements.into_iter().flat_map(Packed::iter) {
            if !is_amount(name) {
                labels.insert(format!("{prefix}{name}"), value.into());
            }
        }
    }
    let topology = features.get("cpu.topology");
    if let Some(value) = topology.and_then(|set| set.attribute("hardware_multithreading")) {
        labels.insert("hardware_multithreading".into(), value.into());
    }
    labels
}

/// Amounts are there for rules to turn into extended resources.
fn is_amount(element: &str) -> bool {
    element == "sgx.epc" || CAPACITIES.iter().any(|&(name, ..)| name == element)
}
