//! `features.d`: labels and features that other programs leave in files.

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    Host,
    dropin::{DropInFile, FolderLocation, ParsedFile},
    findings::{Findings, LabelFile},
};
use crate::{
    features::{Attributes, FeatureSet, SetState, names},
    text::shorten,
    worker::config::{WorkerConfig, check_label},
};

/// The most lines of one file that get a warning each.
const MAX_LINE_WARNINGS: usize = 20;

#[derive(Default)]
pub struct FeatureFile {
    name: String,
    lines: Vec<FeatureLine>,
    /// Warnings about directives that are not understood.
    warnings: Vec<String>,
}

struct FeatureLine {
    key: String,
    value: String,
    directives: Directives,
    /// Why it cannot be a label.
    warning: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct Directives {
    expiry: Option<Timestamp>,
    no_label: bool,
    no_feature: bool,
}

/// The features and labels of one file, without the lines that have expired.
#[derive(Debug, Default, PartialEq, Eq)]
struct CurrentValues {
    feature_set: Attributes,
    /// Rules see every line that asks for a label, even one that cannot be one.
    label_set: Attributes,
    labels: Attributes,
}

/// The mistakes in a file for `features.d`.
pub fn check_feature_file(path: &Path, text: &str) -> Vec<String> {
    let warnings = |file: FeatureFile| {
        file.warnings
            .into_iter()
            .chain(file.lines.into_iter().filter_map(|it| it.warning))
            .collect()
    };
    if text.len() > FeatureFile::MAX_BYTES {
        return vec![format!(
            "it is larger than {} bytes",
            FeatureFile::MAX_BYTES
        )];
    }
    FeatureFile::parse(path, text).map_or_else(|error| vec![error], warnings)
}

impl DropInFile for FeatureFile {
    const SOURCE: &str = "local";
    const MAX_BYTES: usize = 65_536;
    const HAS_SUBFOLDERS: bool = false;

    fn folders(host: &Host) -> Vec<FolderLocation> {
        vec![FolderLocation {
            name: Self::SOURCE,
            path: host.features_dir.clone(),
        }]
    }

    fn is_on(config: &WorkerConfig) -> bool {
        config.core.reads(Self::SOURCE)
    }

    fn parse(path: &Path, text: &str) -> Result<Self, String> {
        let mut file = Self {
            name: path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            ..Self::default()
        };
        let mut directives = Directives::default();
        let mut budget = MAX_LINE_WARNINGS + 1;
        let mut warn = |number: usize, problem: &str| {
            budget = budget.checked_sub(1)?;
            let path = path.display();
            Some(match budget {
                0 => format!("{path}:{number}: further bad lines get no warning"),
                _ => format!("{path}:{number}: {problem}"),
            })
        };
        let mut any_valid = false;
        // Files that were joined together have a byte order mark in the middle.
        let lines = (text.lines().flat_map(|line| line.split('\r')))
            .map(|l| l.trim_start_matches('\u{feff}').trim());
        for (line, number) in lines.zip(1..) {
            if let Some(directive) = line.strip_prefix("# +") {
                if let Err(problem) = directives.apply(directive) {
                    file.warnings.extend(warn(number, &problem));
                }
            } else if !line.is_empty() && !line.starts_with('#') {
                let (key, value) = line.split_once('=').unwrap_or((line, "true"));
                let (key, value) = (key.trim_end(), value.trim_start());
                let problem = check_label(key, value).err();
                any_valid |= problem.is_none();
                file.lines.push(FeatureLine {
                    key: key.to_owned(),
                    value: value.to_owned(),
                    directives,
                    warning: problem
                        .filter(|_| !directives.no_label)
                        .and_then(|problem| warn(number, &problem)),
                });
                (directives.no_label, directives.no_feature) = (false, false);
            }
        }
        let is_garbled =
            |line: &FeatureLine| line.key.contains(['\0', char::REPLACEMENT_CHARACTER]);
        if !any_valid && file.lines.iter().any(is_garbled) {
            return Err("it is not UTF-8 text".into());
        }
        Ok(file)
    }

    fn covers(&self, older: &Self) -> bool {
        let now = Timestamp::now();
        let (new, old) = (self.values(now), older.values(now));
        let covers = |new: &Attributes, old: &Attributes| old.keys().all(|k| new.contains_key(k));
        covers(&new.feature_set, &old.feature_set)
            && covers(&new.label_set, &old.label_set)
            && covers(&new.labels, &old.labels)
    }

    fn findings(files: &[Arc<ParsedFile<Self>>], unknown: Option<&str>) -> Findings {
        let now = Timestamp::now();
        let mut findings = Findings::default();
        let (mut feature_set, mut label_set) = (Attributes::new(), Attributes::new());
        let mut expiries = BTreeSet::new();
        for file in files.iter().map(|file| &file.content) {
            let values = file.values(now);
            feature_set.extend(values.feature_set);
            let asked = values
                .label_set
                .keys()
                .filter(|key| names::check_key(key).is_ok());
            let invalid = asked.filter(|&it| !values.labels.contains_key(it));
            let invalid = invalid.cloned().collect();
            label_set.extend(values.label_set);
            match findings.files.last_mut() {
                // A newer text of the same file.
                Some(last) if last.name == file.name => {
                    last.labels.extend(values.labels);
                    last.invalid = invalid;
                }
                _ => findings.files.push(LabelFile {
                    name: file.name.clone(),
                    labels: values.labels,
                    invalid,
                }),
            }
            findings.warnings.extend_from_slice(&file.warnings);
            for line in file.live(now) {
                findings.warnings.extend(line.warning.clone());
                expiries.extend(line.directives.expiry);
            }
        }
        for (name, set) in [("local.feature", feature_set), ("local.label", label_set)] {
            let state = match unknown {
                Some(reason) => SetState::Unknown(reason.to_owned()),
                None => FeatureSet::of_attributes(set).into(),
            };
            findings.features.insert(name, state);
        }
        let left = |expiry: &Timestamp| Duration::try_from(expiry.duration_since(now)).ok();
        findings.valid_for = expiries.first().and_then(left);
        findings
    }
}

impl FeatureFile {
    fn live(&self, now: Timestamp) -> impl Iterator<Item = &FeatureLine> {
        let lines = self.lines.iter();
        lines.filter(move |line| line.directives.expiry.is_none_or(|expiry| now < expiry))
    }

    fn values(&self, now: Timestamp) -> CurrentValues {
        let mut values = CurrentValues::default();
        for line in self.live(now) {
            let put = |set: &mut Attributes, left_out: bool| {
                if left_out {
                    set.remove(&line.key);
                } else {
                    set.insert(line.key.clone(), line.value.clone());
                }
            };
            let no_label = line.directives.no_label;
            put(&mut values.feature_set, line.directives.no_feature);
            put(&mut values.label_set, no_label);
            if no_label || check_label(&line.key, &line.value).is_ok() {
                put(&mut values.labels, no_label);
            }
        }
        values
    }
}

impl Directives {
    fn apply(&mut self, directive: &str) -> Result<(), String> {
        let ignored = |why| format!("\"# +{}\" is ignored: {why}", shorten(directive, 80));
        let (name, value) = directive.split_once('=').unwrap_or((directive, ""));
        match name {
            "no-label" => self.no_label = true,
            "no-feature" => self.no_feature = true,
            "expiry-time" => {
                let expiry = parse_time(value.trim())
                    .ok_or_else(|| ignored("write a time such as 2030-01-31T12:00:00Z"))?;
                self.expiry = Some(expiry);
            }
            _ => {
                return Err(ignored(
                    "the directives are expiry-time, no-label and no-feature",
                ));
            }
        }
        Ok(())
    }
}

/// RFC 3339 and nothing more. jiff reads more forms, which would expire lines that NFD keeps.
fn parse_time(text: &str) -> Option<Timestamp> {
    let shape = text.replace(|c: char| c.is_ascii_digit(), "0");
    let rest = shape.strip_prefix("0000-00-00T00:00:00")?;
    let zone = rest
        .strip_prefix(['.', ','])
        .map_or(rest, |fraction| fraction.trim_start_matches('0'));
    if !["Z", "+00:00", "-00:00"].contains(&zone) {
        return None;
    }
    // People write the last day of 9999 for "never", and jiff stops just short of it.
    let never = text.starts_with("9999-12-3").then_some(Timestamp::MAX);
    text.parse().ok().or(never)
}
