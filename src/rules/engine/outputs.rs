//! The keys that a rule can produce, and those that its earlier versions could.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{features::key_pattern::KeyPattern, rules::filter::ItemKind};

/// The most keys of one kind that the history keeps after a rule has stopped naming them.
const MAX_FORMER_KEYS: usize = 256;

/// The most patterns of one kind in a summary, and the longest that one can be.
const MAX_SUMMARY_KEYS: usize = 256;
const MAX_SUMMARY_KEY_BYTES: usize = 320;

type KeyPatterns = BTreeSet<KeyPattern>;

/// For each rule of one object, by name, the keys that its current or an earlier version can
/// produce. The master stores this in its state ConfigMap.
pub type OutputHistory = BTreeMap<String, OutputKeys>;

/// The keys that a rule can produce, as written in the rule: no namespace has been added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputKeys {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: KeyPatterns,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub annotations: KeyPatterns,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub resources: KeyPatterns,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub taints: KeyPatterns,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub vars: KeyPatterns,
    /// The rule used to have another name. This is not stored, because it matters only to a master
    /// whose in-memory provenance still has the old name.
    #[serde(skip)]
    pub was_renamed: bool,
}

impl OutputKeys {
    fn combine(
        &self,
        other: &Self,
        combine: impl Fn(&KeyPatterns, &KeyPatterns) -> KeyPatterns,
    ) -> Self {
        Self {
            labels: combine(&self.labels, &other.labels),
            annotations: combine(&self.annotations, &other.annotations),
            resources: combine(&self.resources, &other.resources),
            taints: combine(&self.taints, &other.taints),
            vars: combine(&self.vars, &other.vars),
            was_renamed: self.was_renamed || other.was_renamed,
        }
    }

    /// Adds the keys of `other`.
    pub fn extend(&mut self, other: &Self) {
        self.labels.extend(other.labels.iter().cloned());
        self.annotations.extend(other.annotations.iter().cloned());
        self.resources.extend(other.resources.iter().cloned());
        self.taints.extend(other.taints.iter().cloned());
        self.vars.extend(other.vars.iter().cloned());
        self.was_renamed |= other.was_renamed;
    }

    /// A few patterns that match all of these keys, and as few others as prefixes allow.
    #[must_use]
    pub fn summary(&self) -> Self {
        self.combine(self, |keys, _| summarize(keys))
    }

    /// The keys in `self` that `current` does not have, up to [`MAX_FORMER_KEYS`] of each kind.
    #[must_use]
    pub fn difference(&self, current: &Self) -> Self {
        self.combine(current, |ours, theirs| {
            let dropped = ours.difference(theirs);
            dropped.take(MAX_FORMER_KEYS).cloned().collect()
        })
    }

    /// The names that the rule can add to `rule.matched`.
    pub fn matched_names(&self) -> impl Iterator<Item = &KeyPattern> {
        self.labels.iter().chain(&self.vars)
    }

    /// The keys as they would be on a Node.
    pub fn on_node(&self, auto_prefix: bool) -> Vec<(ItemKind, KeyPattern)> {
        let mut keys = Vec::new();
        for (kind, patterns) in [
            (ItemKind::Label, &self.labels),
            (ItemKind::Annotation, &self.annotations),
            (ItemKind::Resource, &self.resources),
            (ItemKind::Taint, &self.taints),
        ] {
            for pattern in patterns {
                if auto_prefix && kind != ItemKind::Taint {
                    keys.extend(pattern.qualified().into_iter().map(|it| (kind, it)));
                } else {
                    keys.push((kind, pattern.clone()));
                }
            }
        }
        keys
    }
}

/// Cuts `keys` to the greatest length at which few enough different ones are left.
fn summarize(keys: &KeyPatterns) -> KeyPatterns {
    let cut_to = |length: usize| {
        let mut prefixes: Vec<_> = (keys.iter().map(KeyPattern::as_str))
            .map(|key| (&key[..key.floor_char_boundary(length)], key.len() > length))
            .collect();
        prefixes.dedup();
        prefixes
    };
    let lengths: Vec<_> = (1..=MAX_SUMMARY_KEY_BYTES).collect();
    let length = lengths.partition_point(|&it| cut_to(it).len() <= MAX_SUMMARY_KEYS);
    let pattern = |(prefix, is_cut)| {
        if is_cut {
            KeyPattern::starting_with(prefix)
        } else {
            KeyPattern::new(prefix)
        }
    };
    cut_to(length).into_iter().map(pattern).collect()
}
