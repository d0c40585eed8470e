//! Writes the Node conditions that say whether a node's GPUs and RDMA ports have a fault.

mod desired;

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;
use tracing::info;

use crate::{
    master::{
        cache::{NodeObject, Store},
        guards::gate::Gate,
        jobs::{Job, Jobs},
    },
    queue::{Priority, UpdateResult, WriteThrottle},
    rules::node::{Endpoint, condition_patch},
};

/// A node's conditions are written at most once in this time, after a burst of [`MAX_BURST`].
const WRITE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_BURST: u32 = 10;

pub struct ConditionController {
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub jobs: Jobs,
    /// For each node that has been written lately.
    pub budgets: DashMap<String, WriteBudget>,
}

/// Limits the writes for a device that flaps, or against another writer of the same condition.
#[derive(Clone, Copy)]
pub struct WriteBudget {
    /// When a whole burst is allowed again.
    full_at: Instant,
    /// When a timer will queue the node again.
    requeue_at: Option<Instant>,
}

impl WriteBudget {
    /// When the next write is allowed, if that is after `now`.
    fn blocked_until(self, now: Instant) -> Option<Instant> {
        let allowed_at = self.full_at.checked_sub(WRITE_INTERVAL * (MAX_BURST - 1));
        allowed_at.filter(|&at| at > now)
    }
}

impl ConditionController {
    pub fn queue_if_outdated(&self, name: &str, priority: Priority) {
        if self.store.cache.settings().publish && self.patch(name).is_some() {
            self.jobs.add(Job::Conditions(name.into()), priority);
        }
    }

    pub fn queue_all_outdated(&self) {
        for name in self.store.reports.names() {
            self.queue_if_outdated(&name, Priority::Low);
        }
    }

    pub async fn update(&self, name: &str, throttle: &WriteThrottle) -> Result<(), UpdateResult> {
        let job = Job::Conditions(name.into());
        if self.patch(name).is_none() || self.must_wait(name, &job) {
            return Ok(());
        }
        let permit = self.gate.permit(&job, throttle).await?;
        // The health may have changed while the rate limit made this wait.
        let Some(patch) = self.patch(name) else {
            return Ok(());
        };
        let (resource, request) = NodeObject::patch_request(name, Endpoint::Status, &patch);
        let written: NodeObject = permit.write(resource, request).await?;
        let now = Instant::now();
        let mut budget = self.budgets.entry(name.into()).or_insert(WriteBudget {
            full_at: now,
            requeue_at: None,
        });
        budget.full_at = budget.full_at.max(now) + WRITE_INTERVAL;
        drop(budget);
        let nodes = &self.store.cache.nodes;
        let written = nodes.apply_patch_reply(name, nodes.view_of(&written));
        let conditions = written
            .conditions
            .iter()
            .map(|it| format!("{}={}", it.kind, it.status));
        info!(
            node = name,
            conditions = conditions.collect::<Vec<_>>().join(" "),
            "updated"
        );
        // The health may also have changed back during the write, when the Node still looked right.
        self.queue_if_outdated(name, Priority::High);
        Ok(())
    }

    /// Forgets the budgets that are full again.
    pub fn sweep(&self) {
        self.budgets
            .retain(|_, budget| budget.full_at > Instant::now());
    }

    /// Whether the node has used up its budget. It is then queued again for when it has some.
    fn must_wait(&self, name: &str, job: &Job) -> bool {
        let Some(mut budget) = self.budgets.get_mut(name) else {
            return false;
        };
        let Some(until) = budget.blocked_until(Instant::now()) else {
            return false;
        };
        if budget.requeue_at.replace(until) != Some(until) {
            self.jobs.add_at(job.clone(), until);
        }
        true
    }

    fn patch(&self, name: &str) -> Option<Value> {
        let cache = &self.store.cache;
        let (node, devices) = (cache.nodes.get(name)?, self.store.worker(name).devices);
        let wanted = desired::desired(&devices, &cache.settings().gpu_condition, &node.conditions)?;
        condition_patch(&node, &wanted, &cache.tracking, Timestamp::now())
    }
}
