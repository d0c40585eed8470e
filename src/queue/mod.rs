//! A work queue of keys, and the pool that works through it. Nothing here knows of Kubernetes.
//!
//! The queue promises:
//! - **Order.** Keys leave in arrival order, [`Lane::News`] ahead of [`Lane::Bulk`], which is never
//!   starved.
//! - **Repeats merge.** A key waits once, however often it is added.
//! - **One pair of hands.** A key that is added while in hand runs again afterwards.
//! - **Retries.** A failed key gets [`RETRIES`] more tries, with backoff. Then it counts as failed
//!   until an update succeeds, and its next `add` starts afresh.

mod backoff;
mod lanes;
mod pool;
mod rate;
#[cfg(test)]
mod tests;

use std::{hash::Hash, time::Duration};

use dashmap::{DashMap, mapref::entry::Entry as Slot};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub use backoff::{Backoff, Retries};
pub use lanes::Lane;
use lanes::{Lanes, Ticket};
pub use pool::{Handler, Pool, Run, Stopped, Turn};
pub use rate::Rate;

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
pub trait Key: Clone + Eq + Hash + Send + Sync + 'static {}
impl<K: Clone + Eq + Hash + Send + Sync + 'static> Key for K {}

/// How an update ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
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

impl Outcome {
    pub fn error(cause: impl Into<String>) -> Self {
        Self::Error {
            cause: cause.into(),
            retry_after: None,
        }
    }
}

/// What the queue did about an [`Outcome::Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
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
pub struct Standing {
    pub queued: bool,
    pub in_hand: bool,
    pub failed: bool,
    /// Of the last try, unless one has succeeded since.
    pub error: Option<String>,
}

/// How many keys are where. A failed key that is being tried afresh counts twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Includes keys that wait for a retry.
    pub queued: usize,
    pub in_hand: usize,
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
    Queued {
        ticket: Ticket,
        stale: bool,
    },
    /// In no lane, though it counts as queued.
    Deferred {
        ticket: Ticket,
    },
    InHand {
        again: Option<Lane>,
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
pub struct Queue<K: Key> {
    entries: DashMap<K, Entry>,
    lanes: Mutex<Lanes<K>>,
    filled: Notify,
}

impl<K: Key> Default for Queue<K> {
    fn default() -> Self {
        Self {
            entries: DashMap::new(),
            lanes: Mutex::default(),
            filled: Notify::new(),
        }
    }
}

impl<K: Key> Queue<K> {
    /// Makes sure that an update of `key` starts after this call. A backoff is not cut short.
    pub fn add(&self, key: K, lane: Lane) {
        let mut entry = self.entries.entry(key).or_default();
        let (key, entry) = entry.pair_mut();
        entry.state = match entry.state {
            State::Idle => self.enqueue(key, lane, Duration::ZERO, false),
            State::Queued { ticket, stale } if lane < ticket.lane => {
                let ticket = self.lanes.lock().promote(key.clone(), ticket);
                self.filled.notify_one();
                State::Queued { ticket, stale }
            }
            queued @ State::Queued { .. } => queued,
            State::Deferred { ticket } => self.put_back(key, ticket, lane.min(ticket.lane)),
            State::InHand { again, woken } => State::InHand {
                again: Some(again.map_or(lane, |again| again.min(lane))),
                woken,
            },
        };
        self.wake_entry(key, entry);
    }

    /// Says that `key` has newer inputs. Only an update that was [`Outcome::Stale`] runs again.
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
                entry.state = self.enqueue(key, Lane::Bulk, Duration::ZERO, false);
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
                entry.state = self.put_back(key, ticket, ticket.lane);
            }
        }
    }

    pub fn standing(&self, key: &K) -> Standing {
        self.entries
            .get(key)
            .map_or_else(Standing::default, |entry| Standing {
                queued: entry.state.is_waiting(),
                in_hand: matches!(entry.state, State::InHand { .. }),
                failed: entry.failed,
                error: entry.error.clone(),
            })
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for entry in &self.entries {
            counts.queued += usize::from(entry.state.is_waiting());
            counts.in_hand += usize::from(matches!(entry.state, State::InHand { .. }));
            counts.failed += usize::from(entry.failed);
        }
        counts
    }

    fn take(&self) -> Option<Claim<K>> {
        let now = Instant::now();
        loop {
            let (key, ticket) = self.lanes.lock().pop(now)?;
            // Between the two locks the key may have been given a better ticket, which stands.
            if let Some(mut entry) = self.entries.get_mut(&key)
                && matches!(entry.state, State::Queued { ticket: held, .. } if held == ticket)
            {
                entry.state = State::InHand {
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
        let due = self.lanes.lock().next_due();
        match due {
            Some(due) => drop(tokio::time::timeout_at(due, self.filled.notified()).await),
            None => self.filled.notified().await,
        }
    }

    fn finish(&self, Claim { key, ticket, .. }: Claim<K>, outcome: &Outcome) -> Option<Verdict> {
        let Slot::Occupied(mut slot) = self.entries.entry(key.clone()) else {
            return None;
        };
        let entry = slot.get_mut();
        let State::InHand { again, woken } = entry.state else {
            return None;
        };
        let lane = again.map_or(ticket.lane, |again| again.min(ticket.lane));
        let afresh = || {
            again.map_or(State::Idle, |lane| {
                self.enqueue(&key, lane, Duration::ZERO, false)
            })
        };

        let mut verdict = None;
        match outcome {
            Outcome::Done => {
                *entry = Entry {
                    state: afresh(),
                    ..Entry::default()
                }
            }
            Outcome::Stale if woken => {
                entry.state = self.enqueue(&key, lane, Duration::ZERO, false);
            }
            Outcome::Stale => entry.state = self.enqueue(&key, lane, STALE_TIMEOUT, true),
            Outcome::Deferred if again.is_none() => entry.state = State::Deferred { ticket },
            Outcome::Interrupted | Outcome::Deferred => {
                entry.state = self.put_back(&key, ticket, lane);
            }
            Outcome::Error { cause, retry_after } if entry.errors < RETRIES => {
                let after = retry_delay(entry.errors, *retry_after);
                verdict = Some(Verdict::Retry { after });
                entry.state = self.enqueue(&key, lane, after, false);
                entry.errors += 1;
                entry.error = Some(cause.clone());
            }
            Outcome::Error { cause, .. } => {
                verdict = Some(Verdict::Failed {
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
            State::InHand { woken, .. } => *woken = true,
            &mut State::Queued {
                ticket,
                stale: true,
            } => {
                self.lanes.lock().remove(ticket);
                entry.state = self.enqueue(key, ticket.lane, Duration::ZERO, false);
            }
            State::Idle | State::Queued { .. } | State::Deferred { .. } => {}
        }
    }

    fn put_back(&self, key: &K, ticket: Ticket, lane: Lane) -> State {
        let ticket = self.lanes.lock().put_back(key.clone(), ticket, lane);
        self.filled.notify_one();
        State::Queued {
            ticket,
            stale: false,
        }
    }

    fn enqueue(&self, key: &K, lane: Lane, delay: Duration, stale: bool) -> State {
        let ticket = self
            .lanes
            .lock()
            .push(key.clone(), lane, Instant::now() + delay);
        self.filled.notify_one();
        State::Queued { ticket, stale }
    }
}
