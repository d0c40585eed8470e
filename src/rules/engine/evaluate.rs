//! Runs rules in order for one node, and gathers what they give.

use super::{
    outputs::Outputs,
    rule::Rule,
    rule_set::{RuleError, RuleSet},
    scope::{Scope, resolve},
    stop::Stop,
    trace::{End, Trace},
};
use crate::{
    api::nfd::Taint,
    features::{Attributes, Features, key_pattern::KeyPattern, names},
    rules::{
        holds::{self, Hold, HoldReason},
        provenance::{Input, Rank},
    },
};

/// Where to note what became of each rule, if anyone wants to know. Rules that match are in order.
pub type Traces<'t, 'a> = Option<&'t mut Vec<Trace<'a>>>;

/// What rules give one node. Nothing is filtered yet, and `@` values are as written.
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
    /// For each rule whose output nobody can tell. Ranks count the rules that matched.
    pub holds: Vec<Hold>,
}

/// A rule whose output counts.
pub struct Matched<'a> {
    pub set: &'a RuleSet,
    pub rule: &'a Rule,
    /// As written or printed.
    pub labels: Attributes,
}

impl Matched<'_> {
    pub fn input(&self) -> Input {
        self.set.input(self.rule)
    }

    /// The keys that earlier versions of the rule could give, and this one cannot.
    pub fn former_outputs(&self) -> Outputs {
        self.set.former_outputs(self.rule)
    }
}

/// Runs `sets` in the order given. Later output wins. Also returns the rules that it came from.
///
/// With `auto_prefix`, keys of labels, annotations and resources that have no namespace get one.
pub fn evaluate<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    auto_prefix: bool,
    traces: Traces<'_, 'a>,
) -> (Evaluation, Vec<Matched<'a>>) {
    let (mut evaluation, matches) = find_matches(sets, features, auto_prefix, traces);
    let qualify = |map| qualify(map, auto_prefix);
    for Matched { rule, labels, .. } in &matches {
        evaluation.labels.extend(qualify(labels));
        evaluation.annotations.extend(qualify(&rule.annotations));
        evaluation.resources.extend(qualify(&rule.resources));
        evaluation.taints.extend_from_slice(&rule.taints);
    }
    (evaluation, matches)
}

/// As [`evaluate`], for labels alone: keys stay as written, and `@` values are resolved. One that
/// stands for nothing costs only that label, and is listed as an error of its rule.
pub fn evaluate_labels<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    traces: Traces<'_, 'a>,
) -> Evaluation {
    let (mut evaluation, matches) = find_matches(sets, features, false, traces);
    for Matched { set, rule, labels } in matches {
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

/// An evaluation that has no output yet, and the rules whose output counts.
fn find_matches<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    auto_prefix: bool,
    mut traces: Traces<'_, 'a>,
) -> (Evaluation, Vec<Matched<'a>>) {
    let mut scope = Scope::new(features);
    let mut evaluation = Evaluation::default();
    let mut matches = Vec::new();
    let errors = &mut evaluation.errors;
    for step in run(sets, &mut scope, errors, traces.as_deref_mut()) {
        let undecided = match step {
            Step::Undecided(undecided) => *undecided,
            Step::Matched(hit) => {
                let Matched { set, rule, labels } = &hit;
                // `@` values are looked up after the last rule, so this cannot be told sooner.
                let mut values = labels.values().chain(rule.resources.values());
                let Some(cause) = values.find_map(|value| scope.blocks(value)) else {
                    note(&mut traces, set, rule, || End::Matched(labels.clone()));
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

fn note<'a>(
    traces: &mut Traces<'_, 'a>,
    set: &'a RuleSet,
    rule: &'a Rule,
    end: impl FnOnce() -> End,
) {
    if let Some(traces) = traces {
        let end = end();
        traces.push(Trace { set, rule, end });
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
    /// No rule matched, but one is skipped or broken: the node should stay in, or out, as it is.
    Unknown,
}

/// What a group's rules say of one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub verdict: GroupMatch,
    pub errors: Vec<RuleError>,
}

/// A node belongs to a group if any of its rules matches, even one meant only to set vars.
pub fn membership(group: &RuleSet, features: &Features) -> Membership {
    let mut errors = Vec::new();
    let steps = run([group], &mut Scope::new(features), &mut errors, None);
    let verdict = if steps.iter().any(|step| matches!(step, Step::Matched(_))) {
        GroupMatch::Yes
    } else if steps.is_empty() {
        GroupMatch::No
    } else {
        GroupMatch::Unknown
    };
    Membership { verdict, errors }
}

/// A rule that gives something, or might.
enum Step<'a> {
    Matched(Matched<'a>),
    Undecided(Box<Undecided>),
}

/// Rules whose output nobody can tell, and what they could have given.
struct Undecided {
    input: Input,
    outputs: Outputs,
    reason: HoldReason,
}

impl Undecided {
    fn skipped<'a>(
        set: &'a RuleSet,
        rule: &'a Rule,
        cause: &str,
        traces: &mut Traces<'_, 'a>,
    ) -> Self {
        let error = set.error(rule, cause);
        note(traces, set, rule, || End::Skipped(error.cause.clone()));
        Self {
            input: set.giver(rule),
            outputs: rule.outputs.clone(),
            reason: HoldReason::SkippedRule(error),
        }
    }

    /// The edit that broke the rule may have changed its keys or its name as well.
    fn broken(set: &RuleSet, rule: &Rule, error: RuleError) -> Self {
        Self {
            input: set.giver(rule),
            outputs: set.outputs_of_broken(rule),
            reason: HoldReason::BrokenRule(error),
        }
    }

    fn unread(set: &RuleSet, why: &str) -> Self {
        let any = || [KeyPattern::any()].into();
        Self {
            input: Input::Rule {
                object: set.name().into(),
                rule: String::new(),
            },
            outputs: set.outputs_of_missing().unwrap_or_else(|| Outputs {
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

fn run<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    scope: &mut Scope<'_>,
    errors: &mut Vec<RuleError>,
    mut traces: Traces<'_, 'a>,
) -> Vec<Step<'a>> {
    let mut steps = Vec::new();
    let leave_undecided = |scope: &mut Scope<'_>, undecided: Undecided| {
        scope.doubt(undecided.outputs.matched_names());
        Step::Undecided(Box::new(undecided))
    };
    for set in sets {
        if let Some(why) = set.why_unknown() {
            steps.push(leave_undecided(scope, Undecided::unread(set, why)));
        }
        for rule in set.rules() {
            let mut misses = Vec::new();
            match rule.run(scope, traces.is_some().then_some(&mut misses)) {
                Ok(None) => {
                    // Even a miss brings the set into being, which `DoesNotExist` can tell.
                    scope.give([]);
                    note(&mut traces, set, rule, || End::Missed(misses));
                }
                Ok(Some(output)) => {
                    let labels = output.labels;
                    scope.give(labels.clone().into_iter().chain(output.vars));
                    steps.push(Step::Matched(Matched { set, rule, labels }));
                }
                Err(Stop::Unknown(cause)) => {
                    let skipped = Undecided::skipped(set, rule, &cause, &mut traces);
                    steps.push(leave_undecided(scope, skipped));
                }
                Err(ref stop @ (Stop::UnusableData(ref cause) | Stop::Broken(ref cause))) => {
                    note(&mut traces, set, rule, || {
                        End::Failed(set.error(rule, cause).cause)
                    });
                    // A rule with several mistakes is still reported once, the same on every node.
                    let error = set.error(rule, rule.problem().as_ref().unwrap_or(cause));
                    if matches!(stop, Stop::Broken(_)) {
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
