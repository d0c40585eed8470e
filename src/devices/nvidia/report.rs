//! The GPUs' labels and features in the worker's report. Pure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    NAME,
    config::NvidiaConfig,
    facts::HostFacts,
    labels::{clique_conflict, features, labels},
    observed::{GpuPresence, ObservedGpus},
};
use crate::{
    devices::provider::{DeviceFindings, ReplacedFile},
    features::{Attributes, GPU_FEATURE_SET, SetState},
    files::config::LiveConfig,
};

pub const MPS_CAPABLE: &str = "nvidia.com/mps.capable";
const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";
/// A set that is reported only as unknown, when the host's files cannot be read. It makes the
/// master hold the labels that come from them.
const HOST_SET: &str = "nvidia.host";

/// Likewise for `gpu.clique`, when the GPUs disagree on it.
const CLIQUE_SET: &str = "nvidia.clique";

const GFD_FILE: ReplacedFile = ReplacedFile {
    name: "gfd",
    reason: "the worker's own GPU labels take the place of GFD's",
};

/// The config that labels follow from, or why there is none.
pub fn config_for_labels(
    live: &LiveConfig<NvidiaConfig>,
    is_chosen: bool,
) -> Result<&NvidiaConfig, &str> {
    if !is_chosen {
        Err("the master has not yet said which NVIDIA config applies")
    } else if live.value.pending {
        Err(live
            .error
            .as_deref()
            .unwrap_or("no NVIDIA config has loaded"))
    } else {
        Ok(&live.value)
    }
}

/// What was last reported, which outlives a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportedLabels {
    pub facts: HostFacts,
    /// Without the timestamp.
    labels: Attributes,
    /// How many GPUs they were made of.
    gpus: usize,
    /// When `labels` last changed, in Unix seconds; `None` if the config wants no such label.
    timestamp: Option<i64>,
}

impl ReportedLabels {
    /// `config` is from [`config_for_labels`].
    pub fn update(
        &mut self,
        observed: &ObservedGpus,
        config: Result<&NvidiaConfig, &str>,
        facts: &HostFacts,
        now: Timestamp,
    ) -> DeviceFindings {
        let mut findings = DeviceFindings {
            provider: NAME,
            warnings: observed.warnings.clone(),
            ..DeviceFindings::default()
        };
        let mut same_for_all_gpus = Attributes::new();
        let reading = match (&observed.gpus, config) {
            (GpuPresence::Absent, _) => {
                *self = Self::default();
                return findings;
            }
            (GpuPresence::Unknown(reason), _) => {
                findings
                    .warnings
                    .push(format!("{GPU_FEATURE_SET} is unknown: {reason}"));
                SetState::Unknown(reason.clone())
            }
            (GpuPresence::Found(inventory), _)
                if let Some(incomplete_reason) = &observed.incomplete_reason
                    && (self.labels.is_empty() || inventory.gpus.len() < self.gpus) =>
            {
                findings.warnings.push(format!(
                    "most GPU labels stay as they are: {incomplete_reason}"
                ));
                if let Ok(config) = config {
                    same_for_all_gpus = labels(inventory, config, facts);
                    same_for_all_gpus.retain(|key, value| is_same_for_all_gpus(key, value, config));
                }
                SetState::Unknown(incomplete_reason.clone())
            }
            (GpuPresence::Found(_), Err(reason)) if self.labels.is_empty() => {
                SetState::Unknown(reason.into())
            }
            (GpuPresence::Found(inventory), Err(_)) => {
                features(inventory, &observed.unhealthy).into()
            }
            (GpuPresence::Found(inventory), Ok(config)) => {
                let labels = labels(inventory, config, facts);
                let kept = self.timestamp.filter(|_| labels == self.labels);
                let is_dated = !labels.is_empty() && !config.flags.gfd.no_timestamp;
                *self = Self {
                    facts: facts.clone(),
                    timestamp: is_dated.then(|| kept.unwrap_or(now.as_second())),
                    labels,
                    gpus: inventory.gpus.len(),
                };
                features(inventory, &observed.unhealthy).into()
            }
        };
        findings.features.insert(GPU_FEATURE_SET, reading);
        findings.replaces = findings.features.get(GPU_FEATURE_SET).map(|_| GFD_FILE);
        findings.labels = self.labels.clone();
        findings.labels.extend(same_for_all_gpus);
        let timestamp = self.timestamp.map(|it| (TIMESTAMP.into(), it.to_string()));
        findings.labels.extend(timestamp);

        if let Some(conflict) = observed.inventory().and_then(|it| clique_conflict(it)) {
            (findings.warnings).push(format!("nvidia.com/gpu.clique stays as it is: {conflict}"));
            findings
                .features
                .insert(CLIQUE_SET, SetState::Unknown(conflict));
        }
        findings.warnings.extend_from_slice(&facts.failures);
        if !facts.failures.is_empty() && (facts.vgpu.is_none() || facts.machine_type.is_none()) {
            let reason = SetState::Unknown(facts.failures.join("; "));
            findings.features.insert(HOST_SET, reason);
        }
        findings
    }
}

/// Whether this label can be set although only some GPUs have answered. `mps.capable` is needed
/// early, since the MPS pod selects nodes by it.
fn is_same_for_all_gpus(key: &str, value: &str, config: &NvidiaConfig) -> bool {
    key.starts_with("nvidia.com/cuda.")
        || (key == MPS_CAPABLE && value == config.sharing.is_mps().to_string())
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use super::*;
    use crate::devices::{
        health::{Monitoring, UnhealthyReasons},
        nvidia::inventory::{Gpu, Inventory},
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn seen(gpus: GpuPresence) -> ObservedGpus {
        ObservedGpus {
            gpus,
            unhealthy: UnhealthyReasons::new(),
            incomplete_reason: None,
            last_faults: BTreeMap::new(),
            is_starting: false,
            is_released: false,
            monitoring: Monitoring::Active,
            warnings: Vec::new(),
        }
    }

    fn found(count: usize) -> ObservedGpus {
        let gpu = Gpu {
            name: "Tesla T4".into(),
            ..Gpu::default()
        };
        seen(GpuPresence::Found(Arc::new(Inventory {
            driver_version: "550.54.15".into(),
            gpus: vec![gpu; count],
            ..Inventory::default()
        })))
    }

    #[test]
    fn the_timestamp_moves_only_with_another_label() {
        let (mut reported, config) = (ReportedLabels::default(), NvidiaConfig::default());
        let mut stamp = |gpus: &ObservedGpus, now| {
            let findings = reported.update(gpus, Ok(&config), &HostFacts::default(), at(now));
            findings.labels.get(TIMESTAMP).cloned()
        };
        assert_eq!(stamp(&found(1), 10).as_deref(), Some("10"));
        assert_eq!(stamp(&found(1), 20).as_deref(), Some("10"));
        assert_eq!(stamp(&found(2), 30).as_deref(), Some("30"));
        assert_eq!(stamp(&found(0), 40), None);
        assert_eq!(stamp(&seen(GpuPresence::Absent), 50), None);
    }

    #[test]
    fn without_a_config_the_labels_are_the_last_ones_or_unknown() {
        let (mut reported, facts) = (ReportedLabels::default(), HostFacts::default());
        let never = reported.update(&found(1), Err("why"), &facts, at(1));
        assert_eq!(
            never.features.unknown().collect::<Vec<_>>(),
            [(GPU_FEATURE_SET, "why")]
        );
        assert!(never.labels.is_empty());

        let good = reported.update(&found(1), Ok(&NvidiaConfig::default()), &facts, at(2));
        let later = reported.update(&found(1), Err("why"), &facts, at(3));
        assert_eq!(later.labels["nvidia.com/gpu.count"], "1");
        assert_eq!(later.labels, good.labels);
        assert_eq!(later.features, good.features);
    }

    #[test]
    fn some_of_the_gpus_give_all_labels_only_if_no_more_were_ever_labelled() {
        let (mut reported, config) = (ReportedLabels::default(), NvidiaConfig::default());
        let mut update = |count, incomplete_reason: Option<&str>| {
            let incomplete_reason = incomplete_reason.map(String::from);
            let observed = ObservedGpus {
                incomplete_reason,
                ..found(count)
            };
            let findings = reported.update(&observed, Ok(&config), &HostFacts::default(), at(1));
            let labels = findings.labels;
            assert_eq!(labels["nvidia.com/mps.capable"], "false");
            let is_known = findings.features.get(GPU_FEATURE_SET).is_some();
            (labels.get("nvidia.com/gpu.count").cloned(), is_known)
        };
        assert_eq!(update(1, Some("gap")), (None, false));
        assert_eq!(update(2, None), (Some("2".into()), true));
        assert_eq!(update(1, Some("gap")), (Some("2".into()), false));
        assert_eq!(update(3, Some("gap")), (Some("3".into()), true));
    }

    #[test]
    fn a_fact_that_was_never_read_holds_back_removals() {
        let facts = HostFacts {
            failures: vec!["no access".into()],
            ..HostFacts::default()
        };
        let config = NvidiaConfig::default();
        let findings = ReportedLabels::default().update(&found(1), Ok(&config), &facts, at(1));
        let unknown: Vec<_> = findings.features.unknown().collect();
        assert_eq!(unknown, [(HOST_SET, "no access")]);
    }
}
