//! `nodemark check`: finds the mistakes in files that users write, with the code that reads them.

mod objects;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, bail, ensure};
use serde::Deserialize;

use super::output;
use crate::{
    devices::nvidia::config::NvidiaConfig,
    files::{
        config::{self, ConfigFile, ConfigSource, Ignored},
        yaml::{self, Document},
    },
    master::config::MasterConfig,
    text,
    worker::{config::WorkerConfig, discovery, topology::TopologyConfig},
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Rules, NodeFeatures, configs, files for features.d or custom.d, or the chart's values
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What the files are [default: told from each one's folder and keys]
    #[arg(long, value_name = "KIND")]
    kind: Option<FileKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum FileKind {
    Objects,
    MasterConfig,
    WorkerConfig,
    NvidiaConfig,
    TopologyConfig,
    Features,
    CustomRules,
    Values,
}

/// The chart's values that are configs. The others are checked against the chart's schema.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Values {
    master: Section<MasterConfig>,
    worker: Section<WorkerConfig>,
    topology: Section<TopologyConfig>,
    nvidia: Section<NvidiaConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Section<T> {
    config: T,
    named_configs: BTreeMap<String, serde_json::Value>,
}

/// What is to be said of one file.
#[derive(Default)]
struct Findings {
    mistakes: Vec<String>,
    /// These do not fail the check.
    notes: Vec<String>,
}

impl From<Vec<String>> for Findings {
    fn from(mistakes: Vec<String>) -> Self {
        Self {
            mistakes,
            notes: Vec::new(),
        }
    }
}

impl Findings {
    /// `place` says where in the file the config is, if it is not the whole file.
    fn add_nvidia(&mut self, place: &str, config: &NvidiaConfig) {
        let mistakes = config.ineffective_settings().into_iter();
        (self.mistakes).extend(mistakes.map(|it| format!("{place}{it}")));
        let note = config.difference_from_nvidia();
        (self.notes).extend(note.map(|it| format!("note: {place}{it}")));
    }
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut failed = 0;
    for path in &options.files {
        let kind = options.kind.map_or_else(|| detect(path), Ok);
        let Findings { mistakes, notes } = kind
            .and_then(|kind| check(path, kind))
            .unwrap_or_else(|error| vec![text::causes(&*error)].into());
        let name = path.display().to_string();
        for finding in mistakes.iter().chain(&notes) {
            let file = if finding.contains(&name) {
                String::new()
            } else {
                format!("{name}: ")
            };
            output::print(&text::escape(&format!("{file}{finding}")))?;
        }
        if mistakes.is_empty() {
            output::print(&text::escape(&format!("{name}: ok")))?;
        }
        failed += usize::from(!mistakes.is_empty());
    }
    ensure!(
        failed == 0,
        "there are mistakes in {failed} of {} files",
        options.files.len()
    );
    Ok(())
}

fn detect(path: &Path) -> anyhow::Result<FileKind> {
    let is_in = |folder| path.iter().any(|part| part == folder);
    if is_in("features.d") {
        return Ok(FileKind::Features);
    } else if is_in("custom.d") {
        return Ok(FileKind::CustomRules);
    }
    let documents =
        yaml::read(path).context("reading it as YAML, since --kind does not say otherwise")?;
    let Some(first) = documents.first() else {
        bail!("it is empty");
    };
    if first.kind().is_some() {
        return Ok(FileKind::Objects);
    }
    let Ok(keys) = first.decode::<BTreeMap<String, Option<Ignored>>>() else {
        let is_list = first.decode::<Vec<Ignored>>().is_ok();
        return Ok(if is_list {
            FileKind::CustomRules
        } else {
            FileKind::Features
        });
    };
    let chart = chart_schema()?;
    let known = |schema: &serde_json::Value| {
        keys.value
            .keys()
            .filter(|&key| schema["properties"].get(key).is_some())
            .count()
    };
    // Of two that know as many keys, the later wins.
    let candidates = [
        (FileKind::Values, known(&chart)),
        (
            FileKind::TopologyConfig,
            known(schemars::schema_for!(TopologyConfig).as_value()),
        ),
        (
            FileKind::NvidiaConfig,
            known(schemars::schema_for!(NvidiaConfig).as_value()),
        ),
        (
            FileKind::WorkerConfig,
            known(schemars::schema_for!(WorkerConfig).as_value()),
        ),
        (
            FileKind::MasterConfig,
            known(schemars::schema_for!(MasterConfig).as_value()),
        ),
    ];
    match candidates.into_iter().max_by_key(|it| it.1) {
        Some((kind, count)) if count > 0 || keys.value.is_empty() => Ok(kind),
        _ => bail!("no kind of file has any of its keys; say what it is with --kind"),
    }
}

fn check(path: &Path, kind: FileKind) -> anyhow::Result<Findings> {
    let text = || yaml::read_text(path, config::MAX_BYTES);
    Ok(match kind {
        FileKind::Objects => objects::check(path)?.into(),
        FileKind::MasterConfig => check_config::<MasterConfig>(path)?.1,
        FileKind::WorkerConfig => check_config::<WorkerConfig>(path)?.1,
        FileKind::TopologyConfig => check_config::<TopologyConfig>(path)?.1,
        FileKind::NvidiaConfig => {
            let (config, mut findings) = check_config::<NvidiaConfig>(path)?;
            findings.add_nvidia("", &config);
            findings
        }
        FileKind::Features => discovery::check_feature_file(path, &text()?).into(),
        FileKind::CustomRules => discovery::check_rule_file(path, &text()?).into(),
        FileKind::Values => check_values(&yaml::read(path)?)?,
    })
}

fn check_config<T: ConfigFile>(path: &Path) -> anyhow::Result<(T, Findings)> {
    let loaded = config::load::<T>(&ConfigSource {
        path: path.into(),
        required: true,
    })?;
    let problems = [loaded.warnings, loaded.value.mistakes()].concat();
    Ok((loaded.value, problems.into()))
}

fn chart_schema() -> serde_json::Result<serde_json::Value> {
    serde_json::from_str(include_str!(
        "../../../deploy/helm/nodemark/values.schema.json"
    ))
}

fn check_values(documents: &[Document]) -> anyhow::Result<Findings> {
    let Some(document) = documents.first() else {
        return Ok(Findings::default());
    };
    let mut problems = document.mistakes_under(&chart_schema()?);
    let decoded = match document.decode_config::<Values>(|_| false) {
        Ok(decoded) => decoded,
        Err(error) => return Ok([problems, vec![error.to_string()]].concat().into()),
    };
    let in_configs = decoded
        .unknown_keys
        .iter()
        .filter(|it| it.position.path.split('.').nth(1) == Some("config"));
    problems.extend(in_configs.map(ToString::to_string));
    let Values {
        master,
        worker,
        topology,
        nvidia,
    } = decoded.value;
    for (section, mistakes) in [
        ("master", master.config.mistakes()),
        ("worker", worker.config.mistakes()),
        ("topology", topology.config.mistakes()),
    ] {
        problems.extend(mistakes.iter().map(|it| format!("{section}.config: {it}")));
    }
    let mut findings = Findings::from(problems);
    findings.add_nvidia("nvidia.config: ", &nvidia.config);
    for (name, written) in nvidia.named_configs {
        let place = format!("nvidia.namedConfigs.{name}");
        let text = written
            .as_str()
            .map_or_else(|| written.to_string(), String::from);
        match config::parse::<NvidiaConfig>(&place, text.as_bytes()) {
            Ok(Some(loaded)) => {
                findings.mistakes.extend(loaded.warnings);
                findings.add_nvidia(&format!("{place}: "), &loaded.value);
            }
            Ok(None) => {}
            Err(error) => findings.mistakes.push(error.to_string()),
        }
    }
    Ok(findings)
}
