//! Answers `admin history`.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tonic::Status;

use super::{
    fleet,
    format::{count, quotable, rfc3339},
    nodes::NodeQueries,
};
use crate::{
    api::v1,
    features::names,
    master::{cache::history::Change, config::NodeSelector},
    rules::{explain::Explanation, filter::ItemKind},
};

const MAX_CHANGES: usize = 1000;

pub fn history(
    nodes: &NodeQueries,
    request: &v1::HistoryRequest,
) -> Result<v1::HistoryResponse, Status> {
    let (store, selected) = (&nodes.store, select(nodes, request)?);
    let is_asked = |change: &Change| {
        request.key.is_empty() || Explanation::refers_to(change.kind, &change.key, &request.key)
    };
    let (mut found, mut since) = (Vec::new(), None::<Timestamp>);
    let mut omitted = 0;
    for name in &selected {
        let history = store.cache.nodes.history.of(name);
        since = since.max(Some(history.complete_since));
        found.extend(
            history
                .changes
                .into_iter()
                .filter(|(_, it)| is_asked(it))
                .map(|(time, change)| (time, name, change)),
        );
        // A large cluster has half a million changes.
        if found.len() > 2 * MAX_CHANGES {
            omitted += keep_newest(&mut found);
        }
    }
    if found.is_empty() && !request.key.is_empty() {
        check_key(nodes, &selected, &request.key)?;
    }
    omitted += keep_newest(&mut found);
    let entries = found
        .into_iter()
        .map(|(time, node, change)| v1::HistoryEntry {
            time: rfc3339(Some(time)),
            node: node.clone(),
            kind: change.kind.name().into(),
            key: change.key.clone(),
            before: change.before.clone(),
            after: change.after.clone(),
            cause: change.cause.clone(),
        });
    Ok(v1::HistoryResponse {
        changes: entries.collect(),
        omitted: count(omitted),
        complete_since: rfc3339(since),
    })
}

/// Sorts `changes` by time, cuts them to the limit, and returns how many that removed.
fn keep_newest<Name, Change>(changes: &mut Vec<(Timestamp, Name, Change)>) -> usize {
    changes.sort_by_key(|it| it.0);
    let surplus = changes.len().saturating_sub(MAX_CHANGES);
    changes.drain(..surplus).len()
}

fn select(nodes: &NodeQueries, request: &v1::HistoryRequest) -> Result<Vec<String>, Status> {
    if request.node.is_empty() {
        return fleet::select(&nodes.store, &request.selector);
    }
    nodes.must_exist(&request.node)?;
    let selector: NodeSelector = request.selector.parse().map_err(Status::invalid_argument)?;
    let node = nodes.store.cache.nodes.get(&request.node);
    let selected = node.filter(|it| selector.matches(&it.labels));
    Ok(Vec::from_iter(selected.map(|_| request.node.clone())))
}

/// Fails if no Node has `key`, but one has a key that is spelt much like it.
fn check_key(nodes: &NodeQueries, selected: &[String], key: &str) -> Result<(), Status> {
    let views: Vec<_> = selected
        .iter()
        .filter_map(|name| nodes.store.cache.nodes.get(name))
        .collect();
    let has_key = |kind| {
        views.iter().any(|it| {
            it.keys(kind)
                .into_iter()
                .any(|known| Explanation::refers_to(kind, &known, key))
        })
    };
    if ItemKind::ALL.into_iter().any(has_key) {
        return Ok(());
    }
    let labels: BTreeSet<_> = views
        .iter()
        .flat_map(|it| it.labels.keys())
        .map(String::as_str)
        .collect();
    let key = names::qualify(key);
    match names::hint(&key, labels) {
        hint if hint.is_empty() => Ok(()),
        hint => Err(Status::not_found(format!(
            "no change of \"{}\" is on record{hint}",
            quotable(&key)
        ))),
    }
}
