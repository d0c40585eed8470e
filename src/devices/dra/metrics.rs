//! The worker's metrics about DRA.

use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};

#[derive(Clone, Debug, Default)]
pub struct DraMetrics {
    pub(super) error: Gauge,
    pub(super) devices: Gauge,
    pub(super) claims: Gauge,
    pub(super) prepare_failures: Counter,
}

impl DraMetrics {
    pub fn register(&self, registry: &mut Registry) {
        let help =
            "1 while DRA is on, and something keeps it from serving; `admin status` says what";
        registry.register("dra_error", help, self.error.clone());
        let help = "Devices in this node's ResourceSlice";
        registry.register("dra_devices", help, self.devices.clone());
        let help =
            "Claims that are prepared on this node, or that the kubelet has tried to prepare";
        registry.register("dra_claims", help, self.claims.clone());
        let help = "Calls to prepare a claim that have failed";
        registry.register("dra_prepare_failures", help, self.prepare_failures.clone());
    }
}
