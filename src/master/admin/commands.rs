//! The admin commands that change something. In each, `by` names the admin for the log.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tonic::Status;
use tracing::info;

use super::format::{count, quotable, suggestion};
use crate::{
    api::{cluster::CallError, v1},
    master::{
        cache::Store,
        config::Parallelism,
        controllers::{conditions::ConditionController, topology::TopologyController},
        guards::{
            brake::{self, Brake},
            forgotten::{ForgetError, ForgottenWorkers},
            lost_objects::LostObjects,
            pause::{Pause, PauseControl},
            pool_size::PoolSize,
        },
        jobs::{Job, Jobs},
        state::STATE_OBJECT,
    },
    queue::Priority,
    rules::filter::ItemKeys,
    text,
};

/// Runs `pause`, `resume`, `resize`, `approve`, `requeue` and `forget`.
pub struct Commands {
    pub store: Arc<Store>,
    pub jobs: Jobs,
    pub pause: Arc<PauseControl>,
    pub pool_size: Arc<PoolSize>,
    pub brake: Arc<Brake>,
    pub lost_objects: Arc<LostObjects>,
    pub forgotten: Arc<ForgottenWorkers>,
    pub topology: Arc<TopologyController>,
    pub conditions: Arc<ConditionController>,
}

/// The error for a command that had no effect, because its record could not be stored.
fn not_applied(what: &str, error: &CallError) -> Status {
    Status::unavailable(format!(
        "cannot write ConfigMap {STATE_OBJECT}, so the {what} is unchanged; try again: {error}"
    ))
}

/// The error for a command that took effect, though its record could not be stored.
fn not_stored(done: &str, error: &CallError) -> Status {
    Status::internal(format!(
        "{done}, but that is lost if the leader changes, since ConfigMap {STATE_OBJECT} cannot be written: {error}"
    ))
}

impl Commands {
    pub async fn pause(&self, by: String, request: v1::PauseRequest) -> Result<(), Status> {
        let length = Some(request.seconds).filter(|&seconds| seconds > 0);
        let length = length.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let ends_at = length.and_then(|length| Timestamp::now().checked_add(length).ok());
        let reason = text::escape(&request.reason);
        let pause = Pause::new(request.reason, by.clone(), ends_at, request.allow_new_nodes);
        (self.pause.pause(pause).await).map_err(|error| not_applied("pool", &error))?;
        info!(by, reason, seconds = request.seconds, "paused");
        Ok(())
    }

    pub async fn resume(&self, by: &str) -> Result<(), Status> {
        let requeued = (self.pause.resume().await).map_err(|error| not_applied("pool", &error))?;
        info!(by, requeued, "resumed");
        Ok(())
    }

    pub async fn resize(&self, by: &str, parallelism: u32) -> Result<(), Status> {
        let parallelism = Parallelism::try_from(i64::from(parallelism))
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        info!(by, %parallelism, "resized");
        (self.pool_size.resize(parallelism).await).map_err(|error| not_stored("resized", &error))
    }

    pub async fn approve(
        &self,
        by: &str,
        request: &v1::ApproveRequest,
    ) -> Result<v1::ApproveResponse, Status> {
        let (keys, crds) = self.approvable(request)?;
        let mut approved: Vec<_> = keys.iter().map(|(_, key)| key.clone()).collect();
        approved.extend(crds.iter().map(ToString::to_string));
        info!(by, keys = approved.join(" "), "approved");
        let mut released = self.brake.approve(&keys).await;
        for crd in crds {
            released = self.lost_objects.mark_deleted(crd).await.and(released);
        }
        Ok(v1::ApproveResponse {
            approved,
            nodes: count(released.map_err(|error| not_stored("approved", &error))?),
        })
    }

    /// The held keys, and the CRDs with lost objects, that `request` names.
    fn approvable(
        &self,
        request: &v1::ApproveRequest,
    ) -> Result<(Vec<brake::BrakeKey>, Vec<&'static str>), Status> {
        let tripped = self.brake.counts.lock().tripped().into_iter();
        let mut held: Vec<_> = tripped.map(|tripped| tripped.key).collect();
        let mut crds = self.lost_objects.approvable();
        let is_known = |typed: &&String| {
            crds.contains(&typed.as_str()) || !brake::matching_keys(typed, &held).is_empty()
        };
        if let Some(typed) = request.keys.iter().find(|typed| !is_known(typed)) {
            let mut known: Vec<_> = held.into_iter().map(|(_, key)| key).collect();
            known.extend(crds.into_iter().map(String::from));
            let (hint, typed) = (suggestion(typed, &known), quotable(typed));
            return Err(Status::not_found(format!(
                "nothing is held for \"{typed}\"{hint}"
            )));
        }
        if !request.all {
            let named = (request.keys.iter()).flat_map(|typed| brake::matching_keys(typed, &held));
            held = Vec::from_iter(named.cloned().collect::<ItemKeys>());
        }
        crds.retain(|crd| request.keys.iter().any(|typed| typed == crd));
        Ok((held, crds))
    }

    /// Queues one node, or all. Returns how many.
    pub fn requeue(&self, by: &str, name: Option<String>) -> usize {
        let requeued = if let Some(name) = name {
            self.topology.queue_if_outdated(&name, Priority::High);
            self.conditions.queue_if_outdated(&name, Priority::High);
            self.jobs.add(Job::Node(name), Priority::High);
            1
        } else {
            self.jobs.queue.requeue_failed();
            self.jobs.all_changed(self.store.cache.nodes.names())
        };
        info!(by, nodes = requeued, "requeued");
        requeued
    }

    pub async fn forget(&self, by: &str, name: String) -> Result<(), Status> {
        self.forgotten
            .forget(&name)
            .await
            .map_err(|error| match error {
                ForgetError::Connected => Status::failed_precondition(format!(
                    "the worker of {name} is connected; stop it first"
                )),
                ForgetError::NotStored(error) => not_applied("node", &error),
            })?;
        info!(by, node = name, "forgot the worker");
        self.topology.queue_if_outdated(&name, Priority::High);
        self.conditions.queue_if_outdated(&name, Priority::High);
        self.jobs.inputs_changed(name, Priority::High);
        Ok(())
    }
}
