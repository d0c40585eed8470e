//! `nodemark admin query`, `outliers` and `history`.

use clap::builder::NonEmptyStringValueParser;

use super::{
    explain::{lines, paragraphs, titled},
    session::Session,
};
use crate::{
    api::v1::{self, NodeSample},
    cli::output::Format,
    text::shorten,
};

/// How many differences a line of `outliers` shows.
const SHOWN_DIFFERENCES: usize = 2;

#[derive(Debug, clap::Args)]
pub struct SelectorFlag {
    /// Only nodes with these labels, as in kubectl
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<String>,
}

impl From<SelectorFlag> for String {
    fn from(flag: SelectorFlag) -> Self {
        flag.selector.unwrap_or_default()
    }
}

#[derive(Debug, clap::Args)]
pub struct QueryOptions {
    /// A feature set, or one of its elements, as in pci.device or kernel.version.full
    #[arg(value_name = "SET[.ELEMENT]", value_parser = NonEmptyStringValueParser::new())]
    target: String,
    /// Count only the devices, or else the nodes, for which this holds, as in vendor=15b3 or 'rate<400'; may be repeated
    #[arg(long = "where", value_name = "CONDITION")]
    conditions: Vec<String>,
    #[command(flatten)]
    selector: SelectorFlag,
}

#[derive(Debug, clap::Args)]
pub struct OutliersOptions {
    /// The label that says which pool a node is in [default: its instance type, or else its product name]
    #[arg(long, value_name = "LABEL")]
    by: Option<String>,
    #[command(flatten)]
    selector: SelectorFlag,
}

#[derive(Debug, clap::Args)]
pub struct HistoryOptions {
    /// The node's name, or '' for every node
    #[arg(required_unless_present = "selector")]
    node: Option<String>,
    /// Only this label, annotation, resource or taint
    key: Option<String>,
    #[command(flatten)]
    selector: SelectorFlag,
}

pub async fn query(
    master: &mut Session,
    options: QueryOptions,
    format: Format,
) -> anyhow::Result<()> {
    let request = v1::QueryRequest {
        selector: options.selector.into(),
        target: options.target,
        conditions: options.conditions,
    };
    let reply = master
        .read(request, async |client, request| client.query(request).await)
        .await?;
    let title = reply.grouped_by.to_uppercase();
    let title = if title == "DEVICES" {
        &title
    } else {
        title.trim_end_matches('S')
    };
    let rows = reply.groups.iter().map(|group| {
        let nodes = group.nodes.clone().unwrap_or_default();
        [
            shorten(&group.value, 100),
            nodes.count.to_string(),
            nodes.list(),
        ]
    });
    let notes = [
        omitted(reply.omitted, "smaller groups"),
        note("Without it", reply.without.as_ref()),
        note("Unknown", reply.unknown.as_ref()),
        note("Silent", reply.silent.as_ref()),
    ];
    let text = paragraphs([
        titled([title, "NODES", "SUCH AS"], rows),
        lines(notes.into_iter().flatten()),
    ]);
    super::show(
        format,
        &reply,
        if text.is_empty() {
            "No node is selected."
        } else {
            &text
        },
    )
}

pub async fn outliers(
    master: &mut Session,
    options: OutliersOptions,
    format: Format,
) -> anyhow::Result<()> {
    let request = v1::OutliersRequest {
        selector: options.selector.into(),
        by: options.by.unwrap_or_default(),
    };
    let reply = master
        .read(request, async |client, request| {
            client.outliers(request).await
        })
        .await?;
    let rows = reply.outliers.iter().map(|outlier| {
        let nodes = outlier.nodes.clone().unwrap_or_default();
        let size = format!("{} of {}", nodes.count, outlier.pool_size);
        [
            or_none(&outlier.pool),
            size,
            differences(outlier),
            nodes.list(),
        ]
    });
    let table = titled(["POOL", "NODES", "DIFFERENCE", "SUCH AS"], rows);
    let notes = [
        table.is_empty().then(|| {
            format!(
                "None of the {} nodes that were compared differs from its pool.",
                reply.nodes
            )
        }),
        omitted(reply.omitted, "lines"),
        note(
            "In no pool, or in one too small to compare",
            reply.alone.as_ref(),
        ),
        note(
            "Compared without a set that is unknown",
            reply.unknown.as_ref(),
        ),
        note("Silent", reply.silent.as_ref()),
    ];
    super::show(
        format,
        &reply,
        &paragraphs([table, lines(notes.into_iter().flatten())]),
    )
}

pub async fn history(
    master: &mut Session,
    options: HistoryOptions,
    format: Format,
) -> anyhow::Result<()> {
    let request = v1::HistoryRequest {
        node: options.node.unwrap_or_default(),
        key: options.key.unwrap_or_default(),
        selector: options.selector.into(),
    };
    let reply = master
        .read(request, async |client, request| {
            client.history(request).await
        })
        .await?;
    let rows = reply.changes.iter().cloned().map(|it| {
        let [before, after] =
            [it.before, it.after].map(|value| value.map_or("-".into(), |it| shorten(&it, 64)));
        [it.time, it.node, it.kind, it.key, before, after, it.cause]
    });
    let table = titled(["TIME", "NODE", "KIND", "KEY", "FROM", "TO", "CAUSE"], rows);
    let extent = match reply.complete_since.as_str() {
        "" => "No node is selected.".into(),
        since if table.is_empty() => format!(
            "There has been no such change since {since}, which is as far back as the master knows."
        ),
        since => format!("The master knows every change since {since}."),
    };
    let notes = omitted(reply.omitted, "older changes")
        .into_iter()
        .chain([extent]);
    super::show(format, &reply, &paragraphs([table, lines(notes)]))
}

fn differences(outlier: &v1::Outlier) -> String {
    let shown = outlier.differences.iter().take(SHOWN_DIFFERENCES);
    let mut parts: Vec<_> = shown
        .map(|it| {
            format!(
                "{}: {}, not {}",
                it.feature,
                or_none(&it.value),
                or_none(&it.usual)
            )
        })
        .collect();
    let more = outlier.differences.len() - parts.len() + outlier.omitted as usize;
    parts.extend((more > 0).then(|| format!("{more} more")));
    format!(
        "{}{}",
        if outlier.lacks_hardware {
            "MISSING "
        } else {
            ""
        },
        parts.join("; ")
    )
}

fn or_none(value: &str) -> String {
    if value.is_empty() {
        "(none)".into()
    } else {
        shorten(value, 64)
    }
}

fn omitted(count: u32, what: &str) -> Option<String> {
    (count > 0).then(|| format!("{count} {what} are left out; narrow the question with -l."))
}

fn note(what: &str, nodes: Option<&NodeSample>) -> Option<String> {
    nodes
        .filter(|it| it.count > 0)
        .map(|nodes| format!("{what}: {nodes}."))
}
