//! Keeps one copy of a value that thousands of nodes have, for as long as one of them uses it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

/// The key is the value's hash. Two values with the same hash only miss being shared.
pub struct Interner<T>(Mutex<HashMap<u64, Weak<T>>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&self, value: Arc<T>) -> Arc<T> {
        let mut by_hash = self.0.lock();
        let hash = by_hash.hasher().hash_one(&value);
        let slot = by_hash.entry(hash).or_default();
        let shared = slot.upgrade().filter(|shared| *shared == value);
        shared.unwrap_or_else(|| {
            *slot = Arc::downgrade(&value);
            value
        })
    }

    /// Removes the entries whose value has been dropped.
    pub fn sweep(&self) {
        self.0.lock().retain(|_, value| value.upgrade().is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_only_while_they_are_in_use() {
        let interner = Interner::default();
        let first = interner.intern(Arc::new("a"));
        interner.sweep();
        assert!(Arc::ptr_eq(&first, &interner.intern(Arc::new("a"))));
        assert_eq!(*interner.intern(Arc::new("b")), "b");

        drop(first);
        interner.sweep();
        assert!(interner.0.lock().is_empty());
    }
}
