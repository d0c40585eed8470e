//! The set `node.label`: the Node's labels that are not nodemark's.

use super::{NodeInputs, RuleSnapshot};
use crate::{
    features::{Attributes, FeatureSet, Features, NODE_LABEL_SET},
    rules::{
        desired::{Contribution, Desired},
        filter::ItemKind,
    },
};

impl NodeInputs {
    /// As [`Self::features`], with the set of the Node's labels.
    pub fn features_with_labels(&self) -> Option<Features> {
        let mut features = self.features()?;
        features.merge(&self.label_features());
        Some(features)
    }

    /// As [`Self::evaluate`], with that set if a rule reads it.
    ///
    /// A label that is about to be overwritten will be ours, and so leave the set. The rules run again
    /// without it, so that their result is the same before and after the write. If they then no longer
    /// give that value, it came from the label itself, which is left alone.
    pub(super) fn evaluate_with_labels(
        &self,
        contributions: Vec<Contribution<'_>>,
        rules: &RuleSnapshot,
    ) -> Desired {
        if !rules.rows.iter().any(|row| row.rules.reads(NODE_LABEL_SET)) {
            return self.evaluate(contributions, rules);
        }
        let mut labels = self.foreign_labels();
        let mut desired = self.evaluate_with(&contributions, &labels, rules);
        let mut left_alone = Attributes::new();
        for run in 0..=MAX_RUNS {
            desired
                .labels
                .retain(|key, _| !left_alone.contains_key(key));
            let (overwritten, rest): (Attributes, Attributes) =
                labels.clone().into_iter().partition(|(key, value)| {
                    self.settings.overwrite && desired.labels.get(key).is_some_and(|it| it != value)
                });
            if overwritten.is_empty() {
                break;
            }
            let after = self.evaluate_with(&contributions, &rest, rules);
            let count = left_alone.len();
            left_alone.extend(overwritten.into_iter().filter(|(key, _)| {
                run == MAX_RUNS || after.labels.get(key) != desired.labels.get(key)
            }));
            if left_alone.len() == count {
                (labels, desired) = (rest, after);
            }
        }
        desired
            .labels
            .retain(|key, _| !left_alone.contains_key(key));
        desired
    }

    fn evaluate_with(
        &self,
        contributions: &[Contribution<'_>],
        labels: &Attributes,
        rules: &RuleSnapshot,
    ) -> Desired {
        let features = as_features(labels.clone());
        let all = contributions
            .iter()
            .cloned()
            .chain([Contribution::new(&features, None)]);
        self.evaluate(all.collect(), rules)
    }

    pub(super) fn label_features(&self) -> Features {
        as_features(self.foreign_labels())
    }

    fn foreign_labels(&self) -> Attributes {
        let Some(node) = &self.node else {
            return Attributes::new();
        };
        let listed = self.cache.tracking.listed(node, ItemKind::Label);
        let is_foreign = |key: &&String| {
            !listed.contains(key) && !node.disowned.contains(&(ItemKind::Label, (*key).clone()))
        };
        let keys = node.labels.keys().filter(is_foreign);
        keys.filter_map(|key| Some((key.clone(), node.labels.get(key)?.clone())))
            .collect()
    }
}

/// Each further run needs a rule that overwrites a label only once another is out of the set.
const MAX_RUNS: usize = 3;

fn as_features(labels: Attributes) -> Features {
    [(
        NODE_LABEL_SET.to_owned(),
        FeatureSet::of_attributes(labels).into(),
    )]
    .into_iter()
    .collect()
}
