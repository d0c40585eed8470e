//! A work queue of keys, and the pool that works through it. Nothing here knows of Kubernetes.
//!
//! The queue promises:
//! - **Order.** Keys leave in arrival order, [`Priority::High`] ahead of [`Priority::Low`], which is never
//!   starved.
//! - **Repeats merge.** A key waits once, however often it is added.
//! - **One pair of hands.** A key that is added while in hand runs again afterwards.
//! - **Retries.** A failed key gets [`RETRIES`] more tries, with backoff. Then it counts as failed
//!   until an update succeeds, and its next `add` starts afresh.

mod backoff;
mod order;
mod pool;
mod rate;
#[cfg(test)]
mod tests;

use std::{hash::Hash, time::Duration};

use dashmap::{DashMap, mapref::entry::Entry as Slot};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub use backoff::{Backoff, Retries};
pub use order::Priority;
use order::{Order, Ticket};
pub use pool::{FinishedUpdate, Handler, Pool, Stopped, WriteThrottle};
pub use rate::RateLimiter;

/// Tries after the first.
pub const RETRIES: u32 = 5;
/// 0.2, 0.4, 0.8, 1.6 and 3.2 s.
const RETRY_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(200), Duration::from_secs(4), 0.2);
/// The longest that a server's `Retry-After` is obeyed.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);
/// When a stale key runs again even though nothing woke it.
const STALE_TIMEOUT: Duration = Duration::from_secs(5);

/// The wait before a write is tried again, after `errors` earlier ones and what the server `asked` for.
pub fn retry_delay(errors: u32, asked: Option<Duration>) -> Duration {
    RETRY_BACKOFF.delay(errors) + asked.unwrap_or_default().min(MAX_RETRY_AFTER)
}

/// What can be queued.
pub trait QueueKey: Clone + Eq + Hash + Send + Sync + 'static {}
impl<K: Clone + Eq + Hash + Send + Sync + 'static> QueueKey for K {}

/// How an update ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpdateResult {
    Done,
    /// Its inputs were out of date. It runs again on [`Queue::wake`], and spends no retry.
    Stale,
    /// The pool stopped before it could write. The key keeps its place.
    Interrupted,
    /// It may not be written yet. The key keeps its place and its last error, and runs again when it
    /// is added, or on [`Queue::retry_deferred`].
    Deferred,
    Error {
        cause: String,
        retry_after: Option<Duration>,
    },
}

impl UpdateResult {
    pub fn error(cause: impl Into<String>) -> Self {
        Self::Error {
            cause: cause.into(),
            retry_after: None,
        }
    }
}

/// What the queue did about an [`UpdateResult::Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryDecision {
    Retry {
        after: Duration,
    },
    /// `again` if the key had failed before, with no success since.
    Failed {
        again: bool,
    },
}

/// Where a key is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyStatus {
    pub queued: bool,
    pub in_flight: bool,
    pub failed: bool,
    /// Of the last try, unless one has succeeded since.
    pub error: Option<String>,
}

/// How many keys are where. A failed key that is being tried afresh counts twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueCounts {
    /// Includes keys that wait for a retry.
    pub queued: usize,
    pub in_flight: usize,
    pub failed: usize,
}

/// The right to update one key. It is handed back through [`Queue::finish`].
#[derive(Debug)]
struct Claim<K> {
    key: K,
    ticket: Ticket,
    waited: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    /// Only a failed key has an entry in this state.
    #[default]
    Idle,
    /// In a lane, or due to enter one. A `stale` key that is not yet due enters it when woken.
    Queued { ticket: Ticket, stale: bool },
    /// In no lane, though it counts as queued.
    Deferred { ticket: Ticket },
    InFlight {
        again: Option<Priority>,
        woken: bool,
    },
}

impl State {
    fn is_waiting(self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Deferred { .. })
    }
}

#[derive(Debug, Default)]
struct Entry {
    state: State,
    /// In a row, since the key last started afresh.
    errors: u32,
    error: Option<String>,
    failed: bool,
}

/// See the module's documentation.
///
/// An entry's lock is taken before that of the lanes, never after. A repeat, which is most of the
/// traffic, touches only its entry.
pub struct Queue<K: QueueKey> {
    entries: DashMap<K, Entry>,
    order: Mutex<Order<K>>,
    filled: Notify,
}

impl<K: QueueKey> Default for Queue<K> {
    fn default() -> Self {
        Self {
            entries: DashMap::new(),
            order: Mutex::default(),
            filled: Notify::new(),
        }
    }
}

impl<K: QueueKey> Queue<K> {
    /// Makes sure that an update of `key` starts after this call. A backoff is not cut short.
    pub fn add(&self, key: K, priority: Priority) {
        let mut entry = self.entries.entry(key).or_default();
        let (key, entry) = entry.pair_mut();
        entry.state = match entry.state {
            State::Idle => self.enqueue(key, priority, Duration::ZERO, false),
            State::Queued { ticket, stale } if priority < ticket.priority => {
                let ticket = self.order.lock().promote(key.clone(), ticket);
                self.filled.notify_one();
                State::Queued { ticket, stale }
            }
            queued @ State::Queued { .. } => queued,
            State::Deferred { ticket } => self.put_back(key, ticket, priority.min(ticket.priority)),
            State::InFlight { again, woken } => State::InFlight {
                again: Some(again.map_or(priority, |again| again.min(priority))),
                woken,
            },
        };
        self.wake_entry(key, entry);
    }

    /// Says that `key` has newer inputs. Only an update that was [`UpdateResult::Stale`] runs again.
    pub fn wake(&self, key: &K) {
        if let Some(mut entry) = self.entries.get_mut(key) {
            self.wake_entry(key, &mut entry);
        }
    }

    /// Queues afresh every key that has failed and is not being tried. Returns how many.
    pub fn requeue_failed(&self) -> usize {
        let mut count = 0;
        for mut entry in self.entries.iter_mut() {
            let (key, entry) = entry.pair_mut();
            if matches!(entry.state, State::Idle) {
                entry.state = self.enqueue(key, Priority::Low, Duration::ZERO, false);
                count += 1;
            }
        }
        count
    }

    /// Gives every deferred key its place back. No update may be running.
    pub fn retry_deferred(&self) {
        for mut entry in self.entries.iter_mut() {
            let (key, entry) = entry.pair_mut();
            if let State::Deferred { ticket } = entry.state {
                entry.state = self.put_back(key, ticket, ticket.priority);
            }
        }
    }

    pub fn key_status(&self, key: &K) -> KeyStatus {
        self.entries
            .get(key)
            .map_or_else(KeyStatus::default, |entry| KeyStatus {
                queued: entry.state.is_waiting(),
                in_flight: matches!(entry.state, State::InFlight { .. }),
                failed: entry.failed,
                error: entry.error.clone(),
            })
    }

    pub fn counts(&self) -> QueueCounts {
        let mut counts = QueueCounts::default();
        for entry in &self.entries {
            counts.queued += usize::from(entry.state.is_waiting());
            counts.in_flight += usize::from(matches!(entry.state, State::InFlight { .. }));
            counts.failed += usize::from(entry.failed);
        }
        counts
    }

    fn take(&self) -> Option<Claim<K>> {
        let now = Instant::now();
        loop {
            let (key, ticket) = self.order.lock().pop(now)?;
            // Between the two locks the key may have been given a better ticket, which stands.
            if let Some(mut entry) = self.entries.get_mut(&key)
                && matches!(entry.state, State::Queued { ticket: held, .. } if held == ticket)
            {
                entry.state = State::InFlight {
                    again: None,
                    woken: false,
                };
                return Some(Claim {
                    key,
                    ticket,
                    waited: now - ticket.due,
                });
            }
        }
    }

    /// Returns when [`Self::take`] may have something new to give.
    async fn refilled(&self) {
        let due = self.order.lock().next_due();
        match due {
            Some(due) => drop(tokio::time::timeout_at(due, self.filled.notified()).await),
            None => self.filled.notified().await,
        }
    }

    fn finish(
        &self,
        Claim { key, ticket, .. }: Claim<K>,
        outcome: &UpdateResult,
    ) -> Option<RetryDecision> {
        let Slot::Occupied(mut slot) = self.entries.entry(key.clone()) else {
            return None;
        };
        let entry = slot.get_mut();
        let State::InFlight { again, woken } = entry.state else {
            return None;
        };
        let priority = again.map_or(ticket.priority, |again| again.min(ticket.priority));
        let afresh = || {
            again.map_or(State::Idle, |priority| {
                self.enqueue(&key, priority, Duration::ZERO, false)
            })
        };

        let mut verdict = None;
        match outcome {
            UpdateResult::Done => {
                *entry = Entry {
                    state: afresh(),
                    ..Entry::default()
                }
            }
            UpdateResult::Stale if woken => {
                entry.state = self.enqueue(&key, priority, Duration::ZERO, false);
            }
            UpdateResult::Stale => entry.state = self.enqueue(&key, priority, STALE_TIMEOUT, true),
            UpdateResult::Deferred if again.is_none() => entry.state = State::Deferred { ticket },
            UpdateResult::Interrupted | UpdateResult::Deferred => {
                entry.state = self.put_back(&key, ticket, priority);
            }
            UpdateResult::Error { cause, retry_after } if entry.errors < RETRIES => {
                let after = retry_delay(entry.errors, *retry_after);
                verdict = Some(RetryDecision::Retry { after });
                entry.state = self.enqueue(&key, priority, after, false);
                entry.errors += 1;
                entry.error = Some(cause.clone());
            }
            UpdateResult::Error { cause, .. } => {
                verdict = Some(RetryDecision::Failed {
                    again: entry.failed,
                });
                *entry = Entry {
                    state: afresh(),
                    errors: 0,
                    error: Some(cause.clone()),
                    failed: true,
                };
            }
        }
        if matches!(entry.state, State::Idle) && !entry.failed {
            slot.remove();
        }
        verdict
    }

    fn wake_entry(&self, key: &K, entry: &mut Entry) {
        match &mut entry.state {
            State::InFlight { woken, .. } => *woken = true,
            &mut State::Queued {
                ticket,
                stale: true,
            } => {
                self.order.lock().remove(ticket);
                entry.state = self.enqueue(key, ticket.priority, Duration::ZERO, false);
            }
            State::Idle | State::Queued { .. } | State::Deferred { .. } => {}
        }
    }

    fn put_back(&self, key: &K, ticket: Ticket, priority: Priority) -> State {
        let ticket = self.order.lock().put_back(key.clone(), ticket, priority);
        self.filled.notify_one();
        State::Queued {
            ticket,
            stale: false,
        }
    }

    fn enqueue(&self, key: &K, priority: Priority, delay: Duration, stale: bool) -> State {
        let ticket = self
            .order
            .lock()
            .push(key.clone(), priority, Instant::now() + delay);
        self.filled.notify_one();
        State::Queued { ticket, stale }
    }
}
