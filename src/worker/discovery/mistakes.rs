//! Finds values in the worker's config and in `custom.d` that decode and cannot be meant. Pure.

use std::collections::BTreeSet;

use super::{SOURCES, labels::check_label};
use crate::{
    api::nfd,
    features::GPU_SET,
    rules::{RuleError, custom::CustomRules, names},
    text::shorten,
    worker::config::WorkerConfig,
};

/// The sets of the sources, which are those that `core.noPublishFeatures` can name.
fn sets() -> BTreeSet<&'static str> {
    let built_in = SOURCES.iter().flat_map(|source| source.sets);
    let names = built_in.map(|set| set.name);
    names.chain(["local.feature", "local.label"]).collect()
}

pub fn in_config(config: &WorkerConfig) -> Vec<String> {
    [in_settings(config), in_rules(&config.sources.custom)].concat()
}

/// Those that are not in a custom rule.
pub fn in_settings(config: &WorkerConfig) -> Vec<String> {
    let sources = SOURCES.iter().map(|source| source.name);
    let sources = sources.chain(["custom", "local"]).collect();
    let mut mistakes = config.core.check(&sources, &sets());
    mistakes.extend(config.sources.pci.warnings());
    mistakes.extend(config.sources.usb.warnings());
    mistakes
}

/// Templates that do not parse, labels that Kubernetes would refuse, and sets that no node has.
pub fn in_rules(rules: &CustomRules) -> Vec<String> {
    let mut sets = sets();
    sets.extend([GPU_SET, "rule.matched"]);
    let about = |rule: &str, cause: &str| format!("rule \"{}\": {cause}", shorten(rule, 120));
    let mut mistakes: Vec<String> = (rules.problems())
        .map(|RuleError { rule, cause, .. }| about(&rule, &cause))
        .collect();
    for rule in rules.written() {
        let causes = bad_labels(rule).chain(unknown_sets(rule, &sets));
        mistakes.extend(causes.map(|cause| about(&rule.name, &cause)));
    }
    mistakes
}

fn bad_labels(rule: &nfd::Rule) -> impl Iterator<Item = String> {
    rule.labels.iter().filter_map(|(key, value)| {
        // What an `@` value comes to depends on the node.
        let value = if value.starts_with('@') { "" } else { value };
        check_label(key, value).err()
    })
}

fn unknown_sets(rule: &nfd::Rule, sets: &BTreeSet<&str>) -> impl Iterator<Item = String> {
    let alternatives = rule.match_any.iter().flat_map(|any| &any.match_features);
    let terms = rule.match_features.iter().chain(alternatives);
    let unknown = terms.filter(|term| !sets.contains(term.feature.to_lowercase().as_str()));
    unknown.map(|nfd::Term { feature, .. }| {
        let hint = names::hint(feature, sets.iter().copied());
        format!("there is no set \"{}\"{hint}", shorten(feature, 120))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::BUILT_IN_SETS;

    #[test]
    fn the_master_knows_the_name_of_every_set() {
        let all = sets().into_iter().chain([GPU_SET, "rule.matched"]);
        assert_eq!(all.collect::<BTreeSet<_>>(), BUILT_IN_SETS.into());
    }
}
