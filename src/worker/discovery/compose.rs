//! Combines the findings of all sources into one report. Does no I/O.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, LazyLock},
};

use super::{
    findings::{Findings, LabelFile},
    labels::LabelCollector,
    source::FeatureSource,
};
use crate::{
    api::sets::MAX_WARNINGS,
    features::{
        Features, OriginKind, Report, SetState,
        names::{self, FEATURE_NAMESPACE},
    },
    rules::{
        custom::{self, CustomRules},
        desired::{MAX_BYTES, item_bytes},
        filter::ItemKind,
    },
    text::showable,
    worker::config::{WorkerConfig, mistakes},
};

/// A set that is reported only as unknown, when custom rules could not run. It makes the master
/// hold the labels that they might have given.
pub const RULES_SET: &str = "custom.rules";
/// The longest warning, in bytes.
const MAX_WARNING_BYTES: usize = 1024;

static BUILT_IN_RULES: LazyLock<CustomRules> = LazyLock::new(CustomRules::built_in);

/// Builds the report. If `may_run_rules` is an error, custom rules are skipped for that reason.
pub fn compose(
    sources: &[FeatureSource],
    findings: &[Findings],
    config: &WorkerConfig,
    may_run_rules: Result<(), String>,
) -> Report {
    let sets = findings.iter().flat_map(|found| found.features.iter());
    let mut features: Features = sets.map(|(name, set)| (name.into(), set.clone())).collect();
    let mut warnings = mistakes::in_settings(config);
    warnings.extend(findings.iter().flat_map(|found| found.warnings.clone()));

    let mut labels = LabelCollector::new(config.core.label_white_list.as_ref());
    let switched_off =
        |source| (!config.core.labels(source)).then_some("core.labelSources leaves its source out");
    let is_used =
        |source: &&FeatureSource| config.core.labels(source.name) || config.core.reads(source.name);
    for source in sources.iter().filter(is_used) {
        let qualify = |(name, value): (String, String)| match names::split(&name) {
            (None, _) => (format!("{FEATURE_NAMESPACE}/{}-{name}", source.name), value),
            (Some(_), _) => (name, value),
        };
        let given = (source.labels)(&features, config).into_iter().map(qualify);
        let name = OriginKind::Source.named(source.name);
        warnings.extend(labels.add(&name, given, switched_off(source.name)));
    }
    if let Err(reason) = may_run_rules {
        warnings.push(format!("source custom is unknown: {reason}"));
        features.insert(RULES_SET, SetState::Unknown(reason));
    } else if config.core.labels("custom") {
        let files = findings.iter().flat_map(|found| &found.rules);
        let lists = [&*BUILT_IN_RULES, &config.sources.custom].into_iter();
        let result = custom::run(lists.chain(files.map(Arc::as_ref)), &features);
        warnings.extend(result.errors.iter().map(ToString::to_string));
        warnings.extend(labels.add_from_rules(result));
    }
    let files: Vec<_> = findings.iter().flat_map(|found| &found.files).collect();
    let too_large = too_large(&files);
    let devices: Vec<_> = findings.iter().flat_map(|found| &found.devices).collect();
    for file in files {
        let mut replaced = devices.iter().filter_map(|found| found.replaces);
        let outdated = replaced.find(|it| it.name == file.name).map(|it| it.reason);
        let name = OriginKind::FeatureFile.named(&file.name);
        let left_out = switched_off("local").or(outdated);
        if left_out.is_none() && too_large.contains(file.name.as_str()) {
            let why = format!(
                "{name} is left out: its label keys would not fit in the Node's tracking annotation"
            );
            labels.hold(&name, vec!["*".into()], why.clone());
            warnings.push(why);
        } else {
            warnings.extend(labels.add(&name, file.labels.clone(), left_out));
        }
        if left_out.is_none() && !file.invalid.is_empty() {
            let why = format!("{name} gives a value that a label cannot have");
            labels.hold(&name, file.invalid.clone(), why);
        }
    }
    for found in &devices {
        labels.add_unfiltered(
            &OriginKind::Source.named(found.provider),
            found.labels.clone(),
        );
    }
    let is_from_device = |set| {
        devices
            .iter()
            .any(|found| found.features.get(set).is_some())
    };

    let published = features.iter().filter_map(|(name, state)| match state {
        // An unknown set is always reported, so that the master holds the labels that depend on it.
        SetState::Unknown(reason) => Some((name.into(), SetState::Unknown(sanitize(reason)))),
        _ => (is_from_device(name) || config.core.publishes(name))
            .then(|| (name.into(), state.clone())),
    });
    Report {
        features: published.collect(),
        warnings: bounded_warnings(&warnings),
        ..labels.finish()
    }
}

/// The names of the files to leave out, largest first, so that the keys of the rest fit in a Node's
/// tracking annotation. The master checks the total too, but a report that large has no origins, so
/// it could not tell which file is at fault.
fn too_large<'a>(files: &[&'a LabelFile]) -> BTreeSet<&'a str> {
    let bytes = |file: &LabelFile| -> usize {
        (file
            .labels
            .keys()
            .map(|key| item_bytes(ItemKind::Label, key, "")))
        .sum()
    };
    let mut sizes: Vec<_> = files
        .iter()
        .map(|it| (bytes(it), it.name.as_str()))
        .collect();
    sizes.sort_unstable();
    let mut total = 0;
    let is_past_limit = |(bytes, _): &(usize, _)| {
        total += bytes;
        total > MAX_BYTES
    };
    sizes
        .into_iter()
        .filter(is_past_limit)
        .map(|(_, name)| name)
        .collect()
}

/// Removes duplicate warnings, escapes the rest, and limits their number and length.
pub fn bounded_warnings(warnings: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut distinct = warnings.iter().filter(|&warning| seen.insert(warning));
    let first = distinct.by_ref().take(MAX_WARNINGS);
    let mut sanitized: Vec<String> = first.map(|warning| sanitize(warning)).collect();
    if distinct.next().is_some()
        && let Some(last) = sanitized.last_mut()
    {
        *last = format!("further warnings are left out: there are over {MAX_WARNINGS}");
    }
    sanitized
}

fn sanitize(text: &str) -> String {
    showable(text, MAX_WARNING_BYTES)
}
