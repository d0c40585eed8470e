//! The metrics of each resource.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::ops::http::register;

type SeriesLabels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct PluginMetrics {
    devices: Family<SeriesLabels, Gauge>,
    registered: Family<SeriesLabels, Gauge>,
    allocations: Family<SeriesLabels, Counter>,
}

impl PluginMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            devices: register(
                registry,
                "plugin_devices",
                "Devices on offer, by resource and health",
                Family::default(),
            ),
            registered: register(
                registry,
                "plugin_registered",
                "1 while the kubelet watches the resource",
                Family::default(),
            ),
            allocations: register(
                registry,
                "plugin_allocations",
                "Calls to Allocate, by resource and result",
                Family::default(),
            ),
        }
    }

    pub(super) fn add(&self, resource: &str) -> ResourceMetrics {
        let [
            healthy,
            unhealthy,
            cordoned,
            draining,
            plain,
            granted,
            failed,
        ] = labels(resource);
        ResourceMetrics {
            healthy: self.devices.get_or_create_owned(&healthy),
            unhealthy: self.devices.get_or_create_owned(&unhealthy),
            cordoned: self.devices.get_or_create_owned(&cordoned),
            draining: self.devices.get_or_create_owned(&draining),
            registered: self.registered.get_or_create_owned(&plain),
            granted: self.allocations.get_or_create_owned(&granted),
            failed: self.allocations.get_or_create_owned(&failed),
        }
    }

    /// Volumes keep coming and going, so the series of a resource are removed with it.
    pub(super) fn remove(&self, resource: &str) {
        for labels in labels(resource) {
            self.devices.remove(&labels);
            self.registered.remove(&labels);
            self.allocations.remove(&labels);
        }
    }
}

fn labels(resource: &str) -> [SeriesLabels; 7] {
    let plain = ("resource", resource.to_owned());
    let with = |key, value: &str| vec![plain.clone(), (key, value.into())];
    [
        with("health", "healthy"),
        with("health", "unhealthy"),
        with("health", "cordoned"),
        with("health", "draining"),
        vec![plain.clone()],
        with("result", "granted"),
        with("result", "failed"),
    ]
}

/// The series of one resource.
pub struct ResourceMetrics {
    pub healthy: Gauge,
    pub unhealthy: Gauge,
    pub cordoned: Gauge,
    pub draining: Gauge,
    pub registered: Gauge,
    pub granted: Counter,
    pub failed: Counter,
}
