//! How the scans are going.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

#[derive(Clone, Default)]
pub struct TopologyMetrics {
    pub(super) scans: Family<[(&'static str, &'static str); 1], Counter>,
    pub(super) failures: Counter,
    pub(super) stale: Gauge,
    /// 1 while the topology config is bad. It shows in the worker's own `config_error`.
    pub config_error: Gauge,
}

impl TopologyMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "topology_scans",
            "Scans of the NUMA zones, by trigger",
            metrics.scans.clone(),
        );
        registry.register(
            "topology_scan_failures",
            "Scans that failed: the kubelet was down, slow or made no sense, or sysfs unreadable",
            metrics.failures.clone(),
        );
        registry.register(
            "topology_stale",
            "1 while the newest scan has failed and the last good one stands",
            metrics.stale.clone(),
        );
        metrics
    }
}
