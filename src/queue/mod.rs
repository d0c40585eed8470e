//! A work queue of keys, and the pool that works through it. Nothing here knows of Kubernetes.
//!
//! The queue guarantees:
//! - **Order.** Keys are processed in arrival order, [`Priority::High`] ahead of [`Priority::Low`],
//!   which is never starved.
//! - **Deduplication.** A key is queued once, however often it is added.
//! - **One update per key at a time.** A key that is added while in flight runs again afterwards.
//! - **Retries.** A key whose update fails gets [`RETRIES`] more tries, with backoff. After that it
//!   counts as failed until an update succeeds, and its next `add` gets a full set of tries again.

mod backoff;
mod order;
mod pool;
mod rate;
#[cfg(test)]
mod tests;

use std::{hash::Hash, time::Duration};

use dashmap::{DashMap, mapref::entry::Entry as MapEntry};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub use backoff::{Backoff, Retries};
pub use order::Priority;
use order::{Position, WaitingKeys};
pub use pool::{FinishedUpdate, Handler, Pool, Stopped, WriteThrottle};
pub use rate::RateLimiter;

/// How often a failed update is retried after its first try.
pub const RETRIES: u32 = 5;
/// The backoff between the tries of a write. Its first five delays are about
/// 0.2, 0.4, 0.8, 1.6 and 3.2 s.
pub const WRITE_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(200), Duration::from_secs(4), 0.2);
/// The longest `Retry-After` from a server that is honoured.
pub const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);
/// How long a stale key waits for [`Queue::wake`] before it runs again anyway.
const STALE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns how long to wait before retrying a write that has failed `errors` times before. `asked`
/// is the server's `Retry-After`, which is added to the backoff.
pub fn retry_delay(errors: u32, asked: Option<Duration>) -> Duration {
    WRITE_BACKOFF.delay(errors) + asked.unwrap_or_default().min(MAX_RETRY_AFTER)
}

/// The bounds that the key of a [`Queue`] must meet.
pub trait QueueKey: Clone + Eq + Hash + Send + Sync + 'static {}
impl<K: Clone + Eq + Hash + Send + Sync + 'static> QueueKey for K {}

/// How an update ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpdateResult {
    Done,
    /// The update's inputs were out of date. It runs again on [`Queue::wake`], and uses up no
    /// retry.
    Stale,
    /// The pool stopped before the update could write. The key keeps its position.
    Interrupted,
    /// Writing is not allowed yet. The key keeps its position and its last error, and runs again
    /// when it is added, or on [`Queue::retry_deferred`].
    Deferred,
    /// The update failed. `retry_after` is the delay that the server asked for.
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
    /// The key runs again after this delay.
    Retry { after: Duration },
    /// The key is out of retries. `again` is set if it had run out before, with no success since.
    Failed { again: bool },
}

/// The state of one key, as admins see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyStatus {
    pub queued: bool,
    pub in_flight: bool,
    pub failed: bool,
    /// The error of the last try, unless an update has succeeded since.
    pub error: Option<String>,
}

/// The number of keys in each state. A failed key that is queued or in flight again counts twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueCounts {
    /// Includes keys that wait for a retry.
    pub queued: usize,
    pub in_flight: usize,
    pub failed: usize,
}

/// A key that has been taken from the queue to be updated. It must be passed to [`Queue::finish`].
#[derive(Debug)]
struct InFlightKey<K> {
    key: K,
    /// The position that it was taken from, to which it returns if it is interrupted or deferred.
    position: Position,
    waited: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
enum KeyState {
    /// Only a failed key has an entry in this state.
    #[default]
    Idle,
    /// The key is in [`WaitingKeys`], though it may not be due yet. Waking a `stale` key makes it
    /// due at once.
    Queued { position: Position, stale: bool },
    /// The key is not in [`WaitingKeys`], but remembers its position there and counts as queued.
    Deferred { position: Position },
    InFlight {
        /// Set if the key was added during the update, so that it must run again.
        dirty: Option<Priority>,
        /// Whether newer inputs arrived during the update.
        woken: bool,
    },
}

impl KeyState {
    fn is_waiting(self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Deferred { .. })
    }
}

/// All that the queue knows about one key.
#[derive(Debug, Default)]
struct KeyEntry {
    state: KeyState,
    /// The consecutive errors since the key last succeeded or ran out of retries.
    errors: u32,
    /// The error of the last try, unless an update has succeeded since.
    error: Option<String>,
    failed: bool,
}

/// A deduplicating work queue with two priorities. The module's documentation lists its guarantees.
///
/// An entry's lock is always taken before that of `waiting`, never after. Adding a key that is
/// already queued, which is most of the traffic, locks only its entry.
pub struct Queue<K: QueueKey> {
    entries: DashMap<K, KeyEntry>,
    waiting: Mutex<WaitingKeys<K>>,
    key_queued: Notify,
}

impl<K: QueueKey> Default for Queue<K> {
    fn default() -> Self {
        Self {
            entries: DashMap::new(),
            waiting: Mutex::default(),
            key_queued: Notify::new(),
        }
    }
}

impl<K: QueueKey> Queue<K> {
    /// Makes sure that an update of `key` starts after this call. It does not shorten a backoff.
    pub fn add(&self, key: K, priority: Priority) {
        let mut entry = self.entries.entry(key).or_default();
        let (key, entry) = entry.pair_mut();
        entry.state = match entry.state {
            KeyState::Idle => self.enqueue(key, priority, Duration::ZERO, false),
            KeyState::Queued { position, stale } if priority < position.priority => {
                let position = self.waiting.lock().promote(key.clone(), position);
                self.key_queued.notify_one();
                KeyState::Queued { position, stale }
            }
            queued @ KeyState::Queued { .. } => queued,
            KeyState::Deferred { position } => {
                self.put_back(key, position, priority.min(position.priority))
            }
            KeyState::InFlight { dirty, woken } => KeyState::InFlight {
                dirty: Some(dirty.map_or(priority, |dirty| dirty.min(priority))),
                woken,
            },
        };
        self.wake_entry(key, entry);
    }

    /// Signals that `key` has newer inputs. Unlike [`Self::add`], this causes another update only
    /// if the last one was [`UpdateResult::Stale`].
    pub fn wake(&self, key: &K) {
        if let Some(mut entry) = self.entries.get_mut(key) {
            self.wake_entry(key, &mut entry);
        }
    }

    /// Whether `key` is in flight, and has been neither added nor woken since its update began.
    pub fn has_same_inputs(&self, key: &K) -> bool {
        let state = self.entries.get(key).map(|entry| entry.state);
        matches!(
            state,
            Some(KeyState::InFlight {
                dirty: None,
                woken: false
            })
        )
    }

    /// Queues every failed key that is neither queued nor in flight, and returns how many there
    /// were.
    pub fn requeue_failed(&self) -> usize {
        let mut count = 0;
        for mut entry in self.entries.iter_mut() {
            let (key, entry) = entry.pair_mut();
            if matches!(entry.state, KeyState::Idle) {
                entry.state = self.enqueue(key, Priority::Low, Duration::ZERO, false);
                count += 1;
            }
        }
        count
    }

    /// Returns every deferred key to its old position. Call this only while no update is running.
    pub fn retry_deferred(&self) {
        for mut entry in self.entries.iter_mut() {
            let (key, entry) = entry.pair_mut();
            if let KeyState::Deferred { position } = entry.state {
                entry.state = self.put_back(key, position, position.priority);
            }
        }
    }

    pub fn key_status(&self, key: &K) -> KeyStatus {
        self.entries
            .get(key)
            .map_or_else(KeyStatus::default, |entry| KeyStatus {
                queued: entry.state.is_waiting(),
                in_flight: matches!(entry.state, KeyState::InFlight { .. }),
                failed: entry.failed,
                error: entry.error.clone(),
            })
    }

    pub fn counts(&self) -> QueueCounts {
        let mut counts = QueueCounts::default();
        for entry in &self.entries {
            counts.queued += usize::from(entry.state.is_waiting());
            counts.in_flight += usize::from(matches!(entry.state, KeyState::InFlight { .. }));
            counts.failed += usize::from(entry.failed);
        }
        counts
    }

    /// Takes the next key that is due, and marks it as in flight.
    fn take(&self) -> Option<InFlightKey<K>> {
        let now = Instant::now();
        loop {
            let (key, position) = self.waiting.lock().pop(now)?;
            // Between the two locks the key may have been given a new position, which then takes
            // precedence over the one that was popped.
            if let Some(mut entry) = self.entries.get_mut(&key)
                && matches!(entry.state, KeyState::Queued { position: current, .. } if current == position)
            {
                entry.state = KeyState::InFlight {
                    dirty: None,
                    woken: false,
                };
                return Some(InFlightKey {
                    key,
                    position,
                    waited: now - position.due,
                });
            }
        }
    }

    /// Waits until [`Self::take`] may have a key to return.
    async fn wait_for_key(&self) {
        let due = self.waiting.lock().next_due();
        match due {
            Some(due) => drop(tokio::time::timeout_at(due, self.key_queued.notified()).await),
            None => self.key_queued.notified().await,
        }
    }

    /// Records how an update ended, and queues its key again if needed. Returns a decision only for
    /// an error.
    fn finish(
        &self,
        InFlightKey { key, position, .. }: InFlightKey<K>,
        result: &UpdateResult,
    ) -> Option<RetryDecision> {
        let MapEntry::Occupied(mut slot) = self.entries.entry(key.clone()) else {
            return None;
        };
        let entry = slot.get_mut();
        let KeyState::InFlight { dirty, woken } = entry.state else {
            return None;
        };
        let priority = dirty.map_or(position.priority, |dirty| dirty.min(position.priority));
        let requeue_if_dirty = || {
            dirty.map_or(KeyState::Idle, |priority| {
                self.enqueue(&key, priority, Duration::ZERO, false)
            })
        };

        let mut decision = None;
        match result {
            UpdateResult::Done => {
                *entry = KeyEntry {
                    state: requeue_if_dirty(),
                    ..KeyEntry::default()
                }
            }
            UpdateResult::Stale if woken => {
                entry.state = self.enqueue(&key, priority, Duration::ZERO, false);
            }
            UpdateResult::Stale => entry.state = self.enqueue(&key, priority, STALE_TIMEOUT, true),
            UpdateResult::Deferred if dirty.is_none() => {
                entry.state = KeyState::Deferred { position }
            }
            UpdateResult::Interrupted | UpdateResult::Deferred => {
                entry.state = self.put_back(&key, position, priority);
            }
            UpdateResult::Error { cause, retry_after } if entry.errors < RETRIES => {
                let after = retry_delay(entry.errors, *retry_after);
                decision = Some(RetryDecision::Retry { after });
                entry.state = self.enqueue(&key, priority, after, false);
                entry.errors += 1;
                entry.error = Some(cause.clone());
            }
            UpdateResult::Error { cause, .. } => {
                decision = Some(RetryDecision::Failed {
                    again: entry.failed,
                });
                *entry = KeyEntry {
                    state: requeue_if_dirty(),
                    errors: 0,
                    error: Some(cause.clone()),
                    failed: true,
                };
            }
        }
        if matches!(entry.state, KeyState::Idle) && !entry.failed {
            slot.remove();
        }
        decision
    }

    fn wake_entry(&self, key: &K, entry: &mut KeyEntry) {
        match &mut entry.state {
            KeyState::InFlight { woken, .. } => *woken = true,
            &mut KeyState::Queued {
                position,
                stale: true,
            } => {
                self.waiting.lock().remove(position);
                entry.state = self.enqueue(key, position.priority, Duration::ZERO, false);
            }
            KeyState::Idle | KeyState::Queued { .. } | KeyState::Deferred { .. } => {}
        }
    }

    fn put_back(&self, key: &K, position: Position, priority: Priority) -> KeyState {
        let position = self
            .waiting
            .lock()
            .put_back(key.clone(), position, priority);
        self.key_queued.notify_one();
        KeyState::Queued {
            position,
            stale: false,
        }
    }

    fn enqueue(&self, key: &K, priority: Priority, delay: Duration, stale: bool) -> KeyState {
        let position = self
            .waiting
            .lock()
            .push(key.clone(), priority, Instant::now() + delay);
        self.key_queued.notify_one();
        KeyState::Queued { position, stale }
    }
}
