//! Limits the memory that the cached objects of one kind take, in sum and in each namespace.
//!
//! The budgets of rules cannot do that: they apply once a whole list is in memory, and an object
//! that they refuse keeps its text. A quota applies to each object as it arrives.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::Arc,
};

use crate::{features::FeatureSet, master::key::ObjectKey};

/// Decides how much of each watched object is kept.
pub trait Quota<V> {
    /// Counts `row` in place of any earlier version. Returns it, or a small row that says why it
    /// was refused.
    fn admit(&mut self, key: &ObjectKey, row: V) -> V;

    /// Stops counting an object that was deleted.
    fn release(&mut self, key: &ObjectKey);

    /// Stops counting every object that is not `listed`.
    fn release_unlisted(&mut self, listed: &[(ObjectKey, V)]);

    /// Whether a refused object would fit now. It was not kept, so it must be listed again.
    fn has_room_for_refused(&self) -> bool;
}

/// Keeps every object.
pub struct Unlimited;

impl<V> Quota<V> for Unlimited {
    fn admit(&mut self, _: &ObjectKey, row: V) -> V {
        row
    }

    fn release(&mut self, _: &ObjectKey) {}

    fn release_unlisted(&mut self, _: &[(ObjectKey, V)]) {}

    fn has_room_for_refused(&self) -> bool {
        false
    }
}

/// The memory that one row holds.
#[derive(Default)]
pub struct MemoryUse {
    pub own_bytes: usize,
    /// Sets from the pool. Each counts once in a namespace, however many of its objects have it.
    pub shared_sets: Vec<Arc<FeatureSet>>,
}

/// A row that a [`MemoryQuota`] can count and refuse.
pub trait MeasuredRow {
    /// The bytes that all rows of this kind may take. One namespace may take half.
    const MEMORY_LIMIT: usize;

    fn memory_use(&self) -> MemoryUse;

    /// This row without its content, as if the object could not be decoded because of `error`.
    #[must_use]
    fn into_unreadable(self, error: String) -> Self;
}

/// Admits objects in the order in which they arrive. An admitted object stays for as long as it
/// fits, whatever arrives after it.
#[derive(Default)]
pub struct MemoryQuota {
    limit: usize,
    total_bytes: usize,
    namespaces: HashMap<String, NamespaceUse>,
    admitted: HashMap<ObjectKey, MemoryUse>,
    /// The bytes that each refused object needs.
    refused: HashMap<ObjectKey, usize>,
}

#[derive(Default)]
struct NamespaceUse {
    bytes: usize,
    /// How many times each set is used, by its address. [`MemoryQuota::admitted`] keeps the sets
    /// alive, so no address is reused.
    set_uses: HashMap<usize, usize>,
}

impl NamespaceUse {
    /// Returns by how many bytes the namespace has grown.
    fn add(&mut self, used: &MemoryUse) -> usize {
        let mut bytes = used.own_bytes;
        for set in &used.shared_sets {
            let count = self.set_uses.entry(Arc::as_ptr(set).addr()).or_default();
            *count += 1;
            if *count == 1 {
                bytes += set.heap_bytes();
            }
        }
        self.bytes += bytes;
        bytes
    }

    /// Undoes [`Self::add`], and returns by how many bytes the namespace has shrunk.
    fn remove(&mut self, used: &MemoryUse) -> usize {
        let mut bytes = used.own_bytes;
        for set in &used.shared_sets {
            if let Entry::Occupied(mut count) = self.set_uses.entry(Arc::as_ptr(set).addr()) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    bytes += set.heap_bytes();
                }
            }
        }
        self.bytes -= bytes;
        bytes
    }
}

impl MemoryQuota {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    /// Says which limit `more` bytes in `namespace` would pass, if any.
    fn why_no_room(&self, namespace: &str, more: usize) -> Option<String> {
        let in_namespace = self.namespaces.get(namespace).map_or(0, |it| it.bytes);
        let (scope, limit) = if in_namespace + more > self.limit / 2 {
            let is_namespaced = !namespace.is_empty();
            (is_namespaced.then_some(" in its namespace"), self.limit / 2)
        } else if self.total_bytes + more > self.limit {
            (None, self.limit)
        } else {
            return None;
        };
        Some(format!(
            "with it, objects of its kind{} would take more than {} MiB of the master's memory; shrink or delete some",
            scope.unwrap_or_default(),
            limit >> 20
        ))
    }

    fn forget(&mut self, key: &ObjectKey) {
        self.refused.remove(key);
        let namespace = self.namespaces.get_mut(&key.namespace);
        if let Some((used, namespace)) = self.admitted.remove(key).zip(namespace) {
            self.total_bytes -= namespace.remove(&used);
            if namespace.bytes == 0 && namespace.set_uses.is_empty() {
                self.namespaces.remove(&key.namespace);
            }
        }
    }
}

impl<V: MeasuredRow> Quota<V> for MemoryQuota {
    fn admit(&mut self, key: &ObjectKey, row: V) -> V {
        self.forget(key);
        let used = row.memory_use();
        let namespace = self.namespaces.entry(key.namespace.clone()).or_default();
        let needed = namespace.add(&used);
        self.total_bytes += needed;
        self.admitted.insert(key.clone(), used);
        let Some(why) = self.why_no_room(&key.namespace, 0) else {
            return row;
        };
        self.forget(key);
        self.refused.insert(key.clone(), needed);
        row.into_unreadable(why)
    }

    fn release(&mut self, key: &ObjectKey) {
        self.forget(key);
    }

    fn release_unlisted(&mut self, listed: &[(ObjectKey, V)]) {
        let listed: HashSet<_> = listed.iter().map(|(key, _)| key).collect();
        let known = self.admitted.keys().chain(self.refused.keys());
        let gone: Vec<_> = known.filter(|key| !listed.contains(key)).cloned().collect();
        for key in &gone {
            self.forget(key);
        }
    }

    fn has_room_for_refused(&self) -> bool {
        (self.refused.iter()).any(|(key, &bytes)| self.why_no_room(&key.namespace, bytes).is_none())
    }
}

#[cfg(test)]
mod tests;
