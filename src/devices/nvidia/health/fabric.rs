//! What NVML's state of the NVLink fabric means.

use crate::devices::nvidia::nvml::protocol::FabricState;

const NOT_STARTED: u32 = 1;
const IN_PROGRESS: u32 = 2;
const COMPLETED: u32 = 3;
/// The status of a GPU that has no fabric to register with.
const NOT_SUPPORTED: u32 = 3;

const SUMMARY_HEALTHY: u32 = 1;
const SUMMARY_UNHEALTHY: u32 = 2;
const SUMMARY_LIMITED: u32 = 3;

/// Where in the health mask each two-bit answer is.
const DEGRADED_BANDWIDTH: u32 = 0;
const ROUTE_RECOVERY: u32 = 2;
const ROUTE_UNHEALTHY: u32 = 4;
const ACCESS_TIMEOUT_RECOVERY: u32 = 6;

impl FabricState {
    /// `None` until the registration is over.
    pub fn has_failed_to_register(self) -> Option<bool> {
        (self.state == COMPLETED).then_some(!matches!(self.status, 0 | NOT_SUPPORTED))
    }

    /// `None` until the registration is over.
    pub fn is_unhealthy(self) -> Option<bool> {
        let is_misconfigured = self.health_mask >> 8 & 0xf >= 2;
        let is_usable = matches!(self.health_summary, SUMMARY_HEALTHY | SUMMARY_LIMITED);
        (self.state == COMPLETED).then_some(
            self.health_summary == SUMMARY_UNHEALTHY
                || self.has(ROUTE_UNHEALTHY)
                || is_misconfigured
                || (self.is_recovering() && !is_usable),
        )
    }

    pub fn warning(self) -> Option<&'static str> {
        if matches!(self.state, NOT_STARTED | IN_PROGRESS) {
            Some("it has not registered with the NVLink fabric yet")
        } else if self.has(DEGRADED_BANDWIDTH) || self.health_summary == SUMMARY_LIMITED {
            Some("the NVLink fabric's bandwidth is degraded")
        } else {
            self.is_recovering()
                .then_some("the NVLink fabric is recovering")
        }
    }

    fn is_recovering(self) -> bool {
        self.has(ROUTE_RECOVERY) || self.has(ACCESS_TIMEOUT_RECOVERY)
    }

    /// In an answer, 1 is yes, 2 is no, and 0 is not supported.
    fn has(self, answer: u32) -> bool {
        self.health_mask >> answer & 3 == 1
    }
}
