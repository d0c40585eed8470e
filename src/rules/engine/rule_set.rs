//! The rules of one object, compiled once and then evaluated for every node.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use jiff::Timestamp;

use super::{
    meter::Meter,
    outputs::{OutputHistory, OutputKeys},
    rule::{CompiledRule, compile_outputs},
};
use crate::{
    api::nfd,
    features::key_pattern::KeyPattern,
    rules::{
        budget::{Allowance, Cost, Limits, OverBudget, SharedBudget},
        error::RuleError,
        provenance::Input,
    },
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
    /// When the object was created, which decides its turn at a budget. `None` counts as newest.
    created: Option<Timestamp>,
    /// The cost of its compiled rules. If compiling was given up, they would cost at least this.
    size: Cost,
    /// Why the object is refused. If this is set, `rules` is empty.
    refusal: Option<Arc<Refusal>>,
}

/// What is kept of an object that is over its budget.
#[derive(Debug)]
struct Refusal {
    why: OverBudget,
    /// A summary of the keys that its rules could produce.
    outputs: OutputKeys,
    /// The same with the keys of its earlier versions. It is computed when it is first needed.
    held: OnceLock<OutputKeys>,
}

impl Refusal {
    fn new(why: OverBudget, outputs: OutputKeys) -> Arc<Self> {
        let held = OnceLock::new();
        Arc::new(Self { why, outputs, held })
    }
}

impl RuleSet {
    /// Compiles `rules` as if there were no other object. This never fails: an error affects only
    /// the rule that has it, and [`Self::problems`] lists it.
    pub fn compile(name: &str, rules: &[nfd::Rule]) -> Self {
        Self::compile_within(name, rules, Limits::RULES.for_one())
    }

    /// Like [`Self::compile`], but gives up and refuses the object once it passes `allowance`.
    fn compile_within(name: &str, rules: &[nfd::Rule], allowance: Allowance) -> Self {
        let meter = Meter::new(allowance);
        let count = Cost {
            // An object without rules still has to be looked at for each node.
            rules: rules.len().max(1),
            ..Cost::ZERO
        };
        let compile = |rule| CompiledRule::compile(rule, &meter);
        let compiled = (meter.charge(count)).and_then(|()| rules.iter().map(compile).collect());
        let refusal = allowance.check(meter.cost()).err().map(|why| {
            let mut outputs = OutputKeys::default();
            for rule in rules {
                outputs.extend(&compile_outputs(rule).2);
            }
            Refusal::new(why, outputs.summary())
        });
        Self {
            name: name.into(),
            rules: compiled.unwrap_or_default(),
            why_unknown: None,
            is_missing: false,
            earlier: Arc::default(),
            created: None,
            size: meter.cost(),
            refusal,
        }
    }

    /// A placeholder for rules that [`Self::fit`] has yet to compile.
    pub fn pending(name: &str, created: Option<Timestamp>) -> Self {
        Self {
            created,
            ..Self::unknown(name, format!("{name} has not been compiled yet"))
        }
    }

    /// Gives the object its turn at `budget`. Returns what must replace it, if anything: its
    /// `written` rules, compiled, if it now fits, or a refusal if it no longer does.
    ///
    /// An object that was refused for what it costs on nodes gets another try, since that depends on
    /// the other objects' output and on what they leave.
    pub fn fit<Written: AsRef<[nfd::Rule]>>(
        &self,
        budget: &mut SharedBudget,
        namespace: &str,
        written: impl FnOnce() -> Written,
    ) -> Option<Self> {
        let allowance = budget.allowance(namespace);
        let is_compiled = self.refusal.is_none() && self.why_unknown.is_none();
        let replacement = match allowance.check(self.size) {
            Ok(()) if is_compiled => None,
            Ok(()) => {
                let compiled = Self::compile_within(&self.name, written().as_ref(), allowance);
                let created = self.created;
                Some(
                    Self {
                        created,
                        ..compiled
                    }
                    .with_history(&self.earlier),
                )
            }
            Err(why) => (self.refusal() != Some(why)).then(|| self.refused(why)),
        };
        // This fails, and takes nothing, exactly if the object is refused.
        let _ = budget.spend(namespace, replacement.as_ref().unwrap_or(self).size);
        replacement
    }

    /// Whether [`Self::fit`] has come to the same result for both.
    pub fn is_fitted_like(&self, other: &Self) -> bool {
        (self.size, self.refusal()) == (other.size, other.refusal())
    }

    /// The same object, refused. It gives nothing, and holds the keys that it could have given.
    #[must_use]
    pub fn refused(&self, why: OverBudget) -> Self {
        let mut outputs = OutputKeys::default();
        let of_refused = self.refusal.iter().map(|refusal| &refusal.outputs);
        for keys in of_refused.chain(self.rules.iter().map(|rule| &rule.outputs)) {
            outputs.extend(keys);
        }
        Self {
            rules: Arc::default(),
            earlier: Arc::new(self.history()),
            refusal: Some(Refusal::new(why, outputs.summary())),
            ..self.clone()
        }
    }

    /// Why the object is refused, if it is.
    pub fn refusal(&self) -> Option<OverBudget> {
        self.refusal.as_ref().map(|refusal| refusal.why)
    }

    /// The error that reports a refusal of this object.
    pub fn refusal_error(&self, why: OverBudget) -> RuleError {
        RuleError {
            object: self.name.clone(),
            rule: String::new(),
            cause: why.to_string(),
        }
    }

    /// Patterns for every key that a refused object, or an earlier version of it, could produce.
    pub(super) fn outputs_of_refused(&self) -> Option<&OutputKeys> {
        let refusal = self.refusal.as_ref()?;
        Some(refusal.held.get_or_init(|| {
            let mut all = refusal.outputs.clone();
            self.earlier.values().for_each(|keys| all.extend(keys));
            all.summary()
        }))
    }

    /// Sorts objects oldest first. Those of the same age must keep the order in which they run.
    pub fn age_order(&self) -> Timestamp {
        self.created.unwrap_or(Timestamp::MAX)
    }

    /// Like [`Self::pending`], for an edit of this object.
    #[must_use]
    pub fn pending_edit(&self) -> Self {
        Self::pending(&self.name, self.created).with_history(&self.history())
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
    /// [`Self::with_history`], it holds only the keys in that history.
    pub fn missing(name: &str, why: String) -> Self {
        Self {
            is_missing: true,
            ..Self::unknown(name, why)
        }
    }

    /// Every key that a missing object could produce, if its history is known.
    pub(super) fn outputs_of_missing(&self) -> Option<OutputKeys> {
        let mut all = OutputKeys::default();
        self.earlier.values().for_each(|keys| all.extend(keys));
        (self.is_missing && !self.earlier.is_empty()).then_some(all)
    }

    /// Why the rules could not be read, if this is a placeholder.
    pub fn why_unknown(&self) -> Option<&str> {
        self.why_unknown.as_deref()
    }

    /// Attaches the `history` of the object's earlier versions. If an edit breaks a rule, the rule
    /// then holds the keys that it produced before, even if the edit changed its keys or its name.
    #[must_use]
    pub fn with_history(self, history: &OutputHistory) -> Self {
        if self.why_unknown.is_some() || self.refusal.is_some() {
            return Self {
                earlier: Arc::new(history.clone()),
                refusal: (self.refusal.as_ref()).map(|it| Refusal::new(it.why, it.outputs.clone())),
                ..self
            };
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

    /// The history to pass to [`Self::with_history`] for the object's next version.
    pub fn history(&self) -> OutputHistory {
        let mut history = OutputHistory::new();
        for rule in self.rules.iter().filter(|rule| rule.problem().is_none()) {
            let outputs = history.entry(rule.name.clone()).or_default();
            outputs.extend(&rule.outputs);
        }
        for (name, earlier) in self.earlier.iter() {
            let outputs = history.entry(name.clone()).or_default();
            outputs.extend(&earlier.difference(outputs));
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
        own.extend(&earlier.map_or_else(OutputKeys::default, |it| it.difference(&own)));
        own
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The errors that do not depend on a node: a refusal, or at most one for each rule. A rule
    /// with such an error still works on nodes where evaluation does not reach the faulty part.
    pub fn problems(&self) -> impl Iterator<Item = RuleError> {
        let rules = self.rules.iter();
        let of_rules = rules.filter_map(|rule| Some(self.error(rule, &rule.problem()?)));
        of_rules.chain(self.refusal().map(|why| self.refusal_error(why)))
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

    /// Whether one of its rules reads the feature set `name`.
    pub fn reads(&self, name: &str) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.sets().any(|set| set == name))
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
