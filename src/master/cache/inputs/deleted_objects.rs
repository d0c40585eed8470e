//! A deleted NodeFeatureRule or NodeFeature keeps what it gave for a while, in case it is applied again.
//! It must not change anything more: an admin may have deleted it to stop its rollout.

use std::sync::Arc;

use super::{FeatureRow, NodeInputs, RuleSnapshot};
use crate::rules::{
    holds::{HoldReason, HoldScope, ItemChange},
    node::Comparison,
    provenance::{Input, Provenance},
};

impl NodeInputs {
    /// Holds each due change that depends on a deleted object, directly or through a rule.
    ///
    /// A removal may be half of a rename, whose other half is such a change. So this also holds the removal
    /// of each key that a deleted object gave and, if there is such a change, of each key that a rule gave.
    pub fn hold_changes_of_deleted_objects(
        &self,
        comparison: &mut Comparison,
        rules: &RuleSnapshot,
        past_provenance: &Provenance,
    ) {
        if comparison.due.is_empty() || (rules.deleted.is_empty() && self.deleted.is_empty()) {
            return;
        }
        let report = self.worker.report.as_deref();
        let without = (self.without_deleted()).desired_with(report, &rules.without_deleted());
        let needs_deleted = |it: &ItemChange| without.value(it.kind, &it.key) != it.after;

        // An empty name is a wildcard.
        let any_rule_of = |object: &str| Input::Rule {
            object: object.into(),
            rule: String::new(),
        };
        let of_rules = rules.deleted.iter().map(|key| any_rule_of(&key.name));
        let of_features = (self.deleted.iter()).map(|key| Input::NodeFeature(key.to_string()));
        let every_rule = (comparison.due.iter().any(needs_deleted)).then(|| any_rule_of(""));
        let outputs: Vec<_> = (of_rules.chain(of_features).chain(every_rule))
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
