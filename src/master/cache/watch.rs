//! Follows one kind of object in the cluster, for ever.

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

/// When the master goes on without a list of a kind. The kind then counts as loaded, and its cache
/// gets a [`WatchUpdate::Unlisted`].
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

#[derive(Clone, Default, PartialEq)]
struct Progress {
    loaded: bool,
    /// Its list began before the last call of [`Watches::relist`].
    outdated: bool,
    trouble: Option<String>,
}

impl Progress {
    fn is_current(&self) -> bool {
        self.loaded && !self.outdated
    }
}

/// How every watch is doing, by kind.
#[derive(Clone, Default)]
pub struct Watches {
    progress: watch::Sender<BTreeMap<String, Progress>>,
    /// Counts the calls of [`Self::relist`].
    round: watch::Sender<u64>,
}

impl Watches {
    /// The kinds that have not been listed whole yet.
    pub fn loading(&self) -> Vec<String> {
        let all = self.progress.borrow();
        all.iter()
            .filter(|(_, progress)| !progress.loaded)
            .map(|(kind, _)| kind.clone())
            .collect()
    }

    /// For a probe, or an admin who asks too early.
    pub fn why_not_loaded(&self) -> Option<String> {
        let loading = self.loading();
        (!loading.is_empty()).then(|| format!("the master is still loading {}", loading.join(", ")))
    }

    pub async fn loaded(&self) {
        self.until_all(|progress| progress.loaded).await;
    }

    /// Has every watch start over with a list, but that of Nodes: a write from a stale Node is refused
    /// anyway, and they are the dearest to list.
    pub fn relist(&self) {
        self.progress.send_modify(|all| {
            for (kind, progress) in all {
                progress.outdated = kind != NODES;
            }
            self.round.send_modify(|round| *round += 1);
        });
    }

    /// Returns when the caches are at least as new as the last call of [`Self::relist`].
    pub async fn listed_anew(&self) {
        self.until_all(Progress::is_current).await;
    }

    async fn until_all(&self, holds: impl Fn(&Progress) -> bool) {
        let mut progress = self.progress.subscribe();
        // The sender is ours, so the wait cannot fail.
        let _ = progress.wait_for(|all| all.values().all(&holds)).await;
    }

    pub fn troubles(&self) -> Vec<String> {
        self.progress
            .borrow()
            .values()
            .filter_map(|progress| progress.trouble.clone())
            .collect()
    }

    /// Passes every change to `apply`. A list arrives as one change, once it is whole. The kind
    /// counts as loading from this call on.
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
        let mut follower = Follower {
            watches: self.clone(),
            kind: K::plural(&()).into(),
            optional,
            round: 0,
            retries: Retries::new(Backoff::RECONNECT),
            last_failure: Instant::now(),
        };
        follower.note(|_| {});
        async move {
            let mut rounds = follower.watches.round.subscribe();
            let relists = follower.kind != NODES;
            loop {
                follower.round = *rounds.borrow_and_update();
                tokio::select! {
                    _ = rounds.changed(), if relists => {}
                    () = follower.run(Api::all(client.clone()), &convert, &apply) => {}
                }
            }
        }
    }
}

struct Follower {
    watches: Watches,
    kind: String,
    optional: Optional,
    /// In which its list began.
    round: u64,
    retries: Retries,
    last_failure: Instant,
}

impl Follower {
    /// Returns when it is best to start over with a list.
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
                    self.clear_trouble();
                    apply(WatchUpdate::Replace(listing.take().unwrap_or_default()));
                    self.note_listed();
                }
                Ok(Event::Apply(object)) => {
                    let (key, row) = row(object);
                    apply(WatchUpdate::Put(key, row));
                }
                Ok(Event::Delete(object)) => apply(WatchUpdate::Delete(object.meta().into())),
                // Its version has expired, and the watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                // A connection broke, and the watcher goes on from where it was.
                Err(watcher::Error::WatchFailed(kube::Error::ReadEvents(_))) => {
                    tokio::time::sleep(Backoff::RECONNECT.delay(0)).await;
                }
                // Only a new list shows that the trouble is over: a watch that works may say nothing.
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
        let trouble = if error.is_not_found() && self.optional.allows(&error) {
            format!(
                "the CRD for {kind} is not installed; apply deploy/crds to use them, or serve their version if it is"
            )
        } else {
            format!("cannot watch {kind}: {error}")
        };
        if was_listing && self.optional.allows(&error) {
            apply(WatchUpdate::Unlisted(error.to_string()));
            self.note_listed();
        }
        self.back_off(trouble).await;
    }

    async fn back_off(&mut self, trouble: String) {
        self.note(|progress| {
            if progress.trouble.as_ref() != Some(&trouble) {
                warn!("{trouble}");
            }
            progress.trouble = Some(trouble);
        });
        // A list that succeeds does not reset the backoff, or with a role that may list but not
        // watch this would list without pause.
        if self.last_failure.elapsed() > PAGE_DEADLINE * 2 {
            self.retries.reset();
        }
        self.last_failure = Instant::now();
        self.retries.wait().await;
    }

    fn clear_trouble(&self) {
        self.note(|progress| {
            if progress.trouble.is_some() {
                info!("{} are loaded", self.kind);
            }
            progress.trouble = None;
        });
    }

    fn note_listed(&self) {
        self.note(|progress| {
            progress.loaded = true;
            progress.outdated &= self.round != *self.watches.round.borrow();
        });
    }

    fn note(&self, change: impl FnOnce(&mut Progress)) {
        self.watches
            .progress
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
