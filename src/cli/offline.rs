//! `nodemark features` and `nodemark labels`, which need no cluster.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use serde::Serialize;

use super::{
    admin::explain,
    objects::{self, NodeFeatureReport},
    output,
};
use crate::{
    api::v1,
    devices::OfflineProviders,
    features::{FeaturesSpec, Packed, Report},
    files::config::{self, ConfigSource},
    master::config::{MasterConfig, Overrides, PolicyFlags, Settings},
    rules::{
        RuleSet,
        desired::{self, Contribution, NOTHING_PRESENT},
        explain::{Explanation, LABELS_DENIED, LabelSource},
    },
    worker::{HostFlags, config::WorkerConfig, discovery},
};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum DocumentFormat {
    Yaml,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct FeaturesOptions {
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    providers: OfflineProviders,
    /// The node's name [default: this machine's host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// How to print [default: yaml; for --explain, a table]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<DocumentFormat>,
    /// Exit with 1 if there is any warning
    #[arg(long)]
    strict: bool,
}

#[derive(Debug, clap::Args)]
pub struct LabelsOptions {
    /// Apply the NodeFeatureRules in this file; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Take NodeFeatures, or the output of `nodemark features`, in place of this machine; may be
    /// repeated. If they are about several nodes, --node-name picks one
    #[arg(long, value_name = "FILE")]
    from: Vec<PathBuf>,
    #[command(flatten)]
    machine: FeaturesOptions,
    /// The master's config file, whose filters and restrictions are then applied
    #[arg(long, value_name = "FILE")]
    master_config: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Show where each label, annotation, resource and taint is from, or why it is missing; with a
    /// key, everything that affects that one
    #[arg(long, value_name = "KEY", num_args = 0..=1, default_missing_value = "")]
    explain: Option<String>,
}

/// The JSON or YAML of `--explain`: that of `admin explain`, without the fields that need a
/// cluster.
#[derive(Serialize)]
struct ExplainOutput {
    items: Vec<v1::ExplainedItem>,
}

pub async fn features(options: &FeaturesOptions) -> anyhow::Result<()> {
    let mut warnings = Vec::new();
    let report = options.scan(&mut warnings).await?;
    warnings.extend(
        report
            .features
            .unknown()
            .map(|(set, reason)| format!("{set} is unknown: {reason}")),
    );
    options.finish(&FeaturesSpec::from(&report.features), None, warnings)
}

pub async fn labels(options: LabelsOptions) -> anyhow::Result<()> {
    let mut warnings = Vec::new();
    let rules = objects::rules(&options.rules, &mut warnings)?;
    let reports = if options.from.is_empty() {
        vec![NodeFeatureReport {
            name: "this machine".into(),
            is_third_party: false,
            report: options.machine.scan(&mut warnings).await?,
        }]
    } else {
        objects::reports(
            &options.from,
            options.machine.node_name.as_deref(),
            &mut warnings,
        )?
    };
    let file = options.master_config.map(|path| {
        config::load::<MasterConfig>(&ConfigSource {
            path,
            required: true,
        })
    });
    let file = file.transpose()?.unwrap_or_default();
    warnings.extend(file.warnings);
    let settings = Settings::new(
        &file.value,
        &Overrides {
            policy: options.policy,
            ..Overrides::default()
        },
    );

    let denied = |loaded: &NodeFeatureReport| settings.deny_feature_labels && loaded.is_third_party;
    let labels: Vec<Packed> =
        (reports.iter().map(|loaded| (&loaded.report.labels).into())).collect();
    let contributions: Vec<_> = (reports.iter().zip(&labels))
        .map(|(loaded, labels)| Contribution {
            origins: loaded.report.origins.as_deref(),
            ..Contribution::new(&loaded.report.features, (!denied(loaded)).then_some(labels))
        })
        .collect();
    let desired = desired::compute(&contributions, &rules, &settings.policy, NOTHING_PRESENT);
    // Report the rules' static errors too, since one that this machine does not reach may affect
    // others.
    warnings.extend(
        rules
            .iter()
            .flat_map(RuleSet::problems)
            .map(|problem| problem.to_string()),
    );
    warnings.extend(desired.warnings());
    let Some(key) = options.explain else {
        return options.machine.finish(&desired.labels, None, warnings);
    };

    let label_sources: Vec<_> = (reports.iter().zip(&labels))
        .map(|(loaded, labels)| LabelSource {
            name: loaded.name.clone(),
            labels,
            origins: loaded.report.origins.as_deref(),
            ignored: denied(loaded).then_some(LABELS_DENIED),
        })
        .collect();
    let key = Some(key.as_str()).filter(|key| !key.is_empty());
    let explanation = Explanation::new(
        &contributions,
        &label_sources,
        &rules,
        &settings.policy,
        NOTHING_PRESENT,
    );
    let items = explanation.finish(key)?.into_iter();
    let items: Vec<v1::ExplainedItem> = items.map(Into::into).collect();
    let table = explain::render(&items, key.is_some());
    options
        .machine
        .finish(&ExplainOutput { items }, Some(&table), warnings)
}

impl FeaturesOptions {
    async fn scan(&self, warnings: &mut Vec<String>) -> anyhow::Result<Report> {
        let loaded = config::load::<WorkerConfig>(&self.host.config())?;
        let host_name = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .to_lowercase()
        };
        let host = self
            .host
            .host(self.node_name.clone().unwrap_or_else(host_name))?;
        let devices = self.providers.scan(&host.root).await;
        let devices = devices.map_err(|error| anyhow!(error))?;
        let mut report = discovery::scan_with(&host, &loaded.value, devices);
        warnings.extend(loaded.warnings);
        warnings.append(&mut report.warnings);
        Ok(report)
    }

    /// Prints the warnings and the result. `table` is printed instead if no format was asked for.
    fn finish(
        &self,
        result: &impl Serialize,
        table: Option<&str>,
        warnings: Vec<String>,
    ) -> anyhow::Result<()> {
        let mut shown = std::collections::HashSet::new();
        for warning in warnings {
            if shown.insert(warning.clone()) {
                output::warn(warning);
            }
        }
        match (self.output, table) {
            (None, Some(table)) => output::print(table)?,
            (None | Some(DocumentFormat::Yaml), _) => {
                output::print(&serde_saphyr::to_string(result)?)?;
            }
            (Some(DocumentFormat::Json), _) => output::print_json(result)?,
        }
        ensure!(
            !self.strict || shown.is_empty(),
            "there are warnings, and --strict is set"
        );
        Ok(())
    }
}
