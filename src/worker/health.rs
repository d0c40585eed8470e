//! The worker's readiness and metrics.

use std::sync::Arc;

use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use tokio::sync::watch;

use super::{config::WorkerConfig, plugins, topology};
use crate::{
    features::Report,
    files::config::Live,
    ops::http::{self, Probe, register},
};

type Reports = watch::Receiver<Option<Arc<Report>>>;
type Configs = watch::Receiver<Live<WorkerConfig>>;

pub struct Health {
    pub connected: Gauge,
    pub accepted: Counter,
    pub refused: Counter,
    pub stream_failures: Counter,
    pub plugins: plugins::Metrics,
    pub topology: topology::Metrics,
    unknown_sets: Gauge,
    warnings: Gauge,
    config_error: Gauge,
    registry: Registry,
    reports: Reports,
    config: Configs,
}

impl Health {
    pub fn new(reports: Reports, config: Configs, nvidia_config_error: Gauge) -> Self {
        let mut registry = http::registry("nodemark_worker");
        let r = &mut registry;
        let help = "1 while NVIDIA's config is bad, or the named one is missing";
        register(r, "nvidia_config_error", help, nvidia_config_error);
        Self {
            connected: register(
                r,
                "connected",
                "1 while a stream to the master is open",
                Gauge::default(),
            ),
            accepted: register(
                r,
                "reports_accepted",
                "Reports that the master took",
                Counter::default(),
            ),
            refused: register(
                r,
                "reports_refused",
                "Reports that were past a limit",
                Counter::default(),
            ),
            stream_failures: register(
                r,
                "stream_failures",
                "Streams that broke or could not be opened",
                Counter::default(),
            ),
            unknown_sets: register(
                r,
                "unknown_sets",
                "Feature sets that cannot be read and have no saved value",
                Gauge::default(),
            ),
            warnings: register(
                r,
                "warnings",
                "Warnings in the newest report",
                Gauge::default(),
            ),
            config_error: register(
                r,
                "config_error",
                "1 while the config file is bad and the last good one is in force",
                Gauge::default(),
            ),
            plugins: plugins::Metrics::new(r),
            topology: topology::Metrics::new(r),
            registry,
            reports,
            config,
        }
    }
}

impl Probe for Health {
    /// A worker stays ready when the master goes away: that is no fault of the worker's, and must not
    /// hold up a rollout that has got past it.
    fn unready(&self) -> Option<String> {
        let waiting = self.accepted.get() == 0 && !self.config.borrow().value.core.no_publish;
        waiting.then(|| "the master has not accepted a report yet; the log says why".into())
    }

    fn metrics(&self) -> &Registry {
        let gauge = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        if let Some(report) = self.reports.borrow().as_ref() {
            self.unknown_sets
                .set(gauge(report.features.unknown().count()));
            self.warnings.set(gauge(report.warnings.len()));
        }
        let is_bad = self.config.borrow().error.is_some() || self.topology.config_error.get() > 0;
        self.config_error.set(is_bad.into());
        &self.registry
    }
}
