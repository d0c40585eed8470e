//! NVIDIA's environment variables, which override the file.

use std::{collections::BTreeMap, env, fmt};

use super::{NvidiaConfig, error::Error, parse_variant, parse_variants};

#[derive(Clone, Default)]
pub struct Variables(BTreeMap<String, String>);

/// Prints no values, since the environment may hold secrets.
impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Variables")
    }
}

/// Empty variables are dropped, since charts set a variable to "" when they mean to leave it out.
impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|(k, v)| (k.into(), v.into()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }
}

type Setter = fn(&mut NvidiaConfig, &str) -> Result<(), String>;

/// Each row's first variable that is set gives the value.
macro_rules! settings {
    ($($($name:literal)|+ => $($field:ident).+ = $parse:expr;)+) => {
        &[$((&[$($name),+], |config, text| {
            config.$($field).+ = $parse(text)?.into();
            Ok(())
        })),+]
    };
}

const SETTINGS: &[(&[&str], Setter)] = settings! {
    "MIG_STRATEGY" | "GFD_MIG_STRATEGY" => flags.mig_strategy = parse_variant::<super::MigStrategy>;
    "NVIDIA_DRIVER_ROOT" => flags.nvidia_driver_root = any;
    "NVIDIA_DEV_ROOT" => flags.nvidia_dev_root = any;
    "MPS_ROOT" => flags.mps_root = any;
    "GDS_ENABLED" => flags.gds_enabled = boolean;
    "MOFED_ENABLED" => flags.mofed_enabled = boolean;
    "GDRCOPY_ENABLED" => flags.gdrcopy_enabled = boolean;
    "DEVICE_DISCOVERY_STRATEGY" => flags.device_discovery_strategy = parse_variant::<super::DiscoveryStrategy>;
    "PASS_DEVICE_SPECS" => flags.plugin.pass_device_specs = boolean;
    "DEVICE_LIST_STRATEGY" => flags.plugin.device_list_strategy = str::parse::<super::ListStrategies>;
    "DEVICE_ID_STRATEGY" => flags.plugin.device_id_strategy = parse_variant::<super::IdStrategy>;
    "CDI_ANNOTATION_PREFIX" => flags.plugin.cdi_annotation_prefix = any;
    "NVIDIA_CDI_HOOK_PATH" | "NVIDIA_CTK_PATH" => flags.plugin.nvidia_ctk_path = any;
    "DRIVER_ROOT_CTR_PATH" | "CONTAINER_DRIVER_ROOT" => flags.plugin.container_driver_root = any;
    "SHARED_DEVICES_ALLOCATION_POLICY" =>
        flags.plugin.shared_devices_allocation_policy = parse_variant::<super::AllocationPolicy>;
    "GFD_NO_TIMESTAMP" => flags.gfd.no_timestamp = boolean;
    "GFD_MACHINE_TYPE_FILE" => flags.gfd.machine_type_file = any;
    "IMEX_CHANNEL_IDS" => imex.channel_ids = parse_variants::<super::Channel>;
    "IMEX_REQUIRED" => imex.required = boolean;
};

/// What the GPU Operator sets for NVIDIA's plugin, by the first name of its row.
const OPERATOR_DEFAULTS: [(&str, &str); 6] = [
    ("MIG_STRATEGY", "single"),
    ("MPS_ROOT", "/run/nvidia/mps"),
    ("PASS_DEVICE_SPECS", "true"),
    ("DEVICE_LIST_STRATEGY", "cdi-annotations,cdi-cri"),
    ("DEVICE_ID_STRATEGY", "uuid"),
    (
        "NVIDIA_CDI_HOOK_PATH",
        "/usr/local/nvidia/toolkit/nvidia-cdi-hook",
    ),
];

impl Variables {
    pub fn of_process() -> Self {
        (env::vars_os())
            .map(|(name, value)| [name, value].map(|it| it.to_string_lossy().into_owned()))
            .map(|[name, value]| (name, value))
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn apply(&self, config: &mut NvidiaConfig, is_under_operator: bool) -> Result<(), Error> {
        for (names, set) in SETTINGS {
            let given = names.iter().find_map(|&it| Some((it, self.get(it)?)));
            let implied = OPERATOR_DEFAULTS
                .into_iter()
                .find(|(name, _)| names.contains(name));
            if let Some((name, text)) = given.or(implied.filter(|_| is_under_operator)) {
                set(config, text).map_err(|cause| Error::Variable { name, cause })?;
            }
        }
        Ok(())
    }
}

#[expect(
    clippy::unnecessary_wraps,
    reason = "it stands among parsers that fail"
)]
fn any(text: &str) -> Result<&str, String> {
    Ok(text)
}

/// As Go's `ParseBool` reads it.
fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(format!("expected true or false, found \"{text}\"")),
    }
}
