//! Evaluates rules in order for one node, and collects their output.

use super::{
    error::EvalError,
    outputs::OutputKeys,
    rule::CompiledRule,
    rule_set::RuleSet,
    scope::{FeatureScope, resolve},
    trace::{RuleResult, RuleTrace},
};
use crate::{
    api::nfd::Taint,
    features::{Attributes, Features, key_pattern::KeyPattern, names},
    rules::{
        error::RuleError,
        holds::{self, Hold, HoldReason},
        provenance::{Input, Rank},
    },
};

/// Where to record the result of each rule, or `None` to record nothing. The traces of rules that
/// match are in rule order.
pub type Traces<'t, 'a> = Option<&'t mut Vec<RuleTrace<'a>>>;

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
}

/// A rule that matched, and whose output applies.
pub struct MatchedRule<'a> {
    pub set: &'a RuleSet,
    pub rule: &'a CompiledRule,
    /// Its static labels, and those that its template printed.
    pub labels: Attributes,
}

impl MatchedRule<'_> {
    pub fn input(&self) -> Input {
        self.set.input(self.rule)
    }

    /// The keys that earlier versions of the rule could produce, and this version cannot.
    pub fn former_outputs(&self) -> OutputKeys {
        self.set.former_outputs(self.rule)
    }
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
    let qualify = |map| qualify(map, auto_prefix);
    for MatchedRule { rule, labels, .. } in &matches {
        evaluation.labels.extend(qualify(labels));
        evaluation.annotations.extend(qualify(&rule.annotations));
        evaluation.resources.extend(qualify(&rule.resources));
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
    let mut scope = FeatureScope::new(features);
    let mut evaluation = Evaluation::default();
    let mut matches = Vec::new();
    let errors = &mut evaluation.errors;
    for step in run(sets, &mut scope, errors, traces.as_deref_mut()) {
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

fn record_trace<'a>(
    traces: &mut Traces<'_, 'a>,
    set: &'a RuleSet,
    rule: &'a CompiledRule,
    result: impl FnOnce() -> RuleResult,
) {
    if let Some(traces) = traces {
        let result = result();
        traces.push(RuleTrace { set, rule, result });
    }
}

fn qualify(map: &Attributes, auto_prefix: bool) -> Attributes {
    if auto_prefix {
        names::qualify_all(&map.into())
    } else {
        map.clone()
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
}

/// A node belongs to a group if any of its rules matches, even one meant only to set vars.
pub fn membership(group: &RuleSet, features: &Features) -> Membership {
    let mut errors = Vec::new();
    let steps = run([group], &mut FeatureScope::new(features), &mut errors, None);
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
    Membership { matched, errors }
}

/// A rule that matched, or that might have matched if it could be evaluated.
enum RuleStep<'a> {
    Matched(MatchedRule<'a>),
    Undecided(Box<Undecided>),
}

/// A rule or object that could not be evaluated, and the keys that it could have produced.
struct Undecided {
    input: Input,
    outputs: OutputKeys,
    reason: HoldReason,
}

impl Undecided {
    fn skipped<'a>(
        set: &'a RuleSet,
        rule: &'a CompiledRule,
        cause: &str,
        traces: &mut Traces<'_, 'a>,
    ) -> Self {
        let error = set.error(rule, cause);
        record_trace(traces, set, rule, || {
            RuleResult::Skipped(error.cause.clone())
        });
        Self {
            input: set.recorded_input(rule),
            outputs: rule.outputs.clone(),
            reason: HoldReason::SkippedRule(error),
        }
    }

    /// The edit that broke the rule may have changed its keys or its name as well.
    fn broken(set: &RuleSet, rule: &CompiledRule, error: RuleError) -> Self {
        Self {
            input: set.recorded_input(rule),
            outputs: set.outputs_of_broken(rule),
            reason: HoldReason::BrokenRule(error),
        }
    }

    /// For an object whose rules could not be read.
    fn unreadable(set: &RuleSet, why: &str) -> Self {
        let any = || [KeyPattern::any()].into();
        Self {
            input: Input::Rule {
                object: set.name().into(),
                rule: String::new(),
            },
            outputs: set.outputs_of_missing().unwrap_or_else(|| OutputKeys {
                labels: any(),
                annotations: any(),
                resources: any(),
                taints: any(),
                vars: any(),
                was_renamed: false,
            }),
            reason: HoldReason::UnknownObjects(why.into()),
        }
    }

    fn hold(self, auto_prefix: bool, rank: Rank) -> Hold {
        Hold {
            scope: holds::HoldScope::Output {
                input: self.input,
                keys: self.outputs.on_node(auto_prefix),
                rank,
            },
            reason: self.reason,
        }
    }
}

/// Evaluates each rule in order, adding its output to `scope` for later rules to read.
fn run<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    scope: &mut FeatureScope<'_>,
    errors: &mut Vec<RuleError>,
    mut traces: Traces<'_, 'a>,
) -> Vec<RuleStep<'a>> {
    let mut steps = Vec::new();
    let leave_undecided = |scope: &mut FeatureScope<'_>, undecided: Undecided| {
        scope.mark_uncertain(undecided.outputs.matched_names());
        RuleStep::Undecided(Box::new(undecided))
    };
    for set in sets {
        if let Some(why) = set.why_unknown() {
            steps.push(leave_undecided(scope, Undecided::unreadable(set, why)));
        }
        for rule in set.rules() {
            let mut misses = Vec::new();
            match rule.run(scope, traces.is_some().then_some(&mut misses)) {
                Ok(None) => {
                    // Even a rule that does not match creates `rule.matched`. That matters to
                    // `DoesNotExist`, which is false on an absent set.
                    scope.add_output([]);
                    record_trace(&mut traces, set, rule, || RuleResult::Unmatched(misses));
                }
                Ok(Some(output)) => {
                    let labels = output.labels;
                    scope.add_output(labels.clone().into_iter().chain(output.vars));
                    steps.push(RuleStep::Matched(MatchedRule { set, rule, labels }));
                }
                Err(EvalError::Unknown(cause)) => {
                    let skipped = Undecided::skipped(set, rule, &cause, &mut traces);
                    steps.push(leave_undecided(scope, skipped));
                }
                Err(
                    ref kind @ (EvalError::UnusableData(ref cause) | EvalError::Broken(ref cause)),
                ) => {
                    record_trace(&mut traces, set, rule, || {
                        RuleResult::Failed(set.error(rule, cause).cause)
                    });
                    // Prefer the rule's static error, so that a rule with several errors reports
                    // the same one on every node.
                    let error = set.error(rule, rule.problem().as_ref().unwrap_or(cause));
                    if matches!(kind, EvalError::Broken(_)) {
                        let broken = Undecided::broken(set, rule, error.clone());
                        steps.push(leave_undecided(scope, broken));
                    }
                    errors.push(error);
                }
            }
        }
    }
    steps
}
