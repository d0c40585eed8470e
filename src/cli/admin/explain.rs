//! `nodemark admin explain`, and the tables that it shares with `nodemark labels --explain`.

use clap::builder::NonEmptyStringValueParser;

use super::session::Session;
use crate::{
    api::v1::{self, Claim, ExplainedItem},
    cli::output::{self, Format},
    features::ClaimOutcome,
    rules::explain::ItemState,
    text,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The node's name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    node: String,
    /// The key of one label, annotation, resource or taint, to see everything that affects it
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
}

pub(super) async fn run(
    master: &mut Session,
    options: Options,
    format: Format,
) -> anyhow::Result<()> {
    let in_full = options.key.is_some();
    let request = v1::ExplainRequest {
        node: options.node,
        key: options.key.unwrap_or_default(),
    };
    let reply = master
        .read(request, async |client, request| {
            client.explain(request).await
        })
        .await?;
    let parts = [
        render(&reply.items, in_full),
        remarks(&reply.warnings, &reply.notes),
    ];
    super::show(format, &reply, &paragraphs(parts))
}

/// Renders a row for each item or, with `in_full`, a section for each item with a row for each
/// claim.
pub fn render(items: &[ExplainedItem], in_full: bool) -> String {
    if in_full {
        return paragraphs(items.iter().map(detail));
    }
    let (absent, present): (Vec<_>, Vec<_>) = items
        .iter()
        .partition(|item| item.state == ItemState::Absent.name());
    let present = present.into_iter().map(|item| {
        let value = item.value.as_ref().or(item.wanted.as_ref());
        let value = text::shorten(value.map_or("", String::as_str), 64);
        [
            item.kind.clone(),
            item.key.clone(),
            value,
            item.state.clone(),
            origin(item),
        ]
    });
    let absent = absent
        .into_iter()
        .map(|item| [item.kind.clone(), item.key.clone(), rejection(item)]);
    let all = paragraphs([
        titled(["KIND", "KEY", "VALUE", "STATE", "FROM"], present),
        titled(["KIND", "NOT SET", "WHY"], absent),
    ]);
    if all.is_empty() {
        "No worker, rule or NodeFeature sets anything on this node.".into()
    } else {
        all
    }
}

/// The FROM column: the item's source, the sources that it overrides, and any reason for its state.
fn origin(item: &ExplainedItem) -> String {
    let overridden = item
        .claims
        .iter()
        .filter(|claim| claim.outcome == ClaimOutcome::Overridden.name());
    let overridden: Vec<_> = overridden.map(|claim| claim.source.as_str()).collect();
    let source = match overridden.as_slice() {
        _ if item.source.is_empty() => rejection(item),
        [] => item.source.clone(),
        _ => format!("{}, over {}", item.source, overridden.join(" and ")),
    };
    let parts = [source, item.reason.clone()].into_iter();
    parts
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("; ")
}

/// Why no claim applies: the reason of the last dropped claim, or else of the first rejected one.
fn rejection(item: &ExplainedItem) -> String {
    let others = item
        .claims
        .iter()
        .filter(|claim| !claim.reason.is_empty())
        .collect::<Vec<_>>();
    let dropped = others
        .iter()
        .rfind(|claim| claim.outcome == ClaimOutcome::Dropped.name());
    let Some(Claim {
        source,
        outcome,
        reason,
        ..
    }) = dropped.or(others.first())
    else {
        return String::new();
    };
    let more = match others.len() - 1 {
        0 => String::new(),
        more => format!(" (and {more} more)"),
    };
    format!("{source} {outcome}: {reason}{more}")
}

fn detail(item: &ExplainedItem) -> String {
    let quoted = |value: &Option<String>| value.as_ref().map(|value| format!("\"{value}\""));
    let state = match item.reason.as_str() {
        "" => item.state.clone(),
        reason => format!("{}: {reason}", item.state),
    };
    let mut kind = item.kind.clone();
    if let Some(first) = kind.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    let fields = [
        (kind.as_str(), Some(item.key.clone())),
        ("State", Some(state)),
        ("Value", quoted(&item.value)),
        (
            "Wanted",
            quoted(&item.wanted).filter(|_| item.wanted != item.value),
        ),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(name, value)| Some([format!("{name}:"), value?]));
    let claims = item.claims.iter().map(|claim| {
        let value = text::shorten(claim.value.as_deref().unwrap_or_default(), 64);
        [
            claim.source.clone(),
            value,
            claim.outcome.clone(),
            claim.reason.clone(),
        ]
    });
    paragraphs([
        output::table(fields),
        titled(["FROM", "VALUE", "OUTCOME", "WHY"], claims),
    ])
}

/// A table with a header row, or an empty string if there are no rows.
pub(super) fn titled<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut rows = rows.peekable();
    match rows.peek() {
        Some(_) => output::table([titles.map(String::from)].into_iter().chain(rows)),
        None => String::new(),
    }
}

pub(super) fn remarks(warnings: &[String], notes: &[String]) -> String {
    let warnings = warnings.iter().map(|warning| format!("Warning: {warning}"));
    lines(warnings.chain(notes.iter().cloned()))
}

pub(super) fn lines(lines: impl Iterator<Item = String>) -> String {
    lines
        .map(|line| text::escape(&line))
        .collect::<Vec<_>>()
        .join("\n")
}

pub(super) fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}
