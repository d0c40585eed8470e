//! Finds values in the worker's config and in `custom.d` that decode, but are surely mistakes.
//! Pure.

use std::collections::BTreeSet;

use super::WorkerConfig;
use crate::{
    api::nfd,
    features::{BUILT_IN_SETS, SOURCE_NAMES, names},
    rules::{RuleError, custom::CustomRules},
    text::shorten,
};

/// The sets of the worker's sources, which are the ones that `core.noPublishFeatures` can name.
pub fn source_sets() -> BTreeSet<&'static str> {
    let has_source = |set: &&str| {
        set.split_once('.')
            .is_some_and(|(source, _)| SOURCE_NAMES.contains(&source))
    };
    BUILT_IN_SETS.into_iter().filter(has_source).collect()
}

/// Why the API server would refuse this label.
pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    let checked = names::check_key(key).and_then(|()| names::check_value(value));
    checked.map_err(|error| {
        let (key, value) = (shorten(key, 120), shorten(value, 120));
        format!("\"{key}={value}\" cannot be a label: {error}")
    })
}

/// Describes each mistake in `config`, in one line.
pub fn in_config(config: &WorkerConfig) -> Vec<String> {
    [in_settings(config), in_rules(&config.sources.custom)].concat()
}

/// The mistakes outside the custom rules.
pub fn in_settings(config: &WorkerConfig) -> Vec<String> {
    let mut mistakes = config.core.check(&SOURCE_NAMES.into(), &source_sets());
    mistakes.extend(config.sources.pci.warnings());
    mistakes.extend(config.sources.usb.warnings());
    mistakes
}

/// Templates that do not parse, labels that Kubernetes would refuse, and sets that no node has.
pub fn in_rules(rules: &CustomRules) -> Vec<String> {
    let sets = BTreeSet::from(BUILT_IN_SETS);
    let about = |rule: &str, cause: &str| format!("rule \"{}\": {cause}", shorten(rule, 120));
    let mut mistakes: Vec<String> = (rules.problems())
        .map(|RuleError { rule, cause, .. }| about(&rule, &cause))
        .collect();
    for rule in rules.written() {
        let causes = bad_labels(rule).chain(misspelt_sets(rule, &sets));
        mistakes.extend(causes.map(|cause| about(&rule.name, &cause)));
    }
    mistakes
}

fn bad_labels(rule: &nfd::Rule) -> impl Iterator<Item = String> {
    rule.labels.iter().filter_map(|(key, value)| {
        // What an `@` value resolves to depends on the node.
        let value = if value.starts_with('@') { "" } else { value };
        check_label(key, value).err()
    })
}

fn misspelt_sets(rule: &nfd::Rule, sets: &BTreeSet<&str>) -> impl Iterator<Item = String> {
    let alternatives = rule.match_any.iter().flat_map(|any| &any.match_features);
    let terms = rule.match_features.iter().chain(alternatives);
    let unknown = terms.filter(|term| !sets.contains(term.feature.to_lowercase().as_str()));
    unknown.map(|nfd::Term { feature, .. }| {
        let hint = names::hint(feature, sets.iter().copied());
        format!("there is no set \"{}\"{hint}", shorten(feature, 120))
    })
}
