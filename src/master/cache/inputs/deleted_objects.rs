//! A deleted NodeFeatureRule or NodeFeature keeps what it gave for a while, in case it is applied again.
//! It must not change anything more: an admin may have deleted it to stop its rollout.

use std::{collections::BTreeSet, sync::Arc};

use super::{FeatureRow, NodeInputs, RuleSnapshot};
use crate::rules::{
    holds::{HoldReason, HoldScope, ItemChange},
    node::Comparison,
    provenance::{Input, Provenance},
};

impl NodeInputs {
    /// Holds each due change that would not be made without the deleted objects, also by a rule that only
    /// reads from them. So too the removal of any key that they or such a rule gave, since it may be the
    /// other half of a rename.
    pub fn hold_changes_of_deleted_objects(
        &self,
        comparison: &mut Comparison,
        rules: &RuleSnapshot,
        past_provenance: &Provenance,
    ) {
        if comparison.due.is_empty() || (rules.deleted.is_empty() && self.deleted.is_empty()) {
            return;
        }
        let of_rules = rules.deleted.iter().map(|key| Input::Rule {
            object: key.name.clone(),
            rule: String::new(),
        });
        let of_features = (self.deleted.iter()).map(|key| Input::NodeFeature(key.to_string()));
        let report = self.worker.report.as_deref();
        let without = (self.without_deleted()).desired_with(report, &rules.without_deleted());
        let needs_deleted = |it: &ItemChange| without.value(it.kind, &it.key) != it.after;
        let provenance = &comparison.target.desired.provenance;
        let readers = (comparison.due.iter().filter(|it| needs_deleted(it)))
            .filter_map(|it| Some(provenance.winner(it.kind, &it.key)?.1.clone()));
        let inputs: BTreeSet<_> = of_rules.chain(of_features).chain(readers).collect();
        let outputs: Vec<_> = (inputs.into_iter())
            .map(|input| HoldScope::any_output(input, 0))
            .collect();
        let must_wait = |change: &ItemChange| {
            let is_given =
                |scope: &HoldScope| scope.covers(change, &without.provenance, past_provenance);
            needs_deleted(change) || (change.after.is_none() && outputs.iter().any(is_given))
        };
        comparison.hold_changes(must_wait, HoldReason::DeletedObject);
    }

    fn without_deleted(&self) -> Self {
        let remains = |row: &Arc<FeatureRow>| !self.deleted.contains(&row.subject.key);
        let before_report = self.third_party.iter().take(self.report_position);
        let mut remaining = self.clone();
        remaining.report_position = before_report.filter(|row| remains(row)).count();
        remaining.third_party.retain(remains);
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
