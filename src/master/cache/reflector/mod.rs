//! Keeps one kind's cache in step with the API server: a list in pages, and then a watch.
//!
//! A list is expensive, so a failed page is asked for again, and a broken watch resumes where it
//! was. `kube`'s own watcher starts a list over when any page fails.

use std::{fmt::Debug, marker::PhantomData, pin::pin, time::Duration};

use futures::{Stream, StreamExt};
use kube::{
    Api, Client, Resource,
    api::{ListParams, ObjectList, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{
    quota::Quota,
    table::WatchUpdate,
    watch::{NODES, StatusReporter, TolerateListError, Watches},
};
use crate::{
    api::cluster::{self, CallError},
    master::key::ObjectKey,
    queue::{Backoff, Retries},
};

/// This allows for a try on a dead connection, and then the minute that the API server may take.
const REQUEST_DEADLINE: Duration = Duration::from_secs(100);
/// A watch that ends sooner than this is not opened again at once.
const SHORT_WATCH: Duration = Duration::from_secs(1);
/// An API server that has been away for this long may come back with a restored etcd.
const LONG_OUTAGE: Duration = Duration::from_secs(10);

/// A kind of object that can be watched.
pub trait Watched: Resource<DynamicType = ()> + Clone + Send + 'static {
    /// Reads one page of a list.
    fn list(
        client: &Client,
        params: &ListParams,
    ) -> impl Future<Output = kube::Result<ObjectList<Self>>> + Send;

    fn watch(
        client: &Client,
        version: &str,
    ) -> impl Future<
        Output = kube::Result<impl Stream<Item = kube::Result<WatchEvent<Self>>> + Send>,
    > + Send;
}

/// Every kind that is read as JSON.
impl<K> Watched for K
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    async fn list(client: &Client, params: &ListParams) -> kube::Result<ObjectList<Self>> {
        Api::all(client.clone()).list(params).await
    }

    async fn watch(
        client: &Client,
        version: &str,
    ) -> kube::Result<impl Stream<Item = kube::Result<WatchEvent<Self>>> + Send> {
        let api = Api::all(client.clone());
        api.watch(&WatchParams::default(), version).await
    }
}

/// Watches `K` as one of `watches`, and passes every change to `apply`. A list arrives as one
/// change, once it is complete. The kind counts as loading from this call on, even before the future
/// is polled.
pub fn follow<K, V, Convert, Q, Apply>(
    watches: &Watches,
    client: Client,
    tolerate: TolerateListError,
    convert: Convert,
    quota: Q,
    apply: Apply,
) -> impl Future<Output = ()> + use<K, V, Convert, Q, Apply>
where
    K: Watched,
    Convert: Fn(K) -> V,
    Q: Quota<V>,
    Apply: Fn(WatchUpdate<V>),
{
    let kind = K::plural(&());
    let mut reflector = Reflector {
        client,
        kind: PhantomData,
        page_size: page_size(&kind),
        tolerate,
        convert,
        quota,
        apply,
        status: StatusReporter::new(watches, kind.into()),
        backoff: FailureBackoff::default(),
    };
    async move {
        loop {
            let relist = reflector.status.begin_list();
            tokio::select! {
                () = relist => {}
                () = reflector.run() => {}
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

struct Reflector<K, Convert, Q, Apply> {
    client: Client,
    kind: PhantomData<fn() -> K>,
    page_size: u32,
    tolerate: TolerateListError,
    convert: Convert,
    quota: Q,
    apply: Apply,
    status: StatusReporter,
    backoff: FailureBackoff,
}

/// Why a watch has ended.
enum WatchEnd {
    /// It timed out, or its connection broke.
    Closed,
    /// The API server is busy or away. The watch can resume later.
    Unavailable(CallError),
    /// The API server cannot go on from the watch's `resourceVersion`.
    Expired,
    /// Resuming would fail in the same way.
    Failed(CallError),
}

impl<K, V, Convert, Q, Apply> Reflector<K, Convert, Q, Apply>
where
    K: Watched,
    Convert: Fn(K) -> V,
    Q: Quota<V>,
    Apply: Fn(WatchUpdate<V>),
{
    /// Lists and then watches. Returns when a new list is needed.
    async fn run(&mut self) {
        if let Some(version) = self.list().await {
            self.watch_from(version).await;
        }
    }

    /// Applies a whole list as one change, and returns its `resourceVersion`. Returns `None` if the
    /// list must start over.
    async fn list(&mut self) -> Option<String> {
        let mut params = ListParams::default().limit(self.page_size);
        let mut rows = Vec::new();
        loop {
            let page = match cluster::call_within(REQUEST_DEADLINE, K::list(&self.client, &params))
                .await
            {
                Ok(page) => page,
                Err(error) => {
                    self.list_failed(&error);
                    self.backoff.wait().await;
                    if error.is_transient() {
                        continue;
                    }
                    return None;
                }
            };
            rows.extend(page.items.into_iter().map(|object| self.row(object)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.status.clear_error();
                self.quota.release_unlisted(&rows);
                (self.apply)(WatchUpdate::Replace(rows));
                self.status.mark_loaded();
                return Some(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }

    fn list_failed(&self, error: &CallError) {
        self.status.set_error(error, self.tolerate);
        if self.tolerate.allows(error) {
            (self.apply)(WatchUpdate::Unlisted(error.to_string()));
            self.status.mark_loaded();
        } else if matches!(error.code, Some(403 | 404)) {
            self.status.mark_refused();
        }
    }

    /// Watches from `version` on, for as long as each watch can resume where the last one ended.
    async fn watch_from(&mut self, mut version: String) {
        let mut away_since: Option<Instant> = None;
        loop {
            let opened = Instant::now();
            let end = match away_since.filter(|since| since.elapsed() > LONG_OUTAGE) {
                Some(_) => self.check_not_restored(&version).await,
                None => self.watch(&mut version).await,
            };
            match end {
                WatchEnd::Closed if away_since.take().is_some() => {}
                WatchEnd::Closed if opened.elapsed() < SHORT_WATCH => self.backoff.wait().await,
                // Checking only here allows one list for each watch, however many objects go.
                WatchEnd::Closed if self.quota.has_room_for_refused() => return,
                WatchEnd::Closed => {}
                WatchEnd::Unavailable(error) => {
                    let is_away = error.code != Some(429);
                    away_since = away_since.or(is_away.then_some(opened));
                    self.status.set_error(&error, self.tolerate);
                    self.backoff.wait().await;
                }
                WatchEnd::Expired => return self.backoff.wait().await,
                WatchEnd::Failed(error) => {
                    self.status.set_error(&error, self.tolerate);
                    return self.backoff.wait().await;
                }
            }
        }
    }

    /// Runs one watch to its end, and keeps `version` at the last event. The client limits how
    /// long it lasts, and how long it may be silent.
    async fn watch(&mut self, version: &mut String) -> WatchEnd {
        let (client, from) = (self.client.clone(), version.clone());
        let opened = cluster::call_within(REQUEST_DEADLINE, K::watch(&client, &from)).await;
        let mut events = pin!(match opened {
            Ok(events) => events,
            Err(error) => return WatchEnd::of_request(error),
        });
        self.status.clear_error();
        while let Some(event) = events.next().await {
            let mut advance = |object: &K| {
                if let Some(newer) = &object.meta().resource_version {
                    version.clone_from(newer);
                }
            };
            match event {
                Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    advance(&object);
                    let (key, row) = self.row(object);
                    (self.apply)(WatchUpdate::Put(key, row));
                }
                Ok(WatchEvent::Deleted(object)) => {
                    advance(&object);
                    let key = object.meta().into();
                    self.quota.release(&key);
                    (self.apply)(WatchUpdate::Delete(key));
                }
                Ok(WatchEvent::Bookmark(mark)) => *version = mark.metadata.resource_version,
                Ok(WatchEvent::Error(status)) => {
                    return WatchEnd::of_event(kube::Error::Api(status));
                }
                Err(kube::Error::ReadEvents(_)) => break,
                Err(error) => return WatchEnd::of_event(error),
            }
        }
        WatchEnd::Closed
    }

    /// Checks that the API server has not gone back behind `version`, as it does when etcd is
    /// restored from a backup. It would accept a watch from there, and send nothing.
    async fn check_not_restored(&mut self, version: &str) -> WatchEnd {
        let one = ListParams::default().limit(1);
        let newest = match cluster::call(K::list(&self.client, &one)).await {
            Ok(page) => page.metadata.resource_version.unwrap_or_default(),
            Err(error) => return WatchEnd::of_request(error),
        };
        match (newest.parse::<u64>(), version.parse::<u64>()) {
            (Ok(newest), Ok(ours)) if newest >= ours => WatchEnd::Closed,
            _ => WatchEnd::Expired,
        }
    }

    fn row(&mut self, object: K) -> (ObjectKey, V) {
        let key = object.meta().into();
        let row = self.quota.admit(&key, (self.convert)(object));
        (key, row)
    }
}

impl WatchEnd {
    fn of_request(error: CallError) -> Self {
        match error.code {
            Some(410) => Self::Expired,
            _ if error.is_transient() => Self::Unavailable(error),
            _ => Self::Failed(error),
        }
    }

    /// An error within a watch may be about one object, which a resumed watch would meet again.
    fn of_event(error: kube::Error) -> Self {
        let error = CallError::from(error);
        match error.code {
            Some(410 | 429) => Self::of_request(error),
            _ => Self::Failed(error),
        }
    }
}

/// A backoff that only time resets. If a successful list did, a role that may list but not watch
/// would make the master list in a tight loop.
struct FailureBackoff {
    retries: Retries,
    last_failure: Instant,
}

impl Default for FailureBackoff {
    fn default() -> Self {
        Self {
            retries: Retries::new(Backoff::RECONNECT),
            last_failure: Instant::now(),
        }
    }
}

impl FailureBackoff {
    async fn wait(&mut self) {
        if self.last_failure.elapsed() > REQUEST_DEADLINE * 2 {
            self.retries.reset();
        }
        self.last_failure = Instant::now();
        self.retries.wait().await;
    }
}

#[cfg(test)]
mod tests;
