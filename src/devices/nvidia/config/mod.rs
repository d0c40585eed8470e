//! The config of NVIDIA's device plugin and of GFD, which loads as it is.

mod error;
mod follow;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
mod variables;

use std::{fmt::Display, str::FromStr};

use schemars::JsonSchema;
use serde::{
    Deserialize,
    de::{self, IgnoredAny, IntoDeserializer as _},
};

pub use self::{
    error::Error,
    follow::follow,
    sharing::{MAX_REPLICAS, SharedDevices, SharedResource, Sharing, SharingStrategy},
    source::{ConfigFlags, load, load_or_last_good},
};
use super::operator::DriverRoots;
use crate::{
    features::names,
    files::config::{ConfigFile, Ignored},
};

/// What the last good config is called in the state folder.
pub const SAVED_NAME: &str = "nvidia";
pub const MACHINE_TYPE_FILE: &str = "/sys/class/dmi/id/product_name";
pub const GKE_DRIVER_ROOT: &str = "/home/kubernetes/bin/nvidia";
/// Where NVIDIA's chart and the GPU Operator put it.
const MPS_ROOT: &str = "/run/nvidia/mps";

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NvidiaConfig {
    /// The version of the format. There is only this one.
    version: ConfigVersion,
    pub flags: FlagsSection,
    pub sharing: Sharing,
    pub imex: Imex,
    resources: ResourcesSection,
    /// Hand out GPUs as GKE does, for nodes that have no NVIDIA runtime.
    #[serde(skip)]
    pub gke: bool,
    /// This stands in for a named config that has never loaded, so nothing follows from it: no GPU
    /// is offered, and the labels are unknown.
    #[serde(skip)]
    pub pending: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
enum ConfigVersion {
    #[default]
    #[serde(rename = "v1", alias = "")]
    V1,
}

/// The file's `flags`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FlagsSection {
    pub mig_strategy: MigStrategy,
    /// Keep the labels, and offer the kubelet nothing. NVIDIA's programs ignore this key.
    pub labels_only: bool,
    /// Hand out the GPUs through DRA, and not as a device plugin. NVIDIA's programs ignore this key too.
    pub dra: bool,
    /// Unset, each of these three is up to the host: see `HostFacts::extras`.
    pub gds_enabled: Option<bool>,
    pub mofed_enabled: Option<bool>,
    pub gdrcopy_enabled: Option<bool>,
    pub plugin: PluginSection,
    pub gfd: Gfd,
    nvidia_driver_root: String,
    nvidia_dev_root: String,
    mps_root: String,
    /// Accepted, and has no effect: GPUs are found through NVML alone.
    device_discovery_strategy: DiscoveryStrategy,
    fail_on_init_error: Ignored,
    #[serde(rename = "useNodeFeatureAPI")]
    use_node_feature_api: Ignored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MigStrategy {
    #[default]
    None,
    Single,
    Mixed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum DiscoveryStrategy {
    #[default]
    Auto,
    Nvml,
    Tegra,
    Vfio,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PluginSection {
    pub pass_device_specs: bool,
    #[schemars(with = "Ignored")]
    pub device_list_strategy: ListStrategies,
    #[serde(rename = "deviceIDStrategy")]
    pub device_id_strategy: IdStrategy,
    pub cdi_annotation_prefix: String,
    /// The program that CDI hooks run, on the host.
    #[serde(rename = "nvidiaCTKPath")]
    pub nvidia_ctk_path: String,
    /// Where the driver's root is mounted in our own container.
    pub container_driver_root: String,
    pub shared_devices_allocation_policy: AllocationPolicy,
}

impl Default for PluginSection {
    fn default() -> Self {
        Self {
            pass_device_specs: false,
            device_list_strategy: ListStrategies(vec![ListStrategy::Envvar]),
            device_id_strategy: IdStrategy::Uuid,
            cdi_annotation_prefix: "cdi.k8s.io/".into(),
            nvidia_ctk_path: "/usr/bin/nvidia-ctk".into(),
            container_driver_root: "/driver-root".into(),
            shared_devices_allocation_policy: AllocationPolicy::Distributed,
        }
    }
}

/// A way to tell the container runtime which GPUs a container has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ListStrategy {
    Envvar,
    VolumeMounts,
    CdiAnnotations,
    CdiCri,
}

/// One or more.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "OneOrMore")]
pub struct ListStrategies(Vec<ListStrategy>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a word or a list of words")]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl TryFrom<OneOrMore> for ListStrategies {
    type Error = String;

    fn try_from(written: OneOrMore) -> Result<Self, String> {
        match written {
            OneOrMore::One(text) => text.parse(),
            OneOrMore::More(names) => names.join(",").parse(),
        }
    }
}

impl FromStr for ListStrategies {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_variants(text).map(Self)
    }
}

impl ListStrategies {
    pub fn has(&self, strategy: ListStrategy) -> bool {
        self.0.contains(&strategy)
    }

    pub fn any_cdi(&self) -> bool {
        self.has(ListStrategy::CdiAnnotations) || self.has(ListStrategy::CdiCri)
    }

    pub fn only_cdi(&self) -> bool {
        !self.has(ListStrategy::Envvar) && !self.has(ListStrategy::VolumeMounts)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IdStrategy {
    Uuid,
    Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AllocationPolicy {
    Distributed,
    Packed,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Gfd {
    pub no_timestamp: bool,
    pub machine_type_file: String,
    oneshot: Ignored,
    sleep_interval: Ignored,
    output_file: Ignored,
}

impl Default for Gfd {
    fn default() -> Self {
        Self {
            no_timestamp: false,
            machine_type_file: MACHINE_TYPE_FILE.into(),
            oneshot: Ignored,
            sleep_interval: Ignored,
            output_file: Ignored,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Imex {
    #[serde(rename = "channelIDs")]
    channel_ids: Vec<Channel>,
    pub required: bool,
}

/// Channel 0 is the only one that NVIDIA's plugin injects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
enum Channel {
    #[serde(rename = "0")]
    Zero,
}

impl Imex {
    /// Whether containers are to get channel 0.
    pub fn is_wanted(&self) -> bool {
        !self.channel_ids.is_empty()
    }
}

/// The file's `resources`, which NVIDIA's plugin reads and then ignores.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
struct ResourcesSection {
    #[schemars(with = "Ignored")]
    gpus: Vec<IgnoredAny>,
    #[schemars(with = "Ignored")]
    mig: Vec<IgnoredAny>,
}

impl Eq for ResourcesSection {}

impl ConfigFile for NvidiaConfig {}

impl NvidiaConfig {
    /// This, for the driver that the GPU Operator has validated.
    pub fn with_roots(&self, roots: &DriverRoots) -> Self {
        let mut config = self.clone();
        config.flags.nvidia_driver_root.clone_from(&roots.driver);
        config.flags.nvidia_dev_root.clone_from(&roots.dev);
        config.flags.plugin.container_driver_root.clear();
        config
    }

    /// Where the driver is installed, on the host.
    pub fn driver_root(&self) -> &str {
        or(
            &self.flags.nvidia_driver_root,
            if self.gke { GKE_DRIVER_ROOT } else { "/" },
        )
    }

    /// The folder on the host whose `dev` holds the driver's device nodes.
    pub fn dev_root(&self) -> &str {
        or(
            &self.flags.nvidia_dev_root,
            if self.gke { "/" } else { self.driver_root() },
        )
    }

    /// The folder on the host that MPS daemons and their clients share.
    pub fn mps_root(&self) -> &str {
        or(&self.flags.mps_root, MPS_ROOT)
    }

    /// Whether the kubelet is given device nodes.
    pub fn passes_nodes(&self) -> bool {
        let plugin = &self.flags.plugin;
        self.gke || (plugin.pass_device_specs && !plugin.device_list_strategy.only_cdi())
    }

    /// Whether grants name CDI devices, which then need specs.
    pub fn uses_cdi(&self) -> bool {
        self.serves_plugin() && !self.gke && self.flags.plugin.device_list_strategy.any_cdi()
    }

    /// Whether GPUs are handed out, in either way.
    pub fn serves(&self) -> bool {
        !self.pending && !self.flags.labels_only
    }

    pub fn serves_plugin(&self) -> bool {
        self.serves() && !self.flags.dra
    }

    pub fn serves_dra(&self) -> bool {
        self.serves() && self.flags.dra
    }

    /// All that the worker warns of.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.ineffective_settings();
        warnings.extend(self.difference_from_nvidia());
        warnings
    }

    /// A warning if the config is valid, but NVIDIA's plugin would offer other resources under it.
    pub fn difference_from_nvidia(&self) -> Option<String> {
        let warning = "NVIDIA config: rename and devices take effect here, but NVIDIA's plugin ignores \
                       them, so resources and labels differ from its own; remove them to keep those";
        (!self.gke && self.serves_plugin() && self.sharing.has_extensions()).then(|| warning.into())
    }

    /// Warnings about settings that do not do what they seem to.
    pub fn ineffective_settings(&self) -> Vec<String> {
        let (flags, sharing) = (&self.flags, &self.sharing);
        let annotation = format!("{}name", flags.plugin.cdi_annotation_prefix);
        let warnings = [
            (
                self.resources != ResourcesSection::default(),
                "resources is ignored, as it is by NVIDIA's plugin",
            ),
            (
                sharing.mps.is_some() && sharing.time_slicing.is_some(),
                "sharing.timeSlicing is ignored, because sharing.mps is set",
            ),
            (
                flags.dra && flags.labels_only,
                "flags.dra is ignored, because flags.labelsOnly is set",
            ),
            (
                self.serves_dra() && sharing.in_force().is_some(),
                "with flags.dra, sharing sets labels only; pods share a GPU by using one claim",
            ),
            (
                self.gke && sharing.in_force().is_some(),
                "with --gke, sharing sets labels only; gpu_config.json decides how GPUs are shared",
            ),
            (
                matches!(
                    flags.device_discovery_strategy,
                    DiscoveryStrategy::Tegra | DiscoveryStrategy::Vfio
                ),
                "flags.deviceDiscoveryStrategy is ignored: GPUs are found through NVML alone",
            ),
            (
                names::check_key(&annotation).is_err(),
                "flags.plugin.cdiAnnotationPrefix cannot begin an annotation's key; write one such \
                 as cdi.k8s.io/",
            ),
        ];
        (warnings.into_iter().filter(|&(applies, _)| applies))
            .map(|(_, warning)| format!("NVIDIA config: {warning}"))
            .collect()
    }
}

fn or<'a>(text: &'a str, default: &'a str) -> &'a str {
    if text.is_empty() { default } else { text }
}

/// Parses `text` as the name of an enum's variant.
fn parse_variant<'de, T: Deserialize<'de>>(text: &str) -> Result<T, String> {
    T::deserialize(text.trim().into_deserializer()).map_err(|UnknownVariant(cause)| cause)
}

/// Gives an unknown value in a variable the same message as it has in the file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UnknownVariant(String);

impl de::Error for UnknownVariant {
    fn custom<T: Display>(cause: T) -> Self {
        Self(cause.to_string())
    }

    fn unknown_variant(found: &str, wanted: &'static [&'static str]) -> Self {
        Self(format!(
            "expected one of {}, found \"{found}\"",
            wanted.join(", ")
        ))
    }
}

fn parse_variants<'de, T: Deserialize<'de>>(text: &str) -> Result<Vec<T>, String> {
    text.split(',').map(parse_variant).collect()
}
