//! The rows of the tables, with their targets.

/// Targets are set for clusters of up to this size.
const TARGET_NODES: usize = 5000;

#[derive(Clone, Copy)]
pub struct Figure {
    pub title: &'static str,
    unit: &'static str,
    decimals: usize,
    target: Target,
}

#[derive(Clone, Copy)]
enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

impl Figure {
    const fn new(title: &'static str, unit: &'static str, decimals: usize) -> Self {
        Self {
            title,
            unit,
            decimals,
            target: Target::None,
        }
    }

    const fn at_least(mut self, least: f64) -> Self {
        self.target = Target::AtLeast(least);
        self
    }

    const fn at_most(mut self, most: f64) -> Self {
        self.target = Target::AtMost(most);
        self
    }

    pub fn target(self) -> String {
        match self.target {
            Target::None => String::new(),
            Target::AtLeast(least) => format!("≥ {least}{}", self.unit),
            Target::AtMost(0.0) => "0".into(),
            Target::AtMost(most) => format!("≤ {most}{}", self.unit),
        }
    }

    pub fn show(self, nodes: usize, value: f64) -> String {
        let shown = format!("{value:.*}{}", self.decimals, self.unit);
        let is_met = match self.target {
            Target::None => true,
            Target::AtLeast(least) => value >= least,
            Target::AtMost(most) => value <= most,
        };
        if is_met || nodes > TARGET_NODES {
            shown
        } else {
            format!("**{shown}, missed**")
        }
    }
}

/// The master against the bare client.
pub struct Comparison {
    pub rate: Figure,
    pub bare_rate: Figure,
    pub share: Figure,
    pub master_cpu: Figure,
    pub fleet_cpu: Figure,
    pub server_cpu: Figure,
    pub bare_server_cpu: Figure,
}

macro_rules! comparison {
    ($name:literal, $share:literal) => {
        Comparison {
            rate: Figure::new($name, " nodes/s", 0),
            bare_rate: Figure::new(concat!($name, ": bare client"), " nodes/s", 0),
            share: Figure::new(concat!($name, ": share of that"), "%", 1).at_least($share),
            master_cpu: Figure::new(concat!($name, ": master"), " ms", 2),
            fleet_cpu: Figure::new(concat!($name, ": simulated fleet"), " ms", 2),
            server_cpu: Figure::new(concat!($name, ": API server and etcd"), " ms", 2),
            bare_server_cpu: Figure::new(concat!($name, ": those, for the bare client"), " ms", 2),
        }
    };
}

pub const ROLLOUT: Comparison = comparison!("Rollout", 90.0);
pub const NEW_CLUSTER: Comparison = comparison!("New cluster", 70.0);
pub const REQUESTS: Figure = Figure::new("Node requests for a change", "", 3).at_most(1.0);
pub const QUIET_MEDIAN: Figure = Figure::new("Report to label: median", " ms", 1).at_most(20.0);
pub const QUIET_P99: Figure = Figure::new("Report to label: p99", " ms", 1).at_most(100.0);
pub const BUSY_MEDIAN: Figure = Figure::new("The same in a rollout: median", " ms", 0);
pub const BUSY_P99: Figure = Figure::new("The same in a rollout: p99", " ms", 0).at_most(500.0);
pub const PLAN: Figure = Figure::new("`admin plan`", " s", 2).at_most(1.0);
pub const PLAN_P99: Figure = Figure::new("Report to label while plans run: p99", " ms", 0);
pub const MEMORY_WRITING: Figure =
    Figure::new("Master's peak memory: new cluster and rollout", " MiB", 0).at_most(280.0);
pub const MEMORY: Figure =
    Figure::new("Master's peak memory: all workers reconnect", " MiB", 0).at_most(280.0);
pub const RECONNECT: Figure = Figure::new("Reconnect: all nodes current", " s", 1);
pub const RECONNECT_REQUESTS: Figure =
    Figure::new("Reconnect: Node GETs and writes", "", 0).at_most(0.0);
pub const RESTART: Figure = Figure::new("Master restart: all nodes current", " s", 1).at_most(30.0);
pub const RESTART_REQUESTS: Figure =
    Figure::new("Master restart: Node GETs and writes", "", 0).at_most(0.0);
pub const THROTTLED: Figure = Figure::new("20% of requests refused: master is ready", " s", 1);
pub const THROTTLED_KUBECTL: Figure = Figure::new("20% of requests refused: kubectl", " s", 1);
pub const THROTTLED_RATIO: Figure =
    Figure::new("20% of requests refused: master to kubectl", "×", 2).at_most(2.0);
pub const IDLE_CPU: Figure = Figure::new("Idle master: share of a core", "%", 2).at_most(2.0);
pub const IDLE_WRITES: Figure = Figure::new("Idle master: Node writes", "", 0).at_most(0.0);
pub const WORKER_MEMORY: Figure = Figure::new("Worker's peak memory", " MiB", 1).at_most(16.0);
pub const WORKER_CPU: Figure = Figure::new("Idle worker: share of a core", "%", 2).at_most(0.1);
pub const UNSHARED_RATE: Figure = Figure::new("Nothing shared: new cluster", " nodes/s", 0);
pub const UNSHARED_MEMORY: Figure = Figure::new("Nothing shared: master's peak memory", " MiB", 0);
pub const BINARY: Figure = Figure::new("The binary", " MB", 1).at_most(25.0);
pub const NODE_SIZE: Figure = Figure::new("A Node before it is labelled", " kB", 1);
pub const REPORT_SIZE: Figure = Figure::new("A node's features, as JSON", " kB", 0);

pub const RESULTS: &[Figure] = &[
    ROLLOUT.rate,
    ROLLOUT.bare_rate,
    ROLLOUT.share,
    NEW_CLUSTER.rate,
    NEW_CLUSTER.bare_rate,
    NEW_CLUSTER.share,
    REQUESTS,
    QUIET_MEDIAN,
    QUIET_P99,
    BUSY_MEDIAN,
    BUSY_P99,
    PLAN,
    PLAN_P99,
    MEMORY_WRITING,
    MEMORY,
    RECONNECT,
    RECONNECT_REQUESTS,
    RESTART,
    RESTART_REQUESTS,
    THROTTLED,
    THROTTLED_KUBECTL,
    THROTTLED_RATIO,
    IDLE_CPU,
    IDLE_WRITES,
    WORKER_MEMORY,
    WORKER_CPU,
    BINARY,
    UNSHARED_RATE,
    UNSHARED_MEMORY,
];

pub const CPU: &[Figure] = &[
    ROLLOUT.master_cpu,
    ROLLOUT.fleet_cpu,
    ROLLOUT.server_cpu,
    ROLLOUT.bare_server_cpu,
    NEW_CLUSTER.master_cpu,
    NEW_CLUSTER.fleet_cpu,
    NEW_CLUSTER.server_cpu,
    NEW_CLUSTER.bare_server_cpu,
];

pub const INPUTS: &[Figure] = &[NODE_SIZE, REPORT_SIZE];
