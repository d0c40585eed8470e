//! What the helper tells the worker, over any stream socket: one JSON message a line.
//!
//! The helper sends `Hello`, then `Failed` or `Opened`, and then the rest for as long as the socket
//! is open. A worker that calls a helper in another pod opens with a `Hello` of its own, which has
//! the newest version that it speaks, and sends nothing more.
//!
//! The two may be of different releases, and each skips fields and kinds of message that it does not
//! know. For any other change, raise [`VERSION`], and go on speaking the older ones.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::devices::nvidia::inventory::{Gpu, Link};

pub const VERSION: u32 = 1;
/// Those of [`HelperMessage`], as they are written.
pub const KINDS: [&str; 6] = ["hello", "failed", "opened", "probe", "links", "event"];
/// A GPU with all its MIG devices takes 3 kB, and the links among 64 GPUs 600 kB.
pub const MAX_MESSAGE_BYTES: u64 = 1 << 20;
pub const MAX_GPUS: u32 = 64;
pub const PROBE_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HelperMessage {
    Hello {
        version: u32,
    },
    /// Nothing follows this.
    Failed(String),
    Opened(DriverInfo),
    /// One for each GPU in each [`PROBE_INTERVAL`], unless a call about that GPU hangs.
    Probe {
        index: u32,
        result: Result<Box<GpuSample>, ProbeFailure>,
    },
    /// Of the pairs of GPUs that could be read.
    Links(Vec<GpuLink>),
    Event(GpuEvent),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverInfo {
    pub version: String,
    pub cuda_version: Option<u32>,
    /// NVML counts once, when it is opened.
    pub gpu_count: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuSample {
    /// Without its links, and without what sysfs says.
    pub gpu: Gpu,
    /// Fields of `gpu` that are empty only because their query failed.
    pub unread: Vec<GpuField>,
    /// `None` if the driver does not say.
    pub recovery: Option<Recovery>,
    /// The GPU has events, but subscribing to them failed.
    #[serde(rename = "deaf")]
    pub cannot_subscribe: bool,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "HealthReadings::is_empty")]
    pub readings: HealthReadings,
}

/// The state of a GPU's hardware. A field is `None` if its query is not supported, or has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HealthReadings {
    /// An `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: Option<u32>,
    /// Uncorrected ECC errors since the last reset.
    pub uncorrected_errors: Option<u64>,
    pub row_remaps: Option<RowRemaps>,
    pub retired_pages: Option<u64>,
    pub retirement_pending: Option<bool>,
    pub sram_threshold_exceeded: Option<bool>,
    pub unrepairable_memory: Option<bool>,
    pub fabric: Option<FabricState>,
    pub nvlinks: Option<NvLinkStates>,
    /// Replays, recoveries and CRC errors of all links.
    pub nvlink_errors: Option<u64>,
    pub pcie_replays: Option<u64>,
    /// NVML's reasons for lowered clocks, a bit each.
    pub clock_events: Option<u64>,
}

impl HealthReadings {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowRemaps {
    /// The rows that were remapped for uncorrectable errors.
    pub uncorrectable: u64,
    pub pending: bool,
    pub failed: bool,
}

/// As in `nvmlGpuFabricInfo_v3_t`. What an older driver does not report is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FabricState {
    pub state: u32,
    pub status: u32,
    pub health_mask: u32,
    pub health_summary: u32,
}

/// A bit for each link that the GPU has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvLinkStates {
    pub up: u64,
    pub down: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GpuField {
    Minor,
    Memory,
    ComputeCapability,
    Clique,
}

/// What the driver says that a GPU needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Recovery {
    Nothing,
    /// Something other than a reset, such as stopping peer traffic, or a kind that is not known.
    Maintenance,
    Reset,
    Reboot,
}

impl Recovery {
    /// From an `nvmlDeviceGpuRecoveryAction_t`.
    pub fn of_action(action: u32) -> Self {
        match action {
            0 => Self::Nothing,
            // A plain reset, one after a drain, and one of the bus.
            1 | 4 | 6 => Self::Reset,
            2 | 7 => Self::Reboot,
            _ => Self::Maintenance,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeFailure {
    pub reason: String,
    /// NVML says that the GPU is out of order, so the failure is not transient.
    pub certain: bool,
    /// The driver is not loaded, or cannot be used from this process.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_driver_away: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuLink {
    pub from: String,
    pub to: String,
    pub link: Link,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuEvent {
    pub gpu: String,
    /// `None` for a double-bit ECC error.
    pub xid: Option<u64>,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_on_the_wire_are_those_of_version_1() {
        let read = |line| serde_json::from_str::<HelperMessage>(line).unwrap();
        let event = read(r#"{"event":{"gpu":"a","xid":79}}"#);
        assert!(matches!(event, HelperMessage::Event(it) if it.xid == Some(79)));
        let probe = read(r#"{"probe":{"index":0,"result":{"Ok":{"deaf":true}}}}"#);
        assert!(
            matches!(probe, HelperMessage::Probe { result: Ok(it), .. } if it.cannot_subscribe)
        );
    }
}
