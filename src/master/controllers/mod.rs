//! What an updater does with each kind of job. Every write of the pool starts here.

#[cfg(test)]
mod budget_tests;
pub mod conditions;
#[cfg(test)]
pub mod fixture;
pub mod garbage;
pub mod group;
pub mod node;
pub mod overruns;
pub mod topology;
mod watch_events;

use std::sync::Arc;

use jiff::Timestamp;
use tracing::{debug, warn};

pub use self::watch_events::WatchEvents;
use self::{
    conditions::ConditionController, garbage::GarbageCollector, group::GroupController,
    node::NodeController, topology::TopologyController,
};
use super::{
    cache::Cache,
    events::Events,
    guards::gate::{Gate, NoPermit},
    jobs::Job,
    leader::HeldLease,
    metrics::MasterMetrics,
};
use crate::{
    api::cluster::CallError,
    queue::{FinishedUpdate, Handler, RETRIES, RetryDecision, UpdateResult, WriteThrottle},
};

impl From<CallError> for UpdateResult {
    fn from(error: CallError) -> Self {
        if error.is_gone() {
            // If the object is created again, the watch queues it.
            Self::Done
        } else if error.is_conflict() {
            Self::Stale
        } else {
            Self::Error {
                retry_after: error.retry_after,
                cause: error.to_string(),
            }
        }
    }
}

/// Hands each job to its controller.
pub struct Dispatcher {
    pub nodes: Arc<NodeController>,
    pub groups: Arc<GroupController>,
    pub garbage: Arc<GarbageCollector>,
    pub topology: Arc<TopologyController>,
    pub conditions: Arc<ConditionController>,
    pub gate: Arc<Gate>,
    pub held_lease: HeldLease,
    pub cache: Arc<Cache>,
    pub events: Arc<Events>,
    pub metrics: Arc<MasterMetrics>,
}

impl Handler<Job> for Dispatcher {
    async fn update(&self, job: &Job, throttle: &WriteThrottle) -> UpdateResult {
        // Check the gate first, since merely deciding on a change counts it against the brake.
        if let Err(refusal @ (NoPermit::Loading | NoPermit::Paused)) = self.gate.check(job) {
            return refusal.into();
        }
        let work = async {
            match job {
                Job::Node(name) => self.nodes.update(name, throttle).await,
                Job::Group(key) => self.groups.update(key, throttle).await,
                Job::CollectGarbage(key) => self.garbage.collect(key, throttle).await,
                Job::Topology(name) => self.topology.update(name, throttle).await,
                Job::Conditions(name) => self.conditions.update(name, throttle).await,
            }
        };
        // Work that the loss of the Lease cuts short is not retried, since each term begins by
        // queueing everything.
        let ended_early = self.held_lease.run(Box::pin(work)).await;
        ended_early
            .and_then(Result::err)
            .unwrap_or(UpdateResult::Done)
    }

    fn finished(&self, job: &Job, run: &FinishedUpdate) {
        if run.result == UpdateResult::Deferred {
            return;
        }
        self.metrics.queue_wait.observe(run.waited.as_secs_f64());
        self.metrics.update_duration.observe(run.took.as_secs_f64());
        match (&run.result, run.retry) {
            (UpdateResult::Stale, _) => drop(self.metrics.conflicts.inc()),
            (UpdateResult::Error { cause, .. }, Some(RetryDecision::Retry { after })) => {
                self.metrics.retries.inc();
                debug!(%job, cause, ?after, "update failed, and is tried again");
            }
            (UpdateResult::Error { cause, .. }, Some(RetryDecision::Failed { again })) => {
                self.metrics.failures.inc();
                let tries = RETRIES + 1;
                let message = format!("{tries} tries failed, and more follow each minute: {cause}");
                match job {
                    Job::Node(name) if !again => {
                        let (node, now) = (self.cache.node_subject(name), Timestamp::now());
                        (self.events).warn_once(&node, "UpdateFailed", &now.to_string(), &message);
                    }
                    _ => warn!(%job, "{message}"),
                }
            }
            _ => {}
        }
    }
}
