//! Runs the rules on a node's inputs, without letting NodeFeatures spend the rules' budget.

use tokio_util::sync::CancellationToken;

use super::{NodeInputs, RuleSnapshot};
use crate::{
    features::Features,
    rules::{
        desired::{self, Contribution, Desired},
        holds::{Hold, HoldReason, HoldScope},
        provenance::Input,
    },
    text::some_of,
};

impl NodeInputs {
    /// What `rules` make of `contributions`.
    ///
    /// Any namespace may publish NodeFeatures. If an object is over its budget only with their
    /// features, those sets count as unknown, and nothing is removed from the Node meanwhile.
    pub(super) fn evaluate(
        &self,
        contributions: Vec<Contribution<'_>>,
        rules: &RuleSnapshot,
    ) -> Desired {
        let mut with_all = self.run(&contributions, rules);
        if with_all.over_budget.is_empty() {
            return with_all;
        }
        let hide = |contribution: &Contribution<'_>| match &contribution.input {
            Input::NodeFeature(name) if contribution.features.iter().next().is_some() => {
                let why = format!("NodeFeature {name} would put rules over their budget");
                let sets = contribution.features.iter().map(|(set, _)| set);
                Some((name.clone(), Features::all_unknown(sets, &why)))
            }
            _ => None,
        };
        let hidden: Vec<_> = contributions.iter().map(hide).collect();
        let (mut reduced, mut left_out) = (contributions, Vec::new());
        for (contribution, hidden) in reduced.iter_mut().zip(&hidden) {
            if let Some((name, unknown)) = hidden {
                left_out.push(name);
                contribution.features = unknown;
            }
        }
        if left_out.is_empty() {
            return with_all;
        }
        let mut without = self.run(&reduced, rules);
        if without.over_budget.len() >= with_all.over_budget.len() {
            with_all.over_budget = without.over_budget;
            return with_all;
        }
        without.holds.push(Hold {
            scope: HoldScope::Removals,
            reason: HoldReason::InvalidNodeFeature(format!(
                "rules do not see the features of NodeFeature {}, which would put them over their budget",
                some_of(left_out.iter())
            )),
        });
        without
    }

    fn run(&self, contributions: &[Contribution<'_>], rules: &RuleSnapshot) -> Desired {
        let is_cancelled = || (rules.cancel.as_ref()).is_some_and(CancellationToken::is_cancelled);
        let sets = (rules.rows.iter().map(|row| &row.rules)).take_while(|_| !is_cancelled());
        let present = |kind, key: &str| self.node.as_ref()?.value(kind, key);
        desired::compute(contributions, sets, &self.settings.policy, &present)
    }
}
