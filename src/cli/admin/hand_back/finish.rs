//! Deletes each bridge that its node no longer needs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{
    Options, PARALLELISM,
    bridge::{self, HandBackRole},
    objects::{Entry, Objects},
};
use crate::{
    api::{cluster::CallError, v1::NodeSample},
    cli::{
        admin::{
            explain::{paragraphs, titled},
            session::Access,
            show,
        },
        output::{self, Format},
    },
    features::names,
    rules::{RuleSet, filter::ItemKind},
};

enum Verdict {
    Finished,
    Unpublished,
    WouldLose(BTreeSet<(ItemKind, String)>),
}

#[derive(Default, Serialize)]
struct Outcome {
    finished: u32,
    /// Nodes that are still bridged, for whatever reason.
    left: NodeSample,
    /// Those of them on which NFD's worker has not published.
    unpublished: NodeSample,
    /// What keeps the bridges of the others, by `KIND KEY`.
    needed: BTreeMap<String, NodeSample>,
}

pub async fn finish(access: &Access, options: &Options, format: Format) -> anyhow::Result<()> {
    let objects = &Objects(access.connect().await?);
    let (rules, mut nodes) = (&objects.rules().await?, objects.by_node().await?);
    nodes.retain(|_, entries| entries.iter().any(|entry| entry.role.is_some()));
    let may_go: &BTreeSet<_> = &options.drop.iter().map(|key| names::qualify(key)).collect();

    let mut verdicts = stream::iter(nodes)
        .map(async |(name, entries)| (name, release(objects, &entries, rules, may_go).await))
        .buffered(PARALLELISM);
    let mut outcome = Outcome::default();
    while let Some((name, verdict)) = verdicts.next().await {
        match verdict {
            Ok(Verdict::Finished) => {
                outcome.finished += 1;
                continue;
            }
            Ok(Verdict::Unpublished) => outcome.unpublished.add(&name),
            Ok(Verdict::WouldLose(items)) => {
                for (kind, key) in items {
                    let item = format!("{} {key}", kind.name());
                    outcome.needed.entry(item).or_default().add(&name);
                }
            }
            Err(error) => output::warn(format!("cannot finish {name}: {error}")),
        }
        outcome.left.add(&name);
    }
    show(format, &outcome, &render(&outcome))?;
    ensure!(
        outcome.left.count == 0,
        "still bridged: {}; run this again when NFD's workers and GFD have published, with --drop for what they will not give",
        outcome.left
    );
    Ok(())
}

async fn release(
    objects: &Objects,
    entries: &[Entry],
    rules: &[RuleSet],
    may_go: &BTreeSet<String>,
) -> Result<Verdict, CallError> {
    if (entries.iter()).any(|entry| entry.role == Some(HandBackRole::StandIn)) {
        return Ok(Verdict::Unpublished);
    }
    let mut whole = Vec::new();
    for entry in entries {
        whole.extend(objects.get(entry).await?);
    }
    let mut lost = bridge::at_stake(whole, rules);
    lost.retain(|(_, key)| !may_go.contains(key));
    if lost.is_empty() {
        for entry in entries.iter().filter(|entry| entry.role.is_some()) {
            objects.delete(entry).await?;
        }
        Ok(Verdict::Finished)
    } else if entries.iter().any(|entry| entry.is_from_nfd_worker) {
        Ok(Verdict::WouldLose(lost))
    } else {
        Ok(Verdict::Unpublished)
    }
}

fn render(outcome: &Outcome) -> String {
    let row = |(item, nodes): (&String, &NodeSample)| {
        [item.clone(), nodes.count.to_string(), nodes.list()]
    };
    let unpublished = match &outcome.unpublished {
        NodeSample { count: 0, .. } => String::new(),
        nodes => format!("NFD's worker has not published on {nodes}."),
    };
    paragraphs([
        titled(
            ["NFD DOES NOT GIVE", "NODES", "SUCH AS"],
            outcome.needed.iter().map(row),
        ),
        unpublished,
        format!("Nodes finished: {}", outcome.finished),
    ])
}
