//! The custom resources of `fpga.intel.com/v2`, and the names that webhook and plugin must agree on.
//!
//! Doc comments on the specs are what `kubectl explain` prints.

#[cfg(test)]
mod tests;

use std::fmt;

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the name of every FPGA resource starts, alias or real.
pub const RESOURCE_PREFIX: &str = "fpga.intel.com/";
/// On a Node, this overrides the mode of its plugin.
pub const MODE_ANNOTATION: &str = "fpga.intel.com/device-plugin-mode";

/// The function, and the kind of region that it fits.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "fpga.intel.com",
    version = "v2",
    kind = "AcceleratorFunction",
    shortname = "af",
    namespaced,
    doc = "Lets new pods in this namespace ask for an FPGA function as fpga.intel.com/NAME."
)]
#[serde(rename_all = "camelCase")]
pub struct AcceleratorFunctionSpec {
    /// The ID of the function, in hex.
    #[schemars(regex(pattern = "^[0-9a-f]{8,40}$"))]
    pub afu_id: String,
    /// The ID of the region's interface, in hex.
    #[schemars(regex(pattern = "^[0-9a-f]{8,32}$"))]
    pub interface_id: String,
    /// `af` for a port that has the function already, `region` to have one programmed at the start.
    #[schemars(regex(pattern = "^(af|region)$"))]
    pub mode: String,
}

/// The kind of region.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "fpga.intel.com",
    version = "v2",
    kind = "FpgaRegion",
    shortname = "fpga",
    namespaced,
    doc = "Lets new pods in this namespace ask, as fpga.intel.com/NAME, for a region that they program themselves."
)]
#[serde(rename_all = "camelCase")]
pub struct FpgaRegionSpec {
    /// The ID of the region's interface, in hex.
    #[schemars(regex(pattern = "^[0-9a-f]{8,32}$"))]
    pub interface_id: String,
}

/// Who programs an FPGA: someone beforehand, the runtime's hook, or the pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Af,
    Region,
    Regiondevel,
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Af => "af",
            Self::Region => "region",
            Self::Regiondevel => "regiondevel",
        })
    }
}

/// The name under which the device plugin offers a programmed port. `None` unless the two IDs
/// together are valid hex bytes.
pub fn function_resource(interface_id: &str, afu_id: &str) -> Option<String> {
    let both = HEXLOWER.decode(format!("{interface_id}{afu_id}").as_bytes());
    // The IDs are encoded in base64, since in hex they would exceed the 63 characters of a resource
    // name.
    let both = BASE64URL_NOPAD.encode(&both.ok()?);
    let (interface, afu) = (interface_id.get(..3)?, afu_id.get(..3)?);
    Some(format!("{RESOURCE_PREFIX}af-{interface}.{afu}.{both}"))
}

/// The real name of a region.
pub fn region_resource(interface_id: &str) -> String {
    format!("{RESOURCE_PREFIX}region-{interface_id}")
}
