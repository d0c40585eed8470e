//! Feature sets by digest, so that a set which thousands of nodes have is in memory once.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

use crate::{
    api::sets::{self, Digest, MAX_REPORT_ELEMENTS},
    features::{FeatureSet, Features, NameSet, SetState},
    interner::Interner,
};

/// A set, with the sizes that count against the limits of a report.
#[derive(Clone, Debug)]
pub struct SizedSet<Set = Arc<FeatureSet>> {
    pub set: Set,
    pub bytes: usize,
    pub elements: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error("an uploaded set is not a FeatureSet: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error("the report has more than {MAX_REPORT_ELEMENTS} elements, which is the limit")]
    TooManyElements,
}

/// Shares equal sets, and the names in sets that differ only in values. It holds them weakly, so each
/// stays only while a report or a row uses it.
#[derive(Default)]
pub struct SetPool {
    sets: DashMap<Digest, SizedSet<Weak<FeatureSet>>>,
    names: Interner<NameSet>,
}

impl SetPool {
    pub fn get(&self, digest: &Digest) -> Option<SizedSet> {
        let known = self.sets.get(digest)?;
        Some(SizedSet {
            set: known.set.upgrade()?,
            bytes: known.bytes,
            elements: known.elements,
        })
    }

    /// Decodes and adds uploaded sets. The digests are computed here, so no worker can store its
    /// own content under the digest of another set.
    pub fn insert(&self, encoded: &[Vec<u8>]) -> Result<Vec<Arc<FeatureSet>>, UploadError> {
        let mut total = 0;
        let insert = |encoded: &Vec<u8>| {
            let elements = sets::count_elements(encoded)?;
            total += elements;
            if total > MAX_REPORT_ELEMENTS {
                return Err(UploadError::TooManyElements);
            }
            let digest = sets::digest(encoded);
            let set = match self.get(&digest) {
                Some(known) => known.set,
                None => Arc::new(sets::decode(encoded)?),
            };
            Ok(self.share(
                digest,
                SizedSet {
                    set,
                    bytes: encoded.len(),
                    elements,
                },
            ))
        };
        encoded.iter().map(insert).collect()
    }

    /// Returns `features`, with each set replaced by the pool's copy of it.
    pub fn intern(&self, features: &Features) -> Features {
        let intern = |state: &SetState| {
            let SetState::Found(set) = state else {
                return state.clone();
            };
            let encoded = sets::encode(set);
            let elements = sets::count_elements(&encoded).unwrap_or(usize::MAX);
            let measured = SizedSet {
                set: set.clone(),
                bytes: encoded.len(),
                elements,
            };
            SetState::Found(self.share(sets::digest(&encoded), measured))
        };
        features
            .iter()
            .map(|(name, state)| (name.to_owned(), intern(state)))
            .collect()
    }

    fn share(
        &self,
        digest: Digest,
        SizedSet {
            mut set,
            bytes,
            elements,
        }: SizedSet,
    ) -> Arc<FeatureSet> {
        let mut known = self.sets.entry(digest).or_insert(SizedSet {
            set: Weak::new(),
            bytes,
            elements,
        });
        known.set.upgrade().unwrap_or_else(|| {
            Arc::make_mut(&mut set).share_names(&self.names);
            known.set = Arc::downgrade(&set);
            set
        })
    }

    /// Removes the entries of sets that are no longer in use.
    pub fn sweep(&self) {
        self.sets.retain(|_, known| known.set.strong_count() > 0);
        self.names.sweep();
    }

    pub fn len(&self) -> usize {
        self.sets.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_share_their_names_if_only_their_values_differ() {
        let pool = SetPool::default();
        let [one, other_value, other_name] =
            [("a", "1"), ("a", "2"), ("b", "1")].map(|(name, value)| {
                let set = FeatureSet::of_attributes([(name.into(), value.into())].into());
                let stored = pool.insert(&[sets::encode(&set)]).unwrap().remove(0);
                assert_eq!(*stored, set);
                stored.attributes.clone().unwrap()
            });
        assert!(std::ptr::eq(one.names(), other_value.names()));
        assert!(!std::ptr::eq(one.names(), other_name.names()));
    }

    #[test]
    fn equal_sets_are_held_once_and_only_while_in_use() {
        let pool = SetPool::default();
        let set = FeatureSet::of_flags(["AVX".into()].into());
        let uploaded = pool
            .insert(&[sets::encode(&set), sets::encode(&set)])
            .unwrap();
        let listed = pool.intern(&[("cpu.cpuid".into(), set.into())].into_iter().collect());
        assert!(Arc::ptr_eq(&uploaded[0], &uploaded[1]));
        assert!(std::ptr::eq(
            listed.get("cpu.cpuid").unwrap(),
            &raw const *uploaded[0]
        ));

        drop(uploaded);
        pool.sweep();
        assert_eq!(pool.len(), 1);
        drop(listed);
        pool.sweep();
        assert_eq!(pool.len(), 0);
    }
}
