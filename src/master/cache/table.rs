//! The cache of one kind of object other than Nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::RwLock;

use crate::master::key::ObjectKey;

/// One update from a watch.
pub enum WatchUpdate<V> {
    Put(ObjectKey, V),
    Delete(ObjectKey),
    /// The result of a list, which replaces all objects.
    Replace(Vec<(ObjectKey, V)>),
    /// The kind cannot be listed, for this reason. That does not show that any object is gone.
    Unlisted(String),
}

/// A cached object. Two rows are equal if they differ in nothing that the master uses.
pub trait Row: PartialEq {
    /// The node that the object describes, if any. The table indexes its rows by this.
    fn node(&self) -> Option<&str> {
        None
    }
}

/// One row that was added, changed or removed.
pub struct RowChange<V> {
    pub key: ObjectKey,
    pub before: Option<Arc<V>>,
    pub after: Option<Arc<V>>,
}

/// The rows of one kind of object, by key and by node.
pub struct ObjectTable<V>(RwLock<TableRows<V>>);

struct TableRows<V> {
    by_key: BTreeMap<ObjectKey, Arc<V>>,
    by_node: BTreeSet<(String, ObjectKey)>,
}

impl<V> Default for ObjectTable<V> {
    fn default() -> Self {
        Self(RwLock::new(TableRows {
            by_key: BTreeMap::new(),
            by_node: BTreeSet::new(),
        }))
    }
}

impl<V: Row> ObjectTable<V> {
    pub fn get(&self, key: &ObjectKey) -> Option<Arc<V>> {
        self.0.read().by_key.get(key).cloned()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.0.read().by_key.keys().cloned().collect()
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.0.read().by_key.values().cloned().collect()
    }

    /// The rows whose [`Row::node`] is `node`.
    pub fn for_node(&self, node: &str) -> Vec<(ObjectKey, Arc<V>)> {
        let rows = self.0.read();
        let from = rows
            .by_node
            .range((node.to_owned(), ObjectKey::default())..);
        from.take_while(|(other, _)| other == node)
            .filter_map(|(_, key)| Some((key.clone(), rows.by_key.get(key)?.clone())))
            .collect()
    }

    /// Applies `change` atomically, and returns the rows that it changed.
    pub fn apply(&self, change: WatchUpdate<V>) -> Vec<RowChange<V>> {
        let mut rows = self.0.write();
        let wanted: BTreeMap<_, _> = match change {
            WatchUpdate::Put(key, row) => [(key, Some(row))].into(),
            WatchUpdate::Delete(key) => [(key, None)].into(),
            WatchUpdate::Unlisted(_) => BTreeMap::new(),
            WatchUpdate::Replace(listed) => {
                let mut wanted: BTreeMap<_, _> =
                    rows.by_key.keys().map(|key| (key.clone(), None)).collect();
                wanted.extend(listed.into_iter().map(|(key, row)| (key, Some(row))));
                wanted
            }
        };
        wanted
            .into_iter()
            .filter_map(|(key, row)| rows.set(key, row))
            .collect()
    }

    /// Sets these rows atomically. `None` removes a row.
    pub fn edit(&self, wanted: Vec<(ObjectKey, Option<V>)>) -> Vec<RowChange<V>> {
        let mut rows = self.0.write();
        let set = |(key, row)| rows.set(key, row);
        wanted.into_iter().filter_map(set).collect()
    }
}

impl<V: Row> TableRows<V> {
    fn set(&mut self, key: ObjectKey, row: Option<V>) -> Option<RowChange<V>> {
        if self.by_key.get(&key).map(Arc::as_ref) == row.as_ref() {
            return None;
        }
        let before = self.by_key.remove(&key);
        if let Some(node) = before.as_deref().and_then(V::node) {
            self.by_node.remove(&(node.into(), key.clone()));
        }
        let after = row.map(Arc::new);
        if let Some(row) = &after {
            self.by_node
                .extend(row.node().map(|node| (node.into(), key.clone())));
            self.by_key.insert(key.clone(), row.clone());
        }
        Some(RowChange { key, before, after })
    }
}
