//! Runs the updates that a [`Queue`] asks for, several at a time.

use std::{num::NonZeroUsize, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Claim, Key, Outcome, Queue, Rate, Verdict};

/// The work behind a key.
pub trait Handler<K>: Send + Sync + 'static {
    /// Brings `key` up to date, asking `turn` before each write.
    fn update(&self, key: &K, turn: &Turn) -> impl Future<Output = Outcome> + Send;

    /// Hears how an update went, for logs and metrics.
    fn finished(&self, key: &K, run: &Run);
}

/// One update, after the fact.
#[derive(Debug)]
pub struct Run {
    pub waited: Duration,
    pub took: Duration,
    pub outcome: Outcome,
    pub verdict: Option<Verdict>,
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
pub struct Turn {
    state: watch::Sender<State>,
    rate: Rate,
}

impl Turn {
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
    pub fn new<K: Key>(
        queue: Arc<Queue<K>>,
        handler: Arc<impl Handler<K>>,
        size: NonZeroUsize,
        rate: Rate,
    ) -> Self {
        let state = watch::Sender::new(State {
            running: false,
            size,
            busy: 0,
        });
        let turn = Arc::new(Turn {
            state: state.clone(),
            rate,
        });
        let dispatcher = tokio::spawn(dispatch(queue, handler, turn));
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

async fn dispatch<K: Key>(queue: Arc<Queue<K>>, handler: Arc<impl Handler<K>>, turn: Arc<Turn>) {
    let has_room = |state: &State| state.running && state.busy < state.size.get();
    let mut changes = turn.state.subscribe();
    while changes.wait_for(has_room).await.is_ok() {
        // Under the state's lock, so that `stop` cannot slip between the check and the count.
        let mut claim = None;
        let mut empty = false;
        turn.state.send_if_modified(|state| {
            if has_room(state) {
                claim = queue.take();
                empty = claim.is_none();
                state.busy += usize::from(!empty);
            }
            false
        });
        if let Some(claim) = claim {
            tokio::spawn(run(claim, queue.clone(), handler.clone(), turn.clone()));
        } else if empty {
            queue.refilled().await;
        }
    }
}

/// Frees an updater's place however its task ends.
struct Busy<'a>(&'a Turn);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.busy -= 1);
    }
}

async fn run<K: Key>(
    claim: Claim<K>,
    queue: Arc<Queue<K>>,
    handler: Arc<impl Handler<K>>,
    turn: Arc<Turn>,
) {
    let _busy = Busy(&turn);
    let (key, waited, started) = (claim.key.clone(), claim.waited, Instant::now());
    let update = AssertUnwindSafe(async { handler.update(&key, &turn).await });
    let outcome = update.catch_unwind().await.unwrap_or_else(|_| {
        Outcome::error(
            "the update panicked, which is a bug in nodemark; the master's log says where",
        )
    });
    let verdict = queue.finish(claim, &outcome);
    handler.finished(
        &key,
        &Run {
            waited,
            took: started.elapsed(),
            outcome,
            verdict,
        },
    );
}
