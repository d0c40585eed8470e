//! What `nodemark gpu` shows of a node's GPUs. `-o json` prints these types as they are.

use jiff::Timestamp;
use serde::Serialize;

use super::faults::Fault;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuStatus {
    /// Whose GPUs were looked for.
    #[serde(skip)]
    pub vendors: Vec<&'static str>,
    pub driver_version: Option<String>,
    pub devices: Vec<DeviceStatus>,
    pub faults: Vec<FaultStatus>,
    pub warnings: Vec<String>,
}

/// A GPU, or a partition of one.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceStatus {
    pub index: String,
    pub uuid: String,
    pub name: String,
    pub bus_id: String,
    pub memory_mib: Option<u64>,
    pub healthy: bool,
    pub reason: Option<String>,
    pub cordoned: bool,
    /// What the driver has just said of a whole GPU's hardware, in the vendor's terms.
    pub readings: Option<serde_json::Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FaultStatus {
    pub device: String,
    #[serde(rename = "xid")]
    pub code: Option<u64>,
    pub check: Option<String>,
    pub repair: Option<&'static str>,
    pub reason: String,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// `None` for a fault that the settings ignore.
    pub cleared_by: Option<&'static str>,
}

impl FaultStatus {
    /// As yet without its repair and what clears it.
    pub(super) fn new(fault: &Fault, reason: String) -> Self {
        Self {
            device: fault.device.clone(),
            code: fault.code.filter(|_| fault.check.is_none()),
            check: fault.check.clone(),
            repair: None,
            reason,
            first_seen: fault.first_seen,
            last_seen: fault.last_seen,
            cleared_by: None,
        }
    }
}

impl GpuStatus {
    /// Adds another vendor's GPUs.
    pub fn extend(&mut self, other: Self) {
        self.vendors.extend(other.vendors);
        self.driver_version = self.driver_version.take().or(other.driver_version);
        self.devices.extend(other.devices);
        self.faults.extend(other.faults);
        self.warnings.extend(other.warnings);
    }
}
