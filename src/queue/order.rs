//! Which key is next.

use std::collections::BTreeMap;

use tokio::time::Instant;

/// While both lanes have keys, one in this many is taken from [`Priority::Low`].
pub(super) const LOW_PRIORITY_SHARE: u32 = 4;

/// How urgent an update is. The more urgent lane compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Something changed for this one key.
    High,
    /// Something changed for all keys.
    Low,
}

/// A place in a lane. Places are ordered by when they are due, then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub due: Instant,
    number: u64,
    pub priority: Priority,
}

pub(super) struct Order<K> {
    waiting: [BTreeMap<Ticket, K>; 2],
    issued: u64,
    /// Keys taken from [`Priority::High`] in a row while [`Priority::Low`] had one due.
    overtakes: u32,
}

impl<K> Default for Order<K> {
    fn default() -> Self {
        Self {
            waiting: Default::default(),
            issued: 0,
            overtakes: 0,
        }
    }
}

impl<K> Order<K> {
    pub fn push(&mut self, key: K, priority: Priority, due: Instant) -> Ticket {
        self.issued += 1;
        self.put_back(
            key,
            Ticket {
                due,
                number: self.issued,
                priority,
            },
            priority,
        )
    }

    /// Gives `key` the place that `ticket` had, in `lane`.
    pub fn put_back(&mut self, key: K, ticket: Ticket, priority: Priority) -> Ticket {
        let ticket = Ticket { priority, ..ticket };
        self.waiting[priority as usize].insert(ticket, key);
        ticket
    }

    /// Moves `key` to the end of [`Priority::High`], but no earlier than it was due.
    pub fn promote(&mut self, key: K, ticket: Ticket) -> Ticket {
        self.remove(ticket);
        self.push(key, Priority::High, ticket.due.max(Instant::now()))
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.waiting[ticket.priority as usize].remove(&ticket);
    }

    pub fn pop(&mut self, now: Instant) -> Option<(K, Ticket)> {
        let ready = |priority| self.first_due(priority).is_some_and(|due| due <= now);
        let (priority, overtakes) = match (ready(Priority::High), ready(Priority::Low)) {
            (false, false) => return None,
            (true, false) => (Priority::High, 0),
            (true, true) if self.overtakes + 1 < LOW_PRIORITY_SHARE => {
                (Priority::High, self.overtakes + 1)
            }
            (_, true) => (Priority::Low, 0),
        };
        self.overtakes = overtakes;
        self.waiting[priority as usize]
            .pop_first()
            .map(|(ticket, key)| (key, ticket))
    }

    pub fn next_due(&self) -> Option<Instant> {
        [Priority::High, Priority::Low]
            .into_iter()
            .filter_map(|priority| self.first_due(priority))
            .min()
    }

    fn first_due(&self, priority: Priority) -> Option<Instant> {
        self.waiting[priority as usize]
            .first_key_value()
            .map(|(ticket, _)| ticket.due)
    }
}
