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
    /// without it, so that their result is the same before and after the write.
    pub(super) fn evaluate_with_labels(
        &self,
        contributions: Vec<Contribution<'_>>,
        rules: &RuleSnapshot,
    ) -> Desired {
        if !rules.rows.iter().any(|row| row.rules.reads(NODE_LABEL_SET)) {
            return self.evaluate(contributions, rules);
        }
        let mut labels = self.foreign_labels();
        for _ in 0..MAX_RUNS {
            let desired = self.evaluate_with(&contributions, &labels, rules);
            let count = labels.len();
            labels.retain(|key, value| {
                !self.settings.overwrite || desired.labels.get(key).is_none_or(|it| it == value)
            });
            if labels.len() == count {
                return desired;
            }
        }
        self.evaluate_with(&contributions, &labels, rules)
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
