//! Compact lists of strings, of which the maps and the flags of feature sets are made.

use std::{cmp::Ordering, collections::BTreeSet, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An immutable list of strings in one buffer.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct StringList {
    text: Box<str>,
    /// The offset in `text` at which each string ends. No file or message that nodemark reads comes
    /// near 4 GiB.
    ends: Box<[u32]>,
}

impl StringList {
    pub fn new<'a>(strings: impl Iterator<Item = &'a str> + Clone) -> Self {
        let mut text = String::with_capacity(strings.clone().map(str::len).sum());
        let ends = strings.map(|string| {
            text.push_str(string);
            text.len().try_into().unwrap_or(u32::MAX)
        });
        Self {
            ends: ends.collect(),
            text: text.into(),
        }
    }

    /// Panics if `index` is out of bounds.
    pub fn at(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |last| self.ends[last]);
        let range = start as usize..self.ends[index] as usize;
        self.text.get(range).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.ends.len()).map(|index| self.at(index))
    }

    pub fn heap_bytes(&self) -> usize {
        self.text.len() + size_of_val(&*self.ends)
    }
}

/// An immutable, compact equivalent of `BTreeSet<String>`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct NameSet(StringList);

impl NameSet {
    /// `names` must be in order, and distinct.
    pub(super) fn of_sorted<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Self {
        Self(StringList::new(names))
    }

    pub fn len(&self) -> usize {
        self.0.ends.len()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.0.heap_bytes()
    }

    /// The place of `name` in the order of [`Self::iter`].
    pub fn position(&self, name: &str) -> Option<usize> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match self.0.at(middle).cmp(name) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Some(middle),
                Ordering::Greater => high = middle,
            }
        }
        None
    }

    pub fn contains(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter()
    }
}

impl<S: AsRef<str> + Ord> FromIterator<S> for NameSet {
    fn from_iter<I: IntoIterator<Item = S>>(names: I) -> Self {
        Self::of_sorted(BTreeSet::from_iter(names).iter().map(S::as_ref))
    }
}

impl fmt::Debug for NameSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.iter()).finish()
    }
}

impl Serialize for NameSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for NameSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<String>::deserialize(deserializer).map(Self::from_iter)
    }
}
