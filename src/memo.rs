//! Remembers results that are costly to work out. Thousands of nodes have the same hardware.

use std::{collections::HashMap, fmt, hash::Hash};

use parking_lot::Mutex;

/// When one memo would hold more, it starts afresh.
const MAX_BYTES: usize = 128 << 10;
/// Roughly what an entry takes beyond its text.
const ENTRY_BYTES: usize = 256;

pub struct Memo<Key, Value>(Mutex<Entries<Key, Value>>);

struct Entries<Key, Value> {
    known: HashMap<Key, Value>,
    bytes: usize,
}

impl<Key, Value> Default for Memo<Key, Value> {
    fn default() -> Self {
        Self(Mutex::new(Entries {
            known: HashMap::new(),
            bytes: 0,
        }))
    }
}

impl<Key, Value> fmt::Debug for Memo<Key, Value> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Memo")
    }
}

impl<Key: Eq + Hash, Value: Clone> Memo<Key, Value> {
    pub fn get(&self, key: &Key) -> Option<Value> {
        self.0.lock().known.get(key).cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().known.is_empty()
    }

    /// `bytes` is what `value` holds on the heap.
    pub fn keep(&self, key: Key, value: &Value, bytes: usize) {
        let bytes = ENTRY_BYTES + bytes;
        if bytes > MAX_BYTES {
            return;
        }
        let mut entries = self.0.lock();
        if entries.bytes + bytes > MAX_BYTES {
            entries.known.clear();
            entries.bytes = 0;
        }
        entries.known.insert(key, value.clone());
        entries.bytes += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_never_holds_more_than_its_limit() {
        let memo = Memo::default();
        memo.keep(0, &"huge", MAX_BYTES);
        assert!(memo.is_empty());
        for key in 1..=3 {
            memo.keep(key, &"large", MAX_BYTES / 3);
        }
        let held = [1, 2, 3].map(|key| memo.get(&key));
        assert_eq!(held, [None, None, Some("large")]);
    }
}
