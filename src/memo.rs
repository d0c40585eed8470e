//! A bounded cache for results that are expensive to compute. It pays off because thousands of
//! nodes have the same hardware.

use std::{
    collections::HashMap,
    fmt,
    hash::Hash,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

/// The most memory that one memo may use.
const MAX_BYTES: usize = 128 << 10;
/// The most memory that all memos may use together, since there are some for every rule.
const MAX_TOTAL_BYTES: usize = 16 << 20;
/// A memo may use this much even when the total is reached, so no rule can take all from another.
const RESERVED_BYTES: usize = 1 << 10;
/// Roughly the memory that an entry takes in addition to its heap data.
const ENTRY_BYTES: usize = 256;

/// The sum of the sizes of all memos.
static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A thread-safe cache with second-chance eviction.
///
/// When it is full, it evicts the entries that have not been read since the previous eviction. So
/// a result that many nodes share survives a stream of results that are each used only once.
pub struct Memo<Key, Value>(Mutex<MemoTable<Key, Value>>);

struct MemoTable<Key, Value> {
    entries: HashMap<Key, MemoEntry<Value>>,
    /// The sum of the entries' sizes.
    bytes: usize,
}

struct MemoEntry<Value> {
    value: Value,
    bytes: usize,
    /// Whether the entry has been read since the previous eviction.
    was_hit: bool,
}

impl<Key, Value> Default for Memo<Key, Value> {
    fn default() -> Self {
        Self(Mutex::new(MemoTable {
            entries: HashMap::new(),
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
        let mut table = self.0.lock();
        let entry = table.entries.get_mut(key)?;
        entry.was_hit = true;
        Some(entry.value.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().entries.is_empty()
    }

    /// Stores `value`, unless that would need the room of entries that are in use. `heap_bytes` is
    /// the heap memory of the key and the value.
    pub fn insert(&self, key: Key, value: &Value, heap_bytes: usize) {
        let bytes = ENTRY_BYTES + heap_bytes;
        let mut table = self.0.lock();
        // Several threads may have computed the same result at once.
        if bytes > MAX_BYTES || table.entries.contains_key(&key) {
            return;
        }
        if !table.has_room(bytes) {
            table.evict_unused();
        }
        if table.has_room(bytes) {
            let entry = MemoEntry {
                value: value.clone(),
                bytes,
                was_hit: false,
            };
            table.entries.insert(key, entry);
            table.bytes += bytes;
            TOTAL_BYTES.fetch_add(bytes, Relaxed);
        }
    }
}

impl<Key, Value> MemoTable<Key, Value> {
    fn has_room(&self, bytes: usize) -> bool {
        let own = self.bytes + bytes;
        own <= RESERVED_BYTES
            || (own <= MAX_BYTES && TOTAL_BYTES.load(Relaxed) + bytes <= MAX_TOTAL_BYTES)
    }

    fn evict_unused(&mut self) {
        self.entries
            .retain(|_, entry| std::mem::take(&mut entry.was_hit));
        let kept = self.entries.values().map(|entry| entry.bytes).sum();
        TOTAL_BYTES.fetch_sub(self.bytes - kept, Relaxed);
        self.bytes = kept;
    }
}

impl<Key, Value> Drop for MemoTable<Key, Value> {
    fn drop(&mut self) {
        TOTAL_BYTES.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_never_holds_more_than_its_limit() {
        let memo = Memo::default();
        memo.insert(0, &"huge", MAX_BYTES);
        assert!(memo.is_empty());
        for key in 1..=3 {
            memo.insert(key, &"large", MAX_BYTES / 3);
        }
        let held = [1, 2, 3].map(|key| memo.get(&key));
        assert_eq!(held, [None, None, Some("large")]);
    }

    #[test]
    fn an_entry_in_use_survives_any_number_that_are_used_once() {
        let memo = Memo::default();
        memo.insert(0, &"shared", 1000);
        for key in 1..5000 {
            memo.insert(key, &"unique", 1000);
            assert!(memo.0.lock().bytes <= MAX_BYTES);
            if key % 50 == 0 {
                assert_eq!(memo.get(&0), Some("shared"));
            }
        }
    }

    #[test]
    fn an_entry_that_is_no_longer_read_makes_room_in_the_end() {
        let memo = Memo::default();
        memo.insert(0, &"old", MAX_BYTES / 2);
        memo.get(&0);
        memo.insert(1, &"new", MAX_BYTES / 2);
        assert_eq!(memo.get(&1), None);
        memo.insert(1, &"new", MAX_BYTES / 2);
        assert_eq!([0, 1].map(|key| memo.get(&key)), [None, Some("new")]);
    }
}
