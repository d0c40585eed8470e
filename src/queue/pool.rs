//! Runs the updates that a [`Queue`] asks for, several at a time.

use std::{num::NonZeroUsize, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Claim, Queue, QueueKey, RateLimiter, RetryDecision, UpdateResult};

/// The work behind a key.
pub trait Handler<K>: Send + Sync + 'static {
    /// Brings `key` up to date, asking `turn` before each write.
    fn update(
        &self,
        key: &K,
        throttle: &WriteThrottle,
    ) -> impl Future<Output = UpdateResult> + Send;

    /// Hears how an update went, for logs and metrics.
    fn finished(&self, key: &K, run: &FinishedUpdate);
}

/// One update, after the fact.
#[derive(Debug)]
pub struct FinishedUpdate {
    pub waited: Duration,
    pub took: Duration,
    pub outcome: UpdateResult,
    pub verdict: Option<RetryDecision>,
}

#[derive(Clone, Copy, Debug)]
struct State {
    running: bool,
    size: NonZeroUsize,
    busy: usize,
}

/// The pool has stopped, so the write must not start.
#[derive(Debug)]
pub struct Stopped;

/// Paces an update's writes.
pub struct WriteThrottle {
    state: watch::Sender<State>,
    rate: RateLimiter,
}

impl WriteThrottle {
    /// Waits until the rate limit allows one write.
    pub async fn before_write(&self) -> Result<(), Stopped> {
        let mut state = self.state.subscribe();
        tokio::select! {
            biased;
            _ = state.wait_for(|state| !state.running) => Err(Stopped),
            () = self.rate.take() => Ok(()),
        }
    }
}

/// A resizable pool of updaters. It is made stopped.
pub struct Pool {
    state: watch::Sender<State>,
    _dispatcher: AbortOnDropHandle<()>,
}

impl Pool {
    pub fn new<K: QueueKey>(
        queue: Arc<Queue<K>>,
        handler: Arc<impl Handler<K>>,
        size: NonZeroUsize,
        rate: RateLimiter,
    ) -> Self {
        let state = watch::Sender::new(State {
            running: false,
            size,
            busy: 0,
        });
        let throttle = Arc::new(WriteThrottle {
            state: state.clone(),
            rate,
        });
        let dispatcher = tokio::spawn(dispatch(queue, handler, throttle));
        Self {
            state,
            _dispatcher: AbortOnDropHandle::new(dispatcher),
        }
    }

    /// Does nothing if the pool is running.
    pub fn start(&self) {
        self.state.send_modify(|state| state.running = true);
    }

    /// When this returns, no update is running and none will start until [`Self::start`]. Writes
    /// that have begun are finished; updates that still wait for the rate limit go back in the queue.
    pub async fn stop(&self) {
        self.state.send_modify(|state| state.running = false);
        // The sender is ours, so the wait cannot fail.
        let _ = self
            .state
            .subscribe()
            .wait_for(|state| state.busy == 0 || state.running)
            .await;
    }

    /// Shrinking interrupts nothing: no update starts until fewer than `size` are running.
    pub fn resize(&self, size: NonZeroUsize) {
        self.state.send_modify(|state| state.size = size);
    }

    pub fn size(&self) -> NonZeroUsize {
        self.state.borrow().size
    }
}

async fn dispatch<K: QueueKey>(
    queue: Arc<Queue<K>>,
    handler: Arc<impl Handler<K>>,
    throttle: Arc<WriteThrottle>,
) {
    let has_room = |state: &State| state.running && state.busy < state.size.get();
    let mut changes = throttle.state.subscribe();
    while changes.wait_for(has_room).await.is_ok() {
        // Under the state's lock, so that `stop` cannot slip between the check and the count.
        let mut claim = None;
        let mut empty = false;
        throttle.state.send_if_modified(|state| {
            if has_room(state) {
                claim = queue.take();
                empty = claim.is_none();
                state.busy += usize::from(!empty);
            }
            false
        });
        if let Some(claim) = claim {
            tokio::spawn(run(claim, queue.clone(), handler.clone(), throttle.clone()));
        } else if empty {
            queue.refilled().await;
        }
    }
}

/// Frees an updater's place however its task ends.
struct Busy<'a>(&'a WriteThrottle);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.busy -= 1);
    }
}

async fn run<K: QueueKey>(
    claim: Claim<K>,
    queue: Arc<Queue<K>>,
    handler: Arc<impl Handler<K>>,
    throttle: Arc<WriteThrottle>,
) {
    let _busy = Busy(&throttle);
    let (key, waited, started) = (claim.key.clone(), claim.waited, Instant::now());
    let update = AssertUnwindSafe(async { handler.update(&key, &throttle).await });
    let outcome = update.catch_unwind().await.unwrap_or_else(|_| {
        UpdateResult::error(
            "the update panicked, which is a bug in nodemark; the master's log says where",
        )
    });
    let verdict = queue.finish(claim, &outcome);
    handler.finished(
        &key,
        &FinishedUpdate {
            waited,
            took: started.elapsed(),
            outcome,
            verdict,
        },
    );
}
