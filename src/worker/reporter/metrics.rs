//! How reporting is going.

use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};

#[derive(Clone, Default)]
pub struct ReporterMetrics {
    pub connected: Gauge,
    pub accepted: Counter,
    pub refused: Counter,
    pub stream_failures: Counter,
}

impl ReporterMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "connected",
            "1 while a stream to the master is open",
            metrics.connected.clone(),
        );
        registry.register(
            "reports_accepted",
            "Reports that the master accepted",
            metrics.accepted.clone(),
        );
        registry.register(
            "reports_refused",
            "Reports that the master refused as too large or invalid",
            metrics.refused.clone(),
        );
        registry.register(
            "stream_failures",
            "Streams that broke or could not be opened",
            metrics.stream_failures.clone(),
        );
        metrics
    }
}
