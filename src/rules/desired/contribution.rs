//! What a worker or a NodeFeature says about a node.

use std::{collections::BTreeSet, ops::Range};

use crate::{
    features::{FeatureSet, Features, LabelHold, Packed, key_pattern::KeyPattern, origins},
    rules::{
        filter::ItemKind,
        holds::{Hold, HoldReason, HoldScope},
        provenance::{Input, KeyId, Rank},
    },
};

#[derive(Clone, Debug)]
pub struct Contribution<'a> {
    pub input: Input,
    pub features: &'a Features,
    pub labels: Option<&'a Packed>,
    /// What a worker says of where its labels are from.
    pub origins: Option<&'a FeatureSet>,
    pub holds: &'a [LabelHold],
}

impl<'a> Contribution<'a> {
    /// From a worker that says no more than this.
    pub fn new(features: &'a Features, labels: Option<&'a Packed>) -> Self {
        Self {
            input: Input::Worker,
            features,
            labels,
            origins: None,
            holds: &[],
        }
    }

    /// Its labels, by the part of it that gives them, in the order in which those apply.
    pub(super) fn given(&self) -> Vec<(Input, Vec<KeyId>)> {
        let labels = self.labels.unwrap_or(Packed::none());
        let id = |key: &str| KeyId::new(ItemKind::Label, key);
        let mut unexplained: BTreeSet<_> = labels.keys().collect();
        let mut given = Vec::new();
        for (source, keys) in self.origins.into_iter().flat_map(origins::keys_by_source) {
            let asked = keys.filter(|key| unexplained.remove(key) || labels.get(key).is_some());
            given.push((Input::of_worker(source), asked.map(id).collect()));
        }
        given.insert(
            0,
            (
                self.input.clone(),
                unexplained.into_iter().map(id).collect(),
            ),
        );
        given
    }

    /// For what it cannot tell. `ranks` are those of [`Self::given`].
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
        let of_sets = self.features.unknown().map(of_set);
        of_sets.chain(self.holds.iter().map(of_labels)).collect()
    }
}

/// The sets that rules see.
pub fn merged_features(contributions: &[Contribution<'_>]) -> Features {
    let mut features = Features::default();
    for contribution in contributions {
        features.merge(contribution.features);
    }
    features
}
