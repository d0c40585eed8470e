//! Tracks whether the watch of each kind of object is loaded and working.

use std::collections::BTreeMap;

use tokio::sync::watch;
use tracing::{info, warn};

use crate::api::cluster::CallError;

pub(super) const NODES: &str = "nodes";

/// Which failures to list a kind the master tolerates. After one, the kind counts as loaded, and
/// its cache gets a [`super::table::WatchUpdate::Unlisted`].
#[derive(Clone, Copy)]
pub enum TolerateListError {
    Never,
    /// On 404.
    IfNotInstalled,
    /// On 404 or 403.
    IfRefused,
    /// Whatever the failure.
    Always,
}

impl TolerateListError {
    pub(super) fn allows(self, error: &CallError) -> bool {
        match self {
            Self::Never => false,
            Self::IfNotInstalled => error.code == Some(404),
            Self::IfRefused => matches!(error.code, Some(403 | 404)),
            Self::Always => true,
        }
    }
}

/// How far the first list of a kind, or of all kinds, has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoadState {
    #[default]
    Loading,
    /// The API server forbids a list that the master needs, or does not serve it. Waiting will not
    /// help until an admin has changed that.
    Refused,
    Loaded,
}

/// The status of one kind's watch.
#[derive(Clone, Default, PartialEq)]
struct WatchStatus {
    state: LoadState,
    /// Its list began before the last call of [`Watches::relist`].
    outdated: bool,
    /// Why the watch last failed. The next list or watch that works clears it.
    error: Option<String>,
}

impl WatchStatus {
    fn is_loaded(&self) -> bool {
        self.state == LoadState::Loaded
    }

    fn is_current(&self) -> bool {
        self.is_loaded() && !self.outdated
    }
}

/// The status of a group of watches, by kind.
#[derive(Clone, Default)]
pub struct Watches {
    statuses: watch::Sender<BTreeMap<String, WatchStatus>>,
    /// Counts the calls of [`Self::relist`].
    generation: watch::Sender<u64>,
}

impl Watches {
    /// The kinds that have not been listed whole yet.
    pub fn loading(&self) -> Vec<String> {
        let all = self.statuses.borrow();
        all.iter()
            .filter(|(_, status)| !status.is_loaded())
            .map(|(kind, _)| kind.clone())
            .collect()
    }

    /// The state of the kind that is furthest behind.
    pub fn load_state(&self) -> LoadState {
        let all = self.statuses.borrow();
        let least = all.values().map(|status| status.state).min();
        least.unwrap_or(LoadState::Loaded)
    }

    /// Says which kinds are still loading, if any, for the readiness probe and for admins.
    pub fn why_not_loaded(&self) -> Option<String> {
        let loading = self.loading();
        (!loading.is_empty()).then(|| format!("the master is still loading {}", loading.join(", ")))
    }

    /// Returns when every kind has been listed once.
    pub async fn loaded(&self) {
        self.until_all(WatchStatus::is_loaded).await;
    }

    /// Makes every watch start over with a list, except that of Nodes. A write from a stale Node is
    /// refused anyway, and Nodes are the most expensive kind to list.
    pub fn relist(&self) {
        self.statuses.send_modify(|all| {
            for (kind, status) in all {
                status.outdated = kind != NODES;
            }
            self.generation.send_modify(|generation| *generation += 1);
        });
    }

    /// Returns when the caches are at least as new as the last call of [`Self::relist`].
    pub async fn until_relisted(&self) {
        self.until_all(WatchStatus::is_current).await;
    }

    async fn until_all(&self, condition: impl Fn(&WatchStatus) -> bool) {
        let mut statuses = self.statuses.subscribe();
        // The sender is ours, so the wait cannot fail.
        let _ = statuses.wait_for(|all| all.values().all(&condition)).await;
    }

    /// The error of each watch that is failing.
    pub fn errors(&self) -> Vec<String> {
        self.statuses
            .borrow()
            .values()
            .filter_map(|status| status.error.clone())
            .collect()
    }
}

/// Keeps the status of one kind's watch.
pub(super) struct StatusReporter {
    watches: Watches,
    kind: String,
    generations: watch::Receiver<u64>,
    /// The value of [`Watches::generation`] when the current list began.
    generation: u64,
}

impl StatusReporter {
    /// Adds `kind` to `watches`, as loading.
    pub fn new(watches: &Watches, kind: String) -> Self {
        let reporter = Self {
            watches: watches.clone(),
            kind,
            generations: watches.generation.subscribe(),
            generation: 0,
        };
        reporter.update(|_| {});
        reporter
    }

    /// Notes that a list begins. The future ends when [`Watches::relist`] asks for a newer one.
    pub fn begin_list(&mut self) -> impl Future<Output = ()> + use<> {
        self.generation = *self.generations.borrow_and_update();
        let (mut generations, relists) = (self.generations.clone(), self.kind != NODES);
        async move {
            if !relists || generations.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub fn set_error(&self, error: &CallError, tolerate: TolerateListError) {
        let kind = &self.kind;
        let message = if error.is_not_found() && tolerate.allows(error) {
            format!(
                "the CRD for {kind} is not installed; to use them, apply deploy/crds (an installed CRD must serve the same API version)"
            )
        } else {
            format!("cannot watch {kind}: {error}")
        };
        self.update(|status| {
            if status.error.as_ref() != Some(&message) {
                warn!("{message}");
            }
            status.error = Some(message);
        });
    }

    pub fn clear_error(&self) {
        self.update(|status| {
            if status.error.take().is_some() {
                info!("{} are watched again", self.kind);
            }
        });
    }

    pub fn mark_refused(&self) {
        self.update(|status| status.state = status.state.max(LoadState::Refused));
    }

    pub fn mark_loaded(&self) {
        self.update(|status| {
            status.state = LoadState::Loaded;
            status.outdated &= self.generation != *self.watches.generation.borrow();
        });
    }

    fn update(&self, change: impl FnOnce(&mut WatchStatus)) {
        self.watches
            .statuses
            .send_modify(|all| change(all.entry(self.kind.clone()).or_default()));
    }
}
