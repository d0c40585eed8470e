//! What a worker or a NodeFeature contributes to a node.

use std::ops::Range;

use crate::{
    features::{FeatureSet, Features, LabelHold, Packed, key_pattern::KeyPattern, origins},
    rules::{
        filter::ItemKind,
        holds::{Hold, HoldReason, HoldScope},
        provenance::{Input, KeyId, Rank},
    },
};

/// The features, labels and holds from one worker or NodeFeature.
#[derive(Clone, Debug)]
pub struct Contribution<'a> {
    pub input: Input,
    pub features: &'a Features,
    pub labels: Option<&'a Packed>,
    /// The worker's record of where its labels are from. See [`origins`].
    pub origins: Option<&'a FeatureSet>,
    pub holds: &'a [LabelHold],
}

impl<'a> Contribution<'a> {
    /// A contribution from a worker that reports no origins and no holds.
    pub fn new(features: &'a Features, labels: Option<&'a Packed>) -> Self {
        Self {
            input: Input::Worker,
            features,
            labels,
            origins: None,
            holds: &[],
        }
    }

    /// Its label keys, grouped by the source, rule or file that gives them, in order of precedence.
    /// The first group has the labels whose origin is not reported.
    pub(super) fn keys_by_input(&self) -> Vec<(Input, Vec<KeyId>)> {
        let labels = self.labels.unwrap_or(Packed::none());
        let id = |key: &str| KeyId::new(ItemKind::Label, key);
        let mut is_explained = vec![false; labels.len()];
        let mut given = vec![(self.input.clone(), Vec::new())];
        for (source, keys) in self.origins.into_iter().flat_map(origins::keys_by_source) {
            let asked = keys.filter_map(|key| {
                is_explained[labels.names().position(key)?] = true;
                Some(id(key))
            });
            given.push((Input::of_worker(source), asked.collect()));
        }
        let unexplained = labels.keys().zip(is_explained).filter(|(_, it)| !it);
        given[0].1.extend(unexplained.map(|(key, _)| id(key)));
        given
    }

    /// The holds for its unknown sets and undecided labels. `ranks` are the ranks of the groups
    /// that [`Self::keys_by_input`] returns.
    pub(super) fn holds(&self, ranks: &Range<Rank>, auto_prefix: bool) -> Vec<Hold> {
        let of_set = |(set, cause): (&str, &str)| Hold {
            scope: HoldScope::labels_of_set(set, ranks.clone()),
            reason: HoldReason::UnknownSet {
                set: crate::text::escape(set),
                cause: crate::text::escape(cause),
            },
        };
        let of_labels = |hold: &LabelHold| {
            let written = hold.keys.iter().map(KeyPattern::new);
            let keys = written.flat_map(|it| {
                if auto_prefix {
                    it.qualified()
                } else {
                    vec![it]
                }
            });
            Hold {
                scope: HoldScope::Output {
                    input: Input::of_worker(&hold.source),
                    keys: keys.map(|pattern| (ItemKind::Label, pattern)).collect(),
                    rank: ranks.end,
                },
                reason: HoldReason::Worker(hold.reason.clone()),
            }
        };
        // Only a worker derives labels from its sets.
        let unknown = (self.features.unknown()).filter(|_| self.input.is_in_worker());
        let of_sets = unknown.map(of_set);
        of_sets.chain(self.holds.iter().map(of_labels)).collect()
    }
}

/// Merges the features of all contributions into what rules are evaluated on.
pub fn merged_features(contributions: &[Contribution<'_>]) -> Features {
    let mut features = Features::default();
    for contribution in contributions {
        features.merge(contribution.features);
    }
    features
}
