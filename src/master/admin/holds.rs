//! Sums up the holds of many nodes by their cause, for `status` and `plan`.

use std::collections::{BTreeMap, BTreeSet};

use super::format::count;
use crate::{
    api::v1::{self, NodeSample},
    rules::holds::{Hold, HoldReason},
    text,
};

/// Past this many causes, further ones are counted only by their kind.
const MAX_CAUSES: usize = 100;
/// How many keys are listed for each cause.
const MAX_KEYS: usize = 10;

/// The holds of many nodes, added up.
#[derive(Default)]
pub struct HoldTotals {
    causes: BTreeMap<HoldReason, CauseTotals>,
    /// How many nodes have a hold, by [`HoldReason::name`].
    pub nodes: BTreeMap<String, u32>,
    pub contested_keys: usize,
    /// The broken rules, each as the name of its object and its own name.
    pub broken_rules: BTreeSet<(String, String)>,
}

#[derive(Default)]
struct CauseTotals {
    keys: BTreeSet<String>,
    nodes: NodeSample,
    changes: usize,
}

impl HoldTotals {
    /// Adds one node's holds, each with the number of changes that it keeps back.
    pub fn add<'a>(&mut self, node: &str, holds: impl Iterator<Item = (&'a Hold, usize)>) {
        let (mut names, mut reasons) = (BTreeSet::new(), BTreeSet::new());
        for (hold, changes) in holds {
            names.insert(hold.reason.name());
            match &hold.reason {
                HoldReason::Rival(_) | HoldReason::Flapping => self.contested_keys += 1,
                HoldReason::BrokenRule(it) => {
                    self.broken_rules
                        .insert((it.object.clone(), it.rule.clone()));
                }
                _ => {}
            }
            let reason = hold.reason.without_node_details();
            if self.causes.len() == MAX_CAUSES && !self.causes.contains_key(&reason) {
                continue;
            }
            let cause = self.causes.entry(reason.clone()).or_default();
            cause.changes += changes;
            let room = MAX_KEYS.saturating_sub(cause.keys.len());
            if room > 0 {
                (cause.keys).extend(hold.scope.describe().into_iter().take(room));
            }
            if reasons.insert(reason) {
                cause.nodes.add(node);
            }
        }
        for name in names {
            *self.nodes.entry(name.into()).or_default() += 1;
        }
    }

    /// A summary of each cause. Those that affect the most nodes come first.
    pub fn summaries(&self) -> Vec<v1::HoldSummary> {
        let summary = |(reason, cause): (&HoldReason, &CauseTotals)| v1::HoldSummary {
            reason: reason.name().into(),
            message: reason.to_string(),
            keys: cause.keys.iter().cloned().collect(),
            nodes: Some(cause.nodes.clone()),
            changes: count(cause.changes),
        };
        self.by_node_count().into_iter().map(summary).collect()
    }

    /// A line for each cause, ordered as in [`Self::summaries`]. `is_shown` also gets how many
    /// changes the cause keeps back.
    pub fn lines(&self, is_shown: impl Fn(&HoldReason, usize) -> bool) -> Vec<String> {
        let shown = self
            .by_node_count()
            .into_iter()
            .filter(|(reason, cause)| is_shown(reason, cause.changes));
        shown
            .map(|(reason, cause)| format!("on {}, {}", cause.nodes, describe(reason, &cause.keys)))
            .collect()
    }

    fn by_node_count(&self) -> Vec<(&HoldReason, &CauseTotals)> {
        let mut causes = Vec::from_iter(&self.causes);
        causes.sort_by_key(|(_, cause)| std::cmp::Reverse(cause.nodes.count));
        causes
    }
}

/// Describes a hold for a warning, as in `label a, label b: held, since REASON`.
pub fn describe(reason: &HoldReason, keys: &BTreeSet<String>) -> String {
    match reason {
        _ if keys.is_empty() => reason.to_string(),
        HoldReason::Brake { .. } => format!("{}: {reason}", text::some_of(keys.iter())),
        _ if keys.iter().all(|key| reason.to_string().contains(key)) => {
            format!("{reason}; the Node keeps what it has")
        }
        _ => format!("{}: held, since {reason}", text::some_of(keys.iter())),
    }
}
