//! A compact map for a Node's labels, annotations or capacity. Thousands of Nodes have nearly the
//! same entries, so each key-value pair is interned and stored once.

use std::{
    borrow::Cow,
    collections::HashSet,
    fmt,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

use crate::features::Attributes;

type Pair = Arc<(String, String)>;

/// Roughly the memory that a pair takes in addition to its text.
const OVERHEAD_BYTES: usize = 100;

static INTERNER: LazyLock<Mutex<PairInterner>> = LazyLock::new(Mutex::default);

/// An immutable map of interned pairs, sorted by key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedMap(Box<[Pair]>);

impl SharedMap {
    pub fn get(&self, key: &str) -> Option<&String> {
        self.get_near(key, &mut 0)
    }

    /// Like [`Self::get`], but tries the index `next` first and then advances it. Looking up keys
    /// in sorted order therefore needs no search.
    pub fn get_near(&self, key: &str, next: &mut usize) -> Option<&String> {
        let index = match self.0.get(*next) {
            Some(pair) if pair.0 == key => *next,
            _ => (self.0.binary_search_by(|pair| pair.0.as_str().cmp(key))).ok()?,
        };
        *next = index + 1;
        Some(&self.0[index].1)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|pair| &pair.0)
    }

    pub fn filter_keys(self, is_wanted: impl Fn(&str) -> bool) -> Self {
        let pairs = self.0.into_iter();
        Self(pairs.filter(|pair| is_wanted(&pair.0)).collect())
    }
}

impl From<Attributes> for SharedMap {
    fn from(map: Attributes) -> Self {
        let mut interner = INTERNER.lock();
        Self(
            map.iter()
                .map(|pair| interner.intern(pair.0, pair.1))
                .collect(),
        )
    }
}

/// Every write and every kubelet heartbeat delivers a whole Node, so this allocates only for pairs
/// that are not interned yet.
impl<'de> Deserialize<'de> for SharedMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SharedMapVisitor)
    }
}

struct SharedMapVisitor;

#[derive(Deserialize)]
struct BorrowedStr<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for SharedMapVisitor {
    type Value = SharedMap;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of strings")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<SharedMap, M::Error> {
        let mut pairs = Vec::new();
        while let Some((BorrowedStr(key), BorrowedStr(value))) = map.next_entry()? {
            pairs.push(INTERNER.lock().intern(&key, &value));
        }
        // The API server sends keys sorted and without duplicates, so this is rarely needed.
        if !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            let map: Attributes = pairs.iter().map(|pair| (**pair).clone()).collect();
            return Ok(map.into());
        }
        Ok(SharedMap(pairs.into()))
    }
}

/// The set of interned pairs. Unused pairs are swept out whenever the bytes added since the last
/// sweep exceed the bytes that survived it.
///
/// It holds `Arc`s because a `Weak` cannot be hashed by its contents, and because the pairs that a
/// caller filters out of every Node would otherwise be allocated again on each heartbeat.
#[derive(Default)]
struct PairInterner {
    pairs: HashSet<Pair>,
    bytes_until_sweep: usize,
    /// A reusable buffer for the pair that is being looked up, so that a lookup does not allocate.
    lookup: (String, String),
}

impl PairInterner {
    fn intern(&mut self, key: &str, value: &str) -> Pair {
        key.clone_into(&mut self.lookup.0);
        value.clone_into(&mut self.lookup.1);
        if let Some(known) = self.pairs.get(&self.lookup) {
            return known.clone();
        }
        let pair = Arc::new(self.lookup.clone());
        self.pairs.insert(pair.clone());
        let left = self.bytes_until_sweep.checked_sub(bytes(&pair));
        self.bytes_until_sweep = left.unwrap_or_else(|| {
            // The set's own reference is the only one left to an unused pair.
            self.pairs.retain(|pair| Arc::strong_count(pair) > 1);
            self.pairs.iter().map(bytes).sum()
        });
        pair
    }
}

fn bytes(pair: &Pair) -> usize {
    pair.0.len() + pair.1.len() + OVERHEAD_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_reads_as_it_does_into_a_map() {
        for json in [
            "{}",
            r#"{"": "", "a": "\"\u003c", "\u00e9": "é"}"#,
            r#"{"b": "1", "a": "2"}"#,
            r#"{"a": "1", "a": "2"}"#,
        ] {
            let map: Attributes = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::from_str::<SharedMap>(json).unwrap(), map.into());
        }
    }

    #[test]
    fn where_the_search_starts_does_not_change_what_it_finds() {
        let pairs: SharedMap = serde_json::from_str(r#"{"a": "1", "c": "2", "d": "3"}"#).unwrap();
        for start in 0..5 {
            let mut next = start;
            let found = ["a", "b", "c", "d", "e", "c"]
                .map(|key| pairs.get_near(key, &mut next).map_or("-", String::as_str));
            assert_eq!(found.concat(), "1-23-2");
        }
    }

    #[test]
    fn a_pair_is_held_once_and_values_that_keep_changing_do_not_pile_up() {
        let mut interner = PairInterner::default();
        let held = interner.intern("zone", "a");
        for beat in 0..1000 {
            interner.intern("heartbeat", &beat.to_string());
            assert!(interner.pairs.len() <= 5);
        }
        assert!(Arc::ptr_eq(&held, &interner.intern("zone", "a")));
    }
}
