//! Starts the watch of each kind of object, and tracks whether those watches are loaded and working.

use std::{collections::BTreeMap, fmt::Debug};

use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    reflector::{FailureBackoff, Reflector},
    table::WatchUpdate,
};
use crate::api::cluster::CallError;

const NODES: &str = "nodes";

/// A kind of object that can be watched.
pub trait Watched:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watched
    for K
{
}

/// Which failures to list a kind the master tolerates. After one, the kind counts as loaded, and
/// its cache gets a [`WatchUpdate::Unlisted`].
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

    /// Watches `K`, and passes every change to `apply`. A list arrives as one change, once it is
    /// complete. The kind counts as loading from this call on, even before the future is polled.
    pub fn follow<K, V, Convert, Apply>(
        &self,
        client: Client,
        tolerate: TolerateListError,
        convert: Convert,
        apply: Apply,
    ) -> impl Future<Output = ()> + use<K, V, Convert, Apply>
    where
        K: Watched,
        Convert: Fn(K) -> V,
        Apply: Fn(WatchUpdate<V>),
    {
        let status = StatusReporter {
            watches: self.clone(),
            kind: K::plural(&()).into(),
            generation: 0,
        };
        status.update(|_| {});
        let (mut generations, relists) = (self.generation.subscribe(), status.kind != NODES);
        let mut reflector = Reflector {
            api: Api::all(client),
            page_size: page_size(&status.kind),
            tolerate,
            convert,
            apply,
            status,
            backoff: FailureBackoff::default(),
        };
        async move {
            loop {
                reflector.status.generation = *generations.borrow_and_update();
                tokio::select! {
                    _ = generations.changed(), if relists => {}
                    () = reflector.run() => {}
                }
            }
        }
    }
}

/// A busy API server may delay each request, so pages are as large as kubectl's where objects are
/// small. Elsewhere small pages keep the peak of memory low: a NodeFeature can be 130 kB.
fn page_size(kind: &str) -> u32 {
    if [NODES, "namespaces"].contains(&kind) {
        500
    } else {
        100
    }
}

/// Keeps the status of one kind's watch.
pub(super) struct StatusReporter {
    watches: Watches,
    kind: String,
    /// The value of [`Watches::generation`] when the current list began.
    generation: u64,
}

impl StatusReporter {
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
