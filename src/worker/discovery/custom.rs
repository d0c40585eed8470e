//! `custom.d`: files of rules that the worker runs itself.

use std::{iter, path::Path, sync::Arc};

use super::{
    Host,
    compose::RULES_SET,
    dropin::{DropInFile, FolderLocation, ParsedFile},
    findings::Findings,
};
use crate::{
    features::SetState,
    files::{
        config::{Mistake, TRUNCATED, is_truncated},
        yaml,
    },
    rules::custom::CustomRules,
    worker::config::{WorkerConfig, mistakes},
};

#[derive(Default)]
pub struct RuleFile {
    rules: Arc<CustomRules>,
    warnings: Vec<String>,
    mistakes: Vec<Mistake>,
}

/// The mistakes in a file for `custom.d`.
pub fn check_rule_file(path: &Path, text: &str) -> Vec<String> {
    RuleFile::parse(path, text).map_or_else(
        |error| vec![error],
        |file| [file.warnings, mistakes::in_rules(&file.rules)].concat(),
    )
}

impl DropInFile for RuleFile {
    const SOURCE: &str = "custom";
    /// As much as a ConfigMap holds.
    const MAX_BYTES: usize = 1 << 20;
    const HAS_SUBFOLDERS: bool = true;

    fn folders(host: &Host) -> Vec<FolderLocation> {
        let on_host = match host.features_dir.file_name() {
            Some(_) => host.features_dir.with_file_name("custom.d"),
            None => host.features_dir.join("../custom.d"),
        };
        let extra = (host.extra_custom_dir.clone()).map(|path| ("custom-extra", path));
        (iter::once((Self::SOURCE, on_host)).chain(extra))
            .map(|(name, path)| FolderLocation { name, path })
            .collect()
    }

    fn is_on(config: &WorkerConfig) -> bool {
        config.core.labels(Self::SOURCE)
    }

    fn parse(path: &Path, text: &str) -> Result<Self, String> {
        let name = path.to_string_lossy();
        let documents = yaml::parse(&name, text.as_bytes()).map_err(|error| error.to_string())?;
        let mut file = Self::default();
        let Some(document) = documents.first() else {
            return Ok(file);
        };
        let decoded = (document.decode_config::<CustomRules>(|_| false))
            .map_err(|error| error.to_string())?;
        // A rule whose condition is misspelt would match every node, so an unknown key is an error.
        // The exception is a key inside an expression, which NFD ignores; only those have no
        // `nearest`.
        if let Some(key) = (decoded.unknown_keys.iter()).find(|key| key.nearest.is_some()) {
            return Err(key.to_string());
        }
        file.mistakes = Mistake::in_structure(&decoded, &documents);
        let messages = file.mistakes.iter().map(|it| it.message.clone());
        file.warnings =
            (messages.chain(decoded.ambiguous_scalars.iter().map(ToString::to_string))).collect();
        let in_rules = mistakes::in_rules(&decoded.value);
        (file.mistakes).extend(in_rules.iter().map(|it| Mistake::in_value(&name, it)));
        file.rules = Arc::new(decoded.value.named(&name));
        Ok(file)
    }

    fn check_edit(new: &ParsedFile<Self>, old: &ParsedFile<Self>) -> Result<(), String> {
        if new.content.rules != old.content.rules && is_truncated(&new.text, &old.text) {
            return Err(TRUNCATED.into());
        }
        Mistake::first_new(&new.content.mistakes, &old.content.mistakes).map_or(Ok(()), Err)
    }

    /// A rule's labels depend on the machine, so replaced rules always stay for the removal delay.
    fn covers(&self, _: &Self) -> bool {
        false
    }

    fn findings(files: &[Arc<ParsedFile<Self>>], unknown: Option<&str>) -> Findings {
        let mut findings = Findings::default();
        for file in files {
            findings.rules.push(Arc::clone(&file.content.rules));
            findings.warnings.extend_from_slice(&file.content.warnings);
        }
        if let Some(reason) = unknown {
            let unknown = SetState::Unknown(reason.to_owned());
            findings.features.insert(RULES_SET, unknown);
        }
        findings
    }
}
