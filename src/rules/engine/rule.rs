//! One compiled rule, and its evaluation on one node.

use tokio_util::sync::CancellationToken;

use super::{
    error::EvalError,
    outputs::OutputKeys,
    scope::{FeatureScope, SetId, split_reference},
    templated_map::TemplatedMap,
    term::{CompiledTerm, FailedTerm, TermError},
};
use crate::{
    api::nfd::{self, Taint},
    features::{Attributes, key_pattern::KeyPattern},
    gocompat::template::Data,
    memo::Memo,
};

/// Roughly the memory that a label or a var takes in addition to its text.
const PAIR_BYTES: usize = 128;

/// Where to record the terms that were false, or `None` to record nothing.
pub type Misses<'a> = Option<&'a mut Vec<FailedTerm>>;
/// A rule's output if it matched, and `None` if it did not.
type MatchResult = Result<Option<RuleOutput>, EvalError>;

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
    /// Earlier results, keyed by the sets that the rule's terms read. Only rules that are slow to
    /// evaluate have a memo.
    memo: Option<Memo<Vec<Option<SetId>>, MatchResult>>,
    /// Once this is cancelled, the rule fails at its next term.
    cancel: Option<CancellationToken>,
}

/// The labels and vars of a rule that matched, both static and printed by its templates.
#[derive(Clone, Debug, Default)]
pub struct RuleOutput {
    pub labels: Attributes,
    pub vars: Attributes,
}

impl CompiledRule {
    pub fn compile(written: &nfd::Rule, cancel: Option<&CancellationToken>) -> Self {
        let terms = |terms: &[nfd::Term]| terms.iter().map(CompiledTerm::compile).collect();
        let alternatives = written.match_any.iter();
        let labels =
            TemplatedMap::compile("labelsTemplate", &written.labels_template, &written.labels);
        let vars = TemplatedMap::compile("varsTemplate", &written.vars_template, &written.vars);
        let keys = |map: &Attributes| map.keys().map(KeyPattern::new).collect();
        let mut rule = Self {
            name: written.name.clone(),
            outputs: OutputKeys {
                labels: labels.keys(),
                annotations: keys(&written.annotations),
                resources: keys(&written.extended_resources),
                taints: written.taints.iter().map(taint_pattern).collect(),
                vars: vars.keys(),
                was_renamed: false,
            },
            labels,
            vars,
            annotations: written.annotations.clone(),
            resources: written.extended_resources.clone(),
            taints: written.taints.clone(),
            match_any: alternatives.map(|one| terms(&one.match_features)).collect(),
            match_features: terms(&written.match_features),
            memo: None,
            cancel: cancel.cloned(),
        };
        if rule.is_templated() || rule.terms().any(CompiledTerm::scans_all_names) {
            rule.memo = Some(Memo::default());
        }
        rule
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

    /// Evaluates the rule, or returns the memoised result. The memo has no false terms, so it is
    /// bypassed when the caller asks for `misses`.
    pub fn run(&self, scope: &FeatureScope<'_>, misses: Misses<'_>) -> MatchResult {
        let memo_and_key = (self.memo.as_ref().filter(|_| misses.is_none())).and_then(|memo| {
            let sets = self.terms().map(|term| scope.set_id(&term.set));
            Some((memo, sets.collect::<Result<Vec<_>, _>>().ok()?))
        });
        let Some((memo, sets)) = memo_and_key else {
            return self.evaluate(scope, misses);
        };
        memo.get(&sets).unwrap_or_else(|| {
            let result = self.evaluate(scope, None);
            let bytes = size_of_val(sets.as_slice()) + heap_bytes(&result);
            memo.insert(sets, &result, bytes);
            result
        })
    }

    fn evaluate(&self, scope: &FeatureScope<'_>, mut misses: Misses<'_>) -> MatchResult {
        let templated = self.is_templated();
        let mut output = RuleOutput::default();
        let mut template_error = None;
        let mut attempt = |terms: &[CompiledTerm], misses: Misses<'_>| {
            let mut data = templated.then(Data::new);
            if !self.all_match(terms, scope, data.as_mut(), misses)? {
                return Ok(false);
            }
            let Some(data) = data else { return Ok(true) };
            if template_error.is_none() {
                // A template's error is reported only if the rest of the rule matches too.
                let labels = self.labels.render_into(&data, &mut output.labels);
                template_error =
                    (labels.and_then(|()| self.vars.render_into(&data, &mut output.vars))).err();
            }
            Ok(true)
        };

        let mut matched = self.match_any.is_empty();
        for alternative in &self.match_any {
            matched |= attempt(alternative, misses.as_deref_mut())?;
            if matched && !templated {
                break;
            }
        }
        if !matched {
            return Ok(None);
        }
        // One alternative matched, so the false terms of the others are irrelevant.
        if let Some(misses) = &mut misses {
            misses.clear();
        }
        if !self.match_features.is_empty() && !attempt(&self.match_features, misses)? {
            return Ok(None);
        }
        if let Some(error) = template_error {
            return Err(error);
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
    ) -> Result<bool, EvalError> {
        self.check_cancelled()?;
        for term in terms {
            self.check_cancelled()?;
            let set = scope
                .read(&term.set, |it| term.may_read(it))
                .map_err(EvalError::Unknown)?;
            let matches = set.map_or(Ok(false), |set| {
                let items = data.as_deref_mut().map(|data| {
                    let (domain, feature) = term.feature.split_once('.').unwrap_or((&term.set, ""));
                    let domain = data.entry(domain.into()).or_default();
                    domain.entry(feature.into()).or_default()
                });
                term.matches(set, items)
            });
            if !matches.map_err(|error| self.classify(&error))? {
                if let Some(misses) = misses {
                    misses.extend(term.failures(set));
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

    fn check_cancelled(&self) -> Result<(), EvalError> {
        match &self.cancel {
            Some(cancel) if cancel.is_cancelled() => {
                Err(EvalError::Broken("the evaluation was cancelled".into()))
            }
            _ => Ok(()),
        }
    }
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
    let alternatives = rule.match_any.iter().flat_map(|one| &one.match_features);
    alternatives.chain(&rule.match_features).flat_map(|term| {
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
