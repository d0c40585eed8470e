//! Runs the updates that a [`Queue`] asks for, several at a time.

use std::{num::NonZeroUsize, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{InFlightKey, Priority, Queue, QueueKey, RateLimiter, RetryDecision, UpdateResult};

/// Does the work for the keys of a [`Pool`].
pub trait Handler<K>: Send + Sync + 'static {
    /// Brings `key` up to date. It must call [`WriteThrottle::before_write`] before each write.
    fn update(
        &self,
        key: &K,
        throttle: &WriteThrottle,
    ) -> impl Future<Output = UpdateResult> + Send;

    /// Is called after each update, for logs and metrics.
    fn finished(&self, key: &K, update: &FinishedUpdate);
}

/// The timing and the result of an update that has ended.
#[derive(Debug)]
pub struct FinishedUpdate {
    /// How long the key was due before its update started.
    pub waited: Duration,
    pub took: Duration,
    pub result: UpdateResult,
    /// What the queue did about the error, if the update failed.
    pub retry: Option<RetryDecision>,
}

#[derive(Clone, Copy, Debug)]
struct PoolState {
    running: bool,
    size: NonZeroUsize,
    /// The number of updates that are running.
    busy: usize,
}

/// The pool has stopped, so the write must not start.
#[derive(Debug)]
pub struct Stopped;

/// What the updates of one pool share.
struct Shared {
    state: watch::Sender<PoolState>,
    rate: RateLimiter,
    /// Held by the one update of [`Priority::Low`] that waits at the rate limit. So an update of
    /// [`Priority::High`] waits there behind one write of a rollout, and not behind one for each updater.
    low_priority_waiter: Mutex<()>,
}

/// Paces one update's writes.
pub struct WriteThrottle {
    shared: Arc<Shared>,
    priority: Priority,
}

impl WriteThrottle {
    /// Waits until the rate limit allows one write.
    pub async fn before_write(&self) -> Result<(), Stopped> {
        let token = async {
            let _waiter = match self.priority {
                Priority::High => None,
                Priority::Low => Some(self.shared.low_priority_waiter.lock().await),
            };
            self.shared.rate.take().await;
        };
        tokio::select! {
            biased;
            () = self.stopped() => Err(Stopped),
            () = token => Ok(()),
        }
    }

    /// Returns once the pool is told to stop. An update should then give up any long work.
    pub async fn stopped(&self) {
        // The wait cannot fail, because `self` holds the sender.
        let _ = self
            .shared
            .state
            .subscribe()
            .wait_for(|it| !it.running)
            .await;
    }
}

/// A resizable pool of updaters. It runs nothing until [`Self::start`] is called.
pub struct Pool {
    state: watch::Sender<PoolState>,
    _dispatcher: AbortOnDropHandle<()>,
}

impl Pool {
    pub fn new<K: QueueKey>(
        queue: Arc<Queue<K>>,
        handler: Arc<impl Handler<K>>,
        size: NonZeroUsize,
        rate: RateLimiter,
    ) -> Self {
        let state = watch::Sender::new(PoolState {
            running: false,
            size,
            busy: 0,
        });
        let shared = Arc::new(Shared {
            state: state.clone(),
            rate,
            low_priority_waiter: Mutex::default(),
        });
        let dispatcher = tokio::spawn(dispatch(queue, handler, shared));
        Self {
            state,
            _dispatcher: AbortOnDropHandle::new(dispatcher),
        }
    }

    /// Starts running updates, unless the pool is running already.
    pub fn start(&self) {
        self.state.send_modify(|state| state.running = true);
    }

    /// When this returns, no update is running and none will start until [`Self::start`]. Writes
    /// that have begun are finished; updates that still wait for the rate limit go back in the queue.
    pub async fn stop(&self) {
        self.state.send_modify(|state| state.running = false);
        // The wait cannot fail, because `self` holds the sender.
        let _ = self
            .state
            .subscribe()
            .wait_for(|state| state.busy == 0 || state.running)
            .await;
    }

    /// Sets how many updates may run at once. Shrinking interrupts none of them: no new update
    /// starts until fewer than `size` are running.
    pub fn resize(&self, size: NonZeroUsize) {
        self.state.send_modify(|state| state.size = size);
    }

    pub fn size(&self) -> NonZeroUsize {
        self.state.borrow().size
    }
}

/// Takes keys from the queue whenever the pool has room, and spawns an update for each.
async fn dispatch<K: QueueKey>(
    queue: Arc<Queue<K>>,
    handler: Arc<impl Handler<K>>,
    shared: Arc<Shared>,
) {
    let has_room = |state: &PoolState| state.running && state.busy < state.size.get();
    let mut changes = shared.state.subscribe();
    while changes.wait_for(has_room).await.is_ok() {
        // The key is taken under the state's lock, so that `stop` cannot return between the check
        // for room and the increment of `busy`.
        let mut taken = None;
        let mut empty = false;
        shared.state.send_if_modified(|state| {
            if has_room(state) {
                taken = queue.take();
                empty = taken.is_none();
                state.busy += usize::from(!empty);
            }
            false
        });
        if let Some(taken) = taken {
            tokio::spawn(run_update(
                taken,
                queue.clone(),
                handler.clone(),
                shared.clone(),
            ));
        } else if empty {
            queue.wait_for_key().await;
        }
    }
}

/// Decrements [`PoolState::busy`] however an update's task ends.
struct BusyGuard<'a>(&'a Shared);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.busy -= 1);
    }
}

async fn run_update<K: QueueKey>(
    taken: InFlightKey<K>,
    queue: Arc<Queue<K>>,
    handler: Arc<impl Handler<K>>,
    shared: Arc<Shared>,
) {
    let priority = taken.position.priority;
    let throttle = WriteThrottle { shared, priority };
    let _busy = BusyGuard(&throttle.shared);
    let (key, waited, started) = (taken.key.clone(), taken.waited, Instant::now());
    let update = AssertUnwindSafe(async { handler.update(&key, &throttle).await });
    let result = update.catch_unwind().await.unwrap_or_else(|_| {
        UpdateResult::error(
            "the update panicked, which is a bug in nodemark; the master's log says where",
        )
    });
    let retry = queue.finish(taken, &result);
    handler.finished(
        &key,
        &FinishedUpdate {
            waited,
            took: started.elapsed(),
            result,
            retry,
        },
    );
}
