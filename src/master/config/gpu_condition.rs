//! The name and the polarity of the Node condition for GPUs.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::features::names;

pub const RDMA_CONDITION: &str = "RDMAUnhealthy";
const TAKEN: [&str; 6] = [
    "Ready",
    "MemoryPressure",
    "DiskPressure",
    "PIDPressure",
    "NetworkUnavailable",
    RDMA_CONDITION,
];

/// A condition's type, and the status that it has while there is a fault, as in `GPUUnhealthy=True`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct GpuCondition {
    pub kind: String,
    pub is_true_on_fault: bool,
}

impl Default for GpuCondition {
    fn default() -> Self {
        Self {
            kind: "GPUUnhealthy".into(),
            is_true_on_fault: true,
        }
    }
}

impl FromStr for GpuCondition {
    type Err = String;

    /// The wrong polarity would have a repair controller replace every healthy node. So it must be
    /// given, and must not contradict the name.
    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, is_true_on_fault) = match text.trim().rsplit_once('=') {
            Some((kind, status)) if status.eq_ignore_ascii_case("true") => (kind, true),
            Some((kind, status)) if status.eq_ignore_ascii_case("false") => (kind, false),
            _ => return Err("give a condition's type and its status during a fault, such as GPUUnhealthy=True or AcceleratedHardwareReady=False".into()),
        };
        names::check_key(kind)
            .map_err(|error| format!("the condition's type is not valid: {error}"))?;
        if TAKEN.contains(&kind) {
            return Err(format!(
                "the condition {kind} has another meaning; give a type of your own"
            ));
        }
        let ends_in = |words: &[&str]| {
            words
                .iter()
                .any(|word| kind.to_ascii_lowercase().ends_with(word))
        };
        let implied = match () {
            () if ends_in(&[
                "unhealthy",
                "notready",
                "unready",
                "error",
                "problem",
                "fault",
            ]) =>
            {
                true
            }
            () if ends_in(&["healthy", "ready"]) => false,
            () => is_true_on_fault,
        };
        if implied != is_true_on_fault {
            let status = if implied { "True" } else { "False" };
            return Err(format!(
                "healthy nodes would look faulty; give the status during a fault: {kind}={status}"
            ));
        }
        Ok(Self {
            kind: kind.into(),
            is_true_on_fault,
        })
    }
}

impl TryFrom<String> for GpuCondition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_that_would_mislead_is_refused() {
        assert_eq!("GPUUnhealthy=true".parse(), Ok(GpuCondition::default()));
        assert!(
            !"AcceleratedHardwareReady=False"
                .parse::<GpuCondition>()
                .unwrap()
                .is_true_on_fault
        );
        for (text, cause) in [
            ("AcceleratedHardwareReady", "its status during a fault"),
            (
                "AcceleratedHardwareReady=True",
                "AcceleratedHardwareReady=False",
            ),
            ("GPUUnhealthy=False", "GPUUnhealthy=True"),
            ("Ready=False", "another meaning"),
            ("a b=True", "not valid"),
        ] {
            let error = text.parse::<GpuCondition>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
