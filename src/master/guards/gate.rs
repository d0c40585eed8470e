//! Says whether this master may write now. No updater can write without a [`WritePermit`].

use std::{collections::HashSet, sync::Arc};

use kube::Client;
use parking_lot::Mutex;

use crate::{
    api::cluster::{self, CallError, Reply, WriteRequest},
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
            // No retry is needed: a new term and a change of the settings each queue every job
            // again.
            NoPermit::NotLeading | NoPermit::Shadow | NoPermit::NoPublish => Self::Done,
        }
    }
}

/// Which writes an admin's pause stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PauseMode {
    #[default]
    No,
    ExceptNewNodes,
    Fully,
}

#[derive(Default)]
struct GateState {
    is_loaded: bool,
    is_shutting_down: bool,
    paused: PauseMode,
    /// The nodes that were unlabelled at some point in this pause, and may still lack labels: a
    /// GPU's labels come only once its driver is loaded.
    new_nodes: HashSet<String>,
}

/// Gives out a [`WritePermit`] only while this master leads, has loaded, is not paused, and is set
/// to write.
pub struct Gate {
    client: Client,
    held_lease: HeldLease,
    cache: Arc<Cache>,
    metrics: Arc<MasterMetrics>,
    state: Mutex<GateState>,
}

/// Permission to make one write. It is to be used at once.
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
            state: Mutex::default(),
        }
    }

    /// Waits until the rate limit allows one write of `job`. The gate is checked before and after
    /// the wait.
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
        let mut state = self.state.lock();
        self.decide(&mut state, |state| self.is_new_node(state, job))
    }

    /// Whether the pool should run. It also runs in shadow mode and with `noPublish`, to find the
    /// differences.
    pub fn needs_updaters(&self) -> bool {
        let decision = self.decide(&mut self.state.lock(), |_| true);
        matches!(
            decision,
            Ok(()) | Err(NoPermit::Shadow | NoPermit::NoPublish)
        )
    }

    fn decide(
        &self,
        state: &mut GateState,
        is_new_node: impl FnOnce(&mut GateState) -> bool,
    ) -> Result<(), NoPermit> {
        let settings = self.cache.settings();
        let is_paused = match state.paused {
            PauseMode::No => false,
            PauseMode::ExceptNewNodes => state.is_loaded && !is_new_node(state),
            PauseMode::Fully => true,
        };
        let refusals = [
            (
                state.is_shutting_down || !self.held_lease.is_current(),
                NoPermit::NotLeading,
            ),
            (!state.is_loaded, NoPermit::Loading),
            (settings.shadow, NoPermit::Shadow),
            (is_paused, NoPermit::Paused),
            (!settings.publish, NoPermit::NoPublish),
        ];
        let first = refusals.into_iter().find(|(applies, _)| *applies);
        first.map_or(Ok(()), |(_, refusal)| Err(refusal))
    }

    /// Whether `job` is for a node that a pause with `--allow-new-nodes` lets through.
    fn is_new_node(&self, state: &mut GateState, job: &Job) -> bool {
        let Job::Node(name) = job else {
            return false;
        };
        let Some(node) = self.cache.nodes.get(name) else {
            state.new_nodes.remove(name);
            return true;
        };
        if self.cache.tracking.owned(&node, ItemKind::Label).is_empty() {
            state.new_nodes.insert(name.clone());
        }
        state.new_nodes.contains(name)
    }

    /// Stops counting a node as new, once it has all the labels that it is going to get.
    pub fn mark_node_labelled(&self, name: &str) {
        self.state.lock().new_nodes.remove(name);
    }

    pub fn is_loaded(&self) -> bool {
        self.state.lock().is_loaded
    }

    pub(super) fn set_loaded(&self) {
        self.state.lock().is_loaded = true;
    }

    pub(super) fn set_shutting_down(&self) {
        self.state.lock().is_shutting_down = true;
    }

    pub(super) fn set_paused(&self, paused: PauseMode) {
        let mut state = self.state.lock();
        state.paused = paused;
        if paused == PauseMode::No {
            state.new_nodes.clear();
        }
    }
}

impl WritePermit<'_> {
    /// Sends `request`, and counts it in the metric of writes under `resource`.
    #[expect(
        clippy::disallowed_methods,
        reason = "this is the master's one way to write"
    )]
    pub async fn write<T: Reply>(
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
