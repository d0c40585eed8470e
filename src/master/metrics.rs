//! The master's metrics. None has a label per node.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    api::v1::Status,
    ops::http::{self, register},
    rules::holds::HoldReason,
};

/// Counters that differ in one label.
type Counters = Family<[(&'static str, &'static str); 1], Counter>;
type Gauges = Family<[(&'static str, &'static str); 1], Gauge>;

/// Handles to the master's metrics. Their help texts in [`Self::new`] say what each measures.
pub struct MasterMetrics {
    pub queue_wait: Histogram,
    pub update_duration: Histogram,
    pub retries: Counter,
    pub failures: Counter,
    pub conflicts: Counter,
    pub writes: Counters,
    pub reports: Counters,
    pub topologies: Counters,
    pub refused_calls: Counters,
    pub dropped: Counters,
    pub rule_errors: Counter,
    pub leader: Gauge,
    pub config_error: Gauge,
    pub feature_sets: Gauge,
    pub certificate_expiry: Gauge,
    held_nodes: Gauges,
    startup_nodes: Gauges,
    startup_oldest: Gauges,
    outage_nodes: Gauges,
    outage_oldest: Gauges,
    /// One gauge for each entry of [`FROM_STATUS`], in the same order.
    from_status: [Gauge; FROM_STATUS.len()],
    registry: Registry,
}

type StatusField = fn(&Status) -> u32;

/// The gauges that mirror a field of `admin status`: name, help text and field.
const FROM_STATUS: [(&str, &str, StatusField); 18] = [
    ("paused", "1 while an admin has paused writes", |status| {
        status.paused.into()
    }),
    ("parallelism", "Updaters in the pool", |status| {
        status.parallelism
    }),
    (
        "queue_depth",
        "Updates that wait, for their turn or for a retry",
        |status| status.queued,
    ),
    ("updates_running", "Updates that are running", |status| {
        status.updating
    }),
    (
        "updates_failed",
        "Updates that ran out of retries and have not succeeded since",
        |status| status.failed,
    ),
    ("nodes", "Nodes in the cluster", |status| status.nodes),
    (
        "workers_connected",
        "Nodes whose worker has a stream open",
        |status| status.connected,
    ),
    (
        "workers_silent",
        "Nodes left untouched until their worker reports",
        |status| status.silent,
    ),
    (
        "unhealthy_devices",
        "GPUs and MIG devices that workers report as unhealthy",
        |status| status.unhealthy_devices,
    ),
    (
        "unhealthy_rdma_ports",
        "RDMA ports that have a fault",
        |status| status.unhealthy_ports,
    ),
    (
        "nodes_lacking_hardware",
        "Nodes that have fewer of some device than most of their pool; `admin outliers` names them",
        |status| status.lacking_hardware,
    ),
    (
        "cordoned_gpus",
        "GPUs that admins have cordoned",
        |status| status.cordoned_gpus,
    ),
    (
        "held_changes",
        "Changes that the brake holds, one for each node and key",
        |status| status.held_changes,
    ),
    (
        "rules_unknown",
        "1 while NodeFeatureRules or NodeFeatures went with their CRD, or cannot be listed",
        |status| status.rules_unknown.into(),
    ),
    (
        "broken_rules",
        "Rules that have an error; the keys that they set stay on the Nodes",
        |status| status.broken_rules,
    ),
    (
        "contested_keys",
        "Keys whose writes back off, one for each node and key",
        |status| status.contested_keys,
    ),
    (
        "rival_master",
        "1 for 10 minutes after NFD's master has changed a key that nodemark owns on a Node",
        |status| status.rival_master.into(),
    ),
    (
        "shadow_differences",
        "Nodes that would change if shadow mode were off",
        |status| status.shadow_differences,
    ),
];

impl MasterMetrics {
    #[expect(clippy::too_many_lines, reason = "it is a list")]
    pub fn new() -> Self {
        let mut registry = http::registry("nodemark_master");
        let r = &mut registry;
        // From 1 ms to 9 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.001, 3.0, 13));
        Self {
            queue_wait: register(
                r,
                "queue_wait_seconds",
                "How long updates waited for their turn",
                seconds(),
            ),
            update_duration: register(
                r,
                "update_duration_seconds",
                "How long updates took",
                seconds(),
            ),
            retries: register(
                r,
                "update_retries",
                "Updates that failed and are tried again",
                Counter::default(),
            ),
            failures: register(
                r,
                "update_failures",
                "Updates that ran out of retries",
                Counter::default(),
            ),
            conflicts: register(
                r,
                "update_conflicts",
                "Writes refused because the object had changed",
                Counter::default(),
            ),
            writes: register(
                r,
                "writes",
                "Writes that were applied, by resource",
                Counters::default(),
            ),
            reports: register(
                r,
                "reports",
                "Reports from workers, by result",
                Counters::default(),
            ),
            topologies: register(
                r,
                "topology_reports",
                "Topology reports from workers, by result",
                Counters::default(),
            ),
            refused_calls: register(
                r,
                "calls_refused",
                "gRPC calls that were refused, by cause",
                Counters::default(),
            ),
            dropped: register(
                r,
                "items_dropped",
                "Invalid or denied items that updates left out, by kind",
                Counters::default(),
            ),
            rule_errors: register(
                r,
                "rule_errors",
                "Evaluations of a rule that failed",
                Counter::default(),
            ),
            leader: register(
                r,
                "leader",
                "1 on the leader. A standby reports 0 for every metric about nodes and workers",
                Gauge::default(),
            ),
            config_error: register(
                r,
                "config_error",
                "1 while the config file is bad and the last good one is in force",
                Gauge::default(),
            ),
            feature_sets: register(
                r,
                "feature_sets",
                "Distinct feature sets in memory",
                Gauge::default(),
            ),
            certificate_expiry: register(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the certificate that this replica serves expires, in Unix time",
                Gauge::default(),
            ),
            held_nodes: register(
                r,
                "held_nodes",
                "Nodes on which keys are held, by reason",
                Gauges::default(),
            ),
            startup_nodes: register(
                r,
                "startup_taint_nodes",
                "Nodes that have the startup taint, by what they wait for",
                Gauges::default(),
            ),
            startup_oldest: register(
                r,
                "startup_taint_oldest_seconds",
                "The longest that this master has seen a node with the startup taint, by what it waits for",
                Gauges::default(),
            ),
            outage_nodes: register(
                r,
                "outage_nodes",
                "Nodes that should have a worker and have none that works, by state",
                Gauges::default(),
            ),
            outage_oldest: register(
                r,
                "outage_oldest_seconds",
                "The longest that this leader has seen a node without a working worker, by state",
                Gauges::default(),
            ),
            from_status: FROM_STATUS
                .map(|(name, help, _)| register(r, name, help, Gauge::default())),
            registry,
        }
    }

    /// Sets the gauges from `status`, and returns the registry. `startup_waits` and `outages` list
    /// every value of the labels `waiting_for` and `state`, so that one with no node is exported as
    /// 0.
    pub fn refresh(
        &self,
        status: &Status,
        startup_waits: &[&'static str],
        outages: &[&'static str],
    ) -> &Registry {
        for (gauge, (.., read)) in self.from_status.iter().zip(FROM_STATUS) {
            gauge.set(read(status).into());
        }
        for reason in HoldReason::NAMES {
            let nodes = status.held_nodes.get(reason).copied().unwrap_or(0);
            (self.held_nodes.get_or_create(&[("reason", reason)])).set(nodes.into());
        }
        for &awaited in startup_waits {
            let wait = status.startup.iter().find(|it| it.waiting_for == awaited);
            let (nodes, oldest) = wait.map_or((0, 0), |it| (it.nodes, it.oldest_seconds));
            for (gauges, value) in [(&self.startup_nodes, nodes), (&self.startup_oldest, oldest)] {
                gauges
                    .get_or_create(&[("waiting_for", awaited)])
                    .set(value.into());
            }
        }
        for &state in outages {
            let outage = status.outages.iter().find(|it| it.state == state);
            let (nodes, oldest) = outage.map_or((0, 0), |it| (it.nodes, it.oldest_seconds));
            (self.outage_nodes.get_or_create(&[("state", state)])).set(nodes.into());
            (self.outage_oldest.get_or_create(&[("state", state)])).set(oldest.into());
        }
        &self.registry
    }
}
