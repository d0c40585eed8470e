//! One compiled rule, and its evaluation on one node.

use super::{
    error::EvalError,
    meter::{Exhausted, Meter},
    outputs::OutputKeys,
    scope::{FeatureScope, SetId, split_reference},
    templated_map::TemplatedMap,
    term::{CompiledTerm, FailedTerm, TermError},
};
use crate::{
    api::nfd::{self, Taint},
    features::{Attributes, key_pattern::KeyPattern},
    gocompat::template::{Data, Template},
    memo::Memo,
    rules::budget::Cost,
};

/// Roughly the memory that a label or a var takes in addition to its text.
const PAIR_BYTES: usize = 128;

/// Roughly the memory of a rule without terms, of one term, and of one expression.
const RULE_BYTES: usize = 2048;
const TERM_BYTES: usize = 1536;
const EXPRESSION_BYTES: usize = 512;
/// A compiled rule has up to this many copies of the text of a key or an operand.
const TEXT_COPIES: usize = 3;

/// Testing this many devices takes longer than looking up an earlier result.
const MANY_INSTANCES: usize = 10;

/// Where to record the terms that were false, and the meter that limits the work of describing
/// them. `None` records nothing.
pub type Misses<'a> = Option<(&'a mut Vec<FailedTerm>, &'a Meter)>;
/// A rule's output if it matched, and `None` if it did not.
type MatchResult = Result<Option<RuleOutput>, EvalError>;
type ResultMemo = Memo<Vec<Option<SetId>>, (MatchResult, Cost)>;

/// A rule whose expressions and templates are compiled.
#[derive(Debug)]
pub struct CompiledRule {
    pub name: String,
    pub labels: TemplatedMap,
    vars: TemplatedMap,
    pub annotations: Attributes,
    pub resources: Attributes,
    pub taints: Vec<Taint>,
    /// Every key that the rule can produce.
    pub outputs: OutputKeys,
    match_any: Vec<Vec<CompiledTerm>>,
    match_features: Vec<CompiledTerm>,
    /// Earlier results, keyed by the sets that the rule's terms read. It is used only where the rule
    /// is slow to evaluate.
    memo: ResultMemo,
}

/// The labels and vars of a rule that matched, both static and printed by its templates.
#[derive(Clone, Debug, Default)]
pub struct RuleOutput {
    pub labels: Attributes,
    pub vars: Attributes,
}

impl CompiledRule {
    /// Compiles a rule, unless `meter` is exhausted first.
    pub fn compile(written: &nfd::Rule, meter: &Meter) -> Result<Self, Exhausted> {
        meter.allocate(estimate_compiled_bytes(written))?;
        let terms = |all: &[nfd::Term]| -> Vec<_> {
            all.iter()
                .map(|it| CompiledTerm::compile(it, meter))
                .collect()
        };
        let alternatives = written.match_any.iter();
        let (labels, vars, outputs) = compile_outputs(written);
        let rule = Self {
            name: written.name.clone(),
            outputs,
            labels,
            vars,
            annotations: written.annotations.clone(),
            resources: written.extended_resources.clone(),
            taints: written.taints.clone(),
            match_any: alternatives.map(|one| terms(&one.match_features)).collect(),
            match_features: terms(&written.match_features),
            memo: Memo::default(),
        };
        // A regular expression may have exhausted the meter.
        meter.allocate(0).map(|()| rule)
    }

    fn terms(&self) -> impl Iterator<Item = &CompiledTerm> {
        self.match_any.iter().flatten().chain(&self.match_features)
    }

    /// The names of the sets that its terms and its `@` values read.
    pub fn sets(&self) -> impl Iterator<Item = &str> {
        let values = self.labels.fixed.values().chain(self.resources.values());
        let looked_up = values.filter_map(|value| Some(split_reference(value)?.0));
        self.terms().map(|term| term.set.as_str()).chain(looked_up)
    }

    fn is_templated(&self) -> bool {
        self.labels.has_template() || self.vars.has_template()
    }

    /// The first invalid operator or operand.
    pub fn bad_expression(&self) -> Option<TermError<'_>> {
        self.terms().find_map(CompiledTerm::problem)
    }

    /// The first error that does not depend on a node: in an expression, or else in a template.
    pub fn problem(&self) -> Option<String> {
        let expression = self.bad_expression().map(|error| error.to_string());
        expression
            .or_else(|| self.labels.problem())
            .or_else(|| self.vars.problem())
    }

    /// Evaluates the rule, or returns the memoised result. The cost is the same either way. The memo
    /// has no false terms, so it is bypassed when the caller asks for `misses`.
    pub fn run(&self, scope: &FeatureScope<'_>, misses: Misses<'_>) -> (MatchResult, Cost) {
        let evaluate = |misses| {
            let meter = Meter::for_rule();
            (self.evaluate(scope, misses, &meter), meter.cost())
        };
        let is_memoised = misses.is_none() && self.is_slow_on(scope);
        let sets = self.terms().map(|term| scope.set_id(&term.set));
        let Some(Ok(sets)) = is_memoised.then(|| sets.collect::<Result<Vec<_>, _>>()) else {
            return evaluate(misses);
        };
        self.memo.get(&sets).unwrap_or_else(|| {
            let result = evaluate(None);
            let bytes = size_of_val(sets.as_slice()) + heap_bytes(&result.0);
            self.memo.insert(sets, &result, bytes);
            result
        })
    }

    fn is_slow_on(&self, scope: &FeatureScope<'_>) -> bool {
        let is_slow = |term: &CompiledTerm| {
            term.scans_all_names() || scope.instance_count(&term.set) >= MANY_INSTANCES
        };
        self.is_templated() || self.terms().any(is_slow)
    }

    fn evaluate(
        &self,
        scope: &FeatureScope<'_>,
        mut misses: Misses<'_>,
        meter: &Meter,
    ) -> MatchResult {
        let templated = self.is_templated();
        let mut output = RuleOutput::default();
        let mut template_error = None;
        let mut attempt = |terms: &[CompiledTerm], misses: Misses<'_>| {
            meter.work(1)?;
            meter.drop_matched();
            let mut data = templated.then(Data::new);
            if !self.all_match(terms, scope, data.as_mut(), misses, meter)? {
                return Ok::<_, EvalError>(false);
            }
            let Some(data) = data else { return Ok(true) };
            if template_error.is_none() {
                // A template's error is reported only if the rest of the rule matches too.
                let labels = self.labels.render_into(&data, &mut output.labels, meter);
                template_error = (labels
                    .and_then(|()| self.vars.render_into(&data, &mut output.vars, meter)))
                .err();
            }
            Ok(true)
        };

        let mut matched = self.match_any.is_empty();
        for alternative in &self.match_any {
            let misses = misses.as_mut().map(|(found, meter)| (&mut **found, *meter));
            matched |= attempt(alternative, misses)?;
            if matched && !templated {
                break;
            }
        }
        if !matched {
            return Ok(None);
        }
        // One alternative matched, so the false terms of the others are irrelevant.
        if let Some((misses, _)) = &mut misses {
            misses.clear();
        }
        if !self.match_features.is_empty() && !attempt(&self.match_features, misses)? {
            return Ok(None);
        }
        if let Some(error) = template_error {
            return Err(error);
        }
        let fixed = [
            &self.labels.fixed,
            &self.vars.fixed,
            &self.annotations,
            &self.resources,
        ];
        for (key, value) in fixed.into_iter().flatten() {
            meter.give(key, value)?;
        }
        for taint in &self.taints {
            meter.give(&taint.key, &taint.value)?;
        }
        output.labels.extend(self.labels.fixed.clone());
        output.vars.extend(self.vars.fixed.clone());
        Ok(Some(output))
    }

    /// Whether all `terms` are true. Stops at the first false one, and adds what matched to `data`.
    fn all_match(
        &self,
        terms: &[CompiledTerm],
        scope: &FeatureScope<'_>,
        mut data: Option<&mut Data>,
        misses: Misses<'_>,
        meter: &Meter,
    ) -> Result<bool, EvalError> {
        for term in terms {
            let set = scope.read(term, meter)?;
            let set = set.as_deref();
            let matches = set.map_or(Ok(false), |set| {
                let items = data.as_deref_mut().map(|data| {
                    let (domain, feature) = term.feature.split_once('.').unwrap_or((&term.set, ""));
                    let domain = data.entry(domain.into()).or_default();
                    domain.entry(feature.into()).or_default()
                });
                term.matches(set, items, meter)
            });
            if !matches.map_err(|error| self.classify(&error))? {
                if let Some((misses, meter)) = misses {
                    misses.extend(term.failures(set, meter));
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Classifies a term's error. If all of the rule's expressions are valid, the node's data must
    /// have caused it.
    fn classify(&self, error: &TermError<'_>) -> EvalError {
        match self.bad_expression() {
            Some(_) => EvalError::Broken(error.to_string()),
            None => EvalError::UnusableData(error.to_string()),
        }
    }
}

/// Compiles the labels and the vars of a rule, and finds every key that it can produce.
pub fn compile_outputs(written: &nfd::Rule) -> (TemplatedMap, TemplatedMap, OutputKeys) {
    let labels = TemplatedMap::compile("labelsTemplate", &written.labels_template, &written.labels);
    let vars = TemplatedMap::compile("varsTemplate", &written.vars_template, &written.vars);
    let keys = |map: &Attributes| map.keys().map(KeyPattern::new).collect();
    let outputs = OutputKeys {
        labels: labels.keys(),
        annotations: keys(&written.annotations),
        resources: keys(&written.extended_resources),
        taints: written.taints.iter().map(taint_pattern).collect(),
        vars: vars.keys(),
        was_renamed: false,
    };
    (labels, vars, outputs)
}

/// Estimates the memory of a compiled rule, without its regular expressions.
fn estimate_compiled_bytes(rule: &nfd::Rule) -> usize {
    let text = |bytes| PAIR_BYTES + TEXT_COPIES * bytes;
    let maps = [
        &rule.labels,
        &rule.vars,
        &rule.annotations,
        &rule.extended_resources,
    ];
    let items = (maps.into_iter().flatten()).map(|(key, value)| text(key.len() + value.len()));
    let taints = rule.taints.iter().map(|it| text(it.to_string().len()));
    let terms = written_terms(rule).map(|term| {
        let names = term.match_expressions.iter().flatten();
        TERM_BYTES + text(term.feature.len() + names.map(|(name, _)| name.len()).sum::<usize>())
    });
    let tests = expressions(rule).map(|test| {
        let operands: usize = test.value.iter().map(|it| text(it.len())).sum();
        EXPRESSION_BYTES + TEXT_COPIES * (test.op.len() + test.r#type.len()) + operands
    });
    let templates = [&rule.labels_template, &rule.vars_template]
        .map(|it| Template::estimate_compiled_bytes(it));
    let parts = items
        .chain(taints)
        .chain(terms)
        .chain(tests)
        .chain(templates);
    RULE_BYTES + text(rule.name.len()) + PAIR_BYTES * rule.match_any.len() + parts.sum::<usize>()
}

fn written_terms(rule: &nfd::Rule) -> impl Iterator<Item = &nfd::Term> {
    let alternatives = rule.match_any.iter().flat_map(|one| &one.match_features);
    alternatives.chain(&rule.match_features)
}

/// The pattern for the key that `taint` has on a Node. If its effect is misspelt, the intended
/// effect is unknown, so the pattern matches every effect.
pub fn taint_pattern(taint: &Taint) -> KeyPattern {
    if taint.known_effect().is_some() {
        KeyPattern::new(taint.identity())
    } else {
        KeyPattern::starting_with(&format!("{}:", taint.key))
    }
}

/// Every expression in an uncompiled rule.
pub fn expressions(rule: &nfd::Rule) -> impl Iterator<Item = &nfd::Expression> {
    written_terms(rule).flat_map(|term| {
        let named = term.match_expressions.iter().flatten();
        named.map(|(_, test)| test).chain(&term.match_name)
    })
}

/// Estimates the heap memory that a memoised result takes.
fn heap_bytes(result: &MatchResult) -> usize {
    match result {
        Ok(None) => 0,
        Ok(Some(output)) => (output.labels.iter().chain(&output.vars))
            .map(|(key, value)| PAIR_BYTES + key.len() + value.len())
            .sum(),
        Err(EvalError::UnusableData(why) | EvalError::Broken(why) | EvalError::Unknown(why)) => {
            why.len()
        }
    }
}
