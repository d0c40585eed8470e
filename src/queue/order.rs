//! Decides which waiting key is processed next.

use std::collections::BTreeMap;

use tokio::time::Instant;

/// While both priorities have keys that are due, one key in this many is taken from
/// [`Priority::Low`].
pub(super) const LOW_PRIORITY_SHARE: u32 = 4;

/// How urgent an update is. The more urgent priority compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Something changed for this one key.
    High,
    /// Something changed for all keys.
    Low,
}

/// A key's position among those of its priority. Positions are ordered by when they are due, then
/// by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub due: Instant,
    sequence: u64,
    pub priority: Priority,
}

/// The queued keys, in one ordered map for each priority.
pub(super) struct WaitingKeys<K> {
    by_priority: [BTreeMap<Position, K>; 2],
    last_sequence: u64,
    /// How many keys in a row were taken from [`Priority::High`] while [`Priority::Low`] had one
    /// due.
    high_streak: u32,
}

impl<K> Default for WaitingKeys<K> {
    fn default() -> Self {
        Self {
            by_priority: Default::default(),
            last_sequence: 0,
            high_streak: 0,
        }
    }
}

impl<K> WaitingKeys<K> {
    /// Gives `key` a new position, behind the keys that are due no later.
    pub fn push(&mut self, key: K, priority: Priority, due: Instant) -> Position {
        self.last_sequence += 1;
        self.put_back(
            key,
            Position {
                due,
                sequence: self.last_sequence,
                priority,
            },
            priority,
        )
    }

    /// Inserts `key` among the keys of `priority`, with the due time and sequence of `position`.
    pub fn put_back(&mut self, key: K, position: Position, priority: Priority) -> Position {
        let position = Position {
            priority,
            ..position
        };
        self.by_priority[priority as usize].insert(position, key);
        position
    }

    /// Moves `key` to the end of [`Priority::High`], but no earlier than it was due.
    pub fn promote(&mut self, key: K, position: Position) -> Position {
        self.remove(position);
        self.push(key, Priority::High, position.due.max(Instant::now()))
    }

    pub fn remove(&mut self, position: Position) {
        self.by_priority[position.priority as usize].remove(&position);
    }

    /// Removes and returns the next key that is due at `now`.
    pub fn pop(&mut self, now: Instant) -> Option<(K, Position)> {
        let ready = |priority| self.first_due(priority).is_some_and(|due| due <= now);
        let (priority, high_streak) = match (ready(Priority::High), ready(Priority::Low)) {
            (false, false) => return None,
            (true, false) => (Priority::High, 0),
            (true, true) if self.high_streak + 1 < LOW_PRIORITY_SHARE => {
                (Priority::High, self.high_streak + 1)
            }
            (_, true) => (Priority::Low, 0),
        };
        self.high_streak = high_streak;
        self.by_priority[priority as usize]
            .pop_first()
            .map(|(position, key)| (key, position))
    }

    pub fn next_due(&self) -> Option<Instant> {
        [Priority::High, Priority::Low]
            .into_iter()
            .filter_map(|priority| self.first_due(priority))
            .min()
    }

    fn first_due(&self, priority: Priority) -> Option<Instant> {
        self.by_priority[priority as usize]
            .first_key_value()
            .map(|(position, _)| position.due)
    }
}
