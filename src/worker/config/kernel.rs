//! The section `sources.kernel`.

use schemars::JsonSchema;
use serde::Deserialize;

/// `sources.kernel`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct KernelConfig {
    /// A kernel config to try before the usual places. The host root is not put in front.
    pub kconfig_file: String,
    /// The options that become labels, without `CONFIG_`.
    pub config_opts: Vec<String>,
}

impl Default for KernelConfig {
    fn default() -> Self {
        let options = ["NO_HZ", "NO_HZ_IDLE", "NO_HZ_FULL", "PREEMPT"];
        Self {
            kconfig_file: String::new(),
            config_opts: options.map(String::from).into(),
        }
    }
}
