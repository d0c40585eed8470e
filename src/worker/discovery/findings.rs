//! What one source contributes to the report.

use std::{sync::Arc, time::Duration};

use crate::{
    devices::DeviceFindings,
    features::{Attributes, Features},
    rules::custom::CustomRules,
};

/// The result of reading one source.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    pub features: Features,
    /// From `features.d`.
    pub files: Vec<LabelFile>,
    /// From the device providers. Their labels come last, and the worker's config filters neither
    /// those nor their sets.
    pub devices: Vec<DeviceFindings>,
    /// From `custom.d`.
    pub rules: Vec<Arc<CustomRules>>,
    pub warnings: Vec<String>,
    /// How long until this changes even if no file does.
    pub valid_for: Option<Duration>,
    /// These findings include something that was removed from its file a moment ago, and may come
    /// back.
    pub provisional: bool,
}

/// The labels of one file in `features.d`.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelFile {
    pub name: String,
    pub labels: Attributes,
    /// The keys whose value cannot be a label's.
    pub invalid: Vec<String>,
}

impl Findings {
    pub fn of_devices(devices: Vec<DeviceFindings>) -> Self {
        let sets = devices.iter().flat_map(|found| found.features.iter());
        Self {
            features: sets.map(|(name, set)| (name.into(), set.clone())).collect(),
            warnings: devices
                .iter()
                .flat_map(|found| found.warnings.clone())
                .collect(),
            devices,
            ..Self::default()
        }
    }
}
