//! The worker's config file. NFD's `nfd-worker.conf` loads as it is.

mod bus;
mod cpu;
mod fake;
mod kernel;
pub mod mistakes;

use std::{collections::BTreeSet, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;

use self::{bus::BusConfig, fake::FakeConfig, kernel::KernelConfig};
pub use self::{
    bus::{Bus, Pci, Usb},
    cpu::CpuConfig,
    mistakes::check_label,
};
use crate::{
    files::config::{ConfigFile, Ignored, LiveConfig},
    gocompat::{duration::GoDuration, pattern::Pattern},
    rules::custom::CustomRules,
};

/// The shortest time between two periodic scans.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// The config in force, which changes as its file is edited.
pub type ConfigUpdates = watch::Receiver<LiveConfig<WorkerConfig>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkerConfig {
    pub core: CoreConfig,
    pub sources: SourcesConfig,
}

impl ConfigFile for WorkerConfig {
    fn mistakes(&self) -> Vec<String> {
        mistakes::in_config(self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CoreConfig {
    /// Time between full scans. Zero or less: scan only when something changes.
    pub sleep_interval: GoDuration,
    /// The sources that are read.
    pub feature_sources: Vec<String>,
    /// The sources whose labels are reported.
    pub label_sources: Vec<String>,
    /// The old name of `labelSources`, which it overrides.
    pub sources: Option<Vec<String>>,
    /// Only labels whose name, after any `/`, matches are reported.
    pub label_white_list: Option<Pattern>,
    /// Send the master nothing.
    pub no_publish: bool,
    /// Sets to leave out of the report, by name or as `prefix*`. Their labels stay.
    pub no_publish_features: Vec<String>,
    pub klog: Ignored,
    pub owner_refs: Ignored,
    pub no_owner_refs: Ignored,
}

impl Default for CoreConfig {
    fn default() -> Self {
        Self {
            sleep_interval: GoDuration::from_secs(60),
            feature_sources: vec!["all".into()],
            label_sources: vec!["all".into()],
            sources: None,
            label_white_list: None,
            no_publish: false,
            no_publish_features: Vec::new(),
            klog: Ignored,
            owner_refs: Ignored,
            no_owner_refs: Ignored,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SourcesConfig {
    pub cpu: CpuConfig,
    pub custom: CustomRules,
    pub fake: FakeConfig,
    pub kernel: KernelConfig,
    pub local: Ignored,
    pub pci: BusConfig<Pci>,
    pub usb: BusConfig<Usb>,
}

impl CoreConfig {
    pub fn interval(&self) -> Option<Duration> {
        Some(self.sleep_interval.positive()?.max(MIN_INTERVAL))
    }

    /// Whether the sets of `source` are read.
    pub fn reads(&self, source: &str) -> bool {
        selects(&self.feature_sources, source)
    }

    /// Whether the labels of `source` are reported.
    pub fn labels(&self, source: &str) -> bool {
        selects(self.sources.as_ref().unwrap_or(&self.label_sources), source)
    }

    /// Whether the set `name` goes into the report.
    pub fn publishes(&self, name: &str) -> bool {
        let mut patterns = self.no_publish_features.iter();
        !patterns.any(|pattern| hides(pattern, name))
    }

    /// Warnings about names that are not among `sources` and patterns that match none of `sets`.
    pub fn check(&self, sources: &BTreeSet<&str>, sets: &BTreeSet<&str>) -> Vec<String> {
        let lists = [
            ("featureSources", self.feature_sources.as_slice()),
            ("labelSources", &self.label_sources),
            ("sources", self.sources.as_deref().unwrap_or_default()),
        ];
        let mut warnings = Vec::new();
        for (key, list) in lists {
            for name in list.iter().filter(|&name| name != "all") {
                if !sources.contains(name.strip_prefix('-').unwrap_or(name)) {
                    let known = sources.iter().copied().collect::<Vec<_>>().join(", ");
                    warnings.push(format!(
                        "core.{key}: \"{name}\" is ignored; the sources are {known}"
                    ));
                }
            }
        }
        for pattern in &self.no_publish_features {
            if !sets.iter().any(|set| hides(pattern, set)) {
                warnings.push(format!(
                    "core.noPublishFeatures: \"{pattern}\" names no set"
                ));
            }
        }
        warnings
    }
}

/// Whether `list` turns `source` on. The last entry that names it decides, and `all` does not
/// include `fake`.
fn selects(list: &[String], source: &str) -> bool {
    let choice = |entry: &String| match entry.strip_prefix('-') {
        Some(name) => (name == source).then_some(false),
        None => (entry == source || (entry == "all" && source != "fake")).then_some(true),
    };
    list.iter().rev().find_map(choice).unwrap_or(false)
}

fn hides(pattern: &str, set: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(prefix) => set.starts_with(prefix),
        None => pattern == set,
    }
}
