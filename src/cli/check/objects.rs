//! Finds the mistakes in a file of NodeFeatureRules, NodeFeatureGroups and NodeFeatures.

use std::path::Path;

use anyhow::ensure;
use kube::Resource as _;

use crate::{
    api::nfd::{NodeFeatureGroupSpec, NodeFeatureRule, NodeFeatureSpec, Rule},
    cli::objects,
    features::{Attributes, BUILT_IN_SETS, names},
    files::yaml::{self, Document},
    rules::{RuleError, RuleSet, desired, filter::Policy},
    text,
};

const KINDS: [&str; 3] = ["NodeFeatureRule", "NodeFeatureGroup", "NodeFeature"];

pub fn check(path: &Path) -> anyhow::Result<Vec<String>> {
    let documents = yaml::objects(yaml::read(path)?);
    let mut kinds = documents.iter().filter_map(Document::kind);
    let has_ours = kinds.any(|kind| KINDS.contains(&kind));
    // A document without a kind is refused as a rule would be.
    let is_rule = |it: &Document| it.kind().is_none_or(|kind| kind == "NodeFeatureRule");
    let (rules, others): (_, Vec<_>) = documents.into_iter().partition(is_rule);

    let mut problems = Vec::new();
    for manifest in objects::rule_manifests_in(rules, &mut problems)? {
        let errors = rule_errors(&manifest.name, &manifest.spec.rules);
        problems.extend(with_positions(&manifest.document, "rules", errors));
    }
    for document in &others {
        let position = document.position();
        match document.kind().unwrap_or_default() {
            "NodeFeature" => {
                let spec = objects::spec::<NodeFeatureSpec>(document, &mut problems)?;
                for (key, value) in spec.labels {
                    if let Err(cause) = Policy::default().check_label(&names::qualify(&key), &value)
                    {
                        let key = text::shorten(&key, 320);
                        problems.push(format!("{position}: label {key} is dropped: {cause}"));
                    }
                }
            }
            "NodeFeatureGroup" => {
                let spec = objects::spec::<NodeFeatureGroupSpec>(document, &mut problems)?;
                let rules: Vec<_> = spec
                    .feature_group_rules
                    .into_iter()
                    .map(Rule::from)
                    .collect();
                let errors = rule_errors("NodeFeatureGroup", &rules);
                problems.extend(with_positions(document, "featureGroupRules", errors));
            }
            kind if document.api_version() == Some(&NodeFeatureRule::api_version(&())) => {
                let (hint, kind) = (names::hint(kind, KINDS), text::showable(kind, 63));
                problems.push(format!("{position}: there is no kind {kind}{hint}"));
            }
            _ => {}
        }
    }
    ensure!(
        has_ours || !problems.is_empty(),
        "it has no NodeFeatureRule, NodeFeatureGroup or NodeFeature"
    );
    Ok(problems)
}

/// `list` is the key in the object's spec that has the rules.
fn with_positions(object: &Document, list: &str, errors: Vec<RuleError>) -> Vec<String> {
    let line = |error: RuleError| {
        let position = object.position_of_item(&["spec", list], &error.rule);
        format!("{}: {error}", position.unwrap_or_else(|| object.position()))
    };
    errors.into_iter().map(line).collect()
}

fn rule_errors(name: &str, rules: &[Rule]) -> Vec<RuleError> {
    let compiled = RuleSet::compile(name, rules);
    let misspelt = compiled.sets().filter_map(|(set, mut error)| {
        // A set of any other source may come from a NodeFeature.
        let source = |set: &str| set.split('.').next().map(str::to_owned);
        let siblings = BUILT_IN_SETS
            .into_iter()
            .filter(|it| source(it) == source(set));
        let hint = names::hint(set, siblings);
        error.cause = format!("there is no built-in set {set}{hint}");
        (!BUILT_IN_SETS.contains(&set) && !hint.is_empty()).then_some(error)
    });
    compiled
        .problems()
        .chain(misspelt)
        .chain(invalid_outputs(name, rules))
        .collect()
}

/// Runs the rules as if each matched, without the outputs that depend on a node.
fn invalid_outputs(name: &str, rules: &[Rule]) -> Vec<RuleError> {
    let literal = |items: &Attributes| {
        items
            .clone()
            .into_iter()
            .filter(|(_, value)| !value.starts_with('@'))
            .collect()
    };
    let unconditional = |rule: &Rule| Rule {
        name: rule.name.clone(),
        labels: literal(&rule.labels),
        annotations: rule.annotations.clone(),
        extended_resources: literal(&rule.extended_resources),
        taints: rule.taints.clone(),
        ..Rule::default()
    };
    // One at a time, so that no rule overrides another's mistake.
    let errors_of = |rule| {
        let compiled = RuleSet::compile(name, &[unconditional(rule)]);
        let dropped = desired::compute(
            &[],
            [&compiled],
            &Policy::default(),
            desired::NOTHING_PRESENT,
        )
        .dropped;
        dropped.into_iter().filter_map(|it| it.rule_error())
    };
    rules.iter().flat_map(errors_of).collect()
}
