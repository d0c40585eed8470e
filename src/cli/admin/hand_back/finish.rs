//! `hand-back --finish`: deletes each bridge that its node no longer needs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{
    Options, PARALLELISM,
    bridge::{self, HandBackRole},
    objects::{NfdClient, NodeFeatureRef},
};
use crate::{
    api::{cluster::CallError, v1::NodeSample},
    cli::{
        admin::{
            explain::{paragraphs, titled},
            session::AccessFlags,
            show,
        },
        output::{self, Format},
    },
    features::names,
    rules::{RuleSet, filter::ItemKind},
};

/// What became of one node's bridge.
enum BridgeOutcome {
    /// It was deleted.
    Finished,
    /// It stays, because NFD's worker has not published the node's features yet.
    Unpublished,
    /// It stays, because the node would lose these keys without it.
    WouldLose(BTreeSet<(ItemKind, String)>),
}

/// The command's result. `-o json` prints it as it is.
#[derive(Default, Serialize)]
struct FinishSummary {
    finished: u32,
    /// Nodes that are still bridged, for whatever reason.
    left: NodeSample,
    /// The nodes in `left` on which NFD's worker has not published.
    unpublished: NodeSample,
    /// The other nodes in `left`, by the `KIND KEY` that only their bridge still gives.
    needed: BTreeMap<String, NodeSample>,
}

pub async fn finish(access: &AccessFlags, options: &Options, format: Format) -> anyhow::Result<()> {
    let nfd = &NfdClient(access.connect().await?);
    let (rules, mut nodes) = (&nfd.rules().await?, nfd.by_node().await?);
    nodes.retain(|_, entries| entries.iter().any(|entry| entry.role.is_some()));
    let droppable: &BTreeSet<_> = &options.drop.iter().map(|key| names::qualify(key)).collect();

    let mut outcomes = stream::iter(nodes)
        .map(async |(name, entries)| (name, finish_node(nfd, &entries, rules, droppable).await))
        .buffered(PARALLELISM);
    let mut summary = FinishSummary::default();
    while let Some((name, outcome)) = outcomes.next().await {
        match outcome {
            Ok(BridgeOutcome::Finished) => {
                summary.finished += 1;
                continue;
            }
            Ok(BridgeOutcome::Unpublished) => summary.unpublished.add(&name),
            Ok(BridgeOutcome::WouldLose(items)) => {
                for (kind, key) in items {
                    let item = format!("{} {key}", kind.name());
                    summary.needed.entry(item).or_default().add(&name);
                }
            }
            Err(error) => output::warn(format!("cannot finish {name}: {error}")),
        }
        summary.left.add(&name);
    }
    show(format, &summary, &render(&summary))?;
    ensure!(
        summary.left.count == 0,
        "still bridged: {}; run this again when NFD's workers and GFD have published, and name any key that they will never set with --drop",
        summary.left
    );
    Ok(())
}

/// Deletes one node's bridge, unless the node would lose a key that is not in `droppable`.
async fn finish_node(
    nfd: &NfdClient,
    entries: &[NodeFeatureRef],
    rules: &[RuleSet],
    droppable: &BTreeSet<String>,
) -> Result<BridgeOutcome, CallError> {
    if (entries.iter()).any(|entry| entry.role == Some(HandBackRole::StandIn)) {
        return Ok(BridgeOutcome::Unpublished);
    }
    let mut node_features = Vec::new();
    for entry in entries {
        node_features.extend(nfd.get(entry).await?);
    }
    let mut lost = bridge::lost_without_hand_back(node_features, rules);
    lost.retain(|(_, key)| !droppable.contains(key));
    if lost.is_empty() {
        for entry in entries.iter().filter(|entry| entry.role.is_some()) {
            nfd.delete(entry).await?;
        }
        Ok(BridgeOutcome::Finished)
    } else if entries.iter().any(|entry| entry.is_from_nfd_worker) {
        Ok(BridgeOutcome::WouldLose(lost))
    } else {
        Ok(BridgeOutcome::Unpublished)
    }
}

fn render(summary: &FinishSummary) -> String {
    let row = |(item, nodes): (&String, &NodeSample)| {
        [item.clone(), nodes.count.to_string(), nodes.list()]
    };
    let unpublished = match &summary.unpublished {
        NodeSample { count: 0, .. } => String::new(),
        nodes => format!("NFD's worker has not published on {nodes}."),
    };
    paragraphs([
        titled(
            ["NFD DOES NOT GIVE", "NODES", "SUCH AS"],
            summary.needed.iter().map(row),
        ),
        unpublished,
        format!("Nodes finished: {}", summary.finished),
    ])
}
