//! Lists and watches each kind of object, and tracks whether those watches are loaded and working.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tracing::{info, warn};

use super::table::WatchUpdate;
use crate::{
    api::cluster::CallError,
    master::key::ObjectKey,
    queue::{Backoff, Retries},
};

/// Small pages keep the peak of memory low: a NodeFeature can be 130 kB.
const PAGE_SIZE: u32 = 100;
/// The API server gives up on a page after a minute.
const PAGE_DEADLINE: Duration = Duration::from_secs(70);
/// A watch is renewed this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 60;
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
pub enum Optional {
    No,
    /// On 404.
    IfNotInstalled,
    /// On 404 or 403.
    IfRefused,
    /// Whatever the failure.
    Yes,
}

impl Optional {
    fn allows(self, error: &CallError) -> bool {
        match self {
            Self::No => false,
            Self::IfNotInstalled => error.code == Some(404),
            Self::IfRefused => matches!(error.code, Some(403 | 404)),
            Self::Yes => true,
        }
    }
}

/// The status of one kind's watch.
#[derive(Clone, Default, PartialEq)]
struct WatchStatus {
    loaded: bool,
    /// Its list began before the last call of [`Watches::relist`].
    outdated: bool,
    /// Why the watch last failed. The next successful list clears it.
    error: Option<String>,
}

impl WatchStatus {
    fn is_current(&self) -> bool {
        self.loaded && !self.outdated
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
            .filter(|(_, status)| !status.loaded)
            .map(|(kind, _)| kind.clone())
            .collect()
    }

    /// Says which kinds are still loading, if any, for the readiness probe and for admins.
    pub fn why_not_loaded(&self) -> Option<String> {
        let loading = self.loading();
        (!loading.is_empty()).then(|| format!("the master is still loading {}", loading.join(", ")))
    }

    /// Returns when every kind has been listed once.
    pub async fn loaded(&self) {
        self.until_all(|status| status.loaded).await;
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
    pub async fn listed_anew(&self) {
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
        optional: Optional,
        convert: Convert,
        apply: Apply,
    ) -> impl Future<Output = ()> + use<K, V, Convert, Apply>
    where
        K: Watched,
        Convert: Fn(K) -> V,
        Apply: Fn(WatchUpdate<V>),
    {
        let mut task = WatchTask {
            watches: self.clone(),
            kind: K::plural(&()).into(),
            optional,
            generation: 0,
            retries: Retries::new(Backoff::RECONNECT),
            last_failure: Instant::now(),
        };
        task.update_status(|_| {});
        async move {
            let mut generations = task.watches.generation.subscribe();
            let relists = task.kind != NODES;
            loop {
                task.generation = *generations.borrow_and_update();
                tokio::select! {
                    _ = generations.changed(), if relists => {}
                    () = task.run(Api::all(client.clone()), &convert, &apply) => {}
                }
            }
        }
    }
}

/// Runs the watch of one kind.
struct WatchTask {
    watches: Watches,
    kind: String,
    optional: Optional,
    /// The value of [`Watches::generation`] when the current list began.
    generation: u64,
    retries: Retries,
    last_failure: Instant,
}

impl WatchTask {
    /// Lists and then watches. Returns after a failure and its backoff, for the caller to start
    /// over.
    async fn run<K: Watched, V>(
        &mut self,
        api: Api<K>,
        convert: impl Fn(K) -> V,
        apply: impl Fn(WatchUpdate<V>),
    ) {
        let config = watcher::Config::default()
            .page_size(PAGE_SIZE)
            .timeout(WATCH_SECONDS);
        let mut events = pin!(watcher::watcher(api, config));
        let row = |object: K| (ObjectKey::from(object.meta()), convert(object));
        let mut listing = None;
        loop {
            let deadline = if listing.is_some() {
                PAGE_DEADLINE
            } else {
                Duration::MAX
            };
            let Ok(Some(event)) = timeout(deadline, events.next()).await else {
                return self
                    .fail(CallError::other("its list timed out"), true, apply)
                    .await;
            };
            match event {
                Ok(Event::Init) => listing = Some(Vec::new()),
                Ok(Event::InitApply(object)) => listing.get_or_insert_default().push(row(object)),
                Ok(Event::InitDone) => {
                    self.clear_error();
                    apply(WatchUpdate::Replace(listing.take().unwrap_or_default()));
                    self.mark_listed();
                }
                Ok(Event::Apply(object)) => {
                    let (key, row) = row(object);
                    apply(WatchUpdate::Put(key, row));
                }
                Ok(Event::Delete(object)) => apply(WatchUpdate::Delete(object.meta().into())),
                // The watch's `resourceVersion` has expired, and the watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                // A connection broke, and the watcher goes on from where it was.
                Err(watcher::Error::WatchFailed(kube::Error::ReadEvents(_))) => {
                    tokio::time::sleep(Backoff::RECONNECT.delay(0)).await;
                }
                // Start over with a list, since only that shows that the error is over: a working
                // watch may send nothing.
                Err(error) => return self.fail(call_error(error), listing.is_some(), apply).await,
            }
        }
    }

    async fn fail<V>(
        &mut self,
        error: CallError,
        was_listing: bool,
        apply: impl Fn(WatchUpdate<V>),
    ) {
        let kind = &self.kind;
        let message = if error.is_not_found() && self.optional.allows(&error) {
            format!(
                "the CRD for {kind} is not installed; apply deploy/crds to use them, or serve their version if it is"
            )
        } else {
            format!("cannot watch {kind}: {error}")
        };
        if was_listing && self.optional.allows(&error) {
            apply(WatchUpdate::Unlisted(error.to_string()));
            self.mark_listed();
        }
        self.back_off(message).await;
    }

    async fn back_off(&mut self, message: String) {
        self.update_status(|status| {
            if status.error.as_ref() != Some(&message) {
                warn!("{message}");
            }
            status.error = Some(message);
        });
        // Only time resets the backoff. If a successful list did, a role that may list but not
        // watch would make the master list in a tight loop.
        if self.last_failure.elapsed() > PAGE_DEADLINE * 2 {
            self.retries.reset();
        }
        self.last_failure = Instant::now();
        self.retries.wait().await;
    }

    fn clear_error(&self) {
        self.update_status(|status| {
            if status.error.is_some() {
                info!("{} are loaded", self.kind);
            }
            status.error = None;
        });
    }

    fn mark_listed(&self) {
        self.update_status(|status| {
            status.loaded = true;
            status.outdated &= self.generation != *self.watches.generation.borrow();
        });
    }

    fn update_status(&self, change: impl FnOnce(&mut WatchStatus)) {
        self.watches
            .statuses
            .send_modify(|all| change(all.entry(self.kind.clone()).or_default()));
    }
}

fn call_error(error: watcher::Error) -> CallError {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => CallError::from(error),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other @ watcher::Error::NoResourceVersion => CallError::other(&other.to_string()),
    }
}
