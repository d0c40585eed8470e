//! A deleted NodeFeatureRule or NodeFeature keeps what it gave for a while, in case it is applied again.
//! It must not change anything more: an admin may have deleted it to stop its rollout.

use std::collections::BTreeSet;

use super::{NodeInputs, RuleSnapshot};
use crate::{
    rules::{
        desired::Desired,
        holds::{Hold, HoldReason, HoldScope},
        node::values_equal,
    },
    text::some_of,
};

impl NodeInputs {
    /// A hold for each key that differs between the Node and `desired`, and that would have another value
    /// without the deleted objects. That includes the keys of rules which only read from those.
    pub(super) fn holds_of_deleted_objects(
        &self,
        desired: &Desired,
        rules: &RuleSnapshot,
    ) -> Vec<Hold> {
        let of_rules = rules
            .deleted
            .iter()
            .map(|key| format!("NodeFeatureRule {key}"));
        let of_features = self.deleted.iter().map(|key| format!("NodeFeature {key}"));
        let names: Vec<_> = of_rules.chain(of_features).collect();
        let Some(node) = self.node.as_ref().filter(|_| !names.is_empty()) else {
            return Vec::new();
        };
        let reason = HoldReason::DeletedObjects(some_of(names.iter()));
        let report = self.worker.report.as_deref();
        let without = (self.without_deleted()).desired_with(report, &rules.without_deleted());

        let mut keys: BTreeSet<_> = desired.keys().chain(without.keys()).collect();
        keys.retain(|(kind, key)| {
            let wanted = desired.value(*kind, key);
            let is_on_node = match (node.value(*kind, key), &wanted) {
                (Some(present), Some(wanted)) => values_equal(*kind, present, wanted),
                (present, wanted) => present.is_none() && wanted.is_none(),
            };
            !is_on_node && wanted != without.value(*kind, key)
        });
        let holds = keys.into_iter().map(|(kind, key)| Hold {
            scope: HoldScope::Key(kind, key.into_owned()),
            reason: reason.clone(),
        });
        holds.collect()
    }

    fn without_deleted(&self) -> Self {
        let mut remaining = self.clone();
        let mut before_report = std::mem::take(&mut remaining.third_party);
        let mut after_report = before_report.split_off(self.report_position);
        for rows in [&mut before_report, &mut after_report] {
            rows.retain(|row| !self.deleted.contains(&row.subject.key));
        }
        remaining.report_position = before_report.len();
        remaining.third_party = [before_report, after_report].concat();
        remaining
    }
}

impl RuleSnapshot {
    fn without_deleted(&self) -> Self {
        let mut remaining = self.clone();
        (remaining.rows).retain(|row| !self.deleted.contains(&row.subject.key));
        remaining
    }
}
