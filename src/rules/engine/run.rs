//! Runs objects' rules in order on one node, and refuses the objects that pass their budget there.

use super::{
    error::EvalError,
    meter::Meter,
    outputs::OutputKeys,
    rule::CompiledRule,
    rule_set::RuleSet,
    scope::FeatureScope,
    trace::{RuleResult, RuleTrace},
};
use crate::{
    features::{Attributes, Features, key_pattern::KeyPattern},
    rules::{
        budget::{Allowance, Cost, Limits, OverBudget, SharedBudget},
        error::RuleError,
        holds::{self, Hold, HoldReason},
        provenance::{Input, Rank},
    },
};

/// Where to record the result of each rule, or `None` to record nothing. The traces of rules that
/// match are in rule order.
pub type Traces<'t, 'a> = Option<&'t mut Vec<RuleTrace<'a>>>;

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

/// A rule that matched, or that might have matched if it could be evaluated.
pub enum RuleStep<'a> {
    Matched(MatchedRule<'a>),
    Undecided(Box<Undecided>),
}

/// A rule or object that could not be evaluated, and the keys that it could have produced.
pub struct Undecided {
    input: Input,
    pub outputs: OutputKeys,
    reason: HoldReason,
}

impl Undecided {
    pub fn skipped<'a>(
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
            input: whole(set),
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

    /// For an object that is over its budget.
    fn refused(set: &RuleSet, error: RuleError) -> Self {
        Self {
            input: whole(set),
            outputs: set.outputs_of_refused().cloned().unwrap_or_default(),
            reason: HoldReason::BrokenRule(error),
        }
    }

    pub fn hold(self, auto_prefix: bool, rank: Rank) -> Hold {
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

fn whole(set: &RuleSet) -> Input {
    Input::Rule {
        object: set.name().into(),
        rule: String::new(),
    }
}

pub fn record_trace<'a>(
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

/// The result of running some objects, each once.
pub struct Pass<'a, 'f> {
    pub scope: FeatureScope<'f>,
    pub steps: Vec<RuleStep<'a>>,
    pub errors: Vec<RuleError>,
    /// Empty unless the caller asked for traces.
    pub traces: Vec<RuleTrace<'a>>,
    /// Limits the work of describing false terms. `None` if there are to be no traces.
    tracing: Option<Meter>,
    /// What all objects have cost so far.
    cost: Cost,
}

/// Runs `sets` in the order given. Also returns the name of each that is over its budget on this
/// node, with the reason.
///
/// Objects run in the order of their names, but draw on the budget oldest first. So a first pass
/// measures them all, and if any must be refused, another pass runs without those.
pub fn run<'a, 'f>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &'f Features,
    with_traces: bool,
) -> (Pass<'a, 'f>, Vec<(String, OverBudget)>) {
    let allowance = Limits::RULES.for_one();
    let mut pass = Pass::new(features, with_traces);
    let measure = |set| (set, Ok(pass.add(set, allowance)));
    let mut costs: Vec<(_, Result<Cost, OverBudget>)> = sets.into_iter().map(measure).collect();
    while refuse_over_budget(&mut costs) {
        pass = Pass::new(features, with_traces);
        for (set, cost) in &mut costs {
            match cost {
                Ok(cost) => *cost = pass.add(set, allowance),
                Err(why) => pass.add_refused(&set.refused(*why)),
            }
        }
    }
    let refusal = |(set, cost): (&RuleSet, Result<_, _>)| Some((set.name().into(), cost.err()?));
    (pass, costs.into_iter().filter_map(refusal).collect())
}

/// Replaces each cost that does not fit the budget with the reason. Returns whether there was one.
fn refuse_over_budget(costs: &mut [(&RuleSet, Result<Cost, OverBudget>)]) -> bool {
    let mut oldest_first = Vec::from_iter(costs);
    oldest_first.sort_by_key(|(set, _)| set.age_order());
    let (mut budget, mut has_refused) = (SharedBudget::new(Limits::RULES), false);
    for (_, cost) in oldest_first {
        if let Ok(Err(why)) = cost.map(|cost| budget.spend("", cost)) {
            (*cost, has_refused) = (Err(why), true);
        }
    }
    has_refused
}

impl<'a, 'f> Pass<'a, 'f> {
    pub fn new(features: &'f Features, with_traces: bool) -> Self {
        Self {
            scope: FeatureScope::new(features),
            steps: Vec::new(),
            errors: Vec::new(),
            traces: Vec::new(),
            tracing: with_traces.then(Meter::for_rule),
            cost: Cost::ZERO,
        }
    }

    /// Runs the rules of `set`, and returns their cost. It stops once that passes `allowance`, and
    /// the pass must then be discarded.
    pub fn add(&mut self, set: &'a RuleSet, allowance: Allowance) -> Cost {
        if let Some(why) = set.why_unknown() {
            self.leave_undecided(Undecided::unreadable(set, why));
        }
        self.add_refused(set);
        let mut cost = Cost::ZERO;
        for rule in set.rules() {
            cost = cost + self.add_rule(set, rule);
            if allowance.check(cost).is_err() {
                break;
            }
        }
        cost
    }

    /// Records the error and the hold of `set`, if it is refused.
    fn add_refused(&mut self, set: &RuleSet) {
        if let Some(error) = set.refusal().map(|why| set.refusal_error(why)) {
            self.errors.push(error.clone());
            self.leave_undecided(Undecided::refused(set, error));
        }
    }

    /// Evaluates one rule, and adds its output to the scope for later rules to read.
    fn add_rule(&mut self, set: &'a RuleSet, rule: &'a CompiledRule) -> Cost {
        let mut misses = Vec::new();
        let tracing = self.tracing.as_ref();
        let (result, cost) = rule.run(&self.scope, tracing.map(|meter| (&mut misses, meter)));
        self.cost = self.cost + cost;
        let traces = &mut tracing.is_some().then_some(&mut self.traces);
        match result {
            // Some object will be refused, so the rest of this pass only measures.
            _ if self.cost.output > Limits::RULES.total.output => {}
            Ok(None) => {
                // Even a rule that does not match creates `rule.matched`. That matters to
                // `DoesNotExist`, which is false on an absent set.
                self.scope.add_output([]);
                record_trace(traces, set, rule, || RuleResult::Unmatched(misses));
            }
            Ok(Some(output)) => {
                let labels = output.labels;
                (self.scope).add_output(labels.clone().into_iter().chain(output.vars));
                (self.steps).push(RuleStep::Matched(MatchedRule { set, rule, labels }));
            }
            Err(EvalError::Unknown(cause)) => {
                let skipped = Undecided::skipped(set, rule, &cause, traces);
                self.leave_undecided(skipped);
            }
            Err(ref kind @ (EvalError::UnusableData(ref cause) | EvalError::Broken(ref cause))) => {
                record_trace(traces, set, rule, || {
                    RuleResult::Failed(set.error(rule, cause).cause)
                });
                // Prefer the rule's static error, so that a rule with several errors reports the
                // same one on every node.
                let error = set.error(rule, rule.problem().as_ref().unwrap_or(cause));
                if matches!(kind, EvalError::Broken(_)) {
                    self.leave_undecided(Undecided::broken(set, rule, error.clone()));
                }
                self.errors.push(error);
            }
        }
        cost
    }

    fn leave_undecided(&mut self, undecided: Undecided) {
        (self.scope).mark_uncertain(undecided.outputs.matched_names());
        self.steps.push(RuleStep::Undecided(Box::new(undecided)));
    }
}
