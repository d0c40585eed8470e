//! A deleted NodeFeatureRule or NodeFeature keeps what it gave for a while, in case it is applied again.
//! It must not change anything more: an admin may have deleted it to stop its rollout.

use super::{NodeInputs, RuleSnapshot};
use crate::rules::{
    holds::{HoldReason, HoldScope, ItemChange},
    node::Comparison,
    provenance::{Input, Provenance},
};

impl NodeInputs {
    /// Holds each due change that would not be made without the deleted objects, also by a rule that only
    /// reads from them. So too each removal of a key that they gave, which an earlier edit may have caused.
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
        let outputs: Vec<_> = (of_rules.chain(of_features))
            .map(|input| HoldScope::any_output(input, 0))
            .collect();
        let report = self.worker.report.as_deref();
        let without = (self.without_deleted()).desired_with(report, &rules.without_deleted());
        let must_wait = |change: &ItemChange| {
            let is_given =
                |scope: &HoldScope| scope.covers(change, &without.provenance, past_provenance);
            without.value(change.kind, &change.key) != change.after
                || (change.after.is_none() && outputs.iter().any(is_given))
        };
        comparison.hold_changes(must_wait, HoldReason::DeletedObject);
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
