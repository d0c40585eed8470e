//! Finds the nodes that should have a worker and have none that works, and for how long.
//!
//! Each rollout and each change of leader disconnects workers, and during a long rollout some are
//! always disconnected. So an alert cannot go by their number, only by how long each has been away.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    master::cache::{Store, daemon_sets::DaemonSetRow},
    rules::node::NodeView,
};

/// How often outages are looked for while nobody asks for a status.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Kubernetes sets this taint on a Node whose kubelet has stopped reporting.
const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";

/// Why a node has no working worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// The node has had a worker, which is not connected now.
    Down,
    /// Its worker keeps connecting and disconnecting.
    Flapping,
    /// It has never had a worker.
    Missing,
    /// The whole machine is away, so the worker is not at fault.
    Unreachable,
}

impl Outage {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 4] = [
        Self::Down.name(),
        Self::Flapping.name(),
        Self::Missing.name(),
        Self::Unreachable.name(),
    ];

    /// The node's state, as `admin nodes`, `admin status` and the metrics show it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Down => "worker-down",
            Self::Flapping => "worker-flapping",
            Self::Missing => "worker-missing",
            Self::Unreachable => "unreachable",
        }
    }
}

/// One node's outage, and when it began.
#[derive(Clone, Copy)]
pub struct DatedOutage {
    pub outage: Outage,
    pub since: Instant,
}

/// Tracks the outages during one term as leader.
pub struct Outages {
    store: Arc<Store>,
    /// The name of the workers' ServiceAccount.
    worker_account: String,
    /// The outages at the last check, by node.
    found: Mutex<HashMap<String, DatedOutage>>,
}

impl Outages {
    pub fn new(store: Arc<Store>, worker_account: String) -> Self {
        Self {
            store,
            worker_account,
            found: Mutex::default(),
        }
    }

    /// Checks periodically, so that an outage is dated from its start whether or not anything
    /// scrapes the metrics. Never returns.
    pub async fn keep_checking(&self) {
        loop {
            self.check();
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Returns the outage of each node that has one.
    pub fn check(&self) -> HashMap<String, DatedOutage> {
        let (workers, now) = (self.worker_daemon_sets(), Instant::now());
        let mut found = self.found.lock();
        let dated = |name: String| {
            let (outage, known_start) = self.find(&name, &workers, now)?;
            // A machine that comes back gets the same time to start its worker as a new one.
            let is_same = |earlier: &&DatedOutage| {
                (earlier.outage == Outage::Unreachable) == (outage == Outage::Unreachable)
            };
            let first_seen = found.get(&name).filter(is_same).map_or(now, |it| it.since);
            let since = match (outage, known_start) {
                (Outage::Flapping, Some(start)) => start,
                // The worker may have come and gone since the last check.
                (_, start) => start.map_or(first_seen, |start| start.max(first_seen)),
            };
            Some((name, DatedOutage { outage, since }))
        };
        let names = self.store.cache.nodes.names();
        *found = names.into_iter().filter_map(dated).collect();
        found.clone()
    }

    /// The outage of one node, if it has one.
    pub fn of(&self, name: &str) -> Option<Outage> {
        let (outage, _) = self.find(name, &self.worker_daemon_sets(), Instant::now())?;
        Some(outage)
    }

    fn worker_daemon_sets(&self) -> Vec<Arc<DaemonSetRow>> {
        let cache = &self.store.cache;
        let mut all = cache.daemon_sets.all();
        all.retain(|it| it.runs_workers(&cache.namespace, &self.worker_account));
        all
    }

    /// Returns the node's outage, and the time of the disconnect that it began with, if any.
    fn find(
        &self,
        name: &str,
        workers: &[Arc<DaemonSetRow>],
        now: Instant,
    ) -> Option<(Outage, Option<Instant>)> {
        let history = self.store.reports.connections(name);
        let flapping_since = history.flapping_since(now);
        if history.is_connected() && flapping_since.is_none() {
            return None;
        }
        let node = self.store.cache.nodes.get(name)?;
        // Without a DaemonSet, only a worker that has been here shows that there should be one.
        let is_expected = match workers {
            [] => history.disconnected_at.is_some(),
            _ => workers.iter().any(|it| it.schedules_on(name, &node)),
        };
        if !is_expected && flapping_since.is_none() {
            return None;
        }
        let had_worker = || {
            history.disconnected_at.is_some() || self.store.inputs(name).report_source().is_none()
        };
        Some(match flapping_since {
            _ if is_unreachable(&node) => (Outage::Unreachable, None),
            Some(since) => (Outage::Flapping, Some(since)),
            None if had_worker() => (Outage::Down, history.disconnected_at),
            None => (Outage::Missing, None),
        })
    }
}

fn is_unreachable(node: &NodeView) -> bool {
    (node.taints.iter()).any(|taint| taint.key == UNREACHABLE_TAINT)
}

#[cfg(test)]
mod tests;
