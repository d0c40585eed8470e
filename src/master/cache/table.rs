//! The cache of one kind of object other than Nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::RwLock;

use crate::master::key::ObjectKey;

/// What a watch brings.
pub enum WatchUpdate<V> {
    Put(ObjectKey, V),
    Delete(ObjectKey),
    /// A whole list.
    Replace(Vec<(ObjectKey, V)>),
    /// The kind cannot be listed, for this reason. That says nothing of any object.
    Unlisted(String),
}

/// A cached object. Two are equal if nothing that we use differs.
pub trait Row: PartialEq {
    /// The node that it is about, if it is about one.
    fn node(&self) -> Option<&str> {
        None
    }
}

/// One row that was added, changed or removed.
pub struct Edit<V> {
    pub key: ObjectKey,
    pub before: Option<Arc<V>>,
    pub after: Option<Arc<V>>,
}

pub struct Table<V>(RwLock<Rows<V>>);

struct Rows<V> {
    by_key: BTreeMap<ObjectKey, Arc<V>>,
    by_node: BTreeSet<(String, ObjectKey)>,
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self(RwLock::new(Rows {
            by_key: BTreeMap::new(),
            by_node: BTreeSet::new(),
        }))
    }
}

impl<V: Row> Table<V> {
    pub fn get(&self, key: &ObjectKey) -> Option<Arc<V>> {
        self.0.read().by_key.get(key).cloned()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.0.read().by_key.keys().cloned().collect()
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.0.read().by_key.values().cloned().collect()
    }

    pub fn about(&self, node: &str) -> Vec<(ObjectKey, Arc<V>)> {
        let rows = self.0.read();
        let from = rows
            .by_node
            .range((node.to_owned(), ObjectKey::default())..);
        from.take_while(|(other, _)| other == node)
            .filter_map(|(_, key)| Some((key.clone(), rows.by_key.get(key)?.clone())))
            .collect()
    }

    /// Readers see all of a change or none.
    pub fn apply(&self, change: WatchUpdate<V>) -> Vec<Edit<V>> {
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

    /// Sets or removes these rows, as one change.
    pub fn edit(&self, wanted: Vec<(ObjectKey, Option<V>)>) -> Vec<Edit<V>> {
        let mut rows = self.0.write();
        let set = |(key, row)| rows.set(key, row);
        wanted.into_iter().filter_map(set).collect()
    }
}

impl<V: Row> Rows<V> {
    fn set(&mut self, key: ObjectKey, row: Option<V>) -> Option<Edit<V>> {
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
        Some(Edit { key, before, after })
    }
}
