//! What an updater does with each kind of job. Every write of the pool starts here.

pub mod garbage;
pub mod group;
pub mod node;
pub mod topology;
mod watch_events;

use std::sync::Arc;

use jiff::Timestamp;
use tracing::{debug, warn};

pub use self::watch_events::WatchEvents;
use self::{
    garbage::GarbageCollector, group::GroupController, node::NodeController,
    topology::TopologyController,
};
use super::{
    cache::Cache,
    events::Events,
    guards::gate::{Gate, Refusal},
    jobs::Job,
    leader::Tenure,
    metrics::Metrics,
};
use crate::{
    api::cluster::CallError,
    queue::{Handler, Outcome, RETRIES, Run, Turn, Verdict},
};

impl From<CallError> for Outcome {
    fn from(error: CallError) -> Self {
        if error.is_gone() {
            // If it comes back, the watch says so.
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
    pub nodes: NodeController,
    pub groups: GroupController,
    pub garbage: Arc<GarbageCollector>,
    pub topology: Arc<TopologyController>,
    pub gate: Arc<Gate>,
    pub tenure: Tenure,
    pub cache: Arc<Cache>,
    pub events: Arc<Events>,
    pub metrics: Arc<Metrics>,
}

impl Handler<Job> for Dispatcher {
    async fn update(&self, job: &Job, turn: &Turn) -> Outcome {
        // Before anything is decided, since the brake counts what is.
        if let Err(refusal @ (Refusal::Loading | Refusal::Paused)) = self.gate.check(job) {
            return refusal.into();
        }
        let work = async {
            match job {
                Job::Node(name) => self.nodes.update(name, turn).await,
                Job::Group(key) => self.groups.update(key, turn).await,
                Job::Collect(key) => self.garbage.collect(key, turn).await,
                Job::Topology(name) => self.topology.update(name, turn).await,
            }
        };
        // What is cut short is dropped, since each term begins by looking at everything.
        let ended_early = self.tenure.run(work).await;
        ended_early.and_then(Result::err).unwrap_or(Outcome::Done)
    }

    fn finished(&self, job: &Job, run: &Run) {
        if run.outcome == Outcome::Deferred {
            return;
        }
        self.metrics.queue_wait.observe(run.waited.as_secs_f64());
        self.metrics.update_duration.observe(run.took.as_secs_f64());
        match (&run.outcome, run.verdict) {
            (Outcome::Stale, _) => drop(self.metrics.conflicts.inc()),
            (Outcome::Error { cause, .. }, Some(Verdict::Retry { after })) => {
                self.metrics.retries.inc();
                debug!(%job, cause, ?after, "update failed, and is tried again");
            }
            (Outcome::Error { cause, .. }, Some(Verdict::Failed { again })) => {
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
