//! A compact map for a Node's labels, annotations or capacity. Thousands of Nodes have nearly the
//! same entries, so each key-value pair is interned and stored once.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;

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

    /// The keys that only one of the maps has, or that have another value in each. They come in order.
    pub fn keys_that_differ<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a String> {
        let (mut ours, mut theirs) = (self.0.iter().peekable(), other.0.iter().peekable());
        std::iter::from_fn(move || {
            // Equal pairs are one allocation, so this compares only addresses.
            while ours.next_if(|it| theirs.peek() == Some(it)).is_some() {
                theirs.next();
            }
            let heads = [ours.peek(), theirs.peek()].into_iter().flatten();
            let key = heads.map(|&pair| &pair.0).min()?;
            ours.next_if(|pair| pair.0 == *key);
            theirs.next_if(|pair| pair.0 == *key);
            Some(key)
        })
    }

    /// Bytes that are not UTF-8 are replaced. Of two pairs with the same key, the last is kept.
    ///
    /// Every write and every kubelet heartbeat delivers a whole Node, in which little has changed. So a
    /// pair is looked for in the `earlier` map before it is interned.
    pub fn of_bytes<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>, earlier: &Self) -> Self {
        let mut earlier = earlier.0.iter().peekable();
        let pairs = pairs.map(|(key, value)| {
            while let Some(pair) = earlier.next_if(|pair| pair.0.as_bytes() <= key) {
                if (pair.0.as_bytes(), pair.1.as_bytes()) == (key, value) {
                    return pair.clone();
                }
            }
            let [key, value] = [key, value].map(String::from_utf8_lossy);
            INTERNER.lock().intern(&key, &value)
        });
        let mut pairs: Vec<_> = pairs.collect();
        // The API server sends keys sorted and without duplicates, so this is rarely needed.
        if !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            pairs.reverse();
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
            pairs.dedup_by(|a, b| a.0 == b.0);
        }
        Self(pairs.into())
    }
}

impl From<Attributes> for SharedMap {
    fn from(map: Attributes) -> Self {
        let pairs = (map.iter()).map(|(key, value)| (key.as_bytes(), value.as_bytes()));
        Self::of_bytes(pairs, &Self::default())
    }
}

/// The set of interned pairs. Unused pairs are swept out whenever the bytes added since the last
/// sweep exceed the bytes that survived it.
///
/// It holds `Arc`s because a `Weak` cannot be hashed by its contents.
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

    /// Each word is a key of one letter, and its value.
    fn map_after(words: &str, earlier: &SharedMap) -> SharedMap {
        let pairs = (words.split_whitespace()).map(|it| it.as_bytes().split_at(1));
        SharedMap::of_bytes(pairs, earlier)
    }

    fn map(words: &str) -> SharedMap {
        map_after(words, &SharedMap::default())
    }

    #[test]
    fn the_earlier_map_makes_no_difference_to_the_result() {
        let all = ["", "a1 b1 c1", "a2 c1 d1", "c1 a1", "b1 b2"];
        for (earlier, words) in all.iter().flat_map(|earlier| all.map(|it| (earlier, it))) {
            assert_eq!(map_after(words, &map(earlier)), map(words));
        }
    }

    #[test]
    fn pairs_are_sorted_and_the_last_of_one_key_wins() {
        assert_eq!(map("b1 a1 b2 c a3"), map("a3 b2 c"));
    }

    #[test]
    fn the_keys_that_differ_are_those_added_removed_or_changed() {
        let (before, after) = (map("a1 b1 d1 e1 f1"), map("b1 c1 d2 e1 g1 h1"));
        for (one, other) in [(&before, &after), (&after, &before)] {
            assert_eq!(
                one.keys_that_differ(other).cloned().collect::<String>(),
                "acdfgh"
            );
        }
        assert_eq!(before.keys_that_differ(&before).count(), 0);
    }

    #[test]
    fn where_the_search_starts_does_not_change_what_it_finds() {
        let pairs = map("a1 c2 d3");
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
