//! Rules that a worker runs itself, from `sources.custom` and `custom.d`. They give only labels.

mod syntax;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, sync::Arc};

use parking_lot::Mutex;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    budget::{Limits, SharedBudget},
    engine::{RuleResult, RuleSet, RuleTrace, evaluate_labels},
    error::RuleError,
    holds::Hold,
};
use crate::{
    api::nfd,
    features::{Attributes, Features, Origin, OriginKind, Rejection},
};

/// The name of a rule list in error messages, until [`CustomRules::named`] sets another.
const DEFAULT_NAME: &str = "sources.custom";

/// A list of worker rules. An invalid operator or operand makes the whole list fail to deserialize,
/// as does a list that is over its budget. An invalid template affects only its own rule.
#[derive(Clone, Debug)]
pub struct CustomRules {
    written: Vec<nfd::Rule>,
    problems: Vec<RuleError>,
    /// Only [`run`] keeps rules compiled, since only it knows what the other lists have taken.
    compiled: Arc<Mutex<RuleSet>>,
}

impl CustomRules {
    fn new(name: &str, written: Vec<nfd::Rule>) -> Self {
        Self {
            written,
            problems: Vec::new(),
            compiled: Arc::new(Mutex::new(RuleSet::pending(name, None))),
        }
    }

    /// The list as it runs within what is left of `budget`.
    fn fit(&self, budget: &mut SharedBudget) -> RuleSet {
        let mut compiled = self.compiled.lock();
        if let Some(replacement) = compiled.fit(budget, "", || &self.written) {
            *compiled = replacement;
        }
        compiled.clone()
    }

    /// The rules behind `rdma.capable` and `rdma.available`, which run before all others.
    pub fn built_in() -> Self {
        let test = |op: &str, value: &[&str]| nfd::Expression {
            op: op.into(),
            value: value.iter().map(|&value| value.into()).collect(),
            ..nfd::Expression::default()
        };
        let rule = |label: &str, feature: &str, elements: &[&str], test: nfd::Expression| {
            let tests = elements.iter().map(|&name| (name.into(), test.clone()));
            nfd::Rule {
                name: label.into(),
                labels: [(label.into(), "true".into())].into(),
                match_features: vec![nfd::Term {
                    feature: feature.into(),
                    match_expressions: Some(tests.collect()),
                    match_name: None,
                }],
                ..nfd::Rule::default()
            }
        };
        let (mellanox, loaded) = (test("In", &["15b3"]), test("Exists", &[]));
        let modules = ["ib_uverbs", "rdma_ucm"];
        let rules = vec![
            rule("rdma.capable", "pci.device", &["vendor"], mellanox),
            rule("rdma.available", "kernel.loadedmodule", &modules, loaded),
        ];
        Self::new("built-in", rules)
    }

    /// The uncompiled rules, with short forms expanded.
    pub fn written(&self) -> &[nfd::Rule] {
        &self.written
    }

    /// The rules that fail on every node, which are those whose template does not parse.
    pub fn problems(&self) -> impl Iterator<Item = RuleError> {
        self.problems.iter().cloned()
    }

    /// Sets the name that errors give for this list, such as the path of its file.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        let rename = |problem: &RuleError| RuleError {
            object: name.into(),
            ..problem.clone()
        };
        Self {
            problems: self.problems.iter().map(rename).collect(),
            ..Self::new(name, self.written)
        }
    }
}

impl Default for CustomRules {
    fn default() -> Self {
        Self::new(DEFAULT_NAME, Vec::new())
    }
}

impl PartialEq for CustomRules {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl Eq for CustomRules {}

impl<'de> Deserialize<'de> for CustomRules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Vec::<syntax::CustomRule>::deserialize(deserializer)?;
        let written: Vec<_> = written.into_iter().map(Into::into).collect();
        let compiled = RuleSet::compile(DEFAULT_NAME, &written);
        let refusal = compiled.refusal().map(|why| compiled.refusal_error(why));
        if let Some(error) = refusal.or_else(|| compiled.bad_expression()) {
            return Err(de::Error::custom(error.within_object()));
        }
        Ok(Self {
            problems: compiled.problems().collect(),
            ..Self::new(DEFAULT_NAME, written)
        })
    }
}

impl Serialize for CustomRules {
    /// Writes the rules with short forms expanded.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.written.serialize(serializer)
    }
}

impl JsonSchema for CustomRules {
    fn schema_name() -> Cow<'static, str> {
        "CustomRules".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<syntax::CustomRule>::json_schema(generator)
    }
}

/// The output of a worker's rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CustomOutput {
    /// Keys are as written. `@` values are resolved; a label whose attribute is missing is left out.
    pub labels: Attributes,
    pub errors: Vec<RuleError>,
    /// One hold for each rule that is skipped or broken.
    pub holds: Vec<Hold>,
    /// Each label that a rule asks for, or would if it matched. Those of matching rules are in rule
    /// order.
    pub origins: Vec<Origin>,
}

/// Runs `lists` in the order given, as one sequence of rules. They draw on the budget in that order.
pub fn run<'a>(
    lists: impl IntoIterator<Item = &'a CustomRules>,
    features: &Features,
) -> CustomOutput {
    let mut budget = SharedBudget::new(Limits::RULES);
    let sets: Vec<_> = lists.into_iter().map(|it| it.fit(&mut budget)).collect();
    let mut traces = Vec::new();
    let evaluation = evaluate_labels(&sets, features, Some(&mut traces));
    CustomOutput {
        origins: traces
            .iter()
            .flat_map(|trace| origins(trace, &evaluation.labels))
            .collect(),
        labels: evaluation.labels,
        errors: evaluation.errors,
        holds: evaluation.holds,
    }
}

fn origins(RuleTrace { set, rule, result }: &RuleTrace<'_>, given: &Attributes) -> Vec<Origin> {
    let source = OriginKind::WorkerRule.named(&format!("\"{}\" ({})", rule.name, set.name()));
    let labels = match result {
        RuleResult::Matched(labels) => labels,
        _ => &rule.labels.fixed,
    };
    let origin = |(key, written): (&String, &String)| {
        let resolved = given.get(key).filter(|_| written.starts_with('@'));
        let unresolved = || {
            let reason = "an @ value names an attribute that the node does not have";
            (!given.contains_key(key)).then(|| Rejection::dropped(reason))
        };
        Origin {
            source: source.clone(),
            key: key.clone(),
            value: Some(resolved.unwrap_or(written).clone()),
            rejection: result.rejection().or_else(unresolved),
        }
    };
    labels.iter().map(origin).collect()
}
