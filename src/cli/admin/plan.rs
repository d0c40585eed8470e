//! `nodemark admin plan`.

use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use prost::Message;

use super::{
    explain::{lines, paragraphs, remarks, titled},
    session::Session,
};
use crate::{
    api::{
        nfd::OPERATORS,
        v1::{self, NodeSample},
    },
    cli::{
        objects::{self, RuleManifest},
        output::{self, Format},
    },
    features::names,
    files::{config, yaml},
    master::{MAX_PLAN_BYTES, config::MasterConfig},
    rules, text,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// As if the NodeFeatureRules in these files were applied
    #[arg(long, short, value_name = "FILE", num_args = 1..)]
    filename: Vec<PathBuf>,
    /// As if this NodeFeatureRule were deleted; may be repeated
    #[arg(long, value_name = "RULE", value_parser = NonEmptyStringValueParser::new())]
    delete: Vec<String>,
    /// As if the master had this config file; its flags still override it
    #[arg(long, value_name = "FILE")]
    master_config: Option<PathBuf>,
    /// Exit with 1 if any node would change, or any rule has an error
    #[arg(long)]
    exit_code: bool,
}

pub async fn run(master: &mut Session, options: Options, format: Format) -> anyhow::Result<()> {
    let request = v1::PlanRequest {
        apply: read_rules(&options.filename)?,
        delete: options.delete,
        master_config: options
            .master_config
            .as_deref()
            .map(read_config)
            .transpose()?,
    };
    ensure!(
        request.encoded_len() <= MAX_PLAN_BYTES,
        "the rules come to over {} MiB; plan fewer at a time",
        MAX_PLAN_BYTES >> 20
    );
    let plan = master
        .read(request, async |client, request| client.plan(request).await)
        .await?;
    super::show(format, &plan, &render(&plan))?;
    if options.exit_code {
        ensure!(
            plan.errors.is_empty(),
            "rules have errors, and --exit-code is set"
        );
        ensure!(
            sample(plan.changed.as_ref()).count == 0,
            "nodes would change, and --exit-code is set"
        );
        ensure!(
            !plan.shadow || incomplete_nodes(&plan) == 0,
            "the comparison is incomplete, and --exit-code is set"
        );
    }
    Ok(())
}

/// Refuses a config that a running master would not take as an edit.
fn read_config(path: &Path) -> anyhow::Result<String> {
    let text = yaml::read_text(path, config::MAX_BYTES)?;
    let parsed = config::parse::<MasterConfig>(&path.to_string_lossy(), text.as_bytes())?;
    match parsed.map(|loaded| loaded.warnings).as_deref() {
        None => bail!("{} is empty; write {{}} for the defaults", path.display()),
        Some([mistake, ..]) => bail!("{mistake}"),
        Some([]) => Ok(text),
    }
}

/// Reads the NodeFeatureRules in `paths`, and encodes them for the master.
fn read_rules(paths: &[PathBuf]) -> anyhow::Result<Vec<v1::RuleObject>> {
    let mut warnings = Vec::new();
    let rule_objects = objects::rule_manifests(paths, &mut warnings)?;
    for object in &rule_objects {
        validate(object)?;
    }
    // A plan for no rules would show no changes, and so look like a good result.
    if rule_objects.is_empty() && !paths.is_empty() {
        let why = warnings.first().map_or("", String::as_str);
        bail!("--filename names no NodeFeatureRule: {why}");
    }
    warnings.into_iter().for_each(output::warn);
    let encode = |object: RuleManifest| {
        Ok(v1::RuleObject {
            name: object.name,
            spec: serde_json::to_string(&object.spec)?,
        })
    };
    rule_objects.into_iter().map(encode).collect()
}

/// Refuses an object that `kubectl apply` would refuse, since a plan for it would mislead.
fn validate(object: &RuleManifest) -> anyhow::Result<()> {
    if let Some(unknown) = object.unknown_keys.first() {
        bail!("{unknown}");
    }
    for rule in &object.spec.rules {
        let mut expressions = rules::expressions(rule);
        if let Some(expression) =
            expressions.find(|expression| !OPERATORS.contains(&expression.op.as_str()))
        {
            let hint = match names::hint(&expression.op, OPERATORS) {
                hint if hint.is_empty() || expression.op.is_empty() => {
                    format!("; use one of {}", OPERATORS.join(", "))
                }
                hint => hint,
            };
            let (name, op) = (
                text::shorten(&rule.name, 120),
                text::shorten(&expression.op, 120),
            );
            bail!(
                "{}: rule \"{name}\": unknown op \"{op}\"{hint}",
                object.document.position()
            );
        }
    }
    Ok(())
}

/// How many nodes cannot be compared in full, because they are silent or have unknown inputs.
fn incomplete_nodes(plan: &v1::PlanResponse) -> u32 {
    (sample(plan.silent.as_ref()).count).saturating_add(sample(plan.in_doubt.as_ref()).count)
}

fn sample(nodes: Option<&NodeSample>) -> NodeSample {
    nodes.cloned().unwrap_or_default()
}

fn render(plan: &v1::PlanResponse) -> String {
    let changes = plan.changes.iter().map(|change| {
        let shown = |value: &String| text::shorten(value, 64);
        let value = match (
            change.before.as_ref().map(shown),
            change.after.as_ref().map(shown),
        ) {
            (Some(before), Some(after)) => format!("{before} -> {after}"),
            (Some(value), None) | (None, Some(value)) => value,
            (None, None) => "(other values)".into(),
        };
        let nodes = sample(change.nodes.as_ref());
        let (action, kind, key) = (
            change.action.clone(),
            change.kind.clone(),
            change.key.clone(),
        );
        [
            action,
            kind,
            key,
            value,
            nodes.count.to_string(),
            nodes.list(),
        ]
    });
    let errors = plan.errors.iter().map(|error| {
        let v1::PlannedError {
            object,
            rule,
            cause,
            ..
        } = error;
        let culprit = match rule.as_str() {
            "" => format!("NodeFeatureRule {object}"),
            rule => format!("rule \"{rule}\" ({object})"),
        };
        format!(
            "Error: {culprit}, on {}: {cause}",
            sample(error.nodes.as_ref())
        )
    });
    let daemon_sets = plan.daemon_sets.iter().map(|affected| {
        let v1::AffectedDaemonSet {
            namespace, name, ..
        } = affected;
        let (labels, lost) = (affected.labels.join(", "), sample(affected.lost.as_ref()));
        format!("DaemonSet {namespace}/{name} selects by {labels}, and would leave {lost}")
    });
    let silent = Some(sample(plan.silent.as_ref())).filter(|silent| silent.count > 0);
    let silent = silent.map(|silent| format!("silent, and so left out of this plan: {silent}"));
    let warnings: Vec<_> = daemon_sets
        .chain(plan.warnings.iter().cloned())
        .chain(silent)
        .collect();
    paragraphs([
        titled(
            ["ACTION", "KIND", "KEY", "VALUE", "NODES", "SUCH AS"],
            changes,
        ),
        lines(errors),
        remarks(&warnings, &plan.notes),
        match sample(plan.changed.as_ref()).count {
            0 if plan.shadow => match incomplete_nodes(plan) {
                0 => format!("No differences on {} nodes.", plan.nodes),
                count => format!(
                    "Incomplete: {count} of {} nodes cannot be compared in full.",
                    plan.nodes
                ),
            },
            count => format!("{count} of {} nodes would change.", plan.nodes),
        },
    ])
}
