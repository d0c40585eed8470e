//! Finds rules that read a set which no node has, as a misspelt name makes them. Such a rule is
//! simply false everywhere, so nothing else would tell its author.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    features::{BUILT_IN_SETS, names},
    master::cache::{NodeInputs, RuleRow},
    text,
};

const MAX_WARNINGS: usize = 10;

/// The names of the sets that some node has.
pub struct SetNamesInCluster {
    names: BTreeSet<String>,
    /// Some rule reads a set that is not built in. Otherwise there can be no warning.
    are_needed: bool,
}

impl SetNamesInCluster {
    pub fn new(rules: &[Arc<RuleRow>]) -> Self {
        let mut read = rules.iter().flat_map(|row| row.rules.sets());
        Self {
            names: BTreeSet::new(),
            are_needed: read.any(|(set, _)| !BUILT_IN_SETS.contains(&set)),
        }
    }

    pub fn add(&mut self, node: &NodeInputs) {
        if !self.are_needed {
            return;
        }
        node.for_each_features(|features| {
            for (name, _) in features.iter() {
                if !self.names.contains(name) {
                    self.names.insert(name.into());
                }
            }
        });
    }

    /// A warning for each rule that reads a set which no node has. With `only_likely_typos`, there
    /// is no warning for a name that resembles no existing one: it may be for hardware that is yet
    /// to be added.
    pub fn warnings(&self, rules: &[Arc<RuleRow>], only_likely_typos: bool) -> Vec<String> {
        let is_known = |set: &str| self.names.contains(set) || BUILT_IN_SETS.contains(&set);
        let read = rules.iter().flat_map(|row| row.rules.sets());
        let unknown: BTreeSet<_> = read.filter(|(set, _)| !is_known(set)).collect();
        let warning = |(set, mut error): (&str, crate::rules::RuleError)| {
            let hint = match names::hint(set, self.names.iter().map(String::as_str)) {
                hint if hint.is_empty() => names::hint(set, BUILT_IN_SETS),
                hint => hint,
            };
            error.cause = format!("no node has the set {}{hint}", text::showable(set, 253));
            (!only_likely_typos || !hint.is_empty()).then(|| format!("NodeFeatureRule {error}"))
        };
        let warnings = unknown.into_iter().filter_map(warning);
        warnings.take(MAX_WARNINGS).collect()
    }
}
