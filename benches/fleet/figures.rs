//! The rows of the tables, with their targets.

use crate::subject::Subject;

/// Targets are set for a cluster of this size.
pub const TARGET_NODES: usize = 5000;
/// The figures in [`GROWTH`] are compared between [`TARGET_NODES`] and this size.
pub const GROWN_NODES: usize = 15_000;
pub const MAX_GROWTH: f64 = 3.3;

#[derive(Clone, Copy)]
pub struct Figure {
    pub title: &'static str,
    unit: &'static str,
    decimals: usize,
    pub target: Option<Target>,
}

#[derive(Clone, Copy)]
pub struct Target {
    is_minimum: bool,
    bound: f64,
    /// If set, `bound` is a percentage of this subject's figure.
    pub baseline: Option<Subject>,
}

impl Target {
    pub fn is_met(self, value: f64) -> bool {
        if self.is_minimum {
            value >= self.bound
        } else {
            value <= self.bound
        }
    }
}

const fn at_most(bound: f64) -> Target {
    Target {
        is_minimum: false,
        bound,
        baseline: None,
    }
}

const fn at_most_percent(bound: f64, of: Subject) -> Target {
    Target {
        baseline: Some(of),
        ..at_most(bound)
    }
}

const fn at_least_percent(bound: f64, of: Subject) -> Target {
    Target {
        is_minimum: true,
        ..at_most_percent(bound, of)
    }
}

impl Figure {
    const fn new(title: &'static str, unit: &'static str, decimals: usize) -> Self {
        Self {
            title,
            unit,
            decimals,
            target: None,
        }
    }

    const fn with(mut self, target: Target) -> Self {
        self.target = Some(target);
        self
    }

    pub fn show(self, value: f64) -> String {
        format!("{value:.*}{}", self.decimals, self.unit)
    }

    pub fn show_target(self) -> String {
        let Some(target) = self.target else {
            return String::new();
        };
        let (sign, bound) = (if target.is_minimum { '≥' } else { '≤' }, target.bound);
        match target.baseline {
            Some(baseline) => format!("{sign} {bound}% of {baseline}"),
            None if bound == 0.0 => "0".into(),
            None => format!("{sign} {bound}{}", self.unit),
        }
    }
}

/// The figures of one write to every node. CPU times are for each node.
pub struct PassFigures {
    pub rate: Figure,
    pub master_cpu: Figure,
    pub server_cpu: Figure,
    /// The benchmark's own, which is that of the simulated workers or of the bare client.
    pub own_cpu: Figure,
}

const HALF_OF_OLD: Target = at_most_percent(50.0, Subject::Old);
const TWO_THIRDS_OF_OLD: Target = at_most_percent(66.7, Subject::Old);

pub const ROLLOUT: PassFigures = PassFigures {
    rate: Figure::new("Rollout", " nodes/s", 0).with(at_least_percent(100.0, Subject::Bare)),
    master_cpu: Figure::new("Rollout: master's CPU", " ms", 2).with(HALF_OF_OLD),
    server_cpu: Figure::new("Rollout: servers' CPU", " ms", 2)
        .with(at_most_percent(90.0, Subject::Bare)),
    own_cpu: Figure::new("Rollout: benchmark's CPU", " ms", 2),
};
pub const LIMITED_CPU: Figure =
    Figure::new("Rollout at the default `--max-qps`: master's CPU", " ms", 2).with(HALF_OF_OLD);
pub const NEW_CLUSTER: PassFigures = PassFigures {
    rate: Figure::new("New cluster", " nodes/s", 0).with(at_least_percent(70.0, Subject::Bare)),
    master_cpu: Figure::new("New cluster: master's CPU", " ms", 2),
    server_cpu: Figure::new("New cluster: servers' CPU", " ms", 2),
    own_cpu: Figure::new("New cluster: benchmark's CPU", " ms", 2),
};
pub const NEW_CLUSTER_TIME: Figure = Figure::new("New cluster: all nodes labelled", " s", 1);
pub const REQUESTS: Figure = Figure::new("Node requests for a change", "", 3).with(at_most(1.0));
pub const QUIET_MEDIAN: Figure =
    Figure::new("Report to label: median", " ms", 1).with(at_most_percent(100.0, Subject::Old));
pub const QUIET_P99: Figure = Figure::new("Report to label: p99", " ms", 1).with(at_most(100.0));
pub const BUSY_MEDIAN: Figure = Figure::new("The same in a rollout: median", " ms", 0);
pub const BUSY_P99: Figure =
    Figure::new("The same in a rollout: p99", " ms", 0).with(at_most_percent(33.3, Subject::Old));
pub const PLAN: Figure = Figure::new("`admin plan`", " s", 2).with(HALF_OF_OLD);
pub const PLAN_P99: Figure = Figure::new("Report to label while plans run: p99", " ms", 0);
pub const QUERY: Figure = Figure::new("`admin query`", " s", 2).with(at_most(0.5));
pub const OUTLIERS: Figure = Figure::new("`admin outliers`", " s", 2).with(at_most(0.5));
pub const HISTORY: Figure = Figure::new("`admin history`", " s", 2).with(at_most(0.5));
pub const QUESTIONS_P99: Figure =
    Figure::new("Report to label while those three run: p99", " ms", 0).with(at_most(100.0));
pub const HISTORY_MEMORY: Figure =
    Figure::new("Memory of a full history", " MiB", 1).with(at_most(20.0));
pub const MEMORY_WRITING: Figure =
    Figure::new("Master's peak memory: new cluster and rollout", " MiB", 0).with(at_most(280.0));
pub const MEMORY: Figure =
    Figure::new("Master's peak memory: all workers reconnect", " MiB", 0).with(at_most(280.0));
pub const RECONNECT: Figure = Figure::new("Reconnect: all nodes current", " s", 1);
pub const RECONNECT_REQUESTS: Figure =
    Figure::new("Reconnect: Node GETs and writes", "", 0).with(at_most(0.0));
pub const RESTART: Figure =
    Figure::new("Master restart: all nodes current", " s", 1).with(TWO_THIRDS_OF_OLD);
pub const RESTART_REQUESTS: Figure =
    Figure::new("Master restart: Node GETs and writes", "", 0).with(at_most(0.0));
pub const THROTTLED: Figure = Figure::new("20% of requests refused: master is ready", " s", 1)
    .with(at_most_percent(200.0, Subject::Bare));
pub const IDLE_CPU: Figure =
    Figure::new("Idle master: share of a core", "%", 2).with(TWO_THIRDS_OF_OLD);
pub const IDLE_WRITES: Figure = Figure::new("Idle master: Node writes", "", 0).with(at_most(0.0));
pub const WORKER_OWN_MEMORY: Figure =
    Figure::new("Worker's own memory (`RssAnon`)", " MiB", 1).with(at_most(2.0));
pub const WORKER_MEMORY: Figure =
    Figure::new("Worker's peak memory", " MiB", 1).with(at_most(16.0));
pub const WORKER_CPU: Figure =
    Figure::new("Idle worker: share of a core", "%", 2).with(at_most(0.1));
pub const UNSHARED_RATE: Figure = Figure::new("Nothing shared: new cluster", " nodes/s", 0);
pub const UNSHARED_MEMORY: Figure =
    Figure::new("Nothing shared: master's peak memory", " MiB", 0).with(at_most(600.0));
pub const BINARY: Figure = Figure::new("The binary", " MB", 1).with(at_most(25.0));
pub const NODE_SIZE: Figure = Figure::new("A Node before it is labelled", " kB", 1);
pub const REPORT_SIZE: Figure = Figure::new("A node's features, as JSON", " kB", 0);

pub const ALL: &[Figure] = &[
    ROLLOUT.rate,
    ROLLOUT.server_cpu,
    ROLLOUT.master_cpu,
    ROLLOUT.own_cpu,
    LIMITED_CPU,
    NEW_CLUSTER.rate,
    NEW_CLUSTER_TIME,
    NEW_CLUSTER.server_cpu,
    NEW_CLUSTER.master_cpu,
    NEW_CLUSTER.own_cpu,
    REQUESTS,
    QUIET_MEDIAN,
    QUIET_P99,
    BUSY_MEDIAN,
    BUSY_P99,
    PLAN,
    PLAN_P99,
    QUERY,
    OUTLIERS,
    HISTORY,
    QUESTIONS_P99,
    HISTORY_MEMORY,
    MEMORY_WRITING,
    MEMORY,
    UNSHARED_MEMORY,
    UNSHARED_RATE,
    RECONNECT,
    RECONNECT_REQUESTS,
    RESTART,
    RESTART_REQUESTS,
    THROTTLED,
    IDLE_CPU,
    IDLE_WRITES,
    WORKER_OWN_MEMORY,
    WORKER_MEMORY,
    WORKER_CPU,
    BINARY,
    NODE_SIZE,
    REPORT_SIZE,
];

/// The times that should grow no faster than the cluster.
pub const GROWTH: &[Figure] = &[NEW_CLUSTER_TIME, RESTART];
