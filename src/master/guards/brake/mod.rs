//! The brake: a change that would evict pods reaches only so many nodes, until an admin approves it.
//!
//! A change is counted in the stored state before it is written, so a master that keeps crashing
//! lets no more through than one that does not.

mod counts;
mod evictions;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

pub use self::{
    counts::{BrakeCounts, BrakeDecision, BrakeKey, Revision},
    evictions::{EvictionCheck, has_nvidia_gpu, has_nvidia_gpu_on_bus},
};
use crate::{
    api::cluster::CallError,
    features::names,
    master::{
        cache::Cache,
        jobs::{Job, Jobs},
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Priority, Retries},
    rules::filter::ItemKind,
};

const STATE_KEY: &str = "brake";
const EXPIRY_INTERVAL: Duration = Duration::from_millis(500);

/// The brake's counts, and their copy in the state ConfigMap.
pub struct Brake {
    pub counts: Mutex<BrakeCounts>,
    state: Arc<StateConfigMap>,
    jobs: Jobs,
    /// The revision that is stored. The lock is held during a write, so all updaters that wait
    /// meanwhile are served by one further write.
    stored: tokio::sync::Mutex<Revision>,
}

/// Describes a held change for a message, as in `the removal of label KEY`.
pub fn describe((kind, key): &BrakeKey, changes_value: bool) -> String {
    match kind {
        ItemKind::Taint => format!("taint {key}"),
        _ if changes_value => format!("the change of {} {key}", kind.name()),
        _ => format!("the removal of {} {key}", kind.name()),
    }
}

/// The keys among `held` that match what an admin has `typed`. The feature namespace and a taint's
/// effect may be left out, but one name never matches both a label and a taint.
pub fn matching_keys<'a>(typed: &str, held: &'a [BrakeKey]) -> Vec<&'a BrakeKey> {
    let spelled_as = |spelling: String| {
        held.iter()
            .filter(|key| key.1 == spelling)
            .collect::<Vec<_>>()
    };
    let spellings = [
        typed.into(),
        names::qualify(typed),
        format!("{typed}:NoExecute"),
    ];
    let mut found = spellings.into_iter().map(spelled_as);
    found.find(|keys| !keys.is_empty()).unwrap_or_default()
}

impl Brake {
    /// Restores the counts that the last leader stored.
    pub fn new(state: Arc<StateConfigMap>, jobs: Jobs, stored: &StoredRecords) -> Self {
        let counts = match stored.parse(STATE_KEY) {
            Ok(record) => BrakeCounts::restore(record.unwrap_or_default()),
            Err(cause) => {
                warn!("{cause}, so the brake holds all that it counts in the next 10 minutes");
                BrakeCounts::unreadable(Timestamp::now())
            }
        };
        Self {
            counts: counts.into(),
            state,
            jobs,
            stored: tokio::sync::Mutex::default(),
        }
    }

    /// Stores the counts up to the `needed` revision. Returns whether it had to wait.
    pub async fn store(&self, needed: Revision) -> Result<bool, CallError> {
        if needed == 0 || (self.stored.try_lock()).is_ok_and(|stored| *stored >= needed) {
            return Ok(false);
        }
        let mut stored = self.stored.lock().await;
        if *stored < needed {
            let (record, revision) = {
                let counts = self.counts.lock();
                (counts.record(), counts.revision)
            };
            let record = (!record.keys.is_empty()).then(|| json!(record));
            self.state.write(STATE_KEY, record).await?;
            *stored = revision;
        }
        Ok(true)
    }

    /// Releases the changes to `keys`, and returns how many nodes were held for them. If the
    /// approval cannot be stored, it is still in force under this leader.
    pub async fn approve(&self, keys: &[BrakeKey]) -> Result<usize, CallError> {
        let mut nodes = BTreeSet::new();
        let revision = {
            let mut counts = self.counts.lock();
            for key in keys {
                nodes.append(&mut counts.approve(key, Timestamp::now()));
            }
            counts.revision
        };
        let released = nodes.len();
        for name in nodes {
            self.jobs.add(Job::Node(name), Priority::Low);
        }
        self.store(revision).await.map(|_| released)
    }

    /// Queues the held nodes again, since their changes may no longer evict anything.
    pub fn requeue_held(&self) {
        let nodes = self.counts.lock().held_nodes();
        for name in nodes {
            self.jobs.add(Job::Node(name), Priority::Low);
        }
    }

    /// Expires old counts, and stores the counts whenever they have changed. Never returns.
    pub async fn keep_expiring_and_storing(&self, cache: &Cache) {
        let mut retries = Retries::new(Backoff::RECONNECT);
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            let settings = cache.settings();
            if !settings.publish {
                continue;
            }
            let revision = {
                let mut counts = self.counts.lock();
                match settings.brake {
                    Some(_) => counts.expire(Timestamp::now()),
                    None => counts.clear(),
                }
                counts.revision
            };
            if let Err(error) = self.store(revision).await {
                warn!(%error, "cannot store the brake in ConfigMap {STATE_OBJECT}");
                retries.wait().await;
            } else {
                retries.reset();
            }
        }
    }
}
