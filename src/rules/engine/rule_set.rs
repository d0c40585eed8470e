//! The rules of one object, compiled once and then evaluated for every node.

use std::{collections::BTreeSet, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{
    outputs::{OutputHistory, OutputKeys},
    rule::CompiledRule,
};
use crate::{
    api::nfd,
    features::key_pattern::KeyPattern,
    rules::{error::RuleError, provenance::Input},
    text,
};

/// Errors quote users' text, and end up in Events, whose notes hold 1,024 bytes.
const MAX_CAUSE_BYTES: usize = 600;
const MAX_NAME_BYTES: usize = 120;

/// The compiled rules of one NodeFeatureRule, NodeFeatureGroup or file. Clones share them.
#[derive(Clone, Debug)]
pub struct RuleSet {
    name: String,
    rules: Arc<[CompiledRule]>,
    /// Why the object's rules could not be read. If this is set, `rules` is empty.
    why_unknown: Option<String>,
    /// The object has disappeared, so `earlier` includes the outputs of its last version.
    is_missing: bool,
    /// The keys that earlier versions of each rule could produce.
    earlier: Arc<OutputHistory>,
}

impl RuleSet {
    /// Compiles `rules`. This never fails: an error affects only the rule that has it, and
    /// [`Self::problems`] lists it.
    pub fn compile(name: &str, rules: &[nfd::Rule]) -> Self {
        Self::new(
            name,
            rules.iter().map(|rule| CompiledRule::compile(rule, None)),
        )
    }

    fn new(name: &str, rules: impl Iterator<Item = CompiledRule>) -> Self {
        Self {
            name: name.into(),
            rules: rules.collect(),
            why_unknown: None,
            is_missing: false,
            earlier: Arc::default(),
        }
    }

    /// A placeholder for rules that could not be read. Evaluating it puts a hold on every key,
    /// since the rules could have produced any.
    pub fn unknown(name: &str, why: String) -> Self {
        Self {
            why_unknown: Some(why),
            ..Self::compile(name, &[])
        }
    }

    /// Like [`Self::unknown`], for an object that has disappeared. If it is given a history with
    /// [`Self::after`], it holds only the keys in that history.
    pub fn missing(name: &str, why: String) -> Self {
        Self {
            is_missing: true,
            ..Self::unknown(name, why)
        }
    }

    /// Every key that a missing object could produce, if its history is known.
    pub(super) fn outputs_of_missing(&self) -> Option<OutputKeys> {
        let known = self.earlier.values().filter(|_| self.is_missing).cloned();
        known.reduce(|all, outputs| all.union(&outputs))
    }

    /// Why the rules could not be read, if this is a placeholder.
    pub fn why_unknown(&self) -> Option<&str> {
        self.why_unknown.as_deref()
    }

    /// Attaches the `history` of the object's earlier versions. If an edit breaks a rule, the rule
    /// then holds the keys that it produced before, even if the edit changed its keys or its name.
    #[must_use]
    pub fn after(self, history: &OutputHistory) -> Self {
        if self.why_unknown.is_some() {
            let earlier = Arc::new(history.clone());
            return Self { earlier, ..self };
        }
        let names: BTreeSet<_> = self.rules.iter().map(|rule| &rule.name).collect();
        let mut gone = (history.iter()).filter(|(name, _)| !names.contains(name));
        let predecessor = |&name: &&String| {
            // A rule with a new name is assumed to be a rename of one that the same edit removed.
            let outputs = history.get(name).cloned().or_else(|| {
                Some(OutputKeys {
                    was_renamed: true,
                    ..gone.next()?.1.clone()
                })
            });
            Some((name.clone(), outputs?))
        };
        Self {
            earlier: Arc::new(names.iter().filter_map(predecessor).collect()),
            ..self
        }
    }

    /// The history to pass to [`Self::after`] for the object's next version.
    pub fn history(&self) -> OutputHistory {
        let mut history = OutputHistory::new();
        for rule in self.rules.iter().filter(|rule| rule.problem().is_none()) {
            let outputs = history.entry(rule.name.clone()).or_default();
            *outputs = outputs.union(&rule.outputs);
        }
        for (name, earlier) in self.earlier.iter() {
            let outputs = history.entry(name.clone()).or_default();
            *outputs = outputs.union(&earlier.difference(outputs));
        }
        history
    }

    /// The keys that earlier versions of `rule` could produce, and this version cannot.
    pub(super) fn former_outputs(&self, rule: &CompiledRule) -> OutputKeys {
        let earlier = self.earlier.get(&rule.name);
        earlier.map_or_else(OutputKeys::default, |it| it.difference(&rule.outputs))
    }

    /// Every key that the broken `rule` may have produced, in this version or an earlier one.
    pub(super) fn outputs_of_broken(&self, rule: &CompiledRule) -> OutputKeys {
        let mut own = rule.outputs.clone();
        let earlier = self.earlier.get(&rule.name);
        // A template that does not compile could print any label, as far as its text shows. But it
        // has never printed one, so the rule's earlier versions are the better evidence.
        if rule.labels.problem().is_some() && earlier.is_some_and(|it| !it.was_renamed) {
            own.labels.remove(&KeyPattern::any());
        }
        own.union(&earlier.map_or_else(OutputKeys::default, |it| it.difference(&own)))
    }

    /// Like [`Self::compile`], for a dry run. Once `cancel` is cancelled, evaluation stops within
    /// one term or one template render, and its results must be discarded.
    pub fn compile_on_leash(name: &str, rules: &[nfd::Rule], cancel: &CancellationToken) -> Self {
        let rules = rules.iter().take_while(|_| !cancel.is_cancelled());
        Self::new(
            name,
            rules.map(|rule| CompiledRule::compile(rule, Some(cancel))),
        )
    }

    /// Like [`Self::compile`], for the rules of a NodeFeatureGroup. See [`super::membership`].
    pub fn compile_group(name: &str, rules: &[nfd::GroupRule]) -> Self {
        let widen = |rule: nfd::GroupRule| nfd::Rule {
            name: rule.name,
            vars: rule.vars,
            vars_template: rule.vars_template,
            match_features: rule.match_features,
            match_any: rule.match_any,
            ..nfd::Rule::default()
        };
        Self::compile(name, &rules.iter().cloned().map(widen).collect::<Vec<_>>())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same rules under another name.
    #[must_use]
    pub fn renamed(self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    /// The errors that do not depend on a node, at most one for each rule. A rule with such an
    /// error still works on nodes where evaluation does not reach the faulty part.
    pub fn problems(&self) -> impl Iterator<Item = RuleError> {
        let rules = self.rules.iter();
        rules.filter_map(|rule| Some(self.error(rule, &rule.problem()?)))
    }

    /// The first of [`Self::problems`] that is in an operator or operand, not in a template.
    pub fn bad_expression(&self) -> Option<RuleError> {
        let mut rules = self.rules.iter();
        rules.find_map(|rule| Some(self.error(rule, &rule.bad_expression()?.to_string())))
    }

    /// The name of each feature set that a rule reads, with a [`RuleError`] that identifies the
    /// rule. The error's `cause` is empty, for the caller to fill in.
    pub fn sets(&self) -> impl Iterator<Item = (&str, RuleError)> {
        let rules = self.rules.iter();
        rules.flat_map(|rule| rule.sets().map(|set| (set, self.error(rule, ""))))
    }

    pub(super) fn input(&self, rule: &CompiledRule) -> Input {
        let RuleError { object, rule, .. } = self.error(rule, "");
        Input::Rule { object, rule }
    }

    /// The input that earlier provenance may name for the keys of `rule`. If the rule was renamed,
    /// that can be any rule of this object.
    pub(super) fn recorded_input(&self, rule: &CompiledRule) -> Input {
        match self.earlier.get(&rule.name) {
            Some(earlier) if earlier.was_renamed => self.input(rule).whole(),
            _ => self.input(rule),
        }
    }

    pub(super) fn rules(&self) -> &[CompiledRule] {
        &self.rules
    }

    pub(super) fn error(&self, rule: &CompiledRule, cause: &str) -> RuleError {
        RuleError {
            object: self.name.clone(),
            rule: text::showable(&rule.name, MAX_NAME_BYTES),
            cause: text::showable(cause, MAX_CAUSE_BYTES),
        }
    }
}
