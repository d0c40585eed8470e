//! The section `sources.cpu`.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

/// Flags that nearly every CPU has, or that another label describes better.
#[rustfmt::skip]
const DEFAULT_DENIED: [&str; 26] = [
    "AVX10", "BMI1", "BMI2", "CLMUL", "CMOV", "CX16", "ERMS", "F16C", "HTT", "LZCNT", "MMX",
    "MMXEXT", "NX", "POPCNT", "RDRAND", "RDSEED", "RDTSCP", "SGX", "SGXLC", "SSE", "SSE2", "SSE3",
    "SSE4", "SSE42", "SSSE3", "TDX_GUEST",
];

/// The section `sources.cpu` of the worker's config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CpuConfig {
    /// Which CPU flags become labels. Rules see all of them.
    #[serde(deserialize_with = "null_as_default")]
    cpuid: FlagFilter,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct FlagFilter {
    /// Flags that get no label. It replaces the default list.
    #[serde(deserialize_with = "null_as_default")]
    attribute_blacklist: Vec<String>,
    /// If not empty, the only flags that get a label, whatever the other list says.
    #[serde(deserialize_with = "null_as_default")]
    attribute_whitelist: Vec<String>,
}

impl Default for FlagFilter {
    fn default() -> Self {
        Self {
            attribute_blacklist: DEFAULT_DENIED.map(str::to_owned).into(),
            attribute_whitelist: Vec::new(),
        }
    }
}

impl CpuConfig {
    /// Whether `flag` gets a label.
    pub fn labels_flag(&self, flag: &str) -> bool {
        if self.cpuid.attribute_whitelist.is_empty() {
            !self.cpuid.attribute_blacklist.iter().any(|it| it == flag)
        } else {
            self.cpuid.attribute_whitelist.iter().any(|it| it == flag)
        }
    }
}

/// Reads a key with no value as Go does: a list is emptied, and a section keeps its defaults.
fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
