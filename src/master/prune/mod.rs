//! Removes all that nodemark owns from every Node, with no master running.

pub mod topology;

use futures::{StreamExt, stream};
use kube::{Api, Client, ResourceExt};

use super::cache::{NodeObject, find_node};
use crate::{
    api::cluster::{self, CallError},
    queue::{RETRIES, retry_delay},
    rules::{
        filter::ItemKind,
        node::{self, NodeView, Patch, Tracking},
    },
};

const PAGE_SIZE: u32 = 500;
const PARALLELISM: usize = 10;

/// A Node that had something of ours.
pub struct Pruned {
    pub name: String,
    pub owned: Vec<(ItemKind, String)>,
    pub error: Option<CallError>,
}

/// Calls `report` for each Node that has something of ours. One that fails stops no other.
pub async fn prune(
    client: &Client,
    instance: Option<&str>,
    dry_run: bool,
    mut report: impl FnMut(Pruned),
) -> Result<(), CallError> {
    let tracking = &Tracking::new(instance);
    let api = &Api::<NodeObject>::all(client.clone());
    let if_owned = |node: NodeObject| {
        let (name, view) = (node.name_any(), node.into_view());
        node::prune(&view, tracking)
            .is_some()
            .then_some((name, view))
    };
    // Every page is read before any write, since a continue token expires within minutes.
    let nodes = cluster::list_all(PAGE_SIZE, async |page| api.list(page).await, if_owned).await?;

    let prune = async |(name, view): (String, NodeView)| {
        let owned = |kind| {
            tracking
                .owned(&view, kind)
                .into_iter()
                .map(move |(key, _)| (kind, key))
                .filter(|(kind, key)| node::is_prunable(*kind, key))
        };
        let owned = ItemKind::ALL.into_iter().flat_map(owned).collect();
        let error = if dry_run {
            None
        } else {
            clear(client, &name, view, tracking).await.err()
        };
        Pruned { name, owned, error }
    };
    let mut results = stream::iter(nodes).map(prune).buffered(PARALLELISM);
    while let Some(pruned) = results.next().await {
        report(pruned);
    }
    Ok(())
}

async fn clear(
    client: &Client,
    name: &str,
    mut view: NodeView,
    tracking: &Tracking,
) -> Result<(), CallError> {
    // Up to three writes that succeed: one for each endpoint, and one for leftover bookkeeping.
    let mut last_error =
        CallError::other("what is removed keeps coming back; stop the master first");
    for attempt in 0..=RETRIES + 3 {
        let Some(patch) = node::prune(&view, tracking) else {
            return Ok(());
        };
        match write_patch(client, name, &patch).await {
            Ok(written) => view = written,
            Err(error) if error.is_gone() => return Ok(()),
            Err(error) if attempt >= RETRIES => return Err(error),
            Err(error) => {
                tokio::time::sleep(retry_delay(attempt, error.retry_after)).await;
                // There is no watch here to bring the newer version.
                match find_node(client, name).await {
                    Ok(Some(fresh)) => view = fresh,
                    Ok(None) => return Ok(()),
                    Err(_) => {}
                }
                last_error = error;
            }
        }
    }
    Err(last_error)
}

#[expect(
    clippy::disallowed_methods,
    reason = "no master runs, so there is no gate"
)]
async fn write_patch(client: &Client, name: &str, patch: &Patch) -> Result<NodeView, CallError> {
    let (_, request) = NodeObject::patch_request(name, patch);
    let written = cluster::write(client, request).await;
    written.map(NodeObject::into_view)
}
