//! Decides when an object that passes its budget on a node is refused on every node.

use std::collections::BTreeMap;

use crate::{
    master::key::ObjectKey,
    rules::{budget::OverBudget, desired::Desired},
};

/// For each object, the one node on which it is over its budget.
///
/// One node is no evidence against an object, since that node's data may be at fault. A second
/// node is, and the rest of the fleet is then spared the work.
#[derive(Default)]
pub struct Overruns(BTreeMap<ObjectKey, String>);

impl Overruns {
    /// Records all objects that are now `over_budget` on `node`. Returns those of them that are
    /// over it on another node too.
    pub fn confirm(
        &mut self,
        node: &str,
        over_budget: impl IntoIterator<Item = (ObjectKey, OverBudget)>,
    ) -> BTreeMap<ObjectKey, OverBudget> {
        self.0.retain(|_, first| first != node);
        let mut confirmed = BTreeMap::new();
        for (key, why) in over_budget {
            if self.0.remove(&key).is_some() {
                confirmed.insert(key, why);
            } else {
                self.0.insert(key, node.into());
            }
        }
        confirmed
    }
}

/// The NodeFeatureRules that passed their budget when `desired` was computed.
pub fn over_budget(desired: &Desired) -> impl Iterator<Item = (ObjectKey, OverBudget)> {
    (desired.over_budget.iter()).map(|(name, why)| (name.as_str().into(), *why))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::budget::CostKind;

    #[test]
    fn it_takes_two_nodes_that_are_over_budget_at_the_same_time() {
        let mut overruns = Overruns::default();
        let mut confirms = |node, is_over: bool| {
            let found = is_over.then(|| ("heavy".into(), OverBudget::InSum(CostKind::Steps)));
            !overruns.confirm(node, found).is_empty()
        };
        assert!(!confirms("a", true) && !confirms("a", true));
        assert!(!confirms("a", false) && !confirms("b", true));
        assert!(!confirms("c", false) && confirms("a", true));
    }
}
