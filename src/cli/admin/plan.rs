//! `nodemark admin plan`.

use std::path::PathBuf;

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
        objects::{self, WrittenRules},
        output::{self, Format},
    },
    features::names,
    master::MAX_PLAN_BYTES,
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
    /// Exit with 1 if any node would change, or any rule has an error
    #[arg(long)]
    exit_code: bool,
}

pub async fn run(master: &mut Session, options: Options, format: Format) -> anyhow::Result<()> {
    let request = v1::PlanRequest {
        apply: read(&options.filename)?,
        delete: options.delete,
    };
    ensure!(
        request.encoded_len() <= MAX_PLAN_BYTES,
        "the rules come to over {} MiB; plan fewer at a time",
        MAX_PLAN_BYTES >> 20
    );
    let plan = master
        .call(request, async |client, request| client.plan(request).await)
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
            !plan.shadow || uncertain(&plan) == 0,
            "the comparison is incomplete, and --exit-code is set"
        );
    }
    Ok(())
}

fn read(paths: &[PathBuf]) -> anyhow::Result<Vec<v1::RuleObject>> {
    let mut warnings = Vec::new();
    let written = objects::written_rules(paths, &mut warnings)?;
    for object in &written {
        check(object)?;
    }
    // With no rules the plan would still look like an answer.
    if written.is_empty() && !paths.is_empty() {
        let why = warnings.first().map_or("", String::as_str);
        bail!("--filename names no NodeFeatureRule: {why}");
    }
    warnings.into_iter().for_each(output::warn);
    let encode = |object: WrittenRules| {
        Ok(v1::RuleObject {
            name: object.name,
            spec: serde_json::to_string(&object.spec)?,
        })
    };
    written.into_iter().map(encode).collect()
}

/// What `kubectl apply` would refuse must not get a plan.
fn check(object: &WrittenRules) -> anyhow::Result<()> {
    if let Some(unknown) = object.unknown_keys.first() {
        bail!("{unknown}");
    }
    for rule in &object.spec.rules {
        let mut tests = rules::expressions(rule);
        if let Some(test) = tests.find(|test| !OPERATORS.contains(&test.op.as_str())) {
            let hint = match names::hint(&test.op, OPERATORS) {
                hint if hint.is_empty() || test.op.is_empty() => {
                    format!("; use one of {}", OPERATORS.join(", "))
                }
                hint => hint,
            };
            let (name, op) = (text::shorten(&rule.name, 120), text::shorten(&test.op, 120));
            bail!(
                "{}: rule \"{name}\": unknown op \"{op}\"{hint}",
                object.place
            );
        }
    }
    Ok(())
}

fn uncertain(plan: &v1::PlanResponse) -> u32 {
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
        format!(
            "Error: rule \"{rule}\" ({object}), on {}: {cause}",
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
            0 if plan.shadow => match uncertain(plan) {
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
