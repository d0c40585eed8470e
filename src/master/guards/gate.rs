//! Says whether this master may write now. No updater can write without a [`WritePermit`].

use std::{collections::HashSet, sync::Arc};

use kube::Client;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::{
    api::cluster::{self, CallError, WriteRequest},
    master::{cache::Cache, jobs::Job, leader::HeldLease, metrics::MasterMetrics},
    queue::{Stopped, UpdateResult, WriteThrottle},
    rules::filter::ItemKind,
};

/// Why there is no permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPermit {
    /// This master has lost the Lease, or is shutting down.
    NotLeading,
    /// Its watches have yet to load.
    Loading,
    Paused,
    Shadow,
    NoPublish,
}

impl From<NoPermit> for UpdateResult {
    fn from(refusal: NoPermit) -> Self {
        match refusal {
            NoPermit::Loading | NoPermit::Paused => Self::Deferred,
            // Each term, and each change of the settings, begins by looking at everything.
            NoPermit::NotLeading | NoPermit::Shadow | NoPermit::NoPublish => Self::Done,
        }
    }
}

/// Which writes an admin's pause stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Paused {
    #[default]
    No,
    ExceptNewNodes,
    Fully,
}

#[derive(Default)]
struct Conditions {
    is_loaded: bool,
    is_ending: bool,
    paused: Paused,
    /// Nodes that have had their first labels in this pause, and may lack others: a GPU's come only
    /// with its driver.
    unfinished: HashSet<String>,
}

pub struct Gate {
    client: Client,
    held_lease: HeldLease,
    cache: Arc<Cache>,
    metrics: Arc<MasterMetrics>,
    conditions: Mutex<Conditions>,
}

/// The right to make one write, now.
pub struct WritePermit<'a>(&'a Gate);

impl Gate {
    pub fn new(
        client: Client,
        held_lease: HeldLease,
        cache: Arc<Cache>,
        metrics: Arc<MasterMetrics>,
    ) -> Self {
        Self {
            client,
            held_lease,
            cache,
            metrics,
            conditions: Mutex::default(),
        }
    }

    /// Waits until the rate limit allows one write of `job`.
    pub async fn permit(
        &self,
        job: &Job,
        throttle: &WriteThrottle,
    ) -> Result<WritePermit<'_>, UpdateResult> {
        self.check(job)?;
        (throttle.before_write().await).map_err(|Stopped| UpdateResult::Interrupted)?;
        self.check(job)?;
        Ok(WritePermit(self))
    }

    /// What [`Self::permit`] would say, without the wait.
    pub fn check(&self, job: &Job) -> Result<(), NoPermit> {
        let mut conditions = self.conditions.lock();
        self.decide(&mut conditions, |conditions| {
            self.is_new_node(conditions, job)
        })
    }

    /// Whether updaters have anything to do. Those of a shadow find its differences.
    pub fn needs_updaters(&self) -> bool {
        let decision = self.decide(&mut self.conditions.lock(), |_| true);
        matches!(
            decision,
            Ok(()) | Err(NoPermit::Shadow | NoPermit::NoPublish)
        )
    }

    fn decide(
        &self,
        conditions: &mut Conditions,
        is_new_node: impl FnOnce(&mut Conditions) -> bool,
    ) -> Result<(), NoPermit> {
        let settings = self.cache.settings();
        let is_paused = match conditions.paused {
            Paused::No => false,
            Paused::ExceptNewNodes => conditions.is_loaded && !is_new_node(conditions),
            Paused::Fully => true,
        };
        let refusals = [
            (
                conditions.is_ending || !self.held_lease.is_current(),
                NoPermit::NotLeading,
            ),
            (!conditions.is_loaded, NoPermit::Loading),
            (settings.shadow, NoPermit::Shadow),
            (is_paused, NoPermit::Paused),
            (!settings.publish, NoPermit::NoPublish),
        ];
        let first = refusals.into_iter().find(|(applies, _)| *applies);
        first.map_or(Ok(()), |(_, refusal)| Err(refusal))
    }

    fn is_new_node(&self, conditions: &mut Conditions, job: &Job) -> bool {
        let Job::Node(name) = job else {
            return false;
        };
        let Some(node) = self.cache.nodes.get(name) else {
            conditions.unfinished.remove(name);
            return true;
        };
        if self.cache.tracking.owned(&node, ItemKind::Label).is_empty() {
            conditions.unfinished.insert(name.clone());
        }
        conditions.unfinished.contains(name)
    }

    /// The node has all that it is going to get, and so no longer counts as new.
    pub fn finish_new_node(&self, name: &str) {
        self.conditions.lock().unfinished.remove(name);
    }

    pub fn is_loaded(&self) -> bool {
        self.conditions.lock().is_loaded
    }

    pub(super) fn set_loaded(&self) {
        self.conditions.lock().is_loaded = true;
    }

    pub(super) fn set_ending(&self) {
        self.conditions.lock().is_ending = true;
    }

    pub(super) fn set_paused(&self, paused: Paused) {
        let mut conditions = self.conditions.lock();
        conditions.paused = paused;
        if paused == Paused::No {
            conditions.unfinished.clear();
        }
    }
}

impl WritePermit<'_> {
    /// Sends `request`, and counts it under `resource`.
    #[expect(
        clippy::disallowed_methods,
        reason = "this is the master's one way to write"
    )]
    pub async fn write<T: DeserializeOwned>(
        self,
        resource: &'static str,
        request: WriteRequest,
    ) -> Result<T, CallError> {
        let Gate {
            client, metrics, ..
        } = self.0;
        let reply = cluster::write(client, request).await?;
        metrics
            .writes
            .get_or_create(&[("resource", resource)])
            .inc();
        Ok(reply)
    }
}
