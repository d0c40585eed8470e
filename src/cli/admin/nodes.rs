//! `nodemark admin nodes`.

use std::num::NonZeroU32;

use clap::builder::PossibleValuesParser;

use super::{render, session::Session};
use crate::{api::v1, cli::output::Format, master::STATES, text};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only nodes in one of these states, even if their STATE column shows another
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(STATES))]
    state: Vec<String>,
    /// Only nodes with these labels, as in kubectl
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<String>,
    /// The most nodes to list [default: all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroU32>,
    /// Only nodes whose names sort after this one, for the next page
    #[arg(long, value_name = "NAME")]
    after: Option<String>,
}

pub async fn run(master: &mut Session, options: Options, format: Format) -> anyhow::Result<()> {
    let request = v1::ListNodesRequest {
        states: options.state,
        selector: options.selector.unwrap_or_default(),
        limit: options.limit.map_or(0, NonZeroU32::get),
        after: options.after.unwrap_or_default(),
    };
    let list = master
        .read(request, async |client, request| {
            client.list_nodes(request).await
        })
        .await?;
    let table = render::nodes(&list.nodes);
    let shown = match text::escape(&list.next) {
        next if next.is_empty() => table,
        next => format!("{table}\n\nThere are more: add --after {next}"),
    };
    super::show(format, &list, &shown)
}
