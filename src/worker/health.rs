//! The worker's readiness and metrics.

use prometheus_client::{metrics::gauge::Gauge, registry::Registry};

use super::{config::ConfigUpdates, discovery::ReportUpdates, reporter, topology};
use crate::{
    devices::{self, WorkerProviders},
    ops::http::{self, HealthEndpoints, register},
};

pub struct WorkerHealth {
    pub reporter: reporter::ReporterMetrics,
    pub devices: devices::PluginMetrics,
    pub topology: topology::TopologyMetrics,
    unknown_sets: Gauge,
    warnings: Gauge,
    config_error: Gauge,
    registry: Registry,
    reports: ReportUpdates,
    config: ConfigUpdates,
}

impl WorkerHealth {
    pub fn new(reports: ReportUpdates, config: ConfigUpdates, providers: &WorkerProviders) -> Self {
        let mut registry = http::registry("nodemark_worker");
        let r = &mut registry;
        providers.register_metrics(r);
        Self {
            reporter: reporter::ReporterMetrics::new(r),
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
            devices: devices::PluginMetrics::new(r),
            topology: topology::TopologyMetrics::new(r),
            registry,
            reports,
            config,
        }
    }
}

impl HealthEndpoints for WorkerHealth {
    /// A worker stays ready when the master goes away. That is not the worker's fault, and turning
    /// unready would stall the DaemonSet's rollout.
    fn why_not_ready(&self) -> Option<String> {
        let waiting =
            self.reporter.accepted.get() == 0 && !self.config.borrow().value.core.no_publish;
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
