//! Changes the cached NodeFeatureRules and NodeFeatureGroups, and keeps them within their budgets.
//!
//! Every method here may compile rules, or wait for a thread that does, so none may be called on
//! the async threads. No lock that readers need is held meanwhile.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    budgeted::{self, Replacements},
    cluster::{Cache, CacheEvent},
    objects::{GroupRow, RuleRow},
    table::{RowChange, WatchUpdate},
};
use crate::{master::key::ObjectKey, rules::budget::OverBudget};

impl Cache {
    pub fn apply_rules(&self, mut update: WatchUpdate<RuleRow>) {
        let _fitting = self.fitting_rules.lock();
        let others = budgeted::fit_update(&self.rules.rows.values(), &mut update);
        // Objects that must make room do so first, so that no update sees more than the budget.
        self.rules_changed(self.rules.replace(others));
        self.rules_changed(self.rules.apply(update, |_| true));
    }

    /// Gives the budget of NodeFeatureRules that are gone to those that were refused.
    pub fn refit_rules(&self) {
        let _fitting = self.fitting_rules.lock();
        let rows = self.rules.rows.values();
        let fitted = budgeted::fit(rows.iter().map(Arc::as_ref)).collect();
        self.rules_changed(self.rules.replace(fitted));
    }

    /// Refuses on every node the objects that were found `over_budget` when `evaluated` ran.
    pub fn refuse_rules(
        &self,
        evaluated: &[Arc<RuleRow>],
        over_budget: &BTreeMap<ObjectKey, OverBudget>,
    ) {
        let _fitting = self.fitting_rules.lock();
        let refused = budgeted::refuse(&self.rules.rows.values(), evaluated, over_budget);
        self.rules_changed(self.rules.replace(refused));
    }

    pub fn apply_groups(&self, mut update: WatchUpdate<GroupRow>) {
        let _fitting = self.fitting_groups.lock();
        self.replace_groups(budgeted::fit_update(&self.groups.values(), &mut update));
        let edits = self.groups.apply(update);
        let has_deletion = edits.iter().any(|edit| edit.after.is_none());
        self.groups_changed(edits);
        if has_deletion {
            let rows = self.groups.values();
            self.replace_groups(budgeted::fit(rows.iter().map(Arc::as_ref)).collect());
        }
    }

    /// As [`Self::refuse_rules`], for NodeFeatureGroups.
    pub fn refuse_groups(
        &self,
        evaluated: &[Arc<GroupRow>],
        over_budget: &BTreeMap<ObjectKey, OverBudget>,
    ) {
        let _fitting = self.fitting_groups.lock();
        let cached = self.groups.values();
        self.replace_groups(budgeted::refuse(&cached, evaluated, over_budget));
    }

    fn replace_groups(&self, rows: Replacements<GroupRow>) {
        let rows = rows.into_iter().map(|(key, row)| (key, Some(row)));
        self.groups_changed(self.groups.edit(rows.collect()));
    }

    fn groups_changed(&self, edits: Vec<RowChange<GroupRow>>) {
        for edit in edits {
            self.notify(CacheEvent::Group(edit));
        }
    }
}
