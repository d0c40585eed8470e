//! Evaluates rules in order for one node, and collects their output.

use super::{
    rule_set::RuleSet,
    run::{MatchedRule, Pass, RuleStep, Traces, Undecided, record_trace, run},
    scope::resolve,
    trace::RuleResult,
};
use crate::{
    api::nfd::Taint,
    features::{Attributes, Features, key_pattern::KeyPattern, names},
    rules::{
        budget::{OverBudget, SharedBudget},
        error::RuleError,
        holds::Hold,
    },
};

/// The output of all rules for one node. It is not filtered yet, and `@` values are not resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evaluation {
    pub labels: Attributes,
    pub annotations: Attributes,
    pub resources: Attributes,
    /// In rule order.
    pub taints: Vec<Taint>,
    /// The node's features and `rule.matched`, for [`super::resolve`].
    pub features: Features,
    pub errors: Vec<RuleError>,
    /// One hold for each rule that was skipped or is broken. Its rank is the number of rules that
    /// matched before it.
    pub holds: Vec<Hold>,
    /// The objects that ran and passed their budget on this node. Each has an error and a hold.
    pub over_budget: Vec<(String, OverBudget)>,
}

/// Evaluates `sets` in the order given, with later output overriding earlier output. Returns the
/// combined output, and the rules that matched.
///
/// With `auto_prefix`, keys of labels, annotations and resources that have no namespace get one.
pub fn evaluate<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    auto_prefix: bool,
    traces: Traces<'_, 'a>,
) -> (Evaluation, Vec<MatchedRule<'a>>) {
    let (mut evaluation, matches) = find_matches(sets, features, auto_prefix, traces);
    for MatchedRule { rule, labels, .. } in &matches {
        add_items(&mut evaluation.labels, labels, auto_prefix);
        add_items(&mut evaluation.annotations, &rule.annotations, auto_prefix);
        add_items(&mut evaluation.resources, &rule.resources, auto_prefix);
        evaluation.taints.extend_from_slice(&rule.taints);
    }
    (evaluation, matches)
}

/// Like [`evaluate`], but only for labels. Keys get no namespace, and `@` values are resolved. A
/// value that cannot be resolved drops only its own label, and is listed as an error of its rule.
pub fn evaluate_labels<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    traces: Traces<'_, 'a>,
) -> Evaluation {
    let (mut evaluation, matches) = find_matches(sets, features, false, traces);
    for MatchedRule { set, rule, labels } in matches {
        for (key, value) in labels {
            match resolve(&value, &evaluation.features) {
                Ok(value) => _ = evaluation.labels.insert(key, value.into()),
                Err(error) => {
                    evaluation.labels.remove(&key);
                    let cause = format!("label \"{key}\": {error}");
                    evaluation.errors.push(set.error(rule, &cause));
                }
            }
        }
    }
    evaluation
}

/// Returns the rules that matched, and an evaluation that has their errors and holds but no output.
fn find_matches<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    auto_prefix: bool,
    mut traces: Traces<'_, 'a>,
) -> (Evaluation, Vec<MatchedRule<'a>>) {
    let (mut pass, over_budget) = run(sets, features, traces.is_some());
    if let Some(traces) = &mut traces {
        traces.append(&mut pass.traces);
    }
    let mut evaluation = Evaluation {
        errors: pass.errors,
        over_budget,
        ..Evaluation::default()
    };
    let (scope, mut matches) = (pass.scope, Vec::new());
    for step in pass.steps {
        let undecided = match step {
            RuleStep::Undecided(undecided) => *undecided,
            RuleStep::Matched(hit) => {
                let MatchedRule { set, rule, labels } = &hit;
                // `@` values are resolved against the final `rule.matched`, so whether one is
                // unknown can only be decided after the last rule has run.
                let mut values = labels.values().chain(rule.resources.values());
                let Some(cause) = values.find_map(|value| scope.why_unresolvable(value)) else {
                    record_trace(&mut traces, set, rule, || {
                        RuleResult::Matched(labels.clone())
                    });
                    matches.push(hit);
                    continue;
                };
                let mut skipped = Undecided::skipped(set, rule, &cause, &mut traces);
                skipped.outputs.labels = labels.keys().map(KeyPattern::new).collect();
                skipped
            }
        };
        (evaluation.holds).push(undecided.hold(auto_prefix, matches.len()));
    }
    evaluation.features = scope.into_features();
    (evaluation, matches)
}

fn add_items(all: &mut Attributes, items: &Attributes, auto_prefix: bool) {
    let pairs = items.iter().map(|(key, value)| (&**key, &**value));
    if auto_prefix {
        all.extend(names::qualify_all(pairs, |key| items.contains_key(key)));
    } else {
        all.extend(items.clone());
    }
}

/// Whether a node belongs to a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupMatch {
    Yes,
    No,
    /// No rule matched, but one was skipped or is broken, so the node's membership must not change.
    Unknown,
}

/// The result of evaluating a group's rules on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub matched: GroupMatch,
    pub errors: Vec<RuleError>,
    /// Why the group ran and passed its budget on this node, if it did.
    pub over_budget: Option<OverBudget>,
}

/// A node belongs to a group if any of its rules matches, even one meant only to set vars.
///
/// The group draws on `budget`, which is the node's, as an object of `namespace`.
pub fn membership(
    group: &RuleSet,
    features: &Features,
    budget: &mut SharedBudget,
    namespace: &str,
) -> Membership {
    let mut pass = Pass::new(features, false);
    let cost = pass.add(group, budget.allowance(namespace));
    if let Err(why) = budget.spend(namespace, cost) {
        return Membership {
            matched: GroupMatch::Unknown,
            errors: vec![group.refusal_error(why)],
            over_budget: Some(why),
        };
    }
    let Pass { steps, errors, .. } = pass;
    let matched = if steps
        .iter()
        .any(|step| matches!(step, RuleStep::Matched(_)))
    {
        GroupMatch::Yes
    } else if steps.is_empty() {
        GroupMatch::No
    } else {
        GroupMatch::Unknown
    };
    Membership {
        matched,
        errors,
        over_budget: None,
    }
}
