//! The checks that a GPU can fail, other than by an Xid, and what each means for its service.

use crate::api::v1::Repair;

/// Its `Debug` form is its name in the fault file and in `DP_DISABLE_HEALTHCHECKS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Unresponsive,
    Missing,
    Unlisted,
    ResetRequest,
    RebootRequest,
    UncorrectedEcc,
    RowRemap,
    RetiredPages,
    SramThreshold,
    UnrepairableMemory,
    FabricRegistration,
    FabricHealth,
    NvLink,
    NvSwitch,
}

/// What failing a check means.
pub struct Consequence {
    pub reason: &'static str,
    pub repair: Repair,
    /// What ends the fault, other than `gpu clear`.
    pub cleared_by: &'static str,
    /// A reboot does not.
    pub is_persistent: bool,
}

impl Check {
    pub const ALL: [Self; 14] = [
        Self::Unresponsive,
        Self::Missing,
        Self::Unlisted,
        Self::ResetRequest,
        Self::RebootRequest,
        Self::UncorrectedEcc,
        Self::RowRemap,
        Self::RetiredPages,
        Self::SramThreshold,
        Self::UnrepairableMemory,
        Self::FabricRegistration,
        Self::FabricHealth,
        Self::NvLink,
        Self::NvSwitch,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|check| check.name().eq_ignore_ascii_case(name))
    }

    /// Whether it only shows that something is wrong, so that any other fault is the better reason.
    pub fn is_symptom(self) -> bool {
        matches!(
            self,
            Self::Unresponsive | Self::ResetRequest | Self::RebootRequest
        )
    }

    pub fn consequence(self) -> Consequence {
        use Repair::{Inspect, Reboot, Replace, Reset};
        const NEW_GPU: &str = "a new GPU";
        let (reason, repair, cleared_by) = match self {
            Self::Unresponsive => ("the GPU does not answer", Reboot, "an answer from the GPU"),
            Self::Missing => (
                "missing from the PCI bus",
                Inspect,
                "its return, or a new GPU",
            ),
            Self::Unlisted => (
                "on the PCI bus, but NVML does not find it",
                Inspect,
                "NVML's finding it",
            ),
            Self::ResetRequest => (
                "the driver asks for a reset",
                Reset,
                "a GPU reset, or a reboot",
            ),
            Self::RebootRequest => ("the driver asks for a reboot", Reboot, "a reboot"),
            Self::UncorrectedEcc => ("uncorrected ECC errors", Reset, "a GPU reset, or a reboot"),
            Self::RowRemap => ("a row remap has failed", Replace, NEW_GPU),
            Self::RetiredPages => ("too many memory pages are retired", Replace, NEW_GPU),
            Self::SramThreshold => ("SRAM errors are past their threshold", Replace, NEW_GPU),
            Self::UnrepairableMemory => ("its memory is beyond repair", Replace, NEW_GPU),
            Self::FabricRegistration => (
                "fabric registration has failed",
                Inspect,
                "a registration that works",
            ),
            Self::FabricHealth => (
                "the NVLink fabric is unhealthy",
                Inspect,
                "a healthy fabric",
            ),
            Self::NvLink => ("an NVLink is down", Inspect, "the link's coming up"),
            Self::NvSwitch => ("an NVSwitch has failed", Reboot, "a reboot"),
        };
        Consequence {
            reason,
            repair,
            cleared_by,
            is_persistent: repair >= Inspect,
        }
    }
}
