//! The master's config file, which has NFD's format, and the settings that result from it and the
//! flags.

mod gpu_condition;
mod max_removals;
mod selector;

use std::{fmt, num::NonZeroUsize, str::FromStr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::Selector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    gpu_condition::{GpuCondition, RDMA_CONDITION},
    max_removals::{BrakeSettings, MaxRemovals},
    selector::NodeSelector,
};
use crate::{
    features::{Attributes, names},
    files::config::{ConfigFile, Ignored},
    gocompat::pattern::Pattern,
    rules::filter::{ItemKind, Policy},
};

/// How many updaters run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
pub struct Parallelism(#[schemars(with = "u32")] pub NonZeroUsize);

#[derive(Debug, thiserror::Error)]
#[error(
    "give a number of updaters from 1 to {MAX_PARALLELISM}; to stop writing, use `nodemark admin pause`"
)]
pub struct BadParallelism;

/// Each updater has its own connection, and an API server is saturated by far fewer than this.
const MAX_PARALLELISM: usize = 1000;

impl Default for Parallelism {
    fn default() -> Self {
        Self(NonZeroUsize::MIN.saturating_add(9))
    }
}

impl TryFrom<i64> for Parallelism {
    type Error = BadParallelism;

    fn try_from(number: i64) -> Result<Self, BadParallelism> {
        let number = usize::try_from(number)
            .ok()
            .filter(|&number| number <= MAX_PARALLELISM);
        number
            .and_then(NonZeroUsize::new)
            .map(Self)
            .ok_or(BadParallelism)
    }
}

impl FromStr for Parallelism {
    type Err = BadParallelism;

    fn from_str(text: &str) -> Result<Self, BadParallelism> {
        text.parse::<i64>().map_err(|_| BadParallelism)?.try_into()
    }
}

impl fmt::Display for Parallelism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The key of a taint that new nodes are given.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct StartupTaint(String);

impl TryFrom<String> for StartupTaint {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        const KUBERNETES: [&str; 3] = [
            "node.kubernetes.io",
            "node-role.kubernetes.io",
            "node.cloudprovider.kubernetes.io",
        ];
        names::check_key(&key).map_err(|error| {
            format!("give a taint's key alone, such as example.com/starting: {error}")
        })?;
        if (names::split(&key).0).is_some_and(|namespace| KUBERNETES.contains(&namespace)) {
            return Err("that taint is for Kubernetes to remove; give one of your own, such as example.com/starting".into());
        }
        Ok(Self(key))
    }
}

impl FromStr for StartupTaint {
    type Err = String;

    fn from_str(key: &str) -> Result<Self, String> {
        key.to_owned().try_into()
    }
}

/// The master's config file. `config/master.yaml` explains each key.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MasterConfig {
    no_publish: bool,
    extra_label_ns: Vec<String>,
    deny_label_ns: Vec<String>,
    label_white_list: Option<Pattern>,
    enable_taints: bool,
    nfd_api_parallelism: Parallelism,
    restrictions: Restrictions,
    max_removals: Option<MaxRemovals>,
    startup_taint: Option<StartupTaint>,
    #[schemars(with = "String")]
    startup_selector: NodeSelector,
    gpu_condition: GpuCondition,
    resync_period: Ignored,
    informer_page_size: Ignored,
    leader_election: Ignored,
    klog: Ignored,
}

impl ConfigFile for MasterConfig {}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[expect(clippy::struct_excessive_bools, reason = "the format is NFD's")]
struct Restrictions {
    #[schemars(with = "Option<WrittenSelector>")]
    node_feature_namespace_selector: Option<NamespaceSelector>,
    disable_labels: bool,
    disable_annotations: bool,
    disable_extended_resources: bool,
    deny_node_feature_labels: bool,
    allow_overwrite: bool,
}

impl Default for Restrictions {
    fn default() -> Self {
        Self {
            node_feature_namespace_selector: None,
            disable_labels: false,
            disable_annotations: false,
            disable_extended_resources: false,
            deny_node_feature_labels: false,
            allow_overwrite: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WrittenSelector")]
struct NamespaceSelector(Selector);

/// A label selector as it is written in the file. It has a type of its own so that unknown keys are
/// reported: `LabelSelector` ignores them, and a selector with a misspelt key would select
/// everything.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
struct WrittenSelector {
    match_labels: Attributes,
    match_expressions: Vec<WrittenRequirement>,
}

#[derive(Deserialize, JsonSchema)]
struct WrittenRequirement {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

impl TryFrom<WrittenSelector> for NamespaceSelector {
    type Error = kube::core::ParseExpressionError;

    fn try_from(written: WrittenSelector) -> Result<Self, Self::Error> {
        let requirements = written.match_expressions.into_iter().map(
            |WrittenRequirement {
                 key,
                 operator,
                 values,
             }| {
                LabelSelectorRequirement {
                    key,
                    operator,
                    values,
                }
            },
        );
        let selector = LabelSelector {
            match_labels: Some(written.match_labels),
            match_expressions: Some(requirements.collect()),
        };
        selector.try_into().map(Self)
    }
}

/// The label policy's flags, which override the config file. `nodemark labels` takes them too.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub struct PolicyFlags {
    /// Label namespaces to allow even if they are denied otherwise
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    extra_label_ns: Option<Vec<String>>,
    /// Label namespaces to deny: exact names, or *SUFFIX
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    deny_label_ns: Option<Vec<String>>,
    /// Publish only labels whose name, without its namespace, matches this pattern
    #[arg(long, value_name = "REGEX")]
    label_whitelist: Option<Pattern>,
    /// Leave keys without a namespace as they are, as NFD's gate DisableAutoPrefix does
    #[arg(long)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    disable_auto_prefix: bool,
}

/// All of the master's flags that override the config file.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub struct Overrides {
    /// How many Nodes are updated at once [default: 10]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub parallelism: Option<Parallelism>,
    /// Let rules set taints
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub enable_taints: Option<bool>,
    /// Do not write to any Node
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub no_publish: Option<bool>,
    /// Run beside NFD: write no Node, no custom resource and no Event, and show what would differ
    #[arg(long)]
    pub shadow: bool,
    /// How many nodes may lose one key in 10 minutes before the brake holds it: a count, or N% of the nodes that have the key; 100% turns the brake off. If set, every removal of a label or resource counts [default: 10%, and only changes that would evict pods count]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub max_removals: Option<MaxRemovals>,
    /// Remove the taint of this key from a node once it has its labels, and its GPUs are allocatable
    #[arg(long, value_name = "KEY")]
    pub startup_taint: Option<StartupTaint>,
    /// Keep the startup taint until the node's labels also match this selector
    #[arg(long, value_name = "SELECTOR")]
    pub startup_selector: Option<NodeSelector>,
    /// The Node condition for GPUs, and its status while there is a fault [default: GPUUnhealthy=True]
    #[arg(long, value_name = "TYPE=STATUS")]
    pub gpu_condition: Option<GpuCondition>,
    #[command(flatten)]
    pub policy: PolicyFlags,
}

/// The settings in force: the config file with the flags applied over it.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a switch of its own")]
pub struct Settings {
    pub policy: Policy,
    pub parallelism: Parallelism,
    /// Whether Nodes are written. It is false with `noPublish` and in shadow mode.
    pub publish: bool,
    pub shadow: bool,
    /// `None` if the brake is off.
    pub brake: Option<BrakeSettings>,
    pub startup_taint: Option<String>,
    pub startup_selector: NodeSelector,
    pub gpu_condition: GpuCondition,
    /// Whether to replace the value of a key that someone else has set.
    pub overwrite: bool,
    /// Whether to take only features, and no labels, from third parties' NodeFeatures.
    pub deny_feature_labels: bool,
    /// Selects the namespaces whose NodeFeatures count. `None` selects all.
    pub feature_namespaces: Option<Selector>,
    /// For the settings that another file would give.
    pub flags: Overrides,
}

impl Settings {
    pub fn new(file: &MasterConfig, flags: &Overrides) -> Self {
        let (file, flags) = (file.clone(), flags.clone());
        let restrictions = file.restrictions;
        let disabled = [
            (ItemKind::Label, restrictions.disable_labels),
            (ItemKind::Annotation, restrictions.disable_annotations),
            (ItemKind::Resource, restrictions.disable_extended_resources),
            (
                ItemKind::Taint,
                !flags.enable_taints.unwrap_or(file.enable_taints),
            ),
        ];
        let names = |flag: Option<Vec<String>>, file| {
            let names: Vec<String> = flag.unwrap_or(file);
            names
                .iter()
                .map(|name| name.trim().to_owned())
                .filter(|name| !name.is_empty())
                .collect()
        };
        Self {
            flags: flags.clone(),
            policy: Policy {
                bare_keys: flags.policy.disable_auto_prefix,
                denied_label_namespaces: names(flags.policy.deny_label_ns, file.deny_label_ns),
                extra_label_namespaces: names(flags.policy.extra_label_ns, file.extra_label_ns),
                label_pattern: flags.policy.label_whitelist.or(file.label_white_list),
                disabled: disabled
                    .into_iter()
                    .filter_map(|(kind, off)| off.then_some(kind))
                    .collect(),
            },
            parallelism: flags.parallelism.unwrap_or(file.nfd_api_parallelism),
            publish: !flags.no_publish.unwrap_or(file.no_publish) && !flags.shadow,
            shadow: flags.shadow,
            brake: BrakeSettings::new(flags.max_removals.or(file.max_removals)),
            startup_taint: (flags.startup_taint.or(file.startup_taint)).map(|taint| taint.0),
            startup_selector: flags.startup_selector.unwrap_or(file.startup_selector),
            gpu_condition: flags.gpu_condition.unwrap_or(file.gpu_condition),
            overwrite: restrictions.allow_overwrite,
            deny_feature_labels: restrictions.deny_node_feature_labels,
            feature_namespaces: restrictions
                .node_feature_namespace_selector
                .map(|selector| selector.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::config::{self, ConfigSource};

    #[test]
    fn the_example_shows_the_defaults() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/master.yaml").into();
        let loaded = config::load::<MasterConfig>(&ConfigSource {
            path,
            required: true,
        })
        .unwrap();
        assert_eq!(
            (loaded.value, loaded.warnings),
            (MasterConfig::default(), Vec::new())
        );
    }
}
