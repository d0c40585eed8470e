mod budgets;
mod evaluation;
mod matching;
mod memo;
mod model;
mod operators;
mod samples;
mod templates;

use super::{evaluate::Evaluation, scope::ResolveError, *};
use crate::{
    api::nfd,
    features::{Attributes, Features, FeaturesSpec},
    rules::{
        budget::{Limits, SharedBudget},
        filter::ItemKind,
        holds::{Hold, HoldReason},
    },
};

/// A node with a set of each kind, an empty list, and a set of all kinds.
fn node() -> Features {
    let spec = r#"
flags:
  k.flags: {elements: {a: {}, b: {}}}
  k.mixed: {elements: {flag: {}, both: {}}}
attributes:
  k.values: {elements: {a: "1", b: two, dotted.name: "3"}}
  k.mixed: {elements: {value: "1", both: "2"}}
  K.Capitals: {elements: {a: "1"}}
instances:
  k.devices:
    elements:
      - attributes: {vendor: z, class: "1"}
      - attributes: {vendor: a, class: "2", extra: x}
  k.none: {elements: []}
  k.mixed: {elements: [attributes: {inner: "1"}]}
"#;
    serde_saphyr::from_str::<FeaturesSpec>(spec).unwrap().into()
}

fn compile(name: &str, rules: &str) -> RuleSet {
    RuleSet::compile(
        name,
        &serde_saphyr::from_str::<Vec<nfd::Rule>>(rules).unwrap(),
    )
}

fn evaluate<'a>(
    sets: impl IntoIterator<Item = &'a RuleSet>,
    features: &Features,
    auto_prefix: bool,
) -> Evaluation {
    super::evaluate(sets, features, auto_prefix, None).0
}

/// Runs a list of rules, leaving keys bare.
fn run(rules: &str, features: &Features) -> Evaluation {
    evaluate([&compile("object", rules)], features, false)
}

/// Whether a rule with these `fields` matches, or the cause of its error.
fn matches(fields: &str, features: &Features) -> Result<bool, String> {
    let evaluation = run(
        &format!("[{{name: r, labels: {{hit: x}}, {fields}}}]"),
        features,
    );
    assert_eq!(skipped(&evaluation), [""; 0]);
    match evaluation.errors.as_slice() {
        [] => Ok(evaluation.labels.contains_key("hit")),
        [error] if evaluation.labels.is_empty() => Err(error.cause.clone()),
        _ => panic!("{evaluation:?}"),
    }
}

/// The names of the rules that were skipped.
fn skipped(evaluation: &Evaluation) -> Vec<&str> {
    let names = evaluation
        .holds
        .iter()
        .filter_map(|hold| match &hold.reason {
            HoldReason::SkippedRule(error) => Some(error.rule.as_str()),
            _ => None,
        });
    names.collect()
}

fn holds_label(hold: &Hold, key: &str) -> bool {
    hold.scope.could_produce(ItemKind::Label, key)
}

fn shown(map: &Attributes) -> String {
    let pairs = map.iter().map(|(key, value)| format!("{key}={value}"));
    pairs.collect::<Vec<_>>().join(" ")
}

const TRUE: &str = "{feature: k.flags}";
const FALSE: &str = "{feature: k.absent}";
const FAILS: &str = "{feature: k.values, matchExpressions: {b: {op: Gt, value: ['1']}}}";
